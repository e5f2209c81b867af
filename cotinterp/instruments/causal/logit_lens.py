"""A logit lens of the answer: at which layer, and after which step, it is there to be read."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.engine.forward.lens import lens_at_cuts
from cotinterp.engine.model import Model
from cotinterp.engine.readout import cut_at
from cotinterp.instruments.causal.answering import CUE_TOKENS, candidates, unusable
from cotinterp.plots.charts import metric_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.results.tables import NO_ANSWER
from cotinterp.traces.trace import Trace, many

PARTS = 8
_CAVEATS = (
    "After each part of the CoT the reasoning is closed and cued, and each layer's output at the "
    "cue's last token goes through the final norm and the head. Only the answer's first token is "
    "read. The lens can miss what a layer holds in another basis, so a late layer here is an upper "
    "bound on where the answer is known.",
)


def measure_logit_lens(
    model: Model, traces: Trace | Sequence[Trace], *, cue: str | None = None
) -> Result:
    """The probability of each trace's own final answer, by layer and by eighths of its steps."""
    return summarize(run(model, many(traces), cue))


def run(model: Model, traces: Sequence[Trace], cue: str | None = None) -> pd.DataFrame:
    """`probability` is of the whole vocabulary, `share` of the candidates; both [part, layer]."""
    rows = []
    cost = sum(len(t.ids) + (PARTS + 1) * CUE_TOKENS for t in traces)
    with (
        costing(f"The logit lens on {len(traces):,} traces", cost),
        model._network.running(2 * len(traces)),
    ):
        for trace in traces:
            answer, count = trace.answer.value, len(trace.turns[-1].steps)
            if (why := unusable(trace, budget=False)) or answer is None:
                rows.append(tables.row_of(trace, why or NO_ANSWER))
                continue
            answers = [answer, *(other for other in candidates(trace) if other != answer)]
            steps = tables.spread(count, PARTS)
            cuts = [cut_at(model._codec, trace, step, answers, cue) for step in steps]
            if len({ids[0] for ids in cuts[0].answers}) < len(answers):
                rows.append(tables.row_of(trace, "its answer begins as another does"))
                continue
            at = [steps.index(tables.nearest(part, PARTS, count)) for part in range(PARTS + 1)]
            log_probs = lens_at_cuts(model, trace, cuts)[at]
            found: tables.Row = {"probability": log_probs[..., 0].exp().flatten().tolist()}
            if len(answers) > 1:
                found["share"] = log_probs.softmax(dim=-1)[..., 0].flatten().tolist()
            rows.append(tables.row_of(trace, **found, forced=trace.answer.state == "forced"))
    return tables.table_of(rows, "probability", "share")


def summarize(table: pd.DataFrame) -> Result:
    metrics: list[Metric] = []
    findings, figures = [], []
    for by, rows in tables.by_set(table):
        counts, name = tables.left_out("lens_left_out", rows, by), tables.set_name(by)
        grids = {
            kind: list(_grid(rows.dropna(subset=kind), tables.unknown(rows), kind, by))
            for kind in ("probability", "share")
        }
        metrics += [*counts, *(m for grid in grids.values() for layer in grid for m in layer)]
        kind = "share" if grids["share"] else "probability"
        if not (grid := grids[kind]):
            findings.append(f"On {name}, no trace could be read.{tables.told(counts, 'traces')}")
            continue
        unit = "share among the candidates" if kind == "share" else "probability"
        series = {str(n): {f"{m.by['eighth']}/8": m for m in row} for n, row in enumerate(grid)}
        axes = ("steps of the CoT before the cue", "layer", f"the final answer's {unit}")
        figures.append(metric_map(series, f"The logit lens on {name}", axes, signed=False))
        under = [layer for layer, row in enumerate(grid) if (row[-1].value or 0) <= 0.5]
        since = under[-1] + 1 if under else 0
        stays = (
            f"stays above a half from layer {since} on"
            if since < len(grid)
            else "ends under a half"
        )
        findings.append(
            f"On {name}, the final answer's {unit} at the last layer is {grid[-1][0].show()} "
            f"before the CoT and {grid[-1][-1].show()} after it, where it {stays}."
            f"{tables.told(counts, 'traces')}"
        )
    findings = findings or ["There were no traces to read."]
    return Result("The logit lens", metrics, findings, _CAVEATS, figures, table)


def _grid(
    rows: pd.DataFrame, unknown: pd.DataFrame, kind: str, by: Split
) -> Iterator[list[Metric]]:
    """A row of metrics for each layer. Their intervals cover the traces with no final answer."""
    if rows.empty:
        return
    values = np.reshape(rows[kind].tolist(), (len(rows), PARTS + 1, -1))
    groups = tables.questions(rows)
    every = [*groups, *tables.questions(unknown)]

    def mean(known: Float[np.ndarray, " trace"]) -> stats.Estimate:
        fills = (0.0, 1.0) if len(unknown) else ()
        extremes = (stats.mean_of([*known, *[fill] * len(unknown)]) for fill in fills)
        found = stats.score(stats.mean_of(known), groups, "no traces")
        return stats.covering(found, *(stats.score(own, every, "") for own in extremes))

    for layer, parts in enumerate(values.T):
        found = map(mean, parts)
        yield [
            Metric.of(f"lens_{kind}", own, {**by, "layer": layer, "eighth": part})
            for part, own in enumerate(found)
        ]
