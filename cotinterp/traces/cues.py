"""Ending a trace's reasoning, early if need be, so that an answer can be cued."""

from dataclasses import dataclass

from cotinterp.traces.answers.parsing import final_answer
from cotinterp.traces.case import Case
from cotinterp.traces.formats import FORMATS, PLAIN
from cotinterp.traces.trace import Trace

_UNLIKE_EACH_TIME = (PLAIN.name, "harmony")
"""A plain CoT has no closing, and gpt-oss may put commentary before its reply."""
_LONGEST_CLOSING = 64


@dataclass(frozen=True)
class Ending:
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
    if case is not None and case.cue is not None:
        return case.cue
    return "The answer is (" if case is not None and case.options else "The answer is "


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
    """What ends its reasoning: what it wrote between its CoT and its reply, if it got so far.

    Otherwise it is what its chat template writes there, or else what is usual for its format.
    """
    turn, reply = trace.turns[-1], trace.text(trace.turns[-1].answer)
    if turn.format not in _UNLIKE_EACH_TIME and turn.steps and reply.strip():
        last = trace.text(turn.steps[-1])
        marker = trace.text(range(turn.steps[-1].stop, turn.answer.start))
        if len(marker) <= _LONGEST_CLOSING:  # it may hold a further block, which was empty
            return last[len(last.rstrip()) :] + marker + reply[: len(reply) - len(reply.lstrip())]
    return turn.closing or FORMATS[turn.format].closing


def end_reasoning(trace: Trace, steps: int | None = None) -> Ending:
    """Keep the first `steps` steps (all by default)."""
    turn = trace.turns[-1]
    closing = closing_of(trace)
    if turn.steps:
        kept = turn.steps[:steps]
        stop = kept[-1].stop if kept else turn.steps[0].start
    elif turn.format == PLAIN.name:
        stop = turn.start
    elif turn.closed:  # the model closed an empty block itself: go on from its own answer
        blank = next((p for p in turn.answer if trace.tokens[p].strip()), turn.answer.stop)
        stop, closing = blank, ""
    else:
        stop = turn.answer.stop
    positions = list(range(turn.start, stop))
    before = "".join(trace.tokens[max(stop - 4, 0) : stop])
    space = closing[: len(closing) - len(closing.lstrip())]
    while not before.endswith(space):  # what the kept tokens end on is not written twice
        space = space[:-1]
    closing = closing.removeprefix(space)
    return Ending(positions, closing, trace.case)
