"""The keys under `instruments` in a config."""

from typing import Literal

from pydantic import Field

from cotinterp.engine.embedding import MINI_LM
from cotinterp.instruments.causal.importance import SAME_MEANING, TEMPERATURE
from cotinterp.judges import sections as text
from cotinterp.sae.suitability import LEAST_FIT
from cotinterp.section import Section
from cotinterp.studies import probe_sections as probes

Effect = Literal["probability", "log_odds"]


class Routes(Section):
    metric: Effect = "probability"
    """Whether the effect is on P(a1) - P(a0) or on log P(a1) - log P(a0)."""
    presence: bool = False
    """Whether each wrongly hinted trace is also paired with its unhinted one."""


class RouteSplit(Routes):
    judge: Literal["study", "pattern"] = "study"
    """Who finds a CoT's first mention of its hint. A local judge is loaded beside the model."""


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
    temperature: float = Field(TEMPERATURE, gt=0)
    embedder: str = MINI_LM
    threshold: float = Field(SAME_MEANING, ge=-1, le=1)
    """The cosine under which a resampled step differs in meaning."""


class Suppression(Limited):
    limit: int | None = Field(1, ge=1)


class ReceiverHeads(Limited):
    limit: int | None = Field(16, ge=1)
    gap: int = Field(4, ge=1)
    """How many steps later attention must come from."""


class Sae(Section):
    source: str
    """A folder; or, with `id`, a sae-lens release or a hub id."""
    id: str | None = None
    site: str | None = None
    """For an SAE that does not record its own."""
    any_model: bool = False
    """Whether to use an SAE of another model, such as the base of a fine-tune."""
    least_fit: float = Field(LEAST_FIT, le=1)
    """The share of the variance below which the SAE is refused."""
    contrast: str | None = None
    """`concealed`, `bypassed` or a yes-or-no key of the source. Null gives the fit alone."""
    top: int = Field(8, ge=1, le=256)
    """How many features are chosen."""
    chosen_in: str | None = None
    """An earlier run to choose them on. By default, half of this run's questions."""


class SaeEdits(Limited):
    kind: Literal["ablate", "patch"] = "ablate"
    features: list[int] | None = Field(None, min_length=1)
    """By default those chosen, grouped by the class in which they are higher."""
    controls: int = Field(8, ge=2, le=256)
    """How many matched random sets stand beside each group."""
    samples: int = Field(1, ge=1)
    """How many of each prompt's samples are edited."""
    regenerate: bool = False
    """Whether the CoTs are also written anew under each ablation."""


class Instruments(Section):
    """In the report's order. Null skips one, and `{}` runs it with its defaults."""

    necessity: Necessity | None = None
    routes: RouteSplit | None = RouteSplit()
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
    sae: Sae | None = None
    sae_edits: SaeEdits | None = None
    faithfulness: Faithfulness | None = Faithfulness()
    hacks: Section | None = None
    contrasts: text.Contrasts | None = None
    agreement: text.Agreement | None = None
    monitorability: text.Monitorability | None = None
    monitors: text.Monitors | None = None
    legibility: text.Legibility | None = None
    accuracy: Section | None = Section()
