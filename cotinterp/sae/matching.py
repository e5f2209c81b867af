"""Random features to set against chosen ones.

Most features are rarely active, so editing any at random would do next to nothing and flatter the
chosen ones. Each is matched by one of about its own frequency and size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from cotinterp.errors import InputError
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.encoding import encode_traces, matrix_of
from cotinterp.traces.trace import Trace

NEAREST = 12


@dataclass(frozen=True)
class FeatureSet:
    group: str
    """The name of the chosen features that these are, or are matched to."""
    draw: int
    """0 for the chosen ones, and from 1 for the random ones."""
    features: tuple[int, ...]


def with_controls(
    sae: SAE, groups: Mapping[Any, Any], traces: Sequence[Trace], controls: int, seed: int
) -> list[FeatureSet]:
    """Each group, followed by `controls` random sets that are matched to it on these traces."""
    if not groups or not all(name and isinstance(name, str) for name in groups):
        raise InputError(f"Give some groups of features, each with a name; not {groups!r:.80}.")
    chosen = {name: sae.indices(features) for name, features in groups.items()}
    profiles, rng = _profiles(sae, traces), np.random.default_rng(seed)
    every = sorted({feature for features in chosen.values() for feature in features})
    active = np.flatnonzero(np.isfinite(profiles).all(axis=1))
    others, sets = np.setdiff1d(active, every), []
    for name, features in chosen.items():
        if not (live := [feature for feature in features if feature in active]):
            raise InputError(f"Features {list(features)} are never active in these CoTs.")
        if len(others) < 2 * len(live):
            raise InputError(f"Only {len(others)} other features are active: too few to draw from.")
        distances = (np.linalg.norm(profiles[others] - profiles[f], axis=1) for f in live)
        nearest = [others[np.argsort(own, kind="stable")].tolist() for own in distances]
        sets.append(FeatureSet(name, 0, features))
        sets += [FeatureSet(name, draw + 1, _drawn(nearest, rng)) for draw in range(controls)]
    return sets


def _profiles(sae: SAE, traces: Sequence[Trace]) -> Float[np.ndarray, "feature 2"]:
    """The logarithms of how often a feature is active, and of the mean length that it adds."""
    table = encode_traces(sae, [trace for trace in traces if trace.span("cot")], frozenset())
    counts, means = (matrix_of(table, name, sae.size) for name in ("counts", "means"))
    sizes = table["tokens"].to_numpy(dtype=float) @ abs(means)
    if not getattr(sae.lens.cfg, "rescale_acts_by_decoder_norm", False):
        sizes = sizes * sae.lens.W_dec.norm(dim=1).cpu().numpy()
    with np.errstate(divide="ignore"):
        return np.log(np.stack([counts.sum(axis=0), sizes], axis=1))


def _drawn(nearest: Sequence[Sequence[int]], rng: np.random.Generator) -> tuple[int, ...]:
    drawn: list[int] = []
    for own in nearest:
        free = [feature for feature in own[: NEAREST + len(drawn)] if feature not in drawn]
        drawn.append(int(rng.choice(free[:NEAREST])))
    return tuple(drawn)
