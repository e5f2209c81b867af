"""A probe's weights, in the activations' own units, and the scores that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cotinterp.probes.features import Tokens

ATTENTION = "attention"


@dataclass(frozen=True)
class Bags:
    """The tokens of several examples, end to end."""

    tokens: Tokens
    owners: Int[Tensor, " token"]
    count: int

    @staticmethod
    def of(spans: Sequence[Float[Tensor, "_ width"]]) -> "Bags":
        owners = torch.repeat_interleave(torch.tensor([len(span) for span in spans]))
        return Bags(torch.cat(list(spans)), owners, len(spans))

    def attend(
        self, logits: Float[Tensor, "token fit"], values: Float[Tensor, "token fit out"]
    ) -> Float[Tensor, "item fit out"]:
        """Each example's values, averaged by the softmax of its logits."""
        owners, blank = self.owners.to(logits.device), logits.new_zeros(self.count, logits.shape[1])
        index = owners[:, None].expand_as(logits)
        top = blank.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)
        shares = (logits - top[owners]).exp()
        summed = values.new_zeros(self.count, *values.shape[1:])
        summed = summed.index_add(0, owners, shares[..., None] * values)
        return summed / blank.index_add(0, owners, shares)[..., None]


@dataclass(frozen=True)
class Weights:
    """One probe's, or with leading axes those of many fits. They are float64, on the CPU."""

    value: Float[Tensor, "*fit width out"]
    bias: Float[Tensor, "*fit out"]
    query: Float[Tensor, "*fit width"] | None = None
    """Of an attention probe: what makes a token count."""

    def __getitem__(self, index: Any) -> "Weights":
        query = None if self.query is None else self.query[index].clone()
        return Weights(self.value[index].clone(), self.bias[index].clone(), query)

    def then(self, matrix: Float[Tensor, "out new"], shift: Float[Tensor, " new"]) -> "Weights":
        """With an affine map of the scores folded in."""
        return Weights(self.value @ matrix, self.bias @ matrix + shift, self.query)

    def scores(self, features: Float[Tensor, "item width"] | Bags) -> Float[Tensor, "... item out"]:
        """Rounded, since equal examples must tie exactly."""
        rows = features.tokens if isinstance(features, Bags) else features
        value = self.value.reshape(-1, *self.value.shape[-2:])
        found = _product(rows, einops.rearrange(value, "fit width out -> width (fit out)"))
        found = einops.rearrange(found, "row (fit out) -> row fit out", fit=len(value))
        if isinstance(features, Bags):
            assert self.query is not None
            found = features.attend(_product(rows, self.query.reshape(len(value), -1).T), found)
        found = found.transpose(0, 1).reshape(*self.bias.shape[:-1], len(found), -1)
        return (found + self.bias[..., None, :]).round(decimals=10)


def _product(
    rows: Float[Tensor, "row width"], columns: Float[Tensor, "width column"]
) -> Float[Tensor, "row column"]:
    columns = columns.to(rows.device)
    return torch.cat([part.double() @ columns for part in rows.split(4096)]).cpu()


class Running:
    """One probe's score after each token, on all that it has been fed so far."""

    def __init__(self, weights: Weights, pool: str) -> None:
        self.weights, self.pool = weights, pool
        self._before: Tensor | None = None

    def feed(self, tokens: Tokens) -> Float[Tensor, "token out"]:
        rows, (value, bias, query) = tokens.double().cpu(), vars(self.weights).values()
        if self.pool == "last":
            return rows @ value + bias
        if self.pool == "max":
            return self._carried(rows, lambda seen: seen.cummax(0).values) @ value + bias
        logits = rows.new_zeros(len(rows), 1) if query is None else (rows @ query)[:, None]
        values = rows @ value  # summed as logarithms, so the two signs are kept apart
        parts = [logits, logits + values.clamp(min=0).log(), logits + (-values).clamp(min=0).log()]
        sums = self._carried(torch.cat(parts, dim=1), lambda seen: seen.logcumsumexp(0))
        above, below = (sums[:, 1:] - sums[:, :1]).exp().chunk(2, dim=1)
        return above - below + bias

    def _carried(self, rows: Float[Tensor, "token n"], scan: Any) -> Float[Tensor, "token n"]:
        found = scan(rows if self._before is None else torch.cat([self._before, rows]))
        self._before = found[-1:]
        return found[len(found) - len(rows) :]
