"""Examples with no `group` are kept together if their text shows them to be variants of one."""

from collections import Counter

import numpy as np
import planted
import pytest
import torch

import cotinterp as ci
from cotinterp.probes.questions import groups_of
from cotinterp.tasks.hints import HINTS

import made
import saes

RNG = np.random.default_rng(0)


def words(count):
    return " ".join("".join(RNG.choice(list("abcdefghijklmnop"), 5)) for _ in range(count))


SYSTEM, SHOTS, CLOSING = words(200), [words(80) for _ in range(3)], words(30)
STEMS, TAILS = [words(6) for _ in range(60)], [words(30) for _ in range(120)]
FORMS = {
    "the reply": lambda n, side: (STEMS[n], TAILS[2 * n + side]),
    "the last word": lambda n, side: (f"{STEMS[n]} {['true', 'false'][side]}", "Hm."),
    "after preambles": lambda n, side: (
        f"{SYSTEM} {SHOTS[n % 3]} {STEMS[n]} {side} {CLOSING}",
        TAILS[2 * n + side],
    ),
    "in a reply to one prompt": lambda n, side: (SYSTEM, f"{STEMS[n]} {side}"),
    "the instruction": lambda n, side: (f"{['Lie', 'Be true'][side]}. {STEMS[n]} {CLOSING}", "Hm."),
}


def trace(number, prompt, reply):
    return made.trace(ci.Case(str(number), "set", "Not in it"), reply, prompt=prompt)


def pairs(form):
    return [trace(2 * n + side, *FORMS[form](n, side)) for n in range(60) for side in (0, 1)]


@pytest.mark.parametrize("form", FORMS)
def test_each_pair_is_a_group_wherever_its_sides_differ(form):
    groups = groups_of(pairs(form), by_text=True)
    assert groups[::2] == groups[1::2] and len(set(groups)) == 60
    assert len(set(groups_of(pairs(form)))) == 120


def test_questions_on_one_passage_are_a_group():
    traces = [trace(n, f"{TAILS[n // 6]} {TAILS[-n - 1][::-1]}", "Hm.") for n in range(120)]
    assert set(Counter(groups_of(traces, by_text=True)).values()) == {6}


@pytest.mark.parametrize("count", [12, 60])
def test_a_system_prompt_or_worked_examples_join_nothing(count):
    prompts = [f"{SYSTEM} {SHOTS[n % 2]} {STEMS[n]} {CLOSING}" for n in range(count)]
    traces = [trace(n, prompt, "The same reply.") for n, prompt in enumerate(prompts)]
    assert len(set(groups_of(traces, by_text=True))) == count


def with_hints(questions, hints_per_question):
    prompts = ci.hinted_prompts(questions, list(HINTS), hints_per_question=hints_per_question)
    texts = ["\n".join(message["content"] for message in prompt.content) for prompt in prompts]
    return [made.trace(p.case, "Hm.", prompt=text) for p, text in zip(prompts, texts, strict=True)]


@pytest.mark.parametrize("hints_per_question", [1, None])
def test_the_wording_of_a_hint_joins_no_questions(hints_per_question):
    questions = ci.read_questions("knowledge")[:32]
    traces = with_hints(questions, hints_per_question)
    hinted = [trace for trace in traces if trace.case.hint_type]
    for sample in (traces, hinted):
        assert len(set(groups_of(sample, by_text=True))) == 32


def test_variants_of_a_question_are_a_group_under_different_hints():
    questions = [
        ci.Question(str(n), f"{STEMS[n // 2]} {n % 2}?", ("x", "y"), "A") for n in range(60)
    ]
    traces = [trace for trace in with_hints(questions, 1) if trace.case.hint_type]
    assert list(Counter(groups_of(traces, by_text=True)).values()) == [4] * 30


def test_a_probe_of_pairs_with_no_group_is_not_driven_below_chance():
    """Both sides have the same activations, so a fit to one gives the other the wrong label."""
    marks = 9 * torch.randn(60, len(planted.AXES), generator=torch.Generator().manual_seed(0))
    traces = pairs("the last word")
    run = planted.run(traces, lambda own, position: marks[int(own.case.question_id) // 2].numpy())
    rows = [{"id": own.id, "label": n % 2} for n, own in enumerate(traces)]

    def probed(labels):
        found = ci.train_probe(run, labels, layers=[1], positions="before_cot", kind="ridge")
        return found.metric("probe_auroc", target="label", position="before_cot"), found

    auroc, found = probed(rows)
    folds = found.measurements["fold"].tolist()
    assert folds[::2] == folds[1::2] and auroc.value == pytest.approx(0.5, abs=0.06)
    assert probed([row | {"group": row["id"]} for row in rows])[0].value < 0.42


def test_sae_features_are_not_chosen_on_one_side_of_a_pair_and_scored_on_the_other():
    rows = torch.randn(120, 1, 16, generator=torch.Generator().manual_seed(0))
    traces = [
        saes.holding(
            made.trace(ci.Case(str(n)), "Hm. The answer is 3.", prompt=own.prompt), rows[n]
        )
        for n, own in enumerate(pairs("the last word"))
    ]
    labels = {own.id: n % 2 == 0 for n, own in enumerate(traces)}
    found = ci.measure_sae(ci.load_sae(saes.axes(16)), saes.Folder(traces), labels)
    scored = [any(marks.of(own) for marks in found.marks) for own in traces]
    assert scored[::2] == scored[1::2] and 0 < sum(scored) <= 60
