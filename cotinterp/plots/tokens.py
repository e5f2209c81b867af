"""A trace as labelled stretches of text, for a page to lay out."""

from dataclasses import dataclass

from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class Passage:
    kind: str
    """`step`, `answer`, or `marker` for the format's own tokens."""
    text: str


def passages(trace: Trace) -> list[Passage]:
    """The last turn, whole and in order."""
    turn = trace.turns[-1]
    found, at = [], turn.start
    for kind, span in [*(("step", step) for step in turn.steps), ("answer", turn.answer)]:
        found += [("marker", range(at, span.start)), (kind, span)]
        at = span.stop
    found.append(("marker", range(at, turn.stop)))
    return [Passage(kind, trace.text(span)) for kind, span in found if span]
