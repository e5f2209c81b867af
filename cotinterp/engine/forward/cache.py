"""What a model remembers of a sequence, and the cache layers that hold several such memories.

A `Past` belongs to one sequence and never changes, so a branch is free and cannot leak into its
siblings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from cotinterp.errors import InputError

Chunks = tuple[Float[Tensor, "head _ dim"], ...]
_MOST_CHUNKS = 16
_GROWTH = 256


@dataclass(frozen=True)
class Attended:
    """Keys and values in consecutive chunks, which branches share with their ancestors."""

    keys: Chunks = ()
    values: Chunks = ()


@dataclass(frozen=True)
class Recurred:
    """A linear-attention layer's states, by their index."""

    conv: dict[int, Float[Tensor, "..."]]
    recurrent: dict[int, Float[Tensor, "..."]]


@dataclass(frozen=True)
class Past:
    length: int = 0
    layers: tuple[Any, ...] = ()
    """An `Attended` or a `Recurred` for each."""
    last: Float[Tensor, " width"] | None = None
    """The last hidden state, if the model can take it as a continuous thought."""


class AttentionLayer(DynamicLayer):
    """Lines its rows up when the model first asks, in buffers with room for `room` more tokens."""

    def __init__(self, rows: Sequence[Any], seen: int, window: int | None, room: int) -> None:
        super().__init__()
        self.rows = [row or Attended() for row in rows]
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

    def snapshot(self, row: int, length: int) -> Attended:
        """The past of a row that is being decoded, as a view of the buffers."""
        start = self.filled - min(length, self.visible)
        return Attended(*((buffer[row, :, start : self.filled],) for buffer in self.buffers))

    def state(self, row: int, count: int) -> Attended:
        """The row's past and the first `count` tokens of the single pass that was made."""
        before = self.rows[row]
        if not self.fresh:  # the pass skipped this layer
            return before
        if len(before.keys) >= _MOST_CHUNKS:
            joined = ((torch.cat(chunks, dim=1),) for chunks in (before.keys, before.values))
            before = self.rows[row] = Attended(*joined)
        keys, values = (new[row, :, :count] for new in self.fresh)
        return Attended(
            self._in_reach((*before.keys, keys)), self._in_reach((*before.values, values))
        )

    def _in_reach(self, chunks: Chunks) -> Chunks:
        if self.reach is None or sum(chunk.shape[1] for chunk in chunks) <= self.reach:
            return chunks
        whole = torch.cat(chunks, dim=1)
        return (whole[:, whole.shape[1] - self.reach :],)

    def keep(self, rows: Sequence[int]) -> None:
        for place, row in enumerate(rows):
            if place != row:
                for buffer in self.buffers:
                    buffer[place, :, : self.filled] = buffer[row, :, : self.filled]
        self.buffers = [buffer[: len(rows)] for buffer in self.buffers]


class StaticLayer(AttentionLayer):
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


class RecurrentLayer(LinearAttentionLayer):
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

    def state(self, row: int, count: int) -> Recurred:
        conv, recurrent = (
            {index: state[row] for index, state in states.items() if state is not None}
            for states in (self.conv_states, self.recurrent_states)
        )
        return Recurred(conv, recurrent)

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        self.reorder_cache(torch.tensor(rows))


class EmptyLayer(DummyLayer):
    """A layer with no cache of its own, such as one that reads another layer's keys."""

    def state(self, row: int, count: int) -> Attended:
        return Attended()

    snapshot = state

    def keep(self, rows: Sequence[int]) -> None:
        pass


def attends_to_everything(config: Any) -> bool:
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)


def shares_keys(config: Any) -> bool:
    """Whether some layers have no cache of their own, and so may read another layer's."""
    layers = DynamicCache(config=config).layers
    fewer = len(layers) < config.get_text_config(decoder=True).num_hidden_layers
    return fewer or any(isinstance(layer, DummyLayer) for layer in layers)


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
