"""Attribution patching: a first-order estimate of every patch, from one backward pass.

Each site becomes `activation + gate * (source - activation)`, with a gate of zero for every
position and head. The gradient with respect to a gate is then that cell's estimate. Blocks are
recomputed in the backward pass, so memory holds one block's activations at a time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from cotinterp.engine.edits import Placement
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.scoring import Ids
from cotinterp.engine.forward.sites import Hidden, Site, Tap, swap_forward
from cotinterp.progress import count_tokens

PASSES = 4
"""The cost of one answer, in forward passes."""


def attribute(
    network: Network,
    ids: Ids,
    edits: Sequence[Placement],
    answer: Ids,
    sources: Mapping[Site, Float[Tensor, "position width"]],
    positions: Sequence[int],
    heads: int,
) -> Float[Tensor, "site position head"]:
    """The estimated change in log P(answer) from putting in each source row at its position."""
    network.thoughts.refuse([*ids, *answer], "Attribution, and so a shortlist,")
    gates = [torch.zeros(len(positions), heads, 1, requires_grad=True) for _ in sources]
    whole = torch.tensor([[*ids, *answer[:-1]]], device=network.device)
    steps: dict[Site, list[Tap]] = defaultdict(list)
    for placement in edits:
        for site in placement.sites if (acted := placement.within(0, whole.shape[1])[1]) else ():
            steps[site].append(partial(_edited, placement, acted))
    for gate, (site, source) in zip(gates, sources.items(), strict=True):
        steps[site].append(partial(_gated, gate, source, list(positions)))
    taps = {site: partial(_in_turn, own) for site, own in steps.items()}
    with network.running(), network.layout.tapped(taps), ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(set_checkpoint_early_stop(False))
        for parameter in [p for p in network.module.parameters() if p.requires_grad]:
            stack.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        for block in network.blocks:
            swap_forward(block, partial(_recomputed, block.forward), stack)
        logits = network.module(input_ids=whole, use_cache=False, logits_to_keep=len(answer)).logits
        log_probs = logits[0, -len(answer) :].float().log_softmax(dim=-1)
        slopes = torch.autograd.grad(log_probs[range(len(answer)), list(answer)].sum(), gates)
    count_tokens(PASSES * len(ids))
    if not (estimates := torch.stack(slopes)[..., 0]).isfinite().all():
        raise network.not_finite()
    return estimates.double()


def _in_turn(taps: Sequence[Tap], hidden: Hidden) -> Hidden:
    for tap in taps:
        hidden = tap(hidden)
    return hidden


def _edited(placement: Placement, positions: list[int], hidden: Hidden) -> Hidden:
    hidden = hidden.clone()
    hidden[0, positions] = placement.edit.apply(hidden[0, positions], 0)
    return hidden


def _gated(
    gate: Float[Tensor, "count head 1"],
    source: Float[Tensor, "count width"],
    positions: list[int],
    hidden: Hidden,
) -> Hidden:
    change = (source.to(hidden) - hidden[0, positions].detach()).float()
    step = (gate.to(hidden.device) * change.unflatten(1, (gate.shape[1], -1))).flatten(1)
    rows = torch.tensor(positions, device=hidden.device)
    return hidden.index_add(1, rows, step.to(hidden.dtype)[None])


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
