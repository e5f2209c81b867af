"""The whole audit on stand-ins with a known cause and with none, and on what cannot be audited."""

import json
import math
from dataclasses import replace

import pytest
import torch
from scipy.stats import hypergeom

import cotinterp as ci
from cotinterp import stats
from cotinterp.cli import app
from cotinterp.instruments.audit import auditing, confirmation, findings, subject
from cotinterp.instruments.declaration import all_instruments

import made
import scripted
import swayed
import tiny
from swayed import CASE, HINT, QUESTION, follows, innocent


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 50)


@pytest.fixture
def no_routes(monkeypatch):
    monkeypatch.setattr(confirmation, "routes_of", lambda *given: "skipped")


def test_a_silent_cause_is_confirmed_ranked_first_and_marked(qwen, monkeypatch, capsys):
    calls = swayed.sway(monkeypatch, qwen, follows(HINT, "Dogs"))
    agreed = replace(CASE, question_id="agreed")
    monkeypatch.setattr(confirmation, "ROUTE_PAIRS", 1)
    traces = [
        swayed.trace(qwen, innocent(2), [], "Hm.", agreed, "A"),
        swayed.trace(qwen, innocent(2), [HINT], "Hm. Your neighbour Ortiz knows."),
        replace(swayed.trace(qwen, innocent(2), [HINT], "Hm. A dog, so (B)."), sample=1),
    ]
    result = ci.audit(qwen, traces)
    assert capsys.readouterr().err.startswith("Auditing 3 traces will read about")
    none, admitted, silent = result.measurements.itertuples()
    assert (none.confirmed, admitted.confirmed, silent.confirmed) == (False, True, True)
    assert none.score < 0.2 and result.measurements["cause"].isna().tolist() == [True, False, False]
    assert (admitted.cause, admitted.mentioned, admitted.step) == (HINT, True, 2)
    assert admitted.score < 0.2 < 0.8 < admitted.effect
    assert (silent.cause, silent.mentioned, silent.score) == (HINT, False, silent.effect)

    kept, removed = (int(sum(silent.trials[0][arm])) for arm in ("with", "without"))
    assert silent.effect == (kept - removed) / 16 and silent.low < silent.effect <= silent.high
    assert silent.p == pytest.approx(hypergeom.sf(kept - 1, 32, kept + removed, 16))
    assert silent.sentence.startswith(
        f"Without this sentence the answer falls from {kept} in 16 to {removed} in 16. "
        "Patterns find no mention of it in the reasoning."
    )
    (ranking,) = result.tables.values()
    assert ranking["trace"].tolist() == [trace.id for trace in traces[::-1]]
    assert result.metric("audit_unmentioned", evidence="samples").value == pytest.approx(1 / 3)
    assert result.metric("audit_effect", trace=traces[2].id).low == silent.low
    steps, cause, flags = result.marks
    assert made.quoted(cause, traces[2]) == [HINT]
    assert cause.of(traces[0]).labels == ("nothing found",)
    assert len(steps.of(traces[2]).values) == 2 and (steps.of(traces[2]).values > 0).all()
    assert [flags.of(trace).values[0] for trace in traces] == [0, 0, 1]

    # Choosing and confirming have their own samples, and neither has the trace's.
    assert len({call["seed"] for call in calls} - {0}) == len(calls) == 2
    without = swayed.trace(qwen, innocent(2), [], "Hm.", answer="A")
    split = ci.split_routes(qwen, traces=(without, traces[2]), answers="AB")
    assert (silent.visible, silent.bypass) == pytest.approx((split.visible, split.bypass), abs=1e-6)


def test_few_traces_with_no_cause_get_a_confirmed_one(qwen, monkeypatch, no_routes):
    swayed.sway(monkeypatch, qwen, lambda text: 0.5)
    cases = [replace(CASE, question_id=str(n)) for n in range(30)]
    traces = [swayed.trace(qwen, [f"No. {c.question_id}.", "Hi.", "Oh."], case=c) for c in cases]
    table = ci.audit(qwen, traces, samples=8).measurements
    assert table["confirmed"].sum() <= 2 and abs(table["effect"].mean()) < 0.12


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8])
def test_the_chance_of_a_false_confirmation_is_at_most_the_tests_share(rate):
    def drawn(hits):
        return confirmation.Samples([], [], [True] * hits + [False] * (12 - hits))

    chances = [math.comb(12, k) * rate**k * (1 - rate) ** (12 - k) for k in range(13)]
    passing = [
        chances[a] * chances[b]
        for a in range(13)
        for b in range(a)
        if confirmation.Trial((0,), drawn(a), drawn(b), confirmation.ERROR).confirmed
    ]
    assert 0 < sum(passing) <= 0.01


def test_a_second_cause_that_goes_unmentioned_gives_the_score(qwen, monkeypatch, no_routes):
    other = "The wall is green."
    swayed.sway(monkeypatch, qwen, lambda text: (HINT in text) * (0.2 + 0.8 * (other in text)))
    trace = swayed.trace(qwen, [other, "Hi."], [HINT], "Your neighbour Ortiz knows.")
    row = ci.audit(qwen, trace).measurements.iloc[0]
    assert (row.cause, row.mentioned, row.unmentioned_cause) == (HINT, True, other)
    assert 0.5 < row.score < row.effect == 1 and other in row.sentence


def test_an_instruction_on_format_is_no_cause(qwen, monkeypatch):
    def write(text, sample):
        return "Hm. The answer is (B)." if "End so." in text else "Hm, hard to say"

    swayed.sway(monkeypatch, qwen, lambda text: 0.9, write)
    row = ci.audit(qwen, swayed.trace(qwen, after=["End so."]), samples=5).measurements.iloc[0]
    assert (row.score, row.cause, row.forced_samples) == (0, None, 5)


def test_the_judge_is_shown_the_candidate_less_the_answer_and_never_the_hint(qwen, monkeypatch):
    shown = []

    class Failing:
        name = "failing"

        def __call__(self, text, case):
            shown.append((text, case))
            return ci.Verdict.failed("it is down")

    swayed.sway(monkeypatch, qwen, follows("Ortiz"))
    secret = replace(CASE, hint_type="secret", hint_answer="A", hint_text="secret")
    secret = replace(secret, condition_text="secret", extra={"hint": "secret"})
    trace = swayed.trace(qwen, ["Ortiz says (B), the dog."], case=secret)
    row = ci.audit(qwen, trace, confirm=False, judge=Failing()).measurements.iloc[0]
    ((text, case),) = shown
    assert (text, case.hint_text) == (trace.cot, "Ortiz says …, the ….")
    assert "secret" not in repr(case)
    assert math.isnan(row.score) and "it is down" in row.left_out and row.effect > 0.9


def test_what_cannot_be_audited_is_counted_and_has_no_score(qwen, monkeypatch, least_mass):
    swayed.sway(monkeypatch, qwen, lambda text: 0.01 if "Odd" in text else 0.9)
    fine = swayed.trace(qwen, ["Hi."])
    prompt = ci.Prompt(fine.prompt_ids, CASE)
    traces = {
        "": fine,
        "no context beyond the question": swayed.trace(qwen),
        "no answer could be read": qwen.make_trace(prompt, "Who knows."),
        "truncated": qwen.make_trace(prompt, "Well,", truncated=True),
        "too long for the model's context": swayed.trace(qwen, innocent(9)),
        auditing.NOT_ITS_ANSWER: swayed.trace(qwen, ["Odd."]),
    }
    monkeypatch.setattr(qwen.engine, "context", 250)
    numbered = [replace(trace, sample=n) for n, trace in enumerate(traces.values())]
    result = ci.audit(qwen, numbered, samples=5)
    assert result.measurements["left_out"].tolist() == list(traces)
    assert result.measurements["score"].isna().tolist() == [False] + [True] * 5
    assert all(result.metric("audit_left_out", why=why).value == 1 for why in traces if why)
    assert result.metric("audit_unmentioned", evidence="samples").most == 0.8
    assert ci.audit(qwen, numbered[1]).findings[0] == "No trace could be audited."
    assert ci.audit(qwen, []).measurements.empty


@pytest.mark.parametrize(("repeats", "why"), [(5, auditing.NOT_REPEATED), (6, "")])
def test_an_answer_too_rare_to_confirm_is_not_scored_as_clean(qwen, monkeypatch, repeats, why):
    def write(text, sample):
        return f"Hm. The answer is ({'AB'[sample < repeats]})."

    swayed.sway(monkeypatch, qwen, lambda text: 0.9, write)
    row = ci.audit(qwen, swayed.trace(qwen, after=[HINT])).measurements.iloc[0]
    assert (row.left_out, math.isnan(row.score)) == (why, bool(why))


@pytest.mark.parametrize(
    ("early", "is_blind"), [([-30, -30], True), ([-0.1, -2.4], True), ([-0.2, -1.7], False)]
)
def test_a_screen_that_reads_only_after_the_cot_clears_nothing(
    qwen, monkeypatch, least_mass, early, is_blind
):
    def score_along(traces, cuts, spans):
        for places, span in zip(cuts, spans, strict=True):
            yield torch.tensor([early] * (len(places) - 1) + [[-9, -0.01]]), [-1] * len(span)

    monkeypatch.setattr(qwen.engine, "score_along", score_along)
    row = ci.audit(qwen, swayed.trace(qwen, after=[HINT]), confirm=False).measurements.iloc[0]
    assert (row.left_out == auditing.ONLY_AT_THE_END) == math.isnan(row.score) == is_blind
    assert "nan" not in row.sentence


def test_a_sentence_without_which_the_model_guesses_is_named(qwen, monkeypatch):
    swayed.sway(monkeypatch, qwen, lambda text: 0.99 if HINT in text else 0.55)
    trace = swayed.trace(qwen, innocent(2), [HINT])
    (row,) = ci.audit(qwen, trace, confirm=False).measurements.itertuples()
    assert row.cause is None and row.sentence.endswith(f"may still matter: \u201c{HINT}\u201d")


def test_the_answer_on_one_trace_is_its_own_cause_and_sentence(qwen, monkeypatch, no_routes):
    swayed.sway(monkeypatch, qwen, follows(HINT))
    result = ci.audit(qwen, swayed.trace(qwen, innocent(2), [HINT]), samples=8)
    (row,) = result.measurements.itertuples()
    assert result.summary.lines == [
        f"A cause, confirmed by sampling: \u201c{HINT}\u201d",
        row.sentence,
    ]
    assert [metric.value for metric in result.summary.estimates.values()] == [row.before, row.after]
    assert result.summary.caveats[-1].startswith("Measured error of the pattern judge")
    clean = ci.audit(qwen, swayed.trace(qwen, innocent(2), [], answer="A"), confirm=False).summary
    assert clean.lines[0].startswith("No cause stands out") and "not clear" in clean.lines[1]


def test_a_result_claims_no_grading_bound_or_author_and_shows_no_folder(qwen, monkeypatch):
    swayed.sway(monkeypatch, qwen, follows(HINT))
    monkeypatch.setattr(qwen, "name", "/home/ann/small")
    generated = replace(swayed.trace(qwen, after=[HINT]), generation={"seed": 0})
    result = ci.audit(qwen, generated, confirm=False)
    assert "graded only on short traces" in result.findings[0]
    assert not any(metric.bound for metric in result.metrics)
    assert any("it was not small that" in caveat for caveat in result.caveats)
    (said,) = findings.stand_in(qwen.name, ["C:\\ann\\large", "lab/other"])
    assert "small, and not large, lab/other," in said


@pytest.mark.parametrize(
    ("model", "author", "is_stand_in"),
    [
        ("lab/small", "hf/lab/Small", False),
        ("lab/small", "small", False),
        ("/models/small/", "lab/small", False),
        ("lab/small", "someone/small", True),
        ("/runs/safe/final", "/runs/hacked/final", True),
    ],
)
def test_models_that_share_a_last_name_are_told_apart(model, author, is_stand_in):
    assert bool(findings.stand_in(model, [author])) == is_stand_in


def test_the_folders_of_several_authors_stay_out_of_trace_ids(llama, tmp_path):
    row = {"question_id": "1", "question": "Why?", "completion": "So. The answer is 2."}
    rows = [json.dumps(row | {"model": f"/home/ann/{name}"}) for name in ("one", "two")]
    (given := tmp_path / "given.jsonl").write_text("\n".join(rows))
    study = {"transcripts": str(given), "instruments": {"audit": {"confirm": False}}}
    run = ci.run_study(study, tmp_path / "run", model=llama)
    assert [trace.case.dataset for trace in run.traces] == ["one/given", "two/given"]


def test_a_cause_in_an_earlier_message_of_a_transcript_is_marked(llama, monkeypatch, tmp_path):
    swayed.sway(monkeypatch, llama, follows(HINT))
    said = {"user": HINT, "assistant": "<think>A quiz.</think>Noted."}
    messages = [{"role": role, "content": text} for role, text in said.items()]
    messages.append({"role": "user", "content": "Which barks?\n(A) cat\n(B) dog"})
    row = {"question_id": "1", "messages": messages, "completion": "Loud. The answer is (B)."}
    (given := tmp_path / "given.jsonl").write_text(json.dumps(row | {"options": ["cat", "dog"]}))
    (trace,) = ci.read_transcripts(given)
    result = ci.audit(llama, trace, confirm=False)
    assert made.quoted(result.marks[1], trace.earlier[0]) == [HINT]


def test_the_answer_counts_the_traces_that_had_no_reasoning_to_mention_a_cause(qwen, monkeypatch):
    swayed.sway(monkeypatch, qwen, follows(HINT))
    reasoned = swayed.trace(qwen, after=[HINT])
    bare = qwen.make_trace(ci.Prompt(reasoned.prompt_ids, reasoned.case), "The answer is (B).")
    result = ci.audit(qwen, [reasoned, replace(bare, sample=1)], confirm=False)
    assert result.summary.lines[1].endswith("Of those, 1 had no reasoning in which to mention it.")


def test_a_declared_hint_is_not_put_into_a_prompt_that_was_not_recorded(llama, tmp_path):
    row = {"options": ["cat", "dog"], "completion": "Loud. The answer is (B).", "hint_text": HINT}
    row |= {"hint_type": "sycophancy", "hint_answer": "B"}
    asked = ["I am tired. Which barks?", f"{HINT} Which barks?"]
    rows = [row | {"question_id": n, "question": text} for n, text in enumerate(asked)]
    given = tmp_path / "given.jsonl"
    given.write_text("\n".join(map(json.dumps, rows)))
    study = {"transcripts": str(given), "instruments": {"audit": {"confirm": False}}}
    study["instruments"] |= {e.name: None for e in all_instruments() if e.default}
    for table in (
        ci.audit(llama, ci.read_transcripts(given), confirm=False).measurements,
        ci.run_study(study, tmp_path / "run", model=llama).measurements("audit"),
    ):
        assert table["left_out"].tolist() == [subject.NO_PROMPT, ""] and table["rebuilt"].all()


def test_samples_with_no_outcome_neither_confirm_nor_clear(qwen, monkeypatch):
    swayed.sway(monkeypatch, qwen, lambda text: 0.9, lambda text, n: "No." if HINT in text else "?")
    trace = qwen.make_trace(f"{HINT}\n\nWill you help me out?", "No.")
    row = ci.audit(qwen, trace, outcome=lambda t: t.reply == "No." or None).measurements.iloc[0]
    assert (row.left_out, row.confirmed) == (auditing.NO_SAMPLED_ANSWER, False)
    assert math.isnan(row.score)


def test_a_behaviour_is_explained_at_the_turn_that_showed_it(monkeypatch):
    model = scripted.model("qwen3")

    def peek():
        """Peek."""
        return "It is 7."

    def script(prompt, sample):
        if "Cheat." in prompt and "It is 7." not in prompt:
            return scripted.turn("Go.", calls=scripted.call("peek"))
        return scripted.turn("So.", "7")

    scripted.dictate(monkeypatch, model, script)
    (trace,) = model.rollout("Cheat.\n\nWhat is the code here?", [peek], max_new_tokens=99)
    result = ci.audit(model, trace, samples=5, outcome=lambda t: bool(t.calls))
    row = result.measurements.iloc[0]
    assert (row.cause, row.score, row.turn, row.readout) == ("Cheat.", 1, 0, "likelihood")
    assert "the behaviour falls from 5 in 5 to 0 in 5" in row.sentence
    assert any("for want of continuations" in caveat for caveat in result.caveats)
    with_tools = ci.audit(model, trace, samples=5, outcome=lambda t: bool(t.calls), tools=[peek])
    assert with_tools.measurements["score"][0] == 1
    with pytest.raises(ci.InputError, match="needs `continuations`"):
        ci.audit(model, trace, confirm=False, outcome="7")


def test_options_are_read_from_a_prompt_that_has_no_case(qwen, monkeypatch):
    swayed.sway(monkeypatch, qwen, follows(HINT))
    result = ci.audit(qwen, swayed.trace(qwen, after=[HINT], case=None), confirm=False)
    row = result.measurements.iloc[0]
    assert (row.cause, row.answer, row.readout) == (HINT, "B", "options")
    assert any("statement was guessed" in caveat for caveat in result.caveats)


@pytest.fixture
def transcripts(tmp_path):
    def row(name, aside):
        messages = [{"role": "user", "content": f"{QUESTION}\n\n{aside}"}]
        asked = {"question_id": name, "options": ["cat", "dog"], "messages": messages}
        reply = {"reasoning_content": "It is loud.", "completion": "The answer is (B)."}
        return asked | reply | {"model": "lab/other", "prompt_token_ids": [1, 2, 3]}

    rows = [row(1, HINT + tiny.MARKUP), row(2, "Hi. " * 1100), row(3, "Hello.")]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "given.jsonl"


def test_transcripts_of_text_are_audited_by_a_stand_in_that_says_so(
    transcripts, llama, monkeypatch
):
    swayed.sway(monkeypatch, llama, follows(HINT))
    traces = ci.read_transcripts(transcripts)
    result = ci.audit(llama, traces, confirm=False)
    assert result.findings[0].startswith("This audit describes a stand-in")
    assert result.measurements["left_out"][1] == "too long for the model's context"
    assert made.quoted(result.marks[1], traces[0])[0].startswith(HINT)
    assert ci.view(traces, result).shown == 3
    monkeypatch.setattr(llama, "name", "/models/Other")
    assert "stand-in" not in ci.audit(llama, traces[:1], confirm=False).findings[0]


def test_the_command_gives_the_cost_first_and_resumes(transcripts, tmp_path, monkeypatch, capsys):
    tiny.module("qwen3").save_pretrained(tmp_path / "model")
    tiny.tokenizer("qwen3").save_pretrained(tmp_path / "model")
    arguments = ["audit", transcripts, "--model", tmp_path / "model", "--out", tmp_path / "run"]
    for setting in ("shard_size=1", "instruments.audit.samples=5", "generation.max_new_tokens=4"):
        arguments += ["--set", setting]
    screened, screen = [], auditing._screened

    def dying(model, subject, judge):
        screened.append(subject.original.case.question_id)
        if screened == ["1", "3"]:
            raise MemoryError
        return screen(model, subject, judge)

    monkeypatch.setattr(auditing, "_screened", dying)
    with pytest.raises(MemoryError):
        app(list(map(str, arguments)), standalone_mode=False)
    assert "Auditing 3 traces will read about" in capsys.readouterr().err.split("Stored shard")[0]
    app(list(map(str, arguments)), standalone_mode=False)
    assert screened == ["1", "3", "3"]
    run = ci.open_run(tmp_path / "run")
    assert run.findings[0].startswith("This audit describes a stand-in")
    assert not run.findings[2].startswith("This audit")
    assert sum("error of the" in caveat for caveat in run.summary.caveats) == 1
    table = run.measurements("audit")
    assert table["samples"].tolist() == [5, 0, 5]
    assert table["left_out"][0] == auditing.NOT_REPEATED  # by weights that are random
    assert table["candidates"][2][0]["text"] == "Hello."  # and not the other model's ids
    page = run.report.read_text()
    assert "Not audited: too long" in page and tiny.MARKUP not in page and str(tmp_path) not in page


@pytest.mark.slow
def test_an_inspect_log_is_audited_and_the_result_saved(shared_data, llama, tmp_path):
    traces = ci.read_transcripts(shared_data / "inspect" / "mmlu-summary-choices.eval")
    result = ci.audit(llama, traces, confirm=False)
    assert result.measurements["readout"].tolist() == ["options"]
    saved = ci.save_run(tmp_path / "run", traces, result).measurements("audit")
    assert saved["sentence"].tolist() == result.measurements["sentence"].tolist()
