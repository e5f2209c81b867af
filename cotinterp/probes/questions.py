"""Which traces are of one question, so that none is scored by something that was fitted to it."""

from collections.abc import Hashable, Sequence
from hashlib import sha256

from scipy.cluster.hierarchy import DisjointSet

from cotinterp.traces.trace import Trace


def _named(trace: Trace) -> Hashable:
    """Traces with no case are of one question if they have one prompt."""
    return trace.case.group if trace.case else tuple(trace.prompt_ids)


def question_key(trace: Trace) -> str:
    """By text and options where there are any, so that a renamed or shuffled set is known."""
    case = trace.case
    key = (case.question, sorted(case.options or ())) if case and case.question else _named(trace)
    return sha256(ascii(key).encode()).hexdigest()[:12]


def groups_of(traces: Sequence[Trace], given: Sequence[str | None] = ()) -> list[Hashable]:
    """Traces are kept together if they share an id, the question asked, or a `given` group."""
    linked, names = DisjointSet(), [("id", _named(trace)) for trace in traces]
    for name, trace, group in zip(names, traces, given or [None] * len(traces), strict=True):
        asked = trace.case and trace.case.question in trace.prompt
        for key in (name, asked and ("text", question_key(trace)), group and ("group", group)):
            if key:
                linked.add(key)
                linked.merge(name, key)
    return [linked[name] for name in names]
