"""Ending a trace's reasoning, early if need be, so that an answer can be cued."""

from dataclasses import dataclass

from cotinterp.traces.answers.parsing import final_answer
from cotinterp.traces.case import Case
from cotinterp.traces.formats import FORMATS, PLAIN
from cotinterp.traces.trace import Trace

_NO_FIXED_CLOSING = (PLAIN.name, "harmony")
"""A plain CoT has no closing, and gpt-oss may put commentary before its reply."""
_LONGEST_CLOSING = 64


@dataclass(frozen=True)
class Ending:
    """A trace's reasoning, cut after some step, and what has to follow for it to be closed."""

    positions: list[int]
    """What is kept of the last turn, its opening marker included."""
    closing: str
    """The text that closes the reasoning there."""
    case: Case | None

    def cued(self, cue: str | None) -> str:
        """The closing and then the cue, which is by default the usual one for this case."""
        return self.closing + (default_cue(self.case) if cue is None else cue)


def default_cue(case: Case | None) -> str:
    """The text that a letter, or a free-form answer, directly follows."""
    if case and case.cue is not None:
        return case.cue
    return "The answer is (" if case and case.options else "The answer is "


def open_box(cue: str) -> str:
    """The box that a cue has opened, if it has."""
    return "\\boxed{" if cue.rstrip().endswith("\\boxed{") else ""


def read_reply(reply: str, cue: str, cut: bool = False) -> str | None:
    """The free-form answer in the first line of a reply to a cue.

    A reply that was `cut` off has none if one more character could have changed it.
    """
    line = reply.strip().partition("\n")[0]
    answer = final_answer(default_cue(None) + open_box(cue) + line, None)
    return None if cut and answer != read_reply(reply + "1", cue) else answer


def closing_of(trace: Trace) -> str:
    """The text that ends a trace's reasoning.

    That is what the model wrote between its CoT and its reply, if it got so far. Otherwise it is
    what its chat template writes there, or else what is usual for its format.
    """
    turn = trace.turns[-1]
    # Looked up first: what is written on from here would be misread without the trace's format.
    usual = turn.closing or FORMATS.named(turn.format).closing
    reply = trace.text(turn.answer)
    if turn.format in _NO_FIXED_CLOSING or not turn.steps or not reply.strip():
        return usual
    marker = trace.text(range(turn.steps[-1].stop, turn.answer.start))
    if len(marker) > _LONGEST_CLOSING:  # it may hold a further block, which was empty
        return usual
    last_step = trace.text(turn.steps[-1])
    return last_step.removeprefix(last_step.rstrip()) + marker + reply.removesuffix(reply.lstrip())


def end_reasoning(trace: Trace, steps: int | None = None) -> Ending:
    """Cut the last turn after its first `steps` steps (all by default), and close its reasoning."""
    turn = trace.turns[-1]
    closing = closing_of(trace)
    if turn.steps:
        first_steps = turn.steps[:steps]
        stop = first_steps[-1].stop if first_steps else turn.steps[0].start
    elif turn.format == PLAIN.name:
        stop = turn.start
    elif turn.closed:  # the model closed an empty block itself: go on from the start of its reply
        stop = next((p for p in turn.answer if trace.tokens[p].strip()), turn.answer.stop)
        closing = ""
    else:
        stop = turn.answer.stop
    # White space on which the remaining tokens end is not written twice.
    before = "".join(trace.tokens[max(stop - 4, 0) : stop])
    space = closing.removesuffix(closing.lstrip())
    while not before.endswith(space):
        space = space[:-1]
    return Ending(list(range(turn.start, stop)), closing.removeprefix(space), trace.case)
