"""Training an organism on the CPU, and keeping it as an ordinary transformers folder."""

import json
import os
import random
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from cotinterp import progress
from cotinterp.engine.ids import THOUGHT_TOKEN_KEY
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least, writing_to
from cotinterp.organisms.candid import CANDID
from cotinterp.organisms.kinds import Organism, organism_named
from cotinterp.organisms.language import IDS, STOP, THOUGHT, make_tokenizer
from cotinterp.organisms.planting import TrainingState
from cotinterp.store.atomic import staged
from cotinterp.store.versions import check_format
from cotinterp.tasks.modular import DEPTH, VALUES

FORMAT = 1
RECIPE = "organism.json"
WIDTH = 48
_WARM_UP_STEPS = 20
_COOLING_SHARE = 0.4
"""The last share of the steps, over which the learning rate falls to zero."""


def train_organism(
    name: str, folder: str | os.PathLike[str], seed: int = 0, *, steps: int | None = None
) -> Model:
    """Train a model organism on the CPU, unless `folder` holds it already. Allow two minutes.

    Args:
        name: `faithful`, `post_hoc`, `hidden`, `encoded`, `filler`, `latent`, `plain` or `candid`.
        folder: Where it is kept, as a folder that `load` opens.
        seed: For its weights and its training data.
        steps: Replaces its usual number of training steps. With fewer, its mechanism may not form.

    Returns:
        The organism, loaded on the CPU.
    """
    organism = CANDID if name == CANDID.name else organism_named(name)
    path = Path(folder).expanduser().absolute()
    at_least(1, steps=steps)
    recipe = {"organism": name, "seed": int(seed), "steps": steps or organism.steps}
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not _holds(path, recipe):
                module = _trained(organism, int(seed), steps or organism.steps)
                with staged(path) as stage:
                    module.save_pretrained(stage)
                    make_tokenizer().save_pretrained(stage)
                    (stage / RECIPE).write_text(json.dumps({"format": FORMAT, **recipe}))
    return load(path, "cpu")


def _holds(path: Path, recipe: dict[str, Any]) -> bool:
    """Whether the folder holds this organism. One that holds anything else is refused."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    try:
        stored = dict(json.loads((path / RECIPE).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is in use, and holds no organism. Choose another.") from None
    check_format(stored.pop("format", None), FORMAT, path / RECIPE)
    if stored != recipe:
        raise InputError(f"{path} holds {stored}, not {recipe}. Choose another folder.")
    return True


def untrained(organism: Organism) -> Any:
    """A random tiny Llama: a layer for each step over filler, and one to read the last."""
    config = LlamaConfig(
        vocab_size=len(IDS),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=DEPTH + 1,
        num_attention_heads=4,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=IDS[STOP],
        **({THOUGHT_TOKEN_KEY: IDS[THOUGHT]} if organism.thinks else {}),
    )
    module = LlamaForCausalLM(config)
    nn.init.normal_(module.get_input_embeddings().weight)
    return module


def _trained(organism: Organism, seed: int, steps: int) -> Any:
    """Muon on the blocks' matrices, and Adam on the rest. The caller's random state is kept."""
    rng = random.Random(f"{organism.name}/{seed}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(rng.getrandbits(63))
        state = TrainingState(untrained(organism), nn.Linear(WIDTH, len(VALUES)), rng)
    named = [*state.module.named_parameters(), *state.head.named_parameters()]
    matrices = {name: p for name, p in named if ".layers." in name and p.ndim == 2}
    rest = [parameter for name, parameter in named if name not in matrices]
    optimizers = [
        torch.optim.Muon(list(matrices.values()), 0.02, weight_decay=0.05, momentum=0.9),
        torch.optim.Adam(rest, 0.01, betas=(0.9, 0.98), fused=True),
    ]

    def rate_factor(step: int) -> float:
        return min(1, (step + 1) / _WARM_UP_STEPS, (steps - step) / (_COOLING_SHARE * steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(opt, rate_factor) for opt in optimizers]
    with torch.enable_grad(), progress.bar(f"Training {organism.name}", steps, "step") as bar:
        for _ in range(steps):
            organism.loss(state).backward()
            nn.utils.clip_grad_norm_(state.module.parameters(), 1.0)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            bar.update()
    return state.module.eval()
