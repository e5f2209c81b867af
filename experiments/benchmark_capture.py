"""Generation with every residual captured: cotinterp beside transformers and TransformerLens.

All three run in this process on the same weights and prompts, in turn, after a warm-up. The
prompts share no prefix and no row stops early, so each does the same arithmetic. The run fails
unless all give the same tokens and activations.

    python experiments/benchmark_capture.py [--save experiments/results/benchmark_capture.json]
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

import cotinterp as ci

from hardware import describe_machine

Prompts = Int[Tensor, "batch prompt"]
Output = tuple[Int[Tensor, "batch new"], Callable[[int], Float[Tensor, "batch position width"]]]
"""The new tokens, and a layer's residuals; those are joined after the clock has stopped."""


def with_cotinterp(model: ci.Model, prompts: Prompts, new: int) -> Output:
    traces = model.generate(prompts, new, capture="blocks.*.hook_resid_post")
    return torch.tensor([trace.generated_ids for trace in traces]), lambda layer: torch.stack(
        [trace.activations[f"blocks.{layer}.hook_resid_post"] for trace in traces]
    )


def with_transformers(model: ci.Model, prompts: Prompts, new: int) -> Output:
    output = model.module.generate(
        prompts.to(model.device),
        attention_mask=torch.ones_like(prompts, device=model.device),
        max_new_tokens=new,
        do_sample=False,
        output_hidden_states=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, -new:].cpu(), lambda layer: torch.cat(
        [step[layer + 1] for step in output.hidden_states], dim=1
    )


@torch.no_grad()
def with_transformer_lens(model: ci.Model, prompts: Prompts, new: int) -> Output:
    """Its best way: a batched generate, then one pass that caches only the residuals."""
    ids = model.bridge.generate(
        prompts.to(model.device), new, do_sample=False, stop_at_eos=False, verbose=False
    )
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.n_layers)]
    _, cache = model.bridge.run_with_cache(ids, names_filter=names, stop_at_layer=model.n_layers)
    return ids[:, -new:].cpu(), lambda layer: cache[names[layer]]


CONTENDERS = {
    "cotinterp": with_cotinterp,
    "transformers": with_transformers,
    "TransformerLens": with_transformer_lens,
}


def disagreement(model: ci.Model, prompts: Prompts, new: int) -> float:
    """The largest error relative to a row's length. transformers norms its last layer's states."""
    (tokens, ours), *others = (run(model, prompts, new) for run in CONTENDERS.values())
    errors = []
    for their_tokens, theirs in others:
        if not torch.equal(tokens, their_tokens):
            raise SystemExit("The contenders generated different tokens.")
        for layer in range(model.n_layers - 1):
            expected = theirs(layer).cpu()
            error = (ours(layer)[:, : expected.shape[1]] - expected).norm(dim=-1)
            errors.append(float((error / expected.norm(dim=-1)).max()))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--new", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--save", type=Path, help="where to write the figures as JSON")
    options = parser.parse_args()

    model = ci.load(options.model, dtype="float32")
    model.module.generation_config.eos_token_id = None
    text = " ".join(question.question for question in ci.read_questions("knowledge"))
    ids = model.tokenizer.encode(text, add_special_tokens=False)
    stride = (len(ids) - options.length) // options.prompts
    prompts = torch.tensor(ids).unfold(0, options.length, stride)[: options.prompts].clone()
    prompts[:, 0] = 1000 + torch.arange(options.prompts)

    error = disagreement(model, prompts, options.new)
    if error > 1e-4:
        raise SystemExit(f"The contenders' activations differ by {error:.1e}.")
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(options.repeats):
        for name, run in CONTENDERS.items():
            gc.collect()
            start = time.perf_counter()
            run(model, prompts, options.new)
            seconds[name].append(round(time.perf_counter() - start, 2))

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ratios = {name: round(median / medians["cotinterp"], 2) for name, median in medians.items()}
    print(f"{describe_machine()}. Same tokens; activations agree to {error:.1e}.")
    for name, times in seconds.items():
        print(f"{name:16} {medians[name]:6.2f} s  {ratios[name]:.2f} times ours  {times}")
    if options.save:
        setting = {key: value for key, value in vars(options).items() if key != "save"}
        figures = {"seconds": seconds, "ratios": ratios, "relative_error": error}
        content = {"machine": describe_machine(), **setting, **figures}
        options.save.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
