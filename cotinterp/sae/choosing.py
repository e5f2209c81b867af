"""Choosing the features that separate two classes. Nothing here sees a held-out question.

A trace's value of a feature is its mean over the CoT. Features are ranked by their correlation
with the label, within strata, and the best are added up, each standardized and weighted by its
correlation. The controls go through the same steps: with the CoT's tokens in place of features,
with its length, and with shuffled labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from cotinterp import stats
from cotinterp.instruments.activations.sae_contrasts import Contrast
from cotinterp.sae import questions
from cotinterp.sae.encoding import matrix_of, sparse_rows
from cotinterp.traces.trace import Trace

SHUFFLES = 199
_MOST_IDS = 1 << 20


@dataclass(frozen=True)
class Examples:
    """Labelled traces that have a CoT."""

    traces: Sequence[Trace]
    table: pd.DataFrame
    labels: Bool[np.ndarray, " trace"]
    strata: Int[np.ndarray, " trace"]
    keys: Sequence[str]
    """Their questions."""

    @staticmethod
    def of(table: pd.DataFrame, traces: Sequence[Trace], contrast: Contrast) -> "Examples":
        """From some rows of the table of these traces."""
        rows = table[table["trace"].isin(contrast.labels.keys()) & (table["tokens"] > 0)]
        labels = np.array([contrast.labels[name] for name in rows["trace"]], dtype=bool)
        strata = stats.codes_of([contrast.strata.get(name) for name in rows["trace"]])
        keys, places = questions.question_keys(traces), rows.index.tolist()
        return Examples(
            [traces[i] for i in places], rows, labels, strata, [keys[i] for i in places]
        )

    def values(self, size: int) -> dict[str, csr_array]:
        """Traces by features, for the SAE and for each baseline."""
        cots = ([trace.ids[position] for position in trace.span("cot")] for trace in self.traces)
        tallies = [np.unique_counts(ids) for ids in cots]
        shares = [own.counts / own.counts.sum() for own in tallies]
        return {
            "sae": matrix_of(self.table, "means", size),
            "bag_of_words": sparse_rows([own.values for own in tallies], shares, _MOST_IDS),
            "length": csr_array(self.table[["tokens"]].to_numpy(dtype=float)),
        }

    def questions_compared(self) -> list[int]:
        """How many have a trace of each class. Only strata that hold both classes count."""
        mixed = np.intersect1d(self.strata[self.labels], self.strata[~self.labels])
        keys, compared = np.array(self.keys), np.isin(self.strata, mixed)
        return [len(set(keys[members & compared])) for members in (self.labels, ~self.labels)]

    def lacking(self, classes: Sequence[str], part: str) -> str | None:
        """Why they are too few."""
        for name, count in zip(classes, self.questions_compared(), strict=True):
            if count < stats.FEWEST_QUESTIONS:
                return (
                    f"{count} of the questions {part} have a trace that is {name} and can be "
                    f"compared with the other class, and {stats.FEWEST_QUESTIONS} are needed"
                )
        return None


@dataclass(frozen=True)
class Scorer:
    """A weighted sum of a few features, the best first. Higher means the first class."""

    features: list[int]
    weights: list[float]

    def scores(self, values: csr_array) -> Float[np.ndarray, " trace"]:
        return values[:, self.features] @ np.array(self.weights, dtype=float)


@dataclass(frozen=True)
class Choice:
    """What was chosen, or the reason why nothing could be."""

    traces: int
    scorers: dict[str, Scorer] = field(default_factory=dict)
    """For the SAE and for each baseline."""
    shuffled: list[Scorer] = field(default_factory=list)
    reason: str | None = None

    @property
    def features(self) -> list[int]:
        return self.scorers["sae"].features if "sae" in self.scorers else []


def choose(examples: Examples, classes: Sequence[str], size: int, top: int, seed: int) -> Choice:
    if reason := examples.lacking(classes, "to choose features on"):
        return Choice(len(examples.labels), reason=reason)
    rankers = {name: _Ranker(own, examples) for name, own in examples.values(size).items()}
    scorers = {name: ranker.best(examples.labels, top) for name, ranker in rankers.items()}
    if not scorers["sae"].features:
        return Choice(len(examples.labels), reason="no feature varies over enough questions")
    rng = np.random.default_rng(seed)
    nulls = [rankers["sae"].best(_shuffled(examples, rng), top) for _ in range(SHUFFLES)]
    return Choice(len(examples.labels), scorers, nulls)


class _Ranker:
    """A feature must be active in a few questions, or one question could make it the best."""

    def __init__(self, values: csr_array, examples: Examples) -> None:
        self.strata, present = examples.strata, np.unique(values.indices)
        self.members, values = np.bincount(self.strata), values[:, present]
        spread = (_tally(stats.codes_of(examples.keys)) @ abs(values) > 0).sum(axis=0)
        whole = (values**2).sum(axis=0)
        squares = whole - (1 / self.members) @ (_tally(self.strata) @ values) ** 2
        able = np.flatnonzero((spread >= stats.FEWEST_QUESTIONS) & (squares > 1e-10 * whole))
        self.features, self.values, self.squares = present[able], values[:, able], squares[able]

    def best(self, labels: Bool[np.ndarray, " trace"], top: int) -> Scorer:
        centred = labels - (np.bincount(self.strata, labels) / self.members)[self.strata]
        products = centred @ self.values
        order = np.argsort(-np.abs(products) / np.sqrt(self.squares), kind="stable")[:top]
        return Scorer(self.features[order].tolist(), (products / self.squares)[order].tolist())


def _shuffled(examples: Examples, rng: np.random.Generator) -> Bool[np.ndarray, " trace"]:
    labels = examples.labels.copy()
    for stratum in np.unique(examples.strata):
        labels[examples.strata == stratum] = rng.permutation(labels[examples.strata == stratum])
    return labels


def _tally(groups: Int[np.ndarray, " trace"]) -> csr_array:
    """Multiplying by it adds up the traces of each group."""
    return csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
