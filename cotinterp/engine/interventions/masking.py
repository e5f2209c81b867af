"""Attention knock-out: hiding some positions from others, through the mask that each block gets.

Nothing is renumbered, and the attention that was cut is shared among the keys that remain.
"""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from cotinterp.engine.edits import Knockout, Placement
from cotinterp.engine.forward.sites import Hidden

Mask = Shaped[Tensor, "_ 1 new all"]


@dataclass(frozen=True)
class Hiding:
    row: int
    queries: list[int]
    keys: range
    """Both count from the row's first token in this pass, so earlier keys are negative."""


def cuts(starts: Sequence[int], rows: Sequence[tuple[int, Sequence[Placement]]]) -> list[Hiding]:
    """For rows that each take some tokens, under some placements."""
    return [
        Hiding(
            row, [query - start for query in queries], range(keys.start - start, keys.stop - start)
        )
        for row, (start, (count, placements)) in enumerate(zip(starts, rows, strict=True))
        for placement in placements
        if isinstance(placement.edit, Knockout) and (keys := placement.edit.keys)
        if (queries := placement.within(start, start + count)[1])
    ]


def knock_out(
    blocks: Iterable[nn.Module], cuts: Sequence[Hiding], width: int, hooks: ExitStack
) -> None:
    """`width` is that of the batch with this pass's tokens."""
    made: dict[int, tuple[object, Mask]] = {}  # layers of one kind are given the same mask
    for block in blocks:
        hook = partial(_with_mask, cuts, width, made)
        hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))


@cache
def _mask_index(forward: Any) -> int:
    return list(inspect.signature(forward).parameters).index("attention_mask") - 1


def _with_mask(
    cuts: Sequence[Hiding],
    width: int,
    made: dict[int, tuple[object, Mask]],
    block: nn.Module,
    args: tuple,
    kwargs: dict[str, Any],
) -> tuple[tuple, dict[str, Any]]:
    index = _mask_index(type(block).forward)
    given = args[index] if index < len(args) else kwargs["attention_mask"]
    if id(given) not in made:
        hidden = args[0] if args else kwargs["hidden_states"]
        made[id(given)] = given, _cut(given, cuts, hidden, width)
    mask = made[id(given)][1]
    if index < len(args):
        return (*args[:index], mask, *args[index + 1 :]), kwargs
    return args, {**kwargs, "attention_mask": mask}


def _cut(mask: Mask | None, cuts: Sequence[Hiding], hidden: Hidden, width: int) -> Mask:
    rows, new, _ = hidden.shape
    if mask is None:  # transformers leaves out a mask that is merely causal
        mask = torch.ones(1, 1, new, width, dtype=torch.bool, device=hidden.device).tril(
            width - new
        )
    mask, before = mask.expand(rows, -1, -1, -1).clone(), mask.shape[-1] - new
    closed = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    for cut in cuts:  # a sliding window's mask begins where the window does
        keys = slice(max(before + cut.keys.start, 0), max(before + cut.keys.stop, 0))
        mask[cut.row, 0, cut.queries, keys] = closed
    return mask
