"""Time a sweep of logistic probes against a plain scikit-learn loop, for docs/performance.md.

python experiments/probe_benchmark.py [--out experiments/results/probe_benchmark.json]

The activations are SmolLM2-360M's: 32 layers of 2,000 tokens by 960. The label is whether the next
token is a short word. Both sides fit the same five folds, with the same scaling and penalty, and
take turns layer by layer.
"""

import argparse
import json
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import cotinterp as ci
from cotinterp.probes import validation
from cotinterp.probes.place import Fitting
from cotinterp.probes.target import Target

import hardware

EXAMPLES = 2000
PENALTY = 0.001
"""About scikit-learn's default, C = 1, at this width."""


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
    return validation.choose(fits[0], folds)[0].scores[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path)
    out, (layers, target, folds) = parser.parse_args().out, examples()
    seconds, aurocs = defaultdict(float), defaultdict(list)
    for rows in layers:
        for method in (plain_loop, loop_on_one_thread, same_job, whole_sweep):
            began, scores = time.perf_counter(), method(rows, target, folds)
            seconds[method.__name__] += time.perf_counter() - began
            own = (folds == fold for fold in range(validation.FOLDS))
            each = [roc_auc_score(target.values[o] == 0, scores[o]) for o in own]
            aurocs[method.__name__].append(float(np.mean(each)))
    found = {
        name: {
            "seconds": round(seconds[name], 1),
            "mean_auroc": round(float(np.mean(own)), 4),
            "largest_gap": round(float(np.abs(np.subtract(own, aurocs["plain_loop"])).max()), 4),
        }
        for name, own in aurocs.items()
    }
    found["versions"] = {name: version(name) for name in ("torch", "scikit-learn")}
    found["machine"] = hardware.describe_machine()
    print(text := json.dumps(found, indent=1))
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    main()
