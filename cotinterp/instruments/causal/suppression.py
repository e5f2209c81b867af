"""Attention suppression, after Thought Anchors: what hiding a step does to each later one."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from cotinterp.engine.exactness import mask_obstacle
from cotinterp.engine.inputs import place_on
from cotinterp.engine.interventions.suppression import suppress
from cotinterp.engine.model import Model
from cotinterp.instruments.causal.importance import TRACES_SHOWN
from cotinterp.plots.charts import heat_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.traces.trace import Trace, many

_CAVEATS = (
    "As in Thought Anchors' code, `suppression_log_kl` is the logarithm of KL(plain, masked) of "
    "the next token at a temperature of 0.6, averaged over the later step's tokens, with the text "
    "fixed. Unlike there, the whole vocabulary counts. `suppression_effect` is the mean KL itself, "
    "at a temperature of 1. Both are exact for the trace, so they have no interval. A step affects "
    "the next one partly by mere adjacency, and what a later step repeats can be read from there "
    "instead.",
)
_MEASURES = {
    "effects": ("suppression_effect", "KL, in nats a token"),
    "log_effects": ("suppression_log_kl", "mean log KL"),
}
"""By column. A table of an older run has only the first."""


def measure_suppression(model: Model, traces: Trace | Sequence[Trace]) -> Result:
    """Hide each step in turn from all that follows it. A trace costs half a replay a step."""
    return summarize(run(model, many(traces)))


def run(model: Model, traces: Sequence[Trace]) -> pd.DataFrame:
    """A row for each hidden step, with its effect on every step and then on the answer."""
    network, rows = model._network, []
    tables.check_distinct(traces)
    spans = [[*t.turns[-1].steps, *filter(None, [t.turns[-1].answer])] for t in traces]
    cost = sum(own[-1].stop - span.stop for own in spans for span in own)
    cost += sum(len(trace.ids) for trace in traces)
    barred = mask_obstacle(network)
    with costing(f"Suppressing {sum(map(len, spans)):,} steps", cost):
        for trace, own in zip(traces, spans, strict=True):
            if barred or len(own) < 2:
                rows.append(tables.row_of(trace, barred or "nothing follows a step"))
                continue
            effects, logs = suppress(network, trace.ids, place_on(network, [trace])[0], own)
            answered = bool(trace.turns[-1].answer)
            for index, span in enumerate(own[:-1]):
                found = {"effects": effects[index].tolist(), "log_effects": logs[index].tolist()}
                rows.append(tables.row_of(trace, step=trace.text(span), answered=answered) | found)
    return tables.table_of(rows, "step", *_MEASURES, "answered")


def summarize(table: pd.DataFrame) -> Result:
    metrics = tables.left_out("suppression_left_out", table.drop_duplicates("trace"), {})
    findings = [tables.told(metrics, "traces").strip()] * bool(metrics)
    figures: list[Figure] = []
    for name, rows in tables.used(table).groupby("trace", sort=False):
        answered = bool(rows["answered"].iloc[0])
        measured = [key for key in _MEASURES if key in rows and rows[key].notna().all()]
        matrices = {key: np.array(rows[key].tolist(), dtype=float) for key in measured}
        for key, matrix in matrices.items():
            metrics += _metrics(_MEASURES[key][0], matrix, str(name), answered)
        effects, unit = matrices[measured[-1]], _MEASURES[measured[-1]][1]
        later = np.nanmean(effects, axis=1)
        if len(figures) < TRACES_SHOWN:
            steps = [str(number) for number in range(1, len(effects) + 2)]
            columns = [*steps[1:-1], "answer" if answered else steps[-1]]
            axes, best = ("later step", "hidden step", unit), int(later.argmax())
            title = f"Attention suppression in {name}"
            figures.append(heat_map(effects[:, 1:], columns, steps[:-1], title, axes, signed=False))
            findings.append(
                f"In {name}, hiding step {best + 1} ({rows['step'].iloc[best].strip()[:80]!r}) "
                f"changes what follows the most: {later[best]:.2f} ({unit}), against "
                f"{np.median(later):.2f} for the median step."
            )
    findings = findings or ["There were no traces to suppress steps in."]
    return Result("Attention suppression", metrics, findings, _CAVEATS, figures, table)


def _metrics(
    name: str, effects: Float[np.ndarray, "hidden later"], trace: str, answered: bool
) -> Iterator[Metric]:
    """Each step's mean effect on all that follows, and its effect on the answer."""
    for step, row in enumerate(effects):
        by: Split = {"trace": trace, "step": step + 1}
        yield Metric(name, float(np.nanmean(row)), None, None, len(effects) - step, by)
        if answered:
            yield Metric(name, float(row[-1]), None, None, 1, {**by, "on": "answer"})
