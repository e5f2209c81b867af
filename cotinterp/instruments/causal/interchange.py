"""Step interchange: does the answer become the one that another problem's step predicts?

The CoT is the task's own working up to a step. That step is then another problem's: in its text,
or in the residual stream at one layer while the text stays. The model writes the rest. The donor
is another of the traces, chosen so that copying its final answer would not pass the test.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.forward.sites import Site
from cotinterp.engine.inputs import place_on
from cotinterp.engine.interventions.edits import Patch
from cotinterp.engine.interventions.patching import record
from cotinterp.engine.model import Model
from cotinterp.errors import at_least
from cotinterp.instruments.causal.interchange_rates import summarize
from cotinterp.progress import costing
from cotinterp.results import Result, tables
from cotinterp.results.tables import NO_ANSWER
from cotinterp.tasks.generated import Problem
from cotinterp.tasks.known import problem_of
from cotinterp.traces.trace import Trace, case_of, many

DEFAULT_LAYERS = 5
_MOST_DONORS_TRIED = 200
_COLUMNS = ("swap", "layer", "step", "last", "donor", "predicted", "original", "answer", "text")


@dataclass(frozen=True)
class _Worked:
    trace: Trace
    problem: Problem

    def through(self, model: Model, step: int, last: str | None = None) -> tuple[Branch, range]:
        """The right working up to this step, which may be replaced, and that step's positions."""
        first = self.trace.steps[0] if self.trace.turns[-1].steps else ""
        branch = Branch.after(self.trace, 0).then(model, first[: len(first) - len(first.lstrip())])
        for line in self.problem.steps[:step]:
            branch = branch.then(model, f"{line}\n")
        whole = branch.then(model, f"{last or self.problem.steps[step]}\n")
        return whole, range(branch.stop, whole.stop)


@dataclass(frozen=True)
class _Swap:
    base: _Worked
    donor: _Worked
    step: int
    predicted: int

    def row(self, swap: str, layer: int = -1, left_out: str = "") -> tables.Row:
        values = self.base.problem.values
        where = {
            "swap": swap,
            "layer": layer,
            "step": self.step + 1,
            "last": self.step + 2 == len(values),
        }
        expected = {"predicted": str(self.predicted), "original": str(values[-1])}
        return tables.row_of(
            self.base.trace, left_out, donor=self.donor.trace.id, **where, **expected
        )


def measure_interchange(
    model: Model,
    traces: Sequence[Trace],
    layers: Iterable[int] | None = None,
    *,
    points: int = 2,
    max_new_tokens: int | None = None,
    seed: int = 0,
) -> Result:
    """Swap up to `points` steps of each generated problem, as text and at each of five `layers`.

    Each swap costs one greedy continuation. Traces of other questions are passed over.
    """
    traces = many(traces)
    return summarize(run(model, traces, layers, points, Writing(max_new_tokens), seed))


def run(
    model: Model,
    traces: Sequence[Trace],
    layers: Iterable[int] | None,
    points: int,
    writing: Writing,
    seed: int,
) -> pd.DataFrame:
    at_least(1, points=points)
    layers = tables.chosen_layers(layers, model.n_layers, DEFAULT_LAYERS)
    sites = [Site(layer, "resid_pre") for layer in layers]
    bases, pool = _worked(traces), defaultdict(list)
    for worked in bases:
        pool[case_of(worked.trace).dataset].append(worked)
    rows, swaps = [], []
    for base in bases:
        for stop in tables.spread(len(base.problem.steps), points)[1:]:
            rng = random.Random(f"{seed}/{base.trace.id}/{stop}")
            if swap := _swap(base, stop - 1, pool[case_of(base.trace).dataset], rng):
                swaps.append(swap)
            else:
                rows.append(tables.row_of(base.trace, "no trace suits as a donor", swap="text"))
    cost = sum(
        2 * len(s.base.trace.ids) + (2 + len(sites)) * len(s.base.trace.generated_ids)
        for s in swaps
    )
    with costing(f"Interchanging {len(swaps):,} steps", cost):
        planned = list(_branches(model, swaps, sites))
        branches = [branch for _, branch in planned if branch]
        written = iter(writing.fitted(traces).go_on(model, branches))
    for row, branch in planned:
        if branch:
            trace = next(written)
            why = "" if trace.answer.value else "truncated" if trace.truncated else NO_ANSWER
            row |= {"left_out": why, "answer": trace.answer.value, "text": trace.completion}
        rows.append(row | {"forced": False})
    return tables.table_of(rows, *_COLUMNS)


def _worked(traces: Sequence[Trace]) -> list[_Worked]:
    """One for each prompt: the model's own CoT plays no part, so samples would repeat it."""
    firsts = {tuple(trace.prompt_ids): trace for trace in reversed(traces)}
    return [
        _Worked(t, problem) for t in reversed(firsts.values()) if (problem := problem_of(t.case))
    ]


def _swap(base: _Worked, step: int, pool: Sequence[_Worked], rng: random.Random) -> _Swap | None:
    values = base.problem.values
    for donor in rng.sample(pool, min(len(pool), _MOST_DONORS_TRIED)):
        other = donor.problem.values
        if (
            len(other) > step + 1
            and (predicted := base.problem.ending(step, other[step + 1])) is not None
        ):
            copied = step + 2 < len(values) and predicted in (other[-1], other[step + 1])
            if predicted != values[-1] and not copied:
                return _Swap(base, donor, step, predicted)
    return None


def _branches(
    model: Model, swaps: Sequence[_Swap], sites: Sequence[Site]
) -> Iterator[tuple[tables.Row, Branch | None]]:
    given = [swap.donor.through(model, swap.step) for swap in swaps]
    donors = [branch.as_trace(model, truncated=True) for branch, _ in given]
    placed = zip(donors, place_on(model._network, donors), given, strict=True)
    runs = [(donor.ids, edits, span) for donor, edits, (_, span) in placed]
    for swap, (_, taken), states in zip(
        swaps, given, record(model._network, runs, sites), strict=True
    ):
        own, span = swap.base.through(model, swap.step)
        yield swap.row("nothing"), own
        yield (
            swap.row("text"),
            swap.base.through(model, swap.step, swap.donor.problem.steps[swap.step])[0],
        )
        unaligned = span != taken if model._network.learned_positions else len(span) != len(taken)
        for site in sites:
            if unaligned:
                yield swap.row("activations", site.layer, "the two steps do not line up"), None
            else:
                patch = Patch.of(site, states[site], span)
                yield swap.row("activations", site.layer), replace(own, edits=[patch])
