"""What a probe is to predict, and how well some scores predict it."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import harmonic_mean

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from cotinterp import stats

Scores = Float[np.ndarray, "item out"]
Folds = Int[np.ndarray, " item"]
FEWEST_IN_CLASS = 4
_NEVER = -30.0


@dataclass(frozen=True)
class Target:
    values: Shaped[np.ndarray, " item"]
    """Numbers, or places in `classes`. -1 is in no class, and a negative example for all."""
    classes: tuple[str, ...] = ()
    binary: bool = False
    """Whether one score stands for the first class against the second."""

    @staticmethod
    def of_flags(flags: Sequence[bool], yes: str, no: str) -> "Target":
        return Target(1 - np.array(flags, dtype=int), (yes, no), binary=True)

    @staticmethod
    def of_common(labels: Sequence[str], groups: Sequence[Hashable]) -> "Target":
        """The classes are the labels that enough questions have."""
        sizes = Counter(label for label, _ in set(zip(labels, groups, strict=True)))
        classes = tuple(sorted(label for label in sizes if sizes[label] >= FEWEST_IN_CLASS))
        numbers = {label: number for number, label in enumerate(classes)}
        return Target(np.array([numbers.get(label, -1) for label in labels], dtype=int), classes)

    @property
    def numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def metric(self) -> str:
        return "probe_r2" if self.numeric else "probe_auroc"

    @property
    def matrix(self) -> Float[Tensor, "item out"]:
        own = self.values[:, None]
        columns = np.arange(1 if self.binary else len(self.classes))
        return torch.tensor(own if self.numeric else own == columns, dtype=torch.float64)

    def __getitem__(self, items: Shaped[np.ndarray, " _"]) -> "Target":
        return replace(self, values=self.values[items])

    def statistic(self, scores: Scores, cells: Folds) -> stats.Statistic:
        """AUROC among examples of the same cell, or the share of variance explained."""
        if not self.numeric:
            return stats.auroc_of(scores, self.values, cells)
        y = self.values - self.values.mean()
        errors = np.square(self.values - scores[:, 0])
        return lambda n: 1 - (n @ errors) / (n @ y**2 - (n @ y) ** 2 / n.sum(axis=1))

    def estimate(
        self, scores: Scores, cells: Folds, groups: Sequence[Hashable], empty: str
    ) -> stats.Estimate:
        """As for scores that were not fitted. A perfect AUROC is as sure as its rarer classes."""
        statistic = self.statistic(scores, cells)
        if self.numeric:
            return stats.bootstrap(statistic, groups, empty)
        found = stats.score(statistic, groups, empty)
        if found.low is None or found.value not in (0, 1):
            return found
        sizes = Counter(code for code, _ in set(zip(self.values.tolist(), groups, strict=True)))
        rarer = [min(n, sizes.total() - n) for code, n in sizes.items() if code >= 0]
        size = harmonic_mean(rarer) * (len(sizes) - 1)
        low, high = stats.wilson(float(found.value or 0), float(size))
        return replace(found, low=low, high=high)

    def calibration(
        self, scores: Scores
    ) -> tuple[Float[np.ndarray, "out new"], Float[np.ndarray, "1 new"]]:
        """The affine map from held-out scores to log-odds; of a number, to itself.

        A binary map never reverses the scores' order. After the classes comes one for none of them.
        """
        if self.numeric:
            return np.eye(1), np.zeros((1, 1))
        count = 2 if self.binary else len(self.classes) + 1
        matrix, shift = np.zeros((scores.shape[1], count)), np.full((1, count), _NEVER)
        seen, scaler = np.unique(self.values), StandardScaler().fit(scores)
        shift[:, seen] = 0
        if len(seen) > 1:
            rule = LogisticRegression().fit(scaler.transform(scores), self.values)
            own = seen[len(seen) - len(rule.coef_) :]
            matrix[:, own] = (rule.coef_ / scaler.scale_).T
            shift[:, own] = rule.intercept_ - scaler.mean_ @ matrix[:, own]
        if not self.binary:
            return matrix, shift
        slope = np.maximum(-matrix[:, 1:], 1e-3 / scaler.scale_)
        return slope, shift[:, :1] - shift[:, 1:] - scaler.mean_ * (matrix[:, 1:] + slope)
