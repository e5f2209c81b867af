from dataclasses import replace

import pandas as pd
import pytest
import torch

import cotinterp as ci
from cotinterp.store import shards

import tiny

SITE = "blocks.1.hook_resid_post"
CASE = ci.Case("1", "sét", "Q?", ("None", "NA"), "A", known_steps=("1",), extra={"tags": [1, None]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_traces_and_activations_come_back_whole(tmp_path, dtype):
    model = ci.load(tiny.module("qwen3"), dtype=dtype, tokenizer=tiny.tokenizer("qwen3"))
    first = model.make_trace(ci.Prompt("Où?", CASE), "<think>日本語 🙂. Then é.</think>(A)")
    traces = model.generate([model.follow_up(first, "More"), [1]], 9, temperature=3.0, capture=SITE)
    traces += [*model.replay(first, [SITE, f"{SITE}@steps:mean"]), first]
    traces += model.replay(model.make_trace([1], ""), f"{SITE}@cot")
    table = pd.DataFrame({"pair": ["a", "b"], "values": [[0.1, 0.2], None]})
    shards.write_shard(tmp_path / "0", traces, {"routes": table})
    loaded = shards.read_traces(tmp_path / "0")
    assert loaded == traces and loaded[2].steps == ["日本語 🙂.", " Then é."]
    for old, new in zip(traces, loaded, strict=True):
        torch.testing.assert_close(dict(new.activations), dict(old.activations), atol=0, rtol=0)
    assert list(shards.read_table(tmp_path / "0", "routes")["values"][0]) == [0.1, 0.2]


def test_a_failed_write_leaves_nothing_and_a_stale_stage_does_no_harm(tmp_path, llama, monkeypatch):
    traces = llama.generate([[1]], 2, capture=SITE)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shards, "save_file", lambda *args: 1 / 0)
        shards.write_shard(tmp_path / "0", traces, {})
    assert not list(tmp_path.iterdir())
    (tmp_path / ".0.partial").mkdir()
    (tmp_path / ".0.partial" / "traces.parquet").write_text("half")
    shards.write_shard(tmp_path / "0", traces, {})
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_a_damaged_or_later_shard_is_named(tmp_path, llama, monkeypatch):
    (trace,) = llama.generate([[1]], 2, capture=SITE)
    shards.write_shard(tmp_path / "0", [replace(trace, case=CASE)], {})
    (loaded,) = shards.read_traces(tmp_path / "0")
    (tmp_path / "0" / "activations.safetensors").write_text("half")
    with pytest.raises(ci.InputError, match=r"activations\.safetensors.*Delete"):
        loaded.activations[SITE]
    monkeypatch.setattr(shards, "FORMAT", 0)
    with pytest.raises(ci.InputError, match="has format 1, and this cotinterp reads format 0"):
        shards.read_traces(tmp_path / "0")
