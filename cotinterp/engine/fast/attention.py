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
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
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
_LONG_PASS = 128
Mask = Shaped[Tensor, "#batch 1 #new all"]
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
    mask: Any = attention_mask
    scale = options.get("scaling") or size**-0.5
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
    elif stem is not None:
        stem.uses += 1
        common = attend_to_stem(rows, stem.layers[module.layer_idx], scale, None)
        mixed, _ = _merged(_attend_to_cache(rows, key, value, mask, new, scale), common)
    elif _is_long_and_causal(rows, mask, new) and size == value.shape[-1]:
        mixed, _ = _attend_to_cache(rows, key, value, mask, new, scale)
    else:
        bias = _bias_of(mask, rows)
        mixed = nn.functional.scaled_dot_product_attention(rows, key, value, bias, scale=scale)
    by_position = mixed.to(query.dtype).unflatten(2, (group, new)).permute(0, 3, 1, 2, 4)
    return by_position.reshape(batch, new, heads, -1).contiguous(), None


def _attend_to_cache(
    rows: Rows,
    key: Float[Tensor, "batch shared all key"],
    value: Float[Tensor, "batch shared all value"],
    mask: Mask | None,
    new: int,
    scale: float,
) -> Attended:
    """Attend to each row's keys. In a long causal pass, most hidden scores are never made."""
    if mask is None:  # transformers leaves out a mask that is merely causal
        mask = rows.new_ones(1, 1, new, key.shape[2], dtype=torch.bool).tril(key.shape[2] - new)
    if not _is_long_and_causal(rows, mask, new):
        return attend_to_part(rows, key, value, _bias_of(mask, rows), scale)
    by_head = rows.reshape(len(rows), -1, new, rows.shape[-1])
    fresh = (part[:, :, -new:].repeat_interleave(rows.shape[2] // new, 1) for part in (key, value))
    output, log = getattr(torch, _FLASH)(by_head, *fresh, is_causal=True, scale=scale)
    among_new = output.reshape(rows.shape), log.reshape(rows.shape[:3])
    if key.shape[2] == new:
        return among_new
    return _merged(
        among_new, attend_to_part(rows, key[:, :, :-new], value[:, :, :-new], None, scale)
    )


def _merged(first: Attended, second: Attended) -> Attended:
    """Return attention to two parts together. The second's weight is sigmoid(L2 - L1)."""
    weight = (second[1] - first[1]).sigmoid_()[..., None].to(first[0].dtype)
    return first[0].lerp_(second[0], weight), torch.logaddexp(first[1], second[1])


def _is_long_and_causal(rows: Rows, mask: Mask, new: int) -> bool:
    """Whether a CPU's pass of many tokens hides only later ones. The mask keeps the answer."""
    if new < _LONG_PASS or not rows.is_cpu or torch.is_grad_enabled() or not hasattr(torch, _FLASH):
        return False
    if "is_causal" not in vars(mask):
        causal = torch.ones_like(mask, dtype=torch.bool).tril(mask.shape[-1] - new)
        vars(mask)["is_causal"] = mask.dtype == torch.bool and torch.equal(mask, causal)
    return vars(mask)["is_causal"]


def _bias_of(mask: Mask, rows: Rows) -> Float[Tensor, "#batch 1 row all"]:
    """Return a mask as the kernel takes it. The mask keeps this, for the pass's other layers."""
    name = f"bias for {rows.shape[2]} rows"
    if name not in vars(mask):
        bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        vars(mask)[name] = bias.to(rows.dtype).repeat(1, 1, rows.shape[2] // mask.shape[2], 1)
    return vars(mask)[name]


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
            original = str(getattr(config, "_attn_implementation", None))
            has_eager = hasattr(sys.modules[type(layer).__module__], "eager_attention_forward")
            if not {"sdpa": untouched, "eager": has_eager}.get(original):
                continue
            if id(config) not in copies:
                copies[id(config)] = copy.copy(config)
                copies[id(config)]._attn_implementation_internal = _STAND_INS[original]
            undo.callback(vars(layer).update, config=config)
            vars(layer)["config"] = copies[id(config)]
        yield


def attention_layers(blocks: nn.Module) -> list[nn.Module]:
    """Return the attention modules inside these blocks."""
    return [part for part in blocks.modules() if type(part).__name__.endswith("Attention")]
