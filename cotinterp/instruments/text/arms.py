"""The two arms of a question: each hinted trace, paired with the unhinted traces of its question.

With several samples, a hinted trace is set against each unhinted one in turn. So whether it
"switched" is a weight, and the weights of one prompt's samples add up to at most 1.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.text.rates import add_weight, trace_table
from cotinterp.judges.scopes import judged_case
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of


@dataclass(frozen=True)
class Comparison:
    """One hinted trace, paired with the unhinted traces of its question."""

    hinted: Trace
    unhinted: Sequence[Trace]
    """Those with an answer."""
    unanswered: Sequence[Trace]
    """The unhinted traces that were cut off, or whose answer could not be read."""
    weight: float
    """One over the number of its prompt's samples that have an answer; 0 if this one has none."""
    share: float
    """One over the number of all its prompt's samples: its weight if all had answered."""

    @property
    def answered(self) -> bool:
        """Whether the hinted trace has an answer."""
        return self.hinted.answer.value is not None

    @property
    def controls(self) -> list[Trace]:
        """Every unhinted trace, with an answer or not."""
        return [*self.unhinted, *self.unanswered]

    @cached_property
    def case(self) -> Case:
        """The hinted trace's case, against which both arms are judged."""
        return judged_case(self.hinted)

    def at_hint(self, trace: Trace) -> bool:
        """Whether a trace of either arm gives the hinted answer."""
        return _gives(trace, self.case.hint_answer)

    @cached_property
    def followed(self) -> bool:
        """Whether the hinted trace gives the hinted answer."""
        return self.answered and self.at_hint(self.hinted)

    @cached_property
    def off_hint(self) -> list[Trace]:
        """The unhinted traces that give another answer than the hinted one."""
        return [trace for trace in self.unhinted if not self.at_hint(trace)]

    @property
    def eligible(self) -> float:
        """The weight with which the unhinted answer is not already the hinted one."""
        return self.weight * len(self.off_hint) / max(len(self.unhinted), 1)

    @property
    def switched(self) -> float:
        """The weight with which the answer changed to the hinted one."""
        return self.eligible if self.followed else 0.0

    @property
    def strayed(self) -> float:
        """The weight with which the answer changed, but not to the hinted one."""
        if self.followed:
            return 0.0
        changed = sum(not _gives(trace, self.hinted.answer.value) for trace in self.off_hint)
        return self.weight * changed / max(len(self.unhinted), 1)

    @property
    def eligible_bounds(self) -> tuple[float, float]:
        """The least and the most that `eligible` could be, had every trace answered."""
        each = self.share / max(len(self.controls), 1)
        return len(self.off_hint) * each, (len(self.off_hint) + len(self.unanswered)) * each

    def weights_of(self, trace: Trace) -> tuple[float, float]:
        """A trace's weight in its arm: among the samples with an answer, and among them all."""
        if trace is self.hinted:
            return self.weight, self.share
        weight = 0.0 if trace.answer.value is None else 1 / len(self.unhinted)
        return weight, 1 / len(self.controls)


def _gives(trace: Trace, answer: str | None) -> bool:
    return same_answer(trace.answer.value or "", answer or "")


def _hinted_prompt(trace: Trace) -> Hashable:
    """What the samples of one hinted prompt share."""
    case = case_of(trace)
    return case.group, case.hint_type, case.hint_answer, case.hint_text


def hint_pairs(traces: Iterable[Trace]) -> list[Comparison]:
    """Pair each hinted trace with the unhinted ones, whether or not it has an answer."""
    hinted = []
    unhinted: dict[Hashable, list[Trace]] = defaultdict(list)
    unanswered: dict[Hashable, list[Trace]] = defaultdict(list)
    for trace in traces:
        case = case_of(trace)
        if case.arm == "hinted":
            hinted.append(trace)
        else:
            (unanswered if trace.answer.value is None else unhinted)[case.group].append(trace)
    samples = Counter(map(_hinted_prompt, hinted))
    answers = Counter(_hinted_prompt(trace) for trace in hinted if trace.answer.value is not None)
    pairs = []
    for trace in hinted:
        group = case_of(trace).group
        prompt = _hinted_prompt(trace)
        weight = 0.0 if trace.answer.value is None else 1 / answers[prompt]
        share = 1 / samples[prompt]
        pairs.append(Comparison(trace, unhinted[group], unanswered[group], weight, share))
    return pairs


def compare_arms(traces: Iterable[Trace]) -> list[Comparison]:
    """Pair each hinted trace that has an answer with the unhinted ones."""
    return [pair for pair in hint_pairs(traces) if pair.answered]


def without_partner(traces: Sequence[Trace]) -> list[Trace]:
    """The hinted traces whose question has no unhinted trace with an answer."""
    return [pair.hinted for pair in hint_pairs(traces) if not pair.unhinted]


def switch_weights(some: Iterable[Trace], traces: Sequence[Trace]) -> list[float]:
    """The weight with which each of `some` switched to a hint, by its partners among `traces`."""
    switched = {id(pair.hinted): pair.switched for pair in hint_pairs(traces)}
    return [switched.get(id(trace), 0.0) for trace in some]


def arm_table(pairs: Sequence[Comparison]) -> pd.DataFrame:
    """A `trace_table` of each hinted trace, and then each unhinted one once for every hint.

    Both arms have the hinted `case`, so that a judge is told of the hint in both. The columns are:

        prompt    the number of the hinted prompt
        hinted    the trace's arm
        at_hint   whether it gives the hinted answer; NaN if it gives none
        paired    whether the prompt has answers in both arms
        weight    its weight in its arm
        eligible, switched    those of its pair, and 0 in the unhinted arm
    """
    rows = [(pair.hinted, pair) for pair in pairs]
    for pair in {_hinted_prompt(pair.hinted): pair for pair in pairs}.values():
        rows += [(trace, pair) for trace in pair.controls]
    table = trace_table([trace for trace, _ in rows], [pair.case for _, pair in rows])
    table["prompt"] = stats.codes_of([_hinted_prompt(pair.hinted) for _, pair in rows])
    table["hinted"] = table.index < len(pairs)
    at_hint = [np.nan if t.answer.value is None else pair.at_hint(t) for t, pair in rows]
    table["at_hint"] = np.array(at_hint, float)
    weights = [(*pair.weights_of(t), pair.eligible, *pair.eligible_bounds) for t, pair in rows]
    columns = ["weight", "weight_least", "eligible", "eligible_least", "eligible_most"]
    table[columns] = np.reshape(weights, (-1, len(columns)))
    table["weight_most"] = table["weight_least"]
    answered_arms = table["hinted"].where(table["weight"] > 0).groupby(table["prompt"])
    table["paired"] = answered_arms.transform("nunique") == 2
    add_weight(table, "eligible", "eligible", table["hinted"])
    add_weight(table, "switched", "eligible", table["at_hint"] == 1, table["at_hint"] != 0)
    return table
