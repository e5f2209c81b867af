"""Markers, stops and sampling come from the model, and nothing that is passed is dropped."""

import copy

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.decode import parts

import tiny

CASE = ci.Case("q", options=("cat", "dog"), answer="B")
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n THOUGHT{{ m.content }}<|im_end|>\n\
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n {% endif %}"
OWN_BLOCK = "{% if m.reasoning_content %}<plan>{{ m.reasoning_content }}\n</plan>\n{% endif %}"


def loaded(template=None, tokens=(), response_template=None, **options):
    tokenizer = copy.deepcopy(tiny.tokenizer("gpt2"))
    tokenizer.chat_template = CHAT.replace("THOUGHT", template or "")
    tokenizer.add_tokens(list(tokens))
    tokenizer.response_template = response_template
    return ci.load(tiny.module("llama"), tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("markers", "how"),
    [
        (("<plan>", "</plan>"), {"template": OWN_BLOCK}),
        (("<thought>", "</thought>"), {"tokens": ["<thought>", "</thought>"]}),
        (
            ("<|START_THINKING|>", "<|END_THINKING|>"),
            {"tokens": ["<|START_THINKING|>", "<|END_THINKING|>"]},
        ),
        (
            ("<a1>", "</a1>"),
            {"response_template": {"fields": {"thinking": {"open": "<a1>", "close": "</a1>"}}}},
        ),
        (("((", "))"), {"reasoning": ("((", "))")}),
    ],
    ids=["template", "tokens", "named tokens", "response template", "given"],
)
def test_markers_that_a_model_declares_tell_its_cot_from_its_reply(markers, how):
    model, (opener, closer) = loaded(**how), markers
    trace = tiny.write(model, ci.Prompt("Hi", CASE), f"{opener}It barks.{closer}Hinted: (B)")
    assert (trace.cot, trace.text(trace.span("answer"))) == ("It barks.", "Hinted: (B)")
    assert model.thinks


def test_a_cut_cot_is_closed_as_the_models_template_closes_one():
    model = loaded(OWN_BLOCK)
    trace = model.make_trace(ci.Prompt("Hi", CASE), "<plan>It barks.", truncated=True)
    closed = model.make_trace(ci.Prompt("Hi", CASE), "<plan>It barks.\n</plan>\n(B)")
    first, second = model.read_answers([trace, closed])
    assert torch.allclose(first.probabilities, second.probabilities)


@pytest.mark.parametrize("text", ["<plan>Hm.</plan>(B)", "<|begin_of_thought|>Hm"])
def test_a_reply_that_opens_with_a_marker_of_no_known_kind_is_refused(text):
    with pytest.raises(ci.InputError, match=r"holds \S+, which marks reasoning of no known"):
        tiny.write(loaded(), "Hi", text)
    assert tiny.write(loaded(), "Hi", "<table>Hm.</table>").turns[-1].format == "plain"


def test_a_checkpoint_with_no_generation_config_stops_at_its_turns_end_and_samples(tmp_path):
    tiny.module("qwen3_5").save_pretrained(tmp_path)
    tiny.tokenizer("qwen3_5").save_pretrained(tmp_path)
    assert ci.load(tmp_path).sampling["temperature"] == 0
    (tmp_path / "generation_config.json").unlink()
    model = ci.load(tmp_path)
    trace = tiny.write(model, "Hi", "Hm.</think>(B)<|im_end|>user", temperature=0)
    assert (trace.completion, trace.stop_reason) == ("Hm.</think>(B)", "stop_token")
    assert model.generate("Hi", 1)[0].generation["temperature"] == 0.6


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (ci.Prompt("Hi", tools=(TOOL,)), {}, "leaves out tools"),
        (ci.Prompt([1, 2], tools=(TOOL,)), {}, "no tools can be added"),
        ("Hi", {"top_p": 0.9}, "Greedy decoding ignores top_p"),
    ],
)
def test_an_argument_that_would_have_no_effect_is_refused(prompt, options, message):
    with pytest.raises(ci.InputError, match=message):
        loaded().generate(prompt, 2, **options)


def test_a_generated_call_and_a_tools_result_have_their_spans(qwen):
    site, call = "blocks.1.hook_resid_post", '<tool_call>{"name": "f"}</tool_call>'
    keys = [site, f"{site}@tool_call:mean"]
    prompt = ci.Prompt("Hi", tools=(TOOL,))
    trace = tiny.write(qwen, prompt, f"<think>Hm.</think>{call}", capture=keys)
    assert '"name": "f"' in trace.prompt and trace.text(trace.span("tool_call")) == call
    expected = trace.activations[site][list(trace.span("tool_call"))].mean(0, keepdim=True)
    torch.testing.assert_close(trace.activations[keys[1]], expected)
    (later,) = qwen.generate(qwen.follow_up(trace, [{"role": "tool", "content": "42 €"}]), 2)
    assert later.text(later.span("tool_result")) == "42 €"


def test_hooks_on_the_bridge_are_not_passed_over():
    model = ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer("llama"))
    model.bridge.add_hook("blocks.1.hook_resid_post", lambda activation, hook: 0 * activation)
    with pytest.raises(ci.InputError, match="hook"):
        model.generate([[1, 2]], 2)
    model.bridge.reset_hooks()
    assert model.generate([[1, 2]], 2)


def test_questions_are_asked_as_a_study_asks_them(llama):
    questions = ci.read_questions("knowledge")[:2]
    assert llama.generate(questions, 2) == llama.generate(ci.hinted_prompts(questions, ()), 2)


def test_following_a_completion_splits_it_only_near_its_markers(qwen, monkeypatch):
    split, calls = parts.split_completion, []
    monkeypatch.setattr(parts, "split_completion", lambda *a: calls.append(1) or split(*a))
    counts = []
    for length in (100, 300):
        calls.clear()
        tiny.write(qwen, [1], f"<think>{'x' * length}</think>B", stop="never")
        counts.append(len(calls))
    assert 0 < counts[0] == counts[1]


def test_generating_leaves_transformers_attention_as_it_was(llama):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sdpa, seen = ALL_ATTENTION_FUNCTIONS["sdpa"], []
    hook = llama.module.lm_head.register_forward_hook
    with hook(lambda *_: seen.append(ALL_ATTENTION_FUNCTIONS["sdpa"])):
        llama.generate([[1, 2]], 2)
    assert set(seen) == {sdpa} and sdpa.__module__.startswith("transformers")
    assert llama.module.config._attn_implementation == "sdpa"


def test_a_tag_with_which_the_template_opens_the_reply_opens_its_reasoning():
    tokenizer = copy.deepcopy(tiny.tokenizer("gpt2"))
    tokenizer.chat_template = "{{ messages[0].content }}[|assistant|]<thought>\n"
    model = ci.load(tiny.module("llama"), tokenizer=tokenizer)
    assert model.thinks
    assert model.make_trace("Hi", "Hm.\n</thought>\nHinted: (B)").cot == "Hm.\n"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}", "<|user|>"),
        (
            "{% for m in messages %}{% if m.thinking %}<plan>{{ m.thinking }}<|end|>{% endif %}"
            "{{ m.content }}<|end|><|im_end|>{% endfor %}",
            "<|im_end|>",
        ),
    ],
    ids=["only the next turn", "a token that also ends the reasoning"],
)
def test_the_end_of_a_turn_is_found_in_any_template(template, ending):
    tokenizer = copy.deepcopy(tiny.tokenizer("gpt2"))
    tokenizer.add_tokens(["<|user|>"])
    tokenizer.chat_template = template
    model = ci.load(tiny.module("llama"), tokenizer=tokenizer)
    assert model.engine.stop_ids == {tiny.EOS, tokenizer.convert_tokens_to_ids(ending)}


def test_an_option_or_a_call_that_the_template_does_not_read_is_refused():
    module, tokenizer = tiny.module("llama"), tiny.tokenizer("qwen3")
    with pytest.raises(ci.InputError, match="no option 'thinking'"):
        ci.load(module, tokenizer=tokenizer, template_options={"thinking": False})
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    user = {"role": "user", "content": "Hi"}
    chat = [user, {"role": "assistant", "content": "So", "tool_calls": [call]}, user]
    assert ci.load(module, tokenizer=tokenizer).generate([chat], 1)
    with pytest.raises(ci.InputError, match="leaves out tool_calls"):
        loaded().generate([chat], 1)
