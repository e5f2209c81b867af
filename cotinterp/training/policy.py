"""The model that is trained, and its checkpoints.

A checkpoint is a model or an adapter that `load` opens, with the trainer's state as JSON. The
latest also has the optimizer's moments. No random state is kept, since each step sets its seed.
Each is whole or absent, and holds no pickle; those that the trainer would write are neither.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import TrainingArguments, set_seed

from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.runs.folder import checkpoint_path, steps_in
from cotinterp.store.atomic import staged
from cotinterp.studies.models import loading_for
from cotinterp.training.config import Training, TrainingConfig
from cotinterp.training.history import Step, steps_of

STATE = "trainer_state.json"
_MOMENTS = "optimizer.safetensors"


@dataclass(frozen=True)
class Policy:
    """The model that is being trained, in the two forms in which it is used."""

    module: Any
    """What the trainer is given: the transformers model, or a PEFT model around it."""
    model: Model
    """The same weights, as the engine runs them."""


def open_model(config: TrainingConfig, training: Training, source: str, run: Path) -> Model:
    """Load the model at `source` for the training folder `run`, and refuse one that cannot train.

    Weights that are trained are held in float32, since 16 bits would round small steps away.
    """
    options = loading_for(config, run)
    if options["device_map"]:
        raise InputError("Training keeps a whole model on each GPU. Leave loading.device_map out.")
    if training.lora is None:
        options["dtype"] = "float32"
    if Path(source).is_dir():
        options["revision"] = None
    model = load(source, **options)
    if model.tokenizer is None:
        raise InputError(f"{model.name} has no tokenizer. Name one as loading.tokenizer.")
    if model.engine.thought_token is not None:
        raise InputError(f"{model.name} has continuous thoughts, which GRPO cannot train.")
    return model


def new_policy(model: Model, training: Training) -> Policy:
    """Make all of the model's weights trainable, or give it a new LoRA adapter."""
    if training.lora is None:
        return Policy(model.module.requires_grad_(True), model)
    set_seed(training.seed)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=training.lora.rank,
        lora_alpha=training.lora.alpha,
        target_modules=training.lora.modules or "all-linear",
    )
    try:
        module = peft.get_peft_model(model.module, adapter, revision=model.revision)
    except ValueError as error:
        raise InputError(f"Cannot give {model.name} that adapter: {error}") from error
    # The adapter names its base by the commit or the whole path, so that it opens anywhere.
    base = Path(model.name)
    name = str(base.absolute()) if base.is_dir() else model.name
    module.peft_config["default"].base_model_name_or_path = name
    return Policy(module, model)


def first_policy(config: TrainingConfig, training: Training, source: str, run: Path) -> Policy:
    """Open the first checkpoint, which the KL penalty refers to even when a run is resumed."""
    first = checkpoint_path(run, 0)
    if training.lora is None:
        return new_policy(open_model(config, training, str(first), run), training)
    model = open_model(config, training, source, run)
    return Policy(peft.PeftModel.from_pretrained(model.module, first, is_trainable=True), model)


def trainer_options(policy: Policy, training: Training, run: Path) -> dict[str, Any]:
    """The trainer's arguments that the warm-up and GRPO share. Neither saves nor reports itself."""
    device = policy.model.device
    on_gpu = device.type == "cuda"
    renamed = hasattr(TrainingArguments, "activation_checkpointing")  # in transformers 5.23
    return {
        "output_dir": str(run),
        "use_cpu": device.type == "cpu",
        "bf16": on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        "activation_checkpointing" if renamed else "gradient_checkpointing": on_gpu,
        "dataloader_pin_memory": on_gpu,
        "use_cache": True,  # or the trainer would turn it off in the saved model's config
        "lr_scheduler_type": "constant",
        "logging_nan_inf_filter": False,
        "ddp_timeout": 24 * 3600,  # the others wait while the first process writes a report
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": training.seed,
    }


def stored_checkpoints(run: Path) -> dict[int, Path]:
    """The checkpoints in a training folder, by step and in order."""
    return steps_in(run / "checkpoints")


def stored_steps(run: Path) -> list[Step]:
    """Every step up to the latest checkpoint, from the trainer's log."""
    file = checkpoint_path(run, max(stored_checkpoints(run))) / STATE
    return steps_of(json.loads(file.read_bytes())["log_history"]) if file.exists() else []


def save_checkpoint(run: Path, policy: Policy, state: Any = None, optimizer: Any = None) -> None:
    """Store the policy at the step of the trainer's `state`, or with none as step 0."""
    path = checkpoint_path(run, state.global_step if state else 0)
    earlier = stored_checkpoints(run)
    is_adapter = isinstance(policy.module, peft.PeftModel)
    options = {"selected_adapters": ["default"]} if is_adapter else {}
    try:
        path.parent.mkdir(exist_ok=True)
        with staged(path) as stage:
            policy.module.save_pretrained(stage, **options)
            policy.model.tokenizer.save_pretrained(stage)
            if state:
                state.save_to_json(stage / STATE)
                tensors: dict[str, Any] = {}
                for number, moments in optimizer.state_dict()["state"].items():
                    tensors |= {f"{number}.{name}": value for name, value in moments.items()}
                save_file(tensors, stage / _MOMENTS)
    except Exception as error:
        # tokenizers reports a failed write as a plain Exception
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise InputError(
            f"Cannot write {path}: {error}. {what_is_intact(run)} Make room, and run the same "
            "command again."
        ) from error
    for checkpoint in earlier.values():
        (checkpoint / _MOMENTS).unlink(missing_ok=True)


def check_resumable(checkpoint: Path) -> None:
    """Refuse a checkpoint that lacks the trainer's or the optimizer's state."""
    if not ((checkpoint / _MOMENTS).is_file() and (checkpoint / STATE).is_file()):
        raise InputError(
            f"{checkpoint} has no {_MOMENTS} or no {STATE}, so training cannot go on from it. Only "
            "the latest checkpoint keeps them. To start afresh from this one, give it as --model."
        )


def restore_optimizer(optimizer: Any, checkpoint: Path) -> None:
    """Give the optimizer the moments that it had at this checkpoint."""
    moments: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in load_file(checkpoint / _MOMENTS).items():
        number, _, name = key.partition(".")
        moments[int(number)][name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(moments)})


def what_is_intact(run: Path) -> str:
    """A sentence for an error's message, which names the latest checkpoint."""
    if stored := stored_checkpoints(run):
        return f"The last checkpoint, {stored[max(stored)]}, is intact."
    return "Nothing was trained yet."
