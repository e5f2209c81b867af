"""Receiver heads, after Thought Anchors: heads that keep returning to a few steps of the CoT.

A step's score in a head is the mean attention that it gets from steps some way after it. A head
whose scores have a high kurtosis singles out a few steps.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.causal import tables
from cotinterp.engine.lens import attention_by_span
from cotinterp.engine.model import Model
from cotinterp.plots.charts import curves, metric_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result
from cotinterp.traces.trace import Trace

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
    return summarize(run(model, tables.many(traces), gap))


def run(model: Model, traces: Sequence[Trace], gap: int) -> pd.DataFrame:
    """A row for each trace and layer, with its scores flattened from [head, step]."""
    tables.at_least(1, gap=gap)
    tables.check_distinct(traces)
    rows = []
    with costing(f"Reading attention in {len(traces):,} traces", sum(len(t.ids) for t in traces)):
        for trace in traces:
            steps = trace.turns[-1].steps
            if len(steps) < gap + FEWEST_SCORED_STEPS:
                rows.append(tables.row_of(trace, f"fewer than {gap + FEWEST_SCORED_STEPS} steps"))
                continue
            attention = attention_by_span(model, trace.ids, steps).double().numpy()
            scored = len(steps) - gap
            scores = np.stack([attention[..., k + gap :, k].mean(-1) for k in range(scored)], -1)
            rows += [
                tables.row_of(trace, layer=layer, steps=scored, scores=own.flatten().tolist())
                for layer, own in enumerate(scores)
                if not np.isnan(own).all()
            ]
    return tables.table_of(rows, "layer", "steps", "scores")


def summarize(table: pd.DataFrame) -> Result:
    metrics = tables.left_out("receiver_left_out", table.drop_duplicates("trace"), {})
    note, rows = tables.told(metrics, "traces"), tables.used(table)
    if rows.empty:
        return Result("Receiver heads", metrics, [f"No head was scored.{note}"], measurements=table)
    scores = {
        name: np.reshape(own["scores"].tolist(), (len(own), -1, int(own["steps"].iloc[0])))
        for name, own in rows.groupby("trace", sort=False)
    }
    peaks = np.stack([_kurtosis(own) for own in scores.values()])
    groups, layers = tables.questions(rows.drop_duplicates("trace")), rows["layer"].unique()
    heads = {}
    for index, head in np.ndindex(peaks.shape[1:]):
        kept = np.flatnonzero(np.isfinite(peaks[:, index, head]))
        found = stats.mean(
            peaks[kept, index, head], [groups[i] for i in kept], "its scores are flat"
        )
        by = {"layer": int(layers[index]), "head": head}
        heads[index, head] = Metric.of("receiver_kurtosis", found, by)
    best = sorted(heads, key=lambda key: -np.nan_to_num(np.float64(heads[key].value), nan=-np.inf))[
        :_NAMED
    ]
    names = {key: "layer {layer} head {head}".format(**heads[key].by) for key in best}
    first, agreement = next(iter(scores)), _split_half(peaks, groups)
    received = {
        names[key]: {
            str(step): Metric(
                "receiver_attention",
                float(score),
                None,
                None,
                1,
                {**heads[key].by, "trace": first, "step": step},
            )
            for step, score in enumerate(scores[first][key], start=1)
        }
        for key in best
    }
    metrics += [*heads.values(), agreement, *(m for own in received.values() for m in own.values())]
    grid = {
        str(int(layer)): {str(head): heads[index, head] for head in range(peaks.shape[2])}
        for index, layer in enumerate(layers)
    }
    figures = [
        metric_map(
            grid, "How much each head singles out a few steps", ("head", "layer", "kurtosis")
        ),
        curves(
            received,
            f"What those heads attend to in {first}",
            "step",
            "mean attention",
            bold=_NAMED,
        ),
    ]
    listed = "; ".join(f"{names[key]}, {heads[key].show('.1f')}" for key in best)
    finding = (
        f"The heads with the highest kurtosis are {listed}. Between two halves of the questions, "
        f"the heads' kurtoses correlate at {agreement.show()}.{note}"
    )
    return Result("Receiver heads", metrics, [finding], _CAVEATS, figures, table)


def _kurtosis(scores: Float[np.ndarray, "layer head step"]) -> Float[np.ndarray, "layer head"]:
    """NaN for a head that gives every step the same, as one whose window is too short does."""
    centred = scores - scores.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1)
    return (centred**4).mean(axis=-1) / np.where(variance > 0, variance, np.nan) ** 2 - 3


def _split_half(
    peaks: Float[np.ndarray, "trace layer head"], groups: Sequence[tuple[str, str]]
) -> Metric:
    first = pd.factorize(pd.Series(groups))[0] % 2 == 0
    halves = [
        pd.DataFrame(peaks[half].reshape(-1, peaks[0].size)).mean() for half in (first, ~first)
    ]
    both = pd.concat(halves, axis=1).dropna()
    if len(both) < 3 or not both.std().all():
        return Metric.of(
            "receiver_split_half", stats.undefined(len(groups), "it needs two questions"), {}
        )
    return Metric("receiver_split_half", float(both.corr().iloc[0, 1]), None, None, len(groups))
