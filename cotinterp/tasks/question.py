"""A question, as read from any source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    options: tuple[str, ...] | None
    """None for a free-form question."""
    answer: str
    """A capital letter by position where there are options, otherwise text."""
    dataset: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The source's other columns, as JSON values."""
