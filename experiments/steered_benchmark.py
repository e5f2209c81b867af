"""Long, sampled, steered and captured decoding, beside transformers with a hook.

    python experiments/steered_benchmark.py [--out experiments/results/steered_benchmark.json]
    python experiments/steered_benchmark.py --model qwen3-8b-shape --scenario batch-32   # on a GPU

Both sample at 0.6 with a top-p of 0.95, add a vector to the middle layer at each new token, and
keep that layer. No row stops early. Their random numbers differ, so they are first run greedily,
and must then agree. A step's time is that of the whole less that of the prompts, over the steps.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import cotinterp as ci

import contenders
import hardware
from benchmark import Scenario, make_prompts, open_model, read_options

SCENARIOS = {
    "ragged": Scenario(rows=8, shared=0, unshared=(1200, 1600), new=96),
    "batch-32": Scenario(rows=32, shared=0, unshared=(128, 128), new=256),
    "long": Scenario(rows=16, shared=0, unshared=(4096, 4096), new=256),
}
SAMPLING = {"temperature": 0.6, "top_p": 0.95}
Rows = list[Float[Tensor, "position width"]]


def steering_vector(model: ci.Model) -> Float[Tensor, " width"]:
    return torch.randn(model.width, generator=torch.Generator().manual_seed(0)) / 2


def ours(model: ci.Model, prompts: contenders.Prompts, new: int, sampled: bool = True) -> Rows:
    site = f"blocks.{model.n_layers // 2}.hook_resid_post"
    edits = [ci.Edit.add(site, steering_vector(model), "generated")]
    traces = model.generate(prompts, new, capture=site, edits=edits, **SAMPLING if sampled else {})
    return [trace.activations[site] for trace in traces]


def ours_plain(model: ci.Model, prompts: contenders.Prompts, new: int) -> Rows:
    model.generate(prompts, new)
    return []


def hooked(model: ci.Model, prompts: contenders.Prompts, new: int, sampled: bool = True) -> Rows:
    vector, kept = steering_vector(model).to(model.device, model.dtype), []

    def steer_and_keep(_: Any, args: Any, hidden: Tensor) -> Tensor:
        kept.append(hidden + vector if kept else hidden)
        return kept[-1]

    options = SAMPLING | {"do_sample": True, "top_k": 0} if sampled else {"do_sample": False}
    with model.module.model.layers[model.n_layers // 2].register_forward_hook(steer_and_keep):
        model.module.generate(**contenders.padded(model, prompts), max_new_tokens=new, **options)
    whole, width = torch.cat(kept, dim=1).cpu(), max(map(len, prompts))
    return [whole[row, width - len(prompt) :] for row, prompt in enumerate(prompts)]


CONTENDERS: dict[str, Callable[..., Rows]] = {
    "cotinterp": ours,
    "cotinterp, greedy with no edit or capture": ours_plain,
    "transformers": hooked,
}


def disagreement(model: ci.Model, prompts: contenders.Prompts) -> float:
    """The median relative error of a few greedy steps. In 16 bits, some rows part at once."""
    errors = []
    for found, expected in zip(
        *(run(model, prompts, 4, False) for run in (ours, hooked)), strict=True
    ):
        steps = expected[-3:].float()  # transformers does not run the last token
        errors += ((found[-4:-1] - steps).norm(dim=-1) / steps.norm(dim=-1)).tolist()
    return max(errors) if model.dtype == torch.float32 else statistics.median(errors)


def measure(model: ci.Model, scenario: Scenario, repeats: int) -> dict[str, Any]:
    prompts = make_prompts(model, scenario)
    if (error := disagreement(model, prompts)) > (1e-4 if model.dtype == torch.float32 else 0.1):
        raise SystemExit(f"The activations differ by {error:.1e}.")
    seconds: dict[tuple[str, int], list[float]] = {}
    for repeat in range(repeats):
        for name in list(CONTENDERS)[:: -1 if repeat % 2 else 1]:
            for new in (scenario.new, 1)[: 1 if repeat else 2]:
                run = partial(CONTENDERS[name], model, prompts, new)
                seconds.setdefault((name, new), []).append(round(hardware.seconds(run), 2))
    figures = {}
    for name in CONTENDERS:
        median, (prefill,) = statistics.median(seconds[name, scenario.new]), seconds[name, 1]
        figures[name] = {
            "seconds": seconds[name, scenario.new],
            "median": median,
            "times_ours": round(median / statistics.median(seconds["cotinterp", scenario.new]), 2),
            "step_ms": round(1000 * (median - prefill) / (scenario.new - 1), 1),
        }
    return {"error": error, "by": figures}


def main() -> None:
    options = read_options(__doc__, SCENARIOS, repeats=3)
    model = open_model(options.model, options.layers)
    content: dict[str, Any] = {"machine": hardware.describe_machine(), "model": repr(model)}
    for name in options.scenario or ["ragged"]:
        content[name] = measure(model, SCENARIOS[name], options.repeats)
    print(text := json.dumps(content, indent=1))
    if options.out:
        options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
