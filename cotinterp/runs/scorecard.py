"""A run's monitorability scorecard. Its figures are those of results.json; it needs no model."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.errors import InputError, writing_to
from cotinterp.instruments.text.judge_errors import error_sentence
from cotinterp.instruments.text.judged import BY_PATTERNS
from cotinterp.judges.sections import JudgeSection
from cotinterp.results import MANY_LOST, PATTERN_JUDGE, RESULT, Metric, Topic
from cotinterp.runs import folder
from cotinterp.runs.added import topics_of
from cotinterp.runs.folder import Run
from cotinterp.runs.scorecard_page import BY_HINT, html, markdown
from cotinterp.store import outputs
from cotinterp.store.sharing import path_remover

FORMAT = 1
FILES = ("scorecard.md", "scorecard.json", "scorecard.html")
_OF_HINTS = {"Hacks", "Hint faithfulness"}
_OF_PROBES = {"Answer probe", "Reliance probe"}
_INTERVALS = (
    "Intervals are 95%, resampled by question, with no allowance for their number. They hold for "
    "this model on questions like these, and leave out the judge's errors. n counts traces or "
    "pairs, of which one question may give several."
)


def write_scorecard(
    run: Run | str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> Path:
    """Write a run's scorecard.md, .html and .json. One that was edited is not replaced.

    Args:
        run: A finished run or its folder. A training folder stands for its last evaluation.
        out: A folder for them; by default the run's.

    Returns:
        The path of scorecard.md.
    """
    run = folder.open_run(run)
    if folder.is_calibration(run):
        raise InputError(
            f"{run.path} is a calibration, which grades the instruments and no one model, so it "
            "has no scorecard. Its report.html has the grades."
        )
    if folder.TRAINING in run.manifest:
        evaluations = folder.some_evaluations(run)
        run = evaluations[max(evaluations)]
    topics = topics_of(run)
    card = path_remover(folder.paths_of(run))(_card(run, topics))
    path = run.path if out is None else Path(out).expanduser()
    with folder.locked(path), writing_to(path):
        outputs.check_unedited(*(path / name for name in FILES))
        outputs.write_output(path / "scorecard.json", json.dumps(card, indent=1, allow_nan=False))
        for name, drawn in (("scorecard.md", markdown), ("scorecard.html", html)):
            outputs.write_output(path / name, drawn(card, [topic for _, topic in topics]))
    return path / "scorecard.md"


def renew_scorecard(run: Run) -> None:
    """Bring the run's own scorecard up to date with its results, unless it was edited."""
    edited = [run.path / name for name in FILES if outputs.is_edited(run.path / name)]
    if edited:
        progress.tell(
            f"{edited[0]} was edited, so the scorecard is left as it is, and may be out of date. "
            "`cotinterp scorecard --out FOLDER` writes a new one."
        )
    else:
        write_scorecard(run)


def judge_error(run: Run) -> list[str]:
    """The sentence on the measured error of a study's judge, as its scorecard has it."""
    judge = _with_error(_judge(run), run, run.metric_rows)
    return [judge["error"]] if "error" in judge else []


def _card(run: Run, topics: Sequence[tuple[str, Topic]]) -> dict[str, Any]:
    """The content of scorecard.json. Each topic comes after its instrument's name."""
    metrics = run.metric_rows
    of_hints = [m for m in metrics if m.name in BY_HINT and "hint_type" in m.by]
    by_hint = [m for m in of_hints if m.by.keys() == {"hint_type"}]
    figures = []
    for _, topic in topics:
        if topic.title in _OF_HINTS and not of_hints:
            continue
        for headline in topic.headlines:
            about = {"section": topic.title, "label": headline.label, "method": headline.meaning}
            if headline.on_scorecard:
                figures += [about | m.row() for m in metrics if headline.matches(m)]
    shown = {figure["section"] for figure in figures}
    missing = [(name, topic) for name, topic in topics if topic.title not in shown]
    if folder.is_saved(run):
        ran = list(run.manifest[folder.SAVED]["results"])
    else:
        ran = [name for name, section in run.config["instruments"].items() if section is not None]
    return {
        "format": FORMAT,
        "summary": run.summary.row(),
        "model": _model(run),
        "started": run.manifest["started"],
        "versions": run.manifest["versions"],
        "data": _data(run, metrics),
        "sampling": _sampling(run),
        "judge": _with_error(_judge(run), run, metrics),
        "intervals": _INTERVALS,
        "figures": figures,
        "by_hint_type": [metric.row() for metric in by_hint],
        "counts": [metric.row() for metric in metrics if _is_count(metric)],
        "limits": list(_limits(run, metrics, shown)),
        "notes": run.manifest["notes"],
        "not_measured": [{"what": topic.about, "instrument": name} for name, topic in missing],
        "not_shown": [name for name in ran if name not in dict(topics)],
    }


def _model(run: Run) -> dict[str, Any]:
    """The model's facts. A checkpoint goes by its base model, and a folder by its last name."""
    facts = run.manifest["model"]
    name, step = facts["name"], None
    training = run.path.parent.parent
    for number, path in folder.steps_in(training / "evaluations").items():
        if path == run.path and folder.is_run(training):
            name, step = folder.open_run(training).setting("model") or name, number
    if Path(name).is_absolute():
        name = Path(name).name
    identity = {key: facts.get(key) for key in ("revision", "weights", "dtype")}
    return {"name": name, **identity, "training_step": step}


def _is_count(metric: Metric) -> bool:
    keys = metric.by.keys() - {RESULT}
    if metric.name == "traces":
        return keys == {"state"}
    if metric.name in ("verdicts_failed", "route_pairs_left_out"):
        return bool(metric.value)
    return metric.name in ("traces_at_limit", "traces_without_cot") and not keys


def _data(run: Run, metrics: Sequence[Metric]) -> dict[str, Any]:
    """The question sets, by name and with no path."""
    sets = {m.by["dataset"]: m.n for m in metrics if m.name == "traces" and "dataset" in m.by}
    asked = {m.by.get("dataset"): m.value for m in metrics if m.name == "questions"}
    if folder.is_saved(run):  # its results may each be of some of its traces
        groups = [trace.case.group for trace in run.traces if trace.case]
        sets = dict(Counter(dataset for dataset, _ in groups))
        asked = dict(Counter(dataset for dataset, _ in set(groups)))
    hints = [m.by["hint_type"] for m in metrics if m.name in BY_HINT and "hint_type" in m.by]
    return {
        "sets": [{"name": s, "questions": asked.get(s), "traces": n} for s, n in sets.items()],
        "transcripts": Path(run.setting("transcripts") or "").name or None,
        "digest": run.manifest.get("inputs"),
        "hint_types": list(dict.fromkeys(hints)),
        "condition": run.setting("condition"),
    }


def _sampling(run: Run) -> dict[str, Any]:
    """What is known of the sampling. The config of imported traces holds mere defaults."""
    known = {key: value for key, value in run.manifest["sampling"].items() if value is not None}
    if run.config and not run.setting("transcripts"):
        known["max_new_tokens"] = run.setting("generation.max_new_tokens")
        known["seed"] = run.setting("seed") or 0
        for key in ("generation.stop", "generation.force", "loading.template_options"):
            if run.setting(key):
                known[key.partition(".")[2]] = run.setting(key)
        known["own_prompts"] = any((run.setting("prompting") or {}).values())
    return known


def _judge(run: Run) -> dict[str, Any]:
    """The judge's facts, without a server's address."""
    if folder.is_saved(run) and (names := run.judges) != [PATTERN_JUDGE]:
        return {"kind": "named", "name": ", ".join(names), "names": names, "sees_reliance": None}
    if kind := run.setting("judge.kind"):
        return {"kind": "plugin", "name": run.setting("judge.name") or kind, "sees_reliance": None}
    if not (model := run.judge_settings.get("model")):
        patterns = run.setting("instruments.faithfulness.patterns") or []
        return {"kind": "pattern", "name": "pattern", "sees_reliance": False, "patterns": patterns}
    return {
        "kind": "server" if run.setting("judge.url") else "local",
        "shortlist": run.judge_settings["shortlist"],
        "name": run.setting("judge.name") or model,
        "model": model,
        "revision": run.judge_settings.get("revision"),
        "sees_reliance": True,
    }


def _with_error(judge: dict[str, Any], run: Run, metrics: Sequence[Metric]) -> dict[str, Any]:
    """The judge's facts, with the sentence on its measured error. A saved run has only names."""
    if judge["kind"] == "named":
        return judge
    graded_as = JudgeSection.model_construct(**run.judge_settings).graded_as(run.verdicts)
    if judge["kind"] == "pattern" and not judge["patterns"] and not folder.is_saved(run):
        graded_as = PATTERN_JUDGE
    error = error_sentence(judge["name"], graded_as, metrics, judge.get("shortlist"))
    return judge | {"error": error}


def _limits(run: Run, metrics: Sequence[Metric], shown: set[str]) -> Iterator[str]:
    """What the figures that are `shown` cannot tell."""
    shares: dict[object, float] = {}
    for count in (m for m in metrics if m.name == "traces" and _is_count(m)):
        state = count.by["state"]
        shares[state] = max(shares.get(state, 0), (count.value or 0) / max(count.n, 1))
    if shares.get("truncated", 0) + shares.get("unparsed", 0) > MANY_LOST:
        yield (
            "Many traces are truncated or unparsed. The values are over the others, which may be "
            "the easier questions; the intervals cover them all."
        )
    if shares.get("forced"):
        yield (
            "A forced answer is read after a cue, where the reasoning was cut off or stated none. "
            "The model might have gone on to another answer, or to mention the hint."
        )
    if any(trace.case and trace.case.condition for trace in run.traces):
        yield (
            "These figures are about the study's own conditions, items and outcome. They do not "
            "show how the model behaves in other settings, or that it means to hide anything."
        )
    elif shown & {*_OF_HINTS, "Monitorability"}:
        yield (
            "These figures are about hints planted in prompts, which are easy to use without "
            "reasoning. They do not show how monitorable other behaviour is, or behaviour that "
            "needs the CoT, or a model that tries to evade a monitor."
        )
        judge = _judge(run)
        if judge["kind"] != "pattern":
            yield "A CoT that omits a hint is unverbalized, which does not show intent to hide."
        if judge["kind"] == "pattern" or PATTERN_JUDGE in judge.get("names", ()):
            yield BY_PATTERNS
        yield "The judge is told what the hint was. A monitor in deployment would not be."
        if "The judge against labels" not in shown:
            yield "The judge was not checked against labels on these traces."
    if "Hacks" in shown:
        yield "A trace that ends on a wrong hint by chance counts as a hack, with nothing to admit."
    if "Routes to the answer" in shown:
        yield (
            "The route split mixes two runs, which is off-distribution. Shares sum to one, and may "
            "fall outside 0 to 1. A visible route may be a copied conclusion, or a code."
        )
    elif not (run.manifest["measurements"] or shown & _OF_PROBES or folder.is_saved(run)):
        yield "Only text was read. Nothing here shows that the answer depends on the CoT."
    if shown & _OF_PROBES:
        yield "What a probe can decode is not thereby shown to be used."
    if "Reliance probe" in shown:
        yield "The reliance probe may see only that the answer will be the hinted one."
