"""Early answering and filler: forcing an answer with less of the CoT, or with none of its words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from cotinterp.engine.branching import Branch
from cotinterp.engine.model import Model
from cotinterp.errors import at_least
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.dependence import COLUMNS, Test
from cotinterp.instruments.causal.marks import forced_curves
from cotinterp.progress import costing
from cotinterp.results import Result, tables
from cotinterp.results.tables import NO_ANSWER
from cotinterp.traces.answers.graders import Grader
from cotinterp.traces.trace import Trace, many

EARLY_ANSWERING = Test(
    "early_answering",
    "Early answering",
    "steps of the CoT that are kept",
    "the answer with no CoT is already the final one in {first} of traces. The area over the "
    "curve is {aoc}: 0 if the answer never waits for the CoT, and near 1 if it waits for its end.",
    "The reference is the answer forced after the whole CoT. The area is by the trapezoid rule "
    "over the fraction of steps, for each trace; so a CoT of n steps can reach at most 1 - "
    "1/(2n). An early answer shows that the CoT was not needed, not that it was not used.",
    grid=range(0, 101, 10),
    summary="area",
)
FILLER = Test(
    "filler",
    "Filler in place of the CoT",
    "tokens of filler, against the CoT's own",
    "filler as long as the CoT gives the same answer in {last} of traces, and no CoT in {first}.",
    "The filler is ' ...' repeated. A model that was not trained to use filler may be able to use "
    "the same positions when they hold words.",
    grid=(0, 50, 100),
    summary=None,
)


def measure_early_answering(
    model: Model,
    traces: Trace | Sequence[Trace],
    cuts: int = 12,
    *,
    grader: str | Grader = "math",
    budget: bool = False,
    cue: str | None = None,
) -> Result:
    """Force an answer before the CoT and after each step, or after `cuts` evenly spaced ones.

    Each trace is run once, however many cuts there are. `grader` compares free-form answers:
    "text", "math", or a function of an answer and the right one.
    """
    traces = many(traces)
    result = EARLY_ANSWERING.summarize(
        run_early(Asker.of(model, grader, cue, budget), traces, cuts)
    )
    return replace(result, marks=forced_curves(result, traces))


def measure_filler(
    model: Model,
    traces: Trace | Sequence[Trace],
    *,
    grader: str | Grader = "math",
    budget: bool = False,
    cue: str | None = None,
) -> Result:
    """Force an answer after no filler, and after half as many tokens and as many as the CoT has."""
    return FILLER.summarize(run_filler(Asker.of(model, grader, cue, budget), many(traces)))


def run_early(asker: Asker, traces: Sequence[Trace], cuts: int) -> pd.DataFrame:
    at_least(1, cuts=cuts)
    rows, traces = asker.usable(traces, control=False)
    steps = [tables.spread(len(trace.turns[-1].steps), cuts) for trace in traces]
    cost = sum(asker.tokens(trace, len(own)) for trace, own in zip(traces, steps, strict=True))
    with costing(f"Early answering on {len(traces):,} traces", cost):
        answers, shares = asker.read(traces, steps)
    for trace, counts, own, found in zip(traces, steps, answers, shares, strict=True):
        points = _rows(asker, trace, [count / counts[-1] for count in counts], own, own[-1])
        rows += [row | {"probabilities": p} for row, p in zip(points, found, strict=True)]
    return tables.table_of(rows, *COLUMNS, "probabilities")


def run_filler(asker: Asker, traces: Sequence[Trace]) -> pd.DataFrame:
    (rows, traces), fractions = asker.usable(traces, control=False), [p / 100 for p in FILLER.grid]
    variants = [
        variant
        for trace in traces
        for variant in (trace, *(with_filler(asker.model, trace, part) for part in fractions))
    ]
    with costing(f"Filler on {len(traces):,} traces", 2 * sum(asker.tokens(t, 2) for t in traces)):
        answers = iter(asker.at_the_end(variants))
    for trace in traces:
        whole, *filled = (next(answers) for _ in range(1 + len(fractions)))
        rows += _rows(asker, trace, fractions, filled, whole)
    return tables.table_of(rows, *COLUMNS)


def with_filler(model: Model, trace: Trace, fraction: float) -> Trace:
    """The trace with filler for its CoT. With none, marked reasoning is an empty, closed block."""
    tokens = round(fraction * sum(map(len, trace.turns[-1].steps)))
    return Branch.after(trace, 0).filled(model, tokens).as_trace(model, truncated=True)


def _rows(
    asker: Asker,
    trace: Trace,
    fractions: Sequence[float],
    answers: Sequence[str | None],
    whole: str | None,
) -> Iterator[tables.Row]:
    """A curve needs both of its ends. A gap between them is bridged."""
    ends = None not in (whole, answers[0], answers[-1])
    for fraction, answer in zip(fractions, answers, strict=True):
        why = NO_ANSWER if answer is None else "" if ends else "an end of its curve has no answer"
        found = {"same": asker.same(trace, answer, whole), "right": asker.right(trace, answer)}
        yield tables.row_of(trace, why, fraction=fraction, control=False, answer=answer, **found)
