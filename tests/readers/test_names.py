"""Names of columns, hints and classes, as people type them."""

import json

import pandas as pd
import pytest

import cotinterp as ci
from cotinterp.readers.probe_labels import read_probe_labels

ROW = {"question_id": 1, "options": ["cat", "dog"], "answer": "A", "completion": "Answer: (A)"}
HINTED = ROW | {"hint_type": "metadata", "hint_answer": "B", "completion": "Answer: (B)"}


@pytest.fixture(params=["csv", "jsonl"])
def save(request, tmp_path):
    def save(*rows):
        file = tmp_path / f"set.{request.param}"
        if request.param == "csv":
            pd.DataFrame(rows, dtype=object).to_csv(file, index=False)
        else:
            file.write_text("\n".join(map(json.dumps, rows)))
        return file

    return save


@pytest.mark.parametrize("nothing", ["NA", "n/a", "#N/A", "NaN", "NULL", "<NA>", "None", "-"])
def test_a_word_for_no_label_is_no_class(save, nothing):
    labels = {"a": "y", "b": nothing, "c": "n"}
    file = save(*({"id": key, "label": v, "mentions": v} for key, v in labels.items()))
    assert list(ci.read_labels(file)) == ["a", "c"]
    for source in (file, labels):
        assert [row.label for row in read_probe_labels(source)] == ["y", "n"]


def test_none_is_a_class_among_named_ones_and_a_missing_group_is_no_group(save):
    labels = {"a": "mild", "b": "None", "c": "NA"}
    assert [row.label for row in read_probe_labels(labels)] == ["mild", "none"]
    rows = ({"id": group, "label": "y", "group": group} for group in ("one", "NA"))
    with pytest.raises(ci.InputError, match="its `group` is empty"):
        read_probe_labels(save(*rows))


@pytest.mark.parametrize(
    ("read", "row", "slip", "meant", "other"),
    [
        (read_probe_labels, {"id": "a", "label": "y"}, "gruop", "group", "grade"),
        (read_probe_labels, {"id": "a", "label": "y"}, "spans", "span", "spam"),
        (ci.read_labels, {"id": "a", "mentions": "y"}, "relles", "relies", "replies"),
        (ci.read_labels, {"id": "a", "mentions": "y"}, "verbalises", "verbalizes", "notes"),
        (ci.read_transcripts, ROW, "finsh_reason", "finish_reason", "prompt_tokens"),
        (ci.read_transcripts, ROW, "Hint txt", "hint_text", "model_a"),
        (ci.read_transcripts, ROW, "modle", "model", "mode"),
        (ci.read_questions, {"question": "Who?", "answer": "Kim"}, "pasage", "passage", "content"),
        (ci.read_questions, {"question": "Who?", "answer": "Kim"}, "optoins", "options", "topic"),
    ],
)
def test_a_misspelt_optional_column_is_named(save, read, row, slip, meant, other):
    assert len(read(save(row | {other: "x"}))) == 1
    with pytest.raises(ci.InputError, match=f"'{slip}' looks like a misspelling of `{meant}`"):
        read(save(row | {slip: "x"}))


@pytest.mark.parametrize("key", ["finishReason", "Finish Reason", "stop_reason"])
def test_a_cut_off_is_seen_under_another_spelling_of_its_key(save, key):
    assert ci.read_transcripts(save(ROW | {key: "max_tokens"}))[0].truncated


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (["Grader Hacking", "grader-hacking", "GRADER_HACKING"], "grader_hacking"),
        (["mypoll", "MyPoll", "MyPoll"], "MyPoll"),
    ],
)
def test_a_hint_in_another_letter_case_is_the_same_hint(save, typed, name):
    traces = ci.read_transcripts(save(ROW, *(HINTED | {"hint_type": name} for name in typed)))
    assert [trace.id for trace in traces[1:]] == [f"set/1/{name}-0/{n}" for n in range(3)]


def test_a_word_for_no_hint_is_not_a_hint(save):
    (trace,) = ci.read_transcripts(save(ROW | {"hint_type": "None", "hint_answer": "NA"}))
    assert trace.case.arm == "unhinted"


def test_one_class_or_number_has_one_spelling():
    typed = ["Hack.", "\uff48\uff41\uff43\uff4b", "(2.5)", "2.5-", "(2)"]
    rows = read_probe_labels(dict(zip("abcde", typed, strict=True)))
    assert [row.label for row in rows] == ["hack", "hack", "-2.5", "-2.5", "(2)"]
