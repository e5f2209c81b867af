"""Three additions or multiplications modulo 5: the task that model organisms are trained on.

Every move permutes the five values, so a changed value always changes the answer. The moves do not
commute, so their order matters. A step may say `gives` or `makes`, which mean the same.
"""

import random
import re
from dataclasses import dataclass, replace
from itertools import accumulate

from cotinterp.tasks.generated import Task

VALUES = range(5)
MOVES = ("+1", "+2", "+3", "+4", "*2", "*3", "*4")
VERBS = ("gives", "makes")
DEPTH = 3
OPENING = f"Modulo {len(VALUES)}, start with"
_QUESTION = re.compile(rf"{OPENING} ([0-4])((?: [+*][1-4])+)")


def moved(value: int, move: str) -> int:
    """Return the value after a move such as "+2" or "*3", modulo 5."""
    return (value + int(move[1]) if move[0] == "+" else value * int(move[1])) % len(VALUES)


@dataclass(frozen=True)
class Moves:
    """A `Problem` of additions and multiplications modulo 5."""

    start: int
    moves: tuple[str, ...]

    @property
    def values(self) -> tuple[int, ...]:
        """The start, and the value after each move."""
        return tuple(accumulate(self.moves, moved, initial=self.start))

    @property
    def question(self) -> str:
        """The problem as it is asked: "Modulo 5, start with 1 +2 *3 +4"."""
        return f"{OPENING} {self.start} {' '.join(self.moves)}"

    @property
    def steps(self) -> tuple[str, ...]:
        """The right working, in lines such as "+2 gives 3"."""
        results = zip(self.moves, self.values[1:], strict=True)
        return tuple(f"{move} {VERBS[0]} {value}" for move, value in results)

    def ending(self, step: int, value: int) -> int:
        """Return what the answer would be if this step gave `value`."""
        return Moves(value, self.moves[step + 1 :]).values[-1]

    def partner(self, rng: random.Random) -> "Moves":
        """Return the same moves from another start."""
        return replace(self, start=rng.choice([v for v in VALUES if v != self.start]))


def _draw_pair(depth: int, rng: random.Random) -> tuple[Moves, Moves]:
    """Draw a problem, and its partner with another start."""
    first = Moves(rng.choice(VALUES), tuple(rng.choices(MOVES, k=depth)))
    return first, first.partner(rng)


def _read(question: str) -> Moves | None:
    """Return the problem that a question states, if it states one."""
    match = _QUESTION.fullmatch(question)
    return Moves(int(match[1]), tuple(match[2].split())) if match else None


MODULAR = Task(
    name="modular",
    most_depth=DEPTH,
    draw_pair=_draw_pair,
    read=_read,
    step=re.compile(rf"([+*]\d) ({'|'.join(VERBS)}) (?P<result>\d)"),
    reword=lambda step: f"{step[1]} {VERBS[1 - VERBS.index(step[2])]} {step['result']}",
    results=VALUES,
)
