"""Excel workbooks, as rows of the text that their cells stand for."""

import datetime
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from cotinterp.errors import InputError
from cotinterp.readers.tables import Altered, Cells, check_size

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED = 2**28
MAX_CELLS = 10_000_000
"""Empty cells count, up to the last that a row has."""
_DAMAGE = (BadZipFile, zlib.error, LookupError, OSError, SyntaxError, TypeError, ValueError)
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')


def workbook_sheets(path: Path) -> dict[str, list[Cells]]:
    """The rows with content of each sheet that is not hidden, by the sheet's name."""
    from openpyxl import load_workbook

    with path.open("rb") as file, ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it would not save
        try:
            check_size(sum(entry.file_size for entry in ZipFile(file).infolist()), MAX_UNPACKED)
            values, formulas = (
                stack.enter_context(closing(load_workbook(file, read_only=True, data_only=only)))
                for only in (True, False)
            )
            budget = _Budget()
            return {
                sheet.title: list(_rows(sheet, formulas[sheet.title], budget))
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            }
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"this cannot be read as an Excel workbook ({error!s:.200}). Save it as .xlsx, "
                "with no password."
            ) from None


class _Budget:
    """A few bytes may stand for a million empty rows, or for one long text in every cell."""

    def __init__(self) -> None:
        self.cells = self.characters = 0

    def spend(self, cells: list[str]) -> None:
        self.cells += len(cells) or 1
        self.characters += sum(map(len, cells))
        check_size(self.characters)
        if self.cells > MAX_CELLS:
            raise InputError(f"it has over {MAX_CELLS:,} cells. Delete empty rows and columns.")


def _rows(sheet: Any, formulas: Any, budget: _Budget) -> Iterator[Cells]:
    for view in (sheet, formulas):
        view.reset_dimensions()  # some programs declare a smaller range than they fill
    both = zip(sheet.iter_rows(), formulas.iter_rows(values_only=True), strict=True)
    merges, running = _merged_down(sheet), dict[int, tuple[str, int]]()
    for number, (cells, written) in enumerate(both, 1):
        texts = list(map(_text, cells, written))
        for column, last in merges.get(number, ()):
            running[column] = (texts[column] if column < len(texts) else "", last)
        running = {column: own for column, own in running.items() if own[1] >= number}
        if running and any(texts):
            texts += [""] * (max(running) + 1 - len(texts))
            for column, (text, _) in running.items():
                texts[column] = text
        budget.spend(texts)
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            yield Cells(f"row {number}", texts)


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By their first row, the column and last row of cells that are merged over several rows.

    Only the top one holds the value, which a reader sees on every row. openpyxl does not list
    them when it reads a row at a time.
    """
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        ranges = _MERGED.findall(source.read())
    merges = defaultdict(list)
    for column, first, _, last in (range_boundaries(own.decode()) for own in ranges):
        if last > first:
            merges[first].append((column - 1, last))
    return merges


def _text(cell: Any, written: object) -> str:
    """`written` is the cell's formula, if it has one."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        if written is None or cell.data_type == "str":  # the latter is a formula that gave ""
            return ""
        return Altered(written if isinstance(written, str) else "=", "a formula with no result")
    if cell.data_type == "e":
        return Altered(value, "an error")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Altered(str(value).removesuffix(" 00:00:00"), "a date or a time")
    return _number(value, _LITERAL.sub("", cell.number_format or ""))


def _number(value: float, form: str) -> str:
    """Typing 25% or 1/3 stores a decimal, and only the cell's format remembers what was typed."""
    if isinstance(value, int) and abs(value) >= 10**15:
        return str(value)
    exact = Decimal(f"{value:.15g}")  # the digits that Excel keeps
    if "%" in form:
        return f"{(exact * 100).normalize():f}%"
    if "?/" in form and abs((fraction := Fraction(exact).limit_denominator(999)) - value) < 1e-12:
        return str(fraction)
    return f"{exact:f}".zfill(len(form) if set(form) == {"0"} else 0)
