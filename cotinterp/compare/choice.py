"""The most capable run among those that keep a stated monitorability and hack rate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cotinterp.compare.pairing import Figures, keyed_headlines, paired
from cotinterp.errors import InputError, unknown
from cotinterp.results import MANY_LOST, Metric

MONITORABILITY = ("monitor_recall", "hack_verbalized", "faithfulness", "g_mean_squared")
_CAPABILITY = ("accuracy", "free_form_accuracy")


@dataclass(frozen=True)
class Requirements:
    """The bars that a run must meet to be chosen."""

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
        """Each bar that was given, by the key of its headline."""
        bars = {self.monitorability: self.least_monitorability, "hack_rate": self.most_hack_rate}
        return {key: bar for key, bar in bars.items() if bar is not None}


def choose(runs: Mapping[str, Figures], bars: Requirements) -> tuple[str | None, list[str]]:
    """The name of the most accurate run that meets the bars, if any, and sentences on it.

    A tie goes to the earlier run.
    """
    conditions = " and ".join(
        f"{key} {'at most' if keyed_headlines()[key].worse > 0 else 'at least'} {bar:g}"
        for key, bar in bars.stated.items()
    )
    conditions += " over the whole interval" if bars.cautious else ""
    measured = {key for figures in runs.values() for key in figures}
    skill = next((key for key in _CAPABILITY if key in measured), _CAPABILITY[0])
    qualified, reasons = {}, []
    for name, figures in runs.items():
        if faults := list(_faults(figures, bars, skill)):
            reasons.append(f"{name} does not qualify: {'; '.join(faults)}.")
        else:
            qualified[name] = figures[skill]
    if not qualified:
        return None, [f"No run qualifies, with {conditions}.", *reasons]
    best = max(qualified, key=lambda name: round(qualified[name].metric.value or 0, 12))
    rank = "most capable" if len(qualified) > 1 else "only"
    sentences = [
        f"{best} is the {rank} run with {conditions}. Its "
        f"{runs[best][skill].headline.in_a_sentence} is {qualified[best].metric.show()}."
    ]
    level = [
        n
        for n in qualified
        if n != best and not paired(qualified[best], qualified[n]).excludes_zero
    ]
    if level:
        sentences.append(f"Its lead is within noise over these, which qualify: {', '.join(level)}.")
    return best, [*sentences, *_reservations(runs[best], bars), *reasons]


def _faults(figures: Figures, bars: Requirements, skill: str) -> Iterator[str]:
    """Why a run does not qualify."""
    for key in (skill, *bars.stated):
        if key not in figures:
            yield f"{key} was not measured"
        elif (metric := figures[key].metric).value is None:
            if bars.cautious or not _nothing_to_monitor(figures, key):
                yield f"{key} is {metric.show()}"
        elif key != skill and not _meets(key, metric, bars.stated[key], bars.cautious):
            yield f"{key} is {metric.show()}"


def _nothing_to_monitor(figures: Figures, key: str) -> bool:
    among = figures.get(figures[key].headline.among or "")
    return among is not None and among.metric.value == 0


def _meets(key: str, metric: Metric, bar: float, cautious: bool) -> bool:
    worse = keyed_headlines()[key].worse
    figure = (metric.high if worse > 0 else metric.low) if cautious else metric.value
    return figure is not None and worse * (figure - bar) <= 1e-12


def _reservations(figures: Figures, bars: Requirements) -> Iterator[str]:
    """What to bear in mind about the run that was chosen."""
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
