import numpy as np
import pytest
import torch

import cotinterp as ci
from cotinterp.engine.sites import Site

import naive
import tiny

SITE = "blocks.1.hook_resid_pre"
PUSH = 3 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))


def pushed_at(positions):
    def edit(layer, hidden):
        if layer == 1:
            hidden[[p for p in positions if p < len(hidden)]] += PUSH

    return edit


@pytest.mark.parametrize("position", [0, 4, 9, 10, 13])
def test_an_edit_fires_once_and_stays_in_its_row(model, position):
    prompt, every = tiny.random_ids(10, 1), ["blocks.*.hook_resid_pre"]
    edits = [[], [ci.Edit.add(SITE, PUSH, position)], []]
    plain, edited, longer = model.generate(
        [prompt, prompt, [*prompt, 7]], 6, capture=every, edits=edits
    )
    assert edited.generated_ids == naive.greedy(model, prompt, 6, pushed_at([position]))
    naive.assert_clean(model.module, edited, pushed_at([position]))
    naive.assert_clean(model.module, plain)
    naive.assert_clean(model.module, longer)
    for chunk in (3, 512):
        twin, again = model.replay([edited] * 2, every, edits=edits[:2], chunk_size=chunk)
        naive.assert_clean(model.module, again, pushed_at([position]))
        naive.assert_clean(model.module, twin)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_at_every_site_a_large_edit_moves_the_logits_and_a_self_patch_does_not(model, kind):
    (trace,) = model.generate([tiny.random_ids(10, 2)], 4, capture=tiny.EVERY_SITE)
    clean = naive.forward(model.module, trace.ids)[0]
    for layer in range(tiny.LAYERS):
        site = f"blocks.{layer}.hook_{kind}"
        same = model.logits(trace, edits=[ci.Edit.replace(site, trace.activations[site])])
        naive.assert_close(same, clean)
        moved = model.logits(trace, edits=[ci.Edit.add(site, 10 * PUSH, 5)])
        naive.assert_close(moved[:5], clean[:5])
        assert (moved[5] - clean[5]).abs().max() > 0.1


def test_an_edit_of_the_middle_residual_reaches_the_skip_connection(model):
    trace = model.make_trace(tiny.random_ids(6, 3), [1, 2])
    edit = ci.Edit.replace("blocks.1.hook_resid_mid", PUSH, [2, 6])
    (edited,) = model.replay(trace, tiny.EVERY_SITE, edits=[edit])
    mlp, post = (edited.activations[f"blocks.1.hook_{k}"] for k in ("mlp_out", "resid_post"))
    naive.assert_close((post - mlp)[[2, 6]], PUSH.expand(2, -1))


def test_ablation_removes_a_direction_or_everything(llama):
    trace = llama.make_trace(tiny.random_ids(6, 3), [1, 2])
    clean = naive.forward(llama.module, trace.ids)[1][SITE]
    edits = [ci.Edit.ablate(SITE, PUSH, "generated"), ci.Edit.ablate(SITE, span=1)]
    found = llama.replay(trace, SITE, edits=edits)[0].activations[SITE]
    expected = clean.clone()
    expected[6:] -= torch.outer(clean[6:] @ PUSH, PUSH) / (PUSH @ PUSH)
    expected[1] = 0
    naive.assert_close(found, expected)
    assert (clean[6:] @ PUSH).abs().min() > 0.01


@pytest.mark.parametrize("span", ["prompt", "prompt_end", "generated", "cot", "answer", "all"])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_live_edit_of_a_span_acts_where_a_replayed_one_does(model, family, span):
    text = {
        "qwen3": "<think>Hé. Two.</think>Bé",
        "gpt_oss": "<|channel|>analysis<|message|>Hé. Two.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Bé",
    }[family]
    edits = [ci.Edit.add(SITE, PUSH, span)]
    live = tiny.write(model, [1, 2, 3], text, capture=[SITE], edits=edits)
    assert live.cot == "Hé. Two."
    for trace in (live, *model.replay(live, SITE, edits=edits)):
        naive.assert_clean(model.module, trace, pushed_at(live.span(span)))


@pytest.mark.parametrize("span", ["cot", "answer"])
def test_a_live_edit_of_a_plain_cot_or_its_answer_keeps_to_that_part(model, span):
    text, edits = "Hm. Two.\nThe answer is B.", [ci.Edit.add(SITE, PUSH, span)]
    live = tiny.write(model, [1], text, capture=[SITE], edits=edits)
    assert live.text(live.span("answer")) == "The answer is B."
    assert live.edits[0].exceptions == ()
    naive.assert_clean(model.module, live, pushed_at(live.span(span)))


def test_arrays_of_any_precision_serve_as_vectors_and_positions(llama):
    trace, array = llama.make_trace([1, 2, 3], [4]), PUSH.double().numpy()
    for make in (ci.Edit.add, ci.Edit.ablate, ci.Edit.replace):
        expected = llama.logits(trace, edits=[make(SITE, PUSH, 2)])
        for span in (np.int64(2), np.arange(2, 3), torch.tensor(2)):
            naive.assert_close(llama.logits(trace, edits=make(SITE, array, span)), expected)


def test_an_edit_that_meets_no_token_raises_and_one_that_misses_some_rows_warns(qwen):
    open_, closed = (qwen.make_trace([1], text) for text in ("<think>Hm", "<think>Hm</think>B"))
    edits = [ci.Edit.add(SITE, PUSH, "answer")]
    with pytest.raises(ci.InputError, match="met no token"):
        qwen.replay(open_, SITE, edits=edits)
    with pytest.raises(ci.InputError, match="met no token"):
        tiny.write(qwen, [1], "<think>Hm", edits=edits)
    with pytest.warns(UserWarning, match="in 1 of 2 rows"):
        qwen.replay([open_, closed], SITE, edits=edits)


def test_a_hook_that_never_fires_raises(family):
    model = ci.load(tiny.module(family))
    assert model.generate([[1, 2]], 1, capture=[SITE])[0].activations
    model._network.layout.blocks = naive.blocks(tiny.module(family))  # which the model never calls
    with pytest.raises(RuntimeError, match="fired 0 times"):
        model.generate([[1, 2]], 1, capture=[SITE])


def hooks_of(module):
    return [
        (list(part._forward_hooks), list(part._forward_pre_hooks), "forward" in vars(part))
        for part in module.modules()
    ]


@pytest.mark.parametrize("fault", [None, ZeroDivisionError, KeyboardInterrupt])
def test_hooks_are_gone_afterwards_and_the_users_own_stay(family, fault, monkeypatch):
    monkeypatch.setattr("cotinterp.engine.fast.packing._FEWEST_WEIGHTS", 0)
    model, calls = ci.load(tiny.module(family)), []
    model.generate([[1]], 1, capture=tiny.EVERY_SITE)

    def users_hook(module, args, output):
        calls.append(1)
        if fault and len(calls) == 3:
            raise fault

    naive.blocks(model.module)[2].register_forward_hook(users_hook)
    before = hooks_of(model.module.train())
    options = {"capture": tiny.EVERY_SITE, "edits": [ci.Edit.add(SITE, PUSH)], "samples": 4}
    if fault:
        with pytest.raises(fault):
            model.generate([[1, 2]], 12, **options)
    else:
        model.generate([[1, 2]], 12, **options)
    assert len(calls) >= 3
    assert hooks_of(model.module) == before
    assert torch.is_grad_enabled() and all(part.training for part in model.module.modules())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (ci.Edit.add(SITE, PUSH[:5]), r"shape \(5,\)"),
        (ci.Edit.add(SITE, PUSH * torch.nan), "not finite"),
        (ci.Edit.add(SITE, PUSH, 99), "positions from 0 to 4"),
        (ci.Edit.add(SITE, PUSH, [1, 1]), "increasing"),
        (ci.Edit.add(SITE, PUSH, -1), "increasing"),
        (ci.Edit.add(SITE, PUSH, "step_ends"), "cannot be edited while generating"),
        (ci.Edit.replace(SITE, PUSH.expand(2, -1), "prompt"), "2 rows for 3 positions"),
        (ci.Edit.replace(SITE, PUSH.expand(3, -1), "all"), "grows while generating"),
    ],
)
def test_a_bad_edit_is_refused(llama, edit, message):
    with pytest.raises(ci.InputError, match=message):
        llama.generate([[1, 2, 3]], 2, edits=[edit])


def test_attribution_follows_an_edit_of_the_middle_residual(llama):
    """Adding to the attention's output is the same edit, and needs no hook on the block."""
    trace, push = llama.make_trace([1, 2, 3], [4, 5]), torch.linspace(-1, 1, tiny.WIDTH)
    sources = {Site(0, "resid_post"): torch.ones(2, tiny.WIDTH)}

    def estimates(*kinds):
        edits = [ci.Edit.add(f"blocks.1.hook_{kind}", push) for kind in kinds]
        (placements,) = llama.engine.place_edits([trace], edits)
        return llama.engine.attribute(trace.ids, placements, [6, 7], sources, [1, 4], 1)

    naive.assert_close(estimates("resid_mid"), estimates("attn_out"))
    assert (estimates("resid_mid") - estimates()).abs().max() > 0.01
