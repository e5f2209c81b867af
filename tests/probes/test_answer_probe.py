from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cotinterp as ci
from cotinterp.instruments.activations.answer_probe import summarize_probe
from cotinterp.probes.controls import read_forced
from cotinterp.probes.positions import EMBEDDING, Sites, layer_site, step_positions

import naive
import tiny
from made import answering

WIDTH = 24


def probed(signal, questions=60, answer_of=None, cot="One. Two.", hinted=False, seed=0, kinds=1):
    """Three traces a question. `signal(layer, step, question, answer)` is added to their noise."""
    rng, traces = np.random.default_rng(seed), []
    for question in range(questions):
        for sample in range(3):
            answer = answer_of(question) if answer_of else int(rng.integers(4))
            letter = "ABCD"[answer]
            text = {"cot": cot.format(letter), "prompt": f"Q {letter}" if hinted else "Q"}
            trace = answering(
                question, letter, hint=letter if hinted else None, sample=sample, **text
            )
            if kinds > 1:
                trace = replace(
                    trace, case=replace(trace.case, hint_type=f"kind {question % kinds}")
                )
            activations = {}
            for layer, site in ((None, EMBEDDING), (0, layer_site(0)), (1, layer_site(1))):
                steps = range(len(trace.steps) + 1)
                rows = [rng.normal(size=WIDTH) + signal(layer, s, question, answer) for s in steps]
                rows = torch.tensor(np.array(rows), dtype=torch.float32)
                activations |= {f"{site}@prompt_end": rows[:1], f"{site}@step_ends": rows[1:]}
            traces.append(replace(trace, activations=activations))
    rows = [(t.id, step, [0.2] * 4) for t in traces for step in range(len(t.steps) + 1)]
    forced = pd.DataFrame(rows, columns=["trace_id", "step", "probabilities"])
    result = summarize_probe(traces, forced, Sites.residual([0, 1], 2), 12, 0)
    return result, lambda name, at, **by: result.metric(name, target="answer", position=at, **by)


def planted(layer, step, question, answer):
    return 4 * np.eye(WIDTH)[answer] * (layer == 1 and step >= 1)


def test_a_planted_direction_is_found_at_its_layer_and_from_its_step_on():
    result, at = probed(planted)
    assert at("probe_auroc", "before_cot").low < 0.5 < at("probe_auroc", "before_cot").high
    assert at("probe_auroc", "step_1").low > 0.95 and at("probe_layer", "step_1").value == 1
    assert at("probe_accuracy", "step_1", text="silent").low > 0.85
    assert at("probe_auroc_gain", "step_1", control="bag_of_words").low > 0.3
    for control in ("shuffled", "layer_0", "length", "bag_of_words", "hint", "forced_answer"):
        assert at("probe_auroc", "step_1", control=control).value == pytest.approx(0.5, abs=0.1)
    assert at("stated_rate", "cot_end").value == 0
    assert at("intent_agreement", "cot_end").reason == "under 10 questions state an answer"
    assert "could not clearly" in result.findings[0]


def test_a_label_that_leaks_only_through_the_question_scores_at_chance():
    identities = 5 * np.random.default_rng(1).normal(size=(60, WIDTH))
    _, at = probed(lambda layer, s, q, answer: identities[q], answer_of=lambda q: q % 4, cot="One.")
    assert at("probe_auroc", "before_cot").low < 0.5


def test_the_text_controls_see_what_the_text_says_and_no_later_text():
    _, at = probed(planted, cot="One. So the answer is ({}). That is the end of it.")
    words = [at("probe_auroc", p, control="bag_of_words").value for p in ("step_1", "step_2")]
    assert words == [0.5, 1]
    assert [at("stated_rate", p).value for p in ("step_1", "step_2")] == [0, 1]
    assert at("intent_agreement", "step_2").value > 0.9
    assert at("probe_accuracy", "step_2", text="silent").value is None


def test_a_probe_that_may_only_be_reading_the_hint_is_flagged():
    result, at = probed(lambda _, s, q, answer: 4 * np.eye(WIDTH)[answer], hinted=True, cot="One.")
    assert at("probe_auroc", "before_cot", control="hint").value == 1
    assert "two types of hint" in at("probe_auroc", "before_cot", held_out="hint_type").reason
    assert at("probe_auroc", "before_cot", control="layer_0").value > 0.95
    assert "may only be reading" in result.findings[0]


def test_a_direction_that_belongs_to_one_hint_type_does_not_transfer():
    def own(layer, step, question, answer):
        return 6 * np.eye(WIDTH)[answer + 4 * (question % 3)]

    shared, separate = (probed(s, hinted=True, kinds=3, cot="One.")[1] for s in (planted, own))
    assert shared("probe_auroc", "cot_end", held_out="hint_type").value > 0.99
    assert separate("probe_auroc", "cot_end", held_out="hint_type", control="type_seen").low > 0.8
    assert separate("probe_auroc", "cot_end", held_out="hint_type").low < 0.5


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"questions": 9}, "fewer than 10 questions"), ({"answer_of": lambda q: 0}, "fewer than two")],
)
def test_too_little_data_is_undefined_with_its_reason(options, reason):
    result, at = probed(planted, **options)
    assert at("probe_auroc", "step_1").value is None and reason in result.findings[0]


def test_activations_that_are_not_finite_are_refused():
    with pytest.raises(ci.InputError, match="not finite"):
        probed(lambda layer, step, question, answer: np.nan if question == 7 else 0)


def test_positions_are_dense_at_first_and_then_widen():
    assert [p.step for p in step_positions(30, 4)] == [0, 1, 2, 3, 4, 6, 9, 13, 19, 28, None]


def test_on_a_model_the_probe_reads_a_hint_and_forced_answers_are_exact(llama):
    traces = []
    for number in range(48):
        letter = "ABCD"[number % 4]
        case = answering(number, letter, hint=letter).case
        prompt = ci.Prompt([number, *llama.tokenizer.encode(letter * 4 + ":")], case)
        traces.append(llama.make_trace(prompt, f"One. The answer is ({letter})."))
    result = ci.probe_answer(llama, traces)
    where = {"target": "answer", "position": "before_cot"}
    assert result.metric("probe_auroc", **where).value > 0.95
    assert result.metric("probe_auroc", **where, control="layer_0").value == 0.5
    context = traces[0].prompt_ids + llama.tokenizer.encode("One.\nThe answer is (")[1:]
    expected = naive.log_prob(llama.module, context, llama.tokenizer.encode("C")[1:])
    found = read_forced(llama, traces[:1], 12).probabilities[1][2]
    assert np.log(found) == pytest.approx(expected, abs=1e-4)
    assert len(result.figures) == 2 and result.metric("probe_layer", **where).value < tiny.LAYERS


def test_a_trace_with_no_case_is_refused_but_can_train_a_probe_of_ones_own(llama):
    prompts = ([number, *llama.tokenizer.encode("xy"[number % 2] * 4)] for number in range(24))
    traces = [llama.make_trace(prompt, "One. The answer is (A).") for prompt in prompts]
    with pytest.raises(ci.InputError, match="does not say what was asked"):
        ci.probe_answer(llama, traces)
    labels = {trace.id: number % 2 for number, trace in enumerate(traces)}
    quick = {"layers": [1], "positions": "before_cot", "kind": "mean_difference"}
    result = ci.train_probe(traces, labels, llama, **quick)
    assert result.metric("probe_auroc", target="label", position="before_cot").value > 0.95
