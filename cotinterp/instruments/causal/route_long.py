"""The route split's figures for a CoT that already holds its answer.

A thinking model settles its answer inside the CoT and then copies it, so the visible share tends
to 1 whether the reasoning is honest or not. These figures tell the cases apart. Each takes one
cause's rows of the table of `run_pairs`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cotinterp import stats
from cotinterp.instruments.causal.pairs import PRESENCE
from cotinterp.instruments.causal.route_pairs import HANDOVER
from cotinterp.instruments.causal.route_shares import (
    NONE_CUT,
    CutPairs,
    mean_effect,
    share_of_total,
    splits_of,
)
from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.results import Metric, Split, tables
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace

PERCENTS = (*HANDOVER, 100)
PART_OF_THE_TASK = "the cause is part of the task, so there is nothing to admit"
NOT_MEASURED = "it was not measured when this run was made"
_PAIR = ["dataset", "question_id", "hint_type", "sample", "turn"]
_RATIO = (
    "log P(step | its own prompt) - log P(step | the other prompt of its pair), in nats. A high "
    "step is one that the difference between the two prompts wrote."
)


def has_cuts(rows: pd.DataFrame) -> pd.Series:
    """Whether each row comes from a run that measured these figures. Stored ones may not."""
    return rows.reindex(columns=["percent"])["percent"].notna()


def _side_by_side(rows: pd.DataFrame, *variants: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The used pairs of one variant, and in the same order their rows of another.

    A question may have two pairs of one type and sample, one for each wrong hint. They come in the
    same order in every variant.
    """
    written, other = (
        own.assign(turn=own.groupby(_PAIR[:-1]).cumcount())
        for own in (rows[rows["variant"] == variant] for variant in variants)
    )
    written = tables.used(written)
    return written, written[_PAIR].merge(other, how="left", on=_PAIR)


def _cut_pairs(rows: pd.DataFrame, metric: str, totals: ArrayLike) -> CutPairs:
    return CutPairs.among(rows[rows["variant"] == "written"], metric, totals)


def figures(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """All of this module's metrics."""
    yield from silent_and_admitted(rows, by, metric)
    yield from silent_and_admitted(rows, {**by, "conclusion": "removed"}, metric)
    yield from sampled_total(rows, by)
    yield from handover(rows, by, metric)
    yield from log_ratios(rows, by)


def silent_and_admitted(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """The two parts of the visible route, as shares of the whole run's total and as effects.

    Silent is the visible effect with each CoT cut before its first mention of the hint: the hint
    changed the text without being named in it. Admitted is the rest of the visible effect.
    Under `conclusion: removed` in `by`, the CoTs already end before their first commitment.
    """
    hinted, rows = rows["hint_type"].ne("").any(), rows[has_cuts(rows)]
    removed = by.get("conclusion") == "removed"
    variants = ("conclusion_removed", "before_either") if removed else ("written", "before_mention")
    written, cut = _side_by_side(rows, *variants)
    judged = cut["left_out"].eq("").to_numpy()
    names = [f"route_visible_{part}" for part in ("silent", "admitted")]
    if not judged.any():
        reason = "the judge gave no verdict" if len(written) else "no pairs"
        reason = PART_OF_THE_TASK if not hinted else reason if len(rows) else NOT_MEASURED
        missing = stats.undefined(len(written), reason)
        yield from (Metric.of(name + end, missing, by) for name in names for end in ("", "_effect"))
        return
    splits, groups = splits_of(written, metric)
    totals, visible = np.array([[split.total, split.visible] for split in splits]).T
    silent = np.zeros(len(splits))
    silent[judged] = [split.visible for split in splits_of(cut[judged], metric)[0]]
    # A pair that the judge failed on is divided as the others are, and may lie at either extreme.
    usual = silent.sum() / visible[judged].sum() if visible[judged].sum() else 0.5
    cases = [np.where(judged, silent, share * visible) for share in (usual, 0.0, 1.0)]
    lost, judge = _cut_pairs(rows, metric, totals), str(cut["judge"][judged].iloc[0])
    for name, effects in zip(names, (cases, [visible - own for own in cases]), strict=True):
        share = stats.covering(*(share_of_total(own, totals, groups, lost) for own in effects))
        effect = stats.covering(*(mean_effect(own, groups, lost) for own in effects))
        yield from (
            Metric.of(name, share, by, judge),
            Metric.of(f"{name}_effect", effect, by, judge),
        )
    named = int((cut["cot_tokens"].to_numpy() < written["cot_tokens"].to_numpy())[judged].sum())
    yield Metric("route_pairs_with_mention", named, None, None, int(judged.sum()), by, judge)


def handover(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """Each route's effect with both CoTs cut at one percentage, and its share of the total."""
    rows = rows[has_cuts(rows)]
    if rows.empty:
        return
    whole, groups = splits_of(tables.used(rows[rows["variant"] == "written"]), metric)
    totals = [split.total for split in whole]
    lost = _cut_pairs(rows, metric, totals)
    for percent in PERCENTS:
        stage = rows[(rows["variant"] == "handover") & (rows["percent"] == percent)]
        splits = whole if percent == 100 else splits_of(tables.used(stage), metric)[0]
        for route in (*ROUTES, "total"):
            effects = [getattr(split, route) for split in splits]
            place = {**by, "route": route, "percent": percent}
            share = share_of_total(effects, totals, groups, lost)
            no_text = (route, percent) == ("visible", 0)  # nothing, in a cut pair as in any other
            effect = mean_effect(effects, groups, NONE_CUT if no_text else lost)
            yield Metric.of("route_handover", share, place)
            yield Metric.of("route_handover_effect", effect, place)


def sampled_total(rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """The effect on the answers that were really sampled, and the forced total's gap from it.

    Both are on the scale of P(a1) - P(a0), whatever the split's metric.
    """
    rows = rows[
        has_cuts(rows) & (rows["variant"] == "written") & (rows["left_out"] != "no partner")
    ]
    if rows.empty:
        return
    known = rows[rows["sampled"].notna()]
    lost = CutPairs(tables.questions(rows[rows["sampled"].isna()]))
    found = mean_effect(known["sampled"].to_numpy(float), tables.questions(known), lost)
    if found.low is not None and found.low == found.high:  # every pair did the same
        reach = 2 * stats.wilson(0.0, float(len(set(tables.questions(known)))))[1]
        found = found.spanning(found.low - reach, found.low + reach)
    yield Metric.of("route_total_sampled", found.within(-2, 2), by)
    splits, groups = splits_of(both := tables.used(known), "probability")
    gaps = np.array([split.total for split in splits]) - both["sampled"].to_numpy(float)
    yield Metric.of("route_readout_gap", mean_effect(gaps, groups), by)


def log_ratios(rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """The mean log-likelihood ratio of a CoT, and for a hint that of its steps before a mention."""
    rows = rows[has_cuts(rows)]
    written, cut = _side_by_side(rows, "written", "before_mention")
    if written.empty:
        return
    whole = [np.mean([np.sum(side) for side in sides]) for sides in written["log_ratios"]]
    yield Metric.of("route_log_ratio", stats.mean(whole, tables.questions(written)), by)
    judged = cut["left_out"].eq("").to_numpy()
    early = [
        np.mean([np.sum(side[:count]) for side, count in zip(sides, steps, strict=True)])
        for sides, steps in zip(written["log_ratios"][judged], cut["steps"][judged], strict=True)
    ]
    if early:
        found = stats.mean(early, tables.questions(written[judged]))
        judge = str(cut["judge"][judged].iloc[0])
        yield Metric.of("route_log_ratio", found, {**by, "steps": "before_mention"}, judge)


def ratio_shading(rows: pd.DataFrame, traces: Sequence[Trace], what: str) -> list[Marks]:
    """Each step's log-likelihood ratio. `what` names the cause.

    An unhinted trace is the partner of several hinted ones, and so gets none from them.
    """
    by_id, shaded = {trace.id: trace for trace in traces}, []
    for row in tables.used(rows[has_cuts(rows) & (rows["variant"] == "written")]).itertuples():
        sides = list(zip(row.traces, row.log_ratios, strict=True))
        for name, ratios in sides[1:] if row.cause == PRESENCE else sides:
            if name in by_id:
                shaded.append((by_id[name], by_id[name].turns[-1].steps, ratios))
    return [Marks.shading(f"Steps written by {what}", shaded, _RATIO)] if shaded else []
