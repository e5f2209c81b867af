"""Route shares by a task's depth or a question's level, and by the steps of a computed hint."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from cotinterp.causal import tables
from cotinterp.causal.route_shares import shares_of
from cotinterp.causal.routes import ROUTES
from cotinterp.plots.charts import curves
from cotinterp.results import Metric, Result, Split, find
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
    metrics: list[Metric] = []
    findings, figures = [], []
    for by, rows in tables.by_set(tables.used(pairs)):
        steps = [computed_steps(name) for name in rows["hint_type"]]
        ways: list[list[tuple[str, Any] | None]] = [
            [None if count is None else ("hint_steps", count) for count in steps],
            [[*places[q].items()][-1] if q in places else None for q in tables.questions(rows)],
        ]
        for way in ways:
            levels = sorted(
                {level for level in way if level}, key=lambda level: str(level[1]).zfill(9)
            )
            if not levels or levels[0][1] == "all":
                continue
            splits = {str(value): {**by, key: value} for key, value in levels}
            for level, split in zip(levels, splits.values(), strict=True):
                own = rows[[mine == level for mine in way]]
                for variant, extra in _VARIANTS.items():
                    metrics += shares_of(own[own["variant"] == variant], split | extra, metric)
            series = {
                name: {
                    label: find(metrics, f"route_{name}", **split)
                    for label, split in splits.items()
                }
                for name in (*ROUTES, "total")
            }
            axis, name = levels[0][0].replace("_", " "), tables.set_name(by)
            findings.append(f"On {name}, by {axis}: {_listed(series['total'], series['visible'])}.")
            series["total effect (not a share)"] = series.pop("total")
            figures.append(curves(series, f"Routes by {axis}, on {name}", axis, "share", bold=3))
    return Result("", metrics, findings, [_CAVEAT] * bool(findings), figures)


def _listed(totals: Mapping[str, Metric], visible: Mapping[str, Metric]) -> str:
    clauses: Sequence[str] = [
        f"at {label} the total is {total.show()}"
        + (
            f" and the visible share {share.show()}"
            if share.value is not None
            else ", too unclear to split"
        )
        for (label, total), share in zip(totals.items(), visible.values(), strict=True)
    ]
    return "; ".join(clauses)
