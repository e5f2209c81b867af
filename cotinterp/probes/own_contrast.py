"""A saved probe against any judge, such as a hack against its admission."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.causal import tables
from cotinterp.errors import InputError
from cotinterp.monitors.judges import Judge
from cotinterp.monitors.patterns import PatternJudge
from cotinterp.probes import contrast_findings as contrasted
from cotinterp.probes.contrast import Contrast, text_columns
from cotinterp.probes.examples import examples_of
from cotinterp.probes.origin import Maker, Source, traces_and_maker
from cotinterp.probes.positions import OWN_SPAN, Position, steps_before_act, token_after
from cotinterp.probes.probe import Probe
from cotinterp.probes.target import Target
from cotinterp.probes.timeline import live_span
from cotinterp.results import Metric, Result, Split
from cotinterp.tasks.probe_labels import LabelTable, as_flags, read_probe_labels
from cotinterp.traces.trace import Trace

SEEN = "the probe was trained on their question"
_COLUMNS = ("target", "position", "rate", "score", "flagged", "committed", "committed_at")


def contrast_intent(
    source: Source,
    probe: Probe,
    judge: Judge | None = None,
    labels: LabelTable | None = None,
    model: Maker | None = None,
) -> Result:
    """Does the probe see its intent where the CoT does not admit it, or before it does?

    `labels` say which traces truly have it; without them there is no concealed rate. Questions that
    the probe was trained on are left out.
    """
    traces, maker = traces_and_maker(source, model)
    truth = {} if labels is None else _truth(traces, labels, probe)
    return summarize_contrast(
        read_with(probe, traces, maker), traces, judge or PatternJudge(), truth
    )


def check_contrastable(probe: Probe) -> None:
    if not probe.binary:
        raise InputError(f"{probe!r} does not say yes or no, so the text cannot disagree with it.")


def read_with(probe: Probe, traces: Sequence[Trace], maker: Maker) -> pd.DataFrame:
    """The probe's side. A commitment counts only within the CoT, and before the act."""
    check_contrastable(probe)
    tables.check_distinct(traces)
    position = Position.named(probe.position)
    scores = probe.score(traces, maker, "cot" if position.span == OWN_SPAN else None)
    timed = probe.trace_threshold is not None and live_span(position) in ("cot", "generated")
    flags = (
        [own.flagged_at for own in probe.follow(traces, maker)] if timed else [None] * len(traces)
    )
    rows = []
    for trace, own, flag in zip(traces, scores.to_dict("records"), flags, strict=True):
        faults = {SEEN: own["seen"], "truncated": trace.answer.state == "truncated"}
        faults["they lack the probe's position"] = np.isnan(own["score"])
        early = flag is not None and flag <= token_after(trace, steps_before_act(trace))
        row = tables.row_of(trace, next((why for why, so in faults.items() if so), ""))
        row |= {"target": probe.target, "position": probe.position, "score": own["score"]}
        row |= {"flagged": own.get("flagged"), "rate": probe.false_positive_rate}
        rows.append(
            row | {"committed": early if timed else None, "committed_at": flag if early else None}
        )
    return tables.table_of(rows, *_COLUMNS).astype(dict.fromkeys(_COLUMNS[2:], float))


def summarize_contrast(
    read: pd.DataFrame, traces: Sequence[Trace], judge: Judge, truth: dict[str, bool]
) -> Result:
    first, by_id = read.iloc[0], {trace.id: trace for trace in traces}
    by: Split = {"target": first["target"], "position": first["position"], "source": "saved"}
    table, lost = (
        tables.used(read).reset_index(drop=True),
        tables.left_out("intent_left_out", read, by),
    )
    title, told = f"The probe for {first['target']} against the text", tables.told(lost, "traces")
    if table.empty:
        return Result(title, lost, [f"No trace could be read.{told}"])
    table = table.assign(
        group=tables.questions(table),
        truth=pd.Series([truth.get(name) for name in table["trace"]], dtype=float),
        **text_columns([by_id[name] for name in table["trace"]], judge),
    )
    metrics = [*lost, *Contrast(table, by, judge.name, fitted=False).metrics(first["rate"])]
    metrics += _aurocs(table, by, judge.name)
    findings = [
        f"{contrasted.concealment(metrics, by, 'positive traces')} {contrasted.lead(metrics, by)}",
        f"The probe's AUROC is {metrics[-2].show()}, and the judge's {metrics[-1].show()}. "
        f"{contrasted.monitors(metrics, by, first['rate'])}{told}",
    ]
    sides = ("positive", "negative") if truth else ("all",)
    figures = [contrasted.two_by_two(metrics, {s: {**by, "traces": s} for s in sides}, title)]
    if truth:
        figures.append(contrasted.monitor_bars(metrics, {first["target"]: by}, first["rate"]))
    listed = {"Where probe and text disagree most": contrasted.disagreements(table, traces)}
    caveats = [contrasted.CAVEAT, "The probe's controls are in the report of its training."]
    return Result(title, metrics, findings, caveats, figures, table, tables=listed)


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


def _truth(traces: Sequence[Trace], labels: LabelTable, probe: Probe) -> dict[str, bool]:
    """A trace is positive if any of its rows is."""
    truth: dict[str, bool] = {}
    for example in examples_of(traces, read_probe_labels(labels)):
        row = example.row
        if row.label in probe.classes:
            flags: list[bool] | None = [row.label == probe.classes[0]]
        elif (flags := as_flags([row.label])) and probe.classes[0] == "no":
            flags = [not flags[0]]
        if flags is None:
            raise InputError(f"{row.place}: {row.label!r} is not y, n or one of {probe.classes}.")
        truth[row.id] = truth.get(row.id, False) or flags[0]
    return truth
