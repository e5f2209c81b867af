"""Reading out an answer: cut the reasoning, give a cue, and take each answer's probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.codec import Codec
from cotinterp.engine.decode.rows import Begun
from cotinterp.engine.edits import Edits, Placement, by_position, check_fired, cued
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.scoring import score_cuts
from cotinterp.engine.ids import Cut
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


def read_answers(
    network: Network,
    codec: Codec,
    traces: Sequence[Trace],
    answers: Sequence[str] | None,
    steps: Any,
    cue: str | None,
    edits: Edits,
) -> list[Readout]:
    """Return each trace's readout. `Model.read_answers` describes the arguments."""
    counts = _steps_by_trace(traces, steps)
    names = [_candidates(trace, answers) for trace in traces]
    placements = network.place_on(traces, edits)
    cuts, before_cue = [], []
    for index, trace in enumerate(traces):
        distinct = sorted(set(counts[index]))
        cuts.append([cut_at(codec, trace, count, names[index], cue) for count in distinct])
        last = cuts[-1][-1]
        what = f"Trace {trace.id}, before its cue,"
        network.check_ids(trace.ids[: last.length], what, last.added - 1)
        before_cue.append(([p for p in placements[index] if not p.covers_cue], last.length))
    if edits is not None:
        check_fired(before_cue)
    scores = score_cuts(network, [trace.ids for trace in traces], cuts, placements)
    readouts = []
    for trace, options, read_at, log_probs in zip(traces, names, counts, scores, strict=True):
        rows = {count: row for row, count in enumerate(sorted(set(read_at)))}
        probabilities = log_probs[[rows[count] for count in read_at]].exp()
        forced = tuple(trace.truncated or n < len(trace.turns[-1].steps) for n in read_at)
        readouts.append(Readout(options, read_at, probabilities, forced))
    return readouts


def _steps_by_trace(traces: Sequence[Trace], steps: Any) -> list[tuple[int, ...]]:
    """Return the step counts at which to read each trace, from `steps` for all or for each."""
    steps = steps.tolist() if hasattr(steps, "tolist") else steps
    steps = [steps] if isinstance(steps, int) else steps
    if isinstance(steps, str) or not any(isinstance(item, Sequence) for item in steps):
        steps = [steps] * len(traces)
    if len(steps) != len(traces):
        raise InputError(f"steps holds {len(steps)} lists for {len(traces)} traces.")
    return list(map(_counts, traces, steps))


def _candidates(trace: Trace, answers: Sequence[str] | None) -> tuple[str, ...]:
    """Return the answers to score: those that are given, or else the letters of the options."""
    if isinstance(answers, str):
        raise InputError(f"answers must be a list, such as [{answers!r}].")
    if not (names := answers or (trace.case.letters if trace.case else ())):
        raise InputError(f"Trace {trace.id} has no options, so give the answers to score.")
    return tuple(names)


def _counts(trace: Trace, steps: str | Sequence[int]) -> tuple[int, ...]:
    """Return step counts from 0 up, from "end", "all" or numbers that may be negative."""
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
    codec: Codec, trace: Trace, steps: int | None, answers: Sequence[str], cue: str | None
) -> Cut:
    """Return the cut that closes the reasoning after `steps` (None for all), and gives the cue."""
    ending = end_reasoning(trace, steps)
    length = trace.turns[-1].start + len(ending.positions)
    return Cut(length, *codec.cued(ending.cued(cue), answers))


def reply_prompt(
    codec: Codec,
    trace: Trace,
    steps: int | None,
    cue: str | None,
    placements: Sequence[Placement],
    tokens: int,
) -> Begun:
    """Return the trace cut after `steps` and cued, for a reply of so many tokens under its edits.

    A model writes a space, or the brace of a box, in one token with what follows. So a last space
    is left out, and a last sign is left to the reply, whose first token must begin with it.
    """
    ending = end_reasoning(trace, steps)
    before = trace.ids[: trace.turns[-1].start + len(ending.positions)]
    text = ending.cued(cue)
    ids, sign = codec.continuation(text.rstrip(" ")), ""
    if text.endswith(("{", "(", "[", "$", "*")):
        ids, sign = ids[:-1], codec.decode(ids[-1:])
    edits = by_position(cued(placements, range(len(before), len(before) + len(ids) + tokens + 1)))
    return Begun([*before, *ids], edits=edits, begins_with=sign)
