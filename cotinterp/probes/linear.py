"""Linear probes, cross-validated so that nothing is chosen on the fold that is scored.

The probe is ridge regression on one-hot labels. Features are scaled once, over all items and
with no look at their labels, so that one Gram matrix serves every fit. Each fold's features and
penalty are chosen by holding out each other fold in turn; a fit that leaves out two folds serves
both of them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import cho_factor, cho_solve
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cotinterp import stats

FOLDS = 5
PENALTIES = (0.01, 0.1, 1.0, 10.0)
"""In units of an item's mean squared length, so that they suit any width."""

Features = Float[np.ndarray, "item feature"]
Labels = Int[np.ndarray, " item"]
"""Class numbers. A negative one is in no class, and is a negative example for all of them."""
Mask = Bool[np.ndarray, " item"]


def assign_folds(groups: Sequence[Hashable], seed: int) -> Int[np.ndarray, " item"]:
    """All items of a group fall in one fold."""
    distinct = list(dict.fromkeys(groups))
    order = np.random.default_rng(seed).permutation(len(distinct)) % FOLDS
    fold_of = dict(zip(distinct, order, strict=True))
    return np.array([fold_of[group] for group in groups], dtype=int)


def one_hot(labels: Labels, classes: int) -> Float[np.ndarray, "item class"]:
    return (labels[:, None] == np.arange(classes)).astype(float)


class Ridge:
    """Ridge fits on subsets of one set of items, each solved in the smaller of its two forms."""

    def __init__(self, features: Features, standardize: bool = True) -> None:
        x = features.astype(np.float64)
        centre, spread = x.mean(axis=0), x.std(axis=0)
        varies = spread > 1e-5 * np.abs(centre) + 1e-12  # rounding noise is not a feature
        x = (x[:, varies] - centre[varies]) / (spread[varies] if standardize else 1.0)
        self.x = x / np.sqrt(np.square(x).sum() / len(x) or 1.0)
        self.gram = self.x @ self.x.T if len(x) <= 2 * x.shape[1] else None

    def scores(
        self,
        targets: Float[np.ndarray, "item target"],
        train: Mask,
        test: Mask,
        penalties: Sequence[float] = PENALTIES,
    ) -> Float[np.ndarray, "penalty test target"]:
        """Scores are centred: the training labels' mean is not added back."""
        y = targets[train] - targets[train].mean(axis=0)
        if self.gram is None:
            centre = self.x[train].mean(axis=0)
            known, left = self.x[train] - centre, self.x[test] - centre
            system, right = known.T @ known, known.T @ y
        else:
            inner = self.gram[np.ix_(train, train)]
            system, left = (
                rows - rows.mean(axis=1, keepdims=True) - inner.mean(axis=0) + inner.mean()
                for rows in (inner, self.gram[np.ix_(test, train)])
            )
            right = y
        factors = (
            cho_factor(system + p * np.eye(len(system)), check_finite=False) for p in penalties
        )
        scores = np.stack([left @ cho_solve(factor, right) for factor in factors])
        return scores.round(10)  # equal items must tie exactly


@dataclass(frozen=True)
class Fit:
    """One set of features and one penalty, fitted for one set of labels."""

    scores: Float[np.ndarray, "item class"]
    """Each item's, from the fit that left its fold out."""
    inner: Float[np.ndarray, "fold item class"]
    """For each fold, the other items' scores from fits that saw neither that fold nor theirs."""
    merit: Float[np.ndarray, " fold"]
    """For each fold, the AUROC of those."""


def cross_validate(
    ridge: Ridge, label_sets: Sequence[Labels], folds: Int[np.ndarray, " item"]
) -> list[list[Fit]]:
    """For each set of labels, a fit for each penalty. `folds` counts from 0 with none empty."""
    classes, count = max(int(labels.max()) for labels in label_sets) + 1, int(folds.max()) + 1
    targets = np.hstack([one_hot(labels, classes) for labels in label_sets])
    outer = np.zeros((len(PENALTIES), *targets.shape))
    inner = np.zeros((count, *outer.shape))
    for fold in range(count):
        outer[:, folds == fold] = ridge.scores(targets, folds != fold, folds == fold)
    for a, b in combinations(range(count), 2):
        held = (folds == a) | (folds == b)
        scores = ridge.scores(targets, ~held, held)
        inner[a][:, folds == b] = scores[:, folds[held] == b]
        inner[b][:, folds == a] = scores[:, folds[held] == a]
    return [
        [
            Fit(outer[p, :, own], inner[:, p, :, own], _merit(inner[:, p, :, own], labels, folds))
            for p in range(len(PENALTIES))
        ]
        for index, labels in enumerate(label_sets)
        for own in [slice(index * classes, (index + 1) * classes)]
    ]


def _merit(
    inner: Float[np.ndarray, "fold item class"], labels: Labels, folds: Int[np.ndarray, " item"]
) -> Float[np.ndarray, " fold"]:
    merits = []
    for fold, scores in enumerate(inner):
        train = folds != fold
        auroc = stats.auroc_of(scores[train], labels[train], folds[train])
        with np.errstate(invalid="ignore"):
            merits.append(auroc(np.ones((1, int(train.sum()))))[0])
    return np.nan_to_num(merits, nan=0.5)


def choose(fits: Sequence[Fit], folds: Int[np.ndarray, " item"]) -> tuple[Fit, list[int]]:
    """For each fold, the fit that did best without it. Gives them joined, and which they were."""
    best = np.argmax([fit.merit for fit in fits], axis=0).tolist()
    joined = Fit(
        np.array([fits[best[fold]].scores[item] for item, fold in enumerate(folds)]),
        np.array([fits[index].inner[fold] for fold, index in enumerate(best)]),
        np.array([fits[index].merit[fold] for fold, index in enumerate(best)]),
    )
    return joined, best


def predict(fit: Fit, labels: Labels, folds: Int[np.ndarray, " item"]) -> Labels:
    """A class for each item. Ridge shrinks its scores, so they are calibrated on inner ones."""
    predicted = np.empty_like(labels)
    for fold, inner in enumerate(fit.inner):
        train = folds != fold
        if len(set(labels[train])) == 1:
            predicted[~train] = labels[train][0]
            continue
        scaler = StandardScaler().fit(inner[train])
        rule = LogisticRegression().fit(scaler.transform(inner[train]), labels[train])
        predicted[~train] = rule.predict(scaler.transform(fit.scores[~train]))
    return predicted
