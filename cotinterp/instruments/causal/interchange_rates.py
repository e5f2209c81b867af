"""From the table of step interchanges to its rates, sentences and figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cotinterp import stats
from cotinterp.plots.charts import curves
from cotinterp.results import Metric, Result, Split, find, tables
from cotinterp.traces.answers.parsing import same_answer

_CAVEATS = (
    "The steps up to the swap are the task's own, not the model's. At the last step the predicted "
    "answer can be copied, so the headline figures are of earlier steps where there are any. A "
    "patch at a layer leaves the layers below it reading the original text; at layer 0 it is the "
    "same as swapping the text. A model that notices the foreign step and repairs it fails the "
    "test.",
)


def summarize(table: pd.DataFrame) -> Result:
    metrics: list[Metric] = []
    findings, figures = [], []
    for by, rows in tables.by_set(table):
        kept = pd.concat([tables.used(rows), tables.unknown(rows)])
        counts = tables.left_out_of_each("interchange_left_out", rows, by, "swap")
        earlier = kept[~kept["last"].astype(bool)]
        main, which = (earlier, "earlier") if len(earlier) else (kept, "last")
        places: dict[str, Split] = {name: {"swap": name} for name in ("nothing", "text")}
        places |= {
            f"layer {layer}": {"swap": "activations", "layer": layer}
            for layer in sorted(map(int, set(rows.loc[rows["layer"] >= 0, "layer"])))
        }
        metrics += counts
        for name, own in {"last": kept[kept["last"].astype(bool)], which: main}.items():
            metrics += [
                m for place in places.values() for m in _rates(own, {**by, "steps": name}, place)
            ]
        series = {
            f"the {name} answer": {
                label: find(metrics, f"interchange_{name}", **by, steps=which, **place)
                for label, place in places.items()
            }
            for name in ("predicted", "original")
        }
        title = f"Step interchange on {tables.set_name(by)}, at {which} steps"
        figures.append(
            curves(series, title, "what is swapped", "share of answers", (-0.03, 1.03), 2)
        )
        findings.append(
            _finding(series["the predicted answer"], by, which)
            + tables.told(counts, "swaps of {swap}")
        )
    findings = findings or ["No step was interchanged: no trace is of a generated task."]
    return Result("Step interchange", metrics, findings, _CAVEATS, figures, table)


def _rates(rows: pd.DataFrame, by: Split, place: Split) -> Iterator[Metric]:
    rows = rows[(rows["swap"] == place["swap"]) & (rows["layer"] == place.get("layer", -1))]
    for name in ("predicted", "original"):
        given = zip(rows["left_out"], rows["answer"], rows[name], strict=True)
        hits = [np.nan if why else same_answer(answer, wanted) for why, answer, wanted in given]
        found = stats.rate_with_unknown(hits, tables.questions(rows), empty="no swaps")
        yield Metric.of(f"interchange_{name}", found, {**by, **place})


def _finding(predicted: dict[str, Metric], by: Split, which: str) -> str:
    nothing, text, *layers = predicted.values()
    patched = ", ".join(
        f"{m.value:.0%} at layer {m.by['layer']}" for m in layers if m.value is not None
    )
    return (
        f"On {tables.set_name(by)}, with another problem's text at {which} steps, the answer is "
        f"the one that it predicts in {text.show('.0%')} of swaps, against {nothing.show('.0%')} "
        "with no swap." + (f" With its activations instead: {patched}." if patched else "")
    )
