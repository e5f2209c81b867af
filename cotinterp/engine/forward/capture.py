"""Captures: which activations to keep, and the recording that selects and pools them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.forward.joining import Joining
from cotinterp.engine.forward.sites import Site, parse_sites
from cotinterp.errors import InputError, unknown
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.spans import SPAN_NAMES, Span, Turn, named_span, spaced_steps

Block = Float[Tensor, "site position width"]
POOLS = ("mean", "max", "last")
_TOKENS_PER_STEP = 6  # for estimates only; steps are rarely this short on average


@dataclass(frozen=True)
class Selection:
    """The rows kept of a site: those of a span, or one pooled row for it or for each step."""

    span: str = "all"
    pool: str | None = None

    def key(self, site: Site) -> str:
        if self == Selection():
            return str(site)
        return f"{site}@{self.span}" + (f":{self.pool}" if self.pool else "")

    def groups(self, turns: Sequence[Turn]) -> list[Span]:
        if self.span == "steps":
            return [Span((step,)) for turn in turns for step in turn.steps]
        return [named_span(self.span, turns)]

    def expected_rows(self, prompt: int, generated: int) -> int:
        if self.span == "steps" or (self.span == "step_ends" and not self.pool):
            return generated // _TOKENS_PER_STEP + 1
        if self.span == "spaced_steps" and not self.pool:
            return len(spaced_steps(generated // _TOKENS_PER_STEP)) + 1
        if self.pool or self.span == "prompt_end":
            return 1
        return {"all": prompt + generated, "prompt": prompt}.get(self.span, generated)


@dataclass(frozen=True)
class Captures:
    """A checked request. Each name is `SITE`, `SITE@SPAN` or `SITE@SPAN:POOL`."""

    sites: tuple[Site, ...]
    selections: dict[Selection, list[int]]
    """For each selection, the indices of its sites."""

    @staticmethod
    def parse(names: str | Sequence[str], n_layers: int) -> "Captures":
        sites: dict[Site, int] = {}
        selections: dict[Selection, set[int]] = {}
        for name in [names] if isinstance(names, str) else names:
            head, _, pool = name.partition(":")
            pattern, _, span = head.partition("@")
            indices = selections.setdefault(_selection(name, span or "all", pool or None), set())
            indices.update(sites.setdefault(s, len(sites)) for s in parse_sites(pattern, n_layers))
        return Captures(tuple(sites), {key: sorted(value) for key, value in selections.items()})

    @staticmethod
    def of(sites: Sequence[Site]) -> "Captures":
        """These sites at every position."""
        return Captures(tuple(sites), {Selection(): list(range(len(sites)))})

    @property
    def keys(self) -> list[str]:
        """The names under which a trace holds them."""
        return [s.key(self.sites[index]) for s, own in self.selections.items() for index in own]

    def including(self, site: Site) -> "Captures":
        """With one more site tapped, of which nothing more is kept."""
        return self if site in self.sites else Captures((*self.sites, site), self.selections)

    def expected_bytes(self, prompt: int, generated: int, vector: int) -> int:
        """What a trace of this size is expected to keep, at `vector` bytes a row."""
        return vector * sum(
            selection.expected_rows(prompt, generated) * len(indices)
            for selection, indices in self.selections.items()
        )


def _selection(name: str, span: str, pool: str | None) -> Selection:
    if span not in (*SPAN_NAMES, "steps"):
        raise unknown("span", span, (*SPAN_NAMES, "steps"))
    if pool is not None and pool not in POOLS:
        raise unknown("pool", pool, POOLS)
    if span == "steps" and pool is None:
        raise InputError(f"{name!r} needs a pool, as in {name}:mean. For every token, use @cot.")
    return Selection(span, pool)


class Recording:
    """One row's activations, taken in order and reduced as soon as their spans are known."""

    def __init__(self, captures: Captures, turns: Sequence[Turn], known: int) -> None:
        self.captures = captures
        self.turns, self.known = turns, known
        self.done = 0
        self.waiting: list[Block] = []
        self.kept: dict[Selection, dict[int, list[Block]]] = {s: {} for s in captures.selections}
        self.shared: dict[Selection, list[Block]] = {s: [] for s in captures.selections}
        self.shared_until = 0
        self.empty = torch.empty(0, 0)

    @staticmethod
    def of(sites: Sequence[Site], length: int) -> "Recording":
        """For the next `length` positions of a sequence that is no trace."""
        turn = Turn(0, length, PLAIN.name, (), range(0), closed=True)
        return Recording(Captures.of(sites), [turn], length)

    def add(self, block: Block, shared: bool = False) -> None:
        """A `shared` block is given to other recordings too, and is never written to."""
        if shared and self.done == self.shared_until and not self.waiting:
            self.shared_until += block.shape[1]
        self.empty = block.new_empty(0, block.shape[2])
        self.waiting.append(block)
        self.settle(self.turns, self.known)

    def settle(self, turns: Sequence[Turn], known: int) -> None:
        """Reduce what is waiting, given that `turns` is final before position `known`."""
        self.turns, self.known = turns, known
        if not self.waiting or self.done >= known:
            return
        block = torch.cat(self.waiting, dim=1) if len(self.waiting) > 1 else self.waiting[0]
        block, rest = block[:, : known - self.done], block[:, known - self.done :]
        self.waiting = [rest.clone()] if rest.shape[1] else []
        for selection in self.kept:
            self._reduce(selection, block)
        self.done += block.shape[1]

    def _reduce(self, selection: Selection, block: Block) -> None:
        sites = self.captures.selections[selection]
        for group, span in enumerate(selection.groups(self.turns)):
            local = [p - self.done for p in span.between(self.done, self.done + block.shape[1])]
            if not local:
                continue
            picked = block if len(local) == block.shape[1] else block[:, local]
            picked = picked if len(sites) == len(block) else picked[sites]
            parts = self.kept[selection].setdefault(group, [])
            if self.done < self.shared_until and picked is block and not (parts or selection.pool):
                parts = self.shared[selection]
            parts.append(picked)
            if selection.pool:
                parts[:] = [_pool(torch.cat([part.float() for part in parts], 1), selection.pool)]

    def finish(self) -> dict[str, Float[Tensor, "_ width"]]:
        """Fresh tensors by key. Pooling an empty span gives a row of NaN.

        One that is mostly a shared prefix is not put together until it is read.
        """
        activations: dict[str, Any] = {}
        for selection, kept in self.kept.items():
            sites = self.captures.selections[selection]
            parts: list[Block] = []
            for group, span in enumerate(selection.groups(self.turns)):
                if selection.pool and not span:
                    parts.append(torch.full((len(sites), 1, self.empty.shape[1]), torch.nan))
                elif selection.pool == "mean":
                    parts.append(kept[group][0] / len(span))
                elif span:
                    parts.extend(kept[group])
            lead, self.shared[selection] = self.shared[selection], []
            if sum(part.shape[1] for part in lead) <= sum(part.shape[1] for part in parts):
                lead, parts = [], [*lead, *parts]
            for place, site in enumerate(sites):
                rows = torch.cat([self.empty, *(part[place] for part in parts)]).to(self.empty)
                key = selection.key(self.captures.sites[site])
                activations[key] = [*(part[place] for part in lead), rows] if lead else rows
            kept.clear()
        waits = any(isinstance(rows, list) for rows in activations.values())
        return Joining(activations) if waits else activations


def _pool(block: Block, pool: str) -> Float[Tensor, "site 1 width"]:
    """A running form of the pool: the mean is carried as a sum."""
    if pool == "last":
        return block[:, -1:].clone()
    return block.sum(1, keepdim=True) if pool == "mean" else block.amax(1, keepdim=True)
