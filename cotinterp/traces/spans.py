"""Where things are in a trace, by token position."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from cotinterp.errors import unknown

DENSE_STEPS = 12


@dataclass(frozen=True)
class Span:
    """Token positions in increasing order. It has gaps when it covers several turns."""

    ranges: tuple[range, ...]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def between(self, start: int, stop: int) -> list[int]:
        """The positions from `start` up to, but not including, `stop`."""
        clipped = (range(max(part.start, start), min(part.stop, stop)) for part in self.ranges)
        return list(chain.from_iterable(clipped))


@dataclass(frozen=True)
class Turn:
    """One stretch that the model wrote. Format markers and the stop token are in no part."""

    start: int
    stop: int
    format: str
    """The name of its reasoning format."""
    steps: tuple[range, ...]
    """The CoT, tiled by its steps."""
    answer: range
    closed: bool
    """Whether the reasoning came to its end."""
    calls: tuple[range, ...] = ()
    """Its tool calls, with their markers."""
    results: tuple[range, ...] = ()
    """The tool results that the model was given since its previous turn, within the prompt."""
    closing: str = ""
    """The text with which its model's template ends reasoning, if its format has another."""


def spaced_steps(count: int, dense: int = DENSE_STEPS) -> list[int]:
    """Of the steps 1 to `count`: each of the first `dense`, and then at gaps that widen by half."""
    numbers = []
    step = 1
    while step <= count:
        numbers.append(step)
        step += 1 if step < dense else max(step // 2, 1)
    return numbers


def _spaced_step_ends(turn: Turn) -> list[range]:
    """The last token of each of the turn's `spaced_steps`, and of its last step."""
    numbers = sorted({*spaced_steps(len(turn.steps)), len(turn.steps)} - {0})
    return [turn.steps[number - 1][-1:] for number in numbers]


_SPANS: dict[str, Callable[[Turn, int], Sequence[range]]] = {
    "prompt": lambda turn, prompt_start: [range(prompt_start, turn.start)],
    "prompt_end": lambda turn, _: [range(turn.start - 1, turn.start)],
    "generated": lambda turn, _: [range(turn.start, turn.stop)],
    "cot": lambda turn, _: turn.steps,
    "step_ends": lambda turn, _: [step[-1:] for step in turn.steps],
    "spaced_steps": lambda turn, _: _spaced_step_ends(turn),
    "answer": lambda turn, _: [turn.answer],
    "tool_call": lambda turn, _: turn.calls,
    "tool_result": lambda turn, _: turn.results,
}
"""The ranges that a turn adds to each span. Its prompt starts where the turn before it stopped."""
SPAN_NAMES = ("all", *_SPANS)


def named_span(name: str, turns: Sequence[Turn]) -> Span:
    """The span called `name`, over these consecutive turns and what precedes each."""
    if name not in SPAN_NAMES:
        raise unknown("span", name, SPAN_NAMES)
    if name == "all":
        return Span((range(turns[-1].stop),) if turns[-1].stop else ())
    ranges: list[range] = []
    for index, turn in enumerate(turns):
        ranges += _SPANS[name](turn, turns[index - 1].stop if index else 0)
    return Span(tuple(filter(None, ranges)))
