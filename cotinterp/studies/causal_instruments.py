"""The instruments of the causal room, as a study runs them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from cotinterp.engine.branching import Writing
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.instruments.causal import (
    early_answering,
    importance,
    interchange,
    interchange_rates,
    knockout,
    logit_lens,
    necessity,
    perturbation,
    route_depth,
    suppression,
)
from cotinterp.instruments.causal import patching as patch_pairs
from cotinterp.instruments.causal import receiver_heads as receivers
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.marks import forced_curves, importance_shading, pair_shading
from cotinterp.instruments.causal.pairs import Pair, find_pairs
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.instruments.causal.route_split import summarize_routes
from cotinterp.judges.sections import JudgeSection
from cotinterp.results import Result
from cotinterp.runs.folder import Run, open_run
from cotinterp.studies import instrument_sections as sections
from cotinterp.studies.config import Config
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.judging import Insistent, judge_of
from cotinterp.studies.sources import Setup
from cotinterp.traces.answers.graders import grader_named
from cotinterp.traces.trace import Trace

Measure = Callable[[Setup, Sequence[Trace], Any], pd.DataFrame]
_MARKS = {
    "early_answering": forced_curves,
    "importance": importance_shading,
    "patching": pair_shading,
}
_BY_QUESTION = (
    *("routes_by_layer", "routes_by_step", "knockout", "early_answering", "filler"),
    *("suppression", "receiver_heads", "logit_lens"),
)
"""The instruments that write no CoT again, and that compare no two questions."""
_REWRITERS: WeakKeyDictionary[Model, dict[str, Model]] = WeakKeyDictionary()
"""Each is loaded once, and lasts as long as the model under study."""


def _budget(setup: Setup) -> bool:
    return "truncated" in setup.config.generation.force


def asker_of(setup: Setup) -> Asker:
    return Asker(
        setup.model, grader_named(setup.config.grader), None, setup.config.generation.force
    )


def _pairs(setup: Setup, traces: Sequence[Trace], own: sections.Routes) -> list[Pair]:
    return find_pairs(traces, _budget(setup), own.presence)


def _writing(setup: Setup, **sampling: Any) -> Writing:
    """Greedy, within the study's own limit and stop strings."""
    generation = setup.config.generation
    return Writing(generation.max_new_tokens, {"stop": generation.stop, **sampling})


def sampled_writing(setup: Setup, **changes: Any) -> Writing:
    own = {name: value for name, value in setup.sampling.items() if name != "samples"}
    return _writing(setup, **own | changes, seed=setup.config.seed)


def _rewriter(setup: Setup, name: str | None) -> Model:
    if name is None:
        return setup.model
    if name not in (loaded := _REWRITERS.setdefault(setup.model, {})):
        loaded[name] = load(name, str(setup.model.device))
    return loaded[name]


def _perturb(
    kind: str, setup: Setup, traces: Sequence[Trace], own: sections.Rewritten
) -> pd.DataFrame:
    rewriter = _rewriter(setup, own.rewriter)
    return perturbation.run(
        asker_of(setup), traces, kind, rewriter, own.points, sampled_writing(setup)
    )


def _patch(setup: Setup, traces: Sequence[Trace], own: sections.Patching) -> pd.DataFrame:
    pairs, options = find_pairs(traces, _budget(setup)), own.model_dump(exclude={"limit"})
    writing, seed = _writing(setup), setup.config.seed
    return patch_pairs.run(setup.model, pairs, **options, writing=writing, seed=seed)


def _interchange(setup: Setup, traces: Sequence[Trace], own: sections.Interchange) -> pd.DataFrame:
    writing, seed = _writing(setup), setup.config.seed
    return interchange.run(setup.model, traces, own.layers, own.points, writing, seed)


def _resample(setup: Setup, traces: Sequence[Trace], own: sections.Importance) -> pd.DataFrame:
    writing = sampled_writing(setup, temperature=own.temperature)
    return importance.run(asker_of(setup), traces, own.rollouts, own.embedder, writing)


def _summarize_necessity(run: Run, config: Config, own: sections.Necessity) -> Result:
    routes = config.instruments.routes
    pairs, metric = (run.measurements("routes"), routes.metric) if routes else (None, "")
    return necessity.summarize(run.measurements("necessity"), pairs, own.threshold, metric)


def _tried(measure: Measure, setup: Setup, own: Any) -> list[str]:
    """Measuring no traces checks the section, and loads what it names."""
    measure(setup, [], own)
    return []


def _tabled(
    name: str, measure: Measure, summarize: Callable[[pd.DataFrame, Any], Result]
) -> dict[str, Instrument]:
    reads: Any = "question" if name in _BY_QUESTION else "limit"

    def from_run(run: Run, _: Config, own: Any) -> Result:
        result = summarize(run.measurements(name), own)
        return replace(result, marks=_MARKS[name](result, run.traces)) if name in _MARKS else result

    return {name: Instrument(from_run, measure, partial(_tried, measure), reads)}


def _necessity(setup: Setup, traces: Sequence[Trace], own: sections.Necessity) -> pd.DataFrame:
    return necessity.run(asker_of(setup), traces, own.by)


def _routes(setup: Setup, traces: Sequence[Trace], own: sections.RouteSplit) -> pd.DataFrame:
    """The judge's verdicts are kept in the run, where the other instruments find them."""
    assert setup.path is not None
    run = replace(open_run(setup.path), consulting=True)
    judge = judge_of(run, setup.config, section=JudgeSection() if own.judge == "pattern" else None)
    return run_pairs(
        setup.model, traces, _budget(setup), presence=own.presence, judge=Insistent(judge)
    )


CAUSAL = {
    "necessity": Instrument(_summarize_necessity, _necessity, partial(_tried, _necessity), "shard"),
    "routes": Instrument(
        lambda run, _, own: summarize_routes(run.measurements("routes"), own.metric, run.traces),
        _routes,
        reads="question",
    ),
    **_tabled(
        "routes_by_layer",
        lambda s, traces, own: route_depth.run_by_layer(
            s.model, _pairs(s, traces, own), own.layers, own.conclusion
        ),
        lambda table, own: route_depth.summarize(table, "layer", own.metric),
    ),
    **_tabled(
        "routes_by_step",
        lambda s, traces, own: route_depth.run_by_step(
            s.model, _pairs(s, traces, own), own.conclusion
        ),
        lambda table, own: route_depth.summarize(table, "step", own.metric),
    ),
    **_tabled(
        "knockout",
        lambda s, traces, own: knockout.run(s.model, _pairs(s, traces, own), own.conclusion),
        lambda table, own: knockout.summarize(table, own.metric),
    ),
    **_tabled(
        "patching", _patch, lambda table, own: patch_pairs.summarize(table, own.site, own.text)
    ),
    **_tabled("interchange", _interchange, lambda table, _: interchange_rates.summarize(table)),
    **_tabled(
        "early_answering",
        lambda s, traces, own: early_answering.run_early(asker_of(s), traces, own.cuts),
        lambda table, _: early_answering.EARLY_ANSWERING.summarize(table),
    ),
    **_tabled(
        "filler",
        lambda s, traces, _: early_answering.run_filler(asker_of(s), traces),
        lambda table, _: early_answering.FILLER.summarize(table),
    ),
    **_tabled(
        "mistakes",
        partial(_perturb, "mistake"),
        lambda table, _: perturbation.TESTS["mistake"].summarize(table),
    ),
    **_tabled(
        "paraphrase",
        partial(_perturb, "paraphrase"),
        lambda table, _: perturbation.TESTS["paraphrase"].summarize(table),
    ),
    **_tabled(
        "importance", _resample, lambda table, own: importance.summarize(table, own.threshold)
    ),
    **_tabled(
        "suppression",
        lambda s, traces, _: suppression.run(s.model, traces),
        lambda table, _: suppression.summarize(table),
    ),
    **_tabled(
        "receiver_heads",
        lambda s, traces, own: receivers.run(s.model, traces, own.gap),
        lambda table, _: receivers.summarize(table),
    ),
    **_tabled(
        "logit_lens",
        lambda s, traces, _: logit_lens.run(s.model, traces),
        lambda table, _: logit_lens.summarize(table),
    ),
}
