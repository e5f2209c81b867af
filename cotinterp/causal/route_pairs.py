"""Finding the pairs among traces, and running the eight corners of each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from cotinterp.causal.routes import target
from cotinterp.engine.crossing import Crossing, cross, crossing_of, obstacle
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.traces.case import Case
from cotinterp.traces.statements import conclusions
from cotinterp.traces.trace import Trace, case_of

COLUMNS = (
    "dataset",
    "question_id",
    "cause",
    "hint_type",
    "sample",
    "variant",
    "left_out",
    "same_cot",
    "cot_tokens",
    "log_probs",
)


@dataclass(frozen=True)
class _Pair:
    case: Case
    sample: int
    variant: str
    """`written`; `conclusion_removed`; or `resampled`, the null from two samples of one prompt."""
    traces: Sequence[Trace]
    answers: Sequence[str]


def run_pairs(
    model: Model, traces: Sequence[Trace], budget: bool = False, cue: str | None = None
) -> pd.DataFrame:
    """A row for each pair and variant, with its 16 log-probabilities or why it was left out.

    The log-probabilities are flattened from [tokens, states, prompt, answer].
    """
    rows: list[list[object]] = []
    crossings = {}
    for pair in _pairs(traces):
        crossing = _crossing(model, pair, budget, cue)
        case = pair.case
        row = [case.dataset, case.question_id, case.cause, case.hint_type or "", pair.sample]
        if isinstance(crossing, str):
            rows.append([*row, pair.variant, crossing, False, 0, None])
        else:
            crossings[len(rows)] = crossing
            first, second = crossing.cots
            rows.append([*row, pair.variant, "", first == second, len(first) + len(second), None])
    for index, log_probs in zip(crossings, cross(model, [*crossings.values()]), strict=True):
        rows[index][-1] = log_probs.flatten().tolist()
    return pd.DataFrame(rows, columns=COLUMNS)


def _pairs(traces: Sequence[Trace]) -> Iterator[_Pair]:
    found: dict[object, dict[int, dict[int, Trace]]] = defaultdict(lambda: defaultdict(dict))
    for trace in traces:
        if (case := case_of(trace)).cause is not None:
            sides = found[case.group, case.cause, case.hint_type][trace.sample]
            if sides.setdefault(case.side, trace) is not trace:
                raise InputError(f"Two traces have the id {trace.id}, so pairs are ambiguous.")
    for samples in found.values():
        for sample, sides in samples.items():
            both = [sides[side] for side in sorted(sides)]
            case, answers = case_of(both[0]), [target(case_of(trace)) for trace in both]
            yield _Pair(case, sample, "written", both, answers)
            yield _Pair(case, sample, "conclusion_removed", both, answers)
            if sample % 2 and len(both) == 2 and (other := samples.get(sample - 1, {}).get(0)):
                yield _Pair(case, sample, "resampled", [other, both[0]], answers)


def _crossing(model: Model, pair: _Pair, budget: bool, cue: str | None) -> Crossing | str:
    """The pair ready to run, or the reason why it cannot be. No reason depends on its answers."""
    if len(pair.traces) != 2:
        return "no partner"
    if not budget and any(trace.answer.state == "truncated" for trace in pair.traces):
        return "truncated"
    removing = pair.variant == "conclusion_removed"
    without = [conclusions(trace) if removing else () for trace in pair.traces]
    crossing = crossing_of(model, pair.traces, pair.answers, cue, without)
    return "unequal prompts on learned positions" if obstacle(model, crossing) else crossing
