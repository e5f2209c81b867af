"""The cache: what a model remembers of a sequence, and a batch of rows that go on from theirs.

A `Past` belongs to one sequence and never changes, so a branch is free and cannot leak into its
siblings. A `Batch` lines pasts up at their right ends. Padding is therefore only ever before a
sequence or after it, never inside, which sliding windows and recurrent layers both require.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, LinearAttentionLayer

from cotinterp.engine.fast.attention import Stem
from cotinterp.errors import InputError

Chunks = tuple[Float[Tensor, "head _ dim"], ...]
_MOST_CHUNKS = 16
_GROWTH = 256
SHORTEST_STEM = 48
FEWEST_ON_A_STEM = 4


@dataclass(frozen=True)
class KeyValues:
    """Keys and values in consecutive chunks, which branches share with their ancestors."""

    keys: Chunks = ()
    values: Chunks = ()

    def part(self, chunks: slice) -> "KeyValues":
        """Return some of its chunks."""
        return KeyValues(self.keys[chunks], self.values[chunks])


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
    """One attention layer's cache for a batch.

    It lines its rows up when the model first asks, in buffers with room for `room` more tokens.
    """

    def __init__(self, rows: Sequence[Any], seen: int, window: int | None, room: int) -> None:
        super().__init__()
        self.rows = [row or KeyValues() for row in rows]
        self.seen, self.room = seen, room
        self.is_sliding = window is not None
        self.reach = None if window is None else window - 1
        self.buffers: list[Tensor] = []
        self.fresh: tuple[Tensor, ...] = ()
        """The keys and values of the latest pass."""
        self.filled = 0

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
        """Add a pass's keys and values, and return all that it attends to."""
        self.fresh = keys, values
        count = keys.shape[2]
        if not self.buffers or self.filled + count > self.buffers[0].shape[2]:
            self._allocate(count)
        start, stop = self.filled - self.visible, self.filled + count
        key_buffer, value_buffer = self.buffers
        key_buffer[:, :, self.filled : stop] = keys
        value_buffer[:, :, self.filled : stop] = values
        self.filled = stop
        self.seen += count
        if not self.room:
            self.buffers = []  # a single pass holds one layer's lined-up copy at a time
        return key_buffer[:, :, start:stop], value_buffer[:, :, start:stop]

    def _allocate(self, count: int) -> None:
        """Make and fill buffers for the visible past, `count` new tokens and some to spare."""
        held = self.visible
        size = held + count + self._spare()
        buffers = [new.new_empty(*new.shape[:2], size, new.shape[3]) for new in self.fresh]
        if self.buffers:
            for buffer, old in zip(buffers, self.buffers, strict=True):
                buffer[:, :, :held] = old[:, :, self.filled - held : self.filled]
        elif held:
            for index, row in enumerate(self.rows):
                _line_up(row.keys, buffers[0][index, :, :held])
                _line_up(row.values, buffers[1][index, :, :held])
        self.buffers, self.filled = buffers, held
        if self.room:
            self.rows = []

    def _spare(self) -> int:
        return min(self.room, max(_GROWTH, self.visible // 4))

    def snapshot(self, row: int, length: int) -> KeyValues:
        """Return the past of a row that is being decoded, as a view of the buffers."""
        start = self.filled - min(length, self.visible)
        return KeyValues(*((buffer[row, :, start : self.filled],) for buffer in self.buffers))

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

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order. Only those that change places are copied."""
        for place, row in enumerate(rows):
            if place != row:
                for buffer in self.buffers:
                    buffer[place, :, : self.filled] = buffer[row, :, : self.filled]
        self.buffers = [buffer[: len(rows)] for buffer in self.buffers]


class StaticLayer(AttentionLayer):
    """A cache of fixed shape, which shows its whole buffer. `column` is its place on the device."""

    is_compileable = True

    def __init__(
        self, rows: Sequence[Any], seen: int, window: int | None, room: int, column: Int[Tensor, ""]
    ) -> None:
        super().__init__(rows, seen, window, room)
        self.column = column
        self.size, self.offset = self.visible + room, seen - self.visible

    def get_seq_length(self) -> Any:
        """Return how many positions the batch has seen, as a tensor on the device."""
        return self.column

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return the buffer's size, and the position of its first key."""
        return self.size, self.offset

    def update(
        self,
        keys: Float[Tensor, "batch head 1 key"],
        values: Float[Tensor, "batch head 1 value"],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Float[Tensor, "batch head all key"], Float[Tensor, "batch head all value"]]:
        """Write one token's keys and values at `column`, and return the whole buffers."""
        if not self.buffers:
            self.fresh = (keys, values)
            self._allocate(0)
            for buffer in self.buffers:
                buffer[:, :, self.filled :] = 0
        slot = (self.column - self.offset)[None]
        key_buffer, value_buffer = self.buffers
        return key_buffer.index_copy_(2, slot, keys), value_buffer.index_copy_(2, slot, values)

    def _spare(self) -> int:
        return self.room


def _line_up(chunks: Chunks, slot: Float[Tensor, "head held dim"]) -> None:
    """Copy a row's chunks to the right end of its slot in a buffer."""
    stop = slot.shape[1]
    for chunk in reversed(chunks):
        slot[:, stop - chunk.shape[1] : stop] = chunk
        stop -= chunk.shape[1]
    if stop:
        slot[:, :stop] = 0  # masked, but a NaN left in fresh memory would survive the mask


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
        """Return the row's states after the latest pass, whatever `count` is."""
        conv = {i: s[row] for i, s in self.conv_states.items() if s is not None}
        recurrent = {i: s[row] for i, s in self.recurrent_states.items() if s is not None}
        return RecurrentState(conv, recurrent)

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order."""
        self.reorder_cache(torch.tensor(rows))


class EmptyLayer(DummyLayer):
    """A layer with no cache of its own, such as one that reads another layer's keys."""

    def state(self, row: int, count: int) -> KeyValues:
        """Return an empty past."""
        return KeyValues()

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        """Do nothing, since it holds no rows."""
        pass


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
    """Return the stem: the leading chunks that all pasts share, if they are worth keeping apart.

    Every layer must attend to the whole past, so that all that ran are cut into chunks alike.
    """
    if len(pasts) < FEWEST_ON_A_STEM or not all(past.length for past in pasts):
        return Past()
    columns = zip(*(past.layers[-1].keys for past in pasts), strict=False)
    shared = list(takewhile(lambda chunks: all(chunk is chunks[0] for chunk in chunks), columns))
    length = sum(chunks[0].shape[1] for chunks in shared)
    if length < SHORTEST_STEM:
        return Past()
    return Past(length, tuple(layer.part(slice(len(shared))) for layer in pasts[0].layers))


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
        joined = {}
        for index, layer in enumerate(shared.layers):
            if layer.keys:
                joined[index] = torch.cat(layer.keys, 1)[None], torch.cat(layer.values, 1)[None]
        self.stem = Stem(joined) if joined else None
        self.column = torch.tensor(self.width, device=static)
        self.cache = DynamicCache(config=config)
        attention = partial(StaticLayer, column=self.column) if static else AttentionLayer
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
                self.cache.layers[index] = attention(rows, self.width, window, room)

    def layout(self, new: int) -> tuple[Int[Tensor, "batch 1"], Bool[Tensor, "batch all"]]:
        """Return each row's next position, and the mask over its past and `new` more tokens."""
        lengths = torch.tensor(self.lengths)[:, None]
        return lengths, torch.arange(self.width + new) >= self.width + self.shared.length - lengths

    def advance(
        self, counts: Sequence[int]
    ) -> tuple[Int[Tensor, "batch new"], Bool[Tensor, "batch all"]]:
        """Take `counts` more tokens a row, padded on the right. Return positions and the mask."""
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
        """Return the row's past, when decoding in this batch has ended."""
        length = self.lengths[row]
        after_stem = length - self.shared.length
        states = [layer.snapshot(row, after_stem) for layer in self.cache.layers]
        return self._whole(length, states, self.last[row])

    def past(self, row: int, before: int, count: int) -> Past:
        """Return the row's past `count` tokens into a single pass, which began at `before`."""
        states = [layer.state(row, count) for layer in self.cache.layers]
        last = None if self.states is None else self.states[row, count - 1].clone()
        return self._whole(before + count, states, last)

    def _whole(
        self, length: int, states: Sequence[Any], last: Float[Tensor, " width"] | None
    ) -> Past:
        """Return a past of these states, with the stem put back before them."""
        if self.stem:
            pairs = zip(self.shared.layers, states, strict=True)
            states = [KeyValues(a.keys + b.keys, a.values + b.values) for a, b in pairs]
        return Past(length, tuple(states), last)

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Remove rows, filling the gaps from the end. Return the old index of each that stays."""
        staying = [row for row, gone in enumerate(finished) if not gone]
        spare = [row for row in staying if row >= len(staying)]
        rows = [spare.pop() if finished[place] else place for place in range(len(staying))]
        if rows:
            for layer in self.cache.layers:
                layer.keep(rows)
        self.lengths = [self.lengths[row] for row in rows]
        self.last = [self.last[row] for row in rows]
        return rows
