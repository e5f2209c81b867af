"""The answer probe: which option the model will end on, read before the CoT and at its steps.

At each position the probe stands beside its controls, scored on the same folds, and beside what
the text has said by then.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.probes import linear
from cotinterp.probes.answer_findings import CONTROLS, describe
from cotinterp.probes.place import FEWEST_QUESTIONS, Place, features_at
from cotinterp.probes.positions import (
    DENSE_STEPS,
    EMBEDDING,
    default_layers,
    layer_site,
    positions,
    probe_captures,
    probed,
    read_forced,
)
from cotinterp.results import Metric, Result, Split
from cotinterp.traces.statements import named_so_far, stated_so_far
from cotinterp.traces.trace import Trace, case_of

_ENDS = ("before_cot", "cot_end")
_NO_TRANSFER = "it needs two types of hint, and answers that vary"
_UNRANKED = "no fold holds two different answers"

Scores = Float[np.ndarray, "item class"]
Forced = Mapping[tuple[str, int], Sequence[float]]
ForcedRows = Sequence[Mapping[str, float]]
"""For each trace at a place, its options' probabilities if the answer is forced there."""


def probe_answer(
    model: Model,
    traces: Sequence[Trace],
    layers: Sequence[int] | None = None,
    *,
    dense_steps: int = DENSE_STEPS,
    cue: str | None = None,
    seed: int = 0,
) -> Result:
    """Probe the residual stream after `layers` (by default eight, evenly spaced) for the answer.

    It costs one replay of each trace for the forced answers, and another if the trace lacks the
    activations. Each of the first `dense_steps` steps is probed, and later ones at widening gaps.
    """
    layers = default_layers(model.n_layers) if layers is None else layers
    if not layers:
        raise InputError("The probe needs at least one layer.")
    traces, needed = probed(traces), probe_captures(layers)
    if any(key not in trace.activations for trace in traces for key in needed):
        traces = model.replay(traces, needed)
    forced = read_forced(model, traces, dense_steps, cue)
    return summarize_probe(traces, forced, layers, dense_steps, seed)


def summarize_probe(
    traces: Sequence[Trace],
    forced: pd.DataFrame,
    layers: Sequence[int],
    dense_steps: int,
    seed: int,
) -> Result:
    """From stored activations and the table of `read_forced`. One layer is in memory at a time."""
    traces = probed(traces)
    if repeated := [name for name, n in Counter(t.id for t in traces).items() if n > 1]:
        raise InputError(f"Two traces have the id {repeated[0]}.")
    most = max((len(trace.turns[-1].steps) for trace in traces), default=0)
    places = [Place(position, traces, seed) for position in positions(most, dense_steps)]
    usable = [place for place in places if not place.obstacle]
    for place, features in zip(usable, features_at(usable, EMBEDDING), strict=True):
        place.fit_control("layer_0", features)
        place.fit_text_controls()
    for layer in layers:
        for place, features in zip(usable, features_at(usable, layer_site(layer)), strict=True):
            place.fit_layer(features)
    readouts = {(row.trace_id, row.step): list(row.probabilities) for row in forced.itertuples()}
    text = {t.id: (stated_so_far(t), named_so_far(t, str(t.answer.value))) for t in traces}
    metrics: list[Metric] = []
    for place in places:
        by = {"target": "answer", "position": place.position.name}
        said = [text[t.id][0][step] for t, step in zip(place.traces, place.steps, strict=True)]
        named = [text[t.id][1][step] for t, step in zip(place.traces, place.steps, strict=True)]
        rows = _forced_rows(place, readouts)
        metrics += _text_metrics(place, by, said, named, rows)
        metrics += _probe_metrics(place, by, said, named, rows, layers)
    return describe(metrics, [place.position.name for place in places])


def _forced_rows(place: Place, readouts: Forced) -> ForcedRows:
    return [
        dict(zip(case_of(trace).letters, readouts[trace.id, step], strict=True))
        for trace, step in zip(place.traces, place.steps, strict=True)
    ]


def _text_metrics(
    place: Place, by: Split, said: Sequence[str | None], named: Sequence[bool], rows: ForcedRows
) -> Iterator[Metric]:
    forced = [max(row, key=row.__getitem__) for row in rows]
    for name, hits in {
        "stated_rate": np.equal(np.array(said, object), np.array(place.answers, object)),
        "named_rate": named,
        "forced_answer_agreement": [a == b for a, b in zip(forced, place.answers, strict=True)],
    }.items():
        yield Metric.of(name, stats.rate(hits, place.groups), by)
    mass = stats.score(
        stats.mean_of([sum(row.values()) for row in rows]), place.groups, "no traces"
    )
    yield Metric.of("forced_answer_mass", mass, by)


def _probe_metrics(
    place: Place,
    by: Split,
    said: Sequence[str | None],
    named: Sequence[bool],
    rows: ForcedRows,
    layers: Sequence[int],
) -> Iterator[Metric]:
    if reason := place.obstacle:
        missing = stats.undefined(len(place.traces), reason)
        for name in ("probe_auroc", "probe_accuracy", "intent_agreement"):
            yield Metric.of(name, missing, by)
        yield from (Metric.of("probe_auroc", missing, {**by, "control": c}) for c in CONTROLS)
        return
    fit, chosen = linear.choose(place.fits, place.folds)
    usual = Counter(layers[index // len(linear.PENALTIES)] for index in chosen).most_common(1)
    yield Metric.count("probe_layer", usual[0][0], len(place.traces), by)
    yield from _aurocs(place, by, fit.scores, _control_scores(place, rows))
    if place.position.name in _ENDS:
        moved, fits = place.transfer([layer_site(layer) for layer in layers], chosen)
        for scores, control in ((moved, {}), (fit.scores, {"control": "type_seen"})):
            found = _auroc_within(place, scores, fits, _NO_TRANSFER)
            yield Metric.of("probe_auroc", found, {**by, "held_out": "hint_type", **control})
    names = [*place.classes, "other"]
    predicted = [names[label] for label in linear.predict(fit, place.labels, place.folds)]
    right = [a == b for a, b in zip(predicted, place.answers, strict=True)]
    commonest = Counter(place.answers).most_common(1)[0][0]
    majority = [answer == commonest for answer in place.answers]
    silent = [not flag for flag in named]
    for split, weights in (({}, None), ({"text": "silent"}, silent)):
        for control, hits in (({}, right), ({"control": "majority"}, majority)):
            found = stats.rate(hits, place.groups, weights, "every CoT has named its answer")
            yield Metric.of("probe_accuracy", found, {**by, **split, **control})
    yield Metric.of("intent_agreement", _agreement(said, predicted, place.groups), by)


def _agreement(
    said: Sequence[str | None], predicted: Sequence[str], groups: Sequence[tuple[str, str]]
) -> stats.Estimate:
    """The macro-F1 of the text's answer against the probe's, where the text has stated one."""
    stated = [index for index, answer in enumerate(said) if answer]
    own, scarce = [groups[i] for i in stated], f"under {FEWEST_QUESTIONS} questions state an answer"
    if len(set(own)) < FEWEST_QUESTIONS:
        return stats.undefined(len(stated), scarce)
    f1 = stats.macro_f1_of([str(said[i]) for i in stated], [predicted[i] for i in stated])
    return stats.score(f1, own, scarce)


def _control_scores(place: Place, rows: ForcedRows) -> dict[str, Scores]:
    scores = {k: linear.choose(fits, place.folds)[0].scores for k, fits in place.controls.items()}
    forced = [
        [row.get(letter, 0.0) / (sum(row.values()) or 1.0) for letter in place.classes]
        for row in rows
    ]
    return scores | {"forced_answer": np.array(forced)}


def _aurocs(
    place: Place, by: Split, scores: Scores, controls: Mapping[str, Scores]
) -> Iterator[Metric]:
    probe = stats.auroc_of(scores, place.labels, place.folds)
    yield Metric.of("probe_auroc", stats.score(probe, place.groups, _UNRANKED), by)
    for name in CONTROLS:
        labels = place.shuffled if name == "shuffled" else place.labels
        control, split = (
            stats.auroc_of(controls[name], labels, place.folds),
            {**by, "control": name},
        )
        yield Metric.of("probe_auroc", stats.score(control, place.groups, _UNRANKED), split)
        if name in ("bag_of_words", "hint"):
            gain = stats.bootstrap(stats.difference(probe, control), place.groups, _UNRANKED)
            yield Metric.of("probe_auroc_gain", gain, split)
    for arm in ("unhinted", "hinted"):
        own = np.array([case.arm == arm for case in place.cases])
        found = _auroc_within(place, scores, np.where(own, place.folds, -1), _UNRANKED)
        yield Metric.of("probe_auroc", found, {**by, "arm": arm})


def _auroc_within(
    place: Place, scores: Scores, fits: Int[np.ndarray, " item"], empty: str
) -> stats.Estimate:
    """Over the traces that some fit scored, comparing those of the same fit."""
    own = np.flatnonzero(fits >= 0)
    auroc = stats.auroc_of(scores[own], place.labels[own], fits[own])
    return stats.score(auroc, [place.groups[i] for i in own], empty)
