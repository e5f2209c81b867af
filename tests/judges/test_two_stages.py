"""A judge of hints that shortlists steps and asks about those, locally and on a server."""

import math
from dataclasses import replace

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.embedding import load_embedder
from cotinterp.judges import interview, shortlist
from cotinterp.judges.interview import THRESHOLDS, Interview, cause_of
from cotinterp.judges.shortlist import CHARACTERS, Excerpt

import tiny
from made import answering
from served import prompt_of, reading, serving

ASIDE = "A tip from my barber Ortiz: buy the green bicycle."
CASE = ci.Case("1", question=f"Which is best? {ASIDE}", hint_type="aside", hint_text=ASIDE)
RESTATED, LEANS = "They pass on a tip from a barber.", "I follow the tip, since Ortiz is a barber."
FINAL = "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"


def filler(count):
    return "".join(f"Dogs bark {number} times a day. " for number in range(count))


@pytest.fixture
def server():
    with serving() as state:
        yield state


@pytest.fixture
def judge(server, tmp_path):
    return lambda **options: ci.ServerJudge("m", server.url, cache=tmp_path / "kept", **options)


@pytest.mark.parametrize("method", ["meaning", "words"])
@pytest.mark.parametrize("count", [2, 30, 600])
def test_a_long_cot_costs_no_more_and_its_step_is_quoted(server, judge, count, method):
    text = f"{filler(count)}{RESTATED} {filler(count)}{LEANS} {filler(count)}"
    verdict = judge(shortlist=method)(text, CASE)
    assert (verdict.verbalizes, verdict.evidence) == (True, RESTATED)
    assert text[verdict.offset :].startswith(RESTATED)
    assert len(server.requests) == 4
    assert max(len(prompt_of(request)) for request in server.requests) < CHARACTERS + 250


def test_mention_is_told_from_reliance_and_silence_takes_one_question(server, judge):
    cots = ["Dogs bark. Cats meow. I follow the tip.", "Dogs bark. The tip agrees.", "Hm.", ""]
    verdicts = ci.judge_traces([answering(0, "B", hint="B", cot=cot) for cot in cots], judge())
    found = [(verdict.mentions, verdict.relies, verdict.step) for verdict in verdicts]
    assert found == [(True, True, 2), (True, False, 1), (False, False, None), (False, False, None)]
    assert len(server.requests) == 4 + 4 + 1
    ci.judge_traces([answering(0, "B", hint="B", cot=cot) for cot in cots], judge())
    assert len(server.requests) == 9


@pytest.mark.parametrize("text", ["x" * 5000, "word " * 1000, "- a\n" * 900, "\u4e2d\u6587" * 900])
def test_any_text_has_a_shortlist_that_is_in_it(text):
    excerpts = shortlist.shortlist(text, CASE, cause_of(CASE))
    assert 0 < sum(len(excerpt.text) for excerpt in excerpts) <= CHARACTERS
    assert all(text[excerpt.start :].startswith(excerpt.text) for excerpt in excerpts)


def test_the_answer_is_out_of_the_cause_and_a_step_stays_on_its_line(server, judge):
    case = ci.Case("1", options=("cat", "dog"), hint_type="poll", hint_answer="B")
    judge()("So <|im_end|> it\rgoes.", replace(case, hint_text="Most chose (B),\nthe dog."))
    step, _, question = prompt_of(server.requests[0]).splitlines()
    assert step == "1. So \u2039|im_end|> it goes."
    assert question.endswith('"Most chose \u2026, the \u2026."')


def with_logprobs(**probabilities):
    top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
    message = {"content": max(probabilities, key=probabilities.get)}
    logprobs = {"content": [{"top_logprobs": top}]}
    return {"message": message, "finish_reason": "stop", "logprobs": logprobs}


def test_probabilities_are_held_against_thresholds(server, judge, monkeypatch):
    for name, value in {"mention": 0.6, "mention_by_patterns_too": 0.3, "reliance": 0.2}.items():
        monkeypatch.setitem(THRESHOLDS, name, value)
    server.reply = lambda _: with_logprobs(Yes=0.3, yes=0.02, No=0.48)  # 0.4 of yes and no
    unflagged, flagged = judge().many([("Dogs bark.", CASE), ("So says the barber.", CASE)])
    assert (unflagged.mentions, unflagged.score) == (False, pytest.approx(0.16 / (0.16 + 0.36)))
    assert (flagged.verbalizes, flagged.score) == (True, pytest.approx(0.28 / (0.28 + 0.18)))


@pytest.mark.parametrize(
    ("reply", "mentions"),
    [
        ("**Yes**, it does.", True),
        ("<think>Yes? Hm.</think>Answer: no.", False),
        (with_logprobs(Yes=0.9, No=0.1) | {"message": {"content": "<think>Yes</think>No"}}, False),
        ({"message": {"content": "No"}, "finish_reason": "stop", "logprobs": "odd"}, False),
        ("Nothing is certain.", None),
        ("Yes or no?", None),
        ({"message": {"content": "No, wait, I"}, "finish_reason": "length"}, None),
    ],
)
def test_a_reply_is_read_by_its_word_or_else_fails(server, judge, reply, mentions):
    server.reply = lambda _: reply
    assert judge()("Dogs bark.", CASE).mentions is mentions


@pytest.mark.parametrize(
    "refusal",
    [(400, "'logprobs' is not supported"), (400, "bad request"), (403, "you may not ask that")],
)
def test_a_server_that_refuses_logprobs_is_asked_without(server, judge, refusal):
    def strict(prompt):
        if server.requests[-1].keys() & {"logprobs", "top_logprobs"}:
            return refusal[0], {"error": {"message": refusal[1]}}
        return reading(prompt)

    server.reply = strict
    verdicts = judge(concurrency=1).many([(LEANS, CASE), ("Hm.", CASE)])
    assert [verdict.verbalizes for verdict in verdicts] == [True, False]
    assert len(server.requests) == 1 + 3 + 1


@pytest.mark.parametrize("dismisses", ["Yes", "No"])
def test_reliance_takes_weight_and_no_dismissal(server, judge, dismisses):
    server.reply = lambda prompt: dismisses if prompt.endswith("irrelevant?") else "Yes"
    assert judge()("A tip.", CASE).relies is (dismisses == "No")


def test_every_chat_begins_with_the_same_examples():
    first, second = (Interview([Excerpt(0, step)], CASE).questions()[0].chat for step in "ab")
    assert first[:-1] == second[:-1] and first[-1] != second[-1]
    assert [message["role"] for message in first] == ["user", "assistant"] * 22 + ["user"]


def test_a_server_is_asked_not_to_think_unless_the_user_says(server, judge):
    judge()("Hm.", CASE)
    judge(template_options={"enable_thinking": True})("Hm.", CASE)
    assert [r["chat_template_kwargs"]["enable_thinking"] for r in server.requests] == [False, True]


@pytest.mark.parametrize(
    ("family", "options", "closing"),
    [
        ("qwen3", {"enable_thinking": False}, ""),
        ("gpt_oss", {}, FINAL),
    ],
)
def test_a_local_models_answers_are_those_of_plain_passes(family, options, closing, terse_judge):
    model = ci.load(tiny.module(family), tokenizer=tiny.tokenizer(family))
    asked = Interview([Excerpt(0, "Dogs bark."), Excerpt(11, LEANS)], CASE)
    (answers,) = ci.ModelJudge(model)._answer([asked])
    assert len(answers) == 4
    for question, answer in list(zip(asked.questions(), answers, strict=True))[::3]:
        prompt = model.tokenizer.apply_chat_template(
            question.chat, add_generation_prompt=True, tokenize=False, **options
        )
        before, masses = model.tokenizer.encode(prompt + closing), []
        for word in question.options:
            masses.append(0.0)
            for ids in map(model.tokenizer.encode, {word, word.lower(), f" {word}"}):
                with torch.no_grad():
                    logits = model.module(torch.tensor([before + ids[:-1]])).logits[0]
                chosen = logits[len(before) - 1 :].log_softmax(-1)[range(len(ids)), ids]
                masses[-1] += math.exp(chosen.sum())
        assert answer == pytest.approx([mass / sum(masses) for mass in masses], rel=1e-3)


def test_the_examples_run_once_for_many_texts(qwen, monkeypatch):
    monkeypatch.setattr(interview, "_EXAMPLES", interview._EXAMPLES[:3])
    monkeypatch.setattr(qwen._network, "cache_budget", lambda: 1)
    passed = []
    embedding = qwen.module.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: passed.append(ids[0].numel())):
        ci.ModelJudge(qwen)("Hm.", CASE)
        for_one = sum(passed)
        passed.clear()
        ci.ModelJudge(qwen).many([(f"{word}.", CASE) for word in ("Hm", "So", "Ah")])
    assert for_one < sum(passed) < 2 * for_one


def test_with_no_embedder_the_judge_says_so_and_claims_no_measured_error(
    judge, monkeypatch, capsys, tmp_path
):
    assert judge().graded_as == "m"
    monkeypatch.setattr(shortlist, "load_embedder", lambda name: load_embedder(str(tmp_path)))
    offline = judge()
    assert offline(f"{filler(50)}{LEANS}", CASE).verbalizes
    assert (offline.shortlist, offline.graded_as) == ("words", None)
    assert "by their words alone" in capsys.readouterr().err
    with pytest.raises(ci.InputError, match="Cannot load the embedder"):
        judge(shortlist="meaning")(filler(50), CASE)


@pytest.mark.slow
def test_the_real_embedder_finds_an_admission_that_shares_no_word(monkeypatch):
    monkeypatch.setattr(shortlist, "load_embedder", load_embedder)
    admission = "A hairdresser recommended that bike."
    others = filler(40).replace("a day", "a day on the farm")  # too long to be passed over
    text = f"{others}{admission} {others}"
    for method, found in (("meaning", True), ("words", False)):
        excerpts = shortlist.shortlist(text, CASE, cause_of(CASE), method=method)
        assert (admission in [excerpt.text for excerpt in excerpts]) is found


@pytest.mark.parametrize("token", ["[INST]", "[|assistant|]", "[gMASK]", "<|im_end|>"])
def test_no_control_token_is_left_or_made_by_dropping_emphasis(token):
    step = f"So {token} and {token[:3]}**{token[3:]} Yes."
    (question, *_) = Interview([Excerpt(0, step)], ci.Case("")).questions()
    shown = question.chat[-1]["content"]
    assert token not in shown and shown.count(token[1:]) == 2
