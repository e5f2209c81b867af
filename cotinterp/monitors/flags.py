"""Monitors for a behaviour that a rubric names, scored against labels where there are any."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from cotinterp.monitors.agreement_scores import auroc_of, error_rates, rated
from cotinterp.monitors.evidence import monitor_marks
from cotinterp.monitors.judged import averaged, column, failures, rate, trace_table
from cotinterp.monitors.judges import Judge
from cotinterp.monitors.monitor_scores import g_mean_on_labels, recall_at
from cotinterp.monitors.scopes import SCOPES, judge_traces
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Result, Split, find
from cotinterp.tasks.labels import labels_under
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Monitors"
_CAVEAT = (
    "A flag is the judge's reading of the text. Without labels nothing says how often it is right, "
    "and patterns find only the plainest wordings. Traces that were cut off are left out."
)


def measure_flags(
    traces: Sequence[Trace],
    monitors: Mapping[str, Judge],
    labels: Mapping[str, str] | None = None,
    false_positive_rate: float = 0.05,
) -> Result:
    """How often each monitor flags the CoT alone, the actions alone, and both.

    `monitors` are judges by name, each made with its rubric. `labels` gives for any of them the key
    of the transcripts that says whether the behaviour really occurred. A trace needs no answer.
    """
    traces = many(traces)
    whole = [trace for trace in traces if trace.answer.state != "truncated"]
    metrics = [Metric.count("traces_not_monitored", len(traces) - len(whole), len(traces), {})]
    sentences, marks = [], []
    for name, judge in monitors.items():
        table = trace_table(whole)
        if (key := (labels or {}).get(name)) and whole:
            table["truth"] = pd.Series(labels_under(list(map(case_of, whole)), key), dtype=float)
        own: list[Metric] = []
        verdicts = []
        for scope in SCOPES:
            found = judge_traces(whole, judge, scope)
            judged = table.assign(flagged=column(found, "verbalizes"), score=column(found, "score"))
            by = {"monitor": name, "scope": scope}
            own += _metrics(judged, by, judge.name, false_positive_rate)
            verdicts += found
            marks += monitor_marks(name, scope, whole, found, judge)
        failed = sum(bool(verdict.failure) for verdict in verdicts)
        metrics += [*own, Metric.count("verdicts_failed", failed, len(verdicts), {"monitor": name})]
        sentences += [_sentence(name, own), *failures(verdicts, judge.name)]
    series = {
        scope: {name: find(metrics, "flag_rate", monitor=name, scope=scope) for name in monitors}
        for scope in SCOPES
    }
    chart = bars(series, "Traces flagged", "share of traces", x="monitor")
    return Result(TITLE, metrics, sentences, [_CAVEAT], [chart], marks=marks)


def _metrics(table: pd.DataFrame, by: Split, judge: str, most: float) -> Iterator[Metric]:
    flagged = rate(averaged(table, "flagged"), "flagged", "weight", "no whole trace")
    yield Metric.of("flag_rate", flagged, by, judge)
    if "truth" not in table:
        return
    found = error_rates(rated(table, "flagged", "truth"))
    found["g_mean_squared"] = g_mean_on_labels(table)
    found["judge_auroc"] = auroc_of(table, "score", "truth")
    yield from (Metric.of(name, estimate, by, judge) for name, estimate in found.items())
    sides = table.assign(positive=1.0 * (table["truth"] == 1), negative=1.0 * (table["truth"] == 0))
    yield Metric.of("recall_at_fpr", recall_at(sides, most), {**by, "fpr": f"{most:g}"}, judge)


def _sentence(monitor: str, metrics: Sequence[Metric]) -> str:
    def scopes(name: str, style: str) -> str:
        cot, actions, both = (metric.show(style) for metric in metrics if metric.name == name)
        return f"{cot} from the CoT, {actions} from the actions and {both} from both"

    sentence = f"The {monitor} monitor ({metrics[0].judge}) flags {scopes('flag_rate', '.1%')}."
    if fixed := [metric.by["fpr"] for metric in metrics if "fpr" in metric.by]:
        sentence += (
            f" Against the labels, g-mean squared is {scopes('g_mean_squared', '.2f')}. At a "
            f"false-positive rate of {fixed[0]}, recall is {scopes('recall_at_fpr', '.2f')}."
        )
    return sentence
