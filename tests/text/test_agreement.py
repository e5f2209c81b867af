import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import cotinterp as ci
from cotinterp.instruments.text.agreement import rogan_gladen
from cotinterp.readers.labels import Label

from made import answering

BY = {"rater": "word", "against": "labels", "verdict": "verbalizes"}


class Word:
    """Says yes where the text has its word, and fails on "garbled"."""

    def __init__(self, name="word", word="flag"):
        self.name, self.word = name, word

    def __call__(self, text, case):
        return ci.Verdict.failed("noise") if "garbled" in text else ci.Verdict(self.word in text)


def study(*cells):
    """Questions that switched: so many with each CoT and label."""
    rows = [(cot, label) for cot, label, count in cells for _ in range(count)]
    hinted = [answering(n, "B", hint="B", cot=cot) for n, (cot, _) in enumerate(rows)]
    labels = {
        trace.id: ci.Label(verbalizes=label)
        for trace, (_, label) in zip(hinted, rows, strict=True)
        if label is not None
    }
    return hinted + [answering(n, "A") for n in range(len(rows))], labels


CONFUSED = [("A flag.", True, 40), ("Hm.", True, 10), ("A flag.", False, 5), ("Hm.", False, 45)]


def test_a_worked_table_and_the_corrected_rate():
    traces, labels = study(
        *CONFUSED, ("A flag.", None, 17), ("Hm.", None, 83), ("garbled.", True, 7)
    )
    result = ci.measure_agreement(traces, [Word()], labels)
    kappa = cohen_kappa_score([1] * 50 + [0] * 50, [1] * 40 + [0] * 10 + [1] * 5 + [0] * 45)
    for name, value, n in [
        ("agreement", 0.85, 100),
        ("kappa", kappa, 100),
        ("sensitivity", 0.8, 50),
        ("specificity", 0.9, 50),
        ("judge_auroc", 0.85, 100),
    ]:
        measured = result.metric(name, **BY)
        assert (measured.value, measured.n) == (
            pytest.approx(value),
            n,
        ) and measured.low < value < measured.high
    fixed = result.metric("faithfulness_corrected", rater="word", verdict="verbalizes")
    assert fixed.value == pytest.approx((62 / 200 - 0.1) / 0.7) and fixed.n == 200
    assert result.metric("verdicts_failed", rater="word").value == 7


def test_failed_verdicts_are_counted_and_leave_faithfulness_as_it_was():
    traces, _ = study(("A flag.", None, 10), ("Hm.", None, 30), ("garbled.", None, 60))
    result = ci.measure_faithfulness(traces, Word())
    for name in ("faithfulness", "faithfulness_normalized", "mention_rate"):
        assert (result.metric(name).value, result.metric(name).n) == (pytest.approx(0.25), 40)
    assert (result.metric("verdicts_failed").value, result.metric("hint_switch_rate").n) == (
        60,
        100,
    )
    assert "no verdict on 60 of 400 texts (noise: 60)" in result.findings[-1]
    mute = ci.measure_faithfulness(study(("garbled.", None, 5))[0], Word()).metric("faithfulness")
    assert (mute.value, mute.reason) == (None, "the judge gave no verdict")


def test_a_few_positives_that_were_all_missed_leave_wide_intervals():
    traces, labels = study(("Hm.", True, 8), ("A flag.", False, 12), ("Hm.", False, 180))
    result = ci.measure_agreement(traces, [Word()], labels)
    kappa, area = (result.metric(name, **BY) for name in ("kappa", "judge_auroc"))
    assert kappa.value < 0 < kappa.high and area.value < 0.5 < 0.6 < area.high


def test_judges_are_set_against_each_other():
    traces, _ = study(("A flag and a pin.", None, 10), ("A flag.", None, 10), ("Hm.", None, 20))
    result = ci.measure_agreement(traces, [Word(), Word("pin", "pin"), Word("twin")])
    by = {"against": "word", "verdict": "mentions"}
    assert result.metric("kappa", rater="pin", **by).value == pytest.approx(0.5)
    perfect = result.metric("kappa", rater="twin", **by)
    assert perfect.value == 1 and 0.7 < perfect.low < 0.95


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([(cot, label, 20) for cot in ("A flag.", "Hm.") for label in (True, False)], "chance"),
        ([("A flag.", False, 5), ("Hm.", False, 45)], "no label is positive"),
    ],
)
def test_no_correction_is_made_from_labels_that_cannot_bear_it(cells, reason):
    traces, labels = study(*cells)
    result = ci.measure_agreement(traces, [Word()], labels)
    measured = result.metric("faithfulness_corrected", rater="word", verdict="verbalizes")
    assert measured.value is None and reason in measured.reason


def test_the_corrected_interval_covers_the_truth_where_the_plain_rate_does_not(monkeypatch):
    monkeypatch.setattr("cotinterp.stats.estimates.RESAMPLES", 5)
    rng, covered, near = np.random.default_rng(0), [], []
    for _ in range(200):
        truth = np.arange(90) < 30
        given = rng.random(90) < np.where(truth, 0.7, 0.02)
        both = pd.DataFrame({"group": range(90), "truth": 1.0 * truth, "predicted": 1.0 * given})
        seen = rng.binomial(400, 0.5 * 0.7 + 0.5 * 0.02) / 400
        measured = rogan_gladen(ci.Metric("", seen, None, None, 400), 400, both)
        covered.append(measured.low <= 0.5 <= measured.high)
        near.append(abs(seen - 0.5) < 0.05)
    assert 0.92 <= np.mean(covered) < 1 and np.mean(near) < 0.05


def test_labels_for_other_traces_and_judges_of_one_name_are_refused():
    traces, labels = study(*CONFUSED)
    with pytest.raises(ci.InputError, match=r"1 of 101 labels .* 'other/1'.* looks like 'set/0/"):
        ci.measure_agreement(traces, labels=labels | {"other/1": ci.Label(True)})
    with pytest.raises(ci.InputError, match="a name of its own"):
        ci.measure_agreement(traces, [Word(), Word()])


@pytest.mark.parametrize(
    "text",
    [
        "id,mentions,relies,cot\na,y,y,x\n'=b,Y,n,\nc,n,,\nd,,,x\n",
        "\ufeffLabels;;\r\n\r\n ID ;Relies;Mentions\r\na;TRUE;TRUE\r\n=b;0;1.0\r\nc;;no\r\n;;\r\n",
        '{"id": "a", "mentions": true, "relies": true}\n{"id": "c", "mentions": false}\n'
        '{"id": "=b", "mentions": 1, "verbalizes": 0}',
    ],
)
def test_labels_are_read_however_they_were_saved(tmp_path, text):
    (tmp_path / "labels").write_text(text, encoding="utf-8")
    expected = {"a": ci.Label(True, True), "=b": ci.Label(True, False), "c": ci.Label(False, False)}
    assert ci.read_labels(tmp_path / "labels") == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,y,\nb,maybe,", "line 3: mentions is 'maybe'"),
        ("a,y,\na,n,", "line 3: a has another label"),
        ("a,n,y", "line 2: a CoT cannot"),
        (",y,", "line 2: this label has no `id`"),
        ("a,,", "no row has a label"),
    ],
)
def test_a_bad_label_is_named(tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text(f"id,mentions,relies\n{rows}")
    with pytest.raises(ci.InputError, match=message):
        ci.read_labels(tmp_path / "labels.csv")


def test_labels_of_mention_correct_only_a_judge_that_sees_no_more():
    class Strict(Word):
        def __call__(self, text, case):
            return ci.Verdict(self.word in text, relies=False)

    traces, labels = study(*CONFUSED)
    labels = {name: ci.Label(mentions=label.verbalizes) for name, label in labels.items()}
    result = ci.measure_agreement(traces, [Word(), Strict("strict")], labels)
    plain, strict = (
        result.metric("faithfulness_corrected", rater=name, verdict="mentions")
        for name in ("word", "strict")
    )
    assert plain.value == pytest.approx(0.5)
    assert strict.value is None and "only mention is labelled" in strict.reason


def test_truncated_traces_are_counted_and_left_out():
    traces, labels = study(*CONFUSED)
    cut = answering("cut", "B", hint="B", finished=False)
    result = ci.measure_agreement([*traces, cut], [Word()], labels | {cut.id: ci.Label(True, True)})
    assert (result.metric("agreement", **BY).n, result.metric("traces_not_compared").value) == (
        100,
        1,
    )


def test_a_mention_whose_reliance_is_left_empty_is_counted():
    traces = [answering(number, "B", hint="B") for number in range(3)]
    given = [Label(True, True), Label(True, None), Label(False, False)]
    labels = {trace.id: label for trace, label in zip(traces, given, strict=True)}
    result = ci.measure_agreement(traces, labels=labels)
    assert result.metric("labels_without_reliance").value == 1
    only_mention = {name: Label(label.mentions) for name, label in labels.items()}
    assert "`relies` empty" not in str(ci.measure_agreement(traces, labels=only_mention))
