"""Knowing a question again in another run, and holding questions out.

A question is known by a digest of its words, since its id and its set's name may change.
"""

from collections.abc import Collection, Sequence
from hashlib import sha256

from cotinterp.traces.trace import Trace


def digests(traces: Sequence[Trace]) -> frozenset[str]:
    return frozenset(map(_digest, traces))


def question_keys(traces: Sequence[Trace]) -> list[str]:
    """One key for all variants of a question, though the two sides of a pair differ in words."""
    return [min(own) for own in _of_each_group(traces)]


def among(traces: Sequence[Trace], known: Collection[str]) -> list[bool]:
    """Whether any variant of each trace's question is one of those `known`."""
    return [any(digest in known for digest in own) for own in _of_each_group(traces)]


def shuffled(keys: Collection[str], seed: int) -> list[str]:
    """The distinct keys, in an order that does not depend on the order given."""
    return sorted(set(keys), key=lambda key: sha256(f"{seed}/{key}".encode()).digest())


def _of_each_group(traces: Sequence[Trace]) -> list[set[str]]:
    groups: dict[object, set[str]] = {}
    found = []
    for trace in traces:
        digest = _digest(trace)
        found.append(groups.setdefault(trace.case.group if trace.case else digest, set()))
        found[-1].add(digest)
    return found


def _digest(trace: Trace) -> str:
    if (case := trace.case) is None:
        content: object = trace.prompt_ids
    else:
        content = case.question.casefold().split() or case.group
    return sha256(ascii(content).encode()).hexdigest()[:16]
