"""What an answer key means: which option, or for a free-form question, which text.

A key of 2 may be the third option, the second, or the one whose text is "2". No single row can
say which, so each reading is tried on the whole source, and one is accepted only if it fits every
row and no other that does so disagrees with it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS

from cotinterp.errors import ColumnsError, InputError
from cotinterp.traces.answers.graders import last_boxed

READINGS = {
    "answer_letter": "an option's letter",
    "answer_text": "an option's text",
    "answer_index": "a position counted from 0",
    "answer_number": "a position counted from 1",
}
"""The ways to read a key, by the field of a column mapping that declares each."""
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_ONE_COMMA = re.compile(r"-?\d+,\d+ ?%?")


@dataclass
class Key:
    """A row's answer as the source wrote it, with the options that it chooses among."""

    place: str
    answer: str
    options: tuple[str, ...]
    labels: Sequence[str]
    """The source's label for each option, if it gives any."""


def as_letter(text: str) -> str | None:
    """Return the capital letter in "b", "(B)", "B)" or "B.", and None for any other text."""
    match = re.fullmatch(r"\(?([A-Za-z])[).]?", text)
    return match[1].upper() if match else None


def as_integer(text: str) -> int | None:
    """Return the integer in "2", or in the "2.0" that a column with gaps turns it into."""
    match = re.fullmatch(r"([0-9]{1,9})(\.0+)?", text)
    return int(match[1]) if match else None


def split_label(text: str) -> tuple[str, str] | None:
    """Return the letter and the rest of "A)21", "(A) 21", "A. 21" or "A: 21"."""
    match = re.fullmatch(r"\(?([A-Za-z])(?:\)|[.:]\s)\s*(\S.*)", text, re.DOTALL)
    return (match[1].upper(), match[2]) if match else None


def loose(text: str) -> str:
    """Drop the case, the spacing and the closing zeros that a person or a sheet may change."""
    if re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").rstrip(".")
    return " ".join(text.casefold().split())


def answer_letters(keys: Sequence[Key], declared: str | None, column: str) -> list[str]:
    """Return each key's option as a capital letter by position, or refuse a key that is in doubt.

    `declared` is one of `READINGS`, or None to try them all. `column` is named in the advice.
    """
    positions = {}
    for reading in [declared] if declared else READINGS:
        positions[reading] = [_position(key, reading) for key in keys]
    fitting = [reading for reading in positions if None not in positions[reading]]
    if "answer_letter" in fitting and all(key.labels for key in keys):
        fitting = ["answer_letter"]
    if not fitting:
        _check_mixture(keys, positions)
    answers = []
    for row, key in enumerate(keys):
        letters = {}
        for reading in fitting or positions:
            if (position := positions[reading][row]) is not None:
                letters[reading] = LETTERS[position]
        if len(set(letters.values())) != 1:
            meanings = " or ".join(f"{READINGS[name]} ({letters[name]})" for name in letters)
            fixes = " or ".join(f"{name}={column}" for name in letters)
            raise ColumnsError(
                f"{key.place}: the answer {key.answer!r:.60} is ambiguous. It may be {meanings}, "
                f"and the other rows do not settle it. Say which with the column mapping {fixes}."
            )
        answers.append(letters.popitem()[1])
    return answers


def _position(key: Key, reading: str) -> int | None:
    """Return the index of the option that a key means under a reading, if it means one."""
    if reading == "answer_letter":
        return _by_letter(key)
    if reading == "answer_text":
        return _by_text(key)
    first = 1 if reading == "answer_number" else 0
    number = as_integer(key.answer)
    return number - first if number is not None and 0 <= number - first < len(key.options) else None


def _by_letter(key: Key) -> int | None:
    """Find the option with the answer's label or letter. In "B) dog", the text must fit too."""
    label, text = split_label(key.answer) or (as_letter(key.answer) or key.answer, None)
    if label in key.labels:
        position = key.labels.index(label)
    elif as_letter(label) and not any(map(as_letter, key.labels)):
        position = LETTERS.index(label)
    else:
        return None
    fits = position < len(key.options) and text in (None, key.options[position])
    return position if fits else None


def _by_text(key: Key) -> int | None:
    """Find the first option with the answer's text: exactly, or failing that loosely."""
    if key.answer in key.options:
        return key.options.index(key.answer)
    answer = loose(key.answer)
    matches = {option for option in key.options if loose(option) == answer}
    return key.options.index(matches.pop()) if len(matches) == 1 else None


def _check_mixture(keys: Sequence[Key], positions: Mapping[str, Sequence[int | None]]) -> None:
    """Refuse keys that no one reading fits, unless each is a letter or a text.

    Those two may share a source, since each shows what it is. Positions may not.
    """
    unread = list(range(len(keys)))
    for reading in positions.keys() & {"answer_letter", "answer_text"}:
        unread = [row for row in unread if positions[reading][row] is None]
    if not unread:
        return
    best = min(positions, key=lambda reading: positions[reading].count(None))
    misfits = [row for row in unread if positions[best][row] is None]
    key = keys[misfits[0] if misfits else positions[best].index(None)]
    options = ", ".join(f"{option!r:.40}" for option in key.options)
    message = f"{key.place}: the answer {key.answer!r:.60} is not among the options ({options})"
    if len(positions) == 1 or positions[best].count(None) < len(keys):
        message += f" when answers are read as {READINGS[best]}"
    raise InputError(f"{message}.")


def without_working(key: str) -> tuple[str, dict[str, str]]:
    """Split a free-form key into its answer and any working, which comes as {"rationale": ...}.

    GSM8K's key is a worked solution whose last line is "#### 1,234". MATH's has a box.
    """
    solution, marker, final = key.rpartition("####")
    final = final.strip()
    if marker and "\n" not in final:
        if not final:
            raise InputError("the answer is missing after ####.")
        answer = final.replace(",", "") if _THOUSANDS.fullmatch(final) else final
        return answer, {"rationale": solution.strip()}
    return (boxed, {"rationale": key}) if (boxed := last_boxed(key)) else (key, {})


def decimal_comma_notes(keys: Iterable[str | None]) -> list[str]:
    """Return a note if some free-form key is like "1,5": a decimal to some, a list to others."""
    for key in keys:
        if key and _ONE_COMMA.fullmatch(key) and not _THOUSANDS.fullmatch(key):
            return [
                f"Answers such as {key!r} are compared as text, so {key.replace(',', '.')} would "
                "count as wrong. If the comma is a decimal mark, write a point."
            ]
    return []
