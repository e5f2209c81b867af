"""Float32 weights that came from a 16-bit checkpoint, held in 16 bits and multiplied in float32.

Decoding on a CPU waits for the weights to arrive from memory. FBGEMM has a kernel that reads
float16 weights, widens them in registers, and multiplies float32 rows by them with float32 sums.
A bfloat16 weight times a suitable power of two is a float16 number, so nothing is rounded: this is
the float32 product in half the bytes.

The float32 tensor can therefore be let go, and made again bit for bit. `move` does that to a
parameter in place. The first operation that needs its values brings them back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

_CHECKED_AT_ONCE = 1 << 18
_MOST_ROUNDED = 1e-5
"""The share of weights that may be too small for float16: under 2^-31 of the largest one."""
_SMALLEST_NORMAL = 2.0**-14
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "nbytes", "is_meta")),
    *(Tensor.numel, Tensor.size, Tensor.dim, Tensor.is_floating_point, Tensor.element_size),
}


def is_available() -> bool:
    """Whether the kernel can run here. It needs an x86 processor with AVX2."""
    return (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        and hasattr(torch._C, "_storage_Use_Count")
    )


@dataclass(frozen=True)
class HalfWidth:
    """A matrix times `scale`, in FBGEMM's layout. The few weights that it rounds are kept whole."""

    packed: Any
    scale: float
    rounded_at: Int[Tensor, " rounded"]
    rounded: Float[Tensor, " rounded"]

    @staticmethod
    def of(weight: Float[Tensor, "out in"], scratch: Float[Tensor, " _"]) -> "HalfWidth | None":
        """Return the weights in 16 bits, or None if they do not fit. `scratch` must hold them."""
        flat = weight.detach().reshape(-1)
        largest = max(abs(float(end)) for end in flat.aminmax())
        if not 2.0**-60 < largest <= 2.0**15:
            return None
        scale = 2.0 ** (15 - math.ceil(math.log2(largest)))  # the largest lands just below 2^15
        scaled = scratch[: len(flat)]
        rounded_at = [torch.empty(0, dtype=torch.long)]
        for start in range(0, len(flat), _CHECKED_AT_ONCE):  # pieces that stay in the cache
            piece = slice(start, start + _CHECKED_AT_ONCE)
            part = torch.mul(flat[piece], scale, out=scaled[piece])
            error = part.half().float().sub_(part)
            if error.abs_().amax():
                wrong = error.nonzero()[:, 0]
                if part[wrong].abs().amax() >= _SMALLEST_NORMAL:
                    return None
                rounded_at.append(start + wrong)
        where = torch.cat(rounded_at)
        if len(where) > 1 + _MOST_ROUNDED * len(flat):
            return None
        packed = torch.ops.quantized.linear_prepack_fp16(scaled.view(weight.shape), None)
        return HalfWidth(packed, scale, where, flat[where])

    def multiply(
        self, bias: Float[Tensor, " outputs"] | None, rows: Float[Tensor, "*batch inputs"]
    ) -> Float[Tensor, "*batch outputs"]:
        """Return the same as `linear(rows, weight, bias)`."""
        flat = rows.reshape(-1, rows.shape[-1])
        product = torch.ops.quantized.linear_dynamic_fp16(flat, self.packed).mul_(1 / self.scale)
        product = product if bias is None else product.add_(bias)
        return product.view(*rows.shape[:-1], product.shape[-1])

    def widened(self) -> Float[Tensor, "out in"]:
        """Return the float32 weights, exactly as they were."""
        with torch.inference_mode(False), torch.no_grad():
            weight = torch.ops.quantized.linear_unpack_fp16(self.packed)[0].mul_(1 / self.scale)
            weight.view(-1)[self.rounded_at] = self.rounded
        return weight


class _Moved(nn.Parameter):
    """A parameter whose values are in a `HalfWidth`. Any use of them makes it ordinary again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            _restore_all([args, kwargs])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        restore(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        restore(self)
        return self.__reduce_ex__(protocol)


def _restore_all(arguments: Any) -> None:
    """Restore each moved parameter among some nested arguments."""
    if isinstance(arguments, dict):
        arguments = list(arguments.values())
    if isinstance(arguments, list | tuple):
        for item in arguments:
            _restore_all(item)
    elif isinstance(arguments, _Moved):
        restore(arguments)


def can_move(parameter: Float[Tensor, "out in"]) -> bool:
    """Whether nothing else holds its memory, as a bridge, a view or a pending backward does.

    One that was made in inference mode cannot take ordinary values back.
    """
    storage = parameter.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata)  # the parameter, and `storage`
    alone = holders <= 2 and not storage.is_shared()
    return alone and parameter.is_contiguous() and not parameter.is_inference()


def move(
    parameter: Float[Tensor, "out in"], half: HalfWidth, on_restore: Callable[[], object]
) -> None:
    """Free the parameter's float32 memory. It stays the same object, with its gradient."""
    with torch.inference_mode(False):
        placeholder = torch.full((), torch.nan, dtype=torch.float32).expand(parameter.shape)
    vars(parameter)["_moved"] = half, on_restore
    parameter.__class__ = _Moved  # first, so that an interrupt here leaves it able to come back
    with torch._C.DisableTorchFunctionSubclass():
        parameter.data = placeholder


def restore(parameter: Float[Tensor, "out in"]) -> None:
    """Give a moved parameter its float32 values again. Any other is left alone."""
    if not isinstance(parameter, _Moved):
        return
    half, on_restore = vars(parameter)["_moved"]
    weight = half.widened()
    on_restore()
    with torch._C.DisableTorchFunctionSubclass():
        parameter.data = weight
    parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    del vars(parameter)["_moved"]
