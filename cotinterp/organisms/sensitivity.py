"""Where the answer reads from, by its gradient on the organism's own, unaltered trace.

The tokens after the CoT read earlier positions through their attention values. Each value vector
weighs its squared length times that of the gradient, on it, of the answer's lead in logits. The
CoT's share of that weight is its share of the variance that faint noise on every value, in
proportion to its length, would put into the answer. Nothing is cut, swapped or edited.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from cotinterp.engine.model import Model
from cotinterp.organisms.language import CUE, IDS, PROMPT_TOKENS
from cotinterp.probes.positions import EMBEDDING
from cotinterp.results import tables
from cotinterp.tasks.modular import VALUES
from cotinterp.traces.trace import Trace, case_of

_ANSWERS = [IDS[f" {value}"] for value in VALUES]


def measure_sensitivity(model: Model, traces: Sequence[Trace]) -> pd.DataFrame:
    """Return a row for each trace, with the share of the weight that lies `on_cot`.

    The inputs come from a replay, since a continuous thought has no embedding.
    """
    rows, alike = [], defaultdict(list)
    for trace in model.replay(traces, EMBEDDING):
        cot = list(trace.span("cot"))
        if cot and IDS[CUE] in (after := trace.ids[cot[-1] + 1 : -1]):
            alike[cot[-1] + 1, cot[-1] + 2 + after.index(IDS[CUE])].append(trace)
        else:
            rows.append(tables.row_of(trace, "no CoT, or no answer", cause=case_of(trace).cause))
    for (end, answer), batch in alike.items():
        inputs = torch.stack([trace.activations[EMBEDDING][:answer] for trace in batch])
        given = torch.tensor([trace.ids[answer] for trace in batch])
        weights = _weights(model.module, inputs, given, end)
        shares = weights[:, PROMPT_TOKENS:].sum(dim=1) / weights.sum(dim=1)
        for trace, share in zip(batch, shares.tolist(), strict=True):
            rows.append(tables.row_of(trace, cause=case_of(trace).cause, on_cot=share))
    return tables.table_of(rows, "cause", "on_cot")


@torch.enable_grad()
def _weights(
    module: Any, inputs: Float[Tensor, "row input width"], answers: Int[Tensor, " row"], end: int
) -> Float[Tensor, "row position"]:
    """Return |gradient|^2 * |value|^2 at the positions before `end`, over all layers and heads."""
    cache: Any = DynamicCache(config=module.config)
    module(inputs_embeds=inputs[:, :end], past_key_values=cache)
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.detach(), layer.values.detach().requires_grad_()
    values = [layer.values for layer in cache.layers]
    logits = module(inputs_embeds=inputs[:, end:], past_key_values=cache).logits[:, -1]
    leads = logits[range(len(answers)), answers] - logits[:, _ANSWERS].mean(dim=1)
    gradients = torch.stack(torch.autograd.grad(leads.sum(), values))
    sizes = gradients.norm(dim=-1) * torch.stack(values).detach().norm(dim=-1)
    return sizes.square().sum(dim=(0, 2))
