"""Attention that does not copy keys: not for grouped heads, a shared prefix or a paged cache.

With a mask, transformers repeats the keys and values for every query head, which after a long
context costs more than all the rest of a short pass. Here the heads of a group become extra query
rows instead.

Keys that lie in several places are attended to where they lie, one part at a time. With L the log
of a part's softmax denominator, attention to all parts is the mean of their outputs, weighted by
softmax(L) over the parts (Dao et al., "Flash-Decoding for long-context inference", 2023).
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

GROUPED = "cotinterp_grouped_sdpa"
_STAND_INS = {"sdpa": GROUPED, "eager": "cotinterp_eager"}
_EXTRAS = ("position_bias", "softcap", "cache")
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
"""A private operator of torch, and the only one that gives the softmax's denominator on a CPU."""
_PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
"""Architectures that hand the cache's keys, and the model's keywords, straight to attention."""
Rows = Float[Tensor, "batch shared row key"]
"""Queries by key head: each of its heads at each new position is a row."""
Attended = tuple[Float[Tensor, "batch shared row value"], Float[Tensor, "batch shared row"]]
"""Attention's output over one part of the keys, and the log of its softmax denominator."""
StemLayer = tuple[Float[Tensor, "1 shared length key"], Float[Tensor, "1 shared length value"]]


def attend_to_part(
    rows: Rows,
    key: Float[Tensor, "batch shared part key"],
    value: Float[Tensor, "batch shared part value"],
    bias: Float[Tensor, "#batch 1 #row part"] | None,
    scale: float,
    softcap: float | None = None,
) -> Attended:
    """Return softmax(scale * rows @ key.T + bias) @ value, and the log of that denominator."""
    flash = getattr(torch, _FLASH, None)
    if flash and rows.is_cpu and not softcap and key.shape[-1] == value.shape[-1]:
        return flash(rows, key, value, attn_mask=bias, scale=scale)
    scores = _product(rows, key.mT).mul_(scale)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    if bias is not None:
        scores.add_(bias)
    largest = scores.amax(dim=-1, keepdim=True)
    weights = scores.sub_(largest).exp_()
    total = weights.sum(dim=-1, keepdim=True)
    output = _product(weights.to(value.dtype), value).div_(total)
    return output, total.log_().add_(largest)[..., 0]


def _product(
    left: Float[Tensor, "batch shared row inner"], right: Float[Tensor, "batch shared inner column"]
) -> Float[Tensor, "batch shared row column"]:
    """Multiply into float32. Scores can be in the hundreds, where 16 bits keep no fraction."""
    matrices = left.flatten(0, 1), right.flatten(0, 1)
    if left.is_cuda and left.dtype.itemsize == 2:
        product = torch.bmm(*matrices, out_dtype=torch.float32)
    else:
        product = torch.bmm(*(matrix.float() for matrix in matrices))
    return product.unflatten(0, left.shape[:2])


def attend_to_stem(rows: Rows, stem: StemLayer, scale: float, softcap: float | None) -> Attended:
    """Attend to keys that the whole batch shares. They are read once, for all rows together."""
    batch, shared, count, _ = rows.shape
    together = rows.transpose(0, 1).reshape(1, shared, batch * count, -1)
    output, log = attend_to_part(together, *stem, None, scale, softcap)
    return (
        output[0].unflatten(1, (batch, count)).transpose(0, 1),
        log[0].unflatten(1, (batch, count)).transpose(0, 1),
    )


@dataclass
class Stem:
    """Each layer's keys and values for a shared prefix, which the batch's cache then leaves out."""

    layers: dict[int, StemLayer]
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


def takes_a_stem(config: Any) -> bool:
    """Whether this model's attention can be given a stem."""
    return (
        config.model_type in _PLAIN_ATTENTION
        and config._attn_implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    )


def with_reader(pages: Float[Tensor, "..."], reader: Callable[..., Tensor]) -> Float[Tensor, "..."]:
    """Mark pages that only their cache can attend to, as `reader(rows, scale, softcap, sinks)`."""
    marked = pages.view_as(pages)
    vars(marked)["reader"] = reader
    return marked


def _attend(
    original: str,
    module: Any,
    query: Float[Tensor, "batch head new key"],
    key: Float[Tensor, "_ shared all key"],
    value: Float[Tensor, "_ shared all value"],
    attention_mask: Shaped[Tensor, "..."] | None,
    stem: Stem | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch new head value"], Any]:
    """Compute what the `original` attention does, and hand over to it where that copies nothing."""
    batch, heads, new, size = query.shape
    mask, scale = attention_mask, options.get("scaling") or size**-0.5
    group = heads // key.shape[1]
    reader = vars(key).get("reader")
    if reader is None and original == "eager":
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, mask, **options)
    special = options.get("dropout") or any(options.get(name) is not None for name in _EXTRAS)
    copies = group > 1 and mask is not None and mask.shape[1] == 1
    if reader is None and stem is None and (special or not copies):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    rows = query.reshape(batch, heads // group, group * new, size)
    if reader is not None:
        plain_mask = mask is None or mask.numel() == len(mask)  # the cache masks for itself
        plain_values = "reader" in vars(value)
        if not (plain_mask and plain_values) or options.get("position_bias") is not None:
            raise RuntimeError("A paged cache takes no mask, bias or values of the model's own.")
        mixed = reader(rows, scale, options.get("softcap"), options.get("s_aux"))
    else:
        if mask is None:  # transformers leaves out a mask that is merely causal
            mask = query.new_ones(1, 1, new, key.shape[2], dtype=torch.bool)
            mask = mask.tril(key.shape[2] - new)
        if stem is None:
            mask = mask.repeat(1, 1, group, 1)
            mixed = nn.functional.scaled_dot_product_attention(rows, key, value, mask, scale=scale)
        else:
            stem.uses += 1
            mixed, log = attend_to_part(rows, key, value, stem.bias(mask, group, rows.dtype), scale)
            common, common_log = attend_to_stem(rows, stem.layers[module.layer_idx], scale, None)
            mixed.lerp_(common, (common_log - log).sigmoid_()[..., None].to(mixed.dtype))
    by_position = mixed.to(query.dtype).unflatten(2, (group, new)).permute(0, 3, 1, 2, 4)
    return by_position.reshape(batch, new, heads, -1).contiguous(), None


@contextmanager
def grouped_attention(blocks: nn.Module) -> Iterator[None]:
    """Have these blocks' attention layers use `_attend` in place of `sdpa` or eager attention.

    Each is lent a copy of its config that names it. So no other model is touched, and this one
    still builds the masks that it did.
    """
    for original, name in _STAND_INS.items():
        AttentionInterface.register(name, partial(_attend, original))
    untouched = ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    copies: dict[int, Any] = {}
    with ExitStack() as undo:
        for layer in attention_layers(blocks):
            config = vars(layer).get("config")
            original = getattr(config, "_attn_implementation", None)
            has_eager = hasattr(sys.modules[type(layer).__module__], "eager_attention_forward")
            if not {"sdpa": untouched, "eager": has_eager}.get(str(original)):
                continue
            if id(config) not in copies:
                copies[id(config)] = copy.copy(config)
                copies[id(config)]._attn_implementation_internal = _STAND_INS[str(original)]
            undo.callback(vars(layer).update, config=config)
            vars(layer)["config"] = copies[id(config)]
        yield


def attention_layers(blocks: nn.Module) -> list[nn.Module]:
    """Return the attention modules inside these blocks."""
    return [part for part in blocks.modules() if type(part).__name__.endswith("Attention")]
