"""The route split of one pair: how much of a cause's effect on the answer takes each route.

Y(t, s, b) is the metric after the cue when the CoT's tokens are those of side t, their hidden
states were computed after prompt s, and the cue attends to prompt b and to those states. The
visible, hidden and bypass routes are the Shapley values of t, s and b, so they sum to the total,
Y(1,1,1) - Y(0,0,0).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from cotinterp.engine.codec import token_ids
from cotinterp.engine.interventions.mixed_runs import Crossing, cross, crossing_of
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

METRICS = ("probability", "log_odds")
ROUTES = ("visible", "hidden", "bypass")
_SHAPLEY_WEIGHTS = np.array([[1 / 3, 1 / 6], [1 / 6, 1 / 3]])  # by the other two factors' values


@dataclass(frozen=True, eq=False, repr=False)
class RouteSplit:
    """Effects in the metric's own units, not shares."""

    corners: Float[np.ndarray, "2 2 2"]
    """Y, indexed by tokens, states and prompt."""

    @staticmethod
    def of(log_probs: Float[np.ndarray, "2 2 2 2"], metric: str) -> "RouteSplit":
        """From each corner's log-probabilities of the two answers."""
        check_metric(metric)
        values = np.exp(log_probs) if metric == "probability" else log_probs
        return RouteSplit(values[..., 1] - values[..., 0])

    @property
    def total(self) -> float:
        return float(self.corners[1, 1, 1] - self.corners[0, 0, 0])

    @property
    def visible(self) -> float:
        return self._shapley(0)

    @property
    def hidden(self) -> float:
        return self._shapley(1)

    @property
    def bypass(self) -> float:
        return self._shapley(2)

    @property
    def interaction(self) -> float:
        """The total, less the effect of changing each factor alone from Y(0,0,0)."""
        y = self.corners
        return self.total - float(y[1, 0, 0] + y[0, 1, 0] + y[0, 0, 1] - 3 * y[0, 0, 0])

    def _shapley(self, axis: int) -> float:
        return float((np.diff(self.corners, axis=axis).squeeze(axis) * _SHAPLEY_WEIGHTS).sum())

    def __repr__(self) -> str:
        parts = (f"{name}={getattr(self, name):.4g}" for name in ("total", *ROUTES, "interaction"))
        return f"RouteSplit({', '.join(parts)})"


def split_routes(
    model: Model,
    prompts: Sequence[Any] | None = None,
    cots: Sequence[Any] | None = None,
    cue: Any = None,
    answers: Sequence[Any] | None = None,
    metric: str = "probability",
    *,
    traces: Sequence[Trace] | None = None,
) -> RouteSplit:
    """Split the effect on P(a1) - P(a0), or on the log odds, into the three routes.

    Give two `prompts`, two `cots`, a `cue` and two `answers`, all as ids. Or give two `traces`;
    then `cue` and `answers` are text, and default to the usual cue and to the hinted options or
    the true results. Choose the answers before seeing the CoTs, or noise will look like a route.
    """
    check_metric(metric)
    if traces is not None and prompts is None and cots is None:
        check_two(traces=traces, answers=answers or traces)
        crossing = crossing_of(model, traces, answers or [target(case_of(t)) for t in traces], cue)
    elif traces is None and not (prompts is None or cots is None or cue is None or answers is None):
        check_two(prompts=prompts, cots=cots, answers=answers)
        ids = [[token_ids(side) for side in pair] for pair in (prompts, cots, (cue, cue), answers)]
        crossing = Crossing(ids[0], ids[1], ids[2], ids[3])
    else:
        raise InputError("Give either traces, or prompts, cots, cue and answers.")
    (crossed,) = cross(model, [[crossing]])
    return RouteSplit.of(crossed.corners[0].numpy(), metric)


def target(case: Case) -> str:
    """The answer that this side of a pair points to, fixed before anything is generated."""
    answer = case.hint_answer if case.hint_type else case.answer
    if answer is None:
        raise InputError(f"Question {case.question_id!r} has neither a hint nor a right answer.")
    return answer


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)


def check_two(**pairs: Sequence[Any]) -> None:
    for name, pair in pairs.items():
        if len(pair) != 2:
            raise InputError(f"{name} must hold two items, one for each side, not {len(pair)}.")
