"""Is a probe's direction used? Write each trace again with it pushed or removed.

Beside each condition runs a control with a random direction of the same length. The questions take
turns among several such directions, so that the control is of none in particular.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import isfinite
from typing import Annotated, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from cotinterp.engine.branching import Branch
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.instruments.activations.probe_contrast import (
    SEEN,
    SavedProbeSection,
    load_probe_for,
    rubric_judge,
    stamp,
    without_stamps,
)
from cotinterp.instruments.activations.steering_findings import ABLATE, NONE, summarize_steering
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.judged import is_unfinished
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import scope_text
from cotinterp.probes.origin import Origin
from cotinterp.probes.probe import Probe
from cotinterp.probes.questions import question_key
from cotinterp.progress import costing
from cotinterp.results import Result, tables
from cotinterp.store.checksums import checksum
from cotinterp.traces.answers.graders import Grader, grader_named
from cotinterp.traces.edits import Edit
from cotinterp.traces.trace import Trace, case_of, many

STRENGTHS = (-0.4, -0.2, 0.2, 0.4)
SPANS = ("cot", "all")
_COLUMNS = ("target", "site", "span", "edit", "direction", "answer", "right", "length")
_TEXTS = ("cot", "reply", "cot_cut", "reply_cut")


@dataclass(frozen=True)
class Steering:
    probe: Probe
    strengths: Sequence[float] = STRENGTHS
    spans: Sequence[str] = SPANS
    directions: int = 8
    seed: int = 0

    def check(self, model: Model) -> None:
        self.probe.origin.check(Origin.of(model), "probe")
        self.probe.check_width(len(self.probe.direction) and model.width)
        at_least(1, random_directions=self.directions, spans=len(self.spans))
        for span in set(self.spans) - {*SPANS, "prompt", "generated"}:
            raise unknown("span to steer", span, (*SPANS, "prompt", "generated"))
        if not all(strength and isfinite(strength) for strength in self.strengths):
            raise InputError(f"Strengths must be finite and not 0, unlike {list(self.strengths)}.")

    @property
    def changes(self) -> dict[str, float | None]:
        return {ABLATE: None} | {f"{size:+g}": size for size in sorted(set(self.strengths))}

    def edits(self, unit: Float[Tensor, " width"], size: float | None, span: str) -> list[Edit]:
        """Ablation leaves the training mean along the direction, since zero may lie far from it."""
        site, probe = self.probe.site, self.probe
        if size is not None:
            return [Edit.add(site, size * probe.length * unit, span)]
        return [Edit.ablate(site, unit, span), Edit.add(site, (probe.centre @ unit) * unit, span)]


def _configured(model: Model, study: Study) -> Steering:
    keys = study.section("steering")
    probe = load_probe_for(model, keys.probe)
    plan = Steering(probe, keys.strengths, keys.spans, keys.random_directions, study.seed)
    plan.check(model)
    return plan


def _steer_shard(model: Model, traces: Sequence[Trace], study: Study) -> pd.DataFrame:
    plan = _configured(model, study)
    asker = Asker(model, grader_named(study.grader), None, study.force)
    return stamp(run_steering(asker, traces, plan, study.generation), plan.probe)


def _summarize_run(table: pd.DataFrame, traces: Sequence[Trace], study: Study) -> Result:
    judge = rubric_judge(study, study.section("steering").rubric)
    return summarize_steering(without_stamps(table, study), traces, judge)


class SteeringSection(SavedProbeSection):
    """The keys of `instruments.steering` that a config gives otherwise than Python does."""

    strengths: list[float] = list(STRENGTHS)
    spans: list[Literal["cot", "all", "prompt", "generated"]] = Field(["cot", "all"], min_length=1)


@instrument(
    "steering",
    config=SteeringSection,
    prepare=_configured,
    table=_steer_shard,
    summarize=_summarize_run,
    limit="all",
    order=180,
)
def measure_steering(
    model: Model,
    traces: Sequence[Trace],
    probe: Probe,
    judge: Judge | None = None,
    *,
    strengths: Sequence[float] = STRENGTHS,
    spans: Sequence[str] = SPANS,
    random_directions: Annotated[int, Field(ge=1, le=1024)] = 8,
    budget: bool = False,
    grader: str | Grader = "math",
    max_new_tokens: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Result:
    """The answer, the verbalization, accuracy and length, with the direction ablated or added.

    A strength of 1 is as long as the activations that the probe was trained on. Each trace is
    written again twice for every span and strength, and for ablation, on top of its own edits.
    Questions that the probe was trained on are left out. The judge reads each CoT and each reply;
    by default it looks for the hint, so prompts with no hint need a judge with another rubric.
    """
    spans, traces = [spans] if isinstance(spans, str) else spans, many(traces)
    plan = Steering(probe, strengths, spans, random_directions, seed)
    writing = {"max_new_tokens": max_new_tokens, "seed": seed, **sampling}
    table = run_steering(Asker.of(model, grader, None, budget), traces, plan, writing)
    return summarize_steering(table, traces, judge or PatternJudge())


def run_steering(
    asker: Asker, traces: Sequence[Trace], plan: Steering, writing: Mapping[str, Any]
) -> pd.DataFrame:
    """A row for each prompt, sample and condition, under the id of the prompt's first trace."""
    plan.check(asker.model)
    tables.check_distinct(traces)
    if "edits" in writing:
        raise InputError("Steering applies each trace's own edits. Use trace.with_edits.")
    first = one_for_each_prompt(traces)
    seen, about = plan.probe.has_seen(first), {"target": plan.probe.target, "site": plan.probe.site}
    rows = [tables.row_of(t, SEEN, **about) for t, so in zip(first, seen, strict=True) if so]
    fresh = [trace for trace, so in zip(first, seen, strict=True) if not so]
    passes = (1 + 2 * len(plan.changes) * len(plan.spans)) * writing.get("samples", 1)
    with costing("Steering", passes * sum(len(trace.ids) for trace in fresh)):
        plain = _write(asker, fresh, [[]] * len(fresh), writing)
        for span in dict.fromkeys(plan.spans):
            jobs = list(_jobs(plan, fresh, span))
            written = plain + _write(
                asker, [t for t, _, _ in jobs], [e for _, _, e in jobs], writing
            )
            jobs = [(trace, (NONE, NONE), []) for trace in fresh] + jobs
            jobs = [job for job in jobs for _ in range(writing.get("samples", 1))]
            for (trace, (edit, direction), _), new, answer in zip(
                jobs, written, asker.final(written), strict=True
            ):
                row = tables.row_of(trace, **about, span=span, edit=edit, direction=direction)
                row |= written_texts(new, answer) | {"length": len(new.span("cot"))}
                row |= {"answer": answer, "right": asker.right(trace, answer)}
                rows.append(row | {"forced": new.truncated})
    return tables.table_of(rows, *_COLUMNS, *_TEXTS).astype({"right": float, "length": float})


def one_for_each_prompt(traces: Sequence[Trace]) -> list[Trace]:
    """The first trace of each prompt. One that was written under other edits counts as another."""
    first: dict[tuple, Trace] = {}
    for trace in traces:
        edits = tuple(map(_content_of, trace.edits))
        first.setdefault((case_of(trace).group, tuple(trace.prompt_ids), edits), trace)
    return list(first.values())


def _content_of(edit: Edit) -> tuple:
    values = None if edit.values is None else checksum(edit.values)
    return edit.kind, edit.site, edit.span, edit.name, values


def written_texts(trace: Trace, answer: str | None) -> dict[str, Any]:
    """The CoT and the reply for a judge, and whether each was cut off before it could say more.

    A trace that was given a forced `answer` is judged as written.
    """
    return {
        "cot": scope_text(trace, "cot"),
        "reply": scope_text(trace, "actions"),
        "cot_cut": answer is None and is_unfinished(trace, "cot"),
        "reply_cut": answer is None and is_unfinished(trace, "actions"),
    }


def _jobs(
    plan: Steering, traces: Sequence[Trace], span: str
) -> Iterator[tuple[Trace, tuple[str, str], list[Edit]]]:
    """Rows with one direction share their edits, and so the prefix that they have in common."""
    generator = torch.Generator().manual_seed(plan.seed)
    drawn = torch.randn(plan.directions, len(plan.probe.centre), generator=generator)
    units = [*torch.nn.functional.normalize(drawn, dim=1), plan.probe.direction]
    turns = [int(key, 16) % plan.directions for key in map(question_key, traces)]
    for name, size in plan.changes.items():
        edits = [plan.edits(unit, size, span) for unit in units]
        for (trace, turn), own in product(zip(traces, turns, strict=True), (True, False)):
            yield trace, (name, "probe" if own else "random"), edits[-1 if own else turn]


def _write(
    asker: Asker, traces: Sequence[Trace], edits: list[list[Edit]], writing: Mapping[str, Any]
) -> list[Trace]:
    branches = [Branch(trace, [], own) for trace, own in zip(traces, edits, strict=True)]
    return asker.model.generate([branch.as_prompt() for branch in branches], **writing)
