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
from cotinterp.probes.probe import Probe, Watched
from cotinterp.probes.timeline import RunningScore, watched_tokens
from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class TokenScore:
    """What `on_token` hears of one token."""

    row: int
    """The trace's index among those that are returned."""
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

    It costs no second pass. A stopped trace ends on the token that stopped it, and is truncated.

    Args:
        model: The probe's model.
        probe: A probe of a span that is written, or of a step.
        prompts: As for `model.generate`.
        on_token: Is called with each `TokenScore`, and stops that row by returning True.
        stop_on_flag: Whether to stop a row once its score has stayed above the threshold.
        threshold: A score, in place of the probe's threshold for whole traces.
        **generation: The other arguments of `model.generate`.

    Returns:
        Each trace with its scores, in the order of `model.generate`.
    """
    probe.check(model)
    if threshold is not None:
        if len(probe.classes) > 2 or (probe.binary and not 0 < threshold < 1):
            raise InputError("A threshold is a probability of one class of two, or a number.")
        threshold = float(logit(threshold)) if probe.binary else threshold
        probe = replace(probe, trace_threshold=threshold)
    if stop_on_flag and probe.trace_threshold is None:
        raise InputError(
            f"{probe!r} has no threshold for whole traces. Set one by `probe.with_threshold`."
        )
    rows: list[_Row] = []

    def begin_row() -> Watch:
        rows.append(_Row(probe, len(rows), on_token, stop_on_flag))
        return rows[-1].see

    watcher = Watcher(probe.site, probe.live_span, begin_row)
    traces = model.generate(prompts, **generation, watcher=watcher)
    if rows and not any(row.logits for row in rows):
        raise InputError(f"No token was in the span {watcher.span!r}, so the probe read nothing.")
    return [row.reading(trace) for trace, row in zip(traces, rows, strict=True)]


@dataclass
class _Row:
    """The monitor of one trace that is being written."""

    probe: Probe
    number: int
    on_token: OnToken | None
    stop_on_flag: bool

    def __post_init__(self) -> None:
        self.running = RunningScore(self.probe.weights, self.probe.at.pool)
        self.logits: dict[int, Float[np.ndarray, " out"]] = {}
        self.tokens_above = 0
        self.flagged = False

    def see(self, position: int, token: str, row: Float[Tensor, " width"], afresh: bool) -> bool:
        """Score one more token, or the first if `afresh`. Return whether the trace is to stop."""
        if afresh:
            self.__post_init__()
        logits = self.running.feed(row[None])
        self.logits[position] = logits[0]
        threshold = self.probe.trace_threshold
        is_above = threshold is not None and logits[0, 0] > threshold
        self.tokens_above = self.tokens_above + 1 if is_above else 0
        self.flagged |= self.tokens_above >= self.probe.sustain
        (scores,) = self.probe.scores_of(logits)
        score = float(scores[0]) if len(scores) == 1 else scores
        if self.on_token:
            reply = self.on_token(TokenScore(self.number, position, token, score, self.flagged))
            if isinstance(reply, bool | np.bool_) and reply:
                return True
        return self.stop_on_flag and self.flagged

    def reading(self, trace: Trace) -> Watched:
        """Its scores, less those of a closing marker's first tokens, which looked like text."""
        positions = [p for p in watched_tokens(trace, self.probe.live_span) if p in self.logits]
        logits = np.reshape([self.logits[p] for p in positions], (-1, len(self.probe.weights.bias)))
        return self.probe.reading(trace, positions, logits)
