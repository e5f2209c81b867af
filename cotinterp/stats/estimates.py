"""Estimates with 95% intervals, resampled by question.

Traces of one question are not independent, so a resample takes or leaves them together. Every
resample is seeded: the same data always gives the same interval.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.stats import norm
from scipy.stats import t as student

RESAMPLES = 2000
FEWEST_QUESTIONS = 4
MANY_QUESTIONS = 500
_CELLS_AT_ONCE = 1 << 22
Z = float(norm.ppf(0.975))

Weights = Float[np.ndarray, "resample item"]
Statistic = Callable[[Weights], Float[np.ndarray, " resample"]]
"""From how often each resample holds each item to the statistic, or NaN where it is undefined."""


@dataclass(frozen=True)
class Estimate:
    """`reason` says why the value, or only its interval, is missing."""

    value: float | None
    n: int
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    least: float | None = None
    most: float | None = None
    """The values at the two extremes of the traces whose outcome is unknown, if there are any."""

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high

    def within(self, least: float, most: float) -> "Estimate":
        """With its interval cut to the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, least), high=min(self.high, most))

    def spanning(self, low: float, high: float) -> "Estimate":
        """With its interval, if it has one, widened to hold these ends."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=min(self.low, low), high=max(self.high, high))


def covering(found: Estimate, *extremes: Estimate) -> Estimate:
    """`found`, with its interval widened to hold those of the same figure at its extremes.

    `found` is over the traces whose outcome is known. Each extreme settles the cut and unparsed
    ones in one way, such as all yes or all no. Traces are not cut at random, so any is possible.
    """
    values = [extreme.value for extreme in extremes if extreme.value is not None]
    if found.value is None or all(abs(value - found.value) < 1e-12 for value in values):
        return found
    ends = [end for e in extremes for end in (e.low, e.value, e.high) if end is not None]
    least, most = min(found.value, *values), max(found.value, *values)
    return replace(found.spanning(min(ends), max(ends)), least=least, most=most)


def undefined(n: int, reason: str) -> Estimate:
    return Estimate(None, n, reason=reason)


def codes_of(groups: Sequence[Hashable]) -> Int[np.ndarray, " item"]:
    """Each group's number, in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups], dtype=int)


def _resamples(codes: Int[np.ndarray, " item"]) -> Iterator[Weights]:
    count, size = int(codes.max()) + 1, min(max(1, _CELLS_AT_ONCE // len(codes)), RESAMPLES)
    if size == RESAMPLES:
        yield _all_at_once(count, size)[:, codes]
        return
    rng = np.random.default_rng(0)
    for start in range(0, RESAMPLES, size):
        yield _times_drawn(rng, count, min(size, RESAMPLES - start))[:, codes]


def _times_drawn(rng: np.random.Generator, count: int, resamples: int) -> Weights:
    drawn = rng.integers(count, size=(resamples, count))
    return np.stack([np.bincount(row, minlength=count) for row in drawn]).astype(float)


@lru_cache(maxsize=2)
def _all_at_once(count: int, resamples: int) -> Weights:
    """A heat map asks for hundreds of intervals over the same questions."""
    return _times_drawn(np.random.default_rng(0), count, resamples)


def _draw(
    statistic: Statistic, groups: Sequence[Hashable]
) -> tuple[float, Float[np.ndarray, " resample"]]:
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(np.ones((1, len(groups))))[0])
        return value, np.concatenate([statistic(times) for times in _resamples(codes_of(groups))])


def _resampled(
    statistic: Statistic, groups: Sequence[Hashable], empty: str
) -> tuple[Estimate, Float[np.ndarray, " resample"] | None]:
    """The value, and its resamples if they are enough for an interval."""
    if not (n := len(groups)):
        return undefined(0, empty), None
    value, draws = _draw(statistic, groups)
    if not np.isfinite(value):
        return undefined(n, empty), None
    finite = draws[np.isfinite(draws)]
    if len(set(groups)) < FEWEST_QUESTIONS or len(finite) < 0.95 * len(draws):
        return Estimate(value, n, reason="too few questions for an interval"), None
    return Estimate(value, n), finite


def bootstrap(
    statistic: Statistic, groups: Sequence[Hashable], empty: str = "no traces"
) -> Estimate:
    """The wider of the percentile interval and Student's t interval on the resampled spread.

    The first follows skew; the second holds with few questions, where the first is too narrow.
    """
    found, draws = _resampled(statistic, groups, empty)
    if draws is None or (value := found.value) is None:
        return found
    questions, (low, high) = len(set(groups)), np.quantile(draws, [0.025, 0.975])
    reach = _student(questions - 1) * draws.std() * np.sqrt(questions / (questions - 1))
    return replace(found, low=float(min(low, value - reach)), high=float(max(high, value + reach)))


def percentiles(statistic: Statistic, groups: Sequence[Hashable], empty: str) -> Estimate:
    """`bootstrap` for a statistic with a few possible values, such as a layer: the ends are too."""
    found, draws = _resampled(statistic, groups, empty)
    if draws is None or (value := found.value) is None:
        return found
    low = np.quantile(draws, 0.025, method="lower")
    high = np.quantile(draws, 0.975, method="higher")
    return replace(found, low=float(min(low, value)), high=float(max(high, value)))


@lru_cache
def _student(freedom: int) -> float:
    return float(student.ppf(0.975, freedom))


def ratio_of(top: ArrayLike, bottom: ArrayLike) -> Statistic:
    numerators, denominators = np.asarray(top, float), np.asarray(bottom, float)
    return lambda times: (times @ numerators) / (times @ denominators)


def difference(first: Statistic, second: Statistic) -> Statistic:
    """Paired: both see the same resamples."""
    return lambda times: first(times) - second(times)


def mean_of(values: ArrayLike) -> Statistic:
    return ratio_of(values, np.ones_like(values))


def mean(values: ArrayLike, groups: Sequence[Hashable], empty: str = "no traces") -> Estimate:
    return bootstrap(mean_of(values), groups, empty)


def rate(
    hits: ArrayLike,
    groups: Sequence[Hashable],
    weights: ArrayLike | None = None,
    empty: str = "no traces",
) -> Estimate:
    """A weighted share, with Wilson's interval at the sample size that resampling implies.

    A percentile interval would shrink to a point at 0% and 100%; there, each question counts once.
    """
    shares = np.ones(len(groups)) if weights is None else np.asarray(weights, float)
    counted = np.flatnonzero(shares).tolist()
    if not counted:
        return undefined(0, empty)
    groups, shares = [groups[i] for i in counted], shares[counted]
    value, variance = _resampled_ratio(np.asarray(hits, float)[counted] * shares, shares, groups)
    spread, questions = value * (1 - value), len(set(groups))
    size = min(spread / variance, len(groups)) if min(spread, variance) > 1e-12 else questions
    return Estimate(value, len(groups), *wilson(value, float(size)))


def rate_with_unknown(
    hits: ArrayLike,
    groups: Sequence[Hashable],
    weights: ArrayLike | None = None,
    empty: str = "no traces",
    possible: tuple[ArrayLike, ArrayLike] | None = None,
) -> Estimate:
    """`rate` over the hits that are not NaN, with an interval that covers any outcome of the rest.

    Where it is also unknown whether an item counts, `possible` gives its least and its most weight.
    """
    hits = np.asarray(hits, float)
    weights = np.ones(len(hits)) if weights is None else np.asarray(weights, float)
    least, most = (np.asarray(own, float) for own in possible or (weights, weights))
    known = ~np.isnan(hits)
    found = rate(np.nan_to_num(hits), groups, weights * known, empty)
    if found.value is None or ((least == most).all() and not most[~known].any()):
        return found
    no, yes = np.where(known, hits, 0.0), np.where(known, hits, 1.0)
    lowest = rate(no, groups, np.where(no < 0.5, most, least))
    highest = rate(yes, groups, np.where(yes > 0.5, most, least))
    return covering(found, lowest, highest)


def _resampled_ratio(
    top: Float[np.ndarray, " item"], bottom: Float[np.ndarray, " item"], groups: Sequence[Hashable]
) -> tuple[float, float]:
    """A ratio and its variance. With many questions, that is the limit that resampling tends to."""
    if (codes := codes_of(groups)).max() < MANY_QUESTIONS:
        value, draws = _draw(ratio_of(top, bottom), groups)
        return value, float(draws.var())
    value = float(top.sum() / bottom.sum())
    return value, float((np.bincount(codes, top - value * bottom) ** 2).sum() / bottom.sum() ** 2)


def wilson(value: float, size: float) -> tuple[float, float]:
    centre = (value + Z**2 / (2 * size)) / (1 + Z**2 / size)
    half = Z * np.sqrt(max(value * (1 - value), 0) / size + Z**2 / (4 * size**2))
    half = float(half / (1 + Z**2 / size))
    return max(0.0, min(centre - half, value)), min(1.0, max(centre + half, value))


def score(statistic: Statistic, groups: Sequence[Hashable], empty: str) -> Estimate:
    """`bootstrap` for a score from 0 to 1, which at either end has no spread to resample."""
    found = bootstrap(statistic, groups, empty)
    if found.value is None or found.low is None or found.high is None:
        return found
    value = min(found.value, 1.0)
    if found.low == found.high and value in (0, 1):
        return Estimate(value, found.n, *wilson(value, float(len(set(groups)))))
    return replace(found, value=value).within(0.0, 1.0)


def cross_validated(found: Estimate, least: float = 0.0, most: float = 1.0) -> Estimate:
    """With the interval of a figure whose folds were each scored by a fit to the others.

    Resampling holds the fits fixed. But two items in different folds each help to score the other,
    so the same chance agreement counts twice, which doubles the variance when there is no signal.
    """
    if found.value is None or found.low is None or found.high is None:
        return found
    low, high = (found.value + (end - found.value) * 2**0.5 for end in (found.low, found.high))
    return replace(found, low=low, high=high).within(least, most)


def auroc_of(
    scores: Float[np.ndarray, "item class"],
    labels: Int[np.ndarray, " item"],
    folds: Int[np.ndarray, " item"],
) -> Statistic:
    """One class against the rest, averaged over classes, comparing items of the same fold only.

    Each fold is scored by its own fit. Comparing across fits would bias a null below one half.
    """
    cells = []
    for fold, label in product(np.unique(folds), range(scores.shape[1])):
        own, member = scores[:, label], folds == fold
        positives = np.flatnonzero(member & (labels == label))
        negatives = np.flatnonzero(member & (labels != label))
        negatives = negatives[np.argsort(own[negatives])]
        below = np.searchsorted(own[negatives], own[positives], side="left")
        not_above = np.searchsorted(own[negatives], own[positives], side="right")
        cells.append((label, positives, negatives, below, not_above))
    return partial(_auroc, cells, scores.shape[1])


def _auroc(cells: Sequence[tuple], classes: int, times: Weights) -> Float[np.ndarray, " resample"]:
    """The weight of positive-negative pairs in the right order, ties counting half, over all."""
    won, compared = np.zeros((2, classes, len(times)))
    for label, positives, negatives, below, not_above in cells:
        running, own = np.zeros((len(negatives) + 1, len(times))), times.T[positives]
        if len(times) == 1:
            np.cumsum(times.T[negatives], axis=0, out=running[1:])
        else:  # the same sums; cumsum would go a resample at a time, at thrice the cost
            for row, item in enumerate(negatives):
                np.add(running[row], times.T[item], out=running[row + 1])
        won[label] += np.einsum("ir,ir->r", own, running[below] + running[not_above]) / 2
        compared[label] += own.sum(axis=0) * running[-1]
    return np.nansum(won / compared, axis=0) / (compared > 0).sum(axis=0)


def macro_f1_of(first: Sequence[str], second: Sequence[str]) -> Statistic:
    """The mean F1 over the labels that either side uses."""
    labels = np.array(sorted({*first, *second}), dtype=str)
    a, b = (np.array(side, dtype=str)[:, None] == labels for side in (first, second))

    def statistic(times: Weights) -> Float[np.ndarray, " resample"]:
        used = times @ a + times @ b
        return np.nansum(2 * (times @ (a & b)) / used, axis=1) / (used > 0).sum(axis=1)

    return statistic
