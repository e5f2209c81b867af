from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

import cotinterp as ci
from cotinterp import progress
from cotinterp.engine.forward import tree
from cotinterp.engine.interventions import patching

import naive
import solver
import tiny

BASE = tiny.random_ids(22, 1)
SOURCE = [*BASE[:3], 7, *BASE[4:12], 9, *BASE[13:]]
ONE, MANY = ([5], [6]), ([5, 8, 2], [5, 9])


@cache
def unpatched(module, ids, answers):
    return naive.log_odds(module, ids, answers)


def by_hand(module, site, layer, positions, head=None, base=BASE, source=SOURCE, answers=ONE, **k):
    with naive.patching(module, source, site, layer, positions, head, **k):
        patched = naive.log_odds(module, base, answers)
    return patched - unpatched(module, tuple(base), tuple(map(tuple, answers)))


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("answers", "positions"), [(ONE, [0, 3, 4, 11, 12, 20, 21]), (MANY, [0, 3, 12, 21])]
)
def test_every_cell_matches_one_plain_pass(model, answers, positions):
    found = ci.patch_sweep(model, base=BASE, source=SOURCE, answers=answers, positions=positions)
    expected = [
        [by_hand(model.module, "resid_pre", n, [p], answers=answers) for p in positions]
        for n in range(tiny.LAYERS)
    ]
    close(found.effects, expected)
    assert abs(found.effects).max() > 0.04 and found.noise_floor < 1e-4
    odds = [naive.log_odds(model.module, ids, answers) for ids in (BASE, SOURCE)]
    close(found.total, odds[1] - odds[0])


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out"])
def test_other_sites_and_spans_in_both_directions(model, site):
    spans = [range(2, 6), (12, 15, 21)]
    found = ci.patch_sweep(model, BASE, SOURCE, ONE, spans, site=site, layers=[0, 3], reverse=True)
    for layer, (i, span) in product((0, 3), enumerate(spans)):
        close(found.effects[layer, i], by_hand(model.module, site, layer, span))
        back = by_hand(model.module, site, layer, span, base=SOURCE, source=BASE)
        close(found.reverse[layer, i], back)
    assert np.isnan(found.effects[[1, 2]]).all() and np.nanmax(abs(found.effects)) > 0.01


def test_single_heads(model, family):
    found = ci.patch_sweep(model, BASE, SOURCE, ONE, [range(3, 22)], site="head")
    assert found.effects.shape == (4, 1, 4)
    for layer, head in product(range(4), repeat=2):
        if family == "qwen3_5" and layer % 2 == 0:
            assert np.isnan(found.effects[layer, 0, head])
        else:
            expected = by_hand(model.module, "head", layer, range(3, 22), head)
            close(found.effects[layer, 0, head], expected)
    assert len(set(found.effects[1, 0].round(5))) == 4


def test_a_patch_at_the_start_in_small_chunks_and_few_branch_points(model, monkeypatch):
    monkeypatch.setattr(patching, "_MOST_BRANCH_POINTS", 2)
    monkeypatch.setattr(tree.Tree.__init__, "__defaults__", ((), 5))
    source, positions = [1, *SOURCE[1:]], [0, 1, 9, 12, 21]
    found = ci.patch_sweep(model, BASE, source, MANY, positions, layers=[0, 3])
    for layer, (i, p) in product((0, 3), enumerate(positions)):
        expected = by_hand(model.module, "resid_pre", layer, [p], source=source, answers=MANY)
        close(found.effects[layer, i], expected)


def test_patches_that_share_a_long_prefix(llama):
    base, source = ([*tiny.random_ids(60, 4), *ids] for ids in (BASE, SOURCE))
    found = ci.patch_sweep(llama, base, source, MANY, [63], site="head", layers=[2])
    for head in range(4):
        expected = by_hand(llama.module, "head", 2, [63], head, base, source, MANY)
        close(found.effects[2, 0, head], expected)


def test_lower_layers_and_earlier_positions_are_not_run(llama):
    ci.patch_sweep(llama, BASE, SOURCE, ONE, [21])
    tokens = {0: 0, 3: 0}

    def count(layer):
        def hook(module, args, output):
            tokens[layer] += output.shape[0] * output.shape[1]

        return naive.blocks(llama.module)[layer].mlp.register_forward_hook(hook)

    with count(0), count(3):
        ci.patch_sweep(llama, BASE, SOURCE, ONE, range(12, 22), layers=[3])
    assert tokens[0] < 6 * len(BASE) and 55 <= tokens[3] - tokens[0] < 120
    assert not any("forward" in vars(part) for part in llama.module.modules())


def test_a_model_whose_layers_do_not_stand_alone_is_run_whole():
    model, carried = ci.load(tiny.module("llama")), []
    first, *_, last = naive.blocks(model.module)
    first.mlp.register_forward_hook(lambda m, a, output: carried.append(output))
    last.mlp.register_forward_hook(lambda m, a, output: output + (carried.pop() if carried else 0))
    found = ci.patch_sweep(model, BASE, SOURCE, ONE, [21], layers=[2])
    close(found.effects[2, 0], by_hand(model.module, "resid_pre", 2, [21]))


def test_random_positions_are_others_after_the_first_difference(llama):
    found = ci.patch_sweep(llama, BASE, SOURCE, ONE, [range(4, 22), [21], range(3, 22)], controls=1)
    each = ci.patch_sweep(llama, BASE, SOURCE, ONE).effects
    close(found.controls[:, 0], each[:, 0])
    assert (
        each.shape == (4, 19) and abs(each.T[:-1] - found.controls[:, 1]).max(axis=1).min() < 1e-4
    )
    assert np.isnan(found.controls[:, 2]).all()


def test_a_control_regenerates_from_where_its_cell_does(llama):
    traces = solver.pair(llama, ("Q one?", "Q onx?"), ("Aa. Bb.", "Cc. Dd."))
    options = {"text": "regenerated", "max_new_tokens": 8, "controls": 1}
    found = ci.patch_sweep(llama, *traces, positions=[4, 5], **options)
    close(found.controls, found.effects[:, ::-1])


@pytest.mark.parametrize("site", ["resid_pre", "mlp_out", "head"])
def test_attribution_is_the_slope_of_a_partial_patch(model, family, site):
    span, head = (12, 13, 21), 1 if site == "head" else None
    found = ci.patch_sweep(model, BASE, SOURCE, MANY, [span, 3], site=site, shortlist=1)
    up, down = (
        by_hand(model.module, site, 1, span, head, answers=MANY, scale=s) for s in (0.005, -0.005)
    )
    slope = found.estimates[(1, 0, head) if head else (1, 0)]
    close(slope, (up - down) / 0.01, 3e-4 + 0.02 * abs(slope))
    assert abs(slope) > 6e-4
    assert all(p.requires_grad and p.grad is None for p in model.module.parameters())


def test_a_shortlist_runs_the_top_cells_and_reports_agreement(llama):
    whole = ci.patch_sweep(llama, BASE, SOURCE, ONE).effects
    with torch.no_grad():
        found = ci.patch_sweep(llama, BASE, SOURCE, ONE, shortlist=8)
    ran = ~np.isnan(found.effects)
    top = abs(found.estimates) >= np.sort(abs(found.estimates).flat)[-8]
    assert ran.sum() == 12 and ran[top].all()
    close(found.effects[ran], whole[ran])
    correlation = found.metric("attribution_correlation", cells="shortlist").value
    close(correlation, np.corrcoef(whole[top], found.estimates[top])[0, 1], 1e-3)
    close(
        found.metric("attribution_largest_effect", cells="random").value,
        abs(whole[ran & ~top]).max(),
    )


def cued(model, trace):
    return [*trace.ids, *model.tokenizer.encode("\nThe answer is ", add_special_tokens=False)]


def letters(model):
    return [model.tokenizer.encode(text, add_special_tokens=False) for text in "ab"]


def test_traces_line_up_by_their_parts_when_prompts_differ_in_length(llama):
    base, source = solver.pair(llama, ("Q one?:", "Q three?:"), ("Aa. Bb.", "Cc. Dd. Ee."))
    ids = [cued(llama, trace) for trace in (base, source)]
    places = [range(10, 14), range(14, len(ids[0]))]
    found = ci.patch_sweep(llama, base, source, positions=places, layers=[1], reverse=True)
    for i, (span, shift) in enumerate(zip(places, (2, 6), strict=True)):
        taken = [position + shift for position in span]
        there = by_hand(llama.module, "resid_pre", 1, span, None, *ids, letters(llama), taken=taken)
        back = by_hand(
            llama.module, "resid_pre", 1, taken, None, *ids[::-1], letters(llama), taken=span
        )
        close([found.effects[1, i], found.reverse[1, i]], [there, back])
    with pytest.raises(ci.InputError, match=r"Position 2 .* first differ at position 2"):
        ci.patch_sweep(llama, base, source, positions="steps")


def test_the_base_s_cot_can_stand_in_for_one_that_does_not_line_up(llama):
    base, source = solver.pair(llama, ("Q one?", "Q two?"), ("Aa. Bb.", "Longer."))
    found = ci.patch_sweep(llama, base, source, positions="steps", source_cot="base")
    assert found.positions[:4] == [(2, 3, 4), (5,), (6, 7, 8), (9, 10, 11, 12)]
    close(found.effects[0], [found.total, 0, 0, 0, 0])
    assert found.figures[0].data[0].x == ("cause", "prompt_rest", "step 1", "step 2", "cue")


def test_regenerated_text_matches_a_plain_loop(model):
    base, source = solver.pair(model, ("Q one?", "Q two?"), ("Aa. Bb.", "Cc. Dd."))
    options = {"positions": [range(2, 5), range(6, 9)], "layers": [1]}
    found = ci.patch_sweep(model, base, source, text="regenerated", max_new_tokens=8, **options)

    def odds(stop):
        more = naive.greedy(model, base.ids[:stop], 14 - stop)
        trace = model.make_trace(base.prompt_ids, [*base.ids[6:stop], *more], truncated=True)
        return naive.log_odds(model.module, cued(model, trace), letters(model))

    for i, (span, stop) in enumerate(zip(options["positions"], (6, 9), strict=True)):
        with naive.patching(model.module, source.ids, "resid_pre", 1, span):
            patched = odds(stop)
        close(found.effects[1, i], patched - odds(stop))
    assert (
        abs(found.effects - ci.patch_sweep(model, base, source, **options).effects)[1].max() > 0.01
    )
    assert "regenerated" in found.title and found.metric("patch_forced").value


def test_patching_in_reverse_regenerates_the_source(llama):
    base, source = solver.pair(llama, ("Q one?", "Q two?"), ("Aa. Bb.", "Cc. Dd."))
    options = {"layers": [1], "text": "regenerated", "max_new_tokens": 8}
    both = ci.patch_sweep(llama, base, source, "ab", [range(2, 5)], reverse=True, **options)
    swapped = ci.patch_sweep(llama, source, base, "ab", [range(2, 5)], **options)
    close([both.reverse[1, 0], both.total], [swapped.effects[1, 0], -swapped.total])
    assert abs(both.reverse[1, 0]) > 1e-3


def test_many_pairs_give_the_ratio_of_their_sweeps(llama):
    cots = [("Aa. Bb.", "Cc. Dd.")] * 5 + [("Aa.", "Cc. Dd.")]
    traces = [solver.pair(llama, ("Q one?", "Q two?"), c, name=f"{n}") for n, c in enumerate(cots)]
    traces[5] = solver.pair(llama, ("Q one?", "Q two?"), cots[5][::-1], name="5")
    found = ci.measure_patching(llama, [t for both in traces for t in both], layers=[1])
    one = ci.patch_sweep(llama, *traces[0], positions="spans", reverse=True)
    by = {"cause": "c", "dataset": "set", "span": "cot"}
    share = found.metric("patch_share", **by, layer=1)
    assert share.n == 5 and share.value == pytest.approx(one.effects[1, 2] / one.total, abs=1e-3)
    back = found.metric("patch_share", **by, layer=1, direction="reverse").value
    assert back == pytest.approx(-one.reverse[1, 2] / one.total, abs=1e-3)
    assert found.metric("patch_pairs_left_out", **by, why="it does not line up").value == 1
    assert found.metric("patch_share", **by | {"span": "cause"}, layer=1, control="random").n == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": SOURCE[:-1]}, "22 ids and source 21.* first differ at position 3"),
        ({"positions": [22]}, "from 0 to 21"),
        ({"positions": [[4, 3]]}, "increasing"),
        ({"positions": []}, "nothing to patch"),
        ({"positions": "steps"}, "Ids have no steps"),
        ({"answers": ([5], [5])}, "the same"),
        ({"answers": ([5], [999])}, "vocabulary"),
        ({"site": "attn"}, "Did you mean 'attn_out'"),
        ({"layers": [4]}, "from 0 to 3"),
        ({"text": "regenerated"}, "needs traces"),
    ],
)
def test_bad_input_is_named(llama, options, message):
    with pytest.raises(ci.InputError, match=message):
        ci.patch_sweep(llama, **{"base": BASE, "source": SOURCE, "answers": ONE} | options)


def test_an_expensive_call_states_its_cost_and_a_cheap_one_does_not(llama, capsys, monkeypatch):
    ci.patch_sweep(llama, BASE, SOURCE, ONE)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "FEWEST_TOKENS_ANNOUNCED", 100)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    ci.patch_sweep(llama, BASE, SOURCE, ONE)
    said = capsys.readouterr().err
    assert said.startswith("Patching 80 cells: up to about") and " a second, " in said
