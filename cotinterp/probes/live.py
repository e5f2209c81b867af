"""The live monitor: a probe scores each token as it is written, from the pass that writes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import logit
from torch import Tensor

from cotinterp.engine.decode.watching import Watch, Watcher
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.probes.origin import Origin
from cotinterp.probes.positions import Position
from cotinterp.probes.probe import Probe, Watched
from cotinterp.probes.timeline import watched
from cotinterp.probes.validation import as_probabilities
from cotinterp.probes.weights import Running
from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class TokenScore:
    row: int
    """The trace's place among those that are returned."""
    position: int
    token: str
    score: Any
    """As in `Watched.scores`."""
    flagged: bool
    """Whether the row has crossed the threshold, here or before."""


OnToken = Callable[[TokenScore], object]


def watch(
    model: Model,
    probe: Probe,
    prompts: Any,
    *,
    on_token: OnToken | None = None,
    stop_on_flag: bool = False,
    threshold: float | None = None,
    **generation: Any,
) -> list[Watched]:
    """Generate as `model.generate` does, with the probe's score after each token of its span.

    `on_token` hears of each score, and stops the row by returning True. A stopped trace ends on
    that token, and is truncated. `threshold` is a score, in place of the probe's own.
    """
    probe.origin.check(Origin.of(model), "probe")
    probe.check_width(model.width)
    if threshold is not None:
        if len(probe.classes) > 2 or (probe.binary and not 0 < threshold < 1):
            raise InputError("A threshold is a probability of one class of two, or a number.")
        probe = replace(
            probe, trace_threshold=float(logit(threshold)) if probe.binary else threshold
        )
    if stop_on_flag and probe.trace_threshold is None:
        raise InputError(
            f"{probe!r} has no threshold for whole traces. Set one by `probe.with_threshold`."
        )
    rows: list[_Row] = []

    def begin() -> Watch:
        rows.append(_Row(probe, len(rows), on_token, stop_on_flag))
        return rows[-1].see

    watcher = Watcher(probe.site, probe.live_span, begin)
    traces = model.generate(prompts, **generation, _watcher=watcher)
    if rows and not any(row.positions for row in rows):
        raise InputError(f"No token was in the span {watcher.span!r}, so the probe read nothing.")
    return [row.reading(trace) for trace, row in zip(traces, rows, strict=True)]


class _Row:
    def __init__(self, probe: Probe, number: int, on_token: OnToken | None, stops: bool) -> None:
        self.probe, self.number, self.on_token, self.stops = probe, number, on_token, stops
        self._begin()

    def _begin(self) -> None:
        self.running = Running(self.probe.weights, Position.named(self.probe.position).pool)
        self.positions: list[int] = []
        self.logits: list[Float[np.ndarray, " out"]] = []
        self.above, self.flagged = 0, False

    def see(self, position: int, token: str, seen: Float[Tensor, " width"], afresh: bool) -> bool:
        if afresh:
            self._begin()
        probe, logits = self.probe, self.running.feed(seen[None])[0].numpy()
        self.positions.append(position)
        self.logits.append(logits)
        crossed = probe.trace_threshold is not None and logits[0] > probe.trace_threshold
        self.above = self.above + 1 if crossed else 0
        self.flagged |= self.above >= probe.sustain
        scores = as_probabilities(logits) if probe.classes else logits
        score = float(scores[0]) if len(scores) == 1 else scores
        told = TokenScore(self.number, position, token, score, self.flagged)
        asked = self.on_token(told) if self.on_token else None
        return (isinstance(asked, bool | np.bool_) and bool(asked)) or (self.stops and self.flagged)

    def reading(self, trace: Trace) -> Watched:
        """Less the first tokens of a closing marker, which could not yet be told from text."""
        own = np.isin(self.positions, watched(trace, self.probe.live_span))
        logits = np.array(self.logits).reshape(-1, len(self.probe.weights.bias))
        return self.probe.reading(trace, np.array(self.positions)[own].tolist(), logits[own])
