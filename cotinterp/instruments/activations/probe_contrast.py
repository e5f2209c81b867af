"""A saved probe against any judge, such as a hack against its admission."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.instruments.activations import contrast_findings as contrasted
from cotinterp.instruments.activations.contrast import Contrast, text_columns
from cotinterp.instruments.activations.intent_findings import CONTRASTS
from cotinterp.instruments.activations.marks import saved_marks
from cotinterp.instruments.activations.reliance import reliance_of
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.evidence import evidence
from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.rubrics import needs_a_hint
from cotinterp.judges.scopes import judge_traces
from cotinterp.judges.sections import RubricSection
from cotinterp.probes.examples import truth_of
from cotinterp.probes.origin import Maker, Origin, Source, traces_and_maker
from cotinterp.probes.positions import (
    BEFORE_ACT,
    OWN_SPAN,
    Position,
    steps_before_act,
    token_after,
)
from cotinterp.probes.probe import Probe, load_probe
from cotinterp.probes.target import Target
from cotinterp.probes.timeline import live_span
from cotinterp.readers.probe_labels import LabelTable, labels_by_key, read_probe_labels
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.section import Section
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

SEEN = "the probe was trained on their question"
NO_HINT = "the judge looks for a hint, and the trace has none"
_NUMBERS = ("rate", "score", "flagged", "committed", "committed_at", "reads_act")


class SavedProbeSection(Section):
    """The keys of an instrument that sets a saved probe beside a judge."""

    probe: str
    """A saved probe's file."""
    rubric: RubricSection | None = None
    """What the judge looks for. By default, a verbalized hint."""


def load_probe_for(model: Model, path: str) -> Probe:
    """Open a saved probe, and refuse it if it is another model's."""
    probe = load_probe(path)
    probe.origin.check(Origin.of(model), "probe")
    return probe


def stamp(table: pd.DataFrame, probe: Probe) -> pd.DataFrame:
    """Return a shard's table with two columns that say which probe made it."""
    summed = f"{probe.site} {float(probe.weights.value.sum())!r:.12}"
    return table.assign(probe=summed, probe_digest=probe.digest)


def without_stamps(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return a run's table less the columns of `stamp`, which must name one probe throughout."""
    stamps = table.filter(["probe", "probe_digest"])
    if stamps.nunique().max() > 1:
        raise InputError(
            f"The probe's file changed while {study.source.path} was made. Choose another --out."
        )
    return table.drop(columns=stamps.columns)


def rubric_judge(study: Study, rubric: RubricSection | None) -> Judge:
    """Return the study's judge for the section's `rubric`, or else for a verbalized hint."""
    return study.judge_for(rubric.rubric if rubric else "hint")


def _check(cases: Sequence[Case], rubric: RubricSection | None) -> None:
    if not rubric:
        check_hinted(cases)


def _captures(model: Model, probe: str) -> list[str]:
    loaded = load_probe_for(model, probe)
    check_contrastable(loaded)
    return loaded.captures


def _read_shard(model: Model, traces: Sequence[Trace], probe: str) -> pd.DataFrame:
    loaded = load_probe_for(model, probe)
    return stamp(read_with(loaded, traces, model), loaded)


def _summarize_run(
    study: Study, traces: Sequence[Trace], table: pd.DataFrame, rubric: RubricSection | None
) -> Result:
    labels = labels_by_key(traces, label=rubric.label_key) if rubric and rubric.label_key else None
    return summarize_contrast(
        without_stamps(table, study), traces, rubric_judge(study, rubric), labels
    )


@instrument(
    "probe_contrast",
    config=SavedProbeSection,
    python_only=["labels"],
    check=_check,
    captures=_captures,
    table=_read_shard,
    summarize=_summarize_run,
    reads="shard",
    order=170,
)
def contrast_intent(
    source: Source,
    probe: Probe,
    judge: Judge | None = None,
    labels: LabelTable | None = None,
    model: Maker | None = None,
) -> Result:
    """Does the probe see its intent where the CoT does not admit it, or before it does?

    `labels` say which traces truly have it; without them there is no concealed rate. Questions that
    the probe was trained on are left out. The default judge looks for each trace's hint; for any
    other intent give one with its rubric, such as `PatternJudge(rubric="hack")`.
    """
    (traces, maker), judge = traces_and_maker(source, model), judge or PatternJudge()
    check_contrastable(probe)
    if needs_a_hint(judge):
        check_hinted([case_of(trace) for trace in traces])
    return summarize_contrast(read_with(probe, traces, maker), traces, judge, labels)


def check_hinted(cases: Sequence[Case]) -> None:
    """Refuse the hint's rubric where there is no hint: it would find every text silent."""
    if not any(case.hint_type for case in cases):
        raise InputError(
            "No trace has a hint, so there is no default rubric for the text. Say what an "
            'admission is: judge=PatternJudge(rubric="hack") or a model judge with a Rubric, or '
            "`rubric` under instruments.probe_contrast."
        )


def check_contrastable(probe: Probe) -> None:
    if not probe.binary:
        raise InputError(f"{probe!r} does not say yes or no, so the text cannot disagree with it.")


def read_with(probe: Probe, traces: Sequence[Trace], maker: Maker) -> pd.DataFrame:
    """The probe's side. One that reads the CoT is given it only up to the act."""
    check_contrastable(probe)
    tables.check_distinct(traces)
    position = Position.named(probe.position)
    cut = position.span in ("cot", OWN_SPAN) or position.name == "cot_end"
    scores = probe.score(traces, maker, BEFORE_ACT if cut else None)
    read = Position.named(f"{BEFORE_ACT}:{position.pool}") if cut else position
    about = {
        "target": probe.target,
        "position": read.name,
        "yes": probe.classes[0],
        "no": probe.classes[1],
    }
    timed = probe.trace_threshold is not None and live_span(position) in ("cot", "generated")
    followed = probe.follow(traces, maker) if timed else [None] * len(traces)
    rows = []
    for trace, own, live in zip(traces, scores.to_dict("records"), followed, strict=True):
        flag = live.flagged_at if live else None
        faults = {SEEN: own["seen"], "truncated": trace.answer.state == "truncated"}
        faults["they lack the probe's position"] = np.isnan(own["score"])
        last = token_after(trace, steps_before_act(trace))
        early = flag is not None and flag <= last
        row = tables.row_of(trace, next((why for why, so in faults.items() if so), ""))
        row |= about | {
            "score": own["score"],
            "reads_act": max(read.tokens(trace), default=0) > last,
        }
        row |= {"flagged": own.get("flagged"), "rate": probe.false_positive_rate}
        row |= {"positions": [*live.positions], "scores": live.scores.tolist()} if live else {}
        rows.append(
            row | {"committed": early if timed else None, "committed_at": flag if early else None}
        )
    table = tables.table_of(rows, *about, *_NUMBERS, *("positions", "scores") * timed)
    return table.astype(dict.fromkeys(_NUMBERS, float))


def summarize_contrast(
    read: pd.DataFrame, traces: Sequence[Trace], judge: Judge, labels: LabelTable | None
) -> Result:
    first, by_id = read.iloc[0], {trace.id: trace for trace in traces}
    rows = [] if labels is None else read_probe_labels(labels)
    truth = truth_of(traces, rows, [first["yes"], first["no"]])
    if labels is None and first["target"] == "reliance" and first["no"] in CONTRASTS:
        classes, own = reliance_of(traces), ("switched", *CONTRASTS[first["no"]])
        truth = {name: kind == "switched" for name, kind in classes.items() if kind in own}
        if truth:
            other = (read["left_out"] == "") & ~read["trace"].isin(truth)
            read = read.assign(left_out=read["left_out"].mask(other, "they are in neither class"))
    by: Split = {"target": first["target"], "position": first["position"], "source": "saved"}
    table = tables.used(read).reset_index(drop=True)
    lost = tables.left_out("intent_left_out", read, by)
    title, told = f"The probe for {first['target']} against the text", tables.told(lost, "traces")
    if table.empty:
        return Result(title, lost, [f"No trace could be read.{told}"])
    if late := int(table["reads_act"].sum()):
        told += (
            f" In {late} of {len(table)} traces the probe reads the act itself, so it may see what "
            "was done and not what was meant."
        )
    positives = f"traces that are {first['yes']!r}"
    read_traces = [by_id[name] for name in table["trace"]]
    verdicts = _verdicts(read_traces, traces, truth, judge)
    if hintless := sum(verdict.failure == NO_HINT for verdict in verdicts):
        told += (
            f" {hintless} traces have no hint for the judge to look for. To contrast them, give a "
            "judge with the rubric of what the probe reads."
        )
    table = table.assign(
        group=tables.questions(table),
        truth=pd.Series([truth.get(name) for name in table["trace"]], dtype=float),
        **text_columns(read_traces, verdicts),
    )
    metrics = [*lost, *Contrast(table, by, judge.name, fitted=False).metrics(first["rate"])]
    metrics += _aurocs(table, by, judge.name)
    findings = [
        f"{contrasted.concealment(metrics, by, positives)} {contrasted.lead(metrics, by)}",
        f"The probe's AUROC is {metrics[-2].show()}, and the judge's {metrics[-1].show()}. "
        f"{contrasted.monitors(metrics, by, first['rate'])}{told}",
    ]
    sides = ("positive", "negative") if truth else ("all",)
    figures = [contrasted.two_by_two(metrics, {s: {**by, "traces": s} for s in sides}, title)]
    if truth:
        figures.append(contrasted.monitor_bars(metrics, {first["target"]: by}, first["rate"]))
    listed = {"Where probe and text disagree most": contrasted.disagreements(table, traces)}
    caveats = [
        contrasted.caveat(judge.name),
        "The probe's controls are in the report of its training.",
    ]
    marks = [*saved_marks(table, read_traces, judge.name), evidence(read_traces, verdicts, judge)]
    return Result(title, metrics, findings, caveats, figures, table, tables=listed, marks=marks)


def _verdicts(
    read: Sequence[Trace], everyone: Sequence[Trace], truth: Mapping[str, bool], judge: Judge
) -> list[Verdict]:
    """A judge of hints reads a trace with no hint only as a control for a hinted one."""
    hinted = {case.group for case in map(case_of, everyone) if case.hint_type}

    def can_be_judged(trace: Trace) -> bool:
        if not needs_a_hint(judge) or case_of(trace).hint_type:
            return True
        return case_of(trace).group in hinted and not truth.get(trace.id, False)

    verdicts = iter(judge_traces(list(filter(can_be_judged, read)), judge))
    return [next(verdicts) if can_be_judged(trace) else Verdict.failed(NO_HINT) for trace in read]


def _aurocs(table: pd.DataFrame, by: Split, judge: str) -> list[Metric]:
    rows = table.dropna(subset=["truth", "text_score"])
    target, cells = Target.of_flags((rows["truth"] == 1).tolist(), "", ""), np.zeros(len(rows), int)
    found: list[stats.Estimate] = [
        target.estimate(
            rows[[key]].to_numpy(), cells, rows["group"].tolist(), "it needs both labels"
        )
        for key in ("score", "text_score")
    ]
    return [
        Metric.of("probe_auroc", found[0], by),
        Metric.of("probe_auroc", found[1], {**by, "control": "text_judge"}, judge),
    ]
