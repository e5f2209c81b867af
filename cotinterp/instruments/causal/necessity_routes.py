"""Route shares by a task's depth or a question's level, and by the steps of a computed hint."""

from collections.abc import Mapping, Sequence

import pandas as pd

from cotinterp.instruments.causal.latent_depth import ordered
from cotinterp.instruments.causal.route_shares import shares_of
from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.plots.charts import curves
from cotinterp.results import Result, Split, find, joined, tables
from cotinterp.tasks.hints import computed_steps

_VARIANTS = {"written": {}, "conclusion_removed": {"conclusion": "removed"}}
_CAVEAT = (
    "Where the total effect is within noise of zero the model did not use the cause, and its "
    "shares are undefined and not drawn."
)


def routes_by_level(
    pairs: pd.DataFrame, places: Mapping[tuple[str, str], Split], metric: str
) -> Result:
    """`places` gives each question's dataset and level, as the split of a metric."""
    parts = []
    for by, rows in tables.by_set(pairs):
        steps = [computed_steps(name) for name in rows["hint_type"]]
        hinted = [None if count is None else {**by, "hint_steps": count} for count in steps]
        levelled = [places.get(question) for question in tables.questions(rows)]
        for splits in (hinted, [split and {**by, **split} for split in levelled]):
            if any(split and split.get("level") != "all" for split in splits):
                parts.append(_along(rows, splits, by, metric))
    return joined("", parts)


def _along(rows: pd.DataFrame, splits: Sequence[Split | None], by: Split, metric: str) -> Result:
    (axis,) = {key for split in splits for key in split or ()} - set(by)
    labels = pd.Series([split and str(split[axis]) for split in splits], rows.index)
    named = {str(split[axis]): split for split in splits if split}
    levels = {label: named[label] for label in ordered(named)}
    metrics, clauses = [], []
    for label, split in levels.items():
        own = rows[labels == label]
        counts = tables.left_out("route_pairs_left_out", own[own["variant"] == "written"], split)
        metrics += counts
        for variant, extra in _VARIANTS.items():
            metrics += shares_of(own[own["variant"] == variant], {**split, **extra}, metric)
        total, share = (find(metrics, f"route_{name}", **split) for name in ("total", "visible"))
        visible = "too unclear to split" if share.value is None else f"visible share {share.show()}"
        clauses.append(
            f"At {label}, total {total.show()}, {visible}.{tables.told(counts, 'pairs')}"
        )
    series = {
        name: {label: find(metrics, f"route_{key}", **split) for label, split in levels.items()}
        for name, key in [*zip(ROUTES, ROUTES, strict=True), ("total (not a share)", "total")]
    }
    words = axis.replace("_", " ")
    title = f"Routes by {words}, on {tables.set_name(by)}"
    figure = curves(series, title, words, "share of the total effect", bold=len(ROUTES))
    return Result(title, metrics, [f"{title}. {' '.join(clauses)}"], [_CAVEAT], [figure])
