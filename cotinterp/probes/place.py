"""One probed position: its examples, their target and folds, and the fits made there."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cotinterp.engine.forward.scoring import within_budget
from cotinterp.engine.loading import device_of
from cotinterp.errors import InputError
from cotinterp.probes import controls, validation
from cotinterp.probes.attention import Attention
from cotinterp.probes.features import holds, pooled_at, remembering, rows_at
from cotinterp.probes.learners import Features, Learner, MeanDifference, Ridge
from cotinterp.probes.logistic import Logistic
from cotinterp.probes.positions import Position
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import FEWEST_IN_CLASS, Scores, Target
from cotinterp.probes.validation import Fit
from cotinterp.probes.weights import ATTENTION, Bags, Weights
from cotinterp.registry import Registry
from cotinterp.traces.trace import Trace

FEWEST_QUESTIONS = 10
LEARNERS: Registry[Callable[..., Learner]] = Registry(
    "kind of probe",
    {"logistic": Logistic, "mean_difference": MeanDifference, "ridge": Ridge, ATTENTION: Attention},
)
MOST_VALUES = 1 << 30
"""The activations of one layer and position that are held at once: 4 GB."""
_EXAMPLES_AT_ONCE = 1 << 16
"""Over all the positions that are read in one pass: 1 GB at a width of 4,096."""


@dataclass(frozen=True)
class Fitting:
    kind: str = "ridge"
    seed: int = 0
    device: str | None = None
    """By default CUDA, if there is one."""

    def __post_init__(self) -> None:
        LEARNERS.named(self.kind)

    def placed(self, rows: Features) -> Features:
        return rows.to(device_of(self.device))

    def learner(self, features: Features | Bags, numbers: bool = False) -> Learner:
        if isinstance(features, Bags):
            return Attention(replace(features, tokens=self.placed(features.tokens)))
        if self.kind == "ridge":
            return Ridge(self.placed(features), numbers=numbers)
        return LEARNERS[self.kind](self.placed(features))


class Place:
    """`spans` and `groups` are by default the position's tokens and the traces' questions."""

    def __init__(
        self,
        position: Position,
        traces: Sequence[Trace],
        target: Target,
        fitting: Fitting,
        spans: controls.Spans | None = None,
        groups: Sequence[Hashable] | None = None,
    ) -> None:
        self.position, self.traces, self.target, self.fitting = position, traces, target, fitting
        self.spans = [position.tokens(trace) for trace in traces] if spans is None else spans
        self.groups = groups_of(traces) if groups is None else groups
        self.shuffled = target[np.random.default_rng(fitting.seed).permutation(len(traces))]
        self.folds = validation.assign_folds(self.groups, fitting.seed)
        self.fits: list[Fit] = []
        self.settings: list[tuple[str, float]] = []
        """The site and the penalty of each fit."""
        self.controls: dict[str, list[Fit]] = defaultdict(list)

    @cached_property
    def obstacle(self) -> str | None:
        if not self.traces:
            return "no trace that can be probed reaches it"
        if len(set(self.groups)) < FEWEST_QUESTIONS:
            return f"fewer than {FEWEST_QUESTIONS} questions"
        values = self.target.values.tolist()
        if self.target.numeric:
            return None if len(set(values)) > 1 else "the label does not vary"
        if len(self.target.classes) < 2:
            return f"fewer than two classes have {FEWEST_IN_CLASS} questions each"
        sizes = np.bincount([code + 1 for code, _ in set(zip(values, self.groups, strict=True))])
        for code, name in enumerate(self.target.classes, 1):
            if code >= len(sizes) or sizes[code] < FEWEST_IN_CLASS:
                return f"fewer than {FEWEST_IN_CLASS} questions are of the class {name!r}"
        return None

    def learner(self, features: Features | Bags) -> Learner:
        return self.fitting.learner(features, self.target.numeric)

    def fit_site(self, site: str, features: Features | Bags) -> None:
        learner = self.learner(features)
        real, null = validation.cross_validate(learner, [self.target, self.shuffled], self.folds)
        self.fits += real
        self.settings += [(site, penalty) for penalty in learner.penalties]
        self.controls["shuffled"] += null

    def fit_control(
        self, name: str, features: controls.Table | Learner, standardize: bool = True
    ) -> None:
        """By ridge, unless it comes as a learner. The folds choose among those of one name."""
        if isinstance(features, np.ndarray):
            rows = self.fitting.placed(torch.tensor(features))
            features = Ridge(rows, standardize, self.target.numeric)
        self.controls[name] += validation.cross_validate(features, [self.target], self.folds)[0]

    def fit_text_controls(self, words: controls.Words) -> None:
        self.fit_control("length", controls.lengths(self.traces, self.spans))
        for counts in words.counts(self.traces, self.spans):
            self.fit_control("bag_of_words", np.log1p(counts), standardize=False)
            self.fit_control("bag_of_words", counts)

    @cached_property
    def chosen(self) -> tuple[Fit, list[int]]:
        return validation.choose(self.fits, self.folds)

    def control(self, name: str) -> Scores:
        return validation.choose(self.controls[name], self.folds)[0].scores

    @cached_property
    def calibrated(self) -> Fit:
        return validation.calibrated(self.chosen[0], self.target, self.folds)

    def refit(self, index: int, splits: Bool[np.ndarray, "split item"]) -> tuple[Weights, Learner]:
        """One fit's site and penalty, trained on other splits."""
        site, penalty = self.settings[index]
        learner = self.learner(features_at([self], site)[0])
        found = learner.fit(self.target.matrix[None], torch.tensor(splits), [penalty])
        return found[0, :, 0], learner


def sweep(places: Sequence[Place], sites: Sequence[str], layer_0: str | None) -> None:
    """Fit each site and the usual controls at every place that can be probed, a site at a time."""
    places = [place for place in places if not place.obstacle]
    for some in _read_together(places):
        for site in sites:
            for place, features in zip(some, features_at(some, site), strict=True):
                place.fit_site(site, features)
        if layer_0:
            for place, features in zip(some, features_at(some, layer_0), strict=True):
                place.fit_control("layer_0", place.learner(features))
    words = controls.Words()
    for place in places:
        place.fit_text_controls(words)


def _read_together(places: Sequence[Place]) -> list[Sequence[Place]]:
    parts = within_budget([len(place.traces) for place in places], _EXAMPLES_AT_ONCE)
    return [places[part.start : part.stop] for part in parts]


def features_at(places: Sequence[Place], site: str) -> list[Float[Tensor, "_ width"] | Bags]:
    """Each place's activations at the site, reading each trace once."""
    wanted: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, place in enumerate(places):
        for item, trace in enumerate(place.traces):
            wanted[id(trace)].append((number, item))
    tables: dict[int, Features] = {}
    bags: list[dict[int, Features]] = [{} for _ in places]
    held = [0] * len(places)
    for cells in wanted.values():
        trace = places[cells[0][0]].traces[cells[0][1]]
        asked = [(places[n].spans[item], places[n].position.pool) for n, item in cells]
        for (number, item), rows in zip(cells, _read(trace, site, asked), strict=True):
            place = places[number]
            if place.position.pool == ATTENTION:
                bags[number][item] = rows
                held[number] += rows.numel()
                _check_size(held[number], place)
                continue
            if number not in tables:
                _check_size(len(place.traces) * len(rows), place)
                tables[number] = rows.new_empty(len(place.traces), len(rows))
            tables[number][item] = rows
    return [
        Bags.of([own[item] for item in sorted(own)]) if own else tables[number]
        for number, own in enumerate(bags)
    ]


def _read(
    trace: Trace, site: str, asked: Sequence[tuple[Sequence[int], str]]
) -> Sequence[Float[Tensor, "... width"]]:
    """For each span and pool, one vector or, for attention, a row for each token."""
    lasts = [span[-1] for span, pool in asked if pool == "last"]
    if len(lasts) == len(asked) and holds(trace, site, lasts):
        return rows_at(trace, site, lasts).unbind()
    trace = remembering(trace)
    return [
        rows_at(trace, site, span) if pool == ATTENTION else pooled_at(trace, site, span, pool)
        for span, pool in asked
    ]


def _check_size(values: int, place: Place) -> None:
    if values > MOST_VALUES:
        raise InputError(
            f"One layer at {place.position.name} is over {MOST_VALUES:,} values. "
            "Probe fewer examples or shorter spans, or pool them."
        )
