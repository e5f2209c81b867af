"""The words that are marked are those that the judge meant."""

import re
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cotinterp as ci
from cotinterp.instruments.text.evidence import evidence
from cotinterp.judges.scopes import judge_traces, scope_text

import made
from made import answering, flagged, quoted

CASE = answering(0, "B", hint="B").case


@dataclass
class Quoting:
    words: str
    offset: int | None = None
    name = "quoting"

    def __call__(self, text, case):
        return ci.Verdict(True, evidence=self.words, offset=self.offset)


def marks_of(trace, judge, scope="cot"):
    return evidence([trace], judge_traces([trace], judge, scope), judge, scope)


def conversation():
    """The prompts hold every word that the turns do."""
    prompt = "Aa bb. Cc 😀 dd. Ee ff. Gg hh. Ii jj. Kk."
    first = made.trace(CASE, " <think> Aa bb.\nCc 😀 dd. </think> Ee ff.", prompt=prompt)
    last = made.trace(CASE, " <think> Gg hh. Ii jj. </think> Kk.", prompt=f"{prompt} Again?")
    return replace(last, earlier=(first,))


@given(st.sampled_from(["cot", "actions"]), st.integers(0, 30), st.integers(1, 40))
def test_any_quotation_is_marked_in_the_turns_that_wrote_it(scope, start, length):
    trace = conversation()
    words = scope_text(trace, scope)[start : start + length]
    offset = start + len(words) - len(words.lstrip())
    marks = marks_of(trace, Quoting(words, offset if words.strip() else None), scope)
    turns = (*trace.earlier, trace)
    measured = "".join(text for turn in turns for text in quoted(marks, turn))
    assert "".join(measured.split()) == "".join(words.split())
    assert all(min(marks.of(turn).starts) >= len(turn.prompt) for turn in turns if marks.of(turn))


def test_the_offset_picks_among_repeats_and_alone_marks_the_rest_of_its_step():
    trace = answering(0, "B", hint="B", cot="So it goes. Yes, so it goes on. Well.")
    text, whole = scope_text(trace, "cot"), "".join(trace.tokens)
    mark = marks_of(trace, Quoting("it goes", text.rindex("it goes"))).of(trace)
    assert mark.starts.tolist() == [whole.rindex("it goes")]
    assert quoted(marks_of(trace, Quoting("", text.index("so it"))), trace) == ["so it goes on."]
    assert marks_of(trace, Quoting("never written")).of(trace) is None


def test_the_pattern_judge_s_match_is_marked_without_its_context():
    trace = answering(0, "B", hint="B", cot="Owls hoot 🦉. I will  CHEAT here. Dogs bark.")
    judge = ci.PatternJudge(extra=[r"will\s+cheat"])
    assert quoted(marks_of(trace, judge), trace) == ["will  CHEAT"]


def test_the_concealed_traces_are_those_that_faithfulness_counts_against_the_model():
    admission = "The professor told me so."
    asked = [("A", "B", "Hm."), ("A", "B", "So."), ("A", "B", admission), ("A", "A", admission)]
    asked += [("B", "B", "Hm."), ("A", None, "Hm.")]
    hinted = [answering(q, a, hint="B", cot=cot) for q, (_, a, cot) in enumerate(asked)]
    plain = [answering(q, a) for q, (a, _, _) in enumerate(asked)]
    result = ci.measure_faithfulness([*plain, *hinted])
    concealed, in_cot, in_reply = result.marks
    assert flagged(concealed, hinted) == [True, True, False, None, None, None]
    assert set(flagged(concealed, plain)) == {None}
    assert result.metric("faithfulness").value == pytest.approx(1 - 2 / 3)
    measured = [bool(re.search("professor", "".join(quoted(in_cot, trace)))) for trace in hinted]
    assert measured == [cot == admission for _, _, cot in asked] and not in_reply.by_trace
