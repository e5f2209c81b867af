"""Parquet files and Arrow tables as rows, refused if they would expand past the size limit."""

import json
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.tables import Table, check_distinct, check_size, numbered_rows

SUFFIXES = (".parquet", ".pq")
_ROW_BYTES, _VALUE_BYTES = 256, 32  # about what Python takes for each, beside any text


def parquet_table(path: Path) -> Table:
    import pyarrow
    from pyarrow import parquet

    try:
        check_expanded_size(path)
        with parquet.ParquetFile(path) as file:
            return arrow_table(file.read())
    except pyarrow.ArrowException as error:
        raise InputError(f"this cannot be read as Parquet: {error}") from None


def arrow_table(table: Any) -> Table:
    check_size(table.num_rows * _ROW_BYTES + sum(map(_expanded_bytes, table.columns)))
    check_distinct(table.column_names)
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        column: feature["names"]
        for column, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return Table(numbered_rows(table.to_pylist(maps_as_pydicts="strict")), classes)


def check_expanded_size(path: Path) -> None:
    """Parquet stores a repeated value once, so the size that a file declares says little.

    The values are counted from the metadata. Texts are then measured a batch at a time, and
    as entries of their dictionary, so that no repeat is written out.
    """
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    size = sum(group.num_rows for group in groups) * _ROW_BYTES
    encodings: dict[str, set[str]] = {}
    for index in range(metadata.num_columns):
        column, chunks = metadata.schema.column(index), [group.column(index) for group in groups]
        size += sum(chunk.num_values for chunk in chunks) * max(_VALUE_BYTES, column.length)
        if column.physical_type == "BYTE_ARRAY":
            encodings[column.path] = {name for chunk in chunks for name in chunk.encodings}
    check_size(max(size, sum(group.total_byte_size for group in groups)))
    # Arrow cannot read the delta encodings into a dictionary.
    kept = [name for name, used in encodings.items() if not any("DELTA" in one for one in used)]
    rows = 16_384 if len(kept) == len(encodings) else 64
    with parquet.ParquetFile(path, read_dictionary=kept) as file:
        for group in range(len(groups)):
            for batch in file.iter_batches(rows, [group], use_threads=False):
                size += sum(map(_expanded_bytes, batch.columns))
                check_size(size)


def _expanded_bytes(array: Any) -> int:
    """The size of an Arrow array, with each use of a dictionary's entry written out."""
    import pyarrow
    from pyarrow import compute, types

    if isinstance(array, pyarrow.ChunkedArray):
        return sum(map(_expanded_bytes, array.chunks))
    kind = array.type
    if types.is_dictionary(kind) and not types.is_primitive(kind.value_type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths).as_py() or 0)
    if types.is_struct(kind):
        return sum(map(_expanded_bytes, array.flatten()))
    if types.is_map(kind):
        return _expanded_bytes(array.values)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _expanded_bytes(array.flatten())
    return int(array.nbytes)
