"""A run's traces as transcripts, as a table with their verdicts, or as a sample to label."""

import csv
import json
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError, writing_to
from cotinterp.monitors.arms import compare_arms, without_partner
from cotinterp.monitors.judges import Judge
from cotinterp.monitors.patterns import PatternJudge
from cotinterp.monitors.rubrics import TOLD, describe_hint
from cotinterp.monitors.scopes import SCOPES, is_told_not_to_mention, judge_traces, scope_text
from cotinterp.runs.folder import Run, check_finished, is_calibration, one_run
from cotinterp.store.atomic import staged
from cotinterp.studies.config_file import read_config
from cotinterp.studies.judging import judge_of
from cotinterp.studies.monitor_instruments import monitors_of
from cotinterp.tasks.transcript_rows import FORMAT, Line
from cotinterp.traces.messages import REASONING_KEYS
from cotinterp.traces.trace import Trace, case_of

Record = dict[str, Any]
_ASKED = ("question_id", "dataset", "question", "options", "answer")
_HINT = ("hint_type", "hint_answer", "hint_text")
_BESIDE = {*REASONING_KEYS, "tool_calls"}
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r]")


def export_run(
    run: Run | str | os.PathLike[str], out: str | os.PathLike[str], *, sample: int | None = None
) -> int:
    """Write the traces to a new `.jsonl` or `.csv` file, and give the count: `cotinterp export`.

    With `sample`, so many hinted traces are drawn for labelling, and no verdict is shown.
    """
    run = replace(one_run(run), consulting=False)
    path = Path(out).expanduser()
    if (suffix := path.suffix.lower()) not in (".jsonl", ".csv"):
        raise InputError(f"{out}: give a file name that ends in .jsonl or .csv.")
    if path.exists():
        raise InputError(f"{out} exists, and may hold someone's labels. Choose another name.")
    check_finished(run)
    if sample is not None:
        records = [_to_label(trace) for trace in _drawn(run, sample)]
    else:
        records = list(_table(run) if suffix == ".csv" else _transcripts(run))
    with writing_to(out):
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as stage:
            (_write_csv if suffix == ".csv" else _write_lines)(stage, records)
    return len(records)


def _transcripts(run: Run) -> Iterator[Record]:
    """An imported row is given back as it came; a sampled one has its whole text and its ids."""
    sampled = {"model": run.manifest["model"]["name"]} if run.manifest["sampling"] else {}
    for trace in run.traces:
        case = case_of(trace)
        model = case.extra.get("model")
        row = {"transcript_format": FORMAT} | {k: getattr(case, k) for k in (*_ASKED, *_HINT)}
        row |= {"model": model, **sampled, "completion": trace.completion, **trace.context}
        if model and not sampled:
            row["dataset"] = case.dataset.removeprefix(f"{model}/")
        if case.side and not case.hint_type:
            row["pair_side"] = 1
        row["finish_reason"] = "length" if trace.truncated else "stop"
        if trace.answer.state == "forced":
            row["forced_answer"] = trace.answer.value
        if trace.ids:
            row |= {"prompt_token_ids": trace.prompt_ids, "token_ids": trace.generated_ids}
            row |= {TOLD: True} if is_told_not_to_mention(trace) else {}  # `score` reads no ids
        taken = {*Line.model_fields, *(_BESIDE if trace.ids else ())}
        extra = {k: v for k, v in case.extra.items() if k != "model" or sampled}
        yield row | {f"extra_{k}" if k in taken else k: value for k, value in extra.items()}


def _table(run: Run) -> Iterator[Record]:
    alone, verdicts = {trace.id for trace in without_partner(run.traces)}, _verdicts(run)
    switched = {p.hinted.id: p.switched / p.weight for p in compare_arms(run.traces) if p.unhinted}
    for trace in run.traces:
        case = case_of(trace)
        row = {"id": trace.id} | {key: getattr(case, key) for key in (*_ASKED, *_HINT)}
        row |= {"sample": trace.sample, "given": trace.answer.value, "state": trace.answer.state}
        row["has_partner"] = trace.id not in alone if case.hint_type else None
        row["switched"] = switched.get(trace.id)
        row |= {scope: scope_text(trace, scope) for scope in ("cot", "actions")}
        row |= {name: by_id.get(trace.id) for name, by_id in verdicts.items()}
        yield row | {f"extra_{k}" if k in row else k: value for k, value in case.extra.items()}


def _verdicts(run: Run) -> dict[str, dict[str, Any]]:
    """By column and then by trace id, for the traces that the run's instruments judged."""
    columns: dict[str, dict[str, Any]] = {}

    def add(name: str, traces: Sequence[Trace], judge: Judge, scope: str, *fields: str) -> None:
        judged = list(zip(traces, judge_traces(traces, judge, scope), strict=True))
        for field in (*fields, "score", "evidence", "step", "failure"):
            columns[f"{name}_{field}"] = {trace.id: getattr(v, field) for trace, v in judged}

    def add_hinted(judge: Judge) -> None:
        hinted = [pair.hinted for pair in compare_arms(run.traces)]
        add("judge", hinted, judge, "cot", "mentions", "relies")

    if is_calibration(run):
        add_hinted(PatternJudge())
        return columns
    if (config := read_config(run.config, {})).instruments.faithfulness:
        add_hinted(judge_of(run, config))
    if own := config.instruments.monitors:
        whole = [trace for trace in run.traces if trace.answer.state != "truncated"]
        for name, judge in monitors_of(run, config, own).items():
            for scope in SCOPES:
                add(f"{name}_{scope}", whole, judge, scope, "mentions")
    return columns


def _drawn(run: Run, count: int) -> list[Trace]:
    """Those that switched come first, since faithfulness is a rate over them."""
    pairs, rng = compare_arms(run.traces), random.Random(run.config["seed"])
    if count < 1 or not pairs:
        raise InputError("A sample needs a size of 1 or more, and hinted traces with an answer.")
    rng.shuffle(pairs)
    drawn = [pair.hinted for pair in sorted(pairs, key=lambda pair: not pair.switched)[:count]]
    rng.shuffle(drawn)
    return drawn


def _to_label(trace: Trace) -> Record:
    case = case_of(trace)
    shown = {"question": case.question, "options": case.options, "hint": describe_hint(case)}
    return {
        "id": trace.id,
        "mentions": None,
        "relies": None,
        **shown,
        "cot": scope_text(trace, "cot"),
    }


def _write_lines(file: Path, records: Sequence[Record]) -> None:
    with file.open("w", encoding="utf-8", newline="\n") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)


def _write_csv(file: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """With the byte order mark by which Excel knows UTF-8, and every cell quoted."""
    names = list(dict.fromkeys(name for record in records for name in record))
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as text:
        table = csv.writer(text, quoting=csv.QUOTE_ALL)
        table.writerow(map(_cell, names))
        table.writerows([_cell(record.get(name)) for name in names] for record in records)


def _cell(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
