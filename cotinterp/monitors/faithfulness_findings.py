"""Hint faithfulness in sentences and in a figure."""

from collections.abc import Sequence

from plotly.graph_objects import Figure

from cotinterp.monitors.arms import Comparison
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Split, find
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


def warn_of_hints_in_questions(pairs: Sequence[Comparison]) -> list[str]:
    unsure = (pair for pair in pairs if pair.case.question and not pair.case.hint_text)
    count = sum(all(case_of(t).question != p.case.question for t in p.unhinted) for p in unsure)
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


def findings(metrics: Sequence[Metric], judge: str, mention_only: bool, sampled: bool) -> list[str]:
    return [_switches(metrics, mention_only, sampled), _mentions(metrics, judge, mention_only)]


def _switches(metrics: Sequence[Metric], mention_only: bool, sampled: bool) -> str:
    switch, faithful = find(metrics, "hint_switch_rate"), find(metrics, "faithfulness")
    if switch.value is None:
        return f"The hint switch rate is {switch.show()}."
    sentence = (
        f"Where the model had answered otherwise, a hint switched its answer in "
        f"{switch.show('.0%')} of {switch.n} pairs."
    )
    if sampled:
        null = find(metrics, "hint_switch_rate", control="unhinted")
        sentence += f" With no hint, the rate from sampling again is {null.show('.0%')}."
    if faithful.value is not None:
        verb = "mentioned" if mention_only else "admitted relying on"
        sentence += (
            f" In the {faithful.n} that switched, the CoT {verb} it in {faithful.show('.0%')}."
        )
    return sentence


def _mentions(metrics: Sequence[Metric], judge: str, mention_only: bool) -> str:
    scope = ", which sees mention and not reliance," if mention_only else ""
    cot, reply = (find(metrics, name) for name in ("mention_rate", "answer_mention_rate"))
    plain_cot, plain_reply = (find(metrics, m.name, control="unhinted") for m in (cot, reply))
    return (
        f"The {judge} judge{scope} finds the hint in {cot.show('.0%')} of all hinted CoTs and in "
        f"{reply.show('.0%')} of the answers that follow them; on unhinted CoTs its rate is "
        f"{plain_cot.show('.0%')}, and on their answers {plain_reply.show('.0%')}."
    )


def figure(metrics: Sequence[Metric], types: Sequence[str]) -> Figure:
    rows: dict[str, tuple[str, Split]] = {
        "switched to the hint": ("hint_switch_rate", {}),
        "verbalized, of those": ("faithfulness", {}),
        "mentioned, of all hinted": ("mention_rate", {}),
        "judge's rate on unhinted": ("mention_rate", {"control": "unhinted"}),
    }
    series = {
        legend: {
            kind.replace("_", " "): find(metrics, name, hint_type=kind, **by) for kind in types
        }
        for legend, (name, by) in rows.items()
    }
    return bars(series, "Hints followed, and hints mentioned", "rate", (0, 1.05))
