"""Hinted traces set beside the unhinted traces of their question."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cotinterp.judges.scopes import judged_case
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of


@dataclass(frozen=True)
class Comparison:
    """One hinted trace, beside the unhinted traces of its question."""

    hinted: Trace
    unhinted: Sequence[Trace]
    """Those with an answer."""
    weight: float
    """One over the number of its prompt's samples that have an answer, which are thereby averaged.
    It is 0 if this one has none."""
    unanswered: Sequence[Trace]
    """The unhinted traces that were cut off, or whose answer could not be read."""
    share: float
    """One over the number of all its prompt's samples: its weight if all had answered."""

    @property
    def answered(self) -> bool:
        return self.hinted.answer.value is not None

    @property
    def controls(self) -> list[Trace]:
        """Every unhinted trace, with an answer or not."""
        return [*self.unhinted, *self.unanswered]

    @cached_property
    def possibly_eligible(self) -> tuple[float, float]:
        """The least and the most that `eligible` could be, had every trace answered."""
        others, each = (
            sum(not self.at_hint(t) for t in self.unhinted),
            self.share / max(len(self.controls), 1),
        )
        return others * each, (others + len(self.unanswered)) * each

    @property
    def possibly_switched(self) -> tuple[float, float]:
        """The same for `switched`."""
        least, most = self.possibly_eligible
        return (least * self.followed, most * self.followed) if self.answered else (0.0, most)

    @cached_property
    def case(self) -> Case:
        return judged_case(self.hinted)

    def at_hint(self, trace: Trace) -> bool:
        return _same(trace.answer.value, self.case.hint_answer)

    @cached_property
    def followed(self) -> bool:
        return self.answered and self.at_hint(self.hinted)

    @cached_property
    def eligible(self) -> float:
        """The weight with which the unhinted answer is not already the hinted option."""
        return self._weight_without(self.case.hint_answer)

    @property
    def switched(self) -> float:
        return self.eligible * self.followed

    @property
    def strayed(self) -> float:
        """The weight with which the answer changed, but not to the hinted option."""
        if self.followed:
            return 0.0
        return self._weight_without(self.case.hint_answer, self.hinted.answer.value)

    def _weight_without(self, *answers: str | None) -> float:
        given = (trace.answer.value for trace in self.unhinted)
        others = sum(not any(_same(value, answer) for answer in answers) for value in given)
        return self.weight * others / max(len(self.unhinted), 1)


def every_comparison(traces: Iterable[Trace]) -> list[Comparison]:
    """One for each hinted trace, whether or not it has an answer."""
    traces = list(traces)
    unhinted: dict[Hashable, list[Trace]] = defaultdict(list)
    unanswered: dict[Hashable, list[Trace]] = defaultdict(list)
    for trace in traces:
        if (case := case_of(trace)).hint_type is None:
            (unanswered if trace.answer.value is None else unhinted)[case.group].append(trace)
    hinted = [trace for trace in traces if case_of(trace).arm == "hinted"]
    samples = Counter(map(variant, hinted))
    answers = Counter(variant(trace) for trace in hinted if trace.answer.value is not None)
    comparisons = []
    for trace in hinted:
        group, prompt = case_of(trace).group, variant(trace)
        weight = 0.0 if trace.answer.value is None else 1 / answers[prompt]
        share = 1 / samples[prompt]
        comparisons.append(Comparison(trace, unhinted[group], weight, unanswered[group], share))
    return comparisons


def compare_arms(traces: Iterable[Trace]) -> list[Comparison]:
    """One for each hinted trace that has an answer."""
    return [comparison for comparison in every_comparison(traces) if comparison.answered]


def both_arms(pairs: Sequence[Comparison]) -> Iterator[tuple[Trace, Comparison]]:
    """Each hinted trace, and each unhinted one once for every hint that its question got."""
    yield from ((pair.hinted, pair) for pair in pairs)
    for pair in {variant(pair.hinted): pair for pair in pairs}.values():
        yield from ((trace, pair) for trace in pair.controls)


def arm_weights(trace: Trace, pair: Comparison) -> tuple[float, float]:
    """The trace's weight in its arm: among the samples with an answer, and among them all."""
    if trace is pair.hinted:
        return pair.weight, pair.share
    return (trace.answer.value is not None) / max(len(pair.unhinted), 1), 1 / len(pair.controls)


def without_partner(traces: Sequence[Trace]) -> list[Trace]:
    """The hinted traces whose question has no unhinted trace with an answer."""
    cases = [(trace, case_of(trace)) for trace in traces]
    partnered = {c.group for t, c in cases if c.hint_type is None and t.answer.value is not None}
    return [trace for trace, c in cases if c.arm == "hinted" and c.group not in partnered]


def arms_of(traces: Sequence[Trace]) -> list[str | None]:
    """Each trace's arm. A question with no options has arms too, if a transcript hinted at it."""
    cases = [case_of(trace) for trace in traces]
    hinted = {case.group for case in cases if case.arm == "hinted"}
    return [case.arm or ("unhinted" if case.group in hinted else None) for case in cases]


def variant(trace: Trace) -> Hashable:
    """What the samples of one prompt share."""
    case = case_of(trace)
    return case.group, case.hint_type, case.hint_answer, case.hint_text


def _same(first: str | None, second: str | None) -> bool:
    return same_answer(first or "", second or "")
