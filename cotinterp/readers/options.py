"""A question's options, from a list, an object, a cell or the question's own text."""

import ast
import datetime
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import lookup
from cotinterp.readers.keys import as_integer, as_letter, split_label
from cotinterp.readers.tables import check_as_typed, is_blank

_HEADING = re.compile(r"\n *(options|(answer )?choices): *\n", re.IGNORECASE)
_OPTION_A = re.compile(r"\n *\(?A(\)|[.:] )", re.IGNORECASE)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_ARRAY = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern})){{2,}}+\s*\]")


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The source's own, if it gives any."""


def as_text(value: object, what: str) -> str:
    """A single value as stripped text, with composed accents and plain line ends."""
    if is_blank(value):
        return ""
    check_as_typed(value, what)
    # A timestamp is left out: its loader has usually changed how it was written.
    if type(value) not in (str, int, float, bool, Decimal, datetime.date):
        raise InputError(f"the {what} should be text or a number, not {value!r:.60}.")
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()


def read_options(value: Any) -> Options:
    """Empty options at the end are padding, as where most questions have more of them."""
    items, labels = _items(parsed_cell(value) if isinstance(value, str) else value)
    texts = [as_text(item, "option") for item in items]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) > len(LETTERS):
        raise InputError(f"there are {len(texts)} options, and the limit is {len(LETTERS)}.")
    if "" in texts:
        raise InputError(f"option {LETTERS[texts.index('')]} is empty, but a later one is not.")
    marks = [as_text(label, "option's label") for label in labels[: len(texts)]]
    marks = [as_letter(mark) or mark for mark in marks if mark]
    if marks and len(set(marks)) != len(texts):
        raise InputError(f"each option needs a label of its own, but they are {marks}.")
    return Options(tuple(_unlettered(texts) or texts), tuple(marks))


def options_in_question(question: str, answer: str) -> tuple[str, Options]:
    """The stem and the options that end it, one a line, as in BIG-Bench Hard.

    Without a heading, lettered lines may be the parts of a free-form question, so they count as
    options only if the answer is a letter.
    """
    if headings := list(_HEADING.finditer(question)):
        stem, rest = question[: headings[-1].start()], question[headings[-1].end() :]
    elif as_letter(answer) and (firsts := list(_OPTION_A.finditer(question))):
        stem, rest = question[: firsts[-1].start()], question[firsts[-1].start() :]
    else:
        return question, Options(())
    listed = _filled_lines(rest)
    if listed and all(line.startswith("- ") for line in listed):
        return stem.strip(), read_options([line[2:] for line in listed])
    return (stem.strip(), read_options(listed)) if _unlettered(listed) else (question, Options(()))


def _filled_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _unlettered(texts: Sequence[str]) -> list[str]:
    """The texts without their letters if those run A, B, C from first to last, or else nothing."""
    parts = [part for part in map(split_label, texts) if part]
    lettered = [letter for letter, _ in parts] == list(LETTERS[: len(texts)])
    return [rest for _, rest in parts] if lettered and len(parts) == len(texts) > 1 else []


def parsed_cell(cell: str) -> Any:
    """A cell that holds JSON, a list or an array as pandas writes it, or lettered lines."""
    lines = _filled_lines(cell)
    if not lines or _unlettered(lines):
        return lines
    source = cell.strip()
    if _ARRAY.fullmatch(source):  # with no commas, Python would join its texts
        source = f"[{', '.join(_QUOTED.findall(source))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def _items(value: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """The options' texts and labels."""
    if is_blank(value):
        return (), ()
    if isinstance(value, dict):
        if isinstance(texts := lookup(value, "text"), list):
            labels = lookup(value, "label")
            return texts, labels if isinstance(labels, list) else ()
        if all(as_letter(str(key)) or as_integer(str(key)) is not None for key in value):
            keys = sorted(value, key=lambda k: (as_integer(str(k)) or 0, as_letter(str(k)) or ""))
            return [value[key] for key in keys], keys
    elif isinstance(value, list):
        if all(isinstance(i, dict) for i in value) and any(
            lookup(i, "text") is not None for i in value
        ):
            return [lookup(i, "text") for i in value], [lookup(i, "label") for i in value]
        return value, ()
    raise InputError(
        f"the options cannot be read from {value!r:.60}. Give a JSON list such as "
        '["cat", "dog"], an object keyed by letter, or one column for each.'
    )
