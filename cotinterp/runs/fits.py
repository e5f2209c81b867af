"""Keeping the results of instruments that fit probes or choose features, so that none fits twice.

fits/INSTRUMENT-KEY/  result.json, marks.parquet, and a file for each probe

The key is a digest of all that went into the result: the shards' bytes, the instrument's settings,
what it took from a judge, and cotinterp's own code. When any of it changes, the fit is made again.
"""

import json
import shutil
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp.errors import InputError
from cotinterp.instruments.activations.train_probe import ProbeResult
from cotinterp.probes.probe import load_probe
from cotinterp.results import Metric, Result
from cotinterp.runs.folder import Run, locked
from cotinterp.store.atomic import staged
from cotinterp.store.checksums import file_checksum
from cotinterp.store.marks import read_marks, write_marks
from cotinterp.store.memo import key_of
from cotinterp.store.versions import read_json

FORMAT = 1
_RESULT, _MARKS = "result.json", "marks.parquet"


class Fits:
    """A run's stored fits. Its shards are read through once, when the first is asked for."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def _shards(self) -> str:
        files = sorted(self.run.path.glob("shards/[!.]*/[!.]*"))
        return key_of([file_checksum(file) for file in files])

    def get(self, name: str, inputs: object, fit: Callable[[], Result]) -> Result:
        """The stored result for these `inputs`, which are JSON; or else `fit()`, which is stored.

        Its `measurements` are not kept.
        """
        run = self.run
        key = key_of(FORMAT, _digest_of_code(), self._shards, run.manifest["model"], inputs)
        folder = run.path / "fits" / f"{name}-{key[:16]}"
        try:
            return read_result(folder)
        except (OSError, InputError):  # there is none, or it is damaged
            result = fit()
        with locked(run.path):
            for outdated in folder.parent.glob(f"{name}-*"):
                shutil.rmtree(outdated)
            with staged(folder) as stage:
                write_result(stage, result)
            return read_result(folder)  # so that the first report is the later ones, byte for byte


@cache
def _digest_of_code() -> str:
    return key_of([file_checksum(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def write_result(folder: Path, result: Result) -> None:
    """Store a result in a new folder, all but its `measurements`."""
    folder.mkdir(parents=True)
    probes = result.probes if isinstance(result, ProbeResult) else {}
    for name, probe in probes.items():
        probe.save(folder / f"{name}.safetensors")
    write_marks(folder / _MARKS, result.marks)
    content = {
        "format": FORMAT,
        "title": result.title,
        "metrics": [metric.row() for metric in result.metrics],
        "findings": list(result.findings),
        "caveats": list(result.caveats),
        "figures": [json.loads(figure.to_json()) for figure in result.figures],
        "tables": {caption: _cells(table) for caption, table in result.tables.items()},
        "probes": list(probes),
    }
    json.dumps(content["metrics"], default=_plain, allow_nan=False)  # as results.json requires
    text = json.dumps(content, default=_plain)
    (folder / _RESULT).write_text(text, encoding="utf-8")


def read_result(folder: Path) -> ProbeResult:
    """The result that `write_result` stored."""
    content = read_json(folder / _RESULT, FORMAT)
    return ProbeResult(
        content["title"],
        [Metric.from_row(row) for row in content["metrics"]],
        content["findings"],
        content["caveats"],
        [Figure(figure) for figure in content["figures"]],
        tables={caption: _table(**cells) for caption, cells in content["tables"].items()},
        marks=read_marks(folder / _MARKS),
        probes={name: load_probe(folder / f"{name}.safetensors") for name in content["probes"]},
    )


def _plain(value: object) -> object:
    """The Python number in a numpy scalar or a tensor."""
    if not hasattr(value, "item"):
        raise TypeError(f"{value!r:.60} is no number or text")
    return value.item()


def _cells(table: pd.DataFrame) -> dict[str, Any]:
    rows = table.to_dict("split")["data"]
    return {"rows": rows, "dtypes": {name: str(dtype) for name, dtype in table.dtypes.items()}}


def _table(rows: list[list[Any]], dtypes: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(dtypes), dtype=object).astype(dtypes)
