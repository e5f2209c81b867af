"""Looking inside a trace: each layer's prediction at a cue, and each head's attention by step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.edits import over_the_cue
from cotinterp.engine.forward.capture import Recording
from cotinterp.engine.forward.scoring import Cut
from cotinterp.engine.forward.sites import Site
from cotinterp.engine.forward.tree import Tree
from cotinterp.engine.inputs import place_on
from cotinterp.engine.interventions.patching import record
from cotinterp.progress import count_tokens
from cotinterp.traces.trace import Trace

MOST_PATTERN_BYTES = 16 << 30


def lens_at_cuts(
    model: Any, trace: Trace, cuts: Sequence[Cut]
) -> Float[Tensor, "cut layer answer"]:
    """The log-probability of each answer's first token, had the model ended at each layer."""
    network, ids = model._network, trace.ids
    (edits,) = place_on(network, [trace])
    network.check_ids([*ids[: cuts[-1].length], *cuts[-1].cue], "A trace with its cue")
    sites = [Site(layer, "resid_post") for layer in range(network.n_layers)]
    tree, ends, found = Tree(network, sites), [], []
    node, recordings = tree.root, [Recording.of(sites, 1) for _ in cuts]
    for cut, recording in zip(cuts, recordings, strict=True):
        node = tree.add(ids[node.stop : cut.length], node, placements=edits, trunk=True)
        acting = over_the_cue(edits, range(node.stop, node.stop + len(cut.cue)))
        cued = tree.add(cut.cue[:-1], node, placements=acting)
        ends.append(tree.add(cut.cue[-1:], cued, placements=acting, recording=recording))
    with network.running():
        tree.run(ends)
        for cut, recording in zip(cuts, recordings, strict=True):
            logits = network.unembed(torch.cat(list(recording.finish().values())))
            found.append(logits.log_softmax(dim=-1)[:, [answer[0] for answer in cut.answers]])
    return torch.stack(found).double().cpu()


def pattern_fits(model: Any, tokens: int) -> bool:
    return 4 * max(model._network.head_counts) * tokens**2 <= MOST_PATTERN_BYTES


def attention_by_span(
    model: Any, trace: Trace, spans: Sequence[range]
) -> Float[Tensor, "layer head query_span key_span"]:
    """The mean attention from a token of one span to a token of another, through the bridge.

    A layer's pattern is reduced as soon as it is made. A recurrent layer's rows are NaN. For a
    trace with edits, each block of the bridge is given the input that it has under them.
    """
    ids, heads = trace.ids[: spans[-1].stop], max(model._network.head_counts)
    model._network.check_ids(ids, "The trace")
    model._network.thoughts.refuse(ids, "The bridge, which gives attention patterns,")
    weights = torch.zeros(len(spans), len(ids))
    for row, span in zip(weights, spans, strict=True):
        row[span.start : span.stop] = 1 / len(span)
    found = torch.full((model.n_layers, heads, len(spans), len(spans)), torch.nan)

    def reduce(layer: int, pattern: Float[Tensor, "1 head query key"], hook: Any) -> None:
        own = weights.to(pattern.device)
        found[layer] = own @ pattern[0].float() @ own.T

    bridge = model.bridge
    names = {layer: f"blocks.{layer}.attn.hook_pattern" for layer in range(model.n_layers)}
    hooks = [(name, partial(reduce, n)) for n, name in names.items() if name in bridge.hook_dict]
    hooks += _edited_inputs(model, trace, len(ids))
    with torch.no_grad():
        tokens = torch.tensor([list(ids)], device=model.device)
        bridge.run_with_hooks(tokens, fwd_hooks=hooks, stop_at_layer=model.n_layers)
    count_tokens(len(ids))
    if found.isnan().all():
        raise RuntimeError("No attention pattern hook fired on the bridge.")
    return found


def _edited_inputs(model: Any, trace: Trace, length: int) -> list[tuple[str, Any]]:
    """Bridge hooks that put in each block's input from a run under the trace's edits, if any."""

    def put_in(rows: Float[Tensor, "position width"], old: Tensor, hook: Any) -> Tensor:
        streams = rows.unflatten(1, (-1, old.shape[-1])).transpose(0, 1)
        return streams.reshape(old.shape).to(old)

    if not trace.edits:
        return []
    network = model._network
    run = trace.ids, place_on(network, [trace])[0], range(length)
    (inputs,) = record(network, [run], network.block_inputs)
    return [(f"blocks.{at.layer}.hook_in", partial(put_in, rows)) for at, rows in inputs.items()]
