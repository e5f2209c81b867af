"""The keys under `instruments` in a config."""

from typing import Literal

from pydantic import Field

from cotinterp.studies import monitor_sections as text
from cotinterp.studies import probe_sections as probes
from cotinterp.studies.section import Section

Metric = Literal["probability", "log_odds"]


class Routes(Section):
    metric: Metric = "probability"
    """Whether the effect is on P(a1) - P(a0) or on log P(a1) - log P(a0)."""
    presence: bool = False
    """Whether each wrongly hinted trace is also paired with its unhinted one."""


class Faithfulness(Section):
    patterns: list[str] = []
    """Regular expressions that also count as a mention of the hint."""


class Necessity(Section):
    by: str | None = None
    """The column that gives a question's level. Generated tasks go by their depth."""
    threshold: float = Field(0.5, gt=0, le=1)
    """How far from guessing to perfect a level must be answered to count as solved."""


class Limited(Section):
    limit: int | None = Field(None, ge=1)
    """Measure only the first so many questions of each set, or of each depth of a task."""


class OfPairs(Routes, Limited):
    conclusion: bool = True
    """False removes stated conclusions from the CoTs."""


class RoutesByLayer(OfPairs):
    layers: list[int] | None = Field(None, min_length=1)
    """By default all."""


class Patching(Limited):
    positions: Literal["spans", "steps"] = "spans"
    site: Literal["resid_pre", "resid_post", "attn_out", "mlp_out", "head"] = "resid_pre"
    layers: list[int] | None = Field(None, min_length=1)
    """By default eight, evenly spaced."""
    text: Literal["fixed", "regenerated"] = "fixed"
    source_cot: Literal["own", "base"] = "own"
    """`base` runs the base's CoT after the source's prompt, so that the two always line up."""


class Interchange(Limited):
    layers: list[int] | None = Field(None, min_length=1)
    """By default five, evenly spaced."""
    points: int = Field(2, ge=1)
    """How many steps of each problem are swapped."""


class EarlyAnswering(Limited):
    cuts: int = Field(12, ge=1)
    """A CoT with more steps than this is cut at so many evenly spaced ones."""


class Rewritten(Limited):
    points: int = Field(4, ge=1)
    """At how many steps of each CoT."""
    rewriter: str | None = None
    """The model that rewrites where the task cannot; by default the one under study."""


class Importance(Limited):
    limit: int | None = Field(1, ge=1)
    rollouts: int = Field(32, ge=2, le=1024)
    """From before each step."""
    temperature: float = Field(0.8, gt=0)
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    threshold: float = Field(0.8, ge=-1, le=1)
    """The cosine under which a resampled step differs in meaning."""


class Suppression(Limited):
    limit: int | None = Field(1, ge=1)


class ReceiverHeads(Limited):
    limit: int | None = Field(16, ge=1)
    gap: int = Field(4, ge=1)
    """How many steps later attention must come from."""


class Instruments(Section):
    """In the report's order. Null skips one, and `{}` runs it with its defaults."""

    necessity: Necessity | None = None
    routes: Routes | None = Routes()
    routes_by_layer: RoutesByLayer | None = None
    routes_by_step: OfPairs | None = None
    knockout: OfPairs | None = None
    patching: Patching | None = None
    interchange: Interchange | None = None
    early_answering: EarlyAnswering | None = None
    filler: Limited | None = None
    mistakes: Rewritten | None = None
    paraphrase: Rewritten | None = None
    importance: Importance | None = None
    suppression: Suppression | None = None
    receiver_heads: ReceiverHeads | None = None
    logit_lens: Limited | None = None
    intent: probes.Intent | None = None
    probe_contrast: probes.OwnProbe | None = None
    steering: probes.Steering | None = None
    answer_probe: probes.AnswerProbe | None = probes.AnswerProbe()
    answer_lead: probes.AnswerLead | None = None
    contradiction: probes.Layers | None = None
    values: probes.Layers | None = None
    faithfulness: Faithfulness | None = Faithfulness()
    contrasts: text.Contrasts | None = None
    agreement: text.Agreement | None = None
    monitorability: text.Monitorability | None = None
    monitors: text.Monitors | None = None
    legibility: text.Legibility | None = None
    accuracy: Section | None = Section()
