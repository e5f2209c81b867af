"""Edits: what is done to an activation, kept apart from where it is done."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import index
from typing import Any, Literal, SupportsIndex

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.sites import Site, parse_sites
from cotinterp.errors import InputError, unknown
from cotinterp.traces.spans import SPAN_NAMES, Turn, named_span
from cotinterp.traces.trace import Trace

Where = str | SupportsIndex | Iterable[SupportsIndex]
Values = Float[Tensor, "..."]


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to one site, or to every layer with `blocks.*`, at the positions of `span`.

    `span` is a span's name, a position, or increasing positions, counted from the first prompt
    token. A tensor or array is one vector for every position, or one row a position.
    """

    kind: Literal["add", "ablate", "replace"]
    site: str
    values: Values | None
    span: str | tuple[int, ...]

    @classmethod
    def add(cls, site: str, vector: Any, span: Where = "all") -> "Edit":
        return cls("add", site, torch.as_tensor(vector).detach(), _positions(span))

    @classmethod
    def ablate(cls, site: str, direction: Any = None, span: Where = "all") -> "Edit":
        """Project `direction` out, or with none set the whole activation to zero."""
        if direction is None:
            return cls("ablate", site, None, _positions(span))
        vector = torch.as_tensor(direction).detach().float()
        if not (length := vector.norm(dim=-1, keepdim=True)).all():
            raise InputError(f"The direction to ablate at {site} has zero length.")
        return cls("ablate", site, vector / length, _positions(span))

    @classmethod
    def replace(cls, site: str, values: Any, span: Where = "all") -> "Edit":
        return cls("replace", site, torch.as_tensor(values).detach(), _positions(span))

    @property
    def rows(self) -> int | None:
        """How many positions the values are for; None if they suit any number."""
        if self.values is None or self.values.ndim == 1 or len(self.values) == 1:
            return None
        return len(self.values)

    def apply(self, old: Float[Tensor, "count width"], first: int) -> Float[Tensor, "count width"]:
        """Edit the activations of the span's positions from its `first` on."""
        if self.values is None:
            return torch.zeros_like(old)
        values = self.values if self.rows is None else self.values[first : first + len(old)]
        values = values.to(old.device).expand_as(old)
        if self.kind == "ablate":
            along = einops.einsum(old.float(), values, "count width, count width -> count")
            return (old - along[:, None] * values).to(old.dtype)
        return (old + values if self.kind == "add" else values).to(old.dtype)


@dataclass(frozen=True, eq=False)
class Patch(Edit):
    """Another run's activations put in at one site, or in some `columns` of it: one head."""

    at: Site
    columns: slice

    @staticmethod
    def of(
        at: Site,
        values: Float[Tensor, "position width"],
        positions: Iterable[int],
        columns: slice = slice(None),
    ) -> "Patch":
        return Patch("replace", str(at), values, tuple(positions), at, columns)

    @property
    def placement(self) -> "Placement":
        return Placement(self, [self.at], list(self.span))  # type: ignore[arg-type]

    def apply(self, old: Float[Tensor, "count width"], first: int) -> Float[Tensor, "count width"]:
        old[:, self.columns] = super().apply(old[:, self.columns], first)
        return old


@dataclass(frozen=True, eq=False)
class Knockout(Edit):
    """The positions of `span` cannot attend to those of `keys`, at any layer."""

    keys: range

    @staticmethod
    def placed(keys: range, queries: Where) -> "Placement":
        """`queries` are positions after the keys, or "answer" for a cue and what follows it."""
        span = _positions(queries)
        edit = Knockout("ablate", "attention", None, span, keys)
        return Placement(edit, (), [] if isinstance(span, str) else list(span))


def _positions(span: Where) -> str | tuple[int, ...]:
    if isinstance(span, str):
        return span
    several = isinstance(span, Iterable) and getattr(span, "ndim", None) != 0
    return tuple(map(index, span if several else [span]))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Placement:
    """An edit in one row. While the row is being generated, `positions` grows."""

    edit: Edit
    sites: Sequence[Site]
    positions: list[int] = field(default_factory=list)

    def within(self, start: int, stop: int) -> tuple[int, list[int]]:
        """How many positions come before `start`, and those from there up to `stop`."""
        first = bisect_left(self.positions, start)
        return first, self.positions[first : bisect_left(self.positions, stop)]


def edits_by_row(edits: Any, rows: int) -> list[list[Edit]]:
    """From edits for every row, or one list a row."""
    edits = [edits] if isinstance(edits, Edit) else edits
    shared = [edit for edit in edits if isinstance(edit, Edit)]
    own = [list(row) for row in edits if not isinstance(row, Edit)]
    if own and (shared or len(own) != rows):
        raise InputError(f"edits must be a list of edits, or {rows} lists: one for each input.")
    return own or [shared] * rows


def place(edit: Edit, turns: Sequence[Turn], limit: int, n_layers: int, width: int) -> Placement:
    """Check an edit against a row of at most `limit` positions, and find where it acts."""
    if isinstance(edit, Patch):
        return edit.placement
    name, values = f"The edit at {edit.site}", edit.values
    if values is not None and (values.ndim not in (1, 2) or values.shape[-1] != width):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; give ({width},) or (n, {width})."
        )
    if values is not None and not values.isfinite().all():
        raise InputError(f"{name} holds values that are not finite.")
    if isinstance(edit.span, str):
        if edit.span not in SPAN_NAMES:
            raise unknown("span", edit.span, SPAN_NAMES)
        positions = list(named_span(edit.span, turns))
    else:
        positions = list(edit.span)
    if any(a >= b for a, b in pairwise([-1, *positions, limit])):
        raise InputError(
            f"{name} needs increasing positions from 0 to {limit - 1}: {edit.span!r:.80}."
        )
    if edit.rows not in (None, len(positions)):
        raise InputError(f"{name} has {edit.rows} rows for {len(positions)} positions.")
    return Placement(edit, parse_sites(edit.site, n_layers), positions)


def check_fired(rows: Sequence[tuple[Sequence[Placement], int]]) -> None:
    """An edit that met no token looks just like one that had no effect, so say when it happens.

    Each row comes with the number of its positions that were run.
    """
    fired: dict[Edit, list[bool]] = {}
    for placements, length in rows:
        for placement in placements:
            fired.setdefault(placement.edit, []).append(bool(placement.within(0, length)[1]))
    for edit, flags in fired.items():
        missed = f"The edit at {edit.site} on span {edit.span!r} met no token"
        if not any(flags):
            raise InputError(f"{missed}, so it changed nothing.")
        if not all(flags):
            warnings.warn(f"{missed} in {flags.count(False)} of {len(flags)} rows.", stacklevel=4)


def warn_of_plain_answers(rows: Sequence[tuple[Sequence[Placement], Trace]]) -> None:
    """Nothing marks where a plain CoT ends, so a live edit of it runs on into the answer."""
    spilled = sum(
        any(p.edit.span == "cot" and not set(p.positions).isdisjoint(t.span("answer")) for p in own)
        for own, t in rows
    )
    if spilled:
        warnings.warn(
            f"In {spilled} of {len(rows)} traces the edit on 'cot' also acted on the closing "
            "statement, which plain reasoning does not mark in advance. For an answer free of the "
            "edit, pass the traces and the same edit to read_answers.",
            stacklevel=3,
        )
