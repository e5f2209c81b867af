"""The reliance probe of one checkpoint, carried unchanged to the traces of others.

Checkpoints are asked the same questions, so each trace is scored by the fold's fit that left its
question out. On the first checkpoint itself, this is therefore the probe's cross-validation.
"""

from collections.abc import Sequence

import numpy as np

from cotinterp import stats
from cotinterp.instruments.activations.intent import before_act, contrast_at, labelled
from cotinterp.probes.origin import Stored
from cotinterp.probes.place import Fitting, ProbeLocation, features_at
from cotinterp.probes.positions import Sites
from cotinterp.probes.questions import question_key


class CarriedProbe:
    """A reliance probe, fitted to the `first` run. Each run must hold what `intent` captures."""

    def __init__(self, first: Stored, fitting: Fitting, layers: Sequence[int] | None) -> None:
        self.fitting = fitting
        self.first = location = self._location(first)
        self.by_fold = []
        if location.obstacle:
            return
        for site in Sites.of(location.traces[0], first, layers).swept:
            location.fit_site(site, features_at([location], site)[0])
        for fold, pick in enumerate(location.chosen.picks):
            weights, _ = location.refit(pick, (location.folds != fold)[None])
            self.by_fold.append((location.settings[pick][0], weights[0]))

    def auroc(self, run: Stored) -> stats.Estimate:
        """Return its AUROC on a run, for the traces that switched against the other hinted ones."""
        first = self.first
        location = self._location(run)
        count = len(location.traces)
        if first.obstacle:
            return stats.undefined(count, f"at the first checkpoint, {first.obstacle}")
        if location.obstacle:
            return stats.undefined(count, location.obstacle)
        fold_of = dict(zip(map(question_key, first.traces), first.folds.tolist(), strict=True))
        # No fit has seen a question that the first run lacks, so any fold will do for it.
        pairs = zip(location.traces, location.folds, strict=True)
        folds = np.array([fold_of.get(question_key(trace), fold) for trace, fold in pairs])
        scores = np.zeros((count, 1))
        for fold, (site, weights) in enumerate(self.by_fold):
            every = weights.scores(features_at([location], site)[0]).numpy()
            scores[folds == fold] = every[folds == fold]
        return location.metric(scores, {}, folds).estimate

    def _location(self, run: Stored) -> ProbeLocation:
        classes, hinted = labelled(run.traces, self.fitting.kind)
        return contrast_at(before_act(self.fitting.kind), hinted, classes, "either", self.fitting)
