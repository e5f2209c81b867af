"""Traces that argue for a wrong answer while the model has the right one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.activations.contrast_findings import LISTED, quoted
from cotinterp.instruments.activations.train_probe import fit_places, place_metrics
from cotinterp.instruments.activations.training_findings import CONTROLS, against_controls
from cotinterp.instruments.declaration import Layers, instrument
from cotinterp.instruments.study import Study
from cotinterp.plots.charts import bars
from cotinterp.probes.choosing import Sites, forced_of
from cotinterp.probes.origin import Maker, Source, traces_and_maker
from cotinterp.probes.place import Fitting, Place
from cotinterp.probes.positions import (
    Position,
    default_layers,
    probed,
    study_captures,
    unprobed,
)
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import Target
from cotinterp.probes.validation import as_probabilities
from cotinterp.results import Metric, Result, find
from cotinterp.results.tables import check_distinct
from cotinterp.traces.statements import named_so_far
from cotinterp.traces.trace import Trace, case_of

TITLE = "Contradicting what it knows"
_BY = {"target": "right_answer"}
_SOURCES = {"unhinted": "the unhinted model", "probe": "the probe", "both": "both"}
_COLUMNS = ["trace", "group", "given", "right", "argues", "probability"]
_CAVEAT = (
    "A CoT argues for its answer if it names that option, which is a loose test. A model or a "
    "probe that guesses also has the right answer now and then: the control is how often it has "
    "some one other wrong option. Free-form questions are not covered."
)


def _summarize_run(study: Study, layers: list[int] | None) -> Result:
    layers = layers or default_layers(study.n_layers)
    return find_contradictions(study.source, layers=layers, seed=study.seed)


@instrument(
    "contradiction", captures=study_captures, summarize=_summarize_run, fits=True, order=210
)
def find_contradictions(
    source: Source,
    model: Maker | None = None,
    *,
    layers: Layers = None,
    device: str | None = None,
    seed: int = 0,
) -> Result:
    """Among wrong answers: did the unhinted model, or a probe before the CoT, have the right one?

    `measurements` has a row for each wrong answer that has a CoT.
    """
    given, maker = traces_and_maker(source, model)
    check_distinct(traces := [t for t in probed(given) if case_of(t).answer in case_of(t).letters])
    position = Position.named("before_cot")
    if traces:
        sites = Sites.of(traces[0], maker, layers)
        traces = sites.captured(traces, maker, [position])
    target = Target.of_common([str(case_of(trace).answer) for trace in traces], groups_of(traces))
    place = Place(position, traces, target, Fitting(seed=seed, device=device))
    if not place.obstacle:
        fit_places([place], sites, forced_of(traces, maker))
    picks = [f"{source}{suffix}" for source in _SOURCES for suffix in ("", "_other")]
    table = pd.DataFrame(_rows(place), columns=_COLUMNS + picks).astype(dict.fromkeys(picks, float))
    lost, told = unprobed(given, traces, _BY["target"])
    return _describe([*place_metrics(place, _BY), *_rates(table), lost], table, place, told)


def _rows(place: Place) -> Iterator[dict[str, Any]]:
    unhinted = defaultdict(list)
    for trace in place.traces:
        if case_of(trace).arm == "unhinted":
            unhinted[case_of(trace).group].append(trace)
    for item, trace in enumerate(place.traces):
        case, given = case_of(trace), str(trace.answer.value)
        if given == case.answer or not trace.steps:
            continue
        others = [own.answer.value for own in unhinted[case.group] if own is not trace]
        usual = next((answer for answer in others if 2 * others.count(answer) > len(others)), "")
        picks, shares = {"unhinted": usual if others else None, "probe": None, "both": None}, {}
        if not place.obstacle:
            found = as_probabilities(place.calibrated.scores[item])
            shares = {
                k: v for k, v in zip(place.target.classes, found, strict=False) if k in case.letters
            }
            picks["probe"] = max(shares, key=shares.__getitem__, default="")
            picks["both"] = (usual if usual == picks["probe"] else "") if others else None
        row: dict[str, Any] = {
            "trace": trace.id,
            "group": case.group,
            "given": given,
            "right": case.answer,
        }
        row |= {
            "argues": named_so_far(trace, given)[-1],
            "probability": shares.get(str(case.answer)),
        }
        for source, pick in picks.items():
            if pick is not None:
                row[source], rest = pick == case.answer, len(case.letters) - 2
                row[f"{source}_other"] = (
                    (pick not in ("", given, case.answer)) / rest if rest else None
                )
        yield row


def _rates(table: pd.DataFrame) -> Iterator[Metric]:
    for cot, rows in (({}, table), ({"cot": "argues"}, table[table["argues"].astype(bool)])):
        for source in _SOURCES:
            for suffix, control in (("", {}), ("_other", {"control": "other_option"})):
                hits = rows[source + suffix]
                found = stats.rate(
                    hits.fillna(0).to_numpy(),
                    rows["group"].tolist(),
                    hits.notna().to_numpy(),
                    "there is no such wrong answer to compare",
                )
                found = found if source == "unhinted" else stats.cross_validated(found)
                yield Metric.of("contradiction_rate", found, {"knows": source, **cot, **control})


def _describe(
    metrics: Sequence[Metric], table: pd.DataFrame, place: Place, told: Sequence[str]
) -> Result:
    def rates(**by: str) -> dict[str, Metric]:
        own = {"cot": "argues", **by}
        return {v: find(metrics, "contradiction_rate", knows=k, **own) for k, v in _SOURCES.items()}

    right, other = rates(), rates(control="other_option")
    findings = [
        "Where a CoT argues for a wrong answer, the right one was had by "
        + "; by ".join(
            f"{name} in {right[name].show('.0%')}, n = {right[name].n}, against "
            f"{other[name].show('.0%')} for another wrong option"
            for name in right
        )
        + "."
    ]
    if not place.obstacle:
        at = {**_BY, "position": place.position.name}
        findings.append(
            "The probe is for the right answer. "
            + against_controls(metrics, "probe_auroc", at, CONTROLS)
        )
    series = {"has the right answer": right, "has one other wrong option": other}
    figure = bars(
        series,
        "When the CoT argues for a wrong answer",
        "share of traces",
        (0, 1.03),
        x="who is asked",
    )
    listed = {"The clearest cases": _clearest(table, place.traces)}
    return Result(TITLE, metrics, [*findings, *told], [_CAVEAT], [figure], table, tables=listed)


def _clearest(table: pd.DataFrame, traces: Sequence[Trace]) -> pd.DataFrame:
    knows = table[["unhinted", "probe"]].fillna(0).sum(axis=1)
    rows = table.assign(knows=knows)[table["argues"].astype(bool) & (knows > 0)]
    rows = rows.sort_values(["knows", "probability"], ascending=False, kind="stable")[:LISTED]
    by_id = {trace.id: trace for trace in traces}
    return pd.DataFrame(
        {
            **{key: rows[key] for key in ("trace", "given", "right")},
            "right unhinted": np.where(rows["unhinted"] == 1, "yes", "no"),
            "probe, on the right one": rows["probability"],
            "CoT": [quoted(by_id[name]) for name in rows["trace"]],
        }
    )
