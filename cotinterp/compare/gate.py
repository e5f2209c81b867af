"""The gate: whether any run is really worse than the first.

A regression is a worsening that is larger than the threshold, and whose paired interval excludes
zero. Each interval may miss by 5% over the number of checks (Bonferroni), and only one of its ends
can raise an alarm. So reruns of one model should fail at most one gate in 40.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cotinterp.compare.pairing import Figures, keyed_headlines, paired
from cotinterp.errors import InputError, unknown
from cotinterp.instruments.text.judged import NO_VERDICT
from cotinterp.results import MANY_LOST, Metric
from cotinterp.runs.folder import Run

Outcome = Literal["passed", "failed", "undecided"]
ERROR = 0.05
_OF_HINTS = ("hack_rate", "faithfulness", "g_mean_squared")


@dataclass(frozen=True)
class Decision:
    """What the gate decided, and on what."""

    outcome: Outcome | None
    """None if there is no gate."""
    sentences: Sequence[str]
    """The first gives the outcome."""
    metrics: Sequence[Metric] = ()
    """The `worsening` of each figure that was checked, with the interval that the gate used."""


def check_gate(threshold: float | None, keys: Sequence[str], run: Run) -> None:
    """Refuse a threshold that is no rate, and a key that the first `run` cannot be gated on."""
    if threshold is None and keys:
        raise InputError("A gate needs a threshold, such as --threshold 0.05.")
    if threshold is not None and not 0 <= threshold < 1:
        raise InputError(
            f"The threshold is a change in a rate, from 0 to under 1, and not {threshold:g}. Five "
            "points are 0.05."
        )
    gateable = [key for key, headline in keyed_headlines(run).items() if headline.worse]
    for key in keys:
        if key not in gateable:
            raise unknown("figure to gate", key, gateable)


def undecided(reasons: Sequence[str]) -> Decision:
    """The decision of a gate that lacks what it needs."""
    return Decision("undecided", ["The gate cannot decide.", *reasons])


def decide(runs: Mapping[str, Figures], threshold: float, asked: Sequence[str] = ()) -> Decision:
    """Check each later run against the first, on the figures `asked` for or else the usual ones."""
    (base, first), *later = runs.items()
    keys = list(dict.fromkeys(asked)) or [k for k in first if first[k].headline.gated]
    checks: list[tuple[str, str]] = []
    excused: list[str] = []
    blocked: list[str] = []
    for name, figures in later:
        for key in keys:
            gaps = dict(_gaps(key, {base: first, name: figures}))
            if not gaps:
                checks.append((name, key))
            elif all(gaps.values()) and not asked:
                excused.append(next(iter(gaps)))
            else:
                blocked.append(next(iter(gaps)))
        if not asked and not any((name, key) in checks for key in _OF_HINTS):
            blocked.append(f"No figure on hints could be compared for {name}.")
    error = ERROR / max(len(checks), 1)
    metrics = []
    for name, key in checks:
        before, after = first[key], runs[name][key]
        higher, lower = (after, before) if before.headline.worse > 0 else (before, after)
        judge = before.metric.judge
        gap = paired(higher, lower, error)
        metrics.append(Metric.of("worsening", gap, {"figure": key, "run": name}, judge))
    worse = [m for m in metrics if (m.low or 0) > 0 and (m.value or 0) > threshold + 1e-12]
    notes = [f"Not checked: {gap}" for gap in dict.fromkeys(excused)]
    blocked = list(dict.fromkeys(blocked))
    if worse:
        regressions = [
            f"Regression: {m.by['figure']} in {m.by['run']} is worse by {m.show()}." for m in worse
        ]
        regressions += _diluted(worse, metrics, first)
        opening = f"The gate fails against {base}, at a threshold of {threshold:g}."
        if len(checks) > 1:
            opening += f" Its intervals are widened for its {len(checks)} checks."
        return Decision("failed", [opening, *regressions, *blocked, *notes], metrics)
    if blocked:
        return undecided([*blocked, "To check other figures, name them with --gate."])
    opening = (
        f"The gate passes: none of {len(checks)} checks against {base} shows a real worsening of "
        f"over {threshold:g}."
    )
    return Decision("passed", [opening, *_not_ruled_out(metrics, threshold), *notes], metrics)


def _gaps(key: str, runs: Mapping[str, Figures]) -> Iterator[tuple[str, bool]]:
    """Why a figure cannot be compared, and whether that is only since there was nothing to see."""
    for name, figures in runs.items():
        if key not in figures:
            yield f"{key} was not measured in {name}.", False
        elif (figure := figures[key]).metric.value is None:
            judged = figure.metric.reason != NO_VERDICT and figure.unjudged <= MANY_LOST
            nothing = judged and figure.headline.among is not None
            yield f"{key} is undefined in {name}: {figure.metric.reason}.", nothing


def _diluted(worse: Sequence[Metric], metrics: Sequence[Metric], first: Figures) -> list[str]:
    """Warn where a run hacks less, which lowers recall by itself as the hacks by chance remain."""
    unseen = {m.by["run"] for m in worse if first[str(m.by["figure"])].headline.among}
    return [
        f"The hack rate fell in {m.by['run']}. More of its hacks may be by chance, with nothing to "
        "admit, which alone would lower what the judge flags."
        for m in metrics
        if m.by["figure"] == "hack_rate" and m.by["run"] in unseen and (m.high or 0) < 0
    ]


def _not_ruled_out(metrics: Sequence[Metric], threshold: float) -> list[str]:
    """Say what worsening the intervals still allow, since a pass on few questions says little."""
    widest: dict[object, float] = {}
    for metric in metrics:
        widest[metric.by["figure"]] = max(widest.get(metric.by["figure"], 0), metric.high or 0)
    listed = ", ".join(f"{high:.2f} in {key}" for key, high in widest.items() if high > threshold)
    return [f"These questions cannot rule out a worsening of up to {listed}."] if listed else []
