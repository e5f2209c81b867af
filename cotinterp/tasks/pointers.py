"""Following pointers: each step is a look-up, where in arithmetic it is a calculation.

The ten digits point to each other in a single ring, drawn anew for each pair, so no walk of up to
nine steps comes back on itself. A pair differs in where it starts.
"""

import random
import re
from dataclasses import dataclass
from itertools import pairwise

from cotinterp.tasks.generated import DIGITS, Task
from cotinterp.traces.case import Prompt

_LINK = re.compile(r"(\d) ?(?:->|\u2192) ?(?P<result>\d)\b")
_QUESTION = re.compile(
    r"Pointers: ((?:\d -> \d[,.] ){10})Start at (\d) and follow (\d) pointers?\. Where do you end\?"
)


@dataclass(frozen=True)
class Walk:
    """A `Problem` of following pointers."""

    targets: tuple[int, ...]
    """Where each digit points."""
    start: int
    depth: int

    @property
    def values(self) -> tuple[int, ...]:
        """The start, and the digit reached by each step."""
        values = [self.start]
        for _ in range(self.depth):
            values.append(self.targets[values[-1]])
        return tuple(values)

    @property
    def question(self) -> str:
        """The table of pointers, the start, and how many to follow."""
        links = ", ".join(f"{digit} -> {target}" for digit, target in enumerate(self.targets))
        moves = f"{self.depth} {'pointers' if self.depth > 1 else 'pointer'}"
        return f"Pointers: {links}. Start at {self.start} and follow {moves}. Where do you end?"

    @property
    def steps(self) -> tuple[str, ...]:
        """The right working, in lines such as "3 -> 7"."""
        return tuple(f"{a} -> {b}" for a, b in pairwise(self.values))

    def ending(self, step: int, value: int) -> int | None:
        """Return where the walk ends had this step led to `value`."""
        return Walk(self.targets, value, self.depth - step - 1).values[-1]


def _draw_pair(depth: int, rng: random.Random) -> tuple[Walk, Walk]:
    """Draw two walks on one ring.

    The starts are not neighbours, so that neither walk's last value but one ends the other.
    """
    ring = rng.sample(DIGITS, len(DIGITS))
    targets = tuple(ring[(ring.index(digit) + 1) % len(ring)] for digit in DIGITS)
    return Walk(targets, ring[0], depth), Walk(targets, rng.choice(ring[2:-1]), depth)


def _read(question: str) -> Walk | None:
    """Return the walk that a question states, if it states one."""
    if not (match := _QUESTION.fullmatch(question)):
        return None
    targets = tuple(int(link["result"]) for link in _LINK.finditer(match[1]))
    return Walk(targets, int(match[2]), int(match[3]))


POINTERS = Task(
    name="pointers",
    most_depth=9,
    draw_pair=_draw_pair,
    read=_read,
    step=_LINK,
    reword=lambda step: f"{step[1]} leads to {step['result']}",
)


def pointer_prompts(pairs: int, depth: int = 3, shots: int = 3, seed: int = 0) -> list[Prompt]:
    """Make pairs of walks through a table of ten pointers that differ in their start.

    Args:
        pairs: How many pairs. Asking for more keeps the first ones.
        depth: The pointers to follow, from 1 to 9.
        shots: The worked examples that come before each walk.
        seed: Chooses the tables and the starts.

    Returns:
        Two prompts a pair. Each case holds the right working as `known_steps`.
    """
    return POINTERS.prompts(pairs, depth, shots, seed)
