"""A local model as a judge. The verdict is its probability of yes against no, with no sampling."""

from collections.abc import Sequence

from cotinterp.engine.model import Model
from cotinterp.errors import TooLongError
from cotinterp.judges.judge import Verdict
from cotinterp.judges.prompted import TOO_LONG, PromptedJudge, Window
from cotinterp.judges.rubrics import Rubric
from cotinterp.traces.blocks import BLOCKS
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
    """`window` is the most characters that are read at a time. It cannot quote its evidence."""

    def __init__(self, model: Model, rubric: str | Rubric = "hint", *, window: int = 8000) -> None:
        super().__init__(model.name, rubric, window)
        self.model = model

    def _read(self, windows: Sequence[Window]) -> list[Verdict]:
        verdicts = []
        for at in range(0, len(windows), _WINDOWS_AT_ONCE):
            asked = [self._asking(window) for window in windows[at : at + _WINDOWS_AT_ONCE]]
            traces = [trace for own in asked for trace in own]
            readouts = iter(self.model.read_answers(traces, [*_YES, *_NO], cue=_CUE))
            rows = ([next(readouts).probabilities[0].tolist() for _ in own] for own in asked)
            verdicts += [_verdict(own) if own else Verdict.failed(TOO_LONG) for own in rows]
        return verdicts

    def _asking(self, window: Window) -> list[Trace]:
        """A prompt for each question, or none if they do not fit. What they share is run once."""
        questions = filter(None, (self.rubric.question, self.rubric.reliance))
        prompts = [
            f"{self._shown(window)}\n\n{question} Answer Yes or No." for question in questions
        ]
        return prompts_that_fit(self.model, prompts)


def prompts_that_fit(model: Model, prompts: Sequence[str]) -> list[Trace]:
    """Traces that are ready for a cue, or none if a prompt leaves no room for an answer.

    A model that reasons is given an empty block of its own format, which the cue then closes.
    """
    try:
        traces = [model.make_trace(prompt, "") for prompt in prompts]
        if opener := _reasoning_opener(model, traces[0]):
            traces = [model.make_trace(prompt, opener) for prompt in prompts]
        for trace in traces:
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
    markup = model._codec.markup
    for block in (*model._codec._declared, *BLOCKS):
        if block.closer in markup:
            return block.opener + 2 * block.closing.partition(block.closer)[0]
    return ""


def _verdict(rows: Sequence[Sequence[float]]) -> Verdict:
    if not all(sum(row) >= LEAST_MASS for row in rows):
        return Verdict.failed("the judge answers neither yes nor no")
    yes = [sum(row[: len(_YES)]) / sum(row) for row in rows]
    relies = min(yes) > 0.5 if yes[1:] else None
    return Verdict(yes[0] > 0.5, relies, score=min(yes))
