"""Fitting probes at one location: its examples and folds, a sweep over sites, and the controls.

The kinds of probe are registered here.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.feature_extraction import DictVectorizer
from torch import Tensor

from cotinterp import stats
from cotinterp.engine.loading import device_of
from cotinterp.engine.memory import within_budget
from cotinterp.errors import InputError
from cotinterp.probes.controls import BagOfWords, ForcedAnswers, Spans, Table, lengths
from cotinterp.probes.features import ATTENTION, ReadOnce, holds, pooled_at, rows_at
from cotinterp.probes.learners import Features, Learner, MeanDifference, Ridge
from cotinterp.probes.logistic import Attention, Logistic
from cotinterp.probes.positions import Position, Sites
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import FEWEST_IN_CLASS, Folds, Scores, Target
from cotinterp.probes.validation import Fit, assign_folds, choose, cross_validate
from cotinterp.probes.weights import Bags, Weights
from cotinterp.registry import Registry
from cotinterp.results import Metric, Split
from cotinterp.traces.trace import Trace

FEWEST_QUESTIONS = 10
UNRANKED = "no fold holds two different labels"
MOST_VALUES = 1 << 30
"""The activations of one layer and position that are held at once: 4 GB."""
_EXAMPLES_AT_ONCE = 1 << 16
"""Over all the locations that are read in one pass: 1 GB at a width of 4,096."""
_MOSTLY = 0.9
"""The share of the examples whose forced answers that control needs."""

Kind = Callable[..., Learner]
LEARNERS: Registry[Kind] = Registry(
    "kind of probe",
    {"logistic": Logistic, "mean_difference": MeanDifference, "ridge": Ridge, ATTENTION: Attention},
)


def probe_kind(name: str) -> Callable[[Kind], Kind]:
    """Add the decorated class as a kind of probe.

    The class is a `Learner`. It is made from the features, one vector an example, and its `fit`
    returns linear `Weights`. The folds, controls and thresholds then apply to it. A saved probe
    holds only weights, so it loads and scores without the class.

    Args:
        name: Its `kind` in `train_probe`, in `cotinterp probe` and under `instruments.intent`.

    Returns:
        A decorator, which returns the class unchanged.
    """
    return LEARNERS.decorator(name)


@dataclass(frozen=True)
class Fitting:
    """How probes are fitted: their kind, the seed of the folds, and the device."""

    kind: str = "ridge"
    seed: int = 0
    device: str | None = None
    """By default CUDA, if there is one."""

    def __post_init__(self) -> None:
        LEARNERS.named(self.kind)

    def learner(self, features: Features | Bags, numbers: bool = False) -> Learner:
        """Return a learner of this kind on the device. Only ridge can predict `numbers`."""
        options = {"numbers": True} if numbers else {}
        return LEARNERS[self.kind](features.to(device_of(self.device)), **options)


class ProbeLocation:
    """One probed position: its examples, their target and folds, and the fits made there.

    An example is a trace and the tokens that are read in it. `spans` and `groups` are by default
    the position's tokens and the traces' questions. A `target` that is given as a label for each
    example has the common labels as its classes.
    """

    def __init__(
        self,
        position: Position,
        traces: Sequence[Trace],
        target: Target | Sequence[str],
        fitting: Fitting,
        spans: Spans | None = None,
        groups: Sequence[Hashable] | None = None,
    ) -> None:
        self.position = position
        self.traces = traces
        self.fitting = fitting
        self.spans = [position.tokens(trace) for trace in traces] if spans is None else spans
        self.groups = groups_of(traces) if groups is None else groups
        self.target = (
            target if isinstance(target, Target) else Target.of_common(target, self.groups)
        )
        self.shuffled = self.target[np.random.default_rng(fitting.seed).permutation(len(traces))]
        self.folds = assign_folds(self.groups, fitting.seed)
        self.fits: list[Fit] = []
        self.settings: list[tuple[str, float]] = []
        """The site and the penalty of each fit."""
        self.controls: dict[str, list[Fit]] = defaultdict(list)

    @cached_property
    def obstacle(self) -> str | None:
        """Why nothing can be fitted here, or None."""
        if not self.traces:
            return "no trace that can be probed reaches it"
        if len(set(self.groups)) < FEWEST_QUESTIONS:
            return f"fewer than {FEWEST_QUESTIONS} questions"
        sizes = self.target.sizes(self.groups)
        if self.target.numeric:
            return None if len(sizes) > 1 else "the label does not vary"
        if len(self.target.classes) < 2:
            return f"fewer than two classes have {FEWEST_IN_CLASS} questions each"
        for code, name in enumerate(self.target.classes):
            if sizes[code] < FEWEST_IN_CLASS:
                return f"fewer than {FEWEST_IN_CLASS} questions are of the class {name!r}"
        return None

    def fit_site(self, site: str, features: Features | Bags) -> None:
        """Cross-validate a site's activations at each penalty, and again with shuffled labels."""
        learner = self.fitting.learner(features, self.target.numeric)
        real, null = cross_validate(learner, [self.target, self.shuffled], self.folds)
        self.fits += real
        self.settings += [(site, penalty) for penalty in learner.penalties]
        self.controls["shuffled"] += null

    def fit_control(
        self, name: str, features: Table | Features | Bags, standardize: bool = True
    ) -> None:
        """Cross-validate a control: an array by ridge, and activations by the probe's kind.

        Each fold chooses among the controls of one name.
        """
        if isinstance(features, np.ndarray):
            rows = torch.tensor(features, device=device_of(self.fitting.device))
            learner: Learner = Ridge(rows, standardize, self.target.numeric)
        else:
            learner = self.fitting.learner(features, self.target.numeric)
        self.controls[name] += cross_validate(learner, [self.target], self.folds)[0]

    def fit_categories(self, name: str, rows: Sequence[Mapping[str, str]]) -> None:
        """Cross-validate a control that knows only each example's row, coded one-hot."""
        if not self.obstacle:
            indicators = DictVectorizer(sparse=False).fit_transform(rows)
            self.fit_control(name, indicators, standardize=False)

    @cached_property
    def chosen(self) -> Fit:
        """The probe: for each fold, the site and penalty that did best without that fold."""
        return choose(self.fits)

    @cached_property
    def calibrated(self) -> Fit:
        """The probe, with log-odds for scores."""
        return self.chosen.calibrated(self.target)

    def control(self, name: str) -> Scores:
        """Return a control's held-out scores, with its penalty chosen as the probe's is."""
        return choose(self.controls[name]).scores

    def refit(self, index: int, splits: Bool[np.ndarray, "split item"]) -> tuple[Weights, Learner]:
        """Train one fit's site and penalty on other splits. The activations are read again."""
        site, penalty = self.settings[index]
        learner = self.fitting.learner(features_at([self], site)[0], self.target.numeric)
        weights = learner.fit(self.target.matrix[None], torch.tensor(splits), [penalty])
        return weights[0, :, 0], learner

    def metric(
        self, scores: Scores, by: Split, cells: Folds | None = None, empty: str = UNRANKED
    ) -> Metric:
        """Return the AUROC or R² of cross-validated scores, with the interval widened for that.

        AUROC compares only examples of one cell, by default of one fold, since two fits score on
        different scales. Examples of cell -1 are left out, and `empty` is the reason if all are.
        The control `shuffled` is scored on the labels that it was fitted to.
        """
        cells = self.folds if cells is None else cells
        target = self.shuffled if by.get("control") == "shuffled" else self.target
        items = np.flatnonzero(cells >= 0)
        estimate = stats.undefined(0, empty)
        if len(items):
            groups = [self.groups[item] for item in items.tolist()]
            estimate = target[items].estimate(scores[items], cells[items], groups, empty)
        widened = stats.cross_validated(estimate, -inf if target.numeric else 0.0)
        return Metric.of(target.metric, widened, by)

    def undefined(self, by: Split, reason: str | None = None) -> Metric:
        """Return that metric with no value, for a `reason` or else because of the `obstacle`."""
        estimate = stats.undefined(len(self.traces), str(reason or self.obstacle))
        return Metric.of(self.target.metric, estimate, by)


def sweep(locations: Sequence[ProbeLocation], sites: Sites) -> None:
    """Fit each site, and the controls that need no model, at every location with no obstacle.

    One site of a few locations is in memory at a time.
    """
    locations = [location for location in locations if not location.obstacle]
    for part in within_budget([len(location.traces) for location in locations], _EXAMPLES_AT_ONCE):
        batch = locations[part.start : part.stop]
        for site in sites.swept:
            for location, features in zip(batch, features_at(batch, site), strict=True):
                location.fit_site(site, features)
        if sites.layer_0:
            for location, features in zip(batch, features_at(batch, sites.layer_0), strict=True):
                location.fit_control("layer_0", features)
    words = BagOfWords()
    for location in locations:
        location.fit_control("length", lengths(location.traces, location.spans))
        for counts in words.counts(location.traces, location.spans):
            location.fit_control("bag_of_words", np.log1p(counts), standardize=False)
            location.fit_control("bag_of_words", counts)


def fit_locations(locations: Sequence[ProbeLocation], sites: Sites, forced: ForcedAnswers) -> None:
    """`sweep`, and fit the forced answer as a control. One that cannot be had is passed over."""
    for at in locations:
        if sites.layer_0 and not holds(at.traces[0], sites.layer_0, at.spans[0], at.position.pool):
            sites = replace(sites, layer_0=None)
    sweep(locations, sites)
    for location in locations:
        if sum(trace in forced for trace in location.traces) >= _MOSTLY * len(location.traces):
            location.fit_control("forced_answer", forced.features(location.traces, location.spans))


def features_at(locations: Sequence[ProbeLocation], site: str) -> list[Float[Tensor, "_ _"] | Bags]:
    """Return each location's activations at the site, reading each trace from disk once."""
    examples_by_trace = defaultdict(list)
    for location in locations:
        for item, trace in enumerate(location.traces):
            examples_by_trace[id(trace)].append((location, item))
    tables: dict[ProbeLocation, Tensor] = {}
    bags: dict[ProbeLocation, dict[int, Tensor]] = defaultdict(dict)
    sizes: Counter[ProbeLocation] = Counter()
    for examples in examples_by_trace.values():
        for (location, item), rows in zip(examples, _read(examples, site), strict=True):
            if location.position.pool == ATTENTION:
                bags[location][item] = rows
                sizes[location] += rows.numel()
                _check_size(sizes[location], location)
                continue
            if location not in tables:
                _check_size(len(location.traces) * len(rows), location)
                tables[location] = rows.new_empty(len(location.traces), len(rows))
            tables[location][item] = rows
    joined = {at: Bags.of([rows[item] for item in sorted(rows)]) for at, rows in bags.items()}
    return [joined.get(location) or tables[location] for location in locations]


def _read(
    examples: Sequence[tuple[ProbeLocation, int]], site: str
) -> Sequence[Float[Tensor, "... width"]]:
    """`pooled_at` for each of one trace's examples. Single tokens are all read in one call."""
    location, item = examples[0]
    trace = location.traces[item]
    spans = [(location.spans[item], location.position.pool) for location, item in examples]
    lasts = [span[-1] for span, pool in spans if pool == "last"]
    if len(lasts) == len(spans) and holds(trace, site, lasts):
        return rows_at(trace, site, lasts).unbind()
    trace = replace(trace, activations=ReadOnce(trace.activations))
    return [pooled_at(trace, site, span, pool) for span, pool in spans]


def _check_size(values: int, location: ProbeLocation) -> None:
    if values > MOST_VALUES:
        raise InputError(
            f"One layer at {location.position.name} is over {MOST_VALUES:,} values. "
            "Probe fewer examples or shorter spans, or pool them."
        )
