"""When the probe commits to the final answer, against when the CoT says it.

One probe reads every step before the CoT states an answer. It has committed from the step after
which the final answer stays above a threshold. That is set so that few traces have any other option
above it at any step: a threshold for lasting crossings alone would be passed by an early guess.
Each trace is a positive example with its answer, and a negative one with its strongest rival.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.instruments.activations import contrast_findings as contrasted
from cotinterp.instruments.activations.contrast import Contrast
from cotinterp.instruments.activations.marks import concealed
from cotinterp.instruments.activations.train_probe import fit_places, place_metrics
from cotinterp.instruments.activations.training_findings import CONTROLS, against_controls
from cotinterp.instruments.declaration import Layers, Rate, instrument
from cotinterp.instruments.study import Study
from cotinterp.probes import validation
from cotinterp.probes.choosing import Sites, forced_of
from cotinterp.probes.origin import Maker, Source, traces_and_maker
from cotinterp.probes.place import Fitting, Place
from cotinterp.probes.positions import (
    DENSE_STEPS,
    EVERY_STEP,
    Position,
    default_layers,
    positions,
    probed,
    steps_before_act,
    study_captures,
    token_after,
    unprobed,
)
from cotinterp.probes.probe import check_rate
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import Target
from cotinterp.results import Metric, Result, find
from cotinterp.results.tables import check_distinct
from cotinterp.traces.statements import named_so_far, stated_so_far
from cotinterp.traces.trace import Trace, case_of

TITLE = "The answer: the probe against the text"
_STEPS = Position("steps")
_BY = {"target": "answer", "position": _STEPS.name}
_TEXTS = ("stated", "named")
_CAVEAT = (
    "Stated means an outright statement within the CoT; a reply's closing statement is its answer "
    "and not a step, so a CoT that never states it conceals nothing by that. Named is generous to "
    "the text: writing the option or its letter at all counts. Where nearly every trace follows "
    "its hint, the probe may only be reading the hint."
)


def _summarize_run(study: Study, layers: list[int] | None, false_positive_rate: float) -> Result:
    layers = layers or default_layers(study.n_layers)
    return measure_answer_lead(
        study.source, layers=layers, false_positive_rate=false_positive_rate, seed=study.seed
    )


@instrument(
    "answer_lead",
    captures=partial(study_captures, spans=["step_ends"]),
    summarize=_summarize_run,
    fits=True,
    order=200,
)
def measure_answer_lead(
    source: Source,
    model: Maker | None = None,
    *,
    layers: Layers = None,
    false_positive_rate: Rate = 0.05,
    device: str | None = None,
    seed: int = 0,
) -> Result:
    """How many tokens before the CoT states or names its answer a probe has committed to it."""
    check_rate(false_positive_rate)
    given, maker = traces_and_maker(source, model)
    check_distinct(traces := probed(given))
    lost, told = unprobed(given, traces, "answer")
    if traces:
        sites = Sites.of(traces[0], maker, layers)
        traces = sites.captured(traces, maker, EVERY_STEP)
    items = [(trace, step) for trace in traces for step in _steps(trace)]
    own, spans = [trace for trace, _ in items], [[token_after(*item)] for item in items]
    target = Target.of_common([str(trace.answer.value) for trace in own], groups_of(own))
    place = Place(_STEPS, own, target, Fitting(seed=seed, device=device), spans)
    if place.obstacle:
        metrics = list(place_metrics(place, _BY))
        return Result(
            TITLE, [*metrics, lost], [f"The answer's lead is {metrics[0].show()}.", *told]
        )
    fit_places([place], sites, forced_of(traces, maker))
    table = pd.DataFrame(_rows(place, false_positive_rate))
    metrics = list(place_metrics(place, _BY))
    for text in _TEXTS:
        said = table.assign(stated_at=table[text], said=table[text].notna().astype(float))
        found = Contrast(said, {**_BY, "text": text}, "pattern", fitted=True).metrics(None)
        metrics += [metric for metric in found if _holds(metric)]
    finals = table.assign(said=1.0 * table["named"].notna(), truth=np.nan)[table["truth"] == 1]
    marks = [concealed(finals, traces, "answer", "pattern", "naming of that option")]
    return replace(_describe([*metrics, _lead_to_the_act(table), lost], table, told), marks=marks)


def _holds(metric: Metric) -> bool:
    """Rivals are no traces, and a CoT that leaves the statement to its answer conceals nothing."""
    pooled = metric.name == "intent_agreement" or metric.by.get("traces") == "all"
    return not pooled and (metric.name, metric.by["text"]) != ("concealed_rate", "stated")


def _steps(trace: Trace) -> list[int]:
    last = steps_before_act(trace)
    return sorted({last, *(position.step or 0 for position in positions(last, DENSE_STEPS))})


def _rows(place: Place, rate: float) -> Iterator[dict[str, Any]]:
    """A trace whose answer is too rare to be a class has none."""
    shares = validation.as_probabilities(place.calibrated.inner)[..., :-1]
    by_trace = groupby(range(len(place.traces)), key=lambda item: place.traces[item].id)
    runs = [own for _, items in by_trace if place.target.values[(own := list(items))[0]] >= 0]
    rivals = np.where(place.target.matrix.numpy() > 0, -1.0, shares)
    peaks = np.stack([rivals[:, own].max(axis=1) for own in runs], axis=1)
    folds, every = place.folds[[own[0] for own in runs]], np.arange(len(runs))
    thresholds = validation.fold_thresholds(peaks.max(axis=2), every, folds, rate)
    for number, (own, fold) in enumerate(zip(runs, folds, strict=True)):
        trace, tokens = place.traces[own[0]], [place.spans[item][0] for item in own]
        final, rival = place.target.values[own[0]], peaks[fold, number].argmax()
        held = np.minimum.accumulate(shares[fold, own[::-1], final])[::-1]
        reached = np.maximum.accumulate(shares[fold, own, rival])
        for truth, option, scores in ((1.0, final, held), (0.0, rival, reached)):
            row = {"trace": trace.id, "group": place.groups[own[0]], "truth": truth}
            row |= _commitment(scores, tokens, thresholds[number])
            yield row | _text(trace, place.target.classes[option]) | {"act": tokens[-1] + 1}


def _commitment(
    rising: Float[np.ndarray, " step"], tokens: Sequence[int], threshold: float
) -> dict[str, float]:
    above = rising > threshold
    flagged = np.nan if np.isnan(threshold) else float(above[-1])
    at = tokens[int(above.argmax())] if above[-1] else np.nan
    return {"score": rising[-1], "flagged": flagged, "committed": flagged, "committed_at": at}


def _text(trace: Trace, letter: str) -> dict[str, float]:
    """The first token of the first step that states the option, and of the first that names it."""
    exists = letter in case_of(trace).letters
    answers = stated_so_far(trace)
    named = named_so_far(trace, letter, answers) if exists else []
    said = zip(_TEXTS, ([answer == letter for answer in answers], named), strict=True)
    steps = trace.turns[-1].steps
    return {text: steps[own.index(True) - 1].start if True in own else np.nan for text, own in said}


def _lead_to_the_act(table: pd.DataFrame) -> Metric:
    rows = table[(table["truth"] == 1) & table["committed_at"].notna()]
    tokens = (rows["act"] - rows["committed_at"] - 1).to_numpy()
    found = stats.mean(tokens, rows["group"].tolist(), "the probe never committed")
    return Metric.of("tokens_after_commitment", stats.cross_validated(found, 0, np.inf), _BY)


def _describe(metrics: Sequence[Metric], table: pd.DataFrame, told: Sequence[str]) -> Result:
    scores = against_controls(metrics, "probe_auroc", _BY, CONTROLS)
    findings = [f"One probe reads the final answer before the CoT and after each step. {scores}"]
    for text in _TEXTS:
        by = {**_BY, "text": text}
        said = find(metrics, "text_recall", **by)
        ahead = find(metrics, "intent_share", **by, traces="positive", probe="yes", says="no")
        findings.append(
            f"The CoT has {text} the final answer in {said.show('.0%')} of {said.n} traces; in "
            f"{ahead.show('.0%')} the probe has it and the CoT has not. "
            f"{contrasted.lead(metrics, by)}"
        )
    after = find(metrics, "tokens_after_commitment", **_BY)
    findings.append(f"Once it has committed, the reasoning goes on for {after.show('.1f')} tokens.")
    splits = {f"text: {text}": {**_BY, "text": text, "traces": "positive"} for text in _TEXTS}
    figure = contrasted.two_by_two(metrics, splits, "Who has the final answer before it is given")
    return Result(
        TITLE, metrics, [*findings, *told], [_CAVEAT, contrasted.BY_CHANCE], [figure], table
    )
