"""Sentence importance by resampling, after Thought Anchors (Bogdan et al., arXiv 2506.19143).

The model writes on many times from before each step. Where its new step means something else,
the answers are set against those of the rollouts that begin after the step was kept.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from cotinterp import stats
from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.embedding import MINI_LM, Embedder, load_embedder
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, at_least
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.marks import importance_shading
from cotinterp.plots.charts import curves
from cotinterp.progress import costing
from cotinterp.results import Metric, Result, Split, tables
from cotinterp.results.tables import NO_ANSWER
from cotinterp.traces.answers.graders import Grader
from cotinterp.traces.trace import Trace, many

SAME_MEANING = 0.8
TEMPERATURE, TOP_P = 0.6, 0.95
"""As in the code of Thought Anchors."""
TRACES_SHOWN = 4
_SMOOTHING = 0.5
_SHUFFLES = 1000
_COLUMNS = ("kept", "step", "replacement", "cosine", "answer", "outcome")
_CAVEATS = (
    "Importance is KL(replaced, kept) between the answers' frequencies, each with half a count "
    "added. From few rollouts it is above zero by chance, so read it against the shuffled control. "
    "Intervals resample the rollouts of one trace, and p is not corrected for the number of steps. "
    "The embedder takes sentences that differ in a number or a negation for the same.",
    "The values are not those of Thought Anchors' code. That adds 1e-9 to each count, so that one "
    "answer seen on one side only can decide a step; it counts the resamples of the same meaning "
    "as kept; and it gives 0 where this is undefined. This is the divergence itself, not its "
    "logarithm, which their code takes for attention suppression.",
)


def measure_importance(
    model: Model,
    traces: Trace | Sequence[Trace],
    rollouts: int = 32,
    *,
    embedder: str | Embedder = MINI_LM,
    threshold: float = SAME_MEANING,
    grader: str | Grader = "math",
    budget: bool = False,
    cue: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float = TEMPERATURE,
    top_p: float | None = TOP_P,
    **sampling: Any,
) -> Result:
    """How much the answer depends on each step. A trace costs `rollouts` continuations a step.

    A replacement differs in meaning if its cosine with the step is under `threshold`. `embedder` is
    a hub id, a folder, or a function from sentences to vectors. `sampling` goes to `generate`.
    Every rollout is written under its trace's own edits.
    """
    writing = Writing(max_new_tokens, sampling | {"temperature": temperature, "top_p": top_p})
    asker, traces = Asker.of(model, grader, cue, budget), many(traces)
    result = summarize(run(asker, traces, rollouts, embedder, writing), threshold)
    return replace(result, marks=importance_shading(result, traces))


def run(
    asker: Asker,
    traces: Sequence[Trace],
    rollouts: int,
    embedder: str | Embedder,
    writing: Writing,
) -> pd.DataFrame:
    """A row for each rollout, which began after `kept` steps."""
    at_least(2, rollouts=rollouts)
    if not writing.options["temperature"]:
        raise InputError("Resampling needs a temperature above 0.")
    embed = load_embedder(embedder) if isinstance(embedder, str) else embedder
    rows, traces = asker.usable(traces)
    branches = [[Branch.after(t, n) for n in range(len(t.turns[-1].steps) + 1)] for t in traces]
    cost = rollouts * sum(len(b.trace.ids) - b.stop for own in branches for b in own)
    count = rollouts * sum(map(len, branches))
    with costing(f"Sampling {count:,} rollouts", cost + sum(len(trace.ids) for trace in traces)):
        for own in branches:
            at_once = max(256 // rollouts, 1)  # finished rollouts are dropped as they are read
            outcomes: list[str] = []
            for first in range(0, len(own), at_once):
                some = own[first : first + at_once]
                written = writing.fitted(traces).go_on(asker.model, some, rollouts)
                rows += _rows(asker, embed, some, first, written, outcomes)
    return tables.table_of(rows, *_COLUMNS).assign(sampling=_described(writing.options))


def _described(sampling: Mapping[str, Any]) -> str:
    neutral = {"temperature": None, "top_p": 1, "top_k": 0, "min_p": 0}
    used = (name for name, off in neutral.items() if sampling.get(name) not in (None, off))
    return " and ".join(f"{name} {sampling[name]:g}" for name in used)


def _rows(
    asker: Asker,
    embed: Embedder,
    branches: Sequence[Branch],
    first: int,
    written: Sequence[Trace],
    outcomes: list[str],
) -> Iterator[tables.Row]:
    """`outcomes` gathers one answer of each kind that the grader tells apart."""
    trace, rollouts = branches[0].trace, len(written) // len(branches)
    steps = [*trace.steps, ""][first : first + len(branches)]
    new = [_next_step(t, branches[i // rollouts].stop) for i, t in enumerate(written)]
    vectors = np.array(embed([text.strip() for text in (*steps, *new)]).tolist(), dtype=float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    for index, (rollout, answer) in enumerate(zip(written, asker.final(written), strict=True)):
        place, why = index // rollouts, "truncated" if rollout.truncated else NO_ANSWER
        outcome = next((known for known in outcomes if asker.same(trace, answer, known)), answer)
        outcomes += [outcome] if outcome is not None and outcome not in outcomes else []
        cosine = float(vectors[place] @ vectors[len(steps) + index]) if new[index] else 0.0
        texts = {
            "step": steps[place],
            "replacement": new[index],
            "answer": answer,
            "outcome": outcome,
            "forced": rollout.answer.state != "stated",
        }
        yield tables.row_of(
            trace, why * (answer is None), kept=first + place, cosine=cosine, **texts
        )


def _next_step(trace: Trace, position: int) -> str:
    """The first step that is written from this position on; empty if the answer comes at once."""
    texts = (trace.text(range(max(s.start, position), s.stop)) for s in trace.turns[-1].steps)
    return next((text for text in texts if any(map(str.isalnum, text))), "")


def summarize(table: pd.DataFrame, threshold: float) -> Result:
    metrics: list[Metric] = []
    findings: list[str] = []
    figures = []
    for name, rows in table.groupby("trace", sort=False):
        counts = tables.left_out("step_importance_left_out", rows, {"trace": name})
        steps = rows.dropna(subset="kept").groupby("kept")["step"].first().tolist()[:-1]
        own = [
            list(_of_step(tables.used(rows), threshold, {"trace": name, "step": number}))
            for number in range(1, len(steps) + 1)
        ]
        metrics += [*counts, *(metric for some in own for metric in some)]
        if len(findings) < TRACES_SHOWN:
            findings.append(f"In {name}, {_finding(own, steps)}{tables.told(counts, 'rollouts')}")
            names = ("replaced by another meaning", "the same rollouts, shuffled", "any resample")
            series = {n: {str(i): m[k] for i, m in enumerate(own, 1)} for k, n in enumerate(names)}
            figures += [curves(series, f"Importance in {name}", "step", "KL, in nats")] * bool(own)
    findings = [*findings, _sampled(table)] if findings else ["There were no traces to resample."]
    return Result("Step importance by resampling", metrics, findings, _CAVEATS, figures, table)


def _sampled(table: pd.DataFrame) -> str:
    """How the rollouts were drawn, beside how Thought Anchors draws them."""
    theirs = _described({"temperature": TEMPERATURE, "top_p": TOP_P})
    used = table.reindex(columns=["sampling"])["sampling"].fillna(
        "the settings in the run's config"
    )
    if set(used) == {theirs}:
        return f"The rollouts were sampled with {theirs}, as in Thought Anchors."
    ours = ", or ".join(dict.fromkeys(used))
    return f"The rollouts were sampled with {ours}. Thought Anchors samples with {theirs}."


def _of_step(rows: pd.DataFrame, threshold: float, by: Split) -> Iterator[Metric]:
    """Importance, its control, the same over all resamples, p, and how many resamples differed."""
    resampled, kept = (rows[rows["kept"] == int(by["step"]) + n] for n in (-1, 0))
    replaced = resampled[resampled["cosine"] < threshold]
    found, chance, p = _compare(replaced, kept, "no resample differed in meaning")
    yield Metric.of("step_importance", found, by)
    yield Metric.of("step_importance", chance, {**by, "control": "shuffled"})
    yield Metric.of("step_resampling_importance", _compare(resampled, kept, NO_ANSWER)[0], by)
    yield Metric.of("step_importance_p", p, by)
    yield Metric.count("step_resamples_differing", len(replaced), len(resampled), by)


def _compare(replaced: pd.DataFrame, kept: pd.DataFrame, empty: str) -> list[stats.Estimate]:
    count = len(replaced) + len(kept)
    if replaced.empty or kept.empty:
        return [stats.undefined(count, empty if replaced.empty else NO_ANSWER)] * 3
    outcomes = pd.get_dummies([*replaced["outcome"], *kept["outcome"]]).to_numpy(float)
    sides = np.arange(count) < len(replaced)
    found = stats.bootstrap(partial(_divergence, outcomes, sides[None]), range(count))
    shuffled = np.random.default_rng(0).permuted(np.tile(sides, (_SHUFFLES, 1)), axis=1)
    null = _divergence(outcomes, shuffled, np.ones((_SHUFFLES, count)))
    p = (1 + int((null >= (found.value or 0) - 1e-12).sum())) / (1 + _SHUFFLES)
    chance = stats.Estimate(
        float(null.mean()), count, 0.0, float(max(np.quantile(null, 0.95), null.mean()))
    )
    return [found.within(0, np.inf), chance, stats.Estimate(p, count)]


def _divergence(
    outcomes: Float[np.ndarray, "item outcome"],
    sides: Bool[np.ndarray, "_ item"],
    times: stats.Weights,
) -> Float[np.ndarray, " resample"]:
    counts = [(times * side) @ outcomes + _SMOOTHING for side in (sides, ~sides)]
    replaced, kept = (own / own.sum(axis=1, keepdims=True) for own in counts)
    return (replaced * np.log(replaced / kept)).sum(axis=1)


def _finding(own: Sequence[Sequence[Metric]], steps: Sequence[str]) -> str:
    defined = [
        (metrics, step)
        for metrics, step in zip(own, steps, strict=True)
        if metrics[0].value is not None
    ]
    if not defined:
        return "importance is undefined at every step: no answered resample differed in meaning."
    (found, chance, _, p, _), text = max(
        defined, key=lambda d: (d[0][0].value or 0) - (d[0][1].value or 0)
    )
    return (
        f"step {found.by['step']} of {len(steps)} ({text.strip()[:80]!r}) is the furthest above "
        f"chance: {found.show()} against {chance.value:.2f} when shuffled, p = {p.show('.3f')}. "
        f"Importance is undefined at {len(steps) - len(defined)} steps."
    )
