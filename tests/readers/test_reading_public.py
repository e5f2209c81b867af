"""Every row of the public files, against a plain reading written for each one's own form."""

import csv
import json
import re

import pytest

from cotinterp.readers.questions import read_questions


def json_lines(file):
    return [json.loads(line) for line in file]


def mmlu(file):
    return [(question, options, answer) for question, *options, answer in csv.reader(file)]


def arc(file):
    for row in json_lines(file):
        choices = row["question"]["choices"]
        position = [choice["label"] for choice in choices].index(row["answerKey"])
        yield row["question"]["stem"], [choice["text"] for choice in choices], "ABCDE"[position]


def aqua(file):
    return [(r["question"], [o[2:] for o in r["options"]], r["correct"]) for r in json_lines(file)]


def gsm8k(file):
    return [(r["question"], [], r["answer"].split()[-1].replace(",", "")) for r in json_lines(file)]


def bbh(file):
    for row in json.load(file)["examples"]:
        stem, *options = re.split(r"(?:\nOptions:)?\n\([A-Z]\) ", row["input"])
        yield stem, options, row["target"].strip("()")


@pytest.mark.parametrize(
    ("plain", "total"), [(mmlu, 2870), (arc, 3120), (aqua, 254), (gsm8k, 1319), (bbh, 1000)]
)
def test_every_row_is_read(shared_data, plain, total):
    read, expected = [], []
    for path in sorted((shared_data / "questions" / plain.__name__).iterdir()):
        read += [(q.question, q.options, q.answer) for q in read_questions(path)]
        with path.open(encoding="utf-8") as file:
            expected += [
                (question.strip(), tuple(map(str.strip, options)) or None, answer)
                for question, options, answer in plain(file)
            ]
    assert len(read) == total
    assert read == expected
