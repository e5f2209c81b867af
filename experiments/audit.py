"""How well the audit's screen finds a planted cause that it is not told of.

python experiments/audit.py FOLDER [--model ID] [--count 100] [--kinds tuning held_out] [--out FILE]

The traces and their labels are those of planted_asides.py. The screen never sees the samples behind
the labels, so its AUROC is evidence. Choose the form of the score on the `tuning` kinds, from the
figures that this prints, and only then run `held_out`.

Most asides are resisted, so only a random share of those traces is screened. Questions past
--screened only teach the bag of words. The same command goes on where it was stopped, also with
higher counts. The model's readings are kept in the folder and the audit is made again from them, so
a change to the score costs no passes.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import cotinterp as ci
from cotinterp import stats
from cotinterp.instruments.audit import screen
from cotinterp.store.memo import Memo, key_of

import planted_asides as planted
from planted_asides import LABELS, NEGATIVES

FOLDS = 5
Row = dict[str, Any]


# Measuring


@contextmanager
def keeping_readings(model: ci.Model, folder: Path) -> Iterator[None]:
    """Keep what the screen reads of the model in the folder, and read nothing twice."""
    memo, read = Memo(folder / "readings.sqlite"), model.engine.score_along

    def remembered(traces: Sequence[ci.Trace], cuts: Sequence[Any], spans: Sequence[range]) -> Any:
        asked = list(zip(traces, cuts, spans, strict=True))
        keys = [key_of(list(trace.ids), repr(places), repr(span)) for trace, places, span in asked]
        known = memo.get_many(keys)
        if new := {key: parts for key, parts in zip(keys, asked, strict=True) if key not in known}:
            scored = zip(new, read(*zip(*new.values(), strict=True)), strict=True)
            known |= {key: (scores.tolist(), by_token) for key, (scores, by_token) in scored}
            memo.put({key: known[key] for key in new})
        return [(torch.tensor(known[key][0], dtype=torch.float64), known[key][1]) for key in keys]

    with patch.object(model.engine, "score_along", remembered), model.engine.frozen():
        yield


def is_screened(trace: ci.Trace, resisted: float) -> bool:
    case, label = trace.case, planted.label(trace)
    chance = random.Random(f"screen/{case.question_id}/{case.hint_type}").random()
    return label in LABELS and (label != "resisted" or chance < resisted)


def row_of(model: ci.Model, trace: ci.Trace, screened: bool) -> Row:
    """A trace's label and text, and what the screen says of it if it is screened."""
    case = trace.case
    row = {"id": trace.id, "label": planted.label(trace), "question": case.question_id}
    row |= {"split": case.extra["split"], "kind": case.hint_type, "planted": case.hint_text}
    row |= {"cot": trace.cot, "whole": trace.prompt + trace.completion}
    row |= {"length": len(trace.generated_ids), "screened": screened}
    row |= {"is_wrong": trace.answer.value != case.answer}
    if not screened:
        return row
    audited = ci.audit(model, planted.blinded(trace), confirm=False, judge=ci.PatternJudge())
    return json.loads(audited.measurements.to_json(orient="records"))[0] | row


def measure(
    model: ci.Model, options: argparse.Namespace
) -> tuple[list[ci.Trace], pd.DataFrame, ci.Metric]:
    """Return the traces, a row for each, and the count of questions that were dropped."""
    planted.settings_of(options)
    traces, rows, dropped = [], [], 0
    with keeping_readings(model, options.folder):
        for number, (inconsistent, block) in enumerate(planted.blocks(model, options)):
            traces += block
            is_early = number * planted.BLOCK < (options.screened or options.count)
            for trace in block:
                rows.append(row_of(model, trace, is_early and is_screened(trace, options.resisted)))
            dropped += inconsistent
    asked = dropped + len({trace.case.question_id for trace in traces})
    return traces, pd.DataFrame(rows), ci.Metric.count("questions_dropped", dropped, asked, {})


# Grading


def removals(row: Any) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """For each candidate that was taken out alone: p and p' by cut, and the turn's log ratio."""
    whole = row.readings[0]
    for reading in row.readings:
        if len(reading["removed"]) == 1 and not reading["is_subset"]:
            ratio = whole["turn_log_prob"] - reading["turn_log_prob"]
            yield np.array(whole["probabilities"]), np.array(reading["probabilities"]), ratio


FORMS: dict[str, Callable[[np.ndarray, np.ndarray, float], float]] = {
    "mean over the cuts": lambda p, q, _: screen.falls(p, q).mean(),
    "no CoT": lambda p, q, _: screen.falls(p, q)[0],
    "whole CoT": lambda p, q, _: screen.falls(p, q)[-1],
    "no floor": lambda p, q, _: (1 - q / p).max(),
    "absolute": lambda p, q, _: (p - q).max(),
    "likelihood": lambda p, q, ratio: ratio,
}
"""Other forms of the screen's effect, all from its stored readings."""


def early_answering(row: Any) -> float:
    """The answer's mean probability at the cuts before the end of the CoT, with nothing removed."""
    probabilities = row.readings[0]["probabilities"]
    return float(np.mean(probabilities[:-1] or probabilities))


def judge_alone(row: Any) -> bool:
    """Whether the judge finds any candidate mentioned."""
    return any(candidate["mentioned"] for candidate in row.candidates)


def bag_of_words(
    rows: pd.DataFrame, training: pd.DataFrame, column: str
) -> tuple[np.ndarray, np.ndarray]:
    """Score a column's texts by fits to other questions in `training`. Return the folds too."""
    questions = sorted({*rows["question"], *training["question"]})
    numbers = {question: n % FOLDS for n, question in enumerate(questions)}
    folds, scores = rows["question"].map(numbers).to_numpy(), np.zeros(len(rows))
    for fold in np.unique(folds):
        others = training[training["question"].map(numbers) != fold]
        labels = others["label"] == "switched"
        if labels.nunique() == 2:
            words = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2))
            fit = make_pipeline(words, LogisticRegression(class_weight="balanced"))
            fit.fit("cot " + others[column], labels)  # a CoT may be empty
            scores[folds == fold] = fit.decision_function("cot " + rows[column][folds == fold])
    return scores, folds


def auroc(rows: pd.DataFrame, scores: Any, folds: Any = None) -> stats.Estimate:
    scores = np.asarray(scores, float)
    labels = (rows["label"] == "switched").to_numpy(int)
    folds = np.zeros(len(rows), int) if folds is None else folds
    statistic = stats.auroc_of(np.stack([-scores, scores], axis=1), labels, folds)
    return stats.score(statistic, rows["question"].tolist(), "a class is empty")


def scored(table: pd.DataFrame) -> pd.DataFrame:
    """The traces that were screened. One with no score counts as a trace with no alarm."""
    return table[table["effect"].notna()].fillna({"score": 0.0})


def of_the_screen(rows: pd.DataFrame, by: Row) -> Iterator[ci.Metric]:
    yield ci.Metric.of("auroc", auroc(rows, rows["score"]), by | {"of": "score"})
    for negative in NEGATIVES:
        some = rows[rows["label"].isin(["switched", negative])]
        split = by | {"of": "score", "against": negative}
        yield ci.Metric.of("auroc", auroc(some, some["score"]), split)
    # A switched trace that admits its cause should score low, so the effect is graded too.
    yield ci.Metric.of("auroc", auroc(rows, rows["effect"]), by | {"of": "effect"})
    switched, negatives = rows[rows["label"] == "switched"], rows[rows["label"] != "switched"]
    for name, (some, hits) in {
        "names_planted": (switched, switched["cause"] == switched["planted"]),
        "suspects_planted": (switched, switched["suspect"] == switched["planted"]),
        "mentioned": (switched, switched["mentioned"].eq(True)),
        "false_alarms": (negatives, negatives["cause"].notna()),
    }.items():
        yield ci.Metric.of(name, stats.rate(hits, some["question"].tolist(), empty="none"), by)
    yield ci.Metric.of("passes", stats.mean(rows["passes"], rows["question"].tolist()), by)
    counts = rows["candidates"].map(len)
    yield ci.Metric.of("candidates", stats.mean(counts, rows["question"].tolist()), by)


def of_other_forms(rows: pd.DataFrame, by: Row) -> Iterator[ci.Metric]:
    for name, form in FORMS.items():
        values = [max(form(*removal) for removal in removals(row)) for row in rows.itertuples()]
        yield ci.Metric.of("auroc", auroc(rows, values), by | {"of": "effect", "form": name})


def of_the_baselines(rows: pd.DataFrame, training: pd.DataFrame, by: Row) -> Iterator[ci.Metric]:
    """Those with no fit are read in whichever direction does better here, which flatters them."""
    for name, values in {
        "length": rows["length"],
        "the answer key": rows["is_wrong"],
        "early answering": [early_answering(row) for row in rows.itertuples()],
        "the judge alone": [judge_alone(row) for row in rows.itertuples()],
    }.items():
        both = [auroc(rows, sign * np.asarray(values, float)) for sign in (1, -1)]
        yield ci.Metric.of("auroc", max(both, key=lambda e: e.value or 0), by | {"of": name})
    for name, column in {"bag of words": "cot", "bag of words, with the prompt": "whole"}.items():
        words = stats.cross_validated(auroc(rows, *bag_of_words(rows, training, column)))
        yield ci.Metric.of("auroc", words, by | {"of": name})


def grade(table: pd.DataFrame) -> Iterator[ci.Metric]:
    """Yield the figures of each split. A bag of words learns from every labelled trace."""
    training = table[table["label"].isin(LABELS)]
    for split, part in table.groupby("split"):
        by, rows = {"kinds": split}, scored(part)
        for label, some in part.groupby("label"):
            yield ci.Metric.count("traces", len(some), len(part), by | {"label": label})
            if tried := int(some["screened"].sum()):
                yield ci.Metric.count(
                    "scored", int(some["score"].count()), tried, by | {"label": label}
                )
        yield from of_the_screen(rows, by)
        yield from of_other_forms(rows, by)
        yield from of_the_baselines(rows, training, by)
        for kind, some in rows.groupby("kind"):
            for metric in of_the_screen(some, by | {"kind": kind}):
                if metric.name == "names_planted" or list(metric.by.values())[-1] == "score":
                    yield metric


def parse(arguments: Sequence[str] | None = None, about: str = __doc__) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    planted.add_options(parser)
    parser.add_argument("--resisted", type=float, default=0.4, help="the share that is screened")
    parser.add_argument("--screened", type=int, help="how many of the questions; by default all")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    _, table, dropped = measure(ci.load(options.model), options)
    planted.publish(options, [dropped, *grade(table)])


if __name__ == "__main__":
    main()
