"""Branches of a trace: its CoT cut or rewritten, to be closed or to be written on by the model.

What is kept stays the ids that were sampled. Only new text is encoded, and never by the template.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cotinterp.engine.edits import Edit
from cotinterp.engine.model import Model
from cotinterp.traces.case import Prompt
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace

FILLER = " ..."


@dataclass(frozen=True)
class Branch:
    """`ids` begin the trace's last turn in place of its own."""

    trace: Trace
    ids: Sequence[int]
    edits: Sequence[Edit] = ()

    @staticmethod
    def after(trace: Trace, steps: int) -> "Branch":
        """The format's opening marker, and the first `steps` steps."""
        positions = end_reasoning(trace, steps).positions
        return Branch(trace, [trace.ids[position] for position in positions])

    @property
    def stop(self) -> int:
        """The position of whatever comes next."""
        return self.trace.turns[-1].start + len(self.ids)

    def then(self, model: Model, text: str) -> "Branch":
        return replace(self, ids=[*self.ids, *model._codec.continuation(text)])

    def filled(self, model: Model, tokens: int) -> "Branch":
        """With exactly so many tokens of filler."""
        unit = model._codec.continuation(FILLER)
        return replace(self, ids=[*self.ids, *(unit * tokens)[:tokens]])

    def as_trace(self, model: Model, more: Sequence[int] = (), truncated: bool = False) -> Trace:
        trace = self.trace
        prompt = Prompt(trace.prompt_ids, trace.case, trace.turns[:-1])
        return model.make_trace(prompt, [*self.ids, *more], truncated=truncated)


def regenerate(
    model: Model, branches: Sequence[Branch], max_new_tokens: int, samples: int = 1, **sampling: Any
) -> list[Trace]:
    """Let the model write on from each branch. A branch's samples are together."""
    if not branches:
        return []
    prompts = [[*branch.trace.prompt_ids, *branch.ids] for branch in branches]
    edits = [list(branch.edits) for branch in branches]
    written = model.generate(prompts, max_new_tokens, samples=samples, edits=edits, **sampling)
    return [
        replace(
            branches[index // samples].as_trace(model, t.generated_ids, t.stop_reason == "length"),
            sample=t.sample,
        )
        for index, t in enumerate(written)
    ]


def token_limit(model: Model, traces: Sequence[Trace], given: int | None) -> int:
    """By default twice the longest trace's tokens and a little more, within the context."""
    if given is not None:
        return given
    wanted = 2 * max((len(trace.generated_ids) for trace in traces), default=0) + 32
    if (context := model._network.context) is None:
        return wanted
    room = context - max((len(trace.ids) for trace in traces), default=0)
    return max(min(wanted, room // 2), 1)
