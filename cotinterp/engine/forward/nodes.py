"""The parts of a prefix tree: runs of tokens, and the stretches of them that one pass takes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import Placement, keys_of  # noqa: F401
from cotinterp.engine.forward.cache import Past
from cotinterp.engine.forward.capture import Recording
from cotinterp.engine.forward.network import Feed
from cotinterp.engine.ids import shared_length  # noqa: F401

Reader = Callable[[Float[Tensor, " vocab"]], None]
"""It may be called again with the same position's logits, after memory has run out."""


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

    def hand_on(self) -> None:
        """Once it has run, give its past to its children and let go of the rest."""
        for child in self.children.values():
            child.past = self.past
        if not self.keep:
            self.past = None
        self.recordings, self.placements, self.readers = [], (), {}


@dataclass(frozen=True)
class Stretch:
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
