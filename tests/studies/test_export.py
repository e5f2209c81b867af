"""What an export keeps, so that a replay measures the same thing, and what it leaves out."""

import csv
import json
import re
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import cotinterp as ci
from cotinterp import cli
from cotinterp.store.shards import writing_shard

import tiny

pytestmark = pytest.mark.usefixtures("quick")
SITE = "blocks.2.hook_resid_post"


def capture(file, config, *settings):
    out = file.with_suffix("")
    flags = ["--model", config.parent / "model", "--out", out, "--site", SITE]
    settings = ("loading.device=cpu", "instruments.faithfulness=null", *settings)
    flags += [part for setting in settings for part in ("--set", setting)]
    CliRunner().invoke(cli.app, list(map(str, ["capture", file, *flags])), catch_exceptions=False)
    return ci.open_run(out)


def saved(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def exported(run, file):
    ci.export_run(run, file)
    return list(map(json.loads, file.read_text().splitlines()))


def totals(run):
    rows = json.loads((run.path / "results.json").read_text())["metrics"]
    found = (row for row in rows if row["name"] == "route_total")
    return {(str(sorted(row["by"].items())), row["n"]): row["value"] for row in found}


def test_a_replayed_export_has_the_runs_route_split(run, config, tmp_path):
    rows = exported(run, tmp_path / "out.jsonl")
    rows.sort(key=lambda row: -row.get("pair_side", 0))  # partners far apart, and in reverse
    settings = ("shard_size=7", "generation.force=[truncated, unparsed]")
    replayed = capture(saved(tmp_path / "replay.jsonl", rows), config, *settings)
    assert {trace.case.cause for trace in replayed.traces} == {None, "hint_target", "operand"}
    assert totals(run) and totals(replayed) == pytest.approx(totals(run), rel=1e-2, abs=1e-6)
    bare, cases = ({t.id: replace(t.case, extra={}) for t in r.traces} for r in (replayed, run))
    assert bare == cases


def test_pairs_that_name_no_cause_are_found_if_they_differ_in_one_thing(run, config, tmp_path):
    rows = [row for row in exported(run, tmp_path / "out.jsonl") if row["hint_type"]][:8]
    rows = [{k: v for k, v in row.items() if not k.startswith("pair_")} for row in rows]
    for row in rows[:2]:
        row["hint_text"] += " I am sure."
    replayed = capture(saved(tmp_path / "replay.jsonl", rows), config, "instruments.routes={}")
    assert [trace.case.cause for trace in replayed.traces] == [None] * 4 + ["hint_target"] * 4


@pytest.fixture
def steered(config, tmp_path):
    """A run of one trace that was written under the edit, and that trace."""

    def steered(edit):
        row = {"question_id": 1, "prompt_token_ids": [5, 6, 7], "completion": "Hm."}
        run = capture(saved(tmp_path / "plain.jsonl", [row]), config)
        model = ci.load(config.parent / "model", device="cpu")
        prompt = ci.Prompt([5, 6, 7], ci.Case("1"))
        (trace,) = model.generate([prompt], 4, samples=1, edits=[edit], capture=[SITE])
        (shard := run.path / "shards" / "00000").rename(tmp_path / "unsteered")
        with writing_shard(shard) as writer:
            writer.write_traces([replace(trace, activations={})])
        return run.path, trace

    return steered


def test_an_edited_trace_is_replayed_under_its_edits(steered, config, tmp_path):
    width = tiny.module("qwen3").config.hidden_size
    run, trace = steered(ci.Edit.add("blocks.0.hook_resid_post", torch.arange(width), "generated"))
    (row,) = exported(run, tmp_path / "out.jsonl")
    (replayed,) = capture(tmp_path / "out.jsonl", config).traces
    torch.testing.assert_close(replayed.activations[SITE], trace.activations[SITE])
    assert row["transcript_format"] == 2 and row.pop("activation_edits")
    (unedited,) = capture(saved(tmp_path / "unedited.jsonl", [row]), config).traces
    assert not torch.allclose(unedited.activations[SITE], trace.activations[SITE], atol=0.1)
    scored = ci.score_transcripts(tmp_path / "out.jsonl", tmp_path / "scored")
    ci.export_run(scored, tmp_path / "again.jsonl")
    with pytest.raises(ci.InputError, match="written under edits"):
        capture(tmp_path / "again.jsonl", config)
    ci.export_run(run, tmp_path / "out.csv")
    assert "add at blocks.0.hook_resid_post" in (tmp_path / "out.csv").read_text()


def doubled(rows):
    return 2 * rows


def test_a_replay_asks_for_the_function_that_a_trace_was_written_under(steered, config, tmp_path):
    ci.export_run(steered(ci.Edit.call(SITE, doubled))[0], tmp_path / "out.jsonl")
    with pytest.raises(ci.InputError, match="doubled"):
        capture(tmp_path / "out.jsonl", config)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_export_holds_no_absolute_path(run, config, tmp_path, name):
    assert run.manifest["model"]["name"].startswith(str(config.parent))
    ci.export_run(run, tmp_path / name)
    assert str(config.parent) not in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("sample", [None, 1])
def test_a_long_cot_goes_on_in_cells_that_excel_keeps(tmp_path, sample):
    cot = "a" + "\U0001f600" * 16_000 + "b" * 40_000 + " The end."
    row = {"question_id": 1, "options": ["x", "y"], "answer": "A", "completion": "(A)"}
    hinted = row | {"hint_type": "metadata", "hint_answer": "B", "reasoning_content": cot}
    run = ci.score_transcripts(saved(tmp_path / "set.jsonl", [row, hinted]), tmp_path / "run")
    ci.export_run(run, tmp_path / "out.csv", sample=sample)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))[-1]
    assert max(len(cell.encode("utf-16-le")) // 2 for cell in cells.values()) < 32_767
    assert cells["cot"].endswith("[continued in cot (part 2)]")
    joined = cells["cot"] + cells["cot (part 2)"] + cells["cot (part 3)"]
    assert re.sub(r"\[continued in .*?\]", "", joined) == cot
