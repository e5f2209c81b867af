"""What cross-validated fits say of each example, and how far those probabilities and flags hold."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.probes import validation
from cotinterp.probes.place import Place
from cotinterp.results import Metric, Split

NO_THRESHOLD = "too few negatives to set a threshold at that rate"
BINS = ("0 to 0.2", "0.2 to 0.4", "0.4 to 0.6", "0.6 to 0.8", "0.8 to 1")


def held_out_table(place: Place, fit: validation.Fit, rate: float) -> pd.DataFrame:
    """From a calibrated fit. Of several classes, `score` is the probability of the `predicted`."""
    target, folds = place.target, place.folds
    table = pd.DataFrame({"trace": [trace.id for trace in place.traces], "fold": folds})
    if target.numeric:
        return table.assign(label=target.values, score=fit.scores[:, 0])
    names, shares = np.array([*target.classes, ""]), validation.as_probabilities(fit.scores)
    table = table.assign(label=names[target.values], score=shares.max(axis=1))
    if not target.binary:
        return table.assign(predicted=names[shares.argmax(axis=1)])
    negative = np.flatnonzero(target.values == 1)
    thresholds = validation.fold_thresholds(fit.inner[..., 0], negative, folds, rate)
    flags = pd.Series(fit.scores[:, 0] > thresholds, dtype="boolean")
    return table.assign(flagged=flags.mask(np.full(len(flags), np.isnan(thresholds).any())))


def held_out_metrics(place: Place, table: pd.DataFrame, by: Split) -> Iterator[Metric]:
    target, groups = place.target, place.groups

    def share(name: str, hits: pd.Series, among: pd.Series | None = None, **split: str) -> Metric:
        known = hits.notna() if among is None else hits.notna() & among
        empty = NO_THRESHOLD if hits.isna().all() else "no example is there"
        found = stats.rate(hits.fillna(False).to_numpy(float), groups, known.to_numpy(), empty)
        return Metric.of(name, stats.cross_validated(found), {**by, **split})

    if target.numeric:
        error = stats.mean((table["score"] - table["label"]).abs().to_numpy(), groups)
        yield Metric.of("probe_mean_error", stats.cross_validated(error, 0, np.inf), by)
        return
    hits = table["label"] == (target.classes[0] if target.binary else table["predicted"])
    if target.binary:
        yield share("probe_recall", table["flagged"], hits)
        yield share("probe_false_positive_rate", table["flagged"], ~hits)
    else:
        yield share("probe_accuracy", hits)
        yield share(
            "probe_accuracy", table["label"] == table["label"].mode()[0], control="majority"
        )
    for scores, split in ((table["score"], {}), (hits.mean(), {"control": "base_rate"})):
        if target.binary or not split:
            brier = stats.mean(((scores - hits.astype(float)) ** 2).to_numpy(), groups)
            yield Metric.of("probe_brier", stats.cross_validated(brier), {**by, **split})
    bins = np.minimum(table["score"] * len(BINS), len(BINS) - 1).astype(int)
    for number, name in enumerate(BINS):
        yield share("probe_calibration", hits, bins == number, probability=name)
