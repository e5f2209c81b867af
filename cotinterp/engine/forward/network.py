"""One forward pass of a transformers model, with edits and captures at its sites."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from cotinterp.engine import identity, memory
from cotinterp.engine.bridge import refuse_hooks
from cotinterp.engine.edits import Placement
from cotinterp.engine.fast import fused_block as lean
from cotinterp.engine.fast.attention import grouped_attention, takes_a_stem
from cotinterp.engine.fast.packing import packed
from cotinterp.engine.forward.batch import Batch, common_stem
from cotinterp.engine.forward.cache import Past, attends_to_everything, is_recurrent
from cotinterp.engine.forward.layout import NO_SKIP, Layout, Skip
from cotinterp.engine.forward.sites import STREAMS, Hidden, Site, have_foreign_hooks, tap_output
from cotinterp.engine.forward.thoughts import Thoughts
from cotinterp.engine.interventions import masking
from cotinterp.errors import InputError, NotFiniteError, TooLongError
from cotinterp.progress import count_tokens

Writes = Mapping[Site, Sequence[tuple[int, list[int], Placement, int]]]
"""By site: the row, its columns in this pass, the placement and its progress so far."""
_NO_WRITES: Writes = {}
_PASSES_THAT_REPAY_PACKING = 12
_ROWS_THAT_REPAY_PACKING = 4
WORK_WITHOUT_MLP = 0.1
"""What a token counts as in a pass that only makes its keys and values."""
_PASSES_THAT_REPAY_HALVING = 192


@dataclass(frozen=True)
class Feed:
    """What one row takes in a pass."""

    ids: Sequence[int]
    placements: Sequence[Placement] = ()
    read: Sequence[int] = ()
    """The indices, within `ids`, whose logits are wanted."""


@dataclass(frozen=True)
class FastPaths:
    """The shortcuts that may be taken on a model. `exactness` finds out which they are."""

    grouped_attention: bool = False
    chunks: bool = False
    """Several tokens in one pass after a cached past. Otherwise they go one at a time."""
    batches: bool = False
    """Several rows in one pass, with padding."""
    skipped_mlps: bool = False
    stems: bool = False
    fixed_shapes: bool = False


def _visit(
    writes: Writes,
    slots: Mapping[Site, Hidden],
    fired: Counter[Site],
    site: Site,
    hidden: Hidden,
) -> Hidden:
    """Count a site's firing, make its edits, and then capture it."""
    fired[site] += 1
    if site in writes:
        hidden = hidden.clone()
        for row, columns, placement, first in writes[site]:
            hidden[row, columns] = placement.edit.apply(hidden[row, columns], first)
    if site in slots:
        slots[site].copy_(hidden)
    return hidden


class Network:
    """A causal language model as the engine sees it: blocks, sizes and a way to run them."""

    def __init__(self, module: Any, cuda_graphs: bool = True) -> None:
        _settle_vector_maths()
        self.module, self.cuda_graphs = module, cuda_graphs
        self.config = module.config.get_text_config(decoder=True)
        layers = memory.layer_configs(self.config)
        if not hasattr(layers[0], "num_attention_heads"):
            raise InputError(
                f"{self.config.model_type} models have no attention; none is supported."
            )
        if getattr(self.config, "attn_temperature_tuning", False):
            raise InputError(
                f"{self.config.model_type} models scale attention by the index in the cache, "
                "which padding shifts."
            )
        self.paths = FastPaths()
        self.head_counts = {layer.num_attention_heads for layer in layers}
        self.decoder, self.blocks = _find_blocks(
            module.get_decoder(), self.config.num_hidden_layers
        )
        self.layout = Layout(module, self.blocks, self._probe)
        self.thoughts = Thoughts(module, self.decoder)
        self.recurrent = is_recurrent(module.config)
        self._full = attends_to_everything(module.config)
        self.n_layers = len(self.blocks)
        self.width: int = self.config.hidden_size
        self.context: int | None = _context(self.config)
        self._frozen_weights: dict[str, str] | None = None
        self.bridges: list[Any] = []
        """TransformerBridges on its weights, whose hooks its own passes would not fire."""

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are on `meta`, and move inputs for themselves."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def learned_positions(self) -> bool:
        tables = (name for name, m in self.decoder.named_children() if isinstance(m, nn.Embedding))
        return any(name == "wpe" or "pos" in name for name in tables)

    @property
    def shares_stems(self) -> bool:
        allowed = self.paths.stems and self.paths.grouped_attention
        return allowed and self._full and takes_a_stem(self.config, self.device)

    @property
    def block_inputs(self) -> list[Site]:
        """The sites that hold all that each block is given."""
        kind = "resid_pre" if self.layout.streams == 1 else STREAMS
        return [Site(layer, kind) for layer in range(self.n_layers)]

    @property
    def vector_bytes(self) -> int:
        return self.width * self.module.dtype.itemsize

    def cache_budget(self) -> int:
        return memory.cache_budget(self.module, self.device)

    def facts(self) -> dict[str, Any]:
        """What decides its activations: its config, and digests that read all its weights."""
        weights = self._frozen_weights or identity.weight_facts(self.module)
        return weights | identity.config_facts(self.module)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """A promise that the weights stay as they are, so that they are digested only once."""
        outer = self._frozen_weights
        self._frozen_weights = outer or identity.weight_facts(self.module)
        try:
            yield
        finally:
            self._frozen_weights = outer

    def check_ids(self, ids: Sequence[int], what: str, more: int = 0) -> None:
        """Refuse ids outside the vocabulary, or that with `more` tokens pass the context."""
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        if not ids:
            raise InputError(f"{what} is empty.")
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(f"{what} holds an id outside the vocabulary, 0 to {vocabulary - 1}.")
        if self.context is not None and len(ids) + more > self.context:
            extra = f" and needs room for {more} more" if more else ""
            raise TooLongError(
                f"{what} has {len(ids)} tokens{extra}, past the model's context length of "
                f"{self.context}."
            )

    @contextmanager
    def running(self, passes: int = 0, rows: int = _ROWS_THAT_REPAY_PACKING) -> Iterator[None]:
        """No gradients and no dropout, for about this many small passes. All is put back after."""
        for bridge in self.bridges:
            refuse_hooks(bridge)
        training = [module for module in self.module.modules() if module.training]
        with torch.no_grad(), ExitStack() as stack:
            if self.paths.grouped_attention:
                stack.enter_context(grouped_attention(self.blocks))
            for module in training:
                stack.callback(setattr, module, "training", True)
                module.training = False
            long = passes >= _PASSES_THAT_REPAY_HALVING
            if long or (passes >= _PASSES_THAT_REPAY_PACKING and rows >= _ROWS_THAT_REPAY_PACKING):
                stack.enter_context(packed(self.module, long))
            yield

    def batch(
        self, pasts: Sequence[Past], room: int = 0, static: bool = False, stem: bool = True
    ) -> Batch:
        shared = common_stem(pasts) if stem and self.shares_stems and not static else Past()
        return Batch(self.module.config, pasts, shared, room, self.device if static else None)

    def not_finite(self) -> NotFiniteError:
        return NotFiniteError(
            f"The model's logits are not finite in {self.module.dtype}. "
            "Load it in bfloat16 or float32, or make any edit smaller."
        )

    def forward(
        self,
        batch: Batch,
        feeds: Sequence[Feed],
        sites: Sequence[Site] = (),
        skip: Skip = NO_SKIP,
    ) -> tuple[Float[Tensor, "read vocab"], Float[Tensor, "site batch position width"]]:
        """Gives the logits that the feeds ask for, in order, and the sites after edits."""
        width, writes = max(len(feed.ids) for feed in feeds), _writes(batch.lengths, feeds)
        cuts = masking.cuts(batch.lengths, [(len(feed.ids), feed.placements) for feed in feeds])
        ids = torch.tensor([[*feed.ids, *[0] * (width - len(feed.ids))] for feed in feeds])
        positions, mask = batch.advance([len(feed.ids) for feed in feeds])
        read = [row * width + index for row, feed in enumerate(feeds) for index in feed.read]
        self.layout.check([*writes, *sites])  # its own pass must come before the hooks below
        with ExitStack() as hooks:
            if width > 1 and self.device.type == "cpu":
                hooks.enter_context(lean.needing(self._needed(feeds, read, [*writes, *sites])))
            self.layout.skip(skip, hooks)
            masking.knock_out(self.blocks if cuts else (), cuts, batch.width, hooks)
            self.thoughts.feed_back(batch, [feed.ids for feed in feeds], hooks)
            hooks.enter_context(self.decoder.register_forward_hook(partial(_keep_only, read)))
            ids, positions, mask = (tensor.to(self.device) for tensor in (ids, positions, mask))
            logits, captured = self.run(batch, ids, positions, mask, sites, writes)
        if batch.stem and batch.stem.uses % (self.n_layers - skip.below):
            raise RuntimeError("A layer did not attend to the batch's shared prefix.")
        work = WORK_WITHOUT_MLP if skip.mlps else 1 - skip.below / self.n_layers
        count_tokens(sum(len(feed.ids) for feed in feeds) * work)
        if len(logits) != len(read):
            raise RuntimeError(f"The model gave {len(logits)} rows of logits, not {len(read)}.")
        return logits, captured

    def run(
        self,
        batch: Batch,
        ids: Int[Tensor, "batch position"],
        positions: Int[Tensor, "batch position"],
        mask: Bool[Tensor, "batch _"],
        sites: Sequence[Site],
        writes: Writes = _NO_WRITES,
    ) -> tuple[Float[Tensor, "_ vocab"], Float[Tensor, "site batch position width"]]:
        """The pass itself. With no writes, it neither reads from the host nor waits for it."""
        shape = (len(sites), *ids.shape, self.layout.width(sites) or self.width)
        captured = torch.empty(shape, dtype=self.module.dtype, device=ids.device)
        slots = dict(zip(sites, captured, strict=True))
        fired: Counter[Site] = Counter()
        taps = {site: partial(_visit, writes, slots, fired, site) for site in (*writes, *slots)}
        with self.layout.tapped(taps):
            logits = self.module(
                input_ids=ids,
                position_ids=positions,
                attention_mask=mask,
                past_key_values=batch.cache,
                use_cache=True,
                **({"stem": batch.stem} if batch.stem else {}),
            ).logits
        if batch.stem and not batch.stem.uses:
            raise RuntimeError("No layer attended to the batch's shared prefix.")
        for site in taps:
            if fired[site] != 1:
                raise RuntimeError(f"The hook at {site} fired {fired[site]} times in one pass.")
        return logits.flatten(0, 1).float(), captured

    def _needed(self, feeds: Sequence[Feed], read: list[int], sites: Sequence[Site]) -> lean.Needed:
        """No block's output matters at padding, nor the last one's where no logits are read."""
        counts = torch.tensor([len(feed.ids) for feed in feeds])
        real = torch.arange(int(counts.max())) < counts[:, None]
        needed = {} if real.all() else dict.fromkeys(self.blocks, real.flatten().nonzero()[:, 0])
        after = (self.decoder, *self.decoder.children(), self.blocks[-1])
        used = Site(self.n_layers - 1, "resid_post") in sites or self.thoughts.token is not None
        if not used and not have_foreign_hooks(after):
            needed[self.blocks[-1]] = torch.tensor(read, dtype=torch.long)
        return needed

    def _probe(self) -> Float[Tensor, "position vocab"]:
        with self.running():
            ids = torch.arange(1, 5, device=self.device)[None]
            return self.module(input_ids=ids, use_cache=False).logits[0].float()

    def unembed(self, states: Float[Tensor, "state width"]) -> Float[Tensor, "state vocab"]:
        """The logits if these were the last block's output: its final norm, head and capping."""
        if self.layout.streams > 1:
            raise InputError(f"The head of a {self.layout.name} model reads several streams.")
        ids = torch.zeros(len(states), 1, dtype=torch.long, device=self.device)
        skip = self.layout.below(self.n_layers)
        with ExitStack() as hooks:
            self.layout.skip(skip, hooks)
            tap_output(self.blocks[-1], lambda hidden: states[:, None].to(hidden), hooks)
            return self.module(input_ids=ids, use_cache=False).logits[:, 0].float()


def _settle_vector_maths() -> None:
    """If MKL's first call of a function is on several threads, one may get a coarse kernel.

    In one process in forty, rotary angles were then off by 1e-4 (pytorch/pytorch#188792).
    """
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt):
        function(torch.ones(1, dtype=torch.float32, device="cpu"))


def _find_blocks(root: Any, count: int) -> tuple[nn.Module, nn.ModuleList]:
    """The module that runs the blocks, and the blocks."""
    for owner in root.modules():
        for child in owner.children():
            if isinstance(child, nn.ModuleList) and len(child) == count:
                return owner, child
    raise InputError(f"{root.config.model_type} models have no list of {count} blocks.")


def _context(config: Any) -> int | None:
    """Past its original length, LongRoPE changes the frequencies of the whole pass.

    A row would then depend on its batch and its chunks, so that length is the limit.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def _writes(starts: Sequence[int], feeds: Sequence[Feed]) -> Writes:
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
