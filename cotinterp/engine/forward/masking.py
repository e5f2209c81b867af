"""Attention knock-out: hiding some positions from others, through the mask that each block gets.

Nothing is renumbered, and the attention that was cut is shared among the keys that remain.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from cotinterp.engine.sites import Hidden

Mask = Shaped[Tensor, "_ 1 new all"]
Hiding = tuple[int, list[int], range]
"""A row, some queries, and the keys hidden from them. Both count from the row's first token in
this pass, so earlier keys are negative."""


def knock_out(blocks: nn.ModuleList, hidings: list[Hiding], width: int, hooks: ExitStack) -> None:
    """Hook the blocks for one pass. `width` is that of the batch with this pass's tokens."""
    masks: dict[int, tuple[object, Mask]] = {}  # layers of one kind are given the same mask

    def hook(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        index = _mask_index(type(block).forward)
        original = args[index] if index < len(args) else kwargs["attention_mask"]
        if id(original) not in masks:  # the original is held, so that its id is not reused
            hidden = args[0] if args else kwargs["hidden_states"]
            masks[id(original)] = original, _masked(original, hidings, hidden, width)
        _, mask = masks[id(original)]
        if index < len(args):
            return (*args[:index], mask, *args[index + 1 :]), kwargs
        return args, {**kwargs, "attention_mask": mask}

    for block in blocks:
        hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))


@cache
def _mask_index(forward: Any) -> int:
    """Return the place of the mask among a block's positional arguments."""
    return list(inspect.signature(forward).parameters).index("attention_mask") - 1


def _masked(mask: Mask | None, hidings: Sequence[Hiding], hidden: Hidden, width: int) -> Mask:
    """Return a copy of the mask, with a row for each row of the batch, that hides these keys."""
    rows, new, _ = hidden.shape
    if mask is None:  # transformers leaves out a mask that is merely causal
        mask = torch.ones(1, 1, new, width, dtype=torch.bool, device=hidden.device)
        mask = mask.tril(width - new)
    mask = mask.expand(rows, -1, -1, -1).clone()
    before = mask.shape[-1] - new  # a sliding window's mask begins where the window does
    closed = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    for row, queries, keys in hidings:
        mask[row, 0, queries, max(before + keys.start, 0) : max(before + keys.stop, 0)] = closed
    return mask
