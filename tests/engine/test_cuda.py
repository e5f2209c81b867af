import pytest
import torch

import cotinterp as ci
from cotinterp.engine.decode import stepping
from cotinterp.engine.doctor import examine

import naive
import solver
import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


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


def test_replayed_graphs_give_what_single_launches_give(monkeypatch):
    recorded, record = [], stepping.record_graph
    monkeypatch.setattr(stepping, "record_graph", lambda *args: recorded.append(1) or record(*args))
    module, prompts = tiny.module("qwen3"), [tiny.random_ids(n, n) for n in range(1, 9)]
    options = {"temperature": 1.0, "capture": "blocks.*.hook_resid_post", "batch_size": 5}
    plain = ci.load(module, device="cuda", cuda_graphs=False).generate(prompts, 600, **options)
    assert not recorded
    replayed = ci.load(module).generate(prompts, 600, **options)
    assert recorded and replayed == plain
    naive.assert_clean(tiny.module("qwen3"), replayed[0])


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
