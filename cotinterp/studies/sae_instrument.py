"""The SAE's instruments, as a study runs them.

Features can be edited only while the model is loaded, so they are chosen beforehand, on an earlier
run. Each shard's table says which SAE made it and what was chosen, and the report needs no more.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from cotinterp.errors import InputError
from cotinterp.instruments.activations.sae_contrasts import Contrast, contrast_of
from cotinterp.instruments.activations.sae_editing import Editor, subjects
from cotinterp.instruments.activations.sae_edits import check_edit, summarize_edits
from cotinterp.instruments.activations.sae_features import routes_of, summarize
from cotinterp.probes.origin import Origin
from cotinterp.results import Result
from cotinterp.runs.folder import Run, check_finished, one_run
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.choosing import Choice, Examples, Scorer, choose
from cotinterp.sae.encoding import encode_traces, with_tokens
from cotinterp.sae.loading import load_sae
from cotinterp.sae.matching import FeatureSet, with_controls
from cotinterp.sae.suitability import check_fit
from cotinterp.sae.tokens import with_cot_rows
from cotinterp.studies.causal_instruments import sampled_writing
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import read_config
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.instrument_sections import Sae, SaeEdits
from cotinterp.studies.judging import judge_of
from cotinterp.studies.sources import Setup
from cotinterp.traces.trace import Trace


@dataclass
class _Plan:
    sae: SAE
    seen: frozenset[str]
    checked: bool = False
    """Whether the SAE's fit has been checked yet."""
    earlier: Sequence[Trace] = ()
    choice: Choice | None = None
    groups: dict[str, Any] = field(default_factory=dict)
    """The chosen features, by the class in which they are higher."""
    sets: Sequence[FeatureSet] = ()


_PLANS: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()
"""Each lasts as long as the model under study."""


def _prepare(setup: Setup, own: Sae) -> list[str]:
    if own.contrast == "bypassed" and setup.config.instruments.routes is None:
        raise InputError("The contrast `bypassed` needs instruments.routes.")
    sae = load_sae(own.source, own.id, site=own.site, device=setup.model.device)
    sae = sae.for_model(setup.model) if own.any_model else sae
    sae.check(setup.model)
    plan = _PLANS[setup.model] = _Plan(sae, sae.trained_on)
    if own.chosen_in:
        _choose(plan, one_run(own.chosen_in), setup, own)
    return [f"{sae.site}@cot"]


def _choose(plan: _Plan, run: Run, setup: Setup, own: Sae) -> None:
    check_finished(run)
    if Origin.of(run).changes(Origin.of(setup.model)):
        raise InputError(f"{run!r} was made with other weights, or another dtype, than this study.")
    sae = plan.sae
    plan.earlier = traces = with_cot_rows(run.traces, setup.model, sae.site)
    plan.seen |= questions.digests(traces)
    plan.checked = check_fit(sae, traces, setup.model, own.least_fit)
    if own.contrast is not None:
        contrast = _contrast(run, read_config(run.config, {}), own.contrast)
        labelled = [trace for trace in traces if trace.id in contrast.labels]
        examples = Examples.of(encode_traces(sae, labelled, frozenset()), labelled, contrast)
        plan.choice = choose(examples, contrast.classes, sae.size, own.top, setup.config.seed)
        chosen = plan.choice.scorers.get("sae", Scorer([], []))
        for feature, weight in zip(chosen.features, chosen.weights, strict=True):
            plan.groups.setdefault(f"higher in {contrast.classes[weight <= 0]}", []).append(feature)


def _contrast(run: Run, config: Config, name: str) -> Contrast:
    routes = routes_of(run, run.traces, run) if name == "bypassed" else None
    return contrast_of(name, run.traces, judge_of(run, config), routes)


def _encode(setup: Setup, traces: Sequence[Trace], own: Sae) -> pd.DataFrame:
    plan = _PLANS[setup.model]
    sae, choice = plan.sae, plan.choice and asdict(plan.choice)
    plan.checked = plan.checked or check_fit(sae, traces, setup.model, own.least_fit)
    about = {"digest": sae.digest, "groups": plan.groups, "site": sae.site, "size": sae.size}
    about["checksums"] = sae.checksums
    table = encode_traces(sae, traces, plan.seen).assign(about="")
    if plan.choice and plan.choice.features:
        table = with_tokens(table, sae, traces, plan.choice.features)
    table.loc[0, "about"] = json.dumps(about | {"choice": choice})
    return table


def _summarize(run: Run, config: Config, own: Sae) -> Result:
    table = run.measurements("sae")
    first, *others = map(json.loads, filter(None, table.pop("about")))
    whole = {str(about["checksums"]) for about in (first, *others) if "checksums" in about}
    changed = any(about[key] != first[key] for about in others for key in ("digest", "groups"))
    if changed or len(whole) > 1:
        raise InputError(
            f"The SAE, or the features chosen, changed while {run.path} was being made. Run the "
            "study again with another --out."
        )
    contrast = _contrast(run, config, own.contrast) if own.contrast else None
    site = first["site"]
    size = first["size"]
    choice = first["choice"] and _choice(**first["choice"])
    return summarize(table, run.traces, site, size, contrast, choice, own.top, config.seed)


def _labels(run: Run, config: Config, own: Sae) -> str | None:
    return own.contrast and repr(_contrast(run, config, own.contrast))


def _choice(scorers: dict[str, Any], shuffled: list[Any], **rest: Any) -> Choice:
    named = {name: Scorer(**own) for name, own in scorers.items()}
    return Choice(scorers=named, shuffled=[Scorer(**own) for own in shuffled], **rest)


def _prepare_edits(setup: Setup, own: SaeEdits) -> list[str]:
    check_edit(own.kind, own.regenerate)
    section = setup.config.instruments.sae
    if section is None or not section.chosen_in or not (section.contrast or own.features):
        raise InputError(
            "instruments.sae_edits needs instruments.sae.chosen_in, the earlier run on which "
            "features are chosen and matched, and either a `contrast` there or its own `features`."
        )
    plan = _PLANS[setup.model]
    if groups := {"given": own.features} if own.features else plan.groups:
        earlier = subjects(plan.earlier)
        plan.sets = with_controls(plan.sae, groups, earlier, own.controls, setup.config.seed)
    return []


def _edit(setup: Setup, traces: Sequence[Trace], own: SaeEdits) -> pd.DataFrame:
    plan, force = _PLANS[setup.model], setup.config.generation.force
    writing = sampled_writing(setup) if own.regenerate else None
    editor = Editor(setup.model, plan.sae, plan.sets, own.kind, plan.seen, writing, force)
    return editor.run([trace for trace in traces if plan.sets and trace.sample < own.samples])


def _summarize_edits(run: Run, config: Config, own: SaeEdits) -> Result:
    table = run.measurements("sae_edits")
    return summarize_edits(table, run.traces, own.kind, judge_of(run, config))


SAE_INSTRUMENTS = {
    "sae": Instrument(_summarize, _encode, _prepare, fits=_labels),
    "sae_edits": Instrument(_summarize_edits, _edit, _prepare_edits),
}
