"""The result of a patch sweep: its arrays, and the metrics, sentences and heat maps of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from jaxtyping import Float
from plotly.graph_objects import Figure

from cotinterp.instruments.causal.patch_cells import UNIT, Cell
from cotinterp.plots.charts import heat_map
from cotinterp.results import Metric, Result, Split, find

Map = Float[np.ndarray, "layer place *head"]
_HEAD_MAPS = 3
CAVEAT = (
    "A patch shows what is sufficient to move this base towards this source, and the reverse patch "
    "what the source needs. With the text fixed, nothing that a patch would have made the model "
    "write can follow from it. Effects of different cells need not add up."
)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PatchSweep(Result):
    """Each array is [layer, i], or [layer, i, head] for heads, and NaN where nothing was run."""

    effects: Map
    """Patched minus base."""
    reverse: Map | None
    """With the base's activations in the source: patched minus source."""
    controls: Map | None
    """The mean effect of up to as many other positions, drawn at random."""
    estimates: Map | None
    """Attribution's estimate of every cell, if there was a shortlist."""
    positions: Sequence[tuple[int, ...]]
    """The base's positions that were patched together, for each i."""
    total: float
    """Source minus base, with no patch."""
    noise_floor: float
    """The largest effect of patching the base with itself."""


@dataclass(frozen=True)
class Grid:
    n_layers: int
    layers: Sequence[int]
    labels: Sequence[str]
    places: Sequence[tuple[int, ...]]
    heads: Sequence[int | None]

    @property
    def size(self) -> int:
        return len(self.layers) * len(self.places) * len(self.heads)

    @cached_property
    def cells(self) -> list[Cell]:
        return [Cell(*cell) for cell in product(self.layers, self.places, self.heads)]

    def array(self, values: Mapping[Cell, float]) -> Map:
        found = np.full((self.n_layers, len(self.places), len(self.heads)), np.nan)
        given = [values.get(cell, np.nan) for cell in self.cells]
        found[self.layers] = np.reshape(given, (len(self.layers), *found.shape[1:]))
        return found[..., 0] if self.heads[0] is None else found

    def metrics(self, name: str, values: Mapping[Cell, float], **by: str) -> Iterator[Metric]:
        labels = dict(zip(self.places, self.labels, strict=True))
        for cell, value in values.items():
            head = {} if cell.head is None else {"head": cell.head}
            split: Split = {"layer": cell.layer, "place": labels[cell.positions], **head, **by}
            yield Metric(name, value, None, None, 1, split)

    def figures(self, values: Map, title: str) -> Iterator[Figure]:
        """For heads, one map for each of the places with the largest effects."""
        rows, values = [str(layer) for layer in self.layers], values[self.layers]
        if values.ndim == 2:
            yield heat_map(values, self.labels, rows, title, ("position", "layer", UNIT))
            return
        heads, largest = [str(h) for h in self.heads], np.nan_to_num(abs(values)).max(axis=(0, 2))
        for place in sorted(np.argsort(-largest)[:_HEAD_MAPS]):
            at = f"{title}, at {self.labels[place]}"
            yield heat_map(values[:, place], heads, rows, at, ("head", "layer", UNIT))


def sweep_result(
    grid: Grid,
    what: str,
    *,
    effects: Mapping[Cell, float],
    reverse: Mapping[Cell, float],
    controls: Mapping[Cell, float],
    estimates: Float[np.ndarray, " cell"] | None,
    checks: Sequence[Cell],
    total: float,
    noise_floor: float,
    forced: int,
) -> PatchSweep:
    guessed = {} if estimates is None else dict(zip(grid.cells, estimates.tolist(), strict=True))
    titles = ("Source into base", "Base into source", "Random positions", "Attribution's estimate")
    maps = [grid.array(v) if v else None for v in (effects, reverse, controls, guessed)]
    metrics = [
        Metric("patch_total", total, None, None, 1),
        Metric("patch_noise_floor", noise_floor, None, None, 1),
        Metric.count("patch_forced", forced, len(effects) + len(reverse), {}),
        *grid.metrics("patch_effect", effects),
        *grid.metrics("patch_effect", reverse, direction="reverse"),
        *grid.metrics("patch_effect", controls, control="random"),
        *(_agreement(effects, guessed, checks) if guessed else ()),
    ]
    best = max(effects, key=lambda cell: abs(effects[cell]))
    (top,) = grid.metrics("patch_effect", {best: effects[best]})
    findings = [
        f"The source's log odds are {total:+.2f} from the base's. The largest patch moves them by "
        f"{top.value:+.2f}, at {', '.join(f'{key} {value}' for key, value in top.by.items())}"
        + (f"; in reverse by {reverse[best]:+.2f}" if reverse else "")
        + (f"; random positions there by {controls[best]:+.2f}" if best in controls else "")
        + f". A self-patch moves them by at most {noise_floor:.0e}."
        + (f" {forced} regenerated CoTs were closed at the token limit." if forced else "")
    ]
    figures = [
        figure
        for title, values in zip(titles, maps, strict=True)
        if values is not None
        for figure in grid.figures(values, f"{title}: {what}")
    ]
    return PatchSweep(
        f"Patching: {what}",
        metrics,
        [*findings, *([_how_it_agreed(metrics)] if guessed else [])],
        [CAVEAT],
        figures,
        effects=grid.array(effects),
        reverse=maps[1],
        controls=maps[2],
        estimates=maps[3],
        positions=grid.places,
        total=total,
        noise_floor=noise_floor,
    )


def _agreement(
    exact: Mapping[Cell, float], guessed: Mapping[Cell, float], checks: Sequence[Cell]
) -> Iterator[Metric]:
    """The cells drawn at random show what the shortlist may have missed."""
    drawn = set(checks)
    listed = [cell for cell in exact if cell not in drawn]
    for name, cells in (("shortlist", listed), ("random", checks)):
        real, guess = (np.array([values[cell] for cell in cells]) for values in (exact, guessed))
        varied = len(cells) > 2 and real.std() > 0 and guess.std() > 0
        figures = {
            "attribution_correlation": np.corrcoef(real, guess)[0, 1] if varied else None,
            "attribution_same_sign": np.mean(np.sign(real) == np.sign(guess)) if cells else None,
            "attribution_largest_error": abs(real - guess).max() if cells else None,
            "attribution_largest_effect": abs(real).max() if cells else None,
        }
        for metric, value in figures.items():
            reason = "too few cells that differ" if value is None else None
            found = None if value is None else float(value)
            yield Metric(metric, found, None, None, len(cells), {"cells": name}, reason=reason)


def _how_it_agreed(metrics: Sequence[Metric]) -> str:
    correlation, signs, error = (
        find(metrics, f"attribution_{name}", cells="shortlist")
        for name in ("correlation", "same_sign", "largest_error")
    )
    missed = find(metrics, "attribution_largest_effect", cells="random")
    return (
        f"Over the {error.n} shortlisted cells, attribution's correlation with the exact patches "
        f"is {correlation.show()}, its sign is right in {signs.show('.0%')}, and it is off by at "
        f"most {error.show()}. Of {missed.n} other cells drawn at random, the largest exact effect "
        f"is {missed.show()}."
    )
