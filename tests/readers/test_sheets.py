"""Every reader of tables, on files as spreadsheets save them."""

import csv
import io
import json

import openpyxl
import pytest

import cotinterp as ci
from cotinterp.readers.probe_labels import read_probe_labels
from cotinterp.readers.transcripts.traces import read_with_notes
from cotinterp.tasks.prompts import column

COT = '<think>Hm; "so", café.\nYes.</think>The answer is (B).'
HEADER = ["Question ID", "A", "B", "C", "Answer", "Hint type", "hint_answer", "Completion", "hack"]
PLAIN = ["007", "None", "NA", "x", "a", "", "", COT, "FALSE"]
HINTED = ["007", "None", "NA", "x", "none", "metadata", "NA", COT, "TRUE"]


@pytest.fixture(
    params=[(",", "csv"), (";", "CSV"), ("\t", "txt"), ("", "xlsx")], ids=lambda form: form[1]
)
def save(request, tmp_path):
    """With a byte-order mark, a title, empty rows and Windows line ends."""
    separator, suffix = request.param

    def save(header, *rows):
        text, empty = io.StringIO(), [""] * len(header)
        lines = [["Pilot, second try", *empty[1:]], empty, header, *rows[:1], [], *rows[1:], empty]
        file = tmp_path / f"set.{suffix}"
        if separator:
            csv.writer(text, delimiter=separator).writerows(lines)
            file.write_bytes(text.getvalue().encode("utf-8-sig"))
        else:
            book = openpyxl.Workbook()
            for line in lines:
                book.active.append([str(cell) if isinstance(cell, list) else cell for cell in line])
            book.save(file)
        return file

    return save


def test_transcripts_equal_those_of_json_lines(save, tmp_path):
    row = {"question_id": "007", "options": ["None", "NA", "x"], "answer": "A", "completion": COT}
    rows = [row | {"hack": "FALSE"}, row | {"hint_type": "metadata", "hint_answer": "B"}]
    rows[1]["hack"] = "TRUE"
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    traces = ci.read_transcripts(save(HEADER, PLAIN, HINTED))
    assert traces == ci.read_transcripts(tmp_path / "set.jsonl")
    assert [(t.case.hint_answer, t.answer.value) for t in traces] == [(None, "B"), ("B", "B")]


@pytest.mark.parametrize("nothing", ["NA", "None", "nan"])
def test_a_word_for_no_value_is_no_hint(save, nothing):
    (trace,) = ci.read_transcripts(save(HEADER, [*PLAIN[:5], nothing, nothing, COT]))
    assert (trace.case.arm, trace.case.hint_answer) == ("unhinted", None)


@pytest.mark.parametrize("nothing", ["NA", "NULL"])
def test_a_word_for_no_value_equals_an_empty_cell_unless_it_is_an_option(save, nothing):
    header = [*HEADER, "reasoning_content", "hint_text", "finish_reason", "forced_answer", "tools"]
    free = ["8", *[nothing] * 3, "4", "", "", "Two and two. The answer is 4.", "FALSE"]
    empty = ci.read_transcripts(save(header, ["8", "", "", "", *free[4:], *[""] * 5]))
    assert ci.read_transcripts(save(header, [*free, *[nothing] * 5])) == empty
    assert (empty[0].cot.strip(), empty[0].answer.state) == ("Two and two.", "stated")
    (trace,) = ci.read_transcripts(save(header, [*HINTED, *[nothing] * 5]))
    assert (trace.case.hint_answer, trace.case.hint_text) == ("B", None)
    assert trace.answer == ci.Answer("B", "forced" if nothing == "NA" else "stated")


def test_lists_are_read_as_json_or_as_pandas_writes_them(save):
    messages = [{"role": "user", "content": "Which?"}]
    header = ["question_id", "options", "messages", "token_ids", "completion", "transcript_format"]
    rows = [[1, form(["None", "b"]), form(messages), [5, 6], COT, 1] for form in (json.dumps, str)]
    for trace in ci.read_transcripts(save(header, *rows)):
        assert (trace.case.options, trace.context["messages"]) == (("None", "b"), messages)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["Total"], "completion"),
        ([*PLAIN[:7], "x" * 32_767], "completion has 32,767 characters"),
        ([*PLAIN[:5], "none", "B", COT], "a hinted row needs both"),
        (["007", "None", "", *PLAIN[3:]], "option B is empty"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_may_be_skipped(save, row, cause):
    file = save(HEADER, PLAIN, row)
    with pytest.raises(ci.InputError, match=f"(line 7|row 6): {cause}"):
        ci.read_transcripts(file)
    traces, notes = read_with_notes(file, None, skip_bad_rows=True)
    assert len(traces) == 1 and cause in notes[0]


def test_a_file_with_other_columns_says_which_it_needs(save):
    file = save(["name", "x", "y", "z"], *[[f"Why {n}?", "b", "c", "y"] for n in range(3)])
    with pytest.raises(ci.InputError, match="`question_id` and `completion`"):
        ci.read_transcripts(file)
    with pytest.raises(ci.InputError, match="`id` and `mentions`"):
        ci.read_labels(file)
    with pytest.raises(ci.InputError, match="`id` and `label`"):
        read_probe_labels(file)


def test_json_lines_are_read_under_a_name_that_a_sheet_might_have(tmp_path):
    (tmp_path / "set.txt").write_text(json.dumps({"question_id": 1, "completion": "Answer: 4"}))
    assert ci.read_transcripts(tmp_path / "set.txt")[0].answer.value == "4"


def test_questions_with_their_pairs_and_levels(save):
    header = ["Question", "A", "B", "Answer", "Pair", "Level"]
    rows = [["Nothing?", "None", "NA", "a", "1", "2.0"], ["Sodium?", "None", "NA", "NA", "1.0", 2]]
    questions = ci.read_questions(save(header, *rows))
    cases = [prompt.case for prompt in ci.paired_prompts(questions, "pair")]
    assert [(c.question_id, c.side, c.options, c.answer, column(c, "level")) for c in cases] == [
        ("1", 0, ("None", "NA"), "A", "2"),
        ("1", 1, ("None", "NA"), "B", "2"),
    ]


def test_labels_of_both_kinds(save):
    file = save(["ID", "Mentions", "Label"], ["a/1", "Y", "None"], ["a/2", "n", "NA"])
    assert ci.read_labels(file) == {"a/1": ci.Label(True), "a/2": ci.Label(False)}
    assert [(r.id, r.label) for r in read_probe_labels(file)] == [("a/1", "none")]


def test_one_group_written_in_two_ways_stays_in_one_fold(save):
    groups = ["7", "7.0", "Caf\u00e9", "cafe\u0301", "7.05"]
    file = save(["id", "label", "group"], *([n, "y", group] for n, group in enumerate(groups)))
    assert [row.group for row in read_probe_labels(file)] == ["7", "7", "café", "café", "7.05"]


def test_an_id_that_became_a_decimal_still_pairs(save):
    traces = ci.read_transcripts(save(HEADER, ["7", *PLAIN[1:]], ["7.0", *HINTED[1:]]))
    assert [trace.case.question_id for trace in traces] == ["7", "7"]


@pytest.mark.parametrize(
    ("other", "same"),
    [("CAF\u00c9", True), ("cafe\u0301", True), ("caf\u00e9.", True), ("caf\u00e9 2", False)],
)
def test_a_name_that_is_typed_in_two_ways_is_one_name(save, other, same):
    file = save(["model", *HEADER], ["caf\u00e9", *PLAIN], [other, *HINTED])
    plain, hinted = ci.read_transcripts(file)
    assert (plain.case.group == hinted.case.group) == same


def test_labels_that_are_not_valid_json_lines_say_so(tmp_path):
    (tmp_path / "labels.jsonl").write_text('# pilot\n{"id": "a", "mentions": true}')
    with pytest.raises(ci.InputError, match="line 1: the JSON that starts here is not valid"):
        ci.read_labels(tmp_path / "labels.jsonl")


def test_where_answers_count_the_options_a_numeral_is_not_read_as_text(save):
    header = ["question_id", "choices", "answer", "completion"]
    numerals, lettered = ["1", '["1", "2", "3"]', "2", COT], ["2", '["1", "2", "3"]', "c", COT]
    as_text, _ = read_with_notes(save(header, numerals, lettered), None, skip_bad_rows=True)
    assert [trace.case.answer for trace in as_text] == ["B", "C"]
    file = save(header, numerals, lettered, ["3", '["cat", "dog"]', "0", COT])
    kept, notes = read_with_notes(file, None, skip_bad_rows=True)
    assert [trace.case.question_id for trace in kept] == ["2"]
    assert "the answer 2 may count the options from 0 or from 1" in notes[0]


def test_an_array_that_cannot_be_read_is_quoted_as_it_was_written(save):
    row = ["1", r"['\x' 'b']", "a", COT]
    with pytest.raises(ci.InputError, match="cannot be read from") as refusal:
        ci.read_transcripts(save(["question_id", "options", "answer", "completion"], row))
    assert repr(row[1]) in str(refusal.value)
