"""What a model's blocks are made of, found by probing it: inner sites, and what may be skipped."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cotinterp.engine.bridge import find_sublayers
from cotinterp.engine.fast import fused_block as lean
from cotinterp.engine.forward.cache import shares_keys
from cotinterp.engine.forward.sites import (
    HEADS,
    STREAMS,
    SUBLAYER_KINDS,
    Hidden,
    Site,
    Tap,
    on_streams,
    swap_forward,
    tap_block,
    tap_input,
    tap_order,
)
from cotinterp.errors import InputError


@dataclass(frozen=True)
class Skip:
    """Work that a pass leaves out, because edits overwrite its results."""

    below: int = 0
    """The blocks before this one, whose input is replaced. Nothing may later run them."""
    mlps: bool = False
    """Every MLP, where every block's input is replaced and no logits are read."""


NO_SKIP = Skip()


class Layout:
    """`probe` runs the model on a few tokens. Each thing is found out when first asked for."""

    def __init__(
        self, module: Any, blocks: nn.ModuleList, probe: Callable[[], Float[Tensor, "_ vocab"]]
    ) -> None:
        self.module, self.blocks, self.probe = module, blocks, probe
        self.config = module.config.get_text_config(decoder=True)
        self.name = self.config.model_type
        self.streams: int = getattr(self.config, "altup_num_inputs", 1)
        self._head_widths: dict[int, int] = {}

    def has(self, site: Site) -> bool:
        return site.kind not in SUBLAYER_KINDS or site.kind in self._sublayers[site.layer]

    def check(self, sites: Iterable[Site]) -> None:
        for site in sites:
            if not self.has(site):
                raise InputError(f"{self.name} models have no site {site}.")

    def width(self, sites: Sequence[Site]) -> int | None:
        """That of these sites, unless it is the residual stream's."""
        if sites and sites[0].kind == STREAMS:
            return self.streams * self.config.hidden_size
        if not sites or sites[0].kind != HEADS:
            return None
        self.check(sites)
        widths = {self._head_widths[site.layer] for site in sites}
        if len(widths) > 1:
            raise InputError(
                f"These layers' heads differ in size: {widths}. Take one kind of them."
            )
        return widths.pop()

    @contextmanager
    def tapped(self, taps: Mapping[Site, Tap]) -> Iterator[None]:
        self.check(taps)
        inner = any(site.kind in SUBLAYER_KINDS for site in taps)
        with self._tapped(taps, self._sublayers if inner else ()):
            yield

    def skip(self, skip: Skip, hooks: ExitStack) -> None:
        extras = self._extra_outputs if skip.below else None
        for block in self.blocks[: skip.below] if skip.below else ():
            swap_forward(block, partial(_unchanged, extras), hooks)
        if not skip.mlps:
            return
        hooks.enter_context(
            lean.needing(dict.fromkeys(self.blocks, torch.empty(0, dtype=torch.long)))
        )
        for block in self.blocks:
            if (mlp := getattr(block, "mlp", None)) is not None and not lean.is_lean(block):
                # One position's output broadcasts, and is then overwritten.
                tap_input(mlp, _first_position, hooks)

    def below(self, layer: int) -> Skip:
        """What to skip when this layer's input is replaced: nothing, if that would not be exact."""
        return Skip(below=layer) if self.layers_stand_alone else NO_SKIP

    @cached_property
    def layers_stand_alone(self) -> bool:
        """Whether a block takes nothing from those before it but the residual stream."""
        last, seen = Site(len(self.blocks) - 1, "resid_pre"), []

        def first_seen(hidden: Hidden) -> Hidden:
            seen.append(hidden.clone())
            return seen[0]

        if self.streams > 1 or shares_keys(self.module.config):
            return False
        with ExitStack() as hooks:
            hooks.enter_context(self.tapped({last: first_seen}))
            whole = self.probe()
            self.skip(Skip(below=last.layer), hooks)
            try:
                error = (self.probe() - whole).norm()
            except (TypeError, AttributeError):  # a block lacked what a skipped one gives it
                return False
        return bool(error <= 8 * torch.finfo(self.module.dtype).eps * whole.norm())

    @contextmanager
    def _tapped(
        self, taps: Mapping[Site, Tap], sublayers: Sequence[Mapping[str, nn.Module]]
    ) -> Iterator[None]:
        with ExitStack() as hooks:
            for site in sorted(taps, key=tap_order):
                inner = sublayers[site.layer] if sublayers else {}
                tap: Any = taps[site]
                if self.streams > 1:
                    active = None if site.kind == STREAMS else self.config.altup_active_idx
                    tap = partial(on_streams, tap, active)
                tap_block(site.kind, self.blocks[site.layer], inner, tap, hooks)
            yield

    @cached_property
    def _extra_outputs(self) -> int | None:
        """How many values a block returns after the residual stream; None if it is no tuple."""
        outputs: list[Any] = []
        with self.blocks[0].register_forward_hook(lambda _, args, output: outputs.append(output)):
            self.probe()
        return len(outputs[0]) - 1 if isinstance(outputs[0], tuple) else None

    @cached_property
    def _sublayers(self) -> list[dict[str, nn.Module]]:
        """Each block's inner sites, once it is seen that they add up to the block's output."""
        if self.streams > 1:
            raise InputError(
                f"A {self.name} block mixes several streams, so only hook_resid_pre and "
                "hook_resid_post are offered. The others are on model.bridge."
            )
        sublayers = find_sublayers(self.module, self.blocks)
        seen: dict[Site, Hidden] = {}

        def record(site: Site, hidden: Hidden) -> Hidden:
            seen[site] = hidden.to("cpu", torch.float32, copy=True)
            return hidden

        kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
        sites = [[Site(layer, kind) for kind in kinds] for layer in range(len(self.blocks))]
        heads = [Site(layer, HEADS) for layer, inner in enumerate(sublayers) if HEADS in inner]
        taps = {site: partial(record, site) for row in (*sites, heads) for site in row}
        with self._tapped(taps, sublayers):
            self.probe()
        for site in heads:
            if site in seen:
                self._head_widths[site.layer] = seen[site].shape[-1]
            else:
                del sublayers[site.layer][HEADS]
        for row in sites:
            if silent := [site for site in row if site not in seen]:
                raise RuntimeError(f"The hook at {silent[0]} fired 0 times in one pass.")
            pre, attention, mlp, post = (seen[site] for site in row)
            slack = 8 * torch.finfo(self.module.dtype).eps * (pre.norm() + post.norm())
            if attention.shape != mlp.shape or (pre + attention + mlp - post).norm() > slack:
                raise InputError(
                    f"In layer {row[0].layer} of this {self.name} model, input plus "
                    "attention plus MLP is not the block's output, so only hook_resid_pre and "
                    "hook_resid_post are offered. The others are on model.bridge."
                )
        return sublayers


def _unchanged(extras: int | None, hidden_states: Hidden, *args: Any, **kwargs: Any) -> Any:
    return hidden_states if extras is None else (hidden_states, *[None] * extras)


def _first_position(hidden: Hidden) -> Float[Tensor, "batch 1 width"]:
    return hidden[:, :1].contiguous()
