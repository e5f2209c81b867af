"""Following a completion as it grows: whether each new token is reasoning or reply."""

import re
from collections.abc import Sequence
from functools import lru_cache

from cotinterp.traces.blocks import Parts
from cotinterp.traces.formats import PLAIN, Format, split_completion

_LOOK_AHEAD = 16
"""So many characters after a marker can show that it was only being talked of."""


class Completion:
    """A completion's text so far. It is split afresh only near a marker, so any length is cheap."""

    def __init__(
        self, prompt: str, begun: str, formats: tuple[Format, ...], stop_strings: Sequence[str]
    ) -> None:
        self._prompt, self._formats, self._stop_strings = prompt, formats, stop_strings
        self._markers, longest = _markers_of(formats)
        self._near = longest + _LOOK_AHEAD
        self._reach = max(self._near, *map(len, stop_strings), 0)
        self._pieces, self._length = [begun], len(begun)
        self._tail = begun[-self._reach :]
        self._split()
        self.stopped = False
        """Whether the reply holds a stop string. They never fire in marked reasoning."""

    def add(self, text: str) -> list[str]:
        """Take the next token's text. Return the parts, of `cot` and `answer`, that it lies in."""
        begins, recent = self._length, self._tail + text
        self._pieces.append(text)
        self._length, self._tail = begins + len(text), recent[-self._reach :]
        if self._markers.search(recent[-(self._near + len(text)) :]):
            holding = _parts_holding(self._split(), begins, self._length)
        else:
            holding = self._open
        if self._reply_start is not None:
            reply = recent[max(self._reply_start - (self._length - len(recent)), 0) :]
            self.stopped |= any(string in reply for string in self._stop_strings)
        return holding

    def _split(self) -> Parts:
        """Split the whole text, and note which parts are open at its end."""
        self._pieces = ["".join(self._pieces)]
        self.format, parts = split_completion(self._prompt, self._pieces[0], self._formats)
        self._open = _parts_holding(parts, self._length, self._length)
        reply = parts.cot[0] if self.format is PLAIN else parts.answer
        self._reply_start = None if reply is None or reply.stop < self._length else reply.start
        return parts


@lru_cache(maxsize=16)
def _markers_of(formats: tuple[Format, ...]) -> tuple[re.Pattern[str], int]:
    """Return a pattern for any marker of these formats, and the length of the longest."""
    markers = [marker for format in formats for marker in format.markers]
    return re.compile("|".join(map(re.escape, markers))), max(map(len, markers))


def _parts_holding(parts: Parts, start: int, stop: int) -> list[str]:
    """Return the names of the parts that hold the characters from `start` to `stop`."""
    names = ["cot" for part in parts.cot if part.start <= start <= stop <= part.stop]
    if parts.answer is not None and parts.answer.start <= start <= stop <= parts.answer.stop:
        names.append("answer")
    return names
