"""The difference between two figures: from their own intervals, or paired by question."""

from dataclasses import replace
from math import hypot, sqrt

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from cotinterp import stats
from cotinterp.results import Metric

Sums = Float[np.ndarray, "question 2"]
"""What each question adds to the top and to the bottom of a ratio. Both may be zero."""


def difference(first: Metric, second: Metric) -> stats.Estimate:
    """`first` less `second`, with the two intervals' arms added in quadrature.

    This holds for rates of 0% and 100%, where resampling shows no spread. It takes the two as
    independent, so it is wider than it need be where they rest on the same questions.
    """
    n = first.n + second.n
    if first.value is None or second.value is None:
        return stats.undefined(
            n, (second.reason if first.value is not None else first.reason) or ""
        )
    value = first.value - second.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return stats.Estimate(value, n, reason=first.reason or second.reason)
    if first.least is not None or second.least is not None:  # extremes add; they are no noise
        return stats.Estimate(value, n, first.low - second.high, first.high - second.low)
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return stats.Estimate(value, n, value - below, value + above)


def paired_rates(first: Sums, second: Sums, error: float = 0.05) -> stats.Estimate:
    """`first` less `second`, for rates that are defined, over the same questions in one order.

    The spread is the jackknife's: each question is left out in turn, from both rates at once. Where
    every question agrees that shows none. So, as in Bonett and Price's interval for paired
    proportions, two imagined questions are added, on which the rates disagree in opposite ways.
    `error` is the share of intervals that may miss.
    """
    value = _ratio(first) - _ratio(second)
    weights = [sums[sums[:, 1] > 0, 1] for sums in (first, second)]
    used = (first[:, 1] > 0) | (second[:, 1] > 0)
    a, b = (
        np.vstack([sums[used], weight.mean() * np.array([[hit, 1], [1 - hit, 1]])])
        for sums, weight, hit in zip((first, second), weights, (1, 0), strict=True)
    )
    without = [sums.sum(axis=0) - sums for sums in (a, b)]
    gaps = without[0][:, 0] / without[0][:, 1] - without[1][:, 0] / without[1][:, 1]
    freedom = min(map(len, weights)) + 1
    reach = float(stdtrit(freedom, 1 - error / 2)) * sqrt((len(gaps) - 1) * gaps.var())
    centre = _ratio(a) - _ratio(b)
    low, high = min(centre - reach, value), max(centre + reach, value)
    return stats.Estimate(value, int(used.sum()), low, high).within(-1.0, 1.0)


def paired_ratios(first: Sums, second: Sums) -> stats.Estimate:
    """The same for a length or a route's share, which has no bounds from which to imagine more."""
    used = (first[:, 1] != 0) | (second[:, 1] != 0)
    gap = stats.difference(*(stats.ratio_of(*sums[used].T) for sums in (first, second)))
    found = stats.bootstrap(gap, range(int(used.sum())))
    if found.low is not None and found.high is not None and found.high - found.low < 1e-9:
        return replace(found, low=None, high=None, reason="the same on every question")
    return found


def _ratio(sums: Sums) -> float:
    return float(sums[:, 0].sum() / sums[:, 1].sum())
