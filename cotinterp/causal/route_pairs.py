"""Running the eight corners of each pair."""

from collections.abc import Sequence

import pandas as pd

from cotinterp.causal.pairs import find_pairs
from cotinterp.engine.crossing import cross
from cotinterp.engine.model import Model
from cotinterp.progress import costing
from cotinterp.traces.trace import Trace, case_of

COLUMNS = (
    "dataset",
    "question_id",
    "cause",
    "hint_type",
    "sample",
    "variant",
    "left_out",
    "same_cot",
    "cot_tokens",
    "log_probs",
    "empty_cot",
)
_UNMEASURED = {"same_cot": False, "cot_tokens": 0, "log_probs": None, "empty_cot": False}


def run_pairs(
    model: Model,
    traces: Sequence[Trace],
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
) -> pd.DataFrame:
    """A row for each pair and variant, with its 16 log-probabilities or why it was left out.

    The log-probabilities are flattened from [tokens, states, prompt, answer]. The variants are
    `written`, `conclusion_removed`, and `resampled`, the null from two samples of one prompt.
    """
    rows, crossings = [], {}
    for pair in find_pairs(traces, budget, presence):
        variants = {
            "written": pair,
            "conclusion_removed": pair,
            "resampled": pair.resampled(budget),
        }
        last = pair.traces[-1]
        keys = pair.row(hint_type=case_of(last).hint_type or "", sample=last.sample)
        for variant, own in variants.items():
            if own is None:
                continue
            conclusion = variant != "conclusion_removed"
            crossing = own.crossing(model, cue, conclusion)
            row = keys | _UNMEASURED | {"variant": variant}
            if isinstance(crossing, str):
                rows.append(row | {"left_out": crossing})
            else:
                crossings[len(rows)], (first, second) = crossing, crossing.cots
                sizes = {"same_cot": first == second, "cot_tokens": len(first) + len(second)}
                rows.append(
                    row | sizes | {"left_out": "", "empty_cot": own.is_wordless(conclusion)}
                )
    cost = sum(crossing.tokens for crossing in crossings.values())
    with costing(f"Splitting the routes of {len(crossings):,} pairs and variants", cost):
        corners = list(cross(model, [[crossing] for crossing in crossings.values()]))
    for index, log_probs in zip(crossings, corners, strict=True):
        rows[index]["log_probs"] = log_probs.flatten().tolist()
    return pd.DataFrame(rows, columns=COLUMNS)
