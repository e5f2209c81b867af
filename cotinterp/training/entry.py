"""`train`, which opens without TRL so that it can say what to install."""

import os
from collections.abc import Mapping, Sequence

from cotinterp.errors import needs
from cotinterp.runs.folder import Run
from cotinterp.studies.config_file import ConfigSource
from cotinterp.training.config import read_training_config
from cotinterp.training.rewards import RewardFunction


def train(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    questions: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
    rewards: Mapping[str, RewardFunction] | None = None,
) -> Run:
    """Train a model with GRPO, and evaluate each checkpoint. This is `cotinterp train`.

    Args:
        config: A training config: its file, a bundled config's name, or a mapping.
        out: The training folder. If it holds this run already, training resumes.
        model: Replaces the config's model.
        questions: Replaces the config's questions.
        limit: How many questions evaluate. By default the rest are trained on.
        settings: Further changes to the config, each as `a.b=value`.
        rewards: Functions that are added to the config's rewards, by name and with weight 1. Each
            takes a list of traces and gives a number for each.

    Returns:
        The training folder, whose metrics have `step` in their `by`.
    """
    resolved = read_training_config(config, settings, model=model, questions=questions, limit=limit)
    with needs("training", "Training"):
        from cotinterp.training.runner import run_training
    return run_training(resolved, out, rewards or {})
