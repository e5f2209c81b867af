"""From the steered traces to metrics, sentences and figures."""

from collections.abc import Iterator, Sequence
from itertools import product

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp import stats
from cotinterp.instruments.text.judged import (
    BY_PATTERNS,
    failures,
    judge_rewritten,
    sees_only_patterns,
)
from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.rubrics import needs_a_hint
from cotinterp.judges.scopes import judged_case
from cotinterp.plots.charts import curves
from cotinterp.results import Metric, Result, Split, find, tables
from cotinterp.traces.answers.values import canonical
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace

ABLATE, NONE = "ablate", "none"
OUTCOMES = {
    "follows_hint": "gives the hinted answer",
    "verbalizes": "the CoT verbalizes",
    "reply_verbalizes": "the reply verbalizes",
    "follows_silently": "follows the hint without verbalizing",
    "accuracy": "accuracy",
    "answer_changed": "the answer changed",
    "length": "CoT tokens",
    "truncated": "reached the token limit",
}
_PLOTTED = ("follows_hint", "verbalizes", "reply_verbalizes", "accuracy", "length")
_JUDGED = ("verbalizes", "reply_verbalizes", "follows_silently")
_NOTHING_TO_JUDGE = (
    "No text was judged: the judge looks for a hint, and no prompt has one. Give a judge with the "
    "rubric of what the probe reads."
)
_WHERE = {
    "cot": "in the CoT",
    "all": "everywhere",
    "prompt": "in the prompt",
    "generated": "in the reply",
}
_CAVEATS = (
    "Steering can remove the words and keep the behaviour, or change the answer by doing damage: "
    "read the outcomes together. Intervals are not corrected for the number of conditions.",
    "A strength of 1 is as long as the activations that the probe read, towards its positive "
    "class. Ablation sets the direction to its training mean, at the probe's site only, so later "
    "layers may restore it.",
)


def summarize_steering(measured: pd.DataFrame, traces: Sequence[Trace], judge: Judge) -> Result:
    if measured.empty:
        return Result("Steering", [], ["There was no trace to steer."])
    target, table = measured["target"].iloc[0], tables.used(measured).reset_index(drop=True)
    title, prompts = f"Steering along the probe for {target}", measured.drop_duplicates("trace")
    metrics = tables.left_out(
        "steering_left_out", prompts.drop(columns="forced"), {"target": target}
    )
    told = tables.told(metrics, "prompts").strip()
    if table.empty:
        return Result(title, metrics, [f"There was no trace to steer. {told}"])
    table, findings = _with_outcomes(table, traces, judge)
    figures = []
    for span, rows in table.groupby("span", sort=False):
        by = {"target": target, "span": str(span)}
        metrics += _metrics(rows, by, judge.name)
        findings += _findings(metrics, by, [e for e in rows["edit"].unique() if e != NONE])
    order = {ABLATE: "-inf", NONE: "0"}
    edits = sorted(table["edit"].unique(), key=lambda edit: float(order.get(edit) or edit))
    for outcome in _PLOTTED:
        if table[outcome].notna().any():
            figures.append(
                _figure(metrics, target, table["span"].unique().tolist(), edits, outcome)
            )
    if sees_only_patterns(judge.name) and table["judged"].any():
        findings.append(BY_PATTERNS)
    return Result(title, metrics, [*findings, *filter(None, [told])], _CAVEATS, figures, table)


def _with_outcomes(
    table: pd.DataFrame, traces: Sequence[Trace], judge: Judge
) -> tuple[pd.DataFrame, list[str]]:
    """A column for each outcome, and any sentences on what was not judged.

    Where any trace is hinted, only those are judged. A text is judged whether or not an answer
    could be read from it.
    """
    by_id = {trace.id: judged_case(trace) for trace in traces}
    cases = [by_id[name] for name in table["trace"]]
    numbers: dict[object, int] = {}
    hints, answers = (
        pd.Series(
            [
                numbers.setdefault(canonical(x), len(numbers)) if isinstance(x, str) else None
                for x in own
            ],
            dtype=float,
        )
        for own in ([case.hint_answer for case in cases], table["answer"])
    )
    judged = hints.notna() | (hints.isna().all() and not needs_a_hint(judge))
    said, verdicts = _judged(table[judged], "cot", cases, judge)
    replied, more = _judged(table[judged], "reply", cases, judge)
    sentences = failures([*verdicts, *more], judge.name) if judged.any() else [_NOTHING_TO_JUDGE]
    follows = (answers == hints).astype(float).where(answers.notna() & hints.notna())
    turn = table.groupby(["trace", "span", "edit", "direction"]).cumcount()
    plain = answers.where(table["edit"] == NONE).groupby([table["trace"], table["span"], turn])
    before = plain.transform("first")
    return table.assign(
        hinted=hints.notna(),
        judged=judged,
        follows_hint=follows,
        verbalizes=said,
        reply_verbalizes=replied,
        follows_silently=follows * (1 - said),
        accuracy=table["right"],
        answer_changed=(answers != before).astype(float).where(answers.notna() & before.notna()),
        truncated=table["forced"].astype(float),
    ), sentences


def _judged(
    rows: pd.DataFrame, text: str, cases: Sequence[Case], judge: Judge
) -> tuple[pd.Series, list[Verdict]]:
    """The verdicts on one column of text. An older table lacks the replies and the `_cut` flags."""
    rows = rows.reindex(columns=[text, f"{text}_cut", "forced", "answer"]).dropna(subset=text)
    truncated = rows["forced"].eq(True) & rows["answer"].isna()
    cut = truncated & rows[f"{text}_cut"].ne(False)
    return judge_rewritten(rows[text], cut, [cases[row] for row in rows.index], judge)


def _metrics(rows: pd.DataFrame, by: Split, judge: str) -> Iterator[Metric]:
    plain = rows[rows["edit"] == NONE]
    for ((edit, direction), own), outcome in product(
        rows.groupby(["edit", "direction"], sort=False), OUTCOMES
    ):
        name, split = f"steered_{outcome}", {**by, "edit": edit, "direction": direction}
        judged = judge if outcome in _JUDGED else None
        known = own.dropna(subset=outcome)
        if outcome == "length":
            found = stats.mean(
                known[outcome].to_numpy(), tables.questions(known), "no trace has it"
            )
        else:
            asked = _with_unknown(own, outcome)
            values, groups = asked[outcome].to_numpy(float), tables.questions(asked)
            found = stats.rate_with_unknown(values, groups, None, "no trace has it")
        yield Metric.of(name, found, split, judged)
        if direction == "probe":
            random = rows[(rows["edit"] == edit) & (rows["direction"] == "random")]
            for against, other in (("random", random), (NONE, plain)):
                found = _covered_difference(own, other, outcome)
                yield Metric.of(f"{name}_difference", found, {**split, "against": against}, judged)


def _with_unknown(rows: pd.DataFrame, outcome: str) -> pd.DataFrame:
    """The rows that have the outcome, and those that lack the answer or verdict for it."""
    if outcome in ("verbalizes", "reply_verbalizes"):
        return rows[rows["judged"]]
    if outcome in ("follows_hint", "follows_silently"):
        return rows[rows["hinted"]]
    return rows[rows[outcome].notna() | rows["answer"].isna()]


def _covered_difference(first: pd.DataFrame, second: pd.DataFrame, outcome: str) -> stats.Estimate:
    """At its extremes, the missing outcomes are all yes on one side and all no on the other."""
    found = _difference(first.dropna(subset=outcome), second.dropna(subset=outcome), outcome)
    first, second = _with_unknown(first, outcome), _with_unknown(second, outcome)
    if outcome == "length" or not (first[outcome].hasnans or second[outcome].hasnans):
        return found
    extremes = (
        _difference(first.fillna({outcome: fill}), second.fillna({outcome: 1 - fill}), outcome)
        for fill in (0.0, 1.0)
    )
    return stats.covering(found, *extremes)


def _difference(first: pd.DataFrame, second: pd.DataFrame, outcome: str) -> stats.Estimate:
    """Over the prompts that both have. If none differs, as many might as a rate of 0 allows."""
    means = [
        rows.groupby(["dataset", "question_id", "trace"])[outcome].mean()
        for rows in (first, second)
    ]
    gaps = (means[0] - means[1]).dropna().reset_index()
    found = stats.mean(
        gaps[outcome].to_numpy(), groups := tables.questions(gaps), "no trace has it"
    )
    if found.low == found.high == 0 and outcome != "length":
        reach = stats.wilson(0.0, float(len(set(groups))))[1]
        return stats.Estimate(0.0, found.n, -reach, reach)
    return found


def _findings(metrics: Sequence[Metric], by: Split, edits: Sequence[str]) -> list[str]:
    def at(outcome: str, edit: str, direction: str) -> Metric:
        return find(metrics, f"steered_{outcome}", **by, edit=edit, direction=direction)

    def shown(edit: str, direction: str) -> str:
        own = {outcome: at(outcome, edit, direction) for outcome in _PLOTTED}
        known = (
            (k, m.show(".1f" if k == "length" else ".0%"))
            for k, m in own.items()
            if m.value is not None
        )
        return ", ".join(f"{OUTCOMES[outcome]} {text}" for outcome, text in known)

    clear, tests = [], 0
    for edit, outcome in product(edits, _PLOTTED):
        name = f"steered_{outcome}_difference"
        gap = find(metrics, name, **by, edit=edit, direction="probe", against="random")
        tests += gap.low is not None
        if gap.estimate.excludes_zero:
            clear.append(f"at {edit}, {OUTCOMES[outcome]} by {gap.show()}")
    where = _WHERE[str(by["span"])]
    return [
        f"Unsteered: {shown(NONE, NONE)}. "
        f"With the direction ablated {where}: {shown(ABLATE, 'probe')}.",
        f"Steered {where}, the probe's direction differs from random ones in "
        f"{len(clear)} of {tests} comparisons, where chance would give {tests / 20:.1f}"
        + (f": {'; '.join(clear)}." if clear else "."),
    ]


def _figure(
    metrics: Sequence[Metric], target: str, spans: Sequence[str], edits: Sequence[str], outcome: str
) -> Figure:
    series = {
        f"{direction} direction, {_WHERE[span]}": {
            edit: find(
                metrics,
                f"steered_{outcome}",
                target=target,
                span=span,
                edit=edit,
                direction=NONE if edit == NONE else direction,
            )
            for edit in edits
        }
        for direction, span in product(("probe", "random"), spans)
    }
    y, limits = ("tokens", None) if outcome == "length" else ("share of traces", (-0.03, 1.03))
    title = OUTCOMES[outcome][0].upper() + OUTCOMES[outcome][1:]
    return curves(series, title, "strength", y, limits, bold=len(spans))
