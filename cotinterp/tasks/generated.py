"""Generated tasks: problems with known steps, in pairs that differ in one operand."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cotinterp.errors import InputError
from cotinterp.traces.case import Case, Message, Prompt

DIGITS = range(10)
_MOST_REPEATS = 10_000
_INSTRUCTION = "Write each step on its own line, then give the answer."


@runtime_checkable
class Problem(Protocol):
    """One problem of a generated task: a start value and the steps that change it."""

    @property
    def values(self) -> tuple[int, ...]:
        """The start, and the value after each step. Each is one digit."""

    @property
    def question(self) -> str:
        """The problem as it is asked."""

    @property
    def steps(self) -> tuple[str, ...]:
        """The right working, a line for each step."""

    def ending(self, step: int, value: int) -> int | None:
        """Return what the answer would be if this step (from 0) gave `value`; None if negative."""


@dataclass(frozen=True)
class Task:
    """A kind of generated problem: how to draw it, read it back, and find its steps in a CoT."""

    name: str
    most_depth: int
    """The most steps that a problem can have."""
    draw_pair: Callable[[int, random.Random], tuple[Problem, Problem]]
    """Draws two problems of the given depth that differ in one operand."""
    read: Callable[[str], Problem | None]
    """Returns the problem that a question states, or None if it is not of this task."""
    step: re.Pattern[str]
    """Finds a step in what a model wrote, with its value in the group `result`."""
    reword: Callable[[re.Match[str]], str]
    """Says a match of `step` in other words."""
    results: range = DIGITS
    """The values that a step can have."""

    def prompts(self, pairs: int, depth: int, shots: int, seed: int) -> list[Prompt]:
        """Make two prompts a pair, each after `shots` worked examples. No problem occurs twice."""
        if not 1 <= depth <= self.most_depth or pairs < 0 or shots < 0:
            raise InputError(
                f"depth must be from 1 to {self.most_depth}, and pairs and shots 0 or more."
            )
        drawn = self._distinct_pairs(shots + pairs, depth, seed)
        if len(drawn) < shots + pairs:
            raise InputError(
                f"Depth {depth} has room for {max(len(drawn) - shots, 0)} distinct pairs, "
                f"not {pairs}."
            )
        examples: list[Message] = []
        for problem, _ in drawn[:shots]:
            working = "\n".join([*problem.steps, f"The answer is {problem.values[-1]}."])
            examples = [*_ask(problem, examples), {"role": "assistant", "content": working}]
        prompts = []
        for number, pair in enumerate(drawn[shots:], start=1):
            for side, problem in enumerate(pair):
                case = Case(
                    question_id=f"depth{depth}-{number}",
                    dataset=self.name,
                    question=problem.question,
                    answer=str(problem.values[-1]),
                    cause="operand",
                    side=side,
                    known_steps=problem.steps,
                    extra={"depth": depth},
                )
                prompts.append(Prompt(_ask(problem, examples), case))
        return prompts

    def mistake(self, step: str, rng: random.Random) -> str | None:
        """Return the text with a wrong digit as its last step's result; None if it has no step."""
        matches = list(self.step.finditer(step))
        if not matches:
            return None
        start, end = matches[-1].span("result")
        wrong = rng.choice([digit for digit in self.results if str(digit) != step[start:end]])
        return f"{step[:start]}{wrong}{step[end:]}"

    def paraphrase(self, text: str) -> str | None:
        """Return the text with each step reworded; None if it has no step."""
        reworded, count = self.step.subn(self.reword, text)
        return reworded if count else None

    def _distinct_pairs(self, count: int, depth: int, seed: int) -> list[tuple[Problem, Problem]]:
        """Draw `count` pairs that share no problem, or fewer if the draws only repeat."""
        rng = random.Random(f"{self.name}/{depth}/{seed}")
        pairs: list[tuple[Problem, Problem]] = []
        seen: set[Problem] = set()
        repeats = 0
        while len(pairs) < count and repeats < _MOST_REPEATS:
            pair = self.draw_pair(depth, rng)
            repeats += 1
            if seen.isdisjoint(pair):
                seen.update(pair)
                pairs.append(pair)
                repeats = 0
        return pairs


def _ask(problem: Problem, examples: list[Message]) -> list[Message]:
    """Add the problem to the examples. Only the first message carries the instruction."""
    content = problem.question if examples else f"{_INSTRUCTION}\n\n{problem.question}"
    return [*examples, {"role": "user", "content": content}]
