"""Writing traces again under an edit, and judging them: what steering and SAE edits share.

The model is gone by the time the judge reads, so each new text is stored in the instrument's table.
"""

from collections.abc import Sequence

import pandas as pd

from cotinterp.instruments.text.judged import is_unfinished, judge_rewritten
from cotinterp.judges.judge import Judge, Verdict
from cotinterp.judges.scopes import judged_case, scope_text
from cotinterp.results import tables
from cotinterp.store.checksums import checksum
from cotinterp.traces.trace import Trace, case_of


def one_for_each_prompt(traces: Sequence[Trace]) -> list[Trace]:
    """Return the first trace of each prompt. One written under other edits counts as another."""
    first: dict[tuple, Trace] = {}
    for trace in traces:
        edits = []
        for edit in trace.edits:
            values = None if edit.values is None else checksum(edit.values)
            edits.append((edit.kind, edit.site, edit.span, edit.name, values))
        first.setdefault((case_of(trace).group, tuple(trace.prompt_ids), *edits), trace)
    return list(first.values())


def written_columns(trace: Trace, answer: str | None) -> tables.Row:
    """Return a new trace's answer, CoT and reply, and whether each text was cut off.

    A trace that was given a forced `answer` does not count as cut: it is judged as written.
    """
    return {
        "answer": answer,
        "cot": scope_text(trace, "cot"),
        "reply": scope_text(trace, "actions"),
        "cot_cut": answer is None and is_unfinished(trace, "cot"),
        "reply_cut": answer is None and is_unfinished(trace, "actions"),
    }


def judge_column(
    rows: pd.DataFrame,
    text: str,
    traces: Sequence[Trace],
    judge: Judge,
    presumed_cut: pd.Series | bool = False,
) -> tuple[pd.Series, list[Verdict]]:
    """Judge the column "cot" or "reply", in the rows that have it, against their `traces`' cases.

    Returns whether each text verbalizes, by the rows' index, and the verdicts. It is NaN where the
    judge failed, and for a no on a text that was cut off. Tables of version 0.1.0 have no replies,
    and do not say which texts were cut: there `presumed_cut` does.
    """
    rows = rows.reindex(columns=["trace", text, f"{text}_cut"])
    cut = rows[f"{text}_cut"].eq(True) | (rows[f"{text}_cut"].isna() & presumed_cut)
    rows = rows.dropna(subset=text)
    cases = {trace.id: judged_case(trace) for trace in traces}
    return judge_rewritten(rows[text], cut[rows.index], [cases[i] for i in rows["trace"]], judge)
