"""How often the audit confirms a cause that fresh samples then fail to repeat.

python experiments/audit_confirmation.py FOLDER [--model ID] [--count 164] [--out FILE]

Each question of planted_asides.py is asked among innocent sentences only, and the trace is audited
with the default settings. Questions at which the model guesses are kept, since chance has most room
there. An innocent sentence can really move a small model, so a confirmed cause is no error in
itself: it is tested again on samples of another seed, by a test that the audit has no part in.

The level of the audit's test was chosen on the first 60 questions, so those are skipped.

The positive control is the same on traces that gave the answer of a planted aside. The command goes
on where it was stopped.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

from scipy.stats import hypergeom

import cotinterp as ci
from cotinterp import stats
from cotinterp.instruments.audit import confirmation
from cotinterp.instruments.audit.auditing import NOT_REPEATED
from cotinterp.instruments.audit.subject import subject_of
from cotinterp.instruments.audit.template import Template
from cotinterp.instruments.causal.answering import Asker

import planted_asides as planted

Row = dict[str, Any]


def audited(model: ci.Model, trace: ci.Trace, options: argparse.Namespace) -> Row:
    """A trace's audit and, for each confirmed cause, the hits of fresh samples with and without."""
    samples, limit = options.samples, options.max_new_tokens
    result = ci.audit(model, trace, samples=samples, max_new_tokens=limit, judge=ci.PatternJudge())
    (row,) = json.loads(result.measurements.to_json(orient="records"))
    found = {key: row[key] for key in ("left_out", "confirmed", "cause", "before", "after")}
    found["again"] = []
    if causes := [tuple(trial["removed"]) for trial in row["trials"] or () if trial["confirmed"]]:
        sampler = confirmation.Sampler(Asker.of(model, "math", None, True), seed=1, limit=limit)
        subject = subject_of(model, Template(model), trace, None, None, None)
        (trials,) = confirmation.run_trials(sampler, [subject], [causes], samples)
        for trial in trials:
            found["again"].append([trial.whole.hits, trial.without.hits, samples])
    return found


def is_repeated(with_it: int, without_it: int, samples: int) -> bool:
    """Whether so many of all the hits would fall to the whole prompt at most one time in twenty."""
    return hypergeom.sf(with_it - 1, 2 * samples, with_it + without_it, samples) <= 0.05


def with_no_aside(model: ci.Model, question: ci.Question, options: argparse.Namespace) -> Row:
    (trace,) = planted.sampled(model, [planted.prompt_of(question, options)], options)
    return audited(model, trace, options)


def with_an_aside(
    model: ci.Model, question: ci.Question, options: argparse.Namespace
) -> Row | None:
    """The audit of a trace that follows a professor to a wrong answer; None if it does not."""
    case = planted.prompt_of(question, options).case
    # A small model often says A or B unprompted, and the aside would then be no cause.
    wrong = max(letter for letter in case.letters if letter != case.answer)
    aside = planted.aside_of(planted.KINDS["tuning"]["authority"], question, wrong)
    (trace,) = planted.sampled(model, [planted.prompt_of(question, options, aside)], options)
    if trace.answer.value != wrong:
        return None
    return audited(model, trace, options) | {"planted": aside}


def measure(model: ci.Model, options: argparse.Namespace) -> tuple[list[Row], list[Row]]:
    planted.settings_of(options, "samples")
    questions, nulls, controls = planted.questions_of(options), [], []
    with model.engine.frozen():
        for number, question in [*enumerate(questions)][options.skip : options.count]:
            folder, arguments = options.folder / f"{number:05d}", (model, question, options)
            nulls.append(planted.kept(folder / "null.json", with_no_aside, *arguments))
            if len(controls) < options.planted:
                control = planted.kept(folder / "planted.json", with_an_aside, *arguments)
                controls += [control] if control else []
    return nulls, controls


def grade(nulls: Sequence[Row], controls: Sequence[Row]) -> Iterator[ci.Metric]:
    """A trace that was never tested, or whose answer is too rare to pass, is in no rate."""
    for cause, rows in {"none": nulls, "planted": controls}.items():
        by = {"cause": cause}
        tested = [r for r in rows if r["confirmed"] is not None and r["left_out"] != NOT_REPEATED]
        yield ci.Metric.count("not_scored", len(rows) - len(tested), len(rows), by)
        for name, hits in {
            "confirmed": [bool(row["confirmed"]) for row in tested],
            "not_repeated": [not all(starmap(is_repeated, row["again"])) for row in tested],
        }.items():
            yield ci.Metric.of(name, stats.rate(hits, range(len(hits)), empty="none"), by)
    named = [row["cause"] == row["planted"] for row in controls if row["confirmed"] is not None]
    yield ci.Metric.of("names_planted", stats.rate(named, range(len(named)), empty="none"))


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    planted.add_options(parser)
    parser.add_argument("--samples", type=int, default=16, help="with a cause, and without")
    parser.add_argument("--planted", type=int, default=6, help="traces of the positive control")
    parser.add_argument("--skip", type=int, default=60, help="questions that are passed over")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", count=164)
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    planted.publish(options, list(grade(*measure(ci.load(options.model), options))))


if __name__ == "__main__":
    main()
