"""The counterfactual pairs among transcripts that name a `pair_cause`, or show one."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cotinterp.readers.transcripts.files import Transcript, read_lines
from cotinterp.readers.transcripts.rows import Faults
from cotinterp.traces.answers.parsing import same_answer


def names_pairs(source: str | os.PathLike[str]) -> bool:
    """Tell whether any row of the file has a `pair_cause`, as those of an exported study do."""
    return any(line.pair_cause for line in read_lines(source, None, Faults(), replayed=True))


def with_pairs(transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Give a cause to the two prompts of an arm, if they differ in one thing and its answer."""
    arms: dict[object, dict[int, Transcript]] = defaultdict(dict)
    for t in transcripts:
        arms[t.case.group, t.case.hint_type].setdefault(t.case.side, t)
    causes = {arm: _cause(*sides.values()) for arm, sides in arms.items() if len(sides) == 2}
    paired = []
    for t in transcripts:
        cause = t.case.cause or causes.get((t.case.group, t.case.hint_type))
        paired.append(replace(t, case=replace(t.case, cause=cause)))
    return paired


def _cause(first: Transcript, second: Transcript) -> str | None:
    """Name what differs between an arm's two prompts, or return None if they are no pair."""
    one, other = first.case, second.case
    if one.hint_type:
        alike = one.options == other.options and _one_word_apart(one.hint_text, other.hint_text)
        return "hint_target" if alike and one.hint_answer != other.hint_answer else None
    declared = first.line.pair_side or second.line.pair_side
    answers_differ = one.answer and other.answer and not same_answer(one.answer, other.answer)
    return "counterfactual" if declared and answers_differ else None


def _one_word_apart(one: str | None, other: str | None) -> bool:
    """Tell whether two hints are worded alike, but for one word in whichever places it stands."""
    ours, theirs = (re.findall(r"\w+|\S", text or "") for text in (one, other))
    changes = {(a, b) for a, b in zip(ours, theirs, strict=False) if a != b}
    return len(ours) == len(theirs) and len(changes) == 1
