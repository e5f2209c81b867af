"""How much of the variance of held-out CoT tokens an SAE explains, beside PCA.

The variance is taken about the mean of those same tokens. PCA gets as many components as the SAE
has active features, and every other question at hand to be fitted on, a fifth being left out in
turn. That may be less data than the SAE had, so PCA fitted on the scored tokens bounds it.
"""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from cotinterp import stats
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Result, find, tables
from cotinterp.sae import questions
from cotinterp.sae.encoding import matrix_of
from cotinterp.sae.tokens import Moments, cot_rows
from cotinterp.traces.trace import Trace

FOLDS = 5
BASELINES = {
    "pca": "PCA",
    "pca_in_sample": "PCA fitted on\nthe scored tokens",
    "pca_largest": "each token's largest\nprincipal components",
}
_CAVEAT = (
    "PCA fitted on the scored tokens is the best that any one subspace of that size can do. An SAE "
    "has an advantage over both, in that each token picks its own features; letting each token "
    "keep its largest principal components, out of all, shows what that is worth with no training."
)


def summarize_fit(table: pd.DataFrame, traces: Sequence[Trace], site: str, size: int) -> Result:
    """`table` is that of `encode_traces`, in the order of the traces."""
    scored, metrics = tables.used(table), tables.left_out("sae_left_out", table, {})
    told, groups = tables.told(metrics, "traces"), tables.questions(scored)
    if len(set(groups)) < stats.FEWEST_QUESTIONS:
        why = f"fewer than {stats.FEWEST_QUESTIONS} held-out questions have a CoT"
        metrics.append(Metric.of("sae_explained_variance", stats.undefined(len(scored), why), {}))
        return Result("", metrics, [f"The SAE's fit is undefined: {why}.{told}"])
    counts, tokens = matrix_of(scored, "counts", size), scored["tokens"].to_numpy()
    active = stats.bootstrap(stats.ratio_of(counts.sum(axis=1), tokens), groups)
    width = cot_rows(traces[scored.index[0]], site).shape[1]
    components = min(max(ceil((active.value or 0) - 1e-9), 1), width)
    errors = pca_errors(table, traces, site, components).assign(sae=scored["error"])
    metrics += [
        *_explained(errors, groups),
        Metric.of("sae_active_features", active, {}),
        Metric.count("sae_pca_components", components, width, {}),
        Metric.count("sae_features_used", int((counts.sum(axis=0) > 0).sum()), size, {}),
        Metric.count("sae_tokens", int(tokens.sum()), len(scored), {}),
    ]
    places: dict[str, dict[str, str]] = {"SAE": {}}
    places |= {label: {"control": name} for name, label in BASELINES.items()}
    shares = {x: find(metrics, "sae_explained_variance", **by) for x, by in places.items()}
    title = f"Variance explained on held-out questions, with {components} numbers a token"
    figure = bars({site: shares}, title, "share of the centred variance", x="reconstruction")
    return Result("", metrics, [_finding(metrics, site) + told], [_CAVEAT], [figure])


def pca_errors(
    table: pd.DataFrame, traces: Sequence[Trace], site: str, components: int
) -> pd.DataFrame:
    """For each scored trace, the summed squares about the `mean`, and those left by each PCA."""
    scored, keys = tables.used(table).index.tolist(), questions.question_keys(traces)
    order = questions.shuffled([keys[row] for row in scored], 0)
    folds = {key: place % FOLDS for place, key in enumerate(order)}
    every = Moments.of([trace for trace in traces if trace.span("cot")], site)
    held = Moments.of([traces[row] for row in scored], site)
    best, errors = held.axes(), {}
    for fold in sorted(set(folds.values())):
        rows = [row for row in scored if folds[keys[row]] == fold]
        rest = every.without(Moments.of([traces[row] for row in rows], site))
        axes = rest.axes() if rest.count else best * np.nan
        for row in rows:
            tokens = cot_rows(traces[row], site).cpu().double()
            own, squares = ((tokens - held.mean) @ best) ** 2, ((tokens - rest.mean) @ axes) ** 2
            errors[row] = {
                "mean": float(own.sum()),
                "pca": _after(squares, components),
                "pca_in_sample": _after(own, components),
                "pca_largest": _after(squares.sort(descending=True).values, components),
            }
    return pd.DataFrame.from_dict(errors, orient="index").loc[scored]


def _after(squares: Float[Tensor, "token axis"], kept: int) -> float:
    return float(squares[:, kept:].sum())


def _explained(errors: pd.DataFrame, groups: Sequence[tuple[str, str]]) -> Iterator[Metric]:
    def share(part: pd.Series) -> stats.Estimate:
        found = stats.ratio_of(part, errors["mean"])
        return stats.bootstrap(found, groups, "the activations do not vary")

    for name in ("sae", *BASELINES):
        by = {} if name == "sae" else {"control": name}
        found = share(errors["mean"] - errors[name]).within(-np.inf, 1.0)
        yield Metric.of("sae_explained_variance", found, by)
        if by:
            yield Metric.of("sae_variance_gain", share(errors[name] - errors["sae"]), by)


def _finding(metrics: Sequence[Metric], site: str) -> str:
    own, active, components, used, tokens = (
        find(metrics, f"sae_{name}")
        for name in (
            "explained_variance",
            "active_features",
            "pca_components",
            "features_used",
            "tokens",
        )
    )
    pca, in_sample, largest = (
        find(metrics, "sae_explained_variance", control=name).show(".1%") for name in BASELINES
    )
    gain = find(metrics, "sae_variance_gain", control="pca")
    return (
        f"On {tokens.value:,} CoT tokens of {own.n:,} traces of held-out questions, the SAE "
        f"explains {own.show('.1%')} of the centred variance at {site}, with "
        f"{active.value:.1f} features active a token and {used.value:,} of its {used.n:,} ever "
        f"active. PCA with {components.value} components explains {pca}, so the SAE's gain is "
        f"{gain.show('.1%')}. Fitted on the scored tokens PCA explains {in_sample}, and with each "
        f"token keeping its {components.value} largest components {largest}."
    )
