"""A prefix tree of token sequences, run so that nothing is computed twice.

Prefill, replay, answer readout and the route split all add their sequences to a tree and run it.
Two sequences share a node while their ids and their edits agree. Nodes whose parents are done
run together, grouped by length, and long nodes run in chunks. A trunk, a sequence with many
branches along it, runs on past them in one pass.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.cache import Past
from cotinterp.engine.capture import Recording
from cotinterp.engine.edits import Knockout, Placement
from cotinterp.engine.layout import NO_SKIP, Skip
from cotinterp.engine.network import Feed, Network
from cotinterp.engine.sites import Site

Reader = Callable[[Float[Tensor, " vocab"]], None]
"""It may be called again with the same position's logits, after memory has run out."""
CHUNK = 512


@dataclass(eq=False)
class Node:
    """A run of tokens that begins at position `start`."""

    parent: "Node | None" = None
    start: int = 0
    ids: Sequence[int] = ()
    keys: Sequence[Hashable] = ()
    """Each id, with the edits that act on it."""
    placements: Sequence[Placement] = ()
    recordings: list[Recording] = field(default_factory=list)
    readers: dict[int, list[Reader]] = field(default_factory=dict)
    children: "dict[Hashable, Node]" = field(default_factory=dict)
    done: int = 0
    past: Past | None = None
    """Everything before the first token not yet run. Dropped when done, unless it is kept."""
    keep: int = 0
    """How many callers will go on from it."""
    trunk: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def left(self) -> int:
        return len(self.ids) - self.done

    @property
    def finished(self) -> bool:
        return not self.left

    def split(self, count: int) -> "Node":
        """Move the first `count` tokens to a new parent. This node still ends where it did."""
        assert self.parent is not None
        head = Node(self.parent, self.start, self.ids[:count], self.keys[:count], self.placements)
        head.recordings, head.past, head.trunk = list(self.recordings), self.past, self.trunk
        head.readers = {p: self.readers.pop(p) for p in list(self.readers) if p < head.stop}
        self.parent.children[head.keys[0]] = head
        self.parent, self.start, self.past = head, head.stop, None
        self.ids, self.keys = self.ids[count:], self.keys[count:]
        head.children[self.keys[0]] = self
        return head


@dataclass(frozen=True)
class _Stretch:
    """One row of a pass: `count` tokens of a node, or all that is left of several on a trunk."""

    nodes: Sequence[Node]
    count: int

    @property
    def start(self) -> int:
        return self.nodes[0].start + self.nodes[0].done

    @property
    def parts(self) -> list[tuple[Node, range]]:
        """Each node, with its columns in the pass."""
        stops = [min(node.stop - self.start, self.count) for node in self.nodes]
        return list(zip(self.nodes, map(range, [0, *stops], stops), strict=False))

    def feed(self) -> tuple[Feed, list[list[Reader]]]:
        ids = [t for node, part in self.parts for t in node.ids[node.done : node.done + len(part)]]
        readers = {
            column: node.readers[self.start + column]
            for node, part in self.parts
            for column in (part if node.readers else ())
            if self.start + column in node.readers
        }
        return Feed(ids, self.nodes[0].placements, list(readers)), list(readers.values())


class Tree:
    """`sites` are captured for the recordings that sequences bring."""

    def __init__(self, network: Network, sites: Sequence[Site] = (), chunk: int = CHUNK) -> None:
        self.network, self.sites = network, sites
        self.root = Node(past=Past(), keep=1)
        on_cpu = network.device.type == "cpu"
        self.full_sizes = (chunk, max(chunk, 1024 if on_cpu else 2048))
        self.chunk, self.pass_tokens = self.full_sizes
        self.pass_past = network.cache_budget() * (1 if on_cpu else 4)
        # Padding is worth it up to the fixed cost of another pass, counted in tokens.
        self.pass_padding = 0 if network.recurrent else 40 if on_cpu else 512

    def add(
        self,
        ids: Sequence[int],
        after: Node | None = None,
        *,
        placements: Sequence[Placement] = (),
        recording: Recording | None = None,
        readers: Mapping[int, Reader] | None = None,
        keep: bool = False,
        trunk: bool = False,
    ) -> Node:
        """Add `ids` after a node, and give the node at which they end.

        Readers get the logits at their positions. To go on from a node after it has run, `keep` it.
        """
        node = after or self.root
        origin, keys = node.stop, _keys(ids, node.stop, placements)
        while (taken := node.stop - origin) < len(ids):
            child = node.children.get(keys[taken])
            if child is None or child.done:  # a node that has run cannot be split or read again
                child = Node(node, node.stop, ids[taken:], keys[taken:], placements)
                child.past = node.past if node.finished else None
                node.children[keys[taken]] = child
            elif (shared := shared_length(child.keys, keys, taken)) < len(child.keys):
                child = child.split(shared)
            node = child
            node.trunk |= trunk
            if recording is not None:
                node.recordings.append(recording)
            for position, reader in (readers or {}).items():
                if node.start <= position < node.stop:
                    node.readers.setdefault(position, []).append(reader)
        node.keep += keep
        return node

    def run(self, ends: Iterable[Node], skip: Skip = NO_SKIP) -> None:
        """Run these nodes and whatever leads to them."""
        self.chunk, self.pass_tokens = self.full_sizes  # memory may have been freed since
        wanted: dict[Node, None] = {}
        for end in ends:
            node: Node | None = end
            while node is not None and not node.finished and node not in wanted:
                wanted[node] = None
                node = node.parent
        ready = [node for node in wanted if node.past is not None]
        while ready:
            stretches = [self._stretch(node, wanted) for node in ready]
            for group in self._groups(stretches):
                self._attempt(group, skip)
            ready = [
                following
                for stretch in stretches
                for node in stretch.nodes
                for following in (node.children.values() if node.finished else [node])
                if following in wanted and not following.finished and following.past is not None
            ]

    def take(self, node: Node) -> Past:
        """The past of a kept node that has run. The tree lets go of it after the last caller."""
        past = node.past
        assert past is not None and node.finished
        node.keep -= 1
        node.past = past if node.keep else None
        return past

    def _stretch(self, node: Node, wanted: Container[Node]) -> _Stretch:
        """A recurrent layer keeps only its last state, so there a pass must end at each branch."""
        thoughts = self.network.thoughts
        nodes, count = [node], thoughts.in_one_pass(node.ids, node.done)
        while node.left <= count < self.chunk and not self.network.recurrent:
            onward = [c for c in nodes[-1].children.values() if c.trunk and c in wanted]
            if len(onward) != 1 or count + onward[0].left > self.chunk:
                break
            if list(onward[0].placements) != list(node.placements) or thoughts.among(onward[0].ids):
                break
            nodes, count = [*nodes, *onward], count + onward[0].left
        return _Stretch(nodes, min(count, self.chunk))

    def _attempt(self, group: Sequence[_Stretch], skip: Skip) -> None:
        """If memory runs out, halve the size of passes. The nodes stay ready, and run again."""
        try:
            self._advance(group, skip)
        except torch.OutOfMemoryError:
            tokens = len(group) * group[0].count
            if tokens == 1:
                raise
            self.pass_tokens = tokens // 2
            self.chunk = min(self.chunk, self.pass_tokens)

    def _groups(self, stretches: Sequence[_Stretch]) -> Iterator[list[_Stretch]]:
        group: list[_Stretch] = []
        width = padding = longest = 0
        for stretch in sorted(stretches, key=lambda stretch: stretch.count, reverse=True):
            count, rows = stretch.count, len(group) + 1
            padding, longest = padding + width - count, max(longest, stretch.start + count)
            if group and (
                padding > self.pass_padding
                or rows * width > self.pass_tokens
                or rows * longest > self.pass_past
            ):
                yield group
                group = []
            if not group:
                width, padding, longest = count, 0, stretch.start + count
            group.append(stretch)
        yield group

    def _advance(self, group: Sequence[_Stretch], skip: Skip) -> None:
        feeds, readers = zip(*(stretch.feed() for stretch in group), strict=True)
        parts = [(row, *part) for row, stretch in enumerate(group) for part in stretch.parts]
        masked = any(isinstance(p.edit, Knockout) for feed in feeds for p in feed.placements)
        pasts = [past for stretch in group if (past := stretch.nodes[0].past) is not None]
        batch = self.network.batch(pasts, stem=not masked)
        sites = self.sites if any(node.recordings for _, node, _ in parts) else ()
        logits, captured = self.network.forward(batch, feeds, sites, skip)
        if not logits.amax(dim=-1).isfinite().all():
            raise self.network.not_finite()
        after = {
            node: batch.past(row, pasts[row].length, part.stop)
            for row, node, part in parts
            if node.keep or node.children or len(part) < node.left
        }
        for own_logits, own_readers in zip(logits, chain(*readers), strict=True):
            for reader in own_readers:
                reader(own_logits)
        captured = captured.cpu()
        for row, node, part in parts:
            if node.recordings:
                block, shared = captured[:, row, part.start : part.stop], len(node.recordings) > 1
                block = block.contiguous() if shared else block  # it must not hold the whole pass
                for recording in node.recordings:
                    recording.add(block, shared)
            node.done += len(part)
            node.past = after.get(node)
            if node.finished:
                _hand_on(node)


def _hand_on(node: Node) -> None:
    for child in node.children.values():
        child.past = node.past
    if not node.keep:
        node.past = None
    node.recordings, node.placements, node.readers = [], (), {}


def _keys(ids: Sequence[int], start: int, placements: Sequence[Placement]) -> list[Hashable]:
    keys: list[Hashable] = list(ids)
    for placement in placements:
        for position in placement.within(start, start + len(ids))[1]:
            keys[position - start] = (keys[position - start], placement.edit)
    return keys


def shared_length(keys: Sequence[Hashable], others: Sequence[Hashable], offset: int = 0) -> int:
    most = min(len(keys), len(others) - offset)
    return next((i for i in range(most) if keys[i] != others[offset + i]), most)
