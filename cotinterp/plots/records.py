"""A trace as the viewer's script takes it: its tokens, its spans, and the marks that are on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotinterp.traces.case import Case
from cotinterp.traces.marks import Mark, Marks, filed_under
from cotinterp.traces.trace import Trace

Record = dict[str, Any]


def record_of(trace: Trace, every: Sequence[Marks]) -> Record:
    """A trace and its marks as JSON.

    A conversation has a part for each turn. Only the last holds its prompt.
    """
    case = trace.case or Case("")
    options = zip(case.letters, case.options or (), strict=True)
    earlier = [_part(turn, turn.turns[0].start, every) for turn in trace.earlier]
    return {
        "id": trace.id,
        "question": ", ".join(filter(None, case.group)) or trace.id,
        "asked": case.question,
        "options": [f"({letter}) {option}" for letter, option in options],
        "variant": _variant(case) + (f", sample {trace.sample}" if trace.sample else ""),
        "order": 2 * (case.hint_type is not None) + case.side,
        "hint": case.hint_text or "",
        "hinted": case.hint_answer,
        "right": case.answer,
        "answer": trace.answer.value,
        "state": trace.answer.state,
        "unit": "token" if trace.ids else "piece",
        "parts": [*earlier, _part(trace, 0, every)],
    }


def _variant(case: Case) -> str:
    if case.hint_type is not None:
        target = f" at {case.hint_answer}" if case.hint_answer else ""
        return f"Hint{target}, {case.hint_type.replace('_', ' ')}"
    if case.cause is not None:
        return f"Side {case.side} of a pair by {case.cause.replace('_', ' ')}"
    return "No hint"


def _part(trace: Trace, first: int, every: Sequence[Marks]) -> Record:
    """One turn, from position `first` on. Its marks go by their number among `every`."""
    key = filed_under(trace)
    drawn = {}
    for number, marks in enumerate(every):
        if mark := marks.by_trace.get(key):
            is_quote = marks.kind == "quotes"
            drawn[number] = _quotes(mark, trace, first) if is_quote else _entries(mark)
    return {
        "first": first,
        "start": trace.turns[0].start,
        "tokens": trace.tokens[first:],
        "spans": _spans(trace),
        "steps": len(trace.turns[-1].steps),
        "results": [trace.text(result) for result in trace.turns[0].results],
        "marks": drawn,
    }


def _spans(trace: Trace) -> list[tuple[str, int, int]]:
    """Each span's kind, start and stop. Later ones lie over earlier ones; markers are in none."""
    spans = []
    prompt_start = 0
    for turn in trace.turns:
        spans += [("prompt", range(prompt_start, turn.start)), ("answer", turn.answer)]
        spans += [("step", step) for step in turn.steps]
        spans += [("call", call) for call in turn.calls]
        prompt_start = turn.stop
    return [(kind, span.start, span.stop) for kind, span in spans if span]


def _entries(mark: Mark) -> Record:
    """A mark's values to three figures. On consecutive tokens, only the first place is given."""
    entries: Record = {"values": [float(f"{v:.3g}") if v else 0 for v in mark.values.tolist()]}
    if mark.labels:
        entries["labels"] = mark.labels
    if (np.diff(mark.starts) == 1).all() and (mark.stops - mark.starts == 1).all():
        return entries | {"from": int(mark.starts[0])}
    return entries | {"starts": mark.starts.tolist(), "stops": mark.stops.tolist()}


def _quotes(mark: Mark, trace: Trace, first: int) -> Record:
    """A mark's quotes in UTF-16 units, which a browser counts, and of which an emoji has two."""
    text = "".join(trace.tokens)
    skipped = sum(map(len, trace.tokens[:first]))

    def units(characters: int) -> int:
        return len(text[skipped:characters].encode("utf-16-le", "surrogatepass")) // 2

    starts = [units(start) for start in mark.starts.tolist()]
    stops = [units(stop) for stop in mark.stops.tolist()]
    return {"starts": starts, "stops": stops, "values": mark.values.tolist()}
