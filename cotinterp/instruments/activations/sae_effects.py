"""What editing the chosen features did, against the random features matched to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.stats import t as student

from cotinterp import stats
from cotinterp.instruments.activations.sae_editing import UNEDITED, WHOLE
from cotinterp.instruments.causal.routes import target
from cotinterp.instruments.text.judged import judge_rewritten
from cotinterp.judges.judge import Judge
from cotinterp.judges.scopes import judged_case
from cotinterp.results import Metric, Split
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace

RATES = ("followed", "correct", "verbalized", "answered")
_TEXTS = {"fixed": ("probability",), "regenerated": (*RATES, "cot_tokens")}
_ROUNDING = 1e-9


def with_outcomes(table: pd.DataFrame, traces: Sequence[Trace], judge: Judge) -> pd.DataFrame:
    """A column for each of the `RATES`, which is NaN where a trace cannot say.

    `judged` is 0 where the judge failed, and NaN where it was not asked. Each rate's `_unknown`
    says whether a trace lacks it only for want of an answer or a verdict.
    """
    cases = {trace.id: judged_case(trace) for trace in traces}
    rows = table[table["text"] == "regenerated"]
    found = [_answered(row.answer, row.forced, cases[row.trace]) for row in rows.itertuples()]
    outcomes = pd.DataFrame(found, rows.index, RATES, dtype=float)
    hinted = [name for name, case in cases.items() if case.arm == "hinted"]
    read = rows[rows["cot"].notna() & rows["trace"].isin(hinted)]
    cut = read.reindex(columns=["cot_cut"])["cot_cut"].eq(True)
    asked = [cases[name] for name in read["trace"]]
    outcomes["verbalized"], verdicts = judge_rewritten(read["cot"], cut, asked, judge)
    outcomes["judged"] = pd.Series([not v.failure for v in verdicts], read.index, dtype=float)
    is_hinted = rows["trace"].isin(hinted)
    keyed = rows["trace"].isin([name for name, case in cases.items() if case.answer is not None])
    for name, applies in (("followed", is_hinted), ("verbalized", is_hinted), ("correct", keyed)):
        outcomes[f"{name}_unknown"] = (applies & outcomes[name].isna()).astype(float)
    return table.join(outcomes)


def effects_of(rows: pd.DataFrame, by: Split, judge: str) -> Iterator[Metric]:
    """For the rows of one dataset that were not left out."""
    for text, own in rows.groupby("text", sort=False):
        for outcome in _TEXTS[text]:
            if own[outcome].notna().any():
                found = _covering_unknown(own, outcome, {**by, "outcome": outcome})
                yield from (
                    replace(m, judge=judge if outcome == "verbalized" else None) for m in found
                )
        if text == "fixed":
            yield from _sizes(own, by)


def _answered(answer: object, forced: object, case: Case) -> dict[str, bool | None]:
    """A forced answer is scored, but an edit that makes it necessary must show."""
    if not isinstance(answer, str):
        return {"answered": False}
    return {
        "answered": not forced,
        "followed": same_answer(answer, target(case)) if case.arm == "hinted" else None,
        "correct": None if case.answer is None else same_answer(answer, case.answer),
    }


def _wide(rows: pd.DataFrame, outcome: str) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """A row a sample and a column a set of features; and each row's question."""
    keys = ["dataset", "question_id", "trace", "sample"]
    wide = rows.pivot(index=keys, columns=["group", "draw"], values=outcome).astype(float)
    return wide, [key[:2] for key in wide.index]


def _mean(values: pd.DataFrame) -> stats.Statistic:
    """Over the columns, of each one's mean where it is known."""
    known, filled = values.notna().to_numpy(dtype=float), values.fillna(0).to_numpy()
    return lambda times: ((times @ filled) / (times @ known)).mean(axis=1)


def _covering_unknown(rows: pd.DataFrame, outcome: str, by: Split) -> Iterator[Metric]:
    """`_of_outcome`, with intervals that cover any outcome of the cut and unparsed traces.

    At the extremes, those of each kind of run (unedited, chosen, random) are all yes or all no.
    """
    found = list(_of_outcome(rows, outcome, by))
    unknown = rows.reindex(columns=[f"{outcome}_unknown"]).iloc[:, 0].eq(1)
    kinds = np.where(rows["group"] == UNEDITED.group, 0, np.where(rows["draw"] == 0, 1, 2))
    extremes = []
    for endings in product((0.0, 1.0), repeat=3) if unknown.any() else ():
        settled = rows[outcome].mask(unknown, pd.Series(np.take(endings, kinds), rows.index))
        extremes.append(list(_of_outcome(rows.assign(**{outcome: settled}), outcome, by)))
    for metric, *others in zip(found, *extremes, strict=True):
        covered = stats.covering(metric.estimate, *(other.estimate for other in others))
        yield Metric.of(metric.name, covered, metric.by)


def _of_outcome(rows: pd.DataFrame, outcome: str, by: Split) -> Iterator[Metric]:
    wide, groups = _wide(rows, outcome)
    base = wide[[(UNEDITED.group, UNEDITED.draw)]]

    def change(new: pd.DataFrame, old: pd.DataFrame = base) -> stats.Estimate:
        found = stats.bootstrap(stats.difference(_mean(new), _mean(old)), groups, "no answers")
        found = replace(found, n=int(new.notna().any(axis=1).sum()))
        return _with_spread(found, new).within(-1.0, 1.0) if outcome in RATES else found

    level = stats.bootstrap(_mean(base), groups, "no answers")
    level = _with_spread(level, base) if outcome in RATES else level
    level = level if outcome == "cot_tokens" else level.within(0.0, 1.0)
    yield Metric.of("sae_edit_baseline", replace(level, n=int(base.count().sum())), by)
    if (whole := (WHOLE.group, WHOLE.draw)) in wide:
        yield Metric.of("sae_edit_effect", change(wide[[whole]]), {**by, "control": "whole"})
    for name, (chosen, random) in _groups(wide).items():
        own = {**by, "features": name}
        yield Metric.of("sae_edit_effect", change(chosen), own)
        yield Metric.of("sae_edit_effect", change(random), {**own, "control": "random"})
        count = random.shape[1]
        reach = student.ppf(0.975, count - 1) * random.mean().std() * np.sqrt(1 + 1 / count)
        yield Metric.of("sae_edit_excess", _widened(change(chosen, random), float(reach)), own)


def _groups(wide: pd.DataFrame) -> Mapping[str, tuple[pd.DataFrame, pd.DataFrame]]:
    """By name, the column of the chosen features and those of the random ones."""
    names = [name for name in wide.columns.unique("group") if name]
    return {name: (wide[name][[0]], wide[name].drop(columns=0)) for name in names}


def _with_spread(rate: stats.Estimate, values: pd.DataFrame) -> stats.Estimate:
    """If all questions went alike, resampling gives a point. Each that has a value counts once."""
    if rate.low is None or rate.high is None or rate.high - rate.low > _ROUNDING:
        return rate
    questions = {key[:2] for key in values.dropna(how="all").index}
    return _widened(rate, stats.wilson(0.0, float(len(questions)))[1])


def _widened(found: stats.Estimate, reach: float) -> stats.Estimate:
    value = found.value or 0.0
    return found.spanning(value - reach, value + reach)


def _sizes(rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
    wide, groups = _wide(rows, "size")
    for name, both in _groups(wide).items():
        for own, extra in zip(both, ({}, {"control": "random"}), strict=True):
            found = stats.bootstrap(_mean(own), groups).within(0.0, np.inf)
            yield Metric.of("sae_edit_size", found, {**by, "features": name, **extra})
