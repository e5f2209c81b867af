"""Reading out an answer: cut the reasoning, give a cue, and take each answer's probability."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.codec import Codec
from cotinterp.engine.scoring import Cut
from cotinterp.errors import InputError
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace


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
    def best(self) -> list[str]:
        """The likeliest answer at each step."""
        return [self.answers[index] for index in self.probabilities.argmax(dim=1).tolist()]


def candidates(trace: Trace, answers: Sequence[str] | None) -> tuple[str, ...]:
    found = tuple(answers or (trace.case.letters if trace.case else ()))
    if not found:
        raise InputError(f"Trace {trace.id} has no options, so give the answers to score.")
    return found


def chosen_steps(trace: Trace, steps: str | Sequence[int]) -> tuple[int, ...]:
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


def cut_at(codec: Codec, trace: Trace, step: int, answers: Sequence[str], cue: str | None) -> Cut:
    ending = end_reasoning(trace, step)
    return Cut(
        trace.turns[-1].start + len(ending.positions), *codec.cued(ending.cued(cue), answers)
    )
