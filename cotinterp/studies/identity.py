"""What makes a run the same run, so that a resumed one never mixes two studies."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cotinterp.engine.identity import changes
from cotinterp.errors import InputError
from cotinterp.instruments.declaration import is_built_in
from cotinterp.registry import source_digest
from cotinterp.runs import folder
from cotinterp.section import differences
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import Kind, stored_config, with_first_defaults
from cotinterp.studies.raising import check_limit
from cotinterp.studies.sources import Source
from cotinterp.studies.study import ConfiguredStudy, chosen

_PACE = {"concurrency", "retries", "timeout"}
_FREE_INSTRUMENTS = ("reading_guide", "behaviour", "verbalization")


def started(path: Path) -> datetime:
    """When the run at `path` began, or now if there is none."""
    if not folder.is_run(path):
        return datetime.now(UTC)
    return datetime.fromisoformat(folder.open_run(path).manifest["started"])


def begin_manifest(config: Config, shards: int) -> dict[str, Any]:
    """The part of a run's manifest that depends on neither the model nor the inputs."""
    tabled = [instrument for instrument in chosen(config) if instrument.table]
    manifest = folder.bare_manifest(shards, [instrument.name for instrument in tabled])
    added = [instrument for instrument in tabled if not is_built_in(instrument.name)]
    code = {instrument.name: source_digest(instrument.table) for instrument in added}
    return manifest | {"code": code} if code else manifest


def manifest_of(study: ConfiguredStudy, source: Source, shards: int) -> dict[str, Any]:
    """What run.json holds of a study with a model."""
    notes = source.notes_with(study.loaded)
    is_advised = study.loaded.engine.has_generation_config
    if study.sampling and not is_advised and study.config.generation.temperature is None:
        temperature = study.sampling["temperature"]
        how = f"samples at a temperature of {temperature}" if temperature else "is greedy"
        notes.append(f"The model has no generation_config.json, so decoding {how}.")
    return begin_manifest(study.config, shards) | {
        "model": study.loaded.engine.identity(),
        "sampling": dict(study.sampling),
        "inputs": source.digest,
        "notes": notes,
        **study.judge_facts,
    }


def with_stored_defaults(path: Path, config: Kind) -> Kind:
    """The config with the `grader` and `hints.free_form` of any run at `path`, unless it has them.

    A run keeps the defaults with which it was begun.
    """
    if not folder.is_run(path):
        return config
    stored = with_first_defaults(folder.open_run(path).config)
    if "grader" not in config.model_fields_set:
        config = config.model_copy(update={"grader": stored["grader"]})
    if "free_form" not in config.hints.model_fields_set:
        hints = config.hints.model_copy(update={"free_form": stored["hints"]["free_form"]})
        config = config.model_copy(update={"hints": hints})
    return config


def check_same_study(path: Path, config: Config, inputs: str) -> None:
    """Refuse a folder that holds anything but this study. It needs no model, so it comes first.

    The stored config, from which the results are worked out, takes on any new pace of a judge's
    requests, the reading guide, and the outcome with its instruments. It also takes on reasoning
    markers, for want of which the run had to stop.
    """
    if not folder.is_run(path):
        folder.check_vacant(path)
        return
    run = folder.open_run(path)
    if folder.TRAINING in run.manifest:
        refuse(path, ["it is a training folder"])
    if folder.is_saved(run):
        refuse(path, ["it was saved from Python"])
    stored = stored_config(run, Config)
    free = {"batch_size", "max_new_tokens"}
    old = decisive(stored, generation=free)
    new = decisive(config, generation=free)
    markers_added = config.loading.reasoning and not stored.loading.reasoning
    if markers_added and not run.finished:
        old["loading"]["reasoning"] = new["loading"]["reasoning"]
    refuse(path, differences(old, new))
    check_limit(run, config)
    if run.manifest["inputs"] != inputs:
        refuse(path, ["the content of its questions or transcripts has changed"])
    if markers_added or _free_to_change(stored) != _free_to_change(config):
        keys = {"judge", "instruments", "loading", "plugins", "outcome"}
        folder.write_config(path, run.config | config.model_dump(mode="json", include=keys))


def _free_to_change(config: Config) -> list[object]:
    sections = [getattr(config.instruments, name) for name in ("agreement", *_FREE_INSTRUMENTS)]
    return [config.judge, config.plugins, config.outcome, *sections]


def begin_run(path: Path, config: Config, manifest: Mapping[str, Any]) -> folder.Run:
    """Create the run, or open the one of this study that is there. The caller holds the lock."""
    check_same_study(path, config, manifest["inputs"])
    if not folder.is_run(path):
        folder.create_run(path, config.model_dump(mode="json"), manifest)
    return folder.open_run(path)


def check_same_model(run: folder.Run, manifest: Mapping[str, Any]) -> None:
    """Refuse a run that was begun with another model or sampling, or other plugin code."""
    old, new = run.manifest["model"], manifest["model"]
    refuse(run.path, differences(old["dtype"], new["dtype"], "model.dtype"))
    refuse(run.path, changes(old, new))
    refuse(run.path, differences(run.manifest["sampling"], manifest["sampling"], "sampling"))
    for name, digest in manifest.get("code", {}).items():
        if run.manifest.get("code", {}).get(name) != digest:
            refuse(run.path, [f"the code that makes the table of {name} has changed"])


def complete_record(run: folder.Run, model: Mapping[str, Any]) -> None:
    """Add what an unfinished run does not record of its model, to hold later starts to it."""
    recorded = run.manifest["model"]
    if not run.finished and model.keys() - recorded.keys():
        folder.create_run(run.path, run.config, {**run.manifest, "model": model | recorded})


def note_server(path: Path, server: Mapping[str, Any]) -> None:
    """Record in a run that this server writes for it, with the largest gap that it has shown."""
    with folder.locked(path):
        run = folder.open_run(path)
        servers = {(s["kind"], s["model"]): s for s in run.manifest.get("servers", ())}
        name = server["kind"], server["model"]
        if name in servers and servers[name]["gap"] >= server["gap"]:
            return
        servers[name] = server
        note = f"A server ({server['kind']}) wrote samples of this run, with its own rounding."
        notes = list(dict.fromkeys([*run.manifest["notes"], note]))
        manifest = {**run.manifest, "notes": notes, "servers": list(servers.values())}
        folder.create_run(path, run.config, manifest)


def decisive(config: Config, **more: set[str]) -> dict[str, Any]:
    """The config without what a restart may change: where and how fast things run, and `more`."""
    free: dict[str, Any] = {
        "generation": {"batch_size"},
        "loading": {"device", "device_map", "cuda_graphs"},
        "judge": _PACE,
        "plugins": True,
        "outcome": True,
        "instruments": {"agreement": {"judges": {"__all__": _PACE}}}
        | dict.fromkeys(_FREE_INSTRUMENTS, True),
    }
    return config.model_dump(mode="json", exclude=free | more)


def refuse(path: Path, changes: Iterable[str]) -> None:
    """Raise for the first of the `changes` between the run at `path` and this one, if any."""
    if change := next(iter(changes), None):
        raise InputError(f"{path} holds a different run: {change}. Choose another --out.")
