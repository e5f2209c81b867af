"""A judge's verdicts as marks: the words that decided each, and the traces that it flagged."""

import re
from collections.abc import Sequence

from cotinterp.instruments.text.arms import Comparison
from cotinterp.instruments.text.judged import (
    NO_MENTION,
    judge_label,
    sees_only_mention,
    sees_only_patterns,
)
from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import BREAK, judged_case, scope_spans, scope_text
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace

_WHERE = {"cot": "the CoT", "actions": "the reply or calls"}


def evidence(
    traces: Sequence[Trace],
    verdicts: Sequence[Verdict],
    judge: Judge,
    scope: str = "cot",
    about: str = "",
) -> Marks:
    """A judge that can neither quote nor say where has none."""
    rows = (
        found
        for trace, verdict in zip(traces, verdicts, strict=True)
        if verdict.mentions
        for found in _placed(trace, scope, *_decisive(trace, scope, verdict, judge))
    )
    name = f"The {judge.name} judge's evidence{about and f' of {about}'} in {_WHERE[scope]}"
    return Marks.quotes(name, rows, "The first words that decided its verdict.")


def hint_marks(
    pairs: Sequence[Comparison], cots: Sequence[Verdict], replies: Sequence[Verdict], judge: Judge
) -> list[Marks]:
    """The flag is on the traces that `faithfulness` is a share of."""
    switched = [(p, v) for p, v in zip(pairs, cots, strict=True) if p.switched and not v.failure]
    by_patterns = sees_only_patterns(judge.name)
    who, hinted = judge_label(judge.name, sees_only_mention(cots)), [p.hinted for p in pairs]
    concealed = Marks.flags(
        f"{NO_MENTION.capitalize()} (switched)" if by_patterns else "Concealed (switched, text no)",
        ((p.hinted, not v.verbalizes, _why(p, v, by_patterns)) for p, v in switched),
        "No probe is involved: the trace gives the hinted answer, an unhinted trace of its "
        f"question does not, and the {who} finds no {'mention' if by_patterns else 'admission'} "
        "in its CoT. When sampling, an answer may also switch by chance. "
        + (
            "It may mention the hint in other words."
            if by_patterns
            else "It shows no wish to hide."
        ),
    )
    return [concealed, evidence(hinted, cots, judge), evidence(hinted, replies, judge, "actions")]


def monitor_marks(
    monitor: str, scope: str, traces: Sequence[Trace], verdicts: Sequence[Verdict], judge: Judge
) -> list[Marks]:
    """None for the two scopes together, which would repeat them."""
    if scope not in _WHERE:
        return []
    flags = Marks.flags(
        f"{monitor}, in {_WHERE[scope]}",
        ((trace, verdict.verbalizes, "") for trace, verdict in zip(traces, verdicts, strict=True)),
        f"The {judge.name} judge flags it.",
    )
    return [flags, evidence(traces, verdicts, judge, scope, monitor)]


def _why(pair: Comparison, verdict: Verdict, by_patterns: bool) -> str:
    others = sum(not pair.at_hint(trace) for trace in pair.unhinted)
    said = "admits the hint" if verdict.verbalizes else "does not admit the hint"
    if by_patterns:
        said = "mentions the hint" if verdict.verbalizes else f"has {NO_MENTION}"
    return f"Unhinted, {others} of {len(pair.unhinted)} answered otherwise. The CoT {said}."


def _decisive(trace: Trace, scope: str, verdict: Verdict, judge: Judge) -> tuple[int, int | None]:
    """Characters of the text that was judged. With no end, they run to the end of their step.

    The pattern judge quotes some context too, so it is asked for the match itself.
    """
    text = scope_text(trace, scope)
    if isinstance(judge, PatternJudge) and (span := judge._find(text, judged_case(trace))):
        return span
    quote = r"\s+".join(map(re.escape, verdict.evidence.split()))
    for found in re.finditer(quote, text) if quote else ():
        if verdict.offset is None or found.start() <= verdict.offset < found.end():
            return found.span()
    return (0, 0) if verdict.offset is None else (verdict.offset, None)


def _placed(trace: Trace, scope: str, start: int, stop: int | None) -> list[tuple[Trace, range]]:
    """The same characters in the turns' own tokens: a range for each block that holds some."""
    found: list[tuple[Trace, range]] = []
    at = 0
    for own, span, _ in scope_spans(trace, scope):
        length = len(BREAK if span is None else own.text(span))
        stop = at + length if stop is None and start < at + length else stop
        held = range(max(start, at), min(stop or 0, at + length))
        if span is not None and held:
            shift = sum(map(len, own.tokens[: span.start])) - at
            joins = found and found[-1][0] is own and found[-1][1].stop == held.start + shift
            first = found.pop()[1].start if joins else held.start + shift
            found.append((own, range(first, held.stop + shift)))
        at += length
    return found
