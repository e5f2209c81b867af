"""The places along a CoT at which the answer is probed, and what is read there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.traces.trace import Trace, case_of

EMBEDDING = "blocks.0.hook_resid_pre"
DENSE_STEPS = 12
_DEFAULT_LAYERS = 8


@dataclass(frozen=True)
class Position:
    name: str
    step: int | None
    """How many steps come before it; None for all that the trace has."""

    def step_in(self, trace: Trace) -> int | None:
        """None if the trace has no such step."""
        count = len(trace.turns[-1].steps)
        if self.step is None:
            return count or None
        return self.step if self.step <= count else None


def positions(most_steps: int, dense_steps: int) -> list[Position]:
    """Before the CoT; after each of the first steps, then at widening gaps; and at its end."""
    found, step = [Position("before_cot", 0)], 1
    while step <= most_steps:
        found.append(Position(f"step_{step}", step))
        step += 1 if step < dense_steps else max(step // 2, 1)
    return [*found, Position("cot_end", None)]


def default_layers(n_layers: int) -> list[int]:
    """Up to eight, evenly spaced and ending at the last."""
    parts = range(1, _DEFAULT_LAYERS + 1)
    return sorted({-(-n_layers * part // _DEFAULT_LAYERS) - 1 for part in parts})


def layer_site(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def probe_captures(layers: Sequence[int]) -> list[str]:
    sites = [EMBEDDING, *map(layer_site, layers)]
    return [f"{site}@{span}" for site in sites for span in ("prompt_end", "step_ends")]


def probed(traces: Sequence[Trace]) -> list[Trace]:
    """The traces whose answer is one of a set of options."""
    return [t for t in traces if case_of(t).options and t.answer.value is not None]


def states(trace: Trace, site: str, steps: Sequence[int]) -> Float[np.ndarray, "step width"]:
    """The site's activation after each number of steps; 0 is the prompt's last token."""
    count = len(trace.turns[-1].steps)
    ends = trace.activations[f"{site}@step_ends"]
    rows = torch.cat([trace.activations[f"{site}@prompt_end"][-1:], ends[len(ends) - count :]])
    found = rows[list(steps)].float().numpy()
    if not np.isfinite(found).all():
        raise InputError(f"Trace {trace.id} has activations at {site} that are not finite.")
    return found


def read_forced(
    model: Model, traces: Sequence[Trace], dense_steps: int, cue: str | None = None
) -> pd.DataFrame:
    """Each option's probability if the answer were forced at each probed position."""
    traces = probed(traces)
    steps = [
        sorted({p.step_in(trace) or 0 for p in positions(len(trace.steps), dense_steps)})
        for trace in traces
    ]
    readouts = model.read_answers(traces, steps=steps, cue=cue)
    rows = [
        (trace.id, step, probabilities)
        for trace, readout in zip(traces, readouts, strict=True)
        for step, probabilities in zip(readout.steps, readout.probabilities.tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=("trace_id", "step", "probabilities"))
