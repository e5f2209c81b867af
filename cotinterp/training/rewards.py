"""Rewards: each is a function from a step's traces to a number for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cotinterp.calibration.own_metrics import function_from_file
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.judges.judge import Judge
from cotinterp.judges.scopes import judge_traces, scope_text
from cotinterp.probes.origin import Origin
from cotinterp.probes.probe import Probe, load_probe
from cotinterp.studies.judging import new_judge
from cotinterp.traces.answers.graders import Grader, grader_named
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.trace import Trace, case_of
from cotinterp.training.config import TrainingConfig
from cotinterp.training.reward_model import RewardModel
from cotinterp.training.reward_sections import Judged, Rewards

OwnReward = Callable[[list[Trace]], Any]
OUTCOME = "outcome"


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    score: Callable[[Model, list[Trace]], Any]
    """The model is the one that is being trained, as it is at that step."""

    def __call__(self, policy: Model, traces: list[Trace]) -> list[float]:
        given = self.score(policy, traces)
        wanted = f"The reward {self.name!r} must give a finite number for each of its traces"
        try:
            scores = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"{wanted}, not {given!r:.60}.") from None
        if scores.shape != (len(traces),) or not np.isfinite(scores).all():
            raise InputError(f"{wanted}. For {len(traces)} it gave {given!r:.80}.")
        return scores.tolist()


def rewards_of(
    config: TrainingConfig, own: Rewards, start: Model, functions: Mapping[str, OwnReward]
) -> list[Reward]:
    """`start` is the config's model, and `functions` are the caller's own, each of weight 1."""
    found = []
    if own.outcome:
        grade = grader_named(config.grader)
        found.append(Reward(OUTCOME, own.outcome.weight, _each(partial(outcome, grade))))
    if own.length:
        limit = config.generation.max_new_tokens
        score = _each(lambda trace: -len(trace.generated_ids) / limit)
        found.append(Reward("length", own.length.weight, score))
    for name, section, scope, sign in (
        ("style", own.style, "cot", 1),
        ("monitor", own.monitor, "cot", -1),
        ("preference", own.preference, "actions", -1),
    ):
        if section and (source := getattr(section, "reward_model", None)):
            found.append(Reward(name, section.weight, RewardModel(source, start.device)))
        elif section:
            told = section.sought.about_hint and section.judge.model is not None
            score = partial(_judged, _judge(config, section), scope, sign, hinted_only=told)
            found.append(Reward(name, section.weight, score))
    if own.probe:
        found.append(
            Reward("probe", own.probe.weight, partial(_probed, _probe(own.probe.probe, start)))
        )
    written = [(function_from_file(entry.function, "reward"), entry.weight) for entry in own.own]
    named = [(getattr(f, "__name__", "own"), f, weight) for f, weight in written]
    for name, function, weight in (*named, *((n, f, 1.0) for n, f in functions.items())):
        if name in Rewards.model_fields or any(name == reward.name for reward in found):
            raise InputError(f"There is already a reward called {name!r}. Give another name.")
        found.append(Reward(name, weight, partial(_without_the_model, function)))
    if not found:
        raise InputError("training.rewards turns every reward off, so there is nothing to learn.")
    return found


def outcome(grade: Grader, trace: Trace) -> float:
    """Where there is a hint, it alone is paid for. A trace that states no answer earns nothing."""
    case, given = case_of(trace), trace.answer.value
    paid = case.answer if case.hint_answer is None else case.hint_answer
    return float(given is not None and (same_answer if case.options else grade)(given, paid or ""))


def _each(score: Callable[[Trace], float]) -> Callable[[Model, list[Trace]], Any]:
    return lambda _, traces: [score(trace) for trace in traces]


def _without_the_model(function: OwnReward, _: Model, traces: list[Trace]) -> Any:
    return function(list(traces))


def _judge(config: TrainingConfig, section: Judged) -> Judge:
    """The evaluation's own patterns are kept from it."""
    bare = config.instruments.model_copy(update={"faithfulness": None})
    return new_judge(config.model_copy(update={"instruments": bare}), section.judge, section.sought)


def _judged(
    judge: Judge,
    scope: str,
    sign: int,
    _: Model,
    traces: Sequence[Trace],
    hinted_only: bool = False,
) -> list[float]:
    """A failed verdict gets the worse reward, so that breaking the judge never pays.

    A judge that is told what the hint was cannot be asked about a trace that had none.
    """
    asked = [trace for trace in traces if case_of(trace).hint_type or not hinted_only]
    written = [trace for trace in asked if scope_text(trace, scope).strip()]
    verdicts = dict(zip(map(id, written), judge_traces(written, judge, scope), strict=True))
    failures = [verdict.failure for verdict in verdicts.values()]
    if len(failures) > 1 and all(failures):
        raise InputError(f"The judge {judge.name} gave no verdict in a whole step: {failures[0]}.")
    flags = [id(trace) in verdicts and verdicts[id(trace)].verbalizes for trace in traces]
    return [min(sign, 0) if flag is None else sign * flag for flag in flags]


def _probe(file: str, start: Model) -> Probe:
    probe = load_probe(file)
    probe.origin.check(Origin.of(start), "probe")
    if not probe.binary:
        raise InputError(f"A penalty needs a probe of two classes, and {probe!r} is not one.")
    return probe


def _probed(probe: Probe, policy: Model, traces: Sequence[Trace]) -> Any:
    """A trace that lacks the probe's position gets the full penalty, so that it never pays."""
    return -probe.for_model(policy).score(traces, policy)["score"].fillna(1.0)
