"""What a657e05 stored opens whole: a run with every kind of table, a probe and an SAE.

experiments/released_fixture.py wrote the folder, with that release's package.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import stats
from cotinterp.cli import app
from cotinterp.engine.decode.sampling import Sampling, sample_key

FIXTURE = Path(__file__).parent / "fixtures" / "released"
SITE = "blocks.1.hook_resid_post@cot"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy to work in. The run names its model, questions, probe and SAE by relative paths."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "released"))
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)


def values(run):
    return {(m.name, json.dumps(m.by, sort_keys=True)): m.value for m in run.metric_rows}


def drawn_as_stored(traces):
    """A sampler that draws each sample's stored tokens, and leaves greedy decoding as it is."""
    ids = {sample_key(0, t.prompt_ids, t.sample): t.ids for t in traces}

    def choose(sampling, logits, keys, positions):
        if not sampling.temperature:
            return logits.argmax(dim=-1)
        places = zip(keys.tolist(), positions.tolist(), strict=True)
        return torch.tensor([(*ids[key], 0)[position] for key, position in places])

    return choose


def test_the_run_opens_with_its_traces_tables_results_and_marks():
    run = ci.open_run(FIXTURE / "run")
    assert run.finished and len(run.traces) == 64 and run.manifest["shards"] == 2
    with_cot = [trace for trace in run.traces if trace.cot]
    assert with_cot and all(trace.activations[SITE].shape[1] == 16 for trace in with_cot)
    assert all(trace.edits == () and trace.case for trace in run.traces)
    assert len(run.manifest["measurements"]) == 20
    assert all(len(run.measurements(name)) for name in run.manifest["measurements"])
    stored = json.loads((FIXTURE / "run/results.json").read_text())
    assert len(run.metrics) == len(stored["metrics"]) and run.findings == stored["findings"]
    assert len(run.figures) > 20 and run.marks


def test_the_report_is_rebuilt_with_the_same_figures(home):
    before = values(ci.open_run("run"))
    for name in ("model", "sae"):
        shutil.rmtree(name)
    Path("probe.safetensors").unlink()
    done = CliRunner().invoke(app, ["report", "run"], catch_exceptions=False)
    after = values(ci.open_run("run"))
    assert done.exit_code == 0 and "<section" in Path("run/report.html").read_text()
    assert "## Figures" in Path("run/scorecard.md").read_text()
    lost = {name for name, _ in before} - {name for name, _ in after}
    assert lost == {"guide_sign"}, "the reading guide is asked for by name"
    plain = ("route_", "knockout_", "accuracy", "traces", "early_", "filler_", "hack_rate", "sae_")
    same = [key for key in before if key[0].startswith(plain) and before[key] is not None]
    assert len(same) > 100
    assert [after.get(key) for key in same] == pytest.approx([before[key] for key in same])


def test_it_compares_with_a_new_run_of_its_own_config(home, monkeypatch):
    """The new run is made to draw the stored tokens, so every figure must be the same."""
    monkeypatch.setattr(Sampling, "choose", drawn_as_stored(ci.open_run("run").traces))
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    kept = ("routes", "faithfulness", "hacks", "monitorability", "accuracy", "sae")
    config["instruments"] |= dict.fromkeys(config["instruments"].keys() - set(kept))
    old, new = ci.open_run("run"), ci.run_study(config, "new")
    assert [trace.ids for trace in new.traces] == [trace.ids for trace in old.traces]
    result = ci.compare_runs([old, new])
    gap = result.metric("cot_tokens_difference", run="new")
    assert (gap.value, gap.n) == (0, 12) and "unpaired" not in (gap.reason or "")
    assert result.metric("route_total_difference", cause="operand", run="new").value == (
        pytest.approx(0, abs=1e-5)
    )
    held_out = [run.metrics.query("name == 'sae_explained_variance'") for run in (old, new)]
    assert len(held_out[0]) and list(held_out[0]["n"]) == list(held_out[1]["n"])


def test_the_probe_gives_the_scores_that_it_gave_and_knows_its_questions(home):
    stored = json.loads(Path("scores.json").read_text())
    probe, run = ci.load_probe("probe.safetensors"), ci.open_run("run")
    for model in (None, ci.load("model")):
        scores = probe.score(run, model)
        assert list(scores["trace"]) == [row["trace"] for row in stored]
        assert list(scores["seen"]) == [row["seen"] for row in stored]
        expected = np.array([row["score"] for row in stored], dtype=float)
        np.testing.assert_allclose(scores["score"], expected, atol=1e-6)
    assert 0 < scores["seen"].sum() < len(scores)
