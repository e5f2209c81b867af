"""From a table's rows to questions."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase as LETTERS
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import Columns, Layout, find_layout, flattened, fold, lookup
from cotinterp.readers.free_form import decimal_commas, without_working
from cotinterp.readers.keys import Key, answer_letters, as_integer, as_letter
from cotinterp.readers.options import Options, as_text, options_in_question, read_options
from cotinterp.readers.scored_options import with_scored_options
from cotinterp.readers.tables import Row, Table, placed
from cotinterp.tasks.question import Question

_ALSO_RIGHT = ("correctanswers", "acceptedanswers", "aliases", "answeraliases")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Draft:
    """A question whose answer is still as the source wrote it."""

    id: str
    question: str
    key: Key
    extra: Mapping[str, Any]


def table_questions(table: Table, columns: Columns, dataset: str) -> list[Question]:
    if not table.rows:
        raise InputError("there are no questions in it.")
    rows, columns = with_scored_options([flattened(row) for row in table.rows], columns)
    layout = find_layout(rows, columns)
    drafts = [_located_draft(row, number, layout) for number, row in enumerate(rows, 1)]
    _check_ids(drafts)
    if classes := lookup(table.classes, layout.answer):
        drafts, layout = _with_classes(drafts, layout, classes)
    if not layout.free_form:
        _check_no_options_were_missed(drafts, layout)
    keys = [draft.key for draft in drafts if draft.key.options]
    reading = None if layout.distractors else layout.reading  # with those, every key is "A"
    letters = iter(answer_letters(keys, reading, layout.answer))
    questions = [
        Question(d.id, d.question, tuple(d.key.options), next(letters), dataset, d.extra)
        if d.key.options
        else _free_form(d, dataset)
        for d in drafts
    ]
    for note in decimal_commas(question.answer for question in questions if not question.options):
        _log.warning("%s: %s", dataset, note)
    return questions


def _located_draft(row: Row, number: int, layout: Layout) -> _Draft:
    with placed(row.place):
        return _draft(row, number, layout)


def _draft(row: Row, number: int, layout: Layout) -> _Draft:
    question = _joined(row, [*layout.passages, *layout.question], "question", "\n\n")
    answer = _joined(row, [layout.answer], "answer", "")
    options = _options(row, layout, answer)
    if not options.texts and not layout.free_form:
        question, options = options_in_question(question, answer)
    if not question or not _joined(row, layout.question, "question", ""):
        raise InputError(f"the question is missing from {' and '.join(layout.question)!r}.")
    if not answer:
        raise InputError(f"the answer is missing from {layout.answer!r}.")
    if len(options.texts) == 1:
        raise InputError(f"there is only one option, {options.texts[0]!r:.60}.")
    key = Key(row.place, "A" if layout.distractors else answer, options.texts, options.labels)
    own_id = _joined(row, layout.id, "id", "/")
    return _Draft(own_id or str(number), question, key, _extra(row, layout))


def _joined(row: Row, paths: Sequence[str], what: str, between: str) -> str:
    values = [lookup(row.values, path) for path in paths]
    singles = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]
    return between.join(filter(None, (as_text(value, what) for value in singles)))


def _options(row: Row, layout: Layout, answer: str) -> Options:
    cells = [lookup(row.values, path) for path in layout.options or layout.distractors]
    options = read_options(cells[0] if len(cells) == 1 else cells)
    if not layout.distractors or not answer:
        return options
    right_first = read_options([answer, *options.texts]).texts
    return Options(right_first, tuple(LETTERS[: len(right_first)]))


def _extra(row: Row, layout: Layout) -> dict[str, Any]:
    paths = (*layout.id, *layout.question, *layout.options, *layout.distractors, layout.answer)
    used = set(map(fold, (*layout.passages, *paths)))
    return {name: _as_json(value) for name, value in row.values.items() if fold(name) not in used}


def _as_json(value: object) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value)


def _check_ids(drafts: Sequence[_Draft]) -> None:
    first: dict[str, _Draft] = {}
    for draft in drafts:
        if first.setdefault(draft.id, draft) is not draft:
            raise InputError(
                f"{draft.key.place}: the id {draft.id!r} is also the id of "
                f"{first[draft.id].key.place}. Make the ids distinct, or number the questions "
                "in order with the empty column mapping id=."
            )


def _with_classes(
    drafts: Sequence[_Draft], layout: Layout, classes: Sequence[str]
) -> tuple[list[_Draft], Layout]:
    """A `ClassLabel` is an index if its names only count the options, and otherwise its name."""
    counts = [re.sub(r"^(option|choice|answer|ending)", "", fold(name)) for name in classes]
    size = len(classes)
    orders = (LETTERS.lower()[:size], range(size), range(1, size + 1))
    positional = any(counts == [str(mark) for mark in order] for order in orders)
    if positional and all(0 < len(draft.key.options) <= size for draft in drafts):
        return list(drafts), replace(layout, reading="answer_index")
    if layout.reading == "answer_index":
        return list(drafts), layout
    return [replace(draft, key=_named(draft.key, classes)) for draft in drafts], layout


def _named(key: Key, classes: Sequence[str]) -> Key:
    number = as_integer(key.answer)
    if number is None or number >= len(classes):
        raise InputError(
            f"{key.place}: the answer {key.answer} is not one of the column's classes."
        )
    return replace(key, answer=as_text(classes[number], "answer"))


def _check_no_options_were_missed(drafts: Sequence[_Draft], layout: Layout) -> None:
    """Refuse to make a free-form question of one whose answer points at an option."""
    bare = [draft for draft in drafts if not draft.key.options]
    most = max(len(draft.key.options) for draft in drafts)
    lettered = [draft for draft in bare if as_letter(draft.key.answer)]
    if layout.reading not in (None, "answer_text"):
        suspects = bare
    elif most:
        counted = all(as_integer(draft.key.answer) is not None for draft in drafts)
        suspects = [draft for draft in bare if _names_position(draft.key.answer, most, counted)]
    elif 2 * len(lettered) > len(bare):
        suspects = lettered
    else:
        suspects = bare if all(map(_points_at_other_columns, bare)) else []
    if suspects:
        key, others = suspects[0].key, ", ".join(suspects[0].extra) or "none"
        raise InputError(
            f"{key.place}: the answer {key.answer!r:.60} seems to pick an option, but the question "
            f"has none (other columns: {others:.300}). Name them with the column mapping "
            "options=X,Y,Z, or give the empty mapping options= if all questions are free-form."
        )


def _names_position(answer: str, options: int, counted: bool) -> bool:
    if letter := as_letter(answer):
        return LETTERS.index(letter) < options
    return counted and as_integer(answer) in range(options + 1)


def _points_at_other_columns(draft: _Draft) -> bool:
    """Whether the answer is a member of, or a position in, something that could be options."""
    answer = draft.key.answer
    return any(
        as_integer(answer) in range(len(group) + 1) or answer in map(str, group)
        for group in _groups({n: v for n, v in draft.extra.items() if fold(n) not in _ALSO_RIGHT})
        if len(group) > 1
    )


def _groups(extra: Mapping[str, Any]) -> Iterator[Collection[Any]]:
    """Each list, each cell like "a|b", each run like alt1, alt2, and all of three or more."""
    runs = defaultdict(list)
    for name, value in extra.items():
        runs[fold(name)[:-1]].append(value)
        if isinstance(value, dict | list):
            yield value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and re.search(r"^\[|[|;]", value):
            yield [part.strip("[]\"' ") for part in re.split("[|;,]", value)]
    yield from runs.values()
    if len(extra) > 2:
        yield extra.values()


def _free_form(draft: _Draft, dataset: str) -> Question:
    with placed(draft.key.place):
        answer, working = without_working(draft.key.answer)
    return Question(draft.id, draft.question, None, answer, dataset, {**working, **draft.extra})
