"""A place's fits as metrics: the probe beside its controls, by layer, and on held-out kinds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import inf

import numpy as np

from cotinterp import stats
from cotinterp.probes import validation
from cotinterp.probes.place import Place
from cotinterp.probes.target import Folds, Scores, Target
from cotinterp.results import Metric, Split

_UNRANKED = "no fold holds two different labels"
_SEEN = {"hint_type": "type_seen", "dataset": "dataset_seen"}
_NO_TRANSFER = {
    "hint_type": "it needs two types of hint, and labels that vary",
    "dataset": "it needs two datasets, and labels that vary",
}
MOST_KINDS = 64


def layer_of(site: str) -> int:
    return int(site.split(".")[1])


def usual_layer(place: Place) -> int:
    """The one that most folds chose."""
    return Counter(layer_of(place.settings[i][0]) for i in place.chosen[1]).most_common(1)[0][0]


def estimate(
    place: Place,
    scores: Scores,
    cells: Folds | None = None,
    target: Target | None = None,
    empty: str = _UNRANKED,
) -> stats.Estimate:
    """Of cross-validated scores, comparing examples of one cell. Those of cell -1 are left out."""
    cells, target = place.folds if cells is None else cells, target or place.target
    if not len(own := np.flatnonzero(cells >= 0)):
        return stats.undefined(0, empty)
    found = target[own].estimate(
        scores[own], cells[own], [place.groups[i] for i in own.tolist()], empty
    )
    return stats.cross_validated(found, -inf if target.numeric else 0.0)


def beside_controls(
    place: Place, by: Split, unfitted: Mapping[str, Scores] | None = None
) -> Iterator[Metric]:
    """The probe, each control on the same folds, and the probe's paired gain over it."""
    target, folds, scores = place.target, place.folds, place.chosen[0].scores
    yield Metric.of(target.metric, estimate(place, scores), by)
    fitted = {name: place.control(name) for name in place.controls}
    for name, own in {**fitted, **(unfitted or {})}.items():
        split = {**by, "control": name}
        if name in fitted:
            found = estimate(place, own, target=place.shuffled if name == "shuffled" else None)
        else:
            found = target.estimate(own, folds, place.groups, _UNRANKED)
        yield Metric.of(target.metric, found, split)
        if name != "shuffled":
            gain = stats.difference(target.statistic(scores, folds), target.statistic(own, folds))
            found = stats.bootstrap(gain, place.groups, _UNRANKED)
            yield Metric.of(f"{target.metric}_gain", stats.cross_validated(found, -inf, inf), split)


def by_layer(place: Place, by: Split) -> Iterator[Metric]:
    """Each layer with its penalty chosen inside the folds. The best of these is optimistic."""
    for site in dict.fromkeys(site for site, _ in place.settings):
        own = [fit for fit, (at, _) in zip(place.fits, place.settings, strict=True) if at == site]
        found = estimate(place, validation.choose(own, place.folds)[0].scores)
        yield Metric.of(place.target.metric, found, {**by, "layer": layer_of(site)})


def transfer(place: Place, by: Split) -> Iterator[Metric]:
    """From fits that saw neither an example's fold nor its type of hint, or its dataset.

    Only examples of one kind are compared, which is an easier test; so the ordinary fits are scored
    in the same way, as a control.
    """
    for key, seen in _SEEN.items():
        kinds = [str(getattr(trace.case, key, None) or "") for trace in place.traces]
        moved, cells = _held_out(place, kinds)
        parts: dict[str | None, Folds] = {None: cells}
        if cells.max() >= 0:
            parts |= {k: np.where(np.equal(kinds, k), cells, -1) for k in sorted({*kinds} - {""})}
        for kind, own in parts.items():
            split = {**by, "held_out": key} | ({key: kind} if kind else {})
            for scores, control in ((moved, {}), (place.chosen[0].scores, {"control": seen})):
                found = estimate(place, scores, own, empty=_NO_TRANSFER[key])
                yield Metric.of(place.target.metric, found, split | control)


def _held_out(place: Place, kinds: Sequence[str]) -> tuple[Scores, Folds]:
    """Each fold keeps its chosen layer and penalty. Also gives the fit that scored each example."""
    names, own, chosen = sorted({*kinds} - {""}), np.array(kinds), place.chosen[1]
    scores, cells = np.zeros_like(place.chosen[0].scores), np.full(len(own), -1)
    for index in sorted(set(chosen)) if 2 <= len(names) <= MOST_KINDS else ():
        splits = [
            (train, test)
            for fold in np.flatnonzero(np.equal(chosen, index))
            for name in names
            if (test := (place.folds == fold) & (own == name)).any()
            if (own[train := (place.folds != fold) & (own != name)] != "").any()
        ]
        if splits:
            weights, learner = place.refit(index, np.array([train for train, _ in splits]))
            for (_, test), found in zip(splits, weights.scores(learner.features), strict=True):
                scores[test], cells[test] = found.numpy()[test], cells.max() + 1
    return scores, cells
