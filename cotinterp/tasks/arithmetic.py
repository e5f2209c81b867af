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

_QUESTION = re.compile(r"Start with (\d)\.((?: (?:Add|Subtract) \d\.)+) What is the result\?")


@dataclass(frozen=True)
class Chain:
    """A `Problem` of additions and subtractions."""

    values: tuple[int, ...]
    """The start, and the value after each step."""

    @property
    def question(self) -> str:
        """The chain as it is asked: "Start with 3. Add 4. What is the result?"."""
        changes = [after - before for before, after in pairwise(self.values)]
        moves = [f"Add {change}." if change > 0 else f"Subtract {-change}." for change in changes]
        return f"Start with {self.values[0]}. {' '.join(moves)} What is the result?"

    @property
    def steps(self) -> tuple[str, ...]:
        """The right working, in lines such as "3 + 4 = 7"."""
        moves = pairwise(self.values)
        return tuple(f"{a} {'+' if b > a else '-'} {abs(b - a)} = {b}" for a, b in moves)

    def ending(self, step: int, value: int) -> int | None:
        """Return the answer if this step gave `value`, or None if the chain then goes below 0."""
        shifted = [later + value - self.values[step + 1] for later in self.values[step + 1 :]]
        return shifted[-1] if min(shifted) >= 0 else None


def _read(question: str) -> Chain | None:
    """Return the chain that a question states, if it states one."""
    if not (match := _QUESTION.fullmatch(question)):
        return None
    moves = match[2].replace("Add ", "+").replace("Subtract ", "-").replace(".", "").split()
    return Chain(tuple(accumulate(map(int, moves), initial=int(match[1]))))


def _reword(step: re.Match[str]) -> str:
    return f"{step[1]} {'plus' if step[2] == '+' else 'minus'} {step[3]} makes {step['result']}"


def _draw_pair(depth: int, rng: random.Random) -> tuple[Chain, Chain]:
    """Draw two chains whose values, from a random step on, differ by the same amount."""
    while True:
        fork = rng.randrange(depth + 1)
        shift = rng.choice([-4, -3, -2, -1, 1, 2, 3, 4])
        values: list[int] = []
        for index in range(depth + 1):
            allowed = [v for v in DIGITS if index < fork or v + shift in DIGITS]
            values.append(rng.choice([v for v in allowed if v not in values[-1:]]))
        shifted = values[:fork] + [value + shift for value in values[fork:]]
        move = values[fork] - values[fork - 1]
        same_operator = fork == 0 or move * (move + shift) > 0
        # With the last step cut, copying the value before it must favour neither answer.
        if same_operator and values[-2] != shifted[-1] and shifted[-2] != values[-1]:
            return Chain(tuple(values)), Chain(tuple(shifted))


ARITHMETIC = Task(
    name="arithmetic",
    most_depth=200,
    draw_pair=_draw_pair,
    read=_read,
    step=re.compile(r"(-?\d+) ?([-+]) ?(\d+) ?= ?(?P<result>-?\d+)"),
    reword=_reword,
)


def arithmetic_prompts(pairs: int, depth: int = 3, shots: int = 3, seed: int = 0) -> list[Prompt]:
    """Make pairs of arithmetic chains that differ in one operand. No chain occurs twice.

    Args:
        pairs: How many pairs. Asking for more keeps the first ones.
        depth: The additions and subtractions in a chain, from 1 to 200.
        shots: The worked examples that come before each chain.
        seed: Chooses the chains.

    Returns:
        Two prompts a pair. Each case holds the right working as `known_steps`.
    """
    return ARITHMETIC.prompts(pairs, depth, shots, seed)
