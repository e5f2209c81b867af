"""What each span of a trace takes from the others: by attention weight, and by suppression."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import Knockout, Placement
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.tree import Node, Tree
from cotinterp.engine.ids import Ids
from cotinterp.engine.memory import within_budget
from cotinterp.engine.sites import Site
from cotinterp.progress import count_tokens

TEMPERATURE, LEAST_DIVERGENCE = 0.6, 1e-9
"""Thought Anchors takes each divergence at this temperature, and adds so much before the log."""


def suppress(
    network: Network, ids: Ids, edits: Sequence[Placement], spans: Sequence[range]
) -> Float[Tensor, "measure hidden_span later_span"]:
    """Hide each span from all that follows. Return its effect on each span; NaN if not later.

    This is the attention suppression of Thought Anchors (arXiv 2506.19143). The masked runs advance
    beside the plain one a span at a time, so that only one span's logits are ever held.

    For a token, KL = sum over the vocabulary of p_plain * (log p_plain - log p_masked). The first
    measure is its mean over the later span's tokens. The second is the mean of
    log(KL + LEAST_DIVERGENCE), with both distributions at `TEMPERATURE`. A token that is predicted
    from within the hidden span is not counted, since that is unmasked.
    """
    network.thoughts.refuse(ids[spans[0].stop :] if spans else (), "Masking attention to a step")
    effects = torch.full((2, len(spans), len(spans)), torch.nan, dtype=torch.float64)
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
                plain, divergences = _advance(tree, ids, edits, read, plain, runs)
                divergences[1] = (divergences[1] + LEAST_DIVERGENCE).log()
                for row, index in enumerate(runs):
                    unmasked = read.start in spans[index] and len(read) > 1
                    effects[:, index, later] = divergences[:, row, int(unmasked) :].mean(dim=1)
    return effects


def _advance(
    tree: Tree,
    ids: Ids,
    edits: Sequence[Placement],
    span: range,
    plain: Node,
    runs: dict[int, tuple[Node, Placement]],
) -> tuple[Node, Float[Tensor, "temperature run position"]]:
    """Take the plain run, and each of `runs` in place, to the end of the span. Return their KL."""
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

    behind = [plain, *(node for node, _ in runs.values())]
    tokens = ids[plain.stop : span.stop]
    readers = {position: partial(remember, position) for position in span}
    plain = tree.add(tokens, plain, placements=edits, readers=readers, keep=True)
    tree.run([plain])
    for row, (index, (node, knockout)) in enumerate(runs.items()):
        readers = {position: partial(compare, row, position) for position in span}
        node = tree.add(tokens, node, placements=[*edits, knockout], readers=readers, keep=True)
        runs[index] = node, knockout
    tree.run(node for node, _ in runs.values())
    for node in behind:
        tree.take(node)
    return plain, divergences.clamp(min=0).double().cpu()


def attention_by_span(
    network: Network, bridge: Any, ids: Ids, spans: Sequence[range], inputs: Mapping[Site, Tensor]
) -> Float[Tensor, "layer head query_span key_span"]:
    """Return the mean attention from a token of one span to a token of another, by the bridge.

    A layer's pattern is reduced as soon as it is made. A recurrent layer's rows are NaN. `inputs`
    replace those of the bridge's blocks, which is how a trace's edits reach it.
    """
    averaging = torch.zeros(len(spans), len(ids))
    for row, span in zip(averaging, spans, strict=True):
        row[span.start : span.stop] = 1 / len(span)
    shape = network.n_layers, max(network.head_counts), len(spans), len(spans)
    attention = torch.full(shape, torch.nan)

    def reduce(layer: int, pattern: Float[Tensor, "1 head query key"], hook: Any) -> None:
        weights = averaging.to(pattern.device)
        attention[layer] = weights @ pattern[0].float() @ weights.T

    def put_in(rows: Float[Tensor, "position width"], old: Tensor, hook: Any) -> Tensor:
        streams = rows.unflatten(1, (-1, old.shape[-1])).transpose(0, 1)
        return streams.reshape(old.shape).to(old)

    names = {layer: f"blocks.{layer}.attn.hook_pattern" for layer in range(network.n_layers)}
    hooks = [(name, partial(reduce, n)) for n, name in names.items() if name in bridge.hook_dict]
    edits = [(f"blocks.{at.layer}.hook_in", partial(put_in, rows)) for at, rows in inputs.items()]
    with torch.no_grad():
        tokens = torch.tensor([list(ids)], device=network.device)
        bridge.run_with_hooks(tokens, fwd_hooks=[*hooks, *edits], stop_at_layer=network.n_layers)
    count_tokens(len(ids))
    if attention.isnan().all():
        raise RuntimeError("No attention pattern hook fired on the bridge.")
    return attention
