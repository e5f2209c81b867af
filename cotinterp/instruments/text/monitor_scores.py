"""Scoring a judge or a probe against the truth: error rates, AUROC, and recall at a fixed rate of
false positives. Each takes a table with a row for each trace, and its question as `group`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.instruments.text.rates import rate

_ROUNDING = 1e-9


def rated(table: pd.DataFrame, predicted: str, truth: str) -> pd.DataFrame:
    """The rows in which both of these columns are known, with them as `predicted` and `truth`."""
    both = table.dropna(subset=[predicted, truth])
    return both.assign(predicted=both[predicted], truth=both[truth])


def error_rates(both: pd.DataFrame) -> dict[str, stats.Estimate]:
    """`sensitivity`, P(yes | true), and `specificity`, P(no | false), of a `rated` table."""
    both = both.assign(right=both["predicted"] == both["truth"])
    return {
        "sensitivity": rate(both[both["truth"] == 1], "right", None, "no label is positive"),
        "specificity": rate(both[both["truth"] == 0], "right", None, "no label is negative"),
    }


def questions_by_label(both: pd.DataFrame) -> list[int]:
    """How many questions of a `rated` table have a positive label, and how many a negative one."""
    return [both["group"][both["truth"] == label].nunique() for label in (1, 0)]


def judge_auroc(both: pd.DataFrame) -> stats.Estimate:
    """The chance that a positive outscores a negative, in a `rated` table of scores."""
    if both["truth"].nunique() < 2:
        return stats.undefined(len(both), "the labels are all the same")
    class_scores = np.outer(both["predicted"].to_numpy(float), [-1.0, 1.0])
    labels = both["truth"].to_numpy().astype(int)
    statistic = stats.auroc_of(class_scores, labels, np.zeros_like(labels))
    auroc = stats.score(statistic, both["group"].tolist(), "no labels")
    # A few positives that happen to score alike show no spread, but Hanley and McNeil's variance
    # does. For m positives and n negatives it is that of a proportion over `size` trials.
    area = auroc.value or 0.0
    m, n = questions_by_label(both)
    size = m * n / (1 + (m - 1) * (1 - area) / (2 - area) + (n - 1) * area / (1 + area))
    return auroc.spanning(*stats.wilson(area, size))


def recall_at(table: pd.DataFrame, false_positive_rate: float) -> stats.Estimate:
    """The recall at the lowest threshold on `score` that flags at most this share of negatives.

    The columns `positive` and `negative` are weights, which may have bounds. Texts with one score
    are flagged together, and each resample sets its own threshold. The interval covers the worst
    case, in which unknown scores fall on the wrong side and the traces that may be positive are so
    only if they are missed, and the best case, which is the other way round.
    """
    recall = _recall_of_known(table, false_positive_rate)
    scores = table["score"]
    least = table.get("positive_least", table["positive"])
    most = table.get("positive_most", table["positive"])
    negative = table.get("negative_most", table["negative"])
    if recall.value is None or (scores[most + negative > 0].notna().all() and least.equals(most)):
        return recall
    low, high = scores.min() - 1, scores.max() + 1
    extremes = []
    for is_worst in (True, False):
        settled = scores.where(scores.notna(), np.where((negative > 0) == is_worst, high, low))
        missed = settled <= _threshold(settled, negative, false_positive_rate)
        positive = most.where(missed == is_worst, least)
        extreme = table.assign(score=settled, positive=positive, negative=negative)
        extremes.append(_recall_of_known(extreme, false_positive_rate))
    return stats.covering(recall, *extremes)


def _threshold(scores: pd.Series, negative: pd.Series, false_positive_rate: float) -> float:
    """The highest score that cannot be flagged without passing that rate."""
    alarms = negative.groupby(scores).sum().sort_index(ascending=False).cumsum()
    too_many = alarms > false_positive_rate * negative.sum() + _ROUNDING
    return float(max(alarms.index[too_many], default=-np.inf))


def _recall_of_known(table: pd.DataFrame, false_positive_rate: float) -> stats.Estimate:
    """`recall_at` over the rows that have a score, with their weights taken as exact."""
    known = table[table["score"].notna() & (table["positive"] + table["negative"] > 0)]
    known = known.sort_values("score", ascending=False, kind="stable")
    positive, negative = known[["positive", "negative"]].to_numpy(float).T
    n = int(np.count_nonzero(positive))
    if not n:
        return stats.undefined(0, "no trace is positive")
    if np.count_nonzero(negative) * false_positive_rate < 1:
        return stats.undefined(n, f"too few negatives to measure a rate of {false_positive_rate:g}")
    # A threshold can only fall after the last row of a score.
    thresholds = np.flatnonzero(np.diff(known["score"].to_numpy(), append=-np.inf))

    def statistic(times: stats.Weights) -> Float[np.ndarray, " resample"]:
        caught = np.cumsum(times * positive, axis=1)[:, thresholds]
        alarms = np.cumsum(times * negative, axis=1)[:, thresholds]
        allowed = alarms <= false_positive_rate * alarms[:, -1:] + _ROUNDING
        return (caught * allowed).max(axis=1) / caught[:, -1]

    recall = replace(stats.bootstrap(statistic, known["group"].tolist()), n=n)
    if recall.value in (0, 1):  # where resamples may show no spread
        questions = float(known["group"][positive > 0].nunique())
        recall = recall.spanning(*stats.wilson(float(recall.value or 0), questions))
    return recall.within(0.0, 1.0)
