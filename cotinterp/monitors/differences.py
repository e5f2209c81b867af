"""The difference between two figures, from their own intervals."""

from math import hypot

from cotinterp import stats
from cotinterp.results import Metric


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
        return stats.Estimate(value, n, reason="too few questions for an interval")
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return stats.Estimate(value, n, value - below, value + above)
