"""Training a probe on any labels: a sweep over layers and positions, beside its controls."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from cotinterp import stats
from cotinterp.errors import InputError
from cotinterp.instruments.activations import training_findings
from cotinterp.instruments.activations.marks import example_marks
from cotinterp.probes import validation
from cotinterp.probes.choosing import Sites, forced_of, held
from cotinterp.probes.controls import Forced
from cotinterp.probes.examples import Example, as_table, examples_of, target_of
from cotinterp.probes.finishing import best_fit, final_probe
from cotinterp.probes.origin import Maker, Source, traces_and_maker
from cotinterp.probes.place import Fitting, Place, sweep
from cotinterp.probes.place_metrics import (
    beside_controls,
    by_layer,
    estimate,
    transfer,
    usual_layer,
)
from cotinterp.probes.positions import OWN_SPAN, Position
from cotinterp.probes.probe import Probe, check_rate
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import Scores
from cotinterp.probes.verdicts import held_out_metrics, held_out_table
from cotinterp.probes.weights import ATTENTION
from cotinterp.readers.probe_labels import LabelTable, read_probe_labels
from cotinterp.results import Metric, Result, Split
from cotinterp.traces.spans import SPAN_NAMES

_USUAL = ("before_cot", "cot:mean", "cot_end")
_MOSTLY = 0.9
_LACKING = {
    "layer_0": "blocks.0.hook_resid_pre was not captured there",
    "forced_answer": "it needs traces with options and an answer, and the model or its readouts",
}


@dataclass(frozen=True, repr=False)
class ProbeResult(Result):
    """`measurements` has each example's score from the fit that left its question out."""

    probes: Mapping[str, Probe] = field(default_factory=dict, compare=False)
    """By name, trained on every example."""

    @property
    def probe(self) -> Probe:
        """The first of them."""
        for probe in self.probes.values():
            return probe
        raise InputError(f"No probe was trained. {' '.join(self.findings)}")


def train_probe(
    source: Source,
    labels: LabelTable | Collection[Any],
    model: Maker | None = None,
    *,
    target: str = "label",
    kind: str | None = None,
    layers: Sequence[int] | None = None,
    positions: str | Sequence[str] | None = None,
    site: str | None = None,
    positive: str | None = None,
    false_positive_rate: float = 0.05,
    device: str | None = None,
    seed: int = 0,
) -> ProbeResult:
    """Cross-validate probes of a run's stored activations, and train the best on everything.

    `labels` is a file or table of `id`, `label` and optionally `group` and `span`; labels by id; or
    a list with one for each trace. Bare traces need `model`, which is their model or their run. A
    model costs one replay for the forced answers, and another if activations are lacking.
    """
    check_rate(false_positive_rate)
    traces, maker = traces_and_maker(source, model)
    everything = examples_of(traces, read_probe_labels(as_table(labels, traces)))
    sites = Sites.of(everything[0].trace, maker, layers, site)
    wanted = _positions(positions, everything, sites, kind == ATTENTION)
    examples = [e for e in everything if all(_tokens(e, position) for position in wanted)]
    if not examples:
        raise InputError(f"No labelled trace has all of {', '.join(p.name for p in wanted)}.")
    aim = target_of([example.row for example in examples], kind, positive)
    fitting = Fitting(kind or ("ridge" if aim.numeric else "logistic"), seed, device)
    distinct = list({example.trace.id: example.trace for example in examples}.values())
    ready = {trace.id: trace for trace in sites.captured(distinct, maker, wanted)}
    own = [ready[example.trace.id] for example in examples]
    given = [example.row.group for example in examples]
    groups = groups_of(own, given, by_text=not any(given))
    places = [
        Place(p, own, aim, fitting, [_tokens(e, p) for e in examples], groups) for p in wanted
    ]
    by = {"target": target}
    metrics = [Metric.count("examples_left_out", len(everything) - len(own), len(everything), by)]
    metrics.append(Metric.count("examples_truncated", sum(t.truncated for t in own), len(own), by))
    metrics += class_counts(places[0], by)
    if not places[0].obstacle:
        fit_places(places, sites, forced_of(distinct, maker))
    metrics += [metric for place in places for metric in place_metrics(place, by)]
    if reason := places[0].obstacle:
        return ProbeResult(
            training_findings.title(target), metrics, [f"The probe is undefined: {reason}."]
        )
    best = max(places, key=lambda place: best_fit(place)[0])
    probe = final_probe(best, target, maker, false_positive_rate)
    fit, chosen = validation.choose([place.calibrated for place in places], best.folds)
    table = held_out_table(best, fit, false_positive_rate)
    table.insert(1, "span", [example.row.span_text for example in examples])
    table.insert(2, "group", [example.row.group for example in examples])
    metrics += _of_the_choice(places, table, {**by, "position": "chosen"})
    told = training_findings.describe(metrics, probe, [position.name for position in wanted])
    marks = example_marks(table, [places[chosen[fold]] for fold in best.folds], target, aim.classes)
    return ProbeResult(
        **vars(replace(told, measurements=table, marks=marks)), probes={"probe": probe}
    )


def fit_places(places: Sequence[Place], sites: Sites, forced: Forced) -> None:
    """Places of the same examples. A control that cannot be had is passed over."""
    first = sites.layer_0
    usable = first and all(held(p.traces[0], first, p.position, p.spans[0]) for p in places)
    sweep(places, sites.swept, first if usable else None)
    for place in places:
        if sum(trace in forced for trace in place.traces) >= _MOSTLY * len(place.traces):
            place.fit_control("forced_answer", forced.features(place.traces, place.spans))


def class_counts(place: Place, by: Split) -> Iterator[Metric]:
    for code, name in enumerate(place.target.classes):
        count = int((place.target.values == code).sum())
        yield Metric.count("examples", count, len(place.traces), {**by, "class": name})


def place_metrics(
    place: Place, by: Split, unfitted: Mapping[str, Scores] | None = None
) -> Iterator[Metric]:
    by = {**by, "position": place.position.name}
    name = place.target.metric
    count = len(place.traces)
    if place.obstacle:
        yield Metric.of(name, stats.undefined(count, place.obstacle), by)
        return
    yield Metric.count("probe_layer", usual_layer(place), count, by)
    yield from beside_controls(place, by, unfitted)
    for control, reason in _LACKING.items():
        if control not in place.controls:
            yield Metric.of(name, stats.undefined(count, reason), {**by, "control": control})
    yield from by_layer(place, by)
    yield from transfer(place, by)


def _of_the_choice(places: Sequence[Place], table: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """With the position chosen inside the training folds too, as the saved probe's was chosen."""
    place = places[0]
    fit, _ = validation.choose([own.chosen[0] for own in places], place.folds)
    yield Metric.of(place.target.metric, estimate(place, fit.scores), by)
    yield from held_out_metrics(place, table, by)


def _tokens(example: Example, position: Position) -> list[int]:
    return example.tokens if position.span == OWN_SPAN else position.tokens(example.trace)


def _positions(
    names: str | Sequence[str] | None, examples: Sequence[Example], sites: Sites, attending: bool
) -> list[Position]:
    spans = {example.row.span for example in examples}
    if names is None and spans != {None}:
        shared = next(iter(spans)) if len(spans) == 1 else None
        names = shared if isinstance(shared, str) else OWN_SPAN
    elif names is None:
        names = "cot" if attending else _stored_positions(examples, sites.swept[0])
    found = [Position.named(name) for name in ([names] if isinstance(names, str) else names)]
    if not found or (attending and not all(position.span for position in found)):
        raise InputError("Give some positions. An attention probe needs spans, such as cot.")
    if not attending and any(position.pool == ATTENTION for position in found):
        raise InputError("To pool by attention, set the kind to attention.")
    if attending:
        found = [Position.named(f"{position.span}:{ATTENTION}") for position in found]
    return list(dict.fromkeys(found))


def _stored_positions(examples: Sequence[Example], site: str) -> list[str]:
    """The usual ones that most traces have and that are stored; failing those, any stored span."""

    def there(name: str, stored: bool = True) -> bool:
        at = Position.named(name)
        own = [example.trace for example in examples if at.tokens(example.trace)]
        return 2 * len(own) > len(examples) and (not stored or held(own[0], site, at))

    spans = [f"{span}:{pool}" for span in SPAN_NAMES for pool in ("mean", "max", "last")]
    found = [name for name in _USUAL if there(name)] or [name for name in spans if there(name)][:3]
    return found or [name for name in _USUAL if there(name, stored=False)]
