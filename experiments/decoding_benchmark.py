"""Decoding a large model on a CPU, beside transformers' generate on the same batch.

    python experiments/decoding_benchmark.py [--out experiments/results/decoding_benchmark.json]

The prompts are short and share nothing, no row stops early, and all must write the same tokens.
A study moves the weights to half their width once, so that is timed apart. The gain depends on the
number of rows, which falls from a whole batch to a few as a study's traces finish.

With --fused-block, it times the engine with and without its fused block instead.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import psutil
import torch

import cotinterp as ci
from cotinterp.engine.fast import fused_block, packing

import hardware

PROMPT_TOKENS = 2


def time_fused_block(model: ci.Model, batches: list[Any], options: argparse.Namespace) -> None:
    """Print the seconds that each batch takes with and without it, on a study's packed weights."""
    with mock.patch.object(packing, "fused_blocks", nullcontext), model.engine.frozen():
        for batch in batches:
            decode = partial(model.generate, batch, options.tokens, 0.0)
            model.generate(batch, 2, 0.0)  # compiles the kernels for this number of rows
            seconds: dict[bool, list[float]] = {True: [], False: []}
            for repeat, first in product(range(options.repeats), (True, False)):
                fused = first == (repeat % 2 == 0)  # each goes first in every other repeat
                with fused_block.fused_blocks(model.module) if fused else nullcontext():
                    if any(map(fused_block.is_fused, model.module.modules())) != fused:
                        raise SystemExit("The fused block could not be switched for this model.")
                    seconds[fused].append(round(hardware.seconds(decode), 3))
            gain = median(seconds[False]) / median(seconds[True])
            print(f"{len(batch)} rows: {gain:.2f}x; fused {seconds[True]}, plain {seconds[False]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8, 16, 48])
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--out", type=Path, help="where to write the figures as JSON")
    parser.add_argument("--fused-block", action="store_true", help="time only the fused block")
    options = parser.parse_args()

    model = ci.load(options.model, "cpu")
    model.module.generation_config.eos_token_id = None
    texts = (f"{n + 1} is" for n in range(max(options.rows)))
    prompts = [model.tokenizer.encode(text)[:PROMPT_TOKENS] for text in texts]
    if options.fused_block:
        time_fused_block(model, [prompts[:rows] for rows in options.rows], options)
        return
    written: dict[int, list[list[list[int]]]] = {rows: [] for rows in options.rows}

    def theirs(rows: int) -> None:
        ids = torch.tensor(prompts[:rows])
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "use_cache": True}
        output = model.module.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        written[rows].append(output[:, PROMPT_TOKENS:].tolist())

    def ours(rows: int) -> None:
        traces = model.generate(prompts[:rows], options.tokens, 0.0)
        written[rows].append([trace.generated_ids for trace in traces])

    def measure(run: Callable[[int], None]) -> dict[str, Any]:
        seconds = {
            rows: [round(hardware.seconds(partial(run, rows)), 1) for _ in range(options.repeats)]
            for rows in options.rows
        }
        print(run.__name__, seconds, flush=True)
        resident = round(psutil.Process().memory_info().rss / 1e9, 1)
        return {"seconds_by_rows": seconds, "resident_gb": resident}

    figures = {"transformers": measure(theirs)}
    start = time.perf_counter()
    with model.engine.frozen(restore=False):
        halving = round(time.perf_counter() - start, 1)
        figures["cotinterp"] = measure(ours)
    if any(tokens != runs[0] for runs in written.values() for tokens in runs):
        raise SystemExit("The tokens differ.")
    slow, fast = (runner["seconds_by_rows"] for runner in figures.values())
    gains = {rows: round(median(slow[rows]) / median(fast[rows]), 2) for rows in options.rows}
    content = {"machine": hardware.describe_machine(), "model": repr(model)}
    content |= {"tokens": options.tokens, "halving_seconds": halving, "by": figures}
    print(text := json.dumps(content | {"times_transformers": gains}, indent=1))
    if options.out:
        options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
