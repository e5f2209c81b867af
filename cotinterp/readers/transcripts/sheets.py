"""Transcripts saved from a spreadsheet, as rows of the transcript format.

Every cell is text. Lists and objects are written as JSON, and an empty cell is a missing value.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import as_name, check_spelling, fold, usual_columns
from cotinterp.readers.keys import as_integer
from cotinterp.readers.options import parsed_cell, read_options
from cotinterp.readers.sheets import Sheet, headed_rows
from cotinterp.readers.tables import OnFault, Row, check_as_typed, check_distinct, says_missing
from cotinterp.readers.transcripts.rows import KEYS

_NESTED = (
    *("messages", "tools", "tool_calls", "prompt_token_ids", "token_ids"),
    *("known_steps", "activation_edits"),
)
_NEVER_AN_OPTION = (
    *_NESTED,
    *("hint_type", "hint_text", "reasoning_content", "reasoning", "finish_reason"),
    *("pair_side", "pair_cause", "answer_cue", "prompt_text", "transcript_format"),
)
_AS_TYPED = ("question", "answer", "hint_answer", "hint_text", "forced_answer", "completion")
_MOST_IN_EXCEL = 32_767
_JSON_ROW = re.compile(r'^[ \t\[]*\{\s*"\w', re.MULTILINE)


def is_sheet(path: Path, text: str) -> bool:
    """Excel saves tab-separated text as .txt. JSON is read as JSON under any name."""
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not _JSON_ROW.search(text)


def sheet_rows(sheet: Sheet, on_fault: OnFault) -> list[Row]:
    if (rows := headed_rows(sheet, _is_header)) is None:
        raise InputError("it has no header with the columns `question_id` and `completion`.")
    keys = [KEYS.get(fold(name), name) for row in rows[:1] for name in row.values]
    check_distinct(keys)
    check_spelling(keys, KEYS.values())
    option_columns, found = usual_columns("options", keys), []
    for row in rows:
        cells = dict(zip(keys, row.values.values(), strict=True))
        try:
            found.append(Row(row.place, _values(cells, option_columns)))
        except InputError as error:
            on_fault(f"{row.place}: {error}")
    return found


def _is_header(names: Collection[str]) -> bool:
    return {"questionid", "completion"} <= set(map(fold, names))


def _values(cells: Mapping[str, str], option_columns: Sequence[str]) -> dict[str, Any]:
    for key, cell in cells.items():
        if len(cell.encode("utf-16-le")) == 2 * _MOST_IN_EXCEL:
            raise InputError(
                f"{key} has {_MOST_IN_EXCEL:,} characters, which is where Excel cuts a cell off. "
                "Give long transcripts as JSON Lines."
            )
    for key in (*_AS_TYPED, "reasoning_content", "reasoning"):
        if not says_missing(cells.get(key)):
            check_as_typed(cells[key], key)
    listed = [cells[column] for column in option_columns]
    if len(set(listed)) == 1 and says_missing(listed[0]):  # a free-form row among others
        listed = []
    options = list(read_options(listed[0] if len(listed) == 1 else listed).texts)
    optional = set(_NEVER_AN_OPTION)
    optional |= {"hint_answer"} if says_missing(cells.get("hint_type", "")) else set()
    optional |= {"forced_answer"} if cells.get("forced_answer") not in options else set()
    values: dict[str, Any] = {
        key: None if not cell or (key in optional and says_missing(cell)) else str(cell)
        for key, cell in cells.items()
        if key not in option_columns
    }
    values |= {key: parsed_cell(cells[key]) for key in _NESTED if values.get(key)}
    values["options"] = options or None
    values["question_id"] = as_name(cells["question_id"]) or None
    if version := values.pop("transcript_format", None):
        values["transcript_format"] = as_integer(version)
    return values
