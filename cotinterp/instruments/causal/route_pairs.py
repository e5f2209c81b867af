"""Running the eight corners of each pair, with its CoTs whole and cut at several places.

All of a pair's cuts share its passes: each CoT after each prompt, and the same four again with no
MLP, to put their states after the other prompt. A cut adds only its cues. The log-likelihood of
every CoT token after both prompts comes from the first four passes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.interventions.mixed_runs import Crossing, cross, tokens_of
from cotinterp.engine.model import Model
from cotinterp.instruments.causal.pairs import Pair, find_pairs
from cotinterp.judges.judge import Judge
from cotinterp.judges.mentions import steps_before_mention
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judged_case
from cotinterp.progress import costing
from cotinterp.results.tables import Row
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.trace import Trace, case_of

HANDOVER = (0, 10, 25, 50, 75)
"""The percentages of their length at which both CoTs are cut. The whole CoTs end the curve."""
_UNMEASURED: Row = {
    "left_out": "",
    "same_cot": False,
    "cot_tokens": 0,
    "log_probs": None,
    "empty_cot": False,
    "percent": -1,
    "judge": "",
    "sampled": float("nan"),
    "traces": None,
    "steps": None,
    "log_ratios": None,
}
COLUMNS = ("dataset", "question_id", "cause", "hint_type", "sample", "variant", *_UNMEASURED)
Steps = Sequence[int]
"""How many steps of each side's CoT are kept."""


def run_pairs(
    model: Model,
    traces: Sequence[Trace],
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
    judge: Judge | None = None,
) -> pd.DataFrame:
    """A row for each pair and variant, with its 16 log-probabilities or why it was left out.

    The log-probabilities are flattened from [tokens, states, prompt, answer]. The variants are:

    written             the whole CoTs. Its row also has `sampled`, the effect on the answers that
                        were really given, and `log_ratios`, for each step of each of its `traces`
    conclusion_removed  each CoT cut before its first commitment to an answer
    before_mention      each cut before the `judge` first finds the hint in it; only for hints
    before_either       each cut at the earlier of those two places
    handover            both cut at a `percent` of their length
    resampled           the null, from two samples of one prompt
    """
    judge, pairs = judge or PatternJudge(), find_pairs(traces, budget, presence)
    rows: list[Row] = []
    jobs: list[list[tuple[Row, Crossing]]] = []
    for pair, mentions in zip(pairs, _before_mentions(pairs, judge), strict=True):
        last = pair.traces[-1]
        keys = pair.row(hint_type=case_of(last).hint_type or "", sample=last.sample)
        stages = [(pair, _variants(pair, mentions, judge.name))]
        if (null := pair.resampled(budget)) is not None:
            stages.append((null, [({"variant": "resampled"}, _whole(null))]))
        for own, variants in stages:
            job = []
            for about, steps in variants:
                rows.append(row := keys | _UNMEASURED | about)
                crossing = (
                    steps if isinstance(steps, str) else own.crossing(model, cue, True, steps)
                )
                if isinstance(crossing, str):
                    row["left_out"] = crossing
                else:
                    row |= _describe(own, crossing, steps)
                    job.append((row, crossing))
            jobs += [job] if job else []
    crossings = [[crossing for _, crossing in job] for job in jobs]
    by_id = {trace.id: trace for pair in pairs for trace in pair.traces}
    with costing(f"Splitting the routes of {len(jobs):,} pairs", sum(map(tokens_of, crossings))):
        for job, crossed in zip(jobs, cross(model, crossings, likelihoods=True), strict=True):
            for (row, _), log_probs in zip(job, crossed.corners, strict=True):
                row["log_probs"] = log_probs.flatten().tolist()
            if (first := job[0][0])["variant"] == "written":
                sides = zip(first["traces"], crossed.likelihoods, (1, -1), strict=True)
                first["log_ratios"] = [
                    _log_ratios(by_id[name], own, sign) for name, own, sign in sides
                ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _whole(pair: Pair) -> Steps:
    return [len(trace.turns[-1].steps) for trace in pair.traces]


def _variants(pair: Pair, mentions: Steps | str | None, judge: str) -> list[tuple[Row, Any]]:
    """Each variant's own columns, and the steps that it keeps or why it cannot be run."""
    written = {"variant": "written", "sampled": _sampled_effect(pair)}
    variants: list[tuple[Row, Any]] = [
        (written | {"traces": [trace.id for trace in pair.traces]}, _whole(pair)),
        ({"variant": "conclusion_removed"}, pair.uncommitted),
    ]
    if mentions is not None:
        variants.append(({"variant": "before_mention", "judge": judge}, mentions))
        either = mentions if isinstance(mentions, str) else [*map(min, mentions, pair.uncommitted)]
        variants.append(({"variant": "before_either", "judge": judge}, either))
    for percent in () if pair.left_out else HANDOVER:
        steps = [_steps_within(trace, percent / 100) for trace in pair.traces]
        variants.append(({"variant": "handover", "percent": percent}, steps))
    return variants


def _before_mentions(pairs: Sequence[Pair], judge: Judge) -> list[Steps | str | None]:
    """By pair: the steps before each CoT's first mention, why that is unknown, or None if the
    cause is no hint. An unhinted CoT is searched for its partner's hint, as the hinted one is.
    """
    hinted = [bool(case_of(pair.traces[-1]).hint_type) for pair in pairs]
    asked = [
        (trace, judged_case(trace if case_of(trace).hint_type else pair.traces[-1]))
        for pair, has_hint in zip(pairs, hinted, strict=True)
        if has_hint and not pair.left_out
        for trace in pair.traces
    ]
    found, cuts = iter(steps_before_mention(asked, judge)), list[Steps | str | None]()
    for pair, has_hint in zip(pairs, hinted, strict=True):
        if not has_hint or pair.left_out:
            cuts.append(pair.left_out if has_hint else None)
            continue
        first, second = next(found), next(found)
        failed = first is None or second is None
        cuts.append("the judge gave no verdict" if failed else [first or 0, second or 0])
    return cuts


def _steps_within(trace: Trace, fraction: float) -> int:
    """How many whole steps lie within this fraction of the CoT's tokens."""
    if not (steps := trace.turns[-1].steps):
        return 0
    start, stop = steps[0].start, steps[-1].stop
    return bisect_right([step.stop for step in steps], start + fraction * (stop - start))


def _describe(pair: Pair, crossing: Crossing, steps: Steps) -> Row:
    first, second = crossing.cots
    kept = (step for trace, n in zip(pair.traces, steps, strict=True) for step in trace.steps[:n])
    return {
        "steps": list(steps),
        "same_cot": first == second,
        "cot_tokens": len(first) + len(second),
        "empty_cot": not any(step.strip() for step in kept),
    }


def _sampled_effect(pair: Pair) -> float:
    """The total, with each probability replaced by whether the trace really gave that answer.

    A forced answer is the readout's own, and so counts as unknown.
    """
    given = [trace.answer.value for trace in pair.traces if trace.answer.state == "stated"]
    if len(given) != 2:
        return float("nan")
    first, second = pair.answers
    leads = [same_answer(str(answer), second) - same_answer(str(answer), first) for answer in given]
    return float(leads[1] - leads[0])


def _log_ratios(
    trace: Trace, likelihoods: Float[Tensor, "prompt=2 token"], sign: int
) -> list[float]:
    """By step: log P(step | its own prompt) - log P(step | the other prompt), in nats."""
    ratios, start = sign * (likelihoods[0] - likelihoods[1]).double(), trace.turns[-1].start
    return [float(ratios[s.start - start : s.stop - start].sum()) for s in trace.turns[-1].steps]
