"""CSV and TSV as people save them, with any usual separator, as rows of cells."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.tables import Cells

_SEPARATORS = ",;\t|"
_limit_lock = Lock()


def delimited_rows(text: str, fit: Callable[[Iterator[Cells]], Any]) -> list[Cells]:
    """The rows with content, split at the separator whose rows `fit` scores highest."""
    with _cells_of_up_to(len(text)):
        if declared := re.match(r'"?sep=(.)"?[,;\t ]*$', text, re.IGNORECASE | re.MULTILINE):
            separator, text = declared[1], text[declared.end() :]
        else:
            separator = max(_SEPARATORS, key=lambda each: fit(_lines(text, each, strict=False)))
        return list(_lines(text, separator, strict=True))


@contextmanager
def _cells_of_up_to(length: int) -> Iterator[None]:
    """`csv` has one limit on a cell's length for the whole process, so it is put back after."""
    with _limit_lock:
        before = csv.field_size_limit(max(csv.field_size_limit(), length))
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _lines(text: str, separator: str, strict: bool) -> Iterator[Cells]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=strict
    )
    number = 1
    try:
        for raw in reader:
            if strict and reader.line_num > number and _swallows_rows(raw, separator):
                raise csv.Error(f"it makes one row of lines {number} to {reader.line_num}")
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Cells(f"line {number}", cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number}: a quotation mark is unclosed or out of place ({error}). "
            "Put the whole cell in quotes, and double the quotes inside it."
        ) from None


def _swallows_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether the lines of a quoted cell are whole rows, which two stray quotes have joined.

    A separator with a space after it is taken for prose, and so is any but a tab in a narrow table.
    """
    if len(cells) < (2 if separator == "\t" else 4):
        return False
    lines = filter(str.strip, separator.join(cells).splitlines())
    tight = re.compile(rf"{re.escape(separator)}(?! )")
    counts = [len(tight.findall(line)) for line in lines]
    return len(counts) > 1 and set(counts) == {len(cells) - 1}
