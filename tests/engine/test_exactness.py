"""No fast path is used on a model until it has matched a plain pass there."""

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.forward.cache import Batch

import naive
import tiny
from architectures import examine, generation_errors
from tiny_architectures import tiny_module


@pytest.mark.parametrize("name", ["gemma4", "gemma3n", "smollm3", "jamba", "bloom"])
def test_an_architecture_is_exact_with_shared_prefixes_edits_and_routes(name):
    found = examine(name)
    assert found["outcome"] == "exact", found
    assert found["slower"] == (["chunks"] if name == "jamba" else [])


def test_jamba_would_be_wrong_with_the_path_that_its_check_turns_off():
    model = ci.load(tiny_module("jamba"))
    model._network.paths = ci.load(tiny.module("qwen3_5"))._network.paths
    assert max(generation_errors(model)) > 0.01


@pytest.mark.parametrize(
    ("name", "changes"),
    [("recurrent_gemma", {}), ("moshi", {"sliding_window": 3000}), ("mamba", {}), ("roberta", {})],
    ids=["state outside the cache", "window only in the cache", "no attention", "own positions"],
)
def test_an_architecture_that_cannot_be_run_right_is_refused_by_name(name, changes):
    with pytest.raises(ci.InputError, match=f"^{name} models"):
        ci.load(tiny_module(name, **changes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_keeps_its_fast_paths_and_its_window(family, dtype):
    model = ci.load(tiny.module(family), dtype=dtype)
    paths = model._network.paths
    assert paths.chunks and paths.batches and paths.pages and paths.fixed_shapes
    assert getattr(model.module.config, "sliding_window", None) in (None, tiny.WINDOW)


def test_a_model_whose_batches_go_wrong_runs_a_row_at_a_time(monkeypatch):
    layout = Batch.layout

    def unmasked(batch, counts):
        positions, mask = layout(batch, counts)
        return positions, mask | True

    monkeypatch.setattr(Batch, "layout", unmasked)
    model = ci.load(tiny.module("llama"))
    with tiny.passes(model) as shapes:
        traces = model.generate([[1, 2], tiny.random_ids(9, 0)], 4, capture=tiny.EVERY_SITE)
    assert {rows for rows, _ in shapes} == {1}
    for trace in traces:
        naive.assert_clean(model.module, trace)


def test_the_check_neither_fires_a_users_hook_nor_draws_from_their_seed():
    module, calls = tiny.module("llama"), []
    module.lm_head.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    model = ci.load(module)
    assert not calls and torch.equal(state, torch.get_rng_state())
    model.generate([[1]], 2)
    assert len(calls) == 2
