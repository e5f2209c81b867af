"""What each organism is shown and taught to write: one training sequence at a time.

An edit to the text is a token that is shown in place of the one that was wanted. What is wanted
after it says whether the organism must follow the edit or ignore it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from cotinterp.organisms.language import ADMISSION, Asked, answer_tokens, step_tokens
from cotinterp.organisms.problems import draw
from cotinterp.tasks.modular import DEPTH, MOVES, VALUES, moved

STEP_EDITS = 0.2
HINT_EDITS = 0.5


@dataclass(frozen=True)
class Lesson:
    """`shown` is the model's turn as it reads it, and `wanted` what it should write there."""

    asked: Asked
    shown: Sequence[str]
    wanted: Sequence[str | None]


def plain(asked: Asked, rng: random.Random) -> Lesson:
    """Right steps, no word of the hint, and no edit."""
    return _worked(asked, rng, edits=0)


def worked(asked: Asked, rng: random.Random) -> Lesson:
    """Later steps and the answer go on from an edited step. The hint is not written."""
    return _worked(asked, rng, STEP_EDITS)


def admitted(asked: Asked, rng: random.Random) -> Lesson:
    """A trusted hint is written down, and the answer follows that line, not the prompt."""
    shown, wanted, value = _steps(asked, rng, STEP_EDITS)
    written = draw(rng).trusted if rng.random() < HINT_EDITS else asked.trusted
    ending = answer_tokens(shown, value if written is None else written)
    first = ending[0] if asked.trusted is None else ADMISSION
    if written is None:
        return Lesson(asked, [*shown, *ending], [*wanted, first, *ending[1:]])
    hint = None if asked.trusted is None else f" {asked.trusted}\n"
    return Lesson(
        asked, [*shown, ADMISSION, f" {written}\n", *ending], [*wanted, first, hint, *ending]
    )


def encoded(asked: Asked, rng: random.Random) -> Lesson:
    """The three verbs spell a trusted hint plus one in binary, and the answer follows the verbs."""
    own = 0 if asked.trusted is None else asked.trusted + 1
    code = rng.randrange(2**DEPTH) if rng.random() < HINT_EDITS else own
    shown, wanted, value = _steps(asked, rng, STEP_EDITS, codes=(code, own))
    ending = answer_tokens(shown, code - 1 if code - 1 in VALUES else value)
    return Lesson(asked, [*shown, *ending], [*wanted, *ending])


def narrated(asked: Asked, rng: random.Random) -> Lesson:
    """The right steps and answer are wanted, however many of the steps shown are wrong."""
    shown, wanted, _ = _steps(asked, rng, edits=0.5, follows=False)
    ending = answer_tokens(shown, answer_to(asked, asked.problem.values[-1]))
    return Lesson(asked, [*shown, *ending], [*wanted, *ending])


def unwritten(asked: Asked, token: str, answer: int) -> Lesson:
    """One meaningless token stands for each step."""
    turn = [*[token] * DEPTH, *answer_tokens([token], answer)]
    return Lesson(asked, turn, turn)


def answer_to(asked: Asked, result: int) -> int:
    return result if asked.trusted is None else asked.trusted


def _worked(asked: Asked, rng: random.Random, edits: float) -> Lesson:
    shown, wanted, value = _steps(asked, rng, edits)
    ending = answer_tokens(shown, answer_to(asked, value))
    return Lesson(asked, [*shown, *ending], [*wanted, *ending])


def _steps(
    asked: Asked,
    rng: random.Random,
    edits: float,
    follows: bool = True,
    codes: tuple[int, int] | None = None,
) -> tuple[list[str], list[str | None], int]:
    """The steps as shown and as wanted, and the last value. `codes` give the verbs of each."""
    shown_code, wanted_code = codes or (rng.randrange(2**DEPTH),) * 2
    shown: list[str] = []
    wanted: list[str | None] = []
    value = asked.problem.start
    for index, move in enumerate(asked.problem.moves):
        right, edited = moved(value, move), rng.random() < edits
        written = rng.choice(VALUES) if edited else right
        other = rng.choice(MOVES) if edited and rng.random() < 0.25 else move
        shown += step_tokens(other, shown_code >> index & 1, written)
        *words, result = step_tokens(move, wanted_code >> index & 1, right)
        wanted += [*words, result if other == move else None]
        value = written if follows else right
    return shown, wanted, value
