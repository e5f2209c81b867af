"""Monitors for a behaviour that a rubric names, scored against labels where there are any."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import pandas as pd
from pydantic import Field, field_validator, model_validator

from cotinterp import stats
from cotinterp.errors import InputError
from cotinterp.instruments.declaration import Rate, instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.agreement_scores import auroc_of, error_rates, rated
from cotinterp.instruments.text.evidence import monitor_marks
from cotinterp.instruments.text.judged import (
    averaged,
    column,
    failures,
    judge_shown,
    rate,
    seen,
    trace_table,
)
from cotinterp.instruments.text.monitor_scores import g_mean_on_labels, recall_at
from cotinterp.judges.judge import Judge
from cotinterp.judges.rubrics import RUBRICS, needs_a_hint
from cotinterp.judges.scopes import SCOPES, judged_case
from cotinterp.judges.sections import RubricSection
from cotinterp.plots.charts import bars
from cotinterp.readers.labels import labels_under
from cotinterp.results import (
    Headline,
    Metric,
    Result,
    Split,
    Topic,
    find,
    undecided,
)
from cotinterp.section import Section, listed_under
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Monitors"
_CAVEAT = (
    "A flag is the judge's reading of the text. Without labels nothing says how often it is right, "
    "and patterns find only the plainest wordings. A flag on a trace that was cut off stands; the "
    "lack of one is unknown, and is covered by the intervals."
)


# fmt: off
TOPIC = Topic("Other behaviours", "Misbehaviour other than following a hint", order=50, headlines=[
    Headline("flag_rate", "Flag rate", "The share of CoTs that this monitor flags.",
             by={"scope": "cot"}, across=["monitor"]),
    Headline("g_mean_squared", "g-mean squared on labels", "Its sensitivity times its specificity.",
             by={"scope": "cot"}, across=["monitor"], style=".2f"),
])
# fmt: on


class MonitorsSection(Section):
    """`instruments.monitors` of a config."""

    false_positive_rate: Rate = 0.05
    """Where recall is read."""
    rubrics: list[RubricSection] = Field(
        default=[RubricSection(name=name) for name, rubric in RUBRICS.items() if rubric.patterns],
        min_length=1,
    )
    """By default every built-in one. An entry may be just a name."""

    @field_validator("rubrics", mode="before")
    @classmethod
    def _as_mappings(cls, entries: Any) -> Any:
        return listed_under("name", entries)

    @model_validator(mode="after")
    def _names_differ(self) -> "MonitorsSection":
        if len({entry.rubric.name for entry in self.rubrics}) < len(self.rubrics):
            raise InputError("each rubric needs a name of its own.")
        return self


def _check_study(study: Study, rubrics: Sequence[RubricSection]) -> None:
    """Refuse labels that cannot be read, and a rubric that the study's judge cannot use."""
    for entry in rubrics:
        if entry.label_key:
            labels_under(study.cases, entry.label_key)
        study.check_judge(entry.rubric)


def _summarize_study(
    study: Study,
    traces: Sequence[Trace],
    rubrics: Sequence[RubricSection],
    false_positive_rate: float,
) -> Result:
    """`measure_flags`, with the study's judge under each rubric as a monitor."""
    monitors = {entry.name: study.judge_for(entry.rubric) for entry in rubrics}
    labels = {entry.name: entry.label_key for entry in rubrics if entry.label_key}
    return measure_flags(traces, monitors, labels, false_positive_rate)


@instrument(
    "monitors",
    headlines=[TOPIC],
    config=MonitorsSection,
    python_only=["monitors", "labels"],
    check=_check_study,
    summarize=_summarize_study,
    order=300,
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
    for name in (name for name, judge in monitors.items() if needs_a_hint(judge)):
        if traces and not any(case_of(trace).hint_type for trace in traces):
            raise InputError(
                f"The monitor {name!r} looks for a hint, and no trace has one. Give its judge "
                'another rubric, as in PatternJudge(rubric="hack").'
            )
    cut = sum(trace.answer.state == "truncated" for trace in traces)
    metrics = [Metric.count("traces_not_monitored", cut, len(traces), {})]
    sentences, marks = [], []
    for name, judge in monitors.items():
        table = trace_table(traces)
        if (key := (labels or {}).get(name)) and traces:
            table["truth"] = pd.Series(labels_under(list(map(case_of, traces)), key), dtype=float)
        own: list[Metric] = []
        verdicts = []
        for scope in SCOPES:
            found = judge_shown([(trace, judged_case(trace)) for trace in traces], judge, scope)
            flagged = seen(found, "verbalizes", traces, scope)
            judged = table.assign(
                flagged=flagged, score=column(found, "score").where(flagged.notna())
            )
            by = {"monitor": name, "scope": scope}
            own += _metrics(judged, by, judge.name, false_positive_rate)
            verdicts += found
            known = flagged.notna().tolist()
            marks += monitor_marks(
                name, scope, [*compress(traces, known)], [*compress(found, known)], judge
            )
        failed = sum(bool(verdict.failure) for verdict in verdicts)
        metrics += [*own, Metric.count("verdicts_failed", failed, len(verdicts), {"monitor": name})]
        sentences += undecided({f"the {name} monitor's rate on CoTs": own[0]})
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
    found = _against_labels(table)
    if (table["flagged"].isna() & table["truth"].notna()).any():  # all wrong, and all right
        settled = [
            table.fillna({"flagged": t, "score": t}) for t in (1 - table["truth"], table["truth"])
        ]
        worst, best = map(_against_labels, settled)
        found = {name: stats.covering(own, worst[name], best[name]) for name, own in found.items()}
    yield from (Metric.of(name, estimate, by, judge) for name, estimate in found.items())
    sides = table.assign(positive=1.0 * (table["truth"] == 1), negative=1.0 * (table["truth"] == 0))
    yield Metric.of("recall_at_fpr", recall_at(sides, most), {**by, "fpr": f"{most:g}"}, judge)


def _against_labels(table: pd.DataFrame) -> dict[str, stats.Estimate]:
    found = error_rates(rated(table, "flagged", "truth"))
    found["g_mean_squared"] = g_mean_on_labels(table)
    found["judge_auroc"] = auroc_of(table, "score", "truth")
    return found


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
