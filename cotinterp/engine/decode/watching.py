"""Watching rows while they are written: one site's activation at each token, as it is made."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

Watch = Callable[[int, str, Float[Tensor, " width"], bool], bool]
"""Watches one row. It takes a position, its token, its activation, and whether the span starts
afresh there, as it does once a marker shows that the text before it was no reasoning. Returning
True stops the row."""


@dataclass(frozen=True)
class Watcher:
    """What `generate` shows the activations at `site` to, for each token of `span`."""

    site: str
    span: str
    """`cot`, `answer` or `generated`. Nothing marks the end of a plain CoT until it is over."""
    begin: Callable[[], Watch]
    """Called once for each row, in the order of the traces."""
