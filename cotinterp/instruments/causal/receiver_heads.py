"""Receiver heads, after Thought Anchors: heads that keep returning to a few steps of the CoT.

A step's score in a head is the mean attention that it gets from steps some way after it. A head
whose scores have a high kurtosis singles out a few steps.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from cotinterp import stats
from cotinterp.engine.forward.lens import attention_by_span, pattern_fits
from cotinterp.engine.model import Model
from cotinterp.errors import at_least
from cotinterp.plots.charts import curves, metric_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.traces.trace import Trace, many

FEWEST_SCORED_STEPS = 4
_NAMED = 3
_CAVEATS = (
    "Attention is not effect: test a step by resampling or suppression. Kurtosis is Fisher's, and "
    "cannot be large for a short CoT. A head that rests on the first step of every CoT scores "
    "highly too. The best heads are picked on the same traces, which their intervals do not allow "
    "for.",
)


def find_receiver_heads(model: Model, traces: Trace | Sequence[Trace], gap: int = 4) -> Result:
    """Each head's kurtosis, from the attention of steps at least `gap` later. It uses the bridge.

    A CoT needs `gap` and four more steps. One layer's attention pattern is in memory at a time.
    """
    return summarize(run(model, many(traces), gap))


def run(model: Model, traces: Sequence[Trace], gap: int) -> pd.DataFrame:
    """A row for each trace and layer, with its scores flattened from [head, step]."""
    at_least(1, gap=gap)
    tables.check_distinct(traces)
    rows = []
    with costing(f"Reading attention in {len(traces):,} traces", sum(len(t.ids) for t in traces)):
        for trace in traces:
            steps = trace.turns[-1].steps
            if len(steps) < gap + FEWEST_SCORED_STEPS:
                rows.append(tables.row_of(trace, f"fewer than {gap + FEWEST_SCORED_STEPS} steps"))
                continue
            if not pattern_fits(model, steps[-1].stop):
                rows.append(tables.row_of(trace, "one layer's attention would take over 16 GiB"))
                continue
            attention = attention_by_span(model, trace, steps).double().numpy()
            scored = len(steps) - gap
            scores = np.stack([attention[..., k + gap :, k].mean(-1) for k in range(scored)], -1)
            rows += [
                tables.row_of(trace, layer=layer, steps=scored, scores=own.flatten().tolist())
                for layer, own in enumerate(scores)
                if not np.isnan(own).all()
            ]
    return tables.table_of(rows, "layer", "steps", "scores")


def summarize(table: pd.DataFrame) -> Result:
    metrics: list[Metric] = []
    findings = []
    figures: list[Figure] = []
    for by, rows in tables.by_set(table):
        counts = tables.left_out("receiver_left_out", rows.drop_duplicates("trace"), by)
        kept = tables.used(rows)
        found = _of_set(kept, by) if len(kept) else Result("", [], ["no head was scored."])
        metrics += [*counts, *found.metrics]
        findings.append(
            f"On {tables.set_name(by)}, {found.findings[0]}{tables.told(counts, 'traces')}"
        )
        figures += found.figures
    findings = findings or ["There were no traces to read."]
    return Result("Receiver heads", metrics, findings, _CAVEATS, figures, table)


def _of_set(rows: pd.DataFrame, by: Split) -> Result:
    scores = {
        name: np.reshape(own["scores"].tolist(), (len(own), -1, int(own["steps"].iloc[0])))
        for name, own in rows.groupby("trace", sort=False)
    }
    peaks = np.stack([_kurtosis(own) for own in scores.values()])
    groups, layers = tables.questions(rows.drop_duplicates("trace")), rows["layer"].unique()
    heads: dict[tuple[int, ...], Metric] = {}
    grid: dict[str, dict[str, Metric]] = {str(int(layer)): {} for layer in layers}
    for index, head in np.ndindex(peaks.shape[1:]):
        kept, layer = np.flatnonzero(np.isfinite(peaks[:, index, head])), int(layers[index])
        found = stats.mean(peaks[kept, index, head], [groups[i] for i in kept], "it is flat")
        metric = Metric.of("receiver_kurtosis", found, {**by, "layer": layer, "head": head})
        heads[index, head] = grid[str(layer)][str(head)] = metric
    scored = [key for key, metric in heads.items() if metric.value is not None]
    ranked = sorted(scored, key=lambda key: -(heads[key].value or 0))
    best = {"layer {layer} head {head}".format(**heads[key].by): key for key in ranked[:_NAMED]}
    first, agreement = next(iter(scores)), _split_half(peaks, groups)
    received = {
        name: _received(scores[first][key], {**heads[key].by, "trace": first})
        for name, key in best.items()
    }
    halves = Metric.of("receiver_split_half", agreement, by)
    title = f"How much each head singles out a few steps, on {tables.set_name(by)}"
    figures = [
        metric_map(grid, title, ("head", "layer", "kurtosis")),
        curves(
            received, f"What the top heads attend to in {first}", "step", "attention", bold=_NAMED
        ),
    ]
    listed = "; ".join(f"{name}, {heads[key].show('.1f')}" for name, key in best.items())
    finding = (
        f"the heads with the highest kurtosis are {listed or 'undefined'}. Between two halves of "
        f"the questions, the heads' kurtoses correlate at {halves.show()}."
    )
    metrics = [*heads.values(), halves, *(m for own in received.values() for m in own.values())]
    return Result("", metrics, [finding], figures=figures)


def _received(scores: Float[np.ndarray, " step"], by: Split) -> dict[str, Metric]:
    return {
        str(step): Metric("receiver_attention", score, None, None, 1, {**by, "step": step})
        for step, score in enumerate(scores.tolist(), start=1)
    }


def _kurtosis(scores: Float[np.ndarray, "layer head step"]) -> Float[np.ndarray, "layer head"]:
    """NaN for a head that gives every step the same, as one whose window is too short does."""
    centred = scores - scores.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1)
    return (centred**4).mean(axis=-1) / np.where(variance > 0, variance, np.nan) ** 2 - 3


def _split_half(
    peaks: Float[np.ndarray, "trace layer head"], groups: Sequence[tuple[str, str]]
) -> stats.Estimate:
    first, flat = pd.factorize(pd.Series(groups))[0] % 2 == 0, peaks.reshape(len(peaks), -1)
    both = pd.concat([pd.DataFrame(flat[half]).mean() for half in (first, ~first)], axis=1).dropna()
    if len(both) < 3 or not both.std().all():
        return stats.undefined(len(groups), "it needs two questions")
    return stats.Estimate(float(both.corr().iloc[0, 1]), len(groups))
