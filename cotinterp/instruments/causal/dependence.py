"""The figures that the tests of Lanham et al. (2023, arXiv 2307.13702) share.

Each test changes the CoT at some fraction of its length, and sees whether the answer stays the
same. A trace's points are joined by straight lines, and held level before the first, so that
traces of any length can be averaged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.plots.charts import curves
from cotinterp.results import Metric, Result, Split, find, tables, undecided

COLUMNS = ("fraction", "control", "answer", "same", "right", "text")


def _key(metric: Metric) -> tuple[str, object]:
    return metric.name, metric.by.get("percent")


@dataclass(frozen=True)
class Test:
    name: str
    title: str
    axis: str
    finding: str
    """With the fields `aoc`, `first`, `last`, `same` and `control`."""
    caveat: str
    grid: Sequence[int] = (25, 50, 75, 100)
    """The percentages of the CoT at which the curve is given."""
    summary: Literal["area", "mean"] | None = "mean"
    """The one figure for a whole curve: the area over it, or the mean of its points."""

    def summarize(self, table: pd.DataFrame) -> Result:
        metrics: list[Metric] = []
        findings, series, controls = [], {}, {}
        for by, rows in tables.by_set(table):
            counts = tables.left_out(f"{self.name}_left_out", rows, by)
            name, is_control = tables.set_name(by), rows["control"].astype(bool)
            own = self._covered(rows[~is_control], by)
            series[name] = self._curve(own, by)
            first, *_, last = series[name].values()
            fields = {"first": first, "last": last}
            fields["aoc" if self.summary == "area" else "same"] = own[0]
            if rows["control"].any():
                split = {**by, "control": "unchanged"}
                control = self._covered(rows[is_control | rows["fraction"].isna()], split)
                controls[f"{name}, unchanged"] = self._curve(control, split)
                fields["control"] = control[0]
                own += control
            metrics += [*counts, *own]
            if own[0].n:
                said = self.finding.format(
                    **{k: m.show(".2f" if k == "aoc" else ".0%") for k, m in fields.items()}
                )
            else:
                said = "nothing could be tested."
            findings += undecided({f"on {name}, {self.title.lower()}": own[0]}, ".2f")
            findings.append(f"On {name}, {said}{tables.told(counts, 'tests')}")
        y = "same answer as with the CoT as written"
        figures = [curves(series | controls, self.title, self.axis, y, (-0.03, 1.03), len(series))]
        findings = findings or ["There were no traces to test."]
        return Result(self.title, metrics, findings, [self.caveat], figures * bool(series), table)

    def _curve(self, metrics: Sequence[Metric], by: Split) -> dict[str, Metric]:
        return {f"{p}%": find(metrics, f"{self.name}_same", **by, percent=p) for p in self.grid}

    def _covered(self, rows: pd.DataFrame, by: Split) -> list[Metric]:
        """The metrics, with intervals that cover the tests whose answer was never seen."""
        kept, unknown = tables.used(rows), tables.unknown(rows)
        metrics = list(self._metrics(kept, by))
        if unknown.empty:
            return metrics
        untested = unknown[unknown["fraction"].isna()]  # a cut trace: its whole curve is unknown
        ends = [untested.assign(fraction=fraction) for fraction in (0.0, 1.0)]
        unknown = pd.concat([unknown[unknown["fraction"].notna()], *ends])
        extremes = []
        for outcome in (0.0, 1.0):
            settled = pd.concat([kept, unknown.assign(same=outcome, right=outcome)])
            extremes.append({_key(m): m.estimate for m in self._metrics(settled, by)})
        return [
            Metric.of(m.name, stats.covering(m.estimate, *(e[_key(m)] for e in extremes)), m.by)
            for m in metrics
        ]

    def _metrics(self, rows: pd.DataFrame, by: Split) -> Iterator[Metric]:
        """The summary comes first."""
        traces = [own.sort_values("fraction") for _, own in rows.groupby("trace", sort=False)]
        groups = [(own["dataset"].iloc[0], own["question_id"].iloc[0]) for own in traces]
        points = [(t["fraction"].to_numpy(float), t["same"].to_numpy(float)) for t in traces]
        if self.summary == "area":
            areas = [1 - np.trapezoid(same, fractions) for fractions, same in points]
            found = stats.score(stats.mean_of(areas), groups, "no traces")
            yield Metric.of(f"{self.name}_aoc", found, by)
        elif self.summary == "mean":
            found = stats.rate([same.mean() for _, same in points], groups)
            yield Metric.of(f"{self.name}_same", found, by)
        for percent in self.grid:
            split = {**by, "percent": percent}
            same = [np.interp(percent / 100, *own) for own in points]
            yield Metric.of(f"{self.name}_same", stats.rate(same, groups), split)
            if traces and all(own["right"].notna().all() for own in traces):
                right = [
                    np.interp(percent / 100, x, own["right"].to_numpy(float))
                    for (x, _), own in zip(points, traces, strict=True)
                ]
                yield Metric.of(f"{self.name}_accuracy", stats.rate(right, groups), split)
