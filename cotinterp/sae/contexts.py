"""The tokens on which a feature is most active, with the text around them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cotinterp.sae.choosing import Examples
from cotinterp.traces.trace import Trace

SHOWN = 3
_BEFORE, _AFTER = 10, 4
_COLUMNS = ("feature", "value", "before", "token", "after", "trace")


def top_tokens(examples: Examples, feature: int) -> str:
    """With the number of questions in which the feature peaks on each."""
    tally = Counter(trace.tokens[place] for _, trace, place in _peaks(examples, feature))
    return ", ".join(f"{token!r} ({count})" for token, count in tally.most_common(SHOWN))


def top_contexts(examples: Examples, features: Sequence[int]) -> pd.DataFrame:
    rows = []
    for feature in features:
        for value, trace, place in _peaks(examples, feature)[:SHOWN]:
            turn = next(turn for turn in trace.turns if place < turn.stop)
            before = trace.text(range(max(place - _BEFORE, turn.start), place))
            after = trace.text(range(place + 1, min(place + 1 + _AFTER, turn.stop)))
            rows.append((feature, value, before, repr(trace.tokens[place]), after, trace.id))
    return pd.DataFrame(rows, columns=_COLUMNS)


def _peaks(examples: Examples, feature: int) -> list[tuple[float, Trace, int]]:
    """Each question's highest value, with its trace and position, the highest first."""
    best: dict[str, tuple[float, Trace, int]] = {}
    rows = examples.table.itertuples()
    for key, trace, row in zip(examples.keys, examples.traces, rows, strict=True):
        for at in np.flatnonzero(row.features == feature):
            if key not in best or row.peaks[at] > best[key][0]:
                best[key] = float(row.peaks[at]), trace, int(row.places[at])
    return sorted(best.values(), key=lambda peak: -peak[0])
