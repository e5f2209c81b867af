"""A prefix tree of token sequences, run so that nothing is computed twice.

Prefill, replay, answer readout and the route split all add their sequences to a tree and run it.
Two sequences share a node while their ids and their edits agree. Nodes whose parents are done
run together, grouped by length, and long nodes run in chunks. A trunk, a sequence with many
branches along it, runs on past them in one pass.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import torch

from cotinterp.engine.edits import Knockout, Placement
from cotinterp.engine.forward.cache import Past
from cotinterp.engine.forward.capture import Recording
from cotinterp.engine.forward.layout import NO_SKIP, Skip
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.nodes import Node, Reader, Stretch, keys_of, shared_length
from cotinterp.engine.forward.sites import Site

CHUNK = 512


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
        origin, keys = node.stop, keys_of(ids, node.stop, placements)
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

    def _stretch(self, node: Node, wanted: Container[Node]) -> Stretch:
        """A recurrent layer keeps only its last state, so there a pass must end at each branch."""
        thoughts = self.network.thoughts
        nodes, count = [node], thoughts.in_one_pass(node.ids, node.done)
        if not self.network.paths.chunks:
            return Stretch(nodes, 1 if node.start + node.done else min(count, self.chunk))
        while node.left <= count < self.chunk and not self.network.recurrent:
            onward = [c for c in nodes[-1].children.values() if c.trunk and c in wanted]
            if len(onward) != 1 or count + onward[0].left > self.chunk:
                break
            if list(onward[0].placements) != list(node.placements) or thoughts.among(onward[0].ids):
                break
            nodes, count = [*nodes, *onward], count + onward[0].left
        return Stretch(nodes, min(count, self.chunk))

    def _attempt(self, group: Sequence[Stretch], skip: Skip) -> None:
        """If memory runs out, halve the size of passes. The nodes stay ready, and run again."""
        try:
            self._advance(group, skip)
        except torch.OutOfMemoryError:
            tokens = len(group) * group[0].count
            if tokens == 1:
                raise
            self.pass_tokens = tokens // 2
            self.chunk = min(self.chunk, self.pass_tokens)

    def _groups(self, stretches: Sequence[Stretch]) -> Iterator[list[Stretch]]:
        group: list[Stretch] = []
        width = padding = longest = 0
        for stretch in sorted(stretches, key=lambda stretch: stretch.count, reverse=True):
            count, rows = stretch.count, len(group) + 1
            padding, longest = padding + width - count, max(longest, stretch.start + count)
            if group and (
                not self.network.paths.batches
                or padding > self.pass_padding
                or rows * width > self.pass_tokens
                or rows * longest > self.pass_past
            ):
                yield group
                group = []
            if not group:
                width, padding, longest = count, 0, stretch.start + count
            group.append(stretch)
        yield group

    def _advance(self, group: Sequence[Stretch], skip: Skip) -> None:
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
                node.hand_on()
