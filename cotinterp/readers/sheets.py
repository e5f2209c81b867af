"""Sheets as people keep them, in CSV, TSV or a workbook: with titles, empty rows, or no header."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode
from threading import Lock

from cotinterp.errors import ColumnsError, InputError
from cotinterp.readers.answer_keys import as_letter
from cotinterp.readers.tables import IsHeader, Row, check_distinct, choose_split, trim_end
from cotinterp.readers.workbooks import workbook_sheets

_OPENING = 50  # the lines with content in which the separator and the header are looked for
_SEPARATORS = ",;\t|"
_limit_lock = Lock()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Line:
    """A sheet's row that has content, before the header is known."""

    place: str
    cells: Sequence[str]
    """Stripped, and without the empty ones at the end."""

    @property
    def filled(self) -> int:
        """How many cells are not empty."""
        return sum(map(bool, self.cells))


def question_rows(
    sheet: str | Path, is_header: IsHeader, name: str, split: str | None
) -> list[Row]:
    """Read a sheet of questions, which may have no header. A workbook's sheets are its splits.

    `sheet` is the text of a CSV or TSV, or the path of a workbook. `name` is for warnings.
    """
    sheets = _sheets(sheet, is_header)
    if split is None:
        filled = [title for title, lines in sheets.items() if lines]
        tables = [title for title in filled if any(_fit(sheets[title], is_header)[:2])]
        sheets = {title: sheets[title] for title in tables or filled}
    lines = sheets[choose_split(sheets, split)] if sheets else []
    if not lines:
        return []
    opening = lines[:_OPENING]
    for start, line in enumerate(opening):
        if is_header(line.cells):
            return _under_header(lines, start)
        if _is_whole_question(line):
            if _lacks_header(opening[start:]):
                return _without_header(lines, name)
            break
    # Unknown names: take the likeliest header, so that the error can list them.
    width = mode(len(line.cells) for line in opening)
    start = next(i for i, line in enumerate(opening) if len(line.cells) >= width)
    return _under_header(lines, start)


def headed_rows(sheet: str | Path, is_header: IsHeader) -> list[Row] | None:
    """Read the rows under the header, or return None if there is no header.

    `sheet` is the text of a CSV or TSV, or the path of a workbook that has one such table.
    """
    tables = {}
    for title, lines in _sheets(sheet, is_header).items():
        for start, line in enumerate(lines[:_OPENING]):
            if is_header(line.cells):
                tables[title] = _under_header(lines, start)
                break
    filled = [title for title, rows in tables.items() if rows]
    if len(filled) > 1:
        raise InputError(
            f"the sheets {', '.join(map(repr, filled))} all have such rows. Put them on one sheet, "
            "or hide those that are not to be read."
        )
    return max(tables.values(), key=len, default=None)


def _sheets(sheet: str | Path, is_header: IsHeader) -> dict[str, list[_Line]]:
    """Return each sheet's lines by its title. A CSV is one sheet, split at its best separator."""
    if isinstance(sheet, Path):
        sheets = {}
        for title, rows in workbook_sheets(sheet).items():
            sheets[title] = [_Line(f"row {number}", cells) for number, cells in rows.items()]
        return sheets
    # `csv` has one limit on a cell's length for the whole process, so it is put back after.
    with _limit_lock:
        usual_limit = csv.field_size_limit(max(csv.field_size_limit(), len(sheet)))
        try:
            if declared := re.match(r'"?sep=(.)"?[,;\t ]*$', sheet, re.IGNORECASE | re.MULTILINE):
                return {"": list(_csv_lines(sheet[declared.end() :], declared[1]))}
            fits = {s: _fit(_csv_lines(sheet, s, strict=False), is_header) for s in _SEPARATORS}
            return {"": list(_csv_lines(sheet, max(fits, key=fits.__getitem__)))}
        finally:
            csv.field_size_limit(usual_limit)


def _csv_lines(text: str, separator: str, strict: bool = True) -> Iterator[_Line]:
    """Yield the rows that have content. With `strict`, a stray quotation mark is refused."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=strict
    )
    number = 1
    try:
        for raw in reader:
            if strict and reader.line_num > number and _swallows_rows(raw, separator):
                raise csv.Error(f"it makes one row of lines {number} to {reader.line_num}")
            if cells := trim_end([cell.strip() for cell in raw]):
                yield _Line(f"line {number}", cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number}: a quotation mark is unclosed or out of place ({error}). "
            "Put the whole cell in quotes, and double the quotes inside it."
        ) from None


def _swallows_rows(cells: Sequence[str], separator: str) -> bool:
    """Tell whether the lines of a quoted cell are whole rows, which two stray quotes have joined.

    A separator with a space after it is taken for prose, and so is any but a tab in a narrow table.
    """
    if len(cells) < (2 if separator == "\t" else 4):
        return False
    lines = filter(str.strip, separator.join(cells).splitlines())
    counts = [len(re.findall(rf"{re.escape(separator)}(?! )", line)) for line in lines]
    return len(counts) > 1 and set(counts) == {len(cells) - 1}


def _fit(lines: Iterable[_Line], is_header: IsHeader) -> tuple[bool, bool, int]:
    """Score the opening lines as a table: (has a header, holds whole questions, usual width)."""
    opening = list(islice(lines, _OPENING))
    return (
        any(is_header(line.cells) for line in opening),
        _lacks_header([line for line in opening if line.filled > 1]),
        mode(len(line.cells) for line in opening) if opening else 0,
    )


def _is_whole_question(line: _Line) -> bool:
    """Tell whether the line could be a question, two or more options and a letter."""
    return line.filled >= 4 and as_letter(line.cells[-1]) is not None


def _lacks_header(lines: Sequence[_Line]) -> bool:
    """Tell whether at least half of the lines are whole questions."""
    return bool(lines) and 2 * sum(map(_is_whole_question, lines)) >= len(lines)


def _under_header(lines: Sequence[_Line], start: int) -> list[Row]:
    """Name the cells of each line after `lines[start]`. Narrower lines above it are titles."""
    header = lines[start]
    for title in lines[:start]:
        if title.filled >= header.filled:
            raise InputError(f"{title.place}: this row is above the header on {header.place}.")
    names = [name or f"column {number}" for number, name in enumerate(header.cells, 1)]
    check_distinct(names, f"{header.place}: in the header, ")
    rows = []
    for line in lines[start + 1 :]:
        if len(line.cells) > len(names):
            raise _wrong_width(line, f"the header on {header.place} has {len(names)}")
        if line.cells != header.cells:  # Files that were joined repeat their header.
            rows.append(Row(line.place, dict(zip_longest(names, line.cells, fillvalue=""))))
    return rows


def _without_header(lines: Sequence[_Line], name: str) -> list[Row]:
    """Read MMLU's form: the question, its options, and the answer's letter."""
    start = next(i for i, line in enumerate(lines) if line.filled > 1 or "?" in line.cells[-1])
    for title in lines[:start]:
        _log.warning("%s, %s: skipped as a title: %.60r", name, title.place, title.cells[-1])
    lines = lines[start:]
    if as_letter(lines[0].cells[-1]) is None:
        raise ColumnsError(
            f"{lines[0].place}: this is neither a header with known names nor a question that ends "
            f"in its answer's letter (it ends in {lines[0].cells[-1]!r:.60}). If it is a header, "
            "give the column mappings question=COLUMN and answer=COLUMN."
        )
    width = mode(len(line.cells) for line in lines if _is_whole_question(line))
    rows = []
    for line in lines:
        if len(line.cells) != width:
            raise _wrong_width(line, f"the other rows, which have no header, have {width}")
        question, *options, answer = line.cells
        rows.append(Row(line.place, {"question": question, "options": options, "answer": answer}))
    # A column of ids or subjects would become the questions, and shift every option by one.
    one_word = all(re.fullmatch(r"[\w.-]*", line.cells[0]) for line in lines)
    first_asks = any("?" in line.cells[0] for line in lines)
    second_asks = 2 * sum("?" in line.cells[1] for line in lines) > len(lines)
    if one_word or (second_asks and not first_asks):
        raise InputError(
            f"{lines[0].place}: there is no header, and the first column does not look like "
            f"questions ({lines[0].cells[0]!r:.60}). Add a header such as id,question,A,B,answer."
        )
    if width != 6:  # MMLU's width. Any other may be a file that has lost or gained a column.
        _log.warning("%s: no header; read as a question, %d options and a letter.", name, width - 2)
    return rows


def _wrong_width(line: _Line, expected: str) -> InputError:
    return InputError(
        f"{line.place}: this row has {len(line.cells)} cells, but {expected}. "
        "Look for a missing cell, or a separator inside a cell that is not in quotes."
    )
