import re
from datetime import date

import pytest
import torch
import transformers as hf

import cotinterp as ci
from cotinterp.engine.loading import default_dtype

import naive
import tiny

IDS = tiny.random_ids(14, 0)
HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logits_of(model):
    return model.logits(model.make_trace(IDS[:5], IDS[5:]))


def with_lora(module):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(module, config)


def test_a_folder_loads_with_its_tokenizer_in_float32(family, tmp_path):
    module = tiny.module(family).to(torch.bfloat16)
    module.save_pretrained(tmp_path)
    with pytest.raises(ci.InputError, match="no tokenizer"):
        ci.load(tmp_path).generate(["Hi"])
    tiny.tokenizer(family).save_pretrained(tmp_path)
    model = ci.load(tmp_path, device="cpu")
    assert model.dtype == torch.float32 and "Hi" in model.generate(["Hi"], 1)[0].prompt
    reference = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    naive.assert_close(logits_of(model), naive.forward(reference, IDS)[0])


@pytest.mark.slow
def test_a_hub_model_generates_what_transformers_does():
    model = ci.load(HUB_ID, device="cpu")
    prompts = ["What is the capital of France?", "Name a fruit.", "Hi", "What is 2 + 2?"]
    traces = model.generate(prompts, 12, capture=["blocks.8.hook_resid_post"])
    assert "Paris" in traces[0].completion
    for trace in traces[:2]:
        ids = torch.tensor([trace.prompt_ids])
        assert model.module.generate(ids, max_new_tokens=12)[0].tolist() == list(trace.ids)
        with torch.no_grad():
            states = model.module(torch.tensor([trace.ids]), output_hidden_states=True)
        found = trace.activations["blocks.8.hook_resid_post"]
        torch.testing.assert_close(found, states.hidden_states[9][0], atol=1e-3, rtol=1e-4)
    assert len(model.revision) == 40


def test_an_adapter_loads_from_a_folder_and_from_memory(tmp_path):
    tiny.module("llama").save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    tuned = with_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = tuned(torch.tensor([IDS])).logits[0].detach()
    assert (expected - naive.forward(tiny.module("llama"), IDS)[0]).abs().max() > 0.1
    for model in (ci.load(tmp_path / "adapter", device="cpu"), ci.load(tuned)):
        assert model.tokenizer is not None
        naive.assert_close(logits_of(model), expected)
        naive.assert_close(model.bridge(torch.tensor([IDS]))[0], expected)
    naive.assert_close(tuned(torch.tensor([IDS])).logits[0], expected)


def test_an_exact_adapter_keeps_an_update_that_16_bit_weights_round_away(tmp_path):
    base = tiny.module("llama").to(torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    tuned = with_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    layer = tuned.get_base_model().model.layers[0].self_attn.v_proj
    layer.lora_B["default"].weight.data *= 1e-5
    tuned.save_pretrained(tmp_path / "adapter")
    merged, exact = (
        ci.load(tmp_path / "adapter", "cpu", "bfloat16", exact_adapter=apart)
        for apart in (False, True)
    )
    lost, kept = (model.module.model.layers[0].self_attn.v_proj for model in (merged, exact))
    update = layer.get_delta_weight("default")
    assert update.all() and (lost.weight == layer.weight).float().mean() > 0.9
    assert torch.equal(kept.get_delta_weight("default"), update)
    expected = tuned.eval()(torch.tensor([IDS])).logits[0].float()
    assert torch.allclose(logits_of(exact).float(), expected, atol=0.1)
    assert not torch.allclose(naive.forward(base, IDS)[0].float(), expected, atol=0.1)


def test_a_device_map_with_an_offloaded_layer_gives_the_same(tmp_path):
    from accelerate import dispatch_model

    places = {f"model.layers.{n}": "disk" if n == 2 else "cpu" for n in range(tiny.LAYERS)}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = ci.load(dispatch_model(tiny.module("llama"), places, offload_dir=tmp_path))
    (trace,) = model.generate([IDS], 3, capture=tiny.EVERY_SITE)
    naive.assert_clean(tiny.module("llama"), trace)


def test_the_bridge_shares_the_weights_and_leaves_the_model_alone(family):
    model = ci.load(tiny.module(family), tokenizer=tiny.tokenizer(family))
    expected, sites = naive.forward(model.module, IDS)
    model.module(torch.tensor([IDS]), output_hidden_states=True)
    attention, verbosity = model.module.config._attn_implementation, hf.logging.get_verbosity()
    logits, cache = model.bridge.run_with_cache(torch.tensor([IDS]))
    naive.assert_close(logits[0], expected)
    for kind in tiny.KINDS:
        naive.assert_close(cache[f"blocks.1.hook_{kind}"][0], sites[f"blocks.1.hook_{kind}"])
    assert "blocks.1.attn.hook_pattern" in cache
    theirs = {parameter.data_ptr() for parameter in model.bridge.parameters()}
    assert {
        parameter.data_ptr() for parameter in naive.blocks(model.module)[1].mlp.parameters()
    } <= theirs
    assert model.module.config._attn_implementation == attention
    assert hf.logging.get_verbosity() == verbosity
    naive.assert_close(logits_of(model), expected)
    with pytest.raises(ci.InputError, match="rewrite"):
        model.bridge.enable_compatibility_mode()


def test_a_users_bridge_loads_and_keeps_working(family):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module = tiny.module(family)
    bridge = build_bridge_from_module(module, type(module).__name__, hf_config=module.config)
    for trace in ci.load(bridge).generate([IDS, IDS[:3]], 3, capture=tiny.EVERY_SITE):
        naive.assert_clean(tiny.module(family), trace)
    naive.assert_close(bridge(torch.tensor([IDS]))[0], naive.forward(tiny.module(family), IDS)[0])
    bridge.compatibility_mode = True
    with pytest.raises(ci.InputError, match="processed"):
        ci.load(bridge)


def test_a_trace_converts_to_an_activation_cache(model):
    trace = model.make_trace(IDS[:5], IDS[5:])
    logits, sites = naive.forward(model.module, IDS)
    cache = model.activation_cache(trace)
    naive.assert_close(cache["resid_post", 2][0], sites["blocks.2.hook_resid_post"])
    stack = cache.accumulated_resid()
    naive.assert_close(model.bridge.unembed(model.bridge.ln_final(stack[-1]))[0], logits)
    naive.assert_close(cache.decompose_resid()[:, 0].sum(0), sites["blocks.3.hook_resid_post"])


def test_a_block_that_does_not_add_up_offers_only_its_residuals():
    config = hf.GraniteConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        residual_multiplier=0.3,
        logits_scaling=4.0,
    )
    model = ci.load(hf.AutoModelForCausalLM.from_config(config).eval())
    (trace,) = model.generate([[1, 2, 3]], 2, capture=["blocks.0.hook_resid_post"])
    naive.assert_clean(model.module, trace)
    naive.assert_close(model.logits(trace), naive.forward(model.module, trace.ids)[0])
    with pytest.raises(ci.InputError, match="is not the block's output"):
        model.replay(trace, "blocks.0.hook_mlp_out")


def test_longrope_is_refused_past_the_length_at_which_its_frequencies_change():
    config = tiny.config("llama")
    config.rope_parameters = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 2.0, 4.0, 8.0],
        "factor": 2.0,
        "original_max_position_embeddings": 16,
    }
    model = ci.load(hf.AutoModelForCausalLM.from_config(config).eval())
    naive.assert_clean(model.module, model.generate([IDS], 2, capture=tiny.EVERY_SITE)[0])
    with pytest.raises(ci.InputError, match="context length of 16"):
        model.generate([IDS], 3)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)]
)
def test_the_dtype_follows_the_hardware(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert default_dtype(torch.device("cuda")) == dtype
    assert default_dtype(torch.device("cpu")) == torch.float32


def test_what_cannot_be_loaded_is_named(tmp_path):
    tiny.module("llama").model.save_pretrained(tmp_path / "headless")
    typo = {"tokenizer": tiny.tokenizer("qwen3"), "template_options": {"enable_thinkng": False}}
    for source, options, message in [
        (tmp_path / "absent", {}, "Cannot load the model .*absent"),
        (tmp_path, {}, "Cannot load the model"),
        (tmp_path / "headless", {}, "lacks 1 of the model's weights, such as lm_head"),
        (3, {}, "Cannot load a int"),
        (tiny.module("llama").model, {}, "not a causal language model"),
        (tiny.module("qwen3"), typo, "no option 'enable_thinkng'"),
        (tmp_path, {"dtype": "half"}, "Unknown dtype"),
        (tmp_path, {"device": "gpu"}, "Unknown device"),
        (tmp_path, {"device": "cuda:99"}, "There is no cuda:99"),
    ]:
        with pytest.raises(ci.InputError, match=message):
            ci.load(source, **options)


def test_a_template_that_writes_the_date_takes_it_from_the_given_clock():
    def prompt(**options):
        tokenizer = tiny.tokenizer("gpt_oss")
        model = ci.load(tiny.module("gpt_oss"), tokenizer=tokenizer, template_options=options)
        return model.make_trace('strftime_now("%Y")', "").prompt

    fixed = prompt(strftime_now=date(2001, 2, 3).strftime)
    assert "2001-02-03" in fixed and 'strftime_now("%Y")' in fixed
    assert fixed == re.sub(r"\d{4}-\d\d-\d\d", "2001-02-03", today := prompt()) != today
