import json

import pytest

import cotinterp as ci
from cotinterp.engine.conversation import earlier_turns, turn_trace

import naive
import tiny

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


def calling(thought, word):
    call = {"type": "function", "function": {"name": "look", "arguments": json.dumps({"w": word})}}
    return {
        "role": "assistant",
        "content": None,
        "reasoning_content": thought,
        "tool_calls": [call],
    }


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Which barks?"},
    calling("First the cat.", "cat"),
    {"role": "tool", "content": "t"},
    calling("Now the dog.", "dog"),
    {"role": "tool", "content": "Il aboie, é."},
    {"role": "assistant", "content": "The dog.", "reasoning_content": "That settles it."},
    {"role": "user", "content": "Its letter?"},
]
LAST = {"completion": "The answer is (B).", "reasoning_content": "Dog is second."}
THOUGHTS = ["First the cat.", "Now the dog.", "That settles it.", "Dog is second."]


def parts(trace, name):
    return trace.text(trace.span(name)).strip()


def test_each_turn_is_replayed_in_the_context_that_the_model_saw(tmp_path):
    tiny.module("qwen3").save_pretrained(tmp_path / "model")
    (tokenizer := tiny.tokenizer("qwen3")).save_pretrained(tmp_path / "model")
    row = {"question_id": 1, "options": ["cat", "dog"], "messages": MESSAGES, "tools": TOOLS} | LAST
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    site = "blocks.2.hook_resid_post"
    config = {
        "model": str(tmp_path / "model"),
        "transcripts": str(tmp_path / "chat.jsonl"),
        "capture": [site, f"{site}@tool_call", f"{site}@tool_result"],
        "instruments": {"routes": None, "answer_probe": None},
    }
    ci.run_study(config, tmp_path / "run")
    (trace,) = ci.open_run(tmp_path / "run").traces
    turns = (*trace.earlier, trace)
    assert [turn.cot.strip() for turn in turns] == THOUGHTS and trace.answer.value == "B"
    assert [parts(turn, "tool_result") for turn in turns] == ["", "t", "Il aboie, é.", ""]
    assert [parts(turn, "tool_call").count('{"w": ') for turn in turns] == [1, 1, 0, 0]
    assert [parts(turn, "answer")[:8] for turn in turns] == ["", "", "The dog.", "The answ"]
    assert turns[1].prompt[: turns[1].prompt.index("t\n</tool_response>")] == turns[1].text(
        range(turns[1].turns[0].results[0].start)
    )
    seen = [[thought in turn.prompt for thought in THOUGHTS].count(True) for turn in turns]
    assert seen == [0, 1, 2, 0]
    for turn, index in zip(turns, (2, 4, 6, 8), strict=True):
        before = [message | {"content": message["content"] or ""} for message in MESSAGES[:index]]
        given = tokenizer.apply_chat_template(before, tools=TOOLS, add_generation_prompt=True)
        assert turn.prompt_ids == given["input_ids"]
        clean = naive.forward(tiny.module("qwen3"), turn.ids)[1][site]
        naive.assert_close(turn.activations[site], clean)
        for name in ("tool_call", "tool_result"):
            naive.assert_close(turn.activations[f"{site}@{name}"], clean[list(turn.span(name))])


def test_a_template_that_opens_reasoning_and_never_writes_it_back():
    model = ci.load(tiny.module("qwen3"), tokenizer=tiny.tokenizer("deepseek"))
    chat = [MESSAGES[1], *MESSAGES[6:], MESSAGES[6] | {"reasoning_content": "Again."}]
    first, second = earlier_turns(model, ci.Prompt(chat), chat)
    assert (first.cot.strip(), second.cot.strip()) == (THOUGHTS[2], "Again.")
    assert THOUGHTS[2] not in second.prompt and parts(first, "answer").startswith("The dog.")


@pytest.mark.parametrize("template", ["gpt_oss", "qwen3_5"])
def test_other_reasoning_templates(template):
    model = ci.load(tiny.module("qwen3"), tokenizer=tiny.tokenizer(template))
    turns = earlier_turns(model, ci.Prompt(MESSAGES, tools=tuple(TOOLS)), MESSAGES)
    assert [turn.cot.strip() for turn in turns] == THOUGHTS[:3]
    assert ["cat" in parts(turn, "tool_call") for turn in turns] == [True, False, False]
    assert [parts(turn, "tool_result") for turn in turns] == ["", "t", "Il aboie, é."]


def test_what_a_template_would_drop_is_refused_and_what_it_keeps_is_not(llama):
    with pytest.raises(ci.InputError, match=r"message 2: .* would be left out"):
        earlier_turns(llama, ci.Prompt(MESSAGES), MESSAGES)
    plain = [{k: v for k, v in message.items() if k != "reasoning_content"} for message in MESSAGES]
    first, second = earlier_turns(llama, ci.Prompt(plain), plain)
    assert "cat" in parts(first, "tool_call") and (first.cot, parts(second, "tool_result")) == (
        "",
        "t",
    )


def test_content_in_parts_reaches_the_prompt(qwen):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Which barks?"}]}]
    assert "Which barks?" in turn_trace(qwen, ci.Prompt(chat), chat, [1]).prompt


def test_a_reply_that_was_cut_off_is_not_closed_for_it(qwen):
    reply = {"role": "assistant", "content": "", "reasoning_content": "First the"}
    trace = turn_trace(qwen, ci.Prompt(MESSAGES[:2]), MESSAGES[:2], reply, truncated=True)
    assert (trace.completion, trace.answer.state) == ("<think>\nFirst the", "truncated")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5"])
def test_a_think_block_is_opened_once_whoever_opens_it(template):
    model = ci.load(tiny.module("qwen3"), tokenizer=tiny.tokenizer(template))
    reply = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nDone."}
    trace = turn_trace(model, ci.Prompt(MESSAGES[:2]), MESSAGES[:2], reply)
    assert (trace.prompt + trace.completion).endswith(f"assistant\n{reply['content']}")
    assert trace.cot.strip() == "Hm."
