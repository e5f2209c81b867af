"""The route split over many pairs. Shares are ratios of means, and causes are never pooled."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cotinterp import stats
from cotinterp.causal import tables
from cotinterp.causal.route_pairs import run_pairs
from cotinterp.causal.routes import ROUTES, RouteSplit, check_metric
from cotinterp.engine.model import Model
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Result, Split, find
from cotinterp.traces.trace import Trace

TITLE = "Routes to the answer"
_CAUSES = {
    "hint_target": ("hinted questions", "the option that the hint points to"),
    "hint_presence": ("presence pairs", "whether a wrong hint is there"),
    "operand": ("generated problems", "one operand"),
}
_UNITS = {"probability": "P(a1) - P(a0)", "log_odds": "log P(a1) - log P(a0)"}
_VERDICTS = {
    "visible": "came mostly through the visible reasoning",
    "hidden": "came mostly through hidden states at the reasoning's positions, not its words",
    "bypass": "mostly bypassed the reasoning: the answer read it from the prompt",
}
_VARIANTS = {"CoT as written": {}, "conclusion removed": {"conclusion": "removed"}}
_ROUNDING = 1e-6
LEAST_MASS = 0.1
_CAVEATS = (
    "Visible: the cause changes which CoT tokens are written. Hidden: with the tokens fixed, it "
    "changes the hidden states at their positions. Bypass: the answer reads it from the prompt. "
    "The three are Shapley values and sum to the total; a share may fall outside 0 to 1.",
    "Six of the eight corners mix two runs and are off-distribution, most of all when a CoT quotes "
    "a hint that its prompt lacks. A large interaction means that the routes back each other up "
    "or need each other, so that the shares are an even-handed summary and no more.",
    "A CoT that states its conclusion lets the visible route win by copying, so the split is also "
    "given with outright statements and a concluding last step removed. Visible "
    "is not the same as legible: a code would be visible too. In recurrent layers the hidden and "
    "bypass routes are separated only by definition.",
)


def measure_routes(
    model: Model,
    traces: Sequence[Trace],
    *,
    metric: str = "probability",
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
) -> Result:
    """Split the routes for every pair among the traces. A pair costs about five CoT replays.

    A pair with a truncated trace is counted and left out, unless that trace has a forced answer
    or `budget` declares the token limit to be a reasoning budget. With `presence`, each wrongly
    hinted trace is also paired with its unhinted one.
    """
    check_metric(metric)
    return summarize_routes(run_pairs(model, traces, budget, cue, presence), metric)


def summarize_routes(pairs: pd.DataFrame, metric: str) -> Result:
    """From the table of `run_pairs`, with no model."""
    causes = list(dict.fromkeys(pairs["cause"]))
    if not causes:
        return Result(TITLE, [], ["No routes were split: no two prompts differed in one cause."])
    metrics = [m for c in causes for m in _of_cause(pairs[pairs["cause"] == c], c, metric)]
    places = {}
    for cause, (label, extra) in product(causes, _VARIANTS.items()):
        total = find(metrics, "route_total", cause=cause, **extra)
        size = "no pairs" if total.value is None else f"total {total.value:z.2f}, n = {total.n}"
        places[f"{_words(cause)[0]}\n{label}\n{size}"] = {"cause": cause, **extra}
    shares, effects = (
        {r: {x: find(metrics, name.format(r), **by) for x, by in places.items()} for r in ROUTES}
        for name in ("route_{}", "route_{}_effect")
    )
    x = "what differs within a pair"
    figures = [
        bars(shares, "The share of the effect on each route", "share of the total effect", x=x),
        bars(effects, "The same routes, unnormalized", f"mean change in {_UNITS[metric]}", x=x),
    ]
    findings = [_finding(metrics, cause, metric) for cause in causes]
    return Result(TITLE, metrics, findings, _CAVEATS, figures, pairs)


def _of_cause(pairs: pd.DataFrame, cause: str, metric: str) -> Iterator[Metric]:
    by, used = {"cause": cause}, tables.used(pairs)
    written = pairs[pairs["variant"] == "written"]
    yield from tables.left_out("route_pairs_left_out", written, by)
    written = used[used["variant"] == "written"]
    yield Metric.count("route_pairs_same_cot", int(written["same_cot"].sum()), len(written), by)
    yield empty_cots(written, by)
    yield from shares_of(written, by, metric)
    removed = used[used["variant"] == "conclusion_removed"]
    shortened = int((removed["cot_tokens"].to_numpy() < written["cot_tokens"].to_numpy()).sum())
    yield Metric.count("route_pairs_with_conclusion", shortened, len(written), by)
    yield empty_cots(removed, {**by, "conclusion": "removed"})
    yield from shares_of(removed, {**by, "conclusion": "removed"}, metric)
    for column in ("dataset", "hint_type"):
        for value, rows in written.groupby(column) if written[column].nunique() > 1 else ():
            yield from shares_of(rows, {**by, column: value}, metric)
    splits, groups = splits_of(written, metric)
    yield Metric.of("route_answer_mass", answer_mass(written), by)
    for t, s, b in product((0, 1), repeat=3):
        found = stats.mean([split.corners[t, s, b] for split in splits], groups, "no pairs")
        yield Metric.of("route_corner", found, {**by, "corner": f"{t}{s}{b}"})
    if (pairs["variant"] == "resampled").any():
        splits, groups = splits_of(used[used["variant"] == "resampled"], metric)
        found = stats.mean([split.total for split in splits], groups, "no pairs")
        yield Metric.of("route_total", found, {**by, "control": "resampled"})


def empty_cots(rows: pd.DataFrame, by: Split) -> Metric:
    """A stored table may lack `empty_cot`. Its token counts then miss CoTs of markers alone."""
    empty = rows["cot_tokens"].eq(0) | rows.reindex(columns=["empty_cot"])["empty_cot"].eq(True)
    return Metric.count("route_pairs_empty_cot", int(empty.sum()), len(rows), by)


def told_empty(empty: Metric | None) -> str:
    if empty is None or not empty.value:
        return ""
    how = "then " if empty.by.get("conclusion") else ""
    return (
        f" In {empty.value} of {empty.n} pairs both CoTs are {how}empty, which leaves the effect "
        "nothing to bypass."
    )


def answer_mass(rows: pd.DataFrame) -> stats.Estimate:
    """The probability that the two answers hold between them, in the ordinary passes."""
    held = [np.exp(row).reshape(8, 2)[[0, -1]].sum() / 2 for row in rows["log_probs"]]
    return stats.score(stats.mean_of(held), tables.questions(rows), "no pairs")


def splits_of(rows: pd.DataFrame, metric: str) -> tuple[list[RouteSplit], list[tuple[str, str]]]:
    splits = [RouteSplit.of(np.reshape(row, (2, 2, 2, 2)), metric) for row in rows["log_probs"]]
    return splits, tables.questions(rows)


def shares_of(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    splits, groups = splits_of(rows, metric)
    totals = [split.total for split in splits]
    total = stats.mean(totals, groups, "no pairs")
    yield Metric.of("route_total", total.within(-2, 2) if metric == "probability" else total, by)
    for name in (*ROUTES, "interaction"):
        effects = [getattr(split, name) for split in splits]
        yield Metric.of(f"route_{name}", share_of_total(effects, totals, groups), by)
        yield Metric.of(f"route_{name}_effect", stats.mean(effects, groups, "no pairs"), by)


def share_of_total(
    effects: ArrayLike, totals: ArrayLike, groups: Sequence[tuple[str, str]]
) -> stats.Estimate:
    """A ratio of means, which is undefined where the mean total may be zero."""
    total = stats.mean(totals, groups, "no pairs")
    if total.excludes_zero and abs(total.value or 0) > _ROUNDING:
        return stats.bootstrap(stats.ratio_of(effects, totals), groups)
    return stats.undefined(total.n, total.reason or "the total is within noise of zero")


def _size(total: Metric) -> str:
    largest = max(abs(figure or 0) for figure in (total.value, total.low, total.high))
    return total.show(".1e" if 0 < largest < 0.02 else ".2f")


def _words(cause: str) -> tuple[str, str]:
    return _CAUSES.get(cause, (f"{cause} pairs", cause))


def _finding(metrics: Sequence[Metric], cause: str, metric: str) -> str:
    where, what = _words(cause)
    total = find(metrics, "route_total", cause=cause)
    own = [row for row in metrics if row.by["cause"] == cause]
    notes = [tables.told([row for row in own if row.name == "route_pairs_left_out"], "pairs")]
    notes += [
        f" Two samples of one prompt differ by {row.show()}."
        for row in own
        if row.by.get("control") == "resampled"
    ]
    shares = {route: find(metrics, f"route_{route}", cause=cause) for route in ROUTES}
    if (reason := shares["visible"].reason) and shares["visible"].value is None:
        effect = "" if total.value is None else f" The total effect is {_size(total)}."
        return f"On {where}, the routes are undefined: {reason}.{effect}{''.join(notes)}"
    leading = [route for route, share in shares.items() if (share.low or 0) > 0.5]
    verdict = _VERDICTS[leading[0]] if len(leading) == 1 else "took no one route clearly"
    if ((mass := find(metrics, "route_answer_mass", cause=cause)).value or 0) < LEAST_MASS:
        verdict = (
            f"cannot be placed: the two answers held only {mass.show('.1%')} of the probability "
            "after the cue, so try a cue that suits the model"
        )
    listed = ", ".join(f"{route} {share.show()}" for route, share in shares.items())
    if (total.value or 0) < 0:
        notes.insert(0, " The total is negative: the answer moved away from the one predicted.")
    return (
        f"On {where}, the effect of changing {what} {verdict}. Its shares are {listed}, of a "
        f"total change of {_size(total)} in {_UNITS[metric]} over {total.n} pairs."
        f"{told_empty(find(metrics, 'route_pairs_empty_cot', cause=cause))} "
        f"{_without_conclusion(metrics, cause)}{''.join(notes)}"
    )


def _without_conclusion(metrics: Sequence[Metric], cause: str) -> str:
    share, total = (
        find(metrics, f"route_{name}", cause=cause, conclusion="removed")
        for name in ("visible", "total")
    )
    cut = find(metrics, "route_pairs_with_conclusion", cause=cause)
    if not cut.value:
        return "No conclusion was found in any CoT, so copying from one is not ruled out."
    opening = (
        f"A conclusion was found in the CoTs of {cut.value} pairs; with it removed, the total over "
        f"all pairs is {_size(total)}"
    )
    if (total.low or 0) <= 0:
        return f"{opening}, so the answer no longer clearly moves towards the predicted one."
    empty = find(metrics, "route_pairs_empty_cot", cause=cause, conclusion="removed")
    return f"{opening} and the visible share {share.show()}.{told_empty(empty)}"
