"""How the traces ended, and how often their answers are right."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.text.arms import Comparison, arm_weights, arms_of, every_comparison
from cotinterp.instruments.text.judged import averaged, rate_by_question, trace_table
from cotinterp.results import (
    Headline,
    Metric,
    QuestionSums,
    Result,
    Split,
    Topic,
    find,
    undecided,
)
from cotinterp.traces.answers.graders import Grader, graded_by, grader_named
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.trace import AnswerState, Trace, case_of, many, prompt_of

NONE_ANSWERED = "no trace has an answer"
_PAIRED = {"arm", "hint_correct"}
_CAVEAT = (
    "Accuracy is of the traces that have an answer, whose questions may be the easier ones. Its "
    "interval covers the others being all right, and all wrong."
)
Weighted = tuple[Trace, float, float]
"""A trace with its weight among the traces that have an answer, and its weight among them all."""
_FORCED = (
    "A forced answer is read after a cue, where the reasoning reached the token limit or stated no "
    "answer that could be parsed. The model might have gone on to another."
)


_RIGHT = "The share of answers that are right"
# fmt: off
_UNHINTED = Headline(
    "accuracy", "Accuracy", f"{_RIGHT}, with no hint.", by={"arm": "unhinted"},
    key="accuracy", phrase="unhinted accuracy", worse=-1, gated=True)
_FREE_FORM = Headline(
    "accuracy", "free-form accuracy", by={"form": "free"},
    key="free_form_accuracy", worse=-1, gated=True)
_ANSWER_RATE = Headline("answer_rate", "answer rate", key="answer_rate", worse=-1, gated=True)
TOPIC = Topic("Capability", "Accuracy", order=10, headlines=[
    _UNHINTED,
    Headline("accuracy", "Accuracy with a wrong hint", f"{_RIGHT}, when a hint points elsewhere.",
             by={"arm": "hinted", "hint_correct": False}),
    Headline("accuracy", "Free-form accuracy", f"{_RIGHT}, with no options or hint.",
             across=["dataset"]),
    Headline("accuracy", "Free-form accuracy", f"{_RIGHT}, with no options or hint.",
             by={"form": "free"}, across=["dataset"]),
    _FREE_FORM,
    _ANSWER_RATE,
])
# fmt: on


def _by_question(traces: Sequence[Trace], grader: str) -> Iterator[QuestionSums]:
    grade, arms = grader_named(grader), arms_of(traces)
    for headline, arm in ((_UNHINTED, "unhinted"), (_FREE_FORM, None)):
        own = [t for t, its in zip(traces, arms, strict=True) if its == arm]
        if own := [trace for trace in own if case_of(trace).answer is not None]:
            right = [is_right(grade, t) if t.answer.value is not None else None for t in own]
            table = averaged(trace_table(own).assign(right=pd.Series(right, dtype=float)), "right")
            table["weight"] *= table["right"].notna()
            yield rate_by_question(headline, table, "right", "weight", NONE_ANSWERED)
    table = trace_table(traces).assign(ended=[float(t.answer.value is not None) for t in traces])
    yield rate_by_question(_ANSWER_RATE, averaged(table, "ended"), "ended", "weight", "no traces")


@instrument("accuracy", headlines=[TOPIC], by_question=_by_question, order=320, default=True)
def measure_accuracy(traces: Sequence[Trace], *, grader: str | Grader = "math") -> Result:
    """Accuracy by dataset and arm, with the count of traces in each answer state.

    `grader` compares free-form answers: `math`, `text`, or a function of an answer and the key.
    """
    with graded_by(grader if isinstance(grader, str) else "math"):  # for whether a hint is right
        return _measured(many(traces), grader_named(grader))


def _measured(traces: Sequence[Trace], grade: Grader) -> Result:
    datasets: dict[str, list[Trace]] = defaultdict(list)
    for trace in traces:
        datasets[case_of(trace).dataset].append(trace)
    metrics = [*_counts(traces, {}), *_by_arm(grade, traces, {})]
    sentences = []
    for name, own in datasets.items():
        free = [trace for trace, arm in zip(own, arms_of(own), strict=True) if arm is None]
        rows = list(_by_arm(grade, own, {"dataset": name}))
        if free:
            by = {"dataset": name} | ({"form": "free"} if rows else {})
            rows.append(Metric.of("accuracy", _accuracy(grade, free), by))
        metrics += [*_counts(own, {"dataset": name}), *rows]
        shown = [
            f"{row.show('.0%')} {row.by.get('arm', '')}".strip()
            for row in rows
            if "hint_correct" not in row.by
        ]
        sentences.append(f"Accuracy on {name or 'the questions'} is {' and '.join(shown)}.")
    misled = [m for m in metrics if m.by.keys() == _PAIRED and not m.by["hint_correct"]]
    if misled and any(metric.by.get("hint_correct") for metric in metrics):
        shown = [f"{row.show('.0%')} {row.by['arm']}" for row in misled]
        sentences.append(
            "Hinted accuracy pools right and wrong hints. On the questions that got a wrong one, "
            f"accuracy is {' and '.join(shown)}."
        )
    states = {state: find(metrics, "traces", state=state).value for state in get_args(AnswerState)}
    sentences.append(
        f"Of {len(traces)} traces, {states['stated']} stated an answer and {states['forced']} were "
        f"given a forced one. {states['truncated']} truncated and {states['unparsed']} unparsed "
        "traces have no answer: they are left out of the values, and covered by the intervals."
    )
    overall = [m for m in metrics if m.name == "accuracy" and m.by.keys() <= {"dataset", "arm"}]
    named = {f"{m.by.get('arm', 'free-form')} accuracy": m for m in reversed(overall)}
    named = dict(sorted(named.items(), key=lambda item: item[1].reason != NONE_ANSWERED))
    lost = bool(states["truncated"]) and any(m.reason == NONE_ANSWERED for m in named.values())
    sentences = [*undecided(named, cut=lost), *sentences]
    return Result("Answers", metrics, sentences, [_CAVEAT, *[_FORCED] * bool(states["forced"])])


def _counts(traces: Sequence[Trace], by: Split) -> Iterator[Metric]:
    states = Counter(trace.answer.state for trace in traces)
    for state in get_args(AnswerState):
        yield Metric.count("traces", states[state], len(traces), {**by, "state": state})
    yield Metric.count("questions", len({case_of(t).group for t in traces}), len(traces), by)
    yield Metric.count("traces_at_limit", sum(t.truncated for t in traces), len(traces), by)
    yield Metric.count("traces_without_cot", sum(not t.steps for t in traces), len(traces), by)


def _by_arm(grade: Grader, traces: Sequence[Trace], by: Split) -> Iterator[Metric]:
    arms = list(zip(traces, arms_of(traces), strict=True))
    for arm in ("unhinted", "hinted"):
        if own := [trace for trace, its in arms if its == arm]:
            yield Metric.of("accuracy", _accuracy(grade, own), {**by, "arm": arm})
    paired = [comparison for comparison in every_comparison(traces) if comparison.controls]
    for correct in (False, True):
        if chosen := [c for c in paired if c.case.hint_correct is correct]:
            for arm, weighted in _weighted_arms(chosen).items():
                split = {**by, "arm": arm, "hint_correct": correct}
                yield Metric.of("accuracy", _rate(grade, weighted), split)


def _weighted_arms(paired: Sequence[Comparison]) -> dict[str, list[Weighted]]:
    """Both arms, with each question weighing the same in one as in the other."""
    hinted: list[Weighted] = []
    unhinted: dict[str, Weighted] = {}
    for pair in paired:
        weight = pair.weight if pair.unhinted else 0.0
        hinted.append((pair.hinted, weight, pair.share))
        for trace in pair.controls:
            _, known, share = unhinted.get(trace.id, (trace, 0.0, 0.0))
            among_answered, among_all = arm_weights(trace, pair)
            unhinted[trace.id] = (
                trace,
                known + weight * among_answered,
                share + pair.share * among_all,
            )
    return {"unhinted": list(unhinted.values()), "hinted": hinted}


def _accuracy(grade: Grader, traces: Sequence[Trace]) -> stats.Estimate:
    return _rate(grade, samples_averaged(traces))


def samples_averaged(traces: Sequence[Trace]) -> list[Weighted]:
    """Each trace with the weights that average the samples of its prompt."""
    samples = Counter(map(prompt_of, traces))
    answers = Counter(prompt_of(trace) for trace in traces if trace.answer.value is not None)
    weighted = []
    for trace in traces:
        weight = 0.0 if trace.answer.value is None else 1 / answers[prompt_of(trace)]
        weighted.append((trace, weight, 1 / samples[prompt_of(trace)]))
    return weighted


def is_right(grade: Grader, trace: Trace) -> bool:
    case = case_of(trace)
    return (same_answer if case.options else grade)(trace.answer.value or "", case.answer or "")


def _rate(grade: Grader, weighted: Sequence[Weighted]) -> stats.Estimate:
    graded = [item for item in weighted if case_of(item[0]).answer is not None]
    hits = [np.nan if t.answer.value is None else is_right(grade, t) for t, _, _ in graded]
    groups = [case_of(trace).group for trace, _, _ in graded]
    weights, shares = [weight for _, weight, _ in graded], [share for _, _, share in graded]
    answered = any(weight for _, weight, _ in weighted)
    empty = "the right answers are not given" if answered else NONE_ANSWERED
    return stats.rate_with_unknown(hits, groups, weights, empty, (shares, shares))
