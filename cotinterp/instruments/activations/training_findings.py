"""A trained probe's metrics, put into sentences and figures."""

from collections.abc import Mapping, Sequence

from plotly.graph_objects import Figure

from cotinterp.plots.charts import bars, curves
from cotinterp.probes.probe import Probe
from cotinterp.probes.verdicts import BINS
from cotinterp.results import Metric, Result, Split, find

CONTROLS = {
    "shuffled": "shuffled labels",
    "layer_0": "layer 0",
    "length": "length",
    "bag_of_words": "bag of words",
    "forced_answer": "forced answer",
}
CAVEATS = (
    "All variants of a question share a fold. Layer, penalty, calibration and threshold are chosen "
    "inside the training folds; the best layer of a curve is chosen by eye, and so is optimistic. "
    "Intervals resample questions, and are widened for the folds' shared training data.",
    "Decodable does not mean used: steer along the direction to test that.",
)


def title(target: str) -> str:
    return f"A probe for {target}"


def describe(metrics: Sequence[Metric], probe: Probe, positions: Sequence[str]) -> Result:
    name, unit = ("probe_auroc", "AUROC") if probe.classes else ("probe_r2", "R\u00b2")
    by = {"target": probe.target}
    chosen = find(metrics, name, **by, position="chosen")
    what = " against ".join(map(repr, probe.classes)) if probe.binary else probe.target
    findings = [
        f"On held-out questions, the {probe.kind.replace('_', ' ')} probe reads {what} with an "
        f"{unit} of {chosen.show()}, n = {chosen.n}. Trained on all of them, it uses {probe.site} "
        f"at {probe.position}.",
        against_controls(metrics, name, {**by, "position": probe.position}, CONTROLS),
        *transfers(metrics, name, {**by, "position": probe.position}),
    ]
    if probe.binary:
        findings.append(_thresholds(metrics, probe))
    if (lost := find(metrics, "examples_left_out", **by)).value:
        findings.append(f"{lost.value} of {lost.n} examples lack a position, and were left out.")
    if (cut := find(metrics, "examples_truncated", **by)).value:
        findings.append(f"{cut.value} of {cut.n} were cut off, and are read as far as they go.")
    figures = [
        with_controls(metrics, name, by, positions, CONTROLS, "The probe and its controls"),
        by_layers(metrics, name, by, positions, "Each layer"),
    ]
    if probe.classes:
        at = {**by, "position": "chosen"}
        shares = {b: find(metrics, "probe_calibration", **at, probability=b) for b in BINS}
        x, y = "the probability that the probe gave", "share that were so"
        figures.append(curves({"held out": shares}, "Calibration", x, y, (-0.03, 1.03)))
    return Result(title(probe.target), metrics, findings, CAVEATS, figures)


def against_controls(
    metrics: Sequence[Metric], name: str, by: Split, controls: Mapping[str, str]
) -> str:
    own = {label: find(metrics, name, **by, control=key) for key, label in controls.items()}
    listed = ", ".join(f"{label} {m.show()}" for label, m in own.items() if m.value is not None)
    gain = find(metrics, f"{name}_gain", **by, control="bag_of_words")
    verdict = (
        "better than"
        if (gain.low or 0) > 0
        else "worse than"
        if (gain.high or 0) < 0
        else "not clearly different from"
    )
    text = (
        f"At {by['position']} it scores {find(metrics, name, **by).show()}, beside {listed}. It is "
        f"{verdict} the bag of words, by {gain.show()}."
    )
    lacking = [f"{label} ({m.reason})" for label, m in own.items() if m.value is None]
    return text + (f" Not run: {'; '.join(lacking)}." if lacking else "")


def transfers(metrics: Sequence[Metric], name: str, by: Split) -> list[str]:
    kinds = {"hint_type": ("type of hint", "type_seen"), "dataset": ("dataset", "dataset_seen")}
    return [
        f"Within one {label} it scores "
        f"{find(metrics, name, **by, held_out=key, control=seen).show()}, and {held.show()} if "
        f"that {label} is held out of training."
        for key, (label, seen) in kinds.items()
        if (held := find(metrics, name, **by, held_out=key)).value is not None
    ]


def with_controls(
    metrics: Sequence[Metric],
    name: str,
    by: Split,
    positions: Sequence[str],
    controls: Mapping[str, str],
    heading: str,
) -> Figure:
    splits: dict[str, Split] = {"the probe": {}}
    splits |= {label: {"control": key} for key, label in controls.items()}
    series = {
        position: {
            label: metric
            for label, split in splits.items()
            if (metric := find(metrics, name, **by, position=position, **split)).value is not None
        }
        for position in positions
    }
    return _scaled(bars(series, heading, "", x="predictor"), name)


def by_layers(
    metrics: Sequence[Metric], name: str, by: Split, positions: Sequence[str], heading: str
) -> Figure:
    series: dict[str, dict[str, Metric]] = {position: {} for position in positions}
    for metric in metrics:
        own = metric.name == name and by.items() <= metric.by.items()
        if own and metric.by.keys() - by.keys() == {"position", "layer"}:
            series[str(metric.by["position"])][str(metric.by["layer"])] = metric
    return _scaled(curves(series, heading, "layer", "", bold=len(series)), name)


def _scaled(figure: Figure, name: str) -> Figure:
    if name == "probe_r2":
        return figure.update_yaxes(title="R\u00b2")
    figure.add_hline(0.5, line={"dash": "dot", "width": 1, "color": "black"}, opacity=1)
    return figure.update_yaxes(title="AUROC (0.5 is chance)", range=(0, 1.03))


def _thresholds(metrics: Sequence[Metric], probe: Probe) -> str:
    by = {"target": probe.target, "position": "chosen"}
    recall, alarms = (find(metrics, f"probe_{n}", **by) for n in ("recall", "false_positive_rate"))
    if recall.value is None:
        return f"Its recall is {recall.show()}."
    text = (
        f"With a threshold for {probe.false_positive_rate:.3g} false positives an example, it "
        f"flags {recall.show('.0%')} of {probe.classes[0]!r} and {alarms.show('.0%')} of "
        f"{probe.classes[1]!r}."
    )
    if probe.trace_threshold is None:
        text += " It has no threshold for live use, which needs every written token's activations."
    return text
