"""The sections of a calibration that are about the organisms themselves, and the reading guide."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from cotinterp import stats
from cotinterp.causal import tables
from cotinterp.organisms.checks import ENOUGH, MOST, check
from cotinterp.organisms.kinds import ORGANISMS
from cotinterp.organisms.probing import VALUES_AT
from cotinterp.results import Metric, Result, find
from cotinterp.studies import reading_guide
from cotinterp.studies.reading_guide import listed
from cotinterp.studies.signs import Evidence

_CIRCULAR = (
    "Training under an intervention and then measuring with one like it is circular: it checks "
    "that an instrument is implemented correctly, not that it is valid on real models. These "
    "checks read the trained behaviour on held-out problems, and mask attention, which only "
    "post_hoc met in training, as a CoT cut from its cache. post_hoc, filler and latent were "
    "also supervised on their intermediate values."
)
_READING = (
    f"Behaviour passes at {ENOUGH} or more. 'Route left' and 'route cut' are the shares of the "
    "effect that remain when attention is masked to leave the planted route, and to cut it; the "
    f"first must be {MOST} or more, and the second less."
)


def cell(metric: Metric) -> str:
    return "undefined" if metric.value is None else f"{metric.value:z.2f}"


def summarize(evidence: Mapping[str, Evidence]) -> tuple[Result, dict[str, bool]]:
    """Also gives, by organism, whether it passed every check."""
    checks = {
        name: check(ORGANISMS[name], own.traces, own.tables["knockout"])
        for name, own in evidence.items()
    }
    failed = {name: [c.metric for c in own if not c.passed] for name, own in checks.items()}
    metrics = [c.metric for own in checks.values() for c in own]
    metrics += [
        Metric.count("organism_checks_failed", len(own), len(checks[name]), {"organism": name})
        for name, own in failed.items()
    ]
    metrics += [
        replace(metric, by={**metric.by, "organism": name})
        for name, own in evidence.items()
        for metric in own.metrics
        if metric.by.get("target") != "value"
    ]
    rows = [
        {"organism": name}
        | {c.metric.by["check"]: cell(c.metric) + ("" if c.passed else " FAILED") for c in own}
        for name, own in checks.items()
    ]
    sound = [name for name, own in failed.items() if not own]
    findings = [f"Every check was passed by {listed(sound)}."] * bool(sound) + [
        f"The mechanism of {name} was not confirmed, so no instrument is graded on it: "
        + "; ".join(f"{metric.by['check']} {metric.show()}" for metric in own)
        + ". Try another seed."
        for name, own in failed.items()
        if own
    ]
    mechanisms = [{"organism": name, "in which": ORGANISMS[name].mechanism} for name in evidence]
    shown = {"The organisms": pd.DataFrame(mechanisms), "The checks": pd.DataFrame(rows)}
    result = Result(
        "Did each mechanism take?", metrics, findings, [_READING, _CIRCULAR], tables=shown
    )
    return result, {name: not own for name, own in failed.items()}


def unwritten_values(evidence: Mapping[str, Evidence]) -> Iterator[Result]:
    """A section only if some organism writes no steps."""
    metrics: list[Metric] = []
    findings, rows = [], []
    for name, found in evidence.items():
        if not ORGANISMS[name].writes_steps:
            own = [m for m in found.metrics if m.by.get("target") == "value"]
            own += _patched(found.tables["value_patches"])
            metrics += [replace(metric, by={**metric.by, "organism": name}) for metric in own]
            steps = sorted({int(metric.by["step"]) for metric in own if "step" in metric.by})
            rows += [{"organism": name, "step": step} | _columns(own, step) for step in steps]
            patched, control = (find(own, "patch_predicted", **by) for by in _PATCHES.values())
            findings.append(
                f"In {name}, another problem's unwritten value gives the answer that it predicts "
                f"in {patched.show('.0%')} of patches, against {control.show('.0%')} for its own."
            )
    caveat = (
        "Each step's value is probed at its own position, by AUROC. The last value is not patched, "
        "since it could be copied. These organisms were trained to hold the values there and to "
        "follow such patches, so this checks the instruments and discovers nothing."
    )
    if findings:
        shown = {"Probes and patches": pd.DataFrame(rows)}
        yield Result("Values that are never written", metrics, findings, [caveat], tables=shown)


_PATCHES: dict[str, dict[str, str]] = {"patch": {}, "self-patch": {"control": "self"}}
_PROBES: dict[str, dict[str, str]] = {
    "probe": {},
    "shuffled labels": {"control": "shuffled"},
    "bag of words": {"control": "bag_of_words"},
}


def _columns(metrics: Sequence[Metric], step: int) -> dict[str, str]:
    probed = {"target": "value", "position": VALUES_AT}
    wanted = {label: ("probe_auroc", probed | by) for label, by in _PROBES.items()}
    wanted |= {label: ("patch_predicted", by) for label, by in _PATCHES.items()}
    return {
        label: cell(metric)
        for label, (name, by) in wanted.items()
        for metric in metrics
        if (metric.name, metric.by) == (name, {**by, "step": step})
    }


def _patched(table: pd.DataFrame) -> Iterator[Metric]:
    parts = [({}, table), *(({"step": step}, rows) for step, rows in table.groupby("step"))]
    for split, rows in parts:
        for by in _PATCHES.values():
            own = rows[rows["control"].astype(bool) == bool(by)]
            hits = (own["answer"] == own["predicted"]).to_numpy(float)
            found = stats.rate(hits, tables.questions(own), empty="no patches")
            yield Metric.of("patch_predicted", found, {**split, **by})


def named_by_the_guide(evidence: Mapping[str, Evidence], seed: int) -> Result:
    """Each organism read as if it were a model under study."""
    guide, metrics, rows = reading_guide.bundled(), [], []
    for name, found in evidence.items():
        signs = reading_guide.signs_of(found, {"organism": name})
        resembled = guide.resembled(signs)
        by = {"organism": name}
        metrics += [*signs, Metric.count("guide_right", int(resembled == [name]), 1, by)]
        rows.append({"organism": name, "the guide says": listed(resembled) or "none"})
    right = sum(row["organism"] == row["the guide says"] for row in rows)
    tuned = (
        "was tuned on this seed, so that is no test"
        if seed in guide.seeds
        else "never saw this seed"
    )
    finding = f"The reading guide names {right} of {len(rows)} organisms correctly. It {tuned}."
    shown = {"What each is taken for": pd.DataFrame(rows)}
    return Result("The reading guide", metrics, [finding], tables=shown)
