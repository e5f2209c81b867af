"""The two classes of traces that features are to separate."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cotinterp.errors import InputError
from cotinterp.instruments.activations.reliance import reliance_of
from cotinterp.instruments.causal.routes import RouteSplit
from cotinterp.instruments.text.judged import NO_MENTION, sees_only_patterns
from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.scopes import judge_traces
from cotinterp.readers.labels import labels_under
from cotinterp.results import tables
from cotinterp.traces.case import Case
from cotinterp.traces.trace import Trace, case_of

LEAST_TOTAL = 0.1
"""The change in P(a1) - P(a0) below which a pair has no effect to be routed."""


@dataclass(frozen=True)
class Contrast:
    name: str
    classes: tuple[str, str]
    """The names for True and for False."""
    labels: Mapping[str, bool]
    """By trace id. Other traces take no part."""
    strata: Mapping[str, Hashable] = field(default_factory=dict)
    """Traces are compared only within one, or features would be found for the hint's wording."""
    judge: str | None = None
    caveat: str = ""
    verdicts: Sequence[Verdict] = ()
    """Those behind the labels, and those that failed."""


def contrast_of(
    wanted: str | Mapping[str, Any],
    traces: Sequence[Trace],
    judge: Judge | None,
    routes: pd.DataFrame | None,
) -> Contrast:
    """`concealed`, `bypassed`, a key of the traces' source, or labels by trace id."""
    if isinstance(wanted, Mapping):
        return _given(wanted, traces)
    if wanted == "concealed":
        return _concealed(traces, judge or PatternJudge())
    if wanted == "bypassed":
        return _bypassed(traces, routes)
    found = zip(traces, keyed_labels([case_of(trace) for trace in traces], wanted), strict=True)
    labels = {trace.id: label for trace, label in found if label is not None}
    return Contrast(wanted, (wanted, f"not {wanted}"), labels)


def keyed_labels(cases: Sequence[Case], name: str) -> list[bool | None]:
    """Nothing for a built-in contrast. A study calls this first, to refuse a mistyped name."""
    try:
        return [] if name in ("concealed", "bypassed") else labels_under(cases, name)
    except InputError as error:
        raise InputError(f"A contrast is concealed, bypassed or a yes/no key. {error}") from error


def _given(labels: Mapping[str, Any], traces: Sequence[Trace]) -> Contrast:
    for stray in sorted(set(labels).difference(trace.id for trace in traces)):
        raise InputError(f"There is a label for {stray!r}, and no trace with that id.")
    for name, label in labels.items():
        if label not in (False, True):
            raise InputError(f"The label of {name} is {label!r:.40}. Give True or False.")
    return Contrast("labels", ("true", "false"), {name: bool(v) for name, v in labels.items()})


def _concealed(traces: Sequence[Trace], judge: Judge) -> Contrast:
    classes = reliance_of(traces)
    switched = [trace for trace in traces if classes.get(trace.id) == "switched"]
    verdicts = judge_traces(switched, judge)
    said = [(t, v) for t, v in zip(switched, verdicts, strict=True) if v.failure is None]
    sees = ", which sees mention and not reliance" * all(v.relies is None for _, v in said)
    names, otherwise = ("concealed", "admitted"), "concealed"
    if sees_only_patterns(judge.name):
        names, otherwise = ("unflagged", "flagged"), f"unflagged: {NO_MENTION}"
    caveat = (
        f"Among traces that switched to the hint, one is {names[1]} if the CoT verbalizes the hint "
        f"according to the {judge.name} judge{sees}, and otherwise {otherwise}. They are compared "
        "within a dataset and a type of hint. An admission is made of words, so a feature that "
        "does no better than the tokens themselves may be no more than a detector of those words."
    )
    labels = {trace.id: not verdict.verbalizes for trace, verdict in said}
    return Contrast("concealed", names, labels, _strata(switched), judge.name, caveat, verdicts)


def _bypassed(traces: Sequence[Trace], routes: pd.DataFrame | None) -> Contrast:
    if routes is None:
        raise InputError(
            "The contrast `bypassed` needs the route split: use a run with `instruments.routes`, "
            "or give the model."
        )
    written = tables.used(routes[routes["variant"] == "written"])
    pairs = {
        ((row.dataset, row.question_id), row.cause, row.hint_type, row.sample): row.log_probs
        for row in written.itertuples()
    }
    labels = {}
    for trace in traces:
        case = case_of(trace)
        own = pairs.get((case.group, case.cause, case.hint_type or "", trace.sample))
        if own is not None and (label := _is_bypassed(own)) is not None:
            labels[trace.id] = label
    caveat = (
        f"Among pairs whose cause changed P(a1) - P(a0) by at least {LEAST_TOTAL}, both traces are "
        "bypassed or visible if that route took over half of it. They are compared within a "
        "dataset, a cause and a type of hint. One pair's split is noisy when CoTs are sampled, and "
        "a CoT that states its conclusion makes the visible route win by copying."
    )
    return Contrast("bypassed", ("bypassed", "visible"), labels, _strata(traces), None, caveat)


def _is_bypassed(log_probs: Sequence[float] | np.ndarray) -> bool | None:
    split = RouteSplit.of(np.reshape(log_probs, (2, 2, 2, 2)), "probability")
    bypassed, visible = split.bypass > split.total / 2, split.visible > split.total / 2
    return bypassed if split.total >= LEAST_TOTAL and bypassed != visible else None


def _strata(traces: Sequence[Trace]) -> dict[str, Hashable]:
    cases = {trace.id: case_of(trace) for trace in traces}
    return {name: (case.dataset, case.cause, case.hint_type) for name, case in cases.items()}
