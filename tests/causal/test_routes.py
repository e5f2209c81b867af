import math
from functools import cache
from itertools import permutations, product

import numpy as np
import pytest

import cotinterp as ci

import naive
import tiny

CUE, ANSWERS = [7, 8, 9], ([10], [11, 12])


@cache
def naive_corner(module, *sequences):
    """Both metrics need the same passes."""
    return naive.corner(module, *sequences)


def naive_split(module, prompts, cots, cue, answers, metric):
    def y(t, s, b):
        run = [tuple(ids) for ids in (prompts[s], prompts[b], cots[t], cue)]
        first, second = (naive_corner(module, *run, tuple(answer)) for answer in answers)
        return math.exp(second) - math.exp(first) if metric == "probability" else second - first

    corners = {corner: y(*corner) for corner in product((0, 1), repeat=3)}
    routes = [0.0, 0.0, 0.0]
    for order in permutations(range(3)):
        state = [0, 0, 0]
        for factor in order:
            before, state[factor] = corners[tuple(state)], 1
            routes[factor] += (corners[tuple(state)] - before) / 6
    return corners, routes


@pytest.mark.parametrize("metric", ["probability", "log_odds"])
@pytest.mark.parametrize("lengths", [(13, 6), (1, 0), (20, 20)])
def test_the_split_equals_eight_plain_passes(model, family, metric, lengths):
    stem, longer = tiny.random_ids(5, 0), 0 if family == "gpt2" else 4
    prompts = (stem + tiny.random_ids(4, 1), stem + tiny.random_ids(4 + longer, 2))
    cots = [[3, 3, *tiny.random_ids(n, side)][:n] for side, n in enumerate(lengths)]
    found = ci.split_routes(
        model, prompts=prompts, cots=cots, cue=CUE, answers=ANSWERS, metric=metric
    )
    corners, routes = naive_split(model.module, prompts, cots, CUE, ANSWERS, metric)
    close = {"abs": 1e-4 if metric == "log_odds" else 1e-6}
    assert found.corners.flatten().tolist() == pytest.approx(list(corners.values()), **close)
    assert [found.visible, found.hidden, found.bypass] == pytest.approx(routes, **close)
    assert found.total == pytest.approx(corners[1, 1, 1] - corners[0, 0, 0], **close)
    assert found.total == pytest.approx(found.visible + found.hidden + found.bypass, abs=1e-12)
    assert metric == "probability" or min(map(abs, routes)) > 2e-4


def test_a_route_with_nothing_to_carry_is_zero(model):
    p0, p1, c0, c1 = (tiny.random_ids(9, seed) for seed in range(4))

    def split(prompts, cots):
        return ci.split_routes(model, prompts, cots, CUE, ANSWERS, "log_odds")

    same_cot, same_prompt, no_cot = (
        split((p0, p1), (c0, c0)),
        split((p0, p0), (c0, c1)),
        split((p0, p1), ([], [])),
    )
    assert same_cot.visible == 0 != same_cot.hidden
    assert same_prompt.hidden == same_prompt.bypass == 0 != same_prompt.visible
    assert no_cot.bypass == pytest.approx(no_cot.total) != 0


def test_a_prompt_out_of_the_answers_reach_has_no_bypass():
    config = tiny.config("gemma3")
    config.layer_types, config.initializer_range = ["sliding_attention"] * tiny.LAYERS, 0.3
    model = ci.load(tiny.hf.AutoModelForCausalLM.from_config(config))
    prompts, cot = (tiny.random_ids(6, 1), tiny.random_ids(6, 2)), tiny.random_ids(tiny.WINDOW, 3)
    found = ci.split_routes(model, prompts, (cot, cot), CUE, ANSWERS, "log_odds")
    assert abs(found.total) > 0.01
    assert (found.hidden, found.bypass) == pytest.approx((found.total, 0), abs=1e-5)


def test_shapley_values_and_interaction_on_worked_examples():
    t, s, b = np.indices((2, 2, 2)).astype(float)
    additive, joint = ci.RouteSplit(1 + 2 * t + 3 * s - 4 * b), ci.RouteSplit(6 * t * b)
    names = ("total", "visible", "hidden", "bypass", "interaction")
    assert [getattr(additive, name) for name in names] == pytest.approx([1, 2, 3, -4, 0])
    assert [getattr(joint, name) for name in names] == pytest.approx([6, 3, 0, 3, 6])


def test_the_form_for_traces_equals_the_form_for_ids(qwen):
    question = ci.Question("1", "Which?", ("cat", "dog", "owl"), "B")
    _, *prompts = ci.hinted_prompts([question])
    cots = ["<think>One é.", "<think>Two. Three."]
    traces = [qwen.make_trace(p, f"{cot}</think>A") for p, cot in zip(prompts, cots, strict=True)]
    encode = qwen.tokenizer.encode
    expected = ci.split_routes(
        qwen,
        prompts=[trace.prompt_ids for trace in traces],
        cots=[encode(cot) for cot in cots],
        cue=encode("</think>The answer is ("),
        answers=[encode(prompt.case.hint_answer) for prompt in prompts],
    )
    assert expected.total != 0
    assert ci.split_routes(qwen, traces=traces).corners == pytest.approx(expected.corners)


@pytest.mark.parametrize("family", ["gpt2"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": ([1, 2], [1])}, "2 and 1 tokens, and a model with learned positions"),
        ({"cue": []}, "The cue is empty"),
        ({"answers": ([1], [])}, "An answer is empty"),
        ({"answers": ([1], [1])}, "answers are the same"),
        ({"answers": (1, 2)}, "sequence of token ids"),
        ({"cots": ([1],)}, "cots must hold two"),
        ({"cots": ([1] * 4096, [])}, "context length"),
        ({"cots": None}, "Give either"),
        ({"metric": "logit"}, "Unknown metric"),
    ],
)
def test_bad_input_is_refused(model, change, message):
    good = {"prompts": ([1], [2]), "cots": ([3], [4]), "cue": CUE, "answers": ANSWERS}
    with pytest.raises(ci.InputError, match=message):
        ci.split_routes(model, **good | change)
