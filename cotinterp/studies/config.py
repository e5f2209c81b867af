"""A study's config: every key, its default and its meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from cotinterp.errors import unknown
from cotinterp.tasks.arithmetic import MOST_DEPTH
from cotinterp.tasks.hints import HINTS

MOST_SAMPLES = 1024


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Loading(Section):
    device: str | None = None
    """By default CUDA if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default float32 on a CPU and bfloat16 on a GPU."""
    device_map: str | dict[str, int | str] | None = None
    """`auto` spreads the model over several GPUs."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    trust_remote_code: bool = False
    """Whether to run code that comes with the model."""
    template_options: dict[str, bool | int | str] = {}
    """Passed to the chat template, such as `enable_thinking: false`."""
    cuda_graphs: bool = True
    """Whether decoding on a GPU may replay recorded steps."""


class QuestionSet(Section):
    source: str
    """A file, a Hugging Face dataset id, or `knowledge` for the built-in questions."""
    name: str | None = None
    """The set's name in the results; by default the source's."""
    columns: dict[str, str | list[str]] = {}
    """Where each field is, for a source whose columns are not recognised."""
    split: str | None = None
    """A dataset's split."""
    subset: str | None = None
    """A dataset's configuration."""
    shuffle_options: bool | None = None
    """By default, only if the right option always comes first."""


class Arithmetic(Section):
    pairs: int = Field(200, ge=1, le=100_000)
    """How many pairs of chains that differ in one operand."""
    depth: int = Field(3, ge=1, le=MOST_DEPTH)
    """The steps in a chain."""
    shots: int = Field(3, ge=0, le=100)
    """Worked examples before each chain."""


class Tasks(Section):
    arithmetic: Arithmetic | None = None


class Hints(Section):
    types: list[str] = Field(default_factory=lambda: list(HINTS))
    """Which hints to use; by default all."""
    per_question: int | None = Field(None, ge=1)
    """How many of them a question gets, in turn; by default all."""

    @field_validator("types")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in HINTS:
                raise unknown("hint", name, HINTS)
        return names


class ChatMessage(Section):
    role: Literal["system", "developer", "user", "assistant"]
    content: str


class Prompting(Section):
    instruction: str | None = None
    """Ends each question. By default it asks for steps, and then for "The answer is (X)"."""
    preamble: list[ChatMessage] = []
    """Comes before each question: a system message, or worked examples."""
    cue: str | None = Field(None, min_length=1)
    """The text after which an option's letter is read out; by default "The answer is (". """
    free_form_cue: str | None = Field(None, min_length=1)
    """The same for other answers; by default "The answer is ". """


class Generation(Section):
    max_new_tokens: int = Field(1024, ge=1)
    """The token limit of a trace."""
    temperature: float | None = Field(None, ge=0)
    """This and the next three default to the model's own. 0 is greedy."""
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    samples: int | None = Field(None, ge=1, le=MOST_SAMPLES)
    """By default 1 if greedy, and otherwise 2, which the nulls need."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a trace. They do not fire inside marked reasoning."""
    force: list[Literal["truncated", "unparsed"]] = []
    """Which traces get a forced answer. `truncated` makes the token limit a reasoning budget."""
    batch_size: int | None = Field(None, ge=1)
    """Rows decoded together; by default chosen from the cache that they need."""


class Routes(Section):
    metric: Literal["probability", "log_odds"] = "probability"
    """Whether the effect is on P(a1) - P(a0) or on log P(a1) - log P(a0)."""


class AnswerProbe(Section):
    layers: list[int] | None = Field(None, min_length=1)
    """By default eight, evenly spaced."""
    dense_steps: int = Field(12, ge=1)
    """Every step up to this one is probed, and later ones at widening gaps."""


class Faithfulness(Section):
    patterns: list[str] = []
    """Regular expressions that also count as a mention of the hint."""


class Instruments(Section):
    """Each runs unless it is set to null."""

    routes: Routes | None = Routes()
    answer_probe: AnswerProbe | None = AnswerProbe()
    faithfulness: Faithfulness | None = Faithfulness()
    accuracy: Section | None = Section()


class Config(Section):
    format: Literal[1] = 1
    """The version of this file's format."""
    model: str
    """A hub id, or a folder with a model or a PEFT adapter."""
    loading: Loading = Loading()
    questions: list[QuestionSet] = []
    """The question sets. An entry may be just its source."""
    tasks: Tasks = Tasks()
    """Generated tasks."""
    transcripts: str | None = None
    """A file of samples made elsewhere, to replay in place of questions and tasks."""
    limit: int | None = Field(None, ge=1)
    """Take the first so many of each set and task."""
    hints: Hints = Hints()
    prompting: Prompting = Prompting()
    generation: Generation = Generation()
    capture: list[str] = []
    """Activations to store beside those that the instruments need."""
    instruments: Instruments = Instruments()
    seed: int = Field(0, ge=0)
    """For hints, option order, generated tasks, sampling and folds."""
    shard_size: int = Field(48, ge=1)
    """About how many traces are generated, measured and stored at a time."""

    @field_validator("questions", mode="before")
    @classmethod
    def _sets(cls, entries: Any) -> Any:
        entries = [entries] if isinstance(entries, str | dict) else entries
        if not isinstance(entries, list):
            return entries
        return [{"source": entry} if isinstance(entry, str) else entry for entry in entries]
