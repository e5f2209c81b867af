"""Refilling the batch, within a call and across shards, and running out of memory."""

import pytest
import torch

import cotinterp as ci
from cotinterp.engine import memory

import naive
import tiny

PROMPTS = [[9, 9, *tiny.random_ids(n, n)] for n in (1, 14, 6, 3, 9, 2, 11)]
SITES = ["blocks.3.hook_resid_post", "blocks.1.hook_attn_out"]
SAMPLED = {"max_new_tokens": 24, "temperature": 2.0, "top_p": 0.95, "top_k": 200, "samples": 2}


def stopping_often(family, **options):
    model = ci.load(tiny.module(family, **options), tokenizer=tiny.tokenizer(family))
    model.module.generation_config.eos_token_id = list(range(0, 256, 18))
    return model


def assert_same(found, expected):
    assert found == expected
    assert {trace.stop_reason for trace in expected} == {"stop_token", "length"}
    for trace, other in zip(found, expected, strict=True):
        naive.assert_close(dict(trace.activations), dict(other.activations))


def test_rows_join_as_others_finish(family):
    model = stopping_often(family)
    alone = model.generate(PROMPTS, **SAMPLED, capture=SITES, batch_size=1)
    order = []
    with tiny.passes(model) as shapes:
        together = model.generate(
            PROMPTS, **SAMPLED, capture=SITES, batch_size=4, on_finish=order.append
        )
    assert_same(together, alone)
    naive.assert_clean(model.module, together[-1])
    assert sorted(map(id, order)) == sorted(map(id, together))
    lengths = [len(t.generated_ids) for t in sorted(alone, key=lambda trace: trace.prompt_ids)]
    without_refilling = sum(max(lengths[start : start + 4]) for start in range(0, 14, 4))
    assert max(rows for rows, _ in shapes) == 4
    assert sum(tokens == 1 for _, tokens in shapes) < without_refilling


def short_of_memory(model, rows, tokens):
    """Fails half way through any pass that is too large, once decoding is under way."""
    failures, seen = [], []

    def check(module, args):
        count, width = args[0].shape[:2]
        seen.append(width == 1)
        if count * width > tokens or (count > rows and sum(seen) > 8):
            failures.append(count)
            raise torch.OutOfMemoryError("out of memory")

    check.__module__ = "transformers.stand_in"  # a hook of the user's would rule out fixed shapes
    return failures, naive.blocks(model.module)[2].register_forward_pre_hook(check)


@pytest.mark.parametrize(
    ("family", "fixed"), [*((family, False) for family in tiny.FAMILIES), ("qwen3_5", True)]
)
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(family, fixed, as_on_a_gpu):
    model, finished = stopping_often(family), []
    options = {**SAMPLED, "capture": [*SITES, f"{SITES[0]}@cot:mean"]}
    options["edits"] = [ci.Edit.add(SITES[1], torch.ones(tiny.WIDTH), "all")]
    expected = [t for t in model.generate(PROMPTS, **options) if t.steps]
    if fixed:
        as_on_a_gpu(graphs=False)
    failures, hook = short_of_memory(model, rows=3, tokens=14)
    with hook:
        found = model.generate(PROMPTS, **options, on_finish=finished.append)
    assert_same([trace for trace in found if trace.steps], expected)
    assert len(failures) >= 2 and len(finished) == 14


def test_replay_and_routes_survive_running_out_of_memory(model):
    p0, p1, c0, c1 = (tiny.random_ids(12, seed) for seed in range(4))
    pair = {"prompts": (p0, p1), "cots": (c0, c1), "cue": [1, 2], "answers": ([3, 4], [5])}
    expected = ci.split_routes(model, **pair, metric="log_odds")
    failures, hook = short_of_memory(model, rows=99, tokens=5)
    with hook:
        (trace,) = model.replay(model.make_trace(p0, c0), SITES[0])
        found = ci.split_routes(model, **pair, metric="log_odds")
    naive.assert_clean(model.module, trace)
    assert failures and found.corners == pytest.approx(expected.corners, abs=1e-4)


def test_memory_too_small_for_one_row_is_a_clear_error(llama):
    with short_of_memory(llama, 0, 0)[1], pytest.raises(ci.InputError, match="even one trace"):
        llama.generate(PROMPTS, 3)


def test_one_row_that_runs_out_of_memory_once_is_tried_again(llama):
    expected, passes = llama.generate(PROMPTS[:1], 6), []

    def fail_once(*_):
        passes.append(1)
        if len(passes) == 3:
            raise torch.OutOfMemoryError("out of memory")

    with llama.module.lm_head.register_forward_hook(fail_once):
        assert llama.generate(PROMPTS[:1], 6) == expected


def test_a_callback_that_runs_out_of_memory_is_not_taken_for_the_batch():
    def greedy_for_memory(trace):
        raise torch.OutOfMemoryError("in the callback")

    model = stopping_often("llama")
    with pytest.raises(torch.OutOfMemoryError, match="in the callback"):
        model.generate(PROMPTS, **SAMPLED, on_finish=greedy_for_memory)
    assert model._network.spare_stepper is None


def test_the_batch_size_follows_free_memory(monkeypatch):
    module, gpu = tiny.module("llama"), torch.device("cuda")
    position = 2 * tiny.LAYERS * 2 * 8 * 4
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2000 * position, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1500 * position)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 500 * position)
    assert memory.cache_budget(module, gpu) == 1000
    assert memory.batch_rows(100, 0, gpu) == 100
    assert memory.batch_rows(100, memory.capture_budget() // 5, gpu) == 4
    assert memory.batch_rows(100, memory.capture_budget(), gpu) == 1


def test_shards_share_a_batch_and_come_back_as_they_finish(tmp_path):
    model = stopping_often("gemma3")
    shards = [(PROMPTS[n : n + 2], None, tmp_path / str(n)) for n in (0, 2, 4)]
    with tiny.passes(model) as apart:
        expected = {to: model.generate(some, **SAMPLED, capture=SITES) for some, _, to in shards}
    found, together = {}, []
    with tiny.passes(model) as shapes:
        for folder, traces in model.generate_shards(iter(shards), **SAMPLED, capture=SITES):
            found[folder], together = traces, together + shapes
            assert torch.is_grad_enabled()
            model.generate(
                [[5, 6]], 3
            )  # as an instrument may, while other rows wait in their slots
            shapes.clear()
    for folder in expected:
        assert found[folder] == expected[folder]
        naive.assert_clean(model.module, found[folder][0])
    assert max(rows for rows, _ in together) == 4
    assert sum(tokens == 1 for _, tokens in together) < sum(tokens == 1 for _, tokens in apart)


def test_a_sliding_window_takes_no_room_for_what_it_has_passed():
    model = ci.load(tiny.module("gemma3"))
    model.module.generation_config.eos_token_id = None
    (trace,) = model.generate([tiny.random_ids(40, 0)], 120, capture=SITES)
    naive.assert_clean(model.module, trace)
    layers = model._network.spare_stepper.slots.paged.values()
    held = {layer.window: len(layer.pools[0]) * layer.pools[0].shape[2] for layer in layers}
    assert held[None] >= 160 and held[tiny.WINDOW] <= 3 * tiny.WINDOW
    half = memory.position_bytes(model.module) / 2
    assert memory.bytes_by_window(model.module) == {tiny.WINDOW: half, float("inf"): half}


def test_the_route_split_leaves_its_states_on_the_device(llama):
    moved = []

    class Moves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.cpu and args[0].shape[-1:] == (tiny.WIDTH,):
                moved.append(args[0].numel())
            return func(*args, **kwargs or {})

    p0, p1, c0, c1 = (tiny.random_ids(12, seed) for seed in range(4))
    with Moves():
        ci.split_routes(llama, (p0, p1), (c0, c1), [1, 2], ([3], [5]))
        assert not sum(moved)
        llama.replay(llama.make_trace(p0, c0), SITES[0])
        assert sum(moved)
