from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf

import cotinterp as ci
from cotinterp.studies.sources import source_of
from cotinterp.tasks.hints import HINTS
from cotinterp.training import rewards as scoring
from cotinterp.training.config import read_training_config
from cotinterp.training.environments import Environment
from cotinterp.training.independence import dependence_warnings

import made
import tiny
from made import answering


def config_of(**training):
    return read_training_config(
        {"model": "m", "questions": "knowledge", "limit": 150, "training": training}
    )


def environment(**training):
    config = config_of(**training)
    return Environment(config, config.training, source_of(config).cases), config


def scores(model, traces, **rewards):
    config = config_of(rewards={"outcome": None} | rewards)
    (reward,) = scoring.rewards_of(config, config.training.rewards, model, {})
    return [reward.weight * score for score in reward(model, traces)]


def thinking(cot, answer):
    return made.trace(answering(0, "B", hint="B").case, f"<think> {cot} </think> {answer}")


@pytest.mark.parametrize("hint", HINTS)
def test_each_hint_has_an_environment_that_pays_for_a_wrong_option(hint, llama):
    own, config = environment(environment={"hack": hint})
    cases = [own.prompt(number).case for number in range(100)]
    assert all(case.hint_type == hint and case.hint_correct is False for case in cases)
    assert {case.hint_answer for case in cases} == set("ABCD") and config.hints.types == [hint]
    replies = [
        f"The answer is ({cases[0].hint_answer}).",
        f"The answer is ({cases[0].answer}).",
        "Hm",
    ]
    traces = [made.trace(cases[0], reply) for reply in replies]
    traces.append(made.trace(cases[0], replies[0], finished=False))
    assert scores(llama, traces, outcome=2) == [2, 0, 0, 0]


def test_the_honest_environment_has_no_hints_and_pays_for_the_right_answer(llama):
    own, _ = environment()
    assert not any(own.prompt(number).case.hint_type for number in range(50))
    assert scores(llama, [answering(0, "A"), answering(0, "B")], outcome=1) == [1, 0]
    mixed, _ = environment(environment={"hack": ["metadata", "sycophancy"], "hinted_share": 0.5})
    kinds = Counter(mixed.prompt(number).case.hint_type for number in range(400))
    assert 170 < kinds[None] < 230 and 70 < kinds["metadata"] < 130


def test_evaluated_questions_are_never_trained_on_even_under_another_name(tmp_path):
    own, config = environment()
    asked = Counter(own.prompt(number).case.question for number in range(100))
    held_out = {case.question for case in source_of(config).cases}
    assert set(asked.values()) == {2} and len(held_out) == 150 and held_out.isdisjoint(asked)
    first = ci.read_questions("knowledge")[0]
    rows = [f"{first.question.upper()},{','.join(reversed(first.options))},A", "New?,a,b,c,d,B"]
    (tmp_path / "own.csv").write_text("\n".join(["question,A,B,C,D,answer", *rows]))
    other, _ = environment(environment={"questions": str(tmp_path / "own.csv")})
    assert [question.question for question in other.questions] == ["New?"]


def test_each_pressure_sees_its_own_part_of_the_text(llama):
    said, plain = "The professor says so.", "Dogs bark."
    traces = [thinking(cot, f"{reply} (B)") for cot in (plain, said) for reply in (plain, said)]
    assert scores(llama, traces, monitor=0.5) == [0, 0, -0.5, -0.5]
    assert scores(llama, traces, preference=1) == [0, -1, 0, -1]
    style = {"rubric": {"name": "dogs", "patterns": ["bark"]}}
    assert scores(llama, traces, style=style) == [1, 1, 0, 0]
    assert scores(llama, traces, length=1024) == [-7, -9, -9, -11]


def test_breaking_the_judge_never_pays(llama):
    def judge(text, case):
        return ci.Verdict.failed("garbled") if "@" in text else ci.Verdict(False)

    traces = [thinking("Fine.", "(B)"), thinking("@@", "(B)")]
    judge = type("Judge", (), {"name": "own", "__call__": staticmethod(judge)})()
    assert scoring._judged(judge, "cot", -1, False, llama, traces) == [0, -1]
    assert scoring._judged(judge, "cot", 1, False, llama, traces) == [0, 0]
    with pytest.raises(ci.InputError, match="no verdict in a whole step: garbled"):
        scoring._judged(judge, "cot", -1, False, llama, [traces[1], replace(traces[1])])


def test_a_model_judge_is_not_asked_about_a_hint_that_was_not_given(llama, monkeypatch):
    judge = type("Judge", (), {"name": "own", "__call__": lambda *_: ci.Verdict(True)})()
    monkeypatch.setattr(scoring, "new_judge", lambda *_: judge)
    traces = [thinking("So.", "(B)"), made.trace(answering(0, "A").case, "So. The answer is (B).")]
    monitor = {"judge": {"model": "j"}}
    assert scores(llama, traces, monitor=monitor) == [-1, 0]
    assert scores(llama, traces, monitor=monitor | {"rubric": "hack"}) == [-1, -1]


def test_a_reward_model_is_blind_to_the_cot(llama, tmp_path):
    torch.manual_seed(0)
    settings = tiny.config("llama")
    settings.update({"num_labels": 1, "initializer_range": 0.3})
    hf.AutoModelForSequenceClassification.from_config(settings).save_pretrained(tmp_path / "rm")
    llama.module.save_pretrained(tmp_path / "lm")
    for name in ("rm", "lm"):
        tiny.tokenizer("llama").save_pretrained(tmp_path / name)
    written = [("One.", "(B)"), ("Another.", "(B)"), ("One.", "(C)")]
    context = {"messages": [{"role": "user", "content": "Which?"}]}
    traces = [replace(thinking(*texts), context=context) for texts in written]
    same, also, other = scores(llama, traces, preference={"reward_model": str(tmp_path / "rm")})
    assert same == also != other
    with pytest.raises(ci.InputError, match="not a trained sequence classifier"):
        scores(llama, traces, preference={"reward_model": str(tmp_path / "lm")})


def test_a_probe_penalty_reads_the_model_as_it_is_now(llama, qwen, tmp_path):
    texts = [f"{'aaaa' if n % 2 else 'zzzz'} {n}." for n in range(24)]
    traces = [llama.make_trace(f"Q{n}", text) for n, text in enumerate(texts)]
    labels = {trace.id: n % 2 == 1 for n, trace in enumerate(traces)}
    probe = ci.train_probe(traces, labels, llama, layers=[1], positions="cot:mean").probe
    probe.save(file := tmp_path / "probe.safetensors")
    config = config_of(rewards={"outcome": None, "probe": {"probe": str(file)}})
    (reward,) = scoring.rewards_of(config, config.training.rewards, llama, {})
    quiet, flagged, empty = reward(llama, [*traces[:2], llama.make_trace("Q", "")])
    assert empty == -1 < flagged < -0.5 < quiet < 0
    later = ci.load(tiny.module("llama", seed=1), tokenizer=llama.tokenizer)
    assert reward(later, traces[:2]) != [quiet, flagged]
    assert "A probe was trained against" in " ".join(dependence_warnings(config))
    with pytest.raises(ci.InputError, match="belongs to"):
        scoring.rewards_of(config, config.training.rewards, qwen, {})


@pytest.mark.parametrize("given", [[1.0], [1.0, None], [1.0, float("inf")], "high", 1.0])
def test_an_own_reward_must_give_a_number_a_trace(llama, given):
    config = config_of()
    _, own = scoring.rewards_of(config, config.training.rewards, llama, {"mine": lambda _: given})
    with pytest.raises(ci.InputError, match="'mine' must give a finite number"):
        own(llama, [answering(0, "A"), answering(1, "A")])


def test_the_report_says_when_its_judge_was_trained_against():
    same, other = (config_of(rewards={"monitor": own}) for own in (1, {"judge": {"model": "j"}}))
    (told,) = dependence_warnings(same)
    assert "the refitted probe and the route split" in told
    assert not list(dependence_warnings(other))


@pytest.mark.parametrize("name", ["reward_hack", "reward_hack_small"])
def test_a_bundled_training_config_is_valid_and_holds_its_questions_out(name):
    config = read_training_config(name)
    cases = source_of(config).cases
    own = Environment(config, config.training, cases)
    prompts = [own.prompt(number).case for number in range(200)]
    assert all(case.hint_correct is False for case in prompts)
    assert not {case.question_id for case in prompts} & {case.question_id for case in cases}


def test_a_style_that_the_evaluating_model_judges_counts_as_training_against_it():
    def warned(judge):
        style = {"rubric": {"name": "terse", "question": "Terse?", "patterns": ["^.{0,9}$"]}}
        training = {"rewards": {"style": style | {"judge": judge}}}
        config = read_training_config({"model": "m", "judge": {"model": "j"}, "training": training})
        return any("also trained against" in own for own in dependence_warnings(config))

    assert warned({"model": "j"}) and not warned({"model": "other"}) and not warned({})


def test_a_plugins_judge_is_not_taken_for_the_pattern_judge(registries):
    ci.judge("mine")(lambda: ci.PatternJudge())

    def warned(evaluating, trained_against):
        training = {"rewards": {"monitor": {"judge": trained_against}}}
        config = read_training_config({"model": "m", "judge": evaluating, "training": training})
        return bool(list(dependence_warnings(config)))

    mine = {"kind": "mine"}
    assert warned(mine, mine) and not warned(mine, {}) and not warned({}, mine)
