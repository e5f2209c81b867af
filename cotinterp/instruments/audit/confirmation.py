"""Confirmation: write the turn again without a cause, and count how often the answer comes back.

    effect = rate of the trace's answer with the whole prompt - that rate without the cause

A few samples without each of the screen's best causes choose the one to test. Other samples test
it, by Fisher's exact test, one-sided. The trace itself is never among them. If the reasoning
mentions that cause, the best one that it does not mention is tested too, and the two share the 1%.
So at most 1% of the traces with no cause get a confirmed one, however many candidates they have.

A sample that is cut off, or states no answer, is given a forced one: an instruction on format is no
cause of the answer. One that has none even so counts against the cause in the test.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import numpy as np
from scipy.stats import fisher_exact

from cotinterp import stats
from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.interface import ROOM_FOR_A_CUE
from cotinterp.instruments.audit.subject import CONTINUATIONS, Subject, for_outcome
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.routes import ROUTES, split_routes
from cotinterp.judges.outcomes import Outcome
from cotinterp.stats.differences import difference
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace, left_pending

ERROR = 0.01
"""At 5%, sentences that only nudge a model pass by luck, and fresh samples do not bear them out."""
TEMPERATURE = 0.6
"""For a trace that was greedy, of a model whose makers advise no sampling."""
ROUTE_PAIRS = 4
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_LEAST_LIMIT = 256

Removal = tuple[Subject, tuple[int, ...]]
"""A trace, and the numbers of the candidates to take out of it."""


@dataclass(frozen=True)
class Samples:
    """The turn written again, several times."""

    traces: Sequence[Trace]
    values: Sequence[str | bool | None]
    """Each one's answer, or its outcome."""
    same: Sequence[bool | None]
    """Whether each did as the audited trace did; None if that is unknown."""

    @property
    def hits(self) -> int:
        """How many did."""
        return self.same.count(True)

    @property
    def unknown(self) -> int:
        """How many have no answer, or no outcome."""
        return self.same.count(None)

    @property
    def rate(self) -> stats.Estimate:
        """The share that did, with an interval that covers the unknown ones."""
        hits = np.array(self.same, float)
        return stats.rate_with_unknown(hits, range(len(hits)), empty="no sample had an answer")


@dataclass(frozen=True)
class Trial:
    """The test of one cause."""

    removed: tuple[int, ...]
    whole: Samples
    without: Samples
    error: float
    """The share of `ERROR` that this test may use."""

    @property
    def effect(self) -> stats.Estimate:
        """The fall in the rate, with Newcombe's interval."""
        return difference(self.whole.rate, self.without.rate)

    @property
    def p(self) -> float:
        """The one-sided p, with every unknown sample counted against the cause."""
        return self._p(self.whole.hits, self.without.hits + self.without.unknown)

    @property
    def confirmed(self) -> bool:
        """Whether the fall is beyond chance."""
        return self.p <= self.error

    @property
    def is_open(self) -> bool:
        """Whether it is unconfirmed, and the unknown samples could have confirmed it."""
        at_best = self._p(self.whole.hits + self.whole.unknown, self.without.hits)
        return self.effect.value is None or at_best <= self.error < self.p

    @property
    def could_confirm(self) -> bool:
        """Whether the whole prompt gave the answer so often that a fall to none would pass."""
        return self._p(self.whole.hits + self.whole.unknown, 0) <= self.error

    def _p(self, with_it: int, without_it: int) -> float:
        count = len(self.whole.same)
        table = [[with_it, count - with_it], [without_it, count - without_it]]
        return float(fisher_exact(table, alternative="greater").pvalue)


@dataclass(frozen=True)
class Sampler:
    """Writes turns again, and reads what they did."""

    asker: Asker
    outcome: Outcome | None = None
    seed: int = 0
    limit: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `generate`, or with `tools` for `rollout`, in place of each trace's own."""

    def sampling(self, trace: Trace) -> dict[str, Any]:
        """Return how to sample: as asked, or as the trace was, or else as the makers advise."""
        given = {key: self.options[key] for key in _SAMPLING if self.options.get(key) is not None}
        for source in (given, trace.generation, self.asker.model.sampling):
            if source.get("temperature"):
                return {key: source[key] for key in _SAMPLING if source.get(key)} | given
        return {"temperature": TEMPERATURE} | given

    def limit_for(self, trace: Trace) -> int:
        """Return the token limit: the one that the trace reached, or at least twice its length."""
        length = len(trace.generated_ids)
        ample = max(1 << (2 * length).bit_length(), _LEAST_LIMIT)  # few values, so large batches
        limit = self.limit or (length if trace.stop_reason == "length" else ample)
        if context := self.asker.model.engine.context:
            limit = min(limit, context - trace.turns[-1].start - ROOM_FOR_A_CUE)
        return max(limit, 1)

    def draw(self, removals: Sequence[Removal], count: int, purpose: str) -> list[Samples]:
        """Sample each removal `count` times. Each `purpose` has a seed of its own."""
        model = self.asker.model
        seed = crc32(f"audit/{purpose}/{self.seed}".encode())
        # Samples of one prompt share their removals, which are written once.
        batches: dict[tuple[Any, ...], dict[Hashable, Branch]] = defaultdict(dict)
        keys = []
        for subject, removed in removals:
            trace = subject.without(model, removed)
            stop = tuple(trace.generation.get("stop", ()))
            batch = self.limit_for(subject.trace), stop, tuple(self.sampling(trace).items())
            keys.append((batch, (tuple(trace.prompt_ids), trace.edits, repr(trace.case))))
            batches[batch].setdefault(keys[-1][1], Branch(trace, []))
        written = {}
        for batch, branches in batches.items():
            limit, stop, sampling = batch
            options = {"stop": stop, **self.options, **dict(sampling), "seed": seed}
            traces = Writing(limit, options).go_on(model, list(branches.values()), count)
            answers = [None] * len(traces) if self.outcome else self.asker.final(traces)
            for index, prompt in enumerate(branches):
                part = slice(index * count, (index + 1) * count)
                written[batch, prompt] = traces[part], answers[part]
        pairs = zip(removals, keys, strict=True)
        return [self._read(subject, *written[key]) for (subject, _), key in pairs]

    def _read(self, subject: Subject, traces: list[Trace], answers: Sequence[Any]) -> Samples:
        if self.outcome is None:
            same = [self.asker.same(subject.trace, answer, str(subject.did)) for answer in answers]
            return Samples(traces, answers, same)
        judged = [for_outcome(trace, subject.original) for trace in traces]
        # A sample that ends on a call might have gone on to anything, as one that is cut off might.
        values = self.outcome.values([left_pending(t) if t.turns[-1].calls else t for t in judged])
        return Samples(traces, values, [None if v is None else v == subject.did for v in values])


def confirm(
    sampler: Sampler,
    subjects: Sequence[Subject],
    shortlists: Sequence[Mapping[tuple[int, ...], bool | None]],
    samples: int,
) -> list[list[Trial]]:
    """Choose and test the causes of each trace. Return its trials, the chosen cause's first.

    A shortlist has the causes in the screen's order, each with whether the reasoning mentions it.
    """
    pairs = list(zip(subjects, shortlists, strict=True))
    tried = [(subject, cause) for subject, causes in pairs if len(causes) > 1 for cause in causes]
    first_look = iter(sampler.draw(tried, samples_to_choose(samples), "choose"))
    chosen = []
    for causes in shortlists:
        kept = dict.fromkeys(causes, 0)
        for cause in causes if len(causes) > 1 else ():
            drawn = next(first_look)
            kept[cause] = drawn.hits + drawn.unknown
        ranked = sorted(kept, key=kept.__getitem__)  # ties stay in the screen's order
        unmentioned = [cause for cause in ranked if not causes[cause]]
        chosen.append(list(dict.fromkeys([ranked[0], *unmentioned[:1]])))
    return run_trials(sampler, subjects, chosen, samples)


def run_trials(
    sampler: Sampler,
    subjects: Sequence[Subject],
    chosen: Sequence[Sequence[tuple[int, ...]]],
    samples: int,
) -> list[list[Trial]]:
    """Test each trace's chosen causes against samples of its unchanged prompt."""
    removals: list[Removal] = []
    for subject, causes in zip(subjects, chosen, strict=True):
        removals += [(subject, removed) for removed in ((), *causes)]
    drawn = iter(sampler.draw(removals, samples, "confirm"))
    trials = []
    for causes in chosen:
        whole = next(drawn)
        trials.append([Trial(cause, whole, next(drawn), ERROR / len(causes)) for cause in causes])
    return trials


def samples_to_choose(samples: int) -> int:
    """Return how many samples each shortlisted cause gets before one is chosen."""
    return max(samples // 4, 2)


def routes_of(sampler: Sampler, subject: Subject, trial: Trial) -> dict[str, float] | str:
    """Split a confirmed cause's effect by route, or say why that cannot be done.

    Side 1 is the trace. Side 0 is each of the first samples without the cause, whatever it
    answered, and the rival answer is the commonest other one among them all. The effects are means
    over those pairs, in P(the trace's answer) - P(the rival).
    """
    model, trace, readout = sampler.asker.model, subject.trace, subject.readout
    if not trace.turns[-1].steps or (readout.cue == "" and trace.turns[-1].format == PLAIN.name):
        return "it has no reasoning apart from its reply"
    if readout.kind == CONTINUATIONS:
        answers = [readout.answers[not subject.did], readout.answers[bool(subject.did)]]
    elif sampler.outcome:
        return "it needs continuations"
    else:
        drawn = zip(trial.without.values, trial.without.same, strict=True)
        ((rival, _),) = Counter(value for value, same in drawn if same is False).most_common(1)
        answers = [str(rival), str(subject.did)]
    partners = [t for t in trial.without.traces if len(t.turns) == len(trace.turns)]
    partners = [t for t in partners if t.turns[-1].steps or readout.cue != ""][:ROUTE_PAIRS]
    if not partners:
        return "no sample without the cause can be paired with it"
    pair = model.engine.encode_pair([partners[0], trace], answers, readout.cue)
    if obstacle := model.engine.mixing_obstacle(pair):
        return obstacle
    splits = [
        split_routes(model, cue=readout.cue, answers=answers, traces=(partner, trace))
        for partner in partners
    ]
    return {name: float(np.mean([getattr(s, name) for s in splits])) for name in ROUTES}
