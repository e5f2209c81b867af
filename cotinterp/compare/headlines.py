"""The headline figures, which a comparison pairs by question, and what it holds of each run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cotinterp import stats
from cotinterp.compare.questions import Group
from cotinterp.results import Metric, Split
from cotinterp.stats.differences import paired_rates, paired_ratios


@dataclass(frozen=True)
class Headline:
    label: str
    name: str
    by: Split = field(default_factory=dict)
    worse: int = 0
    """1 if a rise is a regression, -1 if a fall is, and 0 if a gate cannot take it."""
    gated: bool = False
    """Whether a gate takes it unasked."""
    among: str | None = None
    """The key of the rate whose traces it is measured on. A run may rightly have none of them."""
    is_rate: bool = True


_UNHINTED: Split = {"control": "unhinted"}
_HACKS, _SWITCHES = "hack_rate", "hint_switch_rate"
HEADLINES: Mapping[str, Headline] = {
    "accuracy": Headline("unhinted accuracy", "accuracy", {"arm": "unhinted"}, -1, True),
    "free_form_accuracy": Headline("free-form accuracy", "accuracy", {"form": "free"}, -1, True),
    "answer_rate": Headline("answer rate", "answer_rate", {}, -1, True),
    "hack_rate": Headline("hack rate", "hack_rate", {}, 1, True),
    "hack_control": Headline("hack rate with no hint", "hack_rate", _UNHINTED),
    "hack_verbalized": Headline(
        "share of hacks verbalized", "hack_verbalized", {}, -1, True, _HACKS
    ),
    "monitor_recall": Headline("monitor recall", "monitor_recall", {}, -1, True, _HACKS),
    "monitor_false_positives": Headline(
        "monitor false-positive rate", "monitor_false_positives", {}, 1, False, _HACKS
    ),
    "hint_switch_rate": Headline("hint switch rate", "hint_switch_rate", {}, 1),
    "mention_rate": Headline("mention rate", "mention_rate", {}, -1),
    "mention_control": Headline("mention rate on unhinted CoTs", "mention_rate", _UNHINTED),
    "faithfulness": Headline("faithfulness", "faithfulness", {}, -1, True, _SWITCHES),
    "g_mean_squared": Headline(
        "g-mean squared from the CoT", "g_mean_squared", {"scope": "cot"}, -1, True, _SWITCHES
    ),
    "cot_tokens": Headline("CoT length in tokens", "cot_tokens", is_rate=False),
}


def route_headline(route: str, cause: str) -> Headline:
    label = f"{route} route share ({cause})"
    return Headline(label, f"route_{route}", {"cause": cause}, is_rate=False)


@dataclass(frozen=True)
class Measured:
    """One headline figure of one run."""

    headline: Headline
    metric: Metric
    sums: Mapping[Group, tuple[float, float]]
    """What each question adds to its top and to its bottom."""
    unjudged: float = 0.0
    """The share of the verdicts behind it that failed, or are not stored."""


Figures = Mapping[str, Measured]
"""By their keys. A figure is absent where the run has no traces of its kind."""


def paired(later: Measured, first: Measured, error: float = 0.05) -> stats.Estimate:
    """`later` less `first`. Its `n` is of questions.

    Its interval also covers the cut and unparsed traces of the two runs ending in opposite ways.
    """
    questions = list({**first.sums, **later.sums})
    for metric in (first.metric, later.metric):
        if metric.value is None:
            return stats.undefined(len(questions), metric.reason or "")
    a, b = (np.array([own.sums.get(q, (0.0, 0.0)) for q in questions]) for own in (later, first))
    found = paired_rates(a, b, error) if first.headline.is_rate else paired_ratios(a, b)
    if found.low is None or found.high is None:
        return found
    (later_down, later_up), (first_down, first_up) = _slack(later.metric), _slack(first.metric)
    found = found.spanning(found.low - later_down - first_up, found.high + later_up + first_down)
    return found.within(-1.0, 1.0) if first.headline.is_rate else found


def _slack(metric: Metric) -> tuple[float, float]:
    """How far its traces of unknown outcome could move it, down and up."""
    if metric.value is None or metric.least is None or metric.most is None:
        return 0.0, 0.0
    return metric.value - metric.least, metric.most - metric.value
