import pytest
import torch
import transformers as hf

import cotinterp as ci
from cotinterp.engine.fast import fused_block, packing

import naive
import tiny

PROMPTS = [[*tiny.random_ids(50, 0), *tiny.random_ids(3 + n, n + 1)] for n in range(5)]
RESIDUALS = "blocks.*.hook_resid_post"


@pytest.fixture(autouse=True)
def fused_calls(monkeypatch):
    calls, attended = [], fused_block._FusedBlock._attend
    monkeypatch.setattr(packing, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(
        fused_block._FusedBlock, "_attend", lambda *a, **k: calls.append(1) or attended(*a, **k)
    )
    return calls


def load(kind, **options):
    """Norms and biases start as ones and zeros, which would hide their omission."""
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(kind, vocab_size=tiny.VOCAB, **shape, **heads, **options)
    torch.manual_seed(0)
    module = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in module.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return ci.load(module)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("smollm3", {"pad_token_id": None, "no_rope_layer_interval": 2}),
    ],
)
def test_fused_blocks_match_a_plain_pass(kind, options, fused_calls):
    model = load(kind, **options)
    traces = model.generate(PROMPTS, 12, capture=RESIDUALS)
    assert len(fused_calls) > 12
    assert not any("forward" in vars(part) for part in model.module.modules())
    for trace in traces:
        naive.assert_clean(model.module, trace)


def test_a_hook_inside_a_block_still_fires():
    model, fired = load("llama"), []
    norm = model.module.model.layers[0].input_layernorm
    with norm.register_forward_hook(lambda *_: fired.append(1)), tiny.passes(model) as shapes:
        traces = model.generate(PROMPTS, 12, capture="blocks.2.hook_resid_post")
    assert len(fired) == len(shapes)
    naive.assert_clean(model.module, traces[0])
    naive.assert_clean(model.module, model.generate(PROMPTS, 12, capture=tiny.EVERY_SITE)[0])


def test_a_block_that_computes_something_else_keeps_its_own_forward(fused_calls, monkeypatch):
    model = load("llama")
    mlp = type(model.module.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, rows: self.down_proj(self.up_proj(rows)))
    traces = model.generate(PROMPTS, 12, capture=RESIDUALS)
    assert len(fused_calls) == 1
    naive.assert_clean(model.module, traces[0])


def test_passing_over_unread_positions_changes_nothing_that_is_seen():
    model, seen = load("llama"), []
    base, source = PROMPTS[0][:20], [1, *PROMPTS[0][1:20]]
    with packing.packed(model.module):
        found = ci.patch_sweep(model, base, source, ([5, 7], [6]), [0, 3, 19]).effects
        with model.module.model.norm.register_forward_hook(lambda m, a, o: seen.append(a[0][0])):
            model.logits(model.make_trace(base, []), [-1])
    naive.assert_close(seen[0], naive.forward(model.module, base)[1]["blocks.3.hook_resid_post"])
    plain = ci.patch_sweep(model, base, source, ([5, 7], [6]), [0, 3, 19]).effects
    assert abs(found - plain).max() < 1e-4 < abs(plain).max()
