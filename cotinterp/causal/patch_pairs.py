"""Activation patching over many pairs, by layer and span, in both directions and with controls."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd

from cotinterp import stats
from cotinterp.causal import tables
from cotinterp.causal.alignment import align_traces, spans_of
from cotinterp.causal.pairs import NO_PAIRS, Pair, find_pairs
from cotinterp.causal.patch_cells import (
    Cell,
    Patcher,
    heads_of,
    patchable_layers,
    random_positions,
)
from cotinterp.causal.patch_maps import CAVEAT
from cotinterp.causal.route_shares import share_of_total
from cotinterp.engine.branching import token_limit
from cotinterp.engine.model import Model
from cotinterp.errors import unknown
from cotinterp.plots.charts import metric_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split
from cotinterp.traces.trace import Trace

DEFAULT_LAYERS = 8
_KINDS = {
    "forward": ({}, "Source into base"),
    "reverse": ({"direction": "reverse"}, "Base into source"),
    "random": ({"control": "random"}, "As many random positions"),
}
_COLUMNS = ("cause", "kind", "span", "layer", "head", "effect", "total", "forced")


def measure_patching(
    model: Model,
    traces: Sequence[Trace],
    positions: str = "spans",
    *,
    site: str = "resid_pre",
    layers: Iterable[int] | None = None,
    text: str = "fixed",
    source_cot: str = "own",
    max_new_tokens: int | None = None,
    budget: bool = False,
    cue: str | None = None,
    seed: int = 0,
) -> Result:
    """`patch_sweep` on every pair, by "spans" or "steps", at eight layers unless others are given.

    A span that does not line up in a pair is counted and left out of that span's figures alone.
    """
    pairs = find_pairs(traces, budget)
    table = run(model, pairs, positions, site, layers, text, source_cot, max_new_tokens, cue, seed)
    return summarize(table, site, text)


@dataclass(frozen=True)
class _Plan:
    pair: Pair
    there: Patcher
    back: Patcher
    cells: dict[tuple[str, str], list[Cell]]
    """By kind and span."""

    def of(self, reverse: bool) -> list[Cell]:
        return [
            c
            for (kind, _), own in self.cells.items()
            if (kind == "reverse") == reverse
            for c in own
        ]


def run(
    model: Model,
    pairs: Sequence[Pair],
    positions: str,
    site: str,
    layers: Iterable[int] | None,
    text: str,
    source_cot: str,
    max_new_tokens: int | None = None,
    cue: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    if positions not in ("spans", "steps"):
        raise unknown("positions", positions, ("spans", "steps"))
    layers, heads = (
        patchable_layers(model, site, text, layers, DEFAULT_LAYERS),
        heads_of(model, site),
    )
    rows, plans = [], []
    for pair in pairs:
        if isinstance(why := pair.crossing(model, cue, mixed=False), str):
            rows.append(pair.row(why, kind="pair", span="all"))
            continue
        aligned = align_traces(model, pair.traces, pair.answers, cue, source_cot)
        rng, cells = random.Random(f"{seed}/{pair.traces[0].id}"), {}
        for name, span in spans_of(aligned, positions == "steps").items():
            unequal = aligned.unmatched(span) is not None
            rows.append(pair.row("it does not line up" * unequal, kind="pair", span=name))
            if unequal:
                continue
            places = {
                "forward": tuple(span),
                "reverse": tuple(aligned.counterparts[position] for position in span),
                "random": random_positions(aligned, len(span), rng),
            }
            for kind, place in places.items():
                cells[kind, name] = [Cell(n, place, head) for n, head in product(layers, heads)]
        cells["self", "all"] = [
            replace(c, own=True) for own in [*cells.values()][:1] for c in own[:1]
        ]
        limit = token_limit(model, pair.traces, max_new_tokens) if text == "regenerated" else None
        there = Patcher(model, aligned, site, limit)
        plans.append(_Plan(pair, there, replace(there, pair=aligned.reversed()), cells))
    cost = sum(
        plan.there.tokens(plan.of(False)) + plan.back.tokens(plan.of(True)) for plan in plans
    )
    with costing(f"Patching {len(plans):,} pairs", cost), model._network.running(len(plans) * 8):
        rows += [row for plan in plans for row in _rows(plan)]
    return tables.table_of(rows, *_COLUMNS)


def _rows(plan: _Plan) -> Iterator[tables.Row]:
    there, back = plan.there.run(plan.of(False)), plan.back.run(plan.of(True))
    keys = plan.pair.row(total=back.unpatched - there.unpatched)
    yield keys | {"kind": "total", "span": "all", "forced": there.forced + back.forced}
    for (kind, span), cells in plan.cells.items():
        found = back if kind == "reverse" else there
        for cell in cells:
            where = {"layer": cell.layer, "head": -1 if cell.head is None else cell.head}
            yield keys | where | {"kind": kind, "span": span, "effect": found.cells[cell]}


def summarize(table: pd.DataFrame, site: str, text: str) -> Result:
    metrics: list[Metric] = []
    findings, figures, what = [], [], f"{site.replace('_', ' ')}, text {text}"
    for by, rows in tables.by_set(table):
        kinds = {kind: rows[rows["kind"] == kind] for kind in (*_KINDS, "pair", "self", "total")}
        counts = tables.left_out_of_each("patch_pairs_left_out", kinds["pair"], by, "span")
        totals, noise = kinds["total"], kinds["self"]["effect"].abs()
        total = stats.mean(totals["total"].astype(float), tables.questions(totals), "no pairs")
        forced = int(totals["forced"].sum())
        metrics += [
            *counts,
            Metric.of("patch_total", total, by),
            Metric.count("patch_forced", forced, len(totals), by),
        ]
        shares = {kind: list(_shares(kinds[kind], kind, by)) for kind in _KINDS}
        metrics += [metric for own in shares.values() for metric in own]
        said = _finding(shares, Metric.of("", total, by))
        if len(noise):
            metrics.append(
                Metric("patch_noise_floor", float(noise.max()), None, None, len(noise), by)
            )
            said += f" A self-patch moves the log odds by at most {noise.max():.0e}."
        said += f" {forced} regenerated CoTs were closed at the token limit." * bool(forced)
        said += tables.told(counts, "pairs at the span '{span}'")
        findings.append(f"On {tables.set_name(by)}, {said}")
        for kind, own in shares.items():
            title = f"{_KINDS[kind][1]}: {what}, on {tables.set_name(by)}"
            figures += (
                [metric_map(_series(own), title, ("span", "layer", "share of the total"))]
                if own
                else []
            )
    return Result(f"Patching: {what}", metrics, findings or [NO_PAIRS], [CAVEAT], figures, table)


def _shares(rows: pd.DataFrame, kind: str, by: Split) -> Iterator[Metric]:
    """A reverse patch moves the source towards the base, which counts as positive too."""
    for (span, layer, head), own in rows.groupby(["span", "layer", "head"], sort=False):
        effects, totals = own["effect"].to_numpy(float), own["total"].to_numpy(float)
        share = share_of_total(
            -effects if kind == "reverse" else effects, totals, tables.questions(own)
        )
        split = {"span": span, "layer": int(layer)} | ({"head": int(head)} if head >= 0 else {})
        yield Metric.of("patch_share", share, {**by, **split, **_KINDS[kind][0]})


def _place(share: Metric) -> str:
    head = f" head {share.by['head']}" if "head" in share.by else ""
    return str(share.by["span"]).replace("_", " ") + head


def _series(shares: Sequence[Metric]) -> dict[str, dict[str, Metric]]:
    series: dict[str, dict[str, Metric]] = {}
    for share in sorted(shares, key=lambda share: share.by["span"] == "cue"):
        series.setdefault(str(share.by["layer"]), {})[_place(share)] = share
    return series


def _finding(shares: dict[str, list[Metric]], total: Metric) -> str:
    """Each span at the layer where it matters most. That choice is not in the intervals."""
    best: dict[object, tuple[Metric, ...]] = {}
    for found in zip(*shares.values(), strict=True):
        span, value = found[0].by["span"], found[0].value
        if value is not None and (span not in best or value > (best[span][0].value or 0)):
            best[span] = found
    clauses = [
        f"{_place(share)} at layer {share.by['layer']} carries {share.show()} of that "
        f"(reverse {back.value or 0:z.2f}, random positions {chance.value or 0:z.2f})"
        for share, back, chance in sorted(best.values(), key=lambda f: -(f[0].value or 0))[:4]
    ]
    spans = f" At their strongest layers, {'; '.join(clauses)}." if clauses else ""
    return f"the two sides' log odds differ by {total.show()}.{spans}"
