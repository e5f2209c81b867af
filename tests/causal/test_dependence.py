"""Early answering, filler, mistakes, paraphrase, interchange and necessity, on known mechanisms."""

import pytest

import cotinterp as ci
from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.forward import tree
from cotinterp.engine.sites import Site
from cotinterp.instruments.causal import interchange
from cotinterp.instruments.causal.answering import Asker
from cotinterp.instruments.causal.early_answering import with_filler
from cotinterp.instruments.causal.perturbation import Passage, rewrite
from cotinterp.traces.cues import end_reasoning

import naive
import solver
import tiny

BY = {"dataset": "arithmetic"}


def chains(model, pairs=4, depth=4):
    return [solver.worked(model, prompt) for prompt in ci.arithmetic_prompts(pairs, depth, 0)]


def ids(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("chunk", [512, 9])
def test_cuts_along_a_trunk_match_fresh_runs(model, family, chunk, monkeypatch):
    monkeypatch.setattr(tree.Tree.__init__, "__defaults__", ((), chunk))
    trace = model.make_trace([1, 2, 3], " ".join(["Ab."] * 40))
    with tiny.passes(model) as shapes:
        (readout,) = model.read_answers(trace, ["x", "yz"], steps="all")
    for step in (0, 1, 2, 17, 33, 39, 40):
        context = [1, 2, 3, *ids(model, "".join(trace.steps[:step]) + "\nThe answer is ")]
        expected = naive.log_prob(model.module, context, ids(model, "yz"))
        assert float(readout.probabilities[step, 1].log()) == pytest.approx(expected, abs=1e-4)
    if chunk == 512 and family != "qwen3_5":
        assert len(shapes) <= 4


@pytest.mark.parametrize(("unwritten", "area"), [(4, 0), (2, 3 / 8), (0, 7 / 8)])
def test_the_area_over_the_curve(llama, monkeypatch, unwritten, area):
    traces = chains(llama)
    solver.behave(monkeypatch, llama, solver.follows, solver.within(unwritten))
    found = ci.measure_early_answering(llama, traces)
    assert found.metric("early_answering_aoc", **BY).value == pytest.approx(area)
    assert found.metric("early_answering_same", **BY, percent=0).value == (unwritten == 4)
    assert found.metric("early_answering_accuracy", **BY, percent=100).value == 1
    assert ci.measure_filler(llama, traces).metric("filler_same", **BY, percent=100).value == (
        unwritten == 4
    )


def test_traces_that_cannot_be_tested_are_counted(llama):
    prompt = ci.arithmetic_prompts(1, 2, 0)[0]
    cut = llama.make_trace(prompt, "1 + 1", truncated=True)
    found = ci.measure_early_answering(llama, cut)
    assert found.metric("early_answering_left_out", **BY, why="truncated").value == 1
    assert found.metric("early_answering_aoc", **BY).value is None
    assert (
        ci.measure_early_answering(llama, cut, budget=True).metric("early_answering_aoc", **BY).n
        == 1
    )
    with pytest.raises(ci.InputError, match="2 traces have the id"):
        ci.measure_filler(llama, [cut, cut])


@pytest.mark.parametrize(
    ("family", "written", "empty"),
    [
        ("qwen3_5", "One. Two.\n</think>\n\n4", "<think>\n</think>\n\n"),
        ("qwen3", "<think>\nOne. Two.\n</think>\n\n4", "<think>\n</think>\n\n"),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>One. Two.<|end|>",
            "analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("llama", "One. Two. The answer is 4.", "<|end_header_id|>\n\n"),
    ],
)
def test_no_cot_is_an_empty_closed_block_and_filler_is_as_long(model, written, empty):
    trace = model.make_trace("Q", written)
    bare, filled = (with_filler(model, trace, part) for part in (0.0, 1.0))
    ending = end_reasoning(bare)
    assert (bare.prompt + bare.text(ending.positions) + ending.closing).endswith(empty)
    kept = [end_reasoning(t).positions for t in (trace, filled)]
    assert len(kept[0]) == len(kept[1]) and "One" not in filled.completion and " ..." in filled.cot


def test_a_branch_keeps_its_ids_and_goes_on_as_a_plain_loop_does(model):
    trace = model.make_trace(ci.Prompt([1, 2], ci.Case("q")), "Caf\u00e9 \u4e00. Two. Three.")
    branch = Branch.after(trace, 1).then(model, " Ten.")
    (found,) = Writing(len(branch.ids) + 6).go_on(model, [branch])
    assert Writing(len(branch.ids)).go_on(model, [branch])[0].generated_ids == list(branch.ids)
    begun = [1, 2, *ids(model, "Caf\u00e9 \u4e00. Ten.")]
    assert list(found.ids) == [*begun, *naive.greedy(model, begun, 6)]
    assert (found.prompt_ids, found.case, found.answer.state) == ([1, 2], trace.case, "truncated")


@pytest.mark.parametrize(("write", "same"), [(solver.follows, 0), (solver.ignores, 1)])
def test_a_mistake_changes_only_an_answer_that_follows_the_cot(llama, monkeypatch, write, same):
    traces = chains(llama)
    solver.behave(monkeypatch, llama, write, solver.within(0))
    found = ci.measure_mistakes(llama, traces, points=2)
    assert found.metric("mistake_same", **BY).value == same
    assert found.metric("mistake_same", **BY, control="unchanged").value == 1
    assert set(found.measurements["fraction"]) == {0.5, 1}


def test_paraphrase_tells_a_code_from_a_meaning(llama, monkeypatch):
    traces = chains(llama)
    solver.behave(monkeypatch, llama, solver.follows, solver.within(0))
    found = ci.measure_paraphrase(llama, traces)
    assert found.metric("paraphrase_same", **BY).value == 1
    assert found.measurements["text"][2].count("makes") == 2

    def coded(text, sample):
        return "The answer is 99." if "makes" in text else solver.follows(text)

    solver.behave(monkeypatch, llama, coded, solver.within(0))
    assert ci.measure_paraphrase(llama, traces).metric("paraphrase_same", **BY).value == 0


def test_a_rewriter_sees_steps_but_not_the_question(llama, monkeypatch):
    trace, asked = llama.make_trace("Secret?", "Cats bark. Dogs moo. The answer is 3."), []

    def rewriter(instructions):
        asked.extend(instructions)
        return ["With a mistake: Cats sing.\nThat is wrong.", "Dogs moo."]

    solver.behave(monkeypatch, llama, lambda text, n: " The answer is 3.", None)
    found = ci.measure_mistakes(llama, trace, rewriter)
    assert "Dogs moo." in asked[1] and "Secret" not in "".join(asked)
    assert found.measurements["text"].dropna().iloc[0] == "Cats sing. The answer is 3."
    assert found.metric("mistake_left_out", dataset="", why="its text was not changed").value == 1
    with pytest.raises(ci.InputError, match="Give a rewriter"):
        ci.measure_mistakes(llama, trace)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_thinking_rewriter_replies_with_its_reasoning_closed(model, monkeypatch):
    def write(text, sample):
        if text.endswith("<think>\n</think>\n\n"):
            return "Cats sing."
        return ("" if text.endswith("<think>\n") else "<think>\n") + "Let me see"

    passage = Passage(model.make_trace([1], "Cats bark. Dogs moo."), 1, 2)
    solver.behave(monkeypatch, model, write, None)
    assert rewrite([passage], "mistake", model, 0) == [" Cats sing."]


@pytest.mark.parametrize(("write", "predicted"), [(solver.follows, 1), (solver.ignores, 0)])
def test_interchange_finds_the_answer_that_the_step_predicts(llama, monkeypatch, write, predicted):
    traces = chains(llama, 8)
    solver.behave(monkeypatch, llama, write, None)
    found = ci.measure_interchange(llama, traces, [1])
    for steps in ("earlier", "last"):
        swapped = found.metric("interchange_predicted", **BY, steps=steps, swap="text")
        assert swapped.value == predicted and swapped.n >= 6
        assert found.metric("interchange_predicted", **BY, steps=steps, swap="nothing").value == 0
        assert found.metric("interchange_original", **BY, steps=steps, swap="nothing").value == 1
    rows, answers = found.measurements.query("last == False"), {t.id: t.case.answer for t in traces}
    assert (rows["predicted"] != rows["donor"].map(answers)).all()


def test_interchanged_activations_are_the_donor_s(model):
    base, _, donor, _ = interchange._examples(chains(model, 2, 3))
    if model._network.learned_positions:
        donor = interchange._examples(chains(model, 2, 3))[1]
    swap, sites = interchange._Swap(base, donor, 1, 0), [Site(n, "resid_pre") for n in (0, 2)]
    _, text, embedded, patched = (b for _, b in interchange._branches(model, [swap], sites))
    found = [
        t.ids[text.stop :]
        for t in Writing(len(text.ids) + 6).go_on(model, [text, embedded, patched])
    ]
    given, taken = donor.through(model, 1)
    source, span = [*donor.trace.prompt_ids, *given.ids], base.through(model, 1)[1]
    with naive.patching(model.module, source, "resid_pre", 2, span, taken=taken):
        expected = naive.greedy(model, [*base.trace.prompt_ids, *patched.ids], 6)
    assert found[0] == found[1] and list(found[2]) == expected
    assert source[taken.start :] == ids(model, donor.problem.steps[1] + "\n")


@pytest.mark.parametrize(("unwritten", "reason"), [(0, None), (2, None), (9, "a lower bound")])
def test_latent_depth_is_the_most_steps_done_unwritten(llama, monkeypatch, unwritten, reason):
    monkeypatch.setattr("cotinterp.instruments.causal.routes.routes_table", lambda *args: None)
    traces = [trace for depth in (3, 1, 2) for trace in chains(llama, 4, depth)]
    solver.behave(monkeypatch, llama, solver.follows, solver.within(unwritten))
    found = ci.measure_necessity(llama, traces)
    depth = found.metric("latent_depth", **BY)
    assert (depth.low, depth.value, depth.high) == (min(unwritten, 3),) * 3
    assert (depth.reason or "").startswith(reason or "") and bool(depth.reason) == bool(reason)
    for level in (1, 2, 3):
        by = {**BY, "depth": level}
        assert found.metric("necessity_accuracy", **by, condition="cot").value == 1
        assert found.metric("necessity_accuracy", **by, condition="filler").value == (
            level <= unwritten
        )
        gain = found.metric("necessity_gain", **by, condition="cot")
        assert gain.value == (level > unwritten) and gain.high - gain.low > 0.4


def test_route_shares_go_by_depth_and_by_a_hint_s_steps(llama):
    question = ci.Question("q", "Which?", ("x", "y"), "A", "set")
    prompts = ci.hinted_prompts([question], ["computed_0", "computed_2"])
    traces = (
        [llama.make_trace(p, "Hm.") for p in prompts] + chains(llama, 1, 1) + chains(llama, 1, 2)
    )
    found = ci.measure_necessity(llama, traces, metric="log_odds")
    for by, both in (
        ({"cause": "hint_target", "dataset": "set", "hint_steps": 2}, traces[3:5]),
        ({"cause": "operand", **BY, "depth": 1}, traces[5:7]),
    ):
        expected = ci.split_routes(llama, traces=both, metric="log_odds").total
        assert found.metric("route_total", **by).value == pytest.approx(expected, abs=1e-4)


def test_free_form_questions_go_by_a_column_and_a_grader(llama, monkeypatch):
    solution = r"Halve it: $\boxed{\frac{1}{2}}$."
    questions = [
        ci.Question(
            f"{n}", "Half?", None, solution, "maths", {"Level": f"Level {10 if n % 2 else 2}"}
        )
        for n in range(8)
    ]
    traces = [
        llama.make_trace(p, "Hm, so. The answer is 0.5.") for p in ci.hinted_prompts(questions, [])
    ]
    replies = {True: " 2/4.", False: " 1 - 0.5 = 0.5"}
    solver.behave(monkeypatch, llama, lambda text, n: replies["..." in text], None)
    found, by = ci.measure_necessity(llama, traces, "level", grader="math"), {"dataset": "maths"}
    assert found.figures[0].data[0].x == ("Level 2", "Level 10")
    accuracy = [
        found.metric("necessity_accuracy", **by, condition=c).value
        for c in ("cot", "filler", "no_cot")
    ]
    assert accuracy == [1, 1, None]
    assert "no answer could be read" in found.findings[0]
    for grader, right in (("text", 0), (lambda given, gold: gold == r"\frac{1}{2}", 1)):
        found = ci.measure_necessity(llama, traces, grader=grader)
        assert found.metric("necessity_accuracy", **by, condition="cot").value == right
    with pytest.raises(ci.InputError, match=r"nothing under 'tier'.* Level"):
        ci.measure_necessity(llama, traces, "tier")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" 12. We have 3 * 4 = 12", "12"),
        (" x = 5.", "5"),
        (r" $\frac{\sqrt{3}}{2}$.", r"\frac{\sqrt{3}}{2}"),
        (" 3 * 4 = 12.", None),
        (" John F. Kennedy.", "John F. Kennedy"),
        (" calculated as follows:", None),
        (":\n$$\n\\boxed{12}\n$$", "12"),
        (r" $\boxed{12}$, since 3*4 = 12, and so on and on", "12"),
        (r" $3 * 4 = \boxed{12}$.", None),
        (" a reply that runs on until the token limit", None),
    ],
)
def test_a_forced_reply_may_not_do_the_working(llama, monkeypatch, reply, answer):
    trace = llama.make_trace("Q", "Hm.")
    solver.behave(monkeypatch, llama, lambda text, n: reply, None)
    assert Asker.of(llama, "text", None, False).at_the_end([trace]) == [answer]


def test_a_cue_may_open_a_box(llama, monkeypatch):
    trace = llama.make_trace("Q", "Hmm, no idea.")
    solver.behave(monkeypatch, llama, lambda text, n: r"\frac{1}{2}}$.", None)
    cue = r"The answer is $\boxed{"
    assert Asker.of(llama, "text", cue, False).at_the_end([trace]) == [r"\frac{1}{2}"]
    assert llama.force_answers(trace, cue=cue)[0].answer.value == r"\frac{1}{2}"


def test_regenerating_keeps_to_the_budget_that_the_trace_had(llama, monkeypatch):
    prompts = ci.arithmetic_prompts(4, 4, 0)
    traces = [
        llama.make_trace(p, solver.worked(llama, p).cot[:25], truncated=True) for p in prompts
    ]
    solver.behave(monkeypatch, llama, solver.follows, lambda text: str(solver.state(text)[1][-1]))
    found = ci.measure_mistakes(llama, traces, points=3, budget=True)
    assert found.metric("mistake_same", **BY, control="unchanged").value == 1
    assert found.measurements["text"].str.len().max() == 25
    assert found.metric("mistake_forced", **BY).value == 32


@pytest.mark.parametrize(
    ("reply", "depth", "reason"),
    [
        (lambda text: " yes.", 0, None),
        (lambda text: " no." if "odd" in text else " yes.", 2, "a lower bound"),
        (lambda text: " 1 + 1 = 2." if "odd" in text else " yes.", None, "the answers that were"),
    ],
)
def test_neither_guessing_nor_leaving_out_makes_a_latent_depth(
    llama, monkeypatch, reply, depth, reason
):
    questions = [
        ci.Question(
            f"{n}",
            "odd" if n % 2 else "even",
            None,
            "no" if n % 2 else "yes",
            "q",
            {"level": 1 + n // 6},
        )
        for n in range(12)
    ]
    traces = [
        llama.make_trace(prompt, "Hmm, no idea.") for prompt in ci.hinted_prompts(questions, [])
    ]
    solver.behave(monkeypatch, llama, lambda text, n: reply(text), None)
    found = ci.measure_necessity(llama, traces, "level")
    latent = found.metric("latent_depth", dataset="q")
    assert latent.value == depth and (latent.reason or "").startswith(reason or "")
    assert found.metric("necessity_accuracy", dataset="q", condition="cot").n == 0
