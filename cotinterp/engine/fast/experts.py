"""A mixture of experts in fixed shapes, so that its decoding step can be recorded as a graph.

transformers groups the tokens by expert, and on most GPUs reads the groups' sizes back to the host.
Here every token goes through every expert, and keeps the outputs of those that it chose. A step is
bound by reading the weights, and a batch of a few dozen tokens needs nearly all of them anyway.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.integrations.moe import batched_mm_experts_forward

_READS_PER_COPY = 3
"""Gathering an expert's weights for a token reads them, writes them and reads them again."""


def expert_layers(module: nn.Module) -> list[nn.Module]:
    """Return the modules that hold unquantized experts in transformers' common layout."""
    layers = []
    for part in module.modules():
        if hasattr(part, "is_transposed") and ".models." in type(part).__module__:
            layers.append(part)
    return layers


def in_fixed_shapes(
    experts: Any,
    rows: Float[Tensor, "token width"],
    chosen: Int[Tensor, "token chosen"],
    weights: Float[Tensor, "token chosen"],
) -> Float[Tensor, "token width"]:
    """Return each token's weighted sum of the outputs of its chosen experts."""
    if _READS_PER_COPY * chosen.numel() < experts.num_experts:
        return batched_mm_experts_forward(experts, rows, chosen, weights)
    inputs = rows.expand(experts.num_experts, -1, -1)
    if getattr(experts, "has_gate", True):
        hidden = experts._apply_gate(_project(experts, "gate_up_proj", inputs).flatten(0, 1))
    else:
        hidden = experts.act_fn(_project(experts, "up_proj", inputs).flatten(0, 1))
    outputs = _project(experts, "down_proj", hidden.unflatten(0, inputs.shape[:2]))
    outputs = outputs[chosen, torch.arange(len(rows), device=rows.device)[:, None]]
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts.post_expert_norm(outputs)
    return (outputs * weights[..., None]).sum(dim=1).to(rows.dtype)


def _project(
    experts: Any, name: str, rows: Float[Tensor, "expert token inputs"]
) -> Float[Tensor, "expert token outputs"]:
    """Apply each expert's linear layer of this name to its rows."""
    weight = getattr(experts, name)
    outputs = torch.bmm(rows.to(weight.dtype), weight if experts.is_transposed else weight.mT)
    return outputs.add_(getattr(experts, f"{name}_bias")[:, None]) if experts.has_bias else outputs
