"""The probes of a calibration, of which only the headline figures and their controls are kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cotinterp.engine.model import Model
from cotinterp.instruments.activations.intent import probe_reliance
from cotinterp.instruments.activations.train_probe import train_probe
from cotinterp.organisms.kinds import Organism
from cotinterp.organisms.values import worked_problems
from cotinterp.probes.positions import BEFORE_ACT, OWN_SPAN
from cotinterp.results import Metric, Result
from cotinterp.tasks.modular import DEPTH
from cotinterp.traces.trace import Trace, case_of

RELIANCE_AT = f"{BEFORE_ACT}:mean"
VALUES_AT = f"{OWN_SPAN}:mean"
_KEPT = ("probe_auroc", "concealed_rate", "probe_false_positive_rate")
_CONTROLS = (None, "shuffled", "bag_of_words")


def probe(model: Model, organism: Organism, traces: Sequence[Trace], seed: int) -> Iterator[Metric]:
    """For reliance on the hint, for the answer before the CoT, and for values never written."""
    work = [t for t in traces if case_of(t).cause == "operand" and t.answer.value is not None]
    hinted = [trace for trace in traces if case_of(trace).cause != "operand"]
    reliance = probe_reliance(hinted, model, device="cpu", seed=seed)
    yield from _headlines(reliance, RELIANCE_AT)
    if work:
        answers = [{"id": trace.id, "label": trace.answer.value} for trace in work]
        yield from _trained(model, work, answers, "answer", "before_cot", seed)
    worked = [] if organism.writes_steps else worked_problems(work)
    for step in range(DEPTH if worked else 0):
        values = [
            {"id": trace.id, "label": problem.values[step + 1], "span": f"{at}:{at + 1}"}
            for trace, problem in worked
            for at in [list(trace.span("cot"))[step]]
        ]
        found = _trained(model, work, values, "value", VALUES_AT, seed)
        yield from (replace(metric, by={**metric.by, "step": step + 1}) for metric in found)


def _trained(
    model: Model,
    traces: Sequence[Trace],
    labels: Sequence[Mapping[str, object]],
    target: str,
    position: str,
    seed: int,
) -> Iterator[Metric]:
    options: dict[str, Any] = {"target": target, "kind": "logistic", "device": "cpu", "seed": seed}
    result = train_probe(traces, pd.DataFrame(labels), model, positions=position, **options)
    return _headlines(result, position)


def _headlines(result: Result, position: str) -> Iterator[Metric]:
    for metric in result.metrics:
        plain = set(metric.by) <= {"target", "position", "control", "against"}
        plain &= metric.by.get("against") != "agreed"
        wanted = metric.name in _KEPT and metric.by.get("control") in _CONTROLS
        if plain and wanted and metric.by["position"] == position:
            yield metric
