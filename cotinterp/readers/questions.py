"""Questions from a file, a Hugging Face dataset or the built-in set (docs/reference/questions.md).

1. The source is read as rows, and `find_layout` says which column holds which field.
2. Each row becomes a draft, whose answer is still as the source wrote it.
3. The drafts are checked together, and `answer_letters` settles what their answers mean.
"""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any

from cotinterp.errors import ColumnsError, InputError
from cotinterp.readers import answer_keys, arrow, tables
from cotinterp.readers.answer_keys import Key, as_integer, as_letter, without_working
from cotinterp.readers.columns import flattened, fold, lookup
from cotinterp.readers.layout import Columns, Layout, checked_columns, find_layout, is_header
from cotinterp.readers.options import as_text, options_in_question, read_options, scored_options
from cotinterp.readers.sources import read_table
from cotinterp.readers.tables import Row, errors_in, refuse_options
from cotinterp.tasks.question import Question, knowledge_questions

_SCORED_OPTIONS = ("targetscores", "mc1targets")
_ALSO_RIGHT = ("correctanswers", "acceptedanswers", "aliases", "answeraliases")
_log = logging.getLogger(__name__)


@dataclass
class _Draft(Key):
    """A question whose answer is still as the source wrote it."""

    id: str
    question: str
    extra: dict[str, Any]


def read_questions(
    source: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> list[Question]:
    """Read every question in a file or a dataset, or raise an `InputError` that says why not.

    Args:
        source: A CSV, TSV, Excel, JSON, JSON Lines or Parquet file, a dataset's folder or hub id,
            or "knowledge" for the built-in set.
        columns: Where a field is, when its name is unusual: `id`, `question`, `options`,
            `distractors`, and either `answer` or one of `answer_letter`, `answer_text`,
            `answer_index` (from 0) and `answer_number` (from 1). Dots reach into nested values.
        split: Which split of a dataset or a JSON file to read, or which sheet of a workbook. Of
            several, `test` is the default.
        subset: Which configuration of a dataset to read.

    Returns:
        The questions in the source's order.
    """
    with errors_in(source):
        mapping = checked_columns(columns or {})
        if source == "knowledge":
            refuse_options(columns=mapping, split=split, subset=subset)
            return knowledge_questions()
        name, rows, classes = read_table(source, partial(is_header, mapping), split, subset)
        return _questions(rows, classes, mapping, name)


def _questions(
    rows: list[Row], classes: arrow.Classes, columns: Columns, dataset: str
) -> list[Question]:
    """Make a question of each row, by the steps in the module's docstring."""
    if not rows:
        raise InputError("there are no questions in it.")
    rows = [Row(row.place, flattened(row.values)) for row in rows]
    if columns.keys().isdisjoint(("options", "distractors", "answer", *answer_keys.READINGS)):
        columns = {**columns, **_open_scored_options(rows)}
    layout = find_layout(rows, columns)
    drafts = []
    for number, row in enumerate(rows, 1):
        with errors_in(row.place):
            drafts.append(_draft(row, number, layout))
    _check_ids(drafts)
    if class_names := lookup(classes, layout.answer):
        _read_classes(drafts, layout, class_names)
    if not layout.free_form:
        _check_no_options_were_missed(drafts, layout)
    keys = [draft for draft in drafts if draft.options]
    reading = None if layout.distractors else layout.reading  # with those, every key is "A"
    letters = iter(answer_keys.answer_letters(keys, reading, layout.answer))
    questions = [_finished(d, next(letters) if d.options else None, dataset) for d in drafts]
    for note in answer_keys.decimal_comma_notes(q.answer for q in questions if not q.options):
        _log.warning("%s: %s", dataset, note)
    return questions


def _open_scored_options(rows: list[Row]) -> Columns:
    """Replace any column of scored options by options and an answer, and return their mapping."""
    for row in rows:
        scored = [name for name in row.values if fold(name) in _SCORED_OPTIONS]
        if filled := [name for name in scored if not tables.is_blank(row.values[name])]:
            name = filled[0]
            break
    else:
        return {}
    for index, row in enumerate(rows):
        with errors_in(row.place):
            texts, right = scored_options(lookup(row.values, name), name)
        others = {key: value for key, value in row.values.items() if fold(key) != fold(name)}
        rows[index] = Row(row.place, others | {f"{name}.options": texts, f"{name}.answer": right})
    return {"options": [f"{name}.options"], "answer_index": [f"{name}.answer"]}


def _draft(row: Row, number: int, layout: Layout) -> _Draft:
    """Read one row. `number` is its id if it has none."""
    question = joined(row, [*layout.passages, *layout.question], "question", "\n\n")
    answer = joined(row, [layout.answer], "answer")
    cells = [lookup(row.values, path) for path in layout.options or layout.distractors]
    options, labels = read_options(cells)
    if layout.distractors and answer:  # the right answer becomes option A
        options, _ = read_options([[answer, *options]])
        labels = list(LETTERS[: len(options)])
    if not options and not layout.free_form:
        question, options = options_in_question(question, answer)
    if not question or not joined(row, layout.question, "question"):
        raise InputError(f"the question is missing from {' and '.join(layout.question)!r}.")
    if not answer:
        raise InputError(f"the answer is missing from {layout.answer!r}.")
    if len(options) == 1:
        raise InputError(f"there is only one option, {options[0]!r:.60}.")
    answer = "A" if layout.distractors else answer
    question_id = joined(row, layout.id, "id", "/") or str(number)
    paths = (*layout.id, *layout.question, *layout.options, *layout.distractors, layout.answer)
    used = set(map(fold, (*layout.passages, *paths)))
    extra = {name: as_json(value) for name, value in row.values.items() if fold(name) not in used}
    return _Draft(row.place, answer, tuple(options), labels, question_id, question, extra)


def _finished(draft: _Draft, letter: str | None, dataset: str) -> Question:
    """Make the question, with its answer's letter or, if free-form, its answer less any working."""
    if letter:
        return Question(draft.id, draft.question, draft.options, letter, dataset, draft.extra)
    with errors_in(draft.place):
        answer, working = without_working(draft.answer)
    return Question(draft.id, draft.question, None, answer, dataset, working | draft.extra)


def joined(row: Row, paths: Sequence[str], what: str, separator: str = "") -> str:
    """Join the texts at some paths. A list of one counts as its item."""
    values = [lookup(row.values, path) for path in paths]
    singles = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]
    return separator.join(filter(None, (as_text(value, what) for value in singles)))


def as_json(value: object) -> Any:
    """Return a value that JSON can hold: None for NaN and infinity, and text for other types."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value)


def _check_ids(drafts: Sequence[_Draft]) -> None:
    first: dict[str, _Draft] = {}
    for draft in drafts:
        if first.setdefault(draft.id, draft) is not draft:
            raise InputError(
                f"{draft.place}: the id {draft.id!r} is also the id of {first[draft.id].place}. "
                "Make the ids distinct, or number the questions in order with the empty column "
                "mapping id=."
            )


def _read_classes(drafts: Sequence[_Draft], layout: Layout, names: Sequence[str]) -> None:
    """Settle, in place, what the integers of a `ClassLabel` column stand for.

    If the classes' names only count the options, an integer is an index. Otherwise it is its name.
    """
    marks = [re.sub(r"^(option|choice|answer|ending)", "", fold(name)) for name in names]
    size = len(names)
    countings = (LETTERS.lower()[:size], range(size), range(1, size + 1))
    positional = any(marks == list(map(str, counting)) for counting in countings)
    if positional and all(0 < len(draft.options) <= size for draft in drafts):
        layout.reading = "answer_index"
    if layout.reading == "answer_index":
        return
    for draft in drafts:
        number = as_integer(draft.answer)
        if number is None or number >= size:
            raise InputError(
                f"{draft.place}: the answer {draft.answer} is not one of the column's classes."
            )
        draft.answer = as_text(names[number], "answer")


def _check_no_options_were_missed(drafts: Sequence[_Draft], layout: Layout) -> None:
    """Refuse to make a free-form question of one whose answer points at an option."""
    bare = [draft for draft in drafts if not draft.options]
    most_options = max(len(draft.options) for draft in drafts)
    lettered = [draft for draft in bare if as_letter(draft.answer)]
    if layout.reading not in (None, "answer_text"):
        suspects = bare
    elif most_options:  # other questions have options, and this answer could pick one of theirs
        picks: set[object] = set(LETTERS[:most_options])
        if all(as_integer(draft.answer) is not None for draft in drafts):
            picks.update(range(most_options + 1))
        suspects = [d for d in bare if picks & {as_letter(d.answer), as_integer(d.answer)}]
    elif 2 * len(lettered) > len(bare):
        suspects = lettered
    else:
        suspects = bare if all(map(_points_at_other_columns, bare)) else []
    if suspects:
        draft = suspects[0]
        raise ColumnsError(
            f"{draft.place}: the answer {draft.answer!r:.60} seems to pick an option, but the "
            f"question has none (other columns: {', '.join(draft.extra) or 'none':.300}). Name "
            "them with the column mapping options=X,Y,Z, or give the empty mapping options= if all "
            "questions are free-form."
        )


def _points_at_other_columns(draft: _Draft) -> bool:
    """Tell whether the answer is a member of, or a position in, something that could be options.

    That is a list, a cell like "a|b", a series like alt1, alt2, or all of three or more columns.
    """
    extra = {name: value for name, value in draft.extra.items() if fold(name) not in _ALSO_RIGHT}
    groups: list[Collection[Any]] = [extra.values()] if len(extra) > 2 else []
    series = defaultdict(list)
    for name, value in extra.items():
        series[fold(name)[:-1]].append(value)
        if isinstance(value, dict | list):
            groups.append(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and re.search(r"^\[|[|;]", value):
            groups.append([part.strip("[]\"' ") for part in re.split("[|;,]", value)])
    return any(
        as_integer(draft.answer) in range(len(group) + 1) or draft.answer in map(str, group)
        for group in (*groups, *series.values())
        if len(group) > 1
    )
