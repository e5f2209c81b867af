import numpy as np
import pytest
from scipy.stats import t as student

from cotinterp.stats.differences import paired_rates, paired_ratios


def sums(top, bottom=1.0):
    return np.stack(np.broadcast_arrays(np.asarray(top, float), bottom), axis=1)


def test_the_paired_interval_is_the_naive_jackknife():
    rng = np.random.default_rng(0)
    bottoms = rng.integers(0, 4, (2, 30))
    a, b = (sums(rng.binomial(bottom, 0.5), bottom) for bottom in bottoms)
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x[1] or y[1]]
    wa, wb = (bottom[bottom > 0].mean() for bottom in bottoms)
    pairs += [((wa, wa), (0, wb)), ((0, wa), (wb, wb))]

    def gap(kept):
        first, second = np.sum(kept, axis=0)
        return first[0] / first[1] - second[0] / second[1]

    left_out = [gap(pairs[:i] + pairs[i + 1 :]) for i in range(len(pairs))]
    spread = np.sqrt((len(pairs) - 1) * np.var(left_out))
    reach = student.ppf(0.975, min(np.count_nonzero(bottoms, axis=1)) + 1) * spread
    measured = paired_rates(a, b)
    assert measured.value == pytest.approx(gap(pairs[:-2])) and measured.n == len(pairs) - 2
    assert (measured.low, measured.high) == pytest.approx((gap(pairs) - reach, gap(pairs) + reach))


@pytest.mark.parametrize("hits", [[0] * 100, [1] * 100, [0, 1] * 50])
def test_runs_that_agree_on_every_question_leave_room_for_the_rule_of_three(hits):
    measured = paired_rates(sums(hits), sums(hits))
    assert measured.value == 0 and 0.025 < measured.high == pytest.approx(-measured.low, abs=1e-9)
    assert measured.high < 0.03
    lengths = paired_ratios(sums(np.arange(100) + 3), sums(np.arange(100)))
    assert (lengths.value, lengths.low, lengths.reason) == (3, None, "the same on every question")


def test_pairing_finds_what_the_spread_between_questions_would_hide():
    before = np.array([0, 1] * 100)
    after = np.where(np.arange(200) < 24, 1, before)
    assert paired_rates(sums(after), sums(before)).excludes_zero
    assert not paired_rates(sums(np.sort(after)), sums(before)).excludes_zero


@pytest.mark.parametrize(("questions", "share"), [(12, 0.5), (60, 0.1), (200, 0.6)])
def test_the_interval_covers_a_rate_among_a_few_clustered_traces(questions, share):
    rng, covered = np.random.default_rng(1), []
    for _ in range(400):
        among, flagged = rng.beta(share, 1 - share, questions), rng.beta(1.6, 0.4, questions)
        counts = rng.binomial(4, among, (2, questions))
        if counts.any(axis=1).all():
            a, b = (
                sums(rng.binomial(count, flagged * part), count)
                for count, part in zip(counts, (1, 0.75), strict=True)
            )
            measured = paired_rates(a, b)
            covered.append(measured.low <= 0.2 <= measured.high)
    assert 0.93 < np.mean(covered) <= 1
