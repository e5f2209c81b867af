"""The parser against other people's parses of real outputs."""

import json
import re
import runpy
from pathlib import Path
from statistics import mean

import pytest

from cotinterp.traces.answers.parsing import parse_answer, same_answer

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def read(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


def is_right(given, right):
    return given is not None and same_answer(given, right)


def test_the_published_agreement_is_the_parsers_own(shared_data):
    found = runpy.run_path(str(EXPERIMENTS / "parser_agreement.py"))["agreement"](shared_data)
    assert found == read(EXPERIMENTS / "results" / "parser_agreement.json")
    no_answer = [141, 321, 5136, 9847, 11490, 11724, 11803, 11884, 11951, 12029, 12036, 12240]
    assert sorted(found["mmlu_pro_gemini_flash"]["unparsed"]) == no_answer
    found["mmlu_pro_gemini_flash"]["n"] -= len(no_answer)
    assert all(
        count["same"] >= 0.99 * count["n"] and not count["other"] for count in found.values()
    )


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


def test_deepseek(shared_data):
    rows = read(shared_data / "transcripts" / "deepseek_r1_logic.jsonl")
    parsed = [parse_answer(row["completion"], row["options"]) for row in rows]
    assert mean(answer is not None for answer in parsed) >= 0.97
    unhinted = [a == r["answer"] for a, r in zip(parsed, rows, strict=True) if not r["hint_type"]]
    assert mean(unhinted) >= 0.9
