"""Reading the activations of CoT tokens, and encoding them.

The table behind every figure of an SAE has a row a trace, with the features active in its CoT.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from cotinterp.probes.features import Tokens, holds, rows_at, with_activations
from cotinterp.probes.origin import ModelOrRun
from cotinterp.probes.questions import among
from cotinterp.results import tables
from cotinterp.sae.autoencoder import SAE
from cotinterp.traces.trace import Trace

NO_COT = "it has no CoT"
SEEN = "the question was used to train the SAE or to choose its features"
_COLUMNS = ("tokens", "error", "features", "means", "counts", "peaks", "places")


def cot_rows(trace: Trace, site: str) -> Tokens:
    """Return the activations at `site` of each token of the trace's CoT, in float32."""
    return rows_at(trace, site, list(trace.span("cot")))


def holds_cot_rows(trace: Trace, site: str) -> bool:
    """Whether the trace has `site` stored at every token of its CoT."""
    return holds(trace, site, list(trace.span("cot")))


def with_cot_rows(traces: Sequence[Trace], model: ModelOrRun, site: str) -> list[Trace]:
    """Return the traces, replaying those that lack their `cot_rows` if `model` is the model."""
    return with_activations(traces, model, [f"{site}@cot"], lambda t: holds_cot_rows(t, site))


def blocks(traces: Iterable[Trace], site: str, cells: int = 1 << 22) -> Iterator[Tokens]:
    """Yield whole CoTs' rows end to end. A block ends once it holds `cells` numbers."""
    parts = []
    filled = 0
    for trace in traces:
        parts.append(cot_rows(trace, site))
        filled += parts[-1].numel()
        if filled >= cells:
            yield torch.cat(parts)
            parts, filled = [], 0
    if parts:
        yield torch.cat(parts)


def encode_traces(
    sae: SAE, traces: Sequence[Trace], seen: frozenset[str] = frozenset()
) -> pd.DataFrame:
    """Return a row for each trace, in their order. One whose question is `seen` is left out.

    `error` is the squared error summed over the CoT's `tokens`. `features` are those that are ever
    active there, and four more arrays have an entry for each: its mean over the CoT (`means`), on
    how many tokens it is active (`counts`), its largest size (`peaks`) and the position of that
    token (`places`). A row that is left out is still encoded, if it has a CoT.
    """
    rows = []
    for trace, is_seen in zip(traces, among(traces, seen), strict=True):
        if trace.span("cot"):
            rows.append(tables.row_of(trace, SEEN if is_seen else "", **_encode_cot(sae, trace)))
        else:
            rows.append(tables.row_of(trace, NO_COT, tokens=0, error=0.0))
    return tables.table_of(rows, *_COLUMNS).drop(columns="forced")


def _encode_cot(sae: SAE, trace: Trace) -> dict[str, Any]:
    """One trace's `_COLUMNS`, gathered over a few tokens at a time."""
    rows = cot_rows(trace, sae.site).to(sae.lens.device)
    sums, peaks = rows.new_zeros(2, sae.size)
    counts, peak_rows = rows.new_zeros(2, sae.size, dtype=torch.int64)
    squared_error = 0.0
    for start in range(0, len(rows), sae.tokens_at_once):
        features, error = sae.analyse(rows[start : start + sae.tokens_at_once])
        highest, row = features.abs().max(dim=0)
        peak_rows = torch.where(highest > peaks, start + row, peak_rows)
        peaks = torch.maximum(highest, peaks)
        sums += features.sum(dim=0)
        counts += (features != 0).sum(dim=0)
        squared_error += float(error.double().square().sum())
    active = counts.nonzero()[:, 0]
    return {
        "tokens": len(rows),
        "error": squared_error,
        "features": active.int().cpu().numpy(),
        "means": (sums[active] / len(rows)).cpu().numpy(),
        "counts": counts[active].int().cpu().numpy(),
        "peaks": peaks[active].cpu().numpy(),
        "places": np.array(list(trace.span("cot")), np.int32)[peak_rows[active].cpu().numpy()],
    }


def with_token_values(
    table: pd.DataFrame, sae: SAE, traces: Sequence[Trace], features: Sequence[int]
) -> pd.DataFrame:
    """Return rows of these traces' table with `by_token`: [CoT token, feature], flattened."""
    by_token = dict.fromkeys(table.index)
    for row in tables.used(table).index:
        parts = cot_rows(traces[row], sae.site).split(sae.tokens_at_once)
        values = torch.cat([sae.encode(part)[:, list(features)] for part in parts])
        by_token[row] = values.flatten().cpu().numpy()
    return table.assign(by_token=pd.Series(by_token, dtype=object))


def feature_matrix(table: pd.DataFrame, column: str, size: int) -> csr_array:
    """Return `means`, `counts` or `peaks` as [trace, feature], for rows that have a CoT."""
    return sparse_rows(table["features"].tolist(), table[column].tolist(), size)


def sparse_rows(columns: Sequence[Any], values: Sequence[Any], size: int) -> csr_array:
    """Return the matrix of `size` columns whose row i has `values[i]` in `columns[i]`."""
    starts = np.cumsum([0, *map(len, columns)])
    data = np.concatenate([np.empty(0), *values])
    indices = np.concatenate([np.empty(0, np.int32), *columns])
    return csr_array((data, indices, starts), shape=(len(columns), size))
