"""Judges and rubrics as a config describes them, and the registry of added judges."""

from collections.abc import Callable
from typing import Annotated, Literal, TypeVar, cast

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from cotinterp.engine.server.client import checked_url
from cotinterp.errors import InputError
from cotinterp.judges.judge import Judge
from cotinterp.judges.prompted import SMALLEST_WINDOW
from cotinterp.judges.rubrics import RUBRICS, Rubric, rubric_of
from cotinterp.registry import Registry
from cotinterp.section import Section, registered

JUDGES: Registry[Callable[..., Judge]] = Registry("judge")
Factory = TypeVar("Factory", bound=Callable[..., Judge])


def judge(name: str) -> Callable[[Factory], Factory]:
    """Declare a class of judges, which a config then names as `judge: {kind: NAME}`.

    Args:
        name: Its kind in a config, and its name in the results.

    Returns:
        A decorator for a class, or for a function that makes a judge. It is called with the
        section's `options`, and with the `Rubric` if it has a parameter `rubric`. Without that
        parameter it can only judge hints.
    """
    return cast("Callable[[Factory], Factory]", JUDGES.decorator(name))


class LocalModel(Section):
    """A model that is loaded on this machine, to judge or to read CoTs."""

    model: str | None = None
    """A hub id or a folder."""
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    device_map: str | None = None
    revision: str | None = None
    template_options: dict[str, bool | int | str] = {}
    """These five are as under `loading`."""


class JudgeSection(LocalModel):
    """A judge: a local `model`, that model at a `url`, a plugin's `kind`, or else the patterns."""

    kind: Annotated[str, registered(JUDGES.named)] | None = None
    """A judge that a plugin declares."""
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
    """Put into each request, where null removes a default; or the arguments of a `kind`."""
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


class RubricSection(Section):
    """A built-in rubric, perhaps with more patterns, or one of the user's."""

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
        """The rubric that the section describes."""
        is_new = (self.question or self.patterns) and self.name not in RUBRICS
        base = Rubric(self.name) if is_new else rubric_of(self.name)
        if base.about_hint:
            raise InputError(f"The rubric {self.name!r} is for instruments.monitorability.")
        return Rubric(self.name, self.question or base.question, (*base.patterns, *self.patterns))
