"""Holding the engine against a plain pass, on the model that was loaded.

The engine continues from caches of its own, pads rows, and leaves out work. Whether each of these
gives what one plain pass gives depends on the architecture, its kernels and the version of
transformers, so none is trusted until it has been seen to. A fast path that fails is turned off,
and the model is then run more slowly. If even the slowest way fails, the model is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.decode import stepping
from cotinterp.engine.edits import Knockout, Patch, Placement
from cotinterp.engine.forward.batch import FEWEST_ON_A_STEM, SHORTEST_STEM
from cotinterp.engine.forward.cache import Past, Recurred
from cotinterp.engine.forward.layout import NO_SKIP, Skip
from cotinterp.engine.forward.network import FastPaths, Feed, Network
from cotinterp.engine.forward.sites import Site, without_users_hooks
from cotinterp.errors import InputError

Logits = Float[Tensor, "_ vocab"]
INCOMPATIBLE = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError)
"""What a model raises when it is called in a way that it was not written for."""
_LENGTH = 14
_PASTS = (6, 3, 9)
"""How many tokens of each row are run before the rest continue from the cache."""
_FEW = 3
_WINDOW = 5


def checked_network(module: Any, cuda_graphs: bool) -> Network:
    """The module with the fast paths that are exact on it, after some passes of a few tokens."""
    try:
        network = Network(module, cuda_graphs)
        network.paths = _exact_paths(network)
    except (InputError, torch.OutOfMemoryError):
        raise
    except INCOMPATIBLE as raised:
        name = module.config.model_type
        raise InputError(f"{name} models are not supported ({_told(raised)}).") from raised
    return network


def _exact_paths(network: Network) -> FastPaths:
    with _trying(network) as trial:
        if not trial.plain.isfinite().all():  # every later pass will say so
            return FastPaths()
        grouped = trial.ladder(FastPaths(grouped_attention=True))
        if isinstance(grouped, FastPaths) and grouped.batches and grouped.chunks:
            return grouped
        if isinstance(found := trial.ladder(FastPaths()), str):
            raise InputError(f"{network.layout.name} models are not supported: {found}.")
        return found


def mask_obstacle(network: Network) -> str | None:
    """Why a mask cannot cut every path between two positions of this model, if it cannot."""
    if network.recurrent:
        return "the model has recurrent layers, which carry a position onward whatever the mask"
    if (kernel := network.config._attn_implementation) not in ("sdpa", "eager"):
        return f"{kernel} attention takes no mask; load it with sdpa or eager"
    paths = network.paths
    with _trying(network) as trial:
        failed = trial.failure(trial.masking, paths)
    return failed and "a mask does not hide one position from another in this model"


def tolerance(network: Network) -> float:
    """The relative error in the logits that rounding can explain.

    Quantized products round their inputs, and a GPU's float32 kernels may keep only 10 bits.
    """
    dtype, reduced = network.module.dtype, torch.get_float32_matmul_precision() != "highest"
    if dtype == torch.bfloat16 or getattr(network.module, "is_quantized", False):
        return 0.12
    return 0.02 if dtype == torch.float16 or reduced or network.device.type != "cpu" else 1e-4


@contextmanager
def _trying(network: Network) -> Iterator["_Trial"]:
    paths = network.paths
    try:
        with without_users_hooks(network.module), _narrow_windows(network):
            network.paths = FastPaths()
            yield _Trial(network)
    finally:
        network.paths = paths


@contextmanager
def _narrow_windows(network: Network) -> Iterator[None]:
    """Make every sliding window so short that a few tokens reach past it."""
    with ExitStack() as undo:
        for holder in (network.config, *network.module.modules()):
            if type(window := vars(holder).get("sliding_window")) is int and window > _WINDOW:
                undo.callback(setattr, holder, "sliding_window", window)
                holder.sliding_window = _WINDOW
        yield


class _Trial:
    """Each test runs some random rows in one of the engine's ways, and gives the largest error."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.rows = self._random(len(_PASTS), _LENGTH)
        self.plain = self._plain(self.rows)

    def ladder(self, paths: FastPaths) -> FastPaths | str:
        """`paths` with each further one that passes its test, or why the model cannot run."""
        required = {
            self.stepping: "continuing from a cache does not give what one plain pass gives",
            self.one_stream: "its blocks pass on more than the residual stream",
        }
        for test, cause in required.items():
            if failed := self.failure(test, paths):
                return f"{cause} ({failed})"
        optional: dict[str, Callable[[], float]] = {
            "chunks": self.chunks,
            "batches": self.batches,
            "skipped_mlps": self.skipped_mlps,
            "stems": self.stems,
            "fixed_shapes": self.fixed_shapes,
        }
        for name, test in optional.items():
            if not self.failure(test, more := replace(paths, **{name: True})):
                paths = more
        return paths

    def failure(self, test: Callable[[], float], paths: FastPaths) -> str | None:
        """What went wrong in a test with these paths, if anything did."""
        self.network.paths = paths
        try:
            with self.network.running():
                error = test()
        except torch.OutOfMemoryError:
            raise
        except INCOMPATIBLE as raised:
            return _told(raised)
        return None if error <= tolerance(self.network) else f"the logits are off by {error:.0e}"

    def stepping(self) -> float:
        """One row, a token at a time after its beginning.

        Another row is run in between, since a model may keep a state outside its cache.
        """
        pasts = self._begun([0])
        self._begun([1])
        return self._decoded([0], pasts)

    def one_stream(self) -> float:
        """Given another row's last residual stream, a row must get that row's logits."""
        if self.network.layout.streams > 1:
            return 0.0
        site = Site(self.network.n_layers - 1, "resid_post")
        _, (states,), _ = self._run([Past()], [self.rows[0][:_FEW]], sites=[site])
        patch = Patch.of(site, states[0], range(_FEW)).placement
        (found,), _, _ = self._run([Past()], [self.rows[1][:_FEW]], [patch])
        return _error(found, self.plain[0, :_FEW])

    def chunks(self) -> float:
        """Several tokens in one pass, after a past.

        A recurrent layer may start such a pass from nothing. Rounding to 16 bits can hide how
        wrong that is, but not that the logits stay the same to the last bit with another state.
        """
        (past,), ids = self._begun([0]), self.rows[0][_PASTS[0] :][:_FEW]
        for other in _with_other_states(past):
            if self._alike(past, other, ids) and not self._alike(past, other, ids[:1]):
                return torch.inf
        return self._continued([0], [past], [_FEW])

    def batches(self) -> float:
        """Rows of unequal lengths, padded after their new tokens and before their pasts."""
        rows, pasts = range(len(_PASTS)), self._begun(range(len(_PASTS)))
        counts = [1] * len(rows)
        if self.network.paths.chunks:
            counts = [_FEW + row * (not self.network.recurrent) for row in rows]
        beside_none = self._continued(rows, [*pasts[:-1], Past()], counts)
        return max(beside_none, self._decoded(rows, pasts))

    def skipped_mlps(self) -> float:
        """With every block's input put in, a pass with no MLPs must leave the same past."""
        ids, sites = self.rows[0][: _PASTS[0]], self.network.block_inputs
        _, inputs, _ = self._run([Past()], [ids], sites=sites)
        pairs = zip(sites, inputs, strict=True)
        patches = [Patch.of(site, own[0], range(len(ids))).placement for site, own in pairs]
        _, _, pasts = self._run([Past()], [ids], patches, skip=Skip(mlps=True))
        return self._continued([0], pasts, [_FEW if self.network.paths.chunks else 1])

    def stems(self) -> float:
        """Rows that attend together to the one prefix that they share."""
        if not (self.network.shares_stems and self.network.paths.batches):
            return torch.inf
        ids = self._random(1, SHORTEST_STEM + _FEW)[0]
        _, _, pasts = self._run([Past()], [ids[:SHORTEST_STEM]], read=False)
        tails = [ids[SHORTEST_STEM:]] * FEWEST_ON_A_STEM
        found, _, _ = self._run(pasts * FEWEST_ON_A_STEM, tails)
        return _error(found[-1], self._plain([ids])[0, SHORTEST_STEM:])

    def fixed_shapes(self) -> float:
        """The steps that a GPU records as a graph."""
        rows = range(len(_PASTS) if self.network.paths.batches else 1)
        pasts = self._begun(rows)
        steps = stepping.Static(self.network, dict(enumerate(pasts)), (), _FEW)
        ids = torch.tensor([self.rows[row][_PASTS[row] :][:_FEW] for row in rows])
        found = [steps.step(tokens.to(self.network.device), True)[0] for tokens in ids.T]
        return self._worst(rows, pasts, torch.stack(found, dim=1).cpu())

    def masking(self) -> float:
        """Once the first positions are hidden from the rest, their tokens must not matter."""
        hidden, shown = range(1, 1 + _FEW), range(1 + _FEW, 1 + 2 * _FEW)
        ids, cut = self.rows[0][: shown.stop], Knockout.placed(hidden, shown)
        other = [self.rows[1][p] if p in hidden else token for p, token in enumerate(ids)]
        (first,), (second,) = (self._run([Past()], [own], [cut])[0] for own in (ids, other))
        before = _error(first[: shown.start], self.plain[0, : shown.start])
        return max(before, _error(first[shown.start :], second[shown.start :]))

    def _random(self, rows: int, length: int) -> list[list[int]]:
        """Ordinary tokens. Special ones have the lowest ids or the highest."""
        size = self.network.module.get_input_embeddings().weight.shape[0]
        stream = torch.Generator().manual_seed(0)
        ids = torch.randint(size // 8, size - size // 4, (rows, length), generator=stream)
        thought = self.network.thoughts.token
        return [[t + 1 if t == thought else t for t in row] for row in ids.tolist()]

    def _plain(self, rows: Sequence[Sequence[int]]) -> Float[Tensor, "row position vocab"]:
        """One pass of the module, with no cache and no padding."""
        with self.network.running():
            ids = torch.tensor(rows, device=self.network.device)
            return self.network.module(input_ids=ids, use_cache=False).logits.float().cpu()

    def _run(
        self,
        pasts: Sequence[Past],
        rows: Sequence[Sequence[int]],
        placements: Sequence[Placement] = (),
        sites: Sequence[Site] = (),
        skip: Skip = NO_SKIP,
        read: bool = True,
    ) -> tuple[Sequence[Logits], Float[Tensor, "site row position width"], list[Past]]:
        """One pass. Gives each row's logits, the sites, and each row's past."""
        batch, counts = self.network.batch(pasts), [len(ids) for ids in rows]
        wanted = [count * (read and not skip.mlps) for count in counts]
        feeds = [Feed(ids, placements, range(n)) for ids, n in zip(rows, wanted, strict=True)]
        logits, captured = self.network.forward(batch, feeds, sites, skip)
        after = [batch.past(row, past.length, counts[row]) for row, past in enumerate(pasts)]
        return logits.cpu().split(wanted), captured, after

    def _alike(self, first: Past, second: Past, ids: Sequence[int]) -> bool:
        """Whether these tokens get the very same logits after both pasts."""
        return torch.equal(*(self._run([past], [ids])[0][0] for past in (first, second)))

    def _begun(self, rows: Sequence[int]) -> list[Past]:
        """A recurrent layer cannot pass over padding, so there each row has a pass of its own."""
        ids = [self.rows[row][: _PASTS[row]] for row in rows]
        groups = [[own] for own in ids] if self.network.recurrent else [ids]
        return [p for own in groups for p in self._run([Past()] * len(own), own, read=False)[2]]

    def _continued(self, rows: Sequence[int], pasts: Sequence[Past], counts: list[int]) -> float:
        each = zip(rows, pasts, counts, strict=True)
        found, _, _ = self._run(pasts, [self.rows[r][p.length :][:n] for r, p, n in each])
        return self._worst(rows, pasts, found)

    def _decoded(self, rows: Sequence[int], pasts: Sequence[Past]) -> float:
        batch = self.network.batch(pasts, room=_FEW)
        steps = []
        for step in range(_FEW):
            feeds = [Feed([self.rows[row][_PASTS[row] + step]], (), [0]) for row in rows]
            steps.append(self.network.forward(batch, feeds)[0].cpu())
        return self._worst(rows, pasts, torch.stack(steps, dim=1))

    def _worst(
        self, rows: Sequence[int], pasts: Sequence[Past], found: Sequence[Logits] | Tensor
    ) -> float:
        each = zip(rows, pasts, found, strict=True)
        return max(_error(own, self.plain[r, p.length :][: len(own)]) for r, p, own in each)


def _with_other_states(past: Past) -> Iterator[Past]:
    """The past with each kind of recurrent state in turn changed in every layer, if it has any."""
    for kind in ("conv", "recurrent") if any(isinstance(s, Recurred) for s in past.layers) else ():
        layers = []
        for layer in past.layers:
            if isinstance(layer, Recurred):
                changed = {index: 1 - state for index, state in getattr(layer, kind).items()}
                layer = replace(layer, **{kind: changed})
            layers.append(layer)
        yield replace(past, layers=tuple(layers))


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _error(found: Logits, expected: Logits) -> float:
    """The median position's relative error. Rounding may send one token to another expert."""
    if found.shape != expected.shape or not found.isfinite().all():
        return torch.inf
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return float(((found - expected).norm(dim=-1) / spread.clamp(min=1e-12)).median())
