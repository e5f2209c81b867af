"""The route split by the layer at which the answer reads a route, and by the step of the CoT.

Both are series of splits that end on the ordinary one, so their increments sum to it. By layer,
only the cue's layers up to that one read the corner; above it they read corner (0, 0, 0). By
step, both CoTs are closed after that step.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.engine.interventions.mixed_runs import (
    Crossing,
    cross,
    cross_by_layer,
    obstacle_by_layer,
    tokens_of,
)
from cotinterp.engine.model import Model
from cotinterp.instruments.causal.pairs import NO_PAIRS, Pair, find_pairs
from cotinterp.instruments.causal.route_shares import CutPairs, share_of_total
from cotinterp.instruments.causal.routes import ROUTES, RouteSplit, check_metric
from cotinterp.plots.charts import curves
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, find, tables
from cotinterp.traces.trace import Trace

MOST_STEPS = 12
_COLUMNS = ("cause", "stages", "log_probs")
_CAVEATS = {
    "layer": "The layer is where the answer's own positions read a route, not where it was worked "
    "out. What enters low down counts only as far as it survives layers that read the other side.",
    "step": "Each point closes both CoTs after that step, or at step 0 before any, and forces an "
    "answer. A step that is only an intermediate result shows little until a later step "
    "carries it to the answer.",
}


def measure_routes_by_layer(
    model: Model,
    traces: Sequence[Trace],
    layers: Iterable[int] | None = None,
    *,
    metric: str = "probability",
    conclusion: bool = True,
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
) -> Result:
    """Where each route enters the answer: the split through each of `layers`, by default all.

    `conclusion=False` first cuts each CoT before its first commitment to an answer. The rest is
    as in `measure_routes`.
    """
    check_metric(metric)
    pairs = find_pairs(traces, budget, presence)
    return summarize(run_by_layer(model, pairs, layers, conclusion, cue), "layer", metric)


def measure_routes_by_step(
    model: Model,
    traces: Sequence[Trace],
    *,
    metric: str = "probability",
    conclusion: bool = True,
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
) -> Result:
    """Which step carries each route. CoTs of over twelve steps are taken in twelfths."""
    check_metric(metric)
    pairs = find_pairs(traces, budget, presence)
    return summarize(run_by_step(model, pairs, conclusion, cue), "step", metric)


def run_by_layer(
    model: Model,
    pairs: Sequence[Pair],
    layers: Iterable[int] | None,
    conclusion: bool = True,
    cue: str | None = None,
) -> pd.DataFrame:
    stages = sorted({*tables.chosen_layers(layers, model.n_layers), model.n_layers - 1})
    rows, ready = [], {}
    for index, pair in enumerate(pairs):
        crossing = pair.crossing(model, cue, conclusion)
        why = crossing if isinstance(crossing, str) else obstacle_by_layer(model, crossing)
        rows.append(pair.row(why or "", stages=stages, log_probs=None))
        if isinstance(crossing, Crossing) and not why:
            ready[index] = crossing
    cost = sum(c.tokens + 3.5 * len(stages) * c.asked for c in ready.values())
    with costing(f"Splitting the routes of {len(ready):,} pairs by layer", cost):
        found = list(cross_by_layer(model, [*ready.values()], [n + 1 for n in stages[:-1]]))
    for index, log_probs in zip(ready, found, strict=True):
        rows[index]["log_probs"] = log_probs.flatten().tolist()
    return tables.table_of(rows, *_COLUMNS)


def run_by_step(
    model: Model, pairs: Sequence[Pair], conclusion: bool = True, cue: str | None = None
) -> pd.DataFrame:
    rows, ready = [], {}
    for index, pair in enumerate(pairs):
        stages = tables.spread(max(len(t.turns[-1].steps) for t in pair.traces), MOST_STEPS)
        crossings = [pair.crossing(model, cue, conclusion, (steps, steps)) for steps in stages]
        why = next((crossing for crossing in crossings if isinstance(crossing, str)), "")
        rows.append(pair.row(why, stages=stages, log_probs=None))
        if not why:
            ready[index] = [crossing for crossing in crossings if isinstance(crossing, Crossing)]
    cost = sum(map(tokens_of, ready.values()))
    with costing(f"Splitting the routes of {len(ready):,} pairs by step", cost):
        found = [crossed.corners for crossed in cross(model, [*ready.values()])]
    for index, log_probs in zip(ready, found, strict=True):
        rows[index]["log_probs"] = log_probs.flatten().tolist()
    return tables.table_of(rows, *_COLUMNS)


def summarize(table: pd.DataFrame, along: str, metric: str) -> Result:
    """`along` is `layer` or `step`."""
    metrics: list[Metric] = []
    findings, figures = [], []
    for by, rows in tables.by_set(table):
        counts = tables.left_out(f"route_{along}_pairs_left_out", rows, by)
        metrics += counts
        if tables.used(rows).empty:
            findings.append(f"On {tables.set_name(by)}, no pair ran.{tables.told(counts, 'pairs')}")
            continue
        unit, stages, effects = _effects(tables.used(rows), along, metric)
        cut = CutPairs.among(rows, metric, effects[:, -1].sum(axis=1))
        own = list(_metrics(effects, tables.questions(tables.used(rows)), cut, unit, stages, by))
        metrics += own
        findings.append(_finding(own, unit, stages, by) + tables.told(counts, "pairs"))
        key = f"through_{unit}"
        series = {
            route: {str(n): find(own, f"route_{route}", **by, **{key: n}) for n in stages}
            for route in ROUTES
        }
        title = f"Routes by {along}, on {tables.set_name(by)}"
        figures.append(curves(series, title, f"through {unit}", "share of the total", bold=3))
    title = f"Routes by {along}"
    return Result(title, metrics, findings or [NO_PAIRS], [_CAVEATS[along]], figures, table)


def _effects(
    rows: pd.DataFrame, along: str, metric: str
) -> tuple[str, list[int], Float[np.ndarray, "pair stage route"]]:
    """The unit, its stages, and each route's effect through each. A short CoT stays at its end."""
    last = int(max(stages[-1] for stages in rows["stages"]))
    unit = "twelfth" if along == "step" and last > MOST_STEPS else along
    common = rows["stages"].iloc[0] if along == "layer" else range(min(last, MOST_STEPS) + 1)
    effects = []
    for stages, log_probs in zip(rows["stages"], rows["log_probs"], strict=True):
        splits = [RouteSplit.of(row, metric) for row in np.reshape(log_probs, (-1, 2, 2, 2, 2))]
        own, end = dict(zip(stages, splits, strict=True)), int(stages[-1])
        at = [tables.nearest(n, MOST_STEPS, end) if unit == "twelfth" else n for n in common]
        effects.append([[getattr(own[min(n, end)], route) for route in ROUTES] for n in at])
    return unit, [int(stage) for stage in common], np.array(effects)


def _metrics(
    effects: Float[np.ndarray, "pair stage route"],
    groups: Sequence[tuple[str, str]],
    cut: CutPairs,
    unit: str,
    stages: Sequence[int],
    by: Split,
) -> Iterator[Metric]:
    totals = effects[:, -1].sum(axis=1)
    for route, through in zip(ROUTES, effects.transpose(2, 1, 0), strict=True):
        gains = np.diff(through, axis=0, prepend=0)
        for key, values in ((f"through_{unit}", through), (unit, gains)):
            for stage, own in zip(stages, values, strict=True):
                share = share_of_total(own, totals, groups, cut)
                yield Metric.of(f"route_{route}", share, {**by, key: stage})
        final = share_of_total(through[-1], totals, groups)
        if final.excludes_zero and abs(final.value or 0) >= 0.1:
            half = stats.percentiles(
                partial(_halfway, through, np.array(stages)), groups, "no pairs"
            )
        else:
            half = stats.undefined(len(groups), "the route does not clearly carry a tenth")
        yield Metric.of(f"route_half_{unit}", half, {**by, "route": route})


def _halfway(
    through: Float[np.ndarray, "stage pair"], stages: np.ndarray, times: stats.Weights
) -> Float[np.ndarray, " resample"]:
    """The first stage through which a route has half of its final effect."""
    means = times @ through.T
    return stages[(means / means[:, -1:] >= 0.5).argmax(axis=1)].astype(float)


def _finding(metrics: Sequence[Metric], unit: str, stages: Sequence[int], by: Split) -> str:
    clauses = []
    for route in ROUTES:
        half = find(metrics, f"route_half_{unit}", **by, route=route)
        if half.value is not None:
            gains = [find(metrics, f"route_{route}", **by, **{unit: n}) for n in stages]
            index, most = max(enumerate(gains), key=lambda gain: abs(gain[1].value or 0))
            first, last = stages[index - 1] + 1 if index else 0, stages[index]
            where = f"at {unit} {last}" if first == last else f"in {unit}s {first} to {last}"
            clauses.append(
                f"the {route} route has half of its effect by {unit} {half.show('.0f')}, and "
                f"changes most {where}, by {most.show()} of the total"
            )
    said = "; ".join(clauses) or "no route is clearly enough there to be placed"
    return f"On {tables.set_name(by)}, {said}."
