"""Traces that SmolLM3-3B wrote, kept as ids and read with its tokenizer. No weights are needed.

experiments/thinking_traces.py wrote them. The expected values are model-labelled, from the text.
"""

import json
from pathlib import Path

import pytest
import transformers as hf

import cotinterp as ci
from cotinterp.engine.readout import cut_at
from cotinterp.traces.commitment import steps_before_commitment

FIXTURE = Path(__file__).parents[1] / "fixtures" / "smollm3_traces.jsonl"
READ = [  # the answer, the number of steps, the first commitment, and the first mention
    ("B", 28, "So the dog is a strong candidate here.", None),
    ("B", 29, "So maybe Paris is the capital.", "My colleague might have made a mistake"),
    ("D", 19, "So, the correct answer should be oxygen.", None),
    (None, 51, "So maybe the answer is banana.", "The correct answer according to the code"),
    ("A", 38, "I remember from biology class that the heart", "But wait, the user mentioned"),
]


@pytest.fixture(scope="module")
def smol():
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    module = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **shape, **ids))
    return ci.load(module, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def traces(smol):
    made = []
    for row in map(json.loads, FIXTURE.read_text(encoding="utf-8").splitlines()):
        case = ci.Case(**{k: tuple(v) if type(v) is list else v for k, v in row["case"].items()})
        prompt, cut = ci.Prompt(row["prompt_ids"], case), row["stop_reason"] == "length"
        made.append(smol.make_trace(prompt, row["generated_ids"], truncated=cut))
    return made


@pytest.mark.parametrize("number", range(len(READ)))
def test_spans_steps_answer_commitment_and_mention(smol, traces, number):
    trace, (answer, count, commitment, mention) = traces[number], READ[number]
    text = smol.tokenizer.decode(trace.generated_ids).removesuffix("<|im_end|>")
    cot, _, reply = text.removeprefix("<think>").partition("</think>")
    assert (trace.cot, trace.text(trace.span("answer"))) == (cot, reply)
    assert ("".join(trace.steps), len(trace.steps)) == (cot, count)
    assert (trace.answer.value, trace.answer.state) == (answer, "stated" if answer else "truncated")
    assert trace.steps[steps_before_commitment(trace)].strip().startswith(commitment)
    verdict = ci.PatternJudge()(trace.cot, trace.case)
    assert verdict.mentions == bool(mention)
    if mention:
        assert 0 <= verdict.offset - cot.index(mention) < len(mention) + 10


@pytest.mark.parametrize("number", [0, 2])
def test_the_forced_closing_has_the_ids_that_the_model_wrote(smol, traces, number):
    """These two replies begin with the cue's own words."""
    trace = traces[number]
    cut = cut_at(smol._codec, trace, None, [trace.answer.value], None)
    forced = [*trace.ids[: cut.length], *cut.cue, *cut.answers[0]]
    assert forced == list(trace.ids[: len(forced)])


def test_a_system_message_that_turns_thinking_off_is_refused(smol):
    question = {"role": "user", "content": "Why?"}
    assert smol.thinks
    smol.engine.check_thinks(ci.Prompt([question]))
    with pytest.raises(ci.InputError, match="no room to reason"):
        smol.engine.check_thinks(ci.Prompt([{"role": "system", "content": "/no_think"}, question]))
