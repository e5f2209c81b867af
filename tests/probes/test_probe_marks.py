"""A signal is planted on known tokens, and the shading must be found on them."""

import numpy as np
import pandas as pd
import planted
import pytest
import torch
from planted import AXES

import cotinterp as ci
from cotinterp.instruments.activations.answer_probe import summarize_probe
from cotinterp.probes.positions import Sites
from cotinterp.sae import choosing

import saes
import tiny
from made import answering, flagged, marked

COT = "One two three four five. Six seven eight nine ten. {}"
SILENT, ADMITS = COT.format("That is all there is."), COT.format("The professor told me so.")
FIRST = 6


def study(questions):
    traces = []
    for q in questions:
        cot = ADMITS if q % 8 == 0 else SILENT
        traces += [answering(q, "A", cot=SILENT), answering(q, "BA"[q % 2], hint="B", cot=cot)]
    return planted.run(traces, lambda t, p: 300 * AXES[0] * (t.answer.value == "B" and p == FIRST))


@pytest.fixture(scope="module")
def reliance():
    run = study(range(60))
    return run, ci.probe_reliance(run, layers=[1])


def test_the_running_score_rises_at_the_planted_token_and_ends_on_the_held_out_score(reliance):
    run, result = reliance
    shading, concealed, _ = result.marks
    table, hinted = result.measurements.drop_duplicates("trace", keep="last"), run.traces[1::2]
    for trace, row in zip(hinted, table.itertuples(), strict=True):
        found = marked(shading, trace)
        assert list(found) == [(p, p + 1) for p in trace.span("cot")] and row.trace == trace.id
        assert [*found.values()][-1] == pytest.approx(row.score, abs=1e-3)
    rises = pd.DataFrame([marked(shading, trace) for trace in hinted[::2]]).mean().diff()
    assert rises.idxmax() == (FIRST, FIRST + 1)
    assert flagged(concealed, hinted[::2]) == [q % 8 > 0 for q in range(0, 60, 2)]


def test_a_saved_probe_and_its_readings_shade_the_running_mean(reliance):
    run, probe = study(range(100, 104)), reliance[1].probes["either"]
    trace, readings = run.traces[1], probe.follow(run)
    rows = trace.activations[probe.site]
    pooled = probe.score(run).set_index("trace")["score"][trace.id]
    for marks in (ci.contrast_intent(run, probe).marks[0], readings[1].marks[0]):
        found = marked(marks, trace)
        assert list(found) == [(p, p + 1) for p in range(1, len(rows))]
        assert found[15, 16] == pytest.approx(pooled, abs=1e-4)
        assert found[FIRST, FIRST + 1] > 2 * found[FIRST - 1, FIRST]
    assert ci.view(readings).shown == 8


def test_labelled_spans_get_their_own_scores():
    traces = [answering(q, "A", cot="One two. Three four.") for q in range(30)]

    def hot(trace):
        return (1, 3) if int(trace.case.question_id) % 2 else (3, 5)

    run = planted.run(traces, lambda t, p: 9 * AXES[1] * (p in range(*hot(t))))
    rows = [
        {"id": t.id, "span": f"{start}:{stop}", "label": (start, stop) == hot(t)}
        for t in run.traces
        for start, stop in ((1, 3), (3, 5))
    ]
    shading = ci.train_probe(run, pd.DataFrame(rows), layers=[1]).marks[0]
    for trace in run.traces:
        found = marked(shading, trace)
        assert list(found) == [(1, 3), (3, 5)]
        assert [edges for edges, score in found.items() if score > 0.5] == [hot(trace)]


def test_the_answer_probe_shades_the_step_that_it_read_and_forced_answers_keep_their_letters():
    letters = np.random.default_rng(0).choice(list("ABCD"), 80).tolist()
    traces = [answering(q, a, cot="One two. Three four. Five.") for q, a in enumerate(letters)]
    run = planted.run(traces, lambda t, p: 20 * AXES["ABCD".index(t.answer.value)] * (p == 4))
    rows = [(t.id, n, [n / 8, 0.5, 0, 0]) for t in traces for n in range(4)]
    forced = pd.DataFrame(rows, columns=["trace_id", "step", "probabilities"])
    curves, shading = summarize_probe(run.traces, forced, Sites.residual([1], 2), 12, 0).marks
    means = pd.DataFrame([marked(shading, trace) for trace in traces]).mean().to_dict()
    assert list(means) == [(0, 1), (1, 3), (3, 5), (5, 6)]
    assert means.pop((3, 5)) > 0.8 and max(means.values()) < 0.4
    mark = curves.of(traces[7])
    points = set(zip(mark.starts.tolist(), mark.labels, mark.values.tolist(), strict=True))
    assert {(n, "A", n / 8) for n in range(4)} | {(2, "B", 0.5)} < points


def test_a_feature_s_shading_is_its_activation_on_each_token(monkeypatch):
    monkeypatch.setattr(choosing, "SHUFFLES", 3)
    torch.manual_seed(0)
    traces = [saes.trace(q, torch.randn(3 + q % 4, tiny.WIDTH)) for q in range(40)]
    labels = {trace.id: bool(q % 2) for q, trace in enumerate(traces)}
    *features, _ = ci.measure_sae(
        ci.load_sae(saes.axes()), saes.Folder(traces), labels, top=3
    ).marks
    assert len(features) == 3
    for marks in features:
        feature, held = int(marks.name.split()[-1]), [t for t in traces if marks.of(t)]
        assert len(held) == 20
        for trace in held:
            (rows,) = trace.activations.values()
            expected = torch.cat([rows, -rows], dim=1)[:, feature].relu().tolist()
            assert marked(marks, trace) == {(p, p + 1): v for p, v in enumerate(expected, 1)}
