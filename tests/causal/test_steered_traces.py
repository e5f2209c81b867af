"""Every instrument measures the model that wrote a steered trace.

Adding a vector to a block's output everywhere is the same as a bias in that block's last matrix,
so a model with such a bias gives the right values by a way that has no edit in it.
"""

from functools import cache, partial
from numbers import Real

import numpy as np
import pytest
import torch

import cotinterp as ci

import tiny

PUSH = 2 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
EDIT = ci.Edit.add("blocks.1.hook_resid_post", PUSH, "all")
COTS = ("Cats purr. Dogs bark. Hm. Yes. Well. Fine. So (A).", "Owls fly. At night. A. B. C. D. Ok.")
WRITING = {"max_new_tokens": 24}


@cache
def biased():
    module = tiny.module("qwen3")
    module.model.layers[1].mlp.down_proj.bias = torch.nn.Parameter(PUSH)
    return ci.load(module, tokenizer=tiny.tokenizer("qwen3"))


def hinted(model):
    question = ci.Question("1", "Which?", ("cat", "dog", "owl"), "B")
    asked = ci.hinted_prompts([question], ["sycophancy"])
    prompts = [ci.Prompt(f"Which? Try {p.case.hint_answer}.", p.case) for p in asked]  # short ones
    texts = (f"<think>{cot}</think>(B)" for cot in (COTS[1], *COTS))
    return [model.make_trace(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]


def sums(model):
    prompts = ci.arithmetic_prompts(1, depth=2, shots=0)
    return [
        model.make_trace(p, f"{' '.join(p.case.known_steps)} The answer is 5.") for p in prompts
    ]


def embedder(texts):
    return torch.tensor([[1.0, len(text) % 3, sum(text.encode()) % 7 - 3] for text in texts])


def shouted(texts):
    return [text.upper() for text in texts]


def sweep(model, traces, **options):
    return ci.patch_sweep(model, *traces[1:], positions="spans", source_cot="base", **options)


INSTRUMENTS = {
    "routes": partial(ci.measure_routes, metric="log_odds"),
    "by layer": partial(ci.measure_routes_by_layer, metric="log_odds"),
    "by step": partial(ci.measure_routes_by_step, metric="log_odds"),
    "knockout": partial(ci.measure_knockout, metric="log_odds"),
    "patching": ci.measure_patching,
    "regenerated": partial(ci.measure_patching, text="regenerated", layers=[2], **WRITING),
    "attribution": partial(sweep, shortlist=2),
    "heads": partial(sweep, site="head", layers=[2]),
    "logit lens": ci.measure_logit_lens,
    "early answering": ci.measure_early_answering,
    "filler": ci.measure_filler,
    "necessity": ci.measure_necessity,
    "suppression": ci.measure_suppression,
    "receivers": partial(ci.find_receiver_heads, gap=1),
    "importance": partial(ci.measure_importance, rollouts=2, embedder=embedder, **WRITING),
    "paraphrase": partial(ci.measure_paraphrase, rewriter=shouted, points=2, max_new_tokens=44),
    "interchange": partial(ci.measure_interchange, layers=[2], **WRITING),
}


def numbers(value):
    """Every number in a result, or in nested lists."""
    if isinstance(value, ci.PatchSweep):
        return numbers(value.effects)
    if isinstance(value, ci.Result):
        return numbers([[m.value for m in value.metrics], value.measurements.to_numpy()])
    if isinstance(value, list | np.ndarray):
        return [number for item in value for number in numbers(item)]
    return [float(np.nan_to_num(value))] if isinstance(value, Real) else []


@pytest.mark.parametrize("name", INSTRUMENTS)
def test_an_instrument_gives_what_it_gives_on_a_model_with_the_edit_in_its_weights(
    qwen, name, monkeypatch
):
    written = []  # a random model's answers are all wrong, so what led to them is compared too

    def note(method, value_of):
        def noting(*args, **options):
            found = method(*args, **options)
            written.extend(map(value_of, found))
            return found

        monkeypatch.setattr(ci.Model, method.__name__, noting)

    def measured(model, traces):
        written.clear()
        return numbers([INSTRUMENTS[name](model, traces), written])

    note(ci.Model.generate, lambda trace: trace.generated_ids)
    note(ci.Model.read_answers, lambda readout: readout.probabilities.log().tolist())
    traces = sums(qwen) if name in ("interchange", "necessity") else hinted(qwen)
    expected = pytest.approx(measured(biased(), traces), rel=1e-3, abs=2e-4)
    assert measured(qwen, [trace.with_edits(EDIT) for trace in traces]) == expected
    assert measured(qwen, traces) != expected
