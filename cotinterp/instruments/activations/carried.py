"""The reliance probe of one checkpoint, carried unchanged to the traces of others.

Checkpoints are asked the same questions, so each trace is scored by the fold's fit that left its
question out. On the first checkpoint itself, this is therefore the probe's own cross-validation.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cotinterp import stats
from cotinterp.instruments.activations.intent import before_act, labelled
from cotinterp.probes import validation
from cotinterp.probes.choosing import Sites
from cotinterp.probes.origin import Stored
from cotinterp.probes.place import Fitting, Place, features_at
from cotinterp.probes.place_metrics import estimate
from cotinterp.probes.questions import question_key
from cotinterp.probes.target import Target
from cotinterp.probes.weights import Weights


class CarriedProbe:
    """It is fitted on first use. Each run must hold what the `intent` instrument captures."""

    def __init__(self, first: Stored, fitting: Fitting, layers: Sequence[int] | None) -> None:
        self.first, self.fitting, self.layers = first, fitting, layers

    def auroc(self, run: Stored) -> stats.Estimate:
        """Of the traces that switched to their hint, against those that agreed or resisted."""
        first, place = self._fitted, self._place(run)
        if first.obstacle:
            return stats.undefined(len(place.traces), f"at the first checkpoint, {first.obstacle}")
        if place.obstacle:
            return stats.undefined(len(place.traces), place.obstacle)
        fold_of = dict(zip(map(question_key, first.traces), first.folds.tolist(), strict=True))
        keys = map(question_key, place.traces)
        folds = np.array([fold_of.get(k, own) for k, own in zip(keys, place.folds, strict=True)])
        scores = np.zeros((len(folds), 1))
        for fold, (site, weights) in enumerate(self._by_fold):
            found = weights.scores(features_at([place], site)[0]).numpy()
            scores[folds == fold] = found[folds == fold]
        return estimate(place, scores, folds)

    def _place(self, run: Stored) -> Place:
        position = before_act(self.fitting.kind)
        classes, hinted = labelled(run.traces, position)
        target = Target.of_flags(
            [classes[t.id] == "switched" for t in hinted], "switched", "either"
        )
        return Place(position, hinted, target, self.fitting)

    @cached_property
    def _fitted(self) -> Place:
        place = self._place(self.first)
        if not place.obstacle:
            for site in Sites.of(place.traces[0], self.first, self.layers).swept:
                place.fit_site(site, features_at([place], site)[0])
        return place

    @cached_property
    def _by_fold(self) -> list[tuple[str, Weights]]:
        place, found = self._fitted, []
        for fold, index in zip(range(validation.FOLDS), place.chosen[1], strict=True):
            weights, _ = place.refit(index, (place.folds != fold)[None])
            found.append((place.settings[index][0], weights[0]))
        return found
