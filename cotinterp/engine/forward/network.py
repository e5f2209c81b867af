"""One forward pass of a transformers model, with edits and captures at its sites."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from cotinterp.engine import identity, memory
from cotinterp.engine.bridge import refuse_hooks
from cotinterp.engine.edits import Edits, Knockout, Placement, edits_by_row, place
from cotinterp.engine.fast import fused_block
from cotinterp.engine.fast.attention import grouped_attention, takes_a_stem
from cotinterp.engine.fast.packing import packed
from cotinterp.engine.forward.cache import Batch, Past, common_stem, layer_kinds
from cotinterp.engine.forward.layout import NO_SKIP, Layout, Skip
from cotinterp.engine.forward.masking import Hiding, knock_out
from cotinterp.engine.forward.thoughts import Thoughts
from cotinterp.engine.sites import STREAMS, Hidden, Site, Tap, have_foreign_hooks, tap_output
from cotinterp.errors import InputError, NotFiniteError, TooLongError
from cotinterp.progress import count_tokens
from cotinterp.traces.edits import Edit
from cotinterp.traces.spans import Turn
from cotinterp.traces.trace import Trace, check_has_ids

SHORTEST_STEM = 48
FEWEST_ON_A_STEM = 4
_LEAST_STEM_SAVING_ON_A_GPU = 32_768
"""Reading so many positions' keys takes about as long as the kernels that a stem adds."""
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
    """Attention that does not copy the keys of grouped heads."""
    chunks: bool = False
    """Several tokens in one pass after a cached past. Otherwise they go one at a time."""
    batches: bool = False
    """Several rows in one pass, with padding."""
    skipped_mlps: bool = False
    """Passes that make only keys and values, when every block's input is put in."""
    stems: bool = False
    """One copy of the keys of a prefix that a whole batch shares."""
    pages: bool = False
    """Decoding steps that attend to the cache's pages where they lie, and not to a copy."""
    fixed_shapes: bool = False
    """Decoding steps that a GPU can record as a graph."""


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
        self.n_layers: int = self.config.num_hidden_layers
        self.decoder, self.blocks = _find_blocks(module.get_decoder(), self.n_layers)
        self.layout = Layout(module, self.blocks, self._probe)
        self.thoughts = Thoughts(module, self.decoder)
        caches = set(layer_kinds(module.config))
        self.recurrent = LinearAttentionLayer in caches
        """Whether padding after a sequence would enter the model's state."""
        self._attends_to_everything = caches <= {DynamicLayer}
        self.width: int = self.config.hidden_size
        self.context: int | None = _context(self.config)
        self._frozen_weights: dict[str, str] | None = None
        self.bridges: list[Any] = []
        """TransformerBridges on its weights, whose hooks its passes would not fire."""
        self.least_stem_saving = 0 if self.device.type == "cpu" else _LEAST_STEM_SAVING_ON_A_GPU
        self.spare_stepper: Any = None
        """The cache and the graphs of the last call that decoded, for the next one."""

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are on `meta`, and move inputs for themselves."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def learned_positions(self) -> bool:
        """Whether the model adds an embedding of the position to that of the token."""
        tables = (name for name, m in self.decoder.named_children() if isinstance(m, nn.Embedding))
        return any(name == "wpe" or "pos" in name for name in tables)

    def shares_stem(self, rows: int, length: int) -> bool:
        """Whether so many rows should hold a prefix of this length, which they share, only once."""
        if rows < FEWEST_ON_A_STEM or length < SHORTEST_STEM:
            return False
        allowed = self.paths.stems and self._attends_to_everything and takes_a_stem(self.config)
        return allowed and self.paths.grouped_attention and rows * length >= self.least_stem_saving

    @property
    def block_inputs(self) -> list[Site]:
        """The sites that hold all that each block is given."""
        kind = "resid_pre" if self.layout.streams == 1 else STREAMS
        return [Site(layer, kind) for layer in range(self.n_layers)]

    def site_bytes(self, site: Site) -> int:
        """Return the size of a site's activation at one position. Refuse one that it lacks."""
        return self.layout.width(site) * self.module.dtype.itemsize

    def cache_budget(self) -> int:
        """Return how many positions to keep keys and values for, over all rows."""
        return memory.cache_budget(self.module, self.device)

    def facts(self) -> dict[str, Any]:
        """Return what decides its activations: its config, and digests of all its weights."""
        weights = self._frozen_weights or identity.weight_facts(self.module)
        return weights | identity.config_facts(self.module)

    def weight_sample(self) -> str:
        """Return the `weights` of its `facts`, without reading every weight."""
        frozen = self._frozen_weights
        return frozen["weights"] if frozen else identity.weight_sample(self.module)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Promise that the weights stay as they are, so that they are digested only once."""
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

    def place(
        self, edits: Sequence[Edit], turns: Sequence[Turn], limit: int | None = None
    ) -> list[Placement]:
        """Check edits against this model, and find where they act in a row with these turns."""
        return [place(edit, turns, limit, self.layout) for edit in edits]

    def place_on(self, traces: Sequence[Trace], edits: Edits = None) -> list[list[Placement]]:
        """Check finished traces, and place the edits of each: `edits`, or else those it has."""
        placed = []
        for trace, replacing in zip(traces, edits_by_row(edits, len(traces)), strict=True):
            check_has_ids(trace)
            self.check_ids(trace.ids, f"Trace {trace.id}")
            if replacing is None:
                placed.append(self.place(trace.edits, trace.turns))
            else:
                placed.append(self.place(replacing, trace.turns, len(trace.ids)))
        return placed

    @contextmanager
    def running(self, passes: int = 0, rows: int = _ROWS_THAT_REPAY_PACKING) -> Iterator[None]:
        """Prepare for about so many small passes, with no gradients or dropout. Undo it after."""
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
            if passes >= _PASSES_THAT_REPAY_PACKING and self.device.type == "cuda":
                stack.enter_context(fused_block.fused_blocks(self.module))
            yield

    def batch(self, pasts: Sequence[Past], stem: bool = True) -> Batch:
        """Return a batch of rows that go on from these pasts."""
        possible = stem and self.shares_stem(len(pasts), min(past.length for past in pasts))
        shared = common_stem(pasts) if possible else Past()
        worthwhile = self.shares_stem(len(pasts), shared.length)
        return Batch(self.module.config, pasts, shared if worthwhile else Past())

    def not_finite(self) -> NotFiniteError:
        """Return the error for logits that have overflowed."""
        return NotFiniteError(
            f"The model's logits are not finite in {self.module.dtype}. "
            "Load it in bfloat16 or float32, or make any edit smaller."
        )

    def forward(
        self, batch: Batch, feeds: Sequence[Feed], sites: Sequence[Site] = (), skip: Skip = NO_SKIP
    ) -> tuple[Float[Tensor, "read vocab"], Float[Tensor, "batch position captured"]]:
        """Make a pass. Return the logits that the feeds ask for, and the sites after edits.

        The sites lie side by side, since they may differ in width.
        """
        counts = [len(feed.ids) for feed in feeds]
        width = max(counts)
        edits, hidings = _edits_in_pass(batch.lengths, feeds)
        ids = torch.tensor([[*feed.ids, *[0] * (width - len(feed.ids))] for feed in feeds])
        positions, mask = batch.layout(counts)
        read = [row * width + index for row, feed in enumerate(feeds) for index in feed.read]
        tapped = [*edits, *sites]
        self.layout.check(tapped)  # it may make a pass, which must come before the hooks below
        with ExitStack() as hooks:
            if width > 1 and self.device.type == "cpu":
                hooks.enter_context(fused_block.needing(self._needed(counts, read, tapped)))
            self.layout.skip(skip, hooks)
            if hidings:
                knock_out(self.blocks, hidings, batch.width + width, hooks)
            self.thoughts.feed_back(batch, [feed.ids for feed in feeds], hooks)
            self.read_only(read, hooks)
            ids, positions, mask = (tensor.to(self.device) for tensor in (ids, positions, mask))
            stem = {"stem": batch.stem} if batch.stem else {}
            logits, captured = self.run(batch.cache, ids, positions, mask, sites, edits, **stem)
        if batch.stem and batch.stem.uses != self.n_layers - skip.below:
            raise RuntimeError("A layer did not attend to the batch's shared prefix.")
        work = WORK_WITHOUT_MLP if skip.mlps else 1 - skip.below / self.n_layers
        count_tokens(sum(counts) * work)
        if len(logits) != len(read):
            raise RuntimeError(f"The model gave {len(logits)} rows of logits, not {len(read)}.")
        return logits, captured

    def run(
        self,
        cache: Any,
        ids: Int[Tensor, "batch position"],
        positions: Int[Tensor, "batch position"],
        mask: Shaped[Tensor, "batch ..."] | None,
        sites: Sequence[Site],
        edits: Mapping[Site, Sequence[Tap]],
        **options: Any,
    ) -> tuple[Float[Tensor, "_ vocab"], Float[Tensor, "batch position captured"]]:
        """Call the module, with each site's edits. This itself needs nothing of the host."""
        widths = list(map(self.layout.width, sites))
        captured = torch.empty(*ids.shape, sum(widths), dtype=self.module.dtype, device=ids.device)
        slots: dict[Site, list[tuple[range, Hidden]]] = {}
        for site, slot in zip(sites, captured.split(widths, dim=-1) if sites else (), strict=True):
            slots.setdefault(site.whole, []).append((self.layout.columns(site), slot))
        fired: Counter[Site] = Counter()
        visit = partial(_edit_and_capture, edits, slots, fired)
        taps = {site: partial(visit, site) for site in (*edits, *slots)}
        with ExitStack() as hooks:
            self.layout.tap(taps, hooks)
            logits = self.module(
                input_ids=ids,
                position_ids=positions,
                attention_mask=mask,
                past_key_values=cache,
                use_cache=True,
                **options,
            ).logits
        for site in taps:
            if fired[site] != 1:
                raise RuntimeError(f"The hook at {site} fired {fired[site]} times in one pass.")
        return logits.flatten(0, 1).float(), captured

    def read_only(self, read: list[int], hooks: ExitStack) -> None:
        """Hook a pass to make logits only at these places, counted through the whole batch."""

        def keep(_: nn.Module, args: tuple, output: Any) -> None:  # the head still does any capping
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[read][None]

        hooks.enter_context(self.decoder.register_forward_hook(keep))

    def _needed(self, counts: list[int], read: list[int], sites: list[Site]) -> fused_block.Needed:
        """Return where each block's output matters: not at padding, nor the last one's unread."""
        real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        needed = {} if real.all() else dict.fromkeys(self.blocks, real.flatten().nonzero()[:, 0])
        after = (self.decoder, *self.decoder.children(), self.blocks[-1])
        used = Site(self.n_layers - 1, "resid_post") in sites or self.thoughts.token is not None
        if not used and not have_foreign_hooks(after):
            needed[self.blocks[-1]] = torch.tensor(read, dtype=torch.long)
        return needed

    def _probe(self) -> Float[Tensor, "position vocab"]:
        """Return the logits of a plain pass over a few tokens."""
        with self.running():
            ids = torch.arange(1, 5, device=self.device)[None]
            return self.module(input_ids=ids, use_cache=False).logits[0].float()

    def unembed(self, states: Float[Tensor, "state width"]) -> Float[Tensor, "state vocab"]:
        """Return the logits if these were the last block's output, with norm, head and capping."""
        if self.layout.streams > 1:
            raise InputError(f"The head of a {self.layout.name} model reads several streams.")
        ids = torch.zeros(len(states), 1, dtype=torch.long, device=self.device)
        with ExitStack() as hooks:
            self.layout.skip(self.layout.below(self.n_layers), hooks)
            tap_output(self.blocks[-1], lambda hidden: states[:, None].to(hidden), hooks)
            return self.module(input_ids=ids, use_cache=False).logits[:, 0].float()


def _settle_vector_maths() -> None:
    """Make MKL's first call of each function on a single thread.

    If it is on several, one may get a coarse kernel. In one process in forty, rotary angles were
    then off by 1e-4 (pytorch/pytorch#188792).
    """
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt):
        function(torch.ones(1, dtype=torch.float32, device="cpu"))


def _find_blocks(root: Any, count: int) -> tuple[nn.Module, nn.ModuleList]:
    """Return the module that runs the blocks, and the blocks."""
    for owner in root.modules():
        for child in owner.children():
            if isinstance(child, nn.ModuleList) and len(child) == count:
                return owner, child
    raise InputError(f"{root.config.model_type} models have no list of {count} blocks.")


def _context(config: Any) -> int | None:
    """Return the most tokens that a sequence may have, if the config says.

    Past its original length, LongRoPE changes the frequencies of the whole pass. A row would then
    depend on its batch and its chunks, so that length is the limit.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def _edits_in_pass(
    starts: Sequence[int], feeds: Sequence[Feed]
) -> tuple[dict[Site, list[Tap]], list[Hiding]]:
    """Return the edits that act in a pass whose rows begin at `starts`, in that pass's columns."""
    edits: dict[Site, list[Tap]] = {}
    hidings = []
    for row, (start, feed) in enumerate(zip(starts, feeds, strict=True)):
        for placement in feed.placements:
            first, positions = placement.within(start, start + len(feed.ids))
            if not positions:
                continue
            edit = placement.edit
            columns = [position - start for position in positions]
            if isinstance(edit, Knockout) and edit.keys:
                keys = range(edit.keys.start - start, edit.keys.stop - start)
                hidings.append((row, columns, keys))
            unbroken = columns[-1] - columns[0] < len(columns)  # a slice sends nothing to a GPU
            where = row, slice(columns[0], columns[-1] + 1) if unbroken else columns
            for site in placement.sites:
                taps = edits.setdefault(site, [torch.clone])
                taps.append(partial(_edit_in_place, placement, where, first))
    return edits, hidings


def _edit_in_place(edit: Placement, where: tuple[Any, ...], first: int, hidden: Hidden) -> Hidden:
    """Apply an edit to some columns of one row, when it has acted at `first` positions before."""
    hidden[where] = edit.apply(hidden[where], first)
    return hidden


def _edit_and_capture(
    edits: Mapping[Site, Sequence[Tap]],
    slots: Mapping[Site, Sequence[tuple[range, Float[Tensor, "batch position _"]]]],
    fired: Counter[Site],
    site: Site,
    hidden: Hidden,
) -> Hidden:
    """Count a site's firing, make its edits, and then capture the columns that each slot takes."""
    fired[site] += 1
    for edit in edits.get(site, ()):
        hidden = edit(hidden)
    for columns, slot in slots.get(site, ()):
        slot.copy_(hidden[..., columns.start : columns.stop])
    return hidden
