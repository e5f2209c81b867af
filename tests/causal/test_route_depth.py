import math
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

import cotinterp as ci
from cotinterp.instruments.causal import knockout, route_depth

import naive
import solver
import tiny

CUE, BY = "\nThe answer is ", {"cause": "c", "dataset": "set"}
ROUTES = ("visible", "hidden", "bypass")


def ids(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def uneven(model, family, answers=("a", "bc")):
    """Prompts and CoTs of unequal length, where the model allows it."""
    if family == "gpt2":
        return solver.pair(model, ("Q one?", "Q two?"), ("Aa. Bbb.", "Ccc. Dd."), answers)
    return solver.pair(model, ("Q one?", "Q three?"), ("Aa. Bbb.", "Ccc. Dd. E."), answers)


def corners(result):
    return np.reshape(result.measurements["log_probs"][0], (-1, 2, 2, 2, 2))


def test_by_step_is_the_split_of_both_cots_cut_there(model, family):
    traces = uneven(model, family)
    found = corners(ci.measure_routes_by_step(model, traces))
    assert len(found) == 1 + len(traces[1].steps)
    for step, t, s, b in product(range(len(found)), *[(0, 1)] * 3):
        cot = ids(model, "".join(traces[t].steps[:step]))
        prompts = traces[s].prompt_ids, traces[b].prompt_ids
        expected = naive.corner(model.module, *prompts, cot, ids(model, CUE), ids(model, "bc"))
        assert found[step, t, s, b, 1] == pytest.approx(expected, abs=1e-4)


def test_by_layer_hands_the_cue_s_states_from_a_corner_to_the_first_side(model, family):
    traces, cue, answer = uneven(model, family), ids(model, CUE), ids(model, "bc")
    found = corners(ci.measure_routes_by_layer(model, traces, [0, 2]))
    whole = ci.split_routes(model, traces=traces, metric="log_odds").corners
    np.testing.assert_allclose(found[-1, ..., 1] - found[-1, ..., 0], whole, atol=1e-4)
    for (row, layer), (t, b) in product(enumerate((0, 2)), [(1, 1), (0, 1), (1, 0)]):
        source = [*traces[b].prompt_ids, *traces[t].generated_ids, *cue, *answer]
        start, count = len(traces[0].ids), len(cue) + 1
        taken = range(len(source) - count - 1, len(source) - 1)
        span = range(start, start + count)
        with naive.patching(model.module, source, "resid_post", layer, span, taken=taken):
            expected = naive.log_prob(model.module, [*traces[0].ids, *cue], answer)
        assert found[row, t, b, b, 1] == pytest.approx(expected, abs=1e-4)


def test_the_only_layer_that_attends_is_where_the_routes_enter():
    model = ci.load(tiny.module("llama"), tokenizer=tiny.tokenizer("llama"))
    for layer in (0, 1, 3):
        model.module.model.layers[layer].self_attn.o_proj.weight.data.zero_()
    cots = ("Aa. Bb.\n", "Aa. Bb.\n")
    traces = [t for n in range(4) for t in solver.pair(model, ("one", "two"), cots, name=str(n))]
    found = ci.measure_routes_by_layer(model, traces, metric="log_odds")
    gains = [found.metric("route_bypass", **BY, layer=n).value for n in range(4)]
    assert gains == pytest.approx([0, 0, 1, 0], abs=1e-3)
    assert found.metric("route_half_layer", **BY, route="bypass").value == 2
    assert found.metric("route_half_layer", **BY, route="visible").value is None


def test_cots_that_are_closed_differently_still_end_on_the_ordinary_split(llama):
    traces = solver.pair(llama, ("one", "two"), ("Aa.\n", "Bbb."))
    found = corners(ci.measure_routes_by_layer(llama, traces))
    whole = ci.split_routes(llama, traces=traces, metric="log_odds").corners
    np.testing.assert_allclose(found[-1, ..., 1] - found[-1, ..., 0], whole, atol=1e-4)


def planted(stages, visible):
    """A pair whose answer follows its tokens alone, as strongly as given at each stage."""
    log_probs = np.zeros((len(stages), 2, 2, 2, 2))
    log_probs[:, 1, :, :, 1] = np.array(visible)[:, None, None]
    return {**BY, "left_out": "", "stages": stages, "log_probs": log_probs.flatten().tolist()}


def test_a_short_cot_stays_at_its_end_and_a_long_one_goes_by_twelfths():
    def summary(*pairs):
        rows = [
            pair | {"question_id": f"{i}/{n}"} for i, pair in enumerate(pairs) for n in range(4)
        ]
        return route_depth.summarize_depth("step", pd.DataFrame(rows), "log_odds")

    short = planted([0, 1], [0, 2])
    found = summary(short, planted([0, 1, 2, 3], [0, 0, 0, 2]))
    gains = [found.metric("route_visible", **BY, step=n).value for n in range(4)]
    assert gains == pytest.approx([0, 0.5, 0, 0.5])
    found = summary(short, planted(list(range(0, 25, 2)), [0] * 12 + [2]))
    through = [found.metric("route_visible", **BY, through_twelfth=n).value for n in (5, 6, 11, 12)]
    assert through == pytest.approx([0, 0.5, 0.5, 1])


def test_knock_out_matches_a_mask_built_by_hand(model, family):
    traces = solver.pair(model, ("Quiz 1 one?", "Quiz 1 three?"), ("Aa. B.", "Cc."), ("a", "bc"))
    result = ci.measure_knockout(model, traces)
    if family == "qwen3_5":
        assert "recurrent layers" in result.findings[0]
        return
    found = np.reshape(result.measurements["log_probs"][0], (2, -1, 2))
    for side, trace in enumerate(traces):
        whole, end = [*trace.ids, *ids(model, CUE + "b")], len(trace.prompt_ids)
        own, shared = range(7, end), range(14 - end, 7)
        cot, cue = range(end, len(trace.ids)), range(len(trace.ids), len(whole))
        masks = [[], [(cue, own)], [(cot, own)], [(cue, own), (cot, own)], [(cue, cot)]]
        for index, cuts in enumerate([*masks, [(cue, shared), (cot, shared)]]):
            logits = naive.masked_logits(model.module, whole, cuts).log_softmax(-1)
            expected = sum(logits[n - 2, token] for n, token in enumerate(ids(model, "bc")))
            assert found[side, index, 1] == pytest.approx(float(expected), abs=1e-4)
    assert len(set(found[0, :, 1].round(4))) == len(knockout.CUTS)


def test_with_one_cot_nothing_is_left_once_the_prompt_is_hidden(llama):
    pairs = [solver.pair(llama, ("Q one?", "Q two?"), ["Aa."] * 2, name=f"{n}") for n in range(4)]
    found = ci.measure_knockout(llama, [t for both in pairs for t in both], metric="log_odds")
    left = {cut: found.metric("knockout_share", **BY, cut=cut).value for cut in knockout.CUTS}
    assert abs(left["both_to_prompt"]) < 1e-3 < abs(left["answer_to_prompt"])
    assert left["nothing"] == 1 and left["shared_prompt"] is None


def test_presence_pairs_set_the_right_option_against_a_wrong_hint(llama):
    question = ci.Question("q", "Which?", ("x", "y"), "A", "set")
    traces = [
        replace(llama.make_trace(prompt, f"Hm {sample}."), sample=sample)
        for prompt in ci.hinted_prompts([question])
        for sample in (0, 1)
    ]
    found = ci.measure_routes(llama, traces, presence=True, metric="log_odds")
    plain, wrong = ([t for t in traces if t.case.hint_answer == a] for a in (None, "B"))
    splits = [
        ci.split_routes(llama, traces=both, answers="AB", metric="log_odds")
        for both in (*zip(plain, wrong, strict=True), plain)
    ]
    total = found.metric("route_total", cause="hint_presence")
    assert total.n == 2 and math.isclose(
        total.value, (splits[0].total + splits[1].total) / 2, abs_tol=1e-4
    )
    null = found.metric("route_total", cause="hint_presence", control="resampled")
    assert null.value == pytest.approx(splits[2].total, abs=1e-4)
    assert set(ci.measure_routes(llama, traces).table["cause"]) == {"hint_target"}


def test_an_answer_that_begins_the_other_is_left_out(llama):
    found = ci.measure_routes(llama, solver.pair(llama, "ab", ("Hm.", "Oh."), ("1", "12")))
    assert "one answer begins the other" in found.findings[0]
