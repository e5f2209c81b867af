"""Two ways to take one decoding step for a batch of rows.

`Flexible` lets rows leave at any step and applies edits, so the host takes part in each step.
`Static` keeps every shape and address fixed and all its counters on the device, so that steps
need no synchronisation and can be replayed as a CUDA graph.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cotinterp.engine.decode import graphs
from cotinterp.engine.decode.rows import Row
from cotinterp.engine.forward.cache import Past
from cotinterp.engine.forward.network import Feed, Network
from cotinterp.engine.forward.sites import Site
from cotinterp.progress import count_tokens

Step = tuple[Float[Tensor, "_ vocab"], Float[Tensor, "site batch 1 width"]]
STATIC_BURST = 16
STATIC_ROOM = 512
_STEPS_THAT_REPAY_A_GRAPH = 8


class Flexible:
    burst = 1

    def __init__(
        self, network: Network, pasts: dict[Row, Past], sites: Sequence[Site], room: int
    ) -> None:
        self.network, self.rows, self.sites, self.room = network, list(pasts), sites, room
        self.batch = network.batch(list(pasts.values()), room)

    def step(self, tokens: Int[Tensor, " batch"], read: bool) -> Step:
        feeds = [Feed([row.ids[row.fed]], row.placements, [0] * read) for row in self.rows]
        self.room -= 1
        return self.network.forward(self.batch, feeds, self.sites)

    def release(self, done: Sequence[bool]) -> None:
        self.rows = [self.rows[index] for index in self.batch.drop(done)]


class Static:
    """Rows that are done stay in the batch, idle, until the decoder builds a smaller one."""

    def __init__(
        self, network: Network, pasts: dict[Any, Past], sites: Sequence[Site], room: int
    ) -> None:
        self.network, self.rows, self.sites = network, list(pasts), sites
        self.burst, self.room = STATIC_BURST, min(room, STATIC_ROOM)
        self.batch = network.batch(list(pasts.values()), self.room, static=True)
        self.positions, self.mask = (t.to(network.device) for t in self.batch.layout(self.room))
        self.tokens = torch.zeros_like(self.positions)
        self.graphed = network.cuda_graphs and not graphs.runs_foreign_code(network.module)
        self.graphed &= self.room >= _STEPS_THAT_REPAY_A_GRAPH
        self._steps = 0
        self._replay: Callable[[], Step] | None = None

    def step(self, tokens: Int[Tensor, " batch"], read: bool) -> Step:
        self.tokens.copy_(tokens[:, None])
        logits, captured = self._replay() if self._replay else self._unrecorded()
        self._steps += 1
        count_tokens(len(self.rows))
        self.batch.count_step()
        self.room -= 1
        return logits, captured.clone()

    def release(self, done: Sequence[bool]) -> None:
        pass

    def _run(self) -> Step:
        output = self.network.run(self.batch, self.tokens, self.positions, self.mask, self.sites)
        self.batch.column.add_(1)
        self.positions.add_(1)
        if self.network.context:  # an idle row must not run off a table of positions
            self.positions.clamp_(max=self.network.context - 1)
        return output

    def _unrecorded(self) -> Step:
        """The first step allocates the cache and warms up. The second shows if a graph is safe."""
        if self._steps != 1 or not self.graphed:
            return self._run()
        with graphs.HostWatch() as watch:
            output = self._run()
        try:
            self._replay = None if watch.found else graphs.record(self._run, self.network.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.network.cuda_graphs = False
            warnings.warn(f"Decoding goes on without CUDA graphs: {error}", stacklevel=1)
        return output


def suits_static(network: Network) -> bool:
    """On a CPU nothing is gained, and attending over unused room costs time."""
    single = len({parameter.device for parameter in network.module.parameters()}) == 1
    masked = network.config._attn_implementation in ("sdpa", "eager")
    return network.device.type == "cuda" and single and masked and network.thoughts.token is None
