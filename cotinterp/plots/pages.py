"""What the viewer's page and the report share: templates that escape, and JSON that stays text."""

import json
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render(template: str, room: str = "plots", **values: Any) -> str:
    """Fill a template, with its values escaped.

    The template may be of another room, and extend or include those of this one.
    """
    return _templates(room).get_template(template).render(**values)


@cache
def _templates(room: str) -> Environment:
    loaders = [PackageLoader(f"cotinterp.{name}", "") for name in (room, "plots")]
    return Environment(loader=ChoiceLoader(loaders), autoescape=True, undefined=StrictUndefined)


def as_json(content: Any) -> str:
    """JSON in ASCII and with no `<`, so that nothing in it can end the element that holds it."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return Markup(text.replace("<", "\\u003c"))
