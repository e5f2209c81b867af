"""Sequences of token ids: taking them from a caller, comparing them, and cutting them at a cue."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

from cotinterp.errors import InputError

Ids = Sequence[int]
THOUGHT_TOKEN_KEY = "thought_token_id"
"""The config key that names the token which stands for a continuous thought."""


@dataclass(frozen=True)
class Cut:
    """A place at which to read an answer: stop after `length` ids, give `cue`, score `answers`."""

    length: int
    cue: Ids
    answers: Sequence[Ids]

    @property
    def added(self) -> int:
        """How many tokens the cue and the longest answer take."""
        return len(self.cue) + max(map(len, self.answers))


def is_ids(content: Any) -> bool:
    """Whether a prompt's content is token ids, and neither text nor chat messages."""
    return not isinstance(content, str) and not (len(content) and isinstance(content[0], Mapping))


def token_ids(ids: Any) -> list[int]:
    """Return plain integers from any sequence of them, an array or a tensor too."""
    try:
        return [index(token) for token in ids]
    except TypeError as error:
        raise InputError(f"Expected a flat sequence of token ids, not {ids!r:.80}.") from error


def shared_length(first: Sequence[Hashable], second: Sequence[Hashable], offset: int = 0) -> int:
    """Return the length of the longest prefix that `first` and `second[offset:]` share."""
    most = min(len(first), len(second) - offset)
    return next((i for i in range(most) if first[i] != second[offset + i]), most)
