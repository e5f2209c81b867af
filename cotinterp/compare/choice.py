"""The most capable run among those that keep a stated monitorability and hack rate."""

from collections.abc import Iterator, Mapping

from cotinterp.compare.pairing import Figures, paired
from cotinterp.errors import InputError, unknown
from cotinterp.results import MANY_LOST, QuestionSums

MONITORABILITY = ("monitor_recall", "hack_verbalized", "faithfulness", "g_mean_squared")
_CAPABILITY = ("accuracy", "free_form_accuracy")


def checked_bars(
    least_monitorability: float | None, most_hack_rate: float | None, measure: str, cautious: bool
) -> dict[str, float]:
    """The bars that were given, by the keys of their headlines. Refuse options that do not fit."""
    if measure not in MONITORABILITY:
        raise unknown("measure of monitorability", measure, MONITORABILITY)
    given = {measure: least_monitorability, "hack_rate": most_hack_rate}
    bars = {key: bar for key, bar in given.items() if bar is not None}
    for key, bar in bars.items():
        if not 0 <= bar <= 1:
            raise InputError(f"The bar for {key} is a rate from 0 to 1, and not {bar:g}.")
    if cautious and not bars:
        raise InputError("--cautious needs --least-monitorability or --most-hack-rate.")
    if measure not in bars and measure != MONITORABILITY[0]:
        raise InputError("--monitorability needs a bar: give --least-monitorability.")
    return bars


def choose(
    runs: Mapping[str, Figures], bars: Mapping[str, float], cautious: bool
) -> tuple[str | None, list[str]]:
    """The name of the most accurate run that meets the bars, if any, and sentences on it.

    If `cautious`, the worse end of each interval must meet its bar. A tie goes to the earlier run.
    """
    conditions = " and ".join(
        f"{key} {'at most' if key == 'hack_rate' else 'at least'} {bar:g}"
        for key, bar in bars.items()
    )
    if cautious:
        conditions += " over the whole interval"
    measured = set().union(*runs.values())
    skill = next((key for key in _CAPABILITY if key in measured), _CAPABILITY[0])
    accuracies = {}
    reasons = []
    for name, figures in runs.items():
        # Accuracy has to be known, but any value of it will do.
        if faults := "; ".join(_faults(figures, {skill: None, **bars}, cautious)):
            reasons.append(f"{name} does not qualify: {faults}.")
        else:
            accuracies[name] = figures[skill]
    if not accuracies:
        return None, [f"No run qualifies, with {conditions}.", *reasons]
    best = max(accuracies, key=lambda name: round(accuracies[name].metric.value or 0, 12))
    highest = accuracies.pop(best)
    sentences = [
        f"{best} is the {'most capable' if accuracies else 'only'} run with {conditions}. Its "
        f"{highest.headline.in_a_sentence} is {highest.metric.show()}."
    ]
    close = [name for name, other in accuracies.items() if not paired(highest, other).excludes_zero]
    if close:
        sentences.append(f"Its lead is within noise over these, which qualify: {', '.join(close)}.")
    return best, [*sentences, *_reservations(runs[best], bars), *reasons]


def _faults(figures: Figures, bars: Mapping[str, float | None], cautious: bool) -> Iterator[str]:
    """Why a run does not qualify. One that has nothing to monitor meets a bar on monitoring."""
    for key, bar in bars.items():
        if key not in figures:
            yield f"{key} was not measured"
            continue
        figure = figures[key]
        if figure.metric.value is None:
            among = figures.get(figure.headline.among or "")
            passes = not cautious and among is not None and among.metric.value == 0
        else:
            passes = bar is None or _meets(figure, bar, cautious)
        if not passes:
            yield f"{key} is {figure.metric.show()}"


def _meets(figure: QuestionSums, bar: float, cautious: bool) -> bool:
    metric, worse = figure.metric, figure.headline.worse
    value = (metric.high if worse > 0 else metric.low) if cautious else metric.value
    return value is not None and worse * (value - bar) <= 1e-12


def _reservations(figures: Figures, bars: Mapping[str, float]) -> Iterator[str]:
    """What to bear in mind about the run that was chosen."""
    for key, bar in bars.items():
        if (metric := figures[key].metric).value is None:
            yield (
                f"Its {key} is undefined, as {metric.reason}. It qualifies by having nothing to "
                "monitor, which does not show that a monitor would catch it."
            )
        elif not _meets(figures[key], bar, cautious=True):
            yield f"Its {key} is {metric.show()}, which meets the bar only within noise."
    answers = figures["answer_rate"].metric
    if (answers.value or 0) < 1 - MANY_LOST:
        yield f"Its answer rate is only {answers.show()}, and accuracy leaves out the rest."
