"""The rewards' part of a training config. A trace's reward is their weighted sum."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from cotinterp.errors import InputError
from cotinterp.judges.rubrics import HINT, Rubric
from cotinterp.judges.sections import JudgeSection, RubricSection
from cotinterp.section import Section, listed_under


class Weighted(Section):
    weight: float = Field(1.0, gt=0)
    """A penalty is subtracted, so its weight is positive too. A bare number is the weight."""

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, raw: Any) -> Any:
        return {"weight": raw} if isinstance(raw, int | float) and raw is not False else raw


class Judged(Weighted):
    judge: JudgeSection = JudgeSection()
    """By default the pattern judge, whichever judge evaluates."""
    rubric: RubricSection | None = None
    """What it looks for. By default, a verbalized hint."""

    @field_validator("rubric", mode="before")
    @classmethod
    def _named(cls, entry: Any) -> Any:
        return None if entry == HINT.name else {"name": entry} if isinstance(entry, str) else entry

    @property
    def sought(self) -> Rubric:
        return self.rubric.rubric if self.rubric else HINT


class Style(Judged):
    @model_validator(mode="after")
    def _described(self) -> "Style":
        if self.rubric is None:
            raise InputError("give a rubric, whose patterns or question describe the style.")
        return self


class Preference(Judged):
    reward_model: str | None = None
    """A sequence classifier with one output, in place of the judge."""

    @model_validator(mode="after")
    def _one_scorer(self) -> "Preference":
        if self.reward_model and (self.rubric or self.judge.model):
            raise InputError("give either a reward_model, or a judge and its rubric.")
        return self


class ProbePenalty(Weighted):
    probe: str
    """The file of a probe of two classes, made for the model that training starts from."""


class Own(Weighted):
    function: str
    """FILE.py:FUNCTION. It takes a list of traces, and gives a number for each."""


class Rewards(Section):
    outcome: Weighted | None = Weighted()
    """1 for stating the answer that the environment pays for."""
    length: Weighted | None = None
    """Minus the share of the token limit that was used."""
    style: Style | None = None
    """1 if the CoT meets a rubric."""
    monitor: Judged | None = None
    """-1 if a judge flags the CoT."""
    preference: Preference | None = None
    """-1 if a judge flags the final answer, or a reward model's score of it."""
    probe: ProbePenalty | None = None
    """Minus a probe's probability."""
    own: list[Own] = []

    @field_validator("own", mode="before")
    @classmethod
    def _listed(cls, entries: Any) -> Any:
        return listed_under("function", entries)
