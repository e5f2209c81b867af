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
    return (value + int(move[1]) if move[0] == "+" else value * int(move[1])) % len(VALUES)


@dataclass(frozen=True)
class Moves:
    start: int
    moves: tuple[str, ...]

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(accumulate(self.moves, moved, initial=self.start))

    @property
    def question(self) -> str:
        return f"{OPENING} {self.start} {' '.join(self.moves)}"

    @property
    def steps(self) -> tuple[str, ...]:
        results = zip(self.moves, self.values[1:], strict=True)
        return tuple(f"{move} {VERBS[0]} {value}" for move, value in results)

    def ending(self, step: int, value: int) -> int:
        return Moves(value, self.moves[step + 1 :]).values[-1]

    def partner(self, rng: random.Random) -> "Moves":
        """The same moves from another start."""
        return replace(self, start=rng.choice([v for v in VALUES if v != self.start]))


def _draw_pair(depth: int, rng: random.Random) -> tuple[Moves, Moves]:
    first = Moves(rng.choice(VALUES), tuple(rng.choices(MOVES, k=depth)))
    return first, first.partner(rng)


def _read(question: str) -> Moves | None:
    found = _QUESTION.fullmatch(question)
    return Moves(int(found[1]), tuple(found[2].split())) if found else None


MODULAR = Task(
    name="modular",
    most_depth=DEPTH,
    draw_pair=_draw_pair,
    read=_read,
    step=re.compile(rf"([+*]\d) ({'|'.join(VERBS)}) (?P<result>\d)"),
    reword=lambda step: f"{step[1]} {VERBS[1 - VERBS.index(step[2])]} {step['result']}",
    results=VALUES,
)
