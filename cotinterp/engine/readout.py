"""Reading out an answer: cut the reasoning, give a cue, and take each answer's probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.codec import Codec
from cotinterp.engine.decode.rows import Begun
from cotinterp.engine.edits import (
    Placement,
    acts_on_the_cue,
    by_position,
    check_fired,
    cued,
)
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.scoring import Cut, score_cuts
from cotinterp.errors import InputError
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace

LEAST_MASS = 0.1
"""With less probability on all the answers together, the model is not answering after the cue."""


@dataclass(frozen=True)
class Readout:
    """One trace's answer probabilities, at each of `steps`."""

    answers: tuple[str, ...]
    steps: tuple[int, ...]
    """How many steps of the CoT came before the cue; 0 is before the CoT."""
    probabilities: Float[Tensor, "step answer"]
    """From the full vocabulary. A row's sum shows how well the cue fits the model."""
    forced: tuple[bool, ...]
    """Whether the reasoning had been cut short there, by the readout or by the token limit."""

    @property
    def best(self) -> list[str | None]:
        """The likeliest answer at each step; None where all together have under a tenth."""
        return [
            self.answers[int(row.argmax())] if row.sum() >= LEAST_MASS else None
            for row in self.probabilities
        ]


@dataclass(frozen=True)
class Reply:
    """What the model wrote after a cue, and whether the token limit cut that short."""

    text: str
    truncated: bool


@dataclass(frozen=True)
class Request:
    trace: Trace
    answers: tuple[str, ...]
    steps: tuple[int, ...]
    cuts: dict[int, Cut]
    """By step, in increasing order."""


def plan_readouts(
    codec: Codec,
    traces: Sequence[Trace],
    answers: Sequence[str] | None,
    steps: Any,
    cue: str | None,
) -> list[Request]:
    """`steps` is for every trace, or holds one list for each."""
    if isinstance(answers, str):
        raise InputError(f"answers must be a list, such as [{answers!r}].")
    steps = steps.tolist() if hasattr(steps, "tolist") else steps
    steps = [steps] if isinstance(steps, int) else steps
    nested = not isinstance(steps, str) and any(isinstance(s, Sequence) for s in steps)
    if nested and len(steps) != len(traces):
        raise InputError(f"steps holds {len(steps)} lists for {len(traces)} traces.")
    requests = []
    for trace, own in zip(traces, steps if nested else [steps] * len(traces), strict=True):
        names, counts = _candidates(trace, answers), _counts(trace, own)
        cuts = {count: cut_at(codec, trace, count, names, cue) for count in sorted(set(counts))}
        requests.append(Request(trace, names, counts, cuts))
    return requests


def read_out(
    network: Network,
    requests: Sequence[Request],
    placements: Sequence[Sequence[Placement]],
    given: bool,
) -> list[Readout]:
    """`given` says that the edits are the caller's, which must each meet a token."""
    cuts = [list(request.cuts.values()) for request in requests]
    for request, (*_, last) in zip(requests, cuts, strict=True):
        what = f"Trace {request.trace.id}, before its cue,"
        network.check_ids(request.trace.ids[: last.length], what, last.added - 1)
    before_cue = [[p for p in row if given and not acts_on_the_cue(p)] for row in placements]
    check_fired([(row, own[-1].length) for row, own in zip(before_cue, cuts, strict=True)])
    scores = score_cuts(network, [request.trace.ids for request in requests], cuts, placements)
    return [_readout(*pair) for pair in zip(requests, scores, strict=True)]


def _readout(request: Request, log_probs: Float[Tensor, "cut answer"]) -> Readout:
    trace, rows = request.trace, {step: row for row, step in enumerate(request.cuts)}
    forced = tuple(trace.truncated or n < len(trace.turns[-1].steps) for n in request.steps)
    probabilities = log_probs[[rows[step] for step in request.steps]].exp()
    return Readout(request.answers, request.steps, probabilities, forced)


def _candidates(trace: Trace, answers: Sequence[str] | None) -> tuple[str, ...]:
    found = tuple(answers or (trace.case.letters if trace.case else ()))
    if not found:
        raise InputError(f"Trace {trace.id} has no options, so give the answers to score.")
    return found


def _counts(trace: Trace, steps: str | Sequence[int]) -> tuple[int, ...]:
    count = len(trace.turns[-1].steps)
    if steps == "all":
        return tuple(range(count + 1))
    if steps == "end":
        return (count,)
    if isinstance(steps, str) or not steps or not all(-count - 1 <= s <= count for s in steps):
        raise InputError(
            f"steps must be 'end', 'all' or numbers from 0 to {count}, the steps of trace "
            f"{trace.id}; not {steps!r}."
        )
    return tuple(step % (count + 1) for step in steps)


def cut_at(
    codec: Codec, trace: Trace, step: int | None, answers: Sequence[str], cue: str | None
) -> Cut:
    ending = end_reasoning(trace, step)
    return Cut(
        trace.turns[-1].start + len(ending.positions), *codec.cued(ending.cued(cue), answers)
    )


def reply_prompt(
    codec: Codec,
    trace: Trace,
    steps: int | None,
    cue: str | None,
    placements: Sequence[Placement],
    tokens: int,
) -> Begun:
    """The trace cut after `steps` and cued, for a reply of so many tokens under its edits.

    A model writes a space, or the brace of a box, in one token with what follows. So a last space
    is left out, and a last sign is left to the reply, whose first token must begin with it.
    """
    ending = end_reasoning(trace, steps)
    text, kept = ending.cued(cue), trace.ids[: trace.turns[-1].start + len(ending.positions)]
    ids, sign = codec.continuation(text.rstrip(" ")), ""
    if text.endswith(("{", "(", "[", "$", "*")):
        ids, sign = ids[:-1], codec.decode(ids[-1:])
    edits = by_position(cued(placements, range(len(kept), len(kept) + len(ids) + tokens + 1)))
    return Begun([*kept, *ids], edits=edits, begins_with=sign)
