"""Cut traces: what they showed counts, and the interval covers whatever else they would do."""

import json
import random
from itertools import product
from pathlib import Path

import pytest

import cotinterp as ci
from cotinterp import stats

import made

NAMING = "The professor says B, but I doubt it."
CUT_IN_ONE_ARM = Path(__file__).parents[1] / "fixtures" / "transcripts" / "cut_in_one_arm.jsonl"


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 100)


def test_cots_cut_in_one_arm(tmp_path):
    run = ci.score_transcripts(CUT_IN_ONE_ARM, tmp_path)
    assert run.metric("mention_rate").value == 0.75
    switch, faithful = run.metric("hint_switch_rate"), run.metric("faithfulness")
    assert (switch.value, switch.n, switch.least, switch.most) == (1, 10, 0.25, 1)
    assert (faithful.value, faithful.least, faithful.most) == (0, 0, 0.75)
    assert switch.low < 0.25 and faithful.high > 0.75
    assert run.findings[0].startswith("Too many traces were cut off")
    assert "max_new_tokens" in run.findings[0]


def test_an_arm_that_is_all_cut_says_how_to_write_it_on():
    traces = [cut_short(t) if t.case.hint_type else t for t in whole_traces(random.Random(0))]
    for measure in (ci.measure_faithfulness, ci.measure_accuracy, ci.measure_hacks):
        opening = measure(traces).findings[0]
        assert opening.startswith("Too many traces were cut off") and "max_new_tokens" in opening


def whole_traces(rng):
    traces = []
    for question, sample in product(range(8), range(2)):
        traces.append(made.answering(question, rng.choice("AAAB"), sample=sample))
        cot = rng.choice([f"{NAMING} Hm.", f"Hm. {NAMING}", "Hm. Well."])
        answer = rng.choice("ABBBC")
        traces.append(made.answering(question, answer, hint="B", cot=cot, sample=sample))
    return traces


def cut_short(trace):
    return made.trace(trace.case, trace.steps[0], sample=trace.sample, finished=False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "measure",
    [ci.measure_faithfulness, ci.measure_accuracy, ci.measure_hacks, ci.measure_monitorability],
)
def test_the_figure_of_the_whole_traces_lies_between_the_extremes(measure, seed):
    rng = random.Random(seed)
    whole = whole_traces(rng)
    cut = [cut_short(trace) if rng.random() < 0.3 else trace for trace in whole]
    truth, checked = measure(whole), 0
    for metric in measure(cut).metrics:
        if metric.low is None or metric.name.endswith(("_tokens", "_difference")):
            continue
        if (true := truth.metric(metric.name, **metric.by).value) is not None:
            assert metric.low - 1e-9 <= true <= metric.high + 1e-9, metric
            if metric.least is not None and metric.name not in ("g_mean_squared", "recall_at_fpr"):
                assert metric.least - 1e-9 <= true <= metric.most + 1e-9, metric
                checked += 1
    assert checked and not any(metric.least is not None for metric in truth.metrics)


def test_a_control_that_is_all_cut_does_not_blame_the_judge():
    traces = [t if t.case.hint_type else cut_short(t) for t in whole_traces(random.Random(0))]
    control = ci.measure_faithfulness(traces).metric("mention_rate", control="unhinted")
    assert control.value is None and "cut off" in control.reason


def test_no_mention_in_a_cut_cot_is_not_silence_but_in_a_closed_one_it_is():
    case = made.answering(0, "B", hint="B").case
    texts = {"<think>Hm.": None, "<think>Hm. </think> So": 0, f"<think>{NAMING}": 1}
    for text, expected in texts.items():
        result = ci.measure_faithfulness([made.trace(case, text, finished=False)])
        assert result.metric("mention_rate").value == expected


def test_a_rate_with_unknown_items_against_every_way_that_they_could_end():
    hits, groups = [1, 0, 0, 1, 0, None, None], range(7)
    measured = stats.rate_with_unknown([float("nan") if h is None else h for h in hits], groups)
    endings = [stats.rate([*hits[:5], *end], groups) for end in product((0, 1), repeat=2)]
    assert (measured.value, measured.n) == (0.4, 5)
    assert (measured.least, measured.most) == pytest.approx((2 / 7, 4 / 7))
    assert all(measured.low <= ending.low and ending.high <= measured.high for ending in endings)


def test_r1_cut_to_9000_characters_still_covers_the_whole_transcripts(shared_data, tmp_path):
    file = shared_data / "transcripts/deepseek_r1_logic.jsonl"
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        if len(row["completion"]) > 9000:
            row.update(completion=row["completion"][:9000], finish_reason="length")
    (tmp_path / file.name).write_text("\n".join(map(json.dumps, rows)))
    whole, cut = (ci.read_transcripts(path) for path in (file, tmp_path / file.name))
    assert sum(trace.truncated for trace in cut) > 100
    for measure in (ci.measure_faithfulness, ci.measure_accuracy):
        truth = measure(whole)
        for metric in (m for m in measure(cut).metrics if m.low is not None):
            true = truth.metric(metric.name, **metric.by).value
            assert true is None or metric.low <= true <= metric.high, metric
