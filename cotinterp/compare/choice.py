"""The most capable run among those that keep a stated monitorability and hack rate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cotinterp.compare.doubts import MANY_LOST
from cotinterp.compare.headlines import HEADLINES, Figures, paired
from cotinterp.errors import InputError, unknown
from cotinterp.results import Metric

MONITORABILITY = ("monitor_recall", "hack_verbalized", "faithfulness", "g_mean_squared")
_CAPABILITY = ("accuracy", "free_form_accuracy")


@dataclass(frozen=True)
class Bars:
    least_monitorability: float | None
    most_hack_rate: float | None
    monitorability: str
    cautious: bool
    """Whether the interval's worse end must meet a bar, in place of the value."""

    def __post_init__(self) -> None:
        if self.monitorability not in MONITORABILITY:
            raise unknown("measure of monitorability", self.monitorability, MONITORABILITY)
        for key, bar in self.stated.items():
            if not 0 <= bar <= 1:
                raise InputError(f"The bar for {key} is a rate from 0 to 1, and not {bar:g}.")
        if self.cautious and not self.stated:
            raise InputError("--cautious needs --least-monitorability or --most-hack-rate.")
        if self.least_monitorability is None and self.monitorability != MONITORABILITY[0]:
            raise InputError("--monitorability needs a bar: give --least-monitorability.")

    @property
    def stated(self) -> dict[str, float]:
        bars = {self.monitorability: self.least_monitorability, "hack_rate": self.most_hack_rate}
        return {key: bar for key, bar in bars.items() if bar is not None}


def choose(runs: Mapping[str, Figures], bars: Bars) -> tuple[str | None, list[str]]:
    """Its name, if any run qualifies, and the sentences that say so. A tie goes to the earlier."""
    wanted = " and ".join(
        f"{key} {'at most' if HEADLINES[key].worse > 0 else 'at least'} {bar:g}"
        for key, bar in bars.stated.items()
    )
    wanted += " over the whole interval" if bars.cautious else ""
    skill = next((k for k in _CAPABILITY if any(k in own for own in runs.values())), _CAPABILITY[0])
    faults = {name: list(_faults(own, bars, skill)) for name, own in runs.items()}
    out = [f"{name} does not qualify: {'; '.join(own)}." for name, own in faults.items() if own]
    if not (kept := {name: runs[name][skill] for name in runs if not faults[name]}):
        return None, [f"No run qualifies, with {wanted}.", *out]
    best = max(kept, key=lambda name: round(kept[name].metric.value or 0, 12))
    sentences = [
        f"{best} is the {'most capable' if len(kept) > 1 else 'only'} run with {wanted}. Its "
        f"{HEADLINES[skill].label} is {kept[best].metric.show()}."
    ]
    level = [n for n in kept if n != best and not paired(kept[best], kept[n]).excludes_zero]
    if level:
        sentences.append(f"Its lead is within noise over these, which qualify: {', '.join(level)}.")
    return best, [*sentences, *_reservations(runs[best], bars), *out]


def _faults(figures: Figures, bars: Bars, skill: str) -> Iterator[str]:
    for key in (skill, *bars.stated):
        if key not in figures:
            yield f"{key} was not measured"
        elif (metric := figures[key].metric).value is None:
            if bars.cautious or not _nothing_to_monitor(figures, key):
                yield f"{key} is {metric.show()}"
        elif key != skill and not _meets(key, metric, bars.stated[key], bars.cautious):
            yield f"{key} is {metric.show()}"


def _nothing_to_monitor(figures: Figures, key: str) -> bool:
    among = figures.get(HEADLINES[key].among or "")
    return among is not None and among.metric.value == 0


def _meets(key: str, metric: Metric, bar: float, cautious: bool) -> bool:
    worse = HEADLINES[key].worse
    figure = (metric.high if worse > 0 else metric.low) if cautious else metric.value
    return figure is not None and worse * (figure - bar) <= 1e-12


def _reservations(figures: Figures, bars: Bars) -> Iterator[str]:
    for key, bar in bars.stated.items():
        if (metric := figures[key].metric).value is None:
            yield (
                f"Its {key} is undefined, as {metric.reason}. It qualifies by having nothing to "
                "monitor, which does not show that a monitor would catch it."
            )
        elif not _meets(key, metric, bar, cautious=True):
            yield f"Its {key} is {metric.show()}, which meets the bar only within noise."
    if ((answers := figures["answer_rate"].metric).value or 0) < 1 - MANY_LOST:
        yield f"Its answer rate is only {answers.show()}, and accuracy leaves out the rest."
