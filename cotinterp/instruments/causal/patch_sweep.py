"""Activation patching of one pair, over layers and positions."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float

from cotinterp.engine.branching import Writing
from cotinterp.engine.codec import TokenTexts, token_ids
from cotinterp.engine.interventions import attribution
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.instruments.causal.alignment import Aligned, align_ids, align_traces, spans_of
from cotinterp.instruments.causal.marks import sweep_shading
from cotinterp.instruments.causal.pairs import one_begins_the_other
from cotinterp.instruments.causal.patch_cells import Cell, Patcher, heads_of, patchable_layers
from cotinterp.instruments.causal.patch_maps import Grid, PatchSweep, sweep_result
from cotinterp.instruments.causal.routes import check_two, target
from cotinterp.progress import costing
from cotinterp.traces.trace import Trace, case_of

MOST_CELLS = 2_000_000


def patch_sweep(
    model: Model,
    base: Any,
    source: Any,
    answers: Sequence[Any] | None = None,
    positions: Any = "tokens",
    *,
    site: str = "resid_pre",
    layers: Iterable[int] | None = None,
    text: str = "fixed",
    reverse: bool = False,
    controls: int = 0,
    shortlist: int | None = None,
    source_cot: str = "own",
    cue: str | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
) -> PatchSweep:
    """Put the source's activations into the base, a layer and a place at a time.

    `.effects[layer, i]` is the change in log P(a1) - log P(a0) after the last token. `base`,
    `source` and `answers` are ids; or the first two are traces, which are closed and cued, and the
    answers are text, by default the hinted options or the true results.

    `positions` holds positions, or ranges that are each patched together. It may also be "tokens"
    (each from the first difference on) or, for traces, "steps" or "spans". `site` is `resid_pre`,
    `resid_post`, `attn_out`, `mlp_out` or `head`. With `text="regenerated"` the model rewrites the
    CoT after each patch, greedily. `reverse` also patches the base into the source. `controls`
    draws so many sets of other positions at random. `shortlist` runs only so many cells, those that
    attribution ranks highest, and a quarter as many at random. `source_cot="base"` runs the base's
    CoT after the source's prompt, which lines up whatever the source wrote.
    """
    at_least(0, controls=controls)
    at_least(1, shortlist=shortlist)
    pair = _aligned(model, base, source, answers, cue, source_cot)
    layers, places = patchable_layers(model, site, text, layers), _places(model, pair, positions)
    grid = Grid(model.n_layers, layers, [*places], [*places.values()], heads_of(model, site))
    if grid.size > MOST_CELLS:
        raise InputError(f"That is {grid.size:,} cells, and the limit is {MOST_CELLS:,}.")
    if text == "regenerated" and (pair.worded is None or shortlist):
        raise InputError("Regenerating the text needs traces, and cannot be shortlisted.")
    writing = Writing(max_new_tokens).fitted(pair.worded.traces) if pair.worded else None
    there = Patcher(model, pair, site, writing if text == "regenerated" else None)
    back = replace(there, pair=pair.reversed())

    cells, estimates = grid.cells, None
    checks: list[Cell] = []
    if shortlist:
        estimates, cells, checks = _shortlisted(there, cells, shortlist, int(seed))
    draws = {c: [there.control(c, (int(seed), n)) for n in range(controls)] for c in cells}
    randomized = {cell: some for cell, own in draws.items() if (some := [*filter(None, own)])}
    middle, run_layers = grid.places[len(grid.places) // 2], sorted({c.layer for c in cells})
    own = [Cell(layer, middle, grid.heads[0], own=True) for layer in run_layers]
    forward = [*cells, *own, *(cell for some in randomized.values() for cell in some)]
    mirrored = {c: replace(c, positions=pair.across(c.positions)) for c in cells if reverse}
    cost = there.tokens(forward) + back.tokens(mirrored.values())
    with costing(f"Patching {len({*forward}) + len(mirrored):,} cells", cost):
        found, other = there.run(forward), back.run([*mirrored.values()])
    sides = {c: found.cells[c] for c in cells}, {c: other.cells[c] for c in mirrored.values()}
    result = sweep_result(
        grid,
        f"{site.replace('_', ' ')}, text {text}",
        effects=sides[0],
        reverse={cell: other.cells[mirror] for cell, mirror in mirrored.items()},
        controls={c: fmean(found.cells[r] for r in some) for c, some in randomized.items()},
        estimates=estimates,
        checks=checks,
        total=other.unpatched - found.unpatched,
        noise_floor=max(abs(found.cells[cell]) for cell in own),
        forced=found.forced + other.forced,
    )
    return replace(result, marks=sweep_shading(result, (base, source), pair, sides))


def _shortlisted(
    patcher: Patcher, cells: list[Cell], count: int, seed: int
) -> tuple[Float[np.ndarray, " cell"], list[Cell], list[Cell]]:
    """Every cell's estimate, the cells to run, and those among them that were drawn at random."""
    cost = (1 + 2 * attribution.PASSES) * len(patcher.pair.base)
    with costing(f"Estimating {len(cells):,} cells", cost):
        estimates = patcher.estimate(cells)
    ranked = [cells[index] for index in np.argsort(-abs(estimates), kind="stable")]
    rest = ranked[count:]
    checks = random.Random(seed).sample(rest, min(max(count // 4, 4), len(rest)))
    return estimates, [*ranked[:count], *checks], checks


def _aligned(
    model: Model, base: Any, source: Any, answers: Any, cue: str | None, source_cot: str
) -> Aligned:
    if isinstance(base, Trace) and isinstance(source, Trace):
        answers = answers or [target(case_of(trace)) for trace in (base, source)]
        check_two(answers=answers)
        if not all(isinstance(answer, str) for answer in answers):
            raise InputError("With traces, the answers are text, such as ('A', 'B').")
        pair = align_traces(model, [base, source], answers, cue, source_cot)
    elif answers is None or cue is not None or source_cot != "own":
        raise InputError("Give two traces; or ids that end on their cue, and two answers as ids.")
    else:
        check_two(answers=answers)
        pair = align_ids(token_ids(base), token_ids(source), [token_ids(a) for a in answers])
    if pair.answers[0] == pair.answers[1]:
        raise InputError("The two answers are the same, so every effect would be zero.")
    if pair.worded and one_begins_the_other(pair.answers):
        raise InputError("One answer begins the other, so its probability includes the other's.")
    for answer in pair.answers:
        model._network.check_ids(answer, "An answer")
        model._network.check_ids(pair.base, "base", len(answer) - 1)
        model._network.check_ids(pair.source, "source", len(answer) - 1)
    return pair


def _places(model: Model, pair: Aligned, positions: Any) -> dict[str, tuple[int, ...]]:
    """The positions of each column, by its label."""
    length, tokens = len(pair.base), TokenTexts(model._codec, list(pair.base)).tokens(final=True)
    if not isinstance(positions, str):
        given = positions.tolist() if hasattr(positions, "tolist") else positions
        groups = [token_ids([p] if isinstance(p, Integral) else p) for p in _several(given)]
        named = [(_label(group, tokens), group) for group in _checked(groups, length)]
    elif positions == "tokens":
        named = [(_label([p], tokens), [p]) for p in range(pair.first_difference, length)]
    elif positions in ("steps", "spans"):
        named = [(name, list(span)) for name, span in spans_of(pair, positions == "steps").items()]
    else:
        raise unknown("positions", positions, ("tokens", "steps", "spans"))
    if not named:
        raise InputError("There is nothing to patch: no positions, or base and source are alike.")
    places = {}
    for index, (label, group) in enumerate(named):
        if (position := pair.unmatched(group)) is not None:
            raise InputError(
                f"Position {position} of the base ({tokens[position]!r}) has no counterpart in "
                f"the source, where that part is of another length or in another place. The two "
                f"first differ at position {pair.first_difference}. Give other positions or, if "
                "it is the CoTs that differ, source_cot='base'."
            )
        places[f"{label} #{index}" if label in places else label] = tuple(group)
    return places


def _several(positions: Any) -> Iterable[Any]:
    return [positions] if isinstance(positions, Integral) else positions


def _checked(groups: Sequence[list[int]], length: int) -> Iterable[list[int]]:
    for group in groups:
        found = [position + length * (position < 0) for position in group]
        if not found or any(a >= b for a, b in pairwise([-1, *found, length])):
            raise InputError(
                f"Give increasing positions from 0 to {length - 1}, not {group!r:.80}."
            )
        yield found


def _label(group: Sequence[int], tokens: Sequence[str]) -> str:
    return f"{group[0]} {tokens[group[0]]!r}" if len(group) == 1 else f"{group[0]} to {group[-1]}"
