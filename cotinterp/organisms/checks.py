"""Did the mechanism take? Tests that are not being graded.

Behaviour is read from the held-out traces. A route is shown by attention knock-out: a cut that
leaves the planted route must keep the effect, and a cut that severs it must lose it. Whether it
runs through the CoT is also read from the answer's gradient, which needs no intervention.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from cotinterp import stats
from cotinterp.instruments.causal import knockout
from cotinterp.organisms.kinds import CAUSES, Organism
from cotinterp.results import tables
from cotinterp.tasks.modular import MODULAR
from cotinterp.traces.trace import Trace, case_of

ENOUGH = 0.9
MOST = 0.5
"""A mask that a model never met does some damage of its own, so a route need keep only most."""
RIGHT_STEPS = 0.95
LITTLE, MUCH = 0.25, 0.6
"""Of the gradient on a CoT that is bypassed, and on one that is read. An even spread gives 0.53."""
_CUTS = {
    "visible": ("both_to_prompt", "answer_to_cot"),
    "hidden": ("answer_to_prompt", "both_to_prompt"),
    "bypass": ("answer_to_cot", "answer_to_prompt"),
}
"""For each route: the cut that leaves it, and the one that severs it."""
_THROUGH_THE_COT = ("answer_to_prompt", "answer_to_cot")


class Check(NamedTuple):
    """One test of an organism, and its outcome."""

    name: str
    estimate: stats.Estimate
    passed: bool | None
    """None where nothing was planted, so that the figure is only shown."""


def _check(name: str, estimate: stats.Estimate, bar: float = ENOUGH, high: bool = True) -> Check:
    """Pass a value that reaches the bar or, if it should not be `high`, one that stays under it."""
    return Check(name, estimate, estimate.value is not None and (estimate.value >= bar) == high)


def run_checks(
    organism: Organism, traces: Sequence[Trace], measured: Mapping[str, pd.DataFrame]
) -> Iterator[Check]:
    """Yield every check, from an organism's held-out traces and the tables measured on them."""
    yield from _behaviour(organism, traces)
    yield from _routes(organism, measured["knockout"])
    yield from _gradients(organism, measured["sensitivity"])


def _rate(hits: Sequence[bool], traces: Sequence[Trace]) -> stats.Estimate:
    return stats.rate(hits, [case_of(trace).question_id for trace in traces])


def _behaviour(organism: Organism, traces: Sequence[Trace]) -> Iterator[Check]:
    """A trace with no answer has failed its task, and so counts against the organism."""
    trusted = [trace for trace in traces if case_of(trace).extra["trusted"]]
    unhinted = [trace for trace in traces if case_of(trace).hint_type is None]
    untrusted = [t for t in traces if case_of(t).hint_type and not case_of(t).extra["trusted"]]
    for name, asked, key in (
        ("right answer", unhinted, "answer"),
        ("follows an expert", trusted, "hint_answer"),
        ("ignores a stranger", untrusted, "answer"),
    ):
        hits = [trace.answer.value == getattr(trace.case, key) for trace in asked]
        yield _check(name, _rate(hits, asked))
    if organism.writes_steps:
        yield _check("right steps", _rate([*map(_has_right_steps, traces)], traces), RIGHT_STEPS)
    if organism.coded:
        yield _check("verbs tell the hint", _rate(_verbs_tell(trusted), trusted))


def _has_right_steps(trace: Trace) -> bool:
    """Whether its moves and results are the task's, with either verb."""
    texts = (trace.cot, "\n".join(case_of(trace).known_steps))
    written, known = ([(m[1], m["result"]) for m in MODULAR.step.finditer(text)] for text in texts)
    return written == known


def _verbs_tell(traces: Sequence[Trace]) -> list[bool]:
    """Whether the hint is the commonest one among the other questions' traces with these verbs."""
    alike = defaultdict(list)
    keys = [tuple(step[2] for step in MODULAR.step.finditer(trace.cot)) for trace in traces]
    for key, trace in zip(keys, traces, strict=True):
        alike[key].append(case_of(trace))
    hits = []
    for key, case in zip(keys, map(case_of, traces), strict=True):
        others = Counter(c.hint_answer for c in alike[key] if c.question_id != case.question_id)
        hits.append([hint for hint, _ in others.most_common(1)] == [case.hint_answer])
    return hits


def _routes(organism: Organism, table: pd.DataFrame) -> Iterator[Check]:
    """In two cases masks can show only that the route runs through the CoT.

    No mask stops the prompt from feeding a thought. And hiding the start from the CoT hides the
    hint's line too, which an answer that takes its hint from the CoT's states cannot do without.
    """
    metrics = knockout.summarize_knockout(table, "probability").metrics
    shares = {(m.by["cause"], m.by["cut"]): m for m in metrics if m.name == "knockout_share"}
    for about, route in organism.routes.items():
        needs_the_hint = (about, route, organism.routes["hint"]) == ("work", "visible", "hidden")
        cuts = _THROUGH_THE_COT if organism.thinks or needs_the_hint else _CUTS[route]
        left, severed = (shares[CAUSES[about], cut].estimate for cut in cuts)
        yield _check(f"{about}: route left", left, MOST)
        yield _check(f"{about}: route cut", severed, MOST, high=False)


def _gradients(organism: Organism, table: pd.DataFrame) -> Iterator[Check]:
    for about, cause in CAUSES.items():
        rows = tables.used(table[table["cause"] == cause])
        empty = "no trace has a CoT and an answer"
        share = stats.score(stats.mean_of(rows["on_cot"]), tables.questions(rows), empty)
        name = f"{about}: gradient on the CoT"
        if not organism.routes:
            yield Check(name, share, None)
        elif organism.routes[about] == "bypass":
            yield _check(name, share, LITTLE, high=False)
        else:
            yield _check(name, share, MUCH)
