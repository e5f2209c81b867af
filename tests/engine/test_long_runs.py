"""Writing cut traces on, checkpoints, the cache's budget, the defaults and the progress line."""

import math
from dataclasses import replace

import pytest
import torch

import cotinterp as ci
from cotinterp import progress
from cotinterp.engine import loading
from cotinterp.engine.decode import loop as decode
from cotinterp.engine.decode.generation import work_left
from cotinterp.store import checkpoint

import naive
import tiny

PROMPTS = [[9, 9, *tiny.random_ids(n, n)] for n in (1, 14, 6, 3)]
SAMPLED = {"temperature": 2.0, "top_p": 0.95, "seed": 3, "samples": 2}
SITES = ["blocks.3.hook_resid_post", "blocks.1.hook_resid_pre@generated:mean"]


def stopping(family):
    model = ci.load(tiny.module(family), tokenizer=tiny.tokenizer(family))
    model.module.generation_config.eos_token_id = list(range(0, 256, 18))
    return model


def assert_same(found, expected):
    assert found == expected
    for trace, other in zip(found, expected, strict=True):
        naive.assert_close(dict(trace.activations), dict(other.activations))


def test_writing_on_gives_a_fresh_run_and_leaves_finished_traces_alone(family):
    model = stopping(family)
    short, fresh = (model.generate(PROMPTS, n, **SAMPLED, capture=SITES) for n in (7, 20))
    assert {trace.stop_reason for trace in short} == {"length", "stop_token"}
    longer = model.write_on(short, 20)
    assert_same(longer, fresh)
    for old, new in zip(short, longer, strict=True):
        assert (new is old) == (old.stop_reason != "length")


def test_writing_on_refuses_what_it_cannot_continue(llama):
    (plain,) = llama.generate(PROMPTS[0], 4)
    with pytest.raises(ci.InputError, match="more than the new limit of 3"):
        llama.write_on(plain, 3)
    with pytest.raises(ci.InputError, match="does not say how it was sampled"):
        llama.write_on(stored := replace(plain, generation={}), 8)
    assert llama.write_on(stored, 8, temperature=0) == llama.generate(PROMPTS[0], 8)


def test_a_checkpoint_keeps_finished_traces_and_partial_ones(tmp_path):
    model, options = stopping("llama"), {**SAMPLED, "capture": SITES}
    with tiny.passes(model) as unbroken:
        fresh = model.generate(PROMPTS, 20, **options)

    def interrupt(*_):
        if len(shapes) == 9:
            raise KeyboardInterrupt

    with (
        tiny.passes(model) as shapes,
        model.module.lm_head.register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model.generate(PROMPTS, 20, **options, checkpoint=tmp_path)
    assert 0 < len(checkpoint.saved_traces(tmp_path)) < len(fresh)
    with tiny.passes(model) as resumed:
        assert_same(model.generate(PROMPTS, 20, **options, checkpoint=tmp_path), fresh)
    assert len(resumed) <= len(unbroken) - 4
    with tiny.passes(model) as again:
        assert_same(model.generate(PROMPTS, 20, **options, checkpoint=tmp_path), fresh)
    assert not again
    longer = model.generate(PROMPTS, 26, **options, checkpoint=tmp_path)
    assert_same(longer, model.generate(PROMPTS, 26, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"temperature": 0.5}, "temperature was 0.0"),
        ({"max_new_tokens": 3}, "cannot be lowered to 3"),
        ({"edits": [ci.Edit.add(SITES[0], torch.ones(tiny.WIDTH), "all")]}, "only plain"),
    ],
)
def test_a_checkpoint_refuses_other_work(llama, tmp_path, change, message):
    first = llama.generate(PROMPTS, 5, checkpoint=tmp_path)
    with pytest.raises(ci.InputError, match=message):
        llama.generate(PROMPTS, **{"max_new_tokens": 5} | change, checkpoint=tmp_path)
    with pytest.raises(ci.InputError, match="weights changed"):
        ci.load(tiny.module("llama", seed=1)).generate(PROMPTS, 5, checkpoint=tmp_path)
    assert llama.generate(PROMPTS, 5, checkpoint=tmp_path) == first


def test_a_high_limit_does_not_shrink_the_batch_and_growth_keeps_to_the_budget(monkeypatch):
    model = ci.load(tiny.module("llama"))
    model.module.generation_config.eos_token_id = None
    prompts = [tiny.random_ids(4, n) for n in range(4)]
    expected = model.generate(prompts, 40, 1.0)
    monkeypatch.setattr(decode, "HORIZON", 8)
    monkeypatch.setattr(model._network, "cache_budget", lambda: 64)
    sizes = []

    def note(_, args, given):
        sizes.append((len(given["input_ids"]), int((given["position_ids"][:, -1] + 1).sum())))

    with model.module.register_forward_pre_hook(note, with_kwargs=True):
        assert model.generate(prompts, 40, 1.0) == expected
    assert max(rows for rows, _ in sizes) == 4 and max(cells for _, cells in sizes) <= 64


@pytest.mark.parametrize(
    ("template", "options", "thinks"),
    [
        ("qwen3", {}, True),
        ("qwen3", {"enable_thinking": False}, False),
        ("qwen3_5", {}, True),
        ("deepseek", {}, True),
        ("gpt_oss", {}, True),
        ("gemma4", {"enable_thinking": True}, True),
        ("gemma4", {}, False),
        ("mistral", {"reasoning_effort": "high"}, True),
        ("mistral", {}, False),
        ("llama", {}, False),
        ("gpt2", {}, False),
    ],
)
def test_the_limit_and_the_sampling_follow_the_template(template, options, thinks):
    module = tiny.module("llama")
    module.generation_config.update(do_sample=True, temperature=0.6, top_p=0.95)
    model = ci.load(module, tokenizer=tiny.tokenizer(template), template_options=options)
    assert (model.thinks, model.token_limit) == (thinks, 32_768 if thinks else 1024)
    drawn = model.generate([[1]], 1)[0].generation
    assert (drawn["temperature"], drawn["top_p"]) == ((0.6, 0.95) if thinks else (0.0, None))
    assert model.generate([[1]], 1, 0.8)[0].generation["top_p"] is None


def test_the_default_limit_fits_the_context():
    model = ci.load(tiny.module("gpt2", context=150))
    model.module.generation_config.eos_token_id = None
    assert len(model.generate([[1] * 10])[0].ids) == 150 - 64


def test_a_reasoning_mode_that_the_template_lacks_is_refused():
    with pytest.raises(ci.InputError, match="has no reasoning mode"):
        options = {"enable_thinking": True}
        ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer("llama"), template_options=options)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    module = tiny.module("llama")
    module.save_pretrained(tmp_path)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 3 * module.num_parameters())
    assert ci.load(tmp_path, "cpu", "bfloat16").dtype == torch.bfloat16
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ci.InputError, match=r"take .* in float32, and cpu has .* free"):
        ci.load(tmp_path, "cpu")


def test_the_tokens_left_follow_the_traces_that_have_ended():
    assert work_left([], [10] * 4, 32_768) is None
    assert work_left([], [10] * 4, 100) == (360, 90)
    tokens, last = work_left([10, 20, 30], [30, 35], 1000)  # 75 tokens past the tenth, over 2
    assert (tokens, last) == pytest.approx((75, 37.5 * (1 + math.log(2))))
    assert work_left([10, 20, 30], [45], 50) == (5, 5)


def test_quick_prompts_do_not_shorten_the_time_left(llama, monkeypatch):
    now, lines, count = [0.0], [], progress.Meter.count

    def counted(meter, tokens):
        now[0] += 1  # for the whole prompt, as for each new token
        count(meter, tokens)
        lines.append(str(meter))

    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(progress.Meter, "count", counted)
    (trace,) = llama.generate([tiny.random_ids(100, 0)], 40)
    assert len(trace.generated_ids) == 40
    assert lines[0].endswith("time left not yet known")
    assert lines[-11].endswith("1.0 a second, 0 of 1 traces done, about 10 s left")


def test_the_line_gives_tokens_a_rate_and_only_a_time_that_is_known(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.metering("Reasoning") as meter:
        meter.expect(None)
        now[0] = 60
        progress.count_tokens(600)
        meter.expect(6000, 12_600)
        now[0] = 120
        progress.count_tokens(600)
    first, second = capsys.readouterr().err.splitlines()
    assert first == "Reasoning: 600 tokens, 10.0 a second, time left not yet known"
    assert second == "Reasoning: 1,200 tokens, 10.0 a second, about 9 min to 20 min left"
