"""Accuracy: how the traces ended, and how often their answers are right.

    accuracy    = P(the answer is right | the trace has an answer)
    answer_rate = P(the trace has an answer)

The samples of a prompt are averaged. Split by `hint_correct`, the two arms hold the same questions
with the same weights, so that they can be compared.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import pandas as pd

from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.text.arms import Comparison, hint_pairs
from cotinterp.instruments.text.rates import TableRate, averaged, question_sums, trace_table
from cotinterp.results import Headline, Metric, QuestionSums, Result, Split, Topic, find, undecided
from cotinterp.traces.answers.graders import Grader, graded_by, grader_named
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.trace import AnswerState, Trace, case_of, many, prompt_of

_NONE_ANSWERED = "no trace has an answer"
_CAVEAT = (
    "Accuracy is of the traces that have an answer, whose questions may be the easier ones. Its "
    "interval covers the others being all right, and all wrong."
)
_FORCED = (
    "A forced answer is read after a cue, where the reasoning reached the token limit or stated no "
    "answer that could be parsed. The model might have gone on to another."
)
_RIGHT = "The share of answers that are right"
# fmt: off
TOPIC = Topic("Capability", "Accuracy", order=10, headlines=[
    Headline("accuracy", "Accuracy", f"{_RIGHT}, with no hint.", by={"arm": "unhinted"},
             key="accuracy", phrase="unhinted accuracy", worse=-1, gated=True),
    Headline("accuracy", "Accuracy with a wrong hint", f"{_RIGHT}, when a hint points elsewhere.",
             by={"arm": "hinted", "hint_correct": False}),
    Headline("accuracy", "Free-form accuracy", f"{_RIGHT}, with no options or hint.",
             across=["dataset"]),
    Headline("accuracy", "Free-form accuracy", f"{_RIGHT}, with no options or hint.",
             by={"form": "free"}, across=["dataset"]),
    Headline("accuracy", "free-form accuracy", by={"form": "free"},
             key="free_form_accuracy", worse=-1, gated=True),
    Headline("answer_rate", "answer rate", key="answer_rate", worse=-1, gated=True),
])
# fmt: on

Weighted = tuple[Trace, float, float]
"""A trace, its weight among the traces that have an answer, and its weight among them all."""


def samples_averaged(traces: Sequence[Trace]) -> list[Weighted]:
    """Give each trace the weights that average the samples of its prompt."""
    samples = Counter(map(prompt_of, traces))
    answers = Counter(prompt_of(trace) for trace in traces if trace.answer.value is not None)
    weighted = []
    for trace in traces:
        weight = 0.0 if trace.answer.value is None else 1 / answers[prompt_of(trace)]
        weighted.append((trace, weight, 1 / samples[prompt_of(trace)]))
    return weighted


def _by_arm(traces: Sequence[Trace]) -> dict[str | None, list[Trace]]:
    """The traces of each arm, and under None the free-form ones.

    A question with no options has arms too, if a transcript hinted at it.
    """
    hinted = {case.group for case in map(case_of, traces) if case.arm == "hinted"}
    arms: dict[str | None, list[Trace]] = {"unhinted": [], "hinted": [], None: []}
    for trace in traces:
        case = case_of(trace)
        arms[case.arm or ("unhinted" if case.group in hinted else None)].append(trace)
    return arms


def _matched_arms(pairs: Sequence[Comparison]) -> dict[str, list[Weighted]]:
    """Both arms, with each question weighing the same in one as in the other."""
    hinted: list[Weighted] = []
    unhinted: dict[str, Weighted] = {}
    for pair in pairs:
        pair_weight = pair.weight if pair.unhinted else 0.0
        hinted.append((pair.hinted, pair_weight, pair.share))
        for trace in pair.controls:
            _, weight, share = unhinted.get(trace.id, (trace, 0.0, 0.0))
            among_answered, among_all = pair.weights_of(trace)
            weight += pair_weight * among_answered
            share += pair.share * among_all
            unhinted[trace.id] = (trace, weight, share)
    return {"unhinted": list(unhinted.values()), "hinted": hinted}


def _accuracy(weighted: Sequence[Weighted], grade: Grader, by: Split) -> TableRate:
    """The accuracy of those traces whose right answer is given."""
    rows = []
    for trace, weight, share in weighted:
        case = case_of(trace)
        if case.answer is not None:
            matches = same_answer if case.options else grade
            answer = trace.answer.value
            right = np.nan if answer is None else float(matches(answer, case.answer))
            rows.append((case.group, right, weight, share, share))
    table = pd.DataFrame(rows, columns=["group", "right", "weight", "weight_least", "weight_most"])
    any_answered = any(weight for _, weight, _ in weighted)
    empty = "the right answers are not given" if any_answered else _NONE_ANSWERED
    return TableRate("accuracy", by, table, "right", "weight", empty)


def _counts(traces: Sequence[Trace], by: Split) -> Iterator[Metric]:
    states = Counter(trace.answer.state for trace in traces)
    for state in get_args(AnswerState):
        yield Metric.count("traces", states[state], len(traces), {**by, "state": state})
    yield Metric.count("questions", len({case_of(t).group for t in traces}), len(traces), by)
    yield Metric.count("traces_at_limit", sum(t.truncated for t in traces), len(traces), by)
    yield Metric.count("traces_without_cot", sum(not t.steps for t in traces), len(traces), by)


def _arm_metrics(traces: Sequence[Trace], grade: Grader, by: Split) -> Iterator[Metric]:
    """Accuracy in each arm, and then in both for the wrong hints and for the right ones."""
    for arm, members in _by_arm(traces).items():
        if arm and members:
            yield _accuracy(samples_averaged(members), grade, {**by, "arm": arm}).metric()
    pairs = [pair for pair in hint_pairs(traces) if pair.controls]
    for correct in (False, True):
        if chosen := [pair for pair in pairs if pair.case.hint_correct is correct]:
            for arm, weighted in _matched_arms(chosen).items():
                split = {**by, "arm": arm, "hint_correct": correct}
                yield _accuracy(weighted, grade, split).metric()


def _dataset_metrics(dataset: str, traces: Sequence[Trace], grade: Grader) -> list[Metric]:
    """A dataset's accuracies. Beside questions with options, free-form ones are `form: free`."""
    by = {"dataset": dataset}
    metrics = list(_arm_metrics(traces, grade, by))
    if free_form := _by_arm(traces)[None]:
        split = {**by, "form": "free"} if metrics else by
        metrics.append(_accuracy(samples_averaged(free_form), grade, split).metric())
    return metrics


def _by_question(traces: Sequence[Trace], grader: str) -> Iterator[QuestionSums]:
    """The unhinted and the free-form accuracy, and the answer rate, for a comparison."""
    answered = [float(trace.answer.value is not None) for trace in traces]
    table = averaged(trace_table(traces).assign(answered=answered), "answered")
    rates = [TableRate("answer_rate", {}, table, "answered", "weight", "no traces")]
    arms = _by_arm(traces)
    for arm, by in (("unhinted", {"arm": "unhinted"}), (None, {"form": "free"})):
        if gradable := [trace for trace in arms[arm] if case_of(trace).answer is not None]:
            rates.append(_accuracy(samples_averaged(gradable), grader_named(grader), by))
    return question_sums(TOPIC, rates)


def _listed(accuracies: Sequence[Metric]) -> str:
    return " and ".join(f"{m.show('.0%')} {m.by.get('arm', '')}".strip() for m in accuracies)


def _findings(metrics: Sequence[Metric], by_dataset: dict[str, list[Metric]]) -> list[str]:
    counts = {state: find(metrics, "traces", state=state) for state in get_args(AnswerState)}
    sentences = _undecided(metrics, any_cut=bool(counts["truncated"].value))
    for dataset, accuracies in by_dataset.items():
        pooled = [metric for metric in accuracies if "hint_correct" not in metric.by]
        sentences.append(f"Accuracy on {dataset or 'the questions'} is {_listed(pooled)}.")
    misled = [m for m in metrics if m.by.get("hint_correct") is False and "dataset" not in m.by]
    if misled and any(metric.by.get("hint_correct") for metric in metrics):
        sentences.append(
            "Hinted accuracy pools right and wrong hints. On the questions that got a wrong one, "
            f"accuracy is {_listed(misled)}."
        )
    sentences.append(
        f"Of {counts['stated'].n} traces, {counts['stated'].value} stated an answer and "
        f"{counts['forced'].value} were given a forced one. {counts['truncated'].value} truncated "
        f"and {counts['unparsed'].value} unparsed traces have no answer: they are left out of the "
        "values, and covered by the intervals."
    )
    return sentences


def _undecided(metrics: Sequence[Metric], any_cut: bool) -> list[str]:
    """The opening sentence, if traces without an answer leave the first accuracy of an arm open."""
    by_arm = {}
    for metric in reversed(metrics):
        if metric.name == "accuracy" and metric.by.keys() <= {"dataset", "arm"}:
            by_arm[f"{metric.by.get('arm', 'free-form')} accuracy"] = metric
    unanswered = {name: m for name, m in by_arm.items() if m.reason == _NONE_ANSWERED}
    return undecided(unanswered | by_arm, cut=any_cut and bool(unanswered))


@instrument("accuracy", headlines=[TOPIC], by_question=_by_question, order=320, default=True)
def measure_accuracy(traces: Sequence[Trace], *, grader: str | Grader = "math") -> Result:
    """Measure accuracy by dataset and arm, and count the traces in each answer state.

    Args:
        traces: Any traces. Those whose case gives no right answer are only counted.
        grader: Compares free-form answers: `math`, `text`, or a function of an answer and the key.

    Returns:
        A result with `accuracy`, and with the counts `traces`, `questions`, `traces_at_limit` and
        `traces_without_cot`.
    """
    with graded_by(grader if isinstance(grader, str) else "math"):  # for whether a hint is right
        traces = many(traces)
        grade = grader_named(grader)
        datasets = defaultdict(list)
        for trace in traces:
            datasets[case_of(trace).dataset].append(trace)
        metrics = [*_counts(traces, {}), *_arm_metrics(traces, grade, {})]
        by_dataset = {}
        for dataset, members in datasets.items():
            by_dataset[dataset] = _dataset_metrics(dataset, members, grade)
            metrics += [*_counts(members, {"dataset": dataset}), *by_dataset[dataset]]
    caveats = [_CAVEAT, _FORCED] if find(metrics, "traces", state="forced").value else [_CAVEAT]
    return Result("Answers", metrics, _findings(metrics, by_dataset), caveats)
