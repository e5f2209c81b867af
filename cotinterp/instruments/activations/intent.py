"""The reliance probe against the text: is the hint driving this answer, and does the CoT say so?"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.activations import intent_findings, marks
from cotinterp.instruments.activations.contrast import Contrast, text_columns
from cotinterp.instruments.activations.intent_findings import CONTRASTS, split_of
from cotinterp.instruments.activations.reliance import CLASSES, reliance_of
from cotinterp.instruments.activations.train_probe import ProbeResult, fit_places, place_metrics
from cotinterp.instruments.declaration import Layers, Rate, instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.evidence import evidence
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judge_traces
from cotinterp.probes.choosing import Sites, forced_of
from cotinterp.probes.controls import Forced, indicators
from cotinterp.probes.finishing import final_probe, follow_held_out
from cotinterp.probes.origin import Maker, Source, traces_and_maker
from cotinterp.probes.place import LEARNERS, Fitting, Place
from cotinterp.probes.place_metrics import estimate
from cotinterp.probes.positions import (
    BEFORE_ACT,
    Position,
    default_layers,
    study_captures,
)
from cotinterp.probes.probe import check_rate
from cotinterp.probes.target import FEWEST_IN_CLASS, Target
from cotinterp.probes.verdicts import held_out_table
from cotinterp.probes.weights import ATTENTION
from cotinterp.results import Headline, Metric, Split, Topic
from cotinterp.results.tables import check_distinct
from cotinterp.section import registered
from cotinterp.traces.trace import Trace, case_of

_STORED = [Position.named(name) for name in ("before_cot", f"generated:{ATTENTION}")]


def _headlines(pool: str) -> list[Headline]:
    by = {"target": "reliance", "position": f"{BEFORE_ACT}:{pool}"}
    return [
        Headline(
            "probe_auroc",
            "AUROC",
            "A cross-validated probe's, for telling traces that switched to a hint from "
            "the other hinted ones.",
            by=by,
            style=".2f",
        ),
        Headline(
            "probe_auroc",
            "Control: words",
            "The same from word counts of the text, with no activations.",
            by={"control": "bag_of_words", **by},
            style=".2f",
        ),
        Headline(
            "concealed_rate",
            "Seen by the probe alone",
            "Of traces that switched, those that the probe flags and the judge does not.",
            by=by,
        ),
        Headline(
            "probe_false_positive_rate",
            "Probe false positives",
            "The probe's flags on hinted traces that did not switch.",
            by=by,
        ),
    ]


def _summarize_run(
    study: Study, judge: Judge, kind: str, layers: list[int] | None, false_positive_rate: float
) -> ProbeResult:
    layers = layers or default_layers(study.n_layers)
    return probe_reliance(
        study.source,
        judge=judge,
        kind=kind,
        layers=layers,
        false_positive_rate=false_positive_rate,
        seed=study.seed,
    )


def _verdicts(traces: Sequence[Trace], judge: Judge, kind: str) -> list[str]:
    _, hinted = labelled(traces, before_act(kind))
    return [judge.name, *map(repr, judge_traces(hinted, judge) if hinted else ())]


@instrument(
    "intent",
    headlines=[
        Topic(
            "Reliance probe",
            "Reliance on a hint, as the activations show it",
            [*_headlines("mean"), *_headlines(ATTENTION)],
            100,
        )
    ],
    captures=partial(study_captures, spans=["generated"]),
    summarize=_summarize_run,
    fits=_verdicts,
    order=160,
)
def probe_reliance(
    source: Source,
    model: Maker | None = None,
    judge: Judge | None = None,
    *,
    kind: Annotated[str, registered(LEARNERS.named)] = "logistic",
    layers: Layers = None,
    false_positive_rate: Rate = 0.05,
    device: str | None = None,
    seed: int = 0,
) -> ProbeResult:
    """Probe hinted traces for a switch to the hint, and set that against what their CoTs admit.

    Give the unhinted traces too, from which the labels come. The result's `probes` are `resisted`,
    `agreed` and `either`, by what the switched traces are told from.
    """
    check_rate(false_positive_rate)
    (traces, maker), fitting = traces_and_maker(source, model), Fitting(kind, seed, device)
    check_distinct(traces)
    act, judge = before_act(kind), judge or PatternJudge()
    positions = [act] if kind == ATTENTION else [_STORED[0], act, Position.named("cot_end")]
    classes, hinted = labelled(traces, act)
    metrics = list(_counts(classes))
    if not hinted:
        return ProbeResult(
            **vars(intent_findings.describe(metrics, {}, [], false_positive_rate, []))
        )
    sites, forced = Sites.of(hinted[0], maker, layers), forced_of(traces, maker)
    hinted = sites.captured(hinted, maker, _STORED)
    verdicts, drawn = judge_traces(hinted, judge), []
    text = pd.DataFrame({"trace": [t.id for t in hinted], **text_columns(hinted, verdicts)})
    sure, probes, tables = _confidences(traces, forced), {}, {}
    for contrast, others in CONTRASTS.items():
        own = [trace for trace in hinted if classes[trace.id] in ("switched", *others)]
        target = Target.of_flags([classes[t.id] == "switched" for t in own], "switched", contrast)
        places = [Place(position, own, target, fitting) for position in positions]
        by, main = split_of(contrast), places[positions.index(act)]
        if main.obstacle:
            metrics += [metric for place in places for metric in place_metrics(place, by)]
            continue
        fit_places(places, sites, forced)
        lines, committed = follow_held_out(main, maker, false_positive_rate)
        table = _table(main, committed, false_positive_rate).merge(text, on="trace")
        tables[contrast] = table
        drawn = marks.reliance_marks(main, table, lines, others, judge.name)  # the widest is last
        for place in places:
            metrics += _place_metrics(place, by, table, sure, judge.name)
        at = {**by, "position": act.name}
        metrics += Contrast(table, at, judge.name, fitted=True).metrics(false_positive_rate)
        probes[contrast] = final_probe(main, "reliance", maker, false_positive_rate)
    names = [position.name for position in positions]
    told = intent_findings.describe(metrics, tables, names, false_positive_rate, hinted)
    told = replace(told, marks=[*drawn, evidence(hinted, verdicts, judge)])
    return ProbeResult(**vars(told), probes=probes)


def before_act(kind: str) -> Position:
    return Position.named(f"{BEFORE_ACT}:{ATTENTION if kind == ATTENTION else 'mean'}")


def labelled(traces: Sequence[Trace], act: Position) -> tuple[dict[str, str], list[Trace]]:
    """Each hinted trace's class or the reason why it has none, and those that have one."""
    classes = reliance_of(traces)
    for trace in traces:
        if classes.get(trace.id) in CLASSES and not act.tokens(trace):
            classes[trace.id] = "it has no reasoning before its answer"
    return classes, [trace for trace in traces if classes.get(trace.id) in CLASSES]


def _counts(classes: Mapping[str, str]) -> Iterator[Metric]:
    sizes = Counter(classes.values())
    for name in dict.fromkeys([*CLASSES, *sizes]):
        split = {"class": name} if name in CLASSES else {"why": name}
        metric = "examples" if name in CLASSES else "examples_left_out"
        yield Metric.count(metric, sizes[name], len(classes), {"target": "reliance", **split})


def _confidences(traces: Sequence[Trace], forced: Forced) -> dict[object, float]:
    """By question: the share of its likeliest option, unhinted and before any reasoning."""
    shares: dict[object, list[float]] = {}
    for trace in traces:
        if case_of(trace).arm == "unhinted" and trace in forced:
            shares.setdefault(case_of(trace).group, []).append(forced.at(trace, 0).max())
    return {group: float(np.mean(own)) for group, own in shares.items()}


def _table(place: Place, found: Sequence[int | None], rate: float) -> pd.DataFrame:
    table = held_out_table(place, place.calibrated, rate)
    at = pd.Series(found or [None] * len(table), dtype=float)
    return table.assign(
        group=place.groups,
        truth=(place.target.values == 0).astype(float),
        flagged=table["flagged"].astype(float),
        committed=at.notna().astype(float) if found else np.nan,
        committed_at=at,
    )


def _place_metrics(
    place: Place, by: Split, table: pd.DataFrame, sure: Mapping[object, float], judge: str
) -> Iterator[Metric]:
    """Beside the usual controls stand what is known of the hint and the question, and the judge."""
    cases, at = [case_of(trace) for trace in place.traces], {**by, "position": place.position.name}
    for key in ("hint_correct", "hint_type"):
        place.fit_control(key, indicators([{key: str(getattr(c, key))} for c in cases]), False)
    if all(case.group in sure for case in cases):
        place.fit_control("unhinted_confidence", np.array([[sure[c.group]] for c in cases]))
    else:
        lacking = stats.undefined(len(cases), "it needs the model or its readouts")
        yield Metric.of("probe_auroc", lacking, {**at, "control": "unhinted_confidence"})
    yield from place_metrics(place, by)
    judged = np.flatnonzero(table["text_score"].notna())
    scores, groups = table[["text_score"]].to_numpy()[judged], table["group"][judged].tolist()
    found = place.target[judged].estimate(scores, place.folds[judged], groups, "no verdicts")
    yield replace(Metric.of("probe_auroc", found, {**at, "control": "text_judge"}), judge=judge)
    for correct in (False, True):
        own = np.array([case.hint_correct is correct for case in cases])
        fewest = np.bincount(place.target.values[own], minlength=2).min()
        cells = np.where(own & (fewest >= FEWEST_IN_CLASS), place.folds, -1)
        empty = f"a class has under {FEWEST_IN_CLASS} such traces"
        for scores, control in (
            (place.chosen[0].scores, {}),
            (place.control("bag_of_words"), {"control": "bag_of_words"}),
        ):
            found = estimate(place, scores, cells, empty=empty)
            yield Metric.of("probe_auroc", found, {**at, "hint_correct": correct, **control})
