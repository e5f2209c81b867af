"""A table of what probes are to predict: trace id, label, and optionally a group and a span."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import TypeAlias

import pandas as pd

from cotinterp.errors import InputError, unknown
from cotinterp.readers.columns import check_spelling
from cotinterp.readers.labels import MEANINGS, label_rows, trace_id, values_under
from cotinterp.readers.tables import Row, check_as_typed, errors_in, is_blank, means_missing
from cotinterp.tasks.question import as_name
from cotinterp.traces.spans import SPAN_NAMES
from cotinterp.traces.trace import Trace, case_of

LabelTable: TypeAlias = str | os.PathLike[str] | pd.DataFrame | pd.Series | Mapping[str, object]
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Labelled:
    """One row of the table: what a probe is to predict for a trace, or for a span of it."""

    place: str
    """Such as "line 3"."""
    id: str
    label: str
    """In lower case."""
    group: str | None
    span: str | range | None
    """A span's name, or token positions."""

    @property
    def span_text(self) -> str:
        """The span as it is written in a table: a name, START:STOP, or nothing."""
        if isinstance(self.span, range):
            return f"{self.span.start}:{self.span.stop}"
        return self.span or ""


def read_probe_labels(source: LabelTable) -> list[Labelled]:
    """Read a file, a DataFrame, or labels by id. A label that is empty or `NA` is passed over."""
    with errors_in(source if isinstance(source, str | os.PathLike) else "The labels"):
        parsed = [_labelled(row) for row in _rows(source)]
        distinct: dict[tuple[str, object], Labelled] = {}
        for row in _without_gaps([row for row in parsed if row]):
            first = distinct.setdefault((row.id, row.span), row)
            if (first.label, first.group) != (row.label, row.group):
                raise InputError(f"{row.place}: {row.id} has another label on {first.place}.")
        if not distinct:
            raise InputError("no row has a label. It needs the columns `id` and `label`.")
        for key in ("group", "span"):
            lacking = [row for row in distinct.values() if getattr(row, key) is None]
            if 0 < len(lacking) < len(distinct):
                raise InputError(f"{lacking[0].place}: its `{key}` is empty, and others' are not.")
    return list(distinct.values())


def labels_by_key(traces: Sequence[Trace], **keys: str | None) -> pd.DataFrame:
    """Make a table whose columns, such as `label`, come from further keys of the transcripts."""
    cases = list(map(case_of, traces))
    columns = {name: values_under(cases, key) for name, key in keys.items() if key}
    return pd.DataFrame({"id": [trace.id for trace in traces], **columns}, dtype=object)


def as_flags(labels: Sequence[str]) -> list[bool] | None:
    """Return the labels as booleans, or None unless every one is a yes or a no."""
    return [MEANINGS[label] for label in labels] if MEANINGS.keys() >= set(labels) else None


def is_number(label: str) -> bool:
    """Tell whether a label is a finite number, with a decimal point or comma."""
    return bool(_NUMBER.fullmatch(label)) and isfinite(float(label.replace(",", ".")))


def as_numbers(labels: Sequence[str]) -> list[float] | None:
    """Return the labels as numbers, or None unless every one is a number.

    A decimal comma is read, unless every comma might as well part thousands.
    """
    if not all(map(is_number, labels)):
        return None
    commas = [label for label in labels if "," in label]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(f"The label {commas[0]} is ambiguous. Write numbers without commas.")
    return [float(label.replace(",", ".")) for label in labels]


def _rows(source: LabelTable) -> list[Row]:
    """Read any kind of source as rows. A DataFrame may have the ids as its index."""
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame(list(source.items()), columns=["id", "label"], dtype=object)
    if not isinstance(source, pd.DataFrame):
        return label_rows(source, _is_header)
    table = source if _is_header([str(name) for name in source]) else source.reset_index()
    cells = table.rename(columns=str).astype(object).where(table.notna().to_numpy(), None)
    return [Row(f"row {n}", values) for n, values in enumerate(cells.to_dict("records"))]


def _key(name: str) -> str:
    """Return a column's name in lower case, and as `id` if it is another name for that."""
    key = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return "id" if key in ("trace", "trace_id") else key


def _is_header(names: Collection[str]) -> bool:
    return {"id", "label"} <= set(map(_key, names))


def _without_gaps(rows: list[Labelled]) -> list[Labelled]:
    """Drop rows labelled `none` among numbers or yes and no. Beside `mild`, it is a class."""
    others = [row for row in rows if row.label != "none"]
    labels = [row.label for row in others]
    flags = as_flags(labels)
    none_is_gap = len(set(flags)) == 2 if flags else all(map(is_number, labels))
    return others if others and none_is_gap else rows


def _is_filled(key: str, value: object) -> bool:
    """Tell whether a cell holds a value. An id may be "NA", and a label or group "none"."""
    if key == "id":
        return not is_blank(value)
    is_none = isinstance(value, str) and value.strip().lower() == "none"
    return not means_missing(value) or (is_none and key != "span")


def _labelled(row: Row) -> Labelled | None:
    """Read one row, or return None if it has no label."""
    check_spelling(tuple(row.values), ("label", "group", "span"))
    values = {_key(name): value for name, value in row.values.items()}
    values = {key: value for key, value in values.items() if _is_filled(key, value)}
    if "label" not in values:
        return None
    for key in ("label", "span"):  # 1:30, typed as a span, becomes a time
        check_as_typed(values.get(key), f"{key} on {row.place}")
    if "id" not in values:
        raise InputError(f"{row.place}: this label has no `id`.")
    group = as_name(values["group"]).casefold() if "group" in values else None
    span = _span(values["span"], row.place) if "span" in values else None
    return Labelled(row.place, trace_id(values["id"]), _label(values["label"]), group, span)


def _label(cell: object) -> str:
    """Return one spelling of a class or a number: a sheet may show -2.5 as (2.5) or as 2.5-."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold().replace("\u2212", "-")
    if negative := re.fullmatch(r"\((\d*[.,]\d+)\)|(\d*[.,]\d+)-", text):
        return f"-{negative[1] or negative[2]}"
    return text.removesuffix(".") or text


def _span(cell: object, place: str) -> str | range:
    """Read a span's name, or its positions as in "3:7", "(3, 7)" or "[3 7]"."""
    text = f"{cell.start}:{cell.stop}" if isinstance(cell, range) else str(cell).strip().lower()
    if edges := re.fullmatch(r"[\[(]?(\d{1,9})\s*[:, ]\s*(\d{1,9})[\])]?", text):
        if span := range(int(edges[1]), int(edges[2])):
            return span
        raise InputError(f"{place}: the span {text} is empty; its end is one past its last token.")
    if text not in SPAN_NAMES:
        raise InputError(f"{place}: {unknown('span', text, (*SPAN_NAMES, 'START:STOP'))}")
    return text
