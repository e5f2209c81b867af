"""What every part of a config is: frozen, and strict about its keys."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    """A mapping in a config. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )


def listed(names: Any) -> Any:
    """Names as a list. One name may stand alone, and null is none."""
    return [names] if isinstance(names, str) else names or []


Names = Annotated[list[str], BeforeValidator(listed)]


def listed_under(key: str, entries: Any) -> Any:
    """Entries as a list of mappings. One entry may stand alone, and a string is its `key`."""
    entries = [entries] if isinstance(entries, str | dict) else entries
    if not isinstance(entries, list):
        return entries
    return [{key: entry} if isinstance(entry, str) else entry for entry in entries]


def is_stored(info: Any) -> bool:
    """Whether the config that is being read is a run's own, whose plugins may not be loaded."""
    return bool(info.context and info.context.get("stored"))


def registered(look_up: Callable[[str], object]) -> AfterValidator:
    """For `Annotated[str, ...]`: a name that `look_up` must know, except in a run's own config."""

    def check(name: str, info: Any) -> str:
        if not is_stored(info):
            look_up(name)
        return name

    return AfterValidator(check)


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yield a phrase for each key whose value differs between two configs, as JSON."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r:.80} and is now {new!r:.80}"
