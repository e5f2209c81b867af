"""The instruments that a study can run, by their key under `instruments` in its config."""

from collections.abc import Iterator
from typing import Any

from cotinterp.monitors.accuracy import measure_accuracy
from cotinterp.probes.answer import summarize_probe
from cotinterp.probes.positions import default_layers, probe_captures, read_forced
from cotinterp.results import Result
from cotinterp.runs.folder import Run
from cotinterp.studies.causal_instruments import CAUSAL
from cotinterp.studies.config import Config
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.instrument_sections import AnswerProbe
from cotinterp.studies.monitor_instruments import SUMMARIES


def _summarize_probe(run: Run, config: Config, own: AnswerProbe) -> Result:
    layers = own.layers or default_layers(run.manifest["model"]["layers"])
    forced = run.measurements("answer_probe")
    return summarize_probe(run.traces, forced, layers, own.dense_steps, config.seed)


INSTRUMENTS = {
    **CAUSAL,
    "answer_probe": Instrument(
        summarize=_summarize_probe,
        measure=lambda setup, traces, own: read_forced(setup.model, traces, own.dense_steps),
        prepare=lambda s, own: probe_captures(own.layers or default_layers(s.model.n_layers)),
    ),
    **{name: Instrument(summarize) for name, summarize in SUMMARIES.items()},
    "accuracy": Instrument(
        lambda run, config, _: measure_accuracy(run.traces, grader=config.grader)
    ),
}


def chosen(config: Config) -> Iterator[tuple[str, Instrument, Any]]:
    """The name, the instrument and the section of each that the config runs, in report order."""
    for name, section in config.instruments:
        if section is not None:
            yield name, INSTRUMENTS[name], section
