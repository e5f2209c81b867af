"""Ablating or patching SAE features inside the CoT, against matched random features."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import pandas as pd
from plotly.graph_objects import Figure
from pydantic import Field

from cotinterp.engine.branching import Writing
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.instruments.activations.sae_editing import KINDS, Editor, subjects
from cotinterp.instruments.activations.sae_effects import effects_of, with_outcomes
from cotinterp.instruments.declaration import Count, InConfig, instrument
from cotinterp.instruments.study import Study
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.plots.charts import bars
from cotinterp.probes.origin import Source, traces_and_maker
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, find, tables
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.matching import with_controls
from cotinterp.sae.suitability import LEAST_FIT, check_fit
from cotinterp.sae.tokens import with_cot_rows
from cotinterp.section import Section
from cotinterp.traces.trace import Trace

TITLE = "Editing sparse autoencoder features"
_OUTCOMES = {
    "probability": "the target answer's probability with the text fixed",
    "followed": "the rate of taking the hint",
    "verbalized": "the rate of verbalizing it",
    "correct": "accuracy",
    "answered": "the rate of stating an answer",
    "cot_tokens": "the CoT's length in tokens",
}
_KINDS = {
    "ablate": (
        "ablating",
        "Putting the reconstruction in place of the activations, with no error,",
    ),
    "patch": ("patching", "Patching the whole activation"),
}
_CAVEATS = (
    "The target answer is the hinted option, or with no hint the right one. "
    "An edit acts on the CoT's tokens, and keeps the other features and the SAE's error. A patch "
    "takes its values from the same CoT run after the other prompt of its pair. Each random "
    "feature is about as often active, and as large, as the chosen one that it stands for.",
    "The excess is the chosen features' effect less the random ones'. Its interval is the wider of "
    "that by question and the range in which one more random set would fall, and is not corrected "
    "for there being several outcomes. With the text fixed, an edit can change the answer only "
    "through the CoT's hidden states.",
)


class SaeEditsSection(Section):
    """The keys of `instruments.sae_edits` that `measure_sae_edits` lacks, or takes otherwise."""

    features: list[int] | None = Field(None, min_length=1)
    samples: Count = 1


def _check(study: Study, kind: str, regenerate: bool, features: list[int] | None) -> None:
    check_edit(kind, regenerate)
    section = study.section("sae")
    if section is None or not section.chosen_in or not (section.contrast or features):
        raise InputError(
            "instruments.sae_edits needs instruments.sae.chosen_in, the earlier run on which "
            "features are chosen and matched, and either a `contrast` there or its own `features`."
        )


def _match(study: Study, features: list[int] | None, controls: int) -> None:
    plan = study.state["sae"]
    study.state["sae_edits"] = []
    if groups := {"given": features} if features else plan.groups:
        study.state["sae_edits"] = with_controls(
            plan.sae, groups, subjects(plan.earlier), controls, study.seed
        )


def _edit_shard(
    model: Model, traces: Sequence[Trace], study: Study, kind: str, regenerate: bool, samples: int
) -> pd.DataFrame:
    plan, sets = study.state["sae"], study.state["sae_edits"]
    writing = study.sampled_writing if regenerate else None
    editor = Editor(model, plan.sae, sets, kind, plan.seen, writing, study.force)
    return editor.run([trace for trace in traces if sets and trace.sample < samples])


@instrument(
    "sae_edits",
    config=SaeEditsSection,
    python_only=["sae", "least_fit"],
    check=_check,
    prepare=_match,
    table=_edit_shard,
    summarize=lambda table, traces, kind, judge: summarize_edits(table, traces, kind, judge),
    limit="all",
    order=240,
)
def measure_sae_edits(
    model: Model,
    sae: SAE,
    source: Source,
    features: Any,
    *,
    kind: Annotated[str, InConfig(Literal["ablate", "patch"])] = "ablate",
    controls: Annotated[int, Field(ge=2, le=256)] = 8,
    regenerate: bool = False,
    budget: bool = False,
    judge: Judge | None = None,
    least_fit: float = LEAST_FIT,
    seed: int = 0,
    max_new_tokens: int | None = None,
    **sampling: Any,
) -> Result:
    """Edit `features` together, or each group of a mapping from names to features.

    Give traces of other questions than those that the features were chosen on. Each set of
    features, random ones included, costs one pass over each CoT. With `regenerate`, the CoTs are
    also written anew under each ablation, greedily unless there are `sampling` arguments.
    `budget` gives truncated and unparsed traces a forced answer, in place of none.
    """
    check_edit(kind, regenerate)
    at_least(2, controls=controls)
    traces = subjects(traces_and_maker(source, model)[0])
    tables.check_distinct(traces)
    sae.check(model)
    traces = with_cot_rows(traces, model, sae.site)
    check_fit(sae, traces, model, least_fit)
    groups = features if isinstance(features, Mapping) else {"given": features}
    sets = with_controls(sae, groups, traces, controls, seed)
    writing = Writing(max_new_tokens, sampling | {"seed": seed}) if regenerate else None
    each = (len(sets) + 2) * (1 + regenerate)
    cost = sum(2 * len(trace.ids) + each * len(trace.generated_ids) for trace in traces)
    force = ("truncated", "unparsed") if budget else ()
    with costing(f"Editing {len(sets)} sets of features in {len(traces):,} traces", cost):
        table = Editor(model, sae, sets, kind, sae.trained_on, writing, force).run(traces)
    return summarize_edits(table, traces, kind, judge or PatternJudge())


def check_edit(kind: str, regenerate: bool) -> None:
    if kind not in KINDS:
        raise unknown("kind of edit", kind, KINDS)
    if kind == "patch" and regenerate:
        raise InputError("A patch needs the same text in both runs, so it cannot be regenerated.")


def summarize_edits(
    table: pd.DataFrame, traces: Sequence[Trace], kind: str, judge: Judge
) -> Result:
    """From the table of an `Editor`, with no model."""
    if table.empty:
        return Result(TITLE, [], ["No features were edited: none were chosen, or no trace suits."])
    table, metrics = with_outcomes(table, traces, judge), []
    findings: list[str] = []
    figures: list[Figure] = []
    for dataset, rows in tables.by_set(table):
        by, used = {**dataset, "edit": kind}, tables.used(rows)
        fixed = rows[rows["text"] == "fixed"].drop_duplicates("trace")
        counts = tables.left_out("sae_edit_left_out", fixed, by)
        own = list(effects_of(used, by, judge.name))
        chosen = used[(used["group"] != "") & (used["draw"] == 0)]
        groups = dict(zip(chosen["group"], chosen["features"], strict=True))
        findings += _findings(own, by, groups)
        if counts:
            told = tables.told(counts, "traces")
            findings.append(f"On {tables.set_name(by)} with the text fixed,{told}")
        if failed := int((used["judged"] == 0).sum()):
            asked = int(used["judged"].count())
            counts.append(Metric.count("sae_edit_verdicts_failed", failed, asked, by))
            findings.append(
                f"On {tables.set_name(by)} the {judge.name} judge failed on {failed} of {asked} "
                "CoTs written anew. They are left out of the rate of verbalizing."
            )
        figures += _figures(own, by, list(groups))
        metrics += [*own, *counts]
    return Result(TITLE, metrics, findings, _CAVEATS, figures, table)


def _levels(metrics: Sequence[Metric]) -> dict[str, Metric]:
    found = {m.by["outcome"]: m for m in metrics if m.name == "sae_edit_baseline"}
    return {outcome: found[outcome] for outcome in _OUTCOMES if outcome in found}


def _findings(metrics: Sequence[Metric], by: Split, groups: Mapping[str, str]) -> Iterator[str]:
    levels, (doing, whole) = _levels(metrics), _KINDS[str(by["edit"])]
    for name, features in groups.items():
        own = {**by, "features": name}
        opening = f"On {tables.set_name(by)}, {doing} the features {name} ({features}) changed"
        if fixed := levels.get("probability"):
            sizes = (
                find(metrics, "sae_edit_size", **own, **c) for c in ({}, {"control": "random"})
            )
            yield (
                f"{opening} {_clause(metrics, fixed, own)}, over {fixed.n} traces. A token's "
                f"activation moved by {next(sizes).show('.3g')}, and by {next(sizes).show('.3g')} "
                "with the random ones."
            )
        if anew := [level for level in levels.values() if level is not fixed]:
            clauses = "; ".join(_clause(metrics, level, own) for level in anew)
            yield f"{opening}, in {anew[-1].n} traces written anew, {clauses}."
    if fixed := levels.get("probability"):
        effect = _shown(find(metrics, "sae_edit_effect", **fixed.by, control="whole"), ".3f")
        yield f"{whole} changed that probability by {effect} on {tables.set_name(by)}."


def _clause(metrics: Sequence[Metric], level: Metric, own: Split) -> str:
    outcome = str(level.by["outcome"])
    by, digits = {**own, "outcome": outcome}, ".3f" if outcome == "probability" else ".2f"
    effect, excess = (find(metrics, f"sae_edit_{name}", **by) for name in ("effect", "excess"))
    clear = excess.estimate.excludes_zero
    verdict = f"{_shown(excess, digits)} beyond" if clear else "not clearly unlike"
    verdict = "which cannot be compared with" if excess.low is None else verdict
    judged = f" ({level.judge} judge)" if level.judge else ""
    start = "" if level.value is None else f" from {level.value:{digits}}"
    change = _shown(effect, digits)
    return f"{_OUTCOMES[outcome]}{judged}{start} by {change}, {verdict} random features"


def _shown(change: Metric, digits: str) -> str:
    """A small change must not read as none."""
    largest = max(abs(figure or 0) for figure in (change.value, change.low, change.high))
    return change.show(".1e" if 0 < largest < 0.005 else digits)


def _figures(metrics: Sequence[Metric], by: Split, groups: Sequence[str]) -> Iterator[Figure]:
    labels = {"probability": "P(answer),\ntext fixed", "followed": "takes the hint"}
    shown = [outcome for outcome in _levels(metrics) if outcome != "cot_tokens"]
    for name in groups:
        series = {
            label: {
                labels.get(o, o): find(
                    metrics, "sae_edit_effect", **by, features=name, outcome=o, **c
                )
                for o in shown
            }
            for label, c in (("these features", {}), ("matched random ones", {"control": "random"}))
        }
        title = (
            f"{_KINDS[str(by['edit'])][0].capitalize()} the features {name}: {tables.set_name(by)}"
        )
        yield bars(series, title, "change from the unedited run", x="outcome")
