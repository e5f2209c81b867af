"""Which column of a question file holds which field: as the user maps them, or by their names."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from cotinterp.errors import ColumnsError, InputError, unknown
from cotinterp.readers.answer_keys import READINGS
from cotinterp.readers.columns import USUAL_NAMES, check_spelling, fold, lookup, usual_columns
from cotinterp.readers.tables import Row, is_blank

Columns = Mapping[str, Sequence[str]]
"""From a field to its columns. No columns means that the source does not have the field."""

_ANSWER_FIELDS = ("answer", *READINGS)
_FIELDS = ("id", "question", "options", "distractors", *_ANSWER_FIELDS)
_PASSAGES = ("context", "passage", "article", "paragraph", "body", "input")
_SELF_DECLARING = {fold(name): name for name in ("answer_letter", "answer_index", "answer_text")}
"""Columns whose name says how to read them. `answer_number` may well hold a numerical answer."""


@dataclass
class Layout:
    """The columns, or dotted paths, that hold each part of a question."""

    id: Sequence[str]
    passages: Sequence[str]
    """Shown before the question."""
    question: Sequence[str]
    options: Sequence[str]
    distractors: Sequence[str]
    answer: str
    reading: str | None
    """How the answers are to be read, where that has been declared: one of `READINGS`."""
    free_form: bool
    """Whether the user has said that there are no options."""


def checked_columns(columns: Mapping[str, str | Sequence[str]]) -> Columns:
    """Return a user's column mapping with a list for each field, or refuse it."""
    checked = {}
    for field, names in columns.items():
        if field not in _FIELDS:
            raise unknown("field", field, _FIELDS)
        checked[field] = list(filter(None, [names] if isinstance(names, str) else names))
        if field in _ANSWER_FIELDS and len(checked[field]) != 1:
            raise ColumnsError(f"the column mapping must give {field} exactly one column.")
    if len(answers := [field for field in checked if field in _ANSWER_FIELDS]) > 1:
        raise ColumnsError(f"the column mapping has {' and '.join(answers)}. Give only one.")
    return checked


def is_header(columns: Columns, names: Collection[str]) -> bool:
    """Tell whether `names` has both a question's column and an answer's, usual or mapped."""
    present = {fold(name) for name in names}

    def has(field: str, mapped: Sequence[str]) -> bool:
        usual = " ".join(USUAL_NAMES[field]).split()
        outermost = [path.split(".")[0] for path in mapped]
        return not present.isdisjoint(map(fold, [*usual, *mapped, *outermost]))

    answer = columns.get(_declared_reading(columns) or "answer", ())
    return has("question", columns.get("question", ())) and has("answer", answer)


def find_layout(rows: Sequence[Row], columns: Columns) -> Layout:
    """Find each field's columns: those that are mapped, and otherwise those with usual names."""
    names = column_names(rows)
    mapped = list(chain.from_iterable(columns.values()))
    for path in mapped:
        if all(cell is None for cell in _cells(rows, path)):
            raise unknown("column", path, names)
    unmapped = [name for name in names if fold(name) not in map(fold, mapped)]

    def find(field: str) -> Sequence[str]:
        return columns[field] if field in columns else usual_columns(field, unmapped)

    question = find("question")
    passages = []
    if question and "question" not in columns:
        passages = [name for name in unmapped if _is_passage(rows, name, question[0])]
    reading = _declared_reading(columns)
    filled = [name for name in unmapped if not all(map(is_blank, _cells(rows, name)))]
    answer = columns.get(reading or "answer") or usual_columns("answer", filled) or find("answer")
    if not question or not answer:
        field = "answer" if question else "question"
        raise ColumnsError(
            f"no column holds the {field}. The columns are: {', '.join(names):.500}. "
            f"Name it with the column mapping {field}=COLUMN, or add a header row."
        )
    if "answer" not in columns:
        reading = reading or _SELF_DECLARING.get(fold(answer[0]))
    options = () if columns.get("distractors") else find("options")
    free_form = "options" in columns and not options and not columns.get("distractors")
    distractors = () if options or free_form else find("distractors")
    ids = find("id")

    # A field that was not found may be there under a misspelt name.
    absent = [] if options or distractors or free_form else ["options", "choices", "distractors"]
    absent += [] if "question" in columns else ["context", "passage", "article", "paragraph"]
    absent += [] if ids or "id" in columns else ["question_id"]
    unused = tuple(name for name in unmapped if name not in (*question, *answer))
    check_spelling(unused, tuple(absent))
    if "distractors" not in columns and len(distractors) == 1 and _is_prose(rows, distractors[0]):
        distractors = ()
    return Layout(ids, passages, question, options, distractors, answer[0], reading, free_form)


def _declared_reading(columns: Columns) -> str | None:
    return next((field for field in READINGS if field in columns), None)


def column_names(rows: Sequence[Row]) -> list[str]:
    """List every column. Two spellings are one column unless some row has both."""
    names: dict[tuple[str, str], str] = {}
    for spellings in dict.fromkeys(tuple(row.values) for row in rows):
        seen = set()
        for name in spellings:
            names.setdefault((fold(name), name if fold(name) in seen else ""), name)
            seen.add(fold(name))
    return list(names.values())


def _cells(rows: Sequence[Row], path: str) -> Iterator[Any]:
    return (lookup(row.values, path) for row in rows)


def _is_passage(rows: Sequence[Row], name: str, question_column: str) -> bool:
    """Tell whether a column is what the questions are about: not if one only repeats the other."""
    if fold(name) not in _PASSAGES or name == question_column:
        return False
    adds_text = False
    for passage, question in zip(_cells(rows, name), _cells(rows, question_column), strict=True):
        if is_blank(passage) or is_blank(question):
            continue
        if isinstance(passage, dict | list):
            raise InputError(
                f"the questions may need the column {name!r}, but it is not text. Give the column "
                f"mapping question={question_column} to leave it out, or a list of the parts to "
                "show."
            )
        shorter, longer = sorted([str(passage).strip(), str(question).strip()], key=len)
        adds_text |= shorter not in longer
    return adds_text


def _is_prose(rows: Sequence[Row], name: str) -> bool:
    """Tell whether the cells are plain text, as TruthfulQA's examples of wrong answers are."""
    cells = [cell for cell in _cells(rows, name) if not is_blank(cell)]
    return all(isinstance(c, str) and "\n" not in c and c.lstrip()[0] not in "[{" for c in cells)
