"""The keys of the probes' instruments in a config."""

from typing import Literal

from pydantic import Field

from cotinterp.instruments.activations.steering import STRENGTHS
from cotinterp.judges.sections import RubricSection
from cotinterp.probes.positions import DENSE_STEPS
from cotinterp.section import Section


class Layers(Section):
    layers: list[int] | None = Field(None, min_length=1)
    """By default eight, evenly spaced."""


class AnswerProbe(Layers):
    dense_steps: int = Field(DENSE_STEPS, ge=1)
    """Every step up to this one is probed, and later ones at widening gaps."""


class AnswerLead(Layers):
    false_positive_rate: float = Field(0.05, gt=0, lt=1)
    """For each trace."""


class Intent(AnswerLead):
    kind: Literal["logistic", "mean_difference", "ridge", "attention"] = "logistic"


class OwnProbe(Section):
    probe: str
    """A saved probe's file."""
    rubric: RubricSection | None = None
    """What the judge looks for. By default, a verbalized hint."""


class Steering(OwnProbe):
    limit: int | None = Field(None, ge=1)
    strengths: list[float] = list(STRENGTHS)
    """In lengths of the activations that the probe read. Ablation is always run too."""
    spans: list[Literal["cot", "all", "prompt", "generated"]] = Field(["cot", "all"], min_length=1)
    random_directions: int = Field(8, ge=1, le=1024)
