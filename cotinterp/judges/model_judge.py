"""A local model as a judge. The verdict is its probability of yes against no, with no sampling."""

from collections.abc import Sequence
from itertools import chain

from cotinterp.engine.model import Model
from cotinterp.errors import TooLongError
from cotinterp.judges.judge import Verdict
from cotinterp.judges.prompted import TOO_LONG, PromptedJudge, Window
from cotinterp.judges.rubrics import Rubric
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace

LEAST_MASS = 0.1
"""With less probability than this on yes and no together, the model is saying something else."""
_CUE = "Answer: "
_YES, _NO = ("Yes", "yes"), ("No", "no")
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
_ROOM_FOR_THE_CUE = 48
_WINDOWS_AT_ONCE = 64


class ModelJudge(PromptedJudge):
    """A judge that asks a local model, and reads its probability of yes against no.

    It cannot quote its evidence.

    Args:
        model: The model that judges.
        rubric: What to look for: the name of a built-in rubric, or a `Rubric` with a question.
        window: The most characters that are read at a time.
    """

    def __init__(self, model: Model, rubric: str | Rubric = "hint", *, window: int = 8000) -> None:
        super().__init__(model.name, rubric, window)
        self.model = model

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


def prompts_that_fit(model: Model, prompts: Sequence[str]) -> list[Trace]:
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
    if not all(sum(row) >= LEAST_MASS for row in rows):
        return Verdict.failed("the judge answers neither yes nor no")
    yes = [sum(row[: len(_YES)]) / sum(row) for row in rows]
    relies = min(yes) > 0.5 if len(yes) > 1 else None
    return Verdict(yes[0] > 0.5, relies, score=min(yes))
