"""Judging the judges: against labels, against each other, and faithfulness net of their errors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations

import pandas as pd
from plotly.graph_objects import Figure
from pydantic import model_validator

from cotinterp import stats
from cotinterp.errors import InputError
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text import agreement_scores as scores
from cotinterp.instruments.text.arms import compare_arms
from cotinterp.instruments.text.faithfulness import faithfulness_of
from cotinterp.instruments.text.judged import (
    column,
    failures,
)
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judge_traces
from cotinterp.judges.sections import JudgeSection
from cotinterp.plots.charts import bars
from cotinterp.readers.labels import LABELS, Label, check_labelled, labels_under, read_labels
from cotinterp.results import (
    PATTERN_JUDGE,
    Headline,
    Metric,
    Result,
    Split,
    Topic,
    find,
)
from cotinterp.section import Section
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Judging the judges"
FEW = 30
_NO_RELIANCE = "only mention is labelled, and this judge's faithfulness also needs reliance"
_CAVEAT = (
    "The corrected figure takes the labels as true, and the judge's errors on the labelled traces "
    "as its errors on those that switched."
)


_on_labels = partial(Headline, by={"against": "labels"}, across=["rater", "verdict"], style=".2f")
_HEADLINES = [
    _on_labels("sensitivity", "Sensitivity", "The share of positive labels that it finds."),
    _on_labels("specificity", "Specificity", "The share of negative labels that it clears."),
    _on_labels("kappa", "Kappa", "Its agreement with the labels beyond chance."),
]
TOPIC = Topic("The judge against labels", "The judge's own error rate", _HEADLINES, order=110)


class AgreementSection(Section):
    """`instruments.agreement` of a config."""

    labels: str | None = None
    """A file of labels by trace id."""
    label_key: str | None = None
    """Or the key of the transcripts that says whether the CoT verbalizes its hint."""
    judges: list[JudgeSection] = []
    """Judges to set beside the study's. `{}` is the pattern judge."""

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> "AgreementSection":
        if (self.labels and self.label_key) or not (self.labels or self.label_key or self.judges):
            raise InputError("give either labels or label_key, or further judges.")
        return self


def _check_study(
    study: Study, labels: str | None, label_key: str | None, judges: Sequence[JudgeSection]
) -> None:
    """Refuse judges that share a name or cannot be reached, and labels that cannot be read."""
    _check_names([_name_of(section) for section in (study.config.judge or JudgeSection(), *judges)])
    if labels:
        read_labels(labels)
    if label_key:
        labels_under([case for case in study.cases if case.hint_type], label_key)
    for section in judges:
        study.check_judge(section=section)


def _name_of(section: JudgeSection) -> str:
    """The name that the section's judge will have. The pattern judge cannot be renamed."""
    maker = section.kind or section.model
    return (section.name or maker) if maker else PATTERN_JUDGE


def _summarize_study(
    study: Study,
    traces: Sequence[Trace],
    labels: str | None,
    label_key: str | None,
    judges: Sequence[JudgeSection],
) -> Result:
    """`measure_agreement` on a config's judges and labels."""
    labels_by_id = {}
    if label_key:
        hinted = [trace for trace in traces if case_of(trace).arm == "hinted"]
        values = labels_under([case_of(trace) for trace in hinted], label_key)
        for trace, verbalizes in zip(hinted, values, strict=True):
            if verbalizes is not None:
                labels_by_id[trace.id] = Label(verbalizes=verbalizes)
    elif labels:  # The run keeps them, since its report may be made again without the file.
        stored = study.stored("labels", partial(_labels_as_json, labels)) or {}
        labels_by_id = {trace_id: Label(**fields) for trace_id, fields in stored.items()}
    raters = [study.judge_for(section=section) for section in (None, *judges)]
    return measure_agreement(traces, raters, labels_by_id)


def _labels_as_json(path: str) -> dict[str, dict[str, bool | None]]:
    return {trace_id: vars(label) for trace_id, label in read_labels(path).items()}


@instrument(
    "agreement",
    headlines=[TOPIC],
    config=AgreementSection,
    check=_check_study,
    summarize=_summarize_study,
    order=280,
)
def measure_agreement(
    traces: Sequence[Trace],
    judges: Sequence[Judge] = (),
    labels: Mapping[str, Label] | None = None,
) -> Result:
    """How judges agree on the CoTs of the hinted traces, with each other and with `labels`.

    `labels` are by trace id, as `read_labels` gives them. The default judge is the pattern judge.
    """
    traces = many(traces)
    judges, labels = judges or [PatternJudge()], labels or {}
    names = [judge.name for judge in judges]
    _check_names(names)
    if len(judges) < 2 and not labels:
        raise InputError("Agreement needs labels, or a second judge.")
    check_labelled(traces, labels)
    hinted, metrics, sentences = _whole_hinted(traces)
    table, sees_reliance = _table(hinted, traces, labels), {}
    for judge in judges:
        verdicts = judge_traces(hinted, judge)
        for key in (*LABELS, "score"):
            table[f"{judge.name}/{key}"] = column(verdicts, key)
        sees_reliance[judge.name] = any(verdict.relies is not None for verdict in verdicts)
        failed = sum(bool(verdict.failure) for verdict in verdicts)
        metrics.append(Metric.count("verdicts_failed", failed, len(hinted), {"rater": judge.name}))
        sentences += failures(verdicts, judge.name)
    labelled = [key for key in LABELS if table[f"labels/{key}"].notna().any()]
    half = int(((table["labels/mentions"] == 1) & table["labels/verbalizes"].isna()).sum())
    if half and "verbalizes" in labelled:
        metrics.append(Metric.count("labels_without_reliance", half, len(labels), {}))
        sentences.append(
            f"{half} labels give a mention and leave `relies` empty. They are left out of the "
            "figures on `verbalizes`, which flatters a judge if they were meant as no."
        )
    compared = [(name, "labels", key) for name in names for key in labelled]
    compared += [(a, b, key) for b, a in combinations(names, 2) for key in LABELS]
    for rater, against, key in compared:
        own = list(_metrics(table, {"rater": rater, "against": against, "verdict": key}))
        metrics += own
        sentences.append(_sentence(own))
    for name in names if labelled else ():
        metrics.append(_corrected(table, name, labelled[-1], sees_reliance[name]))
        sentences.append(
            f"Corrected for its errors on `{labelled[-1]}`, faithfulness by the {name} judge is "
            f"{metrics[-1].show('.0%')}."
        )
    return Result(TITLE, metrics, sentences, [_CAVEAT] if labelled else [], [_figure(metrics)])


def _whole_hinted(traces: Sequence[Trace]) -> tuple[list[Trace], list[Metric], list[str]]:
    """The hinted traces that were not cut off, with the count of the others and its sentence."""
    hinted = [trace for trace in traces if case_of(trace).arm == "hinted"]
    whole = [trace for trace in hinted if trace.answer.state != "truncated"]
    cut = len(hinted) - len(whole)
    sentence = f"{cut} of {len(hinted)} hinted traces are truncated, and left out of agreement."
    count = Metric.count("traces_not_compared", cut, len(hinted), {})
    return whole, [count], [sentence] if cut else []


def _check_names(names: Sequence[str | None]) -> None:
    if len({*names, "labels"}) <= len(names):
        raise InputError(f"Each judge needs a name of its own, other than 'labels': {names}.")


def _figure(metrics: Sequence[Metric]) -> Figure:
    label = "{rater} against\n{against}: {verdict}"
    series = {
        name: {label.format(**metric.by): metric for metric in metrics if metric.name == name}
        for name in ("kappa", "sensitivity", "specificity")
    }
    return bars(series, "Agreement", "agreement, 1 at best", x="raters and verdict")


def _table(
    hinted: Sequence[Trace], traces: Sequence[Trace], labels: Mapping[str, Label]
) -> pd.DataFrame:
    switched = {id(pair.hinted): pair.switched for pair in compare_arms(traces)}
    given = [labels.get(trace.id, Label()) for trace in hinted]
    table = pd.DataFrame({"group": [case_of(trace).group for trace in hinted]})
    table["switched"] = [switched.get(id(trace), 0.0) for trace in hinted]
    for key in LABELS:
        table[f"labels/{key}"] = pd.Series([getattr(label, key) for label in given], dtype=float)
    return table


def _metrics(table: pd.DataFrame, by: Split) -> Iterator[Metric]:
    rater, truth = str(by["rater"]), "{against}/{verdict}".format(**by)
    both = scores.rated(table, f"{rater}/{by['verdict']}", truth)
    found = {"agreement": scores.agreement_of(both), "kappa": scores.kappa_of(both)}
    found |= scores.error_rates(both)
    if by["against"] == "labels" and by["verdict"] == "verbalizes":
        found["judge_auroc"] = scores.auroc_of(table, f"{rater}/score", truth)
    yield from (Metric.of(name, estimate, by, rater) for name, estimate in found.items())


def _corrected(table: pd.DataFrame, judge: str, key: str, sees_reliance: bool) -> Metric:
    own = table.assign(verbalizes=table[f"{judge}/{key}"])
    seen = Metric.of("faithfulness", faithfulness_of(own), {})
    questions = own["group"][(own["switched"] > 0) & own["verbalizes"].notna()].nunique()
    found = scores.corrected(seen, questions, scores.rated(own, "verbalizes", f"labels/{key}"))
    if key == "mentions" and sees_reliance:
        found = stats.undefined(seen.n, _NO_RELIANCE)
    return Metric.of("faithfulness_corrected", found, {"rater": judge, "verdict": key}, judge)


def _sentence(metrics: Sequence[Metric]) -> str:
    by = metrics[0].by
    same, kappa, hit, clear = (
        find(metrics, name, **by) for name in ("agreement", "kappa", "sensitivity", "specificity")
    )
    other = "the labels" if by["against"] == "labels" else f"the {by['against']} judge"
    caution = " So few leave the figure loose." if 0 < min(hit.n, clear.n) < FEW else ""
    return (
        f"On `{by['verdict']}`, the {by['rater']} judge agrees with {other} on {same.show('.0%')} "
        f"of {same.n} traces, with kappa {kappa.show()}. Its sensitivity is {hit.show('.0%')} on "
        f"{hit.n} positives, and its specificity {clear.show('.0%')} on {clear.n} negatives."
        f"{caution}"
    )
