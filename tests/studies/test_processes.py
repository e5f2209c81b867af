import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import cotinterp as ci
from cotinterp.store import shards
from cotinterp.studies import processes

BIN = Path(sys.executable).parent


def launch(launcher, config, out):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    flags = {
        "torchrun": ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port],
        "accelerate": ["launch", "--cpu", "--num_processes", "1"],
    }
    command = [BIN / launcher, *flags[launcher], "-m", "cotinterp", "run", config, "--out", out]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def assert_same(folder, run):
    assert ci.open_run(folder).traces == run.traces
    assert (folder / "results.json").read_bytes() == (run.path / "results.json").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("any_mass_in_subprocesses")
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_processes_of_a_launcher_give_what_one_gives(launcher, config, run, tmp_path):
    done = launch(launcher, config, tmp_path)
    assert_same(tmp_path, run)
    assert [done.stderr.count(f"Stored shard {index};") for index in range(4)] == [1] * 4
    assert done.stdout.count("Report:") == 1


def test_after_one_of_two_is_killed_another_number_resumes(config, run, tmp_path, forked, capfd):
    def stall(writer, traces):
        (tmp_path / "stalled").touch()
        time.sleep(600)

    out = tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards.ShardWriter, "write_traces", stall)
        first = forked("run", config, "--out", out, RANK="0")
    while not (tmp_path / "stalled").exists():
        assert first.is_alive()
        time.sleep(0.1)
    second = forked("run", config, "--out", out, RANK="1")
    second.join(300)
    first.kill()
    first.join()
    assert second.exitcode == 0 and "Report:" not in capfd.readouterr().out
    stored = sorted(path.name for path in out.glob("shards/0*"))
    assert stored == ["00002", "00003"], "the first had begun its next shard too"
    assert not (out / "results.json").exists()
    ci.run_study(config, out)
    assert capfd.readouterr().err.count("Stored shard") == 2
    assert_same(out, run)


def test_the_leader_takes_over_a_shard_that_its_holder_left_undone(tmp_path):
    (tmp_path / ".claims").mkdir()
    held = os.open(tmp_path / ".claims" / "0", os.O_CREAT | os.O_RDWR)
    fcntl.flock(held, fcntl.LOCK_EX)
    with (
        processes.claim(tmp_path, 0, False) as first,
        processes.claim(tmp_path, 1, False) as second,
    ):
        assert (first, second) == (False, True)
    (tmp_path / "shards" / "00001").mkdir(parents=True)
    threading.Timer(0.1, os.close, [held]).start()
    with processes.claim(tmp_path, 0, True) as first, processes.claim(tmp_path, 1, True) as second:
        assert (first, second) == (True, False)


@pytest.mark.parametrize(
    ("variable", "gpus", "device"),
    [
        ("LOCAL_RANK", 4, "cuda:3"),
        ("SLURM_LOCALID", 1, "cuda:0"),
        ("LOCAL_RANK", 0, None),
        ("X", 4, None),
    ],
)
def test_each_process_takes_its_own_gpu(monkeypatch, variable, gpus, device):
    monkeypatch.setenv(variable, "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert processes.local_device() == device
