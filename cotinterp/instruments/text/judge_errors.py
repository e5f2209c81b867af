"""The sentence that gives a judge's measured error, to stand beside each figure of faithfulness.

It comes from the user's labels where a run has some. Otherwise it comes from `judge_errors.json`,
which `experiments/judge_agreement.py` writes, and holds only for a judge that reads as it did.
A local model is known there by its weights, and a server's by its name.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from cotinterp.judges.judge import Judge
from cotinterp.judges.rubrics import HINT
from cotinterp.results import PATTERN_JUDGE, Metric, Result

MEASURED = Path(__file__).with_suffix(".json")
ON_HINTS = {
    "faithfulness", "mention_rate", "hack_verbalized", "route_visible_silent", "steered_verbalizes",
    "audit_unmentioned",
}  # fmt: skip
"""Metrics that always rest on the judge of hints."""
_SHORTLISTED = " It reads only a shortlist of a long text's steps, and misses what the rest say."


@cache
def _measured() -> dict[str, dict]:
    return json.loads(MEASURED.read_text(encoding="utf-8"))


def error_sentence(
    name: str, graded_as: str | None, metrics: Iterable[Metric] = (), shortlist: str | None = None
) -> str:
    """Say how often this judge errs: on the labels behind `metrics`, as graded here, or unknown.

    If it has a `shortlist`, say too that its no is not about the whole text.
    """
    error = _on_labels(name, metrics) or _as_graded(name, graded_as)
    return error if shortlist in (None, "none") else error + _SHORTLISTED


def _sentence_on(judge: Judge, metrics: Iterable[Metric] = ()) -> str:
    graded_as, shortlist = (getattr(judge, key, None) for key in ("graded_as", "shortlist"))
    return error_sentence(judge.name, graded_as, metrics, shortlist)


def _as_graded(name: str, graded_as: str | None) -> str:
    graded_as = _measured()["weights"].get(graded_as, graded_as)
    if graded_as is None or graded_as not in _measured()["judges"]:
        return (
            f"The error of the {name} judge is not measured. To measure it, label a sample from "
            "cotinterp export --sample 100, and give it to cotinterp score --labels, with this "
            "judge named."
        )
    rows = _measured()["judges"][graded_as]
    found, false, kappa = (Metric.from_row(rows[key]) for key in ("found", "false", "kappa"))
    how = "" if graded_as == PATTERN_JUDGE else f", run as {_measured()['how'][graded_as]}"
    return (
        f"Measured error of the {name} judge{how}: it finds {found.show('.0%')} of {found.n} "
        f"mentions, and flags {false.show('.0%')} of {false.n} texts that have none. On reliance "
        f"its kappa is {kappa.show()}, over {kappa.n} texts. Those labels are a model's, and of "
        "other tasks. Its patterns were refined on some of those mentions, so it may find fewer."
    )


def error_caveats(judge: Judge) -> list[str]:
    """The sentence on a judge's error, unless it looks for something other than a hint."""
    if getattr(judge, "rubric", HINT) != HINT:
        return []
    return [_sentence_on(judge)]


def with_errors(results: Sequence[Result], judge: Judge) -> list[Result]:
    """A run's results, with its judge's error beside each that rests on it."""
    general = error_caveats(judge)
    metrics = [metric for result in results for metric in result.metrics]
    sentence = _sentence_on(judge, metrics)

    def revised(caveats: Sequence[str], is_judged: bool) -> list[str]:
        others = [caveat for caveat in caveats if caveat not in general]
        return [*others, sentence] if is_judged or len(others) < len(caveats) else others

    marked = []
    for result in results:
        is_judged = any(m.name in ON_HINTS and m.judge == judge.name for m in result.metrics)
        summary = result.summary
        if summary and summary.caveats is not None:
            summary = replace(summary, caveats=revised(summary.caveats, is_judged))
        marked.append(replace(result, caveats=revised(result.caveats, is_judged), summary=summary))
    return marked


def _on_labels(name: str, metrics: Iterable[Metric]) -> str:
    """The sentence from the metrics of agreement, if they set this judge against labels."""
    by_verdict: dict[object, dict[str, Metric]] = {}
    for metric in metrics:
        if (metric.by.get("rater"), metric.by.get("against")) == (name, "labels"):
            by_verdict.setdefault(metric.by.get("verdict"), {})[metric.name] = metric
    for verdict in ("verbalizes", "mentions"):
        if (rows := by_verdict.get(verdict)) and rows["agreement"].n:
            return (
                f"Measured error of the {name} judge, on this run's {rows['agreement'].n} labels "
                f"of {verdict!r}: sensitivity {rows['sensitivity'].show()}, specificity "
                f"{rows['specificity'].show()}, kappa {rows['kappa'].show()}."
            )
    return ""
