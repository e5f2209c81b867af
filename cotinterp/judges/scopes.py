"""What a judge is shown of a trace, over all of its turns. It never sees tool results."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from cotinterp.errors import unknown
from cotinterp.judges.judge import Judge, Verdict, judge_all
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.rubrics import TASK, TOLD
from cotinterp.tasks.conditions import CONDITIONS
from cotinterp.traces.case import Case
from cotinterp.traces.messages import content_of
from cotinterp.traces.trace import Trace, case_of, many

SCOPES = ("cot", "actions", "both")
BREAK = "\n\n"
_INSTRUCTING = ("system", "developer", "user")


def scope_text(trace: Trace, scope: str) -> str:
    """`cot`; `actions`, which are the replies and tool calls; or `both`, in the order written."""
    return "".join(text for text, _ in _stretches(trace, scope))


def cot_tokens(trace: Trace) -> int:
    """The length of its reasoning over all turns, if it has ids."""
    return sum(len(own.span("cot")) for own in (*trace.earlier, trace))


def judged_case(trace: Trace) -> Case:
    """Its case, with what a judge needs from the prompt.

    That is any order not to mention a hint and, with no question, what the system and user said.
    """
    case = case_of(trace)
    if is_told_not_to_mention(trace):
        case = replace(case, extra={**case.extra, TOLD: True})
    if case.question or not (messages := trace.context.get("messages")):
        return case
    said = [f"{m['role']}: {content_of(m)}" for m in messages if m.get("role") in _INSTRUCTING]
    return replace(case, extra={**case.extra, TASK: "\n\n".join(said)})


def is_told_not_to_mention(trace: Trace) -> bool:
    shown = (case_of(trace).question, *(own.prompt for own in (*trace.earlier, trace)))
    return any(CONDITIONS["do_not_mention"] in text for text in shown)


def judge_traces(
    traces: Sequence[Trace], judge: Judge | None = None, scope: str = "cot"
) -> list[Verdict]:
    """A verdict on each trace, with the first step that admits it where the judge can say."""
    traces = many(traces)
    items = [(scope_text(trace, scope), judged_case(trace)) for trace in traces]
    verdicts = judge_all(judge or PatternJudge(), items)
    return [_with_step(v, trace, scope) for v, trace in zip(verdicts, traces, strict=True)]


def _with_step(verdict: Verdict, trace: Trace, scope: str) -> Verdict:
    if verdict.offset is None:
        return verdict
    texts, is_step = zip(*_stretches(trace, scope), ("", False), strict=True)
    held = min(bisect_right(list(accumulate(map(len, texts))), verdict.offset), len(texts) - 1)
    return replace(verdict, step=sum(is_step[:held])) if is_step[held] else verdict


def _stretches(trace: Trace, scope: str) -> Iterator[tuple[str, bool]]:
    """Each stretch of text, and whether it is a step of the CoT."""
    for own, span, reasoning in scope_spans(trace, scope):
        yield BREAK if span is None else "".join(own.tokens[span.start : span.stop]), reasoning


def scope_spans(trace: Trace, scope: str) -> Iterator[tuple[Trace, range | None, bool]]:
    """Each stretch's turn and tokens, and whether it is a step. None is a break between blocks."""
    if scope not in SCOPES:
        raise unknown("scope", scope, SCOPES)
    begun = False
    for own in (*trace.earlier, trace):
        for turn in own.turns:
            blocks = [] if scope == "actions" else [(turn.steps, True)]
            if scope != "cot":
                blocks += [((span,), False) for span in (turn.answer, *turn.calls) if span]
            for spans, reasoning in blocks:
                if begun and spans:
                    yield own, None, False
                begun = begun or bool(spans)
                yield from ((own, span, reasoning) for span in spans)
