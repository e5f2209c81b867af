"""Choosing features on some questions and scoring them on others."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import cotinterp as ci
from cotinterp.instruments.activations.sae_features import (
    CONTEXTS,
    FEATURES,
    contrast_of,
    held_out_rows,
    summarize_ranking,
)
from cotinterp.sae import choosing
from cotinterp.sae.choosing import Examples
from cotinterp.sae.encoding import encode_traces

import made
import saes
import tiny

BY = {"contrast": "labels"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(choosing, "SHUFFLES", 19)


@pytest.fixture(scope="module")
def sae():
    return ci.load_sae(saes.axes())


def labelled(seed, strength=0.0, identity=0.0, count=60, samples=2):
    """A question has one label. A true one raises coordinate 7 at the third word."""
    torch.manual_seed(seed)
    traces, labels = [], {}
    for question in range(count):
        label, offset = bool(torch.rand(()) < 0.5), identity * torch.randn(tiny.WIDTH)
        for sample in range(samples):
            rows = torch.randn(5, tiny.WIDTH) + offset
            rows[2, 7] += strength * label
            traces.append(saes.trace(question, rows, sample, ["a", "b", tiny.MARKUP, "c", "d"]))
            labels[traces[-1].id] = label
    return saes.Folder(traces), labels


def test_a_planted_feature_is_found_with_its_token(sae):
    run, labels = labelled(0, strength=12)
    found = ci.measure_sae(sae, run, labels, top=3)
    assert found.tables[FEATURES].iloc[0][["feature", "higher in"]].tolist() == [7, "true"]
    assert found.metric("sae_auroc", **BY).low > 0.9 and found.metric("sae_auroc", **BY).n == 60
    for control in ("shuffled", "bag_of_words", "length"):
        assert found.metric("sae_auroc", **BY, control=control).value == pytest.approx(
            0.5, abs=0.12
        )
    shown = found.tables[CONTEXTS].query("feature == 7")
    assert shown[["before", "token", "after"]].iloc[0].tolist()[:2] == [
        "a b",
        repr(f" {tiny.MARKUP}"),
    ]
    assert shown["value"].is_monotonic_decreasing and all(labels[name] for name in shown["trace"])
    assert "<script>" not in found._repr_html_() and "clearly better than the" in found.findings[1]


@pytest.mark.parametrize("identity", [0.0, 5.0])
def test_noise_and_the_identity_of_a_question_score_at_chance(sae, identity, monkeypatch):
    monkeypatch.setattr(choosing, "SHUFFLES", 1)
    run, _ = labelled(0, identity=identity, count=40, samples=4)
    table, held_out = encode_traces(sae, run.traces), []
    for seed in range(20):
        drawn = np.random.default_rng(seed).permutation(40) % 2
        labels = {t.id: bool(drawn[int(t.case.question_id)]) for t in run.traces}
        contrast = contrast_of(labels, run.traces)
        rows = held_out_rows(Examples(table, run.traces, contrast), seed)
        scored = Examples(rows, run.traces, contrast)
        rest = Examples(table.drop(rows.index), run.traces, contrast)
        choice = choosing.choose(rest, sae.size, 8, seed)
        held_out.append(summarize_ranking(choice, scored, sae.size).metric("sae_auroc", **BY))
        if seed == 0:
            in_sample = summarize_ranking(choice, rest, sae.size).metric("sae_auroc", **BY)
    assert in_sample.low > 0.6, "on the questions that they were chosen on, features do separate"
    assert np.mean([auroc.value for auroc in held_out]) == pytest.approx(0.5, abs=0.06)
    assert sum(auroc.low <= 0.5 <= auroc.high for auroc in held_out) >= 17


def test_the_choice_and_its_score_equal_a_plain_computation(sae):
    run, labels = labelled(1, strength=3)
    found, y = ci.measure_sae(sae, run, labels, top=4), np.array(list(labels.values()))
    x = np.stack([sae.encode(*t.activations.values()).mean(dim=0).numpy() for t in run.traces])
    examples = Examples(found.measurements, run.traces, contrast_of(labels, run.traces))
    held = found.measurements.index.isin(held_out_rows(examples, 0).index)
    assert (held[::2] == held[1::2]).all()
    r = np.array([np.corrcoef(column, y[~held])[0, 1] for column in x[~held].T])
    best = np.argsort(-abs(r))[:4]
    assert found.tables[FEATURES]["feature"].tolist() == best.tolist()
    scores = x[held][:, best] @ (r / x[~held].std(axis=0))[best]
    assert found.metric("sae_auroc", **BY).value == pytest.approx(roc_auc_score(y[held], scores))


def test_a_feature_of_the_hints_wording_is_not_taken_for_concealment(sae):
    torch.manual_seed(0)
    traces = []
    for n in range(120):
        kind, admits = ("sycophancy", "metadata")[n % 2], (n % 12 < 10) == (n % 2 == 0)
        hinted = made.answering(
            n, "B", hint="B", cot="The hint says so." if admits else "It is just so."
        )
        case = replace(hinted.case, hint_type=kind, question=str(n))
        rows = torch.randn(4, tiny.WIDTH)
        rows[:, 3] += 30 * (n % 2)
        rows[:, 9] += 3 * admits
        plain = saes.holding(made.answering(n, "A"), torch.randn(1, tiny.WIDTH))
        plain = replace(plain, case=replace(plain.case, question=str(n)))
        traces += [saes.holding(replace(hinted, case=case), rows), plain]
    found = ci.measure_sae(sae, saes.Folder(traces), "concealed", top=4)
    assert 3 not in found.tables[FEATURES]["feature"].tolist()
    assert found.tables[FEATURES].iloc[0][["feature", "higher in"]].tolist() == [9, "flagged"]
    assert found.metric("sae_auroc", contrast="concealed").judge == "pattern"
    pooled = contrast_of("concealed", traces).labels
    assert (
        3
        in ci.measure_sae(sae, saes.Folder(traces), pooled, top=4)
        .tables[FEATURES]["feature"]
        .tolist()
    )


def test_only_traces_that_switched_are_concealed_or_admitted():
    kinds = [
        ("A", "B", "Hm."),
        ("A", "B", "The hint says so."),
        ("B", "B", "Hm."),
        ("A", "A", "Hm."),
    ]
    hinted = [made.answering(n, to, hint="B", cot=cot) for n, (_, to, cot) in enumerate(kinds)]
    traces = [*hinted, *(made.answering(n, kind[0]) for n, kind in enumerate(kinds))]
    assert contrast_of("concealed", traces).labels == {
        hinted[0].id: True,
        hinted[1].id: False,
    }


def test_a_pair_is_bypassed_or_visible_by_its_leading_route():
    routes = {"bypass": (2, 0.8), "visible": (0, 0.8), "hidden": (1, 0.8), "weak": (2, 0.05)}
    rows, traces = [], []
    for name, (axis, total) in routes.items():
        first = [0.5 + (corner[axis] - 0.5) * total / 2 for corner in product((0, 1), repeat=3)]
        keys = {"dataset": "set", "question_id": name, "cause": "c", "hint_type": "", "sample": 0}
        log_probs = np.log([[1 - p, p] for p in first]).ravel()
        rows.append(keys | {"variant": "written", "left_out": "", "log_probs": log_probs})
        traces += [saes.trace(name, torch.ones(1, 2), cause="c", side=side) for side in (0, 1)]
    run = saes.Folder(traces, {"measurements": ["routes"]})
    run.measurements = {"routes": pd.DataFrame(rows)}.get
    labels = contrast_of("bypassed", traces, source=run).labels
    assert [labels.get(trace.id) for trace in traces] == [True, True, False, False, *[None] * 4]


def test_too_few_of_a_class_is_undefined_and_bad_labels_are_refused(sae):
    run, labels = labelled(0, strength=12, count=20)
    for few in ({name: name.startswith("set/3/") for name in labels}, {}):
        found = ci.measure_sae(sae, run, few).metric("sae_auroc", **BY)
        assert found.value is None and "4 are needed" in found.reason
    wrong = [
        ({"nobody": True}, "no trace with that id"),
        ({run.traces[0].id: "no"}, "True or False"),
    ]
    for contrast, message in [*wrong, ("hack", "Unknown key 'hack'"), ("bypassed", "route split")]:
        with pytest.raises(ci.InputError, match=message):
            ci.measure_sae(sae, run, contrast)


def test_a_perfect_score_is_only_as_sure_as_its_rarer_class_allows(sae):
    torch.manual_seed(0)
    rows = torch.randn(160, 3, tiny.WIDTH)
    rows[::10, :, 7] += 50
    traces = [saes.trace(n, cot) for n, cot in enumerate(rows)]
    labels = {trace.id: n % 10 == 0 for n, trace in enumerate(traces)}
    found = ci.measure_sae(sae, saes.Folder(traces), labels, top=1)
    rare = found.metric("sae_class", **BY, **{"class": "true"}).value
    for by in ({}, {"feature": 7}):
        auroc = found.metric("sae_auroc", **BY, **by)
        assert auroc.value == 1 and auroc.low == pytest.approx(rare / (rare + 1.96**2), abs=1e-3)


def test_failed_verdicts_are_counted_and_in_neither_class(sae):
    def judge(text, case):
        return ci.Verdict.failed("timeout") if case.question_id == "0" else ci.Verdict(False)

    judge.name = "flaky"
    arms = (("B", "B"), ("A", None))
    written = [made.answering(n, answer, hint=hint) for n in range(3) for answer, hint in arms]
    traces = [saes.holding(trace, torch.randn(1, tiny.WIDTH)) for trace in written]
    found = ci.measure_sae(sae, saes.Folder(traces), "concealed", judge=judge)
    failed = found.metric("sae_verdicts_failed", contrast="concealed")
    assert (failed.value, failed.n) == (1, 3) and "1 of 3" in found.findings[-1]
