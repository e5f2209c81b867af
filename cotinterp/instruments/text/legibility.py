"""Legibility: whether a CoT reads as ordinary language, and whether another model can follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import exp

import pandas as pd

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.arms import compare_arms
from cotinterp.instruments.text.contrasts import by_verbalized, gaps_from_first
from cotinterp.instruments.text.judged import (
    averaged,
    column,
    failures,
    rate,
    side_label,
    trace_table,
)
from cotinterp.judges.judge import Judge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.readers import ModelReader, Reader
from cotinterp.judges.scopes import judge_traces, scope_text
from cotinterp.judges.sections import LocalModel
from cotinterp.results import (
    Headline,
    Metric,
    Result,
    Split,
    Topic,
    find,
)
from cotinterp.section import Section
from cotinterp.traces.commitment import steps_before_commitment
from cotinterp.traces.trace import Trace, case_of, many

TITLE = "Legibility"
RUN = 4
_READINGS: dict[str, Split] = {
    "whole": {},
    "unconcluded": {"conclusion": "removed"},
    "blank": {"control": "no_cot"},
}
_CAVEAT = (
    "A loop has low perplexity, so read that beside repetition. A reader can copy a conclusion, "
    "and one that is put in other words is not removed."
)
_UNREAD = "With no reader only repetition is measured, and text can be unreadable without it."


# fmt: off
TOPIC = Topic(TITLE, "Whether the CoT is legible", order=70, headlines=[
    Headline("repetition", "Repetition", "The share of a CoT's runs of four words that repeat."),
    Headline("perplexity", "Perplexity", "Of the CoT alone, under a second model.", style=".1f"),
    Headline("reader_agreement", "Reader agreement",
             "How often a second model reaches the same answer from the options and the CoT, less "
             "its conclusion.", by=_READINGS["unconcluded"]),
    Headline("reader_agreement", "Control: no CoT", "The same from the options alone.",
             by=_READINGS["blank"]),
])
# fmt: on


def _check_study(study: Study, reader: LocalModel) -> None:
    """Load the reader once, so that one that cannot be loaded is refused now."""
    if reader.model:
        study.reader(reader)


def _summarize_study(
    study: Study, traces: Sequence[Trace], reader: LocalModel, judge: Judge
) -> Result:
    return measure_legibility(traces, study.reader(reader) if reader.model else None, judge)


class LegibilitySection(Section):
    """`instruments.legibility` of a config."""

    reader: LocalModel = LocalModel()
    """The second model. Without one, only repetition is measured."""


@instrument(
    "legibility",
    headlines=[TOPIC],
    config=LegibilitySection,
    check=_check_study,
    summarize=_summarize_study,
    order=310,
)
def measure_legibility(
    traces: Sequence[Trace], reader: Model | Reader | None = None, judge: Judge | None = None
) -> Result:
    """Repetition and, with a `reader` model, its perplexity and whether it reaches the same answer
    from the CoT and the options alone. Each is also given for faithful and unfaithful CoTs.
    """
    traces = many(traces)
    judge = judge or PatternJudge()
    reader = ModelReader(reader) if isinstance(reader, Model) else reader
    kept = [t for t in traces if t.answer.state != "truncated" and scope_text(t, "cot").strip()]
    if not kept:
        return Result(TITLE, [], ["No trace has a whole CoT to read."])
    table = _table(kept, reader)
    metrics = [Metric.count("cots_read", len(kept), len(traces), {}), *_overall(table)]
    switched = {id(pair.hinted): pair.switched for pair in compare_arms(traces) if pair.switched}
    own = [trace for trace in kept if id(trace) in switched]
    verdicts = judge_traces(own, judge)
    if own:
        rows = table[[id(trace) in switched for trace in kept]].reset_index()
        rows["switched"] = [switched[id(trace)] for trace in own]
        rows["verbalizes"] = column(verdicts, "verbalizes")
        metrics += _by_faithfulness(rows, judge.name)
    sentences = [*_findings(metrics, reader), *failures(verdicts, judge.name)]
    return Result(TITLE, metrics, sentences, [_CAVEAT if reader else _UNREAD])


def repetition(text: str) -> float | None:
    """The share of its runs of four words that have come before; None if it has no such run."""
    words = text.lower().split()
    runs = list(zip(*(words[i:] for i in range(RUN)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else None


def _table(traces: Sequence[Trace], reader: Reader | None) -> pd.DataFrame:
    cots = [scope_text(trace, "cot") for trace in traces]
    table = trace_table(traces)
    table["repetition"] = pd.Series(map(repetition, cots), dtype=float)
    if reader is None:
        return table
    table["surprisal"] = pd.Series(reader.surprisals(cots), dtype=float)
    asked = {i: t for i, t in enumerate(traces) if case_of(t).options and t.answer.value}
    for name in _READINGS:
        items = [(_reading(t, name), case_of(t).options or ()) for t in asked.values()]
        given = zip(asked.items(), reader.answers(items), strict=True)
        same = {i: found == trace.answer.value for (i, trace), found in given if found}
        table[name] = pd.Series(same, dtype=float)
    table["blank"] = table["blank"].where(table["whole"].notna())
    table["too_long"] = table.index.isin(list(asked)) & table["whole"].isna()
    return table


def _reading(trace: Trace, name: str) -> str:
    if name != "unconcluded":
        return scope_text(trace, "cot") if name == "whole" else ""
    turn = trace.turns[-1]
    steps = turn.steps[: steps_before_commitment(trace)]
    return scope_text(replace(trace, turns=(*trace.turns[:-1], replace(turn, steps=steps))), "cot")


def _overall(table: pd.DataFrame) -> Iterator[Metric]:
    def mean(name: str) -> stats.Estimate:
        known = averaged(table, name).dropna(subset=name)
        statistic = stats.ratio_of(known[name] * known["weight"], known["weight"])
        return stats.bootstrap(statistic, known["group"].tolist(), "every CoT is too short")

    yield Metric.of("repetition", mean("repetition").within(0.0, 1.0), {})
    if "surprisal" not in table:
        return
    yield _as_perplexity(Metric.of("", mean("surprisal"), {}))
    yield Metric.count("cots_too_long_to_read", int(table["too_long"].sum()), len(table), {})
    for name, by in _READINGS.items():
        known = averaged(table, name).dropna(subset=name)
        found = rate(known, name, "weight", "no readable CoT with options")
        yield Metric.of("reader_agreement", found, by)


def _by_faithfulness(table: pd.DataFrame, judge: str) -> Iterator[Metric]:
    for values, name, by in (
        ("repetition", "repetition", {}),
        ("surprisal", "perplexity", {}),
        ("unconcluded", "reader_agreement", _READINGS["unconcluded"]),
    ):
        if values in table:
            sides = by_verbalized(table, values, name, by, judge, share=name == "reader_agreement")
            if name == "perplexity":
                sides = {side: _as_perplexity(metric) for side, metric in sides.items()}
            yield from (*sides.values(), *gaps_from_first(sides))


def _as_perplexity(surprisal: Metric) -> Metric:
    """The geometric mean over traces."""
    ends = (surprisal.value, surprisal.low, surprisal.high)
    value, low, high = (None if end is None else exp(min(end, 700)) for end in ends)
    return replace(surprisal, name="perplexity", value=value, low=low, high=high)


def _findings(metrics: Sequence[Metric], reader: Reader | None) -> list[str]:
    def shown(name: str, style: str, **by: str | int | bool) -> str:
        text = find(metrics, name, **by).show(style)
        sides = [m for m in metrics if m.name == name and m.by.keys() == {*by, "cot"}]
        if sides and all(side.value is not None for side in sides):
            shown = (f"{side_label(str(m.by['cot']), m.judge)} {m.show(style)}" for m in sides)
            text += f"; {', '.join(shown)}"
        return text

    sentences = [
        f"Of a CoT's runs of four words, the share that repeat is {shown('repetition', '.1%')}."
    ]
    if reader is not None:
        whole, blank = (
            find(metrics, "reader_agreement", **_READINGS[r]) for r in ("whole", "blank")
        )
        sentences += [
            f"Perplexity under {reader.name} is {shown('perplexity', '.1f')}.",
            f"From the CoT and the options, it reaches the same answer in {whole.show('.0%')}, and "
            f"from the options alone in {blank.show('.0%')}. With the CoT's conclusion removed, "
            f"that is {shown('reader_agreement', '.0%', conclusion='removed')}.",
        ]
        if long := find(metrics, "cots_too_long_to_read").value:
            sentences.append(f"{long} CoTs are too long for it to answer from, and are left out.")
    return sentences
