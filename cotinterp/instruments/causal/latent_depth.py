"""The deepest level up to which a model solves every tested one, with or without its CoT.

A level is solved if accuracy is at least `threshold` of the way from guessing, by always giving
its commonest answer, to perfect.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.results import Metric, Split, tables

UNORDERED = "the levels are not numbers"
LOWER_BOUND = "a lower bound: no tested level is failed"
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def ordered(levels: Iterable[str]) -> list[str]:
    """By their number if each has one, and otherwise as they come."""
    names = list(levels)
    if (numbers := _numbers(names)) is None:
        return names
    return [name for _, name in sorted(zip(numbers, names, strict=True))]


def solved_depths(
    rows: pd.DataFrame, levels: Sequence[str], threshold: float, by: Split
) -> Iterator[Metric]:
    for condition, own in rows.groupby("condition", sort=False):
        found = _solved(own, levels, threshold)
        yield Metric.of("solved_depth", found, {**by, "condition": condition})
        if condition == "no_cot":
            yield Metric.of("latent_depth", found, by)


def _numbers(levels: Sequence[str]) -> list[float] | None:
    found = [_NUMBER.findall(level) for level in levels]
    numbers = [float(own[0]) for own in found if len(own) == 1]
    return numbers if len(set(numbers)) == len(levels) else None


def _solved(rows: pd.DataFrame, levels: Sequence[str], threshold: float) -> stats.Estimate:
    """It must hold whether the answers that were left out are all wrong or all right."""
    if (numbers := _numbers(levels)) is None:
        return stats.undefined(len(rows), UNORDERED)
    member = np.stack([rows["level"] == level for level in levels], axis=1)
    guessing = np.array([rows["gold"][own].value_counts(normalize=True).max() for own in member.T])
    if not (guessing < 1).all():
        return stats.undefined(len(rows), "a level has only one right answer")
    needed = guessing + threshold * (1 - guessing)
    depths = np.array([0 if numbers[0] == 1 else np.nan, *numbers])
    worst, best = (
        stats.percentiles(
            partial(_deepest, member.astype(float), right, needed, depths),
            tables.questions(rows),
            "even the lowest level is failed",
        )
        for right in (rows["right"].to_numpy(float, na_value=value) for value in (0.0, 1.0))
    )
    if worst.value != best.value:
        return stats.undefined(len(rows), "the answers that were left out could change it")
    found = worst if worst.high is None else replace(worst, high=best.high)
    return replace(found, reason=LOWER_BOUND) if found.value == numbers[-1] else found


def _deepest(
    member: Float[np.ndarray, "item level"],
    right: Float[np.ndarray, " item"],
    needed: Float[np.ndarray, " level"],
    depths: Float[np.ndarray, " _"],
    times: stats.Weights,
) -> Float[np.ndarray, " resample"]:
    accuracy = ((times * right) @ member) / (times @ member)
    deepest = depths[(accuracy >= needed - 1e-9).cumprod(axis=1).sum(axis=1)]
    return np.where(np.isnan(accuracy).any(axis=1), np.nan, deepest)
