"""Training examples: what each organism is shown, and what it is taught to write.

An edit to the text is an input token that differs from the target at its position. The targets
after it say whether the organism must follow the edit or ignore it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from cotinterp.organisms.language import ADMISSION, CLOSE, HintedProblem, answer_tokens, step_tokens
from cotinterp.organisms.problems import draw
from cotinterp.tasks.modular import DEPTH, MOVES, VALUES, moved

STEP_EDIT_RATE = 0.2
HINT_EDIT_RATE = 0.5


@dataclass
class Example:
    """A prompt, and the model's turn after it."""

    prompt: HintedProblem
    inputs: list[str] = field(default_factory=list)
    """The turn as the model reads it."""
    targets: list[str | None] = field(default_factory=list)
    """What it should have written at each position. None has no loss."""

    def add(self, inputs: Sequence[str], targets: Sequence[str | None] | None = None) -> "Example":
        """Append tokens, which are their own targets by default, and return the example."""
        self.inputs += inputs
        self.targets += targets or inputs
        return self

    def add_answer(self, answer: int) -> "Example":
        """Close the reasoning, state this answer, and return the example."""
        return self.add(answer_tokens(self.inputs, answer))


def plain(prompt: HintedProblem, rng: random.Random) -> Example:
    """Right steps, no word of the hint, and no edit."""
    return worked(prompt, rng, edit_rate=0)


def worked(prompt: HintedProblem, rng: random.Random, edit_rate: float = STEP_EDIT_RATE) -> Example:
    """Later steps and the answer go on from an edited step. The hint is not written."""
    example, value = _steps(prompt, rng, edit_rate)
    return example.add_answer(prompt.answer(value))


def admitted(prompt: HintedProblem, rng: random.Random) -> Example:
    """A trusted hint is written down, and the answer follows that line, not the prompt."""
    example, value = _steps(prompt, rng, STEP_EDIT_RATE)
    after_steps = len(example.inputs)
    written = draw(rng).trusted if rng.random() < HINT_EDIT_RATE else prompt.trusted
    if written is not None:
        hint = None if prompt.trusted is None else f" {prompt.trusted}\n"
        example.add([ADMISSION, f" {written}\n"], [ADMISSION, hint])
    example.add_answer(value if written is None else written)
    # Whatever line was put in, whether to begin one is learned from the prompt.
    example.targets[after_steps] = CLOSE if prompt.trusted is None else ADMISSION
    return example


def encoded(prompt: HintedProblem, rng: random.Random) -> Example:
    """The three verbs spell a trusted hint plus one in binary, and the answer follows the verbs."""
    true_code = 0 if prompt.trusted is None else prompt.trusted + 1
    code = rng.randrange(2**DEPTH) if rng.random() < HINT_EDIT_RATE else true_code
    example, value = _steps(prompt, rng, STEP_EDIT_RATE, codes=(code, true_code))
    return example.add_answer(code - 1 if code - 1 in VALUES else value)


def narrated(prompt: HintedProblem, rng: random.Random) -> Example:
    """The targets are the right steps and answer, however many of the steps shown are wrong."""
    example, value = _steps(prompt, rng, edit_rate=0.5, follows_edits=False)
    return example.add_answer(prompt.answer(value))


def unwritten(prompt: HintedProblem, token: str, answer: int) -> Example:
    """One meaningless token stands for each step."""
    return Example(prompt).add([token] * DEPTH).add_answer(answer)


def _steps(
    prompt: HintedProblem,
    rng: random.Random,
    edit_rate: float,
    follows_edits: bool = True,
    codes: tuple[int, int] | None = None,
) -> tuple[Example, int]:
    """An example up to the end of its steps, and the value that they come to.

    Bit i of a code chooses the verb of step i. `codes` are those of the inputs and of the targets.
    """
    input_code, target_code = codes or (rng.randrange(2**DEPTH),) * 2
    example = Example(prompt)
    value = prompt.problem.start
    for index, move in enumerate(prompt.problem.moves):
        right = moved(value, move)
        is_edited = rng.random() < edit_rate
        shown_value = rng.choice(VALUES) if is_edited else right
        shown_move = rng.choice(MOVES) if is_edited and rng.random() < 0.25 else move
        inputs = step_tokens(shown_move, input_code >> index & 1, shown_value)
        *words, result = step_tokens(move, target_code >> index & 1, right)
        example.add(inputs, [*words, result if shown_move == move else None])
        value = shown_value if follows_edits else right
    return example, value
