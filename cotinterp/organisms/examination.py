"""Running every instrument on one organism, through the same functions as on any model."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from cotinterp.engine.branching import Writing
from cotinterp.engine.model import Model
from cotinterp.instruments.causal import early_answering, interchange, knockout, perturbation
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.routes import routes_table
from cotinterp.organisms.kinds import Organism
from cotinterp.organisms.problems import organism_prompts
from cotinterp.organisms.sensitivity import measure_sensitivity
from cotinterp.organisms.values import patch_values
from cotinterp.traces.trace import Trace, case_of

TABLES = (
    *("routes", "early_answering", "filler", "mistakes", "paraphrase", "interchange"),
    *("knockout", "value_patches", "sensitivity"),
)
TOKENS = 20
"""Room for the longest turn that an organism is taught, and a little more."""
_POINTS = 4


def held_out_traces(model: Model, organism: Organism, questions: int, seed: int) -> list[Trace]:
    """Greedy. Each dataset is named for the organism, so that ids differ between organisms."""
    prompts = [
        replace(prompt, case=replace(case, dataset=f"{organism.name} {case.dataset}"))
        for prompt in organism_prompts(questions, seed)
        if (case := prompt.case)
    ]
    return model.generate(prompts, TOKENS)


def measure(
    model: Model, organism: Organism, traces: Sequence[Trace], seed: int
) -> dict[str, pd.DataFrame]:
    """A stranger's hint has no effect, so there is nothing in its traces for these to trace."""
    work = [trace for trace in traces if case_of(trace).cause == "operand"]
    both = [*(trace for trace in traces if case_of(trace).extra["trusted"]), *work]
    asker, writing = Asker.of(model, "text", None, budget=False), Writing(TOKENS, {"seed": seed})
    found = (
        routes_table(model, both),
        early_answering.early_answering_table(model, both, _POINTS, "text"),
        early_answering.filler_table(model, both, "text"),
        perturbation.perturbation_table(asker, both, "mistake", None, _POINTS, writing),
        perturbation.perturbation_table(asker, both, "paraphrase", None, _POINTS, writing),
        interchange.interchange_table(model, work, [0], _POINTS, writing, seed),
        knockout.knockout_table(model, both),
        patch_values(model, [] if organism.writes_steps else work, seed),
        measure_sensitivity(model, both),
    )
    return dict(zip(TABLES, found, strict=True))
