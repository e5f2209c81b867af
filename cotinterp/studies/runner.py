"""Running a study: check everything, then generate, measure and store it a shard at a time."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from cotinterp import progress
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, WriteError, writing_to
from cotinterp.runs import added, folder
from cotinterp.store.shards import writing_shard
from cotinterp.studies import identity, measuring, processes, raising
from cotinterp.studies.analysis import analyse
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import ConfigSource, read_config
from cotinterp.studies.models import fitted_to, load_for, prompted_for
from cotinterp.studies.scoring import score
from cotinterp.studies.sources import Sampled, Source, estimate, source_of
from cotinterp.studies.study import ConfiguredStudy, chosen
from cotinterp.traces.answers.graders import graded_by

Shards = Sequence[Sequence[Any]]
"""The prompts or transcripts of each shard."""


def run_study(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    model: Any = None,
    questions: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> folder.Run:
    """Run a study into `out`, or resume the one that is there. This is `cotinterp run`.

    Several processes may share the work; only the first of them waits for the results.

    Args:
        config: A YAML file, a bundled config's name or a mapping.
        out: The run folder.
        model: A name, a folder, or a model that is already loaded, which is left as it was.
        questions: A file or a dataset id, in place of the config's questions and tasks.
        limit: Take the first so many questions of each set.
        settings: Changes to the config, each as `a.b=value`.

    Returns:
        The run, with its results and report.
    """
    loaded = None
    if model is not None and not isinstance(model, str | os.PathLike):
        loaded = model if isinstance(model, Model) else load(model)
        model = loaded.name
    overrides = {"model": model, "questions": questions, "limit": limit}
    resolved = read_config(config, overrides, settings)
    if resolved.model is None:
        return score(resolved, out)
    if loaded:
        resolved = fitted_to(loaded, resolved)
    source = source_of(resolved)
    path = Path(out).expanduser().absolute()
    resolved = identity.with_stored_grader(path, resolved)
    identity.check_same_study(path, resolved, source.digest)
    model = prompted_for(loaded, resolved, path) if loaded else load_for(resolved, path)
    return study_of(model, resolved, source, path, discard=not loaded)


def study_of(
    model: Model, config: Config, source: Source, path: Path, discard: bool = False
) -> folder.Run:
    """Run the study on a loaded model. `discard` says that nobody will use that model again."""
    stored_limit = raising.stored_limit(folder.open_run(path)) if folder.is_run(path) else None
    servers = config.generation.server or model.servers
    model = model.with_server(servers, partial(identity.note_server, path))
    try:
        with graded_by(config.grader):
            study = _set_up(model, config, source, stored_limit)
            _use_model(study, source, path, discard)
        run = folder.open_run(path)
        return analyse(run, progress.aside) if processes.is_leader() else run
    except WriteError as error:
        advice = "Finished work is kept; make room and run the same command again."
        raise WriteError(f"{error} {advice}") from error


def rehearse(model: Model, config: Config, source: Sampled) -> None:
    """Make the checks of a study, and run nothing."""
    study = _set_up(model, config, source)
    estimate(study, source, source.shards(study))


def _set_up(
    model: Model, config: Config, source: Source, stored_limit: int | None = None
) -> ConfiguredStudy:
    """The study with its token limit, sampling and captures settled, and its instruments prepared.

    A config that names no token limit keeps the run's, if the run has one.
    """
    limit = config.generation.max_new_tokens or stored_limit or source.default_limit(model)
    config = config.changed("generation", max_new_tokens=limit)
    study = ConfiguredStudy(config, None, model, source.cases, source.sampling(config, model))
    needed = []
    for instrument in chosen(config):
        if instrument.prepare:
            study.call(instrument, instrument.prepare, traces=[])
        if instrument.captures:
            needed += study.call(instrument, instrument.captures)
    study.capture = [*needed, *config.capture]
    return study


def _use_model(study: ConfiguredStudy, source: Source, path: Path, discard: bool) -> None:
    """Do all that needs the model: the missing shards, then the instruments of one function."""
    shards = source.shards(study)
    _open_folder(study, source, shards, path)
    study.run = replace(folder.open_run(path), consulting=True)
    at_once = [entry for entry in chosen(study.config) if entry.summarizes_with_model]
    if not study.run.unmade_shards and not at_once:
        return
    with study.loaded.engine.frozen(restore=not discard):
        _make_shards(study, source, shards)
        if processes.is_leader():
            for instrument in at_once:
                progress.aside(f"Running {instrument.name.replace('_', ' ')}.")
                result = study.call(instrument, instrument.summarize, results=[])
                added.keep_result(study.run, instrument, result)


def _open_folder(study: ConfiguredStudy, source: Source, shards: Shards, path: Path) -> None:
    """Create the run, or check that the one there is the same study, and say what is left to do."""
    config = study.config
    manifest = identity.manifest_of(study, source, len(shards))
    to_make: Sequence[int] = range(len(shards))
    if folder.is_run(path):
        with folder.locked(path):
            run = folder.open_run(path)
            identity.check_same_model(run, manifest)
            to_make = [*run.unmade_shards, *raising.outdated_shards(run, config)]
    disk, cost = estimate(study, source, [shards[index] for index in to_make])
    free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    if disk > free:
        raise InputError(
            f"The run needs about {decimal(disk)}, and {path} has {decimal(free)} free. "
            "Capture fewer sites or positions, pool them, or choose another --out."
        )
    with folder.locked(path):  # another process may have begun the run meanwhile
        run = identity.begin_run(path, config, manifest)
        identity.check_same_model(run, manifest)
        raising.reopen(run, config)
        identity.complete_record(run, manifest["model"])
    if not processes.is_leader():
        return
    unmade = run.unmade_shards
    sentences = []
    if len(unmade) < len(shards):
        sentences.append(f"{len(shards) - len(unmade)} of {len(shards)} shards are stored already.")
    if any(folder.unfinished_path(path, index).is_dir() for index in unmade):
        sentences.append("Unfinished work is taken up where it was saved.")
    sentences.append(f"{study.loaded.name} on {study.loaded.device}. {cost}")
    progress.tell(" ".join([*sentences, *manifest["notes"]]))


def _make_shards(study: ConfiguredStudy, source: Source, shards: Shards) -> None:
    """Make each shard that no other process has claimed."""
    run = study.source
    seconds: list[float] = []
    with (
        progress.metering(source.activity, processes.is_leader()) as meter,
        closing(processes.claim(run.path, run.unmade_shards)) as claims,
    ):
        for index in claims:
            # Another process may have raised the limit.
            raising.check_limit(folder.open_run(run.path), study.config)
            start = time.monotonic()
            others = len(run.unmade_shards) - 1
            later = f"{others} more shard{'s' if others > 1 else ''}" if others else ""
            if others and seconds:
                later += f" (about {progress.duration(others * fmean(seconds))} for one process)"
            _make_shard(study, source, shards[index], index, meter, later)
            seconds.append(time.monotonic() - start)
            if not progress.is_watched():
                progress.tell(f"Stored shard {index}; {len(run.unmade_shards)} to go.")


def _make_shard(
    study: ConfiguredStudy,
    source: Source,
    inputs: Sequence[Any],
    index: int,
    meter: progress.Meter,
    later: str,
) -> None:
    """Generate, measure and store one shard. `later` tells of the work that follows it."""
    shard = folder.shard_path(study.source.path, index)
    unfinished = folder.unfinished_path(study.source.path, index)
    instruments = [instrument for instrument in chosen(study.config) if instrument.table]
    stages = [source.activity, *(entry.name.replace("_", " ") for entry in instruments)]

    def next_stage() -> None:
        meter.begin(stages.pop(0).capitalize())
        following = ", ".join(filter(None, [*stages, later]))
        meter.after = f"; then {following}" if following else ""

    with writing_to(shard), writing_shard(shard) as writer:
        next_stage()
        traces = source.produce(study, inputs, writer.spill, unfinished)
        traces = study.loaded.force_answers(traces, study.force)
        for instrument in instruments:
            next_stage()
            table = measuring.measure(study, instrument, traces, unfinished, meter)
            writer.write_table(instrument.name, table)
        writer.write_traces(traces)
    shutil.rmtree(unfinished, ignore_errors=True)
    with suppress(OSError):  # unless other shards are under way
        unfinished.parent.rmdir()
