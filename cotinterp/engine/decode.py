"""The decode loop. It needs nothing heavier than torch and transformers.

Prompts are prefilled through one prefix tree, a batch at a time. Each step then samples a token
for every row, runs it and records its activations; rows that have ended leave the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.cache import Batch
from cotinterp.engine.network import Feed, Network
from cotinterp.engine.rows import Row, Stops
from cotinterp.engine.sampling import Sampling, random_stream
from cotinterp.engine.sites import Site
from cotinterp.engine.tree import Node, Tree
from cotinterp.traces.trace import Trace

MOST_ROWS = 64
_STEPS_ON_DEVICE = 32
_STEPS_BETWEEN_SETTLING = 256


def generate(
    network: Network,
    rows: Sequence[Row],
    sites: Sequence[Site],
    sampling: Sampling,
    seed: int,
    stops: Stops,
    batch_size: int | None,
    progress: Callable[[int], object],
) -> list[Trace]:
    """Write every row to its end. `progress` is told how many rows each step finished."""
    tree = Tree(network, sites)
    first_logits: dict[Row, Tensor] = {}
    ends = {
        row: tree.add(
            row.opening.ids,
            placements=row.placements,
            recording=row.recording if sites else None,
            readers={row.start - 1: partial(first_logits.__setitem__, row)},
            keep=True,
        )
        for row in rows
    }
    last_user = {node: row for row, node in ends.items()}
    traces: dict[Row, Trace] = {}
    with network.running(passes=stops.max_new_tokens if len(rows) >= 4 else 0):
        for group in _batches(rows, stops.max_new_tokens, batch_size, network.cache_budget()):
            tree.run(ends[row] for row in group)
            batch = _start(network, [ends[row] for row in group], stops.max_new_tokens)
            for row in group:
                if last_user[ends[row]] is row:
                    ends[row].past = None
            logits = torch.stack([first_logits.pop(row) for row in group])
            for finished in _decode(network, batch, group, logits, sites, sampling, seed, stops):
                traces.update((row, row.trace()) for row in finished)
                progress(len(finished))
    return [traces[row] for row in rows]


def _batches(
    rows: Sequence[Row], new: int, batch_size: int | None, budget: int
) -> Iterator[list[Row]]:
    """Equal batches in the order of the prompts' ids, which puts shared prefixes together."""
    ordered = sorted(rows, key=lambda row: row.opening.ids)
    if batch_size is None:
        most = max(1, min(MOST_ROWS, budget // (max(row.start for row in rows) + new)))
        batch_size = -(-len(rows) // -(-len(rows) // most))
    for start in range(0, len(rows), batch_size):
        yield ordered[start : start + batch_size]


def _start(network: Network, ends: Sequence[Node], room: int) -> Batch:
    return network.batch([node.past for node in ends if node.past is not None], room)


def _decode(
    network: Network,
    batch: Batch,
    rows: list[Row],
    logits: Float[Tensor, "batch vocab"],
    sites: Sequence[Site],
    sampling: Sampling,
    seed: int,
    stops: Stops,
) -> Iterator[list[Row]]:
    """Yields rows as they finish. A row's last token is run only if it is to be captured."""
    streams = {row: random_stream(seed, row.opening.ids, row.sample, logits.device) for row in rows}
    held: list[Tensor] = []

    def step() -> Float[Tensor, "read vocab"]:
        feeds = [Feed(r.ids[-1:], r.placements, () if r.stop_reason else (0,)) for r in rows]
        logits, captured = network.forward(batch, feeds, sites)
        held.extend([captured] if sites else [])
        return logits

    for count in range(1, stops.max_new_tokens + 1):
        chosen = sampling.choose(logits, [streams[row] for row in rows])
        for row, token in zip(rows, chosen.tolist(), strict=True):
            row.append(token, stops)
        finished = [row for row in rows if row.stop_reason]
        if sites:
            logits = step()
            if finished or count % _STEPS_ON_DEVICE == 0:
                _hand_over(held, rows)
        if finished:
            yield finished
            reading = {row: i for i, row in enumerate(r for r in rows if not r.stop_reason)}
            rows = [rows[index] for index in batch.drop([bool(row.stop_reason) for row in rows])]
            if not rows:
                return
            logits = logits[[reading[row] for row in rows]]
        if not sites:
            logits = step()
        elif count % _STEPS_BETWEEN_SETTLING == 0:
            for row in rows:
                row.settle()


def _hand_over(held: list[Float[Tensor, "site batch 1 width"]], rows: Sequence[Row]) -> None:
    block = torch.cat(held, dim=2).cpu()
    held.clear()
    for index, row in enumerate(rows):
        row.recording.add(block[:, index])
