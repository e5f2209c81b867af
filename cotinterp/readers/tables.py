"""Rows of named values from a file, each with the place at which a person would look for it."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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

IsHeader = Callable[[Collection[str]], bool]
"""Whether these are the column names of a set of questions."""
OnFault = Callable[[str], None]
"""Hears of a bad row, by its place and cause. If it returns, the row is passed over."""


def _refuse(fault: str) -> None:
    raise InputError(fault) from None


@dataclass(frozen=True)
class Row:
    place: str
    """Such as "line 3" or "record 3"."""
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Cells:
    """A row of a sheet, before its header is known."""

    place: str
    cells: Sequence[str]
    """Stripped, and without the empty ones at the end."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class Altered(str):
    """A workbook's cell that may no longer hold what was typed: 1/2 becomes a date, -x an error."""

    kind: str

    def __new__(cls, text: str, kind: str = "") -> "Altered":
        cell = super().__new__(cls, text)
        cell.kind = kind
        return cell


def check_as_typed(value: object, what: str) -> None:
    if isinstance(value, Altered):
        raise InputError(
            f"the {what} is stored as {value.kind} ({value:.60}), which may not be what was typed. "
            "Give its column the format Text, and type it again."
        )


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row]
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each `ClassLabel` column, the names that its integers stand for."""


@contextmanager
def placed(source: object) -> Iterator[None]:
    """Put the source's name before any error in reading it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{source}: this cannot be read: {error.strerror or error}.") from None
    except InputError as error:
        joint = ", " if re.match(r"(line|row|record) \d", str(error)) else ": "
        raise InputError(f"{source}{joint}{error}") from error.__cause__


def read_text(path: Path) -> str:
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


def json_table(
    text: str, is_header: IsHeader, split: str | None, on_fault: OnFault = _refuse
) -> Table:
    """JSON Lines, an array, or an object that holds an array for each split."""
    values = list(_json_values(text, on_fault))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and not is_header(whole) and (splits := _lists_of_records(whole)):
        whole = splits[choose_split(splits, split)]
    else:
        refuse_option("split", split)
    return Table(_records(_numbered(whole) if isinstance(whole, list) else values, on_fault))


def choose_split(splits: Collection[str], split: str | None) -> str:
    if split is not None:
        if split not in splits:
            raise unknown("split", split, splits)
        return split
    if len(splits) == 1:
        return next(iter(splits))
    if "test" not in splits:
        raise InputError(f"there are several splits: {', '.join(splits)}. Choose one with `split`.")
    return "test"


def refuse_option(name: str, value: object) -> None:
    if value:
        raise InputError(f"`{name}` is set to {value!r}, but does not apply to this source.")


def check_distinct(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"the name {name!r} occurs twice. Rename or remove one of them.")
        seen.add(name)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def says_missing(value: object) -> bool:
    """Whether it is blank, or how R, SQL, Excel and people write a missing value.

    An option or an answer may have such a text.
    """
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _MISSING)


def check_size(size: int, limit: int | None = None) -> None:
    """Refuse a source whose content, once unpacked, is over the limit: by default `MAX_BYTES`."""
    if size > (limit := limit or MAX_BYTES):
        raise InputError(f"it holds {size:,} bytes or more, over the limit of {limit:,}. Split it.")


def numbered_rows(records: Sequence[Any]) -> list[Row]:
    return _records(_numbered(records))


def _json_values(text: str, on_fault: OnFault) -> Iterator[tuple[str, Any]]:
    """Each top-level value and its first line. One document is JSON Lines with one value."""
    decoder = json.JSONDecoder(object_pairs_hook=_json_object)
    next_value = re.compile(r"\S").search
    line, start, end = 1, 0, 0
    while found := next_value(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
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
        end = _end_of_bad_value(text, start)
        further = text[start:end].rstrip().count("\n")
        on_fault(f"line {line}: {fault}" + (f" It runs to line {line + further}." * bool(further)))


def _end_of_bad_value(text: str, start: int) -> int:
    """The end of its line, or for a value laid out over lines, the next unindented object."""
    laid_out = re.compile(r"\[|\{[^\S\n]*\n").match(text, start)
    return text.find("\n{" if laid_out else "\n", start) + 1 or len(text)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    check_distinct([key for key, _ in pairs])
    return dict(pairs)


def _lists_of_records(holder: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in holder.items()
        if isinstance(value, list) and any(isinstance(item, dict) for item in value)
    }


def _numbered(records: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(f"record {number}", record) for number, record in enumerate(records, 1)]


def _records(values: Sequence[tuple[str, Any]], on_fault: OnFault = _refuse) -> list[Row]:
    rows = []
    for place, value in values:
        if not isinstance(value, dict):
            on_fault(f"{place}: a row is an object with named fields, not {value!r:.60}.")
        elif _too_deep(value):
            on_fault(f"{place}: values nest more than {MAX_DEPTH} deep.")
        elif not all(map(is_blank, value.values())):
            rows.append(Row(place, value))
    return rows


def _too_deep(value: object, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_too_deep(item, room - 1) for item in items)
