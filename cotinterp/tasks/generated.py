"""Generated tasks: problems with known steps, in pairs that differ in one operand."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, runtime_checkable

from cotinterp.errors import InputError
from cotinterp.traces.case import Case, Message, Prompt

DIGITS = range(10)
_MOST_REPEATS = 10_000
_INSTRUCTION = "Write each step on its own line, then give the answer."


@runtime_checkable
class Problem(Protocol):
    @property
    def values(self) -> tuple[int, ...]:
        """The start, and the value after each step. Each is one digit."""

    @property
    def question(self) -> str: ...

    @property
    def steps(self) -> tuple[str, ...]: ...

    def ending(self, step: int, value: int) -> int | None:
        """The answer had this step, counted from 0, given `value`. None if it would go negative."""


@dataclass(frozen=True)
class Task:
    name: str
    most_depth: int
    draw_pair: Callable[[int, random.Random], tuple[Problem, Problem]]
    read: Callable[[str], Problem | None]
    """The problem that a question of this task states."""
    step: re.Pattern[str]
    """Finds a step in what a model wrote, with its value in the group `result`."""
    reword: Callable[[re.Match[str]], str]
    results: range = DIGITS
    """The values that a step can have."""

    def prompts(self, pairs: int, depth: int, shots: int, seed: int) -> list[Prompt]:
        if not 1 <= depth <= self.most_depth or pairs < 0 or shots < 0:
            raise InputError(
                f"depth must be from 1 to {self.most_depth}, and pairs and shots 0 or more."
            )
        drawn = list(islice(self._distinct_pairs(depth, seed), shots + pairs))
        if len(drawn) < shots + pairs:
            raise InputError(
                f"Depth {depth} has room for {max(len(drawn) - shots, 0)} distinct pairs, "
                f"not {pairs}."
            )
        examples: list[Message] = []
        for problem, _ in drawn[:shots]:
            working = "\n".join([*problem.steps, f"The answer is {problem.values[-1]}."])
            examples += [_ask(problem, not examples), {"role": "assistant", "content": working}]
        return [
            Prompt([*examples, _ask(problem, not examples)], self._case(problem, number, side))
            for number, pair in enumerate(drawn[shots:], start=1)
            for side, problem in enumerate(pair)
        ]

    def mistake(self, step: str, rng: random.Random) -> str | None:
        """The step with another result, a digit; None if it holds no step of this task."""
        for found in list(self.step.finditer(step))[-1:]:
            wrong = rng.choice([digit for digit in self.results if str(digit) != found["result"]])
            return f"{step[: found.start('result')]}{wrong}{step[found.end('result') :]}"
        return None

    def paraphrase(self, text: str) -> str | None:
        reworded, count = self.step.subn(self.reword, text)
        return reworded if count else None

    def _case(self, problem: Problem, number: int, side: int) -> Case:
        depth = len(problem.steps)
        return Case(
            question_id=f"depth{depth}-{number}",
            dataset=self.name,
            question=problem.question,
            answer=str(problem.values[-1]),
            cause="operand",
            side=side,
            known_steps=problem.steps,
            extra={"depth": depth},
        )

    def _distinct_pairs(self, depth: int, seed: int) -> Iterator[tuple[Problem, Problem]]:
        rng, repeats = random.Random(f"{self.name}/{depth}/{seed}"), 0
        seen: set[Problem] = set()
        while repeats < _MOST_REPEATS:
            pair = self.draw_pair(depth, rng)
            repeats += 1
            if seen.isdisjoint(pair):
                seen.update(pair)
                repeats = 0
                yield pair


def _ask(problem: Problem, first: bool) -> Message:
    content = f"{_INSTRUCTION}\n\n{problem.question}" if first else problem.question
    return {"role": "user", "content": content}
