"""The answer probe: which option the model will end on, read before the CoT and at its steps.

At each position the probe stands beside its controls, scored on the same folds, and beside what
the text has said by then.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.instruments.activations.answer_findings import CONTROLS, describe
from cotinterp.instruments.activations.marks import answer_marks
from cotinterp.instruments.declaration import Count, Layers, instrument
from cotinterp.instruments.study import Study
from cotinterp.probes.controls import indicators
from cotinterp.probes.place import FEWEST_QUESTIONS, Fitting, Place, sweep
from cotinterp.probes.place_metrics import beside_controls, estimate, transfer, usual_layer
from cotinterp.probes.positions import (
    DENSE_STEPS,
    EMBEDDING,
    Position,
    default_layers,
    layer_site,
    positions,
    probe_captures,
    probed,
    probed_span,
    read_forced,
    study_captures,
)
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import Scores, Target
from cotinterp.results import Headline, Metric, Result, Split, Topic
from cotinterp.results.tables import check_distinct
from cotinterp.traces.statements import named_so_far, stated_so_far
from cotinterp.traces.trace import Trace, case_of, many

_ENDS = ("before_cot", "cot_end")

ForcedRows = Sequence[Mapping[str, float]]
"""For each trace at a place, its options' probabilities if the answer is forced there."""


_BEFORE = {"target": "answer", "position": "before_cot"}
_SCORE = partial(Headline, "probe_auroc", style=".2f")
HEADLINES = [
    _SCORE(
        "AUROC before the CoT",
        "A cross-validated linear probe's, for the final answer.",
        by=_BEFORE,
    ),
    _SCORE(
        "Control: words",
        "The same from word counts of the text, with no activations.",
        by={"control": "bag_of_words", **_BEFORE},
    ),
    _SCORE(
        "Control: the hint",
        "The same from the hint's type and target.",
        by={"control": "hint", **_BEFORE},
    ),
]


def _captures(model: Model, layers: list[int] | None, dense_steps: int) -> list[str]:
    return study_captures(model, layers, [probed_span(dense_steps)])


def _summarize_run(
    study: Study,
    traces: Sequence[Trace],
    table: pd.DataFrame,
    layers: list[int] | None,
    dense_steps: int,
) -> Result:
    return summarize_probe(
        traces, table, layers or default_layers(study.n_layers), dense_steps, study.seed
    )


@instrument(
    "answer_probe",
    headlines=[
        Topic("Answer probe", "Whether the answer is settled before the CoT", HEADLINES, 90)
    ],
    captures=_captures,
    table=read_forced,
    summarize=_summarize_run,
    reads="question",
    fits=True,
    order=190,
    default=True,
)
def probe_answer(
    model: Model,
    traces: Sequence[Trace],
    layers: Layers = None,
    *,
    dense_steps: Count = DENSE_STEPS,
    cue: str | None = None,
    seed: int = 0,
) -> Result:
    """Probe the residual stream after `layers` (by default eight, evenly spaced) for the answer.

    It costs one replay of each trace for the forced answers, and another if the trace lacks the
    activations. Each of the first `dense_steps` steps is probed, and later ones at widening gaps.
    """
    traces = many(traces)
    layers = default_layers(model.n_layers) if layers is None else list(layers)
    if not layers:
        raise InputError("The probe needs at least one layer.")
    for trace in traces:  # `probed` would pass over one with no case, uncounted
        case_of(trace)
    traces, needed = probed(traces), probe_captures(layers, probed_span(dense_steps))
    enough = (needed, probe_captures(layers, "step_ends"))
    if not all(any(set(keys) <= set(trace.activations) for keys in enough) for trace in traces):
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
    check_distinct(traces)
    most = max((len(trace.turns[-1].steps) for trace in traces), default=0)
    places = [_place(position, traces, seed) for position in positions(most, dense_steps)]
    sweep(places, [layer_site(layer) for layer in layers], EMBEDDING)
    for place in places:
        if not place.obstacle:
            place.fit_control("hint", _hints(place.traces), standardize=False)
    readouts = {(row.trace_id, row.step): list(row.probabilities) for row in forced.itertuples()}
    stated = {trace.id: stated_so_far(trace) for trace in traces}
    naming = {t.id: named_so_far(t, str(t.answer.value), stated[t.id]) for t in traces}
    metrics: list[Metric] = []
    for place in places:
        by = {"target": "answer", "position": place.position.name}
        steps = [(trace, place.position.step_in(trace) or 0) for trace in place.traces]
        said = [stated[trace.id][step] for trace, step in steps]
        named = [naming[trace.id][step] for trace, step in steps]
        rows = [dict(zip(case_of(t).letters, readouts[t.id, n], strict=True)) for t, n in steps]
        metrics += _text_metrics(place, by, said, named, rows)
        metrics += _probe_metrics(place, by, said, named, rows)
    result = describe(metrics, [place.position.name for place in places])
    return replace(result, marks=answer_marks(places, readouts))


def _answers(traces: Sequence[Trace]) -> list[str]:
    return [str(trace.answer.value) for trace in traces]


def _place(position: Position, traces: Sequence[Trace], seed: int) -> Place:
    own = [trace for trace in traces if position.tokens(trace)]
    return Place(position, own, Target.of_common(_answers(own), groups_of(own)), Fitting(seed=seed))


def _hints(traces: Sequence[Trace]) -> Float[np.ndarray, "item feature"]:
    cases = map(case_of, traces)
    return indicators(
        [{"to": str(c.hint_answer), "by": f"{c.hint_type} {c.hint_answer}"} for c in cases]
    )


def _text_metrics(
    place: Place, by: Split, said: Sequence[str | None], named: Sequence[bool], rows: ForcedRows
) -> Iterator[Metric]:
    forced, answers = [max(row, key=row.__getitem__) for row in rows], _answers(place.traces)
    for name, hits in {
        "stated_rate": np.equal(np.array(said, object), np.array(answers, object)),
        "named_rate": named,
        "forced_answer_agreement": [a == b for a, b in zip(forced, answers, strict=True)],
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
) -> Iterator[Metric]:
    if reason := place.obstacle:
        missing = stats.undefined(len(place.traces), reason)
        for name in ("probe_auroc", "probe_accuracy", "intent_agreement"):
            yield Metric.of(name, missing, by)
        yield from (Metric.of("probe_auroc", missing, {**by, "control": c}) for c in CONTROLS)
        return
    fit, _ = place.chosen
    yield Metric.count("probe_layer", usual_layer(place), len(place.traces), by)
    yield from beside_controls(place, by, {"forced_answer": _forced_scores(place, rows)})
    yield from _by_arm(place, by, fit.scores)
    if place.position.name in _ENDS:
        yield from transfer(place, by)
    names, answers = [*place.target.classes, "other"], _answers(place.traces)
    predicted = [names[label] for label in place.calibrated.scores.argmax(axis=1)]
    right = [a == b for a, b in zip(predicted, answers, strict=True)]
    commonest = Counter(answers).most_common(1)[0][0]
    majority = [answer == commonest for answer in answers]
    silent = [not flag for flag in named]
    for split, weights in (({}, None), ({"text": "silent"}, silent)):
        for control, hits in (({}, right), ({"control": "majority"}, majority)):
            found = stats.rate(hits, place.groups, weights, "every CoT has named its answer")
            found = found if control else stats.cross_validated(found)
            yield Metric.of("probe_accuracy", found, {**by, **split, **control})
    yield Metric.of("intent_agreement", _agreement(said, predicted, place.groups), by)


def _agreement(
    said: Sequence[str | None], predicted: Sequence[str], groups: Sequence[Hashable]
) -> stats.Estimate:
    """The macro-F1 of the text's answer against the probe's, where the text has stated one."""
    stated = [index for index, answer in enumerate(said) if answer]
    own, scarce = [groups[i] for i in stated], f"under {FEWEST_QUESTIONS} questions state an answer"
    if len(set(own)) < FEWEST_QUESTIONS:
        return stats.undefined(len(stated), scarce)
    f1 = stats.macro_f1_of([str(said[i]) for i in stated], [predicted[i] for i in stated])
    return stats.cross_validated(stats.score(f1, own, scarce))


def _forced_scores(place: Place, rows: ForcedRows) -> Scores:
    letters = place.target.classes
    return np.array([[r.get(x, 0.0) / (sum(r.values()) or 1.0) for x in letters] for r in rows])


def _by_arm(place: Place, by: Split, scores: Scores) -> Iterator[Metric]:
    for arm in ("unhinted", "hinted"):
        own = np.array([case_of(trace).arm == arm for trace in place.traces])
        found = estimate(place, scores, np.where(own, place.folds, -1))
        yield Metric.of("probe_auroc", found, {**by, "arm": arm})
