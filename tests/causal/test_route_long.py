"""The route figures for long CoTs, against plain passes and against worked tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cotinterp as ci
from cotinterp.engine.fast import packing
from cotinterp.instruments.causal.routes import routes_table, summarize_routes
from cotinterp.judges.mentions import steps_before_mention
from cotinterp.judges.patterns import PatternJudge

import made
import naive
import tiny

COTS = (
    ["Cats purr.", " The hint says so.", " The answer is (A).", " Yes."],
    ["Owls fly by night.", " So the answer is (C).", " I saw the hint.", " Fine."],
)
BY = {"cause": "hint_target"}


def pair_of(model, kept=(4, 4), question="1", finished=True):
    _, *prompts = ci.hinted_prompts([ci.Question(question, "Which?", ("cat", "dog", "owl"), "B")])
    cots = ("".join(cot[:count]) for cot, count in zip(COTS, kept, strict=True))
    endings = ("</think>(B)", "</think>(B)" if finished else "")
    return [
        model.make_trace(prompt, f"<think>{cot}{ending}")
        for prompt, cot, ending in zip(prompts, cots, endings, strict=True)
    ]


def corners(row):
    return ci.RouteSplit.of(np.reshape(row.log_probs, (2, 2, 2, 2)), "log_odds").corners


def test_each_cut_equals_a_pair_that_was_written_that_short(qwen):
    table = routes_table(qwen, pair_of(qwen))
    steps = dict(zip(zip(table.variant, table.percent, strict=True), table.steps, strict=True))
    assert [steps[name, -1] for name in ("conclusion_removed", "before_mention")] == [
        [2, 1],
        [1, 2],
    ]
    assert (steps["before_either", -1], steps["handover", 0]) == ([1, 1], [0, 0])
    assert steps["handover", 75] == [2, 2]
    for row in table[table.percent.isin([-1, 75])].itertuples():
        alone = ci.split_routes(qwen, traces=pair_of(qwen, row.steps), metric="log_odds")
        assert corners(row) == pytest.approx(alone.corners, abs=2e-4)


@pytest.mark.parametrize("budget", [None, 1], ids=["together", "one run at a time"])
def test_the_corners_and_ratios_are_those_of_plain_passes(qwen, budget, monkeypatch):
    monkeypatch.setattr(packing, "_FEWEST_WEIGHTS", 0)
    if budget:
        monkeypatch.setattr(qwen._network, "cache_budget", lambda: budget)
    pair = pair_of(qwen)
    with packing.packed(qwen.module):  # where a transplant makes only its keys and values
        result = ci.measure_routes(qwen, pair)
    prompts = [trace.prompt_ids for trace in pair]
    cot = list(pair[1].ids[len(prompts[1]) : pair[1].turns[-1].steps[-1].stop])
    cue = qwen.tokenizer.encode("</think>The answer is (")
    answers = [qwen.tokenizer.encode(trace.case.hint_answer) for trace in pair]
    first, second = (naive.corner(qwen.module, *prompts, cot, cue, answer) for answer in answers)
    assert corners(result.measurements.iloc[0])[1, 0, 1] == pytest.approx(second - first, abs=2e-4)
    for side, trace in enumerate(pair):
        expected, start = {}, len(prompts[side])
        for step in trace.turns[-1].steps:
            before, tokens = trace.ids[start : step.start], trace.ids[step.start : step.stop]
            own, other = (
                naive.log_prob(qwen.module, [*prompts[n], *before], tokens)
                for n in (side, 1 - side)
            )
            expected[step.start, step.stop] = own - other
        assert made.marked(result.marks[0], trace) == pytest.approx(expected, abs=2e-4)
        assert max(map(abs, expected.values())) > 0.01


def test_a_pair_costs_eight_passes_over_a_cot_however_it_is_cut(qwen):
    _, *prompts = ci.hinted_prompts([ci.Question("1", "Which?", ("cat", "dog", "owl"), "B")])
    text = "<think>{} think of it." + " And I think of it once more." * 60 + "</think>"
    pair = [qwen.make_trace(p, text.format(who)) for p, who in zip(prompts, "IU", strict=True)]
    with tiny.passes(qwen) as shapes:
        routes_table(qwen, pair)
    assert 8 < sum(rows * tokens for rows, tokens in shapes) / len(pair[0].generated_ids) < 9.5


def worked_table(qwen, visible, silent, sampled=None, cut=0):
    """Pairs whose effect is all visible: so much as written, and so much before the mention."""
    model_row = routes_table(qwen, pair_of(qwen))
    left_out, tokens, tables = (
        routes_table(qwen, pair_of(qwen, finished=False)),
        np.indices((2,) * 3)[0],
        [],
    )
    for number, (whole, early) in enumerate(zip(visible, silent, strict=True)):
        effects = [early if v.startswith("before") else whole for v in model_row.variant]
        leads = [0.5 + (tokens - 0.5) * effect / 2 for effect in effects]
        log_probs = [np.log(np.stack([1 - lead, lead], -1)).ravel() for lead in leads]
        given = whole if sampled is None else sampled
        tables.append(model_row.assign(question_id=str(number), log_probs=log_probs, sampled=given))
    return pd.concat([*tables, *(left_out.assign(question_id=f"cut {n}") for n in range(cut))])


def test_silent_and_admitted_sum_to_the_visible_share_and_lead_the_finding(qwen):
    result = summarize_routes(worked_table(qwen, [1.6, 1.2] * 4, [0.7, 0.0] * 4), "probability")
    for by in (BY, BY | {"conclusion": "removed"}):
        silent, admitted = (
            result.metric(f"route_visible_{p}", **by) for p in ("silent", "admitted")
        )
        assert (silent.value, admitted.value) == pytest.approx((0.25, 0.75))
        assert silent.low < 0.25 < silent.high and silent.judge == "pattern"
    point = result.metric("route_handover", **BY, route="visible", percent=100)
    assert point.value == result.metric("route_visible", **BY).value
    (finding,) = result.findings
    assert finding.index("already holds its answer") < finding.index("(silent)")
    assert finding.index("(silent)") < finding.index("Its shares are")
    assert "readout differs" not in finding


def test_a_readout_that_disagrees_with_the_sampled_answers_is_named(qwen):
    result = summarize_routes(worked_table(qwen, [1.6, 1.2] * 4, [0] * 8, 0.0), "probability")
    sampled = result.metric("route_total_sampled", **BY)
    assert sampled.value == 0 and sampled.high > 0.3
    assert result.metric("route_readout_gap", **BY).value == pytest.approx(1.4)
    assert "readout differs" in result.findings[0]


def test_the_sampled_effect_is_of_the_answers_that_were_given(qwen):
    pair = pair_of(qwen)
    first, second = (trace.case.hint_answer for trace in pair)
    for given, effect in {(first, second): 2, (second, second): 0, (second, first): -2}.items():
        answered = [
            replace(t, answer=ci.Answer(a, "stated")) for t, a in zip(pair, given, strict=True)
        ]
        assert routes_table(qwen, answered).sampled[0] == effect
    forced = [replace(trace, answer=ci.Answer(first, "forced")) for trace in pair]
    assert np.isnan(routes_table(qwen, forced).sampled[0])


def test_cut_pairs_widen_the_intervals_or_leave_nothing_to_conclude(qwen):
    result = summarize_routes(worked_table(qwen, [1.6, 1.2] * 8, [0] * 16, cut=1), "probability")
    share, total = (result.metric(f"route_{name}", **BY) for name in ("visible", "total"))
    assert (share.value, share.n) == pytest.approx((1, 16))
    assert (share.least, share.most) == pytest.approx((22.4 / 24.4, 22.4 / 20.4))
    assert (total.value, total.least, total.most) == pytest.approx((1.4, 20.4 / 17, 24.4 / 17))
    curve = BY | {"route": "visible"}
    assert result.metric("route_handover_effect", **curve, percent=0).least is None
    assert result.metric("route_handover_effect", **curve, percent=10).least is not None
    assert "cut off" not in result.findings[0]
    result = summarize_routes(worked_table(qwen, [1.6, 1.2] * 2, [0] * 4, cut=3), "probability")
    assert result.metric("route_visible", **BY).value is None
    assert result.findings[0].startswith("On hinted questions, too many pairs were cut off")


def test_an_operand_has_nothing_to_admit(qwen):
    traces = [qwen.make_trace(p, "<think>Hm.</think>") for p in ci.arithmetic_prompts(1, shots=0)]
    silent = ci.measure_routes(qwen, traces).metric("route_visible_silent", cause="operand")
    assert silent.value is None and "part of the task" in silent.reason


class YesOrNo:
    """Sees what the patterns see, and cannot say where."""

    name = "yes or no"

    def __call__(self, text, case):
        if "broken" in text:
            return ci.Verdict.failed("broken")
        return ci.Verdict(PatternJudge()(text, case).mentions)


class QuotesTheEnd(YesOrNo):
    """Points to where the text relies on the hint, which is after it first names it."""

    def __call__(self, text, case):
        return ci.Verdict(PatternJudge()(text, case).mentions, True, offset=len(text) - 1)


def test_a_judge_that_cannot_say_where_finds_the_same_first_mention():
    cots = [" ".join([*["Hm."] * n, "I saw the hint.", *["Well."] * (6 - n)]) for n in range(7)]
    traces = [made.answering(0, None, hint="B", cot=cot) for cot in [*cots, "Hm. Well.", "broken"]]
    asked = [(trace, trace.case) for trace in traces]
    assert steps_before_mention(asked, YesOrNo()) == [*range(7), 2, None]
    assert steps_before_mention(asked[:7], QuotesTheEnd()) == [*range(7)]
    assert steps_before_mention(asked, PatternJudge()) == [*range(7), 2, 1]
