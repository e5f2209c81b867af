"""Activation patching over many pairs, by layer and span, in both directions and with controls."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd

from cotinterp.engine.branching import Writing
from cotinterp.engine.model import Model
from cotinterp.errors import unknown
from cotinterp.instruments.causal.alignment import align_traces, spans_of
from cotinterp.instruments.causal.marks import pair_shading
from cotinterp.instruments.causal.pairs import NO_PAIRS, Pair, find_pairs
from cotinterp.instruments.causal.patch_cells import Cell, Patcher, heads_of, patchable_layers
from cotinterp.instruments.causal.patch_maps import CAVEAT
from cotinterp.instruments.causal.route_shares import CutPairs, mean_effect, share_of_total
from cotinterp.plots.charts import metric_map
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.traces.trace import Trace, many

DEFAULT_LAYERS = 8
_KINDS = {
    "forward": ({}, "Source into base"),
    "reverse": ({"direction": "reverse"}, "Base into source"),
    "random": ({"control": "random"}, "Other positions at random"),
}
_AXES = ("span", "layer", "share of the total")
_COLUMNS = ("cause", "kind", "span", "layer", "head", "effect", "total", "closed")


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
    traces = many(traces)
    pairs, writing = find_pairs(traces, budget), Writing(max_new_tokens).fitted(traces)
    table = run(model, pairs, positions, site, layers, text, source_cot, writing, cue, seed)
    result = summarize(table, site, text)
    return replace(result, marks=pair_shading(result, traces))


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
    writing: Writing,
    cue: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    if positions not in ("spans", "steps"):
        raise unknown("positions", positions, ("spans", "steps"))
    layers = patchable_layers(model, site, text, layers, DEFAULT_LAYERS)
    rows, plans = [], []
    for pair in pairs:
        if isinstance(why := pair.crossing(model, cue, mixed=False), str):
            rows.append(pair.row(why, kind="pair", span="all"))
            continue
        aligned = align_traces(model, pair.traces, pair.answers, cue, source_cot)
        spans = spans_of(aligned, positions == "steps")
        lined_up = {name: s for name, s in spans.items() if aligned.unmatched(s) is None}
        for name in spans:
            why = "" if name in lined_up else "it does not line up"
            rows.append(pair.row(why, kind="pair", span=name))
        there = Patcher(model, aligned, site, writing if text == "regenerated" else None)
        cells = _cells(there, lined_up, layers, (seed, pair.traces[0].id))
        plans.append(_Plan(pair, there, replace(there, pair=aligned.reversed()), cells))
    cost = sum(p.there.tokens(p.of(False)) + p.back.tokens(p.of(True)) for p in plans)
    with costing(f"Patching {len(plans):,} pairs", cost), model._network.running(len(plans) * 8):
        rows += [row for plan in plans for row in _rows(plan)]
    return tables.table_of(rows, *_COLUMNS)


def _cells(
    patcher: Patcher, spans: Mapping[str, range], layers: Sequence[int], seed: object
) -> dict[tuple[str, str], list[Cell]]:
    cells, heads = {}, heads_of(patcher.model, patcher.site)
    for name, span in spans.items():
        own = [Cell(layer, tuple(span), head) for layer, head in product(layers, heads)]
        cells["forward", name] = own
        cells["reverse", name] = [replace(c, positions=patcher.pair.across(span)) for c in own]
        cells["random", name] = [*filter(None, (patcher.control(cell, seed) for cell in own))]
        cells["self", "all"] = [replace(own[0], own=True)]
    return cells


def _rows(plan: _Plan) -> Iterator[tables.Row]:
    there, back = plan.there.run(plan.of(False)), plan.back.run(plan.of(True))
    keys = plan.pair.row(total=back.unpatched - there.unpatched)
    yield keys | {"kind": "total", "span": "all", "closed": there.forced + back.forced}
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
        cut = CutPairs.among(kinds["pair"], "log_odds", totals["total"].to_numpy(float))
        total = mean_effect(totals["total"].to_numpy(float), tables.questions(totals), cut)
        forced = int(totals["closed"].sum())
        metrics += [
            *counts,
            Metric.of("patch_total", total, by),
            Metric.count("patch_forced", forced, len(totals), by),
        ]
        shares = {kind: list(_shares(kinds[kind], kind, by, cut)) for kind in _KINDS}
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
            if any(share.value is not None for share in own):
                figures.append(metric_map(_series(own), title, _AXES))
    return Result(f"Patching: {what}", metrics, findings or [NO_PAIRS], [CAVEAT], figures, table)


def _shares(rows: pd.DataFrame, kind: str, by: Split, cut: CutPairs) -> Iterator[Metric]:
    """A reverse patch moves the source towards the base, which counts as positive too."""
    for (span, layer, head), own in rows.groupby(["span", "layer", "head"], sort=False):
        effects, totals = own["effect"].to_numpy(float), own["total"].to_numpy(float)
        sign = -1 if kind == "reverse" else 1
        share = share_of_total(sign * effects, totals, tables.questions(own), cut)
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
    best: dict[object, Metric] = {}
    for share in sorted(shares["forward"], key=lambda share: -(share.value or 0)):
        if share.value is not None:
            best.setdefault(share.by["span"], share)

    def beside(share: Metric, kind: str) -> str:
        values = [m.value for m in shares[kind] if m.by == {**share.by, **_KINDS[kind][0]}]
        return f"{values[0]:z.2f}" if values and values[0] is not None else "undefined"

    clauses = [
        f"{_place(share)} at layer {share.by['layer']} carries {share.show()} of that "
        f"(reverse {beside(share, 'reverse')}, other positions {beside(share, 'random')})"
        for share in [*best.values()][:4]
    ]
    spans = f" At their strongest layers, {'; '.join(clauses)}." if clauses else ""
    return f"the two sides' log odds differ by {total.show()}.{spans}"
