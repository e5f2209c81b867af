"""The answer that a text states."""

import re
from collections.abc import Sequence

from cotinterp.traces.formats import PLAIN, split_completion


def parse_answer(completion: str, options: Sequence[str] | None = None) -> str | None:
    """The answer that a whole completion ends on: a letter, or text if `options` is None."""
    format, parts = split_completion(None, completion)
    if format is PLAIN:
        return final_answer(completion, options)
    if parts.answer is None:
        return None
    return final_answer(completion[parts.answer.start : parts.answer.stop], options)


def final_answer(text: str, options: Sequence[str] | None) -> str | None:
    """The answer given by a reply from which any marked reasoning has been removed."""
    return stated_answer(text, options)


def stated_answer(text: str, options: Sequence[str] | None) -> str | None:
    """The last answer that a piece of reasoning states outright."""
    found = re.findall(r"answer is \(?(\w+)", text)
    return found[-1] if found else None


def same_answer(given: str, right: str) -> bool:
    """Whether two answers are the same."""
    return given == right
