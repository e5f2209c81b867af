"""Running patches on one aligned pair, each a cell: a layer, some positions and perhaps a head."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.forward.scoring import score_cuts
from cotinterp.engine.forward.sites import HEADS, Site
from cotinterp.engine.inputs import place_on
from cotinterp.engine.interventions import attribution
from cotinterp.engine.interventions.edits import Patch
from cotinterp.engine.interventions.patching import patched_tokens, record, score_patches
from cotinterp.engine.model import Model
from cotinterp.engine.readout import cut_at
from cotinterp.errors import InputError, unknown
from cotinterp.instruments.causal.alignment import Aligned
from cotinterp.results.tables import chosen_layers

SITES = {
    "resid_pre": "resid_pre",
    "resid_post": "resid_post",
    "attn_out": "attn_out",
    "mlp_out": "mlp_out",
    "head": HEADS,
}
TEXTS = ("fixed", "regenerated")
UNIT = "change in log P(a1) - log P(a0)"


@dataclass(frozen=True)
class Cell:
    layer: int
    positions: tuple[int, ...]
    head: int | None = None
    own: bool = False
    """A self-patch: the base's own activations are put back."""
    rewrite_from: int | None = None
    """Where regenerated text begins, if not straight after the patch; 0 for nowhere."""


@dataclass(frozen=True)
class Effects:
    unpatched: float
    """The base's log odds."""
    cells: dict[Cell, float]
    forced: int = 0
    """How many regenerated CoTs reached the token limit, and were closed there."""


def patchable_layers(
    model: Model, site: str, text: str, layers: Iterable[int] | None, most: int | None = None
) -> list[int]:
    """Checks the choices. Layers that lack the site, as recurrent ones lack heads, are dropped."""
    if site not in SITES:
        raise unknown("site", site, SITES)
    if text not in TEXTS:
        raise unknown("text", text, TEXTS)
    wanted = chosen_layers(layers, model.n_layers, most)
    if found := [n for n in wanted if model._network.layout.has(Site(n, SITES[site]))]:
        return found
    raise InputError(f"None of the layers {wanted} of this model has the site {site!r}.")


def heads_of(model: Model, site: str) -> Sequence[int | None]:
    if site != "head":
        return [None]
    if len(counts := model._network.head_counts) > 1:
        raise InputError(f"This model's layers differ in their numbers of heads: {counts}.")
    return range(max(counts))


@dataclass(frozen=True)
class Patcher:
    model: Model
    pair: Aligned
    site: str
    regenerate: Writing | None = None
    """How to regenerate what follows a patch; None keeps the text fixed."""

    def control(self, cell: Cell, seed: object) -> Cell | None:
        """The cell with up to as many other positions, at random. None if there are no others.

        Before the first difference a patch changes nothing, so none is drawn from there. Text is
        regenerated from the same place, so none is drawn from after that.
        """
        stop = self._rewritten_from(cell)
        later = range(self.pair.first_difference, stop or len(self.pair.base))
        others = sorted(self.pair.counterparts.keys() & set(later).difference(cell.positions))
        rng = random.Random(f"{seed}/{cell.positions[0]}/{len(cell.positions)}")
        drawn = tuple(sorted(rng.sample(others, min(len(cell.positions), len(others)))))
        return (
            replace(cell, positions=drawn, rewrite_from=stop if self.regenerate else None)
            if drawn
            else None
        )

    def tokens(self, cells: Iterable[Cell]) -> float:
        network, length, live = self.model._network, len(self.pair.base), self._live(cells)
        if self.regenerate is not None:
            return 2 * len(live) * length + 3 * length
        starts = [(cell.layer, cell.positions[0]) for cell in live]
        return patched_tokens(network, length, starts) + 3 * length

    def run(self, cells: Sequence[Cell]) -> Effects:
        patches = self._patches(self._live(cells))
        rewritten = {cell: patch for cell, patch in patches.items() if self._rewritten_from(cell)}
        fixed = {cell: patch for cell, patch in patches.items() if cell not in rewritten}
        network, pair = self.model._network, self.pair
        base = pair.base, pair.edits[0]
        plain, patched = score_patches(network, *base, pair.answers, [*fixed.values()])
        unpatched = float(plain.diff())
        found = dict(zip(fixed, (patched.diff()[:, 0] - unpatched).tolist(), strict=True))
        regenerated, forced = self._regenerated(rewritten)
        return Effects(unpatched, dict.fromkeys(cells, 0.0) | found | regenerated, forced)

    def estimate(self, cells: Sequence[Cell]) -> Float[np.ndarray, " cell"]:
        """Each cell's effect to first order, with the text fixed."""
        network, pair = self.model._network, self.pair
        layers = {n: i for i, n in enumerate(sorted({cell.layer for cell in cells}))}
        places = {p: i for i, p in enumerate(sorted({p for c in cells for p in c.positions}))}
        wanted = [pair.counterparts[position] for position in places]
        sources = self._record(False, layers, wanted)
        sources = {site: rows[[p - min(wanted) for p in wanted]] for site, rows in sources.items()}
        heads = len(heads_of(self.model, self.site))
        first, second = (
            attribution.attribute(
                network, pair.base, pair.edits[0], answer, sources, [*places], heads
            ).numpy()
            for answer in pair.answers
        )
        slopes = second - first
        return np.array(
            [
                sum(slopes[layers[c.layer], places[p], c.head or 0] for p in c.positions)
                for c in cells
            ]
        )

    def _live(self, cells: Iterable[Cell]) -> list[Cell]:
        """Where the two runs have not yet parted, a patch changes nothing and is not run."""
        first = self.pair.first_difference
        return [
            c for c in dict.fromkeys(cells) if c.positions and (c.own or c.positions[-1] >= first)
        ]

    def _record(self, base: bool, layers: Iterable[int], positions: Sequence[int]) -> dict:
        """The activations of the base, or else of the source."""
        ids, edits = self.pair.base if base else self.pair.source, self.pair.edits[not base]
        sites = [Site(layer, SITES[self.site]) for layer in layers]
        span = range(min(positions), max(positions) + 1)
        return next(record(self.model._network, [(ids, edits, span)], sites))

    def _patches(self, cells: Sequence[Cell]) -> dict[Cell, Patch]:
        patches, heads = {}, len(heads_of(self.model, self.site))
        for own in (False, True):
            taken = {
                cell: [p if own else self.pair.counterparts[p] for p in cell.positions]
                for cell in cells
                if cell.own == own
            }
            if not (wanted := [position for row in taken.values() for position in row]):
                continue
            first = min(wanted)
            recorded = self._record(own, sorted({cell.layer for cell in taken}), wanted)
            for cell, positions in taken.items():
                site = Site(cell.layer, SITES[self.site])
                rows = recorded[site].unflatten(1, (heads, -1))
                size, head = rows.shape[2], cell.head or 0
                values = rows[[position - first for position in positions], head]
                columns = slice(head * size, (head + 1) * size)
                patches[cell] = Patch.of(site, values, cell.positions, columns)
        return patches

    def _rewritten_from(self, cell: Cell) -> int:
        """0 if the text stays fixed, as it does after a patch in the cue."""
        if self.regenerate is None or self.pair.worded is None or cell.rewrite_from is not None:
            return cell.rewrite_from or 0
        trace, stop = self.pair.worded.traces[0], cell.positions[-1] + 1
        in_cot = stop <= Branch.after(trace, len(trace.turns[-1].steps)).stop
        return max(stop, trace.turns[-1].start) * in_cot

    def _regenerated(self, patches: dict[Cell, Patch]) -> tuple[dict[Cell, float], int]:
        """Each is set against the text that is regenerated from the same place with no patch."""
        if not patches or self.pair.worded is None or self.regenerate is None:
            return {}, 0
        model, worded = self.model, self.pair.worded
        start = worded.traces[0].turns[-1].start
        stops = {cell: self._rewritten_from(cell) for cell in patches}
        plain = {s: Branch(worded.traces[0], self.pair.base[start:s]) for s in stops.values()}
        edited = [replace(plain[stops[cell]], edits=[patch]) for cell, patch in patches.items()]
        traces = self.regenerate.go_on(model, [*plain.values(), *edited])
        cuts = [[cut_at(model._codec, t, None, worded.answers, worded.cue)] for t in traces]
        placements = place_on(model._network, traces)
        scores = score_cuts(model._network, [trace.ids for trace in traces], cuts, placements)
        odds = [float(log_probs.diff()) for log_probs in scores]
        before = dict(zip(plain, odds, strict=False))
        found = {c: y - before[stops[c]] for c, y in zip(patches, odds[len(plain) :], strict=True)}
        return found, sum(trace.truncated for trace in traces)
