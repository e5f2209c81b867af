"""TRL's GRPO, given our prompts and rewards. Our engine writes the samples, as traces.

So rewards read the very ids that were sampled, a group's prompt is run once, and a sample depends
on the seed and the step but not on the number of processes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub.constants as hub
import numpy as np
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from cotinterp import progress
from cotinterp.errors import InputError, NotFiniteError
from cotinterp.studies import processes
from cotinterp.training import history
from cotinterp.training.config import MOST_STEPS, Training
from cotinterp.training.environments import Environment, messages_of
from cotinterp.training.policy import (
    Policy,
    restore_optimizer,
    save_checkpoint,
    trainer_options,
    what_is_intact,
)
from cotinterp.training.rewards import Reward


def batches_of(training: Training) -> tuple[int, int]:
    """The size and the number of one process's backward passes in a step."""
    prompts, spare = divmod(training.prompts_per_step, processes.count())
    if spare or not prompts:
        raise InputError(
            f"training.prompts_per_step is {training.prompts_per_step}, which {processes.count()} "
            "processes cannot share equally."
        )
    size = training.batch_size or training.group_size
    samples = prompts * training.group_size
    if samples % size:
        raise InputError(f"training.batch_size must divide a process's {samples} samples a step.")
    return size, samples // size


def check_launch(device: torch.device) -> None:
    """Refuse processes that would train apart, and one process that sees several GPUs."""
    if processes.count() > 1:
        return
    launch = "Start it with torchrun or accelerate launch"
    if not processes.is_leader():
        raise InputError(f"Processes that train together must exchange gradients. {launch}.")
    if device.type == "cuda" and (gpus := torch.cuda.device_count()) > 1:
        raise InputError(
            f"A process trains on one GPU, and this one sees {gpus}. {launch} for a process on "
            "each, or choose one with CUDA_VISIBLE_DEVICES."
        )


@dataclass
class GrpoLoop(TrainerCallback):
    """Runs TRL's trainer, and is its callback for guards, progress and checkpoints."""

    run: Path
    policy: Policy
    environment: Environment
    rewards: Sequence[Reward]
    resume_from: Path | None
    bar: Any
    on_checkpoint: Callable[[], object]

    def __post_init__(self) -> None:
        self.training = self.environment.training
        self.generation = self.environment.config.generation
        self.generation_config = deepcopy(self.policy.model.module.generation_config)

    def train(self) -> None:
        """Train up to the last step, or until the rewards stop differing."""
        training, model = self.training, self.policy.model
        size, passes = batches_of(training)
        arguments = GRPOConfig(
            **trainer_options(self.policy, training, self.run),
            max_steps=training.steps,
            learning_rate=training.learning_rate,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=passes,
            num_generations=training.group_size,
            max_completion_length=self.generation.max_new_tokens,
            temperature=training.temperature,
            beta=training.kl,
            reward_weights=[reward.weight for reward in self.rewards],
            disable_dropout=True,
            shuffle_dataset=False,
            logging_steps=1,
        )
        numbers = range(training.steps * training.prompts_per_step)
        with _without_telemetry(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rollout_func")
            trainer = GRPOTrainer(
                self.policy.module,
                [_stored_scores(reward.name) for reward in self.rewards],
                arguments,
                Dataset.from_dict({"prompt": list(map(str, numbers))}),
                processing_class=model.tokenizer,
                callbacks=[self],
                rollout_func=self.roll_out,
            )
        trainer.remove_callback(PrinterCallback)
        if model.engine.learned_positions:
            for module in filter(None, (model.module, trainer.ref_model)):
                module.base_model.register_forward_pre_hook(_add_positions, with_kwargs=True)
        try:
            trainer.train(resume_from_checkpoint=self.resume_from)
        except NotFiniteError as error:
            raise self._diverged(trainer.state.global_step, "the model's output is") from error

    def roll_out(self, numbers: list[str], trainer: Any) -> dict[str, Any]:
        """Sample and score one step. `numbers` name our prompts, each once for every sample."""
        group_size = self.training.group_size
        seed = self.training.seed * MOST_STEPS + trainer.state.global_step
        torch.manual_seed(seed)  # TRL shuffles the samples, and a resumed run must do so alike
        prompts = [self.environment.prompt(int(number)) for number in numbers[::group_size]]
        traces = self.policy.model.generate(
            prompts,
            self.generation.max_new_tokens,
            self.training.temperature,
            seed,
            group_size,
            self.generation.batch_size,
            stop=self.generation.stop,
        )
        for index, trace in enumerate(traces):  # a reward may read the prompt's messages
            messages = messages_of(prompts[index // group_size])
            traces[index] = replace(trace, context={"messages": messages})
        scores = {f"score/{r.name}": r(self.policy.model, traces) for r in self.rewards}
        totals = np.dot([reward.weight for reward in self.rewards], list(scores.values()))
        groups = totals.reshape(-1, group_size)
        # TRL's figure for this is from a float32 deviation, which is often not 0 for equal rewards.
        is_tied = np.isclose(groups, groups[:, :1], rtol=1e-9, atol=1e-12).all(axis=1)
        return scores | {
            "prompt_ids": [trace.prompt_ids for trace in traces],
            "completion_ids": [trace.generated_ids for trace in traces],
            "logprobs": None,
            "varied": float(np.mean(~is_tied)),
        }

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        """Undo the trainer's added stop tokens, with which later traces would end sooner."""
        self.policy.model.module.generation_config = self.generation_config
        if self.resume_from:
            restore_optimizer(optimizer, self.resume_from)

    def on_pre_optimizer_step(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        """Stop before a gradient that is not finite reaches the weights."""
        gradients = [p.grad for p in self.policy.module.parameters() if p.grad is not None]
        self._check_finite(gradients, state.global_step + 1, "the loss or its gradient is")

    def on_log(
        self, _: Any, state: Any, control: Any, logs: dict[str, Any], optimizer: Any, **__: Any
    ) -> None:
        """After each step: show progress, stop if training has stalled, and store a checkpoint."""
        if "reward" not in logs:  # the summary at the end
            return
        step, model = state.global_step, self.policy.model
        self.bar.set_description(f"Step {step}, reward {logs['reward']:.2f}", refresh=False)
        self.bar.update()
        patience = self.training.patience
        if history.is_stalled(history.steps_of(state.log_history[-(patience or 1) :]), patience):
            control.should_training_stop = True
        if control.should_training_stop or step % self.training.checkpoint_every == 0:
            trained = [p for p in self.policy.module.parameters() if p.requires_grad]
            self._check_finite(trained, step, "the weights are")
            # Weights can be finite, and yet so large that the model's output is not.
            logits = model.logits(model.make_trace([0], [0]))
            self._check_finite([logits], step, "the model's output is")
            if processes.is_leader():
                save_checkpoint(self.run, self.policy, state, optimizer)
                progress.tell(f"Stored the checkpoint of step {step}.")
            self.on_checkpoint()

    def _check_finite(self, tensors: list[Any], step: int, what: str) -> None:
        if not torch.nn.utils.get_total_norm(tensors, float("inf")).isfinite():
            raise self._diverged(step, what)

    def _diverged(self, step: int, what: str) -> InputError:
        return InputError(
            f"Training diverged at step {step}: {what} not finite. "
            f"{what_is_intact(self.run)} Start again in another --out with a lower "
            "training.learning_rate, from the first model or with that checkpoint as --model."
        )


def _stored_scores(name: str) -> Callable[..., list[float]]:
    """A reward function for TRL, which hands back what `roll_out` has worked out already."""

    def scores(varied: list[float], log_metric: Any, **columns: Any) -> list[float]:
        log_metric(history.VARIED, varied[0])
        return columns[f"score/{name}"]

    scores.__name__ = name  # TRL logs a reward under its function's name
    return scores


def _add_positions(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TRL pads on the left and gives no positions, which only rotary models do not notice."""
    mask = kwargs.get("attention_mask")
    if kwargs.get("position_ids") is None and isinstance(mask, torch.Tensor):
        return args, kwargs | {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    return args, kwargs


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """TRL reports each trainer that is made. The hub read its variable when it was imported."""
    before = hub.HF_HUB_DISABLE_TELEMETRY
    hub.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        hub.HF_HUB_DISABLE_TELEMETRY = before
