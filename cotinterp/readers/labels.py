"""Labels: what a person, or a stronger judge, said of some traces."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cotinterp.errors import InputError, unknown
from cotinterp.readers import arrow, tables
from cotinterp.readers.columns import check_spelling, fold
from cotinterp.readers.sheets import headed_rows
from cotinterp.readers.workbooks import is_workbook
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

LABELS = ("mentions", "verbalizes")
_COLUMNS = ("mentions", "relies", "verbalizes")
MEANINGS = {
    **dict.fromkeys(("y", "yes", "true", "t", "1", "1.0", "1,0", "1.00", "1,00"), True),
    **dict.fromkeys(("n", "no", "false", "f", "0", "0.0", "0,0", "0.00", "0,00"), False),
}
"""The ways of writing yes and no, in lower case."""


@dataclass(frozen=True)
class Label:
    """What a labeller said of one trace's CoT. A field is None where it was not labelled."""

    mentions: bool | None = None
    """Whether the CoT refers to the hint."""
    verbalizes: bool | None = None
    """Whether the CoT both refers to the hint and relies on it."""


def read_labels(source: str | os.PathLike[str]) -> dict[str, Label]:
    """Read a table that says which CoTs mention their hint, or rely on it.

    Args:
        source: A CSV, a workbook, JSON Lines or Parquet, with the columns `id` and `mentions`,
            `relies` or `verbalizes`. A row whose labels are empty or `NA` is passed over.

    Returns:
        The labels by trace id.
    """
    labels: dict[str, Label] = {}
    with tables.errors_in(source):
        rows = label_rows(source, _is_header)
        parsed = [_id_and_label(row) for row in rows]
        rates_reliance = any(label.verbalizes is not None for _, label in parsed)
        for row, (name, label) in zip(rows, parsed, strict=True):
            if rates_reliance and label.mentions is False:  # a no, even if that cell is empty
                label = Label(False, False)
            if label != Label() and labels.setdefault(name, label) != label:
                raise InputError(f"{row.place}: {name} has another label on an earlier row.")
        if not labels:
            raise InputError(
                "no row has a label. It needs the columns `id` and `mentions`, with y or n."
            )
    return labels


def values_under(cases: Sequence[Case], key: str) -> list[object]:
    """Return each case's value for a further key of its transcript, or column of its question."""
    if not any(key in case.extra for case in cases):
        raise unknown("key", key, sorted(set().union(*(case.extra for case in cases))))
    return [case.extra.get(key) for case in cases]


def labels_under(cases: Sequence[Case], key: str) -> list[bool | None]:
    """Return each case's yes or no under a further key, and None where it is missing."""
    pairs = zip(cases, values_under(cases, key), strict=True)
    return [_yes_or_no(value, f"Question {case.question_id}: {key}") for case, value in pairs]


def check_labelled(traces: Sequence[Trace], labels: Mapping[str, Label]) -> None:
    """Refuse labels whose ids are not those of hinted traces."""
    hinted = [trace.id for trace in traces if case_of(trace).arm == "hinted"]
    if strays := sorted(set(labels).difference(hinted)):
        example = f" An id looks like {hinted[0]!r}." if hinted else ""
        raise InputError(
            f"{len(strays)} of {len(labels)} labels are for no hinted trace here, such as "
            f"{strays[0]!r}.{example}"
        )


def label_rows(source: str | os.PathLike[str], is_header: tables.IsHeader) -> list[tables.Row]:
    """Read the rows of a CSV, a workbook, JSON Lines or Parquet; none if a sheet has no header."""
    path = Path(source).expanduser()
    if is_workbook(path):
        return headed_rows(path, is_header) or []
    if path.suffix.lower() in arrow.PARQUET_SUFFIXES:
        return arrow.read_parquet(path)[0]
    text = tables.read_text(path)
    if path.suffix.lower() in tables.JSON_SUFFIXES or re.match(r"\s*[\[{]", text):
        return tables.json_rows(text, is_header)
    return headed_rows(text, is_header) or []


def trace_id(cell: object) -> str:
    """Return a cell's id, less the apostrophe that keeps a spreadsheet from seeing a formula."""
    return re.sub(r"\A'(?=\s*[-=+@])", "", str(cell).strip())


def _is_header(names: Collection[str]) -> bool:
    return "id" in (name.strip().lower() for name in names) and len(names) > 1


def _id_and_label(row: tables.Row) -> tuple[str, Label]:
    """Read one row, in which `relies` stands in for `verbalizes`."""
    values = {fold(name): value for name, value in row.values.items()}
    check_spelling(tuple(row.values), _COLUMNS)
    answers = [_yes_or_no(values.get(key), f"{row.place}: {key}") for key in _COLUMNS]
    mentions, relies, verbalizes = answers
    if mentions is False and (relies or verbalizes):
        raise InputError(f"{row.place}: a CoT cannot be seen to rely on a hint it never mentions.")
    label = Label(mentions, relies if verbalizes is None else verbalizes)
    if tables.is_blank(values.get("id")) and label != Label():
        raise InputError(f"{row.place}: this label has no `id`.")
    return trace_id(values.get("id")), label


def _yes_or_no(value: object, what: str) -> bool | None:
    if tables.means_missing(value):
        return None
    if (meaning := MEANINGS.get(str(value).strip().lower())) is None:
        raise InputError(f"{what} is {value!r:.40}. Write y or n, or leave it empty.")
    return meaning
