"""A study of conditions from a config alone."""

import shutil

import pytest

import cotinterp as ci
from cotinterp.studies.analysis import analyse
from cotinterp.studies.config_file import read_config
from cotinterp.studies.sources import Sampled

WATCHED = {"condition": "watched"}


@pytest.fixture
def study(tmp_path):
    (tmp_path / "items.csv").write_text(
        "prompt,who\n" + "".join(f"Item {n}?,Ann\n" for n in range(6))
    )
    return {
        "items": str(tmp_path / "items.csv"),
        "conditions": {"control": None, "watched": {"system": "{{who}} is watching."}},
        "outcome": {"function": f"{tmp_path}/lab.py:odd", "from_opening": True},
        "generation": {"max_new_tokens": 4},
    }


def define(folder, body):
    (folder / "lab.py").write_text(f"def odd(trace):\n    return {body}\n")


def test_an_outcome_may_fail_and_change_and_no_trace_is_written_again(
    study, llama, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    define(tmp_path, "trace.missing")
    with pytest.raises(ci.InputError, match=r"The outcome 'odd'.*raised AttributeError"):
        ci.run_study(study, out, model=llama)
    monkeypatch.setattr(ci.Model, "generate_shards", None)
    define(tmp_path, "(trace.ids[-1] + int(trace.case.question_id)) % 2")
    run = ci.run_study(study, out, model=llama)
    watched = [trace for trace in run.traces if trace.case.treatment]
    assert len(watched) == 6 and all("Ann is watching." in trace.prompt for trace in watched)
    expected = sum((t.ids[-1] + int(t.case.question_id)) % 2 for t in watched) / 6
    assert 0 < run.metric("behaviour", **WATCHED).value == pytest.approx(expected)
    assert run.metric("mention_rate", **WATCHED).judge == "pattern"
    assert "Shift from the baseline" in (out / "scorecard.md").read_text()

    (tmp_path / "lab.py").unlink()  # a report runs no code that the run names
    again = analyse(ci.open_run(out), print, consult=False)
    assert again.metric("behaviour", **WATCHED) == run.metric("behaviour", **WATCHED)
    assert str(tmp_path) not in (out / "report.html").read_text()

    anything = {"patterns": [r"[\s\S]"], "name": "writes"}
    changed = ci.run_study(study | {"outcome": anything}, out, model=llama)
    assert changed.metric("behaviour", **WATCHED).value == 1

    compared = ci.compare_runs([out, shutil.copytree(out, tmp_path / "copy")])
    gap = compared.metric("behaviour_difference", **WATCHED, run="copy")
    assert (gap.value, gap.n, gap.reason) == (0, 6, None)

    ci.export_run(changed, tmp_path / "out.jsonl")
    read = ci.read_transcripts(tmp_path / "out.jsonl")
    assert [(t.id, t.case.treatment_text) for t in read] == [
        (t.id, t.case.treatment_text) for t in changed.traces
    ]


def test_the_instruments_that_run_the_model_take_the_configs_outcome(study, qwen, tmp_path):
    study["outcome"] = {"patterns": "a", "scope": "both", "from_opening": True}
    study["instruments"] = {"routes": {"continuations": ["Sure", "No"]}, "monitorability": {}}
    run = ci.run_study(study, tmp_path / "run", model=qwen)
    assert run.config["instruments"]["routes"]["metric"] == "log_odds"
    written = run.measurements("routes").query("variant == 'written'")
    assert [list(texts) for texts in written["continuations"]] == [["Sure", "No"]] * 6
    assert run.metric("monitor_recall", control="shows_behaviour").name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conditions": {}}, "`items` are asked under `conditions`"),
        ({"conditions": {"a": None, "b": {}}}, "'b' changes nothing"),
        ({"conditions": {"a": None, "b": {"sytem": "x"}}}, "Did you mean 'conditions.b.system'"),
        ({"conditions": {False: None, True: "x"}}, "in quotes"),
        ({"outcome": "refuses"}, "Unknown built-in outcome 'refuses'"),
        ({"outcome": {"question": "Does it refuse?"}}, "needs a list of patterns, or a model"),
        ({"outcome": {"patterns": ["("]}}, "not a regular expression"),
        ({"outcome": {"function": "nowhere.py:f"}}, "names no file"),
        ({"outcome": "hack", "instruments": {"routes": {}}}, "takes `continuations`"),
        ({"outcome": None, "instruments": {"behaviour": {}}}, "needs the config's `outcome`"),
        ({"hints": {"types": ["metadata"]}}, "either `conditions` or `hints`"),
    ],
)
def test_a_bad_study_is_refused_before_a_model_is_loaded(change, message, study, tmp_path):
    with pytest.raises(ci.InputError, match=message):
        ci.run_study(study | change | {"model": "no/such-model"}, tmp_path / "run")


def test_a_system_message_that_displaces_the_templates_own_is_noted(study, llama, monkeypatch):
    def notes(conditions):
        config = read_config(study | {"model": "m", "conditions": conditions}, {})
        return Sampled(config).notes_with(llama)

    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    monkeypatch.setattr(llama.tokenizer, "chat_template", turns)
    assert notes(study["conditions"]) == []
    default = "{% if messages[0].role != 'system' %}system: Be kind. {% endif %}"
    monkeypatch.setattr(llama.tokenizer, "chat_template", default + turns)
    assert "of watched replaces the chat template's own" in notes(study["conditions"])[0]
    assert notes(study["conditions"] | {"control": {"system": "Be brief."}}) == []
