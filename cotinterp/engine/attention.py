"""Grouped-query attention that does not copy the keys.

With a mask and more than one new token, transformers repeats the keys and values for every query
head, which for a short cue after a long context costs more than all the rest of the pass. Here
the heads of a group become extra query rows instead. The arithmetic is the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import einops
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_EXTRAS = ("position_bias", "softcap", "cache")


def _attend(
    module: nn.Module,
    query: Float[Tensor, "batch head new key"],
    key: Float[Tensor, "batch shared all key"],
    value: Float[Tensor, "batch shared all value"],
    attention_mask: Shaped[Tensor, "..."] | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch new head value"], None]:
    group, mask = query.shape[1] // key.shape[1], attention_mask
    special = options.get("dropout") or any(options.get(name) is not None for name in _EXTRAS)
    if group == 1 or query.shape[2] == 1 or mask is None or mask.shape[1] != 1 or special:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    rows = einops.rearrange(query, "batch (shared g) new key -> batch shared (g new) key", g=group)
    mixed = nn.functional.scaled_dot_product_attention(
        rows, key, value, attn_mask=mask.repeat(1, 1, group, 1), scale=options.get("scaling")
    )
    pattern = "batch shared (g new) value -> batch new (shared g) value"
    return einops.rearrange(mixed, pattern, g=group).contiguous(), None


@contextmanager
def grouped_attention() -> Iterator[None]:
    """Stand in for transformers' `sdpa`, unless something else already does."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
