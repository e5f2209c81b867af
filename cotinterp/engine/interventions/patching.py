"""Patched runs that skip the positions before a patch and the layers below it.

The unpatched run is recorded once. A patched run then branches from it at the patch's first
position, and enters at the patch's layer with the recorded input of that layer put in. Where
a continuous thought follows, it carries the patch back down to the first layer, so all are run.
They are also run for a trace with edits of its own, which act before the patch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import Patch, Placement
from cotinterp.engine.forward.capture import Recording
from cotinterp.engine.forward.layout import NO_SKIP
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.nodes import Node
from cotinterp.engine.forward.scoring import Ids, Scores, within_budget
from cotinterp.engine.forward.sites import Site
from cotinterp.engine.forward.tree import Tree

_MOST_BRANCH_POINTS = 64


def record(
    network: Network, runs: Sequence[tuple[Ids, Sequence[Placement], range]], sites: Sequence[Site]
) -> Iterator[dict[Site, Float[Tensor, "position width"]]]:
    """For each sequence under its edits, the sites at some of its positions."""
    for group in within_budget([span.stop for _, _, span in runs], network.cache_budget()):
        tree, ends, recordings = Tree(network, sites), [], []
        for ids, edits, span in (runs[index] for index in group):
            recordings.append(Recording.of(sites, len(span)))
            before, own = tree.add(ids[: span.start], placements=edits), ids[span.start : span.stop]
            ends.append(tree.add(own, before, placements=edits, recording=recordings[-1]))
        with network.running():
            tree.run(ends)
        yield from (dict(zip(sites, own.finish().values(), strict=True)) for own in recordings)


class Recorded(Scores):
    """Scores that also keep every block's input, in a tree whose sites are those."""

    def __init__(
        self, tree: Tree, after: Node, cue: Ids, answers: Sequence[Ids], edits: Sequence[Placement]
    ) -> None:
        super().__init__(tree, after, cue, answers, [edits] * len(answers))
        self._sites, self._length = tree.sites, len(cue)
        self._parts = [Recording.of(tree.sites, len(cue))]
        end = tree.add(cue, after, placements=edits, recording=self._parts[0])
        for answer in answers:
            self._parts.append(Recording.of(tree.sites, len(answer) - 1))
            tree.add(answer[:-1], end, placements=edits, recording=self._parts[-1])
        self._inputs: list[list[Tensor]] = []

    def entering(self, layer: int, start: int) -> list[list[Placement]]:
        """For each answer, what puts this run's input to `layer` into a cue that is at `start`."""
        self._inputs = self._inputs or [list(part.finish().values()) for part in self._parts]
        site, end = self._sites[layer], start + self._length
        cue, *tails = (inputs[layer] for inputs in self._inputs)
        shared = Patch.of(site, cue, range(start, end)).placement
        return [
            [shared, Patch.of(site, tail, range(end, end + len(tail))).placement]
            if len(tail)
            else [shared]
            for tail in tails
        ]


def patched_tokens(network: Network, length: int, cells: Sequence[tuple[int, int]]) -> float:
    """The cost of patches, each given by its layer and its first position."""
    skips = network.layout.below
    return sum((length - at) * (1 - skips(layer).below / network.n_layers) for layer, at in cells)


def score_patches(
    network: Network,
    ids: Ids,
    edits: Sequence[Placement],
    answers: Sequence[Ids],
    patches: Sequence[Patch],
) -> tuple[Float[Tensor, " answer"], Float[Tensor, "patch answer"]]:
    """The answers' log-probabilities after `ids` and `edits`: unpatched, and under each patch."""
    starts = sorted({patch.placement.positions[0] for patch in patches} or {len(ids) - 1})
    tree = Tree(network, network.block_inputs)
    found: dict[Patch, list[float]] = {}
    with network.running(passes=len(patches) // 8):
        node = tree.add(ids[: starts[0]], placements=edits, keep=True)
        plain = Recorded(tree, node, ids[starts[0] :], answers, edits)
        tree.run(plain.ends)
        for nodes in _walk(tree, node, ids, edits, starts) if patches else ():
            by_layer = defaultdict(list)
            for patch in patches:
                if patch.placement.positions[0] in nodes:
                    by_layer[patch.at.layer].append(patch)
            for layer, own in by_layer.items():
                entering = plain.entering(layer, starts[0])
                found |= _score_layer(tree, nodes, ids, answers, own, edits, entering)
    scores = torch.tensor([plain.log_probs, *(found[p] for p in patches)], dtype=torch.float64)
    return scores[0], scores[1:]


def _walk(
    tree: Tree, node: Node, ids: Ids, edits: Sequence[Placement], starts: Sequence[int]
) -> Iterator[dict[int, Node]]:
    """The nodes that end at `starts`, a few at a time, since each may hold a window of its own."""
    for first, last in pairwise([*range(0, len(starts), _MOST_BRANCH_POINTS), len(starts)]):
        behind, nodes = node, {}
        for start in starts[first:last]:
            part = ids[node.stop : start]
            node = nodes[start] = tree.add(part, node, placements=edits, keep=True, trunk=True)
        tree.run([node])
        yield nodes
        node.keep += 1
        for held in (behind, *nodes.values()):
            tree.take(held)


def _score_layer(
    tree: Tree,
    nodes: dict[int, Node],
    ids: Ids,
    answers: Sequence[Ids],
    patches: Sequence[Patch],
    edits: Sequence[Placement],
    entering: Sequence[Sequence[Placement]],
) -> dict[Patch, list[float]]:
    found: dict[Patch, list[float]] = {}
    skip = tree.network.layout.below(patches[0].at.layer)
    placements = [patch.placement for patch in patches]
    thoughts = any(map(tree.network.thoughts.among, (ids[min(nodes) + 1 :], *answers)))
    if edits or thoughts or skip == NO_SKIP:
        skip, entering = NO_SKIP, [edits] * len(answers)
    sizes = [len(ids) - placement.positions[0] for placement in placements]
    for group in within_budget(sizes, tree.network.cache_budget()):
        scores = {}
        for index in group:
            start = placements[index].positions[0]
            acting = [[*own, placements[index]] for own in entering]
            scores[patches[index]] = Scores(tree, nodes[start], ids[start:], answers, acting)
        tree.run((end for score in scores.values() for end in score.ends), skip)
        found |= {patch: score.log_probs for patch, score in scores.items()}
        for node in nodes.values():
            node.children.clear()
    return found
