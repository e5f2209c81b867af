"""Weights laid out for oneDNN, which multiplies a few rows on a CPU much faster that way.

Packed weights are a second copy, and nothing tells a copy that its original changed. So they
live only as long as one `with` block, and are made only when memory allows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn

_FEWEST_WEIGHTS = 1 << 16
_PACKED_ROWS = range(4, 257)  # outside these, the plain product is as fast or faster


def _packable(layer: nn.Module) -> bool:
    """Quantized layers are subclasses, and dispatched or packed ones have their own `forward`."""
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and type(layer.weight) is nn.Parameter
        and (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
        and layer.weight.numel() >= _FEWEST_WEIGHTS
    )


def _multiply(
    layer: nn.Linear, weight: Tensor, rows: Float[Tensor, "*batch inputs"]
) -> Float[Tensor, "*batch outputs"]:
    if torch.is_grad_enabled() or rows.shape[:-1].numel() not in _PACKED_ROWS:
        return nn.functional.linear(rows, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(rows, weight, layer.bias, "none", [], "")


@contextmanager
def packed(module: nn.Module) -> Iterator[None]:
    """Run the module's linear layers on packed weights, which must not change meanwhile."""
    layers = [m for m in module.modules() if isinstance(m, nn.Linear) and _packable(m)]
    size = sum(layer.weight.nbytes for layer in layers)
    if not torch.backends.mkldnn.is_available() or 2 * size > psutil.virtual_memory().available:
        layers = []
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
            vars(layer)["forward"] = partial(_multiply, layer, weight)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
