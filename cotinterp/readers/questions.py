"""Questions from a file, a Hugging Face dataset or the built-in set. See docs/questions.md.

    source -> rows (tables, sheets, hub) -> layout (columns) -> questions (forms, options, keys)

Those modules name the place and the cause of a fault, and this one adds the source's name.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from cotinterp.errors import InputError
from cotinterp.readers import parquet
from cotinterp.readers.columns import Columns, checked_columns, is_header
from cotinterp.readers.forms import table_questions
from cotinterp.readers.hub import dataset_table
from cotinterp.readers.sheets import is_workbook, question_table
from cotinterp.readers.tables import (
    JSON_SUFFIXES,
    Table,
    json_table,
    placed,
    read_text,
    refuse_option,
)
from cotinterp.tasks.question import Question, knowledge_questions


def read_questions(
    source: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> list[Question]:
    """Every question in `source`, in its own order, or an `InputError` that says why not.

    `source` is a CSV, TSV, Excel, JSON, JSON Lines or Parquet file, a dataset's folder or hub id,
    or "knowledge". `columns` says where a field is when its name is unusual: `id`, `question`,
    `options`, `distractors`, and either `answer` or one of `answer_letter`, `answer_text`,
    `answer_index` (from 0) and `answer_number` (from 1). Dots reach into nested values.
    """
    with placed(source):
        return _read(source, checked_columns(columns or {}), split, subset)


def _read(
    source: str | os.PathLike[str], columns: Columns, split: str | None, subset: str | None
) -> list[Question]:
    if source == "knowledge":
        for name, value in (("columns", columns), ("split", split), ("subset", subset)):
            refuse_option(name, value)
        return knowledge_questions()
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if not os.fspath(source) or not (path.exists() or _is_dataset_id(source)):
        raise InputError("no such file. (A dataset id looks like owner/name.)")
    if path.exists() and not path.is_dir():
        refuse_option("subset", subset)
        return table_questions(_file_table(path, columns, split), columns, path.stem)
    name = path.resolve().name if path.exists() else str(source)
    table = dataset_table(path.as_posix(), split, subset)
    # Subsets number their questions alike, and arms are paired by dataset and id.
    return table_questions(table, columns, f"{name}/{subset}" if subset else name)


def _is_dataset_id(source: str | os.PathLike[str]) -> bool:
    """Whether this is owner/name, and not a mistyped path: no extension, and no such folder."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return False
    return not Path(source).suffix[1:].isalpha() and not Path(source).parent.exists()


def _file_table(path: Path, columns: Columns, split: str | None) -> Table:
    suffix = path.suffix.lower()
    if suffix in parquet.SUFFIXES:
        refuse_option("split", split)
        return parquet.parquet_table(path)
    has_names = partial(is_header, columns)
    if is_workbook(path):
        return question_table(path, has_names, str(path), split)
    text = read_text(path)
    if suffix in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_table(text, has_names, split)
    return question_table(text, has_names, str(path), split)
