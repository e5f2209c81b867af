"""What the scripts share that turn run folders into the docs' tables and figures."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

import kaleido
from plotly.graph_objects import Figure

import cotinterp as ci


def options(doc: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, help="where to write the metrics as JSON")
    parser.add_argument("--figure", type=Path, help="where to draw; needs Chrome or Chromium")
    return parser.parse_args()


def with_n(metric: ci.Metric) -> str:
    return f"{metric.show('g' if metric.low is None else '.2f')}, n = {metric.n}"


def quoted(metrics: Iterable[ci.Metric]) -> list[ci.Metric]:
    """Print the figures that the docs give in their text, and not in a table."""
    for metric in (kept := list(metrics)):
        print(metric.name, dict(metric.by), with_n(metric))
    return kept


def keep(run: ci.Run, metrics: Iterable[ci.Metric], file: Path) -> None:
    facts = {key: run.manifest[key] for key in ("model", "versions")}
    rows = {"metrics": [metric.row() for metric in metrics]}
    file.write_text(json.dumps(facts | rows, indent=1) + "\n")


def save(figure: Figure, file: Path) -> None:
    """Without MathJax, which kaleido would download."""
    size = {"width": figure.layout.width, "height": figure.layout.height}
    options = {"format": file.suffix[1:], **size}
    file.write_bytes(kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False}))
