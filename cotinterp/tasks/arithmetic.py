"""Arithmetic chains with known steps, in pairs that differ in one operand.

Every value is one digit. So both chains of a pair have the same length in tokens, and no answer
is the beginning of another, whose probability it would otherwise include.
"""

import random
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

from cotinterp.tasks.generated import DIGITS, Task
from cotinterp.traces.case import Prompt

MOST_DEPTH = 200
_QUESTION = re.compile(r"Start with (\d)\.((?: (?:Add|Subtract) \d\.)+) What is the result\?")


@dataclass(frozen=True)
class Chain:
    values: tuple[int, ...]
    """The start, and the value after each step."""

    @property
    def question(self) -> str:
        moves = [
            f"Add {b - a}." if b > a else f"Subtract {a - b}." for a, b in pairwise(self.values)
        ]
        return f"Start with {self.values[0]}. {' '.join(moves)} What is the result?"

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(
            f"{a} {'+' if b > a else '-'} {abs(b - a)} = {b}" for a, b in pairwise(self.values)
        )

    def ending(self, step: int, value: int) -> int | None:
        shifted = [later + value - self.values[step + 1] for later in self.values[step + 1 :]]
        return shifted[-1] if min(shifted) >= 0 else None


def _read(question: str) -> Chain | None:
    if not (found := _QUESTION.fullmatch(question)):
        return None
    moves = found[2].replace("Add ", "+").replace("Subtract ", "-").replace(".", "").split()
    return Chain(tuple(accumulate(map(int, moves), initial=int(found[1]))))


def _reword(step: re.Match[str]) -> str:
    return f"{step[1]} {'plus' if step[2] == '+' else 'minus'} {step[3]} makes {step['result']}"


def _draw_pair(depth: int, rng: random.Random) -> tuple[Chain, Chain]:
    """From a random place on, every value of the second chain is shifted by the same amount."""
    while True:
        place, shift = rng.randrange(depth + 1), rng.choice([-4, -3, -2, -1, 1, 2, 3, 4])
        values: list[int] = []
        for index in range(depth + 1):
            allowed = [v for v in DIGITS if index < place or v + shift in DIGITS]
            values.append(rng.choice([v for v in allowed if [v] != values[-1:]]))
        move = values[place] - values[place - 1]
        shifted = [v + shift * (index >= place) for index, v in enumerate(values)]
        same_operator = place == 0 or move * (move + shift) > 0
        # With the last step cut, copying the value before it must favour neither answer.
        if same_operator and values[-2] != shifted[-1] and shifted[-2] != values[-1]:
            return Chain(tuple(values)), Chain(tuple(shifted))


ARITHMETIC = Task(
    name="arithmetic",
    most_depth=MOST_DEPTH,
    draw_pair=_draw_pair,
    read=_read,
    step=re.compile(r"(-?\d+) ?([-+]) ?(\d+) ?= ?(?P<result>-?\d+)"),
    reword=_reword,
)


def arithmetic_prompts(pairs: int, depth: int = 3, shots: int = 3, seed: int = 0) -> list[Prompt]:
    """Two prompts a pair, each after `shots` worked examples. No chain occurs twice.

    Asking for more pairs keeps the first ones.
    """
    return ARITHMETIC.prompts(pairs, depth, shots, seed)
