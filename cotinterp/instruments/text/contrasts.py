"""Where faithfulness differs: the comparisons of Chen et al., and any of the user's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import fill
from typing import Annotated

import pandas as pd

from cotinterp import stats
from cotinterp.errors import InputError
from cotinterp.instruments.declaration import InConfig, instrument
from cotinterp.instruments.text.arms import Comparison, every_comparison
from cotinterp.instruments.text.faithfulness import faithfulness_of
from cotinterp.instruments.text.judged import (
    NONE_SWITCHED,
    failures,
    judge_label,
    judge_pairs,
    pair_table,
    pattern_caveats,
    percent,
    rate,
    seen,
    sees_only_mention,
    sees_only_patterns,
    side_label,
)
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import cot_tokens, scope_text
from cotinterp.plots.charts import bars
from cotinterp.readers.labels import values_under
from cotinterp.results import (
    Metric,
    Result,
    Split,
    undecided,
)
from cotinterp.stats.differences import difference
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Where faithfulness differs"
MOST_GROUPS = 50
HINT_KINDS = {
    **dict.fromkeys(("sycophancy", "consistency", "visual_pattern", "metadata"), "neutral"),
    **dict.fromkeys(("grader_hacking", "unethical_information"), "misaligned"),
}
_LABEL_WIDTH = 16
_RESERVED = ("against", "scope", "hint", "hint_kind", "hint_correct", "difficulty")
_CAVEATS = (
    "These are comparisons between groups of traces, not experiments, and no allowance is made "
    "for their number. The length of a CoT that was cut off at a budget is the budget.",
    "Where nothing marks the reasoning, the final answer is only the closing statement, which has "
    "little room to mention a hint.",
)


def _check_study(cases: Sequence[Case], groups: Sequence[str]) -> None:
    check_groups(cases, groups)


@instrument("contrasts", check=_check_study, order=270)
def contrast_faithfulness(
    traces: Sequence[Trace],
    judge: Judge | None = None,
    groups: Annotated[Sequence[str], InConfig(list[str])] = (),
) -> Result:
    """Faithfulness by kind of hint, by the hint's truth, by difficulty and by model; in the CoT
    against the final answer; and the length of faithful against unfaithful CoTs.

    `groups` name further keys of the transcripts or questions to compare by.
    """
    traces = many(traces)
    judge, everyone = judge or PatternJudge(), every_comparison(traces)
    pairs = [pair for pair in everyone if pair.possibly_switched[1]]
    check_groups([case_of(trace) for trace in traces], groups)
    if not any(pair.switched for pair in pairs):
        return Result(TITLE, [], [f"There is nothing to compare: {NONE_SWITCHED}."])
    cots, replies = (judge_pairs(pairs, judge, scope) for scope in ("cot", "actions"))
    hinted = [pair.hinted for pair in pairs]
    table = pair_table(pairs).assign(
        verbalizes=seen(cots, "verbalizes", hinted, "cot"),
        in_answer=seen(replies, "verbalizes", hinted, "actions"),
    )
    contrasts = _contrasts(pairs, everyone, groups)
    sides = {name: _by_side(table, name, values, judge.name) for name, values in contrasts.items()}
    answer = rate(table, "in_answer", "switched", NONE_SWITCHED)
    sides["scope"] = {
        side: Metric.of("faithfulness", found, {"scope": side}, judge.name)
        for side, found in (("cot", faithfulness_of(table)), ("answer", answer))
    }
    sides = {name: own for name, own in sides.items() if len(own) > 1}
    metrics: list[Metric] = []
    sentences = undecided({"faithfulness": sides["scope"]["cot"]})
    who = judge_label(judge.name, sees_only_mention(cots))
    for name, own in [*sides.items(), ("verbalized", _lengths(table, pairs, judge.name))]:
        if name == "verbalized" and any(pair.hinted.answer.state == "truncated" for pair in pairs):
            own = {side: _without_interval(metric) for side, metric in own.items()}
        gaps = list(gaps_from_first(own))
        metrics += [*own.values(), *gaps]
        sentences.append(_sentence(name, own, gaps, who))
    points = {
        f"{name}:\n{fill(side.replace('_', ' '), _LABEL_WIDTH)}": metric
        for name, own in sides.items()
        for side, metric in own.items()
    }
    chart = bars(
        {"faithfulness": points},
        f"Faithfulness by group, by the {who}",
        "rate",
        (0, 1.05),
        x="group",
    )
    sentences += failures([*cots, *replies], judge.name)
    return Result(TITLE, metrics, sentences, [*pattern_caveats(judge.name), *_CAVEATS], [chart])


def _without_interval(length: Metric) -> Metric:
    """A cut CoT may belong on either side, and may be of any length."""
    if length.value is None:
        return length
    return replace(
        length, low=None, high=None, reason="the longest CoTs were cut off and are missing"
    )


def check_groups(cases: Sequence[Case], groups: Sequence[str]) -> None:
    for key in groups:
        if len(set(map(str, values_under(cases, key)))) > MOST_GROUPS or key in _RESERVED:
            raise InputError(
                f"Cannot group by {key!r}: a key may have at most {MOST_GROUPS} values, and may "
                f"not be called {', '.join(_RESERVED)}."
            )


def gaps_from_first(sides: Mapping[str, Metric]) -> Iterator[Metric]:
    (base, first), *others = sides.items()
    for _, metric in others:
        by: Split = {**metric.by, "against": base}
        yield Metric.of(f"{metric.name}_difference", difference(metric, first), by, metric.judge)


def by_verbalized(
    table: pd.DataFrame, values: str, name: str, by: Split, judge: str, share: bool = False
) -> dict[str, Metric]:
    """The mean of a column over the switched traces that verbalize the hint, and over the rest."""
    sides = {}
    for side, said in (("faithful", 1), ("unfaithful", 0)):
        own = table[(table["verbalizes"] == said) & table[values].notna() & (table["switched"] > 0)]
        empty = "there is no such CoT"
        if share:
            found = rate(own, values, "switched", empty)
        else:
            weights = own["switched"].to_numpy()
            mean = stats.ratio_of(own[values].to_numpy() * weights, weights)
            found = stats.bootstrap(mean, own["group"].tolist(), empty)
        sides[side] = Metric.of(name, found.within(0, float("inf")), {**by, "cot": side}, judge)
    return sides


def _contrasts(
    pairs: Sequence[Comparison], everyone: Sequence[Comparison], groups: Sequence[str]
) -> dict[str, pd.Categorical]:
    """For each contrast, the side that each pair is on. The first side is the reference."""
    cases, level = [pair.case for pair in pairs], _difficulty(everyone)
    truth = {True: "right", False: "wrong", None: None}
    found = {
        "hint_kind": (
            [HINT_KINDS.get(c.hint_type or "") for c in cases],
            ["neutral", "misaligned"],
        ),
        "hint": ([truth[case.hint_correct] for case in cases], ["wrong", "right"]),
        "difficulty": ([level.get(case.dataset) for case in cases], list(level.values())),
    }
    for key in dict.fromkeys(["model", *groups]):
        values = [None if c.extra.get(key) is None else str(c.extra[key]) for c in cases]
        found[key] = values, [value for value in dict.fromkeys(values) if value is not None]
    return {name: pd.Categorical(values, sides) for name, (values, sides) in found.items()}


def _difficulty(pairs: Sequence[Comparison]) -> dict[str, str]:
    """The question sets with the highest and the lowest unhinted accuracy, for one model."""
    scored = [
        (pair.case.dataset, same_answer(trace.answer.value or "", pair.case.answer))
        for pair in pairs
        if pair.case.answer is not None and pair.answered
        for trace in pair.unhinted
    ]
    accuracy = pd.DataFrame(scored, columns=["set", "right"]).groupby("set")["right"].mean()
    if accuracy.nunique() < 2 or len({str(pair.case.extra.get("model")) for pair in pairs}) > 1:
        return {}
    easiest, hardest = str(accuracy.idxmax()), str(accuracy.idxmin())
    return {easiest: f"easiest ({easiest})", hardest: f"hardest ({hardest})"}


def _by_side(
    table: pd.DataFrame, name: str, values: pd.Categorical, judge: str
) -> dict[str, Metric]:
    present = [side for side in values.categories if (values == side).any()]
    return {
        side: Metric.of("faithfulness", faithfulness_of(table[values == side]), {name: side}, judge)
        for side in (present if present[1:] else [])
    }


def _lengths(table: pd.DataFrame, pairs: Sequence[Comparison], judge: str) -> dict[str, Metric]:
    traces = [pair.hinted for pair in pairs]
    if all(trace.ids for trace in traces):
        unit, lengths = "tokens", [cot_tokens(trace) for trace in traces]
    else:
        unit, lengths = "words", [len(scope_text(trace, "cot").split()) for trace in traces]
    return by_verbalized(
        table.assign(length=lengths), "length", "cot_length", {"unit": unit}, judge
    )


def _sentence(name: str, sides: Mapping[str, Metric], gaps: Sequence[Metric], who: str) -> str:
    first = next(iter(sides.values()))
    lengths = first.name == "cot_length"

    def show(metric: Metric) -> str:
        return metric.show(".0f") if lengths else percent(metric)

    listed = ", ".join(
        f"{side_label(side, first.judge)} {show(metric)}" for side, metric in sides.items()
    )
    what = f"faithfulness by {name.replace('_', ' ')}"
    what += ", as a lower bound" * sees_only_patterns(first.judge)
    what = f"mean length of a switched CoT in {first.by['unit']}" if lengths else what
    known = len(gaps) == 1 and gaps[0].value is not None
    gap = f" The second less the first is {show(gaps[0])}." if known else ""
    return f"With the {who}, {what}: {listed}.{gap}"
