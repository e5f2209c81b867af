"""One forward pass of a transformers model, with edits and captures at its sites."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cotinterp.engine.attention import grouped_attention
from cotinterp.engine.bridge import find_sublayers
from cotinterp.engine.cache import Batch, Past, is_recurrent
from cotinterp.engine.edits import Placement
from cotinterp.engine.packing import packed
from cotinterp.engine.sites import KINDS, SUBLAYER_KINDS, Hidden, Site, Tap, tap_block, tap_input
from cotinterp.errors import InputError

_CPU_CACHE_BYTES = 1 << 30
_PASSES_THAT_REPAY_PACKING = 12


@dataclass(frozen=True)
class Feed:
    """What one row takes in a pass."""

    ids: Sequence[int]
    placements: Sequence[Placement] = ()
    read: Sequence[int] = ()
    """The indices, within `ids`, whose logits are wanted."""


class Network:
    """A causal language model as the engine sees it: blocks, sizes and a way to run them."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config(decoder=True)
        self.decoder = module.get_decoder()
        self.blocks = _find_blocks(self.decoder, self.config.num_hidden_layers)
        self.recurrent = is_recurrent(module.config)
        self.n_layers = len(self.blocks)
        self.width: int = self.config.hidden_size
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are on `meta`, and move inputs for themselves."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def learned_positions(self) -> bool:
        tables = (name for name, m in self.decoder.named_children() if isinstance(m, nn.Embedding))
        return any(name == "wpe" or "pos" in name for name in tables)

    def cache_budget(self) -> int:
        """How many positions to keep keys and values for at once, over all rows."""
        heads = self.config.num_attention_heads
        size = getattr(self.config, "head_dim", None) or self.width // heads
        size *= getattr(self.config, "num_key_value_heads", None) or heads
        room = _CPU_CACHE_BYTES
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            room = (total - torch.cuda.memory_allocated(self.device)) // 3
        return room // (2 * size * self.n_layers * self.module.dtype.itemsize)

    def check_ids(self, ids: Sequence[int], what: str, more: int = 0) -> None:
        """Refuse ids outside the vocabulary, or that with `more` tokens pass the context."""
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        if not ids:
            raise InputError(f"{what} is empty.")
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(f"{what} holds an id outside the vocabulary, 0 to {vocabulary - 1}.")
        if self.context is not None and len(ids) + more > self.context:
            extra = f" and needs room for {more} more" if more else ""
            raise InputError(
                f"{what} has {len(ids)} tokens{extra}, past the model's context length of "
                f"{self.context}."
            )

    def check_sites(self, sites: Iterable[Site]) -> Sequence[Mapping[str, nn.Module]]:
        """Refuse a site that this architecture lacks. Gives the sublayers, if any site is one."""
        inner = [site for site in sites if site.kind in SUBLAYER_KINDS]
        for site in inner:
            if site.kind not in self._sublayers[site.layer]:
                raise InputError(f"{self.config.model_type} models have no site {site}.")
        return self._sublayers if inner else ()

    @contextmanager
    def running(self, passes: int = 0) -> Iterator[None]:
        """No gradients and no dropout, for about this many small passes. All is put back after."""
        training = [module for module in self.module.modules() if module.training]
        with torch.no_grad(), grouped_attention(), ExitStack() as stack:
            for module in training:
                stack.callback(setattr, module, "training", True)
                module.training = False
            if passes >= _PASSES_THAT_REPAY_PACKING:
                stack.enter_context(packed(self.module))
            yield

    def batch(self, pasts: Sequence[Past], room: int = 0) -> Batch:
        return Batch(self.module.config, pasts, room)

    def forward(
        self,
        batch: Batch,
        feeds: Sequence[Feed],
        sites: Sequence[Site] = (),
        skip_mlps: bool = False,
    ) -> tuple[Float[Tensor, "read vocab"], Float[Tensor, "site batch position width"]]:
        """Run the feeds. Gives the logits that they ask for, in order, and the sites after edits.

        `skip_mlps` is for passes in which every block's input is replaced and no logits are read.
        """
        width = max(len(feed.ids) for feed in feeds)
        shape = (len(sites), len(feeds), width, self.width)
        captured = torch.empty(shape, dtype=self.module.dtype, device=self.device)
        writes = _writes(batch.lengths, feeds)
        slots = dict(zip(sites, captured, strict=True))
        fired: Counter[Site] = Counter()

        def visit(site: Site, hidden: Hidden) -> Hidden:
            fired[site] += 1
            if site in writes:
                hidden = hidden.clone()
                for row, columns, placement, first in writes[site]:
                    hidden[row, columns] = placement.edit.apply(hidden[row, columns], first)
            if site in slots:
                slots[site].copy_(hidden)
            return hidden

        taps = {site: partial(visit, site) for site in (*writes, *slots)}
        positions, mask = batch.advance([len(feed.ids) for feed in feeds])
        ids = torch.tensor([[*feed.ids, *[0] * (width - len(feed.ids))] for feed in feeds])
        read = [row * width + index for row, feed in enumerate(feeds) for index in feed.read]
        with self._tapped(taps, self.check_sites(taps)) as hooks:
            hooks.enter_context(self.decoder.register_forward_hook(partial(_keep_only, read)))
            for mlp in [getattr(b, "mlp", None) for b in self.blocks] if skip_mlps else ():
                if mlp is not None:  # one position's output broadcasts, and is then overwritten
                    tap_input(mlp, lambda hidden: hidden[:, :1].contiguous(), hooks)
            logits = self.module(
                input_ids=ids.to(self.device),
                position_ids=positions.to(self.device),
                attention_mask=mask.to(self.device, torch.long),
                past_key_values=batch.cache,
                use_cache=True,
            ).logits[0]
        for site in taps:
            if fired[site] != 1:
                raise RuntimeError(f"The hook at {site} fired {fired[site]} times in one pass.")
        return _checked(logits, len(read)), captured

    @contextmanager
    def _tapped(
        self, taps: Mapping[Site, Tap], sublayers: Sequence[Mapping[str, nn.Module]]
    ) -> Iterator[ExitStack]:
        with ExitStack() as hooks:
            for site in sorted(taps, key=lambda site: KINDS.index(site.kind)):
                inner = sublayers[site.layer] if sublayers else {}
                tap_block(site.kind, self.blocks[site.layer], inner, taps[site], hooks)
            yield hooks

    @cached_property
    def _sublayers(self) -> list[dict[str, nn.Module]]:
        """Each block's inner sites, once it is seen that they add up to the block's output."""
        sublayers = find_sublayers(self.module, self.blocks)
        seen: dict[Site, Hidden] = {}

        def record(site: Site, hidden: Hidden) -> Hidden:
            seen[site] = hidden.to("cpu", torch.float32, copy=True)
            return hidden

        kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
        sites = [[Site(layer, kind) for kind in kinds] for layer in range(self.n_layers)]
        taps = {site: partial(record, site) for row in sites for site in row}
        with self.running(), self._tapped(taps, sublayers):
            self.module(input_ids=torch.arange(1, 5, device=self.device)[None], use_cache=False)
        for row in sites:
            if silent := [site for site in row if site not in seen]:
                raise RuntimeError(f"The hook at {silent[0]} fired 0 times in one pass.")
            pre, attention, mlp, post = (seen[site] for site in row)
            slack = 8 * torch.finfo(self.module.dtype).eps * (pre.norm() + post.norm())
            if attention.shape != mlp.shape or (pre + attention + mlp - post).norm() > slack:
                raise InputError(
                    f"In layer {row[0].layer} of this {self.config.model_type} model, input plus "
                    "attention plus MLP is not the block's output, so only hook_resid_pre and "
                    "hook_resid_post are offered. The others are on model.bridge."
                )
        return sublayers


def _find_blocks(decoder: nn.Module, count: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"{type(decoder).__name__} has no list of {count} transformer blocks.")


def _writes(
    starts: Sequence[int], feeds: Sequence[Feed]
) -> dict[Site, list[tuple[int, list[int], Placement, int]]]:
    """By site: the row, its columns in this pass, the placement and its progress so far."""
    writes: dict[Site, list[tuple[int, list[int], Placement, int]]] = {}
    for row, (start, feed) in enumerate(zip(starts, feeds, strict=True)):
        for placement in feed.placements:
            first, positions = placement.within(start, start + len(feed.ids))
            columns = [position - start for position in positions]
            for site in placement.sites if columns else ():
                writes.setdefault(site, []).append((row, columns, placement, first))
    return writes


def _keep_only(read: list[int], _: nn.Module, args: tuple, output: Any) -> None:
    """Hand the head only the states whose logits are read; it still applies its own capping."""
    output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[read][None]


def _checked(logits: Float[Tensor, "read vocab"], count: int) -> Float[Tensor, "read vocab"]:
    if len(logits) != count:
        raise RuntimeError(f"The model gave logits for {len(logits)} positions, not {count}.")
    if not logits.amax(dim=-1).isfinite().all():
        raise InputError(
            f"The model's logits are not finite in {logits.dtype}. "
            "Load it in bfloat16 or float32, or make any edit smaller."
        )
    return logits.float()
