"""Nested cross-validation, in which nothing is chosen on the fold that is scored.

Each fold's features, penalty, calibration and threshold come from holding out each other fold in
turn. A fit that leaves out two folds serves both of them, so five folds take 5 + 10 fits.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from cotinterp.probes.learners import Features, Learner
from cotinterp.probes.target import Folds, Scores, Target
from cotinterp.probes.weights import Bags, Weights

FOLDS = 5
Inner = Float[np.ndarray, "fold item out"]
"""For each fold, every item's scores from the fit that saw neither that fold nor the item's."""


def assign_folds(groups: Sequence[Hashable], seed: int) -> Folds:
    """Return each item's fold, at random, with all items of a group in one."""
    distinct = list(dict.fromkeys(groups))
    order = np.random.default_rng(seed).permutation(len(distinct)) % FOLDS
    fold_of = dict(zip(distinct, order, strict=True))
    return np.array([fold_of[group] for group in groups], dtype=int)


@dataclass(frozen=True)
class Fit:
    """The held-out scores of one set of features and one penalty, for one target."""

    folds: Folds
    inner: Inner
    merit: Float[np.ndarray, " fold"]
    """For each fold, the target's statistic on the `inner` scores of the other folds' items."""
    picks: Sequence[int] = ()
    """Of the fit that `choose` returns: which of its candidates each fold took."""

    @property
    def scores(self) -> Scores:
        """Each item's scores, from the fit that left out its fold alone."""
        return self.inner[self.folds, np.arange(len(self.folds))]

    def calibrated(self, target: Target) -> "Fit":
        """Return it with log-odds for scores, each fold's by a map that was fitted without it."""
        inner = []
        for fold, scores in enumerate(self.inner):
            others = self.folds != fold
            matrix, shift = target[others].calibration(scores[others])
            inner.append(scores @ matrix + shift)
        return replace(self, inner=np.array(inner))


def cross_validate(learner: Learner, targets: Sequence[Target], folds: Folds) -> list[list[Fit]]:
    """Return for each target a fit for each penalty. `folds` counts from 0, with none empty."""
    count = int(folds.max()) + 1
    left_out = [(fold, fold) for fold in range(count)] + list(combinations(range(count), 2))
    splits = torch.tensor(np.array([~np.isin(folds, pair) for pair in left_out]))
    weights = learner.fit(torch.stack([t.matrix for t in targets]), splits, learner.penalties)
    split_of = np.zeros((count, count), dtype=int)
    for split, (a, b) in enumerate(left_out):
        split_of[a, b] = split_of[b, a] = split
    scores = _inner_scores(weights, learner.features, split_of, folds)
    fits = []
    for target, by_penalty in zip(targets, scores, strict=True):
        fits.append([Fit(folds, inner, _merit(inner, target, folds)) for inner in by_penalty])
    return fits


def _inner_scores(
    weights: Weights, features: Features | Bags, split_of: Int[np.ndarray, "n n"], folds: Folds
) -> Float[np.ndarray, "set penalty fold item out"]:
    """`Inner` for each label set and penalty. `split_of[a, b]` left out the folds a and b."""
    if isinstance(features, Bags):
        every = weights.scores(features).numpy().swapaxes(1, 2)
        return every[:, :, split_of[:, folds], np.arange(len(folds))]
    sets, _, penalties, outputs = weights.bias.shape
    scores = np.empty((sets, penalties, len(split_of), len(folds), outputs))
    for fold, splits in enumerate(split_of.tolist()):
        items = np.flatnonzero(folds == fold)
        scores[:, :, :, items] = weights[:, splits].scores(features[items]).numpy().swapaxes(1, 2)
    return scores


def _merit(inner: Inner, target: Target, folds: Folds) -> Float[np.ndarray, " fold"]:
    merit = np.empty(len(inner))
    for fold, scores in enumerate(inner):
        others = folds != fold
        merit[fold] = target[others].value(scores[others], folds[others])
    return merit


def choose(fits: Sequence[Fit]) -> Fit:
    """Return one fit, made for each fold of the candidate that did best without that fold."""
    merits = np.array([fit.merit for fit in fits])
    picks = merits.argmax(axis=0).tolist()
    inner = np.array([fits[pick].inner[fold] for fold, pick in enumerate(picks)])
    return Fit(fits[0].folds, inner, merits.max(axis=0), picks)


def as_probabilities(logits: Float[np.ndarray, "*item out"]) -> Float[np.ndarray, "*item out"]:
    """Return the sigmoid of one column of log-odds, or the softmax of several."""
    return expit(logits) if logits.shape[-1] == 1 else softmax(logits, axis=-1)


def threshold_for(negatives: ArrayLike, rate: float) -> float | None:
    """Return a score that a new negative exceeds with a chance of at most `rate`.

    A new score is equally likely to take any of the n + 1 ranks, so this is the k-th highest of the
    n negatives, for k = floor((n + 1) rate). It is None if they are too few, and k is 0.
    """
    rank = int((np.size(negatives) + 1) * rate + 1e-9)
    return float(np.sort(negatives)[-rank]) if rank else None


def fold_thresholds(
    inner: Float[np.ndarray, "fold n"], negative: Bool[np.ndarray, " n"], folds: Folds, rate: float
) -> Float[np.ndarray, " n"]:
    """Return each item's threshold, set on the `negative` items of the other folds, or NaN."""
    negatives = [scores[negative & (folds != fold)] for fold, scores in enumerate(inner)]
    return np.array([threshold_for(scores, rate) for scores in negatives], float)[folds]
