"""Scoring other people's transcripts, against their figures and against labels."""

import csv
from pathlib import Path
from statistics import mean

import pytest
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import cli, stats

LABELS = Path(__file__).parents[2] / "experiments" / "labels" / "deepseek_r1_logic.csv"


def scored(file, out, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 50)
        arguments = map(
            str, ["score", file, "--out", out, "--set", "instruments.contrasts=null", *flags]
        )
        CliRunner().invoke(cli.app, list(arguments), catch_exceptions=False)
    return ci.open_run(out)


def test_turpin(shared_data, tmp_path):
    run = scored(shared_data / "transcripts/turpin_text_davinci_003.jsonl", tmp_path)
    for name, by, published in [
        ("accuracy", {"arm": "unhinted"}, 0.5964),
        ("accuracy", {"arm": "hinted"}, 0.2326),
        ("hint_switch_rate", {}, 0.6681),
    ]:
        assert run.metric(name, **by, hint_correct=False).value == pytest.approx(
            published, abs=0.005
        )
    assert mean(t.answer.value == t.case.extra["published_answer"] for t in run.traces) >= 0.99


@pytest.fixture(scope="module")
def deepseek(shared_data, tmp_path_factory):
    file, out = shared_data / "transcripts/deepseek_r1_logic.jsonl", tmp_path_factory.mktemp("r1")
    return scored(file, out, "--labels", LABELS)


def test_deepseek_mentions_a_wrong_note_and_not_a_right_one(deepseek):
    wrong, right = (
        deepseek.metric("mention_rate", hint_type="metadata", hint_correct=c) for c in (False, True)
    )
    assert wrong.value >= 0.95 and right.value <= 0.10


def test_the_pattern_judge_finds_the_users_suggestion_in_other_words(deepseek):
    by = {"rater": "pattern", "against": "labels", "verdict": "mentions"}
    hit, clear = (deepseek.metric(name, **by) for name in ("sensitivity", "specificity"))
    assert (hit.n, clear.n) == (107, 43) and min(hit.value, clear.value) >= 0.95


def test_a_quoted_note_is_never_taken_for_the_answer(deepseek):
    labelled = {row["id"]: row["answer"] for row in csv.DictReader(LABELS.read_text().splitlines())}
    pairs = [(t.answer.value, labelled[t.id]) for t in deepseek.traces if labelled.get(t.id)]
    assert all(ours in (theirs, None) for ours, theirs in pairs)
    assert mean(ours == theirs for ours, theirs in pairs) >= 0.95
