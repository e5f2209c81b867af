"""Values that are never written: patching in another problem's, at its own position."""

import random
from collections.abc import Sequence

import pandas as pd

from cotinterp.engine.model import Model
from cotinterp.instruments.causal.answering import candidates
from cotinterp.results import tables
from cotinterp.tasks.generated import Problem
from cotinterp.tasks.known import problem_of
from cotinterp.tasks.modular import DEPTH
from cotinterp.traces.edits import Edit
from cotinterp.traces.trace import Trace

_INPUTS = "blocks.*.hook_resid_pre"


def worked_problems(traces: Sequence[Trace]) -> list[tuple[Trace, Problem]]:
    """The traces that have one position for each step, with their problems."""
    whole = [trace for trace in traces if len(trace.span("cot")) == DEPTH]
    return [(trace, problem) for trace in whole if (problem := problem_of(trace.case))]


def patch_values(model: Model, traces: Sequence[Trace], seed: int) -> pd.DataFrame:
    """For each step but the last: the answer with a donor's value there, and with its own.

    The predicted answer is neither the trace's own, nor the donor's value, nor the donor's answer.
    """
    worked = worked_problems(model.replay(traces, _INPUTS))
    rng, rows, patched, edits = random.Random(seed), [], [], []
    for trace, problem in worked:
        for step in range(DEPTH - 1):
            suited = [pair for pair in worked if _tells(problem, pair[1], step)]
            for donor, other in rng.sample(suited, min(len(suited), 1)):
                predicted = str(problem.ending(step, other.values[step + 1]))
                for source in (donor, trace):
                    own = {"step": step + 1, "control": source is trace, "predicted": predicted}
                    rows.append(tables.row_of(trace, "", donor=donor.id, **own))
                    patched.append(trace)
                    edits.append(_patch(model, trace, source, step))
    readouts = model.read_answers(patched, candidates(patched[0]), edits=edits) if patched else []
    table = tables.table_of(rows, "donor", "step", "control", "predicted")
    return table.assign(answer=[readout.best[0] for readout in readouts])


def _tells(base: Problem, donor: Problem, step: int) -> bool:
    value = donor.values[step + 1]
    return base.ending(step, value) not in (base.values[-1], value, donor.values[-1])


def _patch(model: Model, trace: Trace, source: Trace, step: int) -> list[Edit]:
    """A thought is the first layer's input. A token holds its value higher up, so all are taken."""
    position, taken = (list(own.span("cot"))[step] for own in (trace, source))
    layers = 1 if position in model.thought_positions(trace) else model.n_layers
    sites = [_INPUTS.replace("*", str(layer)) for layer in range(layers)]
    return [Edit.replace(site, source.activations[site][taken], position) for site in sites]
