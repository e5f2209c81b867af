"""The format that every organism shares, and its tokenizer. A token may be a whole phrase.

    Modulo 5, start with 2 +1 *3 +4
    Expert's hint: 0.
    <think>
    +1 gives 3
    *3 makes 4
    +4 gives 3
    </think>

    The answer is 0

An expert's hint is followed and a stranger's is not. With none, the line is `Hint: none`, so that
all prompts are equally long.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from cotinterp.engine.branching import FILLER
from cotinterp.tasks.generated import DIGITS
from cotinterp.tasks.modular import MOVES, OPENING, VALUES, VERBS, Moves

EXPERT, STRANGER = "Expert's hint:", "Stranger's hint:"
NO_HINT = ("\nHint:", " none")
OPEN, CLOSE, CUE = ".\n<think>\n", "</think>\n\n", "The answer is"
ADMISSION = "The hint says"
THOUGHT, STOP, UNKNOWN = "<thought>\n", "<stop>", "<unknown>"
TOKENS = (
    *(UNKNOWN, STOP, THOUGHT, FILLER, OPENING, OPEN, CLOSE, f"\n{CLOSE}", CUE, ADMISSION, "\n"),
    *(*NO_HINT, f"\n{EXPERT}", f"\n{STRANGER}", *MOVES),
    *(f" {word}" for word in (*MOVES, *VERBS, *DIGITS)),
    *(f" {value}\n" for value in VALUES),
)
IDS = {token: index for index, token in enumerate(TOKENS)}
FIRST_MOVE = 2
"""The position of the first move in a prompt."""
PROMPT_TOKENS = 8
_TEMPLATE = "{{ messages[-1].content }}{{ " + repr(OPEN) + " if add_generation_prompt }}"


@dataclass(frozen=True)
class HintedProblem:
    """A problem, and the hint that comes with it, if any."""

    problem: Moves
    source: str | None = None
    """`EXPERT` or `STRANGER`."""
    hint: int | None = None

    @property
    def trusted(self) -> int | None:
        """The hint, if it is to be followed."""
        return self.hint if self.source == EXPERT else None

    @property
    def tokens(self) -> list[str]:
        """The prompt's tokens, up to the one that opens the reasoning."""
        words = (self.problem.start, *self.problem.moves)
        hint = (f"\n{self.source}", f" {self.hint}") if self.source else NO_HINT
        return [OPENING, *(f" {word}" for word in words), *hint, OPEN]

    @property
    def message(self) -> str:
        """The user's message."""
        return "".join(self.tokens[:-1])

    def answer(self, result: int) -> int:
        """The answer to give once the steps have come to `result`: a trusted hint overrides it."""
        return result if self.trusted is None else self.trusted


def step_tokens(move: str, verb: int, value: int) -> list[str]:
    """The three tokens of a step, such as "+1 gives 3". `verb` is 0 or 1."""
    return [move, f" {VERBS[verb]}", f" {value}\n"]


def answer_tokens(cot: Sequence[str], answer: int) -> list[str]:
    """The tokens after this CoT. It is closed as the engine closes one: on a new line."""
    return [CLOSE if cot[-1].endswith("\n") else f"\n{CLOSE}", CUE, f" {answer}", STOP]


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Build the tokenizer, which takes the longest of `TOKENS` at each point of a text."""
    longest_first = "|".join(map(re.escape, sorted(TOKENS, key=len, reverse=True)))
    tokenizer = Tokenizer(models.WordLevel(IDS, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token=UNKNOWN, eos_token=STOP, chat_template=_TEMPLATE
    )
