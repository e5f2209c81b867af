"""Training an SAE, and its fit beside PCA."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import cotinterp as ci
from cotinterp.probes import questions
from cotinterp.sae import autoencoder, pca, training

import saes
from saes import SITE

SMALL = {"features": 48, "active": 2, "held_out": 0.25}


def rows_of(traces):
    return torch.cat([trace.activations[f"{SITE}@cot"] for trace in traces])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
def test_planted_directions_are_learned_and_beat_pca(architecture, monkeypatch):
    for name in ("init", "log"):
        monkeypatch.setattr(f"wandb.{name}", lambda *_, **__: pytest.fail("it logged to wandb"))
    run, directions = saes.sparse_run(100)
    with torch.inference_mode():
        sae = ci.train_sae(run, architecture=architecture, epochs=200, **SMALL)
    assert (directions @ sae.lens.W_dec.T).amax(dim=1).median() > 0.95
    found = ci.measure_sae(sae, run)
    assert found.metric("sae_explained_variance").n == 25
    assert found.metric("sae_explained_variance").low > 0.8
    assert found.metric("sae_variance_gain", control="pca_in_sample").low > 0.3
    assert found.metric("sae_active_features").value == pytest.approx(2, abs=0.3)
    rows = rows_of(run.traces)
    assert sae.lens.cfg.architecture() == {"batchtopk": "jumprelu"}.get(architecture, "topk")
    torch.testing.assert_close(sae.encode(rows)[:1], sae.encode(rows[:1]))


def test_held_out_questions_are_never_read_and_a_seed_repeats():
    run, _ = saes.sparse_run(40)
    state, sae = torch.get_rng_state(), ci.train_sae(run, epochs=2, **SMALL)
    assert torch.equal(state, torch.get_rng_state())
    trained = questions.among(run.traces, sae.trained_on)
    assert sum(trained) == 30
    kept = [
        t if used else replace(t, activations={})
        for t, used in zip(run.traces, trained, strict=True)
    ]
    assert ci.train_sae(saes.Folder(kept), epochs=2, **SMALL).digest == sae.digest
    assert ci.train_sae(run, epochs=2, seed=1, **SMALL).digest != sae.digest


def test_a_question_is_known_again_under_another_id_and_is_not_scored():
    run, _ = saes.sparse_run(12)
    sae = ci.train_sae(run, epochs=1, **SMALL | {"held_out": 0.0})
    again = [
        replace(t, case=replace(t.case, dataset="new", question=f" {t.case.question.upper()}"))
        for t in run.traces
    ]
    found = ci.measure_sae(sae, saes.Folder(again), least_fit=-9.0)
    assert "held-out questions" in found.metric("sae_explained_variance").reason
    assert "12 of 12 traces were left out" in found.findings[0]


def test_a_run_larger_than_the_buffer_is_streamed_whole(monkeypatch):
    monkeypatch.setattr(training, "BUFFER_CELLS", 60 * 16)
    run, _ = saes.sparse_run(12)
    batches, every = training._batches(run.traces, SITE, 240, 0), rows_of(run.traces)
    epochs = [torch.cat([next(batches) for _ in range(4)]) for _ in range(2)]
    assert all(torch.equal(rows.unique(dim=0), every.unique(dim=0)) for rows in epochs)
    assert [len(rows) for rows in epochs] == [240, 240] and not torch.equal(*epochs)


def test_every_share_equals_a_plain_computation(monkeypatch):
    monkeypatch.setattr(autoencoder, "_CELLS_AT_ONCE", 7 * 64)
    run, _ = saes.sparse_run(14, active=5)
    traces, held = run.traces, run.traces[4:]
    sae = ci.load_sae(saes.module("TopK", width=16, k=3)).for_model(run)
    found = ci.measure_sae(
        replace(sae, trained_on=questions.digests_of(traces[:4])), run, least_fit=-9.0
    )
    x, keys = rows_of(held), questions.wording_keys(held)
    errors = {None: float((x - sae.lens(x)).square().sum()), "pca": 0, "pca_largest": 0}
    best = PCA(3).fit(x)
    errors["pca_in_sample"] = np.square(best.inverse_transform(best.transform(x)) - x.numpy()).sum()
    for fold in range(pca.FOLDS):
        out = [held[keys.index(key)] for key in questions.shuffled(keys, 0)[fold :: pca.FOLDS]]
        squares = (
            PCA().fit(rows_of([t for t in traces if t not in out])).transform(rows_of(out)) ** 2
        )
        errors["pca"] += squares[:, 3:].sum()
        errors["pca_largest"] += np.sort(squares)[:, :-3].sum()
    total = float((x - x.mean(dim=0)).square().sum())
    for name, error in errors.items():
        metric = found.metric("sae_explained_variance", **({"control": name} if name else {}))
        assert metric.value == pytest.approx(1 - error / total, abs=1e-4) and metric.n == 10
    features, row = sae.lens.encode(rows_of(held[:1])), found.measurements.iloc[4]
    assert row.features.tolist() == features.any(dim=0).nonzero()[:, 0].tolist()
    features, start = features[:, row.features], next(iter(held[0].span("cot")))
    assert np.allclose(row.means, features.mean(dim=0)) and np.allclose(row.peaks, features.amax(0))
    assert (row.places - start).tolist() == features.argmax(dim=0).tolist()
    assert row.counts.tolist() == (features > 0).sum(dim=0).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": 1000}, "more tokens than features"),
        ({"features": 8, "active": 9}, "more features than are active"),
        ({"architecture": "top_k"}, "Did you mean 'topk'"),
        ({"site": "blocks.*.hook_resid_post"}, "Give one `site`"),
        ({"site": "blocks.2.hook_resid_post"}, "lacks the activations"),
        ({"held_out": 1.0}, "below 1"),
        ({"epochs": 0}, "at least 1"),
        ({"device": "abacus"}, "Unknown device"),
    ],
)
def test_bad_training_arguments_are_refused(options, message):
    with pytest.raises(ci.InputError, match=message):
        ci.train_sae(saes.sparse_run(8)[0], **options)
