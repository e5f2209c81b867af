"""The step as a GPU takes it, in fixed shapes and as replays of a graph, here run on the CPU."""

import gc
import weakref

import pytest
import torch
import transformers as hf

import cotinterp as ci
from cotinterp.engine import memory
from cotinterp.engine.decode import graphs, stepping
from cotinterp.engine.fast import experts

import naive
import tiny

PROMPTS = [[9, 9, *tiny.random_ids(n, n)] for n in (1, 14, 6, 3, 9, 2, 11)]
SITES = ["blocks.3.hook_resid_post", "blocks.1.hook_resid_pre"]
SAMPLED = {"temperature": 2.0, "top_p": 0.95, "top_k": 200, "min_p": 0.001}
PUSH = torch.linspace(-1, 1, tiny.WIDTH)


def never_stopping(family, **options):
    model = ci.load(tiny.module(family, **options))
    model.module.generation_config.eos_token_id = None
    return model


def edits_for(row):
    """Every kind, with a strength and positions of the row's own."""
    start = len(PROMPTS[row % len(PROMPTS)])
    return [
        ci.Edit.add("blocks.*.hook_resid_pre", PUSH * (row + 1) / 8, "generated"),
        ci.Edit.ablate("blocks.2.hook_resid_pre", PUSH.flip(0) + 1, "all"),
        ci.Edit.replace(SITES[1], torch.outer(torch.arange(3.0), PUSH), range(start, start + 6, 2)),
        ci.Edit.ablate("blocks.2.hook_resid_pre", span=[start - 1, start + 1 + row % 3]),
    ]


def assert_as_edited(model, trace):
    """Hold the trace against a plain pass, in which its edits are made one position at a time."""

    def edit_rows(layer, rows):
        for edit in trace.edits:
            if edit.site.split(".")[1] in ("*", str(layer)):
                positions = trace.span(edit.span) if isinstance(edit.span, str) else edit.span
                for count, at in enumerate(positions):
                    vector = edit.values[count] if edit.rows else edit.values
                    if edit.kind == "ablate":
                        rows[at] -= rows[at] if vector is None else (rows[at] @ vector) * vector
                    else:
                        rows[at] = vector + (rows[at] if edit.kind == "add" else 0)

    naive.assert_clean(model.module, trace, edit_rows)


def test_replayed_steps_give_the_same_traces(family, as_on_a_gpu):
    model = ci.load(tiny.module(family, context=16 + 24))
    model.module.generation_config.eos_token_id = list(range(0, 256, 18))
    edits = [edits_for(row)[:2] if row % 3 else [] for row in range(len(PROMPTS))]
    options = {"max_new_tokens": 24, **SAMPLED, "edits": edits}
    expected = model.generate(PROMPTS, **options, capture=SITES)
    assert {trace.stop_reason for trace in expected} == {"stop_token", "length"}
    recorder = as_on_a_gpu()
    assert model.generate(PROMPTS, **options) == expected
    found = model.generate(PROMPTS, **options, capture=SITES, batch_size=3)
    assert found == expected and recorder.replays > 20
    for trace, other in zip(found, expected, strict=True):
        naive.assert_close(dict(trace.activations), dict(other.activations))


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_step_costs_the_same_operations_at_any_batch_and_leaves_the_cache_in_place(
    family, as_on_a_gpu
):
    model, counts = never_stopping(family), []
    for rows in (2, 16):
        recorder = as_on_a_gpu()
        prompts = [PROMPTS[row % len(PROMPTS)] for row in range(rows)]
        prompts[0] = tiny.random_ids(300, 0)
        edits = [edits_for(0)[:2], *map(edits_for, range(1, rows))]
        traces = model.generate(prompts, 8, **SAMPLED, capture=SITES, edits=edits)
        assert_as_edited(model, traces[-1])
        assert recorder.replays >= 6
        tape = recorder.tapes[0]
        counts.append(len(tape))
        assert not [func for func, args, _, out in tape if graphs._needs_the_host(func, args, out)]
        layers = model._network.spare_stepper.slots.paged.values()
        pools = {graphs._address(pool) for layer in layers for pool in layer.pools}
        assert reading(tape, pools) == {"bmm", "index_put_"}
    assert counts[0] == counts[1]


def reading(tape, addresses):
    """The operations, other than views, that are given any tensor at these addresses."""
    names = set()
    for func, args, _, _ in tape:
        tensors = [value for value in graphs.tree_leaves(args) if isinstance(value, torch.Tensor)]
        if not func.is_view and addresses & set(map(graphs._address, tensors)):
            names.add(func.overloadpacket.__name__)
    return names


def test_a_burst_never_needs_the_host(qwen, as_on_a_gpu, monkeypatch):
    def host_operations(new):
        with graphs.Watch() as watch:
            qwen.generate([[1, 2], [3]], new, **SAMPLED, capture=SITES, edits=edits_for(0)[:2])
        return len(watch.host_operations)

    host_operations(1)
    assert host_operations(5) > host_operations(3) + 2
    as_on_a_gpu(graphs=False)
    monkeypatch.setattr(stepping, "BURST", 16)
    assert host_operations(11) == host_operations(3)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("span", ["cot", "answer"])
def test_an_edit_keeps_to_its_part_when_that_ends_within_a_burst(family, span, as_on_a_gpu):
    model = ci.load(tiny.module(family), tokenizer=tiny.tokenizer("qwen3"))
    edits, texts = [ci.Edit.add(SITES[1], PUSH, span)], ["Hm", "Hmm.", "Hmmm."]
    texts = [f"<think>{cot}</think>Yes, it is." for cot in texts]
    expected = [tiny.write(model, [1], text, edits=edits, capture=SITES[1]) for text in texts]
    recorder = as_on_a_gpu()
    for text, other in zip(texts, expected, strict=True):
        trace = tiny.write(model, [1], text, edits=edits, capture=SITES[1])
        assert trace.completion == text and not trace.edits[0].exceptions
        assert_as_edited(model, trace)
        naive.assert_close(dict(trace.activations), dict(other.activations))
    assert recorder.replays


def test_a_stem_is_attended_to_once_in_fixed_shapes(as_on_a_gpu):
    model, recorder = never_stopping("qwen3"), as_on_a_gpu()
    prompts = [tiny.random_ids(100, 0) + prompt for prompt in PROMPTS[:5]] + [[255, 1]]
    for trace in model.generate(prompts, 9, **SAMPLED, capture=SITES):
        naive.assert_clean(model.module, trace)
    keys = [
        args[1].shape
        for func, args, _, _ in recorder.tapes[0]
        if func is torch.ops.aten.bmm.default
    ]
    assert keys.count((2, 8, 102)) == tiny.LAYERS
    assert model._network.spare_stepper.slots.nbytes < 5 * 100 * memory.position_bytes(model.module)


def test_a_later_call_finds_its_graphs_unless_the_model_has_changed(as_on_a_gpu):
    model, recorder = never_stopping("llama"), as_on_a_gpu()

    def steered(strength):
        edits = [ci.Edit.add(SITES[1], strength * PUSH, "generated")]
        before = len(recorder.tapes)
        traces = model.generate(PROMPTS[:2], 9, **SAMPLED, capture=SITES, edits=edits)
        assert_as_edited(model, traces[0])
        return len(recorder.tapes) - before

    assert [steered(strength) > 0 for strength in (1, 2, -3)] == [True, False, False]
    model.module.model.layers[2].self_attn.scaling *= 2
    assert steered(1)
    weight = model.module.model.norm.weight
    weight.data = 2 * weight.data
    assert steered(1)
    model.module.double()
    assert steered(1)


def test_no_graph_is_recorded_past_a_hook_a_function_or_a_value_read_on_the_host(as_on_a_gpu):
    model, calls, recorder = never_stopping("llama"), [], as_on_a_gpu()
    model.module(torch.tensor([[1]]), output_hidden_states=True)
    edit = ci.Edit.call(SITES[0], lambda rows: calls.append(len(rows)) or rows)
    model.generate([[1], [2], [3]], 10, edits=[edit])
    with model.module.lm_head.register_forward_hook(lambda *args: calls.append(1)):
        model.generate([[1]], 10)
    norm = model.module.model.norm
    norm.__class__ = type("Peeking", (type(norm),), {"forward": lambda self, x: x / float(x.std())})
    with pytest.warns(UserWarning, match="needs the host"):
        model.generate([[1]], 10)
    assert (recorder.replays, calls) == (0, [3] * 9 + [1] * 10)
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: None):
        model.generate([[1]], 10)
    norm.__class__ = type(norm).__base__
    model.generate([[1]], 10)
    assert recorder.replays == 8


def test_a_cache_from_inference_mode_is_not_used_outside_it():
    model = never_stopping("qwen3_5")
    with torch.inference_mode():
        expected = model.generate(PROMPTS[:2], 4)
    assert model.generate(PROMPTS[:2], 4) == expected


def test_a_failed_recording_falls_back(as_on_a_gpu, monkeypatch):
    model = never_stopping("llama")
    expected = model.generate(PROMPTS, 12)
    as_on_a_gpu()

    def refuse(step, device, pool):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "record_graph", refuse)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert model.generate(PROMPTS, 12) == expected


@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_a_large_cache_is_freed_at_once_and_a_small_one_is_kept(spare, monkeypatch):
    model, pools = never_stopping("llama"), []
    monkeypatch.setattr(memory, "_CPU_SPARE_BYTES", spare)

    def note(_, args, given):
        pools.extend(map(weakref.ref, getattr(given["past_key_values"].layers[0], "pools", ())))

    gc.disable()
    try:
        with model.module.register_forward_pre_hook(note, with_kwargs=True):
            model.generate(PROMPTS, 12)
        assert (pools[-1]() is not None) == bool(spare)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 9], ids=["gathered", "all experts"])
def test_experts_in_fixed_shapes_equal_a_loop_over_them(kind, tokens):
    sizes = {"hidden_size": 64, "intermediate_size": 24, "moe_intermediate_size": 24}
    config = hf.AutoConfig.for_model(
        kind, vocab_size=8, num_hidden_layers=1, num_local_experts=8, num_experts=8, **sizes
    )
    torch.manual_seed(0)
    module = hf.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    (layer,) = experts.expert_layers(module.requires_grad_(False))
    for parameter in layer.parameters():
        parameter.normal_(std=0.15)
    given = torch.randn(tokens, 64), torch.rand(tokens, 8).argsort()[:, :2], torch.rand(tokens, 2)
    naive.assert_close(experts.in_fixed_shapes(layer, *given), layer(*given))
