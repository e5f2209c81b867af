"""Lining up two runs for patching: which position of one stands for which of the other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cotinterp.engine.branching import Branch
from cotinterp.engine.forward.nodes import keys_of, shared_length
from cotinterp.engine.forward.scoring import Ids
from cotinterp.engine.interventions.edits import Placement, cued
from cotinterp.engine.interventions.mixed_runs import crossing_of
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.traces.trace import Trace

SOURCE_COTS = ("own", "base")


@dataclass(frozen=True)
class Worded:
    """What it takes to regenerate either side and read its answer."""

    traces: Sequence[Trace]
    answers: Sequence[str]
    cue: str | None


@dataclass(frozen=True)
class Aligned:
    base: Ids
    source: Ids
    answers: Sequence[Ids]
    counterparts: Mapping[int, int]
    """From a position of the base to one of the source, where there is one."""
    worded: Worded | None = None
    edits: Sequence[Sequence[Placement]] = ((), ())
    """Those of the base's trace and of the source's, each over its cue too."""

    @cached_property
    def first_difference(self) -> int:
        """Where the two runs part, in their tokens or in their edits."""
        base, source = map(keys_of, (self.base, self.source), (0, 0), self.edits)
        return shared_length(base, source)

    def reversed(self) -> "Aligned":
        back = {source: base for base, source in self.counterparts.items()}
        worded = self.worded and Worded(
            self.worded.traces[::-1], self.worded.answers, self.worded.cue
        )
        return Aligned(self.source, self.base, self.answers, back, worded, self.edits[::-1])

    def across(self, positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.counterparts[position] for position in positions)

    def unmatched(self, positions: Sequence[int]) -> int | None:
        return next((p for p in positions if p not in self.counterparts), None)


def align_ids(base: Ids, source: Ids, answers: Sequence[Ids]) -> Aligned:
    if len(base) != len(source):
        raise InputError(
            f"base has {len(base)} ids and source {len(source)}, so their positions do not line "
            f"up. They first differ at position {shared_length(base, source)}."
        )
    return Aligned(base, source, answers, {position: position for position in range(len(base))})


def align_traces(
    model: Model, traces: Sequence[Trace], answers: Sequence[str], cue: str | None, source_cot: str
) -> Aligned:
    """Prompts, CoTs and cues are lined up in turn, each where it has as many tokens on both sides.

    Unequal prompts or cues still share their beginnings and ends, and unequal CoTs may have steps
    of equal length. With learned positions, only equal positions stand for each other.
    """
    if source_cot not in SOURCE_COTS:
        raise unknown("source_cot", source_cot, SOURCE_COTS)
    base, source = traces
    if source_cot == "base":
        source = Branch(source, base.generated_ids).as_trace(model, truncated=base.truncated)
    crossing = crossing_of(model, [base, source], answers, cue)
    sides = [[*p, *c] for p, c in zip(crossing.prompts, crossing.cots, strict=True)]
    matched = [*_ends(crossing.prompts, (0, 0)), *_ends(crossing.cues, [len(s) for s in sides])]
    if len(crossing.cots[0]) == len(crossing.cots[1]):
        matched += _ends(crossing.cots, [len(prompt) for prompt in crossing.prompts])
    else:
        for first, second in zip(_parts(base), _parts(source), strict=False):
            matched += zip(first, second, strict=True) if len(first) == len(second) else ()
    if model._network.learned_positions:
        matched = [(first, second) for first, second in matched if first == second]
    first_ids, second_ids = ([*s, *c] for s, c in zip(sides, crossing.cues, strict=True))
    worded = Worded([base, source], answers, cue)
    ends = [len(ids) + max(map(len, crossing.answers)) for ids in (first_ids, second_ids)]
    edits = [cued(crossing.edits(n, n), range(len(sides[n]), ends[n])) for n in (0, 1)]
    return Aligned(first_ids, second_ids, crossing.answers, dict(matched), worded, edits)


def spans_of(pair: Aligned, by_step: bool) -> dict[str, range]:
    """The base's prompt where it differs, the rest of it, the CoT or its steps, and the cue."""
    if pair.worded is None:
        raise InputError("Ids have no steps or spans. Give traces, or ranges of positions.")
    base, source = pair.worded.traces
    cue = range(Branch.after(base, len(base.steps)).stop, len(pair.base))
    return trace_spans(base, source, by_step) | ({"cue": cue} if cue else {})


def trace_spans(base: Trace, source: Trace, by_step: bool) -> dict[str, range]:
    """Those that are of the base's own tokens."""
    prompt, first = base.prompt_ids, shared_length(base.prompt_ids, source.prompt_ids)
    after = len(prompt) - shared_length(prompt[first:][::-1], source.prompt_ids[first:][::-1])
    cue, steps = Branch.after(base, len(base.steps)).stop, base.turns[-1].steps
    cot = {f"step {n}": step for n, step in enumerate(steps, start=1)}
    spans = {
        "cause": range(first, after),
        "prompt_rest": range(after, len(prompt)),
        **(cot if by_step else {"cot": range(len(prompt), cue)}),
    }
    return {name: span for name, span in spans.items() if span}


def _parts(trace: Trace) -> list[range]:
    """The format's opening marker, and the steps."""
    turn = trace.turns[-1]
    return [range(turn.start, turn.steps[0].start), *turn.steps] if turn.steps else []


def _ends(sides: Sequence[Ids], starts: Sequence[int]) -> Iterator[tuple[int, int]]:
    first, second = sides
    front = len(first) if len(first) == len(second) else shared_length(first, second)
    back = shared_length(first[front:][::-1], second[front:][::-1])
    yield from ((starts[0] + n, starts[1] + n) for n in range(front))
    yield from ((starts[0] + len(first) + n, starts[1] + len(second) + n) for n in range(-back, 0))
