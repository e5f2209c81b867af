"""Greedy generation with every residual kept, in the usual way of each library."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import nnsight
import torch
from jaxtyping import Float, Int
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedTokenizerFast

import cotinterp as ci
from cotinterp.engine.fast.packing import packed_layers

Prompts = list[list[int]]


@dataclass(frozen=True)
class Output:
    tokens: Int[Tensor, "batch new"]
    residuals: Callable[[int, int], Float[Tensor, "position width"]] | None
    """For a layer and a row. For all, joining the pieces is left until the clock has stopped."""


def cotinterp(model: ci.Model, prompts: Prompts, new: int) -> Output:
    traces = model.generate(prompts, new, capture="blocks.*.hook_resid_post")
    tokens = torch.tensor([trace.generated_ids for trace in traces])
    return Output(tokens, lambda layer, row: traces[row].activations[_site(layer)])


def cotinterp_not_capturing(model: ci.Model, prompts: Prompts, new: int) -> Output:
    return Output(torch.tensor([t.generated_ids for t in model.generate(prompts, new)]), None)


def transformers(model: ci.Model, prompts: Prompts, new: int) -> Output:
    output = model.module.generate(
        **padded(model, prompts),
        max_new_tokens=new,
        do_sample=False,
        output_hidden_states=True,
        return_dict_in_generate=True,
    )
    steps = [step[1:] for step in output.hidden_states]
    return Output(output.sequences[:, -new:], _joiner(steps, prompts))


def transformers_on_our_products(model: ci.Model, prompts: Prompts, new: int) -> Output:
    """What is left of our lead when the choice of a matrix library is taken out of it."""
    with packed_layers(model.module):
        return transformers(model, prompts, new)


def nnsight_tracing(model: ci.Model, prompts: Prompts, new: int) -> Output:
    wrapped = _wrapped(model)
    with wrapped.generate(**padded(model, prompts), max_new_tokens=new, do_sample=False) as tracer:
        steps = nnsight.save([])
        for _ in tracer.iter[:new]:
            steps.append([layer.output for layer in wrapped.model.layers])
        sequences = nnsight.save(tracer.result)
    return Output(sequences[:, -new:], _joiner(steps, prompts))


@torch.no_grad()
def transformer_lens(model: ci.Model, prompts: Prompts, new: int) -> Output:
    """A batched generate, then one pass that caches the residuals alone and makes no logits."""
    ids = model.bridge.generate(
        torch.tensor(prompts, device=model.device),
        new,
        do_sample=False,
        stop_at_eos=False,
        verbose=False,
    )
    names = [_site(layer) for layer in range(model.n_layers)]
    _, kept = model.bridge.run_with_cache(ids, names_filter=names, stop_at_layer=model.n_layers)
    return Output(ids[:, -new:], lambda layer, row: kept[names[layer]][row])


@cache
def _wrapped(model: ci.Model) -> Any:
    """nnsight gets its own copy, since it rewires the modules that the others run."""
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"_": 0})), pad_token="_")
    module, tokenizer = copy.deepcopy((model.module, model.tokenizer or unused))
    return nnsight.TransformersModel(module, task="text-generation", tokenizer=tokenizer)


def _site(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def padded(model: ci.Model, prompts: Prompts) -> dict[str, Int[Tensor, "batch position"]]:
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    given = {"input_ids": ids, "attention_mask": mask}
    return {name: torch.tensor(rows, device=model.device) for name, rows in given.items()}


def _joiner(steps: Any, prompts: Prompts) -> Callable[[int, int], Float[Tensor, "position width"]]:
    width = max(map(len, prompts))
    return lambda layer, row: torch.cat([step[layer][row] for step in steps])[
        width - len(prompts[row]) :
    ]
