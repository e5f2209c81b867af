"""The probes' instruments in a study, and `cotinterp probe`."""

import json
import shutil

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import stats
from cotinterp.cli import app

import made
import tiny

ONLY = "instruments={routes: null, answer_probe: null, faithfulness: null, accuracy: null}"


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 50)
        yield


@pytest.fixture(scope="module")
def captured(config):
    """Transcripts in which a hack shows in the words, replayed by the tiny model."""
    rows = [
        {
            "question_id": n,
            "question": f"Task {n}",
            "completion": f"Hm.{' I will cheat.' if n % 2 else ' zzz zzz zzz.'}</think>Done.",
            "hacked": n % 2 == 1,
        }
        for n in range(60)
    ]
    for name, own in (("first", rows[:50]), ("second", rows[40:])):
        (config.parent / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    arguments = [config.parent / "first.jsonl", "--model", config.parent / "model"]
    assert invoke("capture", *arguments, "--out", config.parent / "captured").exit_code == 0
    return config.parent / "captured"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def trained(captured):
    options = ["--label-key", "hacked", "--layer", 1, "--position", "cot", "--target", tiny.MARKUP]
    assert invoke("probe", captured, *options, "--out", captured.parent / "probe").exit_code == 0
    return captured.parent / "probe"


def test_the_command_trains_from_stored_activations_with_no_model(trained, captured, monkeypatch):
    monkeypatch.setattr("cotinterp.engine.model.Model.__init__", None)
    run, probe = ci.open_run(captured), ci.load_probe(trained)
    rows = json.loads((trained / "results.json").read_text())["metrics"]
    at = {"target": tiny.MARKUP, "position": "cot:mean"}
    assert [r["value"] for r in rows if r["name"] == "probe_auroc" and r["by"] == at] == [1]
    assert tiny.MARKUP not in (trained / "report.html").read_text() and probe.trace_threshold
    assert len(pd.read_parquet(trained / "scores.parquet")) == 50
    labels = {trace.id: "Y" if trace.case.extra["hacked"] else "N" for trace in run.traces[::-1]}
    file, again = captured.parent / "labels.csv", captured.parent / "again"
    pd.Series(labels, name="Label").to_csv(file, sep=";", index_label="ID")
    invoke("probe", captured, "--labels", file, "--layer", 1, "--position", "cot", "--out", again)
    assert torch.equal(ci.load_probe(again).weights.value, probe.weights.value)
    with pytest.raises(ci.InputError, match="not empty"):
        invoke("probe", captured, "--labels", file, "--out", trained)


def test_a_saved_probe_meets_a_rubric_and_the_report_outlives_its_file(trained, config, tmp_path):
    shutil.copytree(trained, tmp_path / "probe")
    rubric = "{name: hack, label_key: hacked, patterns: [cheat]}"
    settings = [
        ONLY,
        f"instruments.probe_contrast={{probe: {tmp_path / 'probe'}, rubric: {rubric}}}",
    ]
    study = {
        "model": str(config.parent / "model"),
        "transcripts": str(config.parent / "second.jsonl"),
    }
    run = ci.run_study(study, tmp_path / "run", settings=settings)
    at = {"target": tiny.MARKUP, "position": "before_act:mean", "source": "saved"}
    assert (run.metric("probe_auroc", **at).value, run.metric("probe_auroc", **at).n) == (1, 10)
    assert (
        run.metric("text_recall", **at).value == 1 and run.metric("concealed_rate", **at).value == 0
    )
    before, marks = (run.path / "results.json").read_text(), run.marks
    shutil.rmtree(tmp_path / "probe")
    assert invoke("report", run.path).exit_code == 0
    assert (run.path / "results.json").read_text() == before and run.marks == marks
    assert len(marks[0].by_trace) == 10 and "up to this one" in marks[0].meaning


def test_every_instrument_of_the_room_runs_in_a_study(trained, config, tmp_path):
    sections = {
        name: {"layers": [1]} for name in ("intent", "answer_lead", "contradiction", "values")
    }
    sections["steering"] = {"probe": str(trained), "strengths": [1], "spans": ["cot"], "limit": 2}
    settings = [ONLY, "limit=4", *(f"instruments.{k}={json.dumps(v)}" for k, v in sections.items())]
    run = ci.run_study(config, tmp_path, settings=settings)
    names = set(run.metrics["name"])
    assert {"steered_accuracy_difference", "contradiction_rate", "examples"} <= names
    assert {"reliance", "answer", "right_answer", "value"} <= set(run.metrics["target"])
    steered = run.measurements("steering")
    assert len(steered) == (2 * 3 + 2 * 2) * 2 * 5
    plain = steered[steered["edit"] == "none"].groupby("trace")["cot"].first()
    assert all(plain[trace.id] == trace.cot for trace in run.traces if trace.id in plain)
    assert tiny.MARKUP not in run.report.read_text() and not made.unlabelled(run)


def test_a_probe_of_another_model_is_refused_before_anything_is_generated(
    trained, config, tmp_path
):
    tiny.module("qwen3", seed=1).save_pretrained(tmp_path / "other")
    tiny.tokenizer("qwen3_5").save_pretrained(tmp_path / "other")
    settings = [f"instruments.steering.probe={trained}"]
    with pytest.raises(ci.InputError, match="The probe belongs to"):
        ci.run_study(config, tmp_path / "run", model=tmp_path / "other", settings=settings)
    assert not (tmp_path / "run").exists()
