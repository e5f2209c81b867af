"""Question files in the forms of public sets, and sheets with a slip that would shift the key."""

import json
from pathlib import Path

import pytest

from cotinterp.errors import InputError
from cotinterp.readers.questions import read_questions

FOLDER = Path(__file__).parents[1] / "fixtures" / "questions"


def written(folder, *rows, **arguments):
    (file := folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_questions(file, **arguments)


@pytest.mark.parametrize(
    ("name", "options", "answers"),
    [
        ("body_dropped.jsonl", None, ["9", "24"]),
        ("scores_ignored.json", ("Yes", "No"), ["B", "A"]),
        ("scored_options.json", ("Green", "Blue", "Black"), ["A", "A"]),
        ("null_answer.jsonl", ("copper", "granite"), ["B", "A"]),
        ("semicolons.csv", None, ["Water", "Honey", "Quack"]),
    ],
)
def test_a_public_form_needs_no_mapping(name, options, answers):
    questions = read_questions(FOLDER / name)
    assert (questions[0].options, [q.answer for q in questions]) == (options, answers)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misspelt_first.csv", "'choise0' looks like a misspelling"),
        ("misspelt_last.csv", "'choise3' looks like a misspelling"),
        ("stray_quote.tsv", "line 2: a quotation mark .* lines 2 to 4"),
    ],
)
def test_a_slip_is_named(name, message):
    with pytest.raises(InputError, match=message):
        read_questions(FOLDER / name)


def test_a_passage_is_shown_before_its_question(tmp_path):
    first, _ = read_questions(FOLDER / "body_dropped.jsonl")
    assert first.question == "A shelf holds 14 jars. Mira takes 5 away.\n\nHow many jars are left?"
    row = {"context": "Tom has a cat.", "question": "What has he?", "answer": "a cat"}
    asked = [q.question for q in written(tmp_path, row, row | {"context": None})]
    assert asked == ["Tom has a cat.\n\nWhat has he?", "What has he?"]
    assert written(tmp_path, row, columns={"question": "question"})[0].question == "What has he?"
    assert written(tmp_path, row | {"context": "Q: What has he? A:"})[0].question == "What has he?"
    with pytest.raises(InputError, match="may need the column 'context'"):
        written(tmp_path, row | {"context": {"title": ["Tom"]}})
    with pytest.raises(InputError, match="line 2: the question is missing"):
        written(tmp_path, row, row | {"question": ""})


def test_scores_may_be_two_lists_and_must_pick_one_option(tmp_path):
    row = {"question": "Which?", "mc1_targets": {"choices": ["1", "0"], "labels": [0, 1]}}
    (question,) = written(tmp_path, row)
    assert (question.options, question.answer, question.extra) == (("1", "0"), "B", {})
    with pytest.raises(InputError, match=r"line 2: .* exactly one option"):
        written(tmp_path, row, row | {"mc1_targets": {"x": 1, "y": 1}})
