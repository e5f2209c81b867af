"""An SAE on some traces: its fit, and the features that separate two classes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.instruments.activations.sae_contrasts import Contrast, contrast_of, keyed_labels
from cotinterp.instruments.activations.sae_marks import feature_marks
from cotinterp.instruments.activations.sae_ranking import summarize_ranking
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.judges.judge import Judge
from cotinterp.probes.origin import Maker, Origin, Source, Stored, traces_and_maker
from cotinterp.probes.questions import groups_of
from cotinterp.results import Result, joined, tables
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.choosing import Choice, Examples, Scorer, choose
from cotinterp.sae.encoding import SEEN, encode_traces, with_tokens
from cotinterp.sae.fit import summarize_fit
from cotinterp.sae.loading import load_sae
from cotinterp.sae.suitability import LEAST_FIT, check_fit
from cotinterp.sae.tokens import with_cot_rows
from cotinterp.section import Section
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace

TITLE = "Sparse autoencoder features"


class SaeSection(Section):
    """The keys of `instruments.sae` that say which SAE to load, and what to choose it on."""

    source: str
    id: str | None = None
    site: str | None = None
    any_model: bool = False
    contrast: str | None = None
    chosen_in: str | None = None


@dataclass
class LoadedSae:
    """What a study keeps of its SAE from shard to shard."""

    sae: SAE
    seen: frozenset[str]
    checked: bool = False
    earlier: Sequence[Trace] = ()
    choice: Choice | None = None
    groups: dict[str, Any] = field(default_factory=dict)


def _check(study: Study, contrast: str | None) -> None:
    if contrast == "bypassed" and study.section("routes") is None:
        raise InputError("The contrast `bypassed` needs instruments.routes.")
    if contrast:
        keyed_labels(study.cases, contrast)


def _load(model: Model, study: Study) -> list[str]:
    keys = study.section("sae")
    sae = load_sae(keys.source, keys.id, site=keys.site, device=model.device)
    sae = sae.for_model(model) if keys.any_model else sae
    sae.check(model)
    plan = study.state["sae"] = LoadedSae(sae, sae.trained_on)
    if keys.chosen_in:
        earlier = study.earlier(keys.chosen_in)
        run = earlier.source
        if Origin.of(run).changes(Origin.of(model)):
            raise InputError(
                f"{run!r} was made with other weights, or another dtype, than this study."
            )
        plan.earlier = traces = with_cot_rows(run.traces, model, sae.site)
        plan.seen |= questions.digests(traces)
        plan.checked = check_fit(sae, traces, model, keys.least_fit)
        if contrast := _contrast(earlier, keys.contrast):
            labelled = [trace for trace in traces if trace.id in contrast.labels]
            examples = Examples.of(encode_traces(sae, labelled, frozenset()), labelled, contrast)
            plan.choice = choose(examples, contrast.classes, sae.size, keys.top, study.seed)
            chosen = plan.choice.scorers.get("sae", Scorer([], []))
            for feature, weight in zip(chosen.features, chosen.weights, strict=True):
                plan.groups.setdefault(f"higher in {contrast.classes[weight <= 0]}", []).append(
                    feature
                )
    return [f"{sae.site}@cot"]


def _contrast(study: Study, contrast: str | None) -> Contrast | None:
    if not contrast:
        return None
    run = study.source
    routes = routes_of(run, run.traces, run) if contrast == "bypassed" else None
    return contrast_of(contrast, run.traces, study.judge_for(), routes)


def _encode(model: Model, traces: Sequence[Trace], study: Study, least_fit: float) -> pd.DataFrame:
    plan = study.state["sae"]
    sae, choice = plan.sae, plan.choice and asdict(plan.choice)
    plan.checked = plan.checked or check_fit(sae, traces, model, least_fit)
    about = {"digest": sae.digest, "groups": plan.groups, "site": sae.site, "size": sae.size}
    about["checksums"] = sae.checksums
    table = encode_traces(sae, traces, plan.seen).assign(about="")
    if plan.choice and plan.choice.features:
        table = with_tokens(table, sae, traces, plan.choice.features)
    table.loc[0, "about"] = json.dumps(about | {"choice": choice})
    return table


def _summarize_run(
    table: pd.DataFrame, traces: Sequence[Trace], study: Study, contrast: str | None, top: int
) -> Result:
    first, *others = map(json.loads, filter(None, table.pop("about")))
    whole = {str(about["checksums"]) for about in (first, *others) if "checksums" in about}
    changed = any(about[key] != first[key] for about in others for key in ("digest", "groups"))
    if changed or len(whole) > 1:
        raise InputError(
            f"The SAE, or the features chosen, changed while {study.source.path} was being made. "
            "Run the study again with another --out."
        )
    choice = first["choice"] and _choice(**first["choice"])
    return summarize(
        table,
        traces,
        first["site"],
        first["size"],
        _contrast(study, contrast),
        choice,
        top,
        study.seed,
    )


def _choice(scorers: dict[str, Any], shuffled: list[Any], **rest: Any) -> Choice:
    named = {name: Scorer(**fields) for name, fields in scorers.items()}
    return Choice(scorers=named, shuffled=[Scorer(**fields) for fields in shuffled], **rest)


@instrument(
    "sae",
    config=SaeSection,
    python_only=["sae"],
    check=_check,
    captures=_load,
    table=_encode,
    summarize=_summarize_run,
    fits=lambda study, contrast: repr(_contrast(study, contrast)),
    order=230,
)
def measure_sae(
    sae: SAE,
    source: Source,
    contrast: str | Mapping[str, Any] | None = None,
    *,
    model: Maker | None = None,
    judge: Judge | None = None,
    top: Annotated[int, Field(ge=1, le=256)] = 8,
    least_fit: Annotated[float, Field(le=1)] = LEAST_FIT,
    seed: int = 0,
) -> Result:
    """The fit beside PCA and, with a `contrast`, the `top` features that separate its classes.

    `source` is a run, or traces with their `model`, which replays them if need be. `contrast` is
    `concealed`, `bypassed`, a yes-or-no key of the traces' source, or labels by trace id. Nothing
    is scored on a question that the SAE was trained on, or that the features were chosen on.
    """
    at_least(1, top=top)
    traces, maker = traces_and_maker(source, model)
    tables.check_distinct(traces)
    sae.check(maker)
    traces = with_cot_rows(traces, maker, sae.site)
    check_fit(sae, traces, maker, least_fit)
    table = encode_traces(sae, traces, sae.trained_on)
    if contrast is None:
        return summarize(table, traces, sae.site, sae.size)
    routes = routes_of(source, traces, maker) if contrast == "bypassed" else None
    classes = contrast_of(contrast, traces, judge, routes)
    return summarize(table, traces, sae.site, sae.size, classes, top=top, seed=seed, sae=sae)


def summarize(
    table: pd.DataFrame,
    traces: Sequence[Trace],
    site: str,
    size: int,
    contrast: Contrast | None = None,
    choice: Choice | None = None,
    top: int = 8,
    seed: int = 0,
    sae: SAE | None = None,
) -> Result:
    """With no `choice` made earlier, the features are chosen on some of these questions.

    The `sae` gives their values on each token, which the table may lack.
    """
    parts, marks = [summarize_fit(table, traces, site, size)], list[Marks]()
    if contrast is not None:
        held = tables.used(table)
        if choice is None:
            held = _held_out(table, traces, contrast, seed)
            rest = Examples.of(table.drop(held.index), traces, contrast)
            choice = choose(rest, contrast.classes, size, top, seed)
        if sae is not None and choice.features:
            held = with_tokens(held, sae, traces, choice.features)
        examples = Examples.of(held, traces, contrast)
        parts.append(summarize_ranking(choice, examples, contrast, size))
        marks += feature_marks(choice, examples, contrast)
    return replace(joined(TITLE, parts), measurements=table, marks=marks)


def routes_of(source: Source, traces: Sequence[Trace], maker: Maker) -> pd.DataFrame | None:
    """Those that a run has stored, or else new ones if the model is at hand."""
    if isinstance(source, Stored) and "routes" in source.manifest["measurements"]:
        return source.measurements("routes")
    return run_pairs(maker, traces) if isinstance(maker, Model) else None


def _held_out(
    table: pd.DataFrame, traces: Sequence[Trace], contrast: Contrast, seed: int
) -> pd.DataFrame:
    """The rows of up to half of the labelled questions, all of them new to the SAE."""
    labelled = Examples.of(table, traces, contrast)
    keys = pd.Series(labelled.keys, labelled.table.index, dtype=object)
    if not contrast.strata:  # the user's own labels, which may be of contrast pairs
        groups = stats.codes_of(groups_of(labelled.traces, by_text=True))
        keys = keys.groupby(groups).transform("min")
    new = set(keys) - set(keys[labelled.table["left_out"] == SEEN])
    wanted = questions.shuffled(new, seed)[: keys.nunique() // 2]
    return labelled.table[keys.isin(wanted)]
