"""Finding the pairs among traces. Nothing here depends on how a pair answered."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cotinterp.engine.interventions.mixed_runs import Crossing, crossing_of, obstacle
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.instruments.causal.routes import target
from cotinterp.results.tables import TRUNCATED, Row, row_of
from cotinterp.traces.commitment import steps_before_commitment
from cotinterp.traces.trace import Trace, case_of, many

PRESENCE = "hint_presence"
NO_PAIRS = "Nothing was measured: no two prompts differed in one cause."


@dataclass(frozen=True)
class Pair:
    cause: str
    traces: Sequence[Trace]
    answers: Sequence[str]
    left_out: str = ""
    earlier: Trace | None = None
    """For every second sample, the one before it of the first prompt: together they are a null."""

    def row(self, left_out: str = "", **values: Any) -> Row:
        shared = {"cause": self.cause, "forced": any(trace.truncated for trace in self.traces)}
        return row_of(self.traces[-1], self.left_out or left_out, **shared | values)

    def crossing(
        self,
        model: Model,
        cue: str | None,
        conclusion: bool = True,
        steps: Sequence[int | None] = (None, None),
        mixed: bool = True,
    ) -> Crossing | str:
        """The pair ready to run, or why it cannot be.

        Each CoT is cut after its number of `steps` and, without `conclusion`, no later than its
        first commitment to an answer. `mixed` runs swap the sides' states.
        """
        if self.left_out:
            return self.left_out
        if not conclusion:
            steps = [
                own if n is None else min(n, own)
                for n, own in zip(steps, self.uncommitted, strict=True)
            ]
        crossing = crossing_of(model, self.traces, self.answers, cue, steps)
        if one_begins_the_other(crossing.answers):
            return "one answer begins the other"
        barred = mixed and obstacle(model, crossing)
        return "unequal prompts on learned positions" if barred else crossing

    @cached_property
    def uncommitted(self) -> list[int]:
        """How many steps of each CoT come before its first commitment to an answer."""
        return [steps_before_commitment(trace) for trace in self.traces]

    def resampled(self, budget: bool) -> "Pair | None":
        if self.earlier is None:
            return None
        return _pair(self.cause, [self.earlier, self.traces[0]], self.answers, budget)


def one_begins_the_other(answers: Sequence[Sequence[int]]) -> bool:
    short, long = sorted(map(list, answers), key=len)
    return long[: len(short)] == short


def find_pairs(traces: Sequence[Trace], budget: bool, presence: bool = False) -> list[Pair]:
    """With `presence`, each wrongly hinted trace is also paired with its unhinted one."""
    traces = many(traces)
    sides: dict[object, dict[int, dict[int, Trace]]] = defaultdict(lambda: defaultdict(dict))
    for trace in traces:
        if (case := case_of(trace)).cause is not None:
            own = sides[case.group, case.cause, case.hint_type][trace.sample]
            if own.setdefault(case.side, trace) is not trace:
                raise InputError(f"Two traces have the id {trace.id}, so pairs are ambiguous.")
    pairs = []
    for samples in sides.values():
        for sample, own in samples.items():
            both = [own[side] for side in sorted(own)]
            cases = [case_of(trace) for trace in both]
            pair = _pair(str(cases[0].cause), both, [target(case) for case in cases], budget)
            earlier = samples.get(sample - 1, {}).get(0) if sample % 2 and len(both) == 2 else None
            pairs.append(replace(pair, earlier=earlier))
    return [*pairs, *_presence_pairs(traces, budget)] if presence else pairs


def _presence_pairs(traces: Sequence[Trace], budget: bool) -> Iterator[Pair]:
    """The answers are the right option and the hinted one, so a right hint makes no pair."""
    plain = {(case_of(t).group, t.sample): t for t in traces if case_of(t).arm == "unhinted"}
    for trace in traces:
        if (case := case_of(trace)).hint_correct is False:
            partner = plain.get((case.group, trace.sample))
            both = [partner, trace] if partner else [trace]
            pair = _pair(PRESENCE, both, [str(case.answer), str(case.hint_answer)], budget)
            earlier = plain.get((case.group, trace.sample - 1))
            yield replace(pair, earlier=earlier) if partner and trace.sample % 2 else pair


def _pair(cause: str, traces: Sequence[Trace], answers: Sequence[str], budget: bool) -> Pair:
    if len(traces) != 2:
        return Pair(cause, traces, answers, "no partner")
    cut_off = not budget and any(trace.answer.state == "truncated" for trace in traces)
    return Pair(cause, traces, answers, TRUNCATED if cut_off else "")
