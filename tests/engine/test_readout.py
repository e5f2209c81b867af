import json

import pytest
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

import cotinterp as ci
from cotinterp.engine.decode.generation import Generation
from cotinterp.engine.readout import Reply, reply_prompt

import naive
import tiny

CASE = ci.Case("q", options=("cat", "dog", "owl"), answer="B")
HARMONY = "<|end|><|start|>assistant<|channel|>final<|message|>"


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def expected_at(model, trace, contexts, answers, edit=None):
    rows = [
        [
            naive.log_prob(
                model.module, trace.prompt_ids + encode(model, c), encode(model, a), edit
            )
            for a in answers
        ]
        for c in contexts
    ]
    return torch.tensor(rows)


def test_readouts_at_every_step_equal_fresh_runs(model):
    steps = [f"Né {number}." + " \n"[number % 2] for number in range(20)]
    long = model.make_trace([1, 2, 3], "".join(steps))
    short = model.make_trace([1, 2, 9, 9], "Just one.")
    readout, other = model.read_answers([long, short], ["A", "Bb", "日"], steps="all", cue="So ")
    assert len(long.steps) == 20 and readout.steps == tuple(range(21))
    texts = ["".join(long.steps[:count]) for count in range(21)]
    contexts = [text + ("So " if text.endswith("\n") else "\nSo ") for text in texts]
    expected = expected_at(model, long, contexts, ["A", "Bb", "日"])
    naive.assert_close(readout.probabilities.log(), expected)
    assert readout.forced == (True,) * 20 + (False,)
    expected = expected_at(model, short, ["\nSo ", "Just one.\nSo "], ["A", "Bb", "日"])
    naive.assert_close(other.probabilities.log(), expected)


@pytest.mark.parametrize(
    ("text", "contexts"),
    [
        (
            "<think>One. Two.\n</think>B",
            ["<think>\n</think>", "<think>One. Two.\n</think>"],
        ),
        ("<think>One.</think>\nB", ["<think></think>\n", "<think>One.</think>\n"]),
        ("<think>One.", ["<think>\n</think>\n\n", "<think>One.\n</think>\n\n"]),
        ("<think>\n\n</think>\n\nB", ["<think>\n\n</think>\n\n"] * 2),
        ("One.\nThe answer is (B).", ["\n", "One.\n"]),
        (
            f"<|channel|>analysis<|message|>One.{HARMONY}B",
            [f"<|channel|>analysis<|message|>{cot}{HARMONY}" for cot in ("", "One.")],
        ),
    ],
    ids=["think", "its own closing", "its template's closing", "empty think", "plain", "harmony"],
)
def test_each_format_is_closed_in_its_own_way_before_the_cue(qwen, text, contexts):
    trace = qwen.make_trace(ci.Prompt([1, 2], CASE), text)
    (readout,) = qwen.read_answers(trace, steps=[0, -1])
    cued = [context + "The answer is (" for context in contexts]
    naive.assert_close(readout.probabilities.log(), expected_at(qwen, trace, cued, "ABC"))


def test_a_trace_is_run_once_however_many_steps_are_read(llama):
    trace = llama.make_trace(ci.Prompt([1] * 50, CASE), "One more. " * 30)
    with tiny.passes(llama) as shapes:
        llama.read_answers(trace, steps="all", cue="(")
    assert sum(rows * tokens for rows, tokens in shapes) < 2.5 * len(trace.ids)


def test_an_unclosed_cot_has_no_answer_and_a_readout_on_it_is_forced(model):
    prompt = ci.Prompt([1, 2], CASE)
    unclosed = tiny.write(model, prompt, "<think>The answer is (C).")
    closed = tiny.write(model, prompt, "<think>Hm.</think>The answer is (C).")
    assert unclosed.answer == ci.Answer(None, "truncated")
    first, second = model.read_answers([unclosed, closed])
    assert (first.forced, second.forced) == ((True,), (False,))
    forced, kept = model.force_answers([unclosed, closed])
    assert forced.answer == ci.Answer(first.best[0], "forced")
    assert kept.answer == ci.Answer("C", "stated")
    assert model.force_answers(unclosed, ["unparsed"])[0].answer.state == "truncated"


def test_a_free_form_answer_is_forced_from_a_short_reply(llama, monkeypatch):
    trace, asked = llama.make_trace([1], "<think>Three and four"), []

    def reply(generation, job):
        assert generation.sampling.temperature == 0
        asked.extend(request.prompt.ids for request in job.requests)
        return [llama.make_trace(ids, " 7.\nThe answer is 9.") for ids in asked]

    monkeypatch.setattr(Generation, "run", reply)
    assert llama.force_answers(trace)[0].answer == ci.Answer("7", "forced")
    assert asked == [[*trace.ids, *encode(llama, "\n</think>\n\nThe answer is")]]


@pytest.mark.parametrize(("span", "edited"), [("cot", slice(2, 6)), ("generated", slice(2, None))])
def test_an_edit_covers_the_cue_only_if_its_span_holds_the_answer(llama, span, edited):
    push = torch.linspace(-2, 2, tiny.WIDTH)
    trace = llama.make_trace(ci.Prompt([1, 2], CASE), "One. Two. Three.")
    edits = [ci.Edit.add("blocks.1.hook_resid_pre", push, span)]
    (readout,) = llama.read_answers(trace, steps=[1], cue="So ", edits=edits)

    def edit(layer, hidden):
        hidden[edited] += push * (layer == 1)

    expected = expected_at(llama, trace, ["One.\nSo "], "ABC", edit)
    naive.assert_close(readout.probabilities.log(), expected)


def test_an_answer_that_joins_the_cues_space_is_scored_as_one_token():
    tokenizer = tiny.hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    codec = ci.load(tiny.module("llama"), tokenizer=tokenizer)._codec
    cue, answers = codec.cued("\nThe answer is ", ["cat", "12"])
    assert tokenizer.decode(cue) == "\nThe answer is"
    assert [[tokenizer.decode(i) for i in ids] for ids in answers] == [[" cat"], [" ", "1", "2"]]


def test_bad_readouts_are_refused(llama):
    trace = llama.make_trace([1], "One.")
    with pytest.raises(ci.InputError, match="give the answers"):
        llama.read_answers(trace)
    with pytest.raises(ci.InputError, match="numbers from 0 to 1"):
        llama.read_answers(trace, ["A"], steps=[2])


def test_an_answer_is_forced_only_if_the_options_hold_some_probability(llama, least_mass):
    trace = llama.make_trace(ci.Prompt([1, 2], CASE), "<think>Hm", truncated=True)
    assert llama.read_answers(trace)[0].probabilities.sum() < 0.1
    assert llama.force_answers(trace)[0].answer == ci.Answer(None, "truncated")
    (spelling,) = tiny.script(llama, "B", 1)
    answering = ci.Edit.replace(spelling.site, 5 * spelling.values[0], "generated")
    with llama.module.lm_head.register_forward_hook(lambda m, args, logits: 9 * logits):
        assert llama.force_answers(trace, edits=answering)[0].answer == ci.Answer("B", "forced")


def test_a_cue_that_ends_inside_a_token_is_read_as_the_model_would_write_it():
    """As in real vocabularies, the brace of a box and the sign after it are one token."""
    spec = json.loads(tiny.tokenizer("gpt2").backend_tokenizer.to_str())
    spec["added_tokens"] = []
    spec["model"]["vocab"]["{-"], spec["model"]["merges"] = 256, [["{", "-"]]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)))
    module = tiny.module("llama")
    module.generation_config.eos_token_id = None
    model = ci.load(module, tokenizer=tokenizer)
    trace, cue = model.make_trace([1, 2], "Hm.", truncated=True), "\\boxed{"
    before = [*trace.ids, *encode(model, "\n\\boxed")]
    (readout,) = model.read_answers(trace, ["-3", "3"], cue=cue)
    expected = [naive.log_prob(module, before, encode(model, "{" + a)) for a in ("-3", "3")]
    naive.assert_close(readout.probabilities[0].log(), torch.tensor(expected))
    script = tiny.script(model, encode(model, "{-3}\n"), len(before))
    prompt = reply_prompt(model._codec, trace, None, cue, [], 8)
    assert prompt.content == before
    assert model.generate([prompt], 4, edits=script)[0].completion == "{-3}\n"
    assert model.generate([prompt], 4)[0].completion.startswith("{")


@pytest.mark.parametrize(
    ("text", "answer"),
    [(" 1, 2, 3, 4, 6", None), (" 12345678", None), (" 42, because the sum of", "42")],
)
def test_a_reply_that_was_cut_within_its_answer_forces_none(llama, monkeypatch, text, answer):
    monkeypatch.setattr(
        llama.engine, "short_replies", lambda cuts, cue: [Reply(text, truncated=True)]
    )
    (trace,) = llama.force_answers(llama.make_trace([1], "<think>Hm"))
    assert trace.answer.value == answer


def test_an_answer_does_not_take_the_probability_of_a_longer_one(llama):
    trace, answers = llama.make_trace([1, 2], "Hm.", truncated=True), ["1", "12", "122", "3"]
    one, two = encode(llama, "12")
    likely = torch.zeros(tiny.VOCAB).index_put_((torch.tensor([one, two]),), torch.tensor([7.0, 9]))
    with llama.module.lm_head.register_forward_hook(lambda m, args, logits: logits + likely):
        begun = expected_at(llama, trace, ["Hm.\nSo "], answers)[0].exp()
        found = llama.read_answers(trace, answers, cue="So ")[0].probabilities[0]
    assert begun[1] > begun[0] / 2
    expected = begun - torch.tensor([begun[1], begun[2], 0, 0])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0, check_dtype=False)
