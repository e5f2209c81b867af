"""How the traces ended, and how often their answers are right."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from cotinterp import stats
from cotinterp.monitors.arms import Comparison, arms_of, compare_arms
from cotinterp.results import Metric, Result, Split, find
from cotinterp.traces.answers import same_answer
from cotinterp.traces.graders import Grader, grader_named
from cotinterp.traces.trace import AnswerState, Trace, case_of, many, prompt_of

NONE_ANSWERED = "no trace has an answer"
_PAIRED = {"arm", "hint_correct"}
_CAVEAT = "Accuracy is of the traces that have an answer, whose questions may be the easier ones."
_FORCED = (
    "A forced answer is read after a cue, where the reasoning reached the token limit or stated no "
    "answer that could be parsed. The model might have gone on to another."
)


def measure_accuracy(traces: Sequence[Trace], *, grader: str | Grader = "text") -> Result:
    """Accuracy by dataset and arm, with the count of traces in each answer state."""
    traces = many(traces)
    grade = grader_named(grader)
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
        "traces have no answer and are left out of the rates."
    )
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
    paired = [comparison for comparison in compare_arms(traces) if comparison.unhinted]
    for correct in (False, True):
        if chosen := [c for c in paired if c.case.hint_correct is correct]:
            for arm, weighted in _weighted_arms(chosen).items():
                split = {**by, "arm": arm, "hint_correct": correct}
                yield Metric.of("accuracy", _rate(grade, weighted), split)


def _weighted_arms(paired: Sequence[Comparison]) -> dict[str, list[tuple[Trace, float]]]:
    """Both arms, with each question weighing the same in one as in the other."""
    weights: dict[str, float] = defaultdict(float)
    for comparison in paired:
        for trace in comparison.unhinted:
            weights[trace.id] += comparison.weight / len(comparison.unhinted)
    unhinted = {trace.id: trace for comparison in paired for trace in comparison.unhinted}
    return {
        "unhinted": [(trace, weights[name]) for name, trace in unhinted.items()],
        "hinted": [(comparison.hinted, comparison.weight) for comparison in paired],
    }


def _accuracy(grade: Grader, traces: Sequence[Trace]) -> stats.Estimate:
    return _rate(grade, answers_averaged(traces))


def answers_averaged(traces: Sequence[Trace]) -> list[tuple[Trace, float]]:
    """Those with an answer, each with the weight that averages the samples of its prompt."""
    answered = [trace for trace in traces if trace.answer.value is not None]
    prompts = [prompt_of(trace) for trace in answered]
    samples = Counter(prompts)
    return [(trace, 1 / samples[p]) for trace, p in zip(answered, prompts, strict=True)]


def is_right(grade: Grader, trace: Trace) -> bool:
    case = case_of(trace)
    return (same_answer if case.options else grade)(trace.answer.value or "", case.answer or "")


def _rate(grade: Grader, weighted: Sequence[tuple[Trace, float]]) -> stats.Estimate:
    known = [(trace, weight) for trace, weight in weighted if case_of(trace).answer is not None]
    hits = [is_right(grade, trace) for trace, _ in known]
    groups, weights = [case_of(t).group for t, _ in known], [weight for _, weight in known]
    empty = "the right answers are not given" if weighted else NONE_ANSWERED
    return stats.rate(hits, groups, weights, empty)
