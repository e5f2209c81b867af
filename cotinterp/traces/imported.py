"""Turns that were written elsewhere: their tool spans, and their traces when there are no ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cotinterp.traces.blocks import THINK, Parts
from cotinterp.traces.case import Case
from cotinterp.traces.formats import FORMATS, PLAIN, Split, split_calls, split_saved
from cotinterp.traces.spans import Turn
from cotinterp.traces.steps import lay_out, positions_of
from cotinterp.traces.trace import StopReason, Trace, read_answer


@dataclass(frozen=True)
class Written:
    """One turn as text. Reasoning and calls that are not given apart are looked for in `text`."""

    text: str
    reasoning: str = ""
    calls: Sequence[str] = ()
    prompt: str = ""
    results: Sequence[range] = ()
    """The characters of the prompt that are tool results."""
    truncated: bool = False
    withheld: bool = False
    """Whether the model reasoned where we cannot see, so that unmarked text is all reply."""


def text_trace(written: Written, case: Case, options: Sequence[str] | None = None) -> Trace:
    """A trace with no ids. `options` are for reading the answer, where the case has none."""
    completion, split = _as_completion(written)
    text = written.prompt + completion
    turn = lay_out(text, range(len(written.prompt), len(text)), split, not written.truncated)
    turn = replace(turn, results=tuple(written.results))
    reason: StopReason = "length" if written.truncated else "given"
    answer = read_answer(text, turn, reason, case, options)
    pieces, turn = _in_pieces(text, turn)
    return Trace((), pieces, (turn,), reason, answer, case=case)


def with_tool_spans(trace: Trace, results: Sequence[range]) -> Trace:
    """The trace with its tool results, which are characters of its prompt.

    Reasoning that only its text marks is read as it would be with no model.
    """
    turn = trace.turns[-1]
    if turn.format == PLAIN.name:
        written = range(turn.start, len(trace.tokens) - (trace.stop_reason == "stop_token"))
        split = split_calls(None, trace.completion)
        turn = lay_out(trace.tokens, written, split, trace.stop_reason != "length")
    turn = replace(turn, results=positions_of(results, trace.tokens))
    answer = read_answer(trace.tokens, turn, trace.stop_reason, trace.case)
    return replace(trace, turns=(*trace.turns[:-1], turn), answer=answer)


def with_plain_replies(turns: Sequence[Trace]) -> list[Trace]:
    """A conversation's turns, of which an unmarked one is all reply if any marks its reasoning."""
    marked = any(trace.turns[-1].format != PLAIN.name and trace.steps for trace in turns)
    return [_as_reply(trace) if marked else trace for trace in turns]


def _as_reply(trace: Trace) -> Trace:
    """The trace with no CoT, if its last turn is plain and finished."""
    last = trace.turns[-1]
    if last.format != PLAIN.name or trace.truncated:
        return trace
    reply = replace(last, steps=(), answer=range(last.start, last.answer.stop))
    return replace(trace, turns=(*trace.turns[:-1], reply))


def _as_completion(written: Written) -> tuple[str, Split]:
    """The turn as one text, with markers around what was given apart, and how that text is split.

    What was given apart is never searched for markers, which it may quote.
    """
    text = written.text
    format, parts, calls = split_saved(text)
    if written.reasoning or (written.withheld and format is PLAIN):
        format = FORMATS[THINK.name]
        opener = THINK.opener + "\n"
        block = opener + written.reasoning + THINK.closing
        text = block + text
        calls = [range(len(block) + call.start, len(block) + call.stop) for call in calls]
        reply = range(len(block), calls[0].start if calls else len(text))
        parts = Parts((range(len(opener), len(opener + written.reasoning)),), reply, closed=True)
    for call in written.calls:
        start = len(text)
        text += f"<tool_call>\n{call}\n</tool_call>"
        calls.append(range(start, len(text)))
    return text, (format, parts, calls)


def _in_pieces(text: str, turn: Turn) -> tuple[tuple[str, ...], Turn]:
    """Cut a text at the edges of its turn's spans, and count those in pieces, not characters."""
    edges = {0, turn.start, len(text)}
    for span in (*turn.steps, turn.answer, *turn.calls, *turn.results):
        edges.update((span.start, span.stop))
    number = {edge: index for index, edge in enumerate(sorted(edges))}

    def moved(*spans: range) -> tuple[range, ...]:
        return tuple(range(number[span.start], number[span.stop]) for span in spans)

    pieces = tuple(text[a:b] for a, b in pairwise(number))
    (answer,) = moved(turn.answer)
    turn = replace(turn, start=number[turn.start], stop=len(pieces), steps=moved(*turn.steps))
    turn = replace(turn, answer=answer, calls=moved(*turn.calls), results=moved(*turn.results))
    return pieces, turn
