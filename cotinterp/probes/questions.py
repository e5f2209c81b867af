"""Which traces are of one question, so that none is scored by something that was fitted to it.

Probes and SAEs know a question again by one rule, which errs on the side of "the same": by its
words, whatever their case and spacing, its options, its id or the name of its set. They store
`digests_of` their training traces, and `among` looks traces up there.

Within one sample, `groups_of` says which traces must share a fold of a probe. It goes by the same
digest, but keeps apart the questions whose options differ, so that a set in which each asks "Which
of these is true?" can still be cross-validated.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from hashlib import sha256
from itertools import pairwise
from os.path import commonprefix

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.cluster.hierarchy import DisjointSet

from cotinterp.tasks.known import task_of
from cotinterp.traces.trace import Trace

_FAMILY = (4, 32)
"""A beginning is a preamble if more examples have it than a tenth of all, held between these."""
_SHORT, _LONG = 10, 64
"""Past the preamble, variants share `_LONG` characters; or `_SHORT`, and no fewer than differ."""


def digests_of(traces: Sequence[Trace]) -> frozenset[str]:
    """Return the digests of these traces' questions, for a probe or an SAE to store."""
    return frozenset(map(_wording_digest, traces))


def among(traces: Sequence[Trace], known: Collection[str]) -> list[bool]:
    """Return for each trace whether it, or another here with its id, asks a `known` question.

    A probe saved by version 0.1.0 holds each `question_key`, so those are recognised too.
    """
    digests = set(known)
    seen = {_id_of(t) for t in traces if {_wording_digest(t), question_key(t)} & digests}
    return [_id_of(trace) in seen for trace in traces]


def wording_keys(traces: Sequence[Trace]) -> list[str]:
    """Return a digest for each trace that all with its id share, as the two sides of a pair do."""
    digests = defaultdict(list)
    for trace in traces:
        digests[_id_of(trace)].append(_wording_digest(trace))
    least = {name: min(listed) for name, listed in digests.items()}
    return [least[_id_of(trace)] for trace in traces]


def shuffled(keys: Collection[str], seed: int) -> list[str]:
    """Return the distinct keys, in a random order that does not depend on the order given."""
    return sorted(set(keys), key=lambda key: sha256(f"{seed}/{key}".encode()).digest())


def question_key(trace: Trace) -> str:
    """Return a digest of the exact text and the set of options, which no other trace affects.

    It deals out what must be the same in every shard and checkpoint, such as a random direction.
    """
    case = trace.case
    key = (case.question, sorted(case.options or ())) if case and case.question else _id_of(trace)
    return sha256(ascii(key).encode()).hexdigest()[:12]


def _wording_digest(trace: Trace) -> str:
    """A digest of the question's words. With no text there is only its id, or else the prompt."""
    case = trace.case
    words = (case.question.casefold().split() or case.group) if case else trace.prompt_ids
    return sha256(ascii(words).encode()).hexdigest()[:16]


def _id_of(trace: Trace) -> Hashable:
    """The question's set and id. Traces with no case are of one question if their prompts agree."""
    return trace.case.group if trace.case else tuple(trace.prompt_ids)


def groups_of(
    traces: Sequence[Trace], given: Sequence[str | None] = (), by_text: bool = False
) -> list[Hashable]:
    """Return each trace's group: those that share an id, the question asked, or a `given` group.

    With `by_text`, so do those that read as variants of one example, such as a contrast pair.
    """
    names = [("id", _id_of(trace)) for trace in traces]
    linked = DisjointSet(names)
    for name, trace, group in zip(names, traces, given or [None] * len(traces), strict=True):
        links: list[Hashable] = [("group", group)] if group else []
        if trace.case and trace.case.question in trace.prompt:
            links.append((_wording_digest(trace), *sorted(trace.case.options or ())))
        for link in links:
            linked.add(link)
            linked.merge(name, link)
    if by_text:
        distinct = {}
        for name, trace in zip(names, traces, strict=True):
            if not task_of(trace.case):  # a task's problems are all alike, and a pair has one id
                distinct[linked[name], _without_hint(trace)] = trace.completion
        groups = [group for group, _ in distinct]
        examples = [(prompt, reply) for (_, prompt), reply in distinct.items()]
        # Prompts that share a long ending count too, as under two opposite instructions.
        backwards = [(prompt[::-1], "") for prompt, _ in examples]
        for first, second in [*_sharing_a_start(examples), *_sharing_a_start(backwards)]:
            linked.merge(groups[first], groups[second])
    return [linked[name] for name in names]


def _without_hint(trace: Trace) -> str:
    """The prompt or, if it has a hint, its question. Unrelated questions share a hint's wording."""
    case = trace.case
    if not (case and case.hint_type):
        return trace.prompt
    asked = case.question and case.question in trace.prompt
    text = "\n".join([case.question, *(case.options or ())]) if asked else trace.prompt
    return text.replace(case.hint_text or "", "")


def _sharing_a_start(examples: Sequence[tuple[str, str]]) -> Iterator[tuple[int, int]]:
    """Yield the indices of pairs of examples, each a prompt and a reply, that begin alike.

    A beginning that many examples have is a preamble, and only what follows it counts. Each text is
    compared with its neighbours in sorted order, so the cost is n log n.
    """
    texts = ["".join(example) for example in examples]
    most = min(max(len(texts) // 10, _FAMILY[0]), _FAMILY[1])
    if len(texts) <= most:
        return
    neighbours = list(pairwise(sorted(range(len(texts)), key=texts.__getitem__)))
    shared = np.array([_shared(texts[first], texts[second]) for first, second in neighbours])
    # What `most` + 1 sorted texts share is the least that two neighbours among them share. A pair's
    # preamble is the longest such beginning, of the runs that hold the pair.
    of_runs = sliding_window_view(shared, most).min(axis=1)
    preambles = sliding_window_view(np.pad(of_runs, most - 1), most).max(axis=1)
    for (first, second), length, preamble in zip(neighbours, shared, preambles, strict=True):
        a, b = examples[first][0], examples[second][0]
        if a == b and len(a) <= preamble:  # the prompt is all preamble, so the replies decide
            a, b = texts[first], texts[second]
        rest = min(len(a), len(b)) - length
        differing = rest - _shared(a[length:][::-1], b[length:][::-1])
        stem = length - preamble
        if stem >= _LONG or stem >= max(differing, _SHORT) or (stem > 0 and a == b):
            yield first, second


def _shared(first: str, second: str) -> int:
    """The length of the beginning that two texts share."""
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are not paths
