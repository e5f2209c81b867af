"""Rows of named values, each with the place at which a person would look for it in its file.

Here are what every reader shares: the row, the errors that name its place, text files, and JSON.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError, unknown

MAX_BYTES = 2**30
MAX_DEPTH = 64
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_READ = {
    **dict.fromkeys((".xlsb", ".ods", ".numbers"), "Save it as .xlsx, or as CSV UTF-8."),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "Unpack it first."),
}
_MISSING = ("", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null")
_NOT_SPACE = re.compile(r"\S")
_MULTILINE_JSON = re.compile(r"\[|\{[^\S\n]*\n")

IsHeader = Callable[[Collection[str]], bool]
"""Tells whether these are the column names of the kind of table that is being read."""
OnFault = Callable[[str], None]
"""Is called with a bad row's place and cause. If it returns, the row is passed over."""


@dataclass(frozen=True)
class Row:
    """One record of a table, by column name."""

    place: str
    """Such as "line 3" or "record 3"."""
    values: dict[str, Any]


class AlteredCell(str):
    """A workbook's cell that may no longer hold what was typed: 1/2 becomes a date, -x an error."""

    stored_as: str

    def __new__(cls, text: str, stored_as: str = "") -> "AlteredCell":
        cell = super().__new__(cls, text)
        cell.stored_as = stored_as
        return cell


@contextmanager
def errors_in(where: object) -> Iterator[None]:
    """Put a file's name, or a row's place, before any error that is raised in reading it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{where}: this cannot be read: {error.strerror or error}.") from None
    except InputError as error:
        separator = ", " if re.match(r"(line|row|record) \d", str(error)) else ": "
        raise type(error)(f"{where}{separator}{error}") from error.__cause__


def is_blank(value: object) -> bool:
    """Tell whether a value is None, NaN, or an empty text, list or object."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def means_missing(value: object) -> bool:
    """Tell whether a value is blank, or is how R, SQL, Excel and people write a missing one.

    Not for options and answers, which may really have a text such as "None".
    """
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _MISSING)


def trim_end(cells: list[str]) -> list[str]:
    """Remove the empty cells at the end of a list, in place, and return the list."""
    while cells and not cells[-1]:
        cells.pop()
    return cells


def check_as_typed(value: object, what: str) -> None:
    """Refuse a cell that Excel has altered. `what` names it in the message."""
    if isinstance(value, AlteredCell):
        raise InputError(
            f"the {what} is stored as {value.stored_as} ({value:.60}), which may not be what was "
            "typed. Give its column the format Text, and type it again."
        )


def check_distinct(names: Iterable[str], where: str = "") -> None:
    """Refuse a repeated name of a column or key. `where` opens the message."""
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(
                f"{where}the name {name!r} occurs twice. Rename or remove one of them."
            )
        seen.add(name)


def check_size(size: int, limit: int | None = None) -> None:
    """Refuse a source whose content, once unpacked, is over the limit: by default `MAX_BYTES`."""
    if size > (limit := limit or MAX_BYTES):
        raise InputError(f"it holds {size:,} bytes or more, over the limit of {limit:,}. Split it.")


def refuse_options(**options: object) -> None:
    """Refuse any of these arguments that is set, since it does not apply to the source."""
    for name, value in options.items():
        if value:
            raise InputError(f"`{name}` is set to {value!r}, but does not apply to this source.")


def choose_split(splits: Collection[str], split: str | None) -> str:
    """Return the split that was asked for; failing that the only one, or else `test`."""
    if split is not None and split not in splits:
        raise unknown("split", split, splits)
    if len(splits) == 1:
        return next(iter(splits))
    if split is None and "test" not in splits:
        raise InputError(f"there are several splits: {', '.join(splits)}. Choose one with `split`.")
    return "test" if split is None else split


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, and refuse any other file with advice on how to save it."""
    check_size(path.stat().st_size)
    if advice := _NOT_READ.get(path.suffix.lower()):
        raise InputError(f"{path.suffix} files are not read. {advice}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line}: this is not UTF-8 text. Save the file as UTF-8 "
            "(from a spreadsheet, as .xlsx or CSV UTF-8)."
        ) from None
    if "\0" in text:
        raise InputError("this is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text


def _refuse(fault: str) -> None:
    raise InputError(fault) from None


def json_rows(
    text: str, is_header: IsHeader, split: str | None = None, on_fault: OnFault = _refuse
) -> list[Row]:
    """Read JSON Lines, an array, or an object that holds an array for each split."""
    values = list(_json_values(text, on_fault))
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, dict) and not is_header(document):
        splits = [key for key, value in document.items() if _holds_records(value)]
        if splits:
            return record_rows(document[choose_split(splits, split)], on_fault)
    refuse_options(split=split)
    if isinstance(document, list):
        return record_rows(document, on_fault)
    return _object_rows(values, on_fault)


def record_rows(records: Sequence[Any], on_fault: OnFault = _refuse) -> list[Row]:
    """Make rows of a list of records, which are placed by their number from 1."""
    return _object_rows([(f"record {n}", record) for n, record in enumerate(records, 1)], on_fault)


def _holds_records(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _json_values(text: str, on_fault: OnFault) -> Iterator[tuple[str, Any]]:
    """Yield each top-level value after its place. One document is JSON Lines with one value."""
    decoder = json.JSONDecoder(object_pairs_hook=_json_object)
    line = 1
    start = end = 0
    while opening := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            fault = f"the JSON that starts here is not valid: {error}."
        except RecursionError:
            fault = f"values nest more than {MAX_DEPTH} deep."
        except ValueError as error:
            fault = f"in the JSON that starts here, {error}"
        else:
            yield f"line {line}", value
            continue
        # A bad value ends with its line or, if laid out over lines, at the next unindented object.
        end = text.find("\n{" if _MULTILINE_JSON.match(text, start) else "\n", start) + 1
        end = end or len(text)
        if further_lines := text[start:end].rstrip().count("\n"):
            fault += f" It runs to line {line + further_lines}."
        on_fault(f"line {line}: {fault}")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make an object, and refuse a repeated key, of which `json` would keep only the last."""
    check_distinct([key for key, _ in pairs])
    return dict(pairs)


def _object_rows(values: Sequence[tuple[str, Any]], on_fault: OnFault) -> list[Row]:
    """Make a row of each placed value, which must be an object. Blank ones are passed over."""
    rows = []
    for place, value in values:
        if not isinstance(value, dict):
            on_fault(f"{place}: a row is an object with named fields, not {value!r:.60}.")
        elif _too_deep(value):
            on_fault(f"{place}: values nest more than {MAX_DEPTH} deep.")
        elif not all(map(is_blank, value.values())):
            rows.append(Row(place, value))
    return rows


def _too_deep(value: object, levels_left: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels_left == 0 or any(_too_deep(item, levels_left - 1) for item in items)
