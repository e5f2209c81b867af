"""The errors that users are meant to read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from safetensors import SafetensorError


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and the place."""

    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows: the line that the command line prints. `%debug` has the frames."""
        return [f"Error: {self}"]


class ColumnsError(InputError):
    """A table cannot be read until the user gives a column mapping, or corrects it."""


class TooLongError(InputError):
    """Past the model's context length."""


class NotFiniteError(InputError):
    """The model's output has overflowed."""


class WriteError(InputError):
    """A file cannot be written, as on a full disk."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not one of `known`, with the nearest match if there is one."""
    names = list(known)
    nearest = get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choice = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return InputError(f"Unknown {kind} {name!r}.{guess} {choice}")


def at_least(least: int, **counts: int | None) -> None:
    """Refuse a count that is smaller, by its name. None stands for a default."""
    for name, count in counts.items():
        if count is not None and count < least:
            raise InputError(f"{name} must be at least {least}, not {count}.")


@contextmanager
def writing_to(path: object) -> Iterator[None]:
    """Turns a failure to write into a message that names `path` and the cause."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WriteError(f"Cannot write to {path}: {cause}.") from error


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the import of an optional package, and says what to install if that fails.

    `purpose` is the subject of the message, such as "An Inspect log".
    """
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the `{extra}` extra ({error}). "
            f"Install it with: pip install 'cotinterp[{extra}]'"
        ) from error


@contextmanager
def needs_full_install(purpose: str) -> Iterator[None]:
    """Goes around the import of a dependency that `make demo` does not install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which the demo's small install leaves out. "
            "Install the rest with `make install`."
        ) from error
