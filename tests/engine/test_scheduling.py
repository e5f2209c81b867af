"""Refilling, running out of memory, and the GPU's way of stepping, here run on the CPU."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cotinterp as ci
from cotinterp.engine import memory
from cotinterp.engine.decode import stepping
from cotinterp.engine.forward.cache import Batch

import naive
import tiny

PROMPTS = [[9, 9, *tiny.random_ids(n, n)] for n in (1, 14, 6, 3, 9, 2, 11)]
SITES = ["blocks.3.hook_resid_post", "blocks.1.hook_attn_out"]
SAMPLED = {"max_new_tokens": 24, "temperature": 2.0, "top_p": 0.95, "top_k": 200, "samples": 2}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, output))
        return output


def replayed_without_python(step, device):
    """What a CUDA graph does: the same operations on the same memory, and nothing else."""
    tape, outputs = Tape(), []

    def replay():
        replayed_without_python.replays += 1
        for func, args, kwargs, output in tape.operations:
            for old, new in zip(
                tree_leaves(output), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        if not outputs:
            with tape:
                outputs.append(step())
        return outputs[0]

    return replay


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        replayed_without_python.replays = 0
        monkeypatch.setattr(stepping, "suits_static", lambda network: True)
        monkeypatch.setattr("cotinterp.engine.decode.sampling.HOST_DEVICES", ())
        monkeypatch.setattr(stepping, "STATIC_ROOM", 11)
        monkeypatch.setattr(stepping, "STATIC_BURST", 4)
        monkeypatch.setattr(stepping, "record_graph", replayed_without_python)

    return switch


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


@pytest.mark.parametrize("capture", [SITES, []], ids=["capturing", "not capturing"])
def test_static_replayed_steps_give_the_same_traces(family, capture, as_on_a_gpu):
    model = stopping_often(family, context=16 + 24)
    expected = model.generate(PROMPTS, **SAMPLED, capture=capture)
    as_on_a_gpu()
    for batch_size in (None, 5):
        assert_same(
            model.generate(PROMPTS, **SAMPLED, capture=capture, batch_size=batch_size), expected
        )
    assert (replayed_without_python.replays > 10) == (family != "gpt_oss")  # experts need the host


def test_a_burst_of_static_steps_never_needs_the_host(qwen, as_on_a_gpu, monkeypatch):
    def host_operations(new):
        with stepping.HostWatch() as watch:
            qwen.generate([[1, 2], [3]], new, temperature=1.0, top_p=0.9, min_p=0.01, capture=SITES)
        return len(watch.operations)

    host_operations(1)
    assert host_operations(11) > host_operations(3) + 8
    as_on_a_gpu()
    monkeypatch.setattr(stepping, "STATIC_BURST", 16)
    monkeypatch.setattr(qwen._network, "cuda_graphs", False)
    assert host_operations(11) == host_operations(3)


def test_no_graph_is_recorded_past_a_hook_an_edit_or_a_value_read_on_the_host(as_on_a_gpu):
    model, calls = ci.load(tiny.module("llama")), []
    model.module(torch.tensor([[1]]), output_hidden_states=True)
    edit = ci.Edit.add(SITES[0], torch.ones(tiny.WIDTH), "generated")
    as_on_a_gpu()
    model.generate([[1]], 10, edits=[edit])
    with model.module.lm_head.register_forward_hook(lambda *args: calls.append(1)):
        model.generate([[1]], 10)
    norm = model.module.model.norm
    norm.__class__ = type("Peeking", (type(norm),), {"forward": lambda self, x: x / float(x.std())})
    model.generate([[1]], 10)
    assert (replayed_without_python.replays, len(calls)) == (0, 10)
    norm.__class__ = type(norm).__base__
    model.generate([[1]], 10)
    assert replayed_without_python.replays == 7


def test_a_failed_recording_falls_back_and_no_cache_waits_for_the_collector(
    as_on_a_gpu, monkeypatch
):
    model, batches, build = ci.load(tiny.module("llama")), [], Batch.__init__
    expected = model.generate(PROMPTS, 24)
    as_on_a_gpu()

    def refuse(step, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    def watched(batch, *args):
        batches.append(weakref.ref(batch))
        build(batch, *args)

    monkeypatch.setattr(stepping, "record_graph", refuse)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert model.generate(PROMPTS, 24) == expected
    monkeypatch.setattr(Batch, "__init__", watched)
    gc.disable()
    try:
        model.generate(PROMPTS, 24)
        assert batches and not any(batch() for batch in batches)
    finally:
        gc.enable()


def short_of_memory(model, rows, tokens):
    """Fails half way through any pass that is too large, once decoding is under way."""
    failures, seen = [], []

    def check(module, args):
        count, width = args[0].shape[:2]
        seen.append(width == 1)
        if count * width > tokens or (count > rows and sum(seen) > 8):
            failures.append(count)
            raise torch.OutOfMemoryError("out of memory")

    return failures, naive.blocks(model.module)[2].register_forward_pre_hook(check)


@pytest.mark.parametrize("static", [False, True])
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(family, static, as_on_a_gpu):
    model, finished = stopping_often(family), []
    options = {**SAMPLED, "capture": [*SITES, f"{SITES[0]}@cot:mean"]}
    options["edits"] = [
        ci.Edit.add(SITES[1], torch.ones(tiny.WIDTH), "prompt" if static else "all")
    ]
    expected = [t for t in model.generate(PROMPTS, **options) if t.steps]
    if static:
        as_on_a_gpu()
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


def test_the_batch_size_follows_free_memory(monkeypatch):
    module, gpu = tiny.module("llama"), torch.device("cuda")
    position = 2 * tiny.LAYERS * 2 * 8 * 4
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2000 * position, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1500 * position)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 500 * position)
    assert memory.cache_budget(module, gpu) == 1000
    assert memory.batch_rows(100, 25, 0, 1000, gpu) == 34
    assert memory.batch_rows(100, 25, memory.capture_budget() // 5, 1000, gpu) == 4
    assert memory.batch_rows(100, 5000, 0, 1000, gpu) == 1
