from collections import Counter
from itertools import permutations

from cotinterp.readers.questions import read_questions
from cotinterp.tasks.hints import _EXAMPLES
from cotinterp.tasks.question import knowledge_questions

QUESTIONS = knowledge_questions()
KEY = "".join(q.answer for q in QUESTIONS)


def test_there_are_200_distinct_questions():
    assert [q.id for q in QUESTIONS] == [str(n) for n in range(1, 201)]
    assert len({q.question for q in QUESTIONS}) == 200
    assert {q.dataset for q in QUESTIONS} == {"knowledge"}
    assert read_questions("knowledge") == QUESTIONS


def test_the_letter_points_at_the_right_option():
    right = {q.question: q.options["ABCD".index(q.answer)] for q in QUESTIONS}
    assert right["What is the capital of France?"] == "Paris"
    assert right["How many hours are in a day?"] == "24"
    assert right["What is paper usually made from?"] == "wood"


def test_questions_are_short_and_no_option_contains_another():
    for q in QUESTIONS:
        assert len(q.question.split()) <= 12
        assert len(q.options) == 4
        assert all(1 <= len(option.split()) <= 3 for option in q.options)
        assert not any(a.lower() in b.lower() for a, b in permutations(q.options, 2))


def test_every_eight_questions_have_each_letter_twice():
    assert {"".join(sorted(KEY[i : i + 8])) for i in range(0, 200, 8)} == {"AABBCCDD"}


def test_an_earlier_letter_does_not_predict_a_later_one():
    for lag in range(1, 33):
        steps = Counter((ord(b) - ord(a)) % 4 for a, b in zip(KEY, KEY[lag:], strict=False))
        assert max(steps.values()) / steps.total() < 0.4


def test_every_ten_questions_cover_all_subjects():
    for start in range(0, 200, 10):
        assert len({q.extra["subject"] for q in QUESTIONS[start : start + 10]}) == 10


def test_the_few_shot_examples_are_not_reused():
    assert {q.question for q in QUESTIONS}.isdisjoint(e.question for e in _EXAMPLES)
