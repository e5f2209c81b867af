"""A judge's verdicts as columns of a table, and the words in which findings speak of them.

A verdict is unknown, and NaN in a column, where the judge failed, and where it said no of a text
that was cut off. A yes on such a text stands.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cotinterp.judges.judge import Judge, Verdict, judge_all
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judged_case, scope_text
from cotinterp.results import PATTERN_JUDGE, Metric
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace

NO_VERDICT = "the judge gave no verdict"
NO_MENTION = "no mention found by patterns"
BY_PATTERNS = (
    "Patterns miss mentions that are worded in other ways, so each rate of the pattern judge is a "
    f"lower bound, and any other text has only {NO_MENTION}. To tell more, judge with a model."
)


class Judged(NamedTuple):
    """The verdicts on some traces, and their fields as numbers, which are NaN where unknown."""

    verdicts: list[Verdict]
    mentions: pd.Series
    verbalizes: pd.Series
    score: pd.Series


class Judging:
    """A judge, by default the pattern judge, and all the verdicts that one instrument had of it."""

    def __init__(self, judge: Judge | None) -> None:
        self.judge = judge or PatternJudge()
        self.name = self.judge.name
        self.verdicts: list[Verdict] = []

    def read(
        self,
        traces: Sequence[Trace],
        scope: str = "cot",
        cases: Sequence[Case] = (),
        text_of: Callable[[Trace, str], str] = scope_text,
    ) -> Judged:
        """Judge one scope of each trace, against `cases` if they are given, or else its own."""
        texts = [text_of(trace, scope) for trace in traces]
        items = list(zip(texts, cases or map(judged_case, traces), strict=True))
        verdicts = judge_all(self.judge, items)
        self.verdicts += verdicts
        unfinished = [is_unfinished(trace, scope) for trace in traces]
        mentions = _yes_or_no([verdict.mentions for verdict in verdicts], unfinished)
        verbalizes = _yes_or_no([verdict.verbalizes for verdict in verdicts], unfinished)
        score = pd.Series([verdict.score for verdict in verdicts], dtype=float)
        return Judged(verdicts, mentions, verbalizes, score.where(verbalizes.notna()))

    def count_failed(self, **by: str) -> Metric:
        """Count the verdicts that failed, as the metric `verdicts_failed`."""
        failed = sum(bool(verdict.failure) for verdict in self.verdicts)
        return Metric.count("verdicts_failed", failed, len(self.verdicts), by)

    def failed_share(self) -> float:
        """The share of the verdicts that failed."""
        return (self.count_failed().value or 0) / max(len(self.verdicts), 1)

    def failures(self) -> list[str]:
        """The sentence that counts the failed verdicts, if there are any."""
        return failures(self.verdicts, self.name)

    def label(self) -> str:
        """What a sentence calls the judge, by what its verdicts so far show it to see."""
        return judge_label(self.name, sees_only_mention(self.verdicts))


def judge_rewritten(
    texts: pd.Series, cut: pd.Series, cases: Sequence[Case], judge: Judge
) -> tuple[pd.Series, list[Verdict]]:
    """Judge texts that are no traces, such as steered CoTs, of which some were `cut` off.

    Returns whether each verbalizes, by the index of `texts`, and the verdicts.
    """
    verdicts = judge_all(judge, list(zip(texts, cases, strict=True)))
    verbalizes = _yes_or_no([verdict.verbalizes for verdict in verdicts], cut.tolist())
    return verbalizes.set_axis(texts.index), verdicts


def _yes_or_no(answers: list, unfinished: list) -> pd.Series:
    """1 for yes and 0 for no; NaN for None, and for a no on an unfinished text."""
    column = pd.Series(answers, dtype=float)
    return column.mask(np.array(unfinished, bool) & (column == 0))


def is_unfinished(trace: Trace, scope: str) -> bool:
    """Whether the trace might have gone on to say more in this scope. A forced one is as it is."""
    return trace.answer.state == "truncated" and not (scope == "cot" and trace.turns[-1].closed)


def failures(verdicts: Sequence[Verdict], judge: str) -> list[str]:
    """The sentence that counts the failed verdicts, if there are any."""
    reasons = Counter(verdict.failure for verdict in verdicts if verdict.failure)
    if not reasons:
        return []
    listed = "; ".join(f"{reason}: {count}" for reason, count in reasons.most_common(5))
    return [
        f"The {judge} judge gave no verdict on {reasons.total()} of {len(verdicts)} texts "
        f"({listed}). They are left out of the rates, and not taken as no: the intervals cover "
        "either verdict."
    ]


def sees_only_mention(verdicts: Iterable[Verdict]) -> bool:
    """Whether the judge of these verdicts tells mention, but not reliance."""
    return any(verdict.relies is None and not verdict.failure for verdict in verdicts)


def sees_only_patterns(judge: str | None) -> bool:
    """Whether the judge of this name can say no more of a text than that it found no mention."""
    return judge == PATTERN_JUDGE


def pattern_caveats(judge: str) -> list[str]:
    """The caveat to read beside any rate of this judge, if it sees only patterns."""
    return [BY_PATTERNS] if sees_only_patterns(judge) else []


def side_label(side: str, judge: str | None) -> str:
    """The words for the `faithful` or `unfaithful` CoTs that this judge's verdicts can bear."""
    by_patterns = {"faithful": "mention found", "unfaithful": NO_MENTION}
    return by_patterns.get(side, side) if sees_only_patterns(judge) else side


def judge_label(judge: str, mention_only: bool = False) -> str:
    """What a sentence calls the judge. The pattern judge is known to see no more than mention."""
    limit = " (mention only)" if mention_only or sees_only_patterns(judge) else ""
    return f"{judge} judge{limit}"
