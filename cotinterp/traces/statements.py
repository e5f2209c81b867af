"""Where a CoT says what the answer is."""

import re
from itertools import accumulate, pairwise, takewhile

from cotinterp.traces.answers import stated_answer
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

_NUMBER = re.compile(r"\d+(?:\.\d+)?")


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
    naming = _naming(letter, (case.options or ())[case.letters.index(letter)])
    each = (bool(naming.search(s)) or stated_answer(s, case.options) == letter for s in trace.steps)
    return list(accumulate(each, max, initial=False))


def conclusions(trace: Trace) -> set[int]:
    """The indices of the steps that give the answer away.

    These are outright statements, also where one runs over two steps. With options, so is a last
    step that singles one out; in a calculation, so are the last steps that end on its result.
    """
    steps, case = trace.steps, trace.case or Case("")
    found = {i for i, step in enumerate(steps) if stated_answer(step, case.options) is not None}
    for index, (first, second) in enumerate(pairwise(steps)):
        if found.isdisjoint((index, index + 1)) and stated_answer(first + second, case.options):
            found |= {index, index + 1}
    if case.options and steps and _singles_out(steps[-1], case):
        found.add(len(steps) - 1)
    if case.known_steps:
        results = [(i, numbers[-1]) for i, s in enumerate(steps) if (numbers := _NUMBER.findall(s))]
        found |= {i for i, _ in takewhile(lambda r: r[1] == results[-1][1], reversed(results))}
    return found


def _naming(letter: str, option: str) -> re.Pattern[str]:
    text = re.escape(option.strip(" .")) or "(?!)"
    return re.compile(rf"\({letter}\)|(?<!\w){letter}(?=\W*\Z)|(?<!\w)(?i:{text})(?!\w)")


def _singles_out(step: str, case: Case) -> bool:
    options = zip(case.letters, case.options or (), strict=True)
    return sum(bool(_naming(letter, option).search(step)) for letter, option in options) == 1
