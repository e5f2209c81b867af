"""A Llama-style block in half the operations. On a CPU their overhead is a fifth of a step.

The lean form uses the block's own weights and linear layers. It gives way to the block's own
`forward` whenever something could tell the two apart: gradients, or a hook inside the block.
Its MLP can also pass over the positions whose output nothing will read; where that is all of them,
the block makes only its keys and values.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cotinterp.engine.fast.attention import GROUPED
from cotinterp.engine.forward.sites import Hidden, is_foreign

_BLOCKS = [f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")]
_Heads = Float[Tensor, "batch _ position dim"]
_Angles = Float[Tensor, "#batch position dim"]
Needed = Mapping[nn.Module, Int[Tensor, " _"]]
"""By block, the positions that matter, counted through the whole batch. By default all do."""
_needed: ContextVar[Needed | None] = ContextVar("needed", default=None)


@contextmanager
def needing(positions: Needed) -> Iterator[None]:
    token = _needed.set(positions)
    try:
        yield
    finally:
        _needed.reset(token)


def _normalized(norm: Any, rows: Float[Tensor, "*batch dim"]) -> Float[Tensor, "*batch dim"]:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    scale = length.square_().div_(rows.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (rows * scale).mul_(norm.weight)


class _Rotation:
    """The rotary embedding, with the sines' signs worked out once for all layers of a pass."""

    def __init__(self) -> None:
        self.angles: object = None

    def __call__(self, heads: _Heads, angles: tuple[_Angles, _Angles]) -> _Heads:
        half = heads.shape[-1] // 2
        if angles is not self.angles:
            self.angles, self.cos, self.sin = angles, angles[0][:, None], angles[1][:, None].clone()
            self.sin[..., :half].neg_()
        return (heads * self.cos).addcmul_(heads.roll(half, -1), self.sin)


class _Lean:
    def __init__(self, block: Any, rotate: _Rotation) -> None:
        self.block, self.own = block, block.forward
        self.rotate, self.attention = rotate, block.self_attn
        self.norms = block.input_layernorm, block.post_attention_layernorm
        self.head_norms = [getattr(self.attention, f"{name}_norm", None) for name in "qk"]
        self.inputs = [getattr(self.attention, f"{name}_proj") for name in "qkv"]
        self.output = self.attention.o_proj
        self.mlp = block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj
        inner = [part for part in block.modules() if part is not block]
        self.hooks = [t for part in inner for t in (part._forward_hooks, part._forward_pre_hooks)]
        self.hooks += [_global_forward_hooks, _global_forward_pre_hooks]

    @property
    def kind(self) -> tuple[object, ...]:
        """What tells one block of a model from another, other than its weights."""
        return tuple(getattr(self.attention, name, None) for name in ("use_rope", "sliding_window"))

    @property
    def watched(self) -> bool:
        return any(is_foreign(hook) for table in self.hooks if table for hook in table.values())

    def __call__(self, hidden_states: Hidden, *args: Any, **given: Any) -> Hidden:
        if self.watched or args or torch.is_grad_enabled() or self.attention.training:
            return self.own(hidden_states, *args, **given)
        rows, needed = (
            _normalized(self.norms[0], hidden_states),
            (_needed.get() or {}).get(self.block),
        )
        if needed is not None and not len(needed):
            self._remembered(rows, given["position_embeddings"], given.get("past_key_values"))
            if (stem := given.get("stem")) is not None:
                stem.uses += 1  # there was nothing to attend to it with
            return hidden_states
        middle = self._attended(rows, **given).add_(hidden_states)
        if needed is None:
            return self._fed_forward(middle).add_(middle)
        rows = middle.flatten(0, 1)
        return rows.index_add_(0, needed, self._fed_forward(rows[needed])).view_as(middle)

    def _fed_forward(self, middle: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        rows, (gate, up, down) = _normalized(self.norms[1], middle), self.mlp
        gated = nn.functional.silu(gate.forward(rows), inplace=True).mul_(up.forward(rows))
        return down.forward(gated)

    def _attended(
        self,
        rows: Hidden,
        position_embeddings: tuple[_Angles, _Angles],
        attention_mask: Any = None,
        past_key_values: Any = None,
        **given: Any,
    ) -> Hidden:
        attention, query = self.attention, self._heads(0, rows, position_embeddings)
        key, value = self._remembered(rows, position_embeddings, past_key_values)
        mixed, _ = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation](
            attention, query, key, value, attention_mask, scaling=attention.scaling, **given
        )
        return self.output.forward(mixed.reshape(*rows.shape[:2], -1))

    def _remembered(
        self, rows: Hidden, angles: tuple[_Angles, _Angles], cache: Any
    ) -> tuple[Float[Tensor, "batch shared all dim"], Float[Tensor, "batch shared all dim"]]:
        """Put these rows' keys and values into the cache. Gives all that it then holds."""
        key, value = self._heads(1, rows, angles), self._heads(2, rows, angles)
        return (key, value) if cache is None else cache.update(key, value, self.attention.layer_idx)

    def _heads(self, kind: int, rows: Hidden, angles: tuple[_Angles, _Angles]) -> _Heads:
        """The queries (0), the keys (1) or the values (2)."""
        shape = (*rows.shape[:2], -1, self.attention.head_dim)
        heads = self.inputs[kind].forward(rows).view(shape).transpose(1, 2)
        if kind == 2:
            return heads
        if (norm := self.head_norms[kind]) is not None:
            heads = _normalized(norm, heads)
        positioned = getattr(self.attention, "use_rope", True)  # not SmolLM3's every fourth layer
        return self.rotate(heads, angles) if positioned else heads


def is_lean(block: nn.Module) -> bool:
    """Whether the block would now run in its lean form."""
    form = vars(block).get("forward")
    return isinstance(form, _Lean) and not form.watched


def _suits(block: Any) -> bool:
    """Only transformers' own blocks, as it made them, with nothing but linear layers changed."""
    if type(block).__name__ not in _BLOCKS:
        return False
    config = block.self_attn.config
    parts = [part for part in block.modules() if type(part) is not nn.Linear]
    return (
        config.hidden_act == "silu"
        and config._attn_implementation in ("sdpa", GROUPED)
        and all(type(part).__module__.startswith("transformers.") for part in parts)
        and not any("forward" in vars(part) for part in parts)
        and all((p.device.type, p.dtype) == ("cpu", torch.float32) for p in block.parameters())
    )


@torch.no_grad()
def _is_exact(block: Any, lean: _Lean) -> bool:
    """Guards against a version of transformers whose block does something more."""
    stream = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 5, block.hidden_size, generator=stream)
    angles = tuple(torch.randn(2, 1, 5, block.self_attn.head_dim, generator=stream))
    expected = lean.own(hidden, position_embeddings=angles)
    error = lean(hidden, position_embeddings=angles) - expected
    return bool(error.norm() <= 1e-5 * expected.norm())


@contextmanager
def lean_blocks(module: nn.Module) -> Iterator[None]:
    rotate = _Rotation()
    forms = {block: _Lean(block, rotate) for block in module.modules() if _suits(block)}
    kinds = {lean.kind: (block, lean) for block, lean in forms.items() if not lean.watched}
    try:
        if kinds and all(_is_exact(*example) for example in kinds.values()):
            for block, lean in forms.items():
                vars(block)["forward"] = lean
        yield
    finally:
        for block in forms:
            vars(block).pop("forward", None)
