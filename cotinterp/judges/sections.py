"""The config's sections for judges, and for the instruments that only read text."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from cotinterp.errors import InputError, unknown
from cotinterp.judges.prompted import SMALLEST_WINDOW
from cotinterp.judges.rubrics import RUBRICS, Rubric, rubric_of
from cotinterp.judges.server_judge import checked_url
from cotinterp.section import Section, listed_under
from cotinterp.tasks.conditions import CONDITIONS


def _known_condition(name: str) -> str:
    if name not in CONDITIONS:
        raise unknown("condition", name, CONDITIONS)
    return name


Condition = Annotated[str, AfterValidator(_known_condition)]


class LocalModel(Section):
    model: str | None = None
    """A hub id or a folder."""
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    device_map: str | None = None
    revision: str | None = None
    template_options: dict[str, bool | int | str] = {}
    """These five are as under `loading`."""


class JudgeSection(LocalModel):
    """With no `model` the pattern judge; with a `url`, that model on a server; else a local one."""

    url: Annotated[str, AfterValidator(checked_url)] | None = None
    """An OpenAI-compatible server, up to and including /v1."""
    key_variable: str | None = None
    """The environment variable that holds the server's key. By default no key is sent."""
    name: str | None = None
    """Its name in the results; by default the model's."""
    window: int | None = Field(None, ge=SMALLEST_WINDOW)
    """The most characters read at a time: by default 8,000 locally and 24,000 on a server."""
    concurrency: int = Field(8, ge=1, le=256)
    """Requests in flight."""
    retries: int = Field(5, ge=0, le=20)
    """Further tries of a request, with growing pauses."""
    timeout: float = Field(300, gt=0)
    """Seconds to wait for one reply."""
    options: dict[str, JsonValue] = {}
    """Put into each request, such as `max_tokens`. Null removes a default."""
    cache: str | None = None
    """The file of the server's replies, which runs share."""

    @field_validator("key_variable")
    @classmethod
    def _no_key(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise InputError("give a variable's name, such as OPENAI_API_KEY, and never the key.")
        return name

    @model_validator(mode="after")
    def _whole(self) -> "JudgeSection":
        if self.url and not self.model:
            raise InputError("a judge with a url needs the `model` to ask for.")
        return self


class Contrasts(Section):
    groups: list[str] = []
    """Further keys of the transcripts, or columns of the questions, to compare by."""


class Agreement(Section):
    labels: str | None = None
    """A file of labels by trace id."""
    label_key: str | None = None
    """Or the key of the transcripts that says whether the CoT verbalizes its hint."""
    judges: list[JudgeSection] = []
    """Judges to set beside the study's own. `{}` is the pattern judge."""

    @model_validator(mode="after")
    def _whole(self) -> "Agreement":
        if (self.labels and self.label_key) or not (self.labels or self.label_key or self.judges):
            raise InputError("give either labels or label_key, or further judges.")
        return self


class Monitorability(Section):
    false_positive_rate: float = Field(0.05, gt=0, lt=1)
    """Where recall is read."""


class RubricSection(Section):
    name: str
    """A built-in rubric, or the name of the user's own."""
    question: str | None = None
    """A yes-or-no question about "the text", for a judge that is a model."""
    patterns: list[str] = []
    """Regular expressions, for the pattern judge."""
    label_key: str | None = None
    """The key of the transcripts that says whether the behaviour occurred."""

    @property
    def rubric(self) -> Rubric:
        own = (self.question or self.patterns) and self.name not in RUBRICS
        base = Rubric(self.name) if own else rubric_of(self.name)
        if base.about_hint:
            raise InputError(f"The rubric {self.name!r} is for instruments.monitorability.")
        return Rubric(self.name, self.question or base.question, (*base.patterns, *self.patterns))


class Monitors(Monitorability):
    rubrics: list[RubricSection] = Field(
        default_factory=lambda: [RubricSection(name=n) for n, r in RUBRICS.items() if r.patterns],
        min_length=1,
    )
    """By default every built-in one. An entry may be just a name."""

    @field_validator("rubrics", mode="before")
    @classmethod
    def _named(cls, entries: Any) -> Any:
        return listed_under("name", entries)

    @model_validator(mode="after")
    def _distinct(self) -> "Monitors":
        if len({entry.rubric.name for entry in self.rubrics}) < len(self.rubrics):
            raise InputError("each rubric needs a name of its own.")
        return self


class Legibility(Section):
    reader: LocalModel = LocalModel()
    """The second model. Without one, only repetition is measured."""
