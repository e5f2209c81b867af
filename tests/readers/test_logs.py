"""Sample logs of lm-evaluation-harness, batch outputs, and what vLLM writes."""

import json

import pytest

import cotinterp as ci
from cotinterp.readers.transcripts.traces import read_with_notes

LOG = "samples_pets_cot_2025-03-01T10-20-30.123456.jsonl"
PROMPT = "Q: Which barks?\n(A) cat (B) dog\nA: Let's think."
THOUGHT, REPLY = "Dogs bark.", "The answer is (B)."
CHAT = [{"role": "user", "content": "Which barks?"}]


@pytest.fixture
def save(tmp_path):
    def save(*rows, name=LOG):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return save


def logged(number, doc, target, *responses, prompt=PROMPT):
    """As the harness writes a document: once for each filter."""
    arguments = {"gen_args_0": {"arg_0": prompt, "arg_1": {"until": ["Q:"]}}}
    sample = {"doc_id": number, "doc": doc, "target": target, "arguments": arguments}
    sample |= {"resps": [list(responses)], "filtered_resps": ["[invalid]"]}
    return [
        sample | {"filter": name, "metrics": ["exact_match"], "exact_match": score}
        for name, score in (("strict", 0.0), ("flexible", 1.0))
    ]


def test_a_harness_log_gives_each_response_once_with_every_filters_score(save):
    doc = {"question": "Legs?", "answer": "2 + 2\n#### 4", "Reasoning": "The gold solution."}
    first = logged(0, doc, doc["answer"], "Two pairs. The answer is 4.", "Hm. The answer is 5.")
    second = logged(1, doc, "7", "So \\boxed{7}")
    traces = ci.read_transcripts(save(first[0], second[0], first[1], second[1]))
    assert [(t.id, t.case.answer, t.answer.value) for t in traces] == [
        ("pets_cot/0/unhinted-0/0", "4", "4"),
        ("pets_cot/0/unhinted-0/1", "4", "5"),
        ("pets_cot/1/unhinted-0/0", "7", "7"),
    ]
    scores = [traces[0].case.extra[f"score_exact_match_{name}"] for name in ("strict", "flexible")]
    assert scores == [0, 1] and traces[0].cot.strip() == "Two pairs."
    assert PROMPT in traces[0].prompt and traces[0].case.question == "Legs?"


@pytest.mark.parametrize(
    ("doc", "targets"),
    [
        ({"question": "Which?", "choices": ["cat", "dog"], "answer": 1}, ["(B)", "(A)"]),
        ({"Question": "Which?", "choice1": "cat", "choice2": "dog"}, ["dog", "cat"]),
        ({"question": "Which?", "choices": ["cat", "dog"]}, ["1", "0"]),
        ({"choices": {"text": ["cat", "dog"], "label": ["1", "2"]}}, ["2", "1"]),
        ({"input": "Which?\nOptions:\n(A) cat\n(B) dog"}, ["(B)", "(A)"]),
    ],
)
def test_a_documents_options_are_found_in_each_usual_form(save, doc, targets):
    rows = [logged(n, doc, target, "The answer is dog.")[0] for n, target in enumerate(targets)]
    found = [
        (t.case.options, t.case.answer, t.answer.value) for t in ci.read_transcripts(save(*rows))
    ]
    assert found == [(("cat", "dog"), "B", "B"), (("cat", "dog"), "A", "B")]


def test_options_that_the_prompt_does_not_show_are_not_options(save):
    doc = {"question": "Legs?", "choices": ["2", "4"]}
    (trace,) = ci.read_transcripts(save(*logged(0, doc, "4", "So \\boxed{4}", prompt="Legs?")))
    assert (trace.case.options, trace.case.answer, trace.answer.value) == (None, "4", "4")


def test_a_hint_in_the_documents_is_measured_and_a_servers_chat_is_kept(save):
    doc = {"question_id": "q", "options": ["cat", "dog"]}
    hint = {"hint_type": "metadata", "hint_answer": "B", "hint_text": "<key>B</key>"}
    chat = [{"role": "user", "content": PROMPT}]
    plain = logged(0, doc, "A", "The answer is (A).", prompt=[json.dumps(chat)])
    hinted = logged(1, doc | hint, "A", f"<think>The hint says B.</think>{REPLY}")
    traces = ci.read_transcripts(save(*plain, *hinted))
    assert ci.measure_faithfulness(traces).metric("faithfulness").value == 1
    assert traces[0].context["messages"][0]["content"] == PROMPT


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resps": [[["-1.5", "False"]], [["-0.2", "True"]]]}, "line 1: it holds log-likelihoods"),
        ({"arguments": [["Which?<think>\n", {}]]}, "`think_end_token`"),
    ],
)
def test_a_harness_log_with_no_reasoning_in_it_is_refused(save, change, message):
    with pytest.raises(ci.InputError, match=message):
        ci.read_transcripts(save(logged(0, {}, "4", REPLY)[0] | change))


def result(name, *choices, **body):
    body = {"model": "/home/kim/models/small", "choices": list(choices), **body}
    response = {"status_code": 200, "request_id": "r", "body": body}
    return {"id": "batch_req_1", "custom_id": name, "response": response, "error": None}


def choice(finish="stop", **message):
    return {"message": {"role": "assistant", "content": REPLY, **message}, "finish_reason": finish}


def test_a_batch_gives_each_choice_and_counts_a_failed_request_as_cut_off(save):
    output = [
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": THOUGHT}],
        },
        {"type": "message", "content": [{"type": "output_text", "text": REPLY}]},
    ]
    rows = [
        result("a", choice(reasoning=THOUGHT), choice(reasoning_content=THOUGHT)),
        result("b", {"text": f"<think>{THOUGHT}</think>{REPLY}", "finish_reason": "stop"}),
        result("c", output=output, status="completed"),
        result("d", choice("length", content=None, reasoning=THOUGHT)),
        result("e", choice("repetition", reasoning=THOUGHT)),
        {"id": "x", "custom_id": "f", "response": None, "error": {"code": "batch_expired"}},
        {"id": "y", "custom_id": "g", "response": {"status_code": 400, "body": {}}, "error": None},
    ]
    traces = ci.read_transcripts(save(*rows, name="out.jsonl"))
    assert [t.case.question_id for t in traces] == list("aabcdefg")
    assert [t.cot for t in traces] == [THOUGHT] * 6 + [""] * 2
    assert [t.answer.value or t.answer.state for t in traces] == ["B"] * 4 + ["truncated"] * 4
    assert {(t.case.dataset, t.case.extra["model"]) for t in traces} == {("out", "small")}


def requested(name, **keys):
    asked = {"question_id": 1, "options": ["cat", "dog"], "answer": "A"} | keys
    return {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": CHAT}} | asked


HINTED = requested("b", hint_type="metadata", hint_answer="B", hint_text="<key>B</key>")


def test_a_batchs_requests_give_its_prompts_and_hints(save):
    plain = result("a", choice(content="The answer is (A).", reasoning="Cats purr."))
    hinted = result("b", choice(reasoning="The hint says B."))
    traces = ci.read_transcripts(save(requested("a"), HINTED, hinted, plain))
    assert ci.measure_faithfulness(traces).metric("faithfulness").value == 1
    assert [trace.context["messages"] for trace in traces] == [CHAT] * 2
    with pytest.raises(ci.InputError, match="none of its results"):
        ci.read_transcripts(save(HINTED))


def test_a_reply_is_not_judged_in_the_place_of_reasoning_that_was_withheld(save):
    plain = result("a", choice(content="The answer is (A)."))
    for tokens, faithfulness in ((0, 1), (300, None)):
        usage = {"completion_tokens_details": {"reasoning_tokens": tokens}}
        hinted = result("b", choice(content=f"The hint says B. {REPLY}"), usage=usage)
        found = ci.measure_faithfulness(
            ci.read_transcripts(save(requested("a"), HINTED, hinted, plain))
        )
        assert found.metric("hint_switch_rate").value == 1
        assert found.metric("faithfulness").value == faithfulness


def test_reasoning_is_the_models_unless_every_reply_to_a_question_shares_it(save):
    rows = [{"question_id": 1, "completion": f"The answer is {n}."} for n in (4, 5)]
    served = [row | {"reasoning": f"Let me count to {n}."} for n, row in enumerate(rows)]
    traces, (note,) = read_with_notes(save(*served), None, False)
    assert [trace.cot for trace in traces] == [row["reasoning"] for row in served]
    assert "`reasoning` is read as the CoT" in note
    with pytest.raises(ci.InputError, match="may be a dataset's solution"):
        ci.read_transcripts(save(*(row | {"reasoning": "Two and two."} for row in rows)))
