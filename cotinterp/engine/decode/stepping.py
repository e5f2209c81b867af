"""Two ways to take one decoding step for a batch of rows.

`DynamicStepper` lets rows leave at any step and applies edits, so the host takes part in each step.
`StaticStepper` keeps every shape and address fixed and all its counters on the device, so that
steps need no synchronisation and can be replayed as a CUDA graph. A replay runs no Python. So a
step may be recorded only if no hook of the user's expects to be called, and if it never reads a
value back to the host or sends one to the device.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cotinterp.engine.decode.rows import Row
from cotinterp.engine.forward.cache import Past
from cotinterp.engine.forward.network import Feed, Network
from cotinterp.engine.sites import Site, have_foreign_hooks
from cotinterp.progress import count_tokens

Step = tuple[Float[Tensor, "_ vocab"], Float[Tensor, "site batch 1 width"]]
STATIC_BURST = 16
STATIC_ROOM = 512
_STEPS_THAT_REPAY_A_GRAPH = 8
_TALKS_TO_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class DynamicStepper:
    """Steps a batch from which rows leave as soon as they are done."""

    burst = 1

    def __init__(
        self, network: Network, pasts: dict[Row, Past], sites: Sequence[Site], room: int
    ) -> None:
        self.network, self.rows, self.sites, self.room = network, list(pasts), sites, room
        self.batch = network.batch(list(pasts.values()), room)

    def step(self, tokens: Int[Tensor, " batch"], read: bool) -> Step:
        """Run each row's next id, which is read on the host. Return any logits, and the sites."""
        columns = [0] if read else []
        feeds = [Feed([row.ids[row.fed]], row.placements, columns) for row in self.rows]
        self.room -= 1
        return self.network.forward(self.batch, feeds, self.sites)

    def release(self, done: Sequence[bool]) -> None:
        """Remove the rows that are done."""
        self.rows = [self.rows[index] for index in self.batch.drop(done)]


class StaticStepper:
    """Steps a batch of fixed shape. Rows that are done stay, idle, until a smaller one is built."""

    def __init__(
        self, network: Network, pasts: dict[Any, Past], sites: Sequence[Site], room: int
    ) -> None:
        self.network, self.rows, self.sites = network, list(pasts), sites
        self.burst, self.room = STATIC_BURST, min(room, STATIC_ROOM)
        self.batch = network.batch(list(pasts.values()), self.room, static=True)
        self.positions, self.mask = (t.to(network.device) for t in self.batch.layout(self.room))
        self.tokens = torch.zeros_like(self.positions)
        self.graphed = network.cuda_graphs and not runs_foreign_code(network.module)
        self.graphed &= self.room >= _STEPS_THAT_REPAY_A_GRAPH
        self._steps = 0
        self._replay: Callable[[], Step] | None = None

    def step(self, tokens: Int[Tensor, " batch"], read: bool) -> Step:
        """Run these tokens. Return the logits, and the sites."""
        self.tokens.copy_(tokens[:, None])
        logits, captured = self._replay() if self._replay else self._unrecorded()
        self._steps += 1
        count_tokens(len(self.rows))
        self.batch.count_step()
        self.room -= 1
        return logits, captured.clone()

    def release(self, done: Sequence[bool]) -> None:
        """Do nothing, since the batch keeps its shape."""
        pass

    def _run(self) -> Step:
        """Take a step, and advance the counters on the device. This is what a graph records."""
        inputs = self.tokens, self.positions, self.mask
        output = self.network.run(self.batch, *inputs, self.sites, writes={})
        self.batch.column.add_(1)
        self.positions.add_(1)
        if self.network.context:  # an idle row must not run off a table of positions
            self.positions.clamp_(max=self.network.context - 1)
        return output

    def _unrecorded(self) -> Step:
        """Take a step with no graph. The first warms up, and the second shows if one is safe."""
        if self._steps != 1 or not self.graphed:
            return self._run()
        with HostWatch() as watch:
            output = self._run()
        try:
            self._replay = (
                None if watch.operations else record_graph(self._run, self.network.device)
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.network.cuda_graphs = False
            warnings.warn(f"Decoding goes on without CUDA graphs: {error}", stacklevel=1)
        return output


def suits_static(network: Network) -> bool:
    """Whether fixed shapes pay. On a CPU they do not: attending over unused room costs time."""
    single = len({parameter.device for parameter in network.module.parameters()}) == 1
    masked = network.config._attn_implementation in ("sdpa", "eager")
    return network.device.type == "cuda" and single and masked and network.thoughts.token is None


def runs_foreign_code(module: nn.Module) -> bool:
    """Whether a pass would call a hook of the user's, or a `forward` set on an instance."""
    parts = list(module.modules())
    return have_foreign_hooks(parts) or any("forward" in vars(part) for part in parts)


class HostWatch(TorchDispatchMode):
    """Lists the operations that would need the host's part in a step."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if _needs_the_host(func, args, output):
            self.operations.append(str(func))
        return output


def _needs_the_host(func: Any, args: Sequence[Any], output: Any) -> bool:
    """Whether an operation reads a value back from the device, or sends one there."""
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
    """Return the one stream for all recordings: cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def record_graph(step: Callable[[], Step], device: torch.device) -> Callable[[], Step]:
    """Record `step` without running it. Every replay overwrites the same output tensors."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device)):
        outputs = step()

    def replay() -> Step:
        graph.replay()
        return outputs

    return replay
