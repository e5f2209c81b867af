"""Excel workbooks, as rows of the text that their cells stand for."""

import datetime
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from cotinterp.errors import InputError
from cotinterp.readers.tables import AlteredCell, check_size, trim_end

MAX_UNPACKED = 2**28
MAX_CELLS = 10_000_000
"""Empty cells count, up to the last that a row has."""
_DAMAGE = (BadZipFile, zlib.error, LookupError, OSError, SyntaxError, TypeError, ValueError)
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')  # the parts of a number format that are only text


def is_workbook(path: Path) -> bool:
    """Tell by its suffix whether a file is an Excel workbook."""
    return path.suffix.lower() in (".xlsx", ".xlsm")


def workbook_sheets(path: Path) -> dict[str, dict[int, list[str]]]:
    """Return the sheets that are not hidden, by title: each one's filled rows, by number."""
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it would not save
        try:
            check_size(sum(entry.file_size for entry in ZipFile(file).infolist()), MAX_UNPACKED)
            values = load_workbook(file, read_only=True, data_only=True)
            formulas = load_workbook(file, read_only=True, data_only=False)
            return _visible_sheets(values, formulas)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"this cannot be read as an Excel workbook ({error!s:.200}). Save it as .xlsx, "
                "with no password."
            ) from None


def _visible_sheets(values: Any, formulas: Any) -> dict[str, dict[int, list[str]]]:
    """Collect the sheets' rows, within limits on the cells and characters of the whole workbook.

    A few bytes may stand for a million empty rows, or for one long text in every cell.
    """
    visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
    sheets: dict[str, dict[int, list[str]]] = {title: {} for title in visible}
    cells = characters = 0
    for title, rows in sheets.items():
        for number, texts in _rows(values[title], formulas[title]):
            cells += len(texts) or 1
            characters += sum(map(len, texts))
            check_size(characters)
            if cells > MAX_CELLS:
                raise InputError(f"it has over {MAX_CELLS:,} cells. Delete empty rows and columns.")
            if any(texts):
                rows[number] = trim_end(texts)
    return sheets


def _rows(values: Any, formulas: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number and texts, with a merged cell's text on each of its rows."""
    values.reset_dimensions()  # some programs declare a smaller range than they fill
    formulas.reset_dimensions()
    rows = zip(values.iter_rows(), formulas.iter_rows(values_only=True), strict=True)
    merges = _merged_down(values)
    merged: dict[int, tuple[str, int]] = {}  # by column, the text and last row of an open merge
    for number, (cells, row_formulas) in enumerate(rows, 1):
        texts = list(map(_text, cells, row_formulas))
        for column, last_row in merges.get(number, ()):
            merged[column] = (texts[column] if column < len(texts) else "", last_row)
        merged = {column: merge for column, merge in merged.items() if merge[1] >= number}
        if merged and any(texts):
            texts += [""] * (max(merged) + 1 - len(texts))
            for column, (text, _) in merged.items():
                texts[column] = text
        yield number, texts


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return, by their first row, the column and last row of cells merged over several rows.

    Only the top one holds the value, which a reader sees on every row. openpyxl does not list
    them when it reads a row at a time.
    """
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        ranges = _MERGED.findall(source.read())
    merges = defaultdict(list)
    for cell_range in ranges:
        column, first_row, _, last_row = range_boundaries(cell_range.decode())
        if last_row > first_row:
            merges[first_row].append((column - 1, last_row))
    return merges


def _text(cell: Any, formula: object) -> str:
    """Return the text that a cell stands for: an `AlteredCell` if it may not be what was typed."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        if formula is None or cell.data_type == "str":  # the latter is a formula that gave ""
            return ""
        return AlteredCell(formula if isinstance(formula, str) else "=", "a formula with no result")
    if cell.data_type == "e":
        return AlteredCell(value, "an error")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").strip()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return AlteredCell(str(value).removesuffix(" 00:00:00"), "a date or a time")
    if isinstance(value, bool) or (isinstance(value, int) and abs(value) >= 10**15):
        return str(value)
    return _number(value, _LITERAL.sub("", cell.number_format or ""))


def _number(value: float, form: str) -> str:
    """Write a number as it was typed: for 25%, 1/3 or 007, only the cell's format remembers it."""
    exact = Decimal(f"{value:.15g}")  # the digits that Excel keeps
    if "%" in form:
        return f"{(exact * 100).normalize():f}%"
    if "?/" in form and abs((fraction := Fraction(exact).limit_denominator(999)) - value) < 1e-12:
        return str(fraction)
    return f"{exact:f}".zfill(len(form) if set(form) == {"0"} else 0)
