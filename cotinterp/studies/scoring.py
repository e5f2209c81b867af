"""Scoring: a run folder from text alone. No model is loaded, unless a judge is one."""

import gc
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import file_digest
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.errors import InputError, writing_to
from cotinterp.readers.labels import check_labelled, read_labels
from cotinterp.readers.transcripts.traces import read_with_notes
from cotinterp.runs import folder
from cotinterp.store.atomic import staged
from cotinterp.store.shards import writing_shard
from cotinterp.studies import identity, judging
from cotinterp.studies.analysis import analyse
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import read_config, stored_config
from cotinterp.studies.study import ConfiguredStudy, chosen
from cotinterp.traces.trace import Trace, case_of

_SCORING: Mapping[str, Any] = {
    "model": None,
    "instruments": {"routes": None, "answer_probe": None, "contrasts": {}},
    "shard_size": 10_000,
}


def score_transcripts(
    transcripts: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> folder.Run:
    """Score samples from their text alone, as `cotinterp score` does.

    Args:
        transcripts: A file of transcripts, an Inspect log, or another run's folder.
        out: The run folder to write.
        limit: Take only the first so many.
        settings: Config values, as in `judge.model=Qwen/Qwen3-8B`.

    Returns:
        The run, with its results and report.
    """
    overrides = {"transcripts": os.fspath(transcripts), "limit": limit}
    return score(read_config(_SCORING, overrides, settings), out)


def score(config: Config, out: str | os.PathLike[str]) -> folder.Run:
    """Run a study whose `model` is null."""
    _check_needs_no_model(config)
    path = Path(out).expanduser().absolute()
    source = Path(config.transcripts or "").expanduser()
    config = identity.with_stored_defaults(path, config)
    config = _as_scored_in(source, config) if source.is_dir() else config
    with _collector_paused():
        traces, facts = _of_run(source, config) if source.is_dir() else _of_file(source, config)
    identity.check_same_study(path, config, facts["inputs"])
    if not folder.is_run(path):
        if (agreement := config.instruments.agreement) and agreement.labels:
            check_labelled(traces, read_labels(agreement.labels))
        ConfiguredStudy(config, cases=[case_of(trace) for trace in traces]).check()
    progress.tell(f"{len(traces):,} transcripts.")
    _store(traces, facts, config, path)
    return analyse(folder.open_run(path), progress.tell, traces=traces)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would search millions of new objects over and over."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _check_needs_no_model(config: Config) -> None:
    needy = [f"instruments.{entry.name}" for entry in chosen(config) if entry.needs_model]
    keys = "questions", "items", "capture", "condition", "conditions"
    needy += [key for key in keys if getattr(config, key)]
    needy += ["tasks"] if config.tasks.asked else []
    if needy or not config.transcripts:
        lacking = f"{needy[0]} needs one" if needy else "there are no transcripts to score"
        raise InputError(f"The config has no model, and {lacking}.")


def _as_scored_in(source: Path, config: Config) -> Config:
    """The config with a run's grader and its patterns for a mention, unless it names any itself."""
    if folder.is_calibration(run := folder.one_run(source)):
        raise InputError(
            f"{source} holds a calibration, and scoring would pool its organisms. Its report has "
            "the pattern judge's score on each; grade another with `cotinterp calibrate --metric`."
        )
    if folder.is_saved(run):
        return config
    earlier = stored_config(run, Config)
    config = identity.with_stored_defaults(source, config)
    ours, theirs = config.instruments.faithfulness, earlier.instruments.faithfulness
    if ours is None or theirs is None or "patterns" in ours.model_fields_set:
        return config
    return config.changed("instruments", faithfulness=theirs)


def _of_file(source: Path, config: Config) -> tuple[list[Trace], dict[str, Any]]:
    """The file's traces, and what the manifest says of them."""
    traces, notes = read_with_notes(config.transcripts or "", config.limit, config.skip_bad_rows)
    models = list(dict.fromkeys(str(case_of(t).extra.get("model", source.name)) for t in traces))
    if len(models) > 1:
        notes.append(f"The transcripts are of {len(models)} models, which the totals pool.")
    with source.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()[:16]
    return traces, {"model": {"name": ", ".join(models)}, "inputs": digest, "notes": notes}


def _of_run(source: Path, config: Config) -> tuple[list[Trace], dict[str, Any]]:
    """The run's traces without their activations, and what the manifest says of them."""

    def bare(trace: Trace) -> Trace:
        return replace(trace, activations={}, earlier=tuple(map(bare, trace.earlier)))

    run = folder.check_finished(folder.open_run(source))
    facts = {key: run.manifest[key] for key in ("model", "sampling", "notes")}
    facts["inputs"] = "{inputs} {started}".format(**run.manifest)
    judged_by = run.judge_settings.get("model")
    if judged_by and config.judge is None:
        progress.tell(f"Patterns judge here. To keep the run's own judge, add --judge {judged_by}.")
    return [bare(trace) for trace in run.traces[: config.limit]], facts


def _store(traces: Sequence[Trace], facts: Mapping[str, Any], config: Config, path: Path) -> None:
    """Write the run folder and its shards, with the verdicts of the run that was scored, if any."""
    starts = range(0, len(traces), config.shard_size)
    manifest = {**identity.begin_manifest(config, len(starts)), "sampling": {}, **facts}
    manifest |= {} if folder.is_run(path) else judging.shortlist_facts(config)
    earlier = Path(config.transcripts or "").expanduser() / folder.VERDICTS
    with folder.locked(path), writing_to(path):
        run = identity.begin_run(path, config, manifest)
        if earlier.is_file() and not (path / folder.VERDICTS).exists():
            with staged(path / folder.VERDICTS) as stage:
                shutil.copyfile(earlier, stage)
        for index in run.unmade_shards:
            with writing_shard(folder.shard_path(path, index)) as writer:
                writer.write_traces(traces[starts[index] : starts[index] + config.shard_size])
