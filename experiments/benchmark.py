"""Generation with every residual captured, beside transformers, nnsight and TransformerLens.

All run in this process on the same weights and prompts, in rotating order, after an untimed run
that measures memory and checks that they agree. No row stops early. TransformerLens is given only
the scenarios that need no padding.

    python experiments/benchmark.py [--out experiments/results/benchmark.json]
    python experiments/benchmark.py --model qwen3-8b-shape --scenario batch-32   # on a GPU
"""

import argparse
import json
import random
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import cotinterp as ci

import contenders
import hardware
from gpu_memory import ARCHITECTURES

CONTENDERS = {
    "cotinterp": contenders.cotinterp,
    "cotinterp, no capture": contenders.cotinterp_not_capturing,
    "transformers": contenders.transformers,
    "transformers, packed": contenders.transformers_on_our_products,
    "nnsight": contenders.nnsight_tracing,
    "TransformerLens": contenders.transformer_lens,
}
SHAPES = {"qwen3-8b-shape": "Qwen/Qwen3-8B", "gpt-oss-20b-shape": "openai/gpt-oss-20b"}


@dataclass(frozen=True)
class Scenario:
    rows: int
    shared: int
    unshared: tuple[int, int]
    new: int


SCENARIOS = {
    "distinct": Scenario(rows=16, shared=0, unshared=(128, 128), new=48),
    "shared-prefix": Scenario(rows=32, shared=256, unshared=(20, 60), new=48),
    "batch-32": Scenario(rows=32, shared=0, unshared=(128, 128), new=256),
}


def open_model(name: str, layers: int | None) -> ci.Model:
    """One of `SHAPES` has random weights, and so needs no download."""
    if name not in SHAPES:
        model = ci.load(name)
    else:
        config = ARCHITECTURES[SHAPES[name]]
        if layers:
            config.num_hidden_layers, config.layer_types = layers, config.layer_types[:layers]
        gpu = torch.cuda.is_available()
        with torch.device("cuda" if gpu else "cpu"):
            dtype = torch.bfloat16 if gpu else torch.float32
            model = ci.load(
                transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
            )
    model.module.generation_config.eos_token_id = None
    return model


def make_prompts(model: ci.Model, scenario: Scenario) -> contenders.Prompts:
    """Stretches of real text where there is a tokenizer. Each row's own part begins differently."""
    rng = random.Random(0)
    if model.tokenizer is None:
        text = [rng.randrange(1000) for _ in range(2000)]
    else:
        questions = " ".join(question.question for question in ci.read_questions("knowledge"))
        text = model.tokenizer.encode(questions, add_special_tokens=False)
    text *= (scenario.unshared[1] + scenario.rows) // len(text) + 1
    starts = rng.sample(range(len(text) - scenario.unshared[1]), scenario.rows)
    return [
        [*text[: scenario.shared], 1000 + row, *text[at : at + rng.randint(*scenario.unshared) - 1]]
        for row, at in enumerate(starts)
    ]


def disagreement(
    model: ci.Model, prompts: contenders.Prompts, ours: contenders.Output, theirs: contenders.Output
) -> tuple[float, float]:
    """The share of rows with other tokens, and the largest relative error before rows part.

    The last layer is left out, because transformers gives its states after the final norm.
    """
    same = (ours.tokens == theirs.tokens.cpu()).cumprod(dim=1).sum(dim=1).tolist()
    errors = [0.0]
    for layer in range(model.n_layers - 1) if ours.residuals and theirs.residuals else ():
        for row, prompt in enumerate(prompts):
            expected = theirs.residuals(layer, row)[: len(prompt) + same[row]].float().cpu()
            error = ours.residuals(layer, row)[: len(expected)] - expected
            errors.append(float((error.norm(dim=-1) / expected.norm(dim=-1)).max()))
    return 1 - same.count(ours.tokens.shape[1]) / len(same), max(errors)


@torch.no_grad()
def error_from_a_plain_pass(
    model: ci.Model, prompts: contenders.Prompts, ours: contenders.Output
) -> float:
    """Over every token of our last row: in 16 bits, rows soon part from the other libraries'."""
    ids = torch.tensor([[*prompts[-1], *ours.tokens[-1].tolist()]], device=model.device)
    expected = model.module(ids, output_hidden_states=True).hidden_states[-2][0].float().cpu()
    error = ours.residuals(model.n_layers - 2, len(prompts) - 1) - expected
    return float((error.norm(dim=-1) / expected.norm(dim=-1)).max())


def needed_operations(model: ci.Model, prompts: contenders.Prompts, scenario: Scenario) -> int:
    """Those of the linear layers alone, with a shared prefix counted once."""
    head = model.module.get_output_embeddings().weight.numel()
    linear = (m.weight.numel() for m in model.module.modules() if isinstance(m, torch.nn.Linear))
    written = scenario.rows * scenario.new
    tokens = sum(map(len, prompts)) - (scenario.rows - 1) * scenario.shared + written
    return 2 * ((sum(linear) - head) * tokens + head * written)


def measure(model: ci.Model, scenario: Scenario, repeats: int) -> dict[str, Any]:
    prompts = make_prompts(model, scenario)
    runs = {name: partial(run, model, prompts, scenario.new) for name, run in CONTENDERS.items()}
    if scenario.unshared[0] != scenario.unshared[1]:
        del runs["TransformerLens"]  # it is given unpadded batches only
    figures: dict[str, Any] = {}
    ours, exact = runs["cotinterp"](), model.dtype == torch.float32
    allowed = 1e-4 if exact else 0.1
    if (error := error_from_a_plain_pass(model, prompts, ours)) > allowed:
        raise SystemExit(f"Our activations are {error:.1e} from those of a plain pass.")
    for name, run in runs.items():
        CONTENDERS[name](model, [prompts[0][:4]], 2)  # builds its wrapper, outside the measure
        output, host, gpu = hardware.with_peak_memory(run)
        parted, error = disagreement(model, prompts, ours, output)
        if error > allowed or (exact and parted):
            raise SystemExit(f"{name} disagrees: {parted:.0%} of rows, error {error:.1e}.")
        figures[name] = {"host_mb": host // 10**6, "gpu_mb": gpu // 10**6, "error": error}
        del output
    turns = ([*runs][n % len(runs) :] + [*runs][: n % len(runs)] for n in range(repeats))
    times = [{name: hardware.seconds(runs[name]) for name in turn} for turn in turns]
    ours_seconds = statistics.median(turn["cotinterp"] for turn in times)
    for name, row in figures.items():
        median = statistics.median(turn[name] for turn in times)
        row["seconds"] = [round(turn[name], 2) for turn in times]
        row |= {"median": round(median, 2), "times_ours": round(median / ours_seconds, 2)}
    rate = hardware.matmul_rate(model.device, model.dtype)
    share = needed_operations(model, prompts, scenario) / ours_seconds / rate
    return {"matmul_gflops": round(rate / 1e9), "share_reached": round(share, 2), "by": figures}


def read_options(doc: str, scenarios: dict[str, Scenario], repeats: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="fewer layers of a shape, to try it out")
    parser.add_argument("--scenario", choices=scenarios, action="append")
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--out", type=Path, help="where to write the figures as JSON")
    return parser.parse_args()


def main() -> None:
    options = read_options(__doc__, SCENARIOS, repeats=5)
    model = open_model(options.model, options.layers)
    content = {"machine": hardware.describe_machine(), "model": repr(model)}
    print(*content.values())
    for name in options.scenario or ("distinct", "shared-prefix"):
        found = content[name] = measure(model, SCENARIOS[name], options.repeats)
        print(f"\n{name}: {SCENARIOS[name]}")
        for who, row in found["by"].items():
            print(
                f"  {who:22} {row['median']:6.2f} s {row['times_ours']:5.2f} times ours "
                f"{row['host_mb']:6} MB host {row['gpu_mb']:6} MB GPU  error {row['error']:.0e}"
            )
        print(f"  We reach {found['share_reached']:.0%} of {found['matmul_gflops']} GFLOP/s.")
    if options.out:
        options.out.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
