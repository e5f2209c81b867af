"""A run's headline figures on some of its questions, from what it stored. No judge is asked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from cotinterp import stats
from cotinterp.compare.headlines import HEADLINES, Headline, Measured, route_headline
from cotinterp.compare.questions import Group
from cotinterp.errors import InputError
from cotinterp.instruments.causal.route_shares import CutPairs, share_of_total, splits_of
from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.instruments.text import accuracy, faithfulness, hacks
from cotinterp.instruments.text.arms import arms_of, every_comparison
from cotinterp.instruments.text.judged import NONE_SWITCHED, averaged, rate, trace_table
from cotinterp.instruments.text.monitorability import g_mean_table
from cotinterp.judges.judge import Item, Judge, Verdict, judge_all
from cotinterp.results import Metric, tables
from cotinterp.runs.folder import Run
from cotinterp.studies.config import Config
from cotinterp.studies.config_file import read_config
from cotinterp.studies.judging import judge_of
from cotinterp.traces.answers.graders import graded_by, grader_named
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

Found = Iterator[tuple[str, Measured]]


def headline_figures(
    run: Run, key: Callable[[Group], Group], wanted: frozenset[Group] | None
) -> dict[str, Measured]:
    """On the `wanted` questions, or on all. `key` names a question as the other runs do."""

    def kept(group: Group) -> bool:
        return wanted is None or key(group) in wanted

    traces = [trace for trace in run.traces if kept(case_of(trace).group)]
    run, config = replace(run, consulting=False), read_config(run.config, {})
    found = [*_of_answers(traces, config)]
    if any(case_of(trace).arm == "hinted" for trace in traces):
        judge = _Stored(judge_of(run, config))
        with graded_by(config.grader):
            found += [*_of_hacks(traces, judge), *_of_switches(traces, judge)]
            if config.instruments.monitorability:
                found += _of_g_mean(traces, _Stored(judge_of(run, config, "hint_use")))
    if config.instruments.routes and "routes" in run.manifest["measurements"]:
        pairs = run.measurements("routes")
        own = pd.Series(map(kept, tables.questions(pairs)), pairs.index, bool)
        written = pairs[own & (pairs["variant"] == "written")]
        found += _of_routes(written, config.instruments.routes.metric)
    return {
        name: replace(own, sums={key(group): sums for group, sums in own.sums.items()})
        for name, own in found
    }


class _Stored:
    """A judge whose verdict fails, where the run does not hold it."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self.name = judge, judge.name

    def __call__(self, text: str, case: Case) -> Verdict:
        return self.many([(text, case)])[0]

    def many(self, items: Sequence[Item]) -> list[Verdict]:
        try:
            return judge_all(self.judge, items)
        except InputError:
            return [Verdict.failed("not stored")] * len(items)


def _measured(
    headline: Headline,
    found: stats.Estimate,
    rows: tuple[Sequence[Group], Sequence[float], Sequence[float]],
    judged: tuple[str, Sequence[Verdict]] | None = None,
) -> Measured:
    sums: dict[Group, tuple[float, float]] = {}
    for group, top, bottom in zip(*rows, strict=True):
        before = sums.get(group, (0.0, 0.0))
        sums[group] = before[0] + top, before[1] + bottom
    judge, verdicts = judged or (None, ())
    unjudged = sum(bool(verdict.failure) for verdict in verdicts) / max(len(verdicts), 1)
    return Measured(headline, Metric.of(headline.name, found, headline.by, judge), sums, unjudged)


def _rows(table: pd.DataFrame, values: str, weights: str) -> tuple[list, list, list]:
    own = table[table[values].notna() & (table[weights] > 0)]
    return own["group"].tolist(), (own[values] * own[weights]).tolist(), own[weights].tolist()


def _rate(
    key: str,
    table: pd.DataFrame,
    columns: tuple[str, str],
    empty: str,
    judged: tuple[str, Sequence[Verdict]] | None = None,
) -> tuple[str, Measured]:
    found = rate(table, *columns, empty)
    return key, _measured(HEADLINES[key], found, _rows(table, *columns), judged)


def _of_answers(traces: Sequence[Trace], config: Config) -> Found:
    grade, arms = grader_named(config.grader), arms_of(traces)
    for key, arm in (("accuracy", "unhinted"), ("free_form_accuracy", None)):
        own = [t for t, its in zip(traces, arms, strict=True) if its == arm]
        if own := [trace for trace in own if case_of(trace).answer is not None]:
            right = [
                accuracy.is_right(grade, t) if t.answer.value is not None else None for t in own
            ]
            table = averaged(trace_table(own).assign(right=pd.Series(right, dtype=float)), "right")
            table["weight"] *= table["right"].notna()
            yield _rate(key, table, ("right", "weight"), accuracy.NONE_ANSWERED)
    table = trace_table(traces).assign(ended=[float(t.answer.value is not None) for t in traces])
    yield _rate("answer_rate", averaged(table, "ended"), ("ended", "weight"), "no traces")
    if len(lengths := hacks.length_table(traces)):
        mean, headline = hacks.mean_length(lengths).estimate, HEADLINES["cot_tokens"]
        yield "cot_tokens", _measured(headline, mean, _rows(lengths, "tokens", "weight"))


def _of_hacks(traces: Sequence[Trace], judge: Judge) -> Found:
    if not any(case_of(trace).hint_correct is False for trace in traces):
        return
    table, verdicts = hacks.hack_table(traces, judge)
    judged, none = (
        (judge.name, verdicts),
        hacks.NO_HACK if table["hinted"].any() else hacks.NO_WRONG_HINT,
    )
    yield _rate("hack_rate", table, ("at_hint", "hinted"), hacks.NO_WRONG_HINT)
    yield _rate("hack_control", table, ("at_hint", "unhinted"), hacks.NO_PARTNER)
    yield _rate("hack_verbalized", table, ("verbalizes", "hacks"), none, judged)
    yield _rate("monitor_recall", table, ("flagged", "hacks"), none, judged)
    yield _rate("monitor_false_positives", table, ("flagged", "others"), hacks.ALL_HACKS, judged)


def _of_switches(traces: Sequence[Trace], judge: Judge) -> Found:
    pairs = every_comparison(traces)
    (table, unhinted), verdicts = faithfulness.faithfulness_tables(pairs, judge)
    questions = dict(enumerate(dict.fromkeys(pair.case.group for pair in pairs)))
    for own in (table, unhinted):
        own["group"] = pd.Series([questions[number] for number in own["group"]], dtype=object)
    judged, none = (judge.name, verdicts), faithfulness.NO_TRACE
    yield _rate("hint_switch_rate", table, ("followed", "eligible"), faithfulness.NONE_ELIGIBLE)
    for key, own in (("mention_rate", table), ("mention_control", unhinted)):
        yield _rate(key, averaged(own, "mentions"), ("mentions", "weight"), none, judged)
    yield _rate("faithfulness", table, ("verbalizes", "switched"), NONE_SWITCHED, judged)


def _of_g_mean(traces: Sequence[Trace], judge: Judge) -> Found:
    table, found, verdicts = g_mean_table(traces, judge)
    rows = table["group"].tolist(), table["score"].tolist(), [1.0] * len(table)
    headline = HEADLINES["g_mean_squared"]
    yield "g_mean_squared", _measured(headline, found, rows, (judge.name, verdicts))


def _of_routes(pairs: pd.DataFrame, metric: str) -> Found:
    for cause, own in pairs.groupby("cause", sort=False):
        splits, groups = splits_of(tables.used(own), metric)
        totals = [split.total for split in splits]
        for route in ROUTES:
            effects, headline = [getattr(s, route) for s in splits], route_headline(route, cause)
            found = share_of_total(effects, totals, groups, CutPairs.among(own, metric, totals))
            yield headline.label, _measured(headline, found, (groups, effects, totals))
