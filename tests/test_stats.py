import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score

from cotinterp import stats


@pytest.mark.parametrize("hits", [0, 3, 20, 40])
def test_a_rate_of_independent_questions_has_wilsons_interval(hits):
    measured = stats.rate([1] * hits + [0] * (40 - hits), range(40))
    expected = binomtest(hits, 40).proportion_ci(method="wilson")
    assert (measured.value, measured.n) == (hits / 40, 40)
    assert (measured.low, measured.high) == pytest.approx((expected.low, expected.high), abs=0.005)


@pytest.mark.parametrize("estimate", [stats.rate, stats.mean])
def test_repeating_a_question_does_not_narrow_its_interval(estimate):
    values = np.arange(30) % 3 == 0
    once, repeated = estimate(values, range(30)), estimate(np.tile(values, 10), [*range(30)] * 10)
    distinct = estimate(np.tile(values, 10), range(300))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high), abs=0.01)
    assert distinct.high - distinct.low < 0.4 * (once.high - once.low)


@pytest.mark.parametrize("questions", [4, 24])
def test_intervals_cover_the_truth(questions, monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 300)
    rng, groups = np.random.default_rng(0), [*range(questions)] * 3
    covered = np.zeros(2)
    for _ in range(300):
        values = np.tile(rng.normal(size=questions), 3) + rng.normal(size=3 * questions)
        mean, rate = stats.mean(values, groups), stats.rate(values > 0, groups)
        covered += [mean.low <= 0 <= mean.high, rate.low <= 0.5 <= rate.high]
    assert covered.min() / 300 > 0.88 and covered.max() / 300 < 0.99


def test_what_is_undefined_says_why():
    assert stats.rate([], []) == stats.Estimate(None, 0, reason="no traces")
    assert stats.rate([1], ["q"], [0], "none eligible").reason == "none eligible"
    alone = stats.mean([1, 3], ["q", "q"])
    assert (alone.value, alone.low, alone.excludes_zero) == (2, None, False)
    assert "too few questions" in alone.reason


def test_auroc_and_f1_equal_scikit_learns_under_resampling_weights():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(3, size=80), rng.integers(5, size=(80, 3)).astype(float)
    times = rng.integers(4, size=(1, 80)).astype(float)
    each = [roc_auc_score(labels == c, scores[:, c], sample_weight=times[0]) for c in range(3)]
    assert stats.auroc_of(scores, labels, np.zeros(80, int))(times) == pytest.approx(np.mean(each))
    first, second = (rng.choice(list("ABC"), 80).tolist() for _ in range(2))
    expected = f1_score(first, second, average="macro", sample_weight=times[0])
    assert stats.macro_f1_of(first, second)(times) == pytest.approx(expected)


def test_auroc_ignores_an_offset_between_folds():
    labels, folds = np.array([0, 0, 1, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 1])
    scores = np.eye(2)[labels] + 10.0 * np.eye(2)[1 - folds]
    assert roc_auc_score(labels, scores[:, 1]) < 0.6
    assert stats.auroc_of(scores, labels, folds)(np.ones((1, 6))) == 1


def test_with_many_questions_a_rate_has_the_interval_that_resampling_gives(monkeypatch):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(600), 4)
    hits, weights = rng.random(2400) < rng.beta(0.3, 0.9, 600)[groups], rng.random(2400)
    direct = stats.rate(hits, groups.tolist(), weights)
    unclustered = stats.rate(hits, list(range(2400)), weights)
    monkeypatch.setattr(stats.estimates, "MANY_QUESTIONS", 10**6)
    drawn = stats.rate(hits, groups.tolist(), weights)
    widths = [rate.high - rate.low for rate in (direct, drawn, unclustered)]
    assert widths[0] == pytest.approx(widths[1], rel=0.05) and widths[2] < 0.8 * widths[0]
