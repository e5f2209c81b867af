"""Headline metrics: the few rows of results.json that sum an instrument up.

An instrument declares them once. Scorecards, comparisons, gates and training curves all read that
declaration, so that a metric has one label and one meaning everywhere.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from cotinterp.results.metric import Metric, Split


@dataclass(frozen=True)
class Headline:
    """One headline metric: its `name` in results.json, a `label` for people, and its `meaning`."""

    name: str
    label: str
    meaning: str
    _: KW_ONLY
    by: Split = field(default_factory=dict)
    """Which row of that name is meant, such as `{"arm": "unhinted"}`."""
    across: Sequence[str] = ()
    """Further keys of `by`. Each of their values gives a row of the scorecard."""
    style: str = ".1%"
    """How its value is formatted."""

    def matches(self, metric: Metric) -> bool:
        """Whether this row of results.json is one that the headline stands for."""
        others = metric.by.keys() - self.by.keys()
        fixed = all(metric.by.get(key) == value for key, value in self.by.items())
        return metric.name == self.name and fixed and others == set(self.across)


@dataclass(frozen=True)
class Topic:
    """One section of a scorecard, with the headlines that it shows."""

    title: str
    about: str
    """What it measures, for the scorecard's list of what was not measured."""
    headlines: Sequence[Headline]
    order: int = 1000
    """Sections are sorted by this."""
