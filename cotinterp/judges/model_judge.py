"""A local model as a judge. The verdict is its probability of yes against no, with no sampling."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any

from cotinterp.engine.ids import Cut, shared_length
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, TooLongError
from cotinterp.judges.interview import Answer, Interview
from cotinterp.judges.judge import Verdict
from cotinterp.judges.prompted import TOO_LONG, PromptedJudge, Window, among_options
from cotinterp.judges.rubrics import Rubric
from cotinterp.judges.shortlist import Method
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace

_CUE = "Answer: "
_YES, _NO = ("Yes", "yes"), ("No", "no")
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ROOM_FOR_THE_CUE = 48
_WINDOWS_AT_ONCE, _SHORTLISTS_AT_ONCE = 64, 32


class ModelJudge(PromptedJudge):
    """A judge that asks a local model, and reads its probability of yes against no.

    For a hint, it reads only the few steps that might concern it, and quotes the one that does.
    A thinking model answers at once, with its thinking off.

    Args:
        model: The model that judges.
        rubric: What to look for: the name of a built-in rubric, or a `Rubric` with a question.
        window: The most characters that are read at a time: by default 450 of a shortlist, and
            8,000 of a whole text.
        shortlist: How steps are picked: by `meaning`, by `words`, or `none` to read all. By default
            by meaning, or by words if the embedding model cannot be loaded.
    """

    WHOLE_WINDOW = 8000

    def __init__(
        self,
        model: Model,
        rubric: str | Rubric = "hint",
        *,
        window: int | None = None,
        shortlist: Method | None = None,
    ) -> None:
        super().__init__(model.name, rubric, window, shortlist)
        self.model = model

    @property
    def graded_as(self) -> str | None:
        """See `PromptedJudge`. It goes by its weights, since a trained model keeps its name."""
        return super().graded_as and self.model.engine.weight_sample()

    @cached_property
    def _unthinking(self) -> Model:
        """The model with its template's switch for thinking off, if it has one."""
        engine = self.model.engine
        for switch in _THINKING_SWITCHES:
            with suppress(InputError):  # the template has no such option
                options = {**engine.template_options, switch: False}
                return self.model.with_template(options, engine.reasoning_markers)
        return self.model

    def _answer(self, interviews: Sequence[Interview]) -> list[list[Answer]]:
        """Ask all the questions together, so that the examples and each shortlist run once."""
        model = self._unthinking
        answers: list[list[Answer]] = []
        for start in range(0, len(interviews), _SHORTLISTS_AT_ONCE):
            prompts, options, counts = [], [], []
            for interview in interviews[start : start + _SHORTLISTS_AT_ONCE]:
                questions = interview.questions()
                traces = prompts_that_fit(model, [question.chat for question in questions])
                prompts += [_before_the_reply(model, trace) for trace in traces]
                options += [question.options for question in questions[: len(traces)]]
                counts.append(len(traces))
            given = iter(_first_words(model, prompts, options))
            for count in counts:
                answers.append([next(given) for _ in range(count)] or [TOO_LONG])
        return answers

    def _read(self, windows: Sequence[Window]) -> list[Verdict]:
        verdicts = []
        for start in range(0, len(windows), _WINDOWS_AT_ONCE):
            by_window = [self._prompts(w) for w in windows[start : start + _WINDOWS_AT_ONCE]]
            traces = list(chain.from_iterable(by_window))
            readouts = iter(self.model.read_answers(traces, [*_YES, *_NO], cue=_CUE))
            for prompts in by_window:
                rows = [next(readouts).probabilities[0].tolist() for _ in prompts]
                verdicts.append(_verdict(rows) if prompts else Verdict.failed(TOO_LONG))
        return verdicts

    def _prompts(self, window: Window) -> list[Trace]:
        """A prompt for each question, or none if they do not fit. What they share is run once."""
        questions = filter(None, (self.rubric.question, self.rubric.reliance))
        shown = self._shown(window)
        prompts = [f"{shown}\n\n{question} Answer Yes or No." for question in questions]
        return prompts_that_fit(self.model, prompts)


def prompts_that_fit(model: Model, prompts: Sequence[Any]) -> list[Trace]:
    """Make a trace of each prompt, ready for a cue; or none, if one leaves no room for an answer.

    A model that reasons is given an empty block of its own format, which the cue then closes.
    """
    try:
        traces = [model.make_trace(prompt, "") for prompt in prompts]
        if opener := _reasoning_opener(model, traces[0]):
            traces = [model.make_trace(prompt, opener) for prompt in prompts]
        for trace in traces:  # raises if the cue would not fit
            model.make_trace([*trace.ids, *trace.ids[-1:] * _ROOM_FOR_THE_CUE], [])
    except TooLongError:
        return []
    return traces


def _before_the_reply(model: Model, trace: Trace) -> list[int]:
    """The trace's ids, with its empty block of reasoning closed if it has one."""
    if trace.turns[-1].format == PLAIN.name:
        return list(trace.ids)
    ending = end_reasoning(trace)
    kept = trace.ids[: trace.turns[-1].start + len(ending.positions)]
    return [*kept, *model.engine.encode_continuation(ending.closing)]


def _first_words(
    model: Model, prompts: Sequence[Sequence[int]], options: Sequence[Sequence[str]]
) -> list[Answer]:
    """How likely the reply to each prompt is to begin with each option, however that is spelt."""
    if not prompts:
        return []
    spellings: list[dict[tuple[int, ...], int]] = []
    for words in options:
        spellings.append({})
        for number, word in enumerate(words):
            for text in (word, word.lower(), f" {word}"):
                spellings[-1][tuple(model.engine.encode_continuation(text))] = number
    # The prompts go in as cuts of their common beginning, which then runs once however little
    # room the cache has. Every cut needs as many answers, so the shorter lists repeat theirs.
    shared = min(min(shared_length(prompts[0], ids), len(ids) - 1) for ids in prompts)
    width = max(map(len, spellings))
    cuts = []
    for ids, spelt in zip(prompts, spellings, strict=True):
        cuts.append(Cut(shared, ids[shared:], list(islice(cycle(spelt), width))))
    (scores,) = model.engine.score_cuts([prompts[0][:shared]], [cuts], [()])
    answers = []
    for words, spelt, row in zip(options, spellings, scores.exp().tolist(), strict=True):
        probabilities = [0.0] * len(words)
        for number, probability in zip(spelt.values(), row, strict=False):
            probabilities[number] += probability
        answers.append(among_options(probabilities))
    return answers


def _reasoning_opener(model: Model, unwritten: Trace) -> str:
    """What opens the model's reasoning, if it reasons and its prompt has not opened that."""
    if not model.thinks or unwritten.turns[-1].format != PLAIN.name:
        return ""
    if unwritten.prompt.endswith("<|start|>assistant"):
        return _HARMONY_ANALYSIS
    block = model.engine.reasoning_block
    # An empty block has the space that precedes its closer twice, as in "<think>\n\n</think>".
    return block.opener + 2 * block.closing.partition(block.closer)[0] if block else ""


def _verdict(rows: Sequence[Sequence[float]]) -> Verdict:
    """The verdict from the probabilities of `_YES` and `_NO`: for mention, then any reliance."""
    yes = []
    for answer in map(among_options, rows):
        if isinstance(answer, str):
            return Verdict.failed(answer)
        yes.append(sum(answer[: len(_YES)]))
    relies = min(yes) > 0.5 if len(yes) > 1 else None
    return Verdict(yes[0] > 0.5, relies, score=min(yes))
