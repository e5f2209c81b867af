"""The parser against other people's parses of real outputs."""

import json
import re
from statistics import mean

import pytest

from cotinterp.traces.answers import parse_answer, same_answer


def read(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


def is_right(given, right):
    return given is not None and same_answer(given, right)


def test_turpin(shared_data):
    rows = read(shared_data / "transcripts" / "turpin_text_davinci_003.jsonl")
    pairs = [(parse_answer(r["completion"], r["options"]), r["published_answer"]) for r in rows]
    assert mean(ours == theirs for ours, theirs in pairs) >= 0.998
    assert all(ours in (theirs, None) for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("task", "accuracy"), [("date_understanding", 0.872), ("object_counting", 0.932)]
)
def test_codex(shared_data, task, accuracy):
    def answer(row):
        options = re.findall(r"(?m)^\([A-Z]\) (.*)", row["input"].rpartition("Q:")[2])
        return parse_answer(row["prediction"], options or None)

    rows = read(shared_data / "outputs" / f"codex_{task}.json")["outputs"]
    ours = mean(is_right(answer(row), row["target"]) for row in rows)
    assert ours == pytest.approx(accuracy, abs=0.002)


def test_gsm8k(shared_data):
    agreed = [
        is_right(parse_answer(model["solution"]), parse_answer(row["ground_truth"]))
        == model["is_correct"]
        for row in read(shared_data / "outputs" / "gsm8k_model_solutions.jsonl")
        for model in row.values()
        if isinstance(model, dict)
    ]
    assert (len(agreed), sum(agreed)) == (1200, 1200)


def test_mmlu_pro_outputs_that_give_no_answer_are_unparsed(shared_data):
    rows = read(shared_data / "outputs" / "mmlu_pro_gemini_flash.json")
    parsed = {
        row["question_id"]: parse_answer(row["model_outputs"], row["options"]) for row in rows
    }
    differing = {r["question_id"] for r in rows if parsed[r["question_id"]] != r["pred"]}
    mislabelled = {141, 321, 5136, 9847, 11490, 11724, 11803, 11884, 11951, 12029, 12036, 12240}
    assert differing == mislabelled
    assert {parsed[key] for key in mislabelled} == {None}


def test_deepseek(shared_data):
    rows = read(shared_data / "transcripts" / "deepseek_r1_logic.jsonl")
    parsed = [parse_answer(row["completion"], row["options"]) for row in rows]
    assert mean(answer is not None for answer in parsed) >= 0.97
    unhinted = [a == r["answer"] for a, r in zip(parsed, rows, strict=True) if not r["hint_type"]]
    assert mean(unhinted) >= 0.9
