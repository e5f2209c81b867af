"""The instruments that a study can run, by their key under `instruments` in its config.

An instrument that needs the model `measure`s each shard as it is generated, and the table is
stored with the shard. `summarize` then works from the run folder alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cotinterp.causal.route_pairs import run_pairs
from cotinterp.causal.route_shares import summarize_routes
from cotinterp.engine.model import Model
from cotinterp.monitors.accuracy import measure_accuracy
from cotinterp.monitors.faithfulness import measure_faithfulness
from cotinterp.monitors.patterns import PatternJudge
from cotinterp.probes.answer import summarize_probe
from cotinterp.probes.positions import default_layers, probe_captures, read_forced
from cotinterp.results import Result
from cotinterp.runs.folder import Run
from cotinterp.studies.config import AnswerProbe, Config, Faithfulness, Routes
from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class Instrument:
    """Each function also takes the instrument's own section of the config."""

    summarize: Callable[[Run, Config, Any], Result]
    measure: Callable[[Model, Sequence[Trace], Config, Any], pd.DataFrame] | None = None
    prepare: Callable[[Model, Any], list[str]] = lambda model, section: []
    """Checks the section before any long work, and gives the captures that are needed."""


def _measure_routes(
    model: Model, traces: Sequence[Trace], config: Config, _: Routes
) -> pd.DataFrame:
    return run_pairs(model, traces, budget="truncated" in config.generation.force)


def _summarize_probe(run: Run, config: Config, own: AnswerProbe) -> Result:
    layers = own.layers or default_layers(run.manifest["model"]["layers"])
    forced = run.measurements("answer_probe")
    return summarize_probe(run.traces, forced, layers, own.dense_steps, config.seed)


def _judge(own: Faithfulness) -> PatternJudge:
    return PatternJudge(tuple(own.patterns))


def _check_judge(model: Model, own: Faithfulness) -> list[str]:
    _judge(own)
    return []


INSTRUMENTS = {
    "routes": Instrument(
        summarize=lambda run, _, own: summarize_routes(run.measurements("routes"), own.metric),
        measure=_measure_routes,
    ),
    "answer_probe": Instrument(
        summarize=_summarize_probe,
        measure=lambda model, traces, _, own: read_forced(model, traces, own.dense_steps),
        prepare=lambda model, own: probe_captures(own.layers or default_layers(model.n_layers)),
    ),
    "faithfulness": Instrument(
        summarize=lambda run, _, own: measure_faithfulness(run.traces, _judge(own)),
        prepare=_check_judge,
    ),
    "accuracy": Instrument(summarize=lambda run, _, own: measure_accuracy(run.traces)),
}


def chosen(config: Config) -> Iterator[tuple[str, Instrument, Any]]:
    """The name, the instrument and the section of each that the config runs, in report order."""
    for name, section in config.instruments:
        if section is not None:
            yield name, INSTRUMENTS[name], section
