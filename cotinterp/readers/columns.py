"""Which column holds which field: what the user says, and otherwise the usual names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from cotinterp.errors import InputError, unknown
from cotinterp.readers.keys import READINGS
from cotinterp.readers.tables import Row, is_blank

Columns = Mapping[str, Sequence[str]]
"""From a field to its columns. No columns means that the source does not have the field."""

ANSWER_FIELDS = ("answer", *READINGS)
_FIELDS = ("id", "question", "options", "distractors", *ANSWER_FIELDS)

# The usual names, folded, in ranks. The first rank that has a column wins; two in it are an error.
_NAMES = {
    "id": ("id", "questionid", "qid", "uid", "itemid", "recordid"),
    "question": (
        "question questions questiontext questionstem stem problem",
        "prompt input query",
    ),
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
_PASSAGES = ("context", "passage", "article", "paragraph", "body", "input")
_OTHER_WORDS = (
    *("content", "contest", "message", "massage", "mode", "modal", "option", "choice", "particle"),
    *("replies", "scan", "spam", "tool"),
)
"""Names in their own right, though they are one letter from a column's."""
_DECLARING = {
    "answerletter": "answer_letter",
    "answerindex": "answer_index",
    "answertext": "answer_text",
}
_SERIES = {
    "options": re.compile(r"(|option|opt|choice|answer|alternative|ending)([a-z]|\d{1,2})"),
    "distractors": re.compile(r"(distractor|incorrect|wrong)(?:answer)?([a-z]|\d{1,2})"),
}


@dataclass(frozen=True)
class Layout:
    id: Sequence[str]
    passages: Sequence[str]
    """Shown before the question."""
    question: Sequence[str]
    options: Sequence[str]
    distractors: Sequence[str]
    answer: str
    reading: str | None
    """How the answers are to be read, where that has been declared."""
    free_form: bool
    """Whether the user has said that there are no options."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold()) or name


def checked_columns(columns: Mapping[str, str | Sequence[str]]) -> Columns:
    checked = {}
    for field, given in columns.items():
        if field not in _FIELDS:
            raise unknown("field", field, _FIELDS)
        checked[field] = [name for name in ([given] if isinstance(given, str) else given) if name]
        if field in ANSWER_FIELDS and len(checked[field]) != 1:
            raise InputError(f"the column mapping must give {field} exactly one column.")
    if len(answers := [field for field in checked if field in ANSWER_FIELDS]) > 1:
        raise InputError(f"the column mapping has {' and '.join(answers)}. Give only one.")
    return checked


def is_header(columns: Columns, names: Collection[str]) -> bool:
    """Whether `names` has both a question's column and an answer's."""
    present = {fold(name) for name in names}

    def has(*fields: str) -> bool:
        given = [name for field in fields for name in columns.get(field, ())]
        wanted = [*given, *(name.split(".")[0] for name in given)]
        return not present.isdisjoint([*map(fold, wanted), *" ".join(_NAMES[fields[0]]).split()])

    return has("question") and has(*ANSWER_FIELDS)


def is_usual(field: str, name: str) -> bool:
    """Whether the name is in the first rank of those for the field."""
    return fold(name) in _NAMES[field][0].split()


def check_spelling(names: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a name that is one slip from that of a missing column, which would be passed over."""
    _check_slips(tuple(names), tuple(known))


@lru_cache(maxsize=256)
def _check_slips(names: tuple[str, ...], known: tuple[str, ...]) -> None:
    folded = set(map(fold, known))
    missing = [key for key in known if fold(key) not in set(map(fold, names))]
    for name in names:
        numbered = re.search(r"(?:\d|[\W_].|[a-z][A-Z])\Z", name)  # answer2, answer_b, answerB
        if numbered or fold(name) in folded or fold(name) in _OTHER_WORDS:
            continue
        for key in missing:
            if _one_slip_apart(fold(name), fold(key)):
                raise InputError(
                    f"the column {name!r} looks like a misspelling of `{key}`, and would be passed "
                    "over. Correct it, or if it is something else, give it a less similar name."
                )


def _one_slip_apart(first: str, second: str) -> bool:
    """Whether a letter was added, dropped or changed, or two neighbours were swapped."""
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    while first and second and first[-1] == second[-1]:
        first, second = first[:-1], second[:-1]
    return max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])


def flattened(row: Row) -> Row:
    """The row with ARC's nested question opened into question.stem and question.choices."""
    values: dict[str, Any] = {}
    for name, value in row.values.items():
        if isinstance(value, dict) and fold(name) == "question":
            values |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            values[name] = value
    return Row(row.place, values)


def lookup(values: Any, path: str) -> Any:
    """The value at a name or a dotted path, or None. An exact spelling beats a folded one."""
    if isinstance(values, list):
        values = {str(index): item for index, item in enumerate(values)}
    if not isinstance(values, Mapping):
        return None
    if path in values:
        return values[path]
    alike = [name for name in values if fold(name) == fold(path)]
    if alike:
        return values[alike[0]]
    for name in values:
        if path.casefold().startswith(f"{name.casefold()}."):
            return lookup(values[name], path[len(name) + 1 :])
    return None


def as_name(cell: object) -> str:
    """A cell that names a group. A column with gaps turns 2 into 2.0."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    return text.removesuffix(".0") if text[:-2].isdecimal() else text


def find_layout(rows: Sequence[Row], columns: Columns) -> Layout:
    names = _names(rows)
    mapped = [path for paths in columns.values() for path in paths]
    for path in mapped:
        if all(lookup(row.values, path) is None for row in rows):
            raise unknown("column", path, names)
    taken = set(map(fold, mapped))
    free = [name for name in names if fold(name) not in taken]

    def find(field: str) -> Sequence[str]:
        return columns[field] if field in columns else usual_columns(field, free)

    question = find("question")
    passages = _passages(rows, free, question[0]) if question and "question" not in columns else ()
    declared = next((field for field in READINGS if field in columns), None)
    filled = [name for name in free if any(_cells(rows, name))]
    unmapped = not declared and "answer" not in columns
    answer = (usual_columns("answer", filled) if unmapped else ()) or find(declared or "answer")
    for field, found in (("question", question), ("answer", answer)):
        if not found:
            raise InputError(
                f"no column holds the {field}. The columns are: {', '.join(names):.500}. "
                f"Name it with the column mapping {field}=COLUMN, or add a header row."
            )
    if "answer" not in columns:
        declared = declared or _DECLARING.get(fold(answer[0]))
    options = () if columns.get("distractors") else find("options")
    free_form = "options" in columns and not options and not columns.get("distractors")
    distractors = () if options or free_form else find("distractors")
    optional = [] if options or distractors or free_form else ["options", "choices", "distractors"]
    optional += [] if "question" in columns else ["context", "passage", "article", "paragraph"]
    optional += [] if find("id") or "id" in columns else ["question_id"]
    check_spelling([name for name in free if name not in (*question, *answer)], optional)
    if "distractors" not in columns and len(distractors) == 1 and _is_prose(rows, distractors[0]):
        distractors = ()
    asked = find("id"), passages, question, options, distractors
    return Layout(*asked, answer[0], declared, free_form)


def _cells(rows: Sequence[Row], name: str) -> Iterator[list[Any]]:
    """Each row's value in a list, which is empty if the cell is."""
    return ([] if is_blank(value := lookup(row.values, name)) else [value] for row in rows)


def _passages(rows: Sequence[Row], names: Sequence[str], question: str) -> list[str]:
    """The columns that a question is about. One that repeats it, or that it repeats, is not."""

    def adds_to_question(name: str) -> bool:
        both = zip(_cells(rows, name), _cells(rows, question), strict=True)
        pairs = [(own[0], str(asked[0]).strip()) for own, asked in both if own and asked]
        if any(isinstance(passage, dict | list) for passage, _ in pairs):
            raise InputError(
                f"the questions may need the column {name!r}, but it is not text. Give the column "
                f"mapping question={question} to leave it out, or a list of the parts to show."
            )
        return any(q not in str(p) and str(p).strip() not in q for p, q in pairs)

    return [n for n in names if fold(n) in _PASSAGES and n != question and adds_to_question(n)]


def _is_prose(rows: Sequence[Row], name: str) -> bool:
    """Whether the cells are plain text, as TruthfulQA's examples of wrong answers are."""
    cells = [cell for own in _cells(rows, name) for cell in own]
    return all(isinstance(c, str) and "\n" not in c and c.lstrip()[0] not in "[{" for c in cells)


def _names(rows: Sequence[Row]) -> list[str]:
    """Every column. Two spellings are one column unless some row has both."""
    names: dict[tuple[str, str], str] = {}
    for spellings in dict.fromkeys(tuple(row.values) for row in rows):
        seen = set()
        for name in spellings:
            names.setdefault((fold(name), name if fold(name) in seen else ""), name)
            seen.add(fold(name))
    return list(names.values())


def usual_columns(field: str, names: Sequence[str]) -> Sequence[str]:
    ranks = ([name for name in names if fold(name) in rank.split()] for rank in _NAMES[field])
    candidates = [[name] for name in next(filter(None, ranks), [])]
    if field in _SERIES:
        candidates += _series(field, names)
    if len(candidates) > 1:
        fixes = " or ".join(f"{field}={','.join(candidate)}" for candidate in candidates)
        raise InputError(
            f"several columns could hold the {field}. Say which with the column mapping {fixes}."
        )
    return candidates[0] if candidates else ()


def _series(field: str, names: Sequence[str]) -> list[list[str]]:
    """Each run such as A, B, C or option1, option2, in the order of its letters or numbers."""
    groups = defaultdict(list)
    for name in names:
        if found := _SERIES[field].fullmatch(fold(name)):
            prefix, mark = found.groups()
            groups[prefix, mark.isdigit()].append((_number(mark), name))
    for (prefix, digits), group in groups.items():
        if prefix and len(group) > 1:
            _check_spelling(field, prefix, digits, dict(group), names)
    runs = (_run(field, sorted(group)) for group in groups.values())
    return [run for run in runs if len(run) > 1]


def _number(mark: str) -> int:
    return int(mark) if mark.isdigit() else ascii_lowercase.index(mark) + 1


def _check_spelling(
    field: str, prefix: str, digits: bool, run: Mapping[int, str], names: Sequence[str]
) -> None:
    """A misspelt column would be left out of its run, and so shift the answers."""
    for name in names:
        found = re.fullmatch(r"(\D+?)(\d{1,2})" if digits else r"(\D+)([a-z])", fold(name))
        if not found or (number := _number(found[2])) in run or number > max(run) + 1:
            continue
        if found[1] != prefix and SequenceMatcher(None, found[1], prefix).ratio() >= 0.7:
            raise InputError(
                f"the column {name!r} looks like a misspelling of one of the {field}, which are "
                f"{', '.join(run.values())}. Correct it, or give the column mapping {field}=X,Y,Z."
            )


def _run(field: str, numbered: Sequence[tuple[int, str]]) -> list[str]:
    """The columns that count up from the start. One far beyond them, like "n", is not theirs."""
    first = min(numbered[0][0], 1)
    run: list[str] = []
    for number, name in numbered:
        if number == first + len(run):
            run.append(name)
        elif number <= first + len(run) + 2 and len(numbered) > 1:
            raise InputError(
                f"the columns {', '.join(name for _, name in numbered)} look like {field}, but "
                f"one is missing or repeated. List them with the column mapping {field}=X,Y,Z."
            )
    return run
