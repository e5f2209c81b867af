"""A study whose samples a server writes."""

import json
import traceback

import pytest

import cotinterp as ci
from cotinterp import cli
from cotinterp.studies.config_file import read_config
from cotinterp.training.config import TrainingConfig

import mock_servers
import tiny
from mock_servers import mock_server, weights

KEY = "sk-not-to-be-stored"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny.module("llama").save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    rows = [{"question": f"{n}?", "options": ["x", "y"], "answer": "AB"[n % 2]} for n in range(4)]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "model": str(folder / "model"),
        "questions": str(folder / "questions.jsonl"),
        "hints": {"types": []},
        "prompting": {"instruction": "Go."},
        "generation": {"max_new_tokens": 6},
        "capture": ["blocks.2.hook_mlp_out@generated:mean"],
        "instruments": dict.fromkeys(["routes", "answer_probe", "faithfulness"]),
        "shard_size": 2,
    }


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    mock_servers.brisk(monkeypatch)


def test_a_study_survives_its_server_and_says_that_one_wrote(study, tmp_path, monkeypatch):
    monkeypatch.setenv("COTINTERP_SERVER_KEY", KEY)
    local, out = ci.run_study(study, tmp_path / "local"), tmp_path / "served"
    with mock_server("llamacpp") as first, mock_server("vllm") as second:
        first.key = KEY
        first.before = lambda request: setattr(first, "dead", len(first.segments) > 5)
        with pytest.raises(ci.InputError, match="run it again"):
            ci.run_study(study, out, settings=[f"generation.server={first.url}"])
        run = ci.run_study(study, out, settings=[f"generation.server=[{second.url}]"])
        assert 0 < len(second.segments) < 8
        first.paths.clear()
        second.paths.clear()
        cli.app(["report", str(out)], standalone_mode=False)
        ci.run_study(study, out, settings=[f"generation.server={second.url}"])
        assert not first.paths and not second.paths
    assert run.traces == local.traces and run.metric_rows == local.metric_rows
    assert all("server" in trace.generation for trace in run.traces)
    assert [server["kind"] for server in run.manifest["servers"]] == ["llama.cpp", "vLLM"]
    assert "A server (llama.cpp) wrote" in (out / "report.html").read_text(encoding="utf-8")
    assert "servers" not in local.manifest and run.config == local.config
    assert not [f for f in out.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_a_refused_server_leaves_no_mark_on_the_run(study, tmp_path):
    with mock_server(logits=weights(seed=1)) as other:
        model = ci.load(study["model"], server=other.url)
        with pytest.raises(ci.InputError, match="not the local one"):
            ci.run_study(study, tmp_path, model=model)
    assert "servers" not in ci.run_study(study, tmp_path).manifest


@pytest.mark.parametrize(
    "server",
    [
        f"http://me:{KEY}@127.0.0.1/v1",
        f"{{url: 'http://127.0.0.1/v1', api_key: {KEY}}}",
        f"{{url: 'http://127.0.0.1/v1', retries: {KEY}}}",
    ],
)
def test_a_config_with_a_secret_is_refused_without_showing_it(study, server):
    with pytest.raises(ci.InputError, match=r"generation\.server") as caught:
        read_config(study, {}, [f"generation.server={server}"])
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_checkpoints_of_training_cannot_be_served(study):
    with pytest.raises(ci.InputError, match="each checkpoint is another"):
        read_config(study, {}, ["generation.server=http://127.0.0.1/v1"], TrainingConfig)
