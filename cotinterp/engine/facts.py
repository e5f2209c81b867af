"""A check of a study's prompts against its model."""

from collections.abc import Sequence

from cotinterp.engine.model import Model
from cotinterp.traces.case import Prompt


def check_thinks(model: Model, prompts: Sequence[Prompt]) -> None:
    """Refuse prompts if the template shuts the reasoning off after the first of them."""
    model.engine.check_thinks(prompts[0])
