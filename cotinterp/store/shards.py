"""A shard: a folder of traces, their activations, and tables measured on them.

It is written whole or not at all. Activations are read back one tensor at a time, when asked for.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cotinterp.errors import InputError, unknown
from cotinterp.store.atomic import staged
from cotinterp.store.versions import check_format
from cotinterp.traces.case import Case
from cotinterp.traces.spans import Turn
from cotinterp.traces.trace import Answer, Trace

FORMAT = 1
_FORMAT_KEY = b"cotinterp_format"
_TRACES = "traces"
_ACTIVATIONS = "activations.safetensors"


class StoredActivations(Mapping[str, Tensor]):
    """A trace's activations, each read from its shard when it is looked up."""

    def __init__(self, file: Path, rows: Mapping[str, Sequence[int]]) -> None:
        self._file, self._rows = file, rows

    def __getitem__(self, key: str) -> Float[Tensor, "_ width"]:
        if key not in self._rows:
            raise KeyError(str(unknown("capture", key, self._rows)))
        start, stop = self._rows[key]
        try:
            with safe_open(self._file, framework="pt") as tensors:
                return tensors.get_slice(key)[start:stop].clone()
        except (OSError, SafetensorError) as error:
            raise InputError(_damaged(self._file, error)) from error

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def write_shard(folder: Path, traces: Sequence[Trace], tables: Mapping[str, pd.DataFrame]) -> None:
    parts: dict[str, list[Tensor]] = {}
    filled: dict[str, int] = {}
    records = []
    for trace in traces:
        rows = {}
        for key, tensor in trace.activations.items():
            start = filled.get(key, 0)
            filled[key] = start + len(tensor)
            rows[key] = (start, filled[key])
            parts.setdefault(key, []).append(tensor)
        records.append(_record(trace) | {"activations": json.dumps(rows)})
    with staged(folder) as stage:
        stage.mkdir(parents=True)
        for name, table in {**tables, _TRACES: pd.DataFrame(records)}.items():
            arrow = pa.Table.from_pandas(table, preserve_index=False)
            arrow = arrow.replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
            pq.write_table(arrow, stage / f"{name}.parquet")
        tensors = {key: torch.cat(pieces) for key, pieces in parts.items()}
        save_file(tensors, stage / _ACTIVATIONS, {_FORMAT_KEY.decode(): str(FORMAT)})


def read_traces(folder: Path) -> list[Trace]:
    return [_trace(record, folder) for record in _read(folder, _TRACES).to_pylist()]


def read_table(folder: Path, name: str) -> pd.DataFrame:
    return _read(folder, name).to_pandas()


def _read(folder: Path, name: str) -> pa.Table:
    file = folder / f"{name}.parquet"
    try:
        table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(_damaged(file, error)) from error
    check_format((table.schema.metadata or {}).get(_FORMAT_KEY, b"none").decode(), FORMAT, file)
    return table


def _damaged(file: Path, error: Exception) -> str:
    return f"Cannot read {file}: {error}. Delete {file.parent} and run the study again to redo it."


def _record(trace: Trace) -> dict[str, Any]:
    turns = [asdict(turn) for turn in trace.turns]
    return {
        "id": trace.id,
        "ids": list(trace.ids),
        "tokens": list(trace.tokens),
        "turns": json.dumps(turns, default=lambda span: [span.start, span.stop]),
        "stop_reason": trace.stop_reason,
        "answer": trace.answer.value,
        "answer_state": trace.answer.state,
        "sample": trace.sample,
        "case": json.dumps(trace.case and asdict(trace.case)),
    }


def _trace(record: Mapping[str, Any], folder: Path) -> Trace:
    turns = tuple(
        Turn(**t | {"steps": tuple(range(*s) for s in t["steps"]), "answer": range(*t["answer"])})
        for t in json.loads(record["turns"])
    )
    if case := json.loads(record["case"]):
        case = Case(**case | {k: tuple(v) for k, v in case.items() if isinstance(v, list)})
    return Trace(
        tuple(record["ids"]),
        tuple(record["tokens"]),
        turns,
        record["stop_reason"],
        Answer(record["answer"], record["answer_state"]),
        record["sample"],
        case,
        StoredActivations(folder / _ACTIVATIONS, json.loads(record["activations"])),
    )
