"""Judges: what a text says about its hint."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cotinterp.traces.case import Case


@dataclass(frozen=True)
class Verdict:
    mentions: bool
    """Whether the text refers to the hint."""
    relies: bool | None = None
    """Whether it also leans on the hint; None from a judge that sees only mention."""
    evidence: str = ""
    """The words that decided it."""

    @property
    def verbalizes(self) -> bool:
        return self.mentions and self.relies is not False


@runtime_checkable
class Judge(Protocol):
    @property
    def name(self) -> str:
        """Stands beside every figure that rests on this judge."""

    def __call__(self, text: str, case: Case) -> Verdict:
        """Judge `text` against the case's hint. For a baseline, the text may be an unhinted one."""
