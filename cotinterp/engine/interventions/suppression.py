"""Hiding one span at a time from all that follows, and comparing the later predictions.

The masked runs advance beside the plain one a span at a time, so that only one span's logits are
ever held.
"""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import Knockout, Placement
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.nodes import Node
from cotinterp.engine.forward.scoring import Ids, within_budget
from cotinterp.engine.forward.tree import Tree

TEMPERATURE, LEAST_DIVERGENCE = 0.6, 1e-9
"""Thought Anchors takes each divergence at this temperature, and adds so much before the log."""


def suppress(
    network: Network, ids: Ids, edits: Sequence[Placement], spans: Sequence[range]
) -> Float[Tensor, "measure hidden_span later_span"]:
    """KL(plain, masked) for each token of a later span, averaged. NaN where it is not later.

    The first measure is the KL itself, and the second its logarithm at `TEMPERATURE`.
    A token that is predicted from within the hidden span is not counted, since that is unmasked.
    """
    network.thoughts.refuse(ids[spans[0].stop :] if spans else (), "Masking attention to a step")
    found = torch.full((2, len(spans), len(spans)), torch.nan, dtype=torch.float64)
    sizes = [spans[-1].stop - span.stop for span in spans[:-1]]
    with network.running(passes=2 * len(spans)):
        for group in within_budget(sizes, network.cache_budget()):
            tree = Tree(network)
            plain = tree.add(ids[: spans[group.start].stop - 1], placements=edits, keep=True)
            runs: dict[int, tuple[Node, Placement]] = {}
            for later in range(group.start + 1, len(spans)):
                if later - 1 in group:
                    queries = range(plain.stop + 1, spans[-1].stop)
                    plain.keep += 1
                    runs[later - 1] = plain, Knockout.placed(spans[later - 1], queries)
                read = range(spans[later].start - 1, spans[later].stop - 1)
                plain, each = _advance(tree, ids, edits, read, plain, runs)
                each[1] = (each[1] + LEAST_DIVERGENCE).log()
                for row, index in enumerate(runs):
                    unmasked = read.start in spans[index] and len(read) > 1
                    found[:, index, later] = each[:, row, int(unmasked) :].mean(dim=1)
    return found


def _advance(
    tree: Tree,
    ids: Ids,
    edits: Sequence[Placement],
    span: range,
    plain: Node,
    runs: dict[int, tuple[Node, Placement]],
) -> tuple[Node, Float[Tensor, "temperature run position"]]:
    """Take the plain run, and each of `runs` in place, to the end of the span. Gives their KL."""
    expected: dict[int, Tensor] = {}
    divergences = torch.zeros(2, len(runs), len(span), device=tree.network.device)

    def remember(position: int, logits: Float[Tensor, " vocab"]) -> None:
        expected[position] = logits.log_softmax(dim=0)

    def compare(row: int, position: int, logits: Float[Tensor, " vocab"]) -> None:
        # In float32 the rounding would be far above the least divergence, and decide the log.
        both = torch.stack([expected[position], logits])
        both = (both.cpu() if both.is_mps else both).double()
        for measure, temperature in enumerate((1.0, TEMPERATURE)):
            before, after = (both / temperature).log_softmax(dim=1)
            terms = (before.exp() * (before - after)).nan_to_num(nan=0.0)
            divergences[measure, row, position - span.start] = terms.sum()

    behind, taken = [plain, *(node for node, _ in runs.values())], ids[plain.stop : span.stop]
    readers = {position: partial(remember, position) for position in span}
    plain = tree.add(taken, plain, placements=edits, readers=readers, keep=True)
    tree.run([plain])
    for row, (index, (node, cut)) in enumerate(runs.items()):
        readers = {position: partial(compare, row, position) for position in span}
        node = tree.add(taken, node, placements=[*edits, cut], readers=readers, keep=True)
        runs[index] = node, cut
    tree.run(node for node, _ in runs.values())
    for node in behind:
        tree.take(node)
    return plain, divergences.clamp(min=0).double().cpu()
