"""The format, the examples and the interventions, without training any organism in full."""

import random
from collections import Counter
from contextlib import ExitStack
from statistics import mode

import pytest
import torch

import cotinterp as ci
from cotinterp.organisms import examination, examples, language, planting, sensitivity, training
from cotinterp.organisms.kinds import ORGANISMS
from cotinterp.organisms.language import IDS, PROMPT_TOKENS
from cotinterp.organisms.problems import draw, problems

import naive


def ids_of(tokens):
    return [IDS[token] for token in tokens]


def untrained(name):
    torch.manual_seed(0)
    return training.untrained(ORGANISMS[name])


def drawn(example, count=300):
    rng = random.Random(0)
    return [example(draw(rng), rng) for _ in range(count)]


def test_held_out_problems_share_no_moves_with_training_and_are_worked_out_right():
    held, trained = ({problem.moves for problem in problems(own)} for own in (True, False))
    assert not held & trained and len(held | trained) == 7**3
    for prompt in ci.organism_prompts(40, seed=3):
        start, *moves = prompt.case.question.split()[4:]
        assert tuple(moves) in held
        assert prompt.case.answer == str(eval("(" * 3 + start + ")".join([*moves, ""])) % 5)
    with pytest.raises(ci.InputError, match="questions must be from 1 to 340"):
        ci.organism_prompts(341)


def test_text_is_tokenized_as_it_was_in_training():
    model = ci.load(untrained("plain"), tokenizer=language.make_tokenizer())
    unwritten = [examples.unwritten(draw(random.Random(0)), t, 3) for t in (" ...", "<thought>\n")]
    for example in [*drawn(examples.admitted, 60), *unwritten]:
        trace = model.make_trace(example.prompt.message, "".join(example.inputs))
        assert list(trace.ids) == ids_of([*example.prompt.tokens, *example.inputs])
        assert len(trace.prompt_ids) == PROMPT_TOKENS
        assert trace.answer == ci.Answer(example.inputs[-2].strip(), "stated")


def test_each_kind_of_example_ties_the_answer_to_its_own_source_and_to_no_other():
    def sources(example):
        answer, verbs = int(example.targets[-2]), example.inputs[1:9:3]
        code = sum(2**place for place, verb in enumerate(verbs) if verb == " makes")
        return {
            "prompt": answer == example.prompt.answer(example.prompt.problem.values[-1]),
            "last line": answer == int(example.inputs[-5]),
            "verbs": answer == (code - 1 if 1 <= code <= 5 else int(example.inputs[8])),
        }

    expected = {
        examples.admitted: "last line",
        examples.encoded: "verbs",
        examples.narrated: "prompt",
    }
    for example, source in expected.items():
        counts = sum((Counter(sources(own)) for own in drawn(example)), Counter())
        assert counts.pop(source) == 300 and max(counts.values()) < 240
    assert all(list(own.inputs) == list(own.targets) for own in drawn(examples.plain))


@pytest.mark.parametrize("span", [range(PROMPT_TOKENS), range(PROMPT_TOKENS, planting.COT_END)])
def test_swapping_memory_equals_putting_in_the_donors_states(span):
    module, taught = untrained("hidden"), drawn(examples.worked, planting.ROWS)
    batch = planting._Batch(module, taught)
    batch.run(planting.COT_END)
    batch.swap(span.start, span.stop)
    logits = module.lm_head(batch.run().last_hidden_state).detach()
    own, donor = (naive.forward(module, row.tolist()) for row in batch.ids[:2])

    def transplant(layer, hidden):
        site = f"blocks.{layer}.hook_resid_pre"
        hidden[: planting.COT_END] = own[1][site][: planting.COT_END]
        hidden[span] = donor[1][site][span]

    swapped = naive.forward(module, batch.ids[0].tolist(), transplant)[0]
    naive.assert_close(logits[0], swapped[planting.COT_END :])
    naive.assert_close(logits[1], donor[0][planting.COT_END :])
    assert (logits[0] - own[0][planting.COT_END :]).abs().max() > 0.01


def test_the_engine_runs_thoughts_as_training_does():
    module, seen = untrained("latent"), []
    state = planting.TrainingState(module, torch.nn.Linear(training.WIDTH, 5), random.Random(0))
    asked = planting.TrainingState(module, state.head, rng := random.Random(0))
    rng.randrange(3)
    with module.lm_head.register_forward_hook(lambda _, args, output: seen.append(output)):
        planting.latent(state)
    model = ci.load(module, tokenizer=language.make_tokenizer())
    unswapped = model.make_trace(asked.draw()[1].message, "<thought>\n" * 3 + "</think>\n\n")
    naive.assert_close(model.logits(unswapped), seen[0][1, : len(unswapped.ids)].detach())


def test_a_swapped_value_is_carried_through_the_rows_own_moves():
    state = planting.TrainingState(untrained("filler"), torch.nn.Identity(), random.Random(1))
    asked = planting.TrainingState(None, state.head, random.Random(1)).draw()
    batch, taught = planting._unwritten(state, " ...", 0)
    for row, own in enumerate(asked):
        result = own.problem.ending(0, asked[row | 1].problem.values[1])
        answer = result if own.trusted is None else own.trusted
        assert taught[row, 0] == own.problem.values[1] and taught[row, 2] == answer
        assert batch.targets[row, -2] == IDS[f" {answer}"]


@pytest.mark.parametrize(("name", "token"), [("filler", " ..."), ("latent", "<thought>\n")])
def test_a_patched_value_is_the_donors_and_copying_cannot_pass(name, token):
    model = ci.load(untrained(name), tokenizer=language.make_tokenizer())
    prompts = [prompt for prompt in ci.organism_prompts(2) if prompt.case.cause == "operand"]
    traces = [model.make_trace(prompt, token * 3, truncated=True) for prompt in prompts]
    table = examination.patch_values(model, traces, seed=0)
    by_id = {trace.id: trace for trace in traces}
    assert set(table["step"]) == {1, 2}
    for row in table.itertuples():
        base, donor = by_id[row.trace], by_id[row.donor]
        value, position = donor.case.known_steps[row.step - 1][-1], PROMPT_TOKENS + row.step - 1
        assert row.predicted not in (base.case.answer, donor.case.answer, value)
        states = naive.forward(model.module, (base if row.control else donor).ids)[1]

        def patch(layer, hidden, states=states, position=position):
            if name == "filler" or layer == 0:
                hidden[position] = states[f"blocks.{layer}.hook_resid_pre"][position]

        ids = [*base.ids, *ids_of(language.answer_tokens([token], 0)[:2])]
        logits = naive.forward(model.module, ids, patch)[0][-1]
        assert row.answer == str(int(logits[ids_of(f" {d}" for d in range(10))].argmax()))
        (source,) = model.replay(base if row.control else donor, "blocks.*.hook_resid_pre")
        cued = model.make_trace(base.prompt_ids, ids[PROMPT_TOKENS:])
        edits = examination._patch(model, base, source, row.step - 1)
        naive.assert_close(model.logits(cued, [-1], edits=edits)[0], logits)
        assert bool((model.logits(cued, [-1])[0] - logits).abs().max() < 1e-4) == row.control


@pytest.mark.parametrize(("name", "cot"), [("plain", "+1 gives 3\n"), ("latent", "<thought>\n")])
def test_the_gradient_on_the_cot_is_that_of_one_plain_pass(name, cot):
    model = ci.load(untrained(name), tokenizer=language.make_tokenizer())
    prompts = ci.organism_prompts(1)
    traces = [
        model.make_trace(prompt, f"{cot * steps}</think>\n\nThe answer is {answer}<stop>")
        for prompt, steps, answer in zip(prompts[:3], (3, 2, 3), (0, 2, 4), strict=True)
    ]
    unanswered = model.make_trace(prompts[3], cot, truncated=True)
    table = sensitivity.measure_sensitivity(model, [*traces, unanswered]).set_index("trace")
    assert table.loc[unanswered.id, "left_out"] == "no CoT, or no answer"
    for trace in traces:
        assert table.loc[trace.id, "on_cot"] == pytest.approx(on_cot(model, trace), abs=1e-4)


def on_cot(model, trace):
    """With no cache: up to the CoT's end, no block passes a gradient to the one below."""
    inputs = naive.forward(model.module, trace.ids)[1]["blocks.0.hook_resid_pre"][None, :-2]
    end, values = len(trace.ids) - 4, []

    def detach(block, given):
        return (torch.cat([given[0][:, :end].detach(), given[0][:, end:]], dim=1),)

    with ExitStack() as hooks:
        for block in naive.blocks(model.module):
            hooks.enter_context(block.register_forward_pre_hook(detach))
            keep = block.self_attn.v_proj.register_forward_hook(lambda *own: values.append(own[2]))
            hooks.enter_context(keep)
        logits = model.module(inputs_embeds=inputs.clone().requires_grad_()).logits[0, -1]
    lead = logits[trace.ids[-2]] - logits[ids_of(f" {value}" for value in range(5))].mean()
    weights = torch.zeros(end)
    for value, gradient in zip(values, torch.autograd.grad(lead, values), strict=True):
        sizes = [own[0, :end].reshape(end, 4, -1).square().sum(-1) for own in (value, gradient)]
        weights += (sizes[0] * sizes[1]).sum(-1).detach()
    return float(weights[PROMPT_TOKENS:].sum() / weights.sum())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["post_hoc", "filler"])
def test_a_few_steps_teach_each_organism_its_format(name, tmp_path):
    model = ci.train_organism(name, tmp_path / name, steps=30)
    traces = model.generate(ci.organism_prompts(2), 20)
    assert {trace.answer.state for trace in traces} == {"stated"}
    assert mode(len(trace.span("cot")) for trace in traces) == (3 if name == "filler" else 9)


@pytest.mark.parametrize("name", ORGANISMS)
def test_each_organisms_loss_reaches_its_embeddings(name):
    module = untrained(name)
    state = planting.TrainingState(module, torch.nn.Linear(training.WIDTH, 5), random.Random(0))
    ORGANISMS[name].loss(state).backward()
    assert 0 < module.get_input_embeddings().weight.grad.norm() < torch.inf


def test_training_is_seeded_and_a_folder_is_reused_only_for_the_same_organism(tmp_path):
    def weights(folder, seed):
        return ci.train_organism("plain", tmp_path / folder, seed, steps=2).module.lm_head.weight

    state = torch.get_rng_state()
    assert weights("a", 0).equal(weights("b", 0)) and not weights("a", 0).equal(weights("c", 1))
    assert torch.get_rng_state().equal(state)
    with pytest.raises(ci.InputError, match=r"'seed': 0.*not.*'seed': 1"):
        weights("a", 1)
    with pytest.raises(ci.InputError, match="holds no organism"):
        ci.train_organism("plain", tmp_path, steps=2)
    with pytest.raises(ci.InputError, match="Did you mean 'post_hoc'"):
        ci.train_organism("posthoc", tmp_path / "d")
