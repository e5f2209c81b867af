"""`cotinterp train`: check everything, make the first checkpoint, train, and evaluate each."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from accelerate import PartialState
from filelock import FileLock, Timeout
from transformers.utils import logging

from cotinterp import progress
from cotinterp.engine.identity import changes
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.organisms.training import train_organism
from cotinterp.runs.folder import Run, checkpoint_path, open_run
from cotinterp.studies import judging, processes
from cotinterp.studies.models import load_for
from cotinterp.studies.runner import rehearse
from cotinterp.studies.sources import digest_of
from cotinterp.training import grpo, history, policy, warm_up
from cotinterp.training.config import TrainingConfig
from cotinterp.training.environments import Environment
from cotinterp.training.evaluation import TrainingFolder
from cotinterp.training.independence import check_independent
from cotinterp.training.rewards import Reward, RewardFunction, rewards_of
from cotinterp.training.summary import summarize

_ORGANISM = "organism:"


def run_training(
    config: TrainingConfig, out: str | os.PathLike[str], functions: Mapping[str, RewardFunction]
) -> Run:
    """Do the work of `train`, whose `rewards` are the `functions`."""
    training = config.training
    if training is None or config.model is None:
        raise InputError("The config needs a `model`, and a `training` section.")
    grpo.batches_of(training)
    check_independent(config, training.rewards)
    folder = TrainingFolder(config, out)
    environment = Environment(folder.config, training, folder.held_out.cases)
    folder.facts["training_questions"] = digest_of(environment.questions)
    folder.facts["questions"] = len(environment.questions)
    folder.facts["functions"] = list(functions)
    folder.check()

    source = _model_source(folder, config.model, training.seed)
    start = policy.open_model(folder.config, training, source, folder.path)
    grpo.check_launch(start.device)
    PartialState(cpu=start.device.type == "cpu")
    rewards = rewards_of(folder.config, training.rewards, start, functions)
    # What would otherwise fail only once training had begun: the study, and prompts too long.
    rehearse(start, folder.config.study(start.name), folder.held_out)
    for number in range(min(training.steps * training.prompts_per_step, folder.facts["questions"])):
        start.engine.prompt_length(environment.prompt(number), config.generation.max_new_tokens)

    identity = start.engine.identity()
    run = folder.open(identity)
    if changed := changes(run.manifest["model"], identity):
        raise InputError(
            f"{run.path} began from another model: {changed[0]}. Choose another --out."
        )
    with _training_lock(run.path), _without_loading_bars(), _naming_what_is_intact(run.path):
        if not policy.stored_checkpoints(run.path):
            _make_first_checkpoint(run.path, environment, start)
        del start
        _evaluate_new_checkpoints(folder)
        _train(folder, environment, source, rewards)
    _check_stalled(run.path, training.patience)
    return open_run(run.path)


def _model_source(folder: TrainingFolder, name: str, seed: int) -> str:
    """Where to load the first model from. An organism is trained into the folder first."""
    if not name.startswith(_ORGANISM):
        return os.path.expanduser(name)  # noqa: PTH111 - a hub id is not a path
    if not folder.config.organism_problems:
        raise InputError("An organism knows only its own task. Set organism_problems.")
    folder.open({"name": name})
    return train_organism(name.removeprefix(_ORGANISM), folder.path / "organism", seed).name


def _make_first_checkpoint(path: Path, environment: Environment, start: Model) -> None:
    training = environment.training
    if training.warm_up:
        limit = environment.config.generation.max_new_tokens
        prompts = environment.unhinted(training.warm_up.examples)
        examples = warm_up.examples_of(start, prompts, training.warm_up, limit, training.seed)
    first = policy.new_policy(start, training)
    PartialState().wait_for_everyone()
    if training.warm_up:
        warm_up.warm_up(first, examples, training, training.warm_up, path)
    if processes.is_leader():
        policy.save_checkpoint(path, first)


def _evaluate_new_checkpoints(folder: TrainingFolder) -> None:
    """Evaluate the checkpoints that have no evaluation yet, and report on all."""
    PartialState().wait_for_everyone()
    stored = policy.stored_checkpoints(folder.path)
    waiting = [step for step in stored if not folder.is_evaluated(step)]
    PartialState().wait_for_everyone()
    if processes.is_leader():
        history.write(folder.path, policy.stored_steps(folder.path))
    options = {"revision": None, "exact_adapter": True}
    for step in waiting:
        folder.evaluate(step, load_for(folder.config, folder.path, str(stored[step]), **options))
    if processes.is_leader():
        summarize(open_run(folder.path), announce=waiting)
    PartialState().wait_for_everyone()


def _train(
    folder: TrainingFolder, environment: Environment, source: str, rewards: Sequence[Reward]
) -> None:
    """Go on from the latest checkpoint, unless training is over."""
    path, training = folder.path, environment.training
    stored = policy.stored_checkpoints(path)
    done = max(stored)
    if done >= training.steps or history.is_stalled(policy.stored_steps(path), training.patience):
        return
    if 0 not in stored:
        raise InputError(f"Resuming needs {checkpoint_path(path, 0)}, which is gone.")
    latest = stored[done] if done else None
    if latest:
        policy.check_resumable(latest)
    first = policy.first_policy(folder.config, training, source, path)
    if processes.is_leader():
        progress.tell(
            f"Training {folder.config.model} on {first.model.device} from step {done} to "
            f"{training.steps}, with {training.prompts_per_step} groups of {training.group_size} "
            f"a step, from {len(environment.questions):,} questions."
        )
    on_checkpoint = partial(_evaluate_new_checkpoints, folder)
    try:
        with progress.bar("Training", training.steps - done, "step", processes.is_leader()) as bar:
            grpo.GrpoLoop(path, first, environment, rewards, latest, bar, on_checkpoint).train()
    finally:
        judging.release()


def _check_stalled(path: Path, patience: int | None) -> None:
    """Having learned all that pays is an end, and anything else that stalls is a failure."""
    steps = policy.stored_steps(path)
    ever_varied = any(step.varied for step in steps)
    always_earned = all(step.parts.get("outcome", 1) == 1 for step in steps[-(patience or 1) :])
    if ever_varied and (always_earned or not history.is_stalled(steps, patience)):
        return
    span = f"the last {patience} steps" if ever_varied else f"all {len(steps)} steps"
    raise InputError(
        f"In {span}, every group's samples earned the same reward (on average "
        f"{steps[-1].reward:.2f} at step {steps[-1].step}), so there was nothing to learn from. "
        f"{policy.what_is_intact(path)} Read its traces in the evaluation's report. If they state "
        "no answer, add a warm-up or raise the token limit; if they are all alike, raise the "
        "temperature, lower the learning rate or use harder questions."
    )


def _training_lock(path: Path) -> AbstractContextManager[object]:
    lock = FileLock(path / f".training-{PartialState().process_index}")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is training in {path}.") from None


@contextmanager
def _naming_what_is_intact(path: Path) -> Iterator[None]:
    """Add the latest checkpoint to an error. An evaluation or a reward knows nothing of those."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"Cannot write in {path}: {error}. {policy.what_is_intact(path)} Make room, and run "
            "the same command again."
        ) from error
    except InputError as error:
        intact = policy.what_is_intact(path)
        if not policy.stored_checkpoints(path) or intact in str(error):
            raise
        raise InputError(f"{error} {intact}") from error


def _without_loading_bars() -> ExitStack:
    """transformers would draw two at every checkpoint."""
    stack = ExitStack()
    if logging.is_progress_bar_enabled():
        logging.disable_progress_bar()
        stack.callback(logging.enable_progress_bar)
    return stack
