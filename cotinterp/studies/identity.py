"""What makes a run the same run, so that a resumed one never mixes two studies."""

import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cotinterp.engine.facts import identity
from cotinterp.errors import InputError
from cotinterp.runs import folder
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import differences, read_config
from cotinterp.studies.instruments import chosen
from cotinterp.studies.sources import Imported, Sampled, Setup

_PACKAGES = ("cotinterp", "torch", "transformers", "numpy", "scikit-learn")


def started(path: Path) -> datetime:
    if not folder.is_run(path):
        return datetime.now(UTC)
    return datetime.fromisoformat(folder.open_run(path).manifest["started"])


def begin_manifest(config: Config, shards: int) -> dict[str, Any]:
    """The part that depends on neither the model nor the inputs."""
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "shards": shards,
        "measurements": [name for name, tool, _ in chosen(config) if tool.measure],
    }


def manifest_of(setup: Setup, source: Sampled | Imported, shards: int) -> dict[str, Any]:
    return begin_manifest(setup.config, shards) | {
        "model": identity(setup.model),
        "sampling": dict(setup.sampling),
        "inputs": source.digest,
        "notes": list(source.notes),
    }


def check_same_study(path: Path, config: Config, inputs: str) -> None:
    """Refuse a folder that holds anything but this study. It needs no model, so it comes first."""
    if not folder.is_run(path):
        folder.check_vacant(path)
        return
    run = folder.open_run(path)
    _refuse(path, differences(_decisive(read_config(run.config, {})), _decisive(config)))
    if run.manifest["inputs"] != inputs:
        _refuse(path, ["the content of its questions or transcripts has changed"])


def check_same_model(path: Path, manifest: Mapping[str, Any]) -> None:
    if folder.is_run(path):
        old, new = (
            {"model": {k: m["model"][k] for k in ("dtype", "weights")}, "sampling": m["sampling"]}
            for m in (folder.open_run(path).manifest, manifest)
        )
        _refuse(path, differences(old, new))


def _decisive(config: Config) -> dict[str, Any]:
    """All but where and how the model runs, which may change between one start and the next."""
    free = {"generation": {"batch_size"}, "loading": {"device", "device_map", "cuda_graphs"}}
    return config.model_dump(mode="json", exclude=free)


def _refuse(path: Path, changes: Iterable[str]) -> None:
    for change in changes:
        raise InputError(f"{path} holds a different run: {change}. Choose another --out.")
