"""Which option an answer key means.

A key of 2 may be the third option, the second, or the one whose text is "2". No single row can
say which, so each reading is tried on the whole source, and one is accepted only if it fits every
row and no other that does so disagrees with it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS

from cotinterp.errors import InputError


@dataclass(frozen=True)
class Key:
    place: str
    answer: str
    options: Sequence[str]
    labels: Sequence[str] = ()
    """The source's own label for each option, if it gives any."""


def as_letter(text: str) -> str | None:
    """The capital letter in "b", "(B)", "B)" or "B."."""
    found = re.fullmatch(r"\(?([A-Za-z])[).]?", text)
    return found[1].upper() if found else None


def as_integer(text: str) -> int | None:
    """The integer in "2", or in the "2.0" that a column with gaps turns it into."""
    found = re.fullmatch(r"([0-9]{1,9})(\.0+)?", text)
    return int(found[1]) if found else None


def split_label(text: str) -> tuple[str, str] | None:
    """The letter and the rest of "A)21", "(A) 21", "A. 21" or "A: 21"."""
    found = re.fullmatch(r"\(?([A-Za-z])(?:\)|[.:]\s)\s*(\S.*)", text, re.DOTALL)
    return (found[1].upper(), found[2]) if found else None


def _by_letter(key: Key) -> int | None:
    label, rest = split_label(key.answer) or (as_letter(key.answer) or key.answer, None)
    if label in key.labels:
        position = key.labels.index(label)
    elif as_letter(label) and not any(map(as_letter, key.labels)):
        position = LETTERS.index(label)
    else:
        return None
    fits = position < len(key.options) and rest in (None, key.options[position])
    return position if fits else None


def _by_text(key: Key) -> int | None:
    """The first option with the answer's text: exactly, or failing that loosely."""
    if key.answer in key.options:
        return key.options.index(key.answer)
    wanted = loose(key.answer)
    matches = {option for option in key.options if loose(option) == wanted}
    return key.options.index(matches.pop()) if len(matches) == 1 else None


def loose(text: str) -> str:
    """Without the case, the spacing and the closing zeros that a person or a sheet may change."""
    if re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").rstrip(".")
    return " ".join(text.casefold().split())


def _counted(key: Key, first: int) -> int | None:
    number = as_integer(key.answer)
    return number - first if number is not None and 0 <= number - first < len(key.options) else None


@dataclass(frozen=True)
class _Reading:
    meaning: str
    position: Callable[[Key], int | None]


READINGS = {
    "answer_letter": _Reading("an option's letter", _by_letter),
    "answer_text": _Reading("an option's text", _by_text),
    "answer_index": _Reading("a position counted from 0", lambda key: _counted(key, 0)),
    "answer_number": _Reading("a position counted from 1", lambda key: _counted(key, 1)),
}
"""By the field of `columns` that declares each."""

_Positions = Mapping[str, Sequence[int | None]]


def answer_letters(keys: Sequence[Key], declared: str | None, column: str) -> list[str]:
    """Each key's option, as a capital letter by position. `declared` is one of `READINGS`."""
    names = [declared] if declared else list(READINGS)
    positions = {name: [READINGS[name].position(key) for key in keys] for name in names}
    fitting = {name: found for name, found in positions.items() if None not in found}
    if "answer_letter" in fitting and all(key.labels for key in keys):
        fitting = {"answer_letter": fitting["answer_letter"]}
    if not fitting:
        _check_mixture(keys, positions)
    return [_agreed(key, i, fitting or positions, column) for i, key in enumerate(keys)]


def _check_mixture(keys: Sequence[Key], positions: _Positions) -> None:
    """Letters and texts may share a source, since each shows what it is. Positions may not."""
    plain = [positions[name] for name in ("answer_letter", "answer_text") if name in positions]
    unread = [i for i in range(len(keys)) if all(found[i] is None for found in plain)]
    if not unread:
        return
    best = min(positions, key=lambda name: positions[name].count(None))
    misfits = [i for i in unread if positions[best][i] is None]
    key = keys[misfits[0] if misfits else positions[best].index(None)]
    options = ", ".join(f"{option!r:.40}" for option in key.options)
    message = f"{key.place}: the answer {key.answer!r:.60} is not among the options ({options})"
    if len(positions) == 1 or positions[best].count(None) < len(keys):
        message += f" when answers are read as {READINGS[best].meaning}"
    raise InputError(f"{message}.")


def _agreed(key: Key, row: int, positions: _Positions, column: str) -> str:
    letters = {
        name: LETTERS[position]
        for name, found in positions.items()
        if (position := found[row]) is not None
    }
    if len(set(letters.values())) == 1:
        return letters.popitem()[1]
    meanings = " or ".join(f"{READINGS[name].meaning} ({letters[name]})" for name in letters)
    fixes = " or ".join(f"{name}={column}" for name in letters)
    raise InputError(
        f"{key.place}: the answer {key.answer!r:.60} is ambiguous. It may be {meanings}, and the "
        f"other rows do not settle it. Say which with the column mapping {fixes}."
    )
