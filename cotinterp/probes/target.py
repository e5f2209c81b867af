"""What a probe is to predict, from a user's labels or ours, and how well some scores predict it."""

import re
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
from cotinterp.errors import InputError
from cotinterp.readers.labels import MEANINGS
from cotinterp.readers.probe_labels import Labelled, as_flags, as_numbers, is_number
from cotinterp.results.tables import check_distinct
from cotinterp.traces.trace import Trace

Scores = Float[np.ndarray, "item out"]
Folds = Int[np.ndarray, " item"]
FEWEST_IN_CLASS = 4
MOST_CLASSES = 100
_NEVER = -30.0
"""The log-odds of a class that has no example."""
_MISSING = re.compile(r"n/?a|nan|null|[-?]|#.*[!?a]")
"""What people and spreadsheets write where there is no value."""


@dataclass(frozen=True)
class Target:
    """Each example's class, or its number."""

    values: Shaped[np.ndarray, " item"]
    """Numbers, or indices into `classes`. -1 is in no class, and a negative example for all."""
    classes: tuple[str, ...] = ()
    binary: bool = False
    """Whether one score stands for the first class against the second."""

    @staticmethod
    def of_flags(flags: Sequence[bool], yes: str, no: str) -> "Target":
        """Return a binary target, with these names for the flagged examples and the others."""
        return Target(1 - np.array(flags, dtype=int), (yes, no), binary=True)

    @staticmethod
    def of_common(labels: Sequence[str], groups: Sequence[Hashable]) -> "Target":
        """Return a target whose classes are the labels that `FEWEST_IN_CLASS` questions have."""
        sizes = _questions_by_label(labels, groups)
        classes = tuple(sorted(label for label in sizes if sizes[label] >= FEWEST_IN_CLASS))
        codes = {label: code for code, label in enumerate(classes)}
        return Target(np.array([codes.get(label, -1) for label in labels], dtype=int), classes)

    @property
    def numeric(self) -> bool:
        """Whether it is a number, and not a class."""
        return self.values.dtype.kind == "f"

    @property
    def metric(self) -> str:
        """The name of its `statistic` in results."""
        return "probe_r2" if self.numeric else "probe_auroc"

    @property
    def matrix(self) -> Float[Tensor, "item out"]:
        """What a learner is fitted to: the numbers, or one-hot classes. If binary, the first."""
        values = self.values[:, None]
        columns = np.arange(1 if self.binary else len(self.classes))
        return torch.tensor(values if self.numeric else values == columns, dtype=torch.float64)

    def __getitem__(self, items: Shaped[np.ndarray, " _"]) -> "Target":
        return replace(self, values=self.values[items])

    def sizes(self, groups: Sequence[Hashable]) -> Counter[int]:
        """Return how many questions have an example of each class."""
        return _questions_by_label(self.values.tolist(), groups)

    def statistic(self, scores: Scores, cells: Folds) -> stats.Statistic:
        """Return the AUROC or the R², as a function of how often each example is drawn.

        AUROC is the chance that an example of a class scores above one of another class in the same
        cell, averaged over the classes. R² is 1 - sum (y - score)² / sum (y - mean y)².
        """
        if not self.numeric:
            return stats.auroc_of(scores, self.values, cells)
        y = self.values - self.values.mean()
        errors = np.square(self.values - scores[:, 0])
        return lambda n: 1 - (n @ errors) / (n @ y**2 - (n @ y) ** 2 / n.sum(axis=1))

    def value(self, scores: Scores, cells: Folds) -> float:
        """Return the statistic itself or, where that is undefined, what guessing would get."""
        with np.errstate(invalid="ignore", divide="ignore"):
            value = float(self.statistic(scores, cells)(np.ones((1, len(cells))))[0])
        return value if np.isfinite(value) else 0.0 if self.numeric else 0.5

    def estimate(
        self, scores: Scores, cells: Folds, groups: Sequence[Hashable], empty: str
    ) -> stats.Estimate:
        """Return the statistic with an interval, as for scores that were not fitted to these."""
        statistic = self.statistic(scores, cells)
        if self.numeric:
            return stats.bootstrap(statistic, groups, empty)
        auroc = stats.score(statistic, groups, empty)
        if auroc.low is None or auroc.value not in (0, 1):
            return auroc
        # A perfect AUROC has no spread to resample, and is only as sure as its rarer classes.
        sizes = self.sizes(groups)
        rarer = [min(n, sizes.total() - n) for code, n in sizes.items() if code >= 0]
        size = harmonic_mean(rarer) * (len(sizes) - 1)
        low, high = stats.wilson(float(auroc.value or 0), float(size))
        return replace(auroc, low=low, high=high)

    def calibration(
        self, scores: Scores
    ) -> tuple[Float[np.ndarray, "out new"], Float[np.ndarray, "1 new"]]:
        """Return the matrix and the shift that turn held-out scores into log-odds.

        They come from a logistic regression of the class on the scores. A number is left as it is.
        Unless the target is binary, the classes are followed by a column for none of them.
        """
        if self.numeric:
            return np.eye(1), np.zeros((1, 1))
        count = 2 if self.binary else len(self.classes) + 1
        matrix = np.zeros((scores.shape[1], count))
        shift = np.full((1, count), _NEVER)
        present = np.unique(self.values)
        shift[:, present] = 0
        scaler = StandardScaler().fit(scores)
        if len(present) > 1:
            rule = LogisticRegression().fit(scaler.transform(scores), self.values)
            fitted = present[-len(rule.coef_) :]  # of two classes, only the second gets weights
            matrix[:, fitted] = (rule.coef_ / scaler.scale_).T
            shift[:, fitted] = rule.intercept_ - scaler.mean_ @ matrix[:, fitted]
        if not self.binary:
            return matrix, shift
        # The log-odds of class 0 are -(w * score + b1 - b0), for class 1's weight w. A slope that
        # is not positive is raised, to keep the scores' order, by turning about the mean score.
        slope = np.maximum(-matrix[:, 1:], 1e-3 / scaler.scale_)
        return slope, shift[:, :1] - shift[:, 1:] - scaler.mean_ * (matrix[:, 1:] + slope)


def _questions_by_label(labels: Sequence[Hashable], groups: Sequence[Hashable]) -> Counter:
    return Counter(label for label, _ in set(zip(labels, groups, strict=True)))


def examples_of(traces: Sequence[Trace], rows: Sequence[Labelled]) -> list[tuple[Trace, Labelled]]:
    """Pair each row of labels with its trace, in the traces' order whatever that of the rows."""
    check_distinct(traces)
    index_of = {trace.id: index for index, trace in enumerate(traces)}
    if strays := [row for row in rows if row.id not in index_of]:
        advice = f" An id looks like {traces[0].id!r}." if traces else ""
        raise InputError(
            f"{len(strays)} of {len(rows)} labels are for no trace here, such as {strays[0].id!r} "
            f"on {strays[0].place}.{advice}"
        )
    examples = []
    for row in sorted(rows, key=lambda row: (index_of[row.id], row.span_text)):
        trace = traces[index_of[row.id]]
        if isinstance(row.span, range) and row.span.stop > len(trace.ids):
            raise InputError(
                f"{row.place}: the span ends at {row.span.stop}, and its trace has {len(trace.ids)}"
                " tokens. Spans count tokens from the start of the prompt, not characters."
            )
        examples.append((trace, row))
    return examples


def target_of(rows: Sequence[Labelled], kind: str | None, positive: str | None) -> Target:
    """Read labels as yes or no, as numbers, or as classes, for a probe of this `kind`.

    Of two classes the `positive` one comes first: by default yes, or the greater number.
    """
    _check_one_sort(rows)
    labels = [row.label for row in rows]
    first = positive.strip().casefold() if positive else None
    if (flags := as_flags(labels)) is not None:
        labels = ["yes" if flag else "no" for flag in flags]
        names = ["yes", "no"]
        first = names[not MEANINGS[first]] if first in MEANINGS else first or "yes"
    elif (numbers := as_numbers(labels)) is not None:
        whole = all(number.is_integer() for number in numbers)
        if kind == "ridge" or (kind is None and not whole):
            return Target(np.array(numbers))
        if not whole or (kind is None and len(set(numbers)) > 2):
            raise InputError(
                "The labels are numbers. Set the kind to ridge to predict them or, if they are "
                "whole and stand for classes, to logistic."
            )
        labels = [str(int(number)) for number in numbers]
        names = sorted(set(labels), key=int)
        first = first or (names[1] if len(names) == 2 else None)
    else:
        names = sorted(set(labels))
    if len(names) > MOST_CLASSES:
        raise InputError(f"The labels have {len(names):,} classes; the limit is {MOST_CLASSES}.")
    if len(names) == 2 and first not in names:
        raise InputError(f"Say which class is to be flagged: set `positive` to one of {names}.")
    if len(names) > 2 and first:
        raise InputError(f"`positive` is for two classes, and the labels have {len(names)}.")
    names.sort(key=lambda name: name != first)
    codes = np.array([names.index(label) for label in labels], dtype=int)
    return Target(codes, tuple(names), binary=len(names) == 2)


def _check_one_sort(rows: Sequence[Labelled]) -> None:
    """Refuse a slip among yeses or numbers, which would make a class of each spelling."""
    plain = [row.label in MEANINGS or is_number(row.label) for row in rows]
    mostly_plain = 2 * sum(plain) > len(rows)
    for row, is_plain in zip(rows, plain, strict=True):
        if (mostly_plain and not is_plain) or _MISSING.fullmatch(row.label):
            raise InputError(
                f"{row.place}: the label {row.label!r:.40} is not like the others. Leave a label "
                "empty where there is none."
            )
