import datetime
import json
import subprocess
import sys
import unicodedata

import numpy as np
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from cotinterp.errors import InputError
from cotinterp.readers import tables
from cotinterp.readers.questions import read_questions
from cotinterp.tasks.question import Question

CSV = 'question,A,B,C,answer\n"Café, or\ntea?",None,NA,007,B\nWhich?,x,y,z,C\n'
CLEAN = [
    Question("1", "Café, or\ntea?", ("None", "NA", "007"), "B", "quiz"),
    Question("2", "Which?", ("x", "y", "z"), "C", "quiz"),
]
PETS = ["cat", "dog", "eel"]


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as quiz.csv, and a list of records as quiz.jsonl."""

    def read(content, name=None, **arguments):
        if isinstance(content, list):
            content, name = "".join(json.dumps(r) + "\n" for r in content), name or "quiz.jsonl"
        path = tmp_path / (name or "quiz.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_questions(path, **arguments)

    return read


def keyed(answers, options=PETS, column="answer"):
    return [{"question": "Which?", "options": options, column: answer} for answer in answers]


def letters(questions):
    return "".join(q.answer for q in questions)


SAVED = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";").replace("é;", "é,"),
    "tabs": CSV.replace(",", "\t").replace("é\t", "é,"),
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "header case": CSV.replace("question,A,B,C,answer", " QUESTION, a ,b,c,Answer Key"),
    "empty rows": "\n,,,,\n" + CSV.replace("B\nW", "B\n\n , ,,,\nW") + "\n\n",
    "trailing separators": CSV.replace("r\n", "r,,\n", 1).replace("B\n", "B,\n"),
    "titles": "Quiz; week 3\nExported, today\n\n" + CSV,
    "sep line": "sep=|\n" + CSV.replace(",", "|").replace("é|", "é,"),
    "lower-case answers": CSV.replace("B\n", "b\n").replace("C\n", "(c)\n"),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "repeated header": CSV.replace("Which?", "question,A,B,C,answer\nWhich?"),
    "no header": CSV.split("\n", 1)[1],
    "numbered columns": CSV.replace("A,B,C", "Choice 1,Choice 2,Choice 3"),
    "prefixed columns": CSV.replace("A,B,C", "option_a,option_b,option_c"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == CLEAN


def test_a_title_with_no_header_under_it_is_skipped_aloud(read, caplog):
    assert read("Week 3\n" + SAVED["no header"]) == CLEAN
    assert "line 1: skipped as a title: 'Week 3'" in caplog.text
    assert "read as a question, 3 options and a letter" in caplog.text


RECORDS = [{"Question": q.question, "choices": q.options, "gold": q.answer} for q in CLEAN]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("quiz.json", json.dumps(RECORDS, indent=1)),
        ("quiz.JSON", json.dumps({"prompt": "Be brief.", "tags": ["x"], "examples": RECORDS})),
        ("quiz.json", json.dumps({"train": RECORDS[:1], "test": RECORDS})),
        ("quiz.json", "\n\n".join(map(json.dumps, RECORDS))),
        ("quiz.txt", "\ufeff" + "\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_json_in_each_shape(read, name, text):
    assert read(text, name) == CLEAN


def test_a_split_is_asked_for_when_none_is_called_test(read):
    text = json.dumps({"train": RECORDS[:1], "dev": RECORDS})
    with pytest.raises(InputError, match="several splits: train, dev"):
        read(text, "quiz.json")
    assert read(text, "quiz.json", split="dev") == CLEAN


def test_parquet_keeps_other_columns_as_json(tmp_path):
    more = {"made": datetime.date(2020, 1, 2), "score": float("nan"), "tags": ["a"]}
    parquet.write_table(pyarrow.Table.from_pylist([RECORDS[1] | more]), tmp_path / "q.PARQUET")
    extra = {"made": "2020-01-02", "score": None, "tags": ["a"]}
    assert read_questions(tmp_path / "q.PARQUET") == [
        Question("1", "Which?", ("x", "y", "z"), "C", "q", extra)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"options": ["A)cat", "B)dog", "C)eel"], "correct": "B"},
        {"options": ["(a) cat", "(b) dog", "(c) eel"], "answer": "(b) dog"},
        {"options": {"B": "dog", "A": "cat", "C": "eel", "D": None}, "answer": "b"},
        {"options": json.dumps(PETS), "label": "DOG"},
        {"options": str(PETS), "answer": ["B"]},
        {"options": "A. cat\nB. dog\nC. eel", "answer": "B"},
        {"choices": {"text": PETS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "question": {
                "stem": "Which?",
                "choices": [{"text": t, "label": n} for n, t in enumerate(PETS, 1)],
            },
            "answerKey": "2",
        },
        {"question": "Which?\nOptions:\n(A) cat\n(B) dog\n(C) eel", "target": "(B)"},
        {"question": "Which?\nOptions:\n- cat\n- dog\n- eel", "target": "dog"},
        {"question": "Which?\n\nA. cat\nB. dog\nC. eel", "target": "B"},
        {"option3": "eel", "option1": "cat", "option2": "dog", "answer_index": 1},
    ],
)
def test_options_in_each_form(read, record):
    assert read([{"question": "Which?"} | record]) == [
        Question("1", "Which?", tuple(PETS), "B", "quiz")
    ]


def test_an_option_that_only_looks_lettered_is_left_whole(read):
    options = ["A. Smith", "B. F. Skinner", "Carl Jung"]
    (question,) = read(keyed(["B. F. Skinner"], options))
    assert (question.options, question.answer) == (tuple(options), "B")


def test_the_right_answer_comes_before_the_distractors(read):
    (question,) = read("Question,Incorrect Answer 1,Incorrect Answer 2,Correct Answer\nQ?,A,C,B\n")
    assert (question.options, question.answer) == (("B", "A", "C"), "A")


def test_free_form_answers(read):
    parts = "Find\n(a) the sum\n(b) the product"
    questions = read(
        [
            {"question": "How many?", "answer": "First add.\n#### 1,200"},
            {"question": parts, "answer": "5 and 6"},
            {"question": "Potassium?", "answer": "K"},
            {"question": "None left?", "answer": 0},
        ]
    )
    assert [q.answer for q in questions] == ["1200", "5 and 6", "K", "0"]
    assert {q.options for q in questions} == {None}
    assert (questions[0].extra, questions[1].question) == ({"rationale": "First add."}, parts)


@pytest.mark.parametrize(
    ("answers", "options", "expected"),
    [
        ([0, 2, 1], PETS, "ACB"),
        ([1, 3, 2], PETS, "ACB"),
        ([1.0, 3.0], PETS, "AC"),
        ([20, 1], [1, 10, 20], "CA"),
        ([1, 3], [1, 2, 3], "AC"),
        ([5], ["4.5", "5.0"], "B"),
        (["A", "C"], ["B", "A", "x"], "AC"),
        (["aa", "Aa"], ["AA", "Aa", "aa"], "CB"),
        (["a", "eel", "(B)"], PETS, "ACB"),
        (["same"], ["x", "same", "same"], "B"),
    ],
)
def test_answers_are_read_in_the_one_way_that_fits(read, answers, options, expected):
    assert letters(read(keyed(answers, options))) == expected


@pytest.mark.parametrize(
    ("answers", "options", "fixes"),
    [
        ([1, 2], PETS, {"answer_index": "BC", "answer_number": "AB"}),
        ([0, 1], [1, 0, 7], {"answer_text": "BA", "answer_index": "AB"}),
        ([3, 1], [3, 2, 1], {"answer_text": "AC", "answer_number": "CA"}),
        (["A", "B"], ["B", "A", "AB"], {"answer_letter": "AB", "answer_text": "BA"}),
    ],
)
def test_an_ambiguous_key_is_refused_and_each_fix_works(read, answers, options, fixes):
    records = keyed(answers, options)
    fix = " or ".join(f"{field}=answer" for field in fixes)
    with pytest.raises(InputError, match=f"line 1: .* is ambiguous.* {fix}"):
        read(records)
    for field, expected in fixes.items():
        assert letters(read(records, columns={field: "answer"})) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"first": "cat", "second": "dog", "answer": "B"},
        {"alt1": "cat", "alt2": "dog", "answer": 1},
        {"endings": PETS, "label": 2},
        {"candidates": "cat|dog", "answer": "dog"},
        {"first": "cat", "second": "dog", "third": "eel", "answer": "dog"},
    ],
)
def test_options_that_were_not_recognised_do_not_become_free_form(read, record):
    records = [{"question": "Which?"} | record]
    with pytest.raises(InputError, match=r"line 1: .* seems to pick an option.*options=X,Y,Z"):
        read(records)
    assert read(records, columns={"options": ""})[0].options is None


def test_a_mapping_finds_unusual_and_nested_columns(read):
    record = {"n": 7, "item": {"intro": "Pets.", "ask": "Which?"}, "alts": PETS, "key": [{"at": 3}]}
    columns = {"id": "n", "question": ["item.intro", "item.ask"], "options": "alts"}
    (q,) = read([record], columns=columns | {"answer_number": "key.0.at"})
    assert (q.id, q.question, q.options, q.answer) == ("7", "Pets.\n\nWhich?", tuple(PETS), "C")


def test_a_mapping_finds_the_header_under_a_title(read):
    columns = {"question": "frage", "options": ["Eins", "Zwei"], "answer": "Antwort"}
    (q,) = read("Woche 3\nFrage;Eins;Zwei;Antwort;Fach\nWas?;x;y;b;Bio\n", columns=columns)
    assert q == Question("1", "Was?", ("x", "y"), "B", "quiz", {"Fach": "Bio"})


@pytest.mark.parametrize(("key", "warned"), [("1,5", True), ("0,125", True), ("1,250", False)])
def test_what_may_be_a_decimal_comma_is_pointed_out(read, caplog, key, warned):
    assert read(f"question;answer\nHow much?;{key}\n")[0].answer == key
    assert ("If the comma is a decimal mark" in caplog.text) == warned


def test_options_are_read_from_an_array_as_pandas_saves_it(read):
    options = ("cat", "it's", 'a "b", c', "x " * 40 + "y")
    table = pd.DataFrame({"question": "Which?", "choices": [np.array(options)], "answer": "B"})
    assert read(table.to_csv(index=False))[0].options == options


def test_ids_are_the_sources_own_unless_it_is_told_otherwise(read):
    text = "id,question,answer\n007,Who?,Bond\n0,What?,tea\n007,Where?,home\n"
    with pytest.raises(InputError, match="line 4: the id '007' is also the id of line 2"):
        read(text)
    assert [q.id for q in read(text.replace("007,Where", "x,Where"))] == ["007", "0", "x"]
    assert [q.id for q in read(text, columns={"id": ""})] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no questions"),
        ("question,answer\n", "no questions"),
        (CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        (CSV.replace("é", "e").encode("utf-16-le"), "not UTF-8"),
        (CSV + "Why?,x,y,z,D\n", "line 5: the answer 'D' is not among the options"),
        (CSV + ",x,y,z,A\n", "line 5: the question is missing"),
        (CSV + "Why?,x,y,z,\n", "line 5: the answer is missing"),
        (CSV + "Why?,x,,z,A\n", "line 5: option B is empty"),
        (CSV + "Why?,x,,,A\n", "line 5: there is only one option"),
        (CSV + "Why?,,,,B\n", "line 5: .* seems to pick an option"),
        (CSV + "Why, though?,x,y,z,A\n", "line 5: this row has 6 cells"),
        (CSV + '"Why?,x,y,z,A\nHow?,x,y,z,A\n', "line 5: a quotation mark is unclosed"),
        (CSV.replace("A,B,C", "A,B,D"), "one is missing or repeated"),
        (CSV.replace("A,B,C", "A,B,B"), "line 1: in the header, the name 'B' occurs twice"),
        (CSV.replace("question", "Frage"), "line 1: this is neither a header"),
        ("Frage,answer\nWas?,Tee\n", "no column holds the question.*Frage, answer"),
        ("question,answer,gold\nWhat?,tea,milk\n", "answer=answer or answer=gold"),
        ("question,options,answer\nWhat?,x|y,A\n", "line 2: the options cannot be read"),
        ("Who?,x,y,A\nWhy, though?,x,y,A\nHow?,x,y,B\n", "line 2: this row has 5 cells"),
        ("Who?\nHow?,x,y,B\n", "line 1: this is neither a header"),
        ("1,Who?,x,y,A\n2,How?,x,y,B\n", "first column does not look like questions"),
        (keyed([0, 1, 0, 3]), "line 4: the answer '3' is not among .* counted from 0"),
        (keyed(["B"], [{"text": None}, {"text": "x"}]), "line 1: option A is empty"),
        (keyed([-1]), "line 1: the answer '-1' is not among"),
        (keyed(["cat", "dog", 2]), "line 3: the answer '2' is not among"),
        (keyed(["A) dog"]), "line 1: .* is not among"),
        (keyed([["A", "B"]]), "line 1: the answer should be text or a number"),
        (keyed(["A"], list(range(27))), "line 1: there are 27 options, and the limit is 26"),
        ([*keyed(["A"]), "stray"], "line 2: a row is an object"),
        ('{"question": "a", "answer": "x"}\n{"question": \n', "line 2: the JSON .* is not valid"),
        ('{"question": "a", "answer": "x", "answer": "y"}', "line 1: .*'answer' occurs twice"),
        ('{"question": ' + "[" * 70 + "]" * 70 + "}", "line 1: values nest more than 64"),
        ('{"question": ' + "[" * 100_000, "line 1: values nest more than 64"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_bad_input_names_the_file_the_place_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"quiz\.\w+[,:] .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": {"anwser": "answer"}}, "Unknown field 'anwser'. Did you mean 'answer'"),
        ({"columns": {"answer": "anser"}}, "Unknown column 'anser'. Did you mean 'answer'"),
        ({"columns": {"answer": "A", "answer_text": "B"}}, "Give only one"),
        ({"split": "test"}, "`split` is set to 'test', but does not apply"),
        ({"name": "quiz.parquet"}, "cannot be read as Parquet"),
    ],
)
def test_bad_arguments(read, arguments, message):
    with pytest.raises(InputError, match=message):
        read(CSV, **arguments)


def test_a_long_cell_is_whole_and_a_file_over_the_limit_is_refused(read, monkeypatch):
    text = f"question,answer\n{'x' * 200_000},yes\n"
    assert len(read(text)[0].question) == 200_000
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000"):
        read(text)


@pytest.mark.parametrize("source", ["quiz.csv", "quiz", "dta/quiz.cvs", "data/quiz", "a/b/c", ""])
def test_a_mistyped_path_is_not_taken_for_a_dataset(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="no such file"):
        read_questions(source)


def test_reading_a_csv_imports_nothing_heavy(tmp_path):
    (tmp_path / "quiz.csv").write_text(CSV, encoding="utf-8")
    script = (
        "import sys; from cotinterp import read_questions as read;"
        "print(len(read(sys.argv[1])), {'torch', 'pandas', 'pyarrow', 'datasets'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "quiz.csv"])
    assert output.split() == [b"2", b"set()"]
