import pytest
import torch

import cotinterp as ci

import naive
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


def test_a_folder_goes_to_the_gpu_in_sixteen_bits(tmp_path):
    tiny.module("qwen3").save_pretrained(tmp_path)
    for model in (ci.load(tmp_path), ci.load(tmp_path, device_map="auto")):
        assert (model.device.type, model.dtype.itemsize) == ("cuda", 2)
        (trace,) = model.generate([[1, 2]], 3, capture=["blocks.3.hook_resid_post"])
        assert trace.activations["blocks.3.hook_resid_post"].device.type == "cpu"
