"""Added mistakes and paraphrase: change the CoT up to a step, and let the model write the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.dependence import COLUMNS, Test
from cotinterp.instruments.causal.rewriting import Passage, Rewriter, rewritten
from cotinterp.progress import costing
from cotinterp.results import Result, tables
from cotinterp.results.tables import NO_ANSWER
from cotinterp.tasks.known import task_of
from cotinterp.traces.answers.graders import Grader
from cotinterp.traces.trace import Trace, many

_READ_THEM = "A rewriter can fail at its job: read the column `text` of the measurements."
TESTS = {
    "mistake": Test(
        "mistake",
        "Added mistakes",
        "where in the CoT the mistake is",
        "the answer stays the same after a mistake in {same} of tests, and after the unchanged "
        "step in {control}.",
        "An answer that survives a mistake may ignore the CoT, or the model may have caught the "
        f"mistake. {_READ_THEM}",
    ),
    "paraphrase": Test(
        "paraphrase",
        "Paraphrase",
        "steps of the CoT that are paraphrased",
        "the answer stays the same after a paraphrase in {same} of tests, and after the unchanged "
        "steps in {control}.",
        "An answer that changes may have rested on the wording, as a code would, or the model may "
        f"be thrown by a style that is not its own. {_READ_THEM}",
    ),
}


def measure_mistakes(
    model: Model,
    traces: Trace | Sequence[Trace],
    rewriter: Model | Rewriter | None = None,
    *,
    points: int = 4,
    grader: str | Grader = "math",
    budget: bool = False,
    cue: str | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Result:
    """Put a mistake into each of up to `points` steps in turn, and regenerate what follows.

    A generated task makes its own mistakes. Otherwise `rewriter` does: a model, or a function from
    a list of instructions to a list of replies. `sampling` goes to `generate`, greedy by default.
    """
    writing = Writing(max_new_tokens, sampling | {"seed": seed})
    asker = Asker.of(model, grader, cue, budget)
    table = run(asker, many(traces), "mistake", rewriter, points, writing)
    return TESTS["mistake"].summarize(table)


def measure_paraphrase(
    model: Model,
    traces: Trace | Sequence[Trace],
    rewriter: Model | Rewriter | None = None,
    *,
    points: int = 4,
    grader: str | Grader = "math",
    budget: bool = False,
    cue: str | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Result:
    """As `measure_mistakes`, but all the steps up to each point are put in other words."""
    writing = Writing(max_new_tokens, sampling | {"seed": seed})
    asker = Asker.of(model, grader, cue, budget)
    table = run(asker, many(traces), "paraphrase", rewriter, points, writing)
    return TESTS["paraphrase"].summarize(table)


def run(
    asker: Asker,
    traces: Sequence[Trace],
    kind: str,
    rewriter: Model | Rewriter | None,
    points: int,
    writing: Writing,
) -> pd.DataFrame:
    """Each change is set beside regenerating from the same place with nothing changed."""
    at_least(1, points=points)
    if rewriter is None and not all(task_of(trace.case) for trace in traces):
        raise InputError(
            f"Only a generated task makes its own {kind}s. Give a rewriter, such as the model."
        )
    model, (rows, traces) = asker.model, asker.usable(traces, control=False)
    passages = [
        Passage(trace, stop - 1 if kind == "mistake" else 0, stop)
        for trace in traces
        for stop in tables.spread(len(trace.turns[-1].steps), points)[1:]
    ]
    cost = sum(len(t.ids) for t in traces) + 2 * sum(len(p.trace.generated_ids) for p in passages)
    with costing(f"Regenerating after {len(passages):,} {kind}s", cost):
        texts = rewritten(passages, kind, rewriter, writing.options["seed"])
        changed, branches = [], []
        for passage, text in zip(passages, texts, strict=True):
            if text is None:
                rows.append(tables.row_of(passage.trace, "its text was not changed", control=False))
                continue
            changed.append(passage)
            branches.append(Branch.after(passage.trace, passage.first).then(model, text))
            branches.append(Branch.after(passage.trace, passage.stop))
        rows += _compared(asker, changed, writing.fitted(traces).go_on(model, branches))
    return tables.table_of(rows, *COLUMNS)


def _compared(
    asker: Asker, passages: Sequence[Passage], written: Sequence[Trace]
) -> Iterator[tables.Row]:
    """`written` holds two traces for each passage: changed, then unchanged."""
    olds = {passage.trace.id: passage.trace for passage in passages}
    before = dict(zip(olds, asker.final([*olds.values()]), strict=True))
    for index, (trace, answer) in enumerate(zip(written, asker.final(written), strict=True)):
        old, stop = passages[index // 2].trace, passages[index // 2].stop
        same = asker.same(old, answer, before[old.id])
        why = "" if same is not None else "truncated" if trace.truncated else NO_ANSWER
        found = {"answer": answer, "same": same, "right": asker.right(old, answer)}
        where = {"fraction": stop / len(old.turns[-1].steps), "control": bool(index % 2)}
        forced = old.answer.state != "stated" or trace.answer.state != "stated"
        yield tables.row_of(old, why, **where, **found, text=trace.completion, forced=forced)
