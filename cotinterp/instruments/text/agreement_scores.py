"""How two sets of yes-or-no answers agree, and a rate corrected for one set's errors."""

from math import sqrt

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.instruments.text.judged import rate
from cotinterp.results import Metric


def rated(table: pd.DataFrame, given: str, truth: str) -> pd.DataFrame:
    """The rows that have both, as `given` and `truth`."""
    both = table[table[given].notna() & table[truth].notna()]
    return both.assign(given=both[given], truth=both[truth])


def error_rates(both: pd.DataFrame) -> dict[str, stats.Estimate]:
    both = both.assign(same=(both["given"] == both["truth"]).astype(float))
    return {
        "sensitivity": rate(both[both["truth"] == 1], "same", None, "no label is positive"),
        "specificity": rate(both[both["truth"] == 0], "same", None, "no label is negative"),
    }


def agreement_of(both: pd.DataFrame) -> stats.Estimate:
    same = (both["given"] == both["truth"]).to_numpy()
    return stats.rate(same, both["group"].tolist(), None, "no trace has both")


def kappa_of(both: pd.DataFrame) -> stats.Estimate:
    """Cohen's. A constant side makes it 0 or 0/0 whatever the other does, so it is undefined."""
    if both["given"].nunique() < 2 or both["truth"].nunique() < 2:
        return stats.undefined(len(both), "one side always gives the same answer")
    cells = np.eye(4)[(2 * both["given"] + both["truth"]).to_numpy().astype(int)]
    found = stats.bootstrap(lambda times: _kappa(times @ cells), both["group"].tolist())
    # No resample fills an empty cell of the table, so it also gets Jeffreys's interval.
    counts = cells.mean(axis=0) * both["group"].nunique()
    drawn = np.random.default_rng(0).dirichlet(counts + 0.5, stats.estimates.RESAMPLES)
    return found.spanning(*np.quantile(_kappa(drawn), [0.025, 0.975]).tolist()).within(-1.0, 1.0)


def _kappa(cells: Float[np.ndarray, "resample 4"]) -> Float[np.ndarray, " resample"]:
    neither, missed, added, both = cells.T
    by_chance = (both + added) * (added + neither) + (both + missed) * (missed + neither)
    return 2 * (both * neither - missed * added) / by_chance


def auroc_of(table: pd.DataFrame, score: str, truth: str) -> stats.Estimate:
    both = rated(table, score, truth)
    if both["truth"].nunique() < 2:
        return stats.undefined(len(both), "the labels are all the same")
    scores = np.outer(both["given"].to_numpy(float), [-1.0, 1.0])
    labels = both["truth"].to_numpy().astype(int)
    ranked = stats.auroc_of(scores, labels, np.zeros_like(labels))
    found = stats.score(ranked, both["group"].tolist(), "no labels")
    # A few positives that happen to score alike show no spread; Hanley and McNeil's variance does.
    area, (m, n) = found.value or 0.0, _questions_by_label(both)
    size = m * n / (1 + (m - 1) * (1 - area) / (2 - area) + (n - 1) * area / (1 + area))
    return found.spanning(*stats.wilson(area, size))


def _questions_by_label(both: pd.DataFrame) -> list[int]:
    return [both["group"][both["truth"] == side].nunique() for side in (1, 0)]


def corrected(seen: Metric, questions: int, both: pd.DataFrame) -> stats.Estimate:
    """(seen + specificity - 1) / (sensitivity + specificity - 1), for a rate over `questions`.

    The interval carries the uncertainty of all three. Each is first moved towards one half, so
    that a judge with no error on a few labels is not taken for one with none. Each counts its
    questions, not its traces.
    """
    errors = error_rates(both)
    hit, clear = errors["sensitivity"], errors["specificity"]
    if seen.value is None or hit.value is None or clear.value is None:
        return stats.undefined(seen.n, seen.reason or hit.reason or clear.reason or "")
    positives, negatives = _questions_by_label(both)
    a, var_a = _shrunk(seen.value, questions, stats.Z**2 / 2)
    se, var_se = _shrunk(hit.value, positives, 1)
    sp, var_sp = _shrunk(clear.value, negatives, 1)
    if se + sp - 1 <= stats.Z * sqrt(var_se + var_sp):
        return stats.undefined(seen.n, "on these labels the judge is within noise of chance")
    value = min(max((seen.value + clear.value - 1) / (hit.value + clear.value - 1), 0.0), 1.0)
    p = min(max((a + sp - 1) / (se + sp - 1), 0.0), 1.0)
    centre = p + 2 * stats.Z**2 * (p * var_se - (1 - p) * var_sp)
    reach = stats.Z * sqrt(var_a + p**2 * var_se + (1 - p) ** 2 * var_sp) / (se + sp - 1)
    low, high = min(centre - reach, value), max(centre + reach, value)
    return stats.Estimate(value, seen.n, low, high).within(0.0, 1.0)


def _shrunk(share: float, count: int, added: float) -> tuple[float, float]:
    """A share and its variance, with so many imagined cases added on each side."""
    total = count + 2 * added
    moved = (share * count + added) / total
    return moved, moved * (1 - moved) / total
