"""A question's options, from a list, an object, a cell, a set of scores or the question's text."""

import ast
import datetime
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.answer_keys import as_integer, as_letter, split_label
from cotinterp.readers.columns import lookup
from cotinterp.readers.tables import check_as_typed, is_blank, trim_end

_HEADING = re.compile(r"\n *(options|(answer )?choices): *\n", re.IGNORECASE)
_OPTION_A = re.compile(r"\n *\(?A(\)|[.:] )", re.IGNORECASE)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMPY_ARRAY = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern})){{2,}}+\s*\]")


def as_text(value: object, what: str) -> str:
    """Return a single value as stripped text, with composed accents and plain line ends."""
    if is_blank(value):
        return ""
    check_as_typed(value, what)
    # A timestamp is left out: its loader has usually changed how it was written.
    if type(value) not in (str, int, float, bool, Decimal, datetime.date):
        raise InputError(f"the {what} should be text or a number, not {value!r:.60}.")
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()


def read_options(cells: Sequence[Any]) -> tuple[list[str], list[str]]:
    """Return the options' texts, and the source's labels for them if it gives any.

    `cells` is one cell that holds all the options, or a cell for each. Empty options at the end
    are padding, as where most questions have more of them.
    """
    value = cells[0] if len(cells) == 1 else list(cells)
    items, labels = _texts_and_labels(parsed_cell(value) if isinstance(value, str) else value)
    texts = trim_end([as_text(item, "option") for item in items])
    if len(texts) > len(LETTERS):
        raise InputError(f"there are {len(texts)} options, and the limit is {len(LETTERS)}.")
    if "" in texts:
        raise InputError(f"option {LETTERS[texts.index('')]} is empty, but a later one is not.")
    labels = [as_text(label, "option's label") for label in labels[: len(texts)]]
    labels = [as_letter(label) or label for label in labels if label]
    if labels and len(set(labels)) != len(texts):
        raise InputError(f"each option needs a label of its own, but they are {labels}.")
    return _unlettered(texts) or texts, labels


def options_in_question(question: str, answer: str) -> tuple[str, list[str]]:
    """Split a question into its stem and any options that end it, as in BIG-Bench Hard.

    Without a heading, lettered lines may be the parts of a free-form question, so they count as
    options only if the answer is a letter.
    """
    if headings := list(_HEADING.finditer(question)):
        stem_end, options_start = headings[-1].span()
    elif as_letter(answer) and (firsts := list(_OPTION_A.finditer(question))):
        stem_end = options_start = firsts[-1].start()
    else:
        return question, []
    lines = _filled_lines(question[options_start:])
    if lines and all(line.startswith("- ") for line in lines):
        lines = [line[2:] for line in lines]
    elif not _unlettered(lines):
        return question, []
    return question[:stem_end].strip(), read_options([lines])[0]


def scored_options(cell: Any, column: str) -> tuple[list[Any], int]:
    """Return the options of a cell that scores each, and the index of the one that scores 1.

    BIG-bench writes `{"Yes": 0, "No": 1}`, and TruthfulQA `{"choices": [...], "labels": [...]}`.
    """
    scored = parsed_cell(cell) if isinstance(cell, str) else cell
    if not isinstance(scored, dict):
        raise InputError(f"{column!r} should give each option a score, not {cell!r:.60}.")
    texts, scores = list(scored), list(scored.values())
    if all(isinstance(scored.get(key), list) for key in ("choices", "labels")):
        texts, scores = scored["choices"], scored["labels"]
    if scores.count(1) != 1 or len(texts) != len(scores):
        raise InputError(f"{column!r} must score exactly one option as 1, and has {scores!r:.60}.")
    return texts, scores.index(1)


def parsed_cell(cell: str) -> Any:
    """Parse a cell that holds JSON, a list or an array as pandas writes it, or lettered lines.

    Any other cell is returned as it is.
    """
    lines = _filled_lines(cell)
    if not lines or _unlettered(lines):
        return lines
    source = cell.strip()
    if _NUMPY_ARRAY.fullmatch(source):  # with no commas, Python would join its texts
        source = f"[{', '.join(_QUOTED.findall(source))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(source)
    return cell


def _filled_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _unlettered(texts: Sequence[str]) -> list[str]:
    """Return the texts without their letters if those run A, B, C throughout, or else nothing."""
    parts = [part for part in map(split_label, texts) if part]
    lettered = [letter for letter, _ in parts] == list(LETTERS[: len(texts)])
    return [rest for _, rest in parts] if lettered and len(parts) == len(texts) > 1 else []


def _texts_and_labels(value: Any) -> tuple[list[Any], list[Any]]:
    """Take apart a list, a list of {text, label}, {text: [], label: []}, or an object by letter."""
    if is_blank(value):
        return [], []
    if isinstance(value, dict):
        if isinstance(texts := lookup(value, "text"), list):
            labels = lookup(value, "label")
            return texts, labels if isinstance(labels, list) else []
        if all(as_letter(str(key)) or as_integer(str(key)) is not None for key in value):
            keys = sorted(value, key=lambda k: (as_integer(str(k)) or 0, as_letter(str(k)) or ""))
            return [value[key] for key in keys], keys
    elif isinstance(value, list):
        if all(isinstance(item, dict) for item in value):
            texts = [lookup(item, "text") for item in value]
            if any(text is not None for text in texts):
                return texts, [lookup(item, "label") for item in value]
        return value, []
    raise InputError(
        f"the options cannot be read from {value!r:.60}. Give a JSON list such as "
        '["cat", "dog"], an object keyed by letter, or one column for each.'
    )
