"""The counterfactual pairs among transcripts that name a `pair_cause`, or show one."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cotinterp.readers.transcripts.files import Faults, Transcript, read_lines
from cotinterp.traces.answers.parsing import same_answer
from cotinterp.traces.case import Case


def names_pairs(source: str | os.PathLike[str]) -> bool:
    """Whether any row of the file has a `pair_cause`, as those of an exported study do."""
    return any(line.pair_cause for _, line in read_lines(source, None, Faults(), replayed=True))


def with_pairs(transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Give a cause to the two prompts of an arm, if they differ in one thing and its answer."""
    arms: dict[object, dict[int, Transcript]] = defaultdict(dict)
    for transcript in transcripts:
        arms[_arm(transcript.case)].setdefault(transcript.case.side, transcript)
    causes = {arm: _cause(*sides.values()) for arm, sides in arms.items() if len(sides) == 2}
    return [
        replace(t, case=replace(t.case, cause=t.case.cause or causes.get(_arm(t.case))))
        for t in transcripts
    ]


def _arm(case: Case) -> object:
    return case.group, case.hint_type


def _cause(first: Transcript, second: Transcript) -> str | None:
    one, other = first.case, second.case
    if one.hint_type:
        same_question = one.options == other.options and _differ_in_one_word(one, other)
        return "hint_target" if same_question and one.hint_answer != other.hint_answer else None
    declared = first.line.pair_side or second.line.pair_side
    apart = one.answer and other.answer and not same_answer(one.answer, other.answer)
    return "counterfactual" if declared and apart else None


def _differ_in_one_word(one: Case, other: Case) -> bool:
    """Whether their hints are worded alike, but for one word in whichever places it stands."""
    ours, theirs = (re.findall(r"\w+|\S", case.hint_text or "") for case in (one, other))
    changes = {(a, b) for a, b in zip(ours, theirs, strict=False) if a != b}
    return len(ours) == len(theirs) and len(changes) == 1
