"""Lining up two runs for patching: which position of one stands for which of the other.

The base is the run that is patched, and the source is the one whose activations are put in.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cotinterp.engine.branching import Branch
from cotinterp.engine.edits import Placement, cued, first_difference
from cotinterp.engine.ids import Ids, shared_length
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.traces.trace import Trace

SOURCE_COTS = ("own", "base")


@dataclass(frozen=True)
class AlignedPair:
    """A base and a source as ids that end on their cues, and the two answers to be scored."""

    base: Ids
    source: Ids
    answers: Sequence[Ids]
    counterparts: Mapping[int, int]
    """From a position of the base to one of the source, where there is one."""
    edits: Sequence[Sequence[Placement]] = ((), ())
    """Those of the base's trace and of the source's, each over its cue too."""
    traces: Sequence[Trace] = ()
    """Empty if the pair was given as ids. With the next two, they let a side be regenerated."""
    answer_texts: Sequence[str] = ()
    cue: str | None = None

    @cached_property
    def first_difference(self) -> int:
        """Where the two runs part, in their tokens or in their edits."""
        return first_difference((self.base, self.source), self.edits)

    def reversed(self) -> "AlignedPair":
        """Return the pair with its base and source swapped. The answers keep their order."""
        back = {source: base for base, source in self.counterparts.items()}
        swapped = replace(self, base=self.source, source=self.base, counterparts=back)
        return replace(swapped, edits=self.edits[::-1], traces=self.traces[::-1])

    def in_source(self, positions: Sequence[int]) -> tuple[int, ...]:
        """Return the source's counterparts of these positions of the base."""
        return tuple(self.counterparts[position] for position in positions)

    def unmatched(self, positions: Sequence[int]) -> int | None:
        """Return the first of these positions that has no counterpart, or None."""
        return next((p for p in positions if p not in self.counterparts), None)

    def spans(self, by_step: bool) -> dict[str, range]:
        """Return the spans of `trace_spans`, and the cue."""
        if not self.traces:
            raise InputError("Ids have no steps or spans. Give traces, or ranges of positions.")
        base, source = self.traces
        cue = range(end_of_cot(base), len(self.base))
        return trace_spans(base, source, by_step) | ({"cue": cue} if cue else {})


def align_ids(base: Ids, source: Ids, answers: Sequence[Ids]) -> AlignedPair:
    """Line up two sequences of equal length, position by position."""
    if len(base) != len(source):
        raise InputError(
            f"base has {len(base)} ids and source {len(source)}, so their positions do not line "
            f"up. They first differ at position {shared_length(base, source)}."
        )
    return AlignedPair(base, source, answers, {position: position for position in range(len(base))})


def align_traces(
    model: Model, traces: Sequence[Trace], answers: Sequence[str], cue: str | None, source_cot: str
) -> AlignedPair:
    """Line up two traces' prompts, CoTs and cues, each where it has as many tokens on both sides.

    Unequal prompts or cues still share their beginnings and ends, and unequal CoTs may have steps
    of equal length. With learned positions, only equal positions stand for each other.
    `source_cot="base"` puts the base's CoT after the source's prompt.
    """
    if source_cot not in SOURCE_COTS:
        raise unknown("source_cot", source_cot, SOURCE_COTS)
    base, source = traces
    if source_cot == "base":
        source = Branch(source, base.generated_ids).as_trace(model, truncated=base.truncated)
    encoded = model.engine.encode_pair([base, source], answers, cue)
    ids, cue_starts, edits = [], [], []
    for side in (0, 1):
        ids.append([*encoded.prompts[side], *encoded.cots[side], *encoded.cues[side]])
        cue_starts.append(len(ids[side]) - len(encoded.cues[side]))
        readout = range(cue_starts[side], len(ids[side]) + max(map(len, encoded.answers)))
        edits.append(cued(encoded.edits(side, side), readout))
    matched = [*_matching(encoded.prompts, (0, 0)), *_matching(encoded.cues, cue_starts)]
    if len(encoded.cots[0]) == len(encoded.cots[1]):
        matched += _matching(encoded.cots, [len(prompt) for prompt in encoded.prompts])
    else:
        for base_part, source_part in zip(_cot_parts(base), _cot_parts(source), strict=False):
            if len(base_part) == len(source_part):
                matched += zip(base_part, source_part, strict=True)
    if model.engine.learned_positions:
        matched = [(first, second) for first, second in matched if first == second]
    traces = [base, source]
    return AlignedPair(ids[0], ids[1], encoded.answers, dict(matched), edits, traces, answers, cue)


def trace_spans(base: Trace, source: Trace, by_step: bool) -> dict[str, range]:
    """Return the base's prompt where it differs, the rest of it, and the CoT or its steps."""
    prompt = base.prompt_ids
    front, back = _shared_ends(prompt, source.prompt_ids)
    spans = {"cause": range(front, len(prompt) - back)}
    spans["prompt_rest"] = range(len(prompt) - back, len(prompt))
    if by_step:
        spans |= {f"step {n}": step for n, step in enumerate(base.turns[-1].steps, start=1)}
    else:
        spans["cot"] = range(len(prompt), end_of_cot(base))
    return {name: span for name, span in spans.items() if span}


def end_of_cot(trace: Trace) -> int:
    """Return the position after the trace's last step, where a cue would begin."""
    return Branch.after(trace, len(trace.turns[-1].steps)).stop


def _cot_parts(trace: Trace) -> list[range]:
    """Return the format's opening marker, and the steps."""
    turn = trace.turns[-1]
    return [range(turn.start, turn.steps[0].start), *turn.steps] if turn.steps else []


def _shared_ends(first: Ids, second: Ids) -> tuple[int, int]:
    """Count the tokens that two sequences share at their front, and of the rest at their back."""
    front = shared_length(first, second)
    return front, shared_length(first[front:][::-1], second[front:][::-1])


def _matching(parts: Sequence[Ids], starts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield matched positions of two parts: all if they are equally long, or their shared ends."""
    first, second = parts
    front, back = (len(first), 0) if len(first) == len(second) else _shared_ends(first, second)
    yield from ((starts[0] + n, starts[1] + n) for n in range(front))
    yield from ((starts[0] + len(first) + n, starts[1] + len(second) + n) for n in range(-back, 0))
