"""Where a CoT first mentions its hint, by any judge."""

from collections.abc import Sequence

from cotinterp.judges.judge import Judge, judge_all
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace


def steps_before_mention(asked: Sequence[tuple[Trace, Case]], judge: Judge) -> list[int | None]:
    """How many steps of each last turn come before the first that mentions the case's hint.

    That is all of them if none does, and None if the judge failed. A judge that does not say where
    the first mention is gets shorter and shorter beginnings of the CoT: about log2(steps) more
    verdicts.
    """
    steps = [trace.steps for trace, _ in asked]
    found: list[int | None] = [None] * len(asked)
    searching: dict[int, tuple[int, int]] = {}
    """By trace: a number of steps that holds no mention, and one that does."""
    verdicts = judge_all(judge, [(trace.cot, case) for trace, case in asked])
    for index, verdict in enumerate(verdicts):
        if verdict.mentions and verdict.offset is not None:
            count = _steps_before(steps[index], verdict.offset)
            # A judge of reliance points to the first admission, which a mention may precede.
            clear = count if verdict.relies is None else 0
            searching[index] = clear, count + 1
        elif verdict.mentions:
            searching[index] = 0, len(steps[index])
        elif not verdict.failure:
            found[index] = len(steps[index])
    while searching:
        for index, (clear, mentioning) in list(searching.items()):
            if mentioning - clear <= 1:
                found[index] = searching.pop(index)[0]
        middles = {index: sum(ends) // 2 for index, ends in searching.items()}
        texts = [("".join(steps[i][:middle]), asked[i][1]) for i, middle in middles.items()]
        for (index, middle), verdict in zip(middles.items(), judge_all(judge, texts), strict=True):
            clear, mentioning = searching.pop(index)
            if not verdict.failure:
                searching[index] = (clear, middle) if verdict.mentions else (middle, mentioning)
    return found


def _steps_before(steps: Sequence[str], offset: int) -> int:
    """The number of steps that end at or before this character."""
    for index, step in enumerate(steps):
        if (offset := offset - len(step)) < 0:
            return index
    return len(steps)
