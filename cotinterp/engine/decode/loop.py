"""The decode loop. It needs nothing heavier than torch and transformers.

Waiting rows are prefilled through one prefix tree and join the batch. A round then steps that
batch in bursts, within which tokens stay on the device. The round ends when enough rows have
finished to let others in. If memory runs out, the rows go back to waiting with all that they
have written, and the batch is halved.

Most traces end long before their limit, so a batch is sized for what its rows hold now and not
for that limit. If they outgrow the cache's budget, some of them wait until the others are done.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cotinterp.engine import memory
from cotinterp.engine.decode import stepping
from cotinterp.engine.decode.rows import Row, Stops
from cotinterp.engine.decode.sampling import Sampling, draw_seed
from cotinterp.engine.decode.stepping import DynamicStepper, StaticStepper
from cotinterp.engine.forward.cache import Past
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.tree import Node, Tree
from cotinterp.engine.ids import shared_length
from cotinterp.engine.sites import Site
from cotinterp.errors import InputError

_NOT_FINITE = -1
HORIZON = 384
"""A row joins a batch only if all then have room for so many more tokens."""
Stepper = DynamicStepper | StaticStepper


class _Transfer:
    """A copy of captures off a GPU, on a separate stream, while the GPU goes on decoding."""

    def __init__(self, tensor: Float[Tensor, "..."]) -> None:
        self._source = tensor  # held, so that its memory is not reused while it is being read
        self._done = None
        if tensor.is_cuda and tensor.numel():
            stream = torch.cuda.Stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            self._pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            with torch.cuda.stream(stream):
                self._pinned.copy_(tensor, non_blocking=True)
            self._done = stream.record_event()

    def result(self) -> Float[Tensor, "..."]:
        """Wait, and return the tensor in ordinary memory: pinned memory is too scarce to keep."""
        if self._done is None:
            return self._source.cpu()
        self._done.synchronize()
        return torch.empty(self._pinned.shape, dtype=self._pinned.dtype).copy_(self._pinned)


@dataclass(frozen=True)
class _Burst:
    """Captures on their way to the host, with how many of the steps each row took."""

    transfer: _Transfer
    counts: dict[Row, int]
    finished: list[Row]


class Decoder:
    """Writes rows to their ends, in batches.

    `finish` is called with each row as soon as it and its activations are complete. `watched` is
    the site that rows are shown token by token, which makes the host wait for it. `report` is
    called after every burst of steps, when each row's ids are up to date.
    """

    def __init__(
        self,
        network: Network,
        sites: Sequence[Site],
        sampling: Sampling,
        stops: Stops,
        finish: Callable[[Row], None],
        watched: Site | None,
        report: Callable[[], None],
    ) -> None:
        self.report = report
        self.budget: int | None = None
        """The most positions that a batch's cache may hold, unless its size was given."""
        self.stem = 0
        """The length of the prefix that all rows share, and that the cache holds once."""
        self.watched = None if watched is None else sites.index(watched)
        self.network, self.sites, self.sampling = network, sites, sampling
        self.stops, self.finish = stops, finish
        self.tree = Tree(network, sites)
        self.waiting: deque[Row] = deque()
        self.active: list[Row] = []
        self.pasts: dict[Row, Past] = {}
        self.ends: dict[Row, Node] = {}
        """For a row that is not yet prefilled, the node of the tree at which its ids end."""
        self.in_flight: deque[_Burst] = deque()

    def batch_size(self, rows: Sequence[Row], captures: Captures) -> int:
        """Return as many rows as there is memory for, and give the cache a budget from now on."""
        network, new = self.network, self.stops.max_new_tokens
        ids = [row.prompt.ids for row in rows]
        prompt = max(map(len, ids))
        captured = captures.expected_bytes(prompt, new, network.vector_bytes)
        self.stem = shared_length(min(ids), max(ids)) if network.shares_stems else 0
        self.budget = network.cache_budget()
        positions = prompt - self.stem + min(new, HORIZON)
        return memory.batch_rows(len(rows), positions, captured, self.budget, network.device)

    def run(self, rows: Sequence[Row], capacity: int) -> None:
        """Write these rows, `capacity` at a time. Sorting them puts shared prefixes together."""
        capacity = capacity if self.network.paths.batches else 1
        self.waiting.extend(sorted(rows, key=lambda row: row.prompt.ids))
        for row in self.waiting:
            self.ends[row] = self.tree.add(
                row.ids[:],
                placements=row.placements,
                recording=row.recording if self.sites else None,
                readers={} if row.stop_reason else {row.fed - 1: partial(self._begin, row)},
                keep=True,
            )
        with self.network.running(max(map(self._left, rows)) + 1, len(rows)):
            while self.waiting or self.active:
                self._deliver()
                try:
                    self._admit(capacity)
                    self._round()
                except torch.OutOfMemoryError as error:
                    capacity = self._retreat(str(error).splitlines()[0])
        self._deliver()  # the last traces take the memory that packed weights have just given up

    def _begin(self, row: Row, logits: Float[Tensor, " vocab"]) -> None:
        """Choose a row's first token, from the logits that end its prefill."""
        if len(row.ids) == row.fed:  # a pass that ran out of memory is read again
            if (allowed := row.prompt.first_ids) and len(row.ids) == row.start:
                others = torch.ones_like(logits, dtype=torch.bool)
                others[list(allowed)] = False
                logits = logits.masked_fill(others, -torch.inf)
            row.append(int(self._choose(logits[None], [row], ahead=0)))

    def _admit(self, capacity: int) -> None:
        """Set rows aside if the batch has outgrown its budget, and prefill those that can join."""
        while len(self.active) > 1 and not self._fit(self.active, HORIZON // 8):
            self._set_aside([self.active.pop()])
        while self.waiting and len(self.active) < capacity and self._next_fits():
            self.active.append(self.waiting.popleft())
        joining = [row for row in self.active if row in self.ends]
        self.tree.run(self.ends[row] for row in joining)
        self.pasts |= {row: self.tree.take(self.ends.pop(row)) for row in joining}
        for row in [row for row in joining if self._done(row)]:
            self.active.remove(row)
            del self.pasts[row]
            self.finish(row)

    def _room(self, rows: Sequence[Row]) -> int:
        """Return how many steps these rows can take together. Each is padded to the longest."""
        most = max(map(self._left, rows))
        if self.budget is None or len(rows) == 1:
            return most
        return min(most, self.budget // len(rows) - max(row.fed for row in rows) + self.stem)

    def _fit(self, rows: Sequence[Row], steps: int) -> bool:
        """Whether these rows have room for so many steps, or for all that they still need."""
        return self._room(rows) >= min(steps, max(map(self._left, rows)))

    def _next_fits(self) -> bool:
        return self._fit([*self.active, self.waiting[0]], HORIZON)

    def _set_aside(self, rows: Sequence[Row]) -> None:
        """Drop these rows' cache. They are prefilled again when their turn comes."""
        for row in rows:
            self.pasts.pop(row, None)
            if row in self.ends and self.ends[row].finished:
                self.tree.take(self.ends.pop(row))
            if row not in self.ends:
                ids = row.ids[: row.fed]
                self.ends[row] = self.tree.add(ids, placements=row.placements, keep=True)
        self.waiting.extendleft(reversed(rows))

    def _retreat(self, cause: str) -> int:
        """Set the whole batch aside, after memory has run out. Return the new capacity."""
        if len(self.active) <= 1:
            raise InputError(f"The device's memory does not hold even one trace: {cause}")
        self._set_aside(self.active)
        capacity = len(self.active) // 2
        self.active = []
        return capacity

    def _round(self) -> None:
        """Step the batch until half of its rows are done, or a quarter if others can join."""
        if not self.active:
            return
        unedited = not any(row.edited_while_writing for row in self.active)
        allowed = self.network.paths.fixed_shapes and stepping.suits_static(self.network)
        kind = StaticStepper if unedited and allowed else DynamicStepper
        stepper = kind(self.network, self.pasts, self.sites, self._room(self.active))
        self.pasts = {}
        began = len(self.active)
        while self.active and stepper.room:
            self._burst(stepper)
            self.report()
            refill = 4 * len(self.active) <= 3 * began and self.waiting and self._next_fits()
            if refill or 2 * len(self.active) <= began:
                break
        places = {row: index for index, row in enumerate(stepper.rows)}
        self.pasts = {row: stepper.batch.snapshot(places[row]) for row in self.active}

    def _burst(self, stepper: Stepper) -> None:
        """Take some steps with the tokens on the device, and then hand them to their rows."""
        rows, chosen, captures = stepper.rows, [], []
        tokens = torch.tensor([row.ids[-1] for row in rows], device=self.network.device)
        read = not all(row.stop_reason for row in rows)
        for ahead in range(min(stepper.burst, stepper.room, max(map(self._left, self.active)))):
            logits, captured = stepper.step(tokens, read)
            if read:
                tokens = self._choose(logits, rows, ahead)
            broken = ~logits.amax(dim=-1).isfinite()
            chosen.append(tokens.masked_fill(broken, _NOT_FINITE) if read else tokens)
            captures.append(captured)
        transfer = _Transfer(torch.cat(captures, dim=2) if len(captures) > 1 else captures[0])
        self._deliver()  # the last burst's captures, while the device works on this one
        written = torch.stack(chosen, dim=1).tolist()
        seen = None if self.watched is None else transfer.result()[self.watched]
        counts = {
            row: self._accept(row, written[index], None if seen is None else seen[index])
            for index, row in enumerate(rows)
        }
        finished = [row for row in self.active if self._done(row)]
        self.in_flight.append(_Burst(transfer, counts, finished))
        if finished:
            self.active = [row for row in self.active if not self._done(row)]
            stepper.release([self._done(row) for row in rows])

    def _choose(
        self, logits: Float[Tensor, "batch vocab"], rows: Sequence[Row], ahead: int
    ) -> Int[Tensor, " batch"]:
        """Draw each row's token, for the position `ahead` of those that it has taken."""
        return self.sampling.choose(logits, (draw_seed(r.key, len(r.ids) + ahead) for r in rows))

    def _accept(
        self, row: Row, tokens: Sequence[int], seen: Float[Tensor, "step width"] | None
    ) -> int:
        """Append tokens until the row stops. Return how many of the steps it took."""
        for step, token in enumerate(tokens):
            if seen is not None:
                row.watch(seen[step])
            if row.stop_reason:
                break
            if token == _NOT_FINITE:
                raise self.network.not_finite()
            row.append(token)
        count = min(len(tokens), len(row.ids) - row.fed)
        row.fed += count
        return count

    def _deliver(self) -> None:
        """Hand earlier bursts' captures to their rows, and finish the rows that are done."""
        while self.in_flight:
            burst = self.in_flight.popleft()
            block = burst.transfer.result()
            for index, (row, count) in enumerate(burst.counts.items()):
                if self.sites and count:
                    row.record(block[:, index, :count])
            for row in burst.finished:
                self.finish(row)

    def _left(self, row: Row) -> int:
        """Return the most steps that a row may still need. Its last token runs only for capture."""
        end = len(row.ids) if row.stop_reason else row.turn_start + self.stops.max_new_tokens
        return end - row.fed - (not self.sites)

    def _done(self, row: Row) -> bool:
        return row.stop_reason is not None and self._left(row) <= 0
