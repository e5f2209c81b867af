"""A prefix tree of token sequences, run so that nothing is computed twice.

Prefill, replay, answer readout and the route split all add their sequences to a tree and run it.
Two sequences share a node while their ids and their edits agree. Nodes whose parents are done
run together, grouped by length, and long nodes run in chunks.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.cache import Past
from cotinterp.engine.capture import Recording
from cotinterp.engine.edits import Placement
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

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def finished(self) -> bool:
        return self.done == len(self.ids)

    def split(self, count: int) -> "Node":
        """Move the first `count` tokens to a new parent. This node still ends where it did."""
        assert self.parent is not None
        head = Node(self.parent, self.start, self.ids[:count], self.keys[:count], self.placements)
        head.recordings, head.past = list(self.recordings), self.past
        head.readers = {p: self.readers.pop(p) for p in list(self.readers) if p < head.stop}
        self.parent.children[head.keys[0]] = head
        self.parent, self.start, self.past = head, head.stop, None
        self.ids, self.keys = self.ids[count:], self.keys[count:]
        head.children[self.keys[0]] = self
        return head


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
            if recording is not None:
                node.recordings.append(recording)
            for position, reader in (readers or {}).items():
                if node.start <= position < node.stop:
                    node.readers.setdefault(position, []).append(reader)
        node.keep += keep
        return node

    def run(self, ends: Iterable[Node], skip_mlps: bool = False) -> None:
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
            for group in self._groups(ready):
                self._attempt(group, skip_mlps)
            ready = [
                following
                for node in ready
                for following in (node.children.values() if node.finished else [node])
                if following in wanted
            ]

    def take(self, node: Node) -> Past:
        """The past of a kept node that has run. The tree lets go of it after the last caller."""
        past = node.past
        assert past is not None and node.finished
        node.keep -= 1
        node.past = past if node.keep else None
        return past

    def _attempt(self, nodes: Sequence[Node], skip_mlps: bool) -> None:
        """If memory runs out, halve the size of passes. The nodes stay ready, and run again."""
        try:
            self._advance(nodes, skip_mlps)
        except torch.OutOfMemoryError:
            tokens = len(nodes) * self._count(nodes[0])
            if tokens == 1:
                raise
            self.pass_tokens = tokens // 2
            self.chunk = min(self.chunk, self.pass_tokens)

    def _count(self, node: Node) -> int:
        return min(len(node.ids) - node.done, self.chunk)

    def _groups(self, nodes: Sequence[Node]) -> Iterator[list[Node]]:
        group: list[Node] = []
        width = padding = longest = 0
        for node in sorted(nodes, key=self._count, reverse=True):
            count, rows = self._count(node), len(group) + 1
            padding, longest = padding + width - count, max(longest, node.start + node.done + count)
            if group and (
                padding > self.pass_padding
                or rows * width > self.pass_tokens
                or rows * longest > self.pass_past
            ):
                yield group
                group = []
            if not group:
                width, padding, longest = count, 0, node.start + node.done + count
            group.append(node)
        yield group

    def _advance(self, nodes: Sequence[Node], skip_mlps: bool) -> None:
        feeds, readers = [], []
        for node in nodes:
            first, ids = node.start + node.done, node.ids[node.done : node.done + self.chunk]
            read = [index for index in range(len(ids)) if first + index in node.readers]
            readers += [node.readers[first + index] for index in read]
            feeds.append(Feed(ids, node.placements, read))
        batch = self.network.batch([node.past for node in nodes if node.past is not None])
        sites = self.sites if any(node.recordings for node in nodes) else ()
        logits, captured = self.network.forward(batch, feeds, sites, skip_mlps)
        if not logits.amax(dim=-1).isfinite().all():
            raise self.network.not_finite()
        pasts = [
            batch.past(row, len(feed.ids))
            if node.keep or node.children or node.done + len(feed.ids) < len(node.ids)
            else None
            for row, (node, feed) in enumerate(zip(nodes, feeds, strict=True))
        ]
        for row_logits, row_readers in zip(logits, readers, strict=True):
            for reader in row_readers:
                reader(row_logits)
        captured = captured.cpu()
        for row, (node, feed) in enumerate(zip(nodes, feeds, strict=True)):
            for recording in node.recordings:
                recording.add(captured[:, row, : len(feed.ids)])
            node.done += len(feed.ids)
            node.past = pasts[row]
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
