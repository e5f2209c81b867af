"""What every instrument returns: metrics, findings in sentences, figures, and marks on traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp.results.metric import Metric, find, metrics_table
from cotinterp.traces.marks import Marks


@dataclass(frozen=True, repr=False)
class Result:
    """What an instrument found: its `metrics`, and the same in sentences and figures.

    Every number in the findings and figures is one of the metrics.
    """

    title: str
    metrics: Sequence[Metric]
    findings: Sequence[str] = ()
    caveats: Sequence[str] = ()
    """What the figures cannot show."""
    figures: Sequence[Figure] = ()
    measurements: pd.DataFrame | None = field(default=None, compare=False)
    """What was measured on each trace or pair, before any averaging, if the instrument keeps it."""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict, compare=False, kw_only=True)
    """Short lists to be read, such as of traces, by their captions."""
    marks: Sequence[Marks] = field(default=(), compare=False, kw_only=True)
    """What `view` and the report draw on the traces themselves."""

    def metric(self, name: str, **by: Any) -> Metric:
        """The metric of this name and split, such as `metric("route_visible", cause="operand")`."""
        return find(self.metrics, name, **by)

    @property
    def table(self) -> pd.DataFrame:
        """The metrics as a DataFrame, with a column for each key that any is split by."""
        return metrics_table(self.metrics)

    def __repr__(self) -> str:
        return "\n- ".join([self.title, *self.findings])

    def _repr_html_(self) -> str:
        findings = "".join(f"<li>{escape(finding)}</li>" for finding in self.findings)
        caveats = "".join(f"<p><small>{escape(caveat)}</small></p>" for caveat in self.caveats)
        tables = "".join(
            f"<h4>{escape(caption)}</h4>{table.to_html(index=False, float_format='{:.3g}'.format)}"
            for caption, table in self.tables.items()
        )
        return f"<h3>{escape(self.title)}</h3><ul>{findings}</ul>{tables}{caveats}"

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        display(HTML(self._repr_html_()), *self.figures)


def joined(title: str, parts: Sequence[Result]) -> Result:
    """One result from several. A caveat that they share is given once."""
    return Result(
        title,
        [metric for part in parts for metric in part.metrics],
        [finding for part in parts for finding in part.findings],
        list(dict.fromkeys(caveat for part in parts for caveat in part.caveats)),
        [figure for part in parts for figure in part.figures],
        tables={caption: table for part in parts for caption, table in part.tables.items()},
    )
