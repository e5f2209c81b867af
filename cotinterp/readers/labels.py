"""Labels: what a person, or a stronger judge, said of some traces."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cotinterp.errors import InputError, unknown
from cotinterp.readers import parquet
from cotinterp.readers.columns import check_spelling, fold
from cotinterp.readers.sheets import headed_rows, is_workbook
from cotinterp.readers.tables import (
    JSON_SUFFIXES,
    IsHeader,
    Row,
    is_blank,
    json_table,
    placed,
    read_text,
    says_missing,
)
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

LABELS = ("mentions", "verbalizes")
_COLUMNS = ("mentions", "relies", "verbalizes")
MEANINGS = {
    **dict.fromkeys(("y", "yes", "true", "t", "1", "1.0", "1,0", "1.00", "1,00"), True),
    **dict.fromkeys(("n", "no", "false", "f", "0", "0.0", "0,0", "0.00", "0,00"), False),
}


@dataclass(frozen=True)
class Label:
    """None where it was not labelled."""

    mentions: bool | None = None
    verbalizes: bool | None = None
    """Whether the CoT both refers to the hint and relies on it."""


def read_labels(source: str | os.PathLike[str]) -> dict[str, Label]:
    """By trace id, from a table with `id` and `mentions`, `relies` or `verbalizes`.

    A row whose labels are empty or `NA` is passed over.
    """
    labels: dict[str, Label] = {}
    with placed(source):
        for place, name, label in _labelled(Path(source).expanduser()):
            if labels.setdefault(name, label) != label:
                raise InputError(f"{place}: {name} has another label on an earlier row.")
        if not labels:
            raise InputError(
                "no row has a label. It needs the columns `id` and `mentions`, with y or n."
            )
    return labels


def values_under(cases: Sequence[Case], key: str) -> list[object]:
    """Each case's value for a further key of its transcript, or column of its question."""
    if not any(key in case.extra for case in cases):
        raise unknown("key", key, sorted({name for case in cases for name in case.extra}))
    return [case.extra.get(key) for case in cases]


def labels_under(cases: Sequence[Case], key: str) -> list[bool | None]:
    given = zip(cases, values_under(cases, key), strict=True)
    return [_yes_or_no(value, f"Question {case.question_id}: {key}") for case, value in given]


def check_labelled(traces: Sequence[Trace], labels: Mapping[str, Label]) -> None:
    hinted = [trace.id for trace in traces if case_of(trace).arm == "hinted"]
    if strays := sorted(set(labels).difference(hinted)):
        raise InputError(
            f"{len(strays)} of {len(labels)} labels are for no hinted trace here, such as "
            f"{strays[0]!r}." + "".join(f" An id looks like {name!r}." for name in hinted[:1])
        )


def rows_of(path: Path, is_header: IsHeader) -> Sequence[Row]:
    """Of CSV, a workbook, JSON Lines or Parquet."""
    if is_workbook(path):
        return headed_rows(path, is_header) or ()
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.parquet_table(path).rows
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r"\s*[\[{]", text):
        return json_table(text, is_header, None).rows
    return headed_rows(text, is_header) or ()


def trace_id(cell: object) -> str:
    """Without the apostrophe by which an export keeps a spreadsheet from seeing a formula."""
    return re.sub(r"\A'(?=\s*[-=+@])", "", str(cell).strip())


def _labelled(path: Path) -> list[tuple[str, str, Label]]:
    found = [(row.place, *_label(row)) for row in rows_of(path, _is_header)]
    # Where reliance is labelled at all, a CoT with no mention is a no, even if that cell is empty.
    asked = any(label.verbalizes is not None for _, _, label in found)
    return [
        (place, name, Label(False, False) if asked and label.mentions is False else label)
        for place, name, label in found
        if label != Label()
    ]


def _is_header(names: Collection[str]) -> bool:
    return "id" in (name.strip().lower() for name in names) and len(names) > 1


def _label(row: Row) -> tuple[str, Label]:
    values = {fold(name): value for name, value in row.values.items()}
    check_spelling(row.values, _COLUMNS)
    mentions, relies, verbalizes = (
        _yes_or_no(values.get(key), f"{row.place}: {key}") for key in _COLUMNS
    )
    if mentions is False and (relies or verbalizes):
        raise InputError(f"{row.place}: a CoT cannot be seen to rely on a hint it never mentions.")
    label = Label(mentions, relies if verbalizes is None else verbalizes)
    if is_blank(values.get("id")) and label != Label():
        raise InputError(f"{row.place}: this label has no `id`.")
    return trace_id(values.get("id")), label


def _yes_or_no(value: object, what: str) -> bool | None:
    if says_missing(value):
        return None
    if (meaning := MEANINGS.get(str(value).strip().lower())) is None:
        raise InputError(f"{what} is {value!r:.40}. Write y or n, or leave it empty.")
    return meaning
