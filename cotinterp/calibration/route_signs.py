"""One cause's route shares with and without the CoT's conclusion, and which of them to compare.

A stated conclusion lets the visible route win by copying, so the shares without it are the better
evidence, if there is still an effect to split. Where the last step is real work, as in the
organisms that use their steps, the effect goes with it, and only the CoT as written says anything.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from cotinterp.instruments.causal.routes import (
    LEAST_MASS,
    ROUTES,
    answer_mass,
    count_empty_cots,
    empty_cot_note,
    share_metrics,
)
from cotinterp.results import Metric, find, tables


@dataclass(frozen=True)
class Routes:
    written: Sequence[Metric] = ()
    """Empty where a study's own report would not place the effect."""
    removed: Sequence[Metric] = ()
    """Empty also where no CoT has a conclusion."""
    outlasts: bool = False
    """Whether half of the effect or more is left without the conclusion, and can be split."""
    empty: Metric | None = None
    """The pairs with empty CoTs among those behind the compared shares."""

    @staticmethod
    def of(table: pd.DataFrame | None, cause: str) -> "Routes":
        if table is None:
            return Routes()
        rows = table[table["cause"] == cause]
        every = [rows[rows["variant"] == own] for own in ("written", "conclusion_removed")]
        whole, cut = map(tables.used, every)
        written = list(share_metrics(every[0], {}, "probability"))
        if not _answered(whole) or _total(written) <= 0:
            return Routes()
        if cut["cot_tokens"].sum() == whole["cot_tokens"].sum():
            return Routes(written, empty=count_empty_cots(whole, {}))
        removed = list(share_metrics(every[1], {}, "probability"))
        split = _answered(cut) and find(removed, "route_visible").value is not None
        outlasts = split and _total(removed) >= _total(written) / 2
        empty = (
            count_empty_cots(cut, {"conclusion": "removed"})
            if outlasts
            else count_empty_cots(whole, {})
        )
        return Routes(written, removed, outlasts, empty)

    @property
    def compared(self) -> Sequence[Metric]:
        return self.removed if self.outlasts else self.written

    def told(self, about: str) -> str:
        """Which shares were compared, and why."""
        empty = empty_cot_note(self.empty)
        if self.outlasts:
            return f"The {about}'s shares are with the CoT's conclusion removed.{empty}"
        why = (
            "too little of the effect is clearly left without it"
            if self.removed
            else "none was found to remove"
        )
        copied = f"The {about}'s shares are as written, where a conclusion may be copied: {why}."
        return copied + empty


def side_by_side(routes: Mapping[str, Routes]) -> tuple[list[Metric], pd.DataFrame]:
    """The `guide_route` metrics, and their table. `routes` are by what they are about."""
    metrics: list[Metric] = []
    rows = []
    for about, own in routes.items():
        for conclusion, shares in (("kept", own.written), ("removed", own.removed)):
            if shares:
                by = {"about": about, "conclusion": conclusion}
                found = {part: find(shares, f"route_{part}") for part in ("total", *ROUTES)}
                metrics += [
                    replace(metric, name="guide_route", by={**by, "route": part})
                    for part, metric in found.items()
                ]
                cells = {part: metric.show() for part, metric in found.items()}
                rows.append(by | cells | {"compared": "yes" if shares is own.compared else "no"})
    return metrics, pd.DataFrame(rows)


def _answered(rows: pd.DataFrame) -> bool:
    return (answer_mass(rows).value or 0) >= LEAST_MASS


def _total(metrics: Sequence[Metric]) -> float:
    return find(metrics, "route_total").value or 0
