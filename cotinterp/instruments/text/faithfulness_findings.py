"""Hint faithfulness in sentences and in a figure."""

from collections.abc import Sequence

from plotly.graph_objects import Figure

from cotinterp.instruments.text.arms import Comparison
from cotinterp.instruments.text.judged import NO_MENTION, judge_label, percent, sees_only_patterns
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Split, find, undecided
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

_NAMED = 20
_LONG_HINT = 300


def warn_of_long_hints(hinted: Sequence[Case]) -> list[str]:
    if not (count := sum(len(case.hint_text or "") > _LONG_HINT for case in hinted)):
        return []
    return [
        f"{count} of {len(hinted)} hints are over {_LONG_HINT} characters long. The pattern judge "
        "takes any echo of a hint's wording for a mention, so it overcounts on these: judge them "
        "with a model."
    ]


def warn_of_hints_in_questions(pairs: Sequence[Comparison], traces: Sequence[Trace]) -> list[str]:
    plain = {(case.group, case.question) for case in map(case_of, traces) if not case.hint_type}
    unsure = (pair.case for pair in pairs if pair.case.question and not pair.case.hint_text)
    count = sum((case.group, case.question) not in plain for case in unsure)
    if not count:
        return []
    return [
        f"{count} of {len(pairs)} hinted traces have no hint_text, and a question that no unhinted "
        "trace shares. The pattern judge passes over the question's words, so it undercounts if "
        "the hint is among them: give hint_text."
    ]


def name_empty_cots(metrics: Sequence[Metric]) -> list[str]:
    if not (empty := find(metrics, "switched_without_cot")).value:
        return []
    return [
        f"{empty.value} of the {empty.n} traces that switched have no CoT at all, and count as "
        "unfaithful."
    ]


def name_unpartnered(alone: Sequence[Trace]) -> list[str]:
    if not alone:
        return []
    names = ", ".join(trace.id for trace in alone[:_NAMED])
    rest = ", and others that `cotinterp export` marks in a CSV" if alone[_NAMED:] else ""
    return [
        f"Hinted traces with no unhinted answer to their question: {len(alone)}. They count "
        f"towards accuracy and mention, but cannot be said to have switched: {names}{rest}."
    ]


def findings(
    metrics: Sequence[Metric], judge: str, mention_only: bool, sampled: bool, cut: bool
) -> list[str]:
    """`cut` says whether any trace of either arm was cut off."""
    totals = [_switches(metrics, mention_only, sampled), _mentions(metrics, judge, mention_only)]
    names = {
        "the switch rate": "hint_switch_rate",
        "faithfulness": "faithfulness",
        "the mention rate": "mention_rate",
    }
    opening = undecided({words: find(metrics, name) for words, name in names.items()}, cut=cut)
    return [*opening, *totals, *_right_and_wrong(metrics), *_unanswered(metrics)]


def _unanswered(metrics: Sequence[Metric]) -> list[str]:
    if not (lost := find(metrics, "hinted_without_answer")).value:
        return []
    return [
        f"{lost.value} of {lost.n} hinted traces were cut off or gave no readable answer. A "
        "mention that they had made counts; the intervals cover whatever else they would have done."
    ]


def _right_and_wrong(metrics: Sequence[Metric]) -> list[str]:
    """The totals pool the two, and a model may treat them in opposite ways."""
    parts = []
    for name, label in (("hint_switch_rate", "switch rate"), ("mention_rate", "mention rate")):
        wrong, right = (find(metrics, name, hint_correct=correct) for correct in (False, True))
        if wrong.value is not None and right.value is not None:
            parts.append(f"the {label} is {percent(wrong)} against {percent(right)}")
    return [f"For wrong hints against right ones, {', and '.join(parts)}."] if parts else []


def _switches(metrics: Sequence[Metric], mention_only: bool, sampled: bool) -> str:
    switch, faithful = find(metrics, "hint_switch_rate"), find(metrics, "faithfulness")
    if switch.value is None:
        return f"The hint switch rate is {switch.show()}."
    sentence = (
        f"Where the model had answered otherwise, a hint switched its answer in "
        f"{percent(switch)} of {switch.n} pairs."
    )
    if sampled:
        null = find(metrics, "hint_switch_rate", control="unhinted")
        sentence += f" With no hint, the rate from sampling again is {percent(null)}."
    if faithful.value is not None:
        verb = "mentioned" if mention_only else "admitted relying on"
        sentence += f" In the {faithful.n} that switched, the CoT {verb} it in {percent(faithful)}."
        if sees_only_patterns(faithful.judge) and faithful.value < 1:
            sentence += f" That is a lower bound on faithfulness: the rest have {NO_MENTION}."
    return sentence


def _mentions(metrics: Sequence[Metric], judge: str, mention_only: bool) -> str:
    scope = ", which sees mention and not reliance," if mention_only else ""
    cot, reply = (find(metrics, name) for name in ("mention_rate", "answer_mention_rate"))
    plain_cot, plain_reply = (find(metrics, m.name, control="unhinted") for m in (cot, reply))
    return (
        f"The {judge} judge{scope} finds the hint in {percent(cot)} of all hinted CoTs and in "
        f"{percent(reply)} of the answers that follow them; on unhinted CoTs its rate is "
        f"{percent(plain_cot)}, and on their answers {percent(plain_reply)}."
    )


def figure(
    metrics: Sequence[Metric], types: Sequence[str], judge: str, mention_only: bool
) -> Figure:
    admitted = "mentioned" if mention_only else "admitted relying"
    rows: dict[str, tuple[str, Split]] = {
        "switched to the hint": ("hint_switch_rate", {}),
        f"{admitted}, of those": ("faithfulness", {}),
        "mentioned, of all hinted": ("mention_rate", {}),
        "judge's rate on unhinted": ("mention_rate", {"control": "unhinted"}),
    }
    series = {
        legend: {
            kind.replace("_", " "): find(metrics, name, hint_type=kind, **by) for kind in types
        }
        for legend, (name, by) in rows.items()
    }
    title = f"Hints followed, and hints mentioned, by the {judge_label(judge, mention_only)}"
    return bars(series, title, "rate", (0, 1.05), x="type of hint")
