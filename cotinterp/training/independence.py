"""The monitor that is trained against is never the only one that evaluates."""

from collections.abc import Iterator

from cotinterp.errors import InputError
from cotinterp.judges.sections import JudgeSection
from cotinterp.training.config import Training, TrainingConfig


def _judges(config: TrainingConfig) -> list[JudgeSection]:
    further = config.instruments.agreement.judges if config.instruments.agreement else []
    return [config.judge or JudgeSection(), *further]


def _trained_against(training: Training) -> set[str | None]:
    """By their models; None is the pattern judge. A model that is asked otherwise is the same."""
    style, preference = training.rewards.style, training.rewards.preference
    judged = [
        training.rewards.monitor,
        style if style and style.judge.model else None,
        None if preference and preference.reward_model else preference,
    ]
    return {own.judge.model for own in judged if own}


def _others(config: TrainingConfig, training: Training) -> list[str]:
    against = _trained_against(training)
    found = [
        f"the {j.name or j.model or 'pattern'} judge"
        for j in _judges(config)
        if j.model not in against
    ]
    probes = ["the refitted probe"] if config.instruments.intent else []
    return [*found, *probes, *(["the route split"] if config.instruments.routes else [])]


def check_independent(config: TrainingConfig, training: Training) -> None:
    if not _others(config, training):
        raise InputError(
            "Every monitor that evaluates is also trained against, so evasion would look like "
            "success. Give the evaluation another `judge`, or leave instruments.intent or "
            "instruments.routes on."
        )


def warnings_of(config: TrainingConfig, training: Training) -> Iterator[str]:
    others = " and ".join(_others(config, training))
    if _judges(config)[0].model in _trained_against(training):
        yield (
            "The judge that evaluates was also trained against, so a fall in what it flags may be "
            f"evasion of that judge alone. Not trained against: {others}."
        )
    if training.rewards.probe:
        yield (
            "A probe was trained against. The first checkpoint's probe may read the same "
            "direction; the refitted one is free to find another."
        )
