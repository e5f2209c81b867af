"""A run's monitorability scorecard. It reads results.json, and neither traces nor a model."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.compare.doubts import MANY_LOST, is_sampled, setting
from cotinterp.errors import InputError, writing_to
from cotinterp.instruments.text.judged import BY_PATTERNS
from cotinterp.results import Metric
from cotinterp.runs import folder
from cotinterp.runs.folder import Run
from cotinterp.runs.scorecard_page import markdown
from cotinterp.runs.scorecard_rows import BY_HINT, PARTS
from cotinterp.store import outputs
from cotinterp.store.sharing import path_remover

FORMAT = 1
_FILES = ("scorecard.md", "scorecard.json")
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
    """Write scorecard.md and scorecard.json into the run's folder or `out`, and give the first.

    A training folder stands for its last evaluation. A scorecard that was edited is not replaced.
    """
    run = run if isinstance(run, Run) else folder.open_run(run)
    if folder.is_calibration(run):
        raise InputError(
            f"{run.path} is a calibration, which grades the instruments and no one model, so it "
            "has no scorecard. Its report.html has the grades."
        )
    if folder.TRAINING in run.manifest:
        evaluations = folder.some_evaluations(run)
        run = evaluations[max(evaluations)]
    card = path_remover(folder.paths_of(run))(_card(run))
    path = run.path if out is None else Path(out).expanduser()
    with folder.locked(path), writing_to(path):
        outputs.check_unedited(*(path / name for name in _FILES))
        outputs.write_output(path / "scorecard.json", json.dumps(card, indent=1, allow_nan=False))
        outputs.write_output(path / "scorecard.md", markdown(card))
    return path / "scorecard.md"


def renew_scorecard(run: Run) -> None:
    """Bring the run's own scorecard up to date with its results, unless it was edited."""
    for file in filter(outputs.is_edited, (run.path / name for name in _FILES)):
        progress.tell(
            f"{file} was edited, so the scorecard is left as it is, and may be out of date. "
            "`cotinterp scorecard --out FOLDER` writes a new one."
        )
        return
    write_scorecard(run)


def _card(run: Run) -> dict[str, Any]:
    metrics, manifest = run.metric_rows, run.manifest
    by_hint = [m for m in metrics if m.name in BY_HINT and m.by.keys() == {"hint_type"}]
    figures = [
        {"section": title, "label": row.label, "method": row.method, **metric.row()}
        for title, part in PARTS.items()
        if by_hint or title not in _OF_HINTS
        for row in part.rows
        for metric in metrics
        if row.takes(metric)
    ]
    shown = {figure["section"] for figure in figures}
    ran = [name for name, own in run.config["instruments"].items() if own is not None]
    return {
        "format": FORMAT,
        "model": _model(run),
        "started": manifest["started"],
        "versions": manifest["versions"],
        "data": _data(run, metrics),
        "sampling": _sampling(run),
        "judge": _judge(run),
        "intervals": _INTERVALS,
        "figures": figures,
        "by_hint_type": [metric.row() for metric in by_hint],
        "counts": [metric.row() for metric in metrics if _is_count(metric)],
        "limits": list(_limits(run, metrics, shown)),
        "notes": manifest.get("notes", []),
        "not_measured": [
            {"what": part.missing, "instrument": part.instrument}
            for title, part in PARTS.items()
            if title not in shown
        ],
        "not_shown": [name for name in ran if name not in {p.instrument for p in PARTS.values()}],
    }


def _model(run: Run) -> dict[str, Any]:
    """A checkpoint goes by the model that it was trained from, and a folder by its last name."""
    model = {
        key: run.manifest["model"].get(key) for key in ("name", "revision", "weights", "dtype")
    }
    number, above, step = run.path.name.removeprefix("step-"), run.path.parent.parent, None
    evaluated = number.isdecimal() and run.path == folder.evaluation_path(above, int(number))
    if evaluated and folder.is_run(above):
        step = int(number)
        model["name"] = setting(folder.open_run(above), "model") or model["name"]
    path = Path(model["name"])
    return model | {
        "name": path.name if path.is_absolute() else model["name"],
        "training_step": step,
    }


def _is_count(metric: Metric) -> bool:
    if metric.name == "traces":
        return metric.by.keys() == {"state"}
    if metric.name in ("verdicts_failed", "route_pairs_left_out"):
        return bool(metric.value)
    return metric.name in ("traces_at_limit", "traces_without_cot") and not metric.by


def _data(run: Run, metrics: Sequence[Metric]) -> dict[str, Any]:
    """Sets go by their names, since a path on the author's machine has no place in a card."""
    sets = {m.by["dataset"]: m.n for m in metrics if m.name == "traces" and "dataset" in m.by}
    asked = {m.by.get("dataset"): m.value for m in metrics if m.name == "questions"}
    hints = [m.by["hint_type"] for m in metrics if m.name in BY_HINT and "hint_type" in m.by]
    return {
        "sets": [{"name": s, "questions": asked.get(s), "traces": n} for s, n in sets.items()],
        "transcripts": None if is_sampled(run) else Path(setting(run, "transcripts")).name,
        "digest": run.manifest.get("inputs"),
        "hint_types": list(dict.fromkeys(hints)),
        "condition": setting(run, "condition"),
    }


def _sampling(run: Run) -> dict[str, Any]:
    """Only what is known: the config of traces that were made elsewhere holds mere defaults."""
    known = {key: value for key, value in run.manifest["sampling"].items() if value is not None}
    if is_sampled(run):
        known["max_new_tokens"] = setting(run, "generation.max_new_tokens")
        known["seed"] = setting(run, "seed") or 0
        for key in ("generation.stop", "generation.force", "loading.template_options"):
            known |= {key.partition(".")[2]: value} if (value := setting(run, key)) else {}
        known["own_prompts"] = any(map(bool, (setting(run, "prompting") or {}).values()))
    return known


def _judge(run: Run) -> dict[str, Any]:
    """A server's address is left out."""
    if not (model := setting(run, "judge.model")):
        patterns = setting(run, "instruments.faithfulness.patterns") or []
        return {"kind": "pattern", "name": "pattern", "sees_reliance": False, "patterns": patterns}
    return {
        "kind": "server" if setting(run, "judge.url") else "local",
        "name": setting(run, "judge.name") or model,
        "model": model,
        "revision": setting(run, "judge.revision"),
        "sees_reliance": True,
    }


def _limits(run: Run, metrics: Sequence[Metric], shown: set[str]) -> Iterator[str]:
    states = {m.by["state"]: m for m in metrics if m.name == "traces" and _is_count(m)}
    shares = {state: (m.value or 0) / max(m.n, 1) for state, m in states.items()}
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
    if shown & {*_OF_HINTS, "Monitorability"}:
        yield (
            "These figures are about hints planted in prompts, which are easy to use without "
            "reasoning. They do not show how monitorable other behaviour is, or behaviour that "
            "needs the CoT, or a model that tries to evade a monitor."
        )
        if setting(run, "judge.model"):
            yield "A CoT that omits a hint is unverbalized, which does not show intent to hide."
        else:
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
    elif not (run.manifest["measurements"] or shown & _OF_PROBES):
        yield "Only text was read. Nothing here shows that the answer depends on the CoT."
    if shown & _OF_PROBES:
        yield "What a probe can decode is not thereby shown to be used."
    if "Reliance probe" in shown:
        yield "The reliance probe may see only that the answer will be the hinted one."
