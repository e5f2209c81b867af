"""A training folder, and the study that each of its checkpoints gets."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

from cotinterp.engine.facts import identity as model_identity
from cotinterp.engine.identity import changes
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.runs import folder
from cotinterp.section import differences
from cotinterp.studies import identity
from cotinterp.studies.config_file import stored_config
from cotinterp.studies.runner import study_of
from cotinterp.studies.sources import Sampled
from cotinterp.training.config import TrainingConfig
from cotinterp.training.independence import warnings_of

_FREE = {"steps", "batch_size", "patience", "checkpoint_every"}
"""The keys of `training` that a resumed run may change."""


def check_folder(path: Path, config: TrainingConfig, facts: Mapping[str, Any]) -> None:
    """Refuse a folder that holds anything else. `facts` say what its manifest must hold."""
    if not folder.is_run(path):
        folder.check_vacant(path)
        return
    run = folder.open_run(path)
    if folder.TRAINING not in run.manifest:
        raise InputError(f"{path} holds a run without checkpoints. Choose another --out.")
    old, new = (
        identity.decisive(c, training=_FREE) for c in (stored_config(run, TrainingConfig), config)
    )
    stored = run.manifest[folder.TRAINING]
    if stored["trained_here"] != facts["trained_here"]:
        made = "trained in it" if stored["trained_here"] else "trained elsewhere"
        identity.refuse(path, [f"its checkpoints were {made}"])
    identity.refuse(path, differences(old, new))
    identity.refuse(path, differences({key: stored.get(key) for key in facts}, dict(facts)))


def open_folder(
    path: Path, config: TrainingConfig, facts: Mapping[str, Any], model: Mapping[str, Any]
) -> folder.Run:
    with folder.locked(path):
        check_folder(path, config, facts)
        resolved = config.model_dump(mode="json")
        if folder.is_run(path):
            folder.write_config(path, resolved)
        else:
            own = {"model": dict(model), "sampling": {}, "notes": [], folder.TRAINING: dict(facts)}
            packages = ("trl", "peft") if facts["trained_here"] else ()
            folder.create_run(path, resolved, identity.bare_manifest(0, [], *packages) | own)
    return folder.open_run(path)


def is_evaluated(path: Path, step: int) -> bool:
    return (folder.evaluation_path(path, step) / "results.json").is_file()


def evaluate(path: Path, config: TrainingConfig, source: Sampled, step: int, model: Model) -> None:
    """Several processes share the work. A step that is done must have had the same weights."""
    own = folder.evaluation_path(path, step)
    if folder.is_run(own):
        run = folder.open_run(own)
        for change in changes(run.manifest["model"], model_identity(model)):
            raise InputError(
                f"{path} already holds step {step}, of another model than {model.name}: {change}. "
                "Choose another folder."
            )
    if not is_evaluated(path, step):
        named = run.config["model"] if folder.is_run(own) else model.name
        if config.training and step:  # its report and scorecard may be read without the folder's
            source = copy(source)
            source.notes = [*source.notes, *warnings_of(config, config.training)]
        study_of(model, config.study(named), source, own)
