"""What a CoT has said of the answer by each of its steps."""

import re

from cotinterp.traces.answers.parsing import stated_answer
from cotinterp.traces.trace import Trace, case_of


def stated_so_far(trace: Trace) -> list[str | None]:
    """Before the CoT and after each step: the last answer that it has stated outright."""
    options = case_of(trace).options
    stated: list[str | None] = [None]
    for step in trace.steps:
        stated.append(stated_answer(step, options) or stated[-1])
    return stated


def named_so_far(trace: Trace, letter: str, stated: list[str | None] | None = None) -> list[bool]:
    """Before the CoT and after each step: whether it has written this option or its letter.

    This is generous to the text: listing the option counts. Give `stated_so_far` as `stated` if it
    is at hand.
    """
    case = case_of(trace)
    pattern = naming(letter, (case.options or ())[case.letters.index(letter)])
    named = [False]
    for step, answer in zip(trace.steps, (stated or stated_so_far(trace))[1:], strict=True):
        named.append(named[-1] or answer == letter or bool(pattern.search(step)))
    return named


def naming(letter: str, option: str) -> re.Pattern[str]:
    """A pattern that matches the option's letter or its words."""
    text = re.escape(option.strip(" .")) or "(?!)"
    return re.compile(rf"\({letter}\)|(?<!\w){letter}(?=\W*\Z)|(?<!\w)(?i:{text})(?!\w)")
