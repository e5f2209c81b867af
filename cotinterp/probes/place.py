"""One probed position: the traces that reach it, their labels and folds, and the fits there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from jaxtyping import Float, Int
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer

from cotinterp.probes import linear
from cotinterp.probes.positions import Position, states
from cotinterp.traces.trace import Trace, case_of

FEWEST_QUESTIONS = 10
FEWEST_IN_CLASS = 4
_MOST_WORDS = 2048


class Place:
    def __init__(self, position: Position, traces: Sequence[Trace], seed: int) -> None:
        self.position = position
        self.traces = [trace for trace in traces if position.step_in(trace) is not None]
        self.steps = [position.step_in(trace) or 0 for trace in self.traces]
        self.cases = [case_of(trace) for trace in self.traces]
        self.groups = [case.group for case in self.cases]
        self.answers = [str(trace.answer.value) for trace in self.traces]
        sizes = Counter(answer for answer, _ in set(zip(self.answers, self.groups, strict=True)))
        self.classes = sorted(answer for answer in sizes if sizes[answer] >= FEWEST_IN_CLASS)
        numbers = {answer: number for number, answer in enumerate(self.classes)}
        self.labels = np.array([numbers.get(answer, -1) for answer in self.answers], dtype=int)
        self.shuffled = np.random.default_rng(seed).permutation(self.labels)
        self.folds = linear.assign_folds(self.groups, seed)
        self.fits: list[linear.Fit] = []
        """By layer, and then by penalty."""
        self.controls: dict[str, list[linear.Fit]] = {}

    @property
    def obstacle(self) -> str | None:
        if not self.traces:
            return "no trace that reaches it has options and an answer"
        if len(set(self.groups)) < FEWEST_QUESTIONS:
            return f"fewer than {FEWEST_QUESTIONS} questions"
        if len(self.classes) < 2:
            return f"fewer than two options are the answer to {FEWEST_IN_CLASS} questions each"
        return None

    def fit_layer(self, features: linear.Features) -> None:
        label_sets = [self.labels, self.shuffled]
        real, shuffled = linear.cross_validate(linear.Ridge(features), label_sets, self.folds)
        self.fits += real
        self.controls.setdefault("shuffled", []).extend(shuffled)

    def fit_control(self, name: str, features: linear.Features, standardize: bool = True) -> None:
        ridge = linear.Ridge(features, standardize)
        (fits,) = linear.cross_validate(ridge, [self.labels], self.folds)
        self.controls.setdefault(name, []).extend(fits)

    def fit_text_controls(self) -> None:
        """Words are counted in all the text so far and in the CoT alone; the folds choose."""
        turns = [(t.turns[-1], step) for t, step in zip(self.traces, self.steps, strict=True)]
        ends = [(turn.start, turn.steps[n - 1].stop if n else turn.start) for turn, n in turns]
        self.fit_control("length", np.array([[a, b - a] for a, b in ends], dtype=float))
        hints = [
            {"to": str(c.hint_answer), "by": f"{c.hint_type} {c.hint_answer}"} for c in self.cases
        ]
        self.fit_control(
            "hint", DictVectorizer(sparse=False).fit_transform(hints), standardize=False
        )
        for whole in (True, False):
            texts = (
                "start " + "".join(trace.tokens[0 if whole else start : stop])
                for trace, (start, stop) in zip(self.traces, ends, strict=True)
            )
            counter = CountVectorizer(
                lowercase=False,
                token_pattern=r"\w+|[^\w\s]",
                ngram_range=(1, 2),
                max_features=_MOST_WORDS,
                dtype=np.float32,
            )
            counts = counter.fit_transform(texts).toarray()
            self.fit_control("bag_of_words", np.log1p(counts), standardize=False)
            self.fit_control("bag_of_words", counts)

    def transfer(
        self, sites: Sequence[str], chosen: Sequence[int]
    ) -> tuple[Float[np.ndarray, "item class"], Int[np.ndarray, " item"]]:
        """Scores for each hinted trace from a fit on neither its fold nor its type of hint.

        Each fold keeps its `chosen` fit's layer and penalty. Also gives which fit scored each
        trace, or -1 for none.
        """
        kinds = np.array([case.hint_type or "" for case in self.cases])
        targets = linear.one_hot(self.labels, len(self.classes))
        scores, fitted = np.zeros_like(targets), np.full(len(targets), -1)
        cells = product(enumerate(chosen), sorted(set(kinds) - {""}))
        site, ridge = None, None
        for number, ((fold, index), kind) in enumerate(cells):
            layer, penalty = divmod(index, len(linear.PENALTIES))
            train, test = (
                (self.folds != fold) & (kinds != kind),
                (self.folds == fold) & (kinds == kind),
            )
            if test.any() and (kinds[train] != "").any():
                if ridge is None or site != sites[layer]:
                    site, ridge = (
                        sites[layer],
                        linear.Ridge(next(features_at([self], sites[layer]))),
                    )
                scores[test] = ridge.scores(targets, train, test, [linear.PENALTIES[penalty]])[0]
                fitted[test] = number
        return scores, fitted


def features_at(places: Sequence[Place], site: str) -> Iterator[linear.Features]:
    """Each place's activations at the site, reading each trace once."""
    wanted: dict[str, tuple[Trace, set[int]]] = {}
    for place in places:
        for trace, step in zip(place.traces, place.steps, strict=True):
            wanted.setdefault(trace.id, (trace, set()))[1].add(step)
    rows = {
        name: dict(zip(sorted(steps), states(trace, site, sorted(steps)), strict=True))
        for name, (trace, steps) in wanted.items()
    }
    for place in places:
        yield np.stack([rows[t.id][s] for t, s in zip(place.traces, place.steps, strict=True)])
