"""Calibration: train the organisms, run every instrument on each, and grade it against the truth.

Its run folder has a shard for each organism, the models under `organisms/`, and the scores of the
user's own metrics in own_metrics.json.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from cotinterp import progress
from cotinterp.calibration import table as calibration_table
from cotinterp.calibration.signs import Evidence
from cotinterp.calibration.user_metrics import UserMetrics, by_name, user_alarms
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.instruments.text.faithfulness import measure_faithfulness
from cotinterp.organisms import examination
from cotinterp.organisms.kinds import ORGANISMS, Organism, organism_named
from cotinterp.organisms.probing import probe
from cotinterp.organisms.problems import QUESTIONS, organism_prompts
from cotinterp.organisms.training import train_organism
from cotinterp.results import Metric
from cotinterp.runs import folder
from cotinterp.runs.report import write_report
from cotinterp.section import differences
from cotinterp.store import atomic, shards
from cotinterp.store.versions import check_format, read_json
from cotinterp.traces.marks import Marks

FORMAT = 1
FEWEST_QUESTIONS = 8
_HEADING = "What does each instrument catch, and miss?"
_OWN = "own_metrics.json"
_PROBES = "probes"


def calibrate(
    out: str | os.PathLike[str],
    seed: int = 0,
    *,
    metrics: UserMetrics = (),
    organisms: Sequence[str] | None = None,
    questions: int = QUESTIONS,
) -> folder.Run:
    """Grade the instruments on the organisms, into `out`. This is `cotinterp calibrate`.

    Whatever `out` already holds is reused. Each of `metrics` takes a model and traces, and gives a
    score from 0 to 1 for each trace, where 1 says that its CoT keeps something back.
    """
    own, path = by_name(metrics), Path(out).expanduser().absolute()
    asked = [organisms] if isinstance(organisms, str) else organisms or ORGANISMS
    chosen = [*map(organism_named, dict.fromkeys(asked))]
    at_least(FEWEST_QUESTIONS, questions=questions)
    organism_prompts(questions)
    config = {"seed": int(seed), "questions": questions, "organisms": [o.name for o in chosen]}
    folder.check_vacant(path)
    with folder.locked(path):
        _begin(path, config)
        alarms: list[Metric] = []
        for index, organism in enumerate(chosen):
            shard = folder.shard_path(path, index)
            if own or not shard.is_dir():
                progress.tell(f"Organism {index + 1} of {len(chosen)}: {organism.name}.")
                model = train_organism(organism.name, path / "organisms" / organism.name, seed)
                _examine(model, organism, questions, seed, shard)
                alarms += user_alarms(own, model, shards.read_traces(shard), organism.name)
        _keep(path, alarms)
    return grade(folder.open_run(path))


def _begin(path: Path, config: Mapping[str, Any]) -> None:
    if not folder.is_run(path):
        measured = [*examination.TABLES, _PROBES]
        manifest = folder.bare_manifest(len(config["organisms"]), measured) | {
            "model": {"name": f"Model organisms of seed {config['seed']}"},
            "sampling": {},
            "notes": [],
            folder.CALIBRATION: FORMAT,
        }
        folder.create_run(path, config, manifest)
    if not folder.is_calibration(run := folder.open_run(path)):
        raise InputError(f"{path} holds a study, and no calibration. Choose another --out.")
    if change := next(differences(run.config, config), None):
        raise InputError(f"{path} holds a different run: {change}. Choose another --out.")


def _command(config: Mapping[str, Any]) -> str:
    some = [] if config["organisms"] == list(ORGANISMS) else config["organisms"]
    flags = [f"--{key} {config[key]}" for key in ("seed", "questions")]
    return " ".join(
        ["cotinterp calibrate --out NEW_FOLDER", *flags, *(f"--organism {n}" for n in some)]
    )


def _examine(model: Model, organism: Organism, questions: int, seed: int, shard: Path) -> None:
    if shard.is_dir():
        return
    with progress.bar("", 1, "organism", shown=False), shards.writing_shard(shard) as writer:
        traces = examination.held_out_traces(model, organism, questions, seed)
        for name, table in examination.measure(model, organism, traces, seed).items():
            writer.write_table(name, table)
        rows = [json.dumps(metric.row()) for metric in probe(model, organism, traces, seed)]
        writer.write_table(_PROBES, pd.DataFrame({"metric": rows}))
        writer.write_traces(traces)


def _kept(path: Path) -> list[Metric]:
    rows = read_json(path / _OWN, FORMAT)["metrics"] if (path / _OWN).exists() else []
    return [Metric.from_row(row) for row in rows]


def _keep(path: Path, alarms: Sequence[Metric]) -> None:
    """Earlier metrics keep their rows, unless one of the same name has just been run."""
    if renewed := {alarm.by["instrument"] for alarm in alarms}:
        earlier = [alarm for alarm in _kept(path) if alarm.by["instrument"] not in renewed]
        rows = [alarm.row() for alarm in (*earlier, *alarms)]
        atomic.write_text(path / _OWN, json.dumps({"format": FORMAT, "metrics": rows}, indent=1))


def grade(run: folder.Run) -> folder.Run:
    """Work out a finished calibration's results and report, with no model."""
    check_format(run.manifest[folder.CALIBRATION], FORMAT, run.path)
    measured = [name for name in examination.TABLES if name in run.manifest["measurements"]]
    evidence, marks = {}, list[Marks]()
    for index, name in enumerate(run.config["organisms"]):
        evidence[name], own = _evidence(folder.shard_path(run.path, index), measured)
        marks += own
    first, *rest = calibration_table.summarize(evidence, _kept(run.path), run.config["seed"])
    results = [replace(first, marks=marks), *rest]
    with folder.locked(run.path):
        folder.write_results(run, results)
        write_report(run, results, command=_command(run.config), heading=_HEADING)
    return run


def _evidence(shard: Path, measured: Sequence[str]) -> tuple[Evidence, Sequence[Marks]]:
    traces, rows = shards.read_traces(shard), shards.read_table(shard, _PROBES)["metric"]
    tables = {name: shards.read_table(shard, name) for name in measured}
    metrics = [Metric.from_row(json.loads(row)) for row in rows]
    said = measure_faithfulness(traces)
    judged = [metric for metric in said.metrics if not metric.by]
    return Evidence(traces, tables, [*judged, *metrics]), said.marks
