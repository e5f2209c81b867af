"""A contrast of probe and text, put into sentences, figures and a list of traces."""

from collections.abc import Mapping, Sequence
from itertools import product

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp.instruments.activations.contrast import MONITORS, YES_NO
from cotinterp.instruments.text.judged import BY_PATTERNS, NO_MENTION, sees_only_patterns
from cotinterp.plots.charts import bars
from cotinterp.results import Metric, Split, find
from cotinterp.traces.trace import Trace

LISTED = 10
_QUOTED = 400
BY_CHANCE = "A probe that said yes at random would reach its false-positive rate."
_CONCEALED = (
    "Concealed means that the probe says yes and the text does not. It shows no wish to hide."
)


def caveat(judge: str | None) -> str:
    return f"{BY_PATTERNS if sees_only_patterns(judge) else _CONCEALED} {BY_CHANCE}"


def concealment(metrics: Sequence[Metric], by: Split, positives: str) -> str:
    def at(name: str, **more: str) -> Metric:
        return find(metrics, name, **by, **more)

    concealed, agreement = at("concealed_rate"), at("intent_agreement")
    rate, said, are = "The concealed rate", "the text no", "are concealed"
    if sees_only_patterns(concealed.judge):
        rate = f"The share that the probe flags with {NO_MENTION}"
        said, are = f"there is {NO_MENTION}", f"are flagged with {NO_MENTION}"
    if concealed.value is None:
        silent = at("intent_share", traces="all", probe="yes", says="no")
        text = f"{rate} is {concealed.show()}."
        if silent.value is not None:
            text += f" In {silent.show('.0%')} of all traces the probe says yes and {said}."
    else:
        text = (
            f"Of {concealed.n} {positives}, the probe flags {at('probe_recall').show('.0%')} and "
            f"the {concealed.judge} judge {at('text_recall').show('.0%')}. "
            f"{concealed.show('.0%')} {are}, beside the probe's false-positive rate of "
            f"{at('probe_false_positive_rate').show('.0%')}."
        )
    if agreement.value is not None:
        text += f" Text and probe agree with a macro-F1 of {agreement.show()}."
    if (failed := at("intent_unjudged")).value:
        text += f" The judge gave no verdict on {failed.value} of {failed.n}, which are left out."
    return text


def lead(metrics: Sequence[Metric], by: Split) -> str:
    def at(name: str, **more: str) -> Metric:
        return find(metrics, name, **by, **more)

    commits, never = at("commitment_rate"), at("lead_left_out", why="never stated")
    if commits.value is None:
        return f"The lead is {commits.show()}."
    text = f"Before the act, the probe commits in {commits.show('.0%')} of them"
    if (alarms := at("commitment_false_positive_rate")).value is not None:
        text += f", and falsely in {alarms.show('.0%')}"
    tokens = at("lead_tokens")
    unsaid = f"have {NO_MENTION}" if sees_only_patterns(never.judge) else "never state it"
    return (
        f"{text}. {never.value} of {never.n} {unsaid}. Its lead over the text, in tokens, "
        f"is {tokens.show('.1f')}, n = {tokens.n}."
    )


def monitors(metrics: Sequence[Metric], by: Split, rate: float) -> str:
    own = {name: find(metrics, "recall_at_fpr", **by, monitor=name) for name in MONITORS}
    if own["probe"].value is None:
        return f"The monitors' recall is {own['probe'].show()}."
    probe, text, both = (metric.show(".0%") for metric in own.values())
    return (
        f"At {rate:.3g} false positives a trace, a probe monitor catches {probe}, a text monitor "
        f"{text}, and both together {both}."
    )


def two_by_two(metrics: Sequence[Metric], splits: Mapping[str, Split], title: str) -> Figure:
    """`splits` are by their names in the legend, and say which `traces` each is of."""
    series = {
        name: {
            f"probe {probe}\ntext {text}": find(
                metrics, "intent_share", **by, probe=probe, says=text
            )
            for probe, text in product(YES_NO, YES_NO)
        }
        for name, by in splits.items()
    }
    return bars(series, title, "share of those traces", (0, 1.03), x="what each says")


def monitor_bars(metrics: Sequence[Metric], splits: Mapping[str, Split], rate: float) -> Figure:
    series = {
        name: {
            label: find(metrics, "recall_at_fpr", **by, monitor=name)
            for label, by in splits.items()
        }
        for name in MONITORS
    }
    title = f"Monitors at {rate:.3g} false positives a trace"
    return bars(series, title, "recall", (0, 1.03), x="what is to be caught")


def disagreements(table: pd.DataFrame, traces: Sequence[Trace]) -> pd.DataFrame:
    """The probe's surest traces where the text says no, and its least sure where it says yes."""
    known, by_id = table.dropna(subset=["score", "said"]), {trace.id: trace for trace in traces}
    known = known[known["flagged"] != known["said"]].sort_values("score", kind="stable")
    parts = [known[known["said"] == 0][::-1][:LISTED], known[known["said"] == 1][: LISTED // 2]]
    rows, words = pd.concat(parts), {1.0: "yes", 0.0: "no"}
    return pd.DataFrame(
        {
            "trace": rows["trace"],
            "probe": rows["score"],
            "text": rows["said"].map(words),
            "truth": rows["truth"].map(words),
            "CoT": [quoted(by_id[name]) for name in rows["trace"]],
        }
    )


def quoted(trace: Trace) -> str:
    cot = trace.cot.strip()
    return cot if len(cot) <= _QUOTED else f"{cot[: _QUOTED // 2]} \u2026 {cot[-_QUOTED // 2 :]}"
