"""A user's labels, joined to traces: what is predicted, from which tokens, in which groups."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cotinterp.causal.tables import check_distinct
from cotinterp.errors import InputError, unknown
from cotinterp.probes.place import groups_of
from cotinterp.probes.probe import question_keys
from cotinterp.probes.target import Target
from cotinterp.tasks.probe_labels import Labelled, as_flags, as_numbers
from cotinterp.traces.trace import Trace

MOST_CLASSES = 100
_MISSING = {"na", "n/a", "#n/a", "nan", "none", "null", "?", "-"}


@dataclass(frozen=True)
class Example:
    trace: Trace
    row: Labelled

    @property
    def tokens(self) -> list[int]:
        """Of the row's own span."""
        span = self.row.span
        return list(self.trace.span(span) if isinstance(span, str) else span or ())


def examples_of(traces: Sequence[Trace], rows: Sequence[Labelled]) -> list[Example]:
    """In the order of the traces, so that the order of the rows changes nothing."""
    check_distinct(traces)
    places = {trace.id: index for index, trace in enumerate(traces)}
    if strays := [row for row in rows if row.id not in places]:
        raise InputError(
            f"{len(strays)} of {len(rows)} labels are for no trace here, such as {strays[0].id!r} "
            f"on {strays[0].place}." + "".join(f" An id looks like {t.id!r}." for t in traces[:1])
        )
    ordered = sorted(rows, key=lambda row: (places[row.id], str(row.span)))
    found = [Example(traces[places[row.id]], row) for row in ordered]
    for example in found:
        span, length = example.row.span, len(example.trace.ids)
        if isinstance(span, range) and span.stop > length:
            raise InputError(
                f"{example.row.place}: the span ends at {span.stop}, and its trace has {length} "
                "tokens. Spans count tokens from the start of the prompt, not characters."
            )
    return found


def joined_groups(examples: Sequence[Example]) -> list[Hashable]:
    """Examples that share a question, its text or a given group are all kept together."""
    traces, linked = [example.trace for example in examples], DisjointSet()
    keys = [
        [("id", group), ("text", text), *([("group", e.row.group)] if e.row.group else [])]
        for e, group, text in zip(examples, groups_of(traces), question_keys(traces), strict=True)
    ]
    for own in keys:
        for key in own:
            linked.add(key)
            linked.merge(own[0], key)
    return [linked[own[0]] for own in keys]


def target_of(labels: Sequence[str], kind: str | None, positive: str | None) -> Target:
    """Yes or no, numbers, or classes. Of two classes the rarer is by default the positive one."""
    known = [label for label in labels if label not in _MISSING]
    if len(known) < len(labels) and (as_flags(known) or as_numbers(known)):
        odd = next(label for label in labels if label in _MISSING)
        raise InputError(f"One label is {odd!r}. Leave a label empty where there is none.")
    if (flags := as_flags(labels)) is not None:
        labels = ["yes" if flag else "no" for flag in flags]
        chosen = as_flags([str(positive or "yes").casefold()])
        positive = positive if chosen is None else "yes" if chosen[0] else "no"
    elif (numbers := as_numbers(labels)) is not None:
        whole = all(number.is_integer() for number in numbers)
        if kind == "ridge" or (kind is None and not whole):
            return Target(np.array(numbers))
        if not whole or (kind is None and len(set(numbers)) > 2):
            raise InputError(
                "The labels are numbers. Set the kind to ridge to predict them or, if they are "
                "whole and stand for classes, to logistic."
            )
        labels = [str(int(number)) for number in numbers]
    sizes = Counter(labels) if flags is None else {"yes": 0, "no": 1}
    if len(sizes) > MOST_CLASSES:
        raise InputError(f"The labels have {len(sizes):,} classes; the limit is {MOST_CLASSES}.")
    first = min(sorted(sizes), key=sizes.__getitem__) if positive is None else positive.casefold()
    if first not in sizes or (positive is not None and len(sizes) != 2):
        raise InputError(f"{unknown('positive class', first, sizes)} It must be one of two.")
    classes = sorted(sizes, key=lambda name: (len(sizes) == 2 and name != first, name))
    codes = np.array([classes.index(label) for label in labels], dtype=int)
    return Target(codes, tuple(classes), binary=len(classes) == 2)
