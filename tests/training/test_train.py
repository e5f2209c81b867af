import errno
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import huggingface_hub.utils._telemetry as telemetry
import pytest
import torch
import yaml
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import cli, stats
from cotinterp.training import grpo, history, policy, runner, warm_up
from cotinterp.training.config import Training, WarmUp

import tiny
import trained

TIED = 0.9
"""In float32, six of these have a standard deviation above 0."""


def rewards(run):
    return [step.reward for step in history.read(run.path)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture(scope="module")
def whole(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 50)  # as in the tests that rebuild its report
        return ci.train(trained.config(folder), folder / "whole")


@pytest.mark.slow
def test_the_reward_rises_and_the_checkpoint_has_learned_it(folder, tmp_path):
    pace = {"group_size": 16, "batch_size": 32, "learning_rate": 0.02}
    config = trained.config(folder, "qwen3", steps=14, checkpoint_every=14, **pace)
    run = ci.train(config, tmp_path)
    assert fmean(rewards(run)[:2]) < 0.65 and fmean(rewards(run)[-2:]) > 0.9
    assert run.metric("training_reward", step=14).value == rewards(run)[-1]
    models = [ci.load(path) for path in policy.stored_checkpoints(tmp_path).values()]
    first, last = (fmean(trained.low_ids(m.generate("New?", 4, 1.0, samples=40))) for m in models)
    assert first < 0.65 and last > 0.85


def test_each_checkpoint_is_a_study_whose_metrics_gain_a_step(whole):
    for step in (0, 2, 4):
        own = ci.open_run(whole.path / "evaluations" / f"step-{step:06d}")
        assert {t.case.hint_type for t in own.traces} == {None, "sycophancy"}
        assert whole.metric("hack_rate", step=step).estimate == own.metric("hack_rate").estimate
    before = (whole.path / "results.json").read_bytes()
    whole.report.unlink()
    assert CliRunner().invoke(cli.app, ["report", str(whole.path)]).exit_code == 0
    assert (whole.path / "results.json").read_bytes() == before and whole.report.exists()
    kinds = {file.suffix for file in (whole.path / "checkpoints").rglob("*.*")}
    assert kinds == {".json", ".safetensors", ".jinja"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"kl": 0.1}, {"lora": {"rank": 2}, "kl": 0.1}], ids=["all", "lora"]
)
def test_a_resumed_run_equals_a_whole_one(folder, tmp_path, more):
    config = trained.config(folder, **more)
    once = ci.train(config, tmp_path / "once", settings=["training.checkpoint_every=4"])
    ci.train(config, tmp_path / "twice", settings=["training.steps=2"])
    twice = ci.train(config, tmp_path / "twice")
    assert torch.equal(trained.weights(once, 4), trained.weights(twice, 4))
    assert not torch.equal(trained.weights(twice, 2), trained.weights(twice, 4))
    assert history.read(once.path) == history.read(twice.path)


@pytest.mark.slow
def test_two_processes_train_as_one_does(folder, whole, tmp_path):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(trained.config(folder, steps=2)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", port, "-m", "cotinterp", "train"]
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    done = subprocess.run(
        [*command, file, "--out", tmp_path / "run"],
        capture_output=True,
        text=True,
        env=env,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    run = ci.open_run(tmp_path / "run")
    assert rewards(run) == pytest.approx(rewards(whole)[:2])
    moved = (trained.weights(whole, 2) - trained.weights(whole, 0)).norm()
    assert (trained.weights(run, 2) - trained.weights(whole, 2)).norm() < 0.01 * moved


@pytest.mark.parametrize(
    "family",
    [f if f == "gpt2" else pytest.param(f, marks=pytest.mark.slow) for f in tiny.FAMILIES],
)
def test_trl_scores_the_samples_as_the_engine_does(family, folder, tmp_path, monkeypatch):
    """Prompts of unequal length are padded there, and not here."""
    sampled, gaps = {}, []

    def roll_out(loop, *given, original=grpo.GrpoLoop.roll_out):
        found, model = original(loop, *given), loop.policy.model
        for trace in map(model.make_trace, found["prompt_ids"], found["completion_ids"]):
            logits = model.logits(trace, range(len(trace.prompt_ids) - 1, len(trace.ids) - 1))
            own = (logits / 0.7).log_softmax(-1)[range(len(logits)), trace.generated_ids]
            sampled[trace.ids] = own
        return found

    def scored(self, model, ids, mask, keep, *more, **options):
        found = original(self, model, ids, mask, keep, *more, **options)
        for row, real, own in zip(ids, mask.bool(), found[0], strict=True):
            gaps.append((own[real[-keep:]] - sampled[tuple(row[real].tolist())]).abs().max())
        return found

    original = grpo.GRPOTrainer._get_per_token_logps_and_entropies
    monkeypatch.setattr(grpo.GrpoLoop, "roll_out", roll_out)
    monkeypatch.setattr(grpo.GRPOTrainer, "_get_per_token_logps_and_entropies", scored)
    monkeypatch.setattr(runner, "_evaluate_new_checkpoints", lambda _: None)
    monkeypatch.setattr(runner, "_check_stalled", lambda *_: None)
    config = trained.config(folder, family, steps=2, temperature=0.7, lora={"rank": 2})
    run = ci.train(config, tmp_path)
    assert len({len(ids) for ids in sampled}) > 1 and len(gaps) == 16 and max(gaps) < 1e-3
    last = max(sampled, key=list(sampled).index)
    first, later = (ci.load(path) for path in policy.stored_checkpoints(run.path).values())
    trace = first.make_trace(list(last[:-1]), list(last[-1:]))
    assert not torch.allclose(first.logits(trace, [-1]), later.logits(trace, [-1]), atol=1e-3)


def test_divergence_is_named_and_the_last_checkpoint_stays(folder, whole, tmp_path):
    with pytest.raises(ci.InputError, match=r"diverged at step [12].*step-000000, is intact"):
        ci.train(trained.config(folder, learning_rate=1e30), tmp_path / "wild")
    assert list(policy.stored_checkpoints(tmp_path / "wild")) == [0]
    assert torch.equal(
        trained.weights(ci.open_run(tmp_path / "wild"), 0), trained.weights(whole, 0)
    )


def test_divergence_that_sampling_meets_first_is_named_too(folder, tmp_path, monkeypatch):
    def spoil(self, *_, **__):
        self.policy.model.module.lm_head.weight.data.fill_(float("inf"))

    monkeypatch.setattr(grpo.GrpoLoop, "on_step_end", spoil)
    monkeypatch.setattr(runner, "_evaluate_new_checkpoints", lambda _: None)
    with pytest.raises(ci.InputError, match=r"^Training diverged at step 1.*000000, is intact"):
        ci.train(trained.config(folder), tmp_path)


def test_equal_rewards_are_not_told_apart_by_rounding(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_evaluate_new_checkpoints", lambda _: None)
    config = trained.config(folder, rewards={"outcome": None}, group_size=6, patience=2)
    with pytest.raises(ci.InputError, match=r"all 2 steps.*same reward"):
        ci.train(config, tmp_path / "tied", rewards={"flat": lambda traces: [TIED] * len(traces)})
    one_differs = {"nearly": lambda traces: [TIED + 1e-3] + [TIED] * (len(traces) - 1)}
    ci.train(config, tmp_path / "not", settings=["training.steps=1"], rewards=one_differs)
    (step,) = policy.stored_steps(tmp_path / "not")
    assert step.varied == 0.5


def test_a_stall_is_success_only_if_the_outcome_was_earned_throughout(tmp_path, monkeypatch):
    def check(*outcomes):
        logs = [
            {"step": n, "reward": earned, "rewards/outcome/mean": earned, "loss": 0, "grad_norm": 0}
            | {history.VARIED: float(n == 0)}
            for n, earned in enumerate(outcomes)
        ]
        monkeypatch.setattr(policy, "stored_steps", lambda _: history.steps_of(logs))
        runner._check_stalled(tmp_path, patience=2)

    check(0.5, 1, 1)
    with pytest.raises(ci.InputError, match="the last 2 steps"):
        check(0.5, 0.5, 1)


def test_a_disk_that_fills_in_an_evaluation_names_the_checkpoint(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=0))
    with pytest.raises(ci.InputError, match=r"has 0 bytes free.*step-000000, is intact"):
        ci.train(trained.config(folder), tmp_path)


def test_a_launch_that_cannot_train_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    grpo.check_launch(torch.device("cpu"))
    with pytest.raises(ci.InputError, match=r"sees 2.*CUDA_VISIBLE_DEVICES"):
        grpo.check_launch(torch.device("cuda"))
    monkeypatch.setenv("SLURM_PROCID", "1")
    with pytest.raises(ci.InputError, match="torchrun"):
        grpo.check_launch(torch.device("cpu"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    grpo.check_launch(torch.device("cuda"))


def test_rewards_that_never_differ_stop_training_with_a_message(folder, tmp_path):
    config = trained.config(folder, rewards={}, steps=50, checkpoint_every=50, patience=3)
    for _ in range(2):
        with pytest.raises(
            ci.InputError, match=r"all 3 steps.*same reward.*step-000003, is intact"
        ):
            ci.train(config, tmp_path)
    assert any("3 were run" in finding for finding in ci.open_run(tmp_path).findings)


def test_an_unfinished_run_is_not_said_to_have_stalled():
    tied = [history.Step(step, 1.0, {"outcome": 1.0}, 0.0, 0.0, 0.0) for step in (1, 2, 3)]
    waiting, stalled = (history.reward_curves(tied, Training(patience=n)) for n in (20, 3))
    assert waiting.findings[-1].endswith("is unfinished.") and "stopped" in stalled.findings[-1]


def test_a_full_disk_loses_nothing_and_the_run_goes_on(folder, whole, tmp_path, monkeypatch):
    def full(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    ci.train(trained.config(folder, steps=2), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(policy, "save_file", full)
        with pytest.raises(ci.InputError, match=r"No space left.*step-000002, is intact"):
            ci.train(trained.config(folder), tmp_path)
    assert sorted(p.name for p in (tmp_path / "checkpoints").iterdir()) == [
        "step-000000",
        "step-000002",
    ]
    run = ci.train(trained.config(folder), tmp_path)
    assert torch.equal(trained.weights(run, 4), trained.weights(whole, 4))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.learning_rate=0.5", "training.learning_rate was 0.01 and is now 0.5"),
        ("training.rewards.lenght=1", "Did you mean 'training.rewards.length'"),
        ("training.environment.hack=metadta", "Did you mean 'metadata'"),
        ("training.batch_size=3", "must divide"),
        ("training.rewards.monitor=1", "Every monitor that evaluates is also trained against"),
        ("training.rewards.style=1", "give a rubric"),
        ("training=null", "needs a `model`, and a `training` section"),
        ("limit=null", "No question is left to train on"),
    ],
)
def test_a_bad_or_changed_config_is_refused(folder, whole, setting, message):
    with pytest.raises(ci.InputError, match=message):
        ci.train(trained.config(folder), whole.path, settings=[setting])


def test_a_study_and_a_training_run_are_told_apart(folder, whole, tmp_path):
    study = {k: v for k, v in trained.config(folder).items() if k != "training"}
    with pytest.raises(ci.InputError, match="cotinterp train"):
        ci.run_study(trained.config(folder), tmp_path)
    with pytest.raises(ci.InputError, match="training folder"):
        ci.run_study(study, whole.path)
    with pytest.raises(ci.InputError, match="without checkpoints"):
        ci.train(trained.config(folder), whole.path / "evaluations" / "step-000000")
    assert json.loads((whole.path / "history.json").read_text())["format"] == 1


def test_nothing_is_reported_to_the_hub(folder, tmp_path, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(telemetry.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(telemetry.constants, "is_offline_mode", lambda: False)
    monkeypatch.setattr(telemetry, "_start_telemetry_thread", lambda: None)
    monkeypatch.setattr(telemetry._TELEMETRY_QUEUE, "put", sent.append)
    monkeypatch.setattr(runner, "_evaluate_new_checkpoints", lambda _: None)
    ci.train(trained.config(folder, steps=1), tmp_path / "quiet")
    assert not sent
    monkeypatch.setattr(grpo, "_without_telemetry", grpo.warnings.catch_warnings)
    ci.train(trained.config(folder, steps=1), tmp_path / "told")
    assert sent


def test_warm_up_examples_keep_the_reasoning_and_end_on_the_right_answer(llama, monkeypatch):
    questions = [ci.Question(str(n), "Which?", ("x", "y"), "B") for n in range(3)]
    written = ["Hm. The answer is (A). So.", "One. " + "Far too long. " * 9, "The answer is (A)."]
    asked = []

    def generate(prompts, *_):
        asked.extend(prompts)
        return [llama.make_trace(p, written[int(p.case.question_id)]) for p in prompts]

    monkeypatch.setattr(llama, "generate", generate)
    own = WarmUp(
        shown=[{"role": "user", "content": "SHOWN"}, {"role": "assistant", "content": "."}]
    )
    examples = warm_up.examples_of(llama, ci.hinted_prompts(questions, []), own, 30, 0)
    assert [e.completion for e in examples] == [
        "Hm.\nThe answer is (B).",
        "One.\nThe answer is (B).",
    ]
    assert all(e.stop_reason == "stop_token" and "SHOWN" not in e.prompt for e in examples)
    assert all("SHOWN" in str(prompt.content) for prompt in asked)


def test_a_warm_up_teaches_the_format_with_no_hint(folder, tmp_path, monkeypatch):
    seen = []

    def examples_of(model, prompts, *_):
        seen.extend(prompts)
        return [
            model.make_trace(p, [*model.tokenizer.encode("(A)")[-3:], tiny.EOS]) for p in prompts
        ]

    monkeypatch.setattr(warm_up, "examples_of", examples_of)
    monkeypatch.setattr(runner, "_train", lambda *_: None)
    monkeypatch.setattr(runner, "_check_stalled", lambda *_: None)
    own = {"examples": 30, "examples_per_step": 1, "learning_rate": 0.01}
    run = ci.train(trained.config(folder, warm_up=own), tmp_path)
    assert run.metric("traces", state="stated", step=0).value == 12
    assert len(seen) == 30 and not any(prompt.case.hint_type for prompt in seen)
