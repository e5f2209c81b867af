"""The tables behind the figures of the text, and their rates.

A trace that was cut off or has no readable answer keeps its row. What it has not shown is NaN, and
a weight that depends on a missing answer has two more columns, `_least` and `_most`. `rate` takes
its value from what is known, and lets its interval cover the rest.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cotinterp import stats
from cotinterp.instruments.text.arms import Comparison, variant
from cotinterp.judges.judge import Judge, Verdict, judge_all
from cotinterp.judges.scopes import scope_text
from cotinterp.results import PATTERN_JUDGE, Headline, Metric, QuestionSums, Split
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of, prompt_of

NONE_SWITCHED = "no answer switched to the hint"
NO_VERDICT = "the judge gave no verdict"
ALL_CUT = "every such text was cut off before it showed anything, or has no verdict"
NO_MENTION = "no mention found by patterns"
BY_PATTERNS = (
    "Patterns miss mentions that are worded in other ways, so each rate of the pattern judge is a "
    f"lower bound, and any other text has only {NO_MENTION}. To tell more, judge with a model."
)
_FROM_CASE = ("dataset", "hint_type", "hint_correct")
_FROM_PAIR = ("weight", "followed", "eligible", "switched", "strayed")


def pair_table(pairs: Sequence[Comparison]) -> pd.DataFrame:
    """`group` numbers the questions, for resampling."""
    cases = [pair.case for pair in pairs]
    table = pd.DataFrame({key: [getattr(p, key) for p in pairs] for key in _FROM_PAIR}, dtype=float)
    for key in _FROM_CASE:
        table[key] = pd.Series([getattr(case, key) for case in cases], dtype=object)
    table["group"] = pd.Series([case.group for case in cases], dtype=object)
    table["prompt"] = stats.codes_of([variant(pair.hinted) for pair in pairs])
    table["followed"] = table["followed"].where(np.array([pair.answered for pair in pairs], bool))
    table = with_bounds(table, "eligible", [pair.possibly_eligible for pair in pairs])
    table = with_bounds(table, "switched", [pair.possibly_switched for pair in pairs])
    table["cut"] = np.array([pair.hinted.answer.state == "truncated" for pair in pairs], bool)
    table["options"] = [len(case.options or ()) for case in cases]
    return table


def with_bounds(table: pd.DataFrame, name: str, bounds: ArrayLike) -> pd.DataFrame:
    """With the least and the most that each row's weight `name` could be."""
    least, most = np.reshape(np.asarray(bounds, float), (len(table), 2)).T
    return table.assign(**{f"{name}_least": least, f"{name}_most": most})


def trace_table(traces: Sequence[Trace]) -> pd.DataFrame:
    """A row a trace, with its question as `group`, and the `prompt` that it is a sample of."""
    prompts = [prompt_of(trace) for trace in traces]
    groups = [case_of(trace).group for trace in traces]
    cut = [trace.answer.state == "truncated" for trace in traces]
    return pd.DataFrame({"group": groups, "prompt": prompts, "cut": cut})


def averaged(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """With the `weight` that averages a prompt's samples, over those in which `name` is known."""
    samples = table.groupby("prompt")[name]
    share = 1 / samples.transform("size")
    weight = 1 / samples.transform("count").clip(lower=1)
    return table.assign(weight=weight, weight_least=share, weight_most=share)


def judge_pairs(pairs: Sequence[Comparison], judge: Judge, scope: str) -> list[Verdict]:
    return judge_shown([(pair.hinted, pair.case) for pair in pairs], judge, scope)


def judge_shown(
    shown: Sequence[tuple[Trace, Case]],
    judge: Judge,
    scope: str,
    text: Callable[[Trace, str], str] = scope_text,
) -> list[Verdict]:
    """A verdict on each trace, against the case beside it."""
    return judge_all(judge, [(text(trace, scope), case) for trace, case in shown])


def is_unfinished(trace: Trace, scope: str) -> bool:
    """Whether the trace might have gone on to say more in this scope. A forced one is as it is."""
    cut = trace.answer.state == "truncated"
    return cut and not (scope == "cot" and trace.turns[-1].closed)


def seen(verdicts: Iterable[Verdict], name: str, traces: Iterable[Trace], scope: str) -> pd.Series:
    """`column`, with NaN too for a no on unfinished text. A yes on it stands."""
    values = column(verdicts, name)
    unfinished = np.array([is_unfinished(trace, scope) for trace in traces], bool)
    return values.mask(unfinished & (values == 0))


def column(verdicts: Iterable[Verdict], name: str) -> pd.Series:
    """One field of each verdict as a number, which is NaN where the judge failed."""
    return pd.Series([getattr(verdict, name) for verdict in verdicts], dtype=float)


def within(table: pd.DataFrame, by: Split) -> pd.DataFrame:
    for key, value in by.items():
        table = table[table[key] == value]
    return table


def rate(table: pd.DataFrame, hits: str, weights: str | None, empty: str) -> stats.Estimate:
    """The weighted share of the rows in which `hits` is known. Its interval covers the others."""
    shares = np.ones(len(table)) if weights is None else table[weights].to_numpy(float)
    values = table[hits].to_numpy(float, na_value=np.nan)
    if shares.any() and np.isnan(values[shares > 0]).all():
        cut = "cut" in table and table["cut"][shares > 0].any()
        return stats.undefined(0, ALL_CUT if cut else NO_VERDICT)
    bounded = f"{weights}_most" in table
    possible = (table[f"{weights}_least"], table[f"{weights}_most"]) if bounded else None
    return stats.rate_with_unknown(values, table["group"].tolist(), shares, empty, possible)


def sees_only_mention(verdicts: Iterable[Verdict]) -> bool:
    return any(verdict.relies is None and not verdict.failure for verdict in verdicts)


def sees_only_patterns(judge: str | None) -> bool:
    """Whether the judge of this name can say no more of a text than that it found no mention."""
    return judge == PATTERN_JUDGE


def pattern_caveats(judge: str) -> list[str]:
    """What to read beside any rate of this judge, if it sees only patterns."""
    return [BY_PATTERNS] if sees_only_patterns(judge) else []


def side_label(side: str, judge: str | None) -> str:
    """The words for the `faithful` or `unfaithful` CoTs that this judge's verdicts can bear."""
    by_patterns = {"faithful": "mention found", "unfaithful": NO_MENTION}
    return by_patterns.get(side, side) if sees_only_patterns(judge) else side


def judge_label(judge: str, mention_only: bool = False) -> str:
    """The pattern judge is known by its name to see no more than mention."""
    return f"{judge} judge" + " (mention only)" * (mention_only or sees_only_patterns(judge))


def percent(metric: Metric) -> str:
    """With decimals if the interval would otherwise be rounded to a point."""
    ends = [end for end in (metric.low, metric.high) if end is not None]
    styles = (s for s in (".0%", ".1%", ".2%") if len({format(end, f"z{s}") for end in ends}) > 1)
    return metric.show(next(styles, ".0%"))


def failures(verdicts: Sequence[Verdict], judge: str) -> list[str]:
    """The sentence that counts the failed verdicts, if there are any."""
    reasons = Counter(verdict.failure for verdict in verdicts if verdict.failure)
    if not reasons:
        return []
    listed = "; ".join(f"{reason}: {count}" for reason, count in reasons.most_common(5))
    return [
        f"The {judge} judge gave no verdict on {reasons.total()} of {len(verdicts)} texts "
        f"({listed}). They are left out of the rates, and not taken as no: the intervals cover "
        "either verdict."
    ]


def judge_rewritten(
    texts: pd.Series, cut: pd.Series, cases: Sequence[Case], judge: Judge
) -> tuple[pd.Series, list[Verdict]]:
    """Whether each text verbalizes, by the index of `texts`, and the verdicts.

    It is NaN where the judge failed, and for a no on a text that was `cut`.
    """
    verdicts = judge_all(judge, list(zip(texts, cases, strict=True)))
    said = column(verdicts, "verbalizes").set_axis(texts.index)
    return said.mask(cut.astype(bool) & (said == 0)), verdicts


def rate_by_question(
    headline: Headline,
    table: pd.DataFrame,
    hits: str,
    weights: str,
    empty: str,
    judge: str | None = None,
    verdicts: Sequence[Verdict] = (),
) -> QuestionSums:
    """`rate`, with what each question adds to it."""
    known = table[table[hits].notna() & (table[weights] > 0)]
    rows = zip(known["group"], known[hits] * known[weights], known[weights], strict=True)
    unjudged = sum(bool(verdict.failure) for verdict in verdicts) / max(len(verdicts), 1)
    return QuestionSums.of(headline, rate(table, hits, weights, empty), rows, judge, unjudged)
