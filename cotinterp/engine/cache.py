"""What a model remembers of a sequence, and batches that continue several such memories.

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
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from cotinterp.engine.attention import Stem
from cotinterp.errors import InputError

Chunks = tuple[Float[Tensor, "head _ dim"], ...]
_MOST_CHUNKS = 16
_GROWTH = 256
SHORTEST_STEM = 48
FEWEST_ON_A_STEM = 4


@dataclass(frozen=True)
class _Attended:
    """Keys and values in consecutive chunks, which branches share with their ancestors."""

    keys: Chunks = ()
    values: Chunks = ()


@dataclass(frozen=True)
class _Recurred:
    """A linear-attention layer's states, by their index."""

    conv: dict[int, Float[Tensor, "..."]]
    recurrent: dict[int, Float[Tensor, "..."]]


@dataclass(frozen=True)
class Past:
    length: int = 0
    layers: tuple[Any, ...] = ()
    """An `_Attended` or a `_Recurred` for each."""


class _AttentionLayer(DynamicLayer):
    """Lines its rows up when the model first asks, in buffers with room for `room` more tokens."""

    def __init__(self, rows: Sequence[Any], seen: int, window: int | None, room: int) -> None:
        super().__init__()
        self.rows = [row or _Attended() for row in rows]
        self.seen, self.room = seen, room
        self.is_sliding = window is not None
        self.reach = None if window is None else window - 1
        self.buffers: list[Tensor] = []
        self.fresh: tuple[Tensor, ...] = ()
        self.filled = 0

    @property
    def visible(self) -> int:
        return self.seen if self.reach is None else min(self.seen, self.reach)

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.visible + query_length, self.seen - self.visible

    def update(
        self,
        keys: Float[Tensor, "batch head new key"],
        values: Float[Tensor, "batch head new value"],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Float[Tensor, "batch head all key"], Float[Tensor, "batch head all value"]]:
        self.fresh, count = (keys, values), keys.shape[2]
        if not self.buffers or self.filled + count > self.buffers[0].shape[2]:
            self._allocate(count)
        start, stop = self.filled - self.visible, self.filled + count
        key_buffer, value_buffer = self.buffers
        key_buffer[:, :, self.filled : stop] = keys
        value_buffer[:, :, self.filled : stop] = values
        self.filled, self.seen = stop, self.seen + count
        if not self.room:
            self.buffers = []  # a single pass holds one layer's lined-up copy at a time
        return key_buffer[:, :, start:stop], value_buffer[:, :, start:stop]

    def _allocate(self, count: int) -> None:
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

    def snapshot(self, row: int, length: int) -> _Attended:
        """The past of a row that is being decoded, as a view of the buffers."""
        start = self.filled - min(length, self.visible)
        return _Attended(*((buffer[row, :, start : self.filled],) for buffer in self.buffers))

    def state(self, row: int, count: int) -> _Attended:
        """The row's past and the first `count` tokens of the single pass that was made."""
        before = self.rows[row]
        keys, values = (new[row, :, :count] for new in self.fresh)
        return _Attended(self._joined(before.keys, keys), self._joined(before.values, values))

    def _joined(self, chunks: Chunks, new: Float[Tensor, "head new dim"]) -> Chunks:
        chunks = (*chunks, new)
        if self.reach is not None and sum(chunk.shape[1] for chunk in chunks) > self.reach:
            whole = torch.cat(chunks, dim=1)
            return (whole[:, whole.shape[1] - self.reach :],)
        return (torch.cat(chunks, dim=1),) if len(chunks) > _MOST_CHUNKS else chunks

    def keep(self, rows: Sequence[int]) -> None:
        for place, row in enumerate(rows):
            if place != row:
                for buffer in self.buffers:
                    buffer[place, :, : self.filled] = buffer[row, :, : self.filled]
        self.buffers = [buffer[: len(rows)] for buffer in self.buffers]


class _StaticLayer(_AttentionLayer):
    """Always shows its whole buffer. Where the next token goes is a tensor on the device."""

    is_compileable = True

    def __init__(
        self, rows: Sequence[Any], seen: int, window: int | None, room: int, column: Int[Tensor, ""]
    ) -> None:
        super().__init__(rows, seen, window, room)
        self.column = column
        self.size, self.offset = self.visible + room, seen - self.visible

    def get_seq_length(self) -> Any:
        return self.column

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.size, self.offset

    def update(
        self,
        keys: Float[Tensor, "batch head 1 key"],
        values: Float[Tensor, "batch head 1 value"],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Float[Tensor, "batch head all key"], Float[Tensor, "batch head all value"]]:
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
    stop = slot.shape[1]
    for chunk in reversed(chunks):
        slot[:, stop - chunk.shape[1] : stop] = chunk
        stop -= chunk.shape[1]
    if stop:
        slot[:, :stop] = 0  # masked, but a NaN left in fresh memory would survive the mask


class _RecurrentLayer(LinearAttentionLayer):
    """Stacks its rows' states. A row with no past starts from zeros, as the model itself does."""

    def __init__(self, rows: Sequence[Any], number_of_states: int) -> None:
        super().__init__(number_of_states)
        if (model := next(filter(None, rows), None)) is None:
            return
        for index, like in model.conv.items():
            states = [row.conv[index] if row else torch.zeros_like(like) for row in rows]
            self.update_conv_state(torch.stack(states), index)
        for index, like in model.recurrent.items():
            states = [row.recurrent[index] if row else torch.zeros_like(like) for row in rows]
            self.update_recurrent_state(torch.stack(states), index)

    def state(self, row: int, count: int) -> _Recurred:
        conv, recurrent = (
            {index: state[row] for index, state in states.items() if state is not None}
            for states in (self.conv_states, self.recurrent_states)
        )
        return _Recurred(conv, recurrent)

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        self.reorder_cache(torch.tensor(rows))


class _EmptyLayer(DummyLayer):
    """A layer with no cache of its own, such as one that reads another layer's keys."""

    def state(self, row: int, count: int) -> _Attended:
        return _Attended()

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        pass


def attends_to_everything(config: Any) -> bool:
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)


def is_recurrent(config: Any) -> bool:
    """Whether padding after a sequence would enter the model's state. Refuses unknown layers."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if others := kinds - {
        DummyLayer,
        DynamicLayer,
        DynamicSlidingWindowLayer,
        LinearAttentionLayer,
    }:
        raise InputError(
            f"{config.model_type} models keep a {others.pop().__name__} cache, which cotinterp "
            "cannot branch. Full, sliding-window and linear attention are supported."
        )
    return LinearAttentionLayer in kinds


def common_stem(pasts: Sequence[Past]) -> Past:
    """The leading chunks that all pasts share, if they are enough to be worth keeping apart.

    Every layer must attend to the whole past, so that all are cut into chunks alike.
    """
    if len(pasts) < FEWEST_ON_A_STEM or not all(past.length for past in pasts):
        return Past()
    columns = zip(*(past.layers[0].keys for past in pasts), strict=False)
    shared = list(takewhile(lambda chunks: all(chunk is chunks[0] for chunk in chunks), columns))
    length = sum(chunks[0].shape[1] for chunks in shared)
    if length < SHORTEST_STEM:
        return Past()
    return Past(length, tuple(_part(layer, slice(len(shared))) for layer in pasts[0].layers))


def _part(layer: Any, chunks: slice) -> _Attended:
    return _Attended(layer.keys[chunks], layer.values[chunks])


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
        self.width = max(self.lengths) - shared.length
        self.shared = shared
        joined = [
            (torch.cat(s.keys, 1)[None], torch.cat(s.values, 1)[None]) for s in self.shared.layers
        ]
        self.stem = Stem(joined) if joined else None
        self.column = torch.tensor(self.width, device=static)
        self.cache = DynamicCache(config=config)
        attention = partial(_StaticLayer, column=self.column) if static else _AttentionLayer
        for index, layer in enumerate(self.cache.layers):
            rows = [past.layers[index] if past.length else None for past in pasts]
            if self.stem:
                rows = [
                    _part(row, slice(len(self.shared.layers[index].keys), None)) for row in rows
                ]
            if isinstance(layer, LinearAttentionLayer):
                self.cache.layers[index] = _RecurrentLayer(rows, layer.number_of_states)
            elif isinstance(layer, DummyLayer):
                self.cache.layers[index] = _EmptyLayer()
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
            if isinstance(layer, _StaticLayer):
                layer.filled, layer.seen = layer.filled + 1, layer.seen + 1

    def snapshot(self, row: int) -> Past:
        """The row's past, when decoding in this batch has ended."""
        length = self.lengths[row]
        own = length - self.shared.length
        return self._whole(length, [layer.snapshot(row, own) for layer in self.cache.layers])

    def past(self, row: int, count: int) -> Past:
        """The row's past after a single pass in which it took `count` tokens."""
        states = [layer.state(row, count) for layer in self.cache.layers]
        return self._whole(self.lengths[row], states)

    def _whole(self, length: int, states: Sequence[Any]) -> Past:
        if self.stem:
            pairs = zip(self.shared.layers, states, strict=True)
            states = [_Attended(a.keys + b.keys, a.values + b.values) for a, b in pairs]
        return Past(length, tuple(states))

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Remove rows, filling the gaps from the end. Gives the old index of each that stays."""
        staying = [row for row, gone in enumerate(finished) if not gone]
        spare = [row for row in staying if row >= len(staying)]
        rows = [spare.pop() if finished[place] else place for place in range(len(staying))]
        if rows:
            for layer in self.cache.layers:
                layer.keep(rows)
        self.lengths = [self.lengths[row] for row in rows]
        return rows
