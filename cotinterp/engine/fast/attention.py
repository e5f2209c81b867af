"""Attention that does not copy keys: neither for grouped heads, nor for a shared prefix.

With a mask, transformers repeats the keys and values for every query head, which for a decoding
step or a short cue after a long context costs more than all the rest of the pass. Here
the heads of a group become extra query rows instead. A stem, the prefix that a whole batch
shares, is attended to once with every row's queries, and the two softmaxes are then merged.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

_EXTRAS = ("position_bias", "softcap", "cache")
GROUPED = "cotinterp_grouped_sdpa"
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
"""A private operator of torch, and the only one that gives the softmax's denominator on a CPU."""
_PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
"""Architectures that hand the cache's keys, and the model's keywords, straight to attention."""
_StemLayer = tuple[Float[Tensor, "1 shared length key"], Float[Tensor, "1 shared length value"]]


@dataclass
class Stem:
    """Each layer's keys and values for a shared prefix, which the batch's cache then leaves out."""

    layers: dict[int, _StemLayer]
    uses: int = 0
    """How many layers have attended to it. A model that dropped it would be wrong in silence."""
    _bias: tuple[object, Tensor] | None = field(default=None, repr=False)

    def bias(
        self, mask: Bool[Tensor, "#batch 1 new cached"], group: int, dtype: torch.dtype
    ) -> Float[Tensor, "#batch 1 row cached"]:
        """Return the mask as the kernel takes it. Every layer of a pass has the same one."""
        if self._bias is None or self._bias[0] is not mask:
            self._bias = mask, torch.where(mask, 0.0, -torch.inf).to(dtype).repeat(1, 1, group, 1)
        return self._bias[1]


def takes_a_stem(config: Any, device: torch.device) -> bool:
    """Whether this model's attention, on this device, can be given a stem."""
    return (
        device.type == "cpu"
        and config.model_type in _PLAIN_ATTENTION
        and config._attn_implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        and hasattr(torch, _FLASH)
    )


def _attend(
    module: Any,
    query: Float[Tensor, "batch head new key"],
    key: Float[Tensor, "batch shared all key"],
    value: Float[Tensor, "batch shared all value"],
    attention_mask: Shaped[Tensor, "..."] | None,
    stem: Stem | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch new head value"], None]:
    """Compute what transformers' `sdpa` does, and hand over to it where it would copy no keys."""
    mask, scale = attention_mask, options.get("scaling")
    group = query.shape[1] // key.shape[1]
    special = options.get("dropout") or any(options.get(name) is not None for name in _EXTRAS)
    copies = group > 1 and mask is not None and mask.shape[1] == 1
    copies &= query.shape[2] > 1 or query.device.type == "cpu"
    if stem is None and (special or not copies):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if mask is None:  # transformers leaves out a mask that is merely causal
        mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
        mask = mask.tril(key.shape[2] - query.shape[2])
    batch, heads, new, _ = query.shape
    rows = query.reshape(batch, heads // group, group * new, -1)
    if stem is None:
        mask = mask.repeat(1, 1, group, 1)
        mixed = nn.functional.scaled_dot_product_attention(rows, key, value, mask, scale=scale)
    else:
        stem.uses += 1
        bias = stem.bias(mask, group, rows.dtype)
        mixed = _after_stem(rows, key, value, bias, stem.layers[module.layer_idx], scale)
    by_position = mixed.unflatten(2, (group, new)).permute(0, 3, 1, 2, 4)
    return by_position.reshape(batch, new, heads, -1).contiguous(), None


def _after_stem(
    rows: Float[Tensor, "batch shared row key"],
    key: Float[Tensor, "batch shared cached key"],
    value: Float[Tensor, "batch shared cached value"],
    bias: Float[Tensor, "#batch 1 row cached"],
    stem: _StemLayer,
    scale: float | None,
) -> Float[Tensor, "batch shared row value"]:
    """Attend to the stem and to each row's cache apart, and merge the two results.

    With L the log of a part's softmax denominator, the stem's weight is
    exp(L_stem) / (exp(L_stem) + exp(L_cache)) = sigmoid(L_stem - L_cache).
    """
    batch, shared, count, _ = rows.shape
    flash = getattr(torch, _FLASH)
    cached, cached_log = flash(rows, key, value, attn_mask=bias, scale=scale)
    together = rows.transpose(0, 1).reshape(1, shared, batch * count, -1)
    parts = flash(together, *stem, scale=scale)
    common, common_log = (part.view(shared, batch, count, -1).transpose(0, 1) for part in parts)
    return cached.lerp_(common, (common_log - cached_log[..., None]).sigmoid_().to(cached.dtype))


@contextmanager
def grouped_attention(blocks: nn.Module) -> Iterator[None]:
    """Have these blocks' attention layers use `_attend` in place of transformers' `sdpa`.

    Each is lent a copy of its config that names it. So no other model is touched, and this one
    still builds its masks for `sdpa`.
    """
    AttentionInterface.register(GROUPED, _attend)
    untouched = ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    layers = [part for part in blocks.modules() if type(part).__name__.endswith("Attention")]
    copies: dict[int, Any] = {}
    with ExitStack() as undo:
        for layer in layers:
            config = vars(layer).get("config")
            if not untouched or getattr(config, "_attn_implementation", None) != "sdpa":
                continue
            if id(config) not in copies:
                copies[id(config)] = copy.copy(config)
                copies[id(config)]._attn_implementation_internal = GROUPED
            undo.callback(vars(layer).update, config=config)
            vars(layer)["config"] = copies[id(config)]
        yield
