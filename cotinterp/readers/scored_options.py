"""Options that come with a score each, as BIG-bench and TruthfulQA give them."""

from collections.abc import Sequence
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import ANSWER_FIELDS, Columns, fold, lookup
from cotinterp.readers.options import parsed_cell
from cotinterp.readers.tables import Row, is_blank, placed

_NAMES = ("targetscores", "mc1targets")


def with_scored_options(rows: Sequence[Row], columns: Columns) -> tuple[Sequence[Row], Columns]:
    """The rows with such a column opened into options and an answer, and the mapping to them.

    A mapping that names the options or the answer is left to decide.
    """
    names = (n for row in rows for n, v in row.values.items() if not is_blank(v))
    name = next((name for name in names if fold(name) in _NAMES), None)
    if name is None or not columns.keys().isdisjoint(("options", "distractors", *ANSWER_FIELDS)):
        return rows, columns
    options, answer, opened = f"{name}.options", f"{name}.answer", []
    for row in rows:
        with placed(row.place):
            texts, best = _options_and_best(lookup(row.values, name), name)
        others = {key: value for key, value in row.values.items() if fold(key) != fold(name)}
        opened.append(Row(row.place, others | {options: texts, answer: best}))
    return opened, {**columns, "options": [options], "answer_index": [answer]}


def _options_and_best(cell: Any, name: str) -> tuple[list[Any], int]:
    """From `{"Yes": 0, "No": 1}`, or from `{"choices": [...], "labels": [...]}`."""
    scored = parsed_cell(cell) if isinstance(cell, str) else cell
    if not isinstance(scored, dict):
        raise InputError(f"{name!r} should give each option a score, not {cell!r:.60}.")
    texts, scores = list(scored), list(scored.values())
    if all(isinstance(scored.get(key), list) for key in ("choices", "labels")):
        texts, scores = scored["choices"], scored["labels"]
    right = [index for index, score in enumerate(scores) if score == 1]
    if len(right) != 1 or len(texts) != len(scores):
        raise InputError(f"{name!r} must score exactly one option as 1, and has {scores!r:.60}.")
    return texts, right[0]
