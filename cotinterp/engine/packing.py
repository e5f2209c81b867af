"""Weights laid out in advance, with which a CPU multiplies a few rows about twice as fast.

Packed weights are a second copy, and nothing tells a copy that its original changed. So they
live only as long as one `with` block, and are made only when memory allows.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cotinterp.engine.lean import lean_blocks

Product = Callable[[Float[Tensor, "*batch inputs"]], Float[Tensor, "*batch outputs"]]
Packer = Callable[[nn.Linear], Product]

_FEWEST_WEIGHTS = 1 << 16
_CHECKED_OUTPUTS = 256
_FEW_ROWS = 128


def _with_mkl(layer: nn.Linear) -> Product:
    weight, bias, linear = layer.weight.detach(), layer.bias, torch.ops.mkl._mkl_linear.default
    laid_out = torch.ops.mkl._mkl_reorder_linear_weight(weight, 128)  # as good for 16 rows
    return lambda rows: linear(rows, laid_out, weight, bias, rows.shape[:-1].numel())


def _with_onednn(layer: nn.Linear, copy: bool = True) -> Product:
    weight, bias = layer.weight.detach(), layer.bias
    linear = torch.ops.mkldnn._linear_pointwise.default
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if copy else weight
    return partial(_in_few_sizes, lambda rows: linear(rows, laid_out, bias, "none", [], ""))


def _in_few_sizes(
    product: Product, rows: Float[Tensor, "*batch inputs"]
) -> Float[Tensor, "*batch outputs"]:
    """oneDNN compiles and keeps a kernel for each number of rows, which adds up to gigabytes.

    So many rows are padded to one of eight sizes in each doubling.
    """
    count = rows.shape[:-1].numel()
    if count <= _FEW_ROWS or not (more := -count % (1 << count.bit_length() - 4)):
        return product(rows)
    padded = nn.functional.pad(rows.reshape(count, -1), (0, 0, 0, more))
    return product(padded)[:count].view(*rows.shape[:-1], -1)


def _packer(copy: bool) -> tuple[Packer, range] | None:
    """What suits this processor, and the numbers of rows at which it beats the plain product.

    The plain product is MKL's, which is tuned for Intel's processors alone. On AMD's with AVX-512,
    oneDNN is about twice as fast at any size, even on the weights as they lie.
    """
    if not torch.backends.mkldnn.is_available():
        return None
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    if "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return partial(_with_onednn, copy=copy), range(1, sys.maxsize)
    if not copy:
        return None
    if "Intel" in name and torch.backends.mkl.is_available():
        return _with_mkl, range(3, 1025)
    return _with_onednn, range(3, _FEW_ROWS + 1)


def _is_exact(layer: nn.Linear, product: Product) -> bool:
    """Neither library promises that weights packed for one number of rows suit another."""
    stream = torch.Generator().manual_seed(0)
    some = torch.randint(layer.out_features, (_CHECKED_OUTPUTS,), generator=stream)
    bias = None if layer.bias is None else layer.bias[some]
    for count in (3, 17, 131):
        rows = torch.randn(count, layer.in_features, generator=stream)
        expected = nn.functional.linear(rows, layer.weight[some], bias)
        if not (product(rows)[:, some] - expected).norm() <= 1e-5 * expected.norm():
            return False
    return True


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
    layer: nn.Linear, product: Product, counts: range, rows: Float[Tensor, "*batch inputs"]
) -> Float[Tensor, "*batch outputs"]:
    if torch.is_grad_enabled() or rows.shape[:-1].numel() not in counts:
        return nn.functional.linear(rows, layer.weight, layer.bias)
    return product(rows)


@contextmanager
def packed(module: nn.Module) -> Iterator[None]:
    """Run the module in lean blocks and on packed weights, which must not change meanwhile."""
    with packed_layers(module) as layers, lean_blocks(module) if layers else nullcontext():
        yield


@contextmanager
def packed_layers(module: nn.Module) -> Iterator[list[nn.Linear]]:
    """Gives the layers that suit packing, whether or not the processor and its memory do."""
    layers = [m for m in module.modules() if isinstance(m, nn.Linear) and _packable(m)]
    fits = 2 * sum(layer.weight.nbytes for layer in layers) < psutil.virtual_memory().available
    exact: dict[torch.Size, bool] = {}
    try:
        if suited := _packer(copy=fits):
            pack, counts = suited
            for layer in layers:
                with torch.no_grad():
                    product, shape = pack(layer), layer.weight.shape
                    exact[shape] = exact[shape] if shape in exact else _is_exact(layer, product)
                if exact[shape]:
                    vars(layer)["forward"] = partial(_multiply, layer, product, counts)
        yield layers
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
