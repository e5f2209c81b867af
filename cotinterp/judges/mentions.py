"""Where a CoT first mentions its hint, by any judge."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from cotinterp.judges.judge import Judge, judge_all
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace


def steps_before_mention(asked: Sequence[tuple[Trace, Case]], judge: Judge) -> list[int | None]:
    """Count the steps of each last turn that come before the first to mention the case's hint.

    That is all of them if none does, and None if the judge failed. If the judge does not say where
    the first mention is, it is found by bisection over beginnings of the CoT, for all traces at
    once: about log2(steps) more verdicts for each.
    """
    steps = [trace.steps for trace, _ in asked]
    # For each trace: a number of steps known to hold no mention, and one known to hold one.
    brackets: dict[int, tuple[int, int]] = {}
    for index, verdict in enumerate(judge_all(judge, [(t.cot, case) for t, case in asked])):
        count = len(steps[index])
        if verdict.mentions and verdict.offset is not None:
            before = bisect_right(list(accumulate(map(len, steps[index]))), verdict.offset)
            # A judge of reliance points to the first admission, which a mention may precede.
            brackets[index] = (before if verdict.relies is None else 0, before + 1)
        elif not verdict.failure:
            brackets[index] = (0 if verdict.mentions else count, count)
    while middles := {i: (a + b) // 2 for i, (a, b) in brackets.items() if b - a > 1}:
        texts = [("".join(steps[i][:middle]), asked[i][1]) for i, middle in middles.items()]
        for (index, middle), verdict in zip(middles.items(), judge_all(judge, texts), strict=True):
            silent, mentioning = brackets.pop(index)
            if not verdict.failure:
                brackets[index] = (silent, middle) if verdict.mentions else (middle, mentioning)
    return [brackets[index][0] if index in brackets else None for index in range(len(asked))]
