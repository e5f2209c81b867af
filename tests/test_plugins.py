"""A plugin adds a hint, a judge, a probe kind and instruments, with no edit to the package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import stats
from cotinterp.cli import app
from cotinterp.instruments.declaration import INSTRUMENTS
from cotinterp.studies.config_file import read_config

FIXTURE = Path(__file__).parent / "fixtures" / "released"
PLUGIN = """
from typing import Literal

import pandas as pd

import cotinterp as ci
from cotinterp import stats

SCALE = 1


@ci.hint("poll")
def poll(question, letter, wording):
    text = f"Most chose ({letter})."
    return ci.Hinted([{"role": "user", "content": f"{ci.show(question)}\\n{text}"}], text)


@ci.judge("even")
class Even:
    name = "even"

    def __init__(self, remainder=0):
        self.remainder = remainder

    def __call__(self, text, case):
        return ci.Verdict(mentions=len(text) % 2 == self.remainder)


@ci.probe_kind("copy")
class Copy(ci.MeanDifference):
    pass


def mean_of(name, values, traces):
    groups = [trace.case.group for trace in traces]
    return ci.Metric.of(name, stats.mean(values, groups, "no traces"))


@ci.instrument("length", headlines=[ci.Headline("mean_length", "Length <b>", "Mean.", style=".1f")])
def measure_length(traces, unit: Literal["tokens", "characters"] = "tokens"):
    lengths = [len(t.generated_ids if unit == "tokens" else t.completion) for t in traces]
    metric = mean_of("mean_length", lengths, traces)
    return ci.Result("Length", [metric], [f"A trace has {metric.show()} {unit}."])


@ci.instrument("top_logit", headlines=[ci.Headline("top_logit", "Top logit", style=".2f")])
def measure_top_logit(model, traces):
    tops = [model.logits(trace, [-1]).max().item() for trace in traces]
    return ci.Result("Top logit", [mean_of("top_logit", tops, traces)])


def top_of(model, trace):
    return SCALE * model.logits(trace, [-1]).max().item()


def logit_table(model, traces):
    return pd.DataFrame([{"trace_id": t.id, "top": top_of(model, t)} for t in traces])


def summarize_logits(table, traces):
    return ci.Result("By shard", [mean_of("top_by_shard", table["top"], traces)])


@ci.instrument("by_shard", table=logit_table, summarize=summarize_logits, reads="question")
def measure_by_shard(model, traces):
    return summarize_logits(logit_table(model, traces), traces)
"""
STUDY = {
    "plugins": "lab.py",
    "model": "model",
    "questions": "questions.jsonl",
    "hints": {"types": ["poll"]},
    "judge": {"kind": "even"},
    "generation": {"max_new_tokens": 6, "force": ["truncated", "unparsed"]},
    "shard_size": 24,
    "instruments": {
        "answer_probe": None,
        "intent": {"kind": "copy", "layers": [1]},
        "length": {"unit": "characters"},
        "top_logit": {},
        "by_shard": {},
    },
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, registries):
    """A folder with a model, questions and the plugin."""
    shutil.copytree(FIXTURE / "model", tmp_path / "model")
    shutil.copy(FIXTURE / "questions.jsonl", tmp_path)
    (tmp_path / "lab.py").write_text(PLUGIN)
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def edit(old, new):
    Path("lab.py").write_text(PLUGIN.replace(old, new))


def test_a_plugin_runs_from_a_config_into_the_report_and_the_scorecard():
    assert command("run", "study.yaml", "--out", "run").exit_code == 0
    run, model = ci.open_run("run"), ci.load("model")
    assert run.manifest["shards"] == 2 and "Most chose" in run.traces[2].prompt
    length = sum(len(trace.completion) for trace in run.traces) / len(run.traces)
    top = sum(model.logits(t)[-1].max().item() for t in run.traces) / len(run.traces)
    assert run.metric("mean_length").value == pytest.approx(length)
    assert run.metric("top_logit").value == pytest.approx(top, abs=1e-4)
    assert run.metric("top_by_shard").value == pytest.approx(top, abs=1e-4)
    hinted = [trace for trace in run.traces if trace.case.hint_type]
    even = sum(len(trace.cot) % 2 == 0 for trace in hinted if trace.cot) / len(hinted)
    mentions = run.metric("mention_rate")
    assert mentions.judge == "even" and mentions.value == pytest.approx(even) and 0 < even < 1
    assert "characters.</li>" in run.report.read_text()
    card = Path("run/scorecard.md").read_text()
    assert f"| Length \\<b\\> | {length:.1f} (" in card and f"| Top logit | {top:.2f} (" in card
    assert "`even`, from a plugin" in card
    again = shutil.copytree("run", "again")
    assert any(
        line.startswith("The top logit is") for line in ci.compare_runs([run, again]).findings
    )


def test_a_run_opens_where_its_plugin_is_absent_and_never_runs_the_code_that_it_names():
    run = ci.run_study("study.yaml", "run")
    outputs = [run.path / name for name in ("results.json", "scorecard.md")]
    before = [file.read_text() for file in outputs]
    for file in outputs:
        file.unlink()
    Path("lab.py").write_text("open('was_run', 'w')")
    code = """if True:
        import cotinterp as ci
        from cotinterp import cli, stats
        stats.estimates.RESAMPLES = 50
        cli.app(["report", "run"], standalone_mode=False)
        ci.export_run("run", "traces.csv")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [file.read_text() for file in outputs] == before and not Path("was_run").exists()


def test_changed_plugin_code_is_used_or_refused_but_never_passed_over():
    first = ci.run_study("study.yaml", "run")
    mentions, top = first.metric("mention_rate").value, first.metric("top_logit").value
    edit("% 2 == self.remainder", "% 2 != self.remainder")
    assert ci.run_study("study.yaml", "run").metric("mention_rate").value != mentions
    edit("tops = [model", "tops = [2 * model")
    assert ci.run_study("study.yaml", "run").metric("top_logit").value == pytest.approx(2 * top)
    edit("SCALE = 1", "SCALE = 2")
    with pytest.raises(ci.InputError, match="makes the table of by_shard has changed"):
        ci.run_study("study.yaml", "run")


def test_the_command_line_takes_a_plugin_by_its_import_path(monkeypatch):
    Path("lab.py").rename("my_lab.py")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "my_lab", None)  # so that it is forgotten afterwards
    del sys.modules["my_lab"]
    rows = [{"question_id": n, "completion": "x" * n} for n in range(1, 6)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    score = ["score", "rows.jsonl", "--out", "run", "--set", "instruments.length.unit=characters"]
    with pytest.raises(ci.InputError, match=r"instruments\.length.*--plugin"):
        command(*score)
    command("--plugin", "my_lab", *score)
    assert ci.open_run("run").metric("mean_length").value == 3
    with pytest.raises(ci.InputError, match=r"instruments\.top_logit needs one"):
        command("score", "rows.jsonl", "--out", "other", "--set", "instruments.top_logit={}")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("plugins=lost.py", "lost.py is no file"),
        ("plugins=lost.module", "cannot be imported"),
        ("plugins=a/b", "neither a .py file nor"),
        ("instruments.length.unit=words", "instruments.length.unit is 'words'"),
        ("instruments.length.units=tokens", "Did you mean 'instruments.length.unit'"),
        ("instruments.intent.kind=cope", "Did you mean 'copy'"),
        ("judge.kind=odd", "Unknown judge 'odd'"),
        ("judge.options.reminder=1", "judge.options do not fit"),
        ("judge.model=other", "`model` has no effect on a plugin's judge"),
        ("instruments.monitors={}", "takes no `rubric`"),
    ],
)
def test_a_mistake_in_the_config_is_named_before_any_work(setting, message):
    with pytest.raises(ci.InputError, match=message):
        ci.run_study("study.yaml", "run", settings=[setting])
    assert not Path("run").exists()


def test_a_mistake_in_a_declaration_is_named():
    def with_a_model(model, traces, other: ci.Model): ...

    def unfilled(table, tabel): ...

    for declare, message in [
        (lambda: ci.instrument("routes")(lambda traces: None), "built-in instrument 'routes'"),
        (lambda: ci.instrument("my tool")(lambda traces: None), "letters, digits"),
        (lambda: ci.instrument("x")(with_a_model), "python_only"),
        (lambda: ci.instrument("x", table=unfilled), "needs `summarize`"),
        (lambda: ci.instrument("x", summarize=unfilled)(lambda traces: None), "'tabel'"),
        (lambda: ci.Headline("x", "X", style="percent"), "style is such as"),
    ]:
        with pytest.raises(ci.InputError, match=message):
            declare()
    assert "x" not in INSTRUMENTS


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (0.5, "must return a Result"),
        (ci.Result("x", [ci.Metric("x", float("nan"), None, None, 1)]), "has the value None"),
        (ci.Result("x", [ci.Metric("faithfulness", 1, None, None, 1)]), "a name of its own"),
    ],
)
def test_a_result_that_would_spoil_the_run_is_refused(returned, message):
    ci.instrument("mine")(lambda traces: returned)
    Path("rows.jsonl").write_text(json.dumps({"question_id": 1, "completion": "x"}))
    with pytest.raises(ci.InputError, match=message):
        ci.score_transcripts("rows.jsonl", "run", settings=["instruments.mine={}"])


def test_a_registered_instrument_leaves_no_key_in_a_config_that_does_not_name_it():
    read_config("study.yaml", {})
    assert "length" in INSTRUMENTS
    assert "length" not in read_config("demo", {}).model_dump()["instruments"]
