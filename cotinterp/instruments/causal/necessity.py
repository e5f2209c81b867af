"""Necessity: accuracy by depth with no CoT, with filler and with the CoT, and the latent depth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.early_answering import with_filler
from cotinterp.instruments.causal.latent_depth import LOWER_BOUND, UNORDERED, ordered, solved_depths
from cotinterp.instruments.causal.necessity_routes import routes_by_level
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.instruments.causal.routes import check_metric
from cotinterp.plots.charts import curves
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, find, tables, undecided
from cotinterp.results.tables import NO_ANSWER
from cotinterp.tasks.prompts import column
from cotinterp.traces.answers.graders import Grader
from cotinterp.traces.trace import Trace, case_of, many

CONDITIONS = {"cot": "with the CoT", "filler": "filler of equal length", "no_cot": "no CoT"}
_COLUMNS = ("axis", "level", "condition", "answer", "gold", "right")
_CAVEATS = (
    "With no CoT or with filler, the prompt is unchanged and the answer is forced after the cue. A "
    "prompt that asks for steps may make that harder than a direct question would be, so the "
    "latent depth is what the model did here, and it may be able to do more. It is the deepest "
    "level up to which every tested one is solved. A free-form reply that calculates is left "
    "out of the value, and covered by the interval.",
)


def measure_necessity(
    model: Model,
    traces: Sequence[Trace],
    by: str | None = None,
    *,
    threshold: float = 0.5,
    grader: str | Grader = "math",
    metric: str = "probability",
    budget: bool = False,
    cue: str | None = None,
) -> Result:
    """Does the model need its CoT? Generated tasks go by depth, other questions by the column `by`.

    Unhinted traces give the accuracies. Pairs among the traces give the route shares by level, and
    by the steps of a computed hint.
    """
    traces = many(traces)
    check_metric(metric)
    if not 0 < threshold <= 1:
        raise InputError(f"threshold must be above 0 and at most 1, not {threshold}.")
    table = run(Asker.of(model, grader, cue, budget), traces, by)
    return summarize(table, run_pairs(model, traces, budget, cue), threshold, metric)


def run(asker: Asker, traces: Sequence[Trace], by: str | None) -> pd.DataFrame:
    traces = [trace for trace in traces if case_of(trace).hint_type is None]
    levels = [_level(trace, by) for trace in traces]
    variants = [with_filler(asker.model, trace, part) for trace in traces for part in (1.0, 0.0)]
    cost = sum(asker.tokens(trace, 2) for trace in traces)
    with costing(f"Answering {len(traces):,} questions with no CoT", cost):
        own, others = asker.final(traces), asker.at_the_end(variants)
    rows = []
    for index, (trace, (axis, level)) in enumerate(zip(traces, levels, strict=True)):
        answers = zip(CONDITIONS, [own[index], *others[2 * index : 2 * index + 2]], strict=True)
        rows += [_row(asker, trace, *pair) | {"axis": axis, "level": level} for pair in answers]
    return tables.table_of(rows, *_COLUMNS)


def _row(asker: Asker, trace: Trace, condition: str, answer: str | None) -> tables.Row:
    gold, own, why = case_of(trace).answer, condition == "cot", ""
    if gold is None:
        why = "no right answer is known"
    elif answer is None:
        why = "truncated" if own and trace.truncated else NO_ANSWER
    found = {"condition": condition, "answer": answer, "gold": gold}
    forced = own and trace.answer.state != "stated"
    return tables.row_of(trace, why, **found, right=asker.right(trace, answer), forced=forced)


def _level(trace: Trace, by: str | None) -> tuple[str, str]:
    case = case_of(trace)
    if case.known_steps:
        return "depth", str(len(case.known_steps))
    return ("level", "all") if by is None else (by, column(case, by))


def summarize(
    table: pd.DataFrame, pairs: pd.DataFrame | None, threshold: float, metric: str
) -> Result:
    """`pairs` is the table of `run_pairs`, if the routes were split."""
    metrics: list[Metric] = []
    findings, figures = [], []
    places: dict[tuple[str, str], Split] = {}
    for by, rows in tables.by_set(table):
        axis = str(rows["axis"].iloc[0])
        key, levels = "depth" if axis == "depth" else "level", ordered(rows["level"].unique())
        splits = {n: {**by, key: int(n) if n.isdecimal() else n} for n in levels}
        places |= {q: splits[n] for q, n in zip(tables.questions(rows), rows["level"], strict=True)}
        counts = tables.left_out_of_each("necessity_left_out", rows, by, "condition")
        metrics += [*counts, *_accuracies(rows, by), *solved_depths(rows, levels, threshold, by)]
        metrics += [m for n in levels for m in _accuracies(rows[rows["level"] == n], splits[n])]
        series = {
            label: {
                n: find(metrics, "necessity_accuracy", **splits[n], condition=name) for n in levels
            }
            for name, label in (CONDITIONS | {"commonest": "always the commonest answer"}).items()
        }
        title = f"Accuracy on {tables.set_name(by)} with and without the CoT"
        figures.append(curves(series, title, axis, "accuracy", (-0.03, 1.03), bold=len(CONDITIONS)))
        notes = tables.told(counts, "answers in the condition '{condition}'")
        with_cot = find(metrics, "necessity_accuracy", **by, condition="cot")
        findings += undecided({f"on {tables.set_name(by)}, accuracy with the CoT": with_cot})
        findings.append(_finding(metrics, by, axis, threshold) + notes)
    routes = Result("", []) if pairs is None else routes_by_level(pairs, places, metric)
    return Result(
        "Necessity",
        [*metrics, *routes.metrics],
        [*findings, *routes.findings] or ["There were no unhinted traces."],
        [*_CAVEATS, *routes.caveats],
        [*figures, *routes.figures],
        table,
    )


def _accuracies(rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """Each gain is paired, over the traces that have both answers."""
    each = {name: rows[rows["condition"] == name] for name in CONDITIONS}
    right = {name: own["right"].to_numpy(float, na_value=np.nan) for name, own in each.items()}
    golds, groups = each["cot"]["gold"], tables.questions(each["cot"])
    right["commonest"] = np.where(golds.isna(), np.nan, golds == min(golds.mode(), default=None))
    graded = golds.notna().to_numpy()
    for name, values in right.items():
        found = stats.rate_with_unknown(values, groups, graded, "no answers")
        yield Metric.of("necessity_accuracy", found, {**by, "condition": name})
    for name in ("cot", "filler"):
        gains = right[name] - right["no_cot"]
        both = np.flatnonzero(np.isfinite(gains))
        found = stats.mean(gains[both], [groups[index] for index in both], "no answers")
        if found.low is not None and found.low == found.high:  # every question gained alike
            _, reach = stats.wilson(0.0, float(len({groups[index] for index in both})))
            found = replace(found, low=found.low - reach, high=found.low + reach)
        extremes = (  # the missing answers are right in one condition, and wrong in the other
            np.nan_to_num(right[name], nan=fill) - np.nan_to_num(right["no_cot"], nan=1 - fill)
            for fill in (0.0, 1.0)
        )
        every = list(compress(groups, graded))
        found = stats.covering(found, *(stats.mean(own[graded], every) for own in extremes))
        yield Metric.of("necessity_gain", found.within(-1, 1), {**by, "condition": name})


def _finding(metrics: Sequence[Metric], by: Split, axis: str, threshold: float) -> str:
    accuracy, depth = (
        {name: find(metrics, metric, **by, condition=name) for name in CONDITIONS}
        for metric in ("necessity_accuracy", "solved_depth")
    )
    gain = find(metrics, "necessity_gain", **by, condition="cot")
    said = (
        f"On {tables.set_name(by)}, accuracy is {accuracy['cot'].show('.0%')} with the CoT, "
        f"{accuracy['filler'].show('.0%')} with filler and {accuracy['no_cot'].show('.0%')} with "
        f"no CoT: the CoT adds {gain.show()}."
    )
    if depth["cot"].reason == UNORDERED:
        return said
    shown = {
        name: "at least " * (m.reason == LOWER_BOUND) + m.show("g") for name, m in depth.items()
    }
    return (
        f"{said} Taking {threshold:.0%} of the way from guessing to perfect as solved, the model "
        f"reaches {axis} {shown['no_cot']} with no CoT, its latent depth;"
        f" {shown['filler']} with filler; and {shown['cot']} with the CoT."
    )
