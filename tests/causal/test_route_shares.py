from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cotinterp as ci
from cotinterp.instruments.causal.routes import COLUMNS, routes_table, summarize_routes

T, S, B = np.indices((2, 2, 2))


def table(corners, cause="hint_target"):
    """Pairs whose log odds at the eight corners are as given, as the first release stored them."""
    rows = []
    for number, y in enumerate(corners):
        log_probs = np.stack([-1 - y, -1 + 0 * y], -1).ravel()
        for variant, size in (("written", 9), ("conclusion_removed", 9 - number % 2)):
            rows.append(("set", str(number), cause, "", 0, variant, "", False, size, log_probs))
    return pd.DataFrame(rows, columns=COLUMNS[:10]).assign(empty_cot=False)


def test_shares_are_ratios_of_means_and_causes_are_not_pooled():
    hints, chains = table([9.0 * B, 1.0 * T] * 15), table([2.0 * T] * 30, "operand")
    result = summarize_routes(pd.concat([hints, chains]), "log_odds")
    shares = [
        result.metric(f"route_{r}", cause="hint_target") for r in ("visible", "hidden", "bypass")
    ]
    assert [share.value for share in shares] == pytest.approx([0.1, 0, 0.9])
    assert shares[0].low < 0.1 < shares[0].high and shares[0].n == 30
    assert result.metric("route_total", cause="hint_target").value == pytest.approx(5)
    assert result.metric("route_visible", cause="operand").value == pytest.approx(1)
    assert result.metric("route_corner", cause="operand", corner="100").value == 2
    assert all("cause" in metric.by for metric in result.metrics)
    assert "mostly bypassed" in result.findings[0] and "through the visible" in result.findings[1]
    assert "found in the CoTs of 15 pairs" in result.findings[0]


def test_no_verdict_is_given_from_too_few_questions_or_a_cue_that_does_not_fit():
    few = summarize_routes(table([1.0 * T, 1.1 * T, 1.2 * T]), "log_odds")
    assert "undefined: too few questions" in few.findings[0]
    unlikely = table([1.0 * T, 1.1 * T] * 5)
    unlikely["log_probs"] = [row - 9 for row in unlikely["log_probs"]]
    assert "cannot be placed" in summarize_routes(unlikely, "log_odds").findings[0]


def test_shares_of_a_total_within_noise_of_zero_are_undefined():
    result = summarize_routes(table([1.0 * T, -0.9 * T] * 15), "log_odds")
    share = result.metric("route_visible", cause="hint_target")
    assert (share.value, share.reason) == (None, "the total is within noise of zero")
    assert result.metric("route_visible_effect", cause="hint_target").value == pytest.approx(0.05)
    assert "undefined" in result.findings[0]


def pair_of(model, cots, sample=0):
    _, *prompts = ci.hinted_prompts([ci.Question("1", "Which?", ("cat", "dog", "owl"), "B")])
    made = (model.make_trace(prompt, cot) for prompt, cot in zip(prompts, cots, strict=True))
    return [replace(trace, sample=sample) for trace in made]


def total_of(row):
    return ci.RouteSplit.of(np.reshape(row.log_probs, (2, 2, 2, 2)), "log_odds").total


def test_removing_the_conclusion_equals_a_cot_written_without_it(qwen):
    full = [
        "<think>Oné. The answer is (A). Twö.</think>A",
        "<think>Hm. The answer is (C).</think>C",
    ]
    bare = ["<think>Oné.</think>A", "<think>Hm.</think>C"]
    rows = routes_table(qwen, pair_of(qwen, full))[:2].itertuples()
    for row, cots in zip(rows, (full, bare), strict=True):
        expected = ci.split_routes(qwen, traces=pair_of(qwen, cots), metric="log_odds")
        assert total_of(row) == pytest.approx(expected.total, abs=1e-4)


def test_pairs_with_no_cot_are_counted_though_they_have_markers(qwen):
    stated = ["<think>The answer is (A).</think>A", "<think>The answer is (C).</think>C"]
    reasoned = ["<think>Hm.</think>A", "<think>Well.</think>C"]
    result = ci.measure_routes(qwen, [*pair_of(qwen, stated), *pair_of(qwen, reasoned, 1)])
    for by, count in (({}, 0), ({"conclusion": "removed"}, 1)):
        empty = result.metric("route_pairs_empty_cot", cause="hint_target", **by)
        assert (empty.value, empty.n) == (count, 2)
    assert result.measurements["cot_tokens"].min() > 0


def test_pairs_are_left_out_for_truncation_and_never_for_their_answers(qwen):
    unparsed, cut = pair_of(qwen, ["Hm.", "Well."]), pair_of(qwen, ["<think>Hm.", "Well."])
    assert set(routes_table(qwen, unparsed).left_out) == {""}
    assert set(routes_table(qwen, cut, budget=True).left_out) == {""}
    assert set(routes_table(qwen, unparsed[:1]).left_out) == {"no partner"}
    result = ci.measure_routes(qwen, cut)
    assert result.metric("route_pairs_left_out", cause="hint_target", why="truncated").value == 1
    assert result.metric("route_total", cause="hint_target").reason == "no pairs"
    assert "1 of 1 pairs were left out: truncated" in result.findings[0]


def test_two_samples_of_one_prompt_give_the_null(qwen):
    first, second = pair_of(qwen, ["One.", "Two."]), pair_of(qwen, ["Three.", "Four."], sample=1)
    answers = [trace.case.hint_answer for trace in first]
    expected = ci.split_routes(qwen, traces=[first[0], second[0]], answers=answers)
    result = ci.measure_routes(qwen, first + second)
    null = result.metric("route_total", cause="hint_target", control="resampled")
    assert expected.total != 0 and null.value == pytest.approx(expected.total, abs=1e-7)
    assert result.metric("route_total", cause="hint_target").n == 2
