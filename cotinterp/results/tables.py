"""What the instruments' tables have in common.

A row names its question (`dataset`, `question_id`) and its `trace`. `left_out` holds the reason
why it could not be measured, or "" if it was. Rows that are left out stay in the table, so that a
result can count them and its intervals can cover them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from cotinterp.errors import InputError
from cotinterp.results import Metric, Result, Split, joined
from cotinterp.traces.trace import Trace

Row = dict[str, Any]
TRUNCATED = "truncated"
NO_ANSWER = "no answer could be read"


def row_of(trace: Trace, left_out: str = "", **values: Any) -> Row:
    """Return a row about this trace, with further columns from `values`.

    Traces with no case count as one question if they have one prompt. The column `forced` marks a
    CoT that was closed at its token limit, or an answer that was not stated.
    """
    unnamed = "", sha256(repr(trace.prompt_ids).encode()).hexdigest()[:12]
    dataset, question = trace.case.group if trace.case else unnamed
    keys = {"dataset": dataset, "question_id": question, "trace": trace.id}
    return keys | {"left_out": left_out, "forced": trace.truncated} | values


def check_distinct(traces: Sequence[Trace]) -> None:
    """Refuse traces that share an id, since rows are gathered by it."""
    for trace_id, count in Counter(trace.id for trace in traces).most_common(1):
        if count > 1:
            raise InputError(
                f"{count} traces have the id {trace_id}. Give each its own case or sample."
            )


def table_of(rows: Iterable[Mapping[str, Any]], *columns: str) -> pd.DataFrame:
    """Return a table with the columns of `row_of` and these, even if no row has them."""
    common = ["dataset", "question_id", "trace", "left_out", "forced"]
    return pd.DataFrame(rows, columns=[*common, *columns])


def by_set(table: pd.DataFrame) -> Iterator[tuple[Split, pd.DataFrame]]:
    """Yield the `by` and the rows of each dataset and cause. These are never pooled."""
    keys = [key for key in ("cause", "dataset") if key in table]
    for values, rows in table.groupby(keys, sort=False):
        yield dict(zip(keys, values, strict=True)), rows


def set_name(by: Split) -> str:
    """Return what a sentence calls one of the sets of `by_set`."""
    cause = f" ({str(by['cause']).replace('_', ' ')})" if "cause" in by else ""
    return f"{by['dataset'] or 'the traces'}{cause}"


def join_sets(
    title: str, parts: Sequence[Result], table: pd.DataFrame, caveat: str, if_empty: str
) -> Result:
    """Join the results of a table's sets. With no sets, the one finding is `if_empty`."""
    result = joined(title, parts)
    findings = result.findings or [if_empty]
    return replace(result, findings=findings, caveats=[caveat, *result.caveats], measurements=table)


def used(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that were not left out."""
    return rows[rows["left_out"] == ""]


def unknown(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that have an outcome which nobody saw. Intervals cover whatever it may be."""
    return rows[rows["left_out"].isin([TRUNCATED, NO_ANSWER])]


def questions(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Return each row's question, by which intervals are clustered."""
    return list(zip(rows["dataset"], rows["question_id"], strict=True))


def left_out(name: str, rows: pd.DataFrame, by: Split) -> list[Metric]:
    """Count the rows that were left out for each reason, and those kept by forcing an answer.

    The last count has "forced" in place of "left_out" in its `name`.
    """
    reasons = rows["left_out"].value_counts().items()
    counts = [Metric.count(name, n, len(rows), {**by, "why": why}) for why, n in reasons if why]
    if "forced" in rows and (forced := int(used(rows)["forced"].sum())):
        counts.append(Metric.count(name.replace("left_out", "forced"), forced, len(rows), by))
    return counts


def left_out_of_each(name: str, rows: pd.DataFrame, by: Split, column: str) -> list[Metric]:
    """Return the counts of `left_out` for each value of a column."""
    counts = []
    for value, group in rows.groupby(column, sort=False):
        counts += left_out(name, group, {**by, column: value})
    return counts


def note(counts: Sequence[Metric], things: str) -> str:
    """Put the counts of `left_out` in sentences, each with a space before it.

    `things` is what was counted, such as "pairs". It may name keys of the counts' `by` in braces.
    """
    text = ""
    for count in counts:
        fate = "had reached the token limit or stated no answer, and were used all the same"
        if "why" in count.by:
            fate = f"were left out: {count.by['why']}"
        text += f" {count.value} of {count.n} {things.format(**count.by)} {fate}."
    return text


def spread(last: int, intervals: int) -> list[int]:
    """Return 0, `last` and evenly spaced whole numbers between; all, if there are few enough."""
    return sorted({nearest(part, intervals, last) for part in range(intervals + 1)})


def nearest(part: int, parts: int, last: int) -> int:
    """Return the whole number nearest to `part / parts` of `last`. A half is rounded up."""
    return (2 * part * last + parts) // (2 * parts)


def chosen_layers(layers: Iterable[int] | None, count: int, most: int | None = None) -> list[int]:
    """Check and sort a choice among `count` layers; by default `most` evenly spaced, or all."""
    if layers is None:
        return spread(count - 1, (most or count + 1) - 1)
    chosen = sorted(set(map(int, np.ravel(layers if np.isscalar(layers) else [*layers]))))
    if not chosen or chosen[0] < 0 or chosen[-1] >= count:
        raise InputError(f"Give some layers from 0 to {count - 1}, not {chosen}.")
    return chosen


def pivot(metrics: Iterable[Metric], row: str, column: str) -> dict[str, dict[str, Metric]]:
    """Arrange metrics for a chart. `row` and `column` are labels with keys of `by` in braces."""
    series: dict[str, dict[str, Metric]] = {}
    for metric in metrics:
        series.setdefault(row.format(**metric.by), {})[column.format(**metric.by)] = metric
    return series
