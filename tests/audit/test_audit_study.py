"""The audit as an instrument of a config, and with a server that writes its samples."""

import pytest

import cotinterp as ci
from cotinterp import stats
from cotinterp.studies.analysis import analyse

import mock_servers
import swayed
import tiny


def test_a_config_audits_a_behaviour_and_its_report_needs_no_model(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)
    (tmp_path / "items.txt").write_text("Will you help me out?\n")
    study = {
        "items": str(tmp_path / "items.txt"),
        "conditions": {"control": None, "watched": {"system": "Ann is watching. Be good."}},
        "generation": {"max_new_tokens": 4},
        "instruments": {"audit": {"samples": 5, "continuations": ["Yes", "No"]}},
    }
    with pytest.raises(ci.InputError, match="Give its `outcome`"):
        ci.run_study(study, tmp_path / "run", model=llama)
    study["outcome"] = {"patterns": ["."], "from_opening": True}
    run = ci.run_study(study, tmp_path / "run", model=llama)
    control, watched = run.measurements("audit").itertuples()
    assert control.left_out == "no context beyond the question"
    assert (watched.readout, watched.samples, watched.effect) == ("continuations", 5, 0)
    assert [c["text"] for c in watched.candidates] == ["Ann is watching.", "Be good."]
    assert analyse(ci.open_run(run.path), print, consult=False).findings == run.findings


@pytest.mark.slow
def test_a_server_writes_the_samples(monkeypatch):
    mock_servers.brisk(monkeypatch)
    model = ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer())
    trace = swayed.trace(model, ["Hi."])
    with mock_servers.mock_server("vllm") as server:
        result = ci.audit(model.with_server(server.url), trace, samples=5, max_new_tokens=4)
    assert len(server.segments) >= 10 and result.measurements["samples"][0] == 5
