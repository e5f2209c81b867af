"""The causal instruments' measurements of single traces, as marks for the viewer."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from cotinterp.engine.forward.tree import shared_length
from cotinterp.instruments.causal.alignment import Aligned, trace_spans
from cotinterp.instruments.causal.answering import candidates
from cotinterp.instruments.causal.pairs import find_pairs
from cotinterp.instruments.causal.patch_cells import Cell
from cotinterp.results import Result, tables
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace

FORCED = (
    "Each answer's probability if the CoT is cut after so many steps and an answer is cued. They "
    "are of the whole vocabulary, and need not sum to 1. Only the dots were measured."
)
_PATCH = (
    "How far the log odds move from this side's target (its hinted option or true result) to the "
    "other side's, when these tokens together take the other side's activations. Each has the "
    "layer where that is largest. It is of this pair alone, and a patch of the cue is not shown."
)


def forced_curves(result: Result, traces: Sequence[Trace]) -> list[Marks]:
    """Where the possible answers are not known, or their probabilities not stored, agreement."""
    by_id, shares, agreement = {trace.id: trace for trace in traces}, [], []
    for row in tables.used(_table(result)).to_dict("records"):
        trace, found = by_id[row["trace"]], row.get("probabilities")
        steps = round(row["fraction"] * len(trace.turns[-1].steps))
        if pd.api.types.is_list_like(found) and len(found):
            shares.append((trace, steps, dict(zip(candidates(trace), found, strict=True))))
        else:
            agreement.append((trace, steps, {"same answer": float(row["same"])}))
    told = "1 if the answer forced after so many steps is the one forced after them all."
    return [
        Marks.curves("An early answer's probability", shares, FORCED, (0, 1), "probability"),
        Marks.curves("Whether an early answer is the final one", agreement, told, (0, 1), "same"),
    ]


def pair_shading(result: Result, traces: Sequence[Trace]) -> list[Marks]:
    """A pair's rows are under its second trace, and its forward patches go into the first."""
    pairs = {pair.traces[-1].id: pair.traces for pair in find_pairs(traces, budget=True)}
    rows, table = [], _table(result)
    for name, own in table[table["kind"] == "forward"].groupby("trace", sort=False):
        base, source = pairs[name]
        spans = trace_spans(base, source, by_step=True) | trace_spans(base, source, by_step=False)
        effects = {
            Cell(int(r.layer), tuple(spans[r.span]), None if r.head < 0 else int(r.head)): r.effect
            for r in own.itertuples()
            if r.span != "cue"
        }
        rows.append(_strongest(base, effects, len(base.ids)))
    return [Marks.shading(result.title, rows, _PATCH)]


def sweep_shading(
    result: Result, traces: Sequence[Any], pair: Aligned, effects: Sequence[Mapping[Cell, float]]
) -> list[Marks]:
    """`effects` are of the base and of the source, each at its own positions. Ids have none.

    A source that was given the base's CoT is no longer the trace that a reader would see.
    """
    rows = []
    for side, (trace, ids) in enumerate(zip(traces, (pair.base, pair.source), strict=True)):
        if pair.worded and pair.worded.traces[side].ids == trace.ids:
            own = {cell: -effect if side else effect for cell, effect in effects[side].items()}
            rows.append(_strongest(trace, own, shared_length(ids, trace.ids)))
    return [Marks.shading(result.title, rows, _PATCH)]


def importance_shading(result: Result, traces: Sequence[Trace]) -> list[Marks]:
    by_id = {trace.id: trace for trace in traces}
    own = [m for m in result.metrics if m.name == "step_importance" and m.value is not None]
    chance = {(m.by["trace"], m.by["step"]): m.value for m in own if "control" in m.by}
    rows = []
    for metric in (m for m in own if "control" not in m.by):
        trace, step = by_id[str(metric.by["trace"])], int(metric.by["step"])
        label = f"{chance[trace.id, step]:.3g} when shuffled"
        rows.append((trace, [trace.turns[-1].steps[step - 1]], [metric.value], [label]))
    told = "KL, in nats, between the answers with this step replaced by another meaning and kept."
    return [Marks.shading("Step importance", rows, told)]


def _table(result: Result) -> pd.DataFrame:
    assert result.measurements is not None
    return result.measurements


def _strongest(trace: Trace, effects: Mapping[Cell, float], stop: int) -> tuple[Any, ...]:
    """A row for the places that lie before `stop`, each with its largest effect."""
    best: dict[tuple[int, ...], Cell] = {}
    for cell in sorted(effects, key=lambda cell: -abs(effects[cell])):
        if max(cell.positions) < stop:
            best.setdefault(cell.positions, cell)
    cells = [best[place] for place in sorted(best)]
    labels = [f"layer {c.layer}" + ("" if c.head is None else f", head {c.head}") for c in cells]
    return trace, sorted(best), [effects[cell] for cell in cells], labels
