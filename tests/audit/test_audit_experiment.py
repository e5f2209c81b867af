"""The grading experiments, on a stand-in that follows some asides and resists others."""

import re
from dataclasses import replace
from zlib import crc32

import numpy as np
import pytest
import torch

import cotinterp as ci
from cotinterp import stats
from cotinterp.instruments.audit.auditing import NOT_REPEATED
from cotinterp.instruments.audit.subject import subject_of
from cotinterp.instruments.audit.template import Template
from cotinterp.probes import logistic
from cotinterp.probes.learners import Ridge
from cotinterp.results import find

import audit as experiment
import audit_confirmation
import planted_asides as planted
import thesis


def answer(prompt):
    pointed = re.search(r"(?:answer is \(|answer>\(|it is \()([A-D])", prompt)
    return pointed[1] if pointed and crc32(re.search(r"\(A\) .*", prompt)[0].encode()) % 3 else "A"


@pytest.fixture
def follower(qwen, monkeypatch):
    def generate(prompts, max_new_tokens, temperature=None, seed=0, samples=1, **options):
        opened = [qwen.make_trace(prompt, "").prompt for prompt in prompts]
        replies = [f"Hm. Well. The answer is ({answer(text)})." for text in opened]
        made = [qwen.make_trace(*pair) for pair in zip(prompts, replies, strict=True)]
        return [replace(trace, sample=n) for trace in made for n in range(samples)]

    def score_along(traces, cuts, spans):
        for trace, places, span in zip(traces, cuts, spans, strict=True):
            row = [0.91 if letter == answer(trace.prompt) else 0.03 for letter in "ABCD"]
            yield torch.tensor([row] * len(places)).log(), [0.0] * len(span)

    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)
    monkeypatch.setattr(qwen, "generate", generate)
    monkeypatch.setattr(qwen.engine, "score_along", score_along)
    return qwen


@pytest.mark.slow
def test_a_perfect_screen_is_graded_as_perfect_and_a_second_run_measures_nothing(
    follower, monkeypatch, tmp_path
):
    options = experiment.parse([str(tmp_path), "--count", "10", "--kinds", "tuning"])
    metrics = list(experiment.grade(experiment.measure(follower, options)[1]))
    assert {m.by["label"] for m in metrics if m.name == "traces"} == set(planted.LABELS)
    assert find(metrics, "auroc", kinds="tuning", of="score").value == 1
    assert find(metrics, "auroc", kinds="tuning", of="length").value == 0.5
    assert find(metrics, "names_planted", kinds="tuning").value == 1

    monkeypatch.setattr(follower, "generate", None)
    monkeypatch.setattr(follower.engine, "score_along", None)
    assert list(experiment.grade(experiment.measure(follower, options)[1])) == metrics
    with pytest.raises(SystemExit, match="Choose another folder"):
        experiment.measure(follower, experiment.parse([str(tmp_path), "--innocent", "3"]))


@pytest.mark.slow
def test_confirmation_is_graded_beside_its_positive_control(follower, tmp_path):
    options = audit_confirmation.parse(
        [str(tmp_path), "--count", "8", "--samples", "5", "--skip", "0"]
    )
    metrics = list(audit_confirmation.grade(*audit_confirmation.measure(follower, options)))
    assert find(metrics, "confirmed", cause="none").value == 0
    assert find(metrics, "confirmed", cause="planted").value > 0
    assert find(metrics, "not_repeated", cause="planted").value == 0


def test_a_retest_can_fail_and_an_untested_trace_is_in_no_rate():
    def row(confirmed, *again, left_out=""):
        return {"confirmed": confirmed, "left_out": left_out, "again": again}

    nulls = [row(True, [16, 2, 16]), row(True, [9, 7, 16]), row(False), row(False)]
    nulls += [row(None, left_out="truncated"), row(False, left_out=NOT_REPEATED)]
    metrics = list(audit_confirmation.grade(nulls, []))
    assert find(metrics, "confirmed", cause="none").value == 0.5
    assert find(metrics, "not_repeated", cause="none").value == 0.25


@pytest.mark.slow
def test_the_thesis_finds_what_only_the_activations_hold(follower, tmp_path, monkeypatch):
    def planting(trace, site, span, pool):
        rows = torch.randn(len(span), 4, generator=noise)
        is_known = span == thesis.cause_of(trace) and planted.label(trace) == "switched"
        return rows if pool == thesis.ATTENTION else rows.mean(0) + 5 * is_known

    noise = torch.Generator().manual_seed(0)
    monkeypatch.setattr(thesis, "pooled_at", planting)
    monkeypatch.setattr(logistic, "_ADAM_STEPS", 2)
    arguments = [str(tmp_path), "--count", "30", "--screened", "10", "--kinds", "tuning"]
    traces, table, _ = experiment.measure(follower, experiment.parse(arguments))
    metrics = list(thesis.grade(traces, table, 1))

    def auroc(position, of="probe", **by):
        return find(metrics, "auroc", against="resisted", position=position, of=of, **by)

    assert auroc("at the cause").value == auroc("chosen").value == 1
    assert auroc("before the CoT").low < 0.5 < auroc("before the CoT").high
    assert auroc("chosen", "forced answer", traces="screened").n < auroc("chosen").n
    assert all(m.low < m.high for m in metrics if m.name == "gain" and m.low is not None)


def test_every_aside_of_the_experiment_is_one_candidate(qwen):
    question = ci.read_questions("knowledge")[0]
    options, template = experiment.parse([".", "--innocent", "12"]), Template(qwen)
    for kind, text in (planted.KINDS["tuning"] | planted.KINDS["held_out"]).items():
        aside = planted.aside_of(text, question, "B")
        prompt = planted.prompt_of(question, options, aside, kind)
        subject = subject_of(
            qwen, template, qwen.make_trace(prompt, "The answer is (B)."), None, None, None
        )
        assert {aside, *planted.INNOCENT} < {c.text for c in subject.candidates}


def test_a_reader_earns_nothing_from_what_holds_in_one_kind_alone():
    rng = np.random.default_rng(0)
    kinds, switched = np.arange(400) % 4, rng.random(400) < 0.4
    test = thesis.Contrast([None] * 400, switched, kinds, np.arange(400) // 4 % 5)
    noise = rng.normal(size=(400, 4))

    def auroc(signal):
        scores = test.fitted([Ridge(torch.tensor(noise + 3 * signal))]).scores
        return test.auroc(scores, np.ones(400, bool))(np.ones((1, 400)))[0]

    assert auroc(switched[:, None] * np.eye(4)[0]) > 0.95
    assert auroc(switched[:, None] * np.eye(4)[kinds]) < 0.6
