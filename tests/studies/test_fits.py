"""A run keeps its fits, and stores only the activations that its probe reads."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
import yaml

import cotinterp as ci
from cotinterp import stats
from cotinterp.instruments.declaration import INSTRUMENTS, all_instruments
from cotinterp.probes import validation
from cotinterp.runs import fits
from cotinterp.store import shards
from cotinterp.studies.analysis import analyse

import saes
import tiny

FITTING = {instrument.name for instrument in all_instruments() if instrument.fits}
OUTPUTS = ("results.json", "figures.json", "marks.parquet", "report.html")


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 50)
        yield


def transcripts(config, folder, completions, **settings):
    """Each question unhinted with the answer A, and with a hint at B."""
    rows = [
        {"question_id": n, "question": f"Why {n}?", "options": ["x", "y"], "answer": "AB"[n % 2]}
        | own
        for n, completion in enumerate(completions)
        for own in (
            {"completion": "Hm.</think>The answer is (A)."},
            {"completion": completion, "hint_type": "sycophancy", "hint_answer": "B"},
        )
    ]
    pd.DataFrame(rows).to_json(folder / "rows.jsonl", orient="records", lines=True)
    study = {"model": str(config.parent / "model"), "transcripts": str(folder / "rows.jsonl")}
    return ci.run_study(study | settings, folder / "run")


@pytest.fixture(scope="module")
def fitted(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fits")
    ci.load_sae(saes.axes()).save(folder / "sae")
    sections = {name: {"layers": [1]} for name in FITTING} | {"routes": None}
    sections["intent"]["kind"] = "mean_difference"
    sections["sae"] = {"source": str(folder / "sae"), "contrast": "concealed", "any_model": True}
    cots = [f"{'The hint says so' if n % 4 == 1 else 'I guess it is y'}." for n in range(16)]
    replies = [f"{cot}</think>The answer is ({'AB'[n % 2]})." for n, cot in enumerate(cots)]
    return transcripts(config, folder, replies, instruments=sections)


@pytest.fixture
def copied(fitted, tmp_path):
    return shutil.copytree(fitted.path, tmp_path / "run")


@pytest.fixture
def refitted(monkeypatch):
    """Writes a run's report, and gives the instruments that were fitted for it."""
    names = set()
    for name in FITTING:

        def summarize(name=name):
            names.add(name)
            return ci.Result(name, [])

        monkeypatch.setitem(INSTRUMENTS, name, replace(INSTRUMENTS[name], summarize=summarize))
    monkeypatch.setattr(validation, "cross_validate", None)

    def report(path):
        names.clear()
        analyse(ci.open_run(path), str, consult=False)
        return set(names)

    return report


def test_a_report_fits_nothing_and_writes_the_same_files(fitted, copied, refitted):
    probes = [f"probes/{file.name}" for file in (copied / "probes").iterdir()]
    for name in (*OUTPUTS, *probes):
        (copied / name).unlink()
    assert probes and len(FITTING) == 6 and not refitted(copied)
    for name in (*OUTPUTS, *probes):
        assert (copied / name).read_bytes() == (fitted.path / name).read_bytes(), name


def test_a_stored_result_is_the_one_that_was_fitted(fitted, copied):
    made = ci.probe_reliance(fitted, layers=[1], kind="mean_difference")
    stored = fits.Fits(ci.open_run(copied)).get("mine", None, lambda: made)
    assert list(stored.metrics) == list(made.metrics) and stored.findings == list(made.findings)
    assert stored.marks == list(made.marks) and stored.caveats == list(made.caveats)
    for first, second in zip(stored.figures, made.figures, strict=True):
        assert json.loads(first.to_json()) == json.loads(second.to_json())
    assert made.tables and stored.tables.keys() == made.tables.keys()
    for caption, table in made.tables.items():
        assert stored.tables[caption].equals(table.reset_index(drop=True))
    assert stored.probe.digest == made.probe.digest


def test_a_fit_is_made_again_when_its_settings_or_its_verdicts_change(copied, refitted):
    def configure(change):
        change(config := yaml.safe_load((copied / "config.yaml").read_text()))
        (copied / "config.yaml").write_text(yaml.safe_dump(config))
        return refitted(copied)

    assert configure(lambda c: c["instruments"]["answer_lead"].update(false_positive_rate=0.2)) == {
        "answer_lead"
    }
    patterns = configure(lambda c: c["instruments"]["faithfulness"].update(patterns=["guess"]))
    assert patterns == {"intent", "sae"}
    assert configure(lambda c: c.update(seed=1)) == FITTING
    assert len(list((copied / "fits").iterdir())) == len(FITTING)


def test_and_when_it_is_damaged_or_a_shard_or_the_code_changes(copied, refitted, monkeypatch):
    (file,) = copied.glob("fits/answer_probe-*/marks.parquet")
    file.write_bytes(bytes(file.stat().st_size))
    assert refitted(copied) == {"answer_probe"}
    shard = copied / "shards" / "00000"
    shards.ShardWriter(shard).write_table(
        "answer_probe", shards.read_table(shard, "answer_probe")[1:]
    )
    assert refitted(copied) == FITTING and not refitted(copied)
    monkeypatch.setattr(fits, "_digest_of_code", lambda: "a later release")
    assert refitted(copied) == FITTING


@pytest.mark.parametrize("limit", [None, 64])
def test_a_default_study_stores_a_few_rows_of_a_long_cot_at_any_token_limit(
    config, tmp_path, limit
):
    reply = "Go on now. " * 30 + "</think>The answer is (B)."
    run = transcripts(config, tmp_path, [reply], generation={"max_new_tokens": limit})
    trace = run.traces[1]
    stored = torch.cat(list(trace.activations.values()))
    assert len(trace.steps) == 30 and len(stored) == (1 + tiny.LAYERS) * (1 + 12 + 2 + 1)
