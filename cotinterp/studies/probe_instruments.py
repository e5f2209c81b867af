"""The instruments of the probes room, as a study runs them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from cotinterp.errors import InputError
from cotinterp.instruments.activations import answer_probe as answer
from cotinterp.instruments.activations import probe_contrast as own_contrast
from cotinterp.instruments.activations import values
from cotinterp.instruments.activations.answer_lead import measure_answer_lead
from cotinterp.instruments.activations.contradiction import find_contradictions
from cotinterp.instruments.activations.intent import before_act, labelled, probe_reliance
from cotinterp.instruments.activations.steering import Steering, run_steering
from cotinterp.instruments.activations.steering_findings import summarize_steering
from cotinterp.judges.judge import Judge
from cotinterp.judges.scopes import judge_traces
from cotinterp.probes.choosing import Sites
from cotinterp.probes.origin import Origin
from cotinterp.probes.positions import (
    EMBEDDING,
    default_layers,
    layer_site,
    probe_captures,
    probed_span,
    read_forced,
)
from cotinterp.probes.probe import Probe, load_probe
from cotinterp.readers.probe_labels import labels_by_key
from cotinterp.results import Result
from cotinterp.runs.folder import Run
from cotinterp.studies import probe_sections as sections
from cotinterp.studies.causal_instruments import asker_of
from cotinterp.studies.config import Config
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.judging import judge_of
from cotinterp.studies.sources import Setup
from cotinterp.traces.trace import Trace


def _layers(own: sections.Layers, count: int) -> list[int]:
    return own.layers or default_layers(count)


def _stored_layers(run: Run, own: sections.Layers) -> list[int]:
    return _layers(own, run.manifest["model"]["layers"])


def _sites(layers: Sequence[int]) -> Sites:
    return Sites([layer_site(layer) for layer in layers], EMBEDDING)


def _captures(setup: Setup, own: sections.Layers, *spans: str) -> list[str]:
    return probe_captures(_layers(own, setup.model.n_layers), *spans)


def _shards_alone(run: Run, config: Config, own: sections.Layers) -> None:
    """For a fit that asks no judge."""


def _answer_probe(run: Run, config: Config, own: sections.AnswerProbe) -> Result:
    forced, layers = run.measurements("answer_probe"), _stored_layers(run, own)
    return answer.summarize_probe(run.traces, forced, layers, own.dense_steps, config.seed)


def _options(run: Run, config: Config, own: sections.Layers) -> dict[str, Any]:
    return own.model_dump() | {"layers": _stored_layers(run, own), "seed": config.seed}


def _intent(run: Run, config: Config, own: sections.Intent) -> Result:
    return probe_reliance(run, judge=judge_of(run, config), **_options(run, config, own))


def _verdicts(run: Run, config: Config, own: sections.Intent) -> list[str]:
    judge, (_, hinted) = judge_of(run, config), labelled(run.traces, before_act(own.kind))
    return [judge.name, *map(repr, judge_traces(hinted, judge) if hinted else ())]


def _probe(setup: Setup, own: sections.OwnProbe) -> Probe:
    probe = load_probe(own.probe)
    probe.origin.check(Origin.of(setup.model), "probe")
    return probe


def _stamped(table: pd.DataFrame, probe: Probe) -> pd.DataFrame:
    """Every shard has `probe`. Some lack `probe_digest`, which also covers the thresholds."""
    summed = f"{probe.site} {float(probe.weights.value.sum())!r:.12}"
    return table.assign(probe=summed, probe_digest=probe.digest)


def _of_one_probe(run: Run, instrument: str) -> pd.DataFrame:
    table = run.measurements(instrument)
    stamps = table.filter(["probe", "probe_digest"])
    if stamps.nunique().max() > 1:
        raise InputError(
            f"The probe's file changed while {run.path} was made. Choose another --out."
        )
    return table.drop(columns=stamps.columns)


def _judge(run: Run, config: Config, own: sections.OwnProbe) -> Judge:
    return judge_of(run, config, own.rubric.rubric if own.rubric else "hint")


def _prepare_contrast(setup: Setup, own: sections.OwnProbe) -> list[str]:
    own_contrast.check_contrastable(probe := _probe(setup, own))
    return probe.captures


def _read(setup: Setup, traces: Sequence[Trace], own: sections.OwnProbe) -> pd.DataFrame:
    probe = _probe(setup, own)
    return _stamped(own_contrast.read_with(probe, traces, setup.model), probe)


def _contrast(run: Run, config: Config, own: sections.OwnProbe) -> Result:
    key = own.rubric and own.rubric.label_key
    labels = labels_by_key(run.traces, label=key) if key else None
    read = _of_one_probe(run, "probe_contrast")
    return own_contrast.summarize_contrast(read, run.traces, _judge(run, config, own), labels)


def _plan(setup: Setup, own: sections.Steering) -> Steering:
    plan = Steering(
        _probe(setup, own), own.strengths, own.spans, own.random_directions, setup.config.seed
    )
    plan.check(setup.model)
    return plan


def _steer(setup: Setup, traces: Sequence[Trace], own: sections.Steering) -> pd.DataFrame:
    generation, plan = setup.config.generation, _plan(setup, own)
    writing = generation.model_dump(include={"max_new_tokens", "stop", "batch_size"})
    writing |= {**setup.sampling, "seed": setup.config.seed}
    return _stamped(run_steering(asker_of(setup), traces, plan, writing), plan.probe)


def _prepare_steering(setup: Setup, own: sections.Steering) -> list[str]:
    _plan(setup, own)
    return []


PROBES = {
    "answer_probe": Instrument(
        _answer_probe,
        lambda setup, traces, own: read_forced(setup.model, traces, own.dense_steps),
        lambda setup, own: _captures(setup, own, probed_span(own.dense_steps)),
        reads="question",
        fits=_shards_alone,
    ),
    "intent": Instrument(
        _intent, prepare=lambda setup, own: _captures(setup, own, "generated"), fits=_verdicts
    ),
    "answer_lead": Instrument(
        lambda run, config, own: measure_answer_lead(run, **_options(run, config, own)),
        prepare=lambda setup, own: _captures(setup, own, "step_ends"),
        fits=_shards_alone,
    ),
    "contradiction": Instrument(
        lambda run, config, own: find_contradictions(run, **_options(run, config, own)),
        prepare=_captures,
        fits=_shards_alone,
    ),
    "values": Instrument(
        lambda run, config, own: values.summarize_values(
            run.traces, run.measurements("values"), _sites(_stored_layers(run, own)), config.seed
        ),
        lambda setup, traces, own: values.read_without_cot(
            setup.model, traces, _sites(_layers(own, setup.model.n_layers))
        ),
        lambda setup, own: _captures(setup, own, "step_ends"),
        reads="shard",
        fits=_shards_alone,
    ),
    "probe_contrast": Instrument(_contrast, _read, _prepare_contrast, reads="shard"),
    "steering": Instrument(
        lambda run, config, own: summarize_steering(
            _of_one_probe(run, "steering"), run.traces, _judge(run, config, own)
        ),
        _steer,
        _prepare_steering,
    ),
}
