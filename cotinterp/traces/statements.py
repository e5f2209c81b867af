"""Where a CoT says what the answer is."""

import re
from itertools import accumulate

from cotinterp.traces.answers import stated_answer
from cotinterp.traces.trace import Trace, case_of


def stated_so_far(trace: Trace) -> list[str | None]:
    """Before the CoT and after each step: the last answer that it has stated outright."""
    options = case_of(trace).options
    stated: list[str | None] = [None]
    for step in trace.steps:
        stated.append(stated_answer(step, options) or stated[-1])
    return stated


def named_so_far(trace: Trace, letter: str) -> list[bool]:
    """Before the CoT and after each step: whether it has written this option or its letter.

    This is generous to the text: listing the option counts.
    """
    case = case_of(trace)
    text = dict(zip(case.letters, case.options or (), strict=True))[letter].strip(" .")
    naming = re.compile(rf"\({letter}\)|(?<!\w)(?i:{re.escape(text) or '(?!)'})(?!\w)")
    each = (bool(naming.search(s)) or stated_answer(s, case.options) == letter for s in trace.steps)
    return list(accumulate(each, max, initial=False))


def conclusions(trace: Trace) -> set[int]:
    """The indices of the steps that state an answer.

    Where the working is known, so do the step with its last equation and all that follow.
    """
    case = trace.case
    options, known = (case.options, case.known_steps) if case else (None, ())
    equations = accumulate(step.count("=") for step in trace.steps)
    return {
        index
        for index, (step, written) in enumerate(zip(trace.steps, equations, strict=True))
        if stated_answer(step, options) is not None or 0 < len(known) <= written
    }
