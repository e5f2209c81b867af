"""A generated task's intermediate values: are they there before they are written, or if never?"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import numpy as np
import pandas as pd
import torch

from cotinterp.engine.inputs import place_on
from cotinterp.engine.interventions import edits as placed
from cotinterp.engine.model import Model
from cotinterp.instruments.declaration import Layers, instrument
from cotinterp.instruments.study import Study
from cotinterp.plots.charts import metric_map
from cotinterp.probes.choosing import Sites
from cotinterp.probes.controls import indicators
from cotinterp.probes.place import Fitting, Place, sweep
from cotinterp.probes.place_metrics import beside_controls, usual_layer
from cotinterp.probes.positions import (
    EMBEDDING,
    EVERY_STEP,
    Position,
    default_layers,
    layer_site,
    study_captures,
)
from cotinterp.probes.questions import groups_of
from cotinterp.probes.target import Target
from cotinterp.results import Metric, Result, Split
from cotinterp.results.tables import check_distinct, spread
from cotinterp.stats import undefined
from cotinterp.tasks.known import problem_of, task_of
from cotinterp.traces.case import Prompt
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Intermediate values"
_MOST_VALUES = 6
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_NO_COT, _WRITTEN, _NEVER = "no_cot", "written", "never_written"
_BASELINES = ("operands", "bag_of_words", "layer_0")
_CAVEAT = (
    "A value is partly a linear function of the problem's operands, so a probe can score well with "
    "the model having worked nothing out: read it against the operands. 'written' is the end of "
    "the step that writes it, where a working probe must find it. Every other column has only the "
    "traces whose CoT has not shown that digit by then. 'never written' is the end of such a CoT, "
    "and 'no CoT' an answer cue straight after the prompt."
)


@dataclass(frozen=True)
class _Cell:
    by: Split
    place: Place


def _sites(study: Study, layers: list[int] | None) -> Sites:
    return Sites(list(map(layer_site, layers or default_layers(study.n_layers))), EMBEDDING)


def _read_shard(
    study: Study, model: Model, traces: Sequence[Trace], layers: list[int] | None
) -> pd.DataFrame:
    return read_without_cot(model, traces, _sites(study, layers))


def _summarize_run(
    study: Study, traces: Sequence[Trace], table: pd.DataFrame, layers: list[int] | None
) -> Result:
    return summarize_values(traces, table, _sites(study, layers), study.seed)


@instrument(
    "values",
    captures=partial(study_captures, spans=["step_ends"]),
    table=_read_shard,
    summarize=_summarize_run,
    reads="shard",
    fits=True,
    order=220,
)
def probe_values(
    model: Model, traces: Sequence[Trace], layers: Layers = None, *, seed: int = 0
) -> Result:
    """Probe for each step's value at earlier points. It replays each trace, and its prompt."""
    traces = [trace for trace in many(traces) if task_of(trace.case)]
    if not traces:
        return summarize_values([], pd.DataFrame(), Sites([], None), seed)
    sites = Sites.of(traces[0], model, layers)
    traces = sites.captured(traces, model, EVERY_STEP)
    return summarize_values(traces, read_without_cot(model, traces, sites), sites, seed)


def read_without_cot(model: Model, traces: Sequence[Trace], sites: Sites) -> pd.DataFrame:
    """Each site's activation at the end of an answer cue that follows no reasoning."""
    traces = [trace for trace in traces if task_of(trace.case)]
    names, cued = list(dict.fromkeys(filter(None, [*sites.swept, sites.layer_0]))), []
    for trace in traces:
        ending = end_reasoning(trace, 0)
        kept = trace.ids[: trace.turns[-1].start + len(ending.positions)]
        made = model.make_trace(Prompt(kept), ending.cued(None), truncated=True)
        (own,) = place_on(model._network, [trace])
        edits = placed.by_position(placed.cued(own, range(len(kept), len(made.ids))))
        cued.append(made.with_edits(edits))
    keys = {site: f"{site}@generated:last" for site in names}
    rows = [
        (trace.id, site, own.activations[key][0].float().numpy())
        for trace, own in zip(traces, model.replay(cued, list(keys.values())), strict=True)
        for site, key in keys.items()
    ]
    return pd.DataFrame(rows, columns=["trace_id", "site", "activation"])


def summarize_values(
    traces: Sequence[Trace], without_cot: pd.DataFrame, sites: Sites, seed: int
) -> Result:
    check_distinct(traces)
    direct: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, site, row in without_cot.itertuples(index=False):
        direct[name][f"{site}@prompt_end"] = torch.tensor(np.array(row))[None]
    sets = defaultdict(list)
    for trace in traces:
        if task_of(case := case_of(trace)):
            sets[case.dataset, len(case.known_steps)].append(trace)
    if not sets:
        return Result(TITLE, [], ["No trace is of a generated task, whose values are known."])
    metrics: list[Metric] = []
    findings, figures = [], []
    for (dataset, depth), own in sets.items():
        bare = [replace(trace, activations=direct[trace.id]) for trace in own]
        cells = list(_cells(own, bare, {"dataset": dataset, "depth": depth}, seed))
        sweep([cell.place for cell in cells], sites.swept, sites.layer_0)
        found = [metric for cell in cells for metric in _metrics(cell)]
        name = f"{dataset}, depth {depth}"
        findings.append(f"{name.capitalize()}: {_finding(found)}")
        figures += [
            metric_map(_grid(found, "probe_auroc"), f"{name}: the probe", _axes("AUROC"), False),
            metric_map(
                _grid(found, "probe_auroc_gain", "operands"),
                f"{name}: its gain over the operands",
                _axes("AUROC gained"),
            ),
        ]
        metrics += found
    return Result(TITLE, metrics, findings, [_CAVEAT], figures)


def _history(trace: Trace, value: int) -> tuple[int | None, float]:
    """After how many steps the CoT has written this value's step, and its digit in any way."""
    task, problem = task_of(trace.case), problem_of(trace.case)
    assert task and problem
    digit, (due,) = problem.values[value], task.step.finditer(problem.steps[value - 1])
    steps = list(enumerate(trace.steps, 1))
    written = (
        n for n, s in steps if any(m.groups() == due.groups() for m in task.step.finditer(s))
    )
    shown = (n for n, s in steps if re.search(rf"(?i)(?<!\d){digit}(?!\d)|\b{_WORDS[digit]}\b", s))
    return next(written, None), next(shown, inf)


def _cells(traces: Sequence[Trace], bare: Sequence[Trace], by: Split, seed: int) -> Iterator[_Cell]:
    depth = int(by["depth"])
    values = [1 + step for step in spread(depth - 1, _MOST_VALUES - 1)]

    def cell(value: int, name: str, items: Sequence[tuple[Trace, int]]) -> _Cell:
        own = [trace for trace, _ in items]
        labels = [str(problem.values[value]) for t in own if (problem := problem_of(t.case))]
        spans = [Position("", step).tokens(trace) for trace, step in items]
        place = Place(
            Position(name), own, Target.of_common(labels, groups_of(own)), Fitting(seed=seed), spans
        )
        return _Cell({"target": "value", "position": name, **by, "value": value}, place)

    for value in values:
        known = [(trace, *_history(trace, value)) for trace in traces]
        yield cell(value, _NO_COT, [(trace, 0) for trace in bare])
        for step in [0, *(earlier for earlier in values if earlier < value)]:
            early = [(t, step) for t, _, shown in known if step <= len(t.steps) and step < shown]
            yield cell(value, f"step_{step}" if step else "before_cot", early)
        yield cell(value, _WRITTEN, [(t, after) for t, after, _ in known if after])
        yield cell(value, _NEVER, [(t, len(t.steps)) for t, _, shown in known if shown == inf])


def _metrics(cell: _Cell) -> Iterator[Metric]:
    place = cell.place
    if place.obstacle:
        yield Metric.of("probe_auroc", undefined(len(place.traces), place.obstacle), cell.by)
        return
    words = [dict(enumerate(case_of(trace).question.split())) for trace in place.traces]
    rows = [{str(number): word for number, word in own.items()} for own in words]
    place.fit_control("operands", indicators(rows), standardize=False)
    yield Metric.count("probe_layer", usual_layer(place), len(place.traces), cell.by)
    yield from beside_controls(place, cell.by)


def _label(metric: Metric) -> str:
    return str(metric.by["position"]).replace("_", " ").replace("cot", "CoT")


def _axes(colour: str) -> list[str]:
    return ["where it is read", "the value after step", colour]


def _grid(
    metrics: Sequence[Metric], name: str, control: str | None = None
) -> dict[str, dict[str, Metric]]:
    """The last value comes first, since it has every column."""
    grid: dict[str, dict[str, Metric]] = defaultdict(dict)
    for metric in sorted(metrics, key=lambda metric: -int(metric.by["value"])):
        if metric.name == name and metric.by.get("control") == control:
            grid[str(metric.by["value"])][_label(metric)] = metric
    return grid


def _finding(metrics: Sequence[Metric]) -> str:
    probes = [m for m in metrics if m.name == "probe_auroc" and "control" not in m.by]
    if all(metric.value is None for metric in probes):
        return f"the probes are {probes[0].show()}."
    gains = [m for m in metrics if m.name == "probe_auroc_gain" and m.by["control"] in _BASELINES]

    def beats_all(probe: Metric) -> bool:
        return all((m.low or 0) > 0 for m in gains if probe.by.items() <= m.by.items())

    known = [metric for metric in probes if metric.value is not None]
    written = [metric for metric in known if metric.by["position"] == _WRITTEN]
    unwritten = [metric for metric in known if metric not in written]
    clear = [f"value {m.by['value']} at {_label(m)}, {m.show()}" for m in unwritten if beats_all(m)]
    once = "; ".join(f"value {metric.by['value']}, {metric.show()}" for metric in written)
    return (
        f"an unwritten value is read clearly better than from the operands, the words and layer 0 "
        f"in {len(clear)} of {len(unwritten)} places{': ' * bool(clear)}{'; '.join(clear[:8])}. "
        f"Once written, the AUROC is: {once or 'undefined, as too few steps are right'}."
    )
