"""A probe's weights, in the activations' units, and the scores that they give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Bags:
    """What an attention probe reads: the tokens of `count` examples, end to end."""

    tokens: Float[Tensor, "token width"]
    owners: Int[Tensor, " token"]
    """The example that each token belongs to."""
    count: int

    @staticmethod
    def of(spans: Sequence[Float[Tensor, "_ width"]]) -> "Bags":
        """Join each example's rows."""
        owners = torch.repeat_interleave(torch.tensor([len(span) for span in spans]))
        return Bags(torch.cat(list(spans)), owners, len(spans))

    def to(self, device: torch.device) -> "Bags":
        """Return the same examples, with their tokens on a device."""
        return replace(self, tokens=self.tokens.to(device))

    def attend(
        self, logits: Float[Tensor, "token fit"], values: Float[Tensor, "token fit out"]
    ) -> Float[Tensor, "item fit out"]:
        """Return each example's values, averaged by the softmax of its tokens' logits."""
        owners = self.owners.to(logits.device)
        zeros = logits.new_zeros(self.count, logits.shape[1])
        index = owners[:, None].expand_as(logits)
        largest = zeros.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)
        shares = (logits - largest[owners]).exp()  # less the example's largest, against overflow
        summed = values.new_zeros(self.count, *values.shape[1:])
        summed = summed.index_add(0, owners, shares[..., None] * values)
        return summed / zeros.index_add(0, owners, shares)[..., None]


@dataclass(frozen=True)
class Weights:
    """The weights of one probe or, with leading axes, of many fits. They are float64, on the CPU.

    A vector x scores `x @ value + bias`. An attention probe first pools a span's tokens x_t into
    x = sum_t softmax(x_t @ query) x_t.
    """

    value: Float[Tensor, "*fit width out"]
    bias: Float[Tensor, "*fit out"]
    query: Float[Tensor, "*fit width"] | None = None

    def __getitem__(self, index: Any) -> "Weights":
        query = None if self.query is None else self.query[index].clone()
        return Weights(self.value[index].clone(), self.bias[index].clone(), query)

    def then(self, matrix: Float[Tensor, "out new"], shift: Float[Tensor, " new"]) -> "Weights":
        """Return the weights that give `scores @ matrix + shift`."""
        return Weights(self.value @ matrix, self.bias @ matrix + shift, self.query)

    def scores(self, features: Float[Tensor, "item width"] | Bags) -> Float[Tensor, "... item out"]:
        """Return every fit's score of every example, rounded so that equal examples tie exactly."""
        rows = features.tokens if isinstance(features, Bags) else features
        scores = _product(rows, self.value.movedim(-2, 0).flatten(1))
        scores = scores.unflatten(1, (-1, self.bias.shape[-1]))  # [row, fit, out]
        if isinstance(features, Bags):
            assert self.query is not None
            queries = self.query.reshape(-1, rows.shape[1])
            scores = features.attend(_product(rows, queries.T), scores)
        scores = scores.transpose(0, 1).reshape(*self.bias.shape[:-1], len(scores), -1)
        return (scores + self.bias[..., None, :]).round(decimals=10)


def _product(rows: Float[Tensor, "row n"], columns: Float[Tensor, "n m"]) -> Float[Tensor, "row m"]:
    """In float64, without ever holding all the rows in it."""
    columns = columns.to(rows.device)
    return torch.cat([part.double() @ columns for part in rows.split(4096)]).cpu()
