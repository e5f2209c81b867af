"""Small SAEs, and runs whose activations the tests write."""

from dataclasses import dataclass, field, replace

import torch

import cotinterp as ci
from cotinterp.sae.loading import sae_lens

import made
import tiny

SITE = "blocks.1.hook_resid_post"
MODEL = {"name": "lab/m", "revision": None, "weights": "0", "layers": 4, "dtype": "float32"}


@dataclass
class Folder:
    traces: list
    manifest: dict = field(default_factory=lambda: {"model": MODEL, "measurements": []})

    def measurements(self, instrument):
        raise KeyError(instrument)


def module(kind="Standard", width=tiny.WIDTH, size=64, metadata=None, **options):
    """A sae-lens module with random weights, which reconstructs badly."""
    package = sae_lens()
    recorded = package.saes.sae.SAEMetadata(**{"hook_name": SITE} | (metadata or {}))
    config = getattr(package, f"{kind}SAEConfig")(
        d_in=width, d_sae=size, metadata=recorded, **options
    )
    torch.manual_seed(0)
    lens = getattr(package, f"{kind}SAE")(config)
    for weight in lens.parameters():
        weight.data = 0.2 * torch.randn_like(weight)
    return lens


def axes(width=tiny.WIDTH, **metadata):
    """A module that is exact: feature i is coordinate i where positive, and width + i where not."""
    lens = module(width=width, size=2 * width, metadata=metadata)
    lens.W_dec.data = torch.cat([torch.eye(width), -torch.eye(width)])
    lens.W_enc.data = lens.W_dec.data.T.contiguous()
    lens.b_enc.data, lens.b_dec.data = torch.zeros(2 * width), torch.zeros(width)
    return lens


def holding(trace, rows, site=SITE):
    return replace(trace, activations={**trace.activations, f"{site}@cot": rows})


def trace(question, rows, sample=0, words=None, **case):
    """With a CoT of one word for each row."""
    asked = ci.Case(str(question), "set", f"Question {question}?", ("x", "y"), "A", **case)
    cot = " ".join(words or ["so"] * len(rows))
    return holding(made.trace(asked, f"{cot}. The answer is (A).", sample=sample), rows)


def sparse_run(questions, tokens=20, width=16, atoms=24, active=2, offset=5.0):
    """Each token is the sum of a few of some fixed directions, far from the origin."""
    torch.manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(atoms, width), dim=1)
    which = torch.rand(questions, tokens, atoms).topk(active).indices
    rows = (directions[which] * (10 + 10 * torch.rand(*which.shape, 1))).sum(dim=2) + offset
    return Folder([trace(n, cot) for n, cot in enumerate(rows)]), directions
