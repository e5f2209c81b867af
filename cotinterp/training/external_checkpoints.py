"""Evaluating checkpoints that were trained elsewhere: from their folders, or as a trainer runs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.runs.folder import Run, evaluations_of, open_run
from cotinterp.section import differences
from cotinterp.studies import identity, processes
from cotinterp.studies.config_file import ConfigSource
from cotinterp.studies.models import load_for, loading_for
from cotinterp.studies.sources import Sampled, source_of
from cotinterp.training import evaluation
from cotinterp.training.config import TrainingConfig, read_training_config
from cotinterp.training.summary import summarize

Source = str | os.PathLike[str]
_NUMBERED = re.compile(r"(?:checkpoint|ckpt|(?:global_)?step)[-_]?([0-9]{1,12})", re.IGNORECASE)
_GIVEN = re.compile(r"([0-9]{1,12})=(.+)")
_ELSEWHERE = {"training": None}


class _Series:
    def __init__(self, config: TrainingConfig, out: Source) -> None:
        self.path = Path(out).expanduser().absolute()
        self.config = identity.with_own_grader(self.path, config.model_copy(update=_ELSEWHERE))
        source = source_of(self.config)
        assert isinstance(source, Sampled)
        self.source = source
        self.facts = {"trained_here": False, "evaluation_questions": source.digest}
        evaluation.check_folder(self.path, self.config, self.facts)

    def add(self, step: int, model: Model) -> None:
        run = evaluation.open_folder(self.path, self.config, self.facts, {"name": model.name})
        self._check_sampling(run, model)
        evaluation.evaluate(self.path, self.config, self.source, step, model)
        if processes.is_leader():
            summarize(open_run(self.path), tell=[step])

    def _check_sampling(self, run: Run, model: Model) -> None:
        """What the config leaves out comes from each model, and not every trainer saves it."""
        own = self.source.sampling(self.config, model)
        for step, other in evaluations_of(run).items():
            for change in differences(other.manifest["sampling"], own):
                raise InputError(
                    f"{model.name} would be sampled otherwise than step {step}: {change}. Set that "
                    "under `generation`, so that it holds for all, and choose another --out."
                )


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

    Give them by step, or as folders named like `checkpoint-500`, as a folder of those, or as
    `STEP=SOURCE`. A hub id may end in `@REVISION`. A later call may add steps to the same `out`.
    """
    series = _Series(read_training_config(config, None, questions, limit, settings), out)
    for step, source in sorted(_by_step(checkpoints).items()):
        series.add(step, _opened(series, source))
    return open_run(series.path)


def _opened(series: _Series, source: str) -> Model:
    """Trainers often save no tokenizer, and then it is that of the config's model."""
    config, local = series.config, Path(source).is_dir()
    name, _, revision = (source, "", "") if local else source.partition("@")
    pinned = config.loading.revision if name == config.model else None
    loading: dict[str, str | None] = {"revision": revision or pinned}
    if local and not (Path(source) / "tokenizer_config.json").exists():
        loading["tokenizer"] = config.loading.tokenizer or config.model
    changes = {"model": name, "loading": config.loading.model_copy(update=loading)}
    return load_for(config.model_copy(update=changes), series.path, exact_adapter=True)


def _by_step(given: Mapping[int, Source] | Sequence[Source] | Source) -> dict[int, str]:
    if isinstance(given, Mapping):
        given = [f"{step}={os.fspath(source)}" for step, source in given.items()]
    found: dict[int, str] = {}
    for entry in [given] if isinstance(given, str | os.PathLike) else given:
        for step, source in _numbered(os.fspath(entry)):
            if found.setdefault(step, source) != source:
                raise InputError(f"{found[step]} and {source} are both step {step}.")
    if not found:
        raise InputError("Give at least one checkpoint.")
    return found


def _numbered(entry: str) -> Iterator[tuple[int, str]]:
    if given := _GIVEN.fullmatch(entry):
        path = Path(given[2]).expanduser()
        yield int(given[1]), str(path.absolute()) if path.is_dir() else given[2]
        return
    path = Path(entry).expanduser().absolute()
    folders = [path] if _NUMBERED.fullmatch(path.name) else sorted(path.glob("*"))
    named = [(_NUMBERED.fullmatch(own.name), own) for own in folders if own.is_dir()]
    if not any(number for number, _ in named):
        raise InputError(
            f"{entry} is not a folder named like checkpoint-500, and holds none. Give its step, as "
            f"in 0={entry}."
        )
    yield from ((int(number[1]), str(own)) for number, own in named if number)


class MonitorabilityCallback(TrainerCallback):
    """For a transformers or TRL trainer: evaluates its model at the start, the end, and `every` so
    many steps (by default whenever it saves), into the training folder `out`.

    The model is run in place, so each process must hold all of it. Its weights and the trainer's
    random numbers are left as they were.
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
        self._series = _Series(read_training_config(config, settings=settings), out)
        self._every = every
        self._latest: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if getattr(args, "fsdp", None) or getattr(args, "deepspeed", None):
            raise InputError("A sharded model cannot be run in place. Use `cotinterp evaluate`.")
        self._latest = None
        self._evaluate(state, **given)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop or (self._every and state.global_step % self._every == 0):
            self._evaluate(state, **given)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop or not self._every:
            self._evaluate(state, **given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not args.load_best_model_at_end:  # or the weights are by now those of an earlier step
            self._evaluate(state, **given)

    def _evaluate(self, state: Any, model: Any, processing_class: Any = None, **_: Any) -> None:
        if state.global_step == self._latest:
            return
        loading = loading_for(self._series.config, self._series.path)
        options = {key: loading[key] for key in ("template_options", "cuda_graphs")}
        own = load(model, tokenizer=loading["tokenizer"] or processing_class, **options)
        self._series.add(state.global_step, own)
        self._latest = state.global_step
