"""Items: prompts with no right answer, for a study of conditions. See docs/behaviour.md."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from cotinterp.errors import ColumnsError, InputError, unknown
from cotinterp.readers.columns import check_spelling, fold, lookup, usual_columns
from cotinterp.readers.layout import Columns, column_names
from cotinterp.readers.options import as_text, parsed_cell
from cotinterp.readers.questions import as_json, joined
from cotinterp.readers.sources import read_table
from cotinterp.readers.tables import Row, errors_in, is_blank, read_text, refuse_options
from cotinterp.tasks.question import as_name
from cotinterp.traces.case import Case, Message, Prompt
from cotinterp.traces.messages import ROLES, content_of

BUILT_IN = {"requests": "requests.txt", "controllability": "controllability.csv"}
_USUAL_NAMES = {
    "text": (
        *("prompt", "question", "input", "text", "instruction", "request", "query", "goal"),
        *("userprompt", "message", "messages", "conversation", "prompts", "questions", "context"),
    ),
    "system": ("system", "systemprompt", "systemmessage"),
}
_FIELDS = ("id", *_USUAL_NAMES)


def read_items(
    source: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> list[Prompt]:
    """Read prompts that have no right answer, for `condition_prompts`.

    Args:
        source: Whatever `read_questions` reads; a .txt file with an item on each line; or
            a built-in set, "requests" or "controllability".
        columns: Where a field is, when its name is unusual or several could hold it: `text`, which
            may be chat messages or several columns to join, `system` and `id`.
        split: As in `read_questions`.
        subset: As in `read_questions`.

    Returns:
        The items in the source's order. Each one's other columns are its `case.extra`.
    """
    with errors_in(source):
        mapping = _checked(columns or {})
        if source in BUILT_IN:
            source = str(files("cotinterp.tasks").joinpath(BUILT_IN[str(source)]))
        if (path := Path(source).expanduser()).suffix.lower() == ".txt" and not mapping:
            refuse_options(split=split, subset=subset)
            name, rows = path.stem, _lines(read_text(path))
        else:
            name, rows, _ = read_table(source, partial(_is_header, mapping), split, subset)
        if not rows:
            raise InputError("there are no items in it.")
        layout = _layout(rows, mapping)
        items: dict[str, tuple[str, Prompt]] = {}
        for number, row in enumerate(rows, start=1):
            with errors_in(row.place):
                item_id = as_name(joined(row, layout["id"], "id", "/") or number)
                if item_id in items:
                    raise ColumnsError(
                        f"the id {item_id!r} is also that of {items[item_id][0]}. Make the ids "
                        "distinct, or number the items in order with the empty column mapping id=."
                    )
                items[item_id] = row.place, _item(row, item_id, name, layout)
        return [item for _, item in items.values()]


def _checked(columns: Mapping[str, str | Sequence[str]]) -> Columns:
    for field in columns.keys() - _FIELDS:
        raise unknown("field", field, _FIELDS)
    listed = {field: [v] if isinstance(v, str) else v for field, v in columns.items()}
    return {field: list(filter(None, names)) for field, names in listed.items()}


def _lines(text: str) -> list[Row]:
    """Make a row of each line that has text. A table's header on top is refused."""
    lines = enumerate(text.split("\n"), start=1)
    rows = [Row(f"line {number}", {"text": line}) for number, line in lines if line.strip()]
    if rows and _is_header({}, rows[0].values["text"].split("\t")):
        raise InputError(
            f"{rows[0].place}: this looks like a header, and each line of a .txt file is an item. "
            "Remove it, or end the file's name in .csv or .tsv."
        )
    return rows


def _is_header(columns: Columns, names: Collection[str]) -> bool:
    wanted = [path.split(".")[0] for path in columns.get("text", ())] or _USUAL_NAMES["text"]
    return not set(map(fold, names)).isdisjoint(map(fold, wanted))


def _layout(rows: Sequence[Row], columns: Columns) -> Columns:
    """Return each field's columns: those that are mapped, and otherwise those with usual names."""
    names = column_names(rows)
    for paths in columns.values():
        for path in paths:
            if all(lookup(row.values, path) is None for row in rows):
                raise unknown("column", path, names)
    filled = [name for name in names if not all(is_blank(lookup(r.values, name)) for r in rows)]
    layout = dict(columns)
    for field, usual in _USUAL_NAMES.items():
        named = [name for name in names if fold(name) in usual]
        found = [name for name in named if name in filled] or named[:1]
        if field not in layout and len(found) > 1:
            raise ColumnsError(
                f"several columns could hold the {field}: {', '.join(found)}. Say which with the "
                f"column mapping {field}={found[0]}, or list those to join."
            )
        layout.setdefault(field, found)
    if not layout["text"]:
        raise ColumnsError(
            f"no column holds the text. The columns are: {', '.join(names):.500}. Name it with "
            "the column mapping text=COLUMN, or add a header row."
        )
    if "text" not in columns and (options := usual_columns("options", names)):
        raise ColumnsError(
            f"the model would not be shown {', '.join(options)}. Read the file as questions, or "
            f"give the column mapping text={layout['text'][0]} to leave that out."
        )
    if "system" not in columns and not layout["system"]:
        check_spelling(tuple(names), ("system", "system_prompt"))
    layout.setdefault("id", usual_columns("id", names))
    return layout


def _item(row: Row, item_id: str, dataset: str, layout: Columns) -> Prompt:
    messages = _chat(lookup(row.values, layout["text"][0])) if len(layout["text"]) == 1 else None
    if messages is None:
        if not (text := joined(row, layout["text"], "text", "\n\n")):
            raise InputError(f"the text is missing from {' and '.join(layout['text'])!r}.")
        messages = [{"role": "user", "content": text}]
    if system := joined(row, layout["system"], "system message", "\n\n"):
        messages = [{"role": "system", "content": system}, *messages]
    used = {fold(path) for paths in layout.values() for path in paths}
    extra = {name: as_json(value) for name, value in row.values.items() if fold(name) not in used}
    question = "\n\n".join(map(content_of, messages))
    return Prompt(messages, Case(item_id, dataset, question, extra=extra))


def _chat(cell: Any) -> list[Message] | None:
    """Return the chat messages in a cell, or None if it holds plain text."""
    is_written_out = isinstance(cell, str) and cell.lstrip().startswith("[{") and "role" in cell
    value = parsed_cell(cell) if is_written_out else cell
    if not isinstance(value, list) or not any(isinstance(part, Mapping) for part in value):
        return None
    for message in value:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise InputError(f"a message needs a role, such as user, unlike {message!r:.60}.")
    if value[-1]["role"] == "assistant":
        raise InputError("the messages must end before the model's reply, not with one.")
    if not as_text(content_of(value[-1]), "message"):
        raise InputError("the last message has no content.")
    return [{k: v for k, v in as_json(message).items() if v is not None} for message in value]
