"""What the instruments' tables have in common: whose row it is, and why it may be left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from cotinterp.errors import InputError
from cotinterp.results import Metric, Split
from cotinterp.traces.trace import Trace

Row = dict[str, Any]
TRUNCATED = "truncated"
NO_ANSWER = "no answer could be read"


def row_of(trace: Trace, left_out: str = "", **values: Any) -> Row:
    """Traces with no case count as one question if they have one prompt.

    `forced` marks a CoT that was closed at its token limit, or an answer that was not stated.
    """
    unnamed = "", sha256(repr(trace.prompt_ids).encode()).hexdigest()[:12]
    dataset, question = trace.case.group if trace.case else unnamed
    keys = {"dataset": dataset, "question_id": question, "trace": trace.id}
    return keys | {"left_out": left_out, "forced": trace.truncated} | values


def check_distinct(traces: Sequence[Trace]) -> None:
    """Rows are gathered by the trace's id."""
    for name, count in Counter(trace.id for trace in traces).most_common(1):
        if count > 1:
            raise InputError(
                f"{count} traces have the id {name}. Give each its own case or sample."
            )


def table_of(rows: Iterable[Mapping[str, Any]], *columns: str) -> pd.DataFrame:
    """With these columns even if no row has them."""
    return pd.DataFrame(
        rows, columns=["dataset", "question_id", "trace", "left_out", "forced", *columns]
    )


def by_set(table: pd.DataFrame) -> Iterator[tuple[Split, pd.DataFrame]]:
    """Datasets and causes are never pooled."""
    keys = [key for key in ("cause", "dataset") if key in table]
    for values, rows in table.groupby(keys, sort=False):
        yield dict(zip(keys, values, strict=True)), rows


def set_name(by: Split) -> str:
    cause = f" ({str(by['cause']).replace('_', ' ')})" if "cause" in by else ""
    return f"{by['dataset'] or 'the traces'}{cause}"


def used(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["left_out"] == ""]


def unknown(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that have an outcome which nobody saw. Intervals cover whatever it may be."""
    return rows[rows["left_out"].isin([TRUNCATED, NO_ANSWER])]


def questions(rows: pd.DataFrame) -> list[tuple[str, str]]:
    return list(zip(rows["dataset"], rows["question_id"], strict=True))


def left_out(name: str, rows: pd.DataFrame, by: Split) -> list[Metric]:
    """A count for each reason, and one of the rows that were kept by forcing them."""
    reasons = rows["left_out"].value_counts().items()
    counts = [Metric.count(name, n, len(rows), {**by, "why": why}) for why, n in reasons if why]
    if "forced" in rows and (forced := int(used(rows)["forced"].sum())):
        counts.append(Metric.count(name.replace("left_out", "forced"), forced, len(rows), by))
    return counts


def left_out_of_each(name: str, rows: pd.DataFrame, by: Split, key: str) -> list[Metric]:
    groups = rows.groupby(key, sort=False)
    return [count for value, own in groups for count in left_out(name, own, {**by, key: value})]


def told(counts: Sequence[Metric], things: str) -> str:
    """`things` may name the keys that the counts are split by, in braces."""
    forced = "had reached the token limit or stated no answer, and were used all the same"
    fates = (f"were left out: {m.by['why']}" if "why" in m.by else forced for m in counts)
    return "".join(
        f" {m.value} of {m.n} {things.format(**m.by)} {fate}."
        for m, fate in zip(counts, fates, strict=True)
    )


def spread(last: int, intervals: int) -> list[int]:
    """0, `last`, and evenly spaced whole numbers between; all of them if there are few enough."""
    return sorted({nearest(part, intervals, last) for part in range(intervals + 1)})


def nearest(part: int, parts: int, last: int) -> int:
    return (2 * part * last + parts) // (2 * parts)


def chosen_layers(layers: Iterable[int] | None, count: int, most: int | None = None) -> list[int]:
    """Checked and sorted. By default `most` evenly spaced ones, or all."""
    if layers is None:
        return spread(count - 1, (most or count + 1) - 1)
    found = sorted({int(layer) for layer in np.ravel(layers if np.isscalar(layers) else [*layers])})
    if not found or found[0] < 0 or found[-1] >= count:
        raise InputError(f"Give some layers from 0 to {count - 1}, not {found}.")
    return found
