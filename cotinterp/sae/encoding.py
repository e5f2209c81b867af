"""The table behind every figure of an SAE: a row a trace, with the features active in its CoT."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from cotinterp.results import tables
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.tokens import cot_rows
from cotinterp.traces.trace import Trace

NO_COT = "it has no CoT"
SEEN = "the question was used to train the SAE or to choose its features"
_OF_FEATURES = ("features", "means", "counts", "peaks", "places")


def encode_traces(sae: SAE, traces: Sequence[Trace], seen: frozenset[str]) -> pd.DataFrame:
    """Rows are in the order of the traces. Those whose question is `seen` are marked as left out.

    `error` is the squared error summed over the CoT's `tokens`. For each of the `features` that
    is ever active there: its mean, on how many tokens it is active, its peak and that position.
    """
    rows = []
    for trace, known in zip(traces, questions.among(traces, seen), strict=True):
        if trace.span("cot"):
            rows.append(tables.row_of(trace, SEEN if known else "", **_encoded(sae, trace)))
        else:
            rows.append(tables.row_of(trace, NO_COT, tokens=0, error=0.0))
    return tables.table_of(rows, "tokens", "error", *_OF_FEATURES).drop(columns="forced")


def with_tokens(
    table: pd.DataFrame, sae: SAE, traces: Sequence[Trace], features: Sequence[int]
) -> pd.DataFrame:
    """Some rows of these traces' table, with `by_token`: [CoT token, feature], flattened."""

    def values(trace: Trace) -> Any:
        parts = cot_rows(trace, sae.site).split(sae.tokens_at_once)
        return (
            torch.cat([sae.encode(part)[:, [*features]] for part in parts]).flatten().cpu().numpy()
        )

    wanted = zip(table.index, table["left_out"], strict=True)
    found = [None if why else values(traces[row]) for row, why in wanted]
    return table.assign(by_token=pd.Series(found, table.index, dtype=object))


def matrix_of(table: pd.DataFrame, column: str, size: int) -> csr_array:
    """Traces by features, for rows that have a CoT."""
    return sparse_rows(table["features"].tolist(), table[column].tolist(), size)


def sparse_rows(columns: Sequence[Any], values: Sequence[Any], size: int) -> csr_array:
    starts = np.cumsum([0, *map(len, columns)])
    data = np.concatenate([np.empty(0), *values])
    indices = np.concatenate([np.empty(0, np.int32), *columns])
    return csr_array((data, indices, starts), shape=(len(columns), size))


def _encoded(sae: SAE, trace: Trace) -> dict[str, Any]:
    rows = cot_rows(trace, sae.site).to(sae.lens.device)
    sums, peaks = rows.new_zeros(2, sae.size)
    counts, places = rows.new_zeros(2, sae.size, dtype=torch.int64)
    squares = 0.0
    for start in range(0, len(rows), sae.tokens_at_once):
        features, error = sae.analyse(rows[start : start + sae.tokens_at_once])
        top, at = features.abs().max(dim=0)
        places, peaks = torch.where(top > peaks, start + at, places), torch.maximum(top, peaks)
        sums, counts = sums + features.sum(dim=0), counts + (features != 0).sum(dim=0)
        squares += float(error.double().square().sum())
    active = counts.nonzero()[:, 0]
    positions = torch.tensor(list(trace.span("cot")), device=rows.device)[places[active]]
    found = active.int(), sums[active] / len(rows), counts[active].int(), peaks[active]
    arrays = (own.cpu().numpy() for own in (*found, positions.int()))
    return {"tokens": len(rows), "error": squares, **dict(zip(_OF_FEATURES, arrays, strict=True))}
