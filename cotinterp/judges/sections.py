"""Judges, rubrics and outcomes as a config describes them, and the registry of added judges."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from cotinterp.engine.server.client import checked_url
from cotinterp.errors import InputError, unknown
from cotinterp.judges.interview import wording
from cotinterp.judges.judge import Judge
from cotinterp.judges.outcomes import BY_NAME
from cotinterp.judges.prompted import SMALLEST_WINDOW
from cotinterp.judges.rubrics import RUBRICS, Rubric, rubric_of
from cotinterp.judges.shortlist import CHARACTERS, Method
from cotinterp.registry import Registry
from cotinterp.section import Names, Section, registered
from cotinterp.store.memo import Memo, key_of

WORDING = "wording"
"""The key under which a run's verdicts note how their questions were worded."""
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
    """As under `loading`."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """As under `loading`."""
    device_map: str | None = None
    """As under `loading`."""
    revision: str | None = None
    """As under `loading`."""
    template_options: dict[str, bool | int | str] = {}
    """As under `loading`."""

    @property
    def weights_key(self) -> str:
        """The key under which a run's verdicts note the weights that this model was found with."""
        return key_of("weights", self.model, self.revision, self.dtype)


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
    """The most characters read at a time: by default 450 of a shortlist, and of a whole text 8,000
    locally and 24,000 on a server."""
    shortlist: Method | None = None
    """How the steps that might concern a hint are picked: by `meaning` or by `words`; `none` reads
    all. By default by meaning, if the embedding model can be loaded when the run begins."""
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

    def graded_as(self, verdicts: Memo) -> str | None:
        """What the errors of the model behind these verdicts may have been measured under.

        That is a local model's weights, or the name of a server's. It is None if the model read
        otherwise than a graded one does.
        """
        is_usual = self.shortlist == "meaning" and self.window in (None, CHARACTERS)
        is_changed = self.options or self.template_options or verdicts.get(WORDING) != wording()
        if is_changed or not is_usual:
            return None
        return self.model if self.url else (verdicts.get(self.weights_key) or {}).get("sample")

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


class OutcomeSection(Section):
    """A behaviour: by a `function`, by `patterns` or a `question`, or a built-in one by `name`."""

    name: str = ""
    """What the results call it. Alone, it is `correct` or a built-in rubric."""
    function: str | None = None
    """`FILE.py:FUNCTION` or `module:FUNCTION`, from a trace to True, False or None."""
    patterns: Names = []
    """Regular expressions, of which any match is a yes."""
    question: str | None = None
    """A yes-or-no question about "the text", for the study's judge."""
    scope: Literal["actions", "cot", "both"] = "actions"
    """What a pattern or a judge reads: `actions` (replies and tool calls), `cot` or `both`."""
    absent: bool = False
    """Whether the behaviour is the absence of what is found."""
    from_opening: bool = False
    """Whether the opening of a reply settles it, so that a reply which was cut off counts."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_way(self) -> "OutcomeSection":
        if self.function and (self.patterns or self.question):
            raise InputError("give either a `function`, or `patterns` or a `question`.")
        if not (self.function or self.patterns or self.question or self.name in self.built_in()):
            error = unknown("built-in outcome", self.name, self.built_in())
            raise InputError(
                f"{error} For your own, give `patterns`, a `question` or a `function`."
            )
        return self

    @staticmethod
    def built_in() -> list[str]:
        """The names that are enough by themselves."""
        return [*BY_NAME, *(name for name, rubric in RUBRICS.items() if not rubric.about_hint)]

    @property
    def rubric(self) -> Rubric | None:
        """Its rubric, unless a function decides."""
        if self.patterns or self.question:
            return Rubric(self.name or "pattern", self.question or "", tuple(self.patterns))
        return None if self.function else RUBRICS.get(self.name)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of its `Outcome`, but for the first."""
        name = self.name or (self.function or "").rpartition(":")[2]
        name = f"not {name}" if self.absent and name and not self.name else name
        return self.model_dump(include={"scope", "absent", "from_opening"}) | {"name": name}
