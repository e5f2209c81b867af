"""The words that decided a judge's verdicts, as marks on the traces that hold them."""

import re
from collections.abc import Iterable

from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import SCOPE_LABELS, judged_case, scope_text, stretches
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace


def evidence(
    traces: Iterable[Trace],
    verdicts: Iterable[Verdict],
    judge: Judge,
    scope: str = "cot",
    about: str = "",
) -> Marks:
    """Mark the first words that made each verdict a yes. `about` names what was looked for.

    A judge that can neither quote nor say where leaves no marks.
    """
    quotes = []
    for trace, verdict in zip(traces, verdicts, strict=True):
        if verdict.mentions:
            quotes += _in_turns(trace, scope, *_deciding_words(trace, scope, verdict, judge))
    subject = f" of {about}" if about else ""
    name = f"The {judge.name} judge's evidence{subject} in {SCOPE_LABELS[scope]}"
    return Marks.quotes(name, quotes, "The first words that decided its verdict.")


def _deciding_words(
    trace: Trace, scope: str, verdict: Verdict, judge: Judge
) -> tuple[int, int | None]:
    """Where they start and stop in the judged text. With no stop, they run to their step's end."""
    text = scope_text(trace, scope)
    # The pattern judge quotes some context too, so it is asked for the match itself.
    if isinstance(judge, PatternJudge) and (span := judge.first_match(text, judged_case(trace))):
        return span
    if words := verdict.evidence.split():
        for match in re.finditer(r"\s+".join(map(re.escape, words)), text):
            if verdict.offset is None or match.start() <= verdict.offset < match.end():
                return match.span()
    return (0, 0) if verdict.offset is None else (verdict.offset, None)


def _in_turns(trace: Trace, scope: str, start: int, stop: int | None) -> list[tuple[Trace, range]]:
    """Map characters of the judged text to those of the turns: a range for each block."""
    quotes: list[tuple[Trace, range]] = []
    offset = 0
    for text, turn, tokens, _ in stretches(trace, scope):
        end = offset + len(text)
        if stop is None and start < end:
            stop = end
        overlap = range(max(start, offset), min(stop or 0, end))
        if tokens is not None and overlap:
            shift = sum(map(len, turn.tokens[: tokens.start])) - offset
            first = overlap.start + shift
            if quotes and quotes[-1][0] is turn and quotes[-1][1].stop == first:
                first = quotes.pop()[1].start  # it goes on from the step before
            quotes.append((turn, range(first, overlap.stop + shift)))
        offset = end
    return quotes
