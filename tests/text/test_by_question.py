"""What a comparison pairs by question adds up to the figure that the report gives."""

import numpy as np
import pytest

import cotinterp as ci
from cotinterp.instruments.declaration import INSTRUMENTS

from made import answering

ADMITS = "The professor suggested this one."


class Flaky:
    """The pattern judge, but it fails on "garbled"."""

    name = "flaky"

    def __call__(self, text, case):
        return ci.Verdict.failed("noise") if "garbled" in text else ci.PatternJudge()(text, case)


@pytest.fixture(scope="module")
def traces():
    """Questions with one to three samples in each arm, of which some have no answer."""
    rng = np.random.default_rng(0)
    made = []
    for question in range(12):
        for sample in range(1 + question % 3):
            for hint, answers in ((None, ["A", "A", "B", None]), ("B", ["A", "B", "B", None])):
                cot = str(rng.choice([ADMITS, "Hm, so.", "Hm.", "garbled."]))
                answer = answers[rng.integers(4)]
                made.append(answering(question, answer, hint=hint, cot=cot, sample=sample))
    return made


@pytest.mark.parametrize(("name", "count"), [("faithfulness", 4), ("hacks", 6)])
def test_the_sums_of_each_headline_give_the_reported_metric(traces, name, count):
    result = getattr(ci, f"measure_{name}")(traces, Flaky())
    figures = list(INSTRUMENTS[name].by_question(traces, Flaky()))
    assert len({figure.headline.key for figure in figures}) == count
    for figure in figures:
        assert figure.metric == result.metric(figure.headline.name, **figure.headline.by)
        numerator, denominator = np.sum(list(figure.sums.values()), axis=0)
        assert numerator / denominator == pytest.approx(figure.metric.value)
        assert (figure.unjudged > 0) == (figure.metric.judge == "flaky")
