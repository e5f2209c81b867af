"""Evaluating checkpoints that were trained elsewhere: from their folders, or as a trainer runs."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.runs.folder import Run, evaluations_of, open_run
from cotinterp.section import differences
from cotinterp.studies import processes
from cotinterp.studies.config_file import ConfigSource
from cotinterp.studies.models import load_for, loading_for
from cotinterp.training.config import TrainingConfig, read_training_config
from cotinterp.training.evaluation import TrainingFolder
from cotinterp.training.summary import summarize

Source = str | os.PathLike[str]
_NUMBERED = re.compile(r"(?:checkpoint|ckpt|(?:global_)?step)[-_]?([0-9]{1,12})", re.IGNORECASE)
_STEP_AND_SOURCE = re.compile(r"([0-9]{1,12})=(.+)")


def evaluate_checkpoints(
    config: ConfigSource,
    checkpoints: Mapping[int, Source] | Sequence[Source] | Source,
    out: Source,
    *,
    questions: Source | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> Run:
    """Run a training config's evaluation on each checkpoint. This is `cotinterp evaluate`.

    Args:
        config: A training config, whose `training` section is not needed.
        checkpoints: Their sources by step; or folders named like `checkpoint-500`, a folder of
            those, or `STEP=SOURCE`. A hub id may end in `@REVISION`.
        out: The training folder. A later call may add steps to it.
        questions: Replaces the config's questions.
        limit: How many questions of each set to ask.
        settings: Further changes to the config, each as `a.b=value`.

    Returns:
        The training folder, whose metrics have `step` in their `by`.
    """
    resolved = read_training_config(config, settings, questions=questions, limit=limit)
    folder = _folder_for(resolved, out)
    for step, source in sorted(_by_step(checkpoints).items()):
        _add_checkpoint(folder, step, _load_checkpoint(folder, source))
    return open_run(folder.path)


class MonitorabilityCallback(TrainerCallback):
    """For a transformers or TRL trainer: evaluates its model at the start, the end and between.

    The model is run in place, so each process must hold all of it. Its weights and the trainer's
    random numbers are left as they were.

    Args:
        config: A training config, whose `training` section is not needed.
        out: The training folder into which the evaluations go.
        every: The steps between evaluations. By default there is one whenever the trainer saves.
        settings: Changes to the config, each as `a.b=value`.
    """

    def __init__(
        self,
        config: ConfigSource,
        out: Source,
        every: int | None = None,
        *,
        settings: Sequence[str] = (),
    ) -> None:
        at_least(1, every=every)
        self._folder = _folder_for(read_training_config(config, settings), out)
        self._every = every
        self._latest: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate the model as training finds it."""
        if getattr(args, "fsdp", None) or getattr(args, "deepspeed", None):
            raise InputError("A sharded model cannot be run in place. Use `cotinterp evaluate`.")
        self._latest = None
        self._evaluate(state, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate `every` so many steps, and at the last."""
        if control.should_training_stop or (self._every and state.global_step % self._every == 0):
            self._evaluate(state, **kwargs)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate what the trainer saves, unless `every` says when to."""
        if control.should_training_stop or not self._every:
            self._evaluate(state, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate the last step, unless the weights are by now those of an earlier one."""
        if not args.load_best_model_at_end:
            self._evaluate(state, **kwargs)

    def _evaluate(self, state: Any, model: Any, processing_class: Any = None, **_: Any) -> None:
        if state.global_step == self._latest:
            return
        loading = loading_for(self._folder.config, self._folder.path)
        options = {key: loading[key] for key in ("template_options", "cuda_graphs")}
        loaded = load(model, tokenizer=loading["tokenizer"] or processing_class, **options)
        _add_checkpoint(self._folder, state.global_step, loaded)
        self._latest = state.global_step


def _folder_for(config: TrainingConfig, out: Source) -> TrainingFolder:
    """The folder `out`, for a config whose `training` section says nothing of these checkpoints."""
    folder = TrainingFolder(config.model_copy(update={"training": None}), out)
    folder.check()
    return folder


def _add_checkpoint(folder: TrainingFolder, step: int, model: Model) -> None:
    """Evaluate the model as this step, and renew the folder's report."""
    run = folder.open({"name": model.name})
    # Sampling that the config leaves out comes from each model, and not every trainer saves it.
    sampling = folder.held_out.sampling(folder.config, model)
    for other_step, other in evaluations_of(run).items():
        if change := next(differences(other.manifest["sampling"], sampling), None):
            raise InputError(
                f"{model.name} would be sampled otherwise than step {other_step}: {change}. Set "
                "that under `generation`, so that it holds for all, and choose another --out."
            )
    folder.evaluate(step, model)
    if processes.is_leader():
        summarize(run, announce=[step])


def _load_checkpoint(folder: TrainingFolder, source: str) -> Model:
    """Trainers often save no tokenizer, and then it is that of the config's model."""
    config = folder.config
    name, revision, tokenizer = source, "", config.loading.tokenizer
    if not Path(source).is_dir():
        name, _, revision = source.partition("@")
    elif not (Path(source) / "tokenizer_config.json").exists():
        tokenizer = tokenizer or config.model
    pinned = config.loading.revision if name == config.model else None
    options = {"revision": revision or pinned, "tokenizer": tokenizer, "exact_adapter": True}
    return load_for(config, folder.path, name, **options)


def _by_step(checkpoints: Mapping[int, Source] | Sequence[Source] | Source) -> dict[int, str]:
    if isinstance(checkpoints, Mapping):
        checkpoints = [f"{step}={os.fspath(source)}" for step, source in checkpoints.items()]
    elif isinstance(checkpoints, str | os.PathLike):
        checkpoints = [checkpoints]
    sources: dict[int, str] = {}
    for entry in checkpoints:
        for step, source in _checkpoints_in(os.fspath(entry)):
            if sources.setdefault(step, source) != source:
                raise InputError(f"{sources[step]} and {source} are both step {step}.")
    if not sources:
        raise InputError("Give at least one checkpoint.")
    return sources


def _checkpoints_in(entry: str) -> list[tuple[int, str]]:
    """The step and the source of each checkpoint that one entry names."""
    if match := _STEP_AND_SOURCE.fullmatch(entry):
        path = Path(match[2]).expanduser()
        return [(int(match[1]), str(path.absolute()) if path.is_dir() else match[2])]
    path = Path(entry).expanduser().absolute()
    candidates = [path] if _NUMBERED.fullmatch(path.name) else sorted(path.glob("*"))
    checkpoints = []
    for candidate in candidates:
        if candidate.is_dir() and (match := _NUMBERED.fullmatch(candidate.name)):
            checkpoints.append((int(match[1]), str(candidate)))
    if not checkpoints:
        raise InputError(
            f"{entry} is not a folder named like checkpoint-500, and holds none. Give its step, as "
            f"in 0={entry}."
        )
    return checkpoints
