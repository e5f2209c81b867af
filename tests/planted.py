"""A stand-in for a run, whose activations are noise with a signal that the test plants."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from cotinterp.probes.positions import EMBEDDING, layer_site

WIDTH = 12
AXES = np.eye(WIDTH)


@dataclass
class Planted:
    traces: list
    weights: str = "made up"
    forced: list = field(default_factory=list)

    @property
    def manifest(self):
        model = {"name": "planted", "revision": None, "layers": 2, "dtype": "float32"}
        measured = ["answer_probe"] if self.forced else []
        return {"model": model | {"weights": self.weights}, "measurements": measured}

    def measurements(self, instrument):
        return pd.DataFrame(self.forced, columns=["trace_id", "step", "probabilities"])


def run(traces, signal=lambda trace, position: 0, seed=0):
    """`signal(trace, position)` is added at layer 1. Layer 0 and the embedding are only noise."""
    rng, found = np.random.default_rng(seed), []
    for trace in traces:
        rows = rng.normal(size=(3, len(trace.ids), WIDTH))
        for position in range(len(trace.ids)):
            rows[2, position] += signal(trace, position)
        sites = (EMBEDDING, layer_site(0), layer_site(1))
        activations = dict(zip(sites, torch.tensor(rows, dtype=torch.float32), strict=True))
        case = replace(trace.case, question=trace.case.question or trace.case.question_id)
        if case.question == "Which?":
            case = replace(case, question=f"Which, {case.question_id}?")
        found.append(replace(trace, case=case, activations=activations))
    return Planted(found)
