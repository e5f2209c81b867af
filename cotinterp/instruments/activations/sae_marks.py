"""The chosen features on the tokens of held-out traces, as marks for the viewer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cotinterp.instruments.activations.sae_contrasts import Contrast
from cotinterp.sae.choosing import Choice, Examples
from cotinterp.traces.marks import Marks

_EVERY_TOKEN = "Its activation on each token of the CoT."
_PEAK = "Only its peak in each CoT was stored; `measure_sae` gives it on every token."


def feature_marks(choice: Choice, held: Examples, contrast: Contrast) -> Iterator[Marks]:
    """`by_token`, in a table that has it, is of just these features."""
    if (chosen := choice.scorers.get("sae")) is None:
        return
    stored = held.table.get("by_token")
    whole = stored is not None and bool(stored.notna().all())
    for column, (feature, weight) in enumerate(zip(chosen.features, chosen.weights, strict=True)):
        rows = _by_token(held, column) if whole else _peaks(held, feature)
        told = (
            f"{_EVERY_TOKEN if whole else _PEAK} It was chosen, on other questions, for being "
            f"higher in {contrast.classes[weight <= 0]} traces."
        )
        yield Marks.shading(f"SAE feature {feature}", rows, told)
    first, second = contrast.classes
    labels = zip(held.traces, held.labels, [""] * len(held.traces), strict=True)
    yield Marks.flags(f"SAE class: {first}", labels, f"It is {first}, and not {second}.")


def _by_token(held: Examples, column: int) -> Iterator[tuple[Any, ...]]:
    for trace, values in zip(held.traces, held.table["by_token"], strict=True):
        cot = list(trace.span("cot"))
        yield trace, cot, np.reshape(values, (len(cot), -1))[:, column]


def _peaks(held: Examples, feature: int) -> Iterator[tuple[Any, ...]]:
    for trace, row in zip(held.traces, held.table.itertuples(), strict=True):
        yield trace, row.places[row.features == feature], row.peaks[row.features == feature]
