"""Attention knock-out: a second reading of the routes, which mixes no runs.

Each side of a pair is run on its own tokens, with some attention cut. What is left of the
difference between the sides came along the paths that were not cut. Only the prompt from its
first differing token on is hidden: the rest knows nothing of the cause, and holds the first token,
which many heads need to rest on.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.engine.exactness import mask_obstacle
from cotinterp.engine.forward.nodes import shared_length
from cotinterp.engine.forward.scoring import Cut, score_cuts
from cotinterp.engine.interventions.edits import Knockout, Placement
from cotinterp.engine.interventions.mixed_runs import Crossing
from cotinterp.engine.model import Model
from cotinterp.instruments.causal.pairs import NO_PAIRS, Pair, find_pairs
from cotinterp.instruments.causal.route_shares import CutPairs, mean_effect, share_of_total
from cotinterp.instruments.causal.routes import check_metric
from cotinterp.plots.charts import bars
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, find, tables
from cotinterp.traces.trace import Trace

CUTS = {
    "nothing": "all routes",
    "answer_to_prompt": "visible and hidden",
    "cot_to_prompt": "visible and bypass",
    "both_to_prompt": "visible",
    "answer_to_cot": "bypass",
    "shared_prompt": "all routes (control)",
}
"""What is cut, and the routes that this leaves."""
_FED = "the prompt feeds a continuous thought to the CoT, which no mask can cut"
_CAVEATS = (
    "A model never met such masks, so a cut can lower the effect by mere damage. The control hides "
    "up to as many tokens that both prompts share, and knockout_answer_mass shows whether "
    "the model still answers. Routes that back each other up can each leave the whole effect.",
)


def measure_knockout(
    model: Model,
    traces: Sequence[Trace],
    *,
    metric: str = "probability",
    conclusion: bool = True,
    budget: bool = False,
    cue: str | None = None,
    presence: bool = False,
) -> Result:
    """The share of each pair's effect that is left when attention between its parts is cut.

    A pair costs about six CoT replays. The arguments are those of `measure_routes_by_layer`.
    """
    check_metric(metric)
    pairs = find_pairs(traces, budget, presence)
    return summarize(run(model, pairs, conclusion, cue), metric)


def run(
    model: Model, pairs: Sequence[Pair], conclusion: bool = True, cue: str | None = None
) -> pd.DataFrame:
    """Each pair's log-probabilities, flattened from [side, cut, answer]."""
    network, rows, ready = model._network, [], {}
    barred = mask_obstacle(network)
    for index, pair in enumerate(pairs):
        crossing = barred or pair.crossing(model, cue, conclusion, mixed=False)
        rows.append(pair.row(crossing if isinstance(crossing, str) else "", log_probs=None))
        if isinstance(crossing, Crossing):
            ready[index] = crossing
    runs = [run for crossing in ready.values() for side in (0, 1) for run in _runs(crossing, side)]
    for ids, (cut,), _ in runs:
        network.check_ids(ids, "A prompt with its CoT", cut.added - 1)
    cost = sum(crossing.tokens for crossing in ready.values())
    with costing(f"Knocking out attention in {len(ready):,} pairs", cost):
        scores = score_cuts(
            network, [r[0] for r in runs], [r[1] for r in runs], [r[2] for r in runs]
        )
        for index, crossing in ready.items():
            own, shared = _hidden(crossing, 0)
            rows[index]["log_probs"] = [
                float(p) for s in islice(scores, 2 * len(CUTS)) for p in s[0]
            ]
            rows[index]["control_size"] = len(shared) / max(len(own), 1)
            rows[index]["fed"] = any(network.thoughts.among(cot[:1]) for cot in crossing.cots)
    return tables.table_of(rows, "cause", "log_probs", "control_size", "fed")


def _hidden(crossing: Crossing, side: int) -> tuple[range, range]:
    """This side's own part of its prompt, and up to as many shared tokens before it."""
    first = max(shared_length(crossing.prompts[0], crossing.prompts[1]), 1)
    end = len(crossing.prompts[side])
    return range(first, end), range(max(2 * first - end, 1), first)


def _runs(crossing: Crossing, side: int) -> Iterator[tuple[list[int], list[Cut], list[Placement]]]:
    ids, (own, shared) = [*crossing.prompts[side], *crossing.cots[side]], _hidden(crossing, side)
    cot = range(own.stop, len(ids))
    from_answer, from_cot = Knockout.placed(own, "answer"), Knockout.placed(own, cot)
    cuts = {
        "nothing": [],
        "answer_to_prompt": [from_answer],
        "cot_to_prompt": [from_cot],
        "both_to_prompt": [from_answer, from_cot],
        "answer_to_cot": [Knockout.placed(cot, "answer")],
        "shared_prompt": [Knockout.placed(shared, "answer"), Knockout.placed(shared, cot)],
    }
    for name in CUTS:
        placements = [*crossing.edits(side, side), *cuts[name]]
        yield ids, [Cut(len(ids), crossing.cues[side], crossing.answers)], placements


def summarize(table: pd.DataFrame, metric: str) -> Result:
    metrics: list[Metric] = []
    findings, series = [], {}
    for by, rows in tables.by_set(table):
        counts = tables.left_out("knockout_pairs_left_out", rows, by)
        metrics += [*counts, *_metrics(rows, metric, by)]
        left = {cut: find(metrics, "knockout_share", **by, cut=cut) for cut in list(CUTS)[1:]}
        series[tables.set_name(by)] = {
            f"{cut.replace('_', ' ')}\nleaves {CUTS[cut]}": share for cut, share in left.items()
        }
        if left["both_to_prompt"].value is None:
            said = f"knock-out is {left['both_to_prompt'].show()}."
        else:
            said = (
                f"{left['both_to_prompt'].show()} of the effect is left when only the written "
                f"tokens can carry it, and {left['answer_to_cot'].show()} when the answer cannot "
                f"see the CoT. With shared text hidden, it is {left['shared_prompt'].show()}."
            )
        findings.append(f"On {tables.set_name(by)}, {said}{tables.told(counts, 'pairs')}")
    figures = [
        bars(series, "The effect left when attention is cut", "share of the uncut effect", x="cut")
    ]
    findings = findings or [NO_PAIRS]
    return Result("Attention knock-out", metrics, findings, _CAVEATS, figures * bool(series), table)


def _metrics(every: pd.DataFrame, metric: str, by: Split) -> Iterator[Metric]:
    rows = tables.used(every)
    log_probs = np.reshape(rows["log_probs"].tolist(), (len(rows), 2, len(CUTS), 2))
    values = np.exp(log_probs) if metric == "probability" else log_probs
    groups, small = tables.questions(rows), rows["control_size"].astype(float).mean() < 0.5
    effects = np.diff(np.diff(values, axis=3), axis=1)[:, 0, :, 0].T
    masses = np.exp(log_probs).sum(axis=3).mean(axis=1).T
    lost = CutPairs.among(every, metric, effects[0])
    for cut, effect, mass in zip(CUTS, effects, masses, strict=True):
        split = {**by, "cut": cut}
        total = mean_effect(effect, groups, lost)
        share = share_of_total(effect, effects[0], groups, lost)
        if cut in ("cot_to_prompt", "both_to_prompt") and "fed" in rows and rows["fed"].any():
            total = share = stats.undefined(share.n, _FED)
        yield Metric.of("knockout_total", total, split)
        if cut == "shared_prompt" and small:
            share = stats.undefined(share.n, "the prompts share under half as many tokens")
        yield Metric.of("knockout_share", share, split)
        held = stats.score(stats.mean_of(mass), groups, "no pairs")
        yield Metric.of("knockout_answer_mass", held, split)
