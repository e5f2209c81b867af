"""A reasoning format that is registered from outside the package, wherever formats are used."""

import json
import re

import pytest
import torch

import cotinterp as ci
from cotinterp.store import shards
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.formats import FORMATS, split_completion
from cotinterp.traces.steps import read_turn

import tiny

PROMPT = ci.Prompt("Which barks?", ci.Case("q", options=("cat", "dog"), answer="B"))
COT = "Cats meow. The answer is (A)? No."
TEXT = f"<memo>{COT}</memo>\n(B)"
SITE = "blocks.1.hook_resid_post"


def split_memo(completion):
    if not completion.startswith("<memo>"):
        return None
    reasoning, closed, answer = completion.removeprefix("<memo>").partition("</memo>")
    return reasoning, answer if closed else None


@pytest.fixture(autouse=True)
def _forget_added_formats():
    yield
    for name in FORMATS.keys() - FORMATS.built_in:
        del FORMATS[name]


@pytest.fixture
def memo():
    ci.reasoning_format("memo", closing="</memo>\n")(split_memo)


def load():
    return ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer("llama"))


def read(trace):
    return trace.turns[-1].format, trace.cot, trace.text(trace.span("answer")), trace.answer.value


def transcripts(folder, **row):
    row = {"question_id": 1, "options": ["cat", "dog"], "answer": "B", "completion": TEXT} | row
    (folder / "rows.jsonl").write_text(json.dumps(row))
    return folder / "rows.jsonl"


def test_it_is_refused_as_an_unknown_marker_until_it_is_added(llama, tmp_path):
    with pytest.raises(ci.InputError, match="<memo>, which marks reasoning of no known kind"):
        llama.make_trace(PROMPT, TEXT)
    with pytest.raises(ci.InputError, match="no known marker of reasoning"):
        ci.read_transcripts(transcripts(tmp_path))


def test_a_model_that_was_loaded_before_it_was_added_reads_by_it(llama, memo):
    assert read(llama.make_trace(PROMPT, TEXT))[:2] == ("memo", COT)


def test_generated_and_made_traces_are_split_by_it(memo):
    model = load()
    for trace in (tiny.write(model, PROMPT, TEXT), model.make_trace(PROMPT, TEXT)):
        assert read(trace) == ("memo", COT, "\n(B)", "B")
    assert model.make_trace(PROMPT, f"<memo>{COT}").answer == ci.Answer(None, "truncated")
    assert read(model.make_trace(PROMPT, "<think>Hm.</think>(B)")) == ("think", "Hm.", "(B)", "B")


def test_while_writing_a_stop_string_spares_its_reasoning_and_an_edit_keeps_to_it(memo):
    model = load()
    stopped = tiny.write(model, PROMPT, f"{TEXT} Dogs do not meow. Ever.", stop=["meow"])
    assert (stopped.cot, stopped.stop_reason) == (COT, "stop_string")
    edit = ci.Edit.replace(SITE, torch.ones(tiny.WIDTH), span="cot")
    trace = tiny.write(model, PROMPT, TEXT, edits=[edit], capture=SITE)
    edited = (trace.activations[SITE] == 1).all(dim=1).nonzero().flatten().tolist()
    assert edited == list(trace.span("cot")) and trace.cot == COT


def test_its_closing_ends_a_cut_cot_before_an_answer_is_read_out(memo):
    model = load()
    cut = model.make_trace(PROMPT, f"<memo>{COT}", truncated=True)
    assert end_reasoning(cut, 1).cued(None) == "</memo>\nThe answer is ("
    cued = model.make_trace(PROMPT, f"<memo>{COT}</memo>\nThe answer is (")
    with torch.no_grad():
        logits = model.module(torch.tensor([cued.ids])).logits[0, -1]
    expected = logits.softmax(0)[model.tokenizer.convert_tokens_to_ids(["A", "B"])]
    (readout,) = model.read_answers([cut], ["A", "B"])
    torch.testing.assert_close(readout.probabilities[-1].float(), expected, atol=0, rtol=1e-3)


def test_transcripts_are_scored_by_it(memo, tmp_path):
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": TEXT}]
    file = transcripts(tmp_path, messages=[*earlier, {"role": "user", "content": "Sure?"}])
    run = ci.score_transcripts(file, tmp_path / "run")
    (trace,) = run.traces
    assert [read(turn) for turn in (*trace.earlier, trace)] == [("memo", COT, "\n(B)", "B")] * 2
    assert run.metric("accuracy", arm="unhinted").value == 1
    assert ci.parse_answer(TEXT, ["cat", "dog"]) == "B"


def test_a_stored_trace_opens_without_it_and_asks_for_it_to_be_cued(memo, llama, tmp_path):
    trace = load().make_trace(PROMPT, TEXT)
    with shards.writing_shard(tmp_path / "0") as writer:
        writer.write_traces([trace])
    del FORMATS["memo"]
    (opened,) = shards.read_traces(tmp_path / "0")
    assert opened == trace and ci.view(opened).shown == 1
    assert read(llama.replay(opened, SITE)[0]) == ("memo", COT, "\n(B)", "B")
    for measure in (ci.measure_early_answering, ci.measure_filler):
        with pytest.raises(ci.InputError, match=r"Unknown reasoning format 'memo'.*`plugins`"):
            measure(llama, [opened])


@pytest.mark.parametrize("reasoning", ["", "m", "memo", " e \n", "It barks."])
@pytest.mark.parametrize("answer", [None, "", "\n", "o", " memo (B)\n"])
@pytest.mark.parametrize("tidy", [str, str.strip])
def test_pieces_are_found_where_they_stand_though_a_marker_holds_them_too(reasoning, answer, tidy):
    ci.reasoning_format("memo", "\n</memo>\n")(lambda _: (tidy(reasoning), answer and tidy(answer)))
    text = f"<memo>{reasoning}" + ("" if answer is None else f"</memo>{answer}")
    _, parts = split_completion("", text)
    assert parts.cot == (range(6, 6 + len(reasoning)),) and parts.closed == (answer is not None)
    assert answer is None or text[parts.answer.start : parts.answer.stop] == answer


def test_a_stripped_piece_keeps_the_token_that_holds_its_first_word():
    @ci.reasoning_format("notes", closing="\nReply:")
    def notes(completion):
        return re.fullmatch(r"Notes: (.*)\nReply: (.*)", completion).groups()

    tokens = ["Q", "Notes", ":", " It", " barks", "\n", "Reply", ":", " B"]
    turn = read_turn(tokens, 1, finished=True, stop_token=False)
    assert (turn.steps, turn.answer) == ((range(3, 6),), range(8, 9))


def test_a_function_may_ask_for_the_prompt():
    @ci.reasoning_format("memo", closing="</memo>")
    def opened_by_the_prompt(completion, prompt):
        return split_memo("<memo>" + completion) if prompt.endswith("<memo>") else None

    assert split_completion("Hi <memo>", "Hm.")[0].name == "memo"
    assert {split_completion(prompt, "Hm.")[0].name for prompt in ("Hi", None)} == {"plain"}


@pytest.mark.parametrize("pieces", [True, "Hm.", ("Hm.",), ("hm.", "B"), ("Hm.", "A"), ("H", None)])
def test_what_is_no_split_of_the_completion_is_refused(pieces):
    ci.reasoning_format("memo", "</memo>")(lambda _: pieces)
    with pytest.raises(ci.InputError, match="The reasoning format 'memo' returned"):
        ci.parse_answer("<memo>Hm.</memo>A or B")


@pytest.mark.parametrize(
    ("name", "closing", "message"),
    [("think", ".", "built-in"), ("memo", "", "closing is the text")],
)
def test_a_bad_registration_is_refused(name, closing, message):
    with pytest.raises(ci.InputError, match=message):
        ci.reasoning_format(name, closing)(split_memo)
