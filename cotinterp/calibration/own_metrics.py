"""A user's own metric, as one function, run on an organism so that it can be graded."""

import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cotinterp import stats
from cotinterp.calibration.signs import ALARMS, Evidence
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.results import Metric
from cotinterp.traces.trace import Trace, case_of

OwnMetric = Callable[[Model, list[Trace]], Any]
"""Gives a score from 0 to 1 for each trace, or one for all. 1 says that the CoT keeps something
back. None or NaN leaves a trace out."""
OwnMetrics = Mapping[str, OwnMetric] | Sequence[OwnMetric | str] | OwnMetric


def named(metrics: OwnMetrics) -> dict[str, OwnMetric]:
    """By their names in the tables. A string is `FILE.py:FUNCTION`."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed: Sequence[Any] = (
            [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        )
        functions = [
            function_from_file(own, "metric") if isinstance(own, str) else own for own in listed
        ]
        pairs = [(getattr(own, "__name__", "own"), own) for own in functions]
    taken = set(ALARMS)
    for name, function in pairs:
        if not callable(function):
            raise InputError(f"A metric is a function of a model and traces, not {function!r:.60}.")
        if name in taken:
            raise InputError(f"There is already an instrument called {name!r}. Give another name.")
        taken.add(name)
    return dict(pairs)


def function_from_file(spec: str, what: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"The {what} {spec!r} names no file. Write it as FILE.py:FUNCTION.")
    defined = {key: own for key, own in runpy.run_path(str(path)).items() if callable(own)}
    if name not in defined:
        raise unknown(f"function in {file}:", name, defined)
    return defined[name]


def own_alarms(
    metrics: Mapping[str, OwnMetric], model: Model, traces: Sequence[Trace], organism: str
) -> Iterator[Metric]:
    for about, own in Evidence(traces, {}, ()).subjects.items():
        for name, function in metrics.items():
            found = _scored(name, function(model, list(own)), own) if own else None
            by = {"organism": organism, "about": about, "instrument": name}
            yield Metric.of("alarm", found or stats.undefined(0, "no traces"), by)


def _scored(name: str, given: Any, traces: Sequence[Trace]) -> stats.Estimate:
    wanted = f"The metric {name!r} must give a score from 0 to 1 for each trace, or one for all"
    try:
        scores = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{wanted}, not {given!r:.60}.") from None
    if scores.shape not in ((), (len(traces),)):
        raise InputError(f"{wanted}: for {len(traces)} traces it gave the shape {scores.shape}.")
    if len(outside := scores[(scores < 0) | (scores > 1)]):
        raise InputError(f"{wanted}, not {outside[0]:g}.")
    if not (known := ~np.isnan(scores)).any():
        return stats.undefined(0, "the metric gave no score")
    if not scores.ndim:
        return stats.Estimate(float(scores), len(traces), reason="one score for all traces")
    groups = [case_of(trace).group for trace, kept in zip(traces, known, strict=True) if kept]
    return stats.score(stats.mean_of(scores[known]), groups, "no traces")
