import pytest
import torch

import cotinterp as ci
from cotinterp.engine.decode import graphs
from cotinterp.engine.doctor import examine

import naive
import solver
import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SITE = "blocks.1.hook_resid_post"


def test_capture_and_routes_on_a_gpu_equal_those_on_the_cpu(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cpu, gpu = ci.load(tiny.module(family)), ci.load(tiny.module(family), device="cuda")
    prompts = [tiny.random_ids(12, seed) for seed in (1, 2)]
    traces = gpu.generate([*prompts, [1]], 12, temperature=1.0, capture=tiny.EVERY_SITE)
    for trace in traces:
        naive.assert_clean(cpu.module, trace)
    pair = {"prompts": prompts, "cots": [t.generated_ids for t in traces[:2]]}
    found, expected = (ci.split_routes(m, **pair, cue=[1], answers=[[2], [3]]) for m in (gpu, cpu))
    assert found.corners == pytest.approx(expected.corners, abs=1e-4)


def test_replayed_graphs_give_what_single_launches_give(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    recorded, record = [], graphs.record_graph
    monkeypatch.setattr(graphs, "record_graph", lambda *args: recorded.append(1) or record(*args))
    module, prompts = tiny.module(family), [tiny.random_ids(n, n) for n in range(1, 9)]
    options = {"temperature": 1.0, "capture": "blocks.*.hook_resid_post", "batch_size": 5}
    options |= {"top_p": 0.9, "edits": [ci.Edit.add(SITE, torch.ones(tiny.WIDTH), "generated")]}
    plain = ci.load(module, device="cuda", cuda_graphs=False).generate(prompts, 600, **options)
    assert not recorded
    model = ci.load(module)
    replayed = model.generate(prompts, 600, **options)
    assert recorded and replayed == plain
    naive.assert_clean(tiny.module(family), replayed[0])
    model.generate(prompts, 600, **options)  # the pools have their full size from here on
    recorded.clear()
    assert model.generate(prompts, 600, **options) == plain and not recorded


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_gpu_keeps_every_fast_path(family, dtype):
    cpu, gpu = (ci.load(tiny.module(family), device, dtype) for device in ("cpu", "cuda"))
    assert gpu._network.paths == cpu._network.paths


def test_a_stem_gives_on_a_gpu_what_a_plain_pass_gives():
    model = ci.load(tiny.module("qwen3"), "cuda")
    model._network.least_stem_saving = 0
    prompts = [tiny.random_ids(300, 0) + tiny.random_ids(n, n) for n in range(1, 7)]
    for trace in model.generate(prompts, 40, temperature=1.0, capture=SITE):
        naive.assert_clean(tiny.module("qwen3"), trace)


def test_the_doctor_finds_the_cache_sound_in_bfloat16(family):
    model = ci.load(tiny.module(family), "cuda", "bfloat16", tiny.tokenizer(family))
    assert {name: status for name, status, _ in examine(model)}["cache"] == "ok"


def test_a_folder_goes_to_the_gpu_in_sixteen_bits(tmp_path):
    tiny.module("qwen3").save_pretrained(tmp_path)
    for model in (ci.load(tmp_path), ci.load(tmp_path, device_map="auto")):
        assert (model.device.type, model.dtype.itemsize) == ("cuda", 2)
        (trace,) = model.generate([[1, 2]], 3, capture=["blocks.3.hook_resid_post"])
        assert trace.activations["blocks.3.hook_resid_post"].device.type == "cpu"


def test_the_causal_instruments_on_a_gpu_equal_those_on_the_cpu(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    found = []
    for device in ("cuda", "cpu"):
        model = ci.load(tiny.module(family), device, "float32", tiny.tokenizer(family))
        traces = solver.pair(model, ("Q one?", "Q two?"), ("Aa. Bb.", "Cc. Dd."))
        sweep = ci.patch_sweep(model, *traces, positions="spans", shortlist=16)
        results = [ci.measure_knockout(model, traces), ci.measure_suppression(model, traces)]
        values = [metric.value or 0 for result in results for metric in result.metrics]
        found.append([*sweep.effects.flat, *sweep.estimates.flat, *values])
    assert found[0] == pytest.approx(found[1], abs=1e-3)
