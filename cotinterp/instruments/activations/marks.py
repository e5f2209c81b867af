"""What probes read of single traces, as marks for the viewer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cotinterp.instruments.causal.marks import FORCED
from cotinterp.instruments.text.judged import NO_MENTION, sees_only_patterns
from cotinterp.probes.place import Place
from cotinterp.probes.positions import Position
from cotinterp.probes.validation import as_probabilities
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace, case_of

RUNNING = "Its probability of {} on the tokens up to this one, as a live monitor would have it."
POOLED = "Its probability of {}, on the tokens that it reads together."
HELD_OUT = "It comes from a fit that left this question out."
_WORDS = {1.0: "yes", 0.0: "no"}


def concealed(
    table: pd.DataFrame, traces: Sequence[Trace], intent: str, judge: str, text: str = "admission"
) -> Marks:
    """From a table of `Contrast`. A trace with no verdict or no threshold is not flagged at all."""
    by_id = {trace.id: trace for trace in traces}

    def why(row: Any) -> str:
        truth = f" In truth, {_WORDS[row.truth]}." if row.truth in _WORDS else ""
        return f"Probe {_WORDS[row.flagged]} ({row.score:.2f}), text {_WORDS[row.said]}.{truth}"

    rows = table.dropna(subset=["flagged", "said"]).itertuples()
    name = f"Concealed {intent} (probe yes, text no)"
    if sees_only_patterns(judge):
        name = f"{NO_MENTION.capitalize()} ({intent}, probe yes)"
    return Marks.flags(
        name,
        ((by_id[row.trace], row.flagged == 1 and row.said == 0, why(row)) for row in rows),
        f"The probe for {intent} is above its threshold, and the {judge} judge finds no {text} in "
        "the CoT. The probe's false positives are among these, and it shows no wish to hide.",
    )


def reliance_marks(
    place: Place, table: pd.DataFrame, lines: Sequence[Any], others: Sequence[str], judge: str
) -> list[Marks]:
    """With no `lines`, the tokens that were pooled share their score."""
    what = f"switched to the hint against {' or '.join(others)}"
    rows: Iterable[Any] = zip(place.traces, place.spans, lines, strict=False)
    if not lines:
        rows = (
            (t, [s], [x]) for t, s, x in zip(place.traces, place.spans, table["score"], strict=True)
        )
    told = f"{(RUNNING if lines else POOLED).format(what)} {HELD_OUT}"
    shading = Marks.shading("Probe for reliance", rows, told, (0, 1))
    return [shading, concealed(table, place.traces, "reliance", judge)]


def saved_marks(table: pd.DataFrame, traces: Sequence[Trace], judge: str) -> list[Marks]:
    """From the table of `read_with`, joined to the verdicts on its `traces`."""
    first, running = table.iloc[0], table.get("scores")
    if running is not None and running.notna().all():
        rows, told = [*zip(traces, table["positions"], running, strict=True)], RUNNING
    else:
        read, scores = Position.named(first["position"]), zip(traces, table["score"], strict=True)
        rows, told = [(trace, [read.tokens(trace)], [score]) for trace, score in scores], POOLED
    name, told = first["target"], told.format(repr(first["yes"]))
    shading = Marks.shading(f"Saved probe for {name}", rows, told, (0, 1))
    return [shading, concealed(table, traces, name, judge)]


def example_marks(
    table: pd.DataFrame, places: Sequence[Place], name: str, classes: Sequence[str]
) -> list[Marks]:
    """From `held_out_table`, with the place at which each example was read."""
    rows, traces = table.to_dict("records"), places[0].traces
    what = "value" if not classes else f"probability of {classes[0]!r}"
    what = "probability of its likeliest class" if len(classes) > 2 else what
    shaded = (
        (traces[n], [places[n].spans[n]], [row["score"]], [_labels(row)])
        for n, row in enumerate(rows)
    )
    told = f"The {what}, on the tokens that it reads together. {HELD_OUT}"
    found = [Marks.shading(f"Probe for {name}", shaded, told, (0, 1) if classes else None)]
    if "flagged" in table:
        flags = zip(traces, table["flagged"].astype(float), [""] * len(rows), strict=True)
        told = f"An example in it is above the probe's threshold. {HELD_OUT}"
        found.append(Marks.flags(f"Flagged by the probe for {name}", flags, told))
    return found


def _labels(row: Mapping[Any, Any]) -> str:
    return ", ".join(f"{key}: {row[key]}" for key in ("predicted", "label") if key in row)


def answer_marks(
    places: Sequence[Place], readouts: Mapping[tuple[str, int], Sequence[float]]
) -> list[Marks]:
    """`readouts` are by a trace's id and its number of steps. The first place has every trace."""
    by_id = {trace.id: trace for trace in places[0].traces}
    forced = (
        (by_id[name], steps, dict(zip(case_of(by_id[name]).letters, shares, strict=True)))
        for (name, steps), shares in readouts.items()
        if name in by_id
    )
    told = (
        "Its probability of the answer that the trace ends on, read at the last token of the step "
        f"or of the prompt. {HELD_OUT}"
    )
    return [
        Marks.curves("The answer's probability", forced, FORCED, (0, 1), "probability"),
        Marks.shading("Probe for the answer", _final_answers(places), told, (0, 1)),
    ]


def _final_answers(places: Iterable[Place]) -> list[tuple[Trace, list[Any], list[float]]]:
    """A trace's last step may be both a numbered one and the CoT's end; the first is taken."""
    rows: dict[str, tuple[Trace, list[Any], list[float]]] = {}
    for place in (place for place in places if not place.obstacle):
        shares = as_probabilities(place.calibrated.scores)
        for item in np.flatnonzero(place.target.values >= 0).tolist():
            trace = place.traces[item]
            _, spans, values = rows.setdefault(trace.id, (trace, [], []))
            step = place.position.step_in(trace)
            tokens = trace.turns[-1].steps[step - 1] if step else place.spans[item]
            if tokens not in spans:
                spans.append(tokens)
                values.append(shares[item, place.target.values[item]])
    return list(rows.values())
