"""An SAE on some traces: its fit, and the features that separate two classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cotinterp import stats
from cotinterp.engine.model import Model
from cotinterp.errors import at_least
from cotinterp.instruments.activations.sae_contrasts import Contrast, contrast_of
from cotinterp.instruments.activations.sae_marks import feature_marks
from cotinterp.instruments.activations.sae_ranking import summarize_ranking
from cotinterp.instruments.causal.route_pairs import run_pairs
from cotinterp.judges.judge import Judge
from cotinterp.probes.origin import Maker, Source, Stored, traces_and_maker
from cotinterp.probes.questions import groups_of
from cotinterp.results import Result, joined, tables
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.choosing import Choice, Examples, choose
from cotinterp.sae.encoding import SEEN, encode_traces, with_tokens
from cotinterp.sae.fit import summarize_fit
from cotinterp.sae.suitability import LEAST_FIT, check_fit
from cotinterp.sae.tokens import with_cot_rows
from cotinterp.traces.marks import Marks
from cotinterp.traces.trace import Trace

TITLE = "Sparse autoencoder features"


def measure_sae(
    sae: SAE,
    source: Source,
    contrast: str | Mapping[str, Any] | None = None,
    *,
    model: Maker | None = None,
    judge: Judge | None = None,
    top: int = 8,
    least_fit: float = LEAST_FIT,
    seed: int = 0,
) -> Result:
    """The fit beside PCA and, with a `contrast`, the `top` features that separate its classes.

    `source` is a run, or traces with their `model`, which replays them if need be. `contrast` is
    `concealed`, `bypassed`, a yes-or-no key of the traces' source, or labels by trace id. Nothing
    is scored on a question that the SAE was trained on, or that the features were chosen on.
    """
    at_least(1, top=top)
    traces, maker = traces_and_maker(source, model)
    tables.check_distinct(traces)
    sae.check(maker)
    traces = with_cot_rows(traces, maker, sae.site)
    check_fit(sae, traces, maker, least_fit)
    table = encode_traces(sae, traces, sae.trained_on)
    if contrast is None:
        return summarize(table, traces, sae.site, sae.size)
    routes = routes_of(source, traces, maker) if contrast == "bypassed" else None
    classes = contrast_of(contrast, traces, judge, routes)
    return summarize(table, traces, sae.site, sae.size, classes, top=top, seed=seed, sae=sae)


def summarize(
    table: pd.DataFrame,
    traces: Sequence[Trace],
    site: str,
    size: int,
    contrast: Contrast | None = None,
    choice: Choice | None = None,
    top: int = 8,
    seed: int = 0,
    sae: SAE | None = None,
) -> Result:
    """With no `choice` made earlier, the features are chosen on some of these questions.

    The `sae` gives their values on each token, which the table may lack.
    """
    parts, marks = [summarize_fit(table, traces, site, size)], list[Marks]()
    if contrast is not None:
        held = tables.used(table)
        if choice is None:
            held = _held_out(table, traces, contrast, seed)
            rest = Examples.of(table.drop(held.index), traces, contrast)
            choice = choose(rest, contrast.classes, size, top, seed)
        if sae is not None and choice.features:
            held = with_tokens(held, sae, traces, choice.features)
        examples = Examples.of(held, traces, contrast)
        parts.append(summarize_ranking(choice, examples, contrast, size))
        marks += feature_marks(choice, examples, contrast)
    return replace(joined(TITLE, parts), measurements=table, marks=marks)


def routes_of(source: Source, traces: Sequence[Trace], maker: Maker) -> pd.DataFrame | None:
    """Those that a run has stored, or else new ones if the model is at hand."""
    if isinstance(source, Stored) and "routes" in source.manifest["measurements"]:
        return source.measurements("routes")
    return run_pairs(maker, traces) if isinstance(maker, Model) else None


def _held_out(
    table: pd.DataFrame, traces: Sequence[Trace], contrast: Contrast, seed: int
) -> pd.DataFrame:
    """The rows of up to half of the labelled questions, all of them new to the SAE."""
    labelled = Examples.of(table, traces, contrast)
    keys = pd.Series(labelled.keys, labelled.table.index, dtype=object)
    if not contrast.strata:  # the user's own labels, which may be of contrast pairs
        groups = stats.codes_of(groups_of(labelled.traces, by_text=True))
        keys = keys.groupby(groups).transform("min")
    new = set(keys) - set(keys[labelled.table["left_out"] == SEEN])
    wanted = questions.shuffled(new, seed)[: keys.nunique() // 2]
    return labelled.table[keys.isin(wanted)]
