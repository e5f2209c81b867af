"""Placing edits: checking each against a row, and finding the positions at which it acts."""

import warnings
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.ids import Ids, shared_length
from cotinterp.engine.sites import Site, parse_sites
from cotinterp.errors import InputError, unknown
from cotinterp.traces.edits import Edit, Where, as_span, is_an_edit, listed_edits
from cotinterp.traces.spans import SPAN_NAMES, Turn, named_span

GROWING_SPANS = ("all", "generated", "cot", "answer")
LIVE_SPANS = (*GROWING_SPANS, "prompt", "prompt_end", "tool_result")
"""Those whose positions are known as each token is written."""
_SPANS_OVER_THE_CUE = ("all", "generated", "answer")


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
        span = as_span(queries)
        edit = Knockout("ablate", "attention", None, span, keys)
        return Placement(edit, (), [] if isinstance(span, str) else list(span))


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


def edits_by_row(edits: Any, rows: int) -> Sequence[list[Edit] | None]:
    """From edits for every row, or one list a row. None leaves a row its own."""
    if edits is None:
        return [None] * rows
    edits = [edits] if is_an_edit(edits) or not isinstance(edits, Iterable) else list(edits)
    if not any(isinstance(own, list | tuple) and not is_an_edit(own) for own in edits):
        return [listed_edits(edits)] * rows
    own = [listed_edits(row) for row in edits]
    if len(own) != rows or any(map(is_an_edit, edits)):
        raise InputError(f"edits must be a list of edits, or {rows} lists: one for each input.")
    return own


def place(
    edit: Edit, turns: Sequence[Turn], limit: int | None, n_layers: int, width: int
) -> Placement:
    """Check an edit against a row of at most `limit` positions, and find where it acts.

    A trace's own edit has no `limit`, since the row may be a shorter branch of that trace.
    """
    if isinstance(edit, Patch):
        return edit.placement
    name, values = f"The edit at {edit.site}", edit.values
    if edit.kind == "call" and edit.function is None:
        raise InputError(
            f"This trace was written under an edit at {edit.site} that runs {edit.name}, of which "
            "only the name is stored. Give its edits again, as `edits=[...]` or by "
            "`trace.with_edits([...])`. With `[]` it is run unedited."
        )
    for variable in edit.changed():
        raise InputError(
            f"{name} runs {edit.name}, which reads `{variable}`, and that has changed since the "
            "edit was made. Make a new edit, and bind the value to its function, as in "
            f"`lambda rows, {variable}={variable}: ...`. `trace.with_edits` gives it to a trace."
        )
    if values is not None and (values.ndim not in (1, 2) or values.shape[-1] != width):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; give ({width},) or (n, {width})."
        )
    if values is not None and not values.isfinite().all():
        raise InputError(f"{name} holds values that are not finite.")
    if isinstance(edit.span, str):
        if edit.span not in SPAN_NAMES:
            raise unknown("span", edit.span, SPAN_NAMES)
        exceptions = {position for position in edit.exceptions if position < turns[-1].stop}
        positions = sorted(exceptions.symmetric_difference(named_span(edit.span, turns)))
    else:
        positions = list(edit.span)
    if any(a >= b for a, b in pairwise([-1, *positions, *filter(None, [limit])])):
        last = f" to {limit - 1}" if limit else ""
        raise InputError(f"{name} needs increasing positions from 0{last}: {edit.span!r:.80}.")
    if edit.rows not in (None, len(positions)):
        raise InputError(f"{name} has {edit.rows} rows for {len(positions)} positions.")
    return Placement(edit, parse_sites(edit.site, n_layers), positions)


def as_kept(placement: Placement) -> Edit:
    """The edit as a trace keeps it: by position, if its span could not be found on a branch."""
    edit = placement.edit
    if not isinstance(edit.span, str) or (edit.rows is None and edit.span in LIVE_SPANS):
        return edit
    return replace(edit, span=tuple(placement.positions), exceptions=())


def on_branch(edits: Iterable[Edit], shared: int) -> tuple[Edit, ...]:
    """A trace's edits, for other text that shares only so many of its first positions."""
    return tuple(
        replace(edit, exceptions=tuple(p for p in edit.exceptions if p < shared))
        if edit.exceptions and edit.exceptions[-1] >= shared
        else edit
        for edit in edits
    )


def acts_on_the_cue(placement: Placement) -> bool:
    """A cue takes the place of the trace's answer, so edits that name such a span cover it."""
    return placement.edit.span in _SPANS_OVER_THE_CUE and placement.edit.rows is None


def over_the_cue(placements: Iterable[Placement], cue: range) -> list[Placement]:
    """Those of a trace's placements that act on a cue and an answer at these positions."""
    return [replace(p, positions=list(cue)) for p in placements if acts_on_the_cue(p)]


def cued(placements: Iterable[Placement], cue: range) -> list[Placement]:
    """A trace's placements, once it is cut where a cue and an answer then take these positions."""
    return [
        replace(p, positions=[*p.within(0, cue.start)[1], *(cue if acts_on_the_cue(p) else ())])
        for p in placements
    ]


def by_position(placements: Iterable[Placement]) -> tuple[Edit, ...]:
    """Edits that act at just these positions, whatever spans the tokens there belong to."""
    edits = []
    for placement in (placement for placement in placements if placement.positions):
        edit, values = placement.edit, placement.edit.values
        if edit.rows is not None and values is not None:
            values = values[: len(placement.positions)]
        edits.append(replace(edit, span=tuple(placement.positions), values=values, exceptions=()))
    return tuple(edits)


def check_fired(rows: Sequence[tuple[Sequence[Placement], int]]) -> None:
    """An edit that met no token looks just like one that had no effect, so say when it happens.

    Each row comes with the number of its positions that were run.
    """
    fired: dict[tuple[object, ...], list[bool]] = {}
    for placements, length in rows:
        for placement in placements:
            edit = placement.edit  # a row that was written again has a copy, with its exceptions
            key = edit.site, edit.span, id(edit.values), id(edit.function)
            fired.setdefault(key, []).append(bool(placement.within(0, length)[1]))
    for (site, span, _, _), flags in fired.items():
        missed = f"The edit at {site} on span {span!r} met no token"
        if not any(flags):
            raise InputError(f"{missed}, so it changed nothing.")
        if not all(flags):
            warnings.warn(f"{missed} in {flags.count(False)} of {len(flags)} rows.", stacklevel=4)


def keys_of(ids: Ids, start: int, placements: Sequence[Placement]) -> list[Hashable]:
    """Return each id with the edits that act on it, for ids that begin at position `start`."""
    keys: list[Hashable] = list(ids)
    for placement in placements:
        for position in placement.within(start, start + len(ids))[1]:
            keys[position - start] = (keys[position - start], placement.edit)
    return keys


def first_difference(sequences: Sequence[Ids], placements: Sequence[Sequence[Placement]]) -> int:
    """Return the position at which two runs part, in their tokens or in their edits."""
    return shared_length(*map(keys_of, sequences, (0, 0), placements))
