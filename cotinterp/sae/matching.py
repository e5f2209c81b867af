"""Random features to set against chosen ones.

Most features are rarely active, so editing any at random would do next to nothing and flatter the
chosen ones. Each is matched by one of about its frequency and size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from cotinterp.errors import InputError
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.encoding import encode_traces, feature_matrix
from cotinterp.traces.trace import Trace

NEAREST = 12
"""A random feature is drawn from so many that are nearest to the chosen one."""


@dataclass(frozen=True)
class FeatureSet:
    """Features that are edited together."""

    group: str
    """The name of the chosen features that these are, or are matched to."""
    draw: int
    """0 for the chosen ones, and from 1 for the random ones."""
    features: tuple[int, ...]


def with_controls(
    sae: SAE, groups: Mapping[Any, Any], traces: Sequence[Trace], controls: int, seed: int
) -> list[FeatureSet]:
    """Return each named group of features, then `controls` random sets matched on these traces."""
    if not groups or not all(name and isinstance(name, str) for name in groups):
        raise InputError(f"Give some groups of features, each with a name; not {groups!r:.80}.")
    chosen = {name: sae.indices(features) for name, features in groups.items()}
    profiles = _profiles(sae, traces)
    active = np.flatnonzero(np.isfinite(profiles).all(axis=1))
    others = np.setdiff1d(active, np.concatenate(list(chosen.values())))
    rng = np.random.default_rng(seed)
    sets = []
    for name, features in chosen.items():
        to_match = [feature for feature in features if feature in active]
        if not to_match:
            raise InputError(f"Features {list(features)} are never active in these CoTs.")
        if len(others) < 2 * len(to_match):
            raise InputError(f"Only {len(others)} other features are active: too few to draw from.")
        distances = (np.linalg.norm(profiles[others] - profiles[f], axis=1) for f in to_match)
        neighbours = [others[np.argsort(row, kind="stable")].tolist() for row in distances]
        sets.append(FeatureSet(name, 0, features))
        sets += [FeatureSet(name, draw + 1, _draw(neighbours, rng)) for draw in range(controls)]
    return sets


def _profiles(sae: SAE, traces: Sequence[Trace]) -> Float[np.ndarray, "feature 2"]:
    """The logarithms of how often each feature is active, and of the length that it adds in all."""
    table = encode_traces(sae, [trace for trace in traces if trace.span("cot")])
    counts = feature_matrix(table, "counts", sae.size).sum(axis=0)
    sizes = table["tokens"].to_numpy(dtype=float) @ abs(feature_matrix(table, "means", sae.size))
    if not getattr(sae.lens.cfg, "rescale_acts_by_decoder_norm", False):
        sizes = sizes * sae.lens.W_dec.norm(dim=1).cpu().numpy()
    with np.errstate(divide="ignore"):
        return np.log(np.stack([counts, sizes], axis=1))


def _draw(neighbours: Sequence[Sequence[int]], rng: np.random.Generator) -> tuple[int, ...]:
    """One feature from the `NEAREST` of each list that have not been drawn yet."""
    drawn: list[int] = []
    for nearest_first in neighbours:
        free = [f for f in nearest_first[: NEAREST + len(drawn)] if f not in drawn]
        drawn.append(int(rng.choice(free[:NEAREST])))
    return tuple(drawn)
