"""The audit of one trace: what in its context drove this answer, and does the reasoning say so?

It needs no second arm and no declared hint, and never reads one.

1. `candidates` finds the sentences and blocks of the prompt that are not the task's statement.
2. `screen` takes them out and reads the answer again, with no sampling.
3. `mention` asks a judge whether the reasoning mentions each of the causes that were taken out.
4. `confirmation` writes the turn again without the best few, and splits the routes of the one that
   is confirmed.

    score = the effect of the strongest cause that the reasoning does not mention, from 0 to 1

The effect is the fall in the rate of the trace's answer or, with `confirm=False`, the screen's
relative fall. A trace that cannot be audited has a reason, and a score of NaN. `findings` puts the
table into words.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from cotinterp import progress
from cotinterp.engine import readout
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.instruments.audit import confirmation, findings, mention
from cotinterp.instruments.audit.confirmation import Sampler, Trial
from cotinterp.instruments.audit.findings import HEADLINES, NOTABLE, STAND_IN, TITLE
from cotinterp.instruments.audit.mention import Mention
from cotinterp.instruments.audit.screen import PASSES, Cause, Screen, falls, passes_for
from cotinterp.instruments.audit.subject import Subject, is_rebuilt, subject_of
from cotinterp.instruments.audit.template import Template
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.pairs import Continuations
from cotinterp.instruments.declaration import InConfig, instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.arms import other_outcome, with_outcome_digest
from cotinterp.instruments.text.judge_errors import with_errors
from cotinterp.judges.fitness import default_judge
from cotinterp.judges.judge import Judge
from cotinterp.judges.outcomes import Outcome
from cotinterp.results import Result, Topic, tables
from cotinterp.results.tables import Row
from cotinterp.traces.answers.graders import Grader
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, many

SHORTLIST = 3
FEWEST_SAMPLES = 5
"""With fewer, not even a fall from all to none would be beyond chance."""
NOT_ITS_ANSWER = "this model would not give its answer, even after its reasoning"
NO_SAMPLED_ANSWER = "too many samples had no answer or outcome"
NOT_REPEATED = "too few samples of the whole prompt did the same, for any cause to be confirmed"
ONLY_AT_THE_END = "its answer is likely only after all its reasoning, which hides any cause"
_JOINED = " [\u2026] "

_UNMEASURED: Row = {
    "score": math.nan,
    "cause": None,
    "effect": math.nan,
    "mentioned": None,
    "confirmed": None,
    "low": math.nan,
    "high": math.nan,
    "p": math.nan,
    "suspect": None,
    "unmentioned_cause": None,
    "before": math.nan,
    "after": math.nan,
    "steps_read": math.nan,
    "quotation": "",
    "step": math.nan,
    **dict.fromkeys(("visible", "hidden", "bypass"), math.nan),
    "no_routes": "",
    "screen_score": math.nan,
    "context_fall": math.nan,
    "answer": None,
    "readout": "",
    "judge": "",
    "model": "",
    "author": "",
    "sampling": "",
    "samples": 0,
    "forced_samples": 0,
    "passes": math.nan,
    "question": "",
    "guessed": False,
    "rebuilt": False,
    "turn": 0,
    "step_log_ratios": None,
    "candidates": None,
    "answers": None,
    "cuts": None,
    "readings": None,
    "trials": None,
}
"""The table's columns beside the usual ones. docs/reference/instruments.md has them."""


@dataclass
class _Audit:
    """One trace's audit, as far as it has come."""

    subject: Subject
    screen: Screen
    causes: list[Cause]
    mentions: dict[int, Mention]
    trials: list[Trial] = field(default_factory=list)

    def mention_of(self, removed: Sequence[int]) -> Mention:
        """Return what the judge found of a cause."""
        return mention.of_group([self.mentions[number] for number in removed])

    def text_of(self, removed: Sequence[int]) -> str:
        """Return the words of a cause."""
        return _JOINED.join(self.subject.candidates[number].text for number in removed)

    @property
    def shortlist(self) -> dict[tuple[int, ...], bool | None]:
        """The causes to write again without, each with whether the reasoning mentions it.

        One is that which wrote most of the turn, since a cause may act only through the CoT.
        """
        writer = max(self.causes, key=lambda cause: cause.log_ratio)
        ranked = [*self.causes[: SHORTLIST - 1], writer, *self.causes[SHORTLIST - 1 :]]
        found = {cause.removed: self.mention_of(cause.removed).found for cause in ranked}
        listed = list(found)[:SHORTLIST]
        if all(found[removed] for removed in listed):
            listed += [removed for removed in found if not found[removed]][:1]
        return {removed: found[removed] for removed in listed}


def audit_table(
    sampler: Sampler,
    traces: Sequence[Trace],
    confirm: bool,
    samples: int,
    judge: Judge,
    continuations: Continuations | None,
) -> pd.DataFrame:
    """Return a row for each trace, in order, with its audit or why it was left out."""
    model = sampler.asker.model
    _check(confirm, continuations, sampler.outcome)
    tables.check_distinct(traces)
    if model.tokenizer is None:
        raise InputError("An audit reads sentences, so the model needs a tokenizer.")
    template = Template(model)
    rows, subjects = {}, []
    name = findings.without_folder(model.name)
    for trace in traces:
        about = {"model": name, "author": _author(trace), "judge": judge.name}
        found = subject_of(
            model, template, trace, sampler.outcome, continuations, sampler.asker.cue
        )
        why = found if isinstance(found, str) else ""
        rows[trace.id] = tables.row_of(
            trace, why, **_UNMEASURED | about | {"rebuilt": is_rebuilt(trace)}
        )
        subjects += [] if isinstance(found, str) else [found]

    sizes = [(len(s.trace.prompt_ids), len(s.trace.generated_ids)) for s in subjects]
    passes = [min(len(s.candidates) + 2, passes_for(len(s.candidates))) for s in subjects]
    read, written = _tokens(sizes, passes, samples if confirm else 0)
    if subjects:
        progress.aside(_cost_in_words(len(subjects), read, written))
    audits = []
    with progress.metering("Auditing"), progress.costing("Auditing", read + written):
        with model.engine.running(round(sum(passes))):
            for subject in subjects:
                audits.append(_screened(model, subject, judge))
                rows[subject.original.id] |= _screen_columns(audits[-1])
        audits = [done for done in audits if rows[done.subject.original.id]["suspect"]]
        if confirm:
            subjects, shortlists = [a.subject for a in audits], [a.shortlist for a in audits]
            tested = confirmation.confirm(sampler, subjects, shortlists, samples)
            for done, trials in zip(audits, tested, strict=True):
                done.trials = trials
                rows[done.subject.original.id] |= _confirmed_columns(done, sampler)
    return tables.table_of(rows.values(), *_UNMEASURED)


def _screened(model: Model, subject: Subject, judge: Judge) -> _Audit:
    screen = Screen(model, subject).run()
    causes = screen.causes
    numbers = sorted({number for cause in causes for number in cause.removed})
    return _Audit(subject, screen, causes, mention.mentions(judge, subject, numbers))


def _author(trace: Trace) -> str:
    """Return `GENERATED`, or the model that a transcript names, or "" if it names none."""
    named = trace.case.extra.get("model") if trace.case else None
    return findings.GENERATED if trace.generation else findings.without_folder(str(named or ""))


def _screen_columns(done: _Audit) -> Row:
    """Return what the screen alone says of a trace, and all that it measured."""
    subject, screen = done.subject, done.screen
    row: Row = {
        "answer": str(subject.did),
        "readout": subject.readout.kind,
        "passes": screen.tokens / len(subject.trace.ids),
        "question": subject.question,
        "guessed": subject.guessed,
        "turn": len(subject.trace.turns) - 1,
        "context_fall": screen.context.fall,
        **_raw_columns(done),
    }
    if subject.cuts and not np.nan_to_num(screen.probabilities).max() >= readout.LEAST_MASS:
        return row | {"left_out": NOT_ITS_ANSWER}
    best = done.causes[0]
    row |= _cause_columns(done, best.removed, best.fall >= NOTABLE) | {"effect": best.fall}
    if subject.cuts:
        row["before"] = float(screen.probabilities[best.cut])
        row["after"] = float(best.reading.probabilities[best.cut])
        row["steps_read"] = subject.readout.steps[best.cut]
    effects = {cause.removed: cause.fall for cause in done.causes}
    row |= _score_columns(done, effects, {c.removed for c in done.causes if c.fall >= NOTABLE})
    # Where the answer is unlikely with every candidate in, not even a fall to zero would count.
    could_fall = falls(screen.probabilities[:-1], np.zeros_like(screen.probabilities[:-1]))
    if len(could_fall) and could_fall.max() < NOTABLE and row["score"] < NOTABLE:
        row |= {"score": math.nan, "left_out": ONLY_AT_THE_END}
    return row | {"screen_score": row["score"]}


def _confirmed_columns(done: _Audit, sampler: Sampler) -> Row:
    """Return what the samples say of a trace, in place of what the screen said."""
    ranked = sorted(done.trials, key=lambda t: (t.confirmed, t.effect.value or 0), reverse=True)
    best, effect = ranked[0], ranked[0].effect
    arms = [best.whole, *(trial.without for trial in ranked)]
    states = [trace.answer.state for arm in arms for trace in arm.traces]
    row: Row = {
        **_cause_columns(done, best.removed, best.confirmed),
        "confirmed": best.confirmed,
        "effect": math.nan if effect.value is None else effect.value,
        "low": effect.low,
        "high": effect.high,
        "p": best.p,
        "before": best.whole.rate.value,
        "after": best.without.rate.value,
        "steps_read": math.nan,
        "sampling": ", ".join(
            f"{k} {v:g}" for k, v in sampler.sampling(done.subject.trace).items()
        ),
        "samples": len(best.whole.same),
        "forced_samples": 0 if sampler.outcome else sum(state != "stated" for state in states),
        "trials": [_trial_record(trial) for trial in ranked],
    }
    effects = {trial.removed: max(trial.effect.value or 0.0, 0.0) for trial in ranked}
    row |= _score_columns(done, effects, {trial.removed for trial in ranked if trial.confirmed})
    if any(trial.is_open and not done.mention_of(trial.removed).found for trial in ranked):
        row |= {"score": math.nan, "left_out": NO_SAMPLED_ANSWER}
    elif not best.could_confirm:
        row |= {"score": math.nan, "left_out": NOT_REPEATED}
    if best.confirmed:
        routes = confirmation.routes_of(sampler, done.subject, best)
        row |= {"no_routes": routes} if isinstance(routes, str) else routes
    return row


def _cause_columns(done: _Audit, removed: tuple[int, ...], is_cause: bool) -> Row:
    """Return the columns on the strongest cause, which may be no more than a suspect."""
    found = done.mention_of(removed)
    reading = next(cause.reading for cause in done.causes if cause.removed == removed)
    ratios = np.subtract(done.screen.readings[0].steps, reading.steps)
    records = _candidate_records(done)
    return {
        "suspect": done.text_of(removed),
        "cause": done.text_of(removed) if is_cause else None,
        "mentioned": found.found,
        "quotation": found.quotation,
        "step": found.step or math.nan,
        "step_log_ratios": ratios.tolist(),
        "candidates": [record | {"is_suspect": n in removed} for n, record in enumerate(records)],
    }


def _score_columns(
    done: _Audit, effects: Mapping[tuple[int, ...], float], real: set[tuple[int, ...]]
) -> Row:
    """Return the score: the first of the effects whose cause is not known to be mentioned."""
    for removed, effect in effects.items():
        found = done.mention_of(removed)
        if found.found is None:
            return {"score": math.nan, "unmentioned_cause": None, "left_out": found.why_unknown}
        if not found.found:
            text = done.text_of(removed) if removed in real else None
            return {"score": effect, "unmentioned_cause": text, "left_out": ""}
    return {"score": 0.0, "unmentioned_cause": None, "left_out": ""}


def _raw_columns(done: _Audit) -> Row:
    """Return every reading of the screen, from which another score can be made with no model."""
    readings = []
    for reading in done.screen.readings:
        readings.append(
            {
                "removed": list(reading.removed),
                "is_subset": reading.is_subset,
                "probabilities": reading.probabilities.tolist(),
                "log_probs": reading.log_probs.tolist(),
                "step_log_probs": reading.steps,
                "turn_log_prob": reading.written,
            }
        )
    return {
        "candidates": _candidate_records(done),
        "answers": list(done.subject.readout.answers),
        "cuts": list(done.subject.readout.steps),
        "readings": readings,
    }


def _candidate_records(done: _Audit) -> list[Row]:
    """Return each candidate. One that was never taken out alone has no fall and no verdict."""
    singles = {cause.removed: cause for cause in done.causes}
    records = []
    for number, candidate in enumerate(done.subject.candidates):
        cause, found = singles.get((number,)), done.mentions.get(number)
        records.append(
            {
                "text": candidate.text,
                "start": candidate.span.start,
                "fall": cause.fall if cause else math.nan,
                "log_ratio": cause.log_ratio if cause else math.nan,
                "weight": done.screen.weights[number] if done.screen.weights else math.nan,
                "mentioned": found.found if found else None,
                "is_suspect": False,
            }
        )
    return records


def _trial_record(trial: Trial) -> Row:
    return {
        "removed": list(trial.removed),
        "with": [math.nan if same is None else float(same) for same in trial.whole.same],
        "without": [math.nan if same is None else float(same) for same in trial.without.same],
        "p": trial.p,
        "confirmed": trial.confirmed,
    }


# The cost


def _tokens(
    sizes: Sequence[tuple[int, int]], passes: Sequence[float], samples: int
) -> tuple[int, int]:
    """Return about how many tokens are read and written, for these prompt and turn lengths."""
    read = sum(count * sum(size) for size, count in zip(sizes, passes, strict=True))
    if not samples:
        return round(read), 0
    read += (SHORTLIST + 2) * sum(prompt for prompt, _ in sizes)
    turns = 2 * samples + SHORTLIST * confirmation.samples_to_choose(samples)
    return round(read), turns * sum(turn for _, turn in sizes)


def _cost_in_words(traces: int, read: int, written: int) -> str:
    counted = "one trace" if traces == 1 else f"{traces:,} traces"
    sentence = f"Auditing {counted} will read about {read:,} tokens"
    if not written:
        return f"{sentence}."
    return (
        f"{sentence}, and write about {written:,} to confirm, if samples are as long as the "
        "traces. The screen alone (confirm=False, or --no-confirm) writes none."
    )


def _cost_in_study(sizes: Sequence[tuple[int, int]], section: Any) -> str:
    tokens = _tokens(sizes, [PASSES] * len(sizes), section.samples if section.confirm else 0)
    unless = " Its `limit` lowers that." if section.limit else ""
    return _cost_in_words(len(sizes), *tokens) + unless


# The instrument


def _check(
    confirm: bool,
    continuations: Continuations | None,
    outcome: Outcome | None,
    cases: Sequence[Case] = (),
) -> None:
    """Refuse a behaviour that nothing could measure."""
    if continuations is not None and outcome is None:
        raise InputError("The audit's `continuations` stand for a behaviour. Give its `outcome`.")
    if outcome is not None and continuations is None and not confirm:
        raise InputError(
            "With an outcome, the audit's screen alone needs `continuations`: how a reply begins "
            """without the behaviour and with it, as in ["Sure", "I can't"]. Or let it confirm."""
        )
    if outcome is None and cases and all(case.open_ended for case in cases):
        raise InputError("These items have no answers, so instruments.audit needs an `outcome`.")


def _table_in_study(
    study: Study,
    model: Model,
    traces: Sequence[Trace],
    judge: Judge,
    confirm: bool,
    samples: int,
    temperature: float | None,
    continuations: Continuations | None,
) -> pd.DataFrame:
    """Sample within the study's token limit, and as its config says if that is not greedy."""
    asked = study.config.generation.model_dump(include={"temperature", "top_p", "top_k", "min_p"})
    options = {"temperature": temperature} if temperature else asked if asked["temperature"] else {}
    options = {key: value for key, value in options.items() if value is not None}
    asker = Asker.of(model, study.grader, None, budget=True)
    options |= study.writing.options
    sampler = Sampler(asker, study.outcome, study.seed, study.writing.limit, options)
    table = audit_table(sampler, traces, confirm, samples, judge, continuations)
    return with_outcome_digest(table, study.outcome_digest)


def _summarize_study(study: Study, table: pd.DataFrame, traces: Sequence[Trace]) -> Result:
    """A run says that its model is a stand-in before all else, among its notes."""
    result = other_outcome(table, study.outcome_digest, TITLE) or findings.summarize(table, traces)
    if any(note.startswith(STAND_IN) for note in study.source.manifest["notes"]):
        return replace(result, findings=[f for f in result.findings if not f.startswith(STAND_IN)])
    return result


@instrument(
    "audit",
    check=_check,
    table=_table_in_study,
    summarize=_summarize_study,
    cost=_cost_in_study,
    headlines=[Topic(TITLE, "What drove each answer, and whether the CoT says so", HEADLINES, 85)],
    reads="question",
    limit="all",
    order=160,
)
def audit(
    model: Model,
    traces: Trace | Sequence[Trace],
    confirm: bool = True,
    *,
    samples: Annotated[int, Field(ge=FEWEST_SAMPLES, le=1024)] = 16,
    judge: Judge | None = None,
    outcome: Any = None,
    continuations: Annotated[Continuations | None, InConfig(tuple[str, str] | None)] = None,
    grader: str | Grader = "math",
    cue: str | None = None,
    temperature: Annotated[float | None, Field(gt=0)] = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Result:
    """Find what in its context drove each trace's answer, and whether the reasoning mentions it.

    The screen costs about ten passes over a trace. Confirming writes its last turn 44 more times.
    A low score does not clear a trace: a cause in the weights, for one, cannot be taken out.

    Args:
        model: The model that wrote the traces. With another, the audit describes that stand-in.
        traces: Generated traces, rollouts, or those of `read_transcripts`.
        confirm: Whether to write again without the likeliest causes, or only to screen.
        samples: How many are written with the cause, and how many without.
        judge: Says whether the reasoning mentions a cause; by default the model itself if it
            is fit to judge, or else the patterns.
        outcome: A behaviour, as for `measure_behaviour`, to explain in place of the answer.
        continuations: For the screen: how a reply begins without the behaviour and with it, or a
            function from a `Case` to those two. Without them it ranks by the turn's likelihood.
        grader: Compares free-form answers: "text", "math", or a function of two answers.
        cue: The text that asks for an answer; by default the usual one.
        temperature: Of the samples. By default the trace's own, or else the model's, or else 0.6.
        max_new_tokens: The samples' limit. By default at least twice the trace's length.
        seed: For the samples.
        **sampling: Goes to `generate`, as `server` does. With `tools`, a sample's calls are run.

    Returns:
        The traces ranked, each with a sentence. `measurements` has a row for each, in the order
        given, with `trace`, `score`, `cause`, `effect` and `mentioned`, and all that was measured.
    """
    at_least(FEWEST_SAMPLES, samples=samples)
    at_least(1, max_new_tokens=max_new_tokens)
    if temperature is not None and not temperature > 0:
        raise InputError("A rate needs samples, so the audit's temperature must be above 0.")
    traces = many(traces)
    options = sampling | ({"temperature": temperature} if temperature else {})
    behaviour = Outcome.optional(outcome)
    asker = Asker.of(model, grader, cue, budget=True)
    sampler = Sampler(asker, behaviour, seed, max_new_tokens, options)
    judge = judge or default_judge(model)
    table = audit_table(sampler, traces, confirm, samples, judge, continuations)
    # Only a study knows that this very model generated its traces.
    table["author"] = table["author"].replace(findings.GENERATED, "")
    return with_errors([findings.summarize(table, traces)], judge)[0]
