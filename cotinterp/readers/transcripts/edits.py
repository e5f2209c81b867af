"""A trace's edits as JSON, so that a transcript is replayed on the model that wrote it."""

from base64 import b64decode, b64encode
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt
from safetensors import SafetensorError
from safetensors.torch import load, save

from cotinterp.errors import InputError
from cotinterp.traces.edits import Edit


class WrittenEdit(BaseModel):
    """An edit as a transcript holds it. One that runs code has only its name, as in a run."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["add", "ablate", "replace", "call"]
    site: str
    span: str | tuple[int, ...] = "all"
    name: str = ""
    exceptions: tuple[NonNegativeInt, ...] = ()
    values: str | None = None
    """A safetensors file that holds the tensor `values`, in base64."""


def edit_record(edit: Edit) -> dict[str, Any]:
    """Return the edit as JSON, with the fields of `WrittenEdit`."""
    record, values = edit.stored()
    if values is not None:
        record["values"] = b64encode(save({"values": values})).decode()
    return record


@lru_cache(maxsize=256)
def read_edit(written: WrittenEdit) -> Edit:
    """Make the edit. Equal records give one object, so that their traces can share a prefix."""
    if written.kind in ("add", "replace") and written.values is None:
        raise InputError(f"its edit at {written.site} has no values.")
    if (written.kind == "call") != bool(written.name):
        raise InputError(f"its edit at {written.site} needs a name if, and only if, it is a call.")
    try:
        values = None if written.values is None else load(b64decode(written.values))["values"]
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"the values of its edit at {written.site} are damaged.") from None
    return Edit(values=values, **written.model_dump(exclude={"values"}))
