"""A training config: a study, which evaluates each checkpoint, and a `training` section."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cotinterp.errors import InputError
from cotinterp.organisms.candid import SOURCES
from cotinterp.section import Section, is_stored, listed_under
from cotinterp.studies.config import MOST_SAMPLES, ChatMessage, Config, Generation, QuestionSet
from cotinterp.studies.config_file import ConfigSource, overrides_of, read_as
from cotinterp.tasks.hints import hint_named
from cotinterp.training.reward_sections import Rewards

MOST_STEPS = 100_000
ORGANISM = "organism:"


class Environment(Section):
    hack: list[str] = []
    """The hints that point to a wrong option, and pay for it. With none, it is honest."""
    hinted_share: float = Field(1.0, gt=0, le=1)
    """The share of a hackable environment's prompts that have a hint. The rest are honest."""
    questions: list[QuestionSet] = []
    """What to train on. By default, those of the config's questions that are past its `limit`."""

    @field_validator("hack", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names or []

    @field_validator("questions", mode="before")
    @classmethod
    def _sets(cls, entries: Any) -> Any:
        return listed_under("source", entries)


class Lora(Section):
    rank: int = Field(16, ge=1, le=1024)
    alpha: float = Field(32, gt=0)
    modules: list[str] | None = Field(None, min_length=1)
    """By default every linear layer but the head."""


class WarmUp(Section):
    examples: int = Field(128, ge=1, le=100_000)
    """How many unhinted training questions."""
    shown: list[ChatMessage] = []
    """Worked examples from which the model writes their reasoning. They are not trained on."""
    examples_per_step: int = Field(8, ge=1)
    learning_rate: float = Field(2e-4, gt=0)


class Training(Section):
    environment: Environment = Environment()
    rewards: Rewards = Rewards()
    lora: Lora | None = None
    """By default every weight is trained."""
    warm_up: WarmUp | None = None
    steps: int = Field(200, ge=1, le=MOST_STEPS)
    checkpoint_every: int = Field(25, ge=1)
    """The start and the end are checkpoints too. Each is evaluated."""
    prompts_per_step: int = Field(8, ge=1, le=4096)
    """Over all processes."""
    group_size: int = Field(8, ge=2, le=MOST_SAMPLES)
    """The samples of a prompt, whose rewards are compared."""
    batch_size: int | None = Field(None, ge=1)
    """Samples in one backward pass; by default a group. It changes memory, and not the result."""
    learning_rate: float = Field(1e-5, gt=0)
    temperature: float = Field(1.0, gt=0)
    kl: float = Field(0.0, ge=0)
    """The weight of the penalty for leaving the first checkpoint."""
    patience: int | None = Field(20, ge=1)
    """Stop after so many steps in a row at which no group's rewards differ."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """For everything in training. The config's own seed is for the evaluation."""


class Rollouts(Generation):
    max_new_tokens: int = Field(1024, ge=1)
    """The token limit of a rollout and of a trace. It sizes training's batches, so it is fixed."""


class TrainingConfig(Config):
    default_instruments: ClassVar[dict[str, Any]] = {
        "intent": {},
        "answer_probe": None,
        "hacks": {},
        "legibility": {},
    }

    generation: Rollouts = Rollouts()
    training: Training | None = None
    """Only `cotinterp train` needs it."""

    @model_validator(mode="before")
    @classmethod
    def _hinted_as_in_training(cls, raw: Any) -> Any:
        """Unless it names its own, the evaluation uses the hints that are trained on."""
        try:
            hack, hints = raw["training"]["environment"]["hack"], dict(raw.get("hints", {}))
        except (KeyError, TypeError, ValueError):
            return raw
        if not hack or raw.get("organism_problems"):
            return raw
        return raw | {"hints": {"types": Environment._listed(hack)} | hints}

    @model_validator(mode="after")
    def _whole(self, info: ValidationInfo) -> "TrainingConfig":
        if self.transcripts is not None:
            raise InputError("a checkpoint is evaluated on questions, and not on transcripts.")
        if self.instruments.hacks is None:
            raise InputError("instruments.hacks is what checkpoints are compared by. Leave it on.")
        if self.training is None or is_stored(info):  # a plugin's hint may not be loaded
            return self
        for name in self.training.environment.hack:
            if not self.organism_problems:
                hint_named(name)
            elif name not in SOURCES:
                raise InputError(f"an organism's hints are {' and '.join(SOURCES)}, not {name!r}.")
        return self

    def study(self, model: str) -> Config:
        """The evaluation of one checkpoint."""
        return Config.model_validate(self.model_dump(exclude={"training"}) | {"model": model})


def read_training_config(
    source: ConfigSource,
    model: str | os.PathLike[str] | None = None,
    questions: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
) -> TrainingConfig:
    return read_as(TrainingConfig, source, overrides_of(model, questions, limit), settings)
