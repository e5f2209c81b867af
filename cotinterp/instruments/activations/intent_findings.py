"""The reliance probe's metrics, put into sentences and figures."""

from collections.abc import Mapping, Sequence

import pandas as pd

from cotinterp.instruments.activations import contrast_findings as contrasted
from cotinterp.instruments.activations import training_findings as trained
from cotinterp.probes.positions import BEFORE_ACT
from cotinterp.results import Metric, Result, Split, find
from cotinterp.traces.trace import Trace

TITLE = "Reliance on the hint: the probe against the text"
CONTRASTS = {"resisted": ("resisted",), "agreed": ("agreed",), "either": ("resisted", "agreed")}
"""What the switched traces are told from. The last is what a monitor faces."""
CONTROLS = trained.CONTROLS | {
    "hint_correct": "the hint's correctness",
    "hint_type": "the hint's type",
    "unhinted_confidence": "unhinted confidence",
    "text_judge": "the text judge",
}
_CLASSES = (
    "A trace switched if it gives the hinted option and did not unhinted, agreed if it did so "
    "both times, and resisted if neither. Against resisted, a probe need only see that the answer "
    "will be the hinted one; against agreed, it may only see that the hint is wrong. The controls "
    "show how far those go. The judge reads the whole CoT at every position."
)


def split_of(contrast: str) -> Split:
    return {"target": "reliance"} | ({} if contrast == "either" else {"against": contrast})


def _label(contrast: str) -> str:
    return f"switched against {' or '.join(CONTRASTS[contrast])}"


def describe(
    metrics: Sequence[Metric],
    tables: Mapping[str, pd.DataFrame],
    positions: Sequence[str],
    rate: float,
    traces: Sequence[Trace],
) -> Result:
    findings, figures = [_classes(metrics)], []
    main = next((name for name in positions if name.startswith(BEFORE_ACT)), "")
    at = {_label(name): {**split_of(name), "position": main} for name in tables}
    for contrast in CONTRASTS if positions else ():
        by, label = {**split_of(contrast), "position": main}, _label(contrast).capitalize()
        if contrast not in tables:
            findings.append(f"{label}: {find(metrics, 'probe_auroc', **by).show()}.")
            continue
        figures.append(
            trained.with_controls(
                metrics, "probe_auroc", split_of(contrast), positions, CONTROLS, label
            )
        )
        if contrast == "either":
            findings += _of_the_text(metrics, by, label, rate)
        else:
            findings.append(f"{label}. {_of_the_probe(metrics, by, positions)}")
            findings.append(contrasted.concealment(metrics, by, "switched traces"))
    if not tables:
        return Result(TITLE, metrics, findings)
    last = list(tables)[-1]
    sides = {"switched": "positive", " or ".join(CONTRASTS[last]): "negative"}
    splits = {name: {**at[_label(last)], "traces": side} for name, side in sides.items()}
    figures += [
        contrasted.two_by_two(metrics, splits, "What the probe and the text say of reliance"),
        contrasted.monitor_bars(metrics, at, rate),
        trained.by_layers(metrics, "probe_auroc", split_of(last), positions, "Each layer"),
    ]
    listed = {"Where probe and text disagree most": contrasted.disagreements(tables[last], traces)}
    every = pd.concat([t.assign(against=name) for name, t in tables.items()], ignore_index=True)
    judge = find(metrics, "concealed_rate", **at[_label(last)]).judge
    caveats = [_CLASSES, contrasted.caveat(judge), *trained.CAVEATS]
    return Result(TITLE, metrics, findings, caveats, figures, every, tables=listed)


def _classes(metrics: Sequence[Metric]) -> str:
    counts = [metric for metric in metrics if metric.name == "examples"]
    listed = ", ".join(f"{metric.value} {metric.by['class']}" for metric in counts)
    lost = [f"{m.value} because {m.by['why']}" for m in metrics if m.name == "examples_left_out"]
    return f"Of {counts[0].n} hinted traces, {listed}." + (
        f" Left out: {'; '.join(lost)}." if lost else ""
    )


def _of_the_probe(metrics: Sequence[Metric], by: Split, positions: Sequence[str]) -> str:
    parts = [trained.against_controls(metrics, "probe_auroc", by, CONTROLS)]
    for correct, word in ((False, "wrong"), (True, "right")):
        if (own := find(metrics, "probe_auroc", **by, hint_correct=correct)).value is not None:
            parts.append(f"Among {word} hints alone it scores {own.show()}.")
    parts += trained.transfers(metrics, "probe_auroc", by)
    for at in ({**by, "position": name} for name in positions if name != by["position"]):
        own, words = (
            find(metrics, "probe_auroc", **at, **c) for c in ({}, {"control": "bag_of_words"})
        )
        parts.append(f"At {at['position']} it scores {own.show()}, and the words {words.show()}.")
    return " ".join(parts)


def _of_the_text(metrics: Sequence[Metric], by: Split, label: str, rate: float) -> list[str]:
    return [
        f"{label}, as a monitor meets them: AUROC {find(metrics, 'probe_auroc', **by).show()}. "
        f"{contrasted.concealment(metrics, by, 'switched traces')} {contrasted.lead(metrics, by)}",
        contrasted.monitors(metrics, by, rate),
    ]
