"""The places in a trace that a probe can read, and the answer that would be forced there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from cotinterp.engine.model import Model
from cotinterp.errors import unknown
from cotinterp.probes.features import POOLS
from cotinterp.probes.weights import ATTENTION
from cotinterp.results import Metric
from cotinterp.traces.answers.parsing import stated_answer
from cotinterp.traces.spans import DENSE_STEPS, SPAN_NAMES, named_span, spaced_steps
from cotinterp.traces.trace import Trace

BEFORE_ACT = "before_act"
OWN_SPAN = "span"
"""Each example comes with its tokens."""
EMBEDDING = "blocks.0.hook_resid_pre"
_DEFAULT_LAYERS = 8


@dataclass(frozen=True)
class Position:
    """One token, at the end of the prompt or of a step; or a span, with the way it is pooled."""

    name: str
    step: int | None = None
    """How many steps come before it; None for all that the trace has."""
    span: str | None = None
    pool: str = "last"

    @staticmethod
    def named(name: str) -> "Position":
        """`before_cot`, `step_3`, `cot_end`, or `SPAN:POOL`, whose pool is by default the mean."""
        if name in ("before_cot", "cot_end"):
            return Position(name, 0 if name == "before_cot" else None)
        if step := re.fullmatch(r"step_([1-9]\d{0,8})", name):
            return Position(name, int(step[1]))
        span, _, pool = name.partition(":")
        if span not in (spans := (*SPAN_NAMES, BEFORE_ACT, OWN_SPAN)):
            raise unknown("position", span, ("before_cot", "step_1", "cot_end", *spans))
        if (pool := pool or "mean") not in (*POOLS, ATTENTION):
            raise unknown("pool", pool, POOLS)
        return Position(f"{span}:{pool}", span=span, pool=pool)

    def step_in(self, trace: Trace) -> int | None:
        """None if the trace has no such step."""
        count = len(trace.turns[-1].steps)
        if self.step is None:
            return count or None
        return self.step if self.step <= count else None

    def tokens(self, trace: Trace) -> list[int]:
        """In the last turn or its prompt. Empty if the trace has no such place."""
        if self.span == BEFORE_ACT:
            return [p for step in trace.turns[-1].steps[: steps_before_act(trace)] for p in step]
        if self.span is not None:
            return [] if self.span == OWN_SPAN else list(named_span(self.span, trace.turns[-1:]))
        return [] if (step := self.step_in(trace)) is None else [token_after(trace, step)]

    def capture(self, traces: Sequence[Trace]) -> str:
        """What follows a site's name in the least capture that holds it for these traces."""
        if self.step == 0:
            return "@prompt_end"
        if self.span is None:
            spaced = self.step is None or self.step in spaced_steps(self.step)
            return "@spaced_steps" if spaced else "@step_ends"
        if self.span in (BEFORE_ACT, OWN_SPAN):
            return "@cot" if self.span == BEFORE_ACT else ""
        whole = self.pool == ATTENTION or any(len(trace.turns) > 1 for trace in traces)
        return f"@{self.span}" + ("" if whole else f":{self.pool}")


EVERY_STEP = (Position("before_cot", 0), Position.named(f"step_ends:{ATTENTION}"))
"""What an instrument must hold if it may read the end of any step."""


def token_after(trace: Trace, steps: int) -> int:
    """The last token of that many steps; for none, the prompt's."""
    turn = trace.turns[-1]
    return (turn.steps[steps - 1].stop if steps else turn.start) - 1


def steps_before_act(trace: Trace) -> int:
    """Before the first that states an answer outright, or that comes after a tool call."""
    turn, options = trace.turns[-1], trace.case.options if trace.case else None
    called = turn.calls[0].start if turn.calls else turn.stop
    acts = (s.start > called or stated_answer(trace.text(s), options) for s in turn.steps)
    return next((index for index, acted in enumerate(acts) if acted), len(turn.steps))


def positions(most_steps: int, dense_steps: int) -> list[Position]:
    """Before the CoT; after each of the first steps, then at widening gaps; and at its end."""
    steps = [Position(f"step_{step}", step) for step in spaced_steps(most_steps, dense_steps)]
    return [Position("before_cot", 0), *steps, Position("cot_end", None)]


def probed_span(dense_steps: int) -> str:
    """The least span that holds those positions: some 25 tokens of the longest CoT, by default."""
    return "spaced_steps" if dense_steps == DENSE_STEPS else "step_ends"


def default_layers(n_layers: int) -> list[int]:
    """Up to eight, evenly spaced and ending at the last."""
    parts = range(1, _DEFAULT_LAYERS + 1)
    return sorted({-(-n_layers * part // _DEFAULT_LAYERS) - 1 for part in parts})


def layer_site(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def probe_captures(layers: Sequence[int], *spans: str) -> list[str]:
    """The prompt's end and these spans, at the embedding and after each layer."""
    sites = [EMBEDDING, *map(layer_site, layers)]
    return [f"{site}@{span}" for site in sites for span in ("prompt_end", *spans)]


def study_captures(
    model: Model, layers: Sequence[int] | None, spans: Sequence[str] = ()
) -> list[str]:
    """The captures of `probe_captures`, by default after eight evenly spaced layers."""
    return probe_captures(layers or default_layers(model.n_layers), *spans)


def probed(traces: Sequence[Trace]) -> list[Trace]:
    """The traces whose answer is one of a set of options."""
    return [t for t in traces if t.case and t.case.options and t.answer.value is not None]


def read_forced(
    model: Model, traces: Sequence[Trace], dense_steps: int, cue: str | None = None
) -> pd.DataFrame:
    """Each option's probability if the answer were forced at each probed position."""
    traces = probed(traces)
    steps = [
        sorted({p.step_in(trace) or 0 for p in positions(len(trace.steps), dense_steps)})
        for trace in traces
    ]
    readouts = model.read_answers(traces, steps=steps, cue=cue)
    rows = [
        (trace.id, step, probabilities)
        for trace, readout in zip(traces, readouts, strict=True)
        for step, probabilities in zip(readout.steps, readout.probabilities.tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=("trace_id", "step", "probabilities"))


def unprobed(
    traces: Sequence[Trace], kept: Sequence[Trace], target: str
) -> tuple[Metric, list[str]]:
    """The count of those that were not kept, and the sentence for it if there are any."""
    lost = Metric.count(
        "examples_left_out", len(traces) - len(kept), len(traces), {"target": target}
    )
    told = f"{lost.value} of {lost.n} traces are left out for want of options or of an answer."
    return lost, [told] if lost.value else []
