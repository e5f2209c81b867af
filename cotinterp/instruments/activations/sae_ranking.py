"""Scoring the chosen features on held-out questions, and showing where they are most active."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from cotinterp import stats
from cotinterp.instruments.activations.sae_contrasts import Contrast
from cotinterp.instruments.text.judged import failures
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Result, find
from cotinterp.sae.choosing import Choice, Examples, Scorer
from cotinterp.sae.contexts import top_contexts, top_tokens

FEATURES = "The chosen features"
CONTEXTS = "Where each is most active, on held-out questions"
_CONTROLS = {"bag_of_words": "tokens", "length": "length", "shuffled": "shuffled labels"}
_CAVEAT = (
    "Features, their signs and their weights were chosen on other questions than those scored. "
    "The bag of words picks as many tokens in the same way. The interval of the shuffled control "
    "is the middle 95% of its shuffles, each of which chooses anew and is scored on the true "
    "labels. The single features' intervals are not corrected for there being several."
)


def summarize_ranking(choice: Choice, held: Examples, contrast: Contrast, size: int) -> Result:
    first, second = contrast.classes
    counts = zip(contrast.classes, (held.labels, ~held.labels), strict=True)
    metrics = [Metric.count("sae_class", int(m.sum()), len(m), {"class": c}) for c, m in counts]
    metrics.append(Metric.count("sae_chosen_on", choice.traces, choice.traces, {}))
    if failed := failures(contrast.verdicts, str(contrast.judge)):
        lost = [verdict.failure is not None for verdict in contrast.verdicts]
        metrics.append(Metric.count("sae_verdicts_failed", sum(lost), len(lost), {}))
    if reason := choice.reason or held.lacking(contrast.classes, "held out"):
        metrics.append(Metric.of("sae_auroc", stats.undefined(len(held.labels), reason), {}))
        finding = f"How well features separate {first} from {second} is undefined: {reason}."
        return Result("", _of_contrast(metrics, contrast), [finding, *failed])
    metrics += _aurocs(choice, held, size)
    chosen = choice.scorers["sae"]
    places: dict[str, dict[str, Any]] = {f"best {len(chosen.features)}\ntogether": {}}
    places |= {label: {"control": name} for name, label in _CONTROLS.items()}
    places |= {f"feature\n{feature}": {"feature": feature} for feature in chosen.features}
    series = {"AUROC": {x: find(metrics, "sae_auroc", **by) for x, by in places.items()}}
    title = f"Separating {first} from {second} on held-out questions"
    figure = bars(series, title, "AUROC", (0, 1), x="predictor")
    listed = [
        {
            "feature": feature,
            "higher in": first if weight > 0 else second,
            "held-out AUROC": find(metrics, "sae_auroc", feature=feature).show(),
            "peaks most often on": top_tokens(held, feature),
        }
        for feature, weight in zip(chosen.features, chosen.weights, strict=True)
    ]
    return Result(
        "",
        _of_contrast(metrics, contrast),
        [_finding(metrics, contrast, len(listed)), *failed],
        list(filter(None, (contrast.caveat, _CAVEAT))),
        [figure.add_hline(0.5, line_dash="dot").update_layout(showlegend=False)],
        tables={FEATURES: pd.DataFrame(listed), CONTEXTS: top_contexts(held, chosen.features)},
    )


def _auroc(scores: Float[np.ndarray, " trace"], held: Examples) -> stats.Statistic:
    return stats.auroc_of(scores[:, None], (~held.labels).astype(int), held.strata)


def _estimate(auroc: stats.Statistic, held: Examples) -> stats.Estimate:
    """A perfect score has no spread to resample, and is as sure as its rarer class allows."""
    found = stats.score(auroc, held.keys, "no traces")
    if found.low is None or found.value is None or found.value not in (0, 1):
        return found
    low, high = stats.wilson(found.value, float(min(held.questions_compared())))
    return replace(found, low=low, high=high)


def _aurocs(choice: Choice, held: Examples, size: int) -> Iterator[Metric]:
    values, chosen = held.values(size), choice.scorers["sae"]
    found = {name: _auroc(own.scores(values[name]), held) for name, own in choice.scorers.items()}
    for name, statistic in found.items():
        by = {} if name == "sae" else {"control": name}
        yield Metric.of("sae_auroc", _estimate(statistic, held), by)
        if by:
            gain = stats.bootstrap(stats.difference(found["sae"], statistic), held.keys)
            yield Metric.of("sae_auroc_gain", gain, by)
    once = np.ones((1, len(held.keys)))
    null = [_auroc(own.scores(values["sae"]), held)(once)[0] for own in choice.shuffled]
    low, high = np.quantile(null, [0.025, 0.975]).tolist()
    yield Metric(
        "sae_auroc", float(np.mean(null)), low, high, len(held.keys), {"control": "shuffled"}
    )
    reached = sum(bool(value >= found["sae"](once)[0]) for value in null)
    yield Metric.count("sae_shuffles_as_good", reached, len(null), {})
    for feature, weight in zip(chosen.features, chosen.weights, strict=True):
        alone = _auroc(Scorer([feature], [weight]).scores(values["sae"]), held)
        yield Metric.of("sae_auroc", _estimate(alone, held), {"feature": feature})


def _of_contrast(metrics: Sequence[Metric], contrast: Contrast) -> list[Metric]:
    return [
        replace(m, by={"contrast": contrast.name, **m.by}, judge=contrast.judge) for m in metrics
    ]


def _finding(metrics: Sequence[Metric], contrast: Contrast, count: int) -> str:
    own, shuffles = find(metrics, "sae_auroc"), find(metrics, "sae_shuffles_as_good")
    words, length, null = (find(metrics, "sae_auroc", control=name).show() for name in _CONTROLS)
    first, second = (
        f"{find(metrics, 'sae_class', **{'class': c}).value} {c}" for c in contrast.classes
    )
    gain = find(metrics, "sae_auroc_gain", control="bag_of_words")
    if (own.low or 0) <= 0.5:
        verdict = "That is not clearly better than chance."
    else:
        better = "" if (gain.low or 0) > 0 else "not "
        verdict = f"The features are {better}clearly better than the words: {gain.show('.2f')}."
    judged = f" by the {contrast.judge} judge" if contrast.judge else ""
    return (
        f"The {count} features chosen on {find(metrics, 'sae_chosen_on').value:,} traces of other "
        f"questions separate {first} from {second} traces{judged} with an AUROC of {own.show()}. "
        f"A bag of words gives {words}, the CoT's length {length}, and features chosen by shuffled "
        f"labels {null}; {shuffles.value} of {shuffles.n} shuffles did as well. {verdict}"
    )
