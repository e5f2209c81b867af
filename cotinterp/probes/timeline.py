"""A probe's running score along a trace, and where it first stays above a threshold."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from cotinterp.engine.model import Model
from cotinterp.probes.features import Tokens, holds, rows_at, with_activations
from cotinterp.probes.origin import ModelOrRun
from cotinterp.probes.positions import BEFORE_ACT, OWN_SPAN, Position
from cotinterp.probes.weights import Weights
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace

SUSTAIN = 3
"""For how many tokens in a row a score must be above its threshold."""
Timeline = Float[np.ndarray, " token"]


def live_span(position: Position) -> str | None:
    """Return the span that a probe of this position follows as a turn is written, if it can."""
    if position.span is None:
        return None if position.step == 0 else "cot"
    span = {BEFORE_ACT: "cot", OWN_SPAN: "generated"}.get(position.span, position.span)
    return span if span in ("cot", "answer", "generated") else None


def watched_tokens(trace: Trace, span: str) -> list[int]:
    """Return the last turn's positions that a live monitor of this span meets."""
    turn = trace.turns[-1]
    if span == "generated":
        return list(range(turn.start, turn.stop))
    if span == "cot" and turn.format == PLAIN.name:  # nothing marks its end while it is written
        return list(range(turn.start, turn.stop - (trace.stop_reason == "stop_token")))
    return list(chain(*turn.steps) if span == "cot" else turn.answer)


def with_watched(traces: Sequence[Trace], model: ModelOrRun, site: str, span: str) -> list[Trace]:
    """Return the traces with the activations of their `watched_tokens`, replayed if need be."""

    def enough(trace: Trace) -> bool:
        return holds(trace, site, watched_tokens(trace, span))

    return with_activations(traces, model, [f"{site}@generated"], enough)


def can_watch(traces: Sequence[Trace], model: ModelOrRun, site: str, span: str) -> bool:
    """Return whether `with_watched` would leave no trace without those activations."""
    stored = (holds(trace, site, watched_tokens(trace, span)) for trace in traces)
    return isinstance(model, Model) or all(stored)


class RunningScore:
    """One probe's score after each token, on all the tokens so far pooled as in training."""

    def __init__(self, weights: Weights, pool: str) -> None:
        self.weights = weights
        self.pool = pool
        self._carry: Tensor | None = None

    def feed(self, tokens: Tokens) -> Float[np.ndarray, "token out"]:
        """Take the next tokens' activations, and return the score after each."""
        rows = tokens.double().cpu()
        value, bias, query = vars(self.weights).values()
        if self.pool == "max":
            rows = self._scan(rows, lambda seen: seen.cummax(0).values)
        if self.pool in ("last", "max"):
            return (rows @ value + bias).numpy()
        # The score is sum(e^logit value) / sum(e^logit); a mean is the case of equal logits. The
        # sums are kept as logarithms against overflow, so the two signs of a value are kept apart.
        logits = rows.new_zeros(len(rows), 1) if query is None else (rows @ query)[:, None]
        values = rows @ value
        parts = [logits, logits + values.clamp(min=0).log(), logits + (-values).clamp(min=0).log()]
        sums = self._scan(torch.cat(parts, dim=1), lambda seen: seen.logcumsumexp(0))
        positive, negative = (sums[:, 1:] - sums[:, :1]).exp().chunk(2, dim=1)
        return (positive - negative + bias).numpy()

    def along(self, trace: Trace, site: str, positions: Sequence[int]) -> Timeline:
        """Feed a trace's activations at these positions, and return the first output after each."""
        return self.feed(rows_at(trace, site, positions))[:, 0] if positions else np.zeros(0)

    def _scan(self, rows: Float[Tensor, "token n"], scan: Callable) -> Float[Tensor, "token n"]:
        """Apply a cumulative `scan`, which goes on from where the last call ended."""
        scanned = scan(rows if self._carry is None else torch.cat([self._carry, rows]))
        self._carry = scanned[-1:]
        return scanned[len(scanned) - len(rows) :]


def peak(scores: Timeline, sustain: int = SUSTAIN) -> float:
    """Return the highest level held for `sustain` tokens. Any threshold below it is crossed."""
    return float(_sustained(scores, sustain).max(initial=-np.inf))


def crossing(
    scores: Timeline, positions: Sequence[int], threshold: float, sustain: int = SUSTAIN
) -> int | None:
    """Return the position by which the score has first been above for `sustain` tokens, if any."""
    above = np.flatnonzero(_sustained(scores, sustain) > threshold)
    return positions[above[0]] if len(above) else None


def _sustained(scores: Timeline, sustain: int) -> Timeline:
    """At each token, the lowest of the last so many scores."""
    padded = np.concatenate([np.full(sustain, -np.inf), scores])
    return sliding_window_view(padded, sustain).min(axis=1)[1:]
