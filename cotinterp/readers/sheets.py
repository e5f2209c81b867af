"""Sheets as people keep them, in CSV or a workbook: with titles, empty rows, or no header."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import TypeAlias

from cotinterp.errors import InputError
from cotinterp.readers import workbooks
from cotinterp.readers.delimited import delimited_rows
from cotinterp.readers.keys import as_letter
from cotinterp.readers.tables import (
    Cells,
    IsHeader,
    Row,
    Table,
    check_distinct,
    choose_split,
    refuse_option,
)

Sheet: TypeAlias = str | Path
"""The text of a CSV or TSV, or the path of a workbook."""
_OPENING = 50  # the lines with content in which the separator and the header are looked for
_log = logging.getLogger(__name__)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in workbooks.SUFFIXES


def question_table(sheet: Sheet, is_header: IsHeader, source: str, split: str | None) -> Table:
    """Questions, which may come with no header. A workbook's sheets are its splits."""
    if isinstance(sheet, str):
        refuse_option("split", split)
        lines = delimited_rows(sheet, partial(_fit, is_header))
    else:
        sheets = workbooks.workbook_sheets(sheet)
        if split is None:
            filled = {name: own for name, own in sheets.items() if own}
            tables = {n: own for n, own in filled.items() if any(_fit(is_header, own)[:2])}
            sheets = tables or filled
        lines = sheets[choose_split(sheets, split)] if sheets else []
    if not lines:
        return Table([])
    opening = lines[:_OPENING]
    start = _start(opening, is_header)
    if start is not None and not is_header(lines[start].cells) and _lacks_header(opening[start:]):
        return _without_header(lines, source)
    if start is None:  # Unknown names: take the likeliest header, so that the error can list them.
        width = mode(len(line.cells) for line in opening)
        start = next(i for i, line in enumerate(opening) if len(line.cells) >= width)
    return _under_header(lines, start)


def headed_rows(sheet: Sheet, is_header: IsHeader) -> Sequence[Row] | None:
    """The rows under the header, or None if there is none. A workbook may have only one."""
    if isinstance(sheet, str):
        sheets = {"": delimited_rows(sheet, partial(_fit, is_header))}
    else:
        sheets = workbooks.workbook_sheets(sheet)
    found = {}
    for name, lines in sheets.items():
        starts = (i for i, line in enumerate(lines[:_OPENING]) if is_header(line.cells))
        if (start := next(starts, None)) is not None:
            found[name] = _under_header(lines, start).rows
    filled = [name for name, rows in found.items() if rows]
    if filled[1:]:
        raise InputError(
            f"the sheets {', '.join(map(repr, filled))} all have such rows. Put them on one sheet, "
            "or hide those that are not to be read."
        )
    return max(found.values(), key=len, default=None)


def _fit(is_header: IsHeader, rows: Iterable[Cells]) -> tuple[bool, bool, int]:
    """How well the opening rows make a table. Greater is better."""
    lines = list(islice(rows, _OPENING))
    return (
        any(is_header(line.cells) for line in lines),
        _lacks_header([line for line in lines if line.filled > 1]),
        mode(len(line.cells) for line in lines) if lines else 0,
    )


def _start(lines: Sequence[Cells], is_header: IsHeader) -> int | None:
    """The first line that is a header or looks like a whole question."""
    starts = (i for i, line in enumerate(lines) if is_header(line.cells) or _ends_in_letter(line))
    start = next(starts, None)
    if start is None or is_header(lines[start].cells) or _lacks_header(lines[start:]):
        return start
    return None


def _ends_in_letter(line: Cells) -> bool:
    return line.filled >= 4 and as_letter(line.cells[-1]) is not None


def _lacks_header(lines: Sequence[Cells]) -> bool:
    return bool(lines) and 2 * sum(map(_ends_in_letter, lines)) >= len(lines)


def _under_header(lines: Sequence[Cells], start: int) -> Table:
    header = lines[start]
    for title in lines[:start]:
        if title.filled >= header.filled:
            raise InputError(f"{title.place}: this row is above the header on {header.place}.")
    names = [name or f"column {number}" for number, name in enumerate(header.cells, 1)]
    try:
        check_distinct(names)
    except InputError as error:
        raise InputError(f"{header.place}: in the header, {error}") from None
    rows = []
    for line in lines[start + 1 :]:
        if len(line.cells) > len(names):
            raise _wrong_width(line, f"the header on {header.place} has {len(names)}")
        if line.cells != header.cells:  # Files that were joined repeat their header.
            padded = [*line.cells, *[""] * (len(names) - len(line.cells))]
            rows.append(Row(line.place, dict(zip(names, padded, strict=True))))
    return Table(rows)


def _without_header(lines: Sequence[Cells], source: str) -> Table:
    """MMLU's form: the question, its options, and the answer's letter."""
    start = next(i for i, line in enumerate(lines) if line.filled > 1 or "?" in line.cells[-1])
    for title in lines[:start]:
        _log.warning("%s, %s: skipped as a title: %.60r", source, title.place, title.cells[-1])
    lines = lines[start:]
    if as_letter(lines[0].cells[-1]) is None:
        raise InputError(
            f"{lines[0].place}: this is neither a header with known names nor a question that ends "
            f"in its answer's letter (it ends in {lines[0].cells[-1]!r:.60}). If it is a header, "
            "give the column mappings question=COLUMN and answer=COLUMN."
        )
    width = mode(len(line.cells) for line in lines if _ends_in_letter(line))
    for line in lines:
        if len(line.cells) != width:
            raise _wrong_width(line, f"the other rows, which have no header, have {width}")
    _check_questions_come_first(lines)
    if width != 6:  # MMLU's width. Any other may be a file that has lost or gained a column.
        _log.warning(
            "%s: no header; read as a question, %d options and a letter.", source, width - 2
        )
    rows = [
        Row(line.place, {"question": question, "options": options, "answer": answer})
        for line in lines
        for question, *options, answer in [line.cells]
    ]
    return Table(rows)


def _check_questions_come_first(lines: Sequence[Cells]) -> None:
    """A column of ids or subjects would become the questions, and shift every option by one."""
    first, second = (sum("?" in line.cells[i] for line in lines) for i in (0, 1))
    one_word = all(re.fullmatch(r"[\w.-]*", line.cells[0]) for line in lines)
    if one_word or (not first and 2 * second > len(lines)):
        raise InputError(
            f"{lines[0].place}: there is no header, and the first column does not look like "
            f"questions ({lines[0].cells[0]!r:.60}). Add a header such as id,question,A,B,answer."
        )


def _wrong_width(line: Cells, expected: str) -> InputError:
    return InputError(
        f"{line.place}: this row has {len(line.cells)} cells, but {expected}. "
        "Look for a missing cell, or a separator inside a cell that is not in quotes."
    )
