"""Principal components of CoT tokens: the baselines for an SAE's fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.probes.questions import shuffled, wording_keys
from cotinterp.sae.encoding import blocks, cot_rows
from cotinterp.traces.trace import Trace

FOLDS = 5


@dataclass(frozen=True)
class Moments:
    """The number of some tokens, and the sums of x and of x x' over them, in float64."""

    count: int
    total: Float[Tensor, " width"]
    products: Float[Tensor, "width width"]

    @staticmethod
    def of(traces: Sequence[Trace], site: str) -> "Moments":
        """Add up the CoT tokens of at least one trace. Each must have a CoT."""
        width = cot_rows(traces[0], site).shape[1]
        count = 0
        total = torch.zeros(width, dtype=torch.float64)
        products = torch.zeros(width, width, dtype=torch.float64)
        for block in blocks(traces, site):
            rows = block.to("cpu", torch.float64)
            count += len(rows)
            total += rows.sum(dim=0)
            products.addmm_(rows.T, rows)
        return Moments(count, total, products)

    def without(self, part: "Moments") -> "Moments":
        """Return the moments of the tokens that are not in `part`."""
        count = self.count - part.count
        return Moments(count, self.total - part.total, self.products - part.products)

    @property
    def mean(self) -> Float[Tensor, " width"]:
        """E[x]."""
        return self.total / self.count

    @property
    def covariance(self) -> Float[Tensor, "width width"]:
        """E[x x'] - E[x] E[x]'."""
        return self.products / self.count - torch.outer(self.mean, self.mean)

    def axes(self) -> Float[Tensor, "width width"]:
        """Return the principal axes as columns, that of the most variance first."""
        return torch.linalg.eigh(self.covariance).eigenvectors.flip(1)


def pca_errors(
    traces: Sequence[Trace], scored: Sequence[int], site: str, components: int
) -> pd.DataFrame:
    """Return the squared errors of four reconstructions, summed over each scored trace's CoT.

    `scored` are places in `traces`, and index the table. Its columns reconstruct a token from:

        mean            the mean of the scored tokens, so that this is their variance
        pca             its first `components`, on axes fitted to all traces outside its fold
        pca_in_sample   its first `components`, on axes fitted to the scored tokens
        pca_largest     its largest `components`, on the axes of `pca`
    """
    questions = wording_keys(traces)
    order = shuffled([questions[row] for row in scored], seed=0)
    fold_of = {question: place % FOLDS for place, question in enumerate(order)}
    every = Moments.of([trace for trace in traces if trace.span("cot")], site)
    in_sample = Moments.of([traces[row] for row in scored], site)
    best_axes = in_sample.axes()
    errors = {}
    for fold in set(fold_of.values()):
        rows = [row for row in scored if fold_of[questions[row]] == fold]
        rest = every.without(Moments.of([traces[row] for row in rows], site))
        axes = rest.axes() if rest.count else best_axes * torch.nan
        for row in rows:
            # The axes are orthonormal, so an error is the sum of the squares that are dropped.
            tokens = cot_rows(traces[row], site).cpu().double()
            squares = ((tokens - rest.mean) @ axes) ** 2
            best_squares = ((tokens - in_sample.mean) @ best_axes) ** 2
            errors[row] = {
                "mean": float(best_squares.sum()),
                "pca": float(squares[:, components:].sum()),
                "pca_in_sample": float(best_squares[:, components:].sum()),
                "pca_largest": float(squares.sort(descending=True).values[:, components:].sum()),
            }
    return pd.DataFrame.from_dict(errors, orient="index").loc[list(scored)]
