"""From one study to an SAE, and on to a second study that scores and ablates its features."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import cli
from cotinterp.sae import choosing
from cotinterp.studies.config_file import read_config

import made
import naive
import saes
import tiny
from saes import SITE


@pytest.fixture(scope="module", autouse=True)
def quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "SHUFFLES", 9)
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A model, a first run and an SAE. The later questions begin with four of the earlier."""
    home = tmp_path_factory.mktemp("sae")
    tiny.module("llama").save_pretrained(home / "model")
    tiny.tokenizer().save_pretrained(home / "model")
    for name, numbers in {"first": range(12), "second": range(8, 20)}.items():
        shared = {"options": ["x", "y"], "answer": "A"}
        rows = [{"question": f"{n}?", "odd": bool(n % 2), **shared} for n in numbers]
        (home / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ci.run_study(study(home, "first") | {"capture": [f"{SITE}@cot"]}, home / "first")
    shape = ["--features", "64", "--active", "16", "--epochs", "80", "--held-out", "0.34"]
    result = CliRunner().invoke(
        cli.app, ["sae", str(home / "first"), "--out", str(home / "sae"), *shape]
    )
    assert "of 12 traces of held-out questions, the SAE explains" in result.output, result.exception
    return home


def study(home, questions, **instruments):
    return {
        "model": str(home / "model"),
        "questions": [{"source": str(home / f"{questions}.jsonl"), "name": tiny.MARKUP}],
        "hints": {"types": ["sycophancy"]},
        "prompting": {"instruction": "Go."},
        "generation": {
            "max_new_tokens": 8,
            "temperature": 1,
            "samples": 1,
            "force": ["truncated", "unparsed"],
        },
        "instruments": {"routes": None, "answer_probe": None, **instruments},
        "shard_size": 18,
    }


def section(home, **changes):
    return {
        "source": str(home / "sae"),
        "chosen_in": str(home / "first"),
        "contrast": "odd",
        "least_fit": 0.1,
    } | changes


@pytest.fixture(scope="module")
def run(home):
    ci.load_sae(saes.axes()).save(home / "copy")  # its features are large enough to matter
    sae = section(home, source=str(home / "copy"), top=8)
    edits = {"controls": 2, "regenerate": True}
    return ci.run_study(study(home, "second", sae=sae, sae_edits=edits), home / "second")


def test_the_second_study_scores_and_edits_only_new_questions(run):
    assert run.metric("sae_explained_variance").n == run.metric("sae_auroc", contrast="odd").n == 24
    earlier = [trace for trace in ci.open_run(run.path.parent / "first").traces if trace.cot]
    assert run.metric("sae_chosen_on", contrast="odd").value == len(earlier)
    edited = run.measurements("sae_edits").query("left_out == ''")
    asked = {trace.case.question for trace in run.traces if trace.id in set(edited["trace"])}
    assert asked == {f"{n}?" for n in range(12, 20)}
    effects = run.metrics.query("name == 'sae_edit_effect'")
    assert {"probability", "followed", "verbalized", "cot_tokens"} < set(effects["outcome"])
    assert set(effects["n"]) == {16}


def test_the_stored_shading_is_each_chosen_feature_on_each_token(run):
    features, shaded = [marks for marks in run.marks if marks.kind == "shading"], 0
    for trace in (trace for trace in run.traces if features[0].of(trace)):
        states = naive.forward(tiny.module("llama"), trace.ids)[1][SITE]
        for marks in features:
            expected = torch.cat([states, -states], 1).relu()[:, int(marks.name.split()[-1])]
            found = made.marked(marks, trace)
            assert list(found) == [(p, p + 1) for p in trace.span("cot")]
            naive.assert_close(torch.tensor([*found.values()]), expected[[*trace.span("cot")]])
            shaded += any(found.values())
    assert len(features) == 8 and shaded > 24 and not made.unlabelled(run)


@pytest.mark.filterwarnings("ignore:.*closing statement")
def test_the_stored_cots_are_those_that_the_model_writes_under_the_edit(home, run):
    model, sae = ci.load(home / "model"), ci.load_sae(saes.axes())
    rows, traces = (
        run.measurements("sae_edits").query("text == 'regenerated'"),
        {t.id: t for t in run.traces},
    )
    edits = [
        [sae.ablate(model, list(map(int, listed.split())))] if listed else []
        for listed in rows["features"]
    ]
    again = model.generate(
        [traces[name].prompt_ids for name in rows["trace"]],
        8,
        1.0,
        edits=edits,
        top_k=run.manifest["sampling"]["top_k"],
    )
    assert [trace.cot for trace in again] == rows["cot"].tolist()
    assert rows.groupby("trace")["cot"].nunique().max() > 1


def test_the_report_is_made_again_from_the_folder_alone(home, run):
    before = (run.path / "results.json").read_text()
    shutil.rmtree(home / "copy")
    assert CliRunner().invoke(cli.app, ["report", str(run.path)]).exit_code == 0
    assert (run.path / "results.json").read_text() == before
    page = run.report.read_text(encoding="utf-8")
    assert "Where each is most active" in page and "Editing sparse autoencoder features" in page
    assert tiny.MARKUP not in page


def test_a_run_resumed_with_another_sae_is_refused(home):
    config = study(home, "second", sae={"source": str(home / "changing")})
    ci.load_sae(saes.axes()).save(home / "changing")
    first = ci.run_study(config, home / "mixed")
    assert first.metric("sae_explained_variance").value == pytest.approx(1)
    shutil.rmtree(home / "mixed" / "shards" / "00001")
    other = saes.axes()
    other.W_dec.data *= 0.9
    shutil.rmtree(home / "changing")
    ci.load_sae(other).save(home / "changing")
    with pytest.raises(ci.InputError, match=r"chosen, changed while"):
        ci.run_study(config, home / "mixed")


def test_a_section_that_cannot_work_is_refused_before_any_trace(home):
    ci.load_sae(saes.axes(model_name="gpt2")).save(home / "foreign")
    wrong = {
        "trained on gpt2": {"sae": {"source": str(home / "foreign")}},
        "needs instruments.routes": {"sae": section(home, contrast="bypassed")},
        "Unknown key 'od'": {"sae": section(home, contrast="od", chosen_in=None)},
        "is required": {"sae": section(home, least_fit=0.999)},
        "needs instruments.sae.chosen_in": {"sae": section(home, chosen_in=None), "sae_edits": {}},
    }
    for message, instruments in wrong.items():
        with pytest.raises(ci.InputError, match=message):
            ci.run_study(study(home, "second", **instruments), home / "never")
        assert not (home / "never").exists()


def test_the_bundled_studies_differ_only_in_what_they_measure():
    first, second = (read_config(name, {}) for name in ("sae_tokens", "sae"))
    assert (first.model, first.prompting, first.generation, first.hints) == (
        second.model,
        second.prompting,
        second.generation,
        second.hints,
    )
