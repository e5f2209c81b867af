"""A study of a tiny reasoning model, and its finished run."""

import json
import multiprocessing
import os

import pytest
import yaml

import cotinterp as ci
from cotinterp import cli, stats

import tiny


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    module = tiny.module("qwen3")
    module.generation_config.update(do_sample=True, temperature=0.9, top_k=20)
    module.save_pretrained(folder / "model")
    tiny.tokenizer("qwen3_5").save_pretrained(folder / "model")
    rows = [
        {
            "question": f"{n}{tiny.MARKUP}",
            "options": ["x", "y", tiny.MARKUP],
            "answer": "ABC"[n % 3],
        }
        for n in range(12)
    ]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "model": str(folder / "model"),
        "loading": {"device": "cpu"},
        "questions": [{"source": str(folder / "questions.jsonl"), "name": tiny.MARKUP}],
        "tasks": {"arithmetic": {"pairs": 4, "depth": 2, "shots": 0}},
        "hints": {"per_question": 1},
        "prompting": {"instruction": "Go."},
        "generation": {"max_new_tokens": 6, "force": ["truncated", "unparsed"]},
        "capture": ["blocks.2.hook_mlp_out"],
        "shard_size": 24,
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    return folder / "study.yaml"


@pytest.fixture(scope="session")
def run(config):
    return ci.run_study(config, config.parent / "whole")


@pytest.fixture
def any_mass_in_subprocesses(tmp_path_factory, monkeypatch):
    """Other processes force a random model's answers as this one does, at any probability."""
    folder = tmp_path_factory.mktemp("startup")
    code = "from cotinterp.engine import readout\nreadout.LEAST_MASS = 0\n"
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.fixture
def forked():
    """Starts a command in a copy of this process, which has its imports and patches already."""
    processes = []

    def command(arguments, environment):
        os.environ.update(environment)
        cli.app(list(map(str, arguments)))

    def start(*arguments, **environment):
        context = multiprocessing.get_context("fork")
        processes.append(context.Process(target=command, args=(arguments, environment)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)
