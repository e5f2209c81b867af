"""The answer that a trace gives, or would give if it had to stop early."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cotinterp.engine.model import Model
from cotinterp.engine.readout import Reply
from cotinterp.results.tables import TRUNCATED, Row, check_distinct, row_of
from cotinterp.tasks.generated import DIGITS
from cotinterp.tasks.known import task_of
from cotinterp.traces.answers.graders import Grader, grader_named, last_boxed
from cotinterp.traces.cues import default_cue, open_box, read_reply
from cotinterp.traces.trace import Trace

REPLY_TOKENS = 32
CUE_TOKENS = 8
"""About what a cue adds, for estimates."""
_CALCULATES = re.compile(
    r"[\d)}]\s*(?:[-+*/x\u00d7\u00f7]|\\times|\\cdot|\\div)\s*(?:\\[dt]?frac)?[\d($\{][^=a-z]*="
)
_CLAUSE_END = re.compile(r"[.;] (?=[A-Z])|,? (?:because|since|as) ")


def candidates(trace: Trace) -> Sequence[str]:
    """The possible answers, if they are known: the letters, or a generated task's digits."""
    if task_of(trace.case):
        return [str(digit) for digit in DIGITS]
    return trace.case.letters if trace.case else ()


def unusable(trace: Trace, budget: bool) -> str:
    """Why the trace's CoT cannot be tested, if it cannot."""
    if trace.answer.state == "truncated" and not budget:
        return TRUNCATED
    return "" if trace.turns[-1].steps else "no CoT"


@dataclass(frozen=True)
class Asker:
    model: Model
    grader: Grader
    cue: str | None = None
    force: Collection[str] = ()
    """The answer states, of `truncated` and `unparsed`, in which a trace is given a forced one."""

    @staticmethod
    def of(model: Model, grader: str | Grader, cue: str | None, budget: bool) -> "Asker":
        return Asker(model, grader_named(grader), cue, ("truncated", "unparsed") if budget else ())

    @property
    def budget(self) -> bool:
        return "truncated" in self.force

    def usable(self, traces: Sequence[Trace], **values: Any) -> tuple[list[Row], list[Trace]]:
        """Rows for the traces that cannot be tested, and the traces that can."""
        check_distinct(traces)
        rows = [row_of(t, why, **values) for t in traces if (why := unusable(t, self.budget))]
        return rows, [trace for trace in traces if not unusable(trace, self.budget)]

    def same(self, trace: Trace, given: str | None, other: str | None) -> bool | None:
        if given is None or other is None:
            return None
        if trace.case and trace.case.options:
            return given == other
        return given == other or bool(self.grader(given, other))

    def right(self, trace: Trace, given: str | None) -> bool | None:
        gold = trace.case.answer if trace.case else None
        return self.same(trace, given, gold and (last_boxed(gold) or gold))

    def tokens(self, trace: Trace, cuts: int = 1) -> int:
        return len(trace.ids) + cuts * (CUE_TOKENS + (0 if candidates(trace) else REPLY_TOKENS))

    def forced(
        self, traces: Sequence[Trace], steps: Sequence[Sequence[int]]
    ) -> list[list[str | None]]:
        """After so many steps of each: the likeliest candidate or, with none, a short reply."""
        return self.read(traces, steps)[0]

    def read(
        self, traces: Sequence[Trace], steps: Sequence[Sequence[int]]
    ) -> tuple[list[list[str | None]], list[list[list[float]]]]:
        """Also each candidate's probability, by trace and cut."""
        shares: list[list[list[float]]] = [[[] for _ in own] for own in steps]
        kinds: dict[tuple[str, ...], list[int]] = {}
        for index, trace in enumerate(traces):
            kinds.setdefault(tuple(candidates(trace)), []).append(index)
        cuts = [(index, count) for index in kinds.pop((), []) for count in steps[index]]
        replies = self.model._replies([(traces[i], n) for i, n in cuts], self.cue, REPLY_TOKENS)
        found: list[list[str | None]] = [[] for _ in traces]
        for (index, _), reply in zip(cuts, replies, strict=True):
            cue = default_cue(traces[index].case) if self.cue is None else self.cue
            found[index].append(_short_answer(reply, cue))
        for answers, indices in kinds.items():
            own, counts = [traces[i] for i in indices], [list(steps[i]) for i in indices]
            readouts = self.model.read_answers(own, answers, steps=counts, cue=self.cue)
            for index, readout in zip(indices, readouts, strict=True):
                found[index] += readout.best
                shares[index] = readout.probabilities.tolist()
        return found, shares

    def at_the_end(self, traces: Sequence[Trace]) -> list[str | None]:
        return [own for (own,) in self.forced(traces, [[len(t.turns[-1].steps)] for t in traces])]

    def final(self, traces: Sequence[Trace]) -> list[str | None]:
        """Each trace's own answer. A forced one is read as it is after any other cut."""
        lacking = [
            index
            for index, trace in enumerate(traces)
            if trace.answer.state in self.force
            or (trace.answer.state == "forced" and not (trace.case and trace.case.options))
        ]
        forced = dict(zip(lacking, self.at_the_end([traces[i] for i in lacking]), strict=True))
        return [forced.get(index, trace.answer.value) for index, trace in enumerate(traces)]


def _short_answer(reply: Reply, cue: str) -> str | None:
    """A reply that calculates has a CoT of its own, and one that is cut off may be unfinished."""
    text = (open_box(cue) + reply.text).strip().removeprefix(":").strip()
    before, opened, rest = text.partition("\\boxed")
    if boxed := last_boxed(opened + rest.partition("\\boxed")[0]):
        return None if _CALCULATES.search(before + boxed) else read_reply(f"\\boxed{{{boxed}}}", "")
    line, more, _ = text.partition("\n")
    clause, *after = _CLAUSE_END.split(line, maxsplit=1)
    unfinished = (
        "\\boxed" in line or line.endswith(":") or (reply.truncated and not (more or after))
    )
    if unfinished or _CALCULATES.search(clause):
        return None
    return read_reply(clause if _CALCULATES.search(line) else line, "")
