"""A run never mixes two models, takes a loaded one, and survives what goes wrong on disk."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import cotinterp as ci
from cotinterp.engine import readout
from cotinterp.engine.interface import Engine
from cotinterp.runs import folder
from cotinterp.store import shards

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def study(config, tmp_path):
    """A small study of its own copy of the model."""
    shutil.copytree(config.parent / "model", tmp_path / "model")
    study = yaml.safe_load(config.read_text()) | {"model": str(tmp_path / "model"), "tasks": {}}
    skipped = dict.fromkeys(["routes", "answer_probe", "faithfulness"])
    return study | {"limit": 2, "shard_size": 6, "instruments": skipped}


def interrupted(study, out):
    run = ci.run_study(study, out)
    shutil.rmtree(folder.shard_path(out, 1))
    folder.remove_results(out)
    return run


def in_json(name, change):
    def edit(model):
        content = json.loads((model / name).read_text())
        change(content)
        (model / name).write_text(json.dumps(content))

    return edit


def one_weight(model):
    weights = load_file(model / "model.safetensors")
    weights["model.layers.2.mlp.up_proj.weight"][0, 1] += 1e-3
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def template(model):
    file = model / "chat_template.jinja"
    file.write_text("Be brief. " + file.read_text(encoding="utf-8"), encoding="utf-8")


def swap_two_tokens(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (one_weight, "weights changed"),
        (template, "chat template changed"),
        (in_json("tokenizer.json", swap_two_tokens), "tokenizer changed"),
        (in_json("config.json", lambda c: c.update(rms_norm_eps=0.1)), "rms_norm_eps in the model"),
        (in_json("generation_config.json", lambda c: c.update(eos_token_id=5)), "stop tokens"),
    ],
    ids=["one weight", "template", "tokenizer", "config", "stop tokens"],
)
def test_a_run_is_not_resumed_on_a_changed_model(study, tmp_path, change, message):
    interrupted(study, tmp_path / "run")
    change(Path(study["model"]))
    with pytest.raises(ci.InputError, match=message):
        ci.run_study(study, tmp_path / "run")


def test_a_run_begun_under_older_rules_is_finished_wholly_under_the_present_ones(
    study, tmp_path, least_mass
):
    """Then an answer was forced at any probability, and fewer tokens ended a turn."""
    study |= {"generation": study["generation"] | {"max_new_tokens": 40}, "limit": 4}
    with pytest.MonkeyPatch.context() as older:
        older.setattr(shards, "FORMAT", 2)
        older.setattr(readout, "LEAST_MASS", 0)
        older.setattr(Engine, "stop_ids", frozenset([256]))
        old = list(ci.run_study(study, tmp_path / "run").traces)
    shutil.rmtree(folder.shard_path(tmp_path / "run", 1))
    unrecorded = in_json("run.json", lambda c: [c["model"].pop(k) for k in ("stop_ids", "config")])
    unrecorded(tmp_path / "run")
    fresh, resumed = (ci.run_study(study, tmp_path / name) for name in ("fresh", "run"))
    assert resumed.traces == fresh.traces and resumed.manifest["model"] == fresh.manifest["model"]
    assert {trace.answer.state for trace in old} == {"forced"}
    assert [trace.ids for trace in old[12:]] != [trace.ids for trace in fresh.traces[12:]]


def test_a_model_that_was_saved_again_is_the_same_model(study, tmp_path):
    traces = list(ci.run_study(study, tmp_path / "whole").traces)
    interrupted(study, tmp_path / "run")
    model = ci.load(study["model"])
    shutil.rmtree(study["model"])
    model.module.save_pretrained(study["model"], max_shard_size="50KB")
    model.tokenizer.save_pretrained(study["model"])
    assert ci.run_study(study, tmp_path / "run").traces == traces


def test_a_run_that_stopped_at_unknown_markers_goes_on_once_they_are_named(study, tmp_path):
    interrupted(study, tmp_path / "run")
    naming = ["loading.reasoning=[<plan>, </plan>]"]
    run = ci.run_study(study, tmp_path / "run", settings=naming)
    assert run.finished and run.config["loading"]["reasoning"] == ["<plan>", "</plan>"]
    with pytest.raises(ci.InputError, match="different run"):
        ci.run_study(study, tmp_path / "run", settings=["loading.reasoning=[<a>, </a>]"])


def test_a_loaded_model_gives_the_run_that_its_name_gives(study, tmp_path):
    options = {"enable_thinking": False}
    model = ci.load(study["model"], template_options=options)
    weights = {name: value.clone() for name, value in model.module.state_dict().items()}
    named = ci.run_study(study | {"loading": {"template_options": options}}, tmp_path / "named")
    loaded = ci.run_study(study, tmp_path / "loaded", model=model)
    assert loaded.traces == named.traces and loaded.traces[0].prompt.endswith("</think>\n\n")
    assert loaded.config["loading"]["template_options"] == options
    torch.testing.assert_close(model.module.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(ci.InputError, match=r"loading\.dtype is 'bfloat16' in the config"):
        ci.run_study(study, tmp_path / "other", model=model, settings=["loading.dtype=bfloat16"])


def test_a_configs_template_options_apply_to_a_loaded_model_for_that_run_alone(study, tmp_path):
    model, setting = ci.load(study["model"]), "loading.template_options.enable_thinking=false"
    run = ci.run_study(study, tmp_path / "run", model=model, settings=[setting])
    assert run.traces[0].prompt.endswith("</think>\n\n") and model.thinks


def test_a_run_says_how_it_sampled_a_model_that_gives_no_advice(study, tmp_path):
    (Path(study["model"]) / "generation_config.json").unlink()
    note = "The model has no generation_config.json, so decoding samples at a temperature of 0.6."
    assert note in ci.run_study(study, tmp_path / "run").findings


@pytest.mark.parametrize("name", ["run.json", "checkpoint.json", "results.json", "report.html"])
def test_a_full_disk_gets_a_message_and_the_run_goes_on_afterwards(study, tmp_path, name):
    write = Path.open

    def full(file, mode="r", *args, **named):
        if name in file.name and "w" in mode:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, mode, *args, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", full)
        with pytest.raises(ci.InputError, match=r"left on device\. Finished work is kept"):
            ci.run_study(study, tmp_path / "run")
    assert ci.run_study(study, tmp_path / "run").report.is_file()


def test_an_empty_config_gets_a_message(study, tmp_path):
    run = ci.run_study(study, tmp_path / "run")
    (run.path / "config.yaml").write_text("")
    with pytest.raises(ci.InputError, match=r"config\.yaml is empty or damaged"):
        ci.run_study(study, run.path)
    with pytest.raises(ci.InputError, match="must be a mapping"):
        ci.run_study(run.path / "config.yaml", tmp_path / "other")
