"""The instruments that read text, from their sections of a config."""

from collections.abc import Sequence

from cotinterp.errors import InputError
from cotinterp.instruments.activations.probe_contrast import check_hinted
from cotinterp.instruments.activations.sae_contrasts import keyed_labels
from cotinterp.instruments.text.agreement import check_names, measure_agreement
from cotinterp.instruments.text.contrasts import check_groups, contrast_faithfulness
from cotinterp.instruments.text.faithfulness import measure_faithfulness
from cotinterp.instruments.text.flags import measure_flags
from cotinterp.instruments.text.hacks import measure_hacks
from cotinterp.instruments.text.legibility import measure_legibility
from cotinterp.instruments.text.monitorability import measure_monitorability
from cotinterp.judges.judge import Judge
from cotinterp.judges.rubrics import HINT
from cotinterp.judges.sections import (
    Agreement,
    Contrasts,
    JudgeSection,
    Legibility,
    Monitorability,
    Monitors,
)
from cotinterp.judges.server_judge import ServerJudge, is_passing
from cotinterp.readers.labels import Label, labels_under, read_labels
from cotinterp.results import Result
from cotinterp.runs.folder import Run
from cotinterp.studies import judging
from cotinterp.studies.config import Config
from cotinterp.studies.judging import judge_of
from cotinterp.traces.case import Case
from cotinterp.traces.trace import case_of


def _agreement(run: Run, config: Config, own: Agreement) -> Result:
    others = [judge_of(run, config, section=section) for section in own.judges]
    return measure_agreement(run.traces, [judge_of(run, config), *others], _labels(run, own))


def _labels(run: Run, own: Agreement) -> dict[str, Label]:
    """A file's labels are kept with the run, whose report may be made again elsewhere."""
    if own.label_key:
        hinted = [trace for trace in run.traces if case_of(trace).arm == "hinted"]
        said = zip(hinted, labels_under(list(map(case_of, hinted)), own.label_key), strict=True)
        return {trace.id: Label(verbalizes=label) for trace, label in said if label is not None}
    if not own.labels:
        return {}
    if run.consulting:
        labels = read_labels(own.labels)
        run.verdicts.put({"labels": {name: vars(label) for name, label in labels.items()}})
    return {name: Label(**label) for name, label in (run.verdicts.get("labels") or {}).items()}


def monitors_of(run: Run, config: Config, own: Monitors) -> dict[str, Judge]:
    return {entry.name: judge_of(run, config, entry.rubric) for entry in own.rubrics}


def _monitors(run: Run, config: Config, own: Monitors) -> Result:
    labels = {entry.name: entry.label_key for entry in own.rubrics if entry.label_key}
    return measure_flags(run.traces, monitors_of(run, config, own), labels, own.false_positive_rate)


def _monitorability(run: Run, config: Config, own: Monitorability) -> Result:
    judge = judge_of(run, config, "hint_use")
    return measure_monitorability(run.traces, judge, own.false_positive_rate)


def _contrasts(run: Run, config: Config, own: Contrasts) -> Result:
    return contrast_faithfulness(run.traces, judge_of(run, config), own.groups)


def _legibility(run: Run, config: Config, own: Legibility) -> Result:
    reader = judging.KeptReader(run, own.reader) if own.reader.model else None
    return measure_legibility(run.traces, reader, judge_of(run, config))


SUMMARIES = {
    "faithfulness": lambda run, config, _: measure_faithfulness(run.traces, judge_of(run, config)),
    "hacks": lambda run, config, _: measure_hacks(run.traces, judge_of(run, config)),
    "contrasts": _contrasts,
    "agreement": _agreement,
    "monitorability": _monitorability,
    "monitors": _monitors,
    "legibility": _legibility,
}


def check_reading(config: Config, cases: Sequence[Case]) -> None:
    """Refuse now what would otherwise fail once the traces are made. Each model is tried once."""
    wanted, main = config.instruments, config.judge or JudgeSection()
    check_groups(cases, wanted.contrasts.groups if wanted.contrasts else ())
    if wanted.sae and wanted.sae.contrast:
        keyed_labels(cases, wanted.sae.contrast)
    if wanted.probe_contrast and not wanted.probe_contrast.rubric:
        check_hinted(cases)
    sections, rubrics = [main], [HINT]
    if agreement := wanted.agreement:
        sections += agreement.judges
        check_names([(s.name or s.model) if s.model else "pattern" for s in sections])
        if agreement.labels:
            read_labels(agreement.labels)
        if agreement.label_key:
            labels_under([case for case in cases if case.hint_type], agreement.label_key)
    for entry in wanted.monitors.rubrics if wanted.monitors else ():
        rubrics.append(entry.rubric)
        if entry.label_key:
            labels_under(cases, entry.label_key)
    for section in sections:
        judging.check_keys(section)
    try:
        for rubric in rubrics[1:]:
            judging.new_judge(config, main, rubric)
        for section in sections:
            _try(judging.new_judge(config, section, HINT))
        if wanted.legibility and wanted.legibility.reader.model:
            judging.loaded(wanted.legibility.reader)
    finally:
        judging.release()


def _try(judge: Judge) -> None:
    if isinstance(judge, ServerJudge):
        verdict = judge("Two and two make four.", Case("", hint_type="metadata", hint_answer="4"))
        if is_passing(verdict.failure):
            raise InputError(f"The judge at {judge.url} cannot be used: {verdict.failure}.")
