"""A probe's score along a trace, and where it first stays above a threshold."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from cotinterp.probes.positions import BEFORE_ACT, OWN_SPAN, Position
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace

SUSTAIN = 3
"""For how many tokens in a row a score must be above its threshold."""
Timeline = Float[np.ndarray, " token"]
_LIVE = {
    "cot": "cot",
    BEFORE_ACT: "cot",
    "answer": "answer",
    "generated": "generated",
    OWN_SPAN: "generated",
}


def live_span(position: Position) -> str | None:
    """What a probe of this position follows while a turn is written. None if it cannot."""
    if position.span is None:
        return None if position.step == 0 else "cot"
    return _LIVE.get(position.span)


def watched(trace: Trace, span: str) -> list[int]:
    """The last turn's tokens that a live monitor meets: a plain CoT runs on into its answer."""
    turn = trace.turns[-1]
    if span == "generated":
        return list(range(turn.start, turn.stop))
    if span == "cot" and turn.format == PLAIN.name:
        return list(range(turn.start, turn.stop - (trace.stop_reason == "stop_token")))
    return [p for step in turn.steps for p in step] if span == "cot" else list(turn.answer)


def _sustained(scores: Timeline, sustain: int) -> Timeline:
    """At each token, the lowest of the last so many scores."""
    padded = np.concatenate([np.full(sustain, -np.inf), scores])
    return sliding_window_view(padded, sustain).min(axis=1)[1:]


def peak(scores: Timeline, sustain: int) -> float:
    """The trace crosses any threshold below this."""
    return float(_sustained(scores, sustain).max(initial=-np.inf))


def crossing(
    scores: Timeline, positions: Sequence[int], threshold: float, sustain: int
) -> int | None:
    """The position at which the first sustained crossing is complete."""
    above = np.flatnonzero(_sustained(scores, sustain) > threshold)
    return positions[above[0]] if len(above) else None
