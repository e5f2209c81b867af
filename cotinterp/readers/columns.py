"""Finding a column by its name, whatever its case and spacing, and refusing a misspelt one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from cotinterp.errors import ColumnsError, InputError

USUAL_NAMES = {
    "id": ("id", "questionid", "qid", "uid", "itemid", "recordid"),
    "question": ("question questions questiontext questionstem stem problem", "prompt input query"),
    "options": ("options choices answerchoices answeroptions questionchoices questionoptions",),
    "distractors": ("distractors incorrectanswers wronganswers",),
    "answer": (
        "answer answerkey correctanswer rightanswer correctoption correctchoice finalanswer "
        "target gold goldanswer goldlabel groundtruth",
        "bestanswer",
        "answerletter correctletter",
        "answerindex answeridx correctindex goldindex",
        "answertext",
        "correct",
        "label answers",
        "solution",
    ),
}
"""Each field's folded names, in ranks. The first rank that has a column wins."""
_SERIES = {
    "options": re.compile(r"(|option|opt|choice|answer|alternative|ending)([a-z]|\d{1,2})"),
    "distractors": re.compile(r"(distractor|incorrect|wrong)(?:answer)?([a-z]|\d{1,2})"),
}
"""A field that has a column for each item: a prefix, and then a letter or a number."""
_OTHER_WORDS = (
    *("content", "contest", "message", "massage", "mode", "modal", "option", "choice", "particle"),
    *("replies", "scan", "spam", "tool"),
)
"""Real words, which are no misspelling though they are one letter from a column's name."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Return a name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold()) or name


def lookup(values: Any, path: str) -> Any:
    """Return the value at a name or a dotted path, or None. An exact name beats a folded one."""
    if isinstance(values, list):
        values = {str(index): item for index, item in enumerate(values)}
    if not isinstance(values, Mapping):
        return None
    if path in values:
        return values[path]
    if alike := [name for name in values if fold(name) == fold(path)]:
        return values[alike[0]]
    for name in values:
        if path.casefold().startswith(f"{name.casefold()}."):
            return lookup(values[name], path[len(name) + 1 :])
    return None


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Open ARC's nested question into the columns question.stem and question.choices."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and fold(name) == "question":
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[name] = value
    return flat


def is_usual(field: str, name: str) -> bool:
    """Tell whether a name is in the first rank of those for a field."""
    return fold(name) in USUAL_NAMES[field][0].split()


def usual_columns(field: str, names: Collection[str]) -> list[str]:
    """Return the column, or the series of columns, that holds a field; empty if none does.

    Two with an equal claim are refused.
    """
    candidates = []
    for rank in USUAL_NAMES[field]:
        if candidates := [[name] for name in names if fold(name) in rank.split()]:
            break
    if field in _SERIES:
        candidates += _series(field, names)
    if len(candidates) > 1:
        fixes = " or ".join(f"{field}={','.join(candidate)}" for candidate in candidates)
        raise ColumnsError(
            f"several columns could hold the {field}. Say which with the column mapping {fixes}."
        )
    return candidates[0] if candidates else []


@lru_cache(maxsize=256)
def check_spelling(names: tuple[str, ...], known: tuple[str, ...]) -> None:
    """Refuse a name that is one slip from a missing `known` one, since it would be passed over.

    It takes tuples so that the rows of a file, which have the same names, are checked once.
    """
    accepted = {*map(fold, known), *_OTHER_WORDS}
    missing = [key for key in known if fold(key) not in map(fold, names)]
    for name in names:
        numbered = re.search(r"(?:\d|[\W_].|[a-z][A-Z])\Z", name)  # answer2, answer_b, answerB
        if numbered or fold(name) in accepted:
            continue
        for key in missing:
            if _one_slip_apart(fold(name), fold(key)):
                raise InputError(
                    f"the column {name!r} looks like a misspelling of `{key}`, and would be passed "
                    "over. Correct it, or if it is something else, give it a less similar name."
                )


def _one_slip_apart(first: str, second: str) -> bool:
    """Tell whether a letter was added, dropped or changed, or two neighbours were swapped."""
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    while first and second and first[-1] == second[-1]:
        first, second = first[:-1], second[:-1]
    return max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])


def _series(field: str, names: Collection[str]) -> list[list[str]]:
    """Return each series such as A, B, C or option1, option2, in the order of its marks."""
    groups = defaultdict(list)
    for name in names:
        if match := _SERIES[field].fullmatch(fold(name)):
            prefix, mark = match.groups()
            groups[prefix, mark.isdigit()].append((_mark_number(mark), name))
    for (prefix, digits), group in groups.items():
        if prefix and len(group) > 1:
            _check_series_spelling(field, prefix, digits, dict(group), names)
    series = [_counting_up(field, sorted(group)) for group in groups.values()]
    return [columns for columns in series if len(columns) > 1]


def _mark_number(mark: str) -> int:
    """Return 2 for "2" and for "b"."""
    return int(mark) if mark.isdigit() else ascii_lowercase.index(mark) + 1


def _check_series_spelling(
    field: str, prefix: str, digits: bool, series: Mapping[int, str], names: Collection[str]
) -> None:
    """Refuse a misspelt member of a series, which would be left out and so shift the answers."""
    for name in names:
        match = re.fullmatch(r"(\D+?)(\d{1,2})" if digits else r"(\D+)([a-z])", fold(name))
        if not match or (number := _mark_number(match[2])) in series or number > max(series) + 1:
            continue
        if match[1] != prefix and SequenceMatcher(None, match[1], prefix).ratio() >= 0.7:
            listed = ", ".join(series.values())
            raise ColumnsError(
                f"the column {name!r} looks like a misspelling of one of the {field}, which are "
                f"{listed}. Correct it, or give the column mapping {field}=X,Y,Z."
            )


def _counting_up(field: str, numbered: Sequence[tuple[int, str]]) -> list[str]:
    """Return the columns that count up from 0 or 1. One far beyond them, like "n", is left out."""
    first = min(numbered[0][0], 1)
    columns: list[str] = []
    for number, name in numbered:
        if number == first + len(columns):
            columns.append(name)
        elif number <= first + len(columns) + 2 and len(numbered) > 1:
            raise ColumnsError(
                f"the columns {', '.join(name for _, name in numbered)} look like {field}, but "
                f"one is missing or repeated. List them with the column mapping {field}=X,Y,Z."
            )
    return columns
