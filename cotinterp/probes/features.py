"""A trace's activations at some positions, from whichever of its captures holds them."""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.probes.origin import ModelOrRun
from cotinterp.traces.spans import SPAN_NAMES
from cotinterp.traces.trace import Trace

Tokens = Float[Tensor, "token width"]
POOLS: dict[str, Callable[[Tokens], Float[Tensor, " width"]]] = {
    "mean": lambda rows: rows.mean(dim=0),
    "max": lambda rows: rows.amax(dim=0),
    "last": lambda rows: rows[-1],
}
ATTENTION = "attention"
"""A kind of probe, and its pool. That pool is learned, so the probe needs every token's row."""


def stored_sites(trace: Trace) -> list[str]:
    """Return the sites at which a trace holds any activations."""
    return list(dict.fromkeys(key.partition("@")[0] for key in trace.activations))


def rows_at(trace: Trace, site: str, positions: Sequence[int]) -> Tokens:
    """Return a float32 row for each position. They may come from several captures of the site."""
    plan = _reading_plan(trace, site, positions)
    if plan is None or not positions:
        has = [key for key in trace.activations if key.partition("@")[0] == site]
        has = has or stored_sites(trace)
        listed = ", ".join(has[:6]) + (" and more" if len(has) > 6 else "")
        raise InputError(
            f"Trace {trace.id} lacks the activations of {site} that are needed; it has "
            f"{listed or 'none'}. Capture that site over the span, or pass the model as `model`."
        )
    parts = [trace.activations[key][list(rows.values())].float() for key, rows in plan.items()]
    index_of = {position: index for index, position in enumerate(chain(*plan.values()))}
    return _finite(torch.cat(parts)[[index_of[position] for position in positions]], trace, site)


def pooled_at(
    trace: Trace, site: str, positions: Sequence[int], pool: str
) -> Float[Tensor, "*token width"]:
    """Return the positions' rows pooled into one vector or, for attention, the rows themselves."""
    if pool == ATTENTION:
        return rows_at(trace, site, positions)
    if key := _pooled_capture(trace, site, positions, pool):
        return _finite(trace.activations[key].float(), trace, site)[0]
    return POOLS[pool](rows_at(trace, site, positions[-1:] if pool == "last" else positions))


def holds(trace: Trace, site: str, positions: Sequence[int], pool: str | None = None) -> bool:
    """Return whether `pooled_at` or, with no pool, `rows_at` would succeed. Nothing is read."""
    if pool and _pooled_capture(trace, site, positions, pool):
        return True
    return _reading_plan(trace, site, positions[-1:] if pool == "last" else positions) is not None


def with_activations(
    traces: Sequence[Trace],
    model: ModelOrRun,
    capture: Sequence[str],
    enough: Callable[[Trace], bool],
) -> list[Trace]:
    """Return the traces, having replayed with `capture` those that do not hold `enough`.

    A run cannot replay, so its traces come back as they are, and reading them may fail.
    """
    lacking = [index for index, trace in enumerate(traces) if not enough(trace)]
    traces = list(traces)
    if lacking and isinstance(model, Model):
        replayed = model.replay([traces[index] for index in lacking], capture)
        for index, trace in zip(lacking, replayed, strict=True):
            traces[index] = replace(traces[index], activations=trace.activations)
    return traces


class ReadOnce(UserDict[str, Tensor]):
    """A trace's stored activations, of which each capture is read from disk only once."""

    def __init__(self, stored: Any) -> None:
        self.data = stored
        self._read = cache(stored.__getitem__)

    def __getitem__(self, key: str) -> Float[Tensor, "_ width"]:
        return self._read(key)


def _reading_plan(
    trace: Trace, site: str, positions: Sequence[int]
) -> dict[str, dict[int, int]] | None:
    """For each capture to read, the row of each position; None if a position is in no capture."""
    keys = {span: site if span == "all" else f"{site}@{span}" for span in SPAN_NAMES}
    spans = {key: trace.span(span) for span, key in keys.items() if key in trace.activations}
    missing = set(positions)
    plan = {}
    for key, span in sorted(spans.items(), key=lambda entry: len(entry[1])):  # cheapest first
        if missing and (rows := {p: row for row, p in enumerate(span) if p in missing}):
            plan[key] = rows
            missing -= rows.keys()
    return None if missing else plan


def _pooled_capture(trace: Trace, site: str, positions: Sequence[int], pool: str) -> str | None:
    """The key of a capture that was pooled over just these positions, if the trace has one."""
    compared = slice(-1, None) if pool == "last" else slice(None)
    for name in SPAN_NAMES:
        key = f"{site}@{name}:{pool}"
        span = list(trace.span(name)) if key in trace.activations else []
        if span and span[compared] == list(positions[compared]):
            return key
    return None


def _finite(rows: Tokens, trace: Trace, site: str) -> Tokens:
    if not rows.sum().isfinite() and not rows.isfinite().all():  # the sum is far quicker
        raise InputError(f"Trace {trace.id} has activations at {site} that are not finite.")
    return rows
