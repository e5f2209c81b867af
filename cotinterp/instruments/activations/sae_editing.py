"""Running traces with some features edited inside the CoT: with its text fixed, or written anew."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.model import Model
from cotinterp.instruments.activations.steering import one_for_each_prompt, written_texts
from cotinterp.instruments.causal.pairs import find_pairs
from cotinterp.instruments.causal.routes import target
from cotinterp.probes.features import rows_at
from cotinterp.results import tables
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE, FeatureEdit, Rows
from cotinterp.sae.encoding import NO_COT, SEEN
from cotinterp.sae.matching import FeatureSet
from cotinterp.traces.edits import Edit
from cotinterp.traces.trace import Trace, case_of

KINDS = ("ablate", "patch")
UNEDITED = FeatureSet("", 0, ())
WHOLE = FeatureSet("", 1, ())
"""Beside an ablation, the SAE's reconstruction with no error; beside a patch, the whole donor."""
_COLUMNS = ("text", "sample", "group", "draw", "features", "probability", "size", "answer", "cot")
_TRACES_AT_ONCE = 32


def subjects(traces: Sequence[Trace]) -> list[Trace]:
    """The hinted traces of a question if it has any, otherwise all; never picked by outcome."""
    hinted = {case_of(trace).group for trace in traces if case_of(trace).arm == "hinted"}
    return [t for t in traces if case_of(t).arm == "hinted" or case_of(t).group not in hinted]


@dataclass(frozen=True)
class Editor:
    model: Model
    sae: SAE
    sets: Sequence[FeatureSet]
    kind: str
    seen: frozenset[str]
    writing: Writing | None = None
    """How CoTs are written anew under each ablation, if they are."""
    force: Collection[str] = ()

    def run(self, traces: Sequence[Trace]) -> pd.DataFrame:
        """A row for each of the `subjects` and each set of features, or why it was left out."""
        traces = subjects(traces)
        known = dict(zip((t.id for t in traces), questions.among(traces, self.seen), strict=True))
        new = [trace for trace in traces if not known[trace.id]]
        partners = _partners(new) if self.kind == "patch" else {}
        rows, by_target = [], defaultdict(list)
        for trace in traces:
            if why := SEEN if known[trace.id] else self._obstacle(trace, partners):
                rows.append(tables.row_of(trace, why, text="fixed"))
            else:
                by_target[target(case_of(trace))].append(trace)
        for own in by_target.values():
            for start in range(0, len(own), _TRACES_AT_ONCE):
                rows += self._fixed(own[start : start + _TRACES_AT_ONCE], partners)
        if self.writing and new:
            rows += self._regenerated(new, self.writing)
        return tables.table_of(rows, *_COLUMNS, "cot_cut", "cot_tokens")

    def _obstacle(self, trace: Trace, partners: Collection[str]) -> str:
        case, last = case_of(trace), f"blocks.{self.model.n_layers - 1}."
        obstacles = {
            "no later layer could carry the edit to the answer": self.sae.site.startswith(last)
            and not self.sae.site.endswith("resid_pre"),
            "neither a hint nor a right answer": not (case.hint_answer or case.answer),
            "truncated": trace.answer.state == "truncated" and "truncated" not in self.force,
            NO_COT: not trace.turns[-1].steps,
            "no partner": self.kind == "patch" and trace.id not in partners,
        }
        return next((why for why, applies in obstacles.items() if applies), "")

    def _fixed(self, traces: Sequence[Trace], partners: dict[str, Trace]) -> list[tables.Row]:
        """For traces with one target. A prompt is run once, however many edits follow it."""
        own = self._cot_rows(traces, traces)
        donors = self._cot_rows(traces, [partners[t.id] for t in traces]) if partners else None
        runs = [
            (trace, features, edit, own[index])
            for index, trace in enumerate(traces)
            for features, edit in self._edits(trace, own[index], donors[index] if donors else None)
        ]
        readouts = self.model.read_answers(
            [_also_edited(trace, edit) for trace, _, edit, _ in runs],
            [target(case_of(traces[0]))],
        )
        return [
            _row(trace, features, "fixed")
            | {"probability": float(readout.probabilities[0, 0]), "size": _size(edit, rows)}
            for (trace, features, edit, rows), readout in zip(runs, readouts, strict=True)
        ]

    def _edits(
        self, trace: Trace, rows: Rows, donor: Rows | None
    ) -> Iterator[tuple[FeatureSet, Edit | None]]:
        sae, positions = self.sae, _positions(trace)
        if donor is None:
            whole = Edit.ablate(sae.site, span=positions)
            error = torch.cat([sae.analyse(part)[1] for part in rows.split(sae.tokens_at_once)])
            reference = Edit.replace(sae.site, rows - error, positions)
        else:
            whole = reference = Edit.replace(sae.site, donor, positions)
        yield from ((UNEDITED, None), (WHOLE, reference))
        yield from ((own, FeatureEdit.of(sae, own.features, whole)) for own in self.sets)

    def _cot_rows(self, traces: Sequence[Trace], prompts: Sequence[Trace]) -> list[Rows]:
        """The activations of each trace's last CoT, when it follows the prompt of another."""
        site, pairs = self.sae.site, list(zip(traces, prompts, strict=True))
        moved = [Branch(p, t.generated_ids).as_trace(self.model, t.truncated) for t, p in pairs]
        shifts = [len(p.prompt_ids) - len(t.prompt_ids) for t, p in pairs]
        replayed = self.model.replay(moved, f"{site}@generated")
        return [
            rows_at(run, site, [position + shift for position in _positions(trace)])
            for trace, run, shift in zip(traces, replayed, shifts, strict=True)
        ]

    def _regenerated(self, traces: Sequence[Trace], writing: Writing) -> Iterator[tables.Row]:
        """A prompt's samples take the same random numbers under every edit."""
        prompts = one_for_each_prompt(traces)
        samples, whole = len(traces) // len(prompts), Edit.ablate(self.sae.site, span="cot")
        edits = {own: [FeatureEdit.of(self.sae, own.features, whole)] for own in self.sets}
        runs = [(t, own, edits.get(own, [])) for t in prompts for own in (UNEDITED, *self.sets)]
        written = writing.go_on(self.model, [Branch(t, [], e) for t, _, e in runs], samples)
        each = [run for run in runs for _ in range(samples)]
        answers = self._answers(written)
        for (trace, features, _), new, answer in zip(each, written, answers, strict=True):
            forced = new.answer.state in self.force
            found = {"answer": answer, "cot_tokens": len(_positions(new))}
            found |= written_texts(new, answer)
            keys = {"sample": new.sample, "forced": forced}
            yield _row(trace, features, "regenerated") | found | keys

    def _answers(self, traces: Sequence[Trace]) -> list[str | None]:
        """A forced answer is read under the edits with which the trace was written."""
        return [trace.answer.value for trace in self.model.force_answers(traces, self.force)]


def _also_edited(trace: Trace, edit: Edit | None) -> Trace:
    """The trace, to be run under its own edits and then this one."""
    return trace if edit is None else trace.with_edits([*trace.edits, edit])


def _partners(traces: Sequence[Trace]) -> dict[str, Trace]:
    pairs = [pair.traces for pair in find_pairs(traces, budget=True) if len(pair.traces) == 2]
    return {pair[side].id: pair[1 - side] for pair in pairs for side in (0, 1)}


def _positions(trace: Trace) -> list[int]:
    return [position for step in trace.turns[-1].steps for position in step]


def _row(trace: Trace, own: FeatureSet, text: str) -> tables.Row:
    keys = {"group": own.group, "draw": own.draw, "features": " ".join(map(str, own.features))}
    return tables.row_of(trace, text=text, sample=trace.sample) | keys


def _size(edit: Edit | None, rows: Rows) -> float:
    """The mean length of the change to a token's activation."""
    return float((edit.apply(rows, 0) - rows).norm(dim=1).mean()) if edit else 0.0
