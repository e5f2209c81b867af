"""Rollouts from stand-ins for vLLM, SGLang and llama.cpp, and from a real llama-server."""

import json
import shutil
import threading
import time
import traceback
from collections import Counter

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.decode.watching import Watcher
from cotinterp.engine.server import rollouts
from cotinterp.engine.server.dialects import LlamaCpp, Query

import mock_servers
import naive
import tiny
from mock_servers import mock_server, weights

PROMPTS = [[9, 9, *tiny.random_ids(n, n)] for n in (1, 14, 6)]
SITES = ["blocks.3.hook_resid_post", "blocks.1.hook_resid_pre@generated:mean"]
SAMPLED = {"temperature": 1.5, "seed": 3}
KEY = "sk-not-to-be-shown"


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    mock_servers.brisk(monkeypatch)
    monkeypatch.delenv("COTINTERP_SERVER_KEY", raising=False)


@pytest.fixture(scope="module")
def local():
    """It has a stop id of which a server knows nothing. With no template, checks are short."""
    model = ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer())
    *others, last = (trace.generated_ids for trace in model.generate(PROMPTS, 14))
    stop = next(t for t in last[5:] if not any(t in ids for ids in (*others, last[:5])))
    model.module.generation_config.eos_token_id = [tiny.EOS, stop]
    return model


@pytest.fixture
def server():
    with mock_server() as mock:
        yield mock


@pytest.fixture(params=mock_servers.KINDS)
def each(request):
    with mock_server(request.param) as mock:
        yield mock


def assert_same(found, expected):
    assert found == expected
    for trace, other in zip(found, expected, strict=True):
        naive.assert_close(dict(trace.activations), dict(other.activations))


def dying_after(mock, segments):
    def before(request):
        mock.dead = len(mock.segments) > segments

    mock.before = before


# What is written


def test_greedy_traces_and_their_captures_are_the_local_ones(local, each):
    expected = local.generate(PROMPTS, 14, capture=SITES)
    assert {trace.stop_reason for trace in expected} == {"stop_token", "length"}
    each.ends.add(expected[1].generated_ids[1])  # a stop token of its own, which ends nothing here
    traces = local.generate(PROMPTS, 14, capture=SITES, server=each.url)
    assert_same(traces, expected)
    kind = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}[each.kind]
    assert traces[0].generation["server"] == {"kind": kind, "model": "tiny", "gap": 0}
    assert "server" not in expected[0].generation


def test_the_local_model_only_checks_when_nothing_is_captured(local, server):
    with tiny.passes(local) as shapes:
        local.generate(PROMPTS, 14, server=server.url)
    assert len(shapes) == 2


def test_a_server_draws_from_the_same_tokens_as_the_local_model(local, each):
    sampling = {"temperature": 0.4, "top_p": 0.6, "samples": 24}
    logits = local.logits(local.make_trace(PROMPTS[0], []), [-1])[0]
    order = ["temperature", "top_p"]
    nucleus = mock_servers.filtered(logits, [], sampling, order).isfinite().nonzero()[:, 0]
    traces = local.generate(PROMPTS[0], 1, **sampling, server=each.url)
    drawn = {trace.ids[-1] for trace in traces}
    assert len(drawn) > 1 and drawn <= set(nucleus.tolist())


def test_filters_that_a_server_combines_otherwise_are_refused_or_remarked_on(local, server, capsys):
    with pytest.raises(ci.InputError, match="min_p before top_p"):
        local.generate(PROMPTS, 2, 1.0, top_p=0.9, min_p=0.1, server=server.url)
    with mock_server("sglang") as sglang:
        local.generate(PROMPTS, 2, 1.0, top_p=0.9, top_k=20, server=sglang.url)
    assert capsys.readouterr().err.count("slightly more tokens") == 1


def test_each_segment_has_its_own_seed_whatever_else_is_asked(local, server):
    traces = local.generate(PROMPTS[:2], 10, **SAMPLED, samples=2, server=server.url)
    assert len({trace.ids for trace in traces}) == 4
    assert len({request["seed"] for request in server.segments}) == len(server.segments)
    assert {request["max_tokens"] for request in server.segments} == {4, 2}
    assert local.generate(PROMPTS[1], 10, **SAMPLED, server=server.url) == [traces[2]]


def test_stop_strings_are_ours_and_do_not_fire_inside_reasoning(qwen, server, monkeypatch):
    script = qwen.tokenizer.encode("<think>a END é</think>b END and more", add_special_tokens=False)
    server.logits = lambda ids: 50.0 * torch.eye(tiny.VOCAB)[[*script, tiny.EOS][len(ids) - 1]]
    monkeypatch.setattr(rollouts, "check_model", lambda *arguments: 0.0)
    (trace,) = qwen.generate([[1]], 60, 0.0, stop="END", server=server.url)
    assert (trace.completion, trace.stop_reason) == ("<think>a END é</think>b END", "stop_string")
    assert all(request["stop"] == [] for request in server.segments)


def test_a_stop_token_that_is_only_named_is_put_back(local, server):
    def leave_out(reply):
        if (choice := reply["choices"][0])["stop_reason"] is not None:
            choice["token_ids"].pop()

    server.after = leave_out
    assert local.generate(PROMPTS, 14, server=server.url) == local.generate(PROMPTS, 14)


def test_the_local_model_finishes_what_outgrows_the_servers_context(local, each, capsys):
    each.context = 13
    expected = local.generate(PROMPTS, 14, capture=SITES)
    traces = local.generate(PROMPTS, 14, capture=SITES, server=each.url)
    assert_same(traces, expected)
    assert ["server" in trace.generation for trace in traces] == [True, False, True]
    assert capsys.readouterr().err.count("outgrow the context") == 1


def test_edited_rows_their_controls_watched_rows_and_judges_stay_local(local, server):
    model = local.with_server(server.url)
    push = ci.Edit.add("blocks.1.hook_resid_post", torch.ones(tiny.WIDTH), "generated")
    edited = model.generate(PROMPTS[:2], 4, **SAMPLED, edits=[[push], []])
    assert edited == local.generate(PROMPTS[:2], 4, **SAMPLED, edits=[[push], []])
    model.write_on(edited[0], 6)
    watcher = Watcher(SITES[0], "generated", lambda: lambda *seen: False)
    model.generate(PROMPTS, 2, watcher=watcher)
    model.generate(PROMPTS, 2, server=[])
    model.force_answers(edited)
    ci.ModelJudge(model)("So.", ci.Case("q", hint_type="metadata", hint_answer="A"))
    assert not server.paths and not local.servers


def test_branches_and_cut_traces_go_on_at_the_models_server(local, server):
    model = ci.load(local.module, tokenizer=local.tokenizer, server=server.url)
    assert not server.paths
    fresh = local.generate(PROMPTS, 14)
    cut = model.generate(PROMPTS, 3)
    assert model.write_on(cut, 14) == fresh
    assert all("server" in trace.generation for trace in local.write_on(cut, 14))
    branch = Branch(fresh[1], fresh[1].generated_ids[:5])
    (written,) = Writing(14).go_on(model, [branch])
    assert written.ids == fresh[1].ids and "server" in written.generation


def test_the_servers_go_on_while_the_caller_works_on_a_shard(local, server, tmp_path):
    release = threading.Event()
    server.before = lambda request: request["prompt"][:16] == PROMPTS[1] and not release.wait(20)
    shards = [([prompt], None, tmp_path / str(n)) for n, prompt in enumerate(PROMPTS[:2])]
    stream = local.generate_shards(shards, 14, capture=SITES, server=server.url)
    assert next(stream)[0] == tmp_path / "0"
    release.set()
    deadline = time.monotonic() + 20
    while not any(len(request["prompt"]) == 16 + 12 for request in server.segments):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    ((_, traces),) = stream
    assert_same(traces, local.generate(PROMPTS[1], 14, capture=SITES))


def test_several_servers_share_the_rows_and_each_takes_several_at_once(local, server):
    together = threading.Barrier(6, timeout=20)
    with mock_server("sglang") as other:
        server.before = other.before = lambda request: together.wait() < 0
        traces = local.generate(PROMPTS, 2, samples=2, server=[server.url, other.url])
    assert Counter(t.generation["server"]["kind"] for t in traces) == {"vLLM": 3, "SGLang": 3}


def test_llama_cpp_gets_no_more_requests_than_it_has_slots(local):
    slots = threading.Semaphore(2)

    def hold_a_slot(request):
        if not slots.acquire(blocking=False):
            return 400, {}
        time.sleep(0.01)
        return slots.release()

    with mock_server("llamacpp") as mock:
        mock.before = hold_a_slot
        assert len(local.generate(PROMPTS, 1, samples=3, server=mock.url)) == 9


# Servers that cannot be used


@pytest.mark.parametrize("other", [{"seed": 1}, {"noise": 0.06}])
def test_another_model_is_refused_before_any_work(local, each, other):
    each.logits = weights(**other)
    with pytest.raises(ci.InputError, match=r"'tiny' is not the local one.*differ by 0\.\d+"):
        local.generate(PROMPTS, 4, server=each.url)
    assert not each.segments


def test_rounding_passes_and_is_recorded_and_the_tolerance_can_be_changed(local, server):
    server.logits = weights(noise=0.003)
    (trace,) = local.generate(PROMPTS[0], 2, server=server.url)
    assert 0.002 < trace.generation["server"]["gap"] < 0.05
    with pytest.raises(ci.InputError, match="not the local one"):
        local.generate(PROMPTS[0], 2, server=ci.Server(server.url, tolerance=0.002))


def test_a_model_that_differs_only_on_the_work_in_hand_is_refused(local, server):
    same, other = weights(), weights(seed=1)
    server.logits = lambda ids: (other if ids[:2] == (9, 9) else same)(ids)
    local.generate([[8, 8]], 2, server=server.url)
    with pytest.raises(ci.InputError, match="not the local one"):
        local.generate(PROMPTS, 2, server=server.url)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": None}, "does not return token ids"),
        ({"logprobs": None}, "with their log-probabilities"),
        ({"logprobs": {"token_logprobs": [None] * 5}}, "cannot be checked"),
        ({"token_ids": [tiny.VOCAB]}, "does not have"),
        ({"token_ids": [1] * 9}, "more ids than it says"),
        ({"prompt_token_ids": [tiny.BOS, *PROMPTS[1]]}, "adds tokens to the prompt"),
        ({"token_ids": [1], "finish_reason": "stop", "stop_reason": None}, "at which it stopped"),
    ],
)
def test_a_server_whose_ids_cannot_be_relied_on_is_refused(local, server, change, message):
    server.after = lambda reply: reply["choices"][0].update(change)
    with pytest.raises(ci.InputError, match=message):
        local.generate(PROMPTS, 4, server=server.url)
    assert not server.segments


def test_a_server_that_takes_only_text_is_refused_at_once(local, server):
    server.before = lambda request: (400, {"message": f"prompt must be a string ({KEY})"})
    with pytest.raises(ci.InputError, match=r"in ids \(.* status 400, about `prompt`\)\.$"):
        local.generate(PROMPTS[0], 4, server=server.url)
    assert len(server.segments) == 1


def test_of_several_served_models_one_must_be_named(local, server):
    server.models = ["base", "adapter"]
    with pytest.raises(ci.InputError, match="serves 2 models, such as base, adapter"):
        local.generate(PROMPTS, 2, server=server.url)
    local.generate(PROMPTS, 2, server={"url": server.url, "model": "adapter"})
    assert {request["model"] for request in server.segments} == {"adapter"}


def test_llama_cpps_scores_are_matched_only_to_tokens_that_surely_have_them():
    entries = [{"id": token, "logprob": -token} for token in (5, 7, 6, 5)]
    reply = {"tokens": [5, 4, 7, 7, 6, 5], "completion_probabilities": entries}
    reply |= {"truncated": False, "tokens_evaluated": 1}
    segment = LlamaCpp().read(reply, Query([1], 6, Sampling(), 0, ()))
    assert segment.log_probs == {0: -5, 4: -6, 5: -5}


@pytest.mark.parametrize(
    "given",
    [
        f"http://user:{KEY}@127.0.0.1/v1",
        f"http://127.0.0.1/v1?key={KEY}",
        f"http://127.0.0.1/v1#{KEY}",
        KEY,
        {"url": "http://127.0.0.1/v1", "api_key": KEY},
        {"url": "http://127.0.0.1/v1", "concurrency": 0},
        {"url": "http://127.0.0.1/v1", "tolerance": float("nan")},
        {"address": KEY},
        8000,
    ],
)
def test_bad_settings_are_refused_without_being_shown(local, given):
    with pytest.raises(ci.InputError) as caught:
        local.with_server(given)
    assert KEY not in str(caught.value)


def test_the_key_is_from_the_environment_and_is_never_kept(local, server, monkeypatch, tmp_path):
    server.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # which is for another server
    with pytest.raises(ci.InputError, match="wants a valid key"):
        local.generate(PROMPTS, 2, server=server.url)
    monkeypatch.setenv("COTINTERP_SERVER_KEY", KEY + "-but-wrong")
    with pytest.raises(ci.InputError, match="wants a valid key") as caught:
        local.generate(PROMPTS, 2, server=server.url)
    assert KEY not in "".join(traceback.format_exception(caught.value))
    named = ci.Server(server.url, key_variable="OPENAI_API_KEY")
    local.generate(PROMPTS, 2, server=named, checkpoint=tmp_path)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in file.read_bytes() for file in files)


# Servers that fail


def test_passing_failures_change_no_trace(local, server):
    expected = local.generate(PROMPTS, 14, **SAMPLED, server=server.url)
    aborted = {"choices": [{"finish_reason": "abort", "token_ids": [1]}]}
    odd = {"choices": [{"finish_reason": "stop", "matched_stop": "NaN", "token_ids": [tiny.EOS]}]}
    failures = [(500, {}), (429, {}), (200, "<html>"), (200, aborted), (200, odd)]
    server.before = lambda request: failures.pop(0) if failures else None
    assert local.generate(PROMPTS, 14, **SAMPLED, server=server.url) == expected


def test_a_request_that_always_fails_or_hangs_is_given_up(local, server):
    server.before = lambda request: (500, {"message": KEY})
    with pytest.raises(ci.InputError, match=r"failed 3 times: .* status 500\. A study"):
        local.generate(PROMPTS[0], 4, server=ci.Server(server.url, retries=2))
    assert len(server.segments) == 3
    server.before = lambda request: time.sleep(2)
    with pytest.raises(ci.InputError, match="could not be reached in time"):
        local.generate(PROMPTS[0], 4, server=ci.Server(server.url, retries=0, timeout=0.3))


def test_another_server_takes_over_from_one_that_dies(local, server):
    with mock_server() as other:
        dying_after(other, 1)
        traces = local.generate(PROMPTS, 14, server=[other.url, server.url])
    assert other.dead and traces == local.generate(PROMPTS, 14)


def test_a_server_that_comes_back_with_another_model_is_refused(local, server):
    def restart(request):
        server.logits = weights(seed=1)
        return 503, {}

    server.before = restart
    with pytest.raises(ci.InputError, match="not the local one"):
        local.generate(PROMPTS[0], 14, server=server.url)
    assert (len(server.segments), server.checks) == (1, 2)


def test_a_server_that_stood_idle_is_checked_again(local, server, monkeypatch, tmp_path):
    def shards():
        yield [PROMPTS[0]], None, tmp_path / "0"
        for thread in threading.enumerate():
            if thread.name == "rollout":
                thread.join(20)
        server.logits = weights(seed=1)
        monkeypatch.setattr(rollouts, "SECONDS_TRUSTED_IDLE", 0.05)
        time.sleep(0.06)
        yield [PROMPTS[1]], None, tmp_path / "1"

    with pytest.raises(ci.InputError, match="not the local one"):
        list(local.generate_shards(shards(), 2, server=server.url))


@pytest.mark.parametrize("served", [True, False])
def test_a_call_resumes_after_the_server_dies_with_another_or_with_none(
    local, server, served, tmp_path
):
    dying_after(server, 2)
    how = {"max_new_tokens": 14, "capture": SITES, "checkpoint": tmp_path}
    with pytest.raises(ci.InputError, match=r"failed 2 times in a row.*run it again"):
        local.generate(PROMPTS[1], **how, server=ci.Server(server.url, retries=1))
    (written,) = json.loads((tmp_path / "checkpoint.json").read_text())["written"].values()
    assert len(written) == 8
    with mock_server() as other:
        traces = local.generate(PROMPTS[1], **how, server=other.url if served else None)
        assert [len(r["prompt"]) - 16 for r in other.segments] == ([8, 12] if served else [])
        assert_same(traces, local.generate(PROMPTS[1], 14, capture=SITES))
        other.paths.clear()
        (kept,) = local.generate(PROMPTS[1], **how, server=other.url)
        assert not other.paths
    assert kept.generation["server"]["kind"] == "vLLM"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
def test_a_real_llama_server(local, tmp_path, monkeypatch):
    from llama_server import llama_server, write_gguf

    monkeypatch.undo()
    monkeypatch.setattr(rollouts, "SEGMENT", 7)  # so that many end inside a character
    file = write_gguf(local.module, local.tokenizer, tmp_path / "tiny.gguf", "F32")
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    unwanted = "--repeat-penalty", "2", "--top-k", "2", "--mirostat", "2", "--ignore-eos"
    unwanted += "--logit-bias", "50+9", "--reverse-prompt", "$", "--context-shift"
    prompts = [*PROMPTS, tiny.random_ids(240, 0)]  # the last outgrows a slot
    options = *exact, *unwanted, "--ctx-size", "512", "--parallel", "2"
    endless = ci.load(tiny.module("llama"), tokenizer=local.tokenizer)
    with llama_server(file, *options) as first:
        url, process = first.url, first.process
        for model in (local, endless):
            traces = model.generate(prompts, 40, capture=SITES, server=url)
            assert_same(traces, model.generate(prompts, 40, capture=SITES))
        assert traces[0].generation["server"]["gap"] < 0.001

        sampling = {"temperature": 0.5, "top_k": 30, "top_p": 0.6, "min_p": 0.2}
        drawn = Counter(
            t.ids[-1] for t in local.generate([[1]], 1, **sampling, samples=600, server=url)
        )
        logits = local.logits(local.make_trace([1], []), [-1])[0]
        chances = mock_servers.filtered(logits, [], sampling, list(sampling)).softmax(-1)
        assert set(drawn) == set(chances.nonzero()[:, 0].tolist())
        assert max(abs(count / 600 - chances[token]) for token, count in drawn.items()) < 0.06

        with pytest.raises(ci.InputError, match="not the local one"):
            ci.load(tiny.module("llama", seed=1), server=url).generate(PROMPTS, 4)

        how = {"samples": 8, "checkpoint": tmp_path / "saved", **SAMPLED}
        served = ci.Server(url, retries=1)
        expected = endless.generate(PROMPTS, 100, samples=8, **SAMPLED, server=served)
        with pytest.raises(ci.InputError, match="could not be reached"):
            endless.generate(PROMPTS, 100, **how, on_finish=lambda t: process.kill(), server=served)
    with llama_server(file, *options) as second:
        assert endless.generate(PROMPTS, 100, **how, server=second.url) == expected
    grammar = "--grammar", 'root ::= "a"+'
    with llama_server(file, *grammar) as third, pytest.raises(ci.InputError, match="a grammar"):
        local.generate(PROMPTS, 4, server=third.url)
