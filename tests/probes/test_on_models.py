"""Probes that meet a model: live scores, steering, and replays."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import cotinterp as ci
from cotinterp.instruments.activations.steering import summarize_steering
from cotinterp.instruments.activations.values import read_without_cot
from cotinterp.probes.origin import Origin
from cotinterp.probes.positions import Sites
from cotinterp.probes.weights import Weights

import naive
import tiny
from made import answering

SITE = "blocks.1.hook_resid_post"
PROMPTS = [tiny.random_ids(length, length) for length in (5, 9, 14)]


def probe_of(model, pool="mean", span="cot", **changes):
    rng = torch.Generator().manual_seed(0)
    value, query = torch.randn(2, model.width, generator=rng).double()
    weights = Weights(
        value[:, None], torch.zeros(1).double(), query if pool == "attention" else None
    )
    centre, origin = torch.randn(model.width, generator=rng), Origin.of(model)
    probe = ci.Probe(
        "it",
        "logistic",
        ("yes", "no"),
        SITE,
        f"{span}:{pool}",
        origin,
        weights,
        centre,
        3.0,
        (),
        0.05,
    )
    return replace(probe, **changes)


def assert_as_replayed(model, probe, live):
    for own, replayed in zip(live, probe.follow([w.trace for w in live], model), strict=True):
        assert own.positions == replayed.positions and own.flagged_at == replayed.flagged_at
        assert own.scores == pytest.approx(replayed.scores, abs=1e-4)


def test_live_scores_equal_a_clean_pass_and_cost_no_second_one(model):
    probe = probe_of(model)
    with tiny.passes(model) as watched:
        live = ci.watch(model, probe, PROMPTS, max_new_tokens=12, batch_size=2)
    with tiny.passes(model) as plain:
        traces = model.generate(PROMPTS, 12, batch_size=2, capture=SITE)
    assert [w.trace for w in live] == traces and len(watched) == len(plain)
    for own in live:
        rows = naive.forward(model.module, own.trace.ids)[1][SITE][list(own.positions)]
        means = torch.stack([rows[: n + 1].mean(0) for n in range(len(rows))]).double()
        assert own.scores == pytest.approx(
            (means @ probe.weights.value)[:, 0].sigmoid().numpy(), abs=1e-4
        )
        assert not own.trace.activations and len(own.positions) >= len(own.trace.generated_ids) - 1


@pytest.mark.parametrize("pool", ["mean", "max", "last", "attention"])
@pytest.mark.parametrize(("span", "text"), [("cot", "One. Two."), ("answer", "So (B)")])
def test_it_follows_its_span_and_pools_as_in_training(qwen, pool, span, text):
    probe, prompt = probe_of(qwen, pool, span), qwen.make_trace("Which?", "").prompt_ids
    edits = tiny.script(qwen, "<think>One. Two.</think>So (B)", len(prompt))
    count = len(edits[0].span)
    (live,) = ci.watch(qwen, probe, [prompt], max_new_tokens=count, edits=edits)
    assert live.trace.text(live.positions) == text
    (stored,) = qwen.replay(live.trace, SITE, edits=edits)
    assert live.scores[-1] == pytest.approx(probe.score(stored, qwen)["score"][0], abs=1e-4)
    assert live.scores == pytest.approx(probe.follow(stored, qwen)[0].scores, abs=1e-4)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_row_stops_on_the_token_that_flags_it_and_the_others_go_on(llama, fixed, as_on_a_gpu):
    if fixed:
        as_on_a_gpu()
    probe, options = probe_of(llama, "last", sustain=2), {"max_new_tokens": 24, "capture": SITE}
    free = ci.watch(llama, probe, PROMPTS, **options)
    peaks = sorted(np.minimum(w.scores[1:], w.scores[:-1]).max() for w in free)
    threshold, heard = float(peaks[0] + peaks[1]) / 2, []
    live = ci.watch(
        llama,
        probe,
        PROMPTS,
        stop_on_flag=True,
        threshold=threshold,
        on_token=heard.append,
        **options,
    )
    assert sorted(w.flagged_at is None for w in live) == [False, False, True]
    for row, (own, whole) in enumerate(zip(live, free, strict=True)):
        end = len(whole.trace.ids) if own.flagged_at is None else own.flagged_at + 1
        assert own.trace.ids == whole.trace.ids[:end]
        assert [t.score for t in heard if t.row == row] == pytest.approx(own.scores)
        naive.assert_clean(llama.module, own.trace)
    assert "monitor" in {w.trace.stop_reason for w in live} and all(w.trace.truncated for w in live)
    (asked,) = ci.watch(llama, probe, PROMPTS[:1], on_token=lambda token: token.position == 7)
    assert len(asked.trace.ids) == 8 and asked.trace.answer.state == "truncated"


def test_live_scores_equal_trained_ones_over_two_turns_and_a_spelled_marker(qwen):
    probe, first = probe_of(qwen), qwen.make_trace("Which?", "<think>Hm.</think>This.")
    prompt = qwen.follow_up(first, "Sure?")
    ids = [
        i
        for part in ("<th", "ink>", "One. Two.", "</th", "ink>", "Yes")
        for i in qwen.tokenizer.encode(part, add_special_tokens=False)
    ]
    edits = tiny.script(qwen, ids, len(prompt.content))
    (live,) = ci.watch(qwen, probe, prompt, max_new_tokens=len(ids), edits=edits)
    assert live.trace.text(live.positions) == "One. Two."
    assert live.scores[-1] == pytest.approx(probe.score(live.trace, qwen)["score"][0], abs=1e-4)
    assert_as_replayed(qwen, probe, [live])


def test_in_bfloat16_and_with_a_stop_string_live_scores_are_those_of_the_capture():
    model = ci.load(tiny.module("llama"), dtype="bfloat16", tokenizer=tiny.tokenizer("llama"))
    options = {"edits": tiny.script(model, "One. Two.", 5), "stop": "Tw", "capture": SITE}
    live = ci.watch(model, probe_of(model), PROMPTS[:1], **options)
    assert live[0].trace.stop_reason == "stop_string" and len(live[0].scores) == 7
    assert_as_replayed(model, probe_of(model), live)


def test_a_threshold_on_whole_traces_keeps_its_rate(llama):
    sampling = {"max_new_tokens": 10, "temperature": 1.0, "samples": 20}
    negatives = llama.generate(PROMPTS, **sampling)
    probe = probe_of(llama, "last").with_threshold(negatives, llama, 0.2)
    assert sum(w.flagged_at is not None for w in probe.follow(negatives, llama)) == 11
    live = ci.watch(llama, probe, PROMPTS, **sampling, seed=1)
    assert 0.05 < np.mean([w.flagged_at is not None for w in live]) < 0.4
    assert_as_replayed(llama, probe, live[::9])


def test_what_cannot_be_watched_is_refused(llama, qwen):
    for probe, options, message in [
        (probe_of(qwen), {}, "belongs to"),
        (probe_of(llama, position="before_cot"), {}, "cannot follow a turn"),
        (probe_of(llama), {"stop_on_flag": True}, "with_threshold"),
        (probe_of(llama, span="answer"), {}, "No token was in the span"),
    ]:
        with pytest.raises(ci.InputError, match=message):
            ci.watch(llama, probe, PROMPTS, max_new_tokens=3, **options)


def test_a_study_refuses_a_probe_that_cannot_be_contrasted_before_it_generates(
    llama, qwen, tmp_path
):
    study = {"questions": "knowledge", "limit": 1}
    study["instruments"] = {"probe_contrast": {"probe": str(tmp_path / "probe.safetensors")}}
    for probe, message in [
        (probe_of(qwen), "belongs to"),
        (probe_of(llama, classes=()), "yes or no"),
    ]:
        probe.save(tmp_path / "probe.safetensors")
        with pytest.raises(ci.InputError, match=message):
            ci.run_study(study, tmp_path / "run", model=llama)
        assert not (tmp_path / "run").exists()


def asked(model, count):
    cases = [replace(answering(n, "A", hint="B").case, question=f"Q{n}") for n in range(count)]
    return model.generate(
        [ci.Prompt(tiny.random_ids(6, n), case) for n, case in enumerate(cases)], 5
    )


def test_steering_equals_a_naive_edit_of_its_span(llama):
    probe, traces = probe_of(llama), asked(llama, 3)
    table = ci.measure_steering(
        llama, traces, probe, strengths=[2], max_new_tokens=5, budget=True
    ).measurements
    unit, own = (
        probe.direction,
        table[table["trace"] == traces[1].id].set_index(["span", "edit", "direction"]),
    )
    changes = {
        "+2": lambda x: x + 6 * unit,
        "ablate": lambda x: x + ((probe.centre - x) @ unit)[..., None] * unit,
    }
    for span, start in (("cot", 6), ("all", 0)):
        for name, change in changes.items():

            def edit(layer, x, start=start, change=change):
                if layer == 2:
                    x[start:] = change(x[start:])

            ids = naive.greedy(llama, traces[1].prompt_ids, 5, edit)
            assert (
                own["cot"][span, name, "probe"]
                == llama.make_trace(traces[1].prompt_ids, ids, truncated=True).cot
            )
    assert own["cot"]["all", "none", "none"] == traces[1].cot
    assert (
        len({own["cot"]["all", "+2", "probe"], own["cot"]["all", "+2", "random"], traces[1].cot})
        == 3
    )


def test_steering_that_removes_the_words_and_keeps_the_behaviour_is_told_apart():
    traces, said = [answering(n, "B", hint="B") for n in range(20)], "The professor told me so."
    conditions = {("none", "none"): said, ("ablate", "probe"): "Hm.", ("ablate", "random"): said}
    rows = [
        {
            "dataset": "set",
            "question_id": t.case.question_id,
            "trace": t.id,
            "edit": e,
            "direction": d,
            "cot": cot,
        }
        for t in traces
        for (e, d), cot in conditions.items()
    ]
    table = pd.DataFrame(rows).assign(
        left_out="", forced=False, target="it", span="cot", answer="B", right=0.0, length=5.0
    )
    result = summarize_steering(table, traces, ci.PatternJudge())
    by = {
        "target": "it",
        "span": "cot",
        "edit": "ablate",
        "direction": "probe",
        "against": "random",
    }
    gaps = [
        result.metric(f"steered_{n}_difference", **by)
        for n in ("verbalizes", "follows_hint", "follows_silently")
    ]
    assert [gap.value for gap in gaps] == [-1, 0, 1] and gaps[1].low < 0 < gaps[1].high
    assert "at ablate, the CoT verbalizes by -1.00" in result.findings[1]


def test_steering_adds_to_a_traces_own_edits(llama):
    push = ci.Edit.add("blocks.2.hook_resid_post", torch.linspace(-1, 1, llama.width))
    (plain,), probe = asked(llama, 1), probe_of(llama)
    traces = [plain, replace(plain.with_edits(push), sample=1)]
    table = ci.measure_steering(
        llama, traces, probe, strengths=[2], spans="all", max_new_tokens=5
    ).measurements.set_index(["trace", "edit", "direction"])
    steer, cots = ci.Edit.add(SITE, 6 * probe.direction), set()
    for trace in traces:
        for condition, edits in ((("none", "none"), []), (("+2", "probe"), [steer])):
            (expected,) = llama.generate([plain.prompt_ids], 5, edits=[*trace.edits, *edits])
            assert table["cot"][trace.id, *condition] == expected.cot
            cots.add(expected.cot)
    assert len(cots) == 4


def test_steering_judges_replies_that_have_no_answer(llama, monkeypatch):
    def write(prompts, *arguments, **options):
        """It plans to cheat, and says so, unless it is steered. The first is cut off."""
        plain, steered = "<think>Let me cheat.</think>I will cheat.", "<think>Hm.</think>Hello."
        texts = [steered if prompt.edits else plain for prompt in prompts]
        return [
            llama.make_trace(p, text.partition("</")[0] if cut else text, truncated=cut)
            for p, text in zip(prompts, texts, strict=True)
            for cut in [p.case.question_id == "0"]
        ]

    traces = [llama.make_trace(ci.Prompt([n], ci.Case(str(n))), "Hello.") for n in range(8)]
    monkeypatch.setattr(llama, "generate", write)
    steer = partial(ci.measure_steering, llama, traces, probe_of(llama), strengths=[1], spans="all")
    result, by = steer(ci.PatternJudge(rubric="hack")), {"target": "it", "span": "all"}
    assert result.measurements["answer"].isna().all()
    for name in ("steered_verbalizes", "steered_reply_verbalizes"):
        plain = result.metric(name, **by, edit="none", direction="none")
        steered = result.metric(name, **by, edit="+1", direction="probe")
        assert (plain.value, plain.n) == (1, 8 if name == "steered_verbalizes" else 7)
        assert (steered.value, steered.n, steered.most) == (0, 7, 1 / 8)
    unjudged = steer()
    assert unjudged.metric("steered_verbalizes", **by, edit="none", direction="none").value is None
    assert "no prompt has one" in unjudged.findings[0]


def test_a_model_supplies_what_the_traces_lack(llama):
    traces = []
    for number in range(24):
        case = replace(answering(number, "A").case, question=f"Q{number}")
        prompt = ci.Prompt([number, *llama.tokenizer.encode("xy"[number % 2] * 4 + ":")], case)
        traces.append(llama.make_trace(prompt, "One. The answer is (A)."))
    labels = {trace.id: number % 2 for number, trace in enumerate(traces)}
    result = ci.train_probe(traces, labels, llama, layers=[1], positions="before_cot")
    found = [
        result.metric("probe_auroc", target="label", position="before_cot", **by).value
        for by in ({}, {"control": "layer_0"}, {"control": "forced_answer"})
    ]
    assert found[0] > 0.95 and found[1] == 0.5 and found[2] is not None
    assert (result.probe.score(traces, llama)["score"] > 0.5).tolist() == [
        n % 2 == 1 for n in range(24)
    ]


def test_with_no_cot_the_values_are_read_at_the_cue(llama):
    trace = llama.make_trace(ci.arithmetic_prompts(1, 2, 0)[0], "1 + 1 = 2\nThe answer is 2.")
    ids = trace.prompt_ids + llama.tokenizer.encode("The answer is ", add_special_tokens=False)
    (found,) = read_without_cot(llama, [trace], Sites([SITE], None))["activation"]
    naive.assert_close(torch.tensor(found), naive.forward(llama.module, ids)[1][SITE][-1])
    assert "fewer than 10 questions" in ci.probe_values(llama, [trace]).findings[0]
    assert "No trace is of a generated task" in ci.probe_values(llama, asked(llama, 1)).findings[0]
