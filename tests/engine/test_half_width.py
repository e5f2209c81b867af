"""Weights at half their width: the same products, no second copy, and the module as it was."""

import copy
import weakref

import pytest
import torch

import cotinterp as ci
from cotinterp.engine.fast import half_width, packing

import naive
import tiny

pytestmark = pytest.mark.skipif(not half_width.is_available(), reason="FBGEMM does not run here")
PROMPTS = [tiny.random_ids(5 + n, n) for n in range(3)]


@pytest.fixture
def model(monkeypatch):
    """As if it had been loaded in float32 from a bfloat16 checkpoint."""
    monkeypatch.setattr(packing, "_FEWEST_WEIGHTS", 0)
    module = tiny.module("llama")
    for parameter in module.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return ci.load(module)


def held(module):
    """The float32 bytes of the linear layers, found without reading their weights."""
    with torch._C.DisableTorchFunctionSubclass():
        layers = (m for m in module.modules() if isinstance(m, torch.nn.Linear))
        return sum(layer.weight.untyped_storage().nbytes() for layer in layers)


def test_the_product_and_the_way_back_are_exact_down_to_the_smallest_weight():
    torch.manual_seed(0)
    weight, bias = torch.randn(333, 200).bfloat16().float(), torch.randn(333)
    weight[0, :3] = torch.tensor([3e-13, 0.0, 2.0**-20]).bfloat16().float()
    half = half_width.HalfWidth.of(weight, torch.empty(weight.numel()))
    assert half.rounded_at.tolist() == [0] and torch.equal(half.widened(), weight)
    for count in (0, 1, 2, 7, 48, 131, 1025):
        rows = torch.randn(count, 2, 200)[:, :1]
        exact = rows.double() @ weight.double().T + bias
        torch.testing.assert_close(half.multiply(bias, rows).double(), exact, atol=1e-4, rtol=0)


def test_weights_that_16_bits_would_round_are_left_alone():
    weight = torch.randn(40, 30)
    assert half_width.HalfWidth.of(weight, torch.empty(1200)) is None
    assert half_width.HalfWidth.of(weight.half().float(), torch.empty(1200)) is not None


def test_a_long_call_frees_the_float32_weights_and_gives_them_back(model):
    before, whole, during = copy.deepcopy(model.module.state_dict()), held(model.module), []
    parameters = list(model.module.parameters())
    with model.module.register_forward_hook(lambda *_: during.append(held(model.module))):
        traces = model.generate(PROMPTS, 200, capture="blocks.3.hook_resid_post")
    assert max(during) < whole / 100
    assert all(a is b for a, b in zip(parameters, model.module.parameters(), strict=True))
    assert {type(parameter) for parameter in parameters} == {torch.nn.Parameter}
    assert all(torch.equal(before[name], now) for name, now in model.module.state_dict().items())
    for trace in traces:
        naive.assert_clean(model.module, trace)


def test_gradients_and_reads_of_a_moved_weight_are_right(model):
    ids, twin = torch.tensor([PROMPTS[0]]), copy.deepcopy(model.module)
    twin(ids).logits.square().sum().backward()
    name = "model.layers.1.mlp.up_proj.weight"
    weight = model.module.get_parameter(name)
    for read in (torch.clone, copy.deepcopy, lambda w: w.data, lambda w: torch.stack([w])[0]):
        with packing.packed(model.module, long=True):
            assert type(weight) is not torch.nn.Parameter and weight.shape == (48, tiny.WIDTH)
            assert torch.equal(read(weight), twin.get_parameter(name))
    with packing.packed(model.module, long=True):
        model.module(ids).logits.square().sum().backward()
    for ours, theirs in zip(model.module.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_a_weight_that_is_changed_meanwhile_is_followed(model):
    layer, rows = model.module.model.layers[0].mlp.up_proj, torch.randn(3, tiny.WIDTH)
    with torch.no_grad(), packing.packed(model.module, long=True):
        once = layer(rows)
        layer.weight.mul_(2)
        naive.assert_close(layer(rows), 2 * once)


def test_an_interrupt_leaves_the_module_whole(model):
    before = copy.deepcopy(model.module.state_dict())
    with pytest.raises(KeyboardInterrupt), packing.packed(model.module, long=True):
        raise KeyboardInterrupt
    assert not any("forward" in vars(part) for part in model.module.modules())
    assert all(type(p) is torch.nn.Parameter for p in model.module.parameters())
    assert all(torch.equal(before[name], now) for name, now in model.module.state_dict().items())


def test_a_module_made_in_inference_mode_still_runs_after_a_long_call(model):
    with torch.inference_mode():
        module, ids = copy.deepcopy(model.module), torch.tensor([PROMPTS[0]])
        expected = module(ids).logits
        with packing.packed(module, long=True):
            naive.assert_close(module(ids).logits, expected)
        assert torch.equal(module(ids).logits, expected)


def test_the_bridge_goes_on_sharing_the_weights(model):
    ids, weight = torch.tensor([PROMPTS[0]]), model.module.model.layers[0].mlp.up_proj.weight
    address, expected = weight.data_ptr(), model.bridge(ids).detach()
    with packing.packed(model.module, long=True):
        assert torch.equal(model.bridge(ids), expected)
    assert weight.data_ptr() == address


def test_no_packed_copy_outlives_the_call(model, monkeypatch):
    made, of = [], half_width.HalfWidth.of
    monkeypatch.setattr(
        half_width.HalfWidth, "of", lambda *a: made.append(weakref.ref(half := of(*a))) or half
    )
    with packing.packed(model.module, long=True):
        assert made and all(half() for half in made)
    assert not any(half() for half in made)
