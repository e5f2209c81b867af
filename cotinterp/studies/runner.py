"""Running a study: check everything, then generate, measure and store it a shard at a time."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from safetensors import SafetensorError

from cotinterp.engine.facts import frozen, identity
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.runs import folder
from cotinterp.store.shards import write_shard
from cotinterp.studies.analysis import analyse
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import differences, read_config
from cotinterp.studies.estimate import check_disk, estimate
from cotinterp.studies.instruments import chosen
from cotinterp.studies.prompting import digest, into_shards, study_prompts
from cotinterp.traces.case import Prompt

_PACKAGES = ("cotinterp", "torch", "transformers", "numpy", "scikit-learn")
_MUST_MATCH = ("weights", "dtype")


@dataclass(frozen=True)
class _Study:
    """A config, with what it leaves to the model filled in."""

    config: Config
    model: Model
    sampling: Mapping[str, Any]
    capture: Sequence[str]


def run_study(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    questions: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> folder.Run:
    """Run a study into `out`, or resume the one that is there. This is `cotinterp run`.

    `config` is a YAML file, a bundled config's name or a mapping. `settings` are `a.b=value`.
    """
    paths = {"model": model, "questions": questions}
    overrides = {key: os.fspath(path) for key, path in paths.items() if path is not None}
    resolved = read_config(config, overrides | {"limit": limit}, settings)
    sets, path = study_prompts(resolved), Path(out).expanduser().absolute()
    earlier = _earlier_run(path, resolved, digest(sets))
    if earlier is None or not earlier.finished:
        _collect(resolved, sets, path, earlier)
    with folder.locked(path):
        return analyse(folder.open_run(path))


def _earlier_run(path: Path, config: Config, prompts: str) -> folder.Run | None:
    if not folder.is_run(path):
        folder.check_vacant(path)
        return None
    run = folder.open_run(path)
    old, new = (c.model_dump(mode="json") for c in (read_config(run.config, {}), config))
    for side in (old, new):
        del side["generation"]["batch_size"]  # it may have to shrink after running out of memory
    _refuse_changes(path, list(differences(old, new)))
    if run.manifest["prompts"] != prompts:
        _refuse_changes(path, ["the content of its questions has changed"])
    return run


def _refuse_changes(path: Path, changes: Sequence[str]) -> None:
    if changes:
        raise InputError(f"{path} holds a different run: {changes[0]}. Choose another --out.")


def _collect(
    config: Config, sets: Sequence[Sequence[Prompt]], path: Path, earlier: folder.Run | None
) -> None:
    started = datetime.fromisoformat(earlier.manifest["started"]) if earlier else datetime.now(UTC)
    study = _prepare(config, started)
    samples = study.sampling["samples"]
    shards = into_shards(sets, samples, config.shard_size)
    manifest = _manifest(study, started, len(shards), digest(sets))
    if earlier is not None:
        old, new = (_must_match(m) for m in (earlier.manifest, manifest))
        _refuse_changes(path, list(differences(old, new)))
    waiting = {i: s for i, s in enumerate(shards) if not folder.shard_path(path, i).is_dir()}
    prompts = [prompt for shard in waiting.values() for prompt in shard]
    cost = estimate(study.model, prompts, samples, config.generation.max_new_tokens, study.capture)
    check_disk(cost, path)
    console = Console(stderr=True, markup=False, highlight=False)
    done = (
        f"Resuming after {len(shards) - len(waiting)} of {len(shards)} shards. " if earlier else ""
    )
    console.print(f"{done}{study.model.name} on {study.model.device}. {cost}", soft_wrap=True)
    with folder.locked(path):
        if earlier is None and folder.is_run(path):
            raise InputError(f"Another process has begun a run in {path}.")
        if earlier is None:
            folder.create_run(path, config.model_dump(mode="json"), manifest)
        _run_shards(study, waiting, path, console)


def _prepare(config: Config, started: datetime) -> _Study:
    options = config.loading.model_dump()
    # Some chat templates write today's date into the prompt. A run keeps the day that it began.
    options["template_options"] |= {"strftime_now": started.strftime}
    model, wanted = load(config.model, **options), config.generation
    sampling = {
        name: default if getattr(wanted, name) is None else getattr(wanted, name)
        for name, default in model.sampling.items()
    }
    sampling["samples"] = wanted.samples or (2 if sampling["temperature"] else 1)
    needed = [name for _, tool, own in chosen(config) for name in tool.prepare(model, own)]
    return _Study(config, model, sampling, [*needed, *config.capture])


def _manifest(study: _Study, started: datetime, shards: int, prompts: str) -> dict[str, Any]:
    return {
        "started": started.isoformat(timespec="seconds"),
        "model": identity(study.model),
        "sampling": dict(study.sampling),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "prompts": prompts,
        "shards": shards,
        "measurements": [name for name, tool, _ in chosen(study.config) if tool.measure],
    }


def _must_match(manifest: Mapping[str, Any]) -> dict[str, Any]:
    model = {key: manifest["model"][key] for key in _MUST_MATCH}
    return {"model": model, "sampling": manifest["sampling"]}


def _run_shards(
    study: _Study, shards: Mapping[int, Sequence[Prompt]], path: Path, console: Console
) -> None:
    config, model, generation = study.config, study.model, study.config.generation
    measuring = [(name, tool.measure, own) for name, tool, own in chosen(config) if tool.measure]
    total = study.sampling["samples"] * sum(map(len, shards.values()))
    columns = (*Progress.get_default_columns(), TextColumn("left, after"), TimeElapsedColumn())
    with Progress(*columns, console=console, speed_estimate_period=3600) as bar, frozen(model):
        task, stored = bar.add_task("", total=total * (1 + len(measuring))), 0
        for index, prompts in shards.items():
            bar.update(task, description="reasoning")
            traces = model.generate(
                prompts,
                generation.max_new_tokens,
                seed=config.seed,
                batch_size=generation.batch_size,
                capture=study.capture,
                stop=generation.stop,
                on_finish=lambda trace: bar.advance(task),
                **study.sampling,
            )
            traces, tables = model.force_answers(traces, generation.force), {}
            for name, measure, own in measuring:
                bar.update(task, description=name.replace("_", " "))
                tables[name] = measure(model, traces, config, own)
                bar.advance(task, len(traces))
            try:
                write_shard(folder.shard_path(path, index), traces, tables)
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"Cannot write to {path}: {error}. Finished work is kept; make room and run "
                    "the same command again."
                ) from error
            stored += len(traces)
            if not console.is_terminal and not console.is_jupyter:  # a log shows no bar
                console.print(f"Stored {stored:,} of {total:,} traces.")
