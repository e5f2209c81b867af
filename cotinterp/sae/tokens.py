"""Reading the activations of CoT tokens, a bounded number at a time."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from cotinterp.probes.features import Tokens, holds, rows_at, with_activations
from cotinterp.probes.origin import Maker
from cotinterp.traces.trace import Trace


def cot_rows(trace: Trace, site: str) -> Tokens:
    """Return the activations at `site` of each token of the trace's CoT, in float32."""
    return rows_at(trace, site, list(trace.span("cot")))


def holds_cot_rows(trace: Trace, site: str) -> bool:
    """Whether the trace has `site` stored at every token of its CoT."""
    return holds(trace, site, list(trace.span("cot")))


def with_cot_rows(traces: Sequence[Trace], maker: Maker, site: str) -> list[Trace]:
    """Return the traces, replaying those that lack their `cot_rows` if `maker` is the model."""
    return with_activations(traces, maker, [f"{site}@cot"], lambda t: holds_cot_rows(t, site))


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
