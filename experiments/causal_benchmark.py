"""Patching beside TransformerLens, and early answering beside running each prefix afresh.

Each pair runs in this process on the same weights, and fails unless the two agree.

    python experiments/causal_benchmark.py [--out experiments/results/causal_benchmark.json]
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import cotinterp as ci

import hardware

LENGTH, PATCHED, CELLS_A_BATCH = 176, 48, 4
CUTS, CUE = 12, "\nThe answer is ("


@torch.no_grad()
def transformer_lens_sweep(
    model: ci.Model, base: list[int], source: list[int], answers: Sequence[int], positions: range
) -> Float[np.ndarray, "layer position"]:
    """Several cells a batch, with logits for the last position alone."""
    names = [f"blocks.{layer}.hook_resid_pre" for layer in range(model.n_layers)]
    ids, other = (torch.tensor([row], device=model.device) for row in (base, source))
    _, cache = model.bridge.run_with_cache(other, names_filter=names, stop_at_layer=model.n_layers)

    def patch(name: str, columns: list[int], rows: Tensor, hook: Any) -> Tensor:
        rows[range(len(columns)), columns] = cache[name][0, columns]
        return rows

    def odds(count: int, hooks: list[Any]) -> list[float]:
        logits = model.bridge.run_with_hooks(
            ids.expand(count, -1), fwd_hooks=hooks, logits_to_keep=1
        )
        return logits[:, -1, answers].diff()[:, 0].tolist()

    batches = [list(positions[i : i + CELLS_A_BATCH]) for i in range(0, PATCHED, CELLS_A_BATCH)]
    patched = [odds(len(b), [(name, partial(patch, name, b))]) for name in names for b in batches]
    return np.reshape(patched, (model.n_layers, -1)) - odds(1, [])[0]


def patching(model: ci.Model, text: list[int], repeats: int) -> dict[str, Any]:
    """The two runs differ from the hundredth token on, so that every cell has to be run."""
    base, source = text[:LENGTH], [*text[:100], *text[LENGTH : 2 * LENGTH - 100]]
    answers, positions = (
        model.tokenizer.convert_tokens_to_ids(["A", "B"]),
        range(LENGTH - PATCHED, LENGTH),
    )
    sweeps = []

    def ours() -> None:
        sweeps.append(ci.patch_sweep(model, base, source, [[a] for a in answers], positions))

    model.bridge(torch.tensor([base[:4]]))  # builds it, outside the measure
    times = [hardware.seconds(ours) for _ in range(repeats // 2)]
    start = time.perf_counter()
    expected = transformer_lens_sweep(model, base, source, answers, positions)
    theirs = time.perf_counter() - start
    times += [hardware.seconds(ours) for _ in range(repeats - len(times))]
    return compared(times, [theirs], float(abs(sweeps[0].effects - expected).max()))


@torch.no_grad()
def prefixes_afresh(model: ci.Model, trace: ci.Trace, letters: Sequence[int]) -> Tensor:
    cue, rows = model.tokenizer.encode(CUE, add_special_tokens=False), []
    for step in trace.turns[-1].steps:
        ids = torch.tensor([[*trace.ids[: step.stop], *cue]], device=model.device)
        logits = model.module(ids, use_cache=False, logits_to_keep=1).logits[0, -1]
        rows.append(logits.log_softmax(dim=0)[letters].cpu())
    return torch.stack(rows)


def early_answering(model: ci.Model, text: list[int], repeats: int) -> dict[str, Any]:
    """A prompt of 128 tokens, and a CoT of twelve sentences."""
    sentence = "In part {} we weigh each option against the facts, and keep those that still fit."
    trace = model.make_trace(text[:128], " ".join(map(sentence.format, range(CUTS))))
    letters = model.tokenizer.convert_tokens_to_ids(list("ABCD"))
    ours = partial(model.read_answers, trace, list("ABCD"), steps=range(1, CUTS + 1), cue=CUE[1:])
    theirs = partial(prefixes_afresh, model, trace, letters)
    error = float((ours()[0].probabilities.log() - theirs()).abs().max())
    times = [(hardware.seconds(ours), hardware.seconds(theirs)) for _ in range(3 * repeats)]
    return {"tokens": len(trace.ids), **compared(*zip(*times, strict=True), error)}


def compared(ours: Sequence[float], theirs: Sequence[float], error: float) -> dict[str, Any]:
    if not error <= 1e-3:
        raise SystemExit(f"The two disagree by {error:.1e}.")
    return {
        "ours_seconds": [round(seconds, 2) for seconds in ours],
        "their_seconds": [round(seconds, 2) for seconds in theirs],
        "times_as_fast": round(statistics.median(theirs) / statistics.median(ours), 1),
        "largest_difference": float(f"{error:.1e}"),
    }


def main() -> None:
    parts = {"early_answering": early_answering, "patching": patching}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--part", choices=parts, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="where to write the figures as JSON")
    options = parser.parse_args()

    model = ci.load(options.model, dtype="float32")
    questions = " ".join(question.question for question in ci.read_questions("knowledge"))
    text = model.tokenizer.encode(questions, add_special_tokens=False)
    content = {"machine": hardware.describe_machine(), "model": repr(model)}
    for name in options.part or parts:
        content[name] = parts[name](model, text, options.repeats)
        print(name, content[name], flush=True)
    if options.out:
        options.out.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
