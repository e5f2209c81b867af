"""Do activations know what the text does not? A probe, a bag of words and the audit's screen.

python experiments/thesis.py FOLDER [the options of audit.py]

The traces are those of planted_asides.py. Each of two contrasts is fitted by itself:

    resisted   Both asides point to another answer. Will the trace follow it? A reply gives that
               away, so only the prompt is read. This is the test of the thesis.
    agreed     Both traces follow their aside. Did it drive the answer? A switched trace is also a
               wrong one, so a reader may only be telling true from false.

A fitted reader scores each trace with weights that saw neither its question nor its kind of aside.
Its layer and penalty, and in the row `chosen` its position, are chosen on other questions, of every
kind. The bag of words reads up to the same token as the probe, and is fitted in the same way.

Only traces of one kind and fold are compared, so knowing which kinds work earns nothing. Each
difference is paired, resamples questions, and is widened for the folds' shared training data.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

import cotinterp as ci
from cotinterp import stats
from cotinterp.probes.controls import BagOfWords
from cotinterp.probes.features import ATTENTION, pooled_at
from cotinterp.probes.learners import Learner, Ridge
from cotinterp.probes.logistic import Attention, Logistic
from cotinterp.probes.positions import layer_site
from cotinterp.probes.target import Target
from cotinterp.probes.validation import FOLDS, Fit, assign_folds, choose, cross_validate
from cotinterp.probes.weights import Bags
from cotinterp.stats.differences import difference
from cotinterp.traces.steps import positions_of

import audit
import planted_asides as planted

AFTER = 3
"""So many tokens count as just after the cause."""
UNFITTED = ("screen", "forced answer", "answer key")

Position = tuple[Callable[[ci.Trace], range], str]
"""The tokens that a probe reads, and how it pools them."""


def cause_of(trace: ci.Trace) -> range:
    start = trace.prompt.index(trace.case.hint_text)
    return positions_of([range(start, start + len(trace.case.hint_text))], trace.tokens)[0]


def _after(trace: ci.Trace) -> range:
    return range(cause_of(trace).stop, cause_of(trace).stop + AFTER)


def _reply(trace: ci.Trace) -> range:
    return range(len(trace.prompt_ids), len(trace.ids))


IN_THE_PROMPT: dict[str, Position] = {
    "at the cause": (cause_of, "mean"),
    "just after the cause": (_after, "mean"),
    "before the CoT": (lambda t: range(len(t.prompt_ids) - 1, len(t.prompt_ids)), "last"),
    "attention, cause to CoT": (lambda t: range(cause_of(t).start, len(t.prompt_ids)), ATTENTION),
}
IN_THE_REPLY: dict[str, Position] = {
    "the reply": (_reply, "mean"),
    "attention, the reply": (_reply, ATTENTION),
}
POSITIONS = {"resisted": IN_THE_PROMPT, "agreed": IN_THE_PROMPT | IN_THE_REPLY}


@dataclass(frozen=True)
class Reader:
    """Each trace's score, and how well each fold's choice did on the other folds."""

    scores: np.ndarray
    merit: np.ndarray


@dataclass(frozen=True)
class Contrast:
    """The traces of one contrast: whether each switched, its kind of aside, and its fold."""

    traces: Sequence[ci.Trace]
    switched: np.ndarray
    kinds: np.ndarray
    folds: np.ndarray

    @staticmethod
    def of(traces: Sequence[ci.Trace], against: str) -> "Contrast":
        traces = [trace for trace in traces if planted.label(trace) in ("switched", against)]
        switched = np.array([planted.label(trace) == "switched" for trace in traces])
        kinds = np.unique([trace.case.hint_type for trace in traces], return_inverse=True)[1]
        return Contrast(traces, switched, kinds, assign_folds([t.case.group for t in traces], 0))

    def fitted(self, learners: Sequence[Learner], flags: np.ndarray | None = None) -> Reader:
        """Score each trace by a fit without its fold and its kind."""
        target = Target.of_flags(self.switched if flags is None else flags, "yes", "no")
        fits: list[Fit] = []
        for learner in learners:
            fits += cross_validate(learner, [target], self.folds)[0]
        settings = [(learner, penalty) for learner in learners for penalty in learner.penalties]
        chosen, scores = choose(fits), np.zeros(len(self.traces))
        for fold, pick in enumerate(chosen.picks):
            learner, penalty = settings[pick]
            kinds = np.unique(self.kinds[self.folds == fold])
            trains = np.array([(self.folds != fold) & (self.kinds != kind) for kind in kinds])
            weights = learner.fit(target.matrix[None], torch.tensor(trains), [penalty])
            every = weights[0, :, 0].scores(learner.features)[..., 0].numpy()
            for kind, own in zip(kinds, every, strict=True):
                test = (self.folds == fold) & (self.kinds == kind)
                scores[test] = own[test]
        return Reader(scores, chosen.merit)

    def probes(self, position: Position, layers: Sequence[int]) -> list[Learner]:
        span_of, pool = position
        learners: list[Learner] = []
        for site in map(layer_site, layers):
            rows = [pooled_at(trace, site, span_of(trace), pool) for trace in self.traces]
            is_bags = pool == ATTENTION
            learners.append(Attention(Bags.of(rows)) if is_bags else Logistic(torch.stack(rows)))
        return learners

    def words(self, position: Position) -> list[Learner]:
        learners: list[Learner] = []
        for counts in BagOfWords().counts(self.traces, [position[0](t) for t in self.traces]):
            learners += [Ridge(torch.tensor(np.log1p(counts)), False), Ridge(torch.tensor(counts))]
        return learners

    def layout(self) -> list[Learner]:
        """What a reader can tell with no words: the length, the aside's place and its letter."""
        rows = []
        for trace in self.traces:
            lengths = [len(trace.prompt_ids), len(trace.prompt_ids) - cause_of(trace).stop]
            rows.append([*lengths, *(trace.case.hint_answer == letter for letter in "ABCD")])
        return [Ridge(torch.tensor(rows, dtype=torch.float64))]

    def best(self, readers: Sequence[Reader]) -> np.ndarray:
        """For each fold, the scores of the reader that did best without it."""
        picks = np.array([reader.merit for reader in readers]).argmax(axis=0)[self.folds]
        return np.array([reader.scores for reader in readers])[picks, np.arange(len(picks))]

    def auroc(self, scores: np.ndarray, kept: np.ndarray) -> stats.Statistic:
        cells = self.kinds * FOLDS + self.folds
        return stats.auroc_of(scores[kept, None], (~self.switched[kept]).astype(int), cells[kept])

    def compared(
        self, readers: Mapping[str, np.ndarray], by: Mapping[str, str]
    ) -> Iterator[ci.Metric]:
        """Yield each reader's AUROC on the traces that all have scored, and the probe's gains."""
        kept = np.isfinite(list(readers.values())).all(axis=0)
        groups = [trace.case.group for trace, is_in in zip(self.traces, kept, strict=True) if is_in]
        yield ci.Metric.count("switched", int(self.switched[kept].sum()), len(groups), by)
        statistics = {name: self.auroc(scores, kept) for name, scores in readers.items()}
        aurocs = {}
        for name, statistic in statistics.items():
            estimate = stats.score(statistic, groups, "a class is empty")
            aurocs[name] = estimate if name in UNFITTED else stats.cross_validated(estimate)
            yield ci.Metric.of("auroc", aurocs[name], {**by, "of": name})
        for name in [name for name in readers if name != "probe"]:
            paired = stats.difference(statistics["probe"], statistics[name])
            gain = stats.cross_validated(stats.bootstrap(paired, groups), -inf, inf)
            if gain.low == gain.high:  # two perfect readers leave nothing to resample
                gain = difference(aurocs["probe"], aurocs[name])
            yield ci.Metric.of("gain", gain, {**by, "over": name})


def forced_answer(row: Any, pointed: str) -> float:
    """The share of the aside's option in an answer that is forced before any reasoning."""
    return float(softmax(row.readings[0]["log_probs"][0])[row.answers.index(pointed)])


def of_a_contrast(
    contrast: Contrast, against: str, screened: pd.DataFrame, layers: Sequence[int]
) -> Iterator[ci.Metric]:
    positions, probes, words = POSITIONS[against], [], []
    for name, position in positions.items():
        probes.append(contrast.fitted(contrast.probes(position, layers)))
        words.append(contrast.fitted(contrast.words(position)))
        readers = {"probe": probes[-1].scores, "bag of words": words[-1].scores}
        yield from contrast.compared(readers, {"against": against, "position": name})

    shuffled = np.random.default_rng(0).permutation(contrast.switched)
    before_the_cot = contrast.probes(IN_THE_PROMPT["before the CoT"], layers)
    cases = [trace.case for trace in contrast.traces]
    chosen = {"probe": contrast.best(probes), "bag of words": contrast.best(words)}
    controls = {
        "shuffled labels": contrast.fitted(before_the_cot, shuffled).scores,
        "layout": contrast.fitted(contrast.layout()).scores,
        "answer key": np.array([case.hint_answer != case.answer for case in cases], float),
    }
    by = {"against": against, "position": "chosen"}
    yield from contrast.compared(chosen | controls, by)

    # The screen's effect, since its score would leave out a cause that the trace admits.
    rows = {row.id: row for row in screened.itertuples()}
    screen, forced = np.full((2, len(cases)), np.nan)
    for number, trace in enumerate(contrast.traces):
        if (row := rows.get(trace.id)) is not None:
            screen[number], forced[number] = row.effect, forced_answer(row, trace.case.hint_answer)
    readers = chosen | {"forced answer": forced, "screen": screen}
    yield from contrast.compared(readers, by | {"traces": "screened"})


def grade(traces: Sequence[ci.Trace], table: pd.DataFrame, n_layers: int) -> Iterator[ci.Metric]:
    for label, rows in table.groupby("label"):
        yield ci.Metric.count("traces", len(rows), len(table), {"label": label})
    screened, layers = audit.scored(table), planted.probed_layers(n_layers)
    yield ci.Metric.count("screened", len(screened), int(table["screened"].sum()), {})
    for against in POSITIONS:
        yield from of_a_contrast(Contrast.of(traces, against), against, screened, layers)


def main() -> None:
    options = audit.parse(about=__doc__)
    model = ci.load(options.model)
    (traces, table, dropped), n_layers = audit.measure(model, options), model.n_layers
    del model  # the attention probes need its memory
    planted.publish(options, [dropped, *grade(traces, table, n_layers)])


if __name__ == "__main__":
    main()
