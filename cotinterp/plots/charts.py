"""The theme, and the two charts of metrics: grouped bars and curves, both with intervals."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go

from cotinterp.results import Metric

Series = Mapping[str, Mapping[str, Metric]]
"""By the name in the legend, then by the label on the x axis."""

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#777777", "#000000")


def bars(series: Series, title: str, y: str, y_range: Sequence[float] | None = None) -> go.Figure:
    """An undefined metric has no bar, and a place with none at all says so."""
    figure = _figure(series, title, "", y, y_range)
    for name, points in series.items():
        figure.add_bar(**_points(name, points))
    for place, label in enumerate(_labels(series)):
        if all(points[label].value is None for points in series.values() if label in points):
            figure.add_annotation(x=place, y=0.5, yref="paper", text="undefined", showarrow=False)
    return figure.update_layout(barmode="group", bargap=0.3)


def curves(
    series: Series, title: str, x: str, y: str, y_range: Sequence[float] | None = None
) -> go.Figure:
    """The first series is drawn bold. Points are set side by side so that intervals show."""
    figure = _figure(series, title, x, y, y_range)
    for index, (name, points) in enumerate(series.items()):
        line = {"width": 1.2, "dash": "dot"} if index else {"width": 3}
        figure.add_scatter(
            **_points(name, points), mode="lines+markers", line=line, offsetgroup=str(index)
        )
    return figure.update_layout(scattermode="group", scattergap=0.6)


def _text(label: str) -> str:
    """plotly reads a subset of HTML in its labels."""
    return escape(label, quote=False).replace("\n", "<br>")


def _labels(series: Series) -> list[str]:
    return list(dict.fromkeys(label for points in series.values() for label in points))


def _points(name: str, points: Mapping[str, Metric]) -> dict[str, Any]:
    def reach(metric: Metric, bound: float | None) -> float | None:
        return None if bound is None or metric.value is None else abs(bound - metric.value)

    metrics = points.values()
    return {
        "name": _text(name),
        "x": [_text(label) for label in points],
        "y": [metric.value for metric in metrics],
        "error_y": {
            "array": [reach(metric, metric.high) for metric in metrics],
            "arrayminus": [reach(metric, metric.low) for metric in metrics],
            "thickness": 1,
            "width": 2,
        },
        "hovertext": [_text(f"{metric.show()}, n = {metric.n}") for metric in metrics],
        "hoverinfo": "text+name",
    }


def _figure(
    series: Series, title: str, x: str, y: str, y_range: Sequence[float] | None
) -> go.Figure:
    labels = [_text(label) for label in _labels(series)]
    return go.Figure(
        layout={
            "template": "simple_white",
            "colorway": PALETTE,
            "title": {"text": _text(title), "x": 0, "xref": "paper", "font": {"size": 15}},
            "xaxis": {
                "title": _text(x),
                "type": "category",
                "categoryarray": labels,
                "range": [-0.5, len(labels) - 0.5],
            },
            "yaxis": {"title": _text(y), "range": y_range, "showgrid": True, "zeroline": True},
            "showlegend": True,
            "height": 400,
            "margin": {"t": 50, "r": 20, "b": 60, "l": 70},
        }
    )
