"""The instruments that a study can run, by their key under `instruments` in its config."""

from collections.abc import Iterator
from typing import Any

from cotinterp.instruments.text.accuracy import measure_accuracy
from cotinterp.studies.causal_instruments import CAUSAL
from cotinterp.studies.config import Config
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.monitor_instruments import SUMMARIES
from cotinterp.studies.probe_instruments import PROBES
from cotinterp.studies.sae_instrument import SAE_INSTRUMENTS

INSTRUMENTS = {
    **CAUSAL,
    **PROBES,
    **SAE_INSTRUMENTS,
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
