"""Running a study: check everything, then generate, measure and store it a shard at a time."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from cotinterp import progress
from cotinterp.engine.facts import frozen, tokens_at_a_time
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import WriteError, writing_to
from cotinterp.runs import folder
from cotinterp.store.shards import writing_shard
from cotinterp.studies import identity, measuring, processes, raising
from cotinterp.studies.analysis import analyse
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import overrides_of, read_config
from cotinterp.studies.estimate import Cost, check_disk, estimate
from cotinterp.studies.instrument import Instrument
from cotinterp.studies.instruments import chosen
from cotinterp.studies.models import fitted_to, load_for, prompted_for
from cotinterp.studies.prompting import ranks
from cotinterp.studies.scoring import score
from cotinterp.studies.sources import Imported, Sampled, Setup, source_of
from cotinterp.traces.answers.graders import graded_by
from cotinterp.traces.trace import Trace, case_of


def run_study(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    model: Any = None,
    questions: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> folder.Run:
    """Run a study into `out`, or resume the one that is there. This is `cotinterp run`.

    `config` is a YAML file, a bundled config's name or a mapping. `settings` are `a.b=value`.
    `model` is a name, a folder, or a model that is already loaded, which is left as it was.
    Several processes may share the work; only the first of them waits for the results.
    """
    loaded = None
    if model is not None and not isinstance(model, str | os.PathLike):
        loaded = model if isinstance(model, Model) else load(model)
        model = loaded.name
    resolved = read_config(config, overrides_of(model, questions, limit), settings)
    if resolved.model is None:
        return score(resolved, out)
    if loaded:
        resolved = fitted_to(loaded, resolved)
    source, path = source_of(resolved), Path(out).expanduser().absolute()
    resolved = identity.with_own_grader(path, resolved)
    identity.check_same_study(path, resolved, source.digest)
    if loaded:
        return study_of(prompted_for(loaded, resolved, path), resolved, source, path)
    return study_of(load_for(resolved, path), resolved, source, path, discard=True)


def study_of(
    model: Model, config: Config, source: Sampled | Imported, path: Path, discard: bool = False
) -> folder.Run:
    """Run the study on a loaded model. `discard` says that nobody will use that model again."""
    try:
        with graded_by(config.grader):
            setup = _set_up(model, config, source, raising.stored_limit(path))
            _collect(setup, source, path, discard)
        run = folder.open_run(path)
        return analyse(run, progress.aside) if processes.is_leader() else run
    except WriteError as error:
        advice = "Finished work is kept; make room and run the same command again."
        raise WriteError(f"{error} {advice}") from error


def rehearse(model: Model, config: Config, source: Sampled) -> None:
    """Make the checks of a study, and run nothing."""
    setup = _set_up(model, config, source)
    _cost(setup, source, source.shards(setup))


def _set_up(
    model: Model, config: Config, source: Sampled | Imported, stored_limit: int | None = None
) -> Setup:
    """A config that names no token limit keeps the run's own, if the run has one."""
    if config.generation.max_new_tokens is None and stored_limit:
        config = _with_limit(config, stored_limit)
    config = _with_limit(config, source.limit(config, model))
    setup = Setup(config, model, source.sampling(config, model), config.capture)
    needed = [name for _, tool, own in chosen(config) for name in tool.prepare(setup, own)]
    return replace(setup, capture=[*needed, *config.capture])


def _with_limit(config: Config, limit: int | None) -> Config:
    generation = config.generation.model_copy(update={"max_new_tokens": limit})
    return config.model_copy(update={"generation": generation})


def _cost(setup: Setup, source: Any, shards: Sequence[Sequence[Any]]) -> Cost:
    sizes = [size for shard in shards for size in source.sizes(setup, shard)]
    return estimate(setup.model, sizes, setup.capture, isinstance(source, Sampled))


def _unmade(path: Path, count: int) -> list[int]:
    return [index for index in range(count) if not folder.shard_path(path, index).is_dir()]


def _collect(setup: Setup, source: Any, path: Path, discard: bool) -> None:
    shards, config = source.shards(setup), setup.config
    manifest = identity.manifest_of(setup, source, len(shards))
    identity.check_same_model(path, manifest)
    with folder.locked(path) if folder.is_run(path) else nullcontext():
        to_make = [*_unmade(path, len(shards)), *raising.outdated_shards(path, config)]
    cost = _cost(setup, source, [shards[index] for index in to_make])
    check_disk(cost, path)
    with folder.locked(path):  # another process may have begun the run meanwhile
        identity.check_same_study(path, config, source.digest)
        identity.check_same_model(path, manifest)
        raising.reopen(path, config)
        if not folder.is_run(path):
            folder.create_run(path, config.model_dump(mode="json"), manifest)
        elif _unmade(path, len(shards)):
            identity.complete_record(path, manifest["model"])
    if processes.is_leader():
        opening = f"{_resuming(path)}{setup.model.name} on {setup.model.device}. {cost}"
        progress.tell(" ".join([opening, *manifest["notes"]]))
    if _unmade(path, len(shards)):
        with frozen(setup.model, restore=not discard):
            _make_shards(replace(setup, path=path), source, shards, path)


def _resuming(path: Path) -> str:
    """What an earlier start has left, as the opening of a message."""
    run = folder.open_run(path)
    count = run.manifest["shards"]
    unmade = _unmade(path, count)
    told = f"{count - len(unmade)} of {count} shards are stored already. " * (len(unmade) < count)
    if any(folder.unfinished_path(path, index).is_dir() for index in unmade):
        told += "Unfinished work is taken up where it was saved. "
    return told


def _make_shards(setup: Setup, source: Any, shards: Sequence[Sequence[Any]], path: Path) -> None:
    places, seconds = ranks(source.cases), list[float]()
    with (
        progress.metering(source.activity, processes.is_leader()) as meter,
        closing(processes.claim(path, _unmade(path, len(shards)))) as claims,
    ):
        for index in claims:
            raising.check_limit(path, setup.config)  # another process may have raised it
            start, others = time.monotonic(), len(_unmade(path, len(shards))) - 1
            later = f"{others} more shard{'s' * (others > 1)}" if others else ""
            if others and seconds:
                later += f" (about {progress.duration(others * fmean(seconds))} for one process)"
            _make_shard(setup, source, shards[index], places, path, index, meter, later)
            seconds.append(time.monotonic() - start)
            if not progress.is_watched():
                progress.tell(f"Stored shard {index}; {len(_unmade(path, len(shards)))} to go.")


def _make_shard(
    setup: Setup,
    source: Any,
    inputs: Sequence[Any],
    places: Mapping[tuple[str, str], int],
    path: Path,
    index: int,
    meter: progress.Meter,
    later: str,
) -> None:
    """Generate, measure and store one shard. `later` tells of the work that follows it."""
    config, model = setup.config, setup.model
    shard, unfinished = folder.shard_path(path, index), folder.unfinished_path(path, index)
    measured = [(name, tool, own) for name, tool, own in chosen(config) if tool.measure]
    stages = [source.activity, *(name.replace("_", " ") for name, _, _ in measured)]

    def next_stage() -> None:
        meter.begin(stages.pop(0).capitalize())
        following = ", ".join(filter(None, [*stages, later]))
        meter.after = following and f"; then {following}"

    with writing_to(shard), writing_shard(shard) as writer:
        next_stage()
        traces = source.produce(setup, inputs, writer.spill, unfinished)
        traces = model.force_answers(traces, config.generation.force)
        for name, tool, own in measured:
            next_stage()
            limit = getattr(own, "limit", None) or len(places)
            first = [trace for trace in traces if places[case_of(trace).group] < limit]
            writer.write_table(name, _measure(setup, name, tool, own, first, unfinished, meter))
        writer.write_traces(traces)
    shutil.rmtree(unfinished, ignore_errors=True)
    with suppress(OSError):  # unless other shards are under way
        unfinished.parent.rmdir()


def _measure(
    setup: Setup,
    name: str,
    tool: Instrument,
    section: Any,
    traces: Sequence[Trace],
    unfinished: Path,
    meter: progress.Meter,
) -> pd.DataFrame:
    def measure(some: Sequence[Trace]) -> pd.DataFrame:
        assert tool.measure is not None
        return tool.measure(setup, some, section)

    if tool.reads != "question":
        return measuring.measure_whole(name, measure, traces, unfinished)
    tokens = tokens_at_a_time(setup.model)
    return measuring.measure_by_question(name, measure, traces, unfinished, tokens, meter)
