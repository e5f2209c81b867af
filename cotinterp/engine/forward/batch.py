"""A batch: rows that each continue a past.

It lines the pasts up at their right ends. Padding is therefore only ever before a sequence or
after it, never inside, which sliding windows and recurrent layers both require.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicCache, LinearAttentionLayer

from cotinterp.engine.fast.attention import Stem
from cotinterp.engine.forward.cache import (
    Attended,
    AttentionLayer,
    EmptyLayer,
    Past,
    RecurrentLayer,
    StaticLayer,
)

SHORTEST_STEM = 48
FEWEST_ON_A_STEM = 4


def common_stem(pasts: Sequence[Past]) -> Past:
    """The leading chunks that all pasts share, if they are enough to be worth keeping apart.

    Every layer must attend to the whole past, so that all that ran are cut into chunks alike.
    """
    if len(pasts) < FEWEST_ON_A_STEM or not all(past.length for past in pasts):
        return Past()
    columns = zip(*(past.layers[-1].keys for past in pasts), strict=False)
    shared = list(takewhile(lambda chunks: all(chunk is chunks[0] for chunk in chunks), columns))
    length = sum(chunks[0].shape[1] for chunks in shared)
    if length < SHORTEST_STEM:
        return Past()
    return Past(length, tuple(_part(layer, slice(len(shared))) for layer in pasts[0].layers))


def _part(layer: Any, chunks: slice) -> Attended:
    return Attended(layer.keys[chunks], layer.values[chunks])


class Batch:
    """Rows that continue their pasts: for one ragged pass, or with `room` for decoding.

    A batch with a `static` device has fixed shapes, and counts its steps there in `column`.
    Where the pasts begin with `shared`, that is held once, as `stem`, and is not in the cache.
    """

    def __init__(
        self,
        config: Any,
        pasts: Sequence[Past],
        shared: Past,
        room: int,
        static: torch.device | None,
    ) -> None:
        self.lengths = [past.length for past in pasts]
        self.last = [past.last for past in pasts]
        self.states: Float[Tensor, "batch new width"] | None = None
        """The latest pass's last hidden states, if the model has continuous thoughts."""
        self.width = max(self.lengths) - shared.length
        self.shared = shared
        joined = {
            index: (torch.cat(layer.keys, 1)[None], torch.cat(layer.values, 1)[None])
            for index, layer in enumerate(shared.layers)
            if layer.keys
        }
        self.stem = Stem(joined) if joined else None
        self.column = torch.tensor(self.width, device=static)
        self.cache = DynamicCache(config=config)
        attention = partial(StaticLayer, column=self.column) if static else AttentionLayer
        for index, layer in enumerate(self.cache.layers):
            rows = [past.layers[index] if past.length else None for past in pasts]
            if self.stem:
                rows = [
                    _part(row, slice(len(self.shared.layers[index].keys), None)) for row in rows
                ]
            if isinstance(layer, LinearAttentionLayer):
                self.cache.layers[index] = RecurrentLayer(rows, layer.number_of_states)
            elif isinstance(layer, DummyLayer):
                self.cache.layers[index] = EmptyLayer()
            else:
                window = getattr(layer, "sliding_window", None)
                self.cache.layers[index] = attention(rows, self.width, window, room)

    def layout(self, new: int) -> tuple[Int[Tensor, "batch 1"], Bool[Tensor, "batch all"]]:
        """Each row's next position, and the mask over its past and `new` more tokens."""
        lengths = torch.tensor(self.lengths)[:, None]
        return lengths, torch.arange(self.width + new) >= self.width + self.shared.length - lengths

    def advance(
        self, counts: Sequence[int]
    ) -> tuple[Int[Tensor, "batch new"], Bool[Tensor, "batch all"]]:
        """Take `counts` more tokens a row, padded on the right. Gives positions and the mask."""
        new = max(counts)
        first, mask = self.layout(new)
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        self.width += new
        return first + torch.arange(new).minimum(torch.tensor(counts)[:, None] - 1), mask

    def count_step(self) -> None:
        """Note on the host a static step, which may have been replayed with no Python."""
        self.lengths = [length + 1 for length in self.lengths]
        for layer in self.cache.layers:
            if isinstance(layer, StaticLayer):
                layer.filled, layer.seen = layer.filled + 1, layer.seen + 1

    def snapshot(self, row: int) -> Past:
        """The row's past, when decoding in this batch has ended."""
        length = self.lengths[row]
        own = length - self.shared.length
        states = [layer.snapshot(row, own) for layer in self.cache.layers]
        return self._whole(length, states, self.last[row])

    def past(self, row: int, before: int, count: int) -> Past:
        """The row's past `count` tokens into a single pass, which began at position `before`."""
        states = [layer.state(row, count) for layer in self.cache.layers]
        last = None if self.states is None else self.states[row, count - 1].clone()
        return self._whole(before + count, states, last)

    def _whole(
        self, length: int, states: Sequence[Any], last: Float[Tensor, " width"] | None
    ) -> Past:
        if self.stem:
            pairs = zip(self.shared.layers, states, strict=True)
            states = [Attended(a.keys + b.keys, a.values + b.values) for a, b in pairs]
        return Past(length, tuple(states), last)

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Remove rows, filling the gaps from the end. Gives the old index of each that stays."""
        staying = [row for row, gone in enumerate(finished) if not gone]
        spare = [row for row in staying if row >= len(staying)]
        rows = [spare.pop() if finished[place] else place for place in range(len(staying))]
        if rows:
            for layer in self.cache.layers:
                layer.keep(rows)
        self.lengths = [self.lengths[row] for row in rows]
        self.last = [self.last[row] for row in rows]
        return rows
