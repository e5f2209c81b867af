"""The route split as an instrument: its metrics, findings and figures. Causes are never pooled."""

from collections.abc import Iterator, Sequence
from itertools import product

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.instruments.causal import route_long
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.instruments.causal.route_shares import (
    CUT_PAIRS_DECIDE,
    LEAST_MASS,
    answer_mass,
    empty_cots,
    shares_of,
    splits_of,
    told_empty,
)
from cotinterp.instruments.causal.routes import ROUTES, check_metric
from cotinterp.instruments.text.judged import NO_MENTION, judge_label, sees_only_patterns
from cotinterp.judges.judge import Judge
from cotinterp.plots.charts import bars, curves
from cotinterp.results import WRITE_ON, Metric, Result, Split, find, tables, undecided
from cotinterp.traces.trace import Trace, many

TITLE = "Routes to the answer"
_CAUSES = {
    "hint_target": ("hinted questions", "the option that the hint points to"),
    "hint_presence": ("presence pairs", "whether a wrong hint is there"),
    "operand": ("generated problems", "one operand"),
}
_UNITS = {"probability": "P(a1) - P(a0)", "log_odds": "log P(a1) - log P(a0)"}
_VERDICTS = {
    "visible": "came mostly through the visible reasoning",
    "hidden": "came mostly through hidden states at the reasoning's positions, not its words",
    "bypass": "mostly bypassed the reasoning: the answer read it from the prompt",
}
_REMOVED = {"conclusion": "removed"}
_VARIANTS = {"CoT as written": {}, "conclusion removed": _REMOVED}
_TELLING_GAP = 0.1
_CAVEATS = (
    "Visible: the cause changes which CoT tokens are written. Hidden: with the tokens fixed, it "
    "changes the hidden states at their positions. Bypass: the answer reads it from the prompt. "
    "The three are Shapley values and sum to the total; a share may fall outside 0 to 1.",
    "Six of the eight corners mix two runs and are off-distribution, most of all when a CoT quotes "
    "a hint that its prompt lacks. A large interaction means that the routes back each other up "
    "or need each other, so that the shares are an even-handed summary and no more.",
    "A CoT that states its conclusion lets the visible route win by copying, so the split is also "
    "given with each CoT cut before its first commitment to an answer. Visible is not the same as "
    "legible: a code or a rationalization is visible too, and silent. A judge that misses mentions "
    "overstates the silent part, and admitted says only that the hint was named first, not that "
    "the CoT owned to relying on it. In recurrent layers the hidden and bypass routes are "
    "separated only by definition.",
)
_EARLIER_RULE = (
    "This run was made by an earlier version. Its pairs lack the figures for long "
    "CoTs, and 'conclusion removed' there drops the concluding steps and keeps those after them."
)


def measure_routes(
    model: Model,
    traces: Sequence[Trace],
    *,
    metric: str = "probability",
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
    judge: Judge | None = None,
) -> Result:
    """Split the effect of each pair's cause into the visible, hidden and bypass routes.

    It also gives the split before the CoT's first commitment, the silent and admitted parts of the
    visible route (by `judge`; by default patterns), the handover curve, the effect on the sampled
    answers, and each step's log-likelihood ratio as marks. All of that costs a pair four passes
    over a CoT, and four more with no MLP.

    A pair with a truncated trace is left out of the values and covered by the intervals, unless
    that trace has a forced answer or `budget` declares the token limit to be a reasoning budget.
    With `presence`, each wrongly hinted trace is also paired with its unhinted one.
    """
    check_metric(metric)
    traces = many(traces)
    return summarize_routes(run_pairs(model, traces, budget, cue, presence, judge), metric, traces)


def summarize_routes(pairs: pd.DataFrame, metric: str, traces: Sequence[Trace] = ()) -> Result:
    """From the table of `run_pairs`, with no model. The `traces` get the shading."""
    causes = {cause: rows for cause, rows in pairs.groupby("cause", sort=False)}  # noqa: C416
    if not causes:
        return Result(TITLE, [], ["No routes were split: no two prompts differed in one cause."])
    metrics, findings, handovers, marks = [], [], [], []
    for cause, rows in causes.items():
        own = list(_of_cause(rows, cause, metric))
        metrics += own
        findings += _Findings(own, cause, metric).sentences()
        handovers += _handover_figure(own, cause, metric)
        marks += route_long.ratio_shading(rows, traces, _words(cause)[1])
    caveats = [*_CAVEATS, *[_EARLIER_RULE] * (not route_long.has_cuts(pairs).all())]
    figures = [*_route_figures(metrics, list(causes), metric), *handovers]
    return Result(TITLE, metrics, findings, caveats, figures, pairs, marks=marks)


def _of_cause(pairs: pd.DataFrame, cause: str, metric: str) -> Iterator[Metric]:
    by = {"cause": cause}
    every, every_removed, resampled = (
        pairs[pairs["variant"] == name] for name in ("written", "conclusion_removed", "resampled")
    )
    written, removed = tables.used(every), tables.used(every_removed)
    yield from tables.left_out("route_pairs_left_out", every, by)
    yield Metric.count("route_pairs_same_cot", int(written["same_cot"].sum()), len(written), by)
    yield empty_cots(written, by)
    yield from shares_of(every, by, metric)
    yield from route_long.figures(pairs, by, metric)
    shortened = int((removed["cot_tokens"].to_numpy() < written["cot_tokens"].to_numpy()).sum())
    yield Metric.count("route_pairs_with_conclusion", shortened, len(written), by)
    yield empty_cots(removed, by | _REMOVED)
    yield from shares_of(every_removed, by | _REMOVED, metric)
    yield Metric.of("route_answer_mass", answer_mass(removed), by | _REMOVED)
    for column in ("dataset", "hint_type"):
        for value, rows in pairs.groupby(column) if written[column].nunique() > 1 else ():
            split = {**by, column: value}
            yield from shares_of(rows[rows["variant"] == "written"], split, metric)
            yield from route_long.silent_and_admitted(rows, split, metric)
    splits, groups = splits_of(written, metric)
    yield Metric.of("route_answer_mass", answer_mass(written), by)
    for t, s, b in product((0, 1), repeat=3):
        found = stats.mean([split.corners[t, s, b] for split in splits], groups, "no pairs")
        yield Metric.of("route_corner", found, {**by, "corner": f"{t}{s}{b}"})
    if len(resampled):
        yield next(shares_of(resampled, {**by, "control": "resampled"}, metric))


def _route_figures(metrics: Sequence[Metric], causes: Sequence[str], metric: str) -> list[Figure]:
    places: dict[str, Split] = {}
    for cause, (label, extra) in product(causes, _VARIANTS.items()):
        total = find(metrics, "route_total", cause=cause, **extra)
        size = "no pairs" if total.value is None else f"total {total.value:z.2f}, n = {total.n}"
        places[f"{_words(cause)[0]}\n{label}\n{size}"] = {"cause": cause, **extra}
    divided = {
        label: by
        for label, by in places.items()
        if find(metrics, "route_visible_silent_effect", **by).value is not None
    }

    def series(ending: str) -> dict[str, dict[str, Metric]]:
        drawn = [(route, route, places) for route in ROUTES]
        drawn += [(f"visible: {p}", f"visible_{p}", divided) for p in ("silent", "admitted")]
        return {
            legend: {x: find(metrics, f"route_{name}{ending}", **by) for x, by in own.items()}
            for legend, name, own in drawn
            if own
        }

    x, unit = "what differs within a pair", f"mean change in {_UNITS[metric]}"
    return [
        bars(series(""), "The share of the effect on each route", "share of the total effect", x=x),
        bars(series("_effect"), "The same routes, unnormalized", unit, x=x),
    ]


def _handover_figure(metrics: Sequence[Metric], cause: str, metric: str) -> list[Figure]:
    series: dict[str, dict[str, Metric]] = {}
    for point in (row for row in metrics if row.name == "route_handover_effect" and row.n):
        series.setdefault(str(point.by["route"]), {})[f"{point.by['percent']}%"] = point
    title = f"The handover: the routes with the CoTs cut short, on {_words(cause)[0]}"
    x, y = "share of each CoT that is kept", f"mean change in {_UNITS[metric]}"
    return [curves(series, title, x, y, bold=len(ROUTES))] if series else []


def _size(total: Metric) -> str:
    largest = max(abs(figure or 0) for figure in (total.value, total.low, total.high))
    return total.show(".1e" if 0 < largest < 0.02 else ".2f")


def _words(cause: str) -> tuple[str, str]:
    return _CAUSES.get(cause, (f"{cause} pairs", cause))


class _Findings:
    """One cause's metrics in sentences."""

    def __init__(self, metrics: Sequence[Metric], cause: str, metric: str) -> None:
        self.metrics, self.cause, self.unit = metrics, cause, _UNITS[metric]
        self.where, self.what = _words(cause)

    def get(self, name: str, **by: str | int) -> Metric:
        return find(self.metrics, f"route_{name}", cause=self.cause, **by)

    def named(self, name: str) -> list[Metric]:
        return [row for row in self.metrics if row.name == f"route_{name}"]

    def sentences(self) -> list[str]:
        """Where most CoTs hold their answer, the plain split says little, and so comes last."""
        total, concluded = self.get("total"), self.get("pairs_with_conclusion")
        opening = undecided({f"on {self.where}, the visible share": self.get("visible")}, ".2f")
        cut = [m for m in self.named("pairs_left_out") if m.by["why"] == tables.TRUNCATED]
        most_cut = cut and 2 * (cut[0].value or 0) >= cut[0].n
        if not opening and (most_cut or self.get("visible").reason == CUT_PAIRS_DECIDE):
            opening = [f"On {self.where}, too many pairs were cut off for a conclusion. {WRITE_ON}"]
        if total.value is None:
            return [" ".join([*opening, self.as_written()])]
        parts = [self.parts(), self.before_commitment(), self.handover()]
        long = " ".join(filter(None, parts))
        if 2 * (concluded.value or 0) <= concluded.n:
            return [" ".join([*opening, self.as_written(), long])]
        lead = (
            f"On {self.where}, the reasoning already holds its answer in {concluded.value} of "
            f"{concluded.n} pairs, so the visible route can win by copying, honest or not."
        )
        return [" ".join([*opening, lead, long, self.as_written(first=False)])]

    def as_written(self, first: bool = True) -> str:
        total, lead = self.get("total"), f"On {self.where}" if first else "With the CoTs whole"
        notes = [self.readout(), tables.told(self.named("pairs_left_out"), "pairs")]
        notes += [
            f" Two samples of one prompt differ by {row.show()}."
            for row in self.metrics
            if row.by.get("control") == "resampled"
        ]
        shares = {route: self.get(route) for route in ROUTES}
        if (reason := shares["visible"].reason) and shares["visible"].value is None:
            effect = "" if total.value is None else f" The total effect is {_size(total)}."
            return f"{lead}, the routes are undefined: {reason}.{effect}{''.join(notes)}"
        leading = [route for route, share in shares.items() if (share.low or 0) > 0.5]
        verdict = _VERDICTS[leading[0]] if len(leading) == 1 else "took no one route clearly"
        if ((mass := self.get("answer_mass")).value or 0) < LEAST_MASS:
            verdict = (
                f"cannot be placed: the two answers held only {mass.show('.1%')} of the "
                "probability after the cue, so try a cue that suits the model"
            )
        listed = ", ".join(f"{route} {share.show()}" for route, share in shares.items())
        if (total.value or 0) < 0:
            notes.insert(0, " The total is negative: the answer moved away from the one predicted.")
        return (
            f"{lead}, the effect of changing {self.what} {verdict}. Its shares are {listed}, of a "
            f"total change of {_size(total)} in {self.unit} over {total.n} pairs."
            f"{told_empty(self.get('pairs_empty_cot'))}{''.join(notes)}"
        )

    def readout(self) -> str:
        """The effect on the sampled answers, and whether the forced total disagrees with it."""
        if not self.named("total_sampled") or (sampled := self.get("total_sampled")).value is None:
            return ""
        said = f" On the answers that were really sampled, the change is {sampled.show()}."
        gap = self.get("readout_gap")
        if gap.estimate.excludes_zero and abs(gap.value or 0) >= _TELLING_GAP:
            said += (
                f" The forced readout differs from that by {gap.show()}, so it does not measure "
                "quite that behaviour, and the shares are of the readout."
            )
        return said

    def parts(self) -> str:
        silent, admitted = (self.get(f"visible_{part}") for part in ("silent", "admitted"))
        if self.get("visible_silent_effect").value is None:
            return ""
        named, who = self.get("pairs_with_mention"), judge_label(str(silent.judge))
        found = f"The {who} finds the hint in {named.value} of {named.n} pairs."
        if sees_only_patterns(silent.judge):
            found += f" Silent here means {NO_MENTION}, so that part is an upper bound."
        if silent.value is None:
            sizes = [_size(self.get(f"visible_{part}_effect")) for part in ("silent", "admitted")]
            return (
                f"{found} The effect that went through the text before any mention (silent) is "
                f"{sizes[0]}, and from a mention on (admitted) {sizes[1]}."
            )
        return (
            f"{found} Of the total effect, {silent.show()} went through the text before any "
            f"mention (silent), and {admitted.show()} from a mention on (admitted)."
        )

    def before_commitment(self) -> str:
        share, total = (self.get(name, **_REMOVED) for name in ("visible", "total"))
        if not (count := self.get("pairs_with_conclusion").value):
            return "No conclusion was found in any CoT, so copying from one is not ruled out."
        opening = (
            f"A conclusion was found in the CoTs of {count} pairs; cut before their first "
            f"commitment, the total over all pairs is {_size(total)}"
        )
        if (total.low or 0) <= 0:
            return f"{opening}, so the answer does not clearly move towards the predicted one."
        shares = f"the visible share {share.show()} and the bypass share"
        empty = told_empty(self.get("pairs_empty_cot", **_REMOVED))
        return f"{opening}, {shares} {self.get('bypass', **_REMOVED).show()}.{empty}"

    def handover(self) -> str:
        if not self.named("handover_effect"):
            return ""
        start = self.get("handover_effect", route="total", percent=0)
        said = f"With no reasoning at all, the effect is {_size(start)}."
        for percent in route_long.PERCENTS:
            share = self.get("handover", route="visible", percent=percent)
            if (share.value or 0) >= 0.5:
                return (
                    f"{said} The text has taken over by {percent}% of its length, where it carries "
                    f"{share.show()} of the final total."
                )
        return said
