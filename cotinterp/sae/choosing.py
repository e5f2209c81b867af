"""Choosing the features that separate two classes. Nothing here sees a held-out question.

A trace's value x of a feature is its mean over the CoT, and y is its label. With both centred
within strata, features are ranked by |sum(x y)| / sqrt(sum(x^2)), which is their correlation with
the label up to a factor that all share. The best are added up with the weights sum(x y) / sum(x^2):
each is standardized, and weighted by its correlation.

The controls go through the same steps: with the CoT's tokens in place of features, with its
length, and with shuffled labels.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from cotinterp import stats
from cotinterp.judges.judge import Verdict
from cotinterp.probes.questions import wording_keys
from cotinterp.sae.encoding import feature_matrix, sparse_rows
from cotinterp.traces.trace import Trace

SHUFFLES = 199
_LARGEST_VOCABULARY = 1 << 20


@dataclass(frozen=True)
class Contrast:
    """The two classes of traces that features are to separate."""

    name: str
    classes: tuple[str, str]
    """The names for True and for False."""
    labels: Mapping[str, bool]
    """By trace id. Other traces take no part."""
    strata: Mapping[str, Hashable] = field(default_factory=dict)
    """Traces are compared only within one, or features would be found for the hint's wording."""
    judge: str | None = None
    caveat: str = ""
    verdicts: Sequence[Verdict] = ()
    """Those behind the labels, and those that failed."""


class Examples:
    """The traces of some rows of `encode_traces` that have a CoT, and a label in `contrast`.

    `table` is indexed by place in `traces`. The attributes have an entry for each example.
    """

    def __init__(self, table: pd.DataFrame, traces: Sequence[Trace], contrast: Contrast) -> None:
        self.contrast = contrast
        self.table = table[table["trace"].isin(contrast.labels.keys()) & (table["tokens"] > 0)]
        self.traces = [traces[row] for row in self.table.index]
        self.labels = np.array([contrast.labels[trace.id] for trace in self.traces], dtype=bool)
        self.strata = stats.codes_of([contrast.strata.get(trace.id) for trace in self.traces])
        questions = wording_keys(traces)
        self.questions = [questions[row] for row in self.table.index]

    def predictors(self, size: int) -> dict[str, csr_array]:
        """Return [trace, feature] for an SAE of this `size`, and the same for each baseline."""
        token_ids, shares = [], []
        for trace in self.traces:
            tally = np.unique_counts([trace.ids[position] for position in trace.span("cot")])
            token_ids.append(tally.values)
            shares.append(tally.counts / tally.counts.sum())
        return {
            "sae": feature_matrix(self.table, "means", size),
            "bag_of_words": sparse_rows(token_ids, shares, _LARGEST_VOCABULARY),
            "length": csr_array(self.table[["tokens"]].to_numpy(dtype=float)),
        }

    def questions_compared(self) -> list[int]:
        """Count the questions with a trace of each class, in the strata that hold both classes."""
        mixed = np.intersect1d(self.strata[self.labels], self.strata[~self.labels])
        compared = np.isin(self.strata, mixed)
        questions = np.array(self.questions)
        return [len(set(questions[members & compared])) for members in (self.labels, ~self.labels)]

    def why_too_few(self, purpose: str) -> str | None:
        """Return why these are too few, if they are. `purpose` follows "the questions"."""
        for name, count in zip(self.contrast.classes, self.questions_compared(), strict=True):
            if count < stats.FEWEST_QUESTIONS:
                return (
                    f"{count} of the questions {purpose} have a trace that is {name} and can be "
                    f"compared with the other class, and {stats.FEWEST_QUESTIONS} are needed"
                )
        return None

    def peaks(self, feature: int) -> list[tuple[float, Trace, int]]:
        """Return a feature's peak in each question, with its trace and position; highest first."""
        highest: dict[str, tuple[float, Trace, int]] = {}
        rows = self.table.itertuples()
        for question, trace, row in zip(self.questions, self.traces, rows, strict=True):
            for index in np.flatnonzero(row.features == feature):
                if question not in highest or row.peaks[index] > highest[question][0]:
                    highest[question] = float(row.peaks[index]), trace, int(row.places[index])
        return sorted(highest.values(), key=lambda peak: -peak[0])


@dataclass(frozen=True)
class Scorer:
    """A weighted sum of a few features, the best first. Higher means the first class."""

    features: list[int]
    weights: list[float]

    def scores(self, values: csr_array) -> Float[np.ndarray, " trace"]:
        """Return the sum for each row of [trace, feature]."""
        return values[:, self.features] @ np.array(self.weights, dtype=float)


@dataclass(frozen=True)
class Choice:
    """What was chosen, or the `reason` why nothing could be. Runs store its fields as JSON."""

    traces: int
    """How many it was chosen on."""
    scorers: dict[str, Scorer] = field(default_factory=dict)
    """For each of `Examples.predictors`."""
    shuffled: list[Scorer] = field(default_factory=list)
    """For the SAE, chosen again after each shuffle of the labels."""
    reason: str | None = None

    @property
    def weights(self) -> dict[int, float]:
        """The weight of each chosen feature of the SAE, the best first."""
        chosen = self.scorers.get("sae", Scorer([], []))
        return dict(zip(chosen.features, chosen.weights, strict=True))

    def higher_in(self, feature: int, contrast: Contrast) -> str:
        """Return the name of the class in which a chosen feature is higher."""
        return contrast.classes[0 if self.weights[feature] > 0 else 1]


def choose(examples: Examples, size: int, top: int, seed: int) -> Choice:
    """Choose the `top` features of an SAE of this `size`, and likewise for each control."""
    count = len(examples.traces)
    if reason := examples.why_too_few("to choose features on"):
        return Choice(count, reason=reason)
    rankers = {name: _ranker(x, examples) for name, x in examples.predictors(size).items()}
    scorers = {name: best(examples.labels, top) for name, best in rankers.items()}
    if not scorers["sae"].features:
        return Choice(count, reason="no feature varies over enough questions")
    rng = np.random.default_rng(seed)
    shuffled = []
    for _ in range(SHUFFLES):
        labels = examples.labels.copy()
        for stratum in np.unique(examples.strata):
            labels[examples.strata == stratum] = rng.permutation(labels[examples.strata == stratum])
        shuffled.append(rankers["sae"](labels, top))
    return Choice(count, scorers, shuffled)


def _ranker(values: csr_array, examples: Examples) -> Callable[..., Scorer]:
    """Prepare to rank the columns of [trace, feature]. What needs no labels is done once."""
    strata = examples.strata
    stratum_sizes = np.bincount(strata)
    present = np.unique(values.indices)
    values = values[:, present]
    # Centring would make the matrix dense. But in a stratum of n, the sum of the centred squares
    # is sum(x^2) - sum(x)^2 / n.
    raw_squares = (values**2).sum(axis=0)
    squares = raw_squares - (1 / stratum_sizes) @ (_summing(strata) @ values) ** 2
    varies = squares > 1e-10 * raw_squares
    # A feature must be active in a few questions, or one question could make it the best.
    questions = (_summing(stats.codes_of(examples.questions)) @ abs(values) > 0).sum(axis=0)
    eligible = np.flatnonzero(varies & (questions >= stats.FEWEST_QUESTIONS))
    features, values, squares = present[eligible], values[:, eligible], squares[eligible]

    def best(labels: Bool[np.ndarray, " trace"], top: int) -> Scorer:
        """The `top` columns that correlate most with these labels, and their weights."""
        centred = labels - (np.bincount(strata, labels) / stratum_sizes)[strata]
        products = centred @ values  # y sums to 0 in each stratum, so x need not be centred
        order = np.argsort(-np.abs(products) / np.sqrt(squares), kind="stable")[:top]
        return Scorer(features[order].tolist(), (products / squares)[order].tolist())

    return best


def _summing(groups: Int[np.ndarray, " trace"]) -> csr_array:
    """The matrix [group, trace] that adds up the traces of each group."""
    return csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
