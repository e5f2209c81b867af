"""CUDA graphs: recording a step's kernels once, so that each later step is a single launch.

A replay runs no Python. So a step may be recorded only if no hook of the user's expects to be
called, and if it never reads a value back to the host or sends one to the device.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cotinterp.engine.forward.sites import have_foreign_hooks

Outputs = TypeVar("Outputs")
_TALKS_TO_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def runs_foreign_code(module: nn.Module) -> bool:
    """Whether a pass would call a hook of the user's, or a `forward` set on an instance."""
    parts = list(module.modules())
    return have_foreign_hooks(parts) or any("forward" in vars(part) for part in parts)


class HostWatch(TorchDispatchMode):
    """Lists the operations that would need the host's part in a step."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if _needs_the_host(func, args, output):
            self.found.append(str(func))
        return output


def _needs_the_host(func: Any, args: Sequence[Any], output: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # tagged for masks, but harmless with integers
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is torch.ops.aten._grouped_mm.default:  # reads its offsets back on many GPUs
        return True
    if func is torch.ops.aten.lift_fresh.default:  # a tensor made from Python values
        return output.ndim > 0 or output.device.type != "cpu"
    devices = {t.device for t in (*args, output) if isinstance(t, Tensor) and t.ndim}
    return len(devices) > 1 or any(tag in func.tags for tag in _TALKS_TO_THE_HOST)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def record(step: Callable[[], Outputs], device: torch.device) -> Callable[[], Outputs]:
    """Record `step` without running it. Every replay overwrites the same output tensors."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device)):
        outputs = step()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay
