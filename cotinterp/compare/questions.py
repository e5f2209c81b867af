"""Which questions of several runs are the same question."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cotinterp.runs.folder import Run
from cotinterp.traces.trace import case_of

Group = tuple[str, str]
"""A question's dataset and id, as in `Case.group`."""


@dataclass(frozen=True)
class Questions:
    by_set: bool
    """Whether a set's name counts. A file of transcripts names its one set after itself."""
    shared: frozenset[Group]
    missing: frozenset[Group]
    """Those that some run did not ask."""
    changed: frozenset[Group]
    """Those whose text or options differ between runs, the options' order aside."""
    generated: frozenset[Group]
    """Those of generated tasks, which another seed draws anew."""

    def key(self, group: Group) -> Group:
        return group if self.by_set else ("", group[1])


def match_questions(runs: Sequence[Run]) -> Questions:
    cases = [[case_of(trace) for trace in run.traces] for run in runs]
    by_set = any(len({case.dataset for case in own}) > 1 for own in cases)
    ids: list[set[Group]] = []
    wordings: dict[Group, set[frozenset]] = defaultdict(set)
    generated = set()
    for own in cases:
        asked: dict[Group, set] = {}
        for case in own:
            texts = asked.setdefault(key := case.group if by_set else ("", case.question_id), set())
            if case.hint_type is None and case.question:
                texts.add((case.question, frozenset(case.options or ())))
            if case.known_steps:
                generated.add(key)
        ids.append(set(asked))
        for key, texts in asked.items():
            wordings[key] |= {frozenset(texts)} if texts else set()
    everywhere = frozenset(set.intersection(*ids))
    changed = frozenset(key for key in everywhere if len(wordings[key]) > 1)
    missing = frozenset(wordings) - everywhere
    return Questions(by_set, everywhere - changed, missing, changed, frozenset(generated))
