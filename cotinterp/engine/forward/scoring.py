"""Running given ids: replay, logits, and the probabilities of answers after a cue."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import Placement, over_the_cue
from cotinterp.engine.forward.capture import Captures, Recording
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.nodes import Node
from cotinterp.engine.forward.tree import Tree
from cotinterp.engine.ids import Cut, Ids
from cotinterp.engine.memory import capture_budget, within_budget
from cotinterp.traces.trace import Trace

_ROUNDING = 1e-7


def replay(
    network: Network,
    traces: Sequence[Trace],
    captures: Captures,
    placements: Sequence[Sequence[Placement]],
    chunk: int,
) -> Iterator[dict[str, Float[Tensor, "_ width"]]]:
    """Each trace's activations, holding at most `chunk` positions of it unreduced."""
    budget, vector = network.cache_budget(), network.vector_bytes
    kept = (
        captures.expected_bytes(len(t.prompt_ids), len(t.generated_ids), vector) for t in traces
    )
    sizes = [
        max(len(t.ids), size * budget // capture_budget())
        for t, size in zip(traces, kept, strict=True)
    ]
    for group in within_budget(sizes, budget):
        tree = Tree(network, captures.sites, chunk)
        recordings = {i: Recording(captures, traces[i].turns, len(traces[i].ids)) for i in group}
        with network.running():
            tree.run(
                tree.add(traces[i].ids, placements=placements[i], recording=recordings[i])
                for i in group
            )
        yield from (recording.finish() for recording in recordings.values())


def logits_at(
    network: Network, ids: Ids, positions: Sequence[int], placements: Sequence[Placement]
) -> Float[Tensor, "position vocab"]:
    found: dict[int, Tensor] = {}

    def keep(position: int, logits: Float[Tensor, " vocab"]) -> None:
        found[position] = logits.cpu()

    tree = Tree(network)
    readers = {position: partial(keep, position) for position in positions}
    with network.running():
        tree.run([tree.add(ids[: max(positions) + 1], placements=placements, readers=readers)])
    return torch.stack([found[position] for position in positions])


class Scores:
    """Adds a cue and answers after a node. Once `ends` have run, `log_probs` holds the results.

    An answer's probability is the product over its tokens, each from the full vocabulary.
    An answer that begins another, as 1 begins 12, does not count that other's probability.
    `placements` has one list for each answer.
    """

    def __init__(
        self,
        tree: Tree,
        after: Node,
        cue: Ids,
        answers: Sequence[Ids],
        placements: Sequence[Sequence[Placement]] = (),
    ) -> None:
        self._terms: list[dict[int, float]] = [{} for _ in answers]
        self._answers, self.ends = [tuple(answer) for answer in answers], []
        first = after.stop + len(cue) - 1
        for index, answer in enumerate(answers):
            ids = [*cue, *answer[:-1]]
            readers = {first + i: partial(self._take, index, i, t) for i, t in enumerate(answer)}
            acting = placements[index] if placements else ()
            self.ends.append(tree.add(ids, after, placements=acting, readers=readers))

    @property
    def log_probs(self) -> list[float]:
        begun = dict(zip(self._answers, (math.fsum(t.values()) for t in self._terms), strict=True))
        found = []
        for answer in self._answers:
            longer = [other for other in begun if _extends(other, answer)]
            nearest = [a for a in longer if not any(_extends(a, b) for b in longer)]
            taken = sum(math.exp(begun[other] - begun[answer]) for other in nearest)
            found.append(begun[answer] + math.log(max(1 - taken, _ROUNDING)))
        return found

    def _take(self, index: int, place: int, token: int, logits: Float[Tensor, " vocab"]) -> None:
        self._terms[index][place] = float(logits[token] - logits.logsumexp(dim=0))


def _extends(longer: tuple[int, ...], shorter: tuple[int, ...]) -> bool:
    return len(longer) > len(shorter) and longer[: len(shorter)] == shorter


def score_cuts(
    network: Network,
    sequences: Sequence[Ids],
    cuts: Sequence[Sequence[Cut]],
    placements: Sequence[Sequence[Placement]],
) -> Iterator[Float[Tensor, "cut answer"]]:
    """Log-probabilities at each sequence's cuts, given in order. A sequence is run only once."""
    for group in within_budget([len(ids) for ids in sequences], network.cache_budget()):
        tree, scores = Tree(network), []
        for index in group:
            node, row = tree.root, []
            for cut in cuts[index]:
                ids = sequences[index][node.stop : cut.length]
                node = tree.add(ids, node, placements=placements[index], trunk=True)
                acting = over_the_cue(placements[index], range(node.stop, node.stop + cut.added))
                row.append(Scores(tree, node, cut.cue, cut.answers, [acting] * len(cut.answers)))
            scores.append(row)
        with network.running():
            tree.run(end for row in scores for score in row for end in score.ends)
        for row in scores:
            yield torch.tensor([score.log_probs for score in row], dtype=torch.float64)
