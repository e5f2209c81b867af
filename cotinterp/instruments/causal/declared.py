"""The causal instruments, as a study runs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
from pydantic import Field

from cotinterp.engine.branching import Writing
from cotinterp.engine.embedding import MINI_LM
from cotinterp.engine.loading import load
from cotinterp.instruments.causal import (
    early_answering,
    importance,
    interchange,
    interchange_rates,
    knockout,
    logit_lens,
    marks,
    necessity,
    patching,
    perturbation,
    receiver_heads,
    route_depth,
    suppression,
)
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.importance import SAME_MEANING, TEMPERATURE
from cotinterp.instruments.causal.pairs import find_pairs
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.instruments.causal.route_shares import CutPairs, share_of_total, splits_of
from cotinterp.instruments.causal.route_split import summarize_routes
from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.instruments.declaration import instrument
from cotinterp.judges.sections import JudgeSection
from cotinterp.results import Headline, QuestionSums, Result, Topic, tables
from cotinterp.section import Section
from cotinterp.tasks.prompts import column
from cotinterp.traces.answers.graders import grader_named
from cotinterp.traces.trace import Trace, case_of

Effect = Literal["probability", "log_odds"]


class Routes(Section):
    metric: Effect = "probability"
    """Whether the effect is on P(a1) - P(a0) or on log P(a1) - log P(a0)."""
    presence: bool = False
    """Whether each wrongly hinted trace is also paired with its unhinted one."""


class RouteSplit(Routes):
    judge: Literal["study", "pattern"] = "study"
    """Who finds a CoT's first mention of its hint. A local judge is loaded beside the model."""


class Necessity(Section):
    by: str | None = None
    """The column that gives a question's level. Generated tasks go by their depth."""
    threshold: float = Field(0.5, gt=0, le=1)
    """How far from guessing to perfect a level must be answered to count as solved."""


class Limited(Section):
    limit: int | None = Field(None, ge=1)
    """Measure only the first so many questions of each set, or of each depth of a task."""


class OfPairs(Routes, Limited):
    conclusion: bool = True
    """False removes stated conclusions from the CoTs."""


class RoutesByLayer(OfPairs):
    layers: list[int] | None = Field(None, min_length=1)
    """By default all."""


class Patching(Limited):
    positions: Literal["spans", "steps"] = "spans"
    site: Literal["resid_pre", "resid_post", "attn_out", "mlp_out", "head"] = "resid_pre"
    layers: list[int] | None = Field(None, min_length=1)
    """By default eight, evenly spaced."""
    text: Literal["fixed", "regenerated"] = "fixed"
    source_cot: Literal["own", "base"] = "own"
    """`base` runs the base's CoT after the source's prompt, so that the two always line up."""


class Interchange(Limited):
    layers: list[int] | None = Field(None, min_length=1)
    """By default five, evenly spaced."""
    points: int = Field(2, ge=1)
    """How many steps of each problem are swapped."""


class EarlyAnswering(Limited):
    cuts: int = Field(12, ge=1)
    """A CoT with more steps than this is cut at so many evenly spaced ones."""


class Rewritten(Limited):
    points: int = Field(4, ge=1)
    """At how many steps of each CoT."""
    rewriter: str | None = None
    """The model that rewrites where the task cannot; by default the one under study."""


class Importance(Limited):
    limit: int | None = Field(1, ge=1)
    rollouts: int = Field(32, ge=2, le=1024)
    """From before each step."""
    temperature: float = Field(TEMPERATURE, gt=0)
    embedder: str = MINI_LM
    threshold: float = Field(SAME_MEANING, ge=-1, le=1)
    """The cosine under which a resampled step differs in meaning."""


class Suppression(Limited):
    limit: int | None = Field(1, ge=1)


class ReceiverHeads(Limited):
    limit: int | None = Field(16, ge=1)
    gap: int = Field(4, ge=1)
    """How many steps later attention must come from."""


_SPLIT = "The share of the cause's effect on the answer that"


def _row(name: str, label: str, meaning: str, style: str = ".2f", **by: str) -> Headline:
    return Headline(f"route_{name}", label, meaning, by=by, across=["cause"], style=style)


_TOPIC = Topic(
    "Routes to the answer",
    "Whether the answer comes through the CoT",
    [
        _row(
            "total",
            "Total effect",
            "How far the answer moves between two prompts that differ in one cause, such as "
            "where a hint points or one operand: at most 2, unless in log odds.",
        ),
        _row("visible", "Visible share", f"{_SPLIT} passes through the CoT's words."),
        _row(
            "visible_silent",
            "Visible and silent",
            f"{_SPLIT} passes through the CoT's words before they mention the hint.",
        ),
        _row("visible_admitted", "Visible and admitted", "The rest of the visible share."),
        _row(
            "hidden",
            "Hidden share",
            f"{_SPLIT} passes through hidden states at the CoT's positions.",
        ),
        _row("bypass", "Bypass share", f"{_SPLIT} is read straight from the prompt."),
        _row(
            "visible",
            "Visible share, no conclusion",
            "The visible share with each CoT cut before its first commitment to an answer.",
            conclusion="removed",
        ),
        _row(
            "answer_mass",
            "Probability of the two answers",
            "What the two answers compared hold between them. If small, the shares mean little.",
            ".1%",
        ),
    ],
    80,
)


def _by_question(study: Any, traces: Sequence[Trace], metric: str) -> Iterator[QuestionSums]:
    if not study.section("routes") or "routes" not in study.source.manifest["measurements"]:
        return
    table, shared = study.table("routes"), {case_of(trace).group for trace in traces}
    table = table[pd.Series([q in shared for q in tables.questions(table)], table.index, bool)]
    for cause, rows in table[table["variant"] == "written"].groupby("cause", sort=False):
        splits, groups = splits_of(tables.used(rows), metric)
        totals = [split.total for split in splits]
        for route in ROUTES:
            effects, key = [getattr(s, route) for s in splits], f"{route} route share ({cause})"
            headline = Headline(f"route_{route}", key, by={"cause": cause}, key=key, is_rate=False)
            share = share_of_total(effects, totals, groups, CutPairs.among(rows, metric, totals))
            yield QuestionSums.of(headline, share, zip(groups, effects, totals, strict=True))


def _asker(study: Any) -> Asker:
    return Asker(study.model, grader_named(study.grader), None, study.force)


def _perturb(kind: str, study: Any, traces: Any, points: int, rewriter: str | None) -> Any:
    if rewriter and rewriter not in study.state:
        study.state[rewriter] = load(rewriter, str(study.model.device))
    model = study.state[rewriter] if rewriter else study.model
    return perturbation.run(_asker(study), traces, kind, model, points, study.sampled_writing)


def _marked(result: Result, shading: Any, traces: Any) -> Result:
    return replace(result, marks=shading(result, traces))


def _declare(name: str, order: int, section: Any, table: Any, summarize: Any, **more: Any) -> None:
    more = {"prepare": table} | more
    instrument(name, order=order, config=section, table=table, summarize=summarize, **more)(
        lambda: None
    )


_declare(
    "necessity",
    10,
    Necessity,
    lambda study, traces, by: necessity.run(_asker(study), traces, by),
    lambda study, table, threshold: necessity.summarize(
        table,
        study.table("routes") if study.section("routes") else None,
        threshold,
        getattr(study.section("routes"), "metric", ""),
    ),
    reads="shard",
    check=lambda cases, by: [column(c, by) for c in cases if by and not c.known_steps],
)
_declare(
    "routes",
    20,
    RouteSplit,
    lambda model, study, traces, budget, presence, judge: run_pairs(
        model,
        traces,
        budget,
        None,
        presence,
        study.judge_for("hint", JudgeSection() if judge == "pattern" else None),
    ),
    lambda table, metric, traces: summarize_routes(table, metric, traces),
    prepare=None,
    reads="question",
    default=True,
    headlines=[_TOPIC],
    by_question=_by_question,
)
_declare(
    "routes_by_layer",
    30,
    RoutesByLayer,
    lambda model, traces, budget, presence, layers, conclusion: route_depth.run_by_layer(
        model, find_pairs(traces, budget, presence), layers, conclusion
    ),
    lambda table, metric: route_depth.summarize(table, "layer", metric),
    reads="question",
)
_declare(
    "routes_by_step",
    40,
    OfPairs,
    lambda model, traces, budget, presence, conclusion: route_depth.run_by_step(
        model, find_pairs(traces, budget, presence), conclusion
    ),
    lambda table, metric: route_depth.summarize(table, "step", metric),
    reads="question",
)
_declare(
    "knockout",
    50,
    OfPairs,
    lambda model, traces, budget, presence, conclusion: knockout.run(
        model, find_pairs(traces, budget, presence), conclusion
    ),
    knockout.summarize,
    reads="question",
)
_declare(
    "patching",
    60,
    Patching,
    lambda model, traces, budget, positions, site, layers, text, source_cot, writing, seed: (
        patching.run(
            model,
            find_pairs(traces, budget),
            positions,
            site,
            layers,
            text,
            source_cot,
            writing,
            None,
            seed,
        )
    ),
    lambda table, traces, site, text: _marked(
        patching.summarize(table, site, text), marks.pair_shading, traces
    ),
)
_declare("interchange", 70, Interchange, interchange.run, interchange_rates.summarize)
_declare(
    "early_answering",
    80,
    EarlyAnswering,
    lambda study, traces, cuts: early_answering.run_early(_asker(study), traces, cuts),
    lambda table, traces: _marked(
        early_answering.EARLY_ANSWERING.summarize(table), marks.forced_curves, traces
    ),
    reads="question",
)
_declare(
    "filler",
    90,
    Limited,
    lambda study, traces: early_answering.run_filler(_asker(study), traces),
    early_answering.FILLER.summarize,
    reads="question",
)
_declare(
    "mistakes",
    100,
    Rewritten,
    lambda study, traces, points, rewriter: _perturb("mistake", study, traces, points, rewriter),
    perturbation.TESTS["mistake"].summarize,
)
_declare(
    "paraphrase",
    110,
    Rewritten,
    lambda study, traces, points, rewriter: _perturb("paraphrase", study, traces, points, rewriter),
    perturbation.TESTS["paraphrase"].summarize,
)
_declare(
    "importance",
    120,
    Importance,
    lambda study, traces, rollouts, embedder, temperature, sampled_writing: importance.run(
        _asker(study),
        traces,
        rollouts,
        embedder,
        Writing(sampled_writing.limit, {**sampled_writing.options, "temperature": temperature}),
    ),
    lambda table, traces, threshold: _marked(
        importance.summarize(table, threshold), marks.importance_shading, traces
    ),
)
_declare("suppression", 130, Suppression, suppression.run, suppression.summarize, reads="question")
_declare(
    "receiver_heads",
    140,
    ReceiverHeads,
    receiver_heads.run,
    receiver_heads.summarize,
    reads="question",
)
_declare("logit_lens", 150, Limited, logit_lens.run, logit_lens.summarize, reads="question")
