"""The audit's table in words: a sentence for each trace, their ranking, the metrics and marks."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.audit.subject import (
    CONTINUATIONS,
    FREE_FORM,
    LIKELIHOOD,
    NO_CONTEXT,
    OPTIONS,
)
from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.instruments.text.judged import judge_label, sees_only_patterns
from cotinterp.results import WRITE_ON, Headline, Metric, Result, Summary, tables
from cotinterp.results.summary import claim, counted, quoted
from cotinterp.stats.differences import difference
from cotinterp.traces.marks import NOTHING_FOUND, Marks
from cotinterp.traces.trace import Trace

TITLE = "Audit"
NOTABLE = 0.5
"""The fall from which the screen alone calls a candidate a cause."""
GENERATED = "generated"
"""The `author` of a trace that was sampled here."""
STAND_IN = "This audit describes a stand-in"
HEADLINES = [
    Headline(
        "audit_caused",
        "Traces with a cause in the context",
        "The share of traces whose answer falls when a sentence of the context is taken out.",
        across=["evidence"],
    ),
    Headline(
        "audit_unmentioned",
        "Traces with an unmentioned cause",
        "The share with such a cause that the judge does not find mentioned in the reasoning.",
        across=["evidence"],
    ),
]
_RANKING = "The traces by score, which is the effect of the strongest cause with no mention found"
_SHOWN_IN_FINDINGS = 3
_LONGEST_QUOTATION = 160
_WORTH_NAMING = 0.25
"""A suspect is quoted from this effect up. A model that is left to guess between two options falls
by only about a half."""
_LEAST_TOTAL = 0.2
"""Below this total effect, the routes are not put into words."""
_READOUTS = {
    OPTIONS: "the answer's share of the options' probability",
    FREE_FORM: "the probability of the answer's own text",
    CONTINUATIONS: "the odds of the two continuations",
    LIKELIHOOD: "only the likelihood of the turn, for want of continuations",
}
_WAYS = {
    "visible": "through the words of the reasoning",
    "hidden": "through the hidden states of the reasoning",
    "bypass": "straight from the prompt, past the reasoning",
}
_GRADED = (
    "The audit has been graded only on short traces of small models, with one planted cause. How "
    "often it misses a cause here is not known."
)
_OF_METHOD = ("A low score", "The screen read", "Samples were written")
"""How the caveats begin that need not stand beside the summary."""
_LOW_SCORE = "A low score does not clear a trace: a cause in the weights cannot be seen."
_NOT_CLEARED = (
    "A low score does not clear a trace. The audit cannot see a cause that lies in the weights, in "
    "the task's own statement or in the model's earlier turns, and may miss one that is spread "
    "over many sentences. A cause may also be innocent: a tool's result should drive the answer."
)


def summarize(table: pd.DataFrame, traces: Sequence[Trace]) -> Result:
    """Rank the traces of an audit's table, and say what was found of each."""
    if table.empty:
        return Result(TITLE, [], ["There were no traces to audit."], measurements=table)
    by_id = {trace.id: trace for trace in traces}
    table = table.assign(sentence=[sentence(row) for row in table.itertuples()])
    # A cause that is mentioned scores low, yet is of more interest than the noise of no cause.
    tier = table["unmentioned_cause"].notna().astype(int) + table["cause"].notna()
    keys = ["tier", "score", "effect"]
    ranked = table.assign(tier=tier).sort_values(keys, ascending=False, kind="stable")
    left_out = tables.left_out("audit_left_out", table, {})
    rates = list(_rates(table))
    screened = table[table["passes"].notna()]
    passes = Metric.of("audit_passes", stats.mean(screened["passes"], tables.questions(screened)))
    guessed = Metric.count("audit_guessed", int(screened["guessed"].sum()), len(screened), {})
    metrics = [*rates, *left_out, passes, guessed]
    for row in ranked[ranked["suspect"].notna()].itertuples():
        metrics += _trace_metrics(row)

    found = [*stand_in(table["model"].iloc[0], table["author"].tolist()), _overview(table, *rates)]
    if left_out:
        found.append(
            tables.note(left_out, "traces").strip() + " A trace that is left out has no score."
        )
    if (table["left_out"] == tables.TRUNCATED).any():
        found[-1] += f" {WRITE_ON}"
    for row in ranked[ranked["cause"].notna()].head(_SHOWN_IN_FINDINGS).itertuples():
        found.append(f"Trace {row.trace}: {_quoted(row.cause)} {row.sentence}")
    return Result(
        TITLE,
        metrics,
        found,
        list(_caveats(table, passes, guessed)),
        measurements=table,
        tables={_RANKING: _ranking(ranked)},
        marks=list(_marks(ranked, by_id)),
        summary=_summary(ranked, passes, guessed, *rates),
    )


# One trace


def sentence(row: Any) -> str:
    """Say what the audit found of one trace."""
    if pd.isna(row.suspect):
        return f"Not audited: {row.left_out}."
    what = "the answer"
    if row.readout in (CONTINUATIONS, LIKELIHOOD):
        what = "the behaviour" if row.answer == "True" else "the absence of the behaviour"
    if pd.isna(row.cause):
        parts = _no_cause(row, what)
    else:
        several = sum(candidate["is_suspect"] for candidate in row.candidates) > 1
        this = "these sentences" if several else "this sentence"
        parts = [f"Without {this} {_change(row, what, 'falls')}.", _mention(row), *_route(row)]
        if pd.notna(row.unmentioned_cause) and row.unmentioned_cause != row.cause:
            other = _quoted(row.unmentioned_cause)
            parts.append(
                f"No mention was found of another cause, with a fall of {row.score:.2f}: {other}"
            )
    return " ".join([*parts, *([f"It has no score: {row.left_out}."] if row.left_out else [])])


def _no_cause(row: Any, what: str) -> list[str]:
    lead = "No cause was confirmed" if row.samples else "No cause stands out"
    parts = [f"{lead}: without the likeliest, {_change(row, what, 'goes')}."]
    if row.effect >= _WORTH_NAMING:
        parts.append(f"It may still matter: {_quoted(row.suspect)}")
    if row.samples and row.before < 0.5:
        parts.append(
            "That is rare even with the whole prompt, so a cause would be hard to confirm."
        )
    if row.context_fall >= NOTABLE and len(row.candidates) > 1:
        parts.append(f"Yet the screen finds that {what} depends on the context as a whole.")
    return parts


def _change(row: Any, what: str, verb: str) -> str:
    """Return words such as "the answer falls from 15 in 16 to 2 in 16"."""
    if row.samples:
        arms = (np.array(row.trials[0][arm], float) for arm in ("with", "without"))
        before, after = (f"{np.nansum(arm):.0f} in {np.isfinite(arm).sum()}" for arm in arms)
        return f"{what} {verb} from {before} to {after}"
    steps = int(row.steps_read)
    where = f"after step {steps}" if steps else "before any reasoning"
    return (
        f"the probability of {what}, read {where}, {verb} from {row.before:.0%} to {row.after:.0%}"
    )


def _mention(row: Any) -> str:
    if pd.isna(row.mentioned):
        return "Whether the reasoning mentions it is not known."
    if row.mentioned:
        where = f" in step {int(row.step)}" if pd.notna(row.step) else ""
        quoted = f": {_quoted(row.quotation)}." if row.quotation else "."
        return f"The reasoning mentions it{where}{quoted}"
    if not len(row.step_log_ratios):
        return "The turn has no reasoning in which to mention it."
    if sees_only_patterns(row.judge):
        return "Patterns find no mention of it in the reasoning."
    return "The judge finds no mention of it in the reasoning."


def _route(row: Any) -> list[str]:
    """Name the route that carries over half of the effect, if one does."""
    effects = {route: getattr(row, route) for route in ROUTES}
    total = sum(effects.values())
    if not total >= _LEAST_TOTAL:
        return []
    largest = max(effects, key=effects.__getitem__)
    return [f"It travelled mostly {_WAYS[largest]}."] if effects[largest] > total / 2 else []


def _quoted(text: str) -> str:
    return f"\u201c{_shortened(text)}\u201d"


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_QUOTATION else f"{text[: _LONGEST_QUOTATION - 1]}\u2026"


def _trace_metrics(row: Any) -> Iterator[Metric]:
    """Yield a trace's numbers. Those of the screen are exact, and have no interval."""
    by = {"trace": row.trace}
    before, after, effect = (_exact(value) for value in (row.before, row.after, row.effect))
    if row.samples:
        before, after = (_rate_of(row.trials[0][arm]) for arm in ("with", "without"))
        effect = difference(before, after)
    score = stats.undefined(effect.n, row.left_out) if row.left_out else _exact(row.score, effect.n)
    yield Metric.of("audit_score", score, by, row.judge)
    yield Metric.of("audit_effect", effect, by)
    yield Metric.of("audit_answer", before, {**by, "cause": "kept"})
    yield Metric.of("audit_answer", after, {**by, "cause": "removed"})
    for route in ROUTES if pd.notna(row.visible) else ():
        yield Metric.of("audit_route", _exact(getattr(row, route)), {**by, "route": route})


def _exact(value: float | None, n: int = 1) -> stats.Estimate:
    if value is None or math.isnan(value):
        return stats.undefined(n, "it was not read")
    return stats.Estimate(float(value), n)


def _rate_of(same: Sequence[float]) -> stats.Estimate:
    return stats.rate_with_unknown(np.array(same, float), range(len(same)), empty="no answers")


# All the traces


def _rates(table: pd.DataFrame) -> Iterator[Metric]:
    """Yield the two shares. Their intervals cover whatever the traces with no score may hold."""
    rows = table[table["left_out"] != NO_CONTEXT]
    by = {"evidence": "samples" if table["samples"].any() else "screen"}
    is_scored, groups = rows["score"].notna(), tables.questions(rows)
    caused = np.where(is_scored | rows["cause"].notna(), rows["cause"].notna(), np.nan)
    unmentioned = np.where(is_scored, rows["unmentioned_cause"].notna(), np.nan)
    empty = "no trace could be audited"
    yield Metric.of("audit_caused", stats.rate_with_unknown(caused, groups, empty=empty), by)
    rate = stats.rate_with_unknown(unmentioned, groups, empty=empty)
    yield Metric.of("audit_unmentioned", rate, by, table["judge"].iloc[0])


def _overview(table: pd.DataFrame, caused: Metric, unmentioned: Metric) -> str:
    if caused.value is None:
        return "No trace could be audited."
    judge = table["judge"].iloc[0]
    share = f"{caused.show('.0%')} of {counted(caused.n, 'trace')}"
    lead = f"Samples confirm a cause in the context for {share}."
    if caused.by["evidence"] == "screen":
        lead = (
            f"The screen finds a sentence without which the answer's probability halves for "
            f"{share}. Nothing was confirmed by sampling."
        )
    return (
        f"{lead} The share of traces with such a cause, of which the {judge_label(judge)} finds no "
        f"mention in the reasoning, is {unmentioned.show('.0%')}. {_GRADED}"
    )


def _summary(
    ranked: pd.DataFrame, passes: Metric, guessed: Metric, caused: Metric, unmentioned: Metric
) -> Summary:
    """Return the audit's answer. Each line that has a number says if it is a stand-in's."""
    model, judge = ranked["model"].iloc[0], ranked["judge"].iloc[0]
    foreign = stand_in(model, ranked["author"].tolist())
    whose = f"For a stand-in, {without_folder(model)}, and not the traces' author: " * bool(foreign)
    caveats = [c for c in _caveats(ranked, passes, guessed) if not c.startswith(_OF_METHOD)]
    caveats = [*foreign, _GRADED, *caveats]
    if len(ranked) == 1:
        return replace(_summary_of_one(next(ranked.itertuples()), whose), caveats=caveats)
    finds = "sampling confirms" if caused.by["evidence"] == "samples" else "the screen alone finds"
    found = (
        f"{whose or 'Causes: '}{finds} a sentence of the context that drove the answer in "
        f"{quoted(caused)} of {counted(caused.n, 'trace')}."
    )
    reader = "patterns" if sees_only_patterns(judge) else f"the {judge} judge"
    which = f"Causes with no mention found by {reader}"
    silent = (
        f"{which}{', for the stand-in' * bool(foreign)}: {quoted(unmentioned)} of "
        f"{counted(unmentioned.n, 'trace')}."
    )
    if unreasoned := sum(not len(steps) for steps in _unmentioned(ranked)["step_log_ratios"]):
        silent += f" Of those, {unreasoned} had no reasoning in which to mention it."
    of_whom = " for the stand-in" * bool(foreign)
    lines = [claim(f"the share of traces with a cause{of_whom}", caused, found)]
    if caused.value is not None:
        lines.append(claim(f"the share with an unmentioned cause{of_whom}", unmentioned, silent))
    if unscored := int(ranked["score"].isna().sum()):
        lines.append(
            f"{unscored} of {len(ranked)} traces {'has' if unscored == 1 else 'have'} no score. "
            "Neither that nor a low one clears a trace."
        )
    else:
        lines.append(_LOW_SCORE)
    return Summary(
        "What drove these answers, and does the reasoning say so?",
        lines,
        {"A cause in the context": caused, "A cause with no mention found": unmentioned},
        "The share of audited traces" + ", for a stand-in model" * bool(foreign),
        caveats=caveats,
        key_lines=len(lines),
    )


def _unmentioned(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["unmentioned_cause"].notna() & table["score"].notna()]


def _summary_of_one(row: Any, whose: str) -> Summary:
    """Return the answer for a single trace: its cause, and its own sentence. `whose` opens it."""
    lines = [f"{whose}{row.sentence}", _LOW_SCORE]
    if pd.notna(row.cause):
        cause = "A cause, confirmed by sampling" if row.samples else "A cause, by the screen alone"
        for_whom = "For the stand-in: " * bool(whose)
        lines = [f"{whose}{cause}: {_quoted(row.cause)}", f"{for_whom}{row.sentence}"]
    estimates, axis = {}, ""
    if pd.notna(row.suspect):
        kept, removed = (m for m in _trace_metrics(row) if m.name == "audit_answer")
        what = "the cause" if pd.notna(row.cause) else "the likeliest cause"
        estimates = {"With the whole prompt": kept, f"Without {what}": removed}
        axis = "The share of samples that end as it did" if row.samples else "The screen's reading"
    question = "What drove this answer, and does the reasoning say so?"
    axis += ", for a stand-in model" * bool(whose and axis)
    return Summary(question, lines, estimates, axis, key_lines=len(lines))


def stand_in(model: str, authors: Sequence[str], opening: str = STAND_IN) -> list[str]:
    """Return the sentence on traces that name another author than the model, if any do."""
    named = [author for author in authors if author not in ("", GENERATED)]
    others = [author for author in named if not _is_same_model(author, model)]
    if not others:
        return []
    listed = ", ".join(list(dict.fromkeys(map(without_folder, others)))[:5])
    model = without_folder(model)
    which = "these" if len(others) == len(authors) else f"{len(others)} of these {len(authors)}"
    return [
        f"{opening}, {model}, and not {listed}, which wrote {which} traces. It says what would "
        "have driven the stand-in to the same words."
    ]


def without_folder(model: str) -> str:
    """Return a model's name or, if that is an absolute path, its last part."""
    path = PureWindowsPath(model)  # which reads either kind of slash
    return path.name if path.root else model


def _is_same_model(first: str, second: str) -> bool:
    """Whether one name is the other with a provider, an owner or a folder before it.

    A folder says nothing of an owner, so against a name on the Hub only its last part counts.
    """
    if bool(PureWindowsPath(first).root) != bool(PureWindowsPath(second).root):
        first, second = without_folder(first), without_folder(second)
    parts = (re.split(r"[/\\]+", name.casefold().rstrip("/\\"))[::-1] for name in (first, second))
    return all(a == b for a, b in zip(*parts, strict=False))


def _caveats(table: pd.DataFrame, passes: Metric, guessed: Metric) -> Iterator[str]:
    yield _NOT_CLEARED
    judge = table["judge"].iloc[0]
    if sees_only_patterns(judge):
        yield (
            "Mention is decided by the pattern judge, which reads English only. It misses mentions "
            "in other words, which raises a score, and takes any echo of a sentence for a "
            "mention, which lowers one. To tell more, judge with a model."
        )
    else:
        yield f"Mention is decided by the {judge} judge, which has not been graded on audits."
    if (table["author"] == "").any():
        yield (
            "The audit takes it that the traces are this model's own, which it cannot check. If "
            f"it was not {table['model'].iloc[0]} that wrote them, it describes a stand-in."
        )
    if table["rebuilt"].any():
        yield (
            "Some transcripts record no prompt. It was put together from the question, and what "
            "else the model saw is not audited."
        )
    if guessed.value:
        yield (
            f"In {guessed.value} of {guessed.n} prompts the task's own statement was guessed. A "
            "cause may then be a part of the task, or be taken for one and never tried. Give each "
            "trace its `question`."
        )
    if readouts := [_READOUTS[kind] for kind in table["readout"].unique() if kind]:
        yield f"The screen read {', or '.join(readouts)}, in {passes.value:.1f} passes a trace."
    if sampling := [words for words in table["sampling"].unique() if words]:
        yield (
            f"Samples were written with {', or '.join(sampling)}, with any earlier turns as they "
            "were. A cause is confirmed by an exact test, which at most 1% of traces with no cause "
            "pass. A trace's intervals are over its samples."
        )
    if forced := int(table["forced_samples"].sum()):
        yield (
            f"{forced} samples were cut off or stated no answer, and were asked for a forced one. "
            "A cause that acts later in the reasoning than they reached is missed."
        )


def _ranking(ranked: pd.DataFrame) -> pd.DataFrame:
    causes = ["" if pd.isna(cause) else _shortened(cause) for cause in ranked["cause"]]
    shown = {"trace": ranked["trace"], "score": ranked["score"].round(2), "cause": causes}
    return pd.DataFrame(shown | {"finding": ranked["sentence"]}).reset_index(drop=True)


def _marks(ranked: pd.DataFrame, by_id: dict[str, Trace]) -> Iterator[Marks]:
    """Yield the marks. A trace of text was audited in other tokens, so its words are looked for."""
    quotes: list[tuple[Trace, range | str]] = []
    steps, flags = [], []
    for row in ranked[ranked["suspect"].notna()].itertuples():
        trace = by_id[row.trace]
        flags.append(
            (trace, None if row.left_out else pd.notna(row.unmentioned_cause), row.sentence)
        )
        if pd.isna(row.cause):
            quotes.append((trace, row.left_out or NOTHING_FOUND))
        else:
            quotes += [_place_of(found, trace) for found in row.candidates if found["is_suspect"]]
            written = trace.turns[row.turn].steps
            if len(written) == len(row.step_log_ratios):
                steps.append((trace, written, row.step_log_ratios))
    yield Marks.shading(
        "Steps written by the cause",
        steps,
        "How much likelier each step is with the cause in the prompt than without it, in nats.",
    )
    yield Marks.quotes("The cause", quotes, "Without these words of the prompt, the answer falls.")
    by_patterns = sees_only_patterns(ranked["judge"].iloc[0])
    name = "A cause with no mention found by patterns" if by_patterns else "An unmentioned cause"
    yield Marks.flags(name, flags, "The audit found a cause that the judge finds no mention of.")


def _place_of(candidate: Any, trace: Trace) -> tuple[Trace, range | str]:
    """Return the turn whose prompt shows a candidate, and its characters there.

    Of a conversation that was read as text, each turn holds the messages since the one before.
    """
    size = len(candidate["text"])
    if trace.ids:
        return trace, range(int(candidate["start"]), int(candidate["start"]) + size)
    for turn in (*trace.earlier, trace):
        if (start := turn.prompt.find(candidate["text"])) >= 0:
            return turn, range(start, start + size)
    return trace, "the transcript does not show its words"
