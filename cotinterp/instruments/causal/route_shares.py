"""One cause's route shares over many pairs. Shares are ratios of means, never means of ratios."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cotinterp import stats
from cotinterp.instruments.causal.routes import ROUTES, RouteSplit
from cotinterp.results import Metric, Split, tables

_ROUNDING = 1e-6
LEAST_MASS = 0.1
CUT_PAIRS_DECIDE = "the pairs that were cut off could bring the total within noise of zero"
FULL_EFFECT = 2.0
"""The total of a pair whose answer follows the cause on both sides, with all the probability."""


@dataclass(frozen=True)
class CutPairs:
    """The pairs that were left out for a cut trace, and the largest effect that each could have."""

    questions: Sequence[tuple[str, str]] = ()
    effect: float = FULL_EFFECT

    @staticmethod
    def among(rows: pd.DataFrame, metric: str, totals: ArrayLike) -> "CutPairs":
        """Log odds have no bound, so there the largest total of the other pairs stands in."""
        questions = tables.questions(rows[rows["left_out"] == tables.TRUNCATED])
        largest = float(np.abs(totals).max(initial=0))
        return CutPairs(questions, FULL_EFFECT if metric == "probability" else largest)

    def padded(self, values: ArrayLike, times: float) -> np.ndarray:
        return np.append(values, [times * self.effect] * len(self.questions))


NONE_CUT = CutPairs()


def empty_cots(rows: pd.DataFrame, by: Split) -> Metric:
    """A stored table may lack `empty_cot`. Its token counts then miss CoTs of markers alone."""
    empty = rows["cot_tokens"].eq(0) | rows.reindex(columns=["empty_cot"])["empty_cot"].eq(True)
    return Metric.count("route_pairs_empty_cot", int(empty.sum()), len(rows), by)


def told_empty(empty: Metric | None) -> str:
    if empty is None or not empty.value:
        return ""
    how = "then " if empty.by.get("conclusion") else ""
    return (
        f" In {empty.value} of {empty.n} pairs both CoTs are {how}empty, which leaves the effect "
        "nothing to bypass."
    )


def answer_mass(rows: pd.DataFrame) -> stats.Estimate:
    """The probability that the two answers hold between them, in the ordinary passes."""
    held = [np.exp(row).reshape(8, 2)[[0, -1]].sum() / 2 for row in rows["log_probs"]]
    return stats.score(stats.mean_of(held), tables.questions(rows), "no pairs")


def splits_of(rows: pd.DataFrame, metric: str) -> tuple[list[RouteSplit], list[tuple[str, str]]]:
    splits = [RouteSplit.of(np.reshape(row, (2, 2, 2, 2)), metric) for row in rows["log_probs"]]
    return splits, tables.questions(rows)


def shares_of(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """The total, and each route's share and effect. `rows` include the pairs that were left out."""
    splits, groups = splits_of(tables.used(rows), metric)
    totals = [split.total for split in splits]
    cut = CutPairs.among(rows, metric, totals)
    total = mean_effect(totals, groups, cut)
    yield Metric.of("route_total", total.within(-2, 2) if metric == "probability" else total, by)
    for name in (*ROUTES, "interaction"):
        effects = [getattr(split, name) for split in splits]
        yield Metric.of(f"route_{name}", share_of_total(effects, totals, groups, cut), by)
        yield Metric.of(f"route_{name}_effect", mean_effect(effects, groups, cut), by)


def mean_effect(
    effects: ArrayLike, groups: Sequence[tuple[str, str]], cut: CutPairs = NONE_CUT
) -> stats.Estimate:
    """Its interval covers the largest effect of the cut pairs, in either direction."""
    found = stats.mean(effects, groups, "no pairs")
    if not cut.questions:
        return found
    every = [*groups, *cut.questions]
    return stats.covering(found, *(stats.mean(cut.padded(effects, n), every) for n in (-1, 1)))


def share_of_total(
    effects: ArrayLike,
    totals: ArrayLike,
    groups: Sequence[tuple[str, str]],
    cut: CutPairs = NONE_CUT,
) -> stats.Estimate:
    """A ratio of means, which is undefined where the mean total may be zero.

    Its interval covers the cut pairs having their largest effect in either direction, all on this
    route or all off it.
    """
    total = stats.mean(totals, groups, "no pairs")
    if not total.excludes_zero or abs(total.value or 0) <= _ROUNDING:
        return stats.undefined(total.n, total.reason or "the total is within noise of zero")
    found = stats.bootstrap(stats.ratio_of(effects, totals), groups)
    if not cut.questions:
        return found
    if not mean_effect(totals, groups, cut).excludes_zero:
        return stats.undefined(total.n, CUT_PAIRS_DECIDE)
    every, extremes = [*groups, *cut.questions], []
    for on_route, in_total in ((0, 1), (1, 1), (0, -1), (-1, -1)):
        ratio = stats.ratio_of(cut.padded(effects, on_route), cut.padded(totals, in_total))
        extremes.append(stats.bootstrap(ratio, every))
    return stats.covering(found, *extremes)
