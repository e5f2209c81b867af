"""Reading the activations of CoT tokens, a bounded number at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.probes.features import Tokens, holds, rows_at, with_activations
from cotinterp.probes.origin import Maker
from cotinterp.traces.trace import Trace

_CELLS_AT_ONCE = 1 << 22


def cot_rows(trace: Trace, site: str) -> Tokens:
    return rows_at(trace, site, list(trace.span("cot")))


def with_cot_rows(traces: Sequence[Trace], maker: Maker, site: str) -> list[Trace]:
    """Those that lack them are replayed, if `maker` is the model."""
    return with_activations(
        traces, maker, [f"{site}@cot"], lambda trace: holds(trace, site, list(trace.span("cot")))
    )


def blocks(traces: Iterable[Trace], site: str, cells: int = _CELLS_AT_ONCE) -> Iterator[Tokens]:
    """Whole CoTs end to end. A block ends once it holds so many numbers."""
    parts, held = [], 0
    for trace in traces:
        parts.append(cot_rows(trace, site))
        if (held := held + parts[-1].numel()) >= cells:
            yield torch.cat(parts)
            parts, held = [], 0
    if parts:
        yield torch.cat(parts)


@dataclass(frozen=True)
class Moments:
    """Sums over tokens, in float64."""

    count: int
    total: Float[Tensor, " width"]
    products: Float[Tensor, "width width"]

    @staticmethod
    def of(traces: Sequence[Trace], site: str) -> "Moments":
        """At least one trace, each with a CoT."""
        width = cot_rows(traces[0], site).shape[1]
        count, total = 0, torch.zeros(width, dtype=torch.float64)
        products = torch.zeros(width, width, dtype=torch.float64)
        for block in blocks(traces, site):
            rows = block.to("cpu", torch.float64)
            count, total = count + len(rows), total + rows.sum(dim=0)
            products.addmm_(rows.T, rows)
        return Moments(count, total, products)

    def without(self, part: "Moments") -> "Moments":
        total, products = self.total - part.total, self.products - part.products
        return Moments(self.count - part.count, total, products)

    @property
    def mean(self) -> Float[Tensor, " width"]:
        return self.total / self.count

    @property
    def covariance(self) -> Float[Tensor, "width width"]:
        return self.products / self.count - torch.outer(self.mean, self.mean)

    def axes(self) -> Float[Tensor, "width width"]:
        """The principal axes as columns, that of the most variance first."""
        return torch.linalg.eigh(self.covariance).eigenvectors.flip(1)
