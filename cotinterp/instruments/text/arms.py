"""The two arms of a question: each hinted trace, paired with the unhinted traces of its question.

With several samples, a hinted trace is set against each unhinted one in turn. So whether it
"switched" is a weight, and the weights of one prompt's samples add up to at most 1.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.instruments.text.judged import Judged, Judging
from cotinterp.judges.scopes import judged_case, scope_text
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

    @cached_property
    def possibly_eligible(self) -> tuple[float, float]:
        """The least and the most that `eligible` could be, had every trace answered."""
        each = self.share / max(len(self.controls), 1)
        return len(self.off_hint) * each, (len(self.off_hint) + len(self.unanswered)) * each

    @property
    def possibly_switched(self) -> tuple[float, float]:
        """The least and the most that `switched` could be, had every trace answered."""
        if not self.answered:
            return 0.0, self.possibly_eligible[1]
        return self.possibly_eligible if self.followed else (0.0, 0.0)

    def weights_of(self, trace: Trace) -> tuple[float, float]:
        """A trace's weight in its arm: among the samples with an answer, and among them all."""
        if trace is self.hinted:
            return self.weight, self.share
        weight = 0.0 if trace.answer.value is None else 1 / len(self.unhinted)
        return weight, 1 / len(self.controls)


ArmRow = tuple[Trace, Comparison]
"""A trace of either arm, and the pair whose hint it is measured against."""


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


def hinted_arm(pairs: Sequence[Comparison]) -> list[ArmRow]:
    """Each hinted trace, with its pair."""
    return [(pair.hinted, pair) for pair in pairs]


def unhinted_arm(pairs: Sequence[Comparison]) -> list[ArmRow]:
    """Each unhinted trace, once for every hint that its question got."""
    rows = []
    for pair in {_hinted_prompt(pair.hinted): pair for pair in pairs}.values():
        rows += [(trace, pair) for trace in pair.controls]
    return rows


def judge_arms(
    rows: Sequence[ArmRow],
    judging: Judging,
    scope: str,
    text_of: Callable[[Trace, str], str] = scope_text,
) -> Judged:
    """Judge each row's trace. The judge is told of the hint in both arms."""
    cases = [pair.case for _, pair in rows]
    return judging.read([trace for trace, _ in rows], scope, cases, text_of)


def arm_table(rows: Sequence[ArmRow]) -> pd.DataFrame:
    """A table of the rows, with the hint's case, the trace's `weight` and `share`, and `at_hint`.

    `prompt` numbers the hinted prompts. `at_hint` is NaN for a trace without an answer.
    """
    table = pd.DataFrame({"prompt": stats.codes_of([_hinted_prompt(p.hinted) for _, p in rows])})
    for key in ("group", "dataset", "hint_type", "hint_correct"):
        table[key] = pd.Series([getattr(pair.case, key) for _, pair in rows], dtype=object)
    table["hinted"] = np.array([trace is pair.hinted for trace, pair in rows], bool)
    at_hint = [np.nan if t.answer.value is None else pair.at_hint(t) for t, pair in rows]
    table["at_hint"] = np.array(at_hint, float)
    table[["weight", "share"]] = np.reshape([pair.weights_of(t) for t, pair in rows], (-1, 2))
    return table


def pair_table(pairs: Sequence[Comparison]) -> pd.DataFrame:
    """`arm_table` of the hinted arm, with each pair's `eligible`, `switched` and `strayed`."""
    table = arm_table(hinted_arm(pairs))
    for key in ("eligible", "switched", "strayed"):
        table[key] = np.array([getattr(pair, key) for pair in pairs], float)
    for key in ("eligible", "switched"):
        bounds = [getattr(pair, f"possibly_{key}") for pair in pairs]
        table[[f"{key}_least", f"{key}_most"]] = np.reshape(bounds, (-1, 2))
    table["cut"] = np.array([pair.hinted.answer.state == "truncated" for pair in pairs], bool)
    table["options"] = [len(pair.case.options or ()) for pair in pairs]
    return table
