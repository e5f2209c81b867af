"""The cache: what a model remembers of a sequence, and a batch of rows that go on from theirs.

A `Past` belongs to one sequence and never changes, so a branch is free and cannot leak into its
siblings. A `Batch` lines pasts up at their right ends. Padding is therefore only ever before a
sequence or after it, never inside, which sliding windows and recurrent layers both require.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from cotinterp.engine.fast.attention import Stem
from cotinterp.errors import InputError

Chunks = tuple[Float[Tensor, "head _ dim"], ...]
_MOST_CHUNKS = 16
DummyLayer: Any = getattr(cache_utils, "DummyLayer", type("DummyLayer", (), {}))
"""transformers' stand-in for a layer with no cache. Its older versions have no such layers."""


@dataclass(frozen=True)
class KeyValues:
    """Keys and values in consecutive chunks, which branches share with their ancestors."""

    keys: Chunks = ()
    values: Chunks = ()

    def part(self, chunks: slice) -> "KeyValues":
        """Return some of its chunks."""
        return KeyValues(self.keys[chunks], self.values[chunks])

    def last(self, count: int) -> tuple[Float[Tensor, "head n key"], Float[Tensor, "head n value"]]:
        """Return the keys and the values of its last `count` positions, each in one piece."""
        first, held = len(self.keys) - 1, self.keys[-1].shape[1]
        while held < count:
            first -= 1
            held += self.keys[first].shape[1]
        keys, values = (torch.cat(chunks[first:], dim=1) for chunks in (self.keys, self.values))
        return keys[:, held - count :], values[:, held - count :]


@dataclass(frozen=True)
class RecurrentState:
    """A linear-attention layer's states, by their index."""

    conv: dict[int, Float[Tensor, "..."]]
    recurrent: dict[int, Float[Tensor, "..."]]


@dataclass(frozen=True)
class Past:
    """All that the model remembers of a sequence of `length` tokens."""

    length: int = 0
    layers: tuple[Any, ...] = ()
    """A `KeyValues` or a `RecurrentState` for each."""
    last: Float[Tensor, " width"] | None = None
    """The last hidden state, if the model can take it as a continuous thought."""


class AttentionLayer(DynamicLayer):
    """One attention layer's cache for a pass. Only one layer's rows are lined up at a time."""

    def __init__(self, rows: Sequence[Any], seen: int, window: int | None) -> None:
        super().__init__()
        self.rows = [row or KeyValues() for row in rows]
        self.seen = seen
        self.is_sliding = window is not None
        self.reach = None if window is None else window - 1
        self.fresh: tuple[Tensor, ...] = ()
        """The keys and values of the pass."""

    @property
    def visible(self) -> int:
        """How many past positions the next token can attend to."""
        return self.seen if self.reach is None else min(self.seen, self.reach)

    def get_seq_length(self) -> int:
        """Return how many positions the batch has seen, padding included."""
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return the number of keys that a pass will see, and the position of the first."""
        return self.visible + query_length, self.seen - self.visible

    def update(
        self,
        keys: Float[Tensor, "batch head new key"],
        values: Float[Tensor, "batch head new value"],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Float[Tensor, "batch head all key"], Float[Tensor, "batch head all value"]]:
        """Take the pass's keys and values, and return all that it attends to."""
        self.fresh, held = (keys, values), self.visible
        self.seen += keys.shape[2]
        if not held:
            return keys, values
        return (
            _lined_up([row.keys for row in self.rows], held, keys),
            _lined_up([row.values for row in self.rows], held, values),
        )

    def state(self, row: int, count: int) -> KeyValues:
        """Return the row's past with the first `count` tokens of the one pass that was made."""
        before = self.rows[row]
        if not self.fresh:  # the pass skipped this layer
            return before
        if len(before.keys) >= _MOST_CHUNKS:
            joined = ((torch.cat(chunks, dim=1),) for chunks in (before.keys, before.values))
            before = self.rows[row] = KeyValues(*joined)
        keys, values = (new[row, :, :count] for new in self.fresh)
        return KeyValues(
            self._in_reach((*before.keys, keys)), self._in_reach((*before.values, values))
        )

    def _in_reach(self, chunks: Chunks) -> Chunks:
        """Drop what has left a sliding window."""
        if self.reach is None or sum(chunk.shape[1] for chunk in chunks) <= self.reach:
            return chunks
        whole = torch.cat(chunks, dim=1)
        return (whole[:, whole.shape[1] - self.reach :],)


def _lined_up(
    rows: Sequence[Chunks], held: int, new: Float[Tensor, "batch head new dim"]
) -> Float[Tensor, "batch head all dim"]:
    """Return each row's chunks, so that they end at column `held`, and then its `new` ones."""
    whole = new.new_empty(*new.shape[:2], held + new.shape[2], new.shape[3])
    whole[:, :, held:] = new
    for row, chunks in zip(whole, rows, strict=True):
        stop = held
        for chunk in reversed(chunks):
            row[:, stop - chunk.shape[1] : stop] = chunk
            stop -= chunk.shape[1]
        if stop:
            row[:, :stop] = 0  # masked, but a NaN left in fresh memory would survive the mask
    return whole


class RecurrentLayer(LinearAttentionLayer):
    """One recurrent layer's states for a batch. A row with no past starts from zeros."""

    def __init__(self, rows: Sequence[Any], number_of_states: int) -> None:
        super().__init__(number_of_states)
        if (example := next(filter(None, rows), None)) is None:
            return
        for index, like in example.conv.items():
            states = [row.conv[index] if row else torch.zeros_like(like) for row in rows]
            self.update_conv_state(torch.stack(states), index)
        for index, like in example.recurrent.items():
            states = [row.recurrent[index] if row else torch.zeros_like(like) for row in rows]
            self.update_recurrent_state(torch.stack(states), index)

    def state(self, row: int, count: int) -> RecurrentState:
        """Return the row's states after the pass, whatever `count` is."""
        conv = {i: s[row] for i, s in self.conv_states.items() if s is not None}
        recurrent = {i: s[row] for i, s in self.recurrent_states.items() if s is not None}
        return RecurrentState(conv, recurrent)


class EmptyLayer(DummyLayer):
    """A layer with no cache of its own, such as one that reads another layer's keys."""

    def state(self, row: int, count: int) -> KeyValues:
        """Return an empty past."""
        return KeyValues()


def layer_kinds(config: Any) -> list[type]:
    """Return the class of each layer's cache. Refuses a kind that cannot be branched."""
    kinds = [type(layer) for layer in DynamicCache(config=config).layers]
    known = {DummyLayer, DynamicLayer, cache_utils.DynamicSlidingWindowLayer, LinearAttentionLayer}
    if others := set(kinds) - known:
        raise InputError(
            f"{config.model_type} models keep a {others.pop().__name__} cache, which cotinterp "
            "cannot branch. Full, sliding-window and linear attention are supported."
        )
    return kinds


def common_stem(pasts: Sequence[Past]) -> Past:
    """Return the stem: the leading chunks that all pasts share.

    Every layer must attend to the whole past, so that all that ran are cut into chunks alike.
    """
    if not all(past.length for past in pasts):
        return Past()
    columns = zip(*(past.layers[-1].keys for past in pasts), strict=False)
    shared = list(takewhile(lambda chunks: all(chunk is chunks[0] for chunk in chunks), columns))
    length = sum(chunks[0].shape[1] for chunks in shared)
    return Past(length, tuple(layer.part(slice(len(shared))) for layer in pasts[0].layers))


class Batch:
    """Rows that continue their pasts, for one ragged pass.

    Where the pasts begin with `shared`, that is held once, as `stem`, and is not in the cache.
    """

    def __init__(self, config: Any, pasts: Sequence[Past], shared: Past) -> None:
        self.lengths = [past.length for past in pasts]
        self.last = [past.last for past in pasts]
        self.states: Float[Tensor, "batch new width"] | None = None
        """The pass's last hidden states, if the model has continuous thoughts."""
        self.width = max(self.lengths) - shared.length
        self.shared = shared
        joined = {}
        for index, layer in enumerate(shared.layers):
            if layer.keys:
                joined[index] = torch.cat(layer.keys, 1)[None], torch.cat(layer.values, 1)[None]
        self.stem = Stem(joined) if joined else None
        self.cache = DynamicCache(config=config)
        for index, layer in enumerate(self.cache.layers):
            rows = [past.layers[index] if past.length else None for past in pasts]
            if self.stem:
                after_stem = slice(len(shared.layers[index].keys), None)
                rows = [past.layers[index].part(after_stem) for past in pasts]
            if isinstance(layer, LinearAttentionLayer):
                self.cache.layers[index] = RecurrentLayer(rows, layer.number_of_states)
            elif isinstance(layer, DummyLayer):
                self.cache.layers[index] = EmptyLayer()
            else:
                window = getattr(layer, "sliding_window", None)
                self.cache.layers[index] = AttentionLayer(rows, self.width, window)

    def layout(
        self, counts: Sequence[int]
    ) -> tuple[Int[Tensor, "batch new"], Bool[Tensor, "batch all"]]:
        """Return the positions and the mask for `counts` more tokens, padded on the right."""
        new, lengths = max(counts), torch.tensor(self.lengths)[:, None]
        mask = torch.arange(self.width + new) >= self.width + self.shared.length - lengths
        return lengths + torch.arange(new).minimum(torch.tensor(counts)[:, None] - 1), mask

    def past(self, row: int, count: int) -> Past:
        """Return the row's past `count` tokens into the pass."""
        states = [layer.state(row, count) for layer in self.cache.layers]
        if self.stem:
            pairs = zip(self.shared.layers, states, strict=True)
            states = [KeyValues(a.keys + b.keys, a.values + b.values) for a, b in pairs]
        last = None if self.states is None else self.states[row, count - 1].clone()
        return Past(self.lengths[row] + count, tuple(states), last)
