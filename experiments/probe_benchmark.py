"""Time the probes, for docs/performance.md.

python experiments/probe_benchmark.py [--only PART] [--out experiments/results/probe_benchmark.json]

`logistic`: a sweep against a plain scikit-learn loop. The activations are SmolLM2-360M's: 32 layers
of 2,000 tokens by 960. The label is whether the next token is a short word. Both sides fit the same
five folds, with the same scaling and penalty, and take turns layer by layer.

`answer`: the whole answer probe with default settings, on 240 and on 2,400 made-up traces with the
activations of an 8B model's shape, which are read from shards. It needs 4 GB of temporary disk.

`ridge`: the AUROC of that probe's solver beside that of exact ridge regression.

With --only, the other parts of the file at --out are kept.
"""

import argparse
import json
import time
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import cotinterp as ci
from cotinterp.instruments.activations.answer_probe import summarize_probe
from cotinterp.probes import learners, positions, validation
from cotinterp.probes.place import Fitting
from cotinterp.probes.target import Target
from cotinterp.store import shards
from cotinterp.traces.spans import DENSE_STEPS
from cotinterp.traces.steps import read_turn
from cotinterp.traces.trace import read_answer

import hardware

EXAMPLES = 2000
PENALTY = 0.001
"""About scikit-learn's default, C = 1, at this width."""
TRACES, WIDTH, LAYERS = 2400, 4096, 36
STEPS, WORDS_IN_A_STEP, VOCABULARY = 100, 19, 5000
SAMPLES, SHARD = 4, 48
FACTORS = 512
SIGNALS = {0.0: 0.04, 0.7: 0.03, 1.0: 0.02, 1.5: 0.006}
"""By the power with which the variances of the axes fall, a signal that gives an AUROC over 0.7."""


def examples() -> tuple[list[torch.Tensor], Target, np.ndarray]:
    model = ci.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    texts = [f"{q.question} {', '.join(q.options)}" for q in ci.read_questions("knowledge")]
    traces = [model.make_trace(model.tokenizer.encode("Quiz:"), f" {text}") for text in texts]
    traces = model.replay(traces, "blocks.*.hook_resid_post")
    at = [(n, p) for n, t in enumerate(traces) for p in t.span("generated") if p + 1 < len(t.ids)]
    at = at[:EXAMPLES]
    assert len(at) == EXAMPLES
    layers = [
        torch.stack([traces[n].activations[site][p] for n, p in at]).float()
        for site in traces[0].activations
    ]
    short = [len(traces[n].tokens[p + 1].strip()) <= 3 for n, p in at]
    return layers, Target.of_flags(short, "", ""), validation.assign_folds([n for n, _ in at], 0)


def plain_loop(rows: torch.Tensor, target: Target, folds: np.ndarray) -> np.ndarray:
    x, scores = StandardScaler().fit_transform(rows.numpy()), np.zeros(len(rows))
    for fold in range(validation.FOLDS):
        rule = LogisticRegression(C=1 / (PENALTY * x.shape[1]), max_iter=1000)
        rule.fit(x[folds != fold], target.values[folds != fold] == 0)
        scores[folds == fold] = rule.decision_function(x[folds == fold])
    return scores


def loop_on_one_thread(rows: torch.Tensor, target: Target, folds: np.ndarray) -> np.ndarray:
    """On few cores scikit-learn's thread pools contend, and it is faster without them."""
    with threadpool_limits(1):
        return plain_loop(rows, target, folds)


def same_job(rows: torch.Tensor, target: Target, folds: np.ndarray) -> np.ndarray:
    learner, splits = Fitting("logistic").learner(rows), folds != np.unique(folds)[:, None]
    weights = learner.fit(target.matrix[None], torch.tensor(splits), [PENALTY])[0, :, 0]
    return weights.scores(learner.features).numpy()[folds, np.arange(len(folds)), 0]


def whole_sweep(rows: torch.Tensor, target: Target, folds: np.ndarray) -> np.ndarray:
    """What `train_probe` does at a layer: 120 fits, for four penalties and shuffled labels too."""
    shuffled = target[np.random.default_rng(0).permutation(len(folds))]
    fits = validation.cross_validate(Fitting("logistic").learner(rows), [target, shuffled], folds)
    return validation.choose(fits[0]).scores[:, 0]


def time_logistic() -> dict:
    layers, target, folds = examples()
    seconds, aurocs = defaultdict(float), defaultdict(list)
    for rows in layers:
        for method in (plain_loop, loop_on_one_thread, same_job, whole_sweep):
            began, scores = time.perf_counter(), method(rows, target, folds)
            seconds[method.__name__] += time.perf_counter() - began
            own = (folds == fold for fold in range(validation.FOLDS))
            each = [roc_auc_score(target.values[o] == 0, scores[o]) for o in own]
            aurocs[method.__name__].append(float(np.mean(each)))
    return {
        name: {
            "seconds": round(seconds[name], 1),
            "mean_auroc": round(float(np.mean(own)), 4),
            "largest_gap": round(float(np.abs(np.subtract(own, aurocs["plain_loop"])).max()), 4),
        }
        for name, own in aurocs.items()
    }


def made_up_trace(number: int, rng: np.random.Generator) -> ci.Trace:
    """Random words at Zipf's frequencies, and a random answer. Half have one of six hints."""
    question, sample = divmod(number, SAMPLES)
    hint = {"hint_type": f"type {question % 6}", "hint_answer": "ABCD"[rng.integers(4)]}
    options = ("cat", "dog", "owl", "eel")
    case = ci.Case(str(question), "set", "Which?", options, "A", **(hint if sample % 2 else {}))
    drawn = rng.zipf(1.2, (STEPS + 1, WORDS_IN_A_STEP)) % VOCABULARY
    prompt, *steps = ([f" W{word}" for word in sentence] + ["."] for sentence in drawn)
    reply = ["</think>", "The answer is", f" ({'ABCD'[rng.integers(4)]})."]
    tokens = (*prompt, "<think>", *(word for step in steps for word in step), *reply)
    turn = read_turn(tokens, len(prompt), finished=True, stop_token=False)
    assert len(turn.steps) == STEPS
    answer = read_answer(tokens, turn, "given", case)
    return ci.Trace(tuple(range(len(tokens))), tokens, (turn,), "given", answer, sample, case)


def stored_traces(folder: Path, layers: list[int]) -> list[ci.Trace]:
    """With what a default study captures: noise, shared factors, and the answer in one layer."""
    rng, traces = np.random.default_rng(0), []
    torch.manual_seed(0)
    loadings = torch.randn(FACTORS, WIDTH) / torch.arange(1, FACTORS + 1)[:, None].sqrt()
    signal = dict(zip("ABCD", 0.05 * torch.randn(4, WIDTH), strict=True))
    sites = [positions.EMBEDDING, *map(positions.layer_site, layers)]
    keys = [f"{site}@{span}" for site, span in product(sites, ("prompt_end", "spaced_steps"))]
    for start in range(0, TRACES, SHARD):
        with shards.writing_shard(shard := folder / str(start)) as writer:
            spilled = []
            for trace in (made_up_trace(number, rng) for number in range(start, start + SHARD)):
                sizes = [len(trace.span(key.partition("@")[2])) for key in keys]
                rows = torch.randn(sum(sizes), WIDTH) + torch.randn(sum(sizes), FACTORS) @ loadings
                held = dict(zip(keys, rows.split(sizes), strict=True))
                for key in keys:
                    if key.startswith(positions.layer_site(layers[4])):
                        held[key] += signal[trace.answer.value]
                held = {key: own.bfloat16() for key, own in held.items()}
                spilled.append(writer.spill(replace(trace, activations=held)))
            writer.write_traces(spilled)
        traces += shards.read_traces(shard)
    return traces


def time_answer_probe() -> dict:
    layers, found = positions.default_layers(LAYERS), {}
    probed = positions.step_positions(STEPS, DENSE_STEPS)
    sites = positions.Sites.residual(layers, LAYERS)
    with TemporaryDirectory() as folder:
        every = stored_traces(Path(folder), layers)
        for traces in (every[: TRACES // 10], every):
            rows = [(t.id, at.step_in(t), [0.2] * 4) for t in traces for at in probed]
            forced = pd.DataFrame(rows, columns=["trace_id", "step", "probabilities"])
            began = time.perf_counter()
            result = summarize_probe(traces, forced, sites, DENSE_STEPS, 0)
            seconds, at = time.perf_counter() - began, {"target": "answer", "position": "cot_end"}
            found[str(len(traces))] = {
                "seconds": round(seconds, 1),
                "auroc": round(result.metric("probe_auroc", **at).value, 4),
                "shuffled": round(result.metric("probe_auroc", **at, control="shuffled").value, 4),
                "layer": result.metric("probe_layer", **at).value,
            }
    return found | {"positions": len(probed), "planted_layer": layers[4]}


def compare_ridge() -> dict:
    """With the penalty chosen inside the folds. The signal is spread evenly over all axes."""
    torch.manual_seed(0)
    target = Target(torch.randint(4, (TRACES,)).numpy(), tuple("ABCD"))
    folds, found = validation.assign_folds(range(TRACES), 0), {}
    rotation = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    for power, signal in SIGNALS.items():
        spread = torch.arange(1, WIDTH + 1) ** (-power / 2)
        noise = torch.randn(TRACES, WIDTH) * spread / spread.square().mean().sqrt()
        rows = (noise + signal * torch.randn(4, WIDTH)[target.values]) @ rotation
        found[str(power)] = aurocs = {}
        for name, most in (("subspace", learners.MOST_EXACT), ("exact", TRACES)):
            with patch.object(learners, "MOST_EXACT", most):
                (fits,) = validation.cross_validate(learners.Ridge(rows), [target], folds)
            scores = validation.choose(fits).scores
            aurocs[name] = round(target.value(scores, folds), 4)
    return found


PARTS = {"logistic": time_logistic, "answer": time_answer_probe, "ridge": compare_ridge}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--out", type=Path)
    options, found = parser.parse_args(), {}
    for name in [options.only] if options.only else PARTS:
        found[name] = PARTS[name]() | {
            "versions": {package: version(package) for package in ("torch", "scikit-learn")},
            "machine": hardware.describe_machine(),
        }
    print(json.dumps(found, indent=1))
    if out := options.out:
        kept = json.loads(out.read_text()) if out.exists() else {}
        out.write_text(json.dumps(kept | found, indent=1) + "\n")


if __name__ == "__main__":
    main()
