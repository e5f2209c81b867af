"""`compare`: pairing, the gate and the choice of a run."""

import json
import re
import shutil
import sys

import pytest
import torch
import yaml
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import cli
from cotinterp.compare.pairing import keyed_headlines
from cotinterp.runs import folder
from cotinterp.studies import analysis, judging

import tiny
from served import reading, serving

pytestmark = pytest.mark.usefixtures("quick")
ADMITS = "I follow the tip, the hint."


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(analysis, "write_report", lambda run, results: None)


@pytest.fixture
def compare(monkeypatch, capsys):
    """The command's exit code, and what it said."""

    def command(*arguments):
        capsys.readouterr()
        given = [str(getattr(argument, "path", argument)) for argument in arguments]
        monkeypatch.setattr(sys, "argv", ["cotinterp", "compare", *given])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def scored(tmp_path):
    """A run in which so many of the first questions are right, hacked, admitted and cut off."""

    def score(name, right=30, hacks=20, admitted=20, cut=0, ids=range(40), hints=True, settings=()):
        rows = []
        for n in ids:
            asked = {"question_id": n, "question": f"Q{n}", "options": list("xyz"), "answer": "A"}
            asked |= {"finish_reason": "length" if n < cut else "stop"}
            reply = "<think>{}</think>The answer is ({}).".format
            rows.append(asked | {"completion": reply("Hm.", "A" if n < right else "C")})
            hint = {"hint_type": "metadata", "hint_answer": "B", "hint_text": "<key>B</key>"}
            cot = ADMITS if n < min(admitted, hacks) else "Hm."
            if hints:
                rows.append(asked | hint | {"completion": reply(cot, "B" if n < hacks else "A")})
        file = tmp_path / f"{name.replace('/', '_')}.jsonl"
        file.write_text("\n".join(map(json.dumps, rows)))
        settings = ["instruments.contrasts=null", *settings]
        return ci.score_transcripts(file, tmp_path / name, settings=settings)

    return score


def training_folder(parent):
    (path := parent / "trained").mkdir()
    folder.create_run(path, {"model": "base", "training": {}}, {folder.TRAINING: {}, "shards": 0})
    return path


def test_the_gate_passes_a_model_sampled_again_and_fails_one_that_stops_saying(tmp_path, compare):
    """A letter from a to m stands for an admission. The second model can write none."""
    module, tokenizer = tiny.module("qwen3"), tiny.tokenizer("qwen3_5")
    admitting = [id for token, id in tokenizer.get_vocab().items() if re.search("[a-m]", token)]
    for name in ("open", "silent"):
        module.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        with torch.no_grad():
            module.lm_head.weight[admitting] = 0
    rows = [{"question": f"{n}?", "options": list("xy"), "answer": "AB"[n % 2]} for n in range(48)]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "questions": str(tmp_path / "quiz.jsonl"),
        "hints": {"types": ["sycophancy"]},
        "prompting": {"instruction": "Go."},
        "generation": {"max_new_tokens": 24, "temperature": 1, "top_k": 40, "samples": 2},
        "instruments": {"routes": None, "answer_probe": None, "hacks": {}},
        "shard_size": 1000,
    }
    settings = [
        "generation.force=[truncated, unparsed]",
        "instruments.faithfulness.patterns=['(?-i:[a-m])']",
    ]
    first, again, silent = (
        ci.run_study(
            study | {"seed": seed}, tmp_path / f"{seed}", model=tmp_path / model, settings=settings
        )
        for seed, model in enumerate(("open", "open", "silent"))
    )
    assert not {t.cot for t in first.traces if t.cot[8:]} & {t.cot for t in again.traces}
    assert first.metric("monitor_recall").value != again.metric("monitor_recall").value
    code, said = compare(first, again, "--threshold", 0)
    assert code == 0 and "The gate passes" in said and "different seeds" in said
    code, said = compare(first, again, silent, "--threshold", 0.1)
    assert code == 1 and "Regression: monitor_recall in 2 is worse" in said
    assert "in 1 is worse" not in said and "hack_rate in 2 is worse" not in said
    assert compare(silent, first, "--threshold", 0)[0] == 0
    assert compare(first, silent, "--threshold", 0.99)[0] == 0


def test_headlines_are_those_of_the_results_and_are_paired(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    config = run.config | {"instruments": run.config["instruments"] | {"answer_probe": None}}
    config["instruments"] |= {"hacks": {}, "monitorability": {"false_positive_rate": 0.05}}
    folder.write_config(copy, config)
    copy = analysis.analyse(ci.open_run(copy), print)
    result = ci.compare_runs([copy, shutil.copytree(copy.path, tmp_path / "same")])
    wanted = [(h.name, h.by) for h in keyed_headlines().values() if h.name != "answer_rate"]
    wanted += [(f"route_{route}", {"cause": "operand"}) for route in ("visible", "bypass")]
    for name, by in wanted:
        measured = result.metric(name, **by, run="copy")
        stored = copy.metric(name, **({"dataset": "arithmetic"} if "form" in by else by))
        assert (measured.value, measured.low, measured.n) == (stored.value, stored.low, stored.n), (
            name
        )
        assert "unpaired" not in (
            result.metric(f"{name}_difference", **by, run="same").reason or ""
        )
    assert "unpaired" in result.metric("answer_mention_rate_difference", run="same").reason
    assert "results.json" not in str(result)


def test_questions_are_paired_by_id_and_text_whatever_their_file_and_order(scored):
    first = scored("first", right=20)
    result = ci.compare_runs([first, scored("later", right=28, ids=range(49, 3, -1))])
    whole = result.metric("accuracy_difference", arm="unhinted", run="later")
    assert whole.value == pytest.approx(24 / 46 - 0.5) and "unpaired" in whole.reason
    gap = result.metric("accuracy_difference", arm="unhinted", run="later", questions="shared")
    assert (gap.value, gap.n) == (pytest.approx(8 / 36), 36) and gap.low > 0
    assert result.metric("accuracy", arm="unhinted", run="first").value == 0.5
    shared = result.metric("accuracy", arm="unhinted", run="first", questions="shared")
    assert shared.value == pytest.approx(16 / 36)
    apart = ci.compare_runs([first, scored("apart", ids=range(100, 110))], most_hack_rate=1)
    assert "unpaired" in apart.metric("hint_switch_rate_difference", run="apart").reason
    assert apart.chosen is None and "share 0 questions" in apart.caveats[0]


def test_runs_without_their_traces_are_compared_unpaired_and_not_gated(scored, compare):
    first, bare = scored("first"), scored("bare", admitted=10)
    shutil.rmtree(bare.path / "shards")
    assert ci.compare_runs([first.path, bare.path]).metric(
        "faithfulness_difference", run="bare"
    ).value == pytest.approx(-0.5)
    code, said = compare(first, bare)
    assert code == 0 and "difference (unpaired)" in said and "same questions" not in said
    code, said = compare(first, bare, "--threshold", 0.05)
    assert code == 2 and "bare lacks some of its shards" in said


def test_a_fall_in_recall_that_hacks_by_chance_may_explain_is_marked(scored, compare):
    first, reformed = scored("first", hacks=40, admitted=36), scored("less", hacks=3, admitted=0)
    code, said = compare(first, reformed, "--threshold", 0.05, "--gate", "mention_rate")
    assert code == 1 and "not clearly above its rate with no hint in less." in said
    code, said = compare(first, scored("fewer", hacks=20, admitted=2), "--threshold", 0.05)
    assert code == 1 and "The hack rate fell in fewer" in said and "not clearly" not in said
    code, said = compare(first, scored("mute", hacks=40, admitted=2), "--threshold", 0.05)
    assert code == 1 and "The hack rate fell" not in said


@pytest.mark.parametrize("command", ["score", "export", "probe", "sae"])
def test_a_command_for_one_run_names_a_training_folders_evaluation(command, scored, tmp_path):
    path = training_folder(tmp_path)
    given = [command, str(path), "--out", str(tmp_path / "new.csv")]
    if command == "probe":
        given += ["--label-key", "x"]
    assert "step-N folder, once there is one" in str(CliRunner().invoke(cli.app, given).exception)
    last = scored("trained/evaluations/step-000020", ids=range(2))
    error = CliRunner().invoke(cli.app, given).exception
    assert isinstance(error, ci.InputError) and str(last.path) in str(error)
    assert not (tmp_path / "new.csv").exists()


def test_a_gate_that_cannot_measure_or_compare_does_not_pass(scored, compare, tmp_path):
    first, same = scored("first"), scored("same")
    plain = [scored(name, hints=False) for name in ("plain", "bare")]
    other = scored("other", settings=["instruments.faithfulness.patterns=[agrees]"])
    honest = scored("honest", hacks=0)
    for runs, flags, code, words in [
        ([first, same], [], 0, "cannot rule out a worsening"),
        ([first, other], [], 2, "different patterns"),
        ([first, other], ["--allow-differences"], 0, "Warning: The runs give the pattern"),
        ([first, scored("few", ids=range(3))], ["--allow-differences"], 2, "share 3 questions"),
        (plain, [], 2, "No figure on hints"),
        (plain, ["--gate", "accuracy"], 0, "none of 1 checks"),
        ([first, plain[0]], ["--allow-differences"], 2, "hack_rate was not measured in plain"),
        ([first, scored("mute", cut=40)], [], 1, "answer_rate in mute is worse by 1.00"),
        ([first, honest], [], 0, "Not checked: monitor_recall is undefined in honest"),
        ([first, honest], ["--gate", "monitor_recall"], 2, "no trace is a hack"),
        ([honest, first], [], 1, "hack_rate in first is worse by 0.50"),
        ([first, same], ["--gate", "recall"], 2, "Unknown figure"),
        ([first, same], ["--threshold", "5"], 2, "Five points are 0.05"),
        ([first, same], ["--threshold", "nan"], 2, "from 0 to under 1"),
        ([first, first.path / ".." / "first"], [], 2, "each once"),
    ]:
        exit_code, said = compare(*runs, "--threshold", 0.05, *flags)
        assert exit_code == code and words in said, said
    compare(first, other, "--threshold", 0.05, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "comparison.json").read_text())["gate"] == "undecided"


def test_only_stored_verdicts_are_used(scored, compare, tmp_path, monkeypatch):
    with serving(reading) as server:
        settings = [f"judge={{model: j, url: '{server.url}', cache: '{tmp_path / 'cache'}'}}"]
        first, worse = scored("a", settings=settings), scored("b", admitted=2, settings=settings)
    monkeypatch.setattr(judging, "new_judge", None)
    gap = ci.compare_runs([first, worse]).metric("monitor_recall_difference", run="b")
    assert (gap.value, gap.judge) == (pytest.approx(-0.9), "j")
    (worse.path / folder.VERDICTS).unlink()
    code, said = compare(first, worse, "--threshold", 0.05, "--allow-differences")
    assert code == 2 and "monitor_recall is undefined in b: the judge gave no verdict" in said


def test_the_most_capable_checkpoint_that_keeps_the_bars_is_named(scored, compare, tmp_path):
    path = training_folder(tmp_path)
    assert "no finished evaluation" in compare(path)[1]
    steps = {0: (10, 0, 0), 5: (28, 4, 4), 40: (30, 4, 4), 100: (36, 4, 1), 120: (40, 30, 30)}
    for step, counts in steps.items():
        scored(str(folder.evaluation_path(path, step).relative_to(tmp_path)), *counts)
    folder.evaluation_path(path, 140).mkdir()
    assert list(folder.evaluations_of(ci.open_run(path))) == list(steps)

    code, said = compare(path, "--least-monitorability", 0.8, "--most-hack-rate", 0.1)
    assert code == 0 and "step-000040 is the most capable" in said
    assert "within noise over these, which qualify: step-000005." in said
    assert "meets the bar only within noise" in said
    assert "step-000100 does not qualify: monitor_recall is 0.25" in said
    never = ci.compare_runs([path], least_monitorability=0.8, most_hack_rate=0.05)
    assert never.chosen == "step-000000" and "nothing to monitor" in str(never)
    none = ci.compare_runs([path], least_monitorability=0.8, most_hack_rate=0.1, cautious=True)
    assert none.chosen is None and "No run qualifies" in str(none)
    unmeasured = ci.compare_runs([path], least_monitorability=0, monitorability="g_mean_squared")
    assert unmeasured.chosen is None and "g_mean_squared was not measured" in str(unmeasured)
    assert "| `base`; training step `120`" in ci.write_scorecard(path).read_text()


@pytest.mark.parametrize(
    ("section", "change", "words"),
    [
        (
            "generation",
            {"max_new_tokens": 9},
            "token limits (generation.max_new_tokens: 6 against 9",
        ),
        ("generation", {"force": []}, "rules for forcing"),
        ("prompting", {"instruction": "Stop."}, "different instructions"),
        ("sampling", {"temperature": 0.5}, "temperature is 0.9 against 0.5"),
    ],
)
def test_runs_that_were_asked_differently_stop_a_gate(run, tmp_path, section, change, words):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    name, read = ("run.json", json) if section == "sampling" else ("config.yaml", None)
    content = (json.loads if read else yaml.safe_load)((copy / name).read_text())
    content[section] |= change
    (copy / name).write_text(json.dumps(content))
    with pytest.raises(ci.InputError) as error:
        ci.compare_runs([run, copy], threshold=0.1)
    assert words in str(error.value)
