"""Mechanistic interpretability of chain of thought on open-weight models.

The names below are the whole public surface. Each is imported when first used, so that the
command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cotinterp.engine.edits import Edit as Edit

__version__ = "0.1.0"

_HOMES = {
    "Case": "traces.case",
    "Edit": "engine.edits",
    "InputError": "errors",
    "Model": "engine.model",
    "Prompt": "traces.case",
    "Trace": "traces.trace",
    "load": "engine.loading",
    "parse_answer": "traces.answers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cotinterp' has no attribute {name!r}")
    return getattr(import_module(f"cotinterp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
