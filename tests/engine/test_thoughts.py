"""Continuous thoughts, against passes that work each one out from the start with no cache."""

from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.doctor import _Examination
from cotinterp.store.shards import read_traces, writing_shard

import naive
import tiny

T = 270
SITES = ["blocks.0.hook_resid_pre", "blocks.2.hook_mlp_out", "blocks.3.hook_resid_post"]


@cache
def thinking(family="llama", token=T):
    module = tiny.module(family)
    module.config.thought_token_id = token
    return ci.load(module, tokenizer=tiny.tokenizer(family))


def with_thoughts(length, seed, *positions):
    return [T if i in positions else token for i, token in enumerate(tiny.random_ids(length, seed))]


def test_thoughts_in_ragged_prompts_equal_plain_passes(family, model):
    thinker, shared = thinking(family), with_thoughts(11, 0, 3, 4, 10)
    prompts = [shared, [*shared, T, 5], [*shared[:4], 7, T], tiny.random_ids(6, 1)]
    traces = thinker.generate(prompts, 3, batch_size=3, capture=SITES)
    for prompt, trace in zip(prompts, traces, strict=True):
        assert trace.generated_ids == naive.greedy(thinker, prompt, 3)
        naive.assert_clean(thinker.module, trace)
    assert thinker.thought_positions(traces[1])[:4] == [3, 4, 10, 11]
    assert model.thought_positions(traces[1]) == []
    embedded, thought = (m.logits(traces[0]) for m in (model, thinker))
    naive.assert_close(thought[:3], embedded[:3])
    assert (thought[3] - embedded[3]).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_thought_that_the_model_chooses_is_fed_back_while_rows_come_and_go(family, model):
    prompts = [tiny.random_ids(4 + 3 * seed, seed) for seed in range(4)]
    token = model.generate(prompts[:1], 3)[0].generated_ids[1]
    thinker = thinking(family, token)
    stop = model.tokenizer.decode(model.generate(prompts[1:2], 2)[0].generated_ids[-1:])
    traces = thinker.generate(prompts, 7, batch_size=2, capture=SITES, stop=stop)
    assert len(prompts[0]) + 1 in thinker.thought_positions(traces[0])
    within = 5e-4 if family == "qwen3_5" else 1e-4  # each thought feeds its rounding back
    for prompt, trace in zip(prompts, traces, strict=True):
        naive.assert_clean(thinker.module, trace, within=within)
        assert trace.generated_ids == naive.greedy(thinker, prompt, len(trace.generated_ids))


def test_a_stored_trace_replays_to_the_same_thoughts(tmp_path):
    thinker = thinking()
    (trace,) = thinker.generate([with_thoughts(9, 2, 5, 6)], 2, capture=SITES[0])
    with writing_shard(tmp_path / "shard") as writer:
        writer.write_traces([replace(trace, activations={})])
    (again,) = thinker.replay(read_traces(tmp_path / "shard"), SITES[0], chunk_size=2)
    naive.assert_close(again.activations[SITES[0]], trace.activations[SITES[0]])


def test_an_edit_reaches_the_next_thought_at_the_first_layer():
    thinker, push = thinking(), torch.linspace(-2, 2, tiny.WIDTH)
    trace = thinker.make_trace(tiny.random_ids(5, 3), [T, T, 9])

    def edit(layer, hidden):
        if layer == 3:
            hidden[5] += push

    edits = [ci.Edit.add("blocks.3.hook_resid_pre", push, 5)]
    (clean,), (edited,) = (thinker.replay(trace, SITES, edits=run) for run in ([], edits))
    naive.assert_clean(thinker.module, edited, edit)
    moved = (edited.activations[SITES[0]] - clean.activations[SITES[0]]).norm(dim=1)
    assert (moved > 1e-3).nonzero().flatten().tolist() == [6]


def test_answers_are_read_after_every_step_of_thoughts():
    thinker = thinking()
    words = [thinker.tokenizer.encode(t, add_special_tokens=False) for t in ("One\n", "Two\n")]
    trace = thinker.make_trace([1, 2, 3], [*words[0], T, *words[1], T, T, *words[0]])
    (readout,) = thinker.read_answers(trace, ["1", "2"], steps="all", cue="=")
    stops = [3, *(step.stop for step in trace.turns[-1].steps)]
    assert len(stops) == 4
    for row, stop in zip(readout.probabilities[1:], stops[1:], strict=True):
        cue, answers = thinker._codec.cued("=", ["1", "2"])
        expected = [naive.log_prob(thinker.module, [*trace.ids[:stop], *cue], a) for a in answers]
        naive.assert_close(row.log(), torch.tensor(expected))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_patches_before_at_and_after_thoughts_equal_plain_patches(family):
    thinker, answers = thinking(family), ([4], [5, 6])
    base, source = (with_thoughts(9, seed, 4, 5) for seed in (4, 5))
    positions, layers = [3, 4, 7], [0, 2]
    sweep = ci.patch_sweep(thinker, base, source, answers, positions, layers=layers)
    plain = naive.log_odds(thinker.module, base, answers)
    for layer, (column, at) in product(layers, enumerate(positions)):
        with naive.patching(thinker.module, source, "resid_pre", layer, [at]):
            expected = naive.log_odds(thinker.module, base, answers) - plain
        assert float(sweep.effects[layer, column]) == pytest.approx(expected, abs=2e-4)
        assert abs(expected) > 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_what_thoughts_carry_is_on_the_hidden_route(family):
    thinker, cot, cue, answers = thinking(family), [T, T, 8], [7, 7], ([4], [5])
    prompts = [tiny.random_ids(6, seed) for seed in (6, 7)]
    split = ci.split_routes(thinker, prompts, (cot, cot), cue, answers, "log_odds")
    for s, b in product((0, 1), repeat=2):
        found = [naive.corner(thinker.module, prompts[s], prompts[b], cot, cue, a) for a in answers]
        assert split.corners[0, s, b] == pytest.approx(found[1] - found[0], abs=2e-4)
    assert split.visible == 0 and abs(split.hidden) > 1e-3


def test_knockout_does_not_claim_to_cut_a_thought_off_from_its_prompt():
    thinker = thinking()

    def shares(cot):
        cases = [ci.Case(str(i // 2), answer=str(i % 2), cause="c", side=i % 2) for i in range(8)]
        prompts = [ci.Prompt(tiny.random_ids(5, i), case) for i, case in enumerate(cases)]
        result = ci.measure_knockout(thinker, [thinker.make_trace(p, cot) for p in prompts])
        return {m.by["cut"]: m for m in result.metrics if m.name == "knockout_total"}

    fed, written = shares([T, 65, 66]), shares([65, T, 66])
    assert fed["both_to_prompt"].value is None and "no mask" in fed["cot_to_prompt"].reason
    assert fed["answer_to_prompt"].value is not None
    assert written["both_to_prompt"].value == pytest.approx(0, abs=1e-3)


def test_what_cannot_follow_thoughts_refuses_them():
    thinker = thinking()
    base, source = (with_thoughts(9, seed, 4) for seed in (4, 5))
    lines = thinker.tokenizer.encode("One\n" * 4, add_special_tokens=False)
    trace = thinker.make_trace([1, 2], [*lines, T, *lines])
    for call in (
        lambda: ci.patch_sweep(thinker, base, source, ([4], [5]), [2, 3], shortlist=1),
        lambda: ci.measure_suppression(thinker, [trace]),
        lambda: ci.find_receiver_heads(thinker, [trace], gap=1),
    ):
        with pytest.raises(ci.InputError, match="cannot follow continuous thoughts"):
            call()
    with pytest.raises(ci.InputError, match="cannot begin with a continuous thought"):
        thinker.generate([[T, 1]], 1)
    with pytest.raises(ci.InputError, match="thought_token_id must be an id from 0 to 271"):
        thinking(token=999)


def test_the_doctor_passes_a_model_that_thinks(llama):
    first = llama.tokenizer.convert_tokens_to_ids("?")  # late in every prompt
    assert _Examination(thinking(token=first)).cache()[0] == "ok"
