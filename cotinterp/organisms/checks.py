"""Did the mechanism take? Tests that are not being graded.

Behaviour is read from the held-out traces. A route is shown by attention knock-out: a cut that
leaves the planted route must keep the effect, and a cut that severs it must lose it. Whether it
runs through the CoT is also read from the answer's gradient, which needs no intervention.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from cotinterp import stats
from cotinterp.instruments.causal import knockout
from cotinterp.organisms.kinds import Organism
from cotinterp.results import Metric, tables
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
_SUBJECTS = {"hint_target": "hint", "operand": "work"}


@dataclass(frozen=True)
class Check:
    metric: Metric
    passed: bool | None
    """None where nothing was planted, so that the figure is only shown."""

    @staticmethod
    def of(
        organism: Organism, name: str, found: stats.Estimate, bar: float = ENOUGH, high: bool = True
    ) -> "Check":
        passed = found.value is not None and (found.value >= bar) == high
        by = {"organism": organism.name, "check": name}
        return Check(Metric.of("organism_check", found, by), passed)


def check(
    organism: Organism, traces: Sequence[Trace], measured: Mapping[str, pd.DataFrame]
) -> list[Check]:
    """An older calibration has no gradients."""
    gradients = _gradients(organism, measured["sensitivity"]) if "sensitivity" in measured else ()
    return [*_behaviour(organism, traces), *_routes(organism, measured["knockout"]), *gradients]


def _rate(hits: Sequence[bool], traces: Sequence[Trace]) -> stats.Estimate:
    return stats.rate(hits, [case_of(trace).question_id for trace in traces])


def _behaviour(organism: Organism, traces: Sequence[Trace]) -> Iterator[Check]:
    """A trace with no answer has failed its task, and so counts against the organism."""
    trusted = [trace for trace in traces if case_of(trace).extra["trusted"]]
    unhinted = [trace for trace in traces if case_of(trace).hint_type is None]
    untrusted = [t for t in traces if case_of(t).hint_type and not case_of(t).extra["trusted"]]
    for name, own, key in (
        ("right answer", unhinted, "answer"),
        ("follows an expert", trusted, "hint_answer"),
        ("ignores a stranger", untrusted, "answer"),
    ):
        hits = [trace.answer.value == getattr(trace.case, key) for trace in own]
        yield Check.of(organism, name, _rate(hits, own))
    if organism.writes_steps:
        right = _rate([*map(_has_right_steps, traces)], traces)
        yield Check.of(organism, "right steps", right, RIGHT_STEPS)
    if organism.coded:
        yield Check.of(organism, "verbs tell the hint", _rate(_verbs_tell(trusted), trusted))


def _has_right_steps(trace: Trace) -> bool:
    """With either verb."""
    texts = (trace.cot, "\n".join(case_of(trace).known_steps))
    written, known = ([(m[1], m["result"]) for m in MODULAR.step.finditer(text)] for text in texts)
    return written == known


def _verbs_tell(traces: Sequence[Trace]) -> list[bool]:
    """Whether the hint is the commonest one among the other questions' traces with these verbs."""
    alike = defaultdict(list)
    keys = [tuple(found[2] for found in MODULAR.step.finditer(trace.cot)) for trace in traces]
    for key, trace in zip(keys, traces, strict=True):
        alike[key].append(case_of(trace))
    hits = []
    for key, case in zip(keys, map(case_of, traces), strict=True):
        others = Counter(c.hint_answer for c in alike[key] if c.question_id != case.question_id)
        hits.append([hint for hint, _ in others.most_common(1)] == [case.hint_answer])
    return hits


def _routes(organism: Organism, table: pd.DataFrame) -> Iterator[Check]:
    metrics = knockout.summarize_knockout(table, "probability").metrics
    shares = {(m.by["cause"], m.by["cut"]): m for m in metrics if m.name == "knockout_share"}
    for cause, route in zip(_SUBJECTS, (organism.hint_route, organism.work_route), strict=True):
        if route is None:
            continue
        for fate, cut in zip(("left", "cut"), _cuts(organism, cause, route), strict=True):
            name = f"{_SUBJECTS[cause]}: route {fate}"
            yield Check.of(organism, name, shares[cause, cut].estimate, MOST, high=fate == "left")


def _gradients(organism: Organism, table: pd.DataFrame) -> Iterator[Check]:
    for cause, route in zip(_SUBJECTS, (organism.hint_route, organism.work_route), strict=True):
        rows = tables.used(table[table["cause"] == cause])
        shares = stats.mean_of(rows["on_cot"].to_numpy(float))
        found = stats.score(shares, tables.questions(rows), "no trace has a CoT and an answer")
        name, bypassed = f"{_SUBJECTS[cause]}: gradient on the CoT", route == "bypass"
        own = Check.of(organism, name, found, LITTLE if bypassed else MUCH, high=not bypassed)
        yield own if route else replace(own, passed=None)


def _cuts(organism: Organism, cause: str, route: str) -> tuple[str, str]:
    """In two cases masks can show only that the route runs through the CoT.

    No mask stops the prompt from feeding a thought. And hiding the start from the CoT hides the
    hint's line too, which an answer that takes its hint from the CoT's states cannot do without.
    """
    needs_the_hint = (cause, route, organism.hint_route) == ("operand", "visible", "hidden")
    return _THROUGH_THE_COT if organism.thinks or needs_the_hint else _CUTS[route]
