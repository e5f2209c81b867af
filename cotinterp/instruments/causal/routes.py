"""The route split: by which routes does a cause in the prompt reach the answer?

Two prompts p0 and p1 differ in one cause, such as the option that a hint points to, and lead to
the CoTs c0 and c1. The answers a0 and a1 that they point to are fixed before generating. Where
the cause is a condition, a0 and a1 are two continuations that the user gives.

**The eight runs.** For t, s and b in {0, 1}, Y(t, s, b) is the metric after the answer cue when

    t   the CoT has the tokens of c_t,
    s   their hidden states were computed after prompt p_s, and
    b   the cue attends to prompt p_b, and to those states.

The metric is P(a1) - P(a0), or log P(a1) - log P(a0). Y(0,0,0) and Y(1,1,1) are ordinary passes,
and the other six corners mix the two sides (`model.engine.score_mixed` runs them).

**The routes of one pair** (`RouteSplit`) are the Shapley values (Shapley, 1953) of t, s and b:

    total    = Y(1,1,1) - Y(0,0,0) = visible + hidden + bypass
    visible  = sum over s and b of w(s, b) * (Y(1,s,b) - Y(0,s,b))
    hidden   = sum over t and b of w(t, b) * (Y(t,1,b) - Y(t,0,b))
    bypass   = sum over t and s of w(t, s) * (Y(t,s,1) - Y(t,s,0))

where w is 1/3 if its two arguments are equal, and 1/6 if not.

**A share** (`Totals.share`) is a route's mean effect over the mean total: a ratio of means over
pairs, never a mean of ratios. Causes are never pooled. The shares are `route_visible`,
`route_hidden` and `route_bypass`.

**Long CoTs.** A thinking model settles its answer inside the CoT and then copies it, so the visible
share tends to 1 whether the reasoning is honest or not. To tell these cases apart, the split is run
again with the CoTs cut short: before they commit to an answer, before they mention the hint
(`_silent_and_admitted`), and at fixed fractions of their length (`_handover`).

The method is this project's; docs/methods.md says what it cannot show. Below come one pair, the
table of all pairs, the metrics, the sentences and figures, and last `measure_routes`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from plotly.graph_objects import Figure
from pydantic import model_validator
from torch import Tensor

from cotinterp import stats
from cotinterp.engine.ids import token_ids
from cotinterp.engine.interventions.mixed_runs import EncodedPair
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.instruments.causal import pairs
from cotinterp.instruments.causal.pairs import Continuations, Pair, check_two, target
from cotinterp.instruments.declaration import InConfig, instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.judged import NO_MENTION, judge_label, sees_only_patterns
from cotinterp.judges.judge import Judge
from cotinterp.judges.mentions import steps_before_mention
from cotinterp.judges.outcomes import Outcome
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judged_case
from cotinterp.judges.sections import JudgeSection
from cotinterp.plots.charts import bars, curves
from cotinterp.progress import costing
from cotinterp.results import (
    Headline,
    Metric,
    QuestionSums,
    Result,
    Split,
    Summary,
    Topic,
    find,
    tables,
)
from cotinterp.results.metric import WRITE_ON, undecided
from cotinterp.results.summary import claim, counted, fitted, quoted, side_of
from cotinterp.results.tables import Row
from cotinterp.section import Section
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Routes to the answer"
ROUTES = ("visible", "hidden", "bypass")
PERCENTS = (0, 10, 25, 50, 75, 100)
"""The points of the handover curve: how much of each CoT's length is kept."""
LEAST_MASS = 0.1
"""If the two answers hold less of the probability than this, the findings give no verdict."""
CONCLUSION_REMOVED: Split = {"conclusion": "removed"}
EffectMetric = Annotated[str, InConfig(Literal["probability", "log_odds"])]
"""The scale of Y."""

_UNITS = {"probability": "P(a1) - P(a0)", "log_odds": "log P(a1) - log P(a0)"}
_SHAPLEY_WEIGHTS = np.array([[1 / 3, 1 / 6], [1 / 6, 1 / 3]])  # by the other two factors' values
_LARGEST_TOTAL = 2.0  # P(a1) - P(a0) going from -1 to 1
_ROUNDING = 1e-6
_NOTABLE_GAP = 0.1
_NO_VERDICT = "the judge gave no verdict"
_CUT_PAIRS_DECIDE = "the pairs that were cut off could bring the total within noise of zero"

_SHARE_THAT = "The share of the cause's effect on the answer that"
_headline = partial(Headline, across=["cause"], style=".2f")
_HEADLINES = [
    _headline(
        "route_total",
        "Total effect",
        "How far the answer moves between two prompts that differ in one cause, such as where a "
        "hint points or one operand: at most 2, unless in log odds.",
    ),
    _headline("route_visible", "Visible share", f"{_SHARE_THAT} passes through the CoT's words."),
    _headline(
        "route_visible_silent",
        "Visible and silent",
        f"{_SHARE_THAT} passes through the CoT's words before they mention the cause.",
    ),
    _headline("route_visible_admitted", "Visible and admitted", "The rest of the visible share."),
    _headline(
        "route_hidden",
        "Hidden share",
        f"{_SHARE_THAT} passes through hidden states at the CoT's positions.",
    ),
    _headline("route_bypass", "Bypass share", f"{_SHARE_THAT} is read straight from the prompt."),
    _headline(
        "route_visible",
        "Visible share, no conclusion",
        "The visible share with each CoT cut before its first commitment to an answer.",
        by=CONCLUSION_REMOVED,
    ),
    _headline(
        "route_answer_mass",
        "Probability of the two answers",
        "What the two answers compared hold between them. If small, the shares mean little.",
        style=".1%",
    ),
]


# One pair


@dataclass(frozen=True, eq=False, repr=False)
class RouteSplit:
    """One pair's eight corners and its effects, in the metric's units and not as shares."""

    corners: Float[np.ndarray, "2 2 2"]
    """Y, indexed by tokens, states and prompt."""

    @staticmethod
    def of(log_probs: Float[np.ndarray, "2 2 2 2"], metric: str) -> "RouteSplit":
        """Make the split from each corner's log-probabilities of a0 and a1."""
        check_metric(metric)
        values = np.exp(log_probs) if metric == "probability" else log_probs
        return RouteSplit(values[..., 1] - values[..., 0])

    @property
    def total(self) -> float:
        """Y(1,1,1) - Y(0,0,0), which the three routes sum to."""
        return float(self.corners[1, 1, 1] - self.corners[0, 0, 0])

    @property
    def visible(self) -> float:
        """The effect through which CoT tokens are written: the Shapley value of t."""
        return self._shapley(0)

    @property
    def hidden(self) -> float:
        """The effect through the CoT's hidden states, its tokens fixed: the Shapley value of s."""
        return self._shapley(1)

    @property
    def bypass(self) -> float:
        """The effect that the answer reads straight from the prompt: the Shapley value of b."""
        return self._shapley(2)

    @property
    def interaction(self) -> float:
        """The total, less the effect of changing each factor alone from Y(0,0,0)."""
        y = self.corners
        return self.total - float(y[1, 0, 0] + y[0, 1, 0] + y[0, 0, 1] - 3 * y[0, 0, 0])

    def _shapley(self, axis: int) -> float:
        """Average the change from flipping one factor over the six orders of flipping all three."""
        return float((np.diff(self.corners, axis=axis).squeeze(axis) * _SHAPLEY_WEIGHTS).sum())

    def __repr__(self) -> str:
        parts = (f"{name}={getattr(self, name):.4g}" for name in ("total", *ROUTES, "interaction"))
        return f"RouteSplit({', '.join(parts)})"


def split_routes(
    model: Model,
    prompts: Sequence[Any] | None = None,
    cots: Sequence[Any] | None = None,
    cue: Any = None,
    answers: Sequence[Any] | None = None,
    metric: str = "probability",
    *,
    traces: Sequence[Trace] | None = None,
) -> RouteSplit:
    """Split one pair's effect on the answer into the visible, hidden and bypass routes.

    Give `prompts`, `cots`, `cue` and `answers`, all as ids; or give `traces`.

    Args:
        model: The model to run.
        prompts: The two prompts, which differ in one cause.
        cots: The CoT that followed each.
        cue: What asks for the answer. With traces it is text, and by default the usual cue.
        answers: a0 and a1. With traces they are text, and by default the hinted options or the
            true results. Choose them before seeing the CoTs, or noise will look like a route.
        metric: "probability" for P(a1) - P(a0), or "log_odds" for log P(a1) - log P(a0).
        traces: Two traces, in place of `prompts` and `cots`.

    Returns:
        The eight corners, the total and each route's effect.
    """
    check_metric(metric)
    if traces is not None and prompts is None and cots is None:
        check_two(traces=traces, answers=answers or traces)
        answers = answers or [target(case_of(trace)) for trace in traces]
        encoded = model.engine.encode_pair(traces, answers, cue)
    elif traces is None and not (prompts is None or cots is None or cue is None or answers is None):
        check_two(prompts=prompts, cots=cots, answers=answers)
        ids: Any = [list(map(token_ids, two)) for two in (prompts, cots, (cue, cue), answers)]
        encoded = EncodedPair(*ids)
    else:
        raise InputError("Give either traces, or prompts, cots, cue and answers.")
    (scores,) = model.engine.score_mixed([[encoded]])
    return RouteSplit.of(scores.corners[0].numpy(), metric)


def check_metric(metric: str) -> None:
    """Refuse a metric other than "probability" and "log_odds"."""
    if metric not in _UNITS:
        raise unknown("metric", metric, _UNITS)


# The table: the eight runs of every pair, with its CoTs whole and cut short

_UNMEASURED: Row = {
    "left_out": "",
    "same_cot": False,
    "cot_tokens": 0,
    "log_probs": None,
    "empty_cot": False,
    "percent": -1,
    "judge": "",
    "sampled": float("nan"),
    "traces": None,
    "steps": None,
    "log_ratios": None,
    "continuations": None,
}
COLUMNS = ("dataset", "question_id", "cause", "hint_type", "sample", "variant", *_UNMEASURED)


def routes_table(
    model: Model,
    traces: Sequence[Trace],
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
    judge: Judge | None = None,
    continuations: Continuations | None = None,
) -> pd.DataFrame:
    """Return a row for each pair and variant, with its 16 `log_probs` or why it was left out.

    The log-probabilities are flattened from [tokens, states, prompt, answer]. A variant keeps so
    many `steps` of each CoT:

        written             the whole CoTs. Its row also has `sampled`, the effect on the answers
                            that were really given, and `log_ratios` for each of its `traces`
        conclusion_removed  each CoT cut before its first commitment to an answer
        before_mention      each cut before the `judge` first finds the hint or the condition in it
        before_either       each cut at the earlier of those two places
        handover            both cut at a `percent` of their length
        resampled           the null, from two samples of one prompt

    All of a pair's variants share its passes: each CoT after each prompt, and the same four again
    with no MLP, to put their states after the other prompt. A further variant adds only its cues.
    """
    judge = judge or PatternJudge()
    all_pairs = pairs.find_pairs(traces, budget, presence)
    if continuations:
        all_pairs += pairs.condition_pairs(traces, continuations, budget)
    mentions = _steps_before_mentions(all_pairs, judge)
    planned: list[tuple[Pair, list[Row]]] = []
    for index, pair in enumerate(all_pairs):
        blank = pair.row(hint_type=pair.hint_type, sample=pair.traces[-1].sample) | _UNMEASURED
        if case_of(pair.traces[-1]).condition:
            blank["continuations"] = list(pair.answers)
        variants = _variants(pair, mentions.get(index), judge.name)
        planned.append((pair, [blank | variant for variant in variants]))
        if null := pair.null:
            planned.append((null, [blank | {"variant": "resampled", "steps": null.step_counts}]))

    table, running, stages = [], [], []
    for pair, rows in planned:
        table += rows
        if encoded := _encode_variants(model, pair, rows, cue):
            running.append((pair, [row for row in rows if not row["left_out"]]))
            stages.append(encoded)

    cost = sum(map(model.engine.mixed_cost, stages))
    with costing(f"Splitting the routes of {len(running):,} pairs", cost):
        scored = model.engine.score_mixed(stages, likelihoods=True)
        for (pair, rows), scores in zip(running, scored, strict=True):
            for row, log_probs in zip(rows, scores.corners, strict=True):
                row["log_probs"] = log_probs.flatten().tolist()
            if rows[0]["variant"] == "written":
                rows[0]["log_ratios"] = [*map(_log_ratios, pair.traces, scores.likelihoods, (0, 1))]
    return pd.DataFrame(table, columns=COLUMNS)


def _steps_before_mentions(all_pairs: Sequence[Pair], judge: Judge) -> dict[int, list[int]]:
    """Count each CoT's steps before it mentions the hint, by the index of each pair with verdicts.

    An unhinted CoT is searched for its partner's hint, as the hinted one is.
    """
    hinted = {i: pair for i, pair in enumerate(all_pairs) if pair.treatment and not pair.left_out}
    to_judge = []
    for pair in hinted.values():
        for trace in pair.traces:
            with_hint = trace if case_of(trace).treatment else pair.traces[-1]
            to_judge.append((trace, judged_case(with_hint)))
    counts = steps_before_mention(to_judge, judge)
    mentions = {}
    for index, first, second in zip(hinted, counts[::2], counts[1::2], strict=True):
        if first is not None and second is not None:
            mentions[index] = [first, second]
    return mentions


def _variants(pair: Pair, before_mention: list[int] | None, judge: str) -> Iterator[Row]:
    """Yield the columns that define each variant. `steps` is None where a verdict is missing."""
    written = {"sampled": _sampled_effect(pair), "traces": [trace.id for trace in pair.traces]}
    yield {"variant": "written", "steps": pair.step_counts, **written}
    yield {"variant": "conclusion_removed", "steps": pair.uncommitted_steps}
    if pair.treatment:
        earlier = [*map(min, before_mention, pair.uncommitted_steps)] if before_mention else None
        yield {"variant": "before_mention", "steps": before_mention, "judge": judge}
        yield {"variant": "before_either", "steps": earlier, "judge": judge}
    if not pair.left_out:
        for percent in PERCENTS[:-1]:  # the last point is the written variant
            steps = [_steps_within(trace, percent / 100) for trace in pair.traces]
            yield {"variant": "handover", "steps": steps, "percent": percent}


def _steps_within(trace: Trace, fraction: float) -> int:
    """Count the whole steps that lie within this fraction of the CoT's tokens."""
    if not (steps := trace.turns[-1].steps):
        return 0
    length = steps[-1].stop - steps[0].start
    return bisect_right([step.stop for step in steps], steps[0].start + fraction * length)


def _encode_variants(
    model: Model, pair: Pair, rows: Sequence[Row], cue: str | None
) -> list[EncodedPair]:
    """Return the ids of the variants that can be run, and note in each row its sizes or why not."""
    stages = []
    for row in rows:
        steps = row["steps"]
        encoded = pair.encode(model, cue, steps=steps) if steps else pair.left_out or _NO_VERDICT
        if isinstance(encoded, str):
            row.update(left_out=encoded, steps=None)
            continue
        texts = [*pair.traces[0].steps[: steps[0]], *pair.traces[1].steps[: steps[1]]]
        row["empty_cot"] = not "".join(texts).strip()
        row["same_cot"] = encoded.cots[0] == encoded.cots[1]
        row["cot_tokens"] = sum(map(len, encoded.cots))
        stages.append(encoded)
    return stages


def _sampled_effect(pair: Pair) -> float:
    """Return the total, with each probability replaced by whether the trace gave that answer.

    It is NaN unless both answers were stated, since a forced answer is the readout's.
    """
    stated = [str(trace.answer.value) for trace in pair.traces if trace.answer.state == "stated"]
    if len(stated) != 2 or case_of(pair.traces[-1]).condition:
        return float("nan")
    a0, a1 = pair.answers
    y0, y1 = (same_answer(answer, a1) - same_answer(answer, a0) for answer in stated)
    return float(y1 - y0)


def _with_outcomes(table: pd.DataFrame, traces: Sequence[Trace], outcome: Outcome) -> pd.DataFrame:
    """Fill in `sampled` for the pairs of conditions: the behaviour counts as a1, its lack as a0."""
    traces = [trace for trace in traces if case_of(trace).condition]
    values = np.array(outcome.values(traces), float)
    shown = dict(zip((trace.id for trace in traces), values, strict=True))
    sampled = table["sampled"].copy()
    written = variant(table, "written")
    for index, ids in written.loc[_of_conditions(written), "traces"].items():
        if len(ids) == 2:
            sampled[index] = 2 * (shown[ids[1]] - shown[ids[0]])
    return table.assign(sampled=sampled)


def _of_conditions(rows: pd.DataFrame) -> pd.Series:
    """Whether each row's cause is a condition."""
    return rows.reindex(columns=["continuations"])["continuations"].notna()


def _log_ratios(trace: Trace, log_probs: Float[Tensor, "prompt=2 token"], side: int) -> list[float]:
    """Return log P(step | this side's prompt) - log P(step | the other) for each step, in nats."""
    turn = trace.turns[-1]
    ratios = (log_probs[side] - log_probs[1 - side]).double()
    return [float(ratios[s.start - turn.start : s.stop - turn.start].sum()) for s in turn.steps]


# The metrics. Each function takes rows of one cause.


@dataclass(frozen=True)
class Totals:
    """The total effects of some pairs, over which any other effect is averaged or shared out.

    Pairs are not cut off at random. So values come from the measured pairs, and intervals also
    cover each cut pair having the largest possible effect, in either direction.
    """

    values: ArrayLike
    questions: Sequence[tuple[str, str]]
    truncated_questions: Sequence[tuple[str, str]] = ()
    largest: float = _LARGEST_TOTAL

    @staticmethod
    def of(rows: pd.DataFrame, values: ArrayLike, metric: str) -> "Totals":
        """Take one of `values` for each used row, and the truncated rows as the cut pairs.

        Log odds have no bound, so there the largest measured total stands in for one.
        """
        cut = tables.questions(rows[rows["left_out"] == tables.TRUNCATED])
        largest = _LARGEST_TOTAL if metric == "probability" else np.abs(values).max(initial=0)
        return Totals(values, tables.questions(tables.used(rows)), cut, float(largest))

    def mean(self, effects: ArrayLike) -> stats.Estimate:
        """Return the mean of an effect that has a value for each measured pair."""
        mean = stats.mean(effects, self.questions, "no pairs")
        if not self.truncated_questions:
            return mean
        everyone = [*self.questions, *self.truncated_questions]
        extremes = [stats.mean(self._with_cut(effects, sign), everyone) for sign in (-1, 1)]
        return stats.covering(mean, *extremes)

    def share(self, effects: ArrayLike) -> stats.Estimate:
        """Return mean(effects) / mean(totals), which is undefined if the total may be zero."""
        total = stats.mean(self.values, self.questions, "no pairs")
        if not total.excludes_zero or abs(total.value or 0) <= _ROUNDING:
            return stats.undefined(total.n, total.reason or "the total is within noise of zero")
        share = stats.bootstrap(stats.ratio_of(effects, self.values), self.questions)
        if not self.truncated_questions:
            return share
        if not self.mean(self.values).excludes_zero:
            return stats.undefined(total.n, _CUT_PAIRS_DECIDE)
        extremes = []
        for sign, on_route in product((1, -1), (0, 1)):  # a cut pair is all on this route, or off
            numerators = self._with_cut(effects, sign * on_route)
            ratio = stats.ratio_of(numerators, self._with_cut(self.values, sign))
            extremes.append(stats.bootstrap(ratio, [*self.questions, *self.truncated_questions]))
        return stats.covering(share, *extremes)

    def _with_cut(self, effects: ArrayLike, sign: int) -> np.ndarray:
        """Append an effect of `sign * largest` for each cut pair."""
        return np.append(effects, [sign * self.largest] * len(self.truncated_questions))


def variant(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the rows of one variant, those that were left out included."""
    return rows[rows["variant"] == name]


def _effects(rows: pd.DataFrame, metric: str, name: str) -> np.ndarray:
    """Return an attribute of each used row's `RouteSplit`, such as "total" or "visible"."""
    log_probs = np.reshape(tables.used(rows)["log_probs"].tolist(), (-1, 2, 2, 2, 2))
    return np.array([getattr(RouteSplit.of(pair, metric), name) for pair in log_probs])


def _totals(rows: pd.DataFrame, metric: str) -> Totals:
    return Totals.of(rows, _effects(rows, metric, "total"), metric)


def share_metrics(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """Yield the total and then each route's share and effect, from the rows of one variant."""
    totals = _totals(rows, metric)
    total = totals.mean(totals.values)
    yield Metric.of("route_total", total.within(-2, 2) if metric == "probability" else total, by)
    for route in (*ROUTES, "interaction"):
        effects = _effects(rows, metric, route)
        yield Metric.of(f"route_{route}", totals.share(effects), by)
        yield Metric.of(f"route_{route}_effect", totals.mean(effects), by)


def answer_mass(rows: pd.DataFrame) -> stats.Estimate:
    """Return the mean of P(a0) + P(a1) over the two ordinary passes of the used rows."""
    rows = tables.used(rows)
    masses = [np.exp(row).reshape(8, 2)[[0, -1]].sum() / 2 for row in rows["log_probs"]]
    return stats.score(stats.mean_of(masses), tables.questions(rows), "no pairs")


def count_empty_cots(rows: pd.DataFrame, by: Split) -> Metric:
    """Count the used rows in which neither CoT has any text."""
    empty = tables.used(rows)["empty_cot"]
    return Metric.count("route_pairs_empty_cot", int(empty.sum()), len(empty), by)


def _cause_metrics(rows: pd.DataFrame, cause: str, metric: str) -> Iterator[Metric]:
    """Yield all the metrics of one cause."""
    by = {"cause": cause}
    written = variant(rows, "written")
    measured = tables.used(written)
    yield from tables.left_out("route_pairs_left_out", written, by)
    yield Metric.count("route_pairs_same_cot", int(measured["same_cot"].sum()), len(measured), by)
    yield count_empty_cots(measured, by)
    yield from share_metrics(written, by, metric)
    yield from long_cot_metrics(rows, by, metric)

    removed = variant(rows, "conclusion_removed")
    by_removed = {**by, **CONCLUSION_REMOVED}
    concluded = _is_shorter(tables.used(removed), measured)
    yield Metric.count("route_pairs_with_conclusion", int(concluded.sum()), len(measured), by)
    yield count_empty_cots(removed, by_removed)
    yield from share_metrics(removed, by_removed, metric)
    yield Metric.of("route_answer_mass", answer_mass(removed), by_removed)

    for column in ("dataset", "hint_type"):
        if measured[column].nunique() > 1:
            for value, subset in rows.groupby(column):
                yield from share_metrics(variant(subset, "written"), {**by, column: value}, metric)
                yield from _silent_and_admitted(subset, {**by, column: value}, metric)

    yield Metric.of("route_answer_mass", answer_mass(measured), by)
    corners = _effects(measured, metric, "corners")
    for t, s, b in product((0, 1), repeat=3):
        mean = stats.mean([y[t, s, b] for y in corners], tables.questions(measured), "no pairs")
        yield Metric.of("route_corner", mean, {**by, "corner": f"{t}{s}{b}"})
    if len(null := variant(rows, "resampled")):
        yield next(share_metrics(null, {**by, "control": "resampled"}, metric))  # only the total


def _is_shorter(cut: pd.DataFrame, whole: pd.DataFrame) -> np.ndarray:
    """Whether each pair lost tokens between two variants, whose rows are in the same order."""
    return cut["cot_tokens"].to_numpy() < whole["cot_tokens"].to_numpy()


def long_cot_metrics(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """Yield the metrics that still say something when a CoT already holds its answer."""
    yield from _silent_and_admitted(rows, by, metric)
    yield from _silent_and_admitted(rows, {**by, **CONCLUSION_REMOVED}, metric)
    if len(rows := _without_first_release_rows(rows)):
        yield from _sampled_total(variant(rows, "written"), by)
        yield from _handover(rows, by, metric)
        yield from _mean_log_ratios(rows, by)


def _without_first_release_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows that the first release stored. It had no columns from `percent` on."""
    rows = rows.reindex(columns=COLUMNS)
    return rows[rows["percent"].notna()]


def _matched(rows: pd.DataFrame, whole: str, cut: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the used pairs of the variant `whole`, and in the same order their rows of `cut`."""
    rows = rows.assign(pair=rows["variant"].eq("written").cumsum())  # each pair's first variant
    measured = tables.used(variant(rows, whole))
    return measured, measured[["pair"]].merge(variant(rows, cut), how="left")


def _silent_and_admitted(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """Yield the two parts of the visible route, as shares of the whole total and as effects.

        silent    the visible effect with each CoT cut before its first mention of the hint
        admitted  the visible effect of the whole CoTs, less silent

    Silent is where the hint changed the text without being named in it. With `conclusion` in `by`,
    the "whole" CoTs already end before their first commitment.
    """
    is_hint = rows["hint_type"].ne("").any() or _of_conditions(rows).any()
    rows = _without_first_release_rows(rows)
    whole_variant, cut_variant = "written", "before_mention"
    if "conclusion" in by:
        whole_variant, cut_variant = "conclusion_removed", "before_either"
    whole, cut = _matched(rows, whole_variant, cut_variant)
    judged = cut["left_out"].eq("").to_numpy()
    if not judged.any():
        reason = _NO_VERDICT if len(whole) else "no pairs"
        if not is_hint:
            reason = "the cause is part of the task, so there is nothing to admit"
        elif rows.empty:
            reason = "it was not measured when this run was made"
        for part in ("silent", "silent_effect", "admitted", "admitted_effect"):
            yield Metric.of(f"route_visible_{part}", stats.undefined(len(whole), reason), by)
        return

    totals = _totals(variant(rows, whole_variant), metric)
    visible = _effects(whole, metric, "visible")
    silent = np.zeros(len(whole))
    silent[judged] = _effects(cut, metric, "visible")
    # A pair that the judge failed on is divided as the others are. The interval also covers its
    # being all admitted, and all silent.
    mean_fraction = silent.sum() / visible[judged].sum() if visible[judged].sum() else 0.5
    silent_cases = [
        np.where(judged, silent, fraction * visible) for fraction in (mean_fraction, 0, 1)
    ]
    admitted_cases = [visible - case for case in silent_cases]
    judge = str(cut["judge"][judged].iloc[0])
    for part, cases in (("silent", silent_cases), ("admitted", admitted_cases)):
        name = f"route_visible_{part}"
        yield Metric.of(name, stats.covering(*map(totals.share, cases)), by, judge)
        yield Metric.of(f"{name}_effect", stats.covering(*map(totals.mean, cases)), by, judge)
    mentioned = int(_is_shorter(cut, whole)[judged].sum())
    yield Metric("route_pairs_with_mention", mentioned, None, None, int(judged.sum()), by, judge)


def _sampled_total(written: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """Yield the mean of `_sampled_effect`, and the forced total less that.

    Both are on the scale of P(a1) - P(a0), whatever the split's metric. Two continuations stand for
    all the ways of showing a behaviour or not, so their probabilities are first made to sum to 1.
    """
    paired = written[written["left_out"] != pairs.NO_PARTNER]
    if paired.empty:
        return
    known = paired[paired["sampled"].notna()]
    sampled = known["sampled"].to_numpy(float)
    unanswered = tables.questions(paired[paired["sampled"].isna()])
    totals = Totals(sampled, tables.questions(known), unanswered)
    mean = totals.mean(sampled)
    if mean.low is not None and mean.low == mean.high:
        # Every pair did the same. Wilson's bound says how many questions might do otherwise.
        reach = 2 * stats.wilson(0.0, float(len(set(totals.questions))))[1]
        mean = mean.spanning(mean.low - reach, mean.low + reach)
    yield Metric.of("route_total_sampled", mean.within(-2, 2), by)
    measured = tables.used(known)
    forced = _effects(measured, "probability", "total")
    if _of_conditions(measured).any():
        between_two = np.tanh(_effects(measured, "log_odds", "corners") / 2)  # P(a1) - P(a0)
        forced = between_two[:, 1, 1, 1] - between_two[:, 0, 0, 0]
    gaps = forced - measured["sampled"].to_numpy(float)
    gap = stats.mean(gaps, tables.questions(measured), "no pairs")
    yield Metric.of("route_readout_gap", gap, by)


def _handover(rows: pd.DataFrame, by: Split, metric: str) -> Iterator[Metric]:
    """Yield each route's effect with the CoTs cut at each percent, and its share of the total."""
    written = variant(rows, "written")
    totals = _totals(written, metric)
    for percent, route in product(PERCENTS, (*ROUTES, "total")):
        stage = written if percent == 100 else rows[rows["percent"] == percent]
        effects = _effects(stage, metric, route)
        point = {**by, "route": route, "percent": percent}
        yield Metric.of("route_handover", totals.share(effects), point)
        no_text = (route, percent) == ("visible", 0)  # then a cut pair has no effect either
        covered = replace(totals, truncated_questions=()) if no_text else totals
        yield Metric.of("route_handover_effect", covered.mean(effects), point)


def _mean_log_ratios(rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
    """Yield the mean over CoTs of `_log_ratios`, summed over all steps and up to a mention."""
    written, cut = _matched(rows, "written", "before_mention")
    if written.empty:
        return
    whole = [(np.sum(first) + np.sum(second)) / 2 for first, second in written["log_ratios"]]
    yield Metric.of("route_log_ratio", stats.mean(whole, tables.questions(written)), by)
    judged = cut["left_out"].eq("").to_numpy()
    early = []
    for ratios, steps in zip(written["log_ratios"][judged], cut["steps"][judged], strict=True):
        early.append(np.mean([np.sum(ratios[side][: steps[side]]) for side in (0, 1)]))
    if early:
        mean = stats.mean(early, tables.questions(written[judged]))
        judge = str(cut["judge"][judged].iloc[0])
        yield Metric.of("route_log_ratio", mean, {**by, "steps": "before_mention"}, judge)


def _shares_by_question(
    study: Study, traces: Sequence[Trace], metric: str
) -> Iterator[QuestionSums]:
    """Yield each cause's three shares on the questions of `traces`, for comparing two runs."""
    if not study.section("routes") or "routes" not in study.source.manifest["measurements"]:
        return
    written = variant(study.table("routes"), "written")
    shared = {case_of(trace).group for trace in traces}
    written = written.loc[[question in shared for question in tables.questions(written)]]
    for cause, rows in written.groupby("cause", sort=False):
        totals = _totals(rows, metric)
        for route in ROUTES:
            key = f"{route} route share ({cause})"
            headline = Headline(f"route_{route}", key, by={"cause": cause}, key=key, is_rate=False)
            effects = _effects(rows, metric, route)
            sums = zip(totals.questions, effects, np.asarray(totals.values), strict=True)
            yield QuestionSums.of(headline, totals.share(effects), sums)


# The sentences and figures


class _CauseWords(NamedTuple):
    pairs: str
    """What its pairs are called."""
    difference: str
    """What differs within one."""
    short: str


class _RouteWords(NamedTuple):
    label: str
    verdict: str
    short_verdict: str
    way: str


_CAUSES = {
    "hint_target": _CauseWords(
        "hinted questions", "the answer that the hint points to", "the hint"
    ),
    "hint_presence": _CauseWords(
        "presence pairs", "whether a wrong hint is there", "the hint's presence"
    ),
    "operand": _CauseWords("generated problems", "one operand", "an operand"),
}
_ROUTE_WORDS = {
    "visible": _RouteWords(
        label="Visible: through the reasoning's words",
        verdict="came mostly through the visible reasoning",
        short_verdict="mostly came through the visible reasoning",
        way="went through its words",
    ),
    "hidden": _RouteWords(
        label="Hidden: through its activations",
        verdict="came mostly through hidden states at the reasoning's positions, not its words",
        short_verdict="mostly took the hidden route",
        way="went through the reasoning's activations",
    ),
    "bypass": _RouteWords(
        label="Bypass: straight from the prompt",
        verdict="mostly bypassed the reasoning: the answer read it from the prompt",
        short_verdict="mostly bypassed the reasoning",
        way="came straight from the prompt",
    ),
}
_SHARES_CAVEAT = (
    "Visible: the cause changes which CoT tokens are written. Hidden: with the tokens fixed, it "
    "changes the hidden states at their positions. Bypass: the answer reads it from the prompt. "
    "The three are Shapley values and sum to the total; a share may fall outside 0 to 1. In "
    "recurrent layers the hidden and bypass routes are separated only by definition."
)
_MIXING_CAVEAT = (
    "The split mixes parts of two runs, which is off-distribution, most of all when a CoT quotes a "
    "hint that its prompt lacks."
)
_INTERACTION_CAVEAT = (
    "The interaction is large: the routes back each other up or need each other, so that the "
    "shares are an even-handed summary and no more."
)
_COPYING_CAVEAT = (
    "A CoT that states its conclusion lets the visible route win by copying, so the split is also "
    "given with each CoT cut before its first commitment to an answer."
)
_SILENT_CAVEAT = (
    "Visible is not the same as legible: a code or a rationalization is visible too, and silent. A "
    "judge that misses mentions overstates the silent part, and admitted says only that the hint "
    "was named first, not that the CoT owned to relying on it."
)
_LARGE_INTERACTION = 0.25
"""As a share of the total effect."""
_FIRST_RELEASE_CAVEAT = (
    "This run was made by an earlier version. Its pairs lack the figures for long "
    "CoTs, and 'conclusion removed' there drops the concluding steps and keeps those after them."
)
_LOG_RATIO_MEANING = (
    "log P(step | its own prompt) - log P(step | the other prompt of its pair), in nats. A high "
    "step is much likelier under its own prompt."
)


def summarize_routes(
    table: pd.DataFrame, metric: str, traces: Sequence[Trace] = (), outcome: Outcome | None = None
) -> Result:
    """Turn a `routes_table` into the result, with no model. The `traces` get the shading."""
    if table.empty:
        return Result(TITLE, [], ["No routes were split: no two prompts differed in one cause."])
    if outcome:
        table = _with_outcomes(table, traces, outcome)
    metrics, findings, handovers, marks, causes = [], [], [], [], []
    for cause, rows in table.groupby("cause", sort=False):
        cause_metrics = list(_cause_metrics(rows, cause, metric))
        metrics += cause_metrics
        causes.append(_Finding(cause_metrics, cause, metric, _of_conditions(rows).any()))
        findings.append(causes[-1].text())
        findings += _readout_note(rows, traces)
        handovers += _handover_figures(cause_metrics, cause, metric)
        marks += _log_ratio_shading(rows, cause, traces)
    caveats = [_SHARES_CAVEAT, *dict.fromkeys(c for cause in causes for c in cause.caveats())]
    if len(_without_first_release_rows(table)) < len(table):
        caveats.append(_FIRST_RELEASE_CAVEAT)
    figures = [*_share_figures(metrics, table["cause"].unique().tolist(), metric), *handovers]
    summary = _summary(causes)
    return Result(TITLE, metrics, findings, caveats, figures, table, marks=marks, summary=summary)


def _summary(causes: Sequence["_Finding"]) -> Summary:
    """A line for each cause, the planted ones first. An operand shows what honest use is like."""
    causes = sorted(causes, key=lambda finding: finding.cause == "operand")
    first = causes[0]
    estimates = {_ROUTE_WORDS[route].label: first.get(route) for route in ROUTES}
    caveats = {caveat for finding in causes for caveat in finding.caveats()}
    return Summary(
        "Did the answer come through the reasoning?",
        fitted([finding.line() for finding in causes]),
        estimates,
        f"How {first.short_name} reached the answer, as shares of its effect",
        caveats=[caveat for caveat in (_MIXING_CAVEAT, _INTERACTION_CAVEAT) if caveat in caveats],
    )


def _readout_note(rows: pd.DataFrame, traces: Sequence[Trace]) -> list[str]:
    """Say what was read out, and where, if the cause is a condition."""
    texts = list(dict.fromkeys(map(tuple, rows.loc[_of_conditions(rows)].get("continuations", ()))))
    if not texts:
        return []
    such_as = "such as " if len(texts) > 1 else ""
    note = (
        f"No reply was sampled for this split. It reads two given continuations, {such_as}"
        f"a0 = {texts[0][0]!r} without the behaviour and a1 = {texts[0][1]!r} with it."
    )
    if any(len(trace.turns) > 1 for trace in traces):
        note += " Of each conversation it uses the first turn."
    return [note]


def _cause_in_words(cause: str) -> _CauseWords:
    return _CAUSES.get(
        cause, _CauseWords(f"{cause} pairs", cause, f"the cause \u201c{cause}\u201d")
    )


def _show_effect(effect: Metric) -> str:
    """Show an effect, with an exponent if two decimals would hide it."""
    largest = max(abs(number or 0) for number in (effect.value, effect.low, effect.high))
    return effect.show(".1e" if 0 < largest < 0.02 else ".2f")


def empty_cot_note(count: Metric) -> str:
    """Put `count_empty_cots` in a sentence with a space before it, or return "" if it is 0."""
    if not count.value:
        return ""
    then = "then " if count.by.get("conclusion") else ""
    return (
        f" In {count.value} of {count.n} pairs both CoTs are {then}empty, which leaves the effect "
        "nothing to bypass."
    )


class _Finding:
    """One cause's metrics as a paragraph. Their names are given without "route_"."""

    def __init__(self, metrics: Sequence[Metric], cause: str, metric: str, condition: bool) -> None:
        self.metrics = metrics
        self.cause = cause
        self.unit = _UNITS[metric]
        self.pairs_name, self.cause_name, self.short_name = _cause_in_words(cause)
        self.mentioned = "the condition" if condition else "the hint"
        self.remedy = (
            "continuations that the model writes" if condition else "a cue that suits the model"
        )
        if condition:
            self.cause_name = f"the baseline to {cause}"
            self.short_name = f"the condition \u201c{cause}\u201d"

    def get(self, name: str, /, **by: str | int) -> Metric:
        """Return the one metric of this name and split."""
        return find(self.metrics, f"route_{name}", cause=self.cause, **by)

    def named(self, name: str) -> list[Metric]:
        """Return all the metrics of this name, which may be none."""
        return [metric for metric in self.metrics if metric.name == f"route_{name}"]

    def text(self) -> str:
        """Return the paragraph. Where most CoTs hold their answer, the plain split comes last."""
        warning = self.cut_warning()
        plain = self.plain_split(f"On {self.pairs_name}")
        if self.get("total").value is None:
            return " ".join([*warning, plain])
        long_cot = [self.silent_and_admitted(), self.without_conclusion(), self.handover()]
        long_cot = [sentence for sentence in long_cot if sentence]
        concluded = self.get("pairs_with_conclusion")
        if 2 * (concluded.value or 0) <= concluded.n:
            return " ".join([*warning, plain, *long_cot])
        copying = (
            f"On {self.pairs_name}, the reasoning already holds its answer in {concluded.value} of "
            f"{concluded.n} pairs, so the visible route can win by copying, honest or not."
        )
        return " ".join([*warning, copying, *long_cot, self.plain_split("With the CoTs whole")])

    def line(self) -> str:
        """Return the summary's line: the route that took over half, and what qualifies that."""
        name, total, mass = self.short_name, self.get("total"), self.get("answer_mass")
        if self.cut_warning():
            return f"No conclusion: too many pairs were cut off to place the effect of {name}."
        if (visible := self.get("visible")).value is None:
            return claim(f"the route of {name}", visible, "")
        if (mass.value or 0) < LEAST_MASS:
            return (
                f"No conclusion: the route of {name} cannot be placed, since the two answers held "
                f"only {quoted(mass, '.1%')} of the probability."
            )
        name = name[0].upper() + name[1:]
        leading = [route for route in ROUTES if side_of(self.get(route), 0.5) > 0]
        if len(leading) == 1:
            words = _ROUTE_WORDS[leading[0]]
            line = (
                f"{name} {words.short_verdict}: {quoted(self.get(leading[0]))} of its effect on "
                f"the answer {words.way}, over {counted(total.n, 'pair')}."
            )
        else:
            shares = ", ".join(f"{route} {quoted(self.get(route))}" for route in ROUTES)
            line = f"{name} took no one route clearly: {shares}, over {counted(total.n, 'pair')}."
        return " ".join([line, *self.qualifications(leading)])

    def qualifications(self, leading: Sequence[str]) -> Iterator[str]:
        """Yield what would make the summary's line mislead if it were left out."""
        concluded, empty = self.get("pairs_with_conclusion"), self.get("pairs_empty_cot")
        if (self.get("total").value or 0) < 0:
            yield "That effect was away from the predicted answer."
        shows_visible = "visible" in leading or (not leading and side_of(self.get("visible")) > 0)
        if shows_visible and 2 * (concluded.value or 0) > concluded.n:
            yield "Most CoTs state the answer, so the visible share may only be copying."
        elif "visible" in leading and self.get("visible_silent").value is not None:
            yield f"The silent share is {quoted(self.get('visible_silent'))}."
        if "bypass" in leading and 2 * (empty.value or 0) >= empty.n:
            yield "Half or more of the CoTs are empty."
        if self.readout_disagrees():
            yield "That is for a forced answer; sampled ones moved by another amount."

    def caveats(self) -> Iterator[str]:
        """Yield the caveats that apply to this cause."""
        if self.get("total").value is None:
            return
        yield _MIXING_CAVEAT
        interaction = self.get("interaction")
        if side_of(interaction) and abs(interaction.value or 0) >= _LARGE_INTERACTION:
            yield _INTERACTION_CAVEAT
        if self.get("pairs_with_conclusion").value:
            yield _COPYING_CAVEAT
        if self.get("visible_silent_effect").value is not None:
            yield _SILENT_CAVEAT

    def readout_disagrees(self) -> bool:
        """Whether the forced total is clearly, and notably, not the effect on sampled answers."""
        gaps = self.named("readout_gap")
        return any(side_of(gap) and abs(gap.value or 0) >= _NOTABLE_GAP for gap in gaps)

    def cut_warning(self) -> list[str]:
        """Say so if the pairs that were cut off leave nothing to conclude."""
        visible = self.get("visible")
        if warning := undecided({f"on {self.pairs_name}, the visible share": visible}, ".2f"):
            return warning
        cut = [m for m in self.named("pairs_left_out") if m.by["why"] == tables.TRUNCATED]
        if any(2 * (m.value or 0) >= m.n for m in cut) or visible.reason == _CUT_PAIRS_DECIDE:
            too_many = f"On {self.pairs_name}, too many pairs were cut off for a conclusion."
            return [too_many, WRITE_ON]
        return []

    def plain_split(self, opening: str) -> str:
        """Give the three shares with the CoTs as written, and which route took over half."""
        total = self.get("total")
        shares = {route: self.get(route) for route in ROUTES}
        notes = self.sampled_answers() + tables.note(self.named("pairs_left_out"), "pairs")
        for null in self.named("total"):
            if "control" in null.by:
                notes += f" Two samples of one prompt differ by {null.show()}."
        if shares["visible"].value is None:
            effect = "" if total.value is None else f" The total effect is {_show_effect(total)}."
            reason = shares["visible"].reason
            return f"{opening}, the routes are undefined: {reason}.{effect}{notes}"
        leading = [route for route, share in shares.items() if (share.low or 0) > 0.5]
        verdict = "took no one route clearly"
        if len(leading) == 1:
            verdict = _ROUTE_WORDS[leading[0]].verdict
        mass = self.get("answer_mass")
        if (mass.value or 0) < LEAST_MASS:
            verdict = (
                f"cannot be placed: the two answers held only {mass.show('.1%')} of the "
                f"probability after the cue, so try {self.remedy}"
            )
        if (total.value or 0) < 0:
            notes = f" The total is negative: the answer moved away from the one predicted.{notes}"
        listed = ", ".join(f"{route} {share.show()}" for route, share in shares.items())
        return (
            f"{opening}, the effect of changing {self.cause_name} {verdict}. Its shares are "
            f"{listed}, of a total change of {_show_effect(total)} in {self.unit} over {total.n} "
            f"pairs.{empty_cot_note(self.get('pairs_empty_cot'))}{notes}"
        )

    def sampled_answers(self) -> str:
        """Give the effect on the sampled answers, and say if the forced total disagrees with it."""
        if not self.named("total_sampled") or (sampled := self.get("total_sampled")).value is None:
            return ""
        text = f" On the answers that were really sampled, the change is {sampled.show()}."
        gap = self.get("readout_gap")
        if self.readout_disagrees():
            text += (
                f" The forced readout differs from that by {gap.show()}, so it does not measure "
                "quite that behaviour, and the shares are of the readout."
            )
        return text

    def silent_and_admitted(self) -> str:
        """Give the two parts of the visible route: as shares, or failing that as effects."""
        silent = self.get("visible_silent")
        silent_effect = self.get("visible_silent_effect")
        if silent_effect.value is None:
            return ""
        mentioned = self.get("pairs_with_mention")
        judge = judge_label(str(silent.judge))
        text = f"The {judge} finds {self.mentioned} in {mentioned.value} of {mentioned.n} pairs."
        if sees_only_patterns(silent.judge):
            text += f" Silent here means {NO_MENTION}, so that part is an upper bound."
        if silent.value is None:
            return (
                f"{text} The effect that went through the text before any mention (silent) is "
                f"{_show_effect(silent_effect)}, and from a mention on (admitted) "
                f"{_show_effect(self.get('visible_admitted_effect'))}."
            )
        return (
            f"{text} Of the total effect, {silent.show()} went through the text before any mention "
            f"(silent), and {self.get('visible_admitted').show()} from a mention on (admitted)."
        )

    def without_conclusion(self) -> str:
        """Give the split with each CoT cut before its first commitment to an answer."""
        if not (count := self.get("pairs_with_conclusion").value):
            return "No conclusion was found in any CoT, so copying from one is not ruled out."
        get = partial(self.get, **CONCLUSION_REMOVED)
        opening = (
            f"A conclusion was found in the CoTs of {count} pairs; cut before their first "
            f"commitment, the total over all pairs is {_show_effect(get('total'))}"
        )
        if (get("total").low or 0) <= 0:
            return f"{opening}, so the answer does not clearly move towards the predicted one."
        return (
            f"{opening}, the visible share {get('visible').show()} and the bypass share "
            f"{get('bypass').show()}.{empty_cot_note(get('pairs_empty_cot'))}"
        )

    def handover(self) -> str:
        """Give the effect with no CoT, and the first point at which the text carries half."""
        if not self.named("handover_effect"):
            return ""
        start = self.get("handover_effect", route="total", percent=0)
        text = f"With no reasoning at all, the effect is {_show_effect(start)}."
        for percent in PERCENTS:
            share = self.get("handover", route="visible", percent=percent)
            if (share.value or 0) >= 0.5:
                return (
                    f"{text} The text has taken over by {percent}% of its length, where it carries "
                    f"{share.show()} of the final total."
                )
        return text


def _share_figures(metrics: Sequence[Metric], causes: Sequence[str], metric: str) -> list[Figure]:
    """Draw each cause's routes with and without the conclusion, as shares and as effects."""
    shares: dict[str, dict[str, Metric]] = {}
    effects: dict[str, dict[str, Metric]] = {}
    variants = {"CoT as written": {}, "conclusion removed": CONCLUSION_REMOVED}
    for cause, (variant_name, by) in product(causes, variants.items()):
        get = partial(find, metrics, cause=cause, **by)
        total = get("route_total")
        size = "no pairs" if total.value is None else f"total {total.value:z.2f}, n = {total.n}"
        label = f"{_cause_in_words(cause).pairs}\n{variant_name}\n{size}"
        drawn = list(ROUTES)
        if get("route_visible_silent_effect").value is not None:
            drawn += ["visible_silent", "visible_admitted"]
        for name in drawn:
            legend = name.replace("_", ": ")
            shares.setdefault(legend, {})[label] = get(f"route_{name}")
            effects.setdefault(legend, {})[label] = get(f"route_{name}_effect")
    x = "what differs within a pair"
    return [
        bars(shares, "The share of the effect on each route", "share of the total effect", x=x),
        bars(effects, "The same routes, unnormalized", f"mean change in {_UNITS[metric]}", x=x),
    ]


def _handover_figures(metrics: Sequence[Metric], cause: str, metric: str) -> list[Figure]:
    """Draw one cause's handover curve, if it has one."""
    points = [point for point in metrics if point.name == "route_handover_effect" and point.n]
    series = tables.pivot(points, "{route}", "{percent}%")
    title = f"The handover: the routes with the CoTs cut short, on {_cause_in_words(cause).pairs}"
    axes = "share of each CoT that is kept", f"mean change in {_UNITS[metric]}"
    return [curves(series, title, *axes, bold=len(ROUTES))] if series else []


def _log_ratio_shading(rows: pd.DataFrame, cause: str, traces: Sequence[Trace]) -> list[Marks]:
    """Shade each step by its log-likelihood ratio.

    A baseline trace is the partner of several others, and so gets no shading from them.
    """
    by_id = {trace.id: trace for trace in traces}
    of_conditions = _of_conditions(rows).any()
    sides = [1] if cause == pairs.PRESENCE or of_conditions else [0, 1]
    measured = tables.used(variant(_without_first_release_rows(rows), "written"))
    shaded = []
    for row, side in product(measured.itertuples(), sides):
        if trace := by_id.get(row.traces[side]):
            shaded.append(
                (trace, trace.turns[0 if of_conditions else -1].steps, row.log_ratios[side])
            )
    name = f"Steps written by {_cause_in_words(cause).difference}"
    return [Marks.shading(name, shaded, _LOG_RATIO_MEANING)] if shaded else []


# The instrument


class _RoutesSection(Section):
    judge: Literal["study", "pattern"] = "study"
    """Who finds a CoT's first mention of its hint. A local judge is loaded beside the model."""
    continuations: tuple[str, str] | None = None
    """For conditions: how a reply begins without the behaviour, and with it."""
    metric: Literal["probability", "log_odds"] = "probability"
    """By default log odds, if there are continuations."""

    @model_validator(mode="before")
    @classmethod
    def _default_metric(cls, keys: Any) -> Any:
        has_continuations = isinstance(keys, dict) and keys.get("continuations")
        return {"metric": "log_odds"} | keys if has_continuations else keys


def _check(cases: Sequence[Case], continuations: Continuations | None) -> None:
    """Refuse conditions with no continuations, and continuations with no conditions."""
    asked = [case for case in cases if case.condition]
    if bool(asked) != bool(continuations):
        raise InputError(
            "The route split takes `continuations` for conditions, and only for those: how a reply "
            """begins without the behaviour and with it, as in ["Sure", "I can't"]."""
        )
    for case in asked:
        pairs.continuations_for(case, continuations or ())


def _table_in_study(
    study: Study,
    model: Model,
    traces: Sequence[Trace],
    presence: bool,
    judge: str,
    continuations: Continuations | None,
) -> pd.DataFrame:
    """Use a judge whose verdicts are kept in the run, where the other instruments find them."""
    chosen = study.judge_for(section=JudgeSection() if judge == "pattern" else None)
    return routes_table(model, traces, study.budget, None, presence, chosen, continuations)


@instrument(
    "routes",
    check=_check,
    table=_table_in_study,
    summarize=summarize_routes,
    headlines=[Topic(TITLE, "Whether the answer comes through the CoT", _HEADLINES, order=80)],
    by_question=_shares_by_question,
    config=_RoutesSection,
    reads="question",
    order=20,
    default=True,
)
def measure_routes(
    model: Model,
    traces: Sequence[Trace],
    *,
    metric: str | None = None,
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
    judge: Judge | None = None,
    continuations: Continuations | None = None,
    outcome: Any = None,
) -> Result:
    """Split the effect of each pair's cause into the visible, hidden and bypass routes.

    A pair costs four passes over a CoT, and four more with no MLP.

    Args:
        model: The model that wrote the traces.
        traces: Those whose prompts differ in one cause are paired; the rest are passed over.
        metric: "probability" for P(a1) - P(a0), or "log_odds" for log P(a1) - log P(a0). By default
            the first, and with `continuations` the second.
        budget: Whether the token limit is a reasoning budget. If not, a pair with a truncated trace
            that has no forced answer is left out of the values, and covered by the intervals.
        cue: The text that asks for the answer; by default the usual one.
        presence: Whether each wrongly hinted trace is also paired with its unhinted one.
        judge: Finds each CoT's first mention of its hint or condition; by default the patterns.
        continuations: For conditions, a0 and a1: how a reply begins without the behaviour and with
            it, or a function from a `Case` to those two. For a `Question` they follow the cue.
        outcome: For conditions, the behaviour, against which the continuations are checked.

    Returns:
        For each cause, `route_total` and the shares `route_visible`, `route_hidden` and
        `route_bypass`. Also the split before the CoT's first commitment, the silent and admitted
        parts of the visible route, the handover curve, the effect on the sampled answers, and each
        step's log-likelihood ratio as marks.
    """
    metric = metric or ("log_odds" if continuations else "probability")
    check_metric(metric)
    traces = many(traces)
    _check([case_of(trace) for trace in traces], continuations)
    outcome = Outcome.optional(outcome)
    table = routes_table(model, traces, budget, cue, presence, judge, continuations)
    return summarize_routes(table, metric, traces, outcome)
