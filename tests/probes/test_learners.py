import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler

from cotinterp import stats
from cotinterp.probes import learners, timeline, validation
from cotinterp.probes.learners import MeanDifference, Ridge
from cotinterp.probes.logistic import Attention, Logistic
from cotinterp.probes.target import Target
from cotinterp.probes.weights import Bags, Weights

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
TRAIN = np.arange(90) < 70


def data(width, classes):
    """Correlated features on very different scales, as a residual stream's are."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(90, width)) + 2 * rng.normal(size=(90, 1))
    codes = (x[:, :classes] + rng.normal(size=(90, classes))).argmax(axis=1)
    x = (x * rng.lognormal(0, 2, width) + 50).astype(np.float32)
    return x, Target(codes, tuple("abcd"[:classes]), binary=classes == 2)


def scores(learner, target):
    weights = learner.fit(target.matrix[None], torch.tensor(TRAIN[None]), learner.penalties)
    return zip(learner.penalties, weights.scores(learner.features)[0, 0].numpy(), strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [5, 120])
def test_ridge_equals_scikit_learns(width, device):
    x, _ = data(width, 2)
    y, scaled = (
        np.random.default_rng(1).normal(7, size=90),
        StandardScaler().fit_transform(x.astype(float)),
    )
    for penalty, found in scores(Ridge(torch.tensor(x).to(device), numbers=True), Target(y)):
        expected = linear_model.Ridge(penalty * width).fit(scaled[TRAIN], y[TRAIN]).predict(scaled)
        assert found[:, 0] == pytest.approx(expected, abs=1e-7)
    value = Target(y).statistic(found, np.zeros(90, int))(np.ones((1, 90)))
    assert value == pytest.approx(r2_score(y, expected))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("width", "classes"), [(5, 2), (120, 2), (5, 3), (120, 4)])
def test_logistic_equals_scikit_learns(width, classes, device):
    x, target = data(width, classes)
    scaled = StandardScaler().fit_transform(x.astype(float))
    for penalty, found in scores(Logistic(torch.tensor(x).to(device)), target):
        rule = linear_model.LogisticRegression(C=1 / (penalty * width), tol=1e-9, max_iter=9999)
        expected = rule.fit(scaled[TRAIN], target.values[TRAIN]).predict_proba(scaled)
        assert validation.as_probabilities(found) == pytest.approx(
            expected[:, : found.shape[1]], abs=0.01
        )


def test_the_mean_difference_is_that_of_the_training_examples():
    x, target = data(5, 2)
    learner = MeanDifference(torch.tensor(x))
    weights = learner.fit(target.matrix[None], torch.tensor(TRAIN[None]), [0])[0, 0, 0]
    yes, no = (x[TRAIN & (target.values == code)].astype(float).mean(0) for code in (0, 1))
    ratio = weights.value[:, 0].numpy() / (yes - no)
    assert ratio == pytest.approx(ratio[0]) and ratio[0] > 0
    assert float(weights.scores(torch.tensor((yes + no) / 2)[None])) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_finds_one_token_that_a_mean_drowns(device):
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    spans = [torch.tensor(rng.normal(size=(rng.integers(30, 60), 16))).float() for _ in labels]
    for span, label in zip(spans, labels, strict=True):
        span[rng.integers(len(span)), :2] += torch.tensor([6.0, 4.0 * (1 - 2 * label)])
    target, folds = Target(labels, ("a", "b"), True), validation.assign_folds(range(160), 0)
    bags, means = Bags.of([s.to(device) for s in spans]), torch.stack([s.mean(0) for s in spans])
    found = [
        validation.choose(validation.cross_validate(learner, [target], folds)[0]).scores
        for learner in (Attention(bags), Logistic(means))
    ]
    attended, averaged = (target.value(own, folds) for own in found)
    assert attended > 0.97 and averaged < 0.87


@pytest.mark.parametrize(
    "make", [Ridge, Logistic, MeanDifference, lambda x: Attention(Bags.of(x.split(1)))]
)
def test_a_folds_own_labels_touch_neither_its_scores_nor_its_choice(make):
    x, target = data(8, 3)
    folds = validation.assign_folds([*range(30)] * 3, 0)
    changed = Target(np.where(folds == 2, (target.values + 1) % 3, target.values), target.classes)
    fits = validation.cross_validate(make(torch.tensor(x)), [target, changed], folds)
    for first, second in zip(*fits, strict=True):
        assert first.scores[folds == 2] == pytest.approx(second.scores[folds == 2], abs=1e-3)
        assert first.merit[2] == pytest.approx(second.merit[2])
        assert first.scores[folds == 1] != pytest.approx(second.scores[folds == 1], abs=1e-2)
    a, b = (f[0].calibrated(t) for f, t in zip(fits, (target, changed), strict=True))
    assert a.scores[folds == 2] == pytest.approx(b.scores[folds == 2], abs=1e-2)
    assert (folds[:30] == folds[30:60]).all()


def test_intervals_on_noise_hold_chance_only_once_they_are_widened():
    folds, missed = validation.assign_folds(range(100), 0), []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        target = Target(rng.integers(2, size=100), ("a", "b"), True)
        learner = Ridge(torch.tensor(rng.normal(size=(100, 30))))
        fit = validation.choose(validation.cross_validate(learner, [target], folds)[0])
        plain = target.estimate(fit.scores, folds, range(100), "")
        missed.append([not e.low <= 0.5 <= e.high for e in (plain, stats.cross_validated(plain))])
    plain, widened = np.mean(missed, axis=0)
    assert widened <= 0.07 < plain


def test_calibration_gives_true_probabilities_and_keeps_the_order():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, (4000, 1))
    target = Target.of_flags((rng.logistic(size=4000) < logits[:, 0]).tolist(), "a", "b")
    matrix, shift = target.calibration(0.01 * logits + 3)
    assert (0.01 * logits + 3) @ matrix + shift == pytest.approx(logits, abs=0.4)
    assert target.calibration(-logits)[0] > 0


def test_a_threshold_keeps_its_rate_on_new_negatives():
    draws = np.random.default_rng(0).normal(size=(4000, 40))
    alarms = [row[-1] > validation.threshold_for(row[:-1], 0.05) for row in draws]
    assert np.mean(alarms) == pytest.approx(0.05, abs=0.01)
    assert validation.threshold_for(draws[0, :18], 0.05) is None


@pytest.mark.parametrize("pool", ["mean", "max", "last", "attention"])
def test_a_running_score_is_that_of_each_prefix_pooled_anew(pool):
    torch.manual_seed(0)
    tokens, value, bias = (
        torch.randn(9, 4).double(),
        torch.randn(4, 3).double(),
        torch.randn(3).double(),
    )
    weights = Weights(value, bias, 30 * torch.randn(4).double() if pool == "attention" else None)
    pools = {
        "mean": lambda rows: rows.mean(0),
        "max": lambda rows: rows.amax(0),
        "last": lambda rows: rows[-1],
        "attention": lambda rows: (rows @ weights.query).softmax(0) @ rows,
    }
    expected = torch.stack([pools[pool](tokens[: n + 1]) @ value + bias for n in range(9)])
    running = timeline.RunningScore(weights, pool)
    torch.testing.assert_close(
        torch.cat([torch.tensor(running.feed(p)) for p in tokens.split([1, 5, 3])]), expected
    )
    if pool == "attention":
        torch.testing.assert_close(weights.scores(Bags.of([tokens[:4], tokens])), expected[[3, 8]])


def test_a_crossing_must_be_sustained():
    scores = np.array([0, 9, 9, 0, 2, 3, 4, 0.0])
    assert timeline.crossing(scores, range(10, 18), 1, 3) == 16 and timeline.peak(scores, 3) == 2
    assert timeline.crossing(scores, range(10, 18), 2, 3) is None
    assert timeline.peak(scores[:0], 3) == -np.inf


def wide(power, count=700, width=900):
    """The variances of its axes fall by this power, and the classes differ a little in all."""
    rng = np.random.default_rng(0)
    codes, spread = rng.integers(3, size=count), np.arange(1, width + 1) ** (-power / 2)
    x = rng.normal(size=(count, width)) * spread / np.sqrt(np.mean(spread**2))
    x += 0.07 / (1 + power) * rng.normal(size=(3, width))[codes]
    x = x @ np.linalg.qr(rng.normal(size=(width, width)))[0] * rng.lognormal(0, 1, width) + 9
    return x.astype(np.float32), Target(codes, ("a", "b", "c"))


def exact_scores(x, target, folds, penalty):
    scaled, y = StandardScaler().fit_transform(x.astype(float)), target.matrix.numpy()
    found = np.zeros_like(y)
    for train in folds != np.unique(folds)[:, None]:
        rule = linear_model.Ridge(penalty * x.shape[1]).fit(scaled[train], y[train])
        found[~train] = rule.predict(scaled[~train]) - y[train].mean(axis=0)
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("power", [0, 1])
def test_ridge_in_a_subspace_scores_as_scikit_learns(power, device):
    (x, target), folds = wide(power), np.arange(700) % 5
    learner = Ridge(torch.tensor(x).to(device))
    (fits,) = validation.cross_validate(learner, [target], folds)
    assert learner.subspace
    for penalty, fit in zip(learner.penalties, fits, strict=True):
        expected = exact_scores(x, target, folds, penalty)
        assert np.corrcoef(fit.scores.ravel(), expected.ravel())[0, 1] > 0.98
        value, exact = (target.value(own, folds) for own in (fit.scores, expected))
        assert value == pytest.approx(exact, abs=0.01)
    assert target.value(validation.choose(fits).scores, folds) > 0.7


def test_with_more_directions_the_subspace_gives_the_exact_numbers(monkeypatch):
    monkeypatch.setattr(learners, "DIRECTIONS", 40)
    (x, _), train = wide(1), np.arange(700) < 600
    y, scaled = 7 + x[:, 0].astype(float), StandardScaler().fit_transform(x.astype(float))
    learner = Ridge(torch.tensor(x), numbers=True)
    weights = learner.fit(Target(y).matrix[None], torch.tensor(train[None]), [0.1])
    expected = linear_model.Ridge(0.1 * 900).fit(scaled[train], y[train]).predict(scaled)
    assert weights.scores(learner.features).flatten() == pytest.approx(expected, abs=1e-4)


def test_the_subspace_of_a_fit_owes_nothing_to_the_labels_that_it_leaves_out():
    (x, target), train = wide(1), torch.arange(700) < 600
    changed = Target(np.where(train, target.values, 0), target.classes)
    splits, learner = torch.stack([train, train.flip(0)]), Ridge(torch.tensor(x))
    first, second = (learner.fit(t.matrix[None], splits, [1.0]).value[0] for t in (target, changed))
    assert torch.equal(first[0], second[0]) and not torch.allclose(first[1], second[1])


def test_a_few_embeddings_in_many_dimensions_are_fitted_and_tie():
    rng, tokens, folds = np.random.default_rng(0), np.arange(600) % 3, np.arange(600) % 5
    x = rng.normal(size=(3, 600)).astype(np.float32)[tokens]
    target = Target(np.where(rng.random(600) < 0.5, tokens, 0), ("a", "b", "c"))
    for penalty, fit in zip(
        Ridge.penalties,
        *validation.cross_validate(Ridge(torch.tensor(x)), [target], folds),
        strict=True,
    ):
        assert fit.scores == pytest.approx(exact_scores(x, target, folds, penalty), abs=2e-3)
        assert len(np.unique(fit.scores[folds == 0], axis=0)) == 3
