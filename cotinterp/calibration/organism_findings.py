"""The sections of a calibration that are about the organisms themselves, and the reading guide."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from cotinterp import stats
from cotinterp.calibration.profiles import bundled, signs_of
from cotinterp.calibration.reading_guide import listed
from cotinterp.calibration.signs import Evidence
from cotinterp.organisms.checks import ENOUGH, LITTLE, MOST, MUCH, RIGHT_STEPS, Check, check
from cotinterp.organisms.kinds import ORGANISMS
from cotinterp.organisms.probing import VALUES_AT
from cotinterp.results import Metric, Result, find, tables

_OPENING = (
    "An organism is a tiny model that was trained to have a known mechanism, and each instrument "
    "is graded on whether it sees that. Training under an intervention and then measuring with one "
    "like it is circular: it checks how an instrument is implemented, not that it is valid on real "
    "models. The misses are the stronger result."
)
_INDEPENDENCE = (
    "post_hoc was trained with its CoT cut from its cache, which is nearly a mask, so its own test "
    "is the gradient. That is in no organism's loss, though learning to ignore a CoT lowers it. "
    "post_hoc, filler and latent were also supervised on their intermediate values. filler writes "
    "the filler test's own tokens, so that test leaves its CoT as it was."
)
_OLDER = "This folder holds no gradients, so that check was not made. Calibrate into a new one."
_READING = (
    f"Behaviour passes at {ENOUGH} or more, and right steps at {RIGHT_STEPS}. 'Route left' and "
    "'route cut' are the shares of the effect that remain when attention is masked to leave the "
    f"planted route, and to cut it; the first must be {MOST} or more, and the second less. "
    "'Gradient on the CoT' is the share of the answer's sensitivity that lies at the CoT's "
    f"positions and not the prompt's, on unaltered traces. It must be under {LITTLE} for a bypass "
    f"and {MUCH} or more for the other routes, and has no bar where nothing was planted."
)


def cell(metric: Metric) -> str:
    return "undefined" if metric.value is None else f"{metric.value:z.2f}"


def summarize(evidence: Mapping[str, Evidence]) -> tuple[Result, dict[str, bool]]:
    """Also gives, by organism, whether it passed every check."""
    checks = {
        name: check(ORGANISMS[name], own.traces, own.tables) for name, own in evidence.items()
    }
    failed = {name: [c.metric for c in own if c.passed is False] for name, own in checks.items()}
    metrics = [c.metric for own in checks.values() for c in own]
    judged = {name: sum(c.passed is not None for c in own) for name, own in checks.items()}
    metrics += [
        Metric.count("organism_checks_failed", len(own), judged[name], {"organism": name})
        for name, own in failed.items()
    ]
    metrics += [
        replace(metric, by={**metric.by, "organism": name})
        for name, own in evidence.items()
        for metric in own.metrics
        if metric.by.get("target") != "value"
    ]
    sound = [name for name, own in failed.items() if not own]
    findings = [_OPENING, *[f"Every check was passed by {listed(sound)}."] * bool(sound)]
    findings += [_OLDER] * any("sensitivity" not in own.tables for own in evidence.values())
    findings += [
        f"The mechanism of {name} was not confirmed, so no instrument is graded on it: "
        + "; ".join(f"{metric.by['check']} {metric.show()}" for metric in own)
        + ". Try another seed."
        for name, own in failed.items()
        if own
    ]
    mechanisms = [{"organism": name, "in which": ORGANISMS[name].mechanism} for name in evidence]
    shown = {"The organisms": pd.DataFrame(mechanisms), "The checks": _table(checks)}
    result = Result(
        "Did each mechanism take?", metrics, findings, [_READING, _INDEPENDENCE], tables=shown
    )
    return result, {name: not own for name, own in failed.items()}


def _table(checks: Mapping[str, Sequence[Check]]) -> pd.DataFrame:
    rows: dict[object, dict[str, object]] = {}
    for name, own in checks.items():
        for found in own:
            label, mark = found.metric.by["check"], " FAILED" * (found.passed is False)
            rows.setdefault(label, {"check": label})[name] = cell(found.metric) + mark
    return pd.DataFrame(rows.values(), columns=["check", *checks])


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
    guide, metrics, rows = bundled(), [], []
    for name, found in evidence.items():
        signs = signs_of(found, {"organism": name})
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
    caveat = "That is a count, of tiny models that share one task. It says nothing of real models."
    return Result("The reading guide", metrics, [finding], [caveat], tables=shown)
