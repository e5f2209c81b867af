"""A user's labels, joined to traces: what is predicted, from which tokens, in which groups."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cotinterp.errors import InputError
from cotinterp.probes.positions import Position
from cotinterp.probes.target import Target
from cotinterp.readers.labels import MEANINGS
from cotinterp.readers.probe_labels import Labelled, LabelTable, as_flags, as_numbers, is_number
from cotinterp.results.tables import check_distinct
from cotinterp.traces.trace import Trace

MOST_CLASSES = 100
_MISSING = re.compile(r"n/?a|nan|null|[-?]|#.*[!?a]")


@dataclass(frozen=True)
class Example:
    trace: Trace
    row: Labelled

    @property
    def tokens(self) -> list[int]:
        """Of the row's own span."""
        span = self.row.span
        return (
            Position.named(span).tokens(self.trace) if isinstance(span, str) else list(span or ())
        )


def as_table(labels: Any, traces: Sequence[Trace]) -> LabelTable:
    """Labels in the traces' order become a table, and so does a list of rows. The rest is kept."""
    ids = [trace.id for trace in traces]
    by_id = isinstance(labels, pd.Series) and not pd.api.types.is_integer_dtype(labels.index)
    if by_id or isinstance(labels, str | os.PathLike | pd.DataFrame | Mapping):
        return labels
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, Iterable) or isinstance(labels, Set):
        raise InputError(f"Give the labels as a file, a table or a list, not {labels!r:.40}.")
    listed = [own.tolist() if hasattr(own, "tolist") else own for own in labels]
    if listed and all(isinstance(row, Mapping) for row in listed):
        return pd.DataFrame(listed, dtype=object)
    if nested := [label for label in listed if isinstance(label, list | tuple | Mapping)]:
        raise InputError(f"A label is yes or no, a number or a class, not {nested[0]!r:.40}.")
    if len(listed) != len(ids):
        raise InputError(
            f"There are {len(listed):,} labels for {len(ids):,} traces. Give one for each trace, "
            "with None where there is none, or give them by id."
        )
    check_distinct(traces)
    return dict(zip(ids, listed, strict=True))


def examples_of(traces: Sequence[Trace], rows: Sequence[Labelled]) -> list[Example]:
    """In the order of the traces, so that the order of the rows changes nothing."""
    check_distinct(traces)
    places = {trace.id: index for index, trace in enumerate(traces)}
    if strays := [row for row in rows if row.id not in places]:
        raise InputError(
            f"{len(strays)} of {len(rows)} labels are for no trace here, such as {strays[0].id!r} "
            f"on {strays[0].place}." + "".join(f" An id looks like {t.id!r}." for t in traces[:1])
        )
    ordered = sorted(rows, key=lambda row: (places[row.id], row.span_text))
    found = [Example(traces[places[row.id]], row) for row in ordered]
    for example in found:
        span, length = example.row.span, len(example.trace.ids)
        if isinstance(span, range) and span.stop > length:
            raise InputError(
                f"{example.row.place}: the span ends at {span.stop}, and its trace has {length} "
                "tokens. Spans count tokens from the start of the prompt, not characters."
            )
    return found


def target_of(rows: Sequence[Labelled], kind: str | None, positive: str | None) -> Target:
    """Yes or no, numbers, or classes. Of two classes with names, one must be called `positive`."""
    _check_one_sort(rows)
    labels, first = [row.label for row in rows], positive and positive.strip().casefold()
    if (flags := as_flags(labels)) is not None:
        labels, names = ["yes" if flag else "no" for flag in flags], ["yes", "no"]
        first = names[not MEANINGS[first]] if first in MEANINGS else first or "yes"
    elif (numbers := as_numbers(labels)) is not None:
        whole = all(number.is_integer() for number in numbers)
        if kind == "ridge" or (kind is None and not whole):
            return Target(np.array(numbers))
        if not whole or (kind is None and len(set(numbers)) > 2):
            raise InputError(
                "The labels are numbers. Set the kind to ridge to predict them or, if they are "
                "whole and stand for classes, to logistic."
            )
        labels = [str(int(number)) for number in numbers]
        names = sorted(set(labels), key=int)
        first = first or (names[1] if len(names) == 2 else None)
    else:
        names = sorted(set(labels))
    if len(names) > MOST_CLASSES:
        raise InputError(f"The labels have {len(names):,} classes; the limit is {MOST_CLASSES}.")
    if len(names) == 2 and first not in names:
        raise InputError(f"Say which class is to be flagged: set `positive` to one of {names}.")
    if len(names) > 2 and first:
        raise InputError(f"`positive` is for two classes, and the labels have {len(names)}.")
    names.sort(key=lambda name: name != first)
    codes = np.array([names.index(label) for label in labels], dtype=int)
    return Target(codes, tuple(names), binary=len(names) == 2)


def _check_one_sort(rows: Sequence[Labelled]) -> None:
    """A slip among yeses or numbers would make a class of each spelling."""
    plain = [row.label in MEANINGS or is_number(row.label) for row in rows]
    mostly = 2 * sum(plain) > len(rows)
    for row, fits in zip(rows, plain, strict=True):
        if (mostly and not fits) or _MISSING.fullmatch(row.label):
            raise InputError(
                f"{row.place}: the label {row.label!r:.40} is not like the others. Leave a label "
                "empty where there is none."
            )


def truth_of(
    traces: Sequence[Trace], rows: Sequence[Labelled], classes: Sequence[str]
) -> dict[str, bool]:
    """By id, whether any of a trace's rows is the first of two classes, or says yes to it."""
    truth: dict[str, bool] = {}
    for row in (example.row for example in examples_of(traces, rows)):
        if row.label not in classes and row.label not in MEANINGS:
            raise InputError(f"{row.place}: {row.label!r} is not y, n or one of {list(classes)}.")
        said = (
            row.label == classes[0]
            if row.label in classes
            else MEANINGS[row.label] != (classes[0] == "no")
        )
        truth[row.id] = truth.get(row.id, False) or said
    return truth
