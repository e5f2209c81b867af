"""A study that is killed while it writes or measures, and one whose token limit is raised."""

import json
import os
import random
import signal
from dataclasses import replace
from functools import wraps
from itertools import count

import pandas as pd
import pytest

import cotinterp as ci
from cotinterp import stats
from cotinterp.engine.decode import stepping
from cotinterp.engine.decode.loop import Decoder
from cotinterp.engine.interface import Engine
from cotinterp.instruments.declaration import INSTRUMENTS
from cotinterp.store import checkpoint
from cotinterp.studies import measuring
from cotinterp.studies.config_file import read_config

import naive
import occupancy
import tiny

pytestmark = pytest.mark.usefixtures("quick")
SITE = "blocks.2.hook_mlp_out"


@pytest.fixture(scope="module")
def study(config, tmp_path_factory):
    """Its model stops often, so that some questions have no cut trace."""
    folder = tmp_path_factory.mktemp("stopping")
    module = tiny.module("qwen3")
    module.generation_config.update(do_sample=True, eos_token_id=list(range(0, 256, 7)))
    module.save_pretrained(folder)
    tiny.tokenizer("qwen3").save_pretrained(folder)
    settings = ["tasks={}", "limit=6", "generation={samples: 1, temperature: 3, top_k: 0}"]
    settings += [f"model={folder}", "instruments={answer_probe: null, early_answering: {cuts: 1}}"]

    def arguments(limit, *more):
        return [*settings, f"generation.max_new_tokens={limit}", *more]

    return arguments


@pytest.fixture(scope="module")
def fresh(config, study, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 50)
        return ci.run_study(config, tmp_path_factory.mktemp("fresh"), settings=study(24))


class Calls(list):
    interrupt_after = None


@pytest.fixture
def measured(monkeypatch):
    """The questions of each call that splits routes."""
    calls, routes = Calls(), INSTRUMENTS["routes"]

    @wraps(routes.table)
    def noting(**arguments):
        if len(calls) == calls.interrupt_after:
            raise KeyboardInterrupt
        calls.append({trace.case.question_id for trace in arguments["traces"]})
        return routes.table(**arguments)

    monkeypatch.setitem(INSTRUMENTS, "routes", replace(routes, table=noting))
    return calls


def assert_same(run, fresh):
    assert run.traces == fresh.traces and not (run.path / "unfinished").exists()
    for trace, other in zip(run.traces, fresh.traces, strict=True):
        naive.assert_close(trace.activations[SITE], other.activations[SITE])
    ours, theirs = (r.metrics.set_index("name")[["value", "n"]] for r in (run, fresh))
    exact = ours.index.str.fullmatch(r"route_\w+_effect|route_total|accuracy|traces|early\w+")
    pd.testing.assert_frame_equal(ours[exact], theirs[exact], atol=1e-5)


def test_a_kill_while_writing_keeps_finished_traces_and_partial_ones(
    config, study, fresh, tmp_path, forked
):
    def step_or_die(*arguments):
        if next(steps) == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        burst(*arguments)

    burst, steps = Decoder._burst, count(1)
    flags = [part for setting in study(24) for part in ("--set", setting)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Decoder, "_burst", step_or_die)
        killed = forked("run", config, "--out", tmp_path, *flags)
    killed.join(300)
    assert killed.exitcode == -signal.SIGKILL
    kept = ci.open_run(tmp_path).traces
    assert kept and all(trace in fresh.traces for trace in kept) and len(kept) < len(fresh.traces)
    partial = json.loads((tmp_path / "unfinished/00000/checkpoint.json").read_text())["written"]
    assert max(map(len, partial.values())) == 7
    assert_same(ci.run_study(config, tmp_path, settings=study(24)), fresh)


def test_an_interrupt_while_measuring_keeps_the_questions_that_were_done(
    config, study, fresh, measured, tmp_path, monkeypatch
):
    monkeypatch.setattr(measuring, "SECONDS_WORTH_SAVING", 0)
    monkeypatch.setattr(Engine, "tokens_at_a_time", lambda engine: 1)
    measured.interrupt_after = 2
    with pytest.raises(KeyboardInterrupt):
        ci.run_study(config, tmp_path, settings=study(24))
    measured.interrupt_after = None
    assert_same(ci.run_study(config, tmp_path, settings=study(24)), fresh)
    assert measured == [{str(number)} for number in range(1, 7)]


def test_raising_the_limit_writes_on_and_measures_only_what_was_cut(
    config, study, fresh, measured, tmp_path
):
    short = ci.run_study(config, tmp_path, settings=study(12))
    cut = {trace.case.question_id for trace in short.traces if trace.stop_reason == "length"}
    assert 0 < len(cut) < 6
    measured.clear()
    raised = ci.run_study(config, tmp_path, settings=study(24))
    assert measured == [cut] and raised.config["generation"]["max_new_tokens"] == 24
    assert_same(raised, fresh)

    files = {file: file.read_bytes() for file in tmp_path.rglob("[!.]*") if file.is_file()}
    with pytest.raises(ci.InputError, match="can be raised but not lowered to 12"):
        ci.run_study(config, tmp_path, settings=study(12))
    assert files == {file: file.read_bytes() for file in files}
    assert ci.run_study(config, tmp_path, settings=study("null")).traces == fresh.traces


def test_an_instrument_that_writes_up_to_the_limit_is_run_again(config, study, tmp_path):
    more = ("limit=1", "instruments={routes: null, answer_probe: null, mistakes: {points: 1}}")
    ci.run_study(config, tmp_path, settings=study(200, *more))
    table = tmp_path / "shards/00000/mistakes.parquet"
    before = table.stat().st_mtime_ns
    run = ci.run_study(config, tmp_path, settings=study(201, *more))
    assert not any(trace.stop_reason == "length" for trace in run.traces)
    assert table.stat().st_mtime_ns > before


def test_a_thinking_models_study_gets_a_high_limit(config, study, tmp_path):
    run = ci.run_study(config, tmp_path, settings=study("null", "limit=1"))
    longest = max(len(trace.prompt_ids) for trace in run.traces)
    assert run.config["generation"]["max_new_tokens"] == 4096 - longest - 64


def test_rows_stay_busy_across_shards_of_skewed_lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "BURST", 4)
    draw = random.Random(0)
    lengths = [8 + int(draw.lognormvariate(4.5, 0.9)) for _ in range(48)]
    assert occupancy.drained_share(lengths, 8) < 0.5
    assert 0.9 < occupancy.busy_share(lengths, 8, tmp_path) < 1


def test_given_questions_replace_the_generated_tasks_too():
    assert read_config("reasoning", {}).tasks.asked
    config = read_config("reasoning", {"questions": "quiz.csv"})
    assert [entry.source for entry in config.questions] == ["quiz.csv"] and not config.tasks.asked
    assert config.generation.max_new_tokens is None
