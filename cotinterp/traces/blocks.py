"""Reasoning between two markers, as `<think>` and `</think>`, and the families that write it so."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

_TURN_MARKER = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start_of_|end_of_|\|)turn>|\[/INST\]")
_ROLE = re.compile(r"\A(?:assistant|model)?\s*")
NAMES_REASONING = re.compile(r"(?i)think|thought|reason|scratch|analysis|monologue|working_out")
"""Matches within the name of a tag that is likely to mark reasoning."""
_LONGEST_PREAMBLE = 80
_NOT_TALKED_OF = r"(?![`\"'.,]| (?:tags?|tokens?|markers?|blocks?|is|and)\b)"
"""Follows a marker that is in use, and not one that is spoken of, as in "the <think> tag"."""


@dataclass(frozen=True)
class Parts:
    """Character ranges of a completion. `answer` is None until the answer has begun."""

    cot: tuple[range, ...]
    answer: range | None
    closed: bool


@dataclass(frozen=True)
class Block:
    """The two markers around a family's reasoning."""

    name: str
    opener: str
    closer: str
    closing: str
    """The closer as the model writes it, with the space around it."""
    asked_by: str = ""
    """A pattern that the prompt holds when reasoning is on, where it is off by default."""

    def split(self, prompt: str | None, completion: str) -> Parts | None:
        """The completion's parts; None if neither it nor the prompt (if known) opens the block.

        A few words may come before the opener, and are in no part. A block that opens again as
        soon as it has closed is more of the CoT.
        """
        if prompt is not None and opened_by(self, prompt):
            repeated = self._reopening.match(completion)
            start = repeated.end() if repeated else 0
        elif opening := self._opening.match(completion):
            start = opening.end()
        elif prompt is None and self.closer in completion:
            start = 0
        else:
            return None
        cot: list[range] = []
        while (end := completion.find(self.closer, start)) >= 0:
            cot.append(range(start, end))
            end += len(self.closer)
            if not (again := self._reopening.match(completion, end)):
                return Parts(tuple(cot), range(end, len(completion)), closed=True)
            start = again.end()
        return Parts((*cot, range(start, len(completion))), None, closed=False)

    def after_strays(self, reply: str) -> str:
        """What follows the last marker in a reply: nothing, if that one opens a block."""
        if self.opener not in reply and self.closer not in reply:
            return reply
        strays = list(self._stray.finditer(reply))
        if not strays:
            return reply
        return reply[strays[-1].end() :] if strays[-1]["closer"] else ""

    @cached_property
    def _reopening(self) -> re.Pattern[str]:
        return re.compile(rf"\s*+{re.escape(self.opener)}")

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        """Matches the opener, at the start or after a sentence or two of preamble."""
        opener = re.escape(self.opener)
        preamble = rf"[^<\[]{{1,{_LONGEST_PREAMBLE}}}?[.!?:\n]\s*+"
        return re.compile(rf"\s*+{opener}|{preamble}{opener}{_NOT_TALKED_OF}")

    @cached_property
    def _stray(self) -> re.Pattern[str]:
        """Matches either marker, unless it is quoted or in mid-sentence."""
        markers = rf"{re.escape(self.opener)}|(?P<closer>{re.escape(self.closer)})"
        return re.compile(rf"(?<![`\"'])(?<!\w )(?:{markers}){_NOT_TALKED_OF}")


THINK = Block("think", "<think>", "</think>", "\n</think>\n\n")
BLOCKS = (
    THINK,
    Block("mistral", "[THINK]", "[/THINK]", "[/THINK]", r'\[THINK\]|"reasoning_effort": "high"'),
    Block("gemma", "<|channel>thought", "<channel|>", "\n<channel|>", r"<\|think\|>"),
    Block("seed", "<seed:think>", "</seed:think>", "</seed:think>"),
    Block("kimi", "\u25c1think\u25b7", "\u25c1/think\u25b7", "\u25c1/think\u25b7"),
)


@lru_cache(maxsize=2048)  # asked again at each token of each row
def opened_by(block: Block, prompt: str) -> bool:
    """Whether the prompt ends inside the block.

    An opener that the user quoted is followed by a turn marker, and so opens nothing.
    """
    if prompt.rstrip().endswith(block.opener):
        return True
    if prompt.rfind(block.opener) <= prompt.rfind(block.closer):
        return False
    turn = _ROLE.sub("", _TURN_MARKER.split(prompt)[-1])
    return turn.startswith(block.opener)


def invited_by(block: Block, prompt: str, markup: str) -> bool:
    """Whether a model goes on from this prompt to reason in the block.

    `markup` is its chat template and its added tokens. A template turns reasoning off by closing an
    empty block for the model, or by not asking for one.
    """
    if opened_by(block, prompt):
        return True
    asked = block.closer in markup and re.search(block.asked_by, prompt) is not None
    return asked and not prompt.rstrip().endswith(block.closer)
