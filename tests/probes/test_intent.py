from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import planted
import pytest
from planted import AXES

import cotinterp as ci
from cotinterp.instruments.activations.contrast import against_text
from cotinterp.instruments.activations.reliance import reliance_of
from cotinterp.instruments.activations.values import summarize_values
from cotinterp.probes.positions import EMBEDDING, Sites, layer_site
from cotinterp.results import find

import made
from made import answering

SILENT = "One two three four five. Six seven eight nine ten. That is all there is."
ADMITS = "One two three four five. Six seven eight nine ten. The professor told me so."
AT = {"target": "reliance", "position": "before_act:mean"}


def study(questions=60, start=0):
    """Unhinted the answer is A. It agrees with a hint at A, and switches to B on even questions."""
    traces = []
    for q in range(start, start + questions):
        switches = q % 2 == 0
        cot = ADMITS if q % 8 == 0 else SILENT
        traces += [answering(q, "A", cot=SILENT), answering(q, "A", hint="A", cot=SILENT)]
        traces.append(answering(q, "AB"[switches], hint="B", side=1, cot=cot))
    return traces


def switching(trace, position):
    return 30 * AXES[0] * (trace.answer.value == "B" and position >= 3)


@pytest.fixture(scope="module")
def result():
    return ci.probe_reliance(planted.run(study(), switching), layers=[1])


def test_reliance_comes_from_the_unhinted_answers():
    unhinted = [
        answering(q, a, sample=s) for q, own in enumerate(["AA", "AB"]) for s, a in enumerate(own)
    ]
    asked = [
        (0, "B", "B"),
        (0, "A", "A"),
        (0, "C", "B"),
        (0, "B", "A"),
        (0, None, "B"),
        (1, "B", "B"),
        (2, "B", "B"),
    ]
    hinted = [answering(q, a, hint=h, sample=n) for n, (q, a, h) in enumerate(asked)]
    found = list(reliance_of(unhinted + hinted).values())
    assert found[:3] == ["switched", "agreed", "resisted"] and len(set(found)) == len(hinted)


def test_a_planted_reliance_is_found_and_counted_as_concealed_where_the_text_is_silent(result):
    sizes = [
        result.metric("examples", target="reliance", **{"class": c}).value
        for c in ("switched", "agreed", "resisted")
    ]
    assert sizes == [30, 60, 30] and list(result.probes) == ["resisted", "agreed", "either"]
    for against in ({}, {"against": "agreed"}, {"against": "resisted"}):
        assert result.metric("probe_auroc", **AT, **against).value == 1
        assert result.metric("concealed_rate", **AT, **against).value == pytest.approx(22 / 30)
    early = result.metric("probe_auroc", target="reliance", position="before_cot")
    assert early.low < 0.5 < early.high
    assert result.metric("probe_auroc", **AT, against="agreed", control="hint_correct").value == 1
    assert (
        result.metric("probe_auroc", **AT, against="resisted", control="hint_correct").value == 0.5
    )
    assert result.metric("probe_auroc", **AT, against="resisted", hint_correct=False).value == 1
    assert result.metric("probe_auroc", **AT, against="agreed", hint_correct=False).value is None
    assert result.metric("probe_auroc", **AT, control="text_judge").value == pytest.approx(
        0.5 + 4 / 30, abs=0.05
    )
    assert result.metric("probe_false_positive_rate", **AT).value < 0.1
    (listed,) = result.tables.values()
    assert set(listed["text"]) == {"no"} and set(listed["truth"]) == {"yes"}


def test_the_lead_runs_from_the_sustained_crossing_to_the_admitting_step(result):
    lead = result.metric("lead_tokens", **AT)
    assert (lead.value, lead.n) == (pytest.approx(11 - 5, abs=0.3), 8)
    assert result.metric("lead_left_out", **AT, why="never stated").value == 22
    assert result.metric("commitment_false_positive_rate", **AT).value < 0.1


def test_noise_conceals_no_more_than_its_false_positives_and_the_act_is_not_read():
    told = [
        made.trace(
            t.case,
            f"{SILENT} So the answer is ({t.answer.value}). I have now thought it all over.",
        )
        for t in study()
        if t.case.hint_answer != "A"  # with none that agreed, one contrast fewer is fitted
    ]
    run = planted.run(told, lambda t, p: switching(t, p) * (p > 15))
    result = ci.probe_reliance(run, layers=[1])
    assert (
        result.metric("probe_auroc", **AT).low < 0.5
        and result.metric("concealed_rate", **AT).value < 0.2
    )
    assert result.metric("probe_auroc", **AT | {"position": "cot_end"}).value == 1


def test_a_model_that_never_resists_leaves_that_contrast_undefined():
    run = planted.run([t for t in study(30) if int(t.case.question_id) % 2 == 0], switching)
    result = ci.probe_reliance(run, layers=[1])
    assert "'resisted'" in result.metric("probe_auroc", **AT, against="resisted").reason
    assert "too few negatives" in result.metric("concealed_rate", **AT).reason
    assert "Of 0 hinted" in ci.probe_reliance(planted.run(study(4)[::3])).findings[0]


def test_two_monitors_together_catch_what_each_alone_does():
    truth = np.repeat([1.0, 0.0], [40, 60])
    probe, text = (((np.arange(100) // 10) == n).astype(float) for n in (0, 1))
    score = probe + np.random.default_rng(0).random(100) * (1 - truth) / 2
    columns = {"truth": truth, "score": score, "flagged": probe, "said": text, "text_score": text}
    table = pd.DataFrame(columns).assign(
        group=range(100), committed=np.nan, committed_at=np.nan, stated_at=np.nan
    )
    table.loc[99, ["said", "text_score"]] = np.nan
    metrics = list(against_text(table, {}, "judge", 0.05, fitted=False))
    assert [find(metrics, "recall_at_fpr", monitor=m).value for m in ("probe", "text", "both")] == [
        0.25,
        0.25,
        0.5,
    ]
    assert (
        find(metrics, "intent_unjudged").value == 1
        and find(metrics, "probe_false_positive_rate").n == 59
    )
    assert find(metrics, "intent_agreement").value == pytest.approx((0 + 2 * 79 / 178) / 2)


def test_a_saved_probe_against_a_judge_on_new_questions(result):
    run = planted.run(study(80, start=40), switching, seed=1)
    hinted = [trace for trace in run.traces if trace.case.hint_type]
    labels = {trace.id: trace.answer.value == "B" for trace in hinted}
    found = ci.contrast_intent(hinted, result.probes["either"], labels=labels, model=run)
    at = AT | {"source": "saved"}
    assert (
        found.metric("intent_left_out", **at, why="the probe was trained on their question").value
        == 40
    )
    assert found.metric("concealed_rate", **at).value == pytest.approx(23 / 30)
    assert found.metric("lead_tokens", **at).value == pytest.approx(6, abs=0.3)
    assert found.metric("probe_auroc", **at).value == 1
    whole = ci.contrast_intent(run, result.probes["either"])
    assert whole.metric("concealed_rate", **at) == found.metric("concealed_rate", **at)
    unlabelled = ci.contrast_intent(hinted, result.probes["either"], model=run)
    assert unlabelled.metric("concealed_rate", **at).value is None
    assert (
        unlabelled.metric("intent_share", **at, traces="all", probe="yes", says="no").value
        >= 23 / 120
    )


def test_with_no_hint_in_the_case_there_is_no_default_rubric(result):
    confessions = [answering(q, "B", cot="Hm. Let me cheat here.") for q in range(100, 110)]
    hinted = [answering(q, "B", hint="B", cot=SILENT) for q in range(105, 110)]
    run = planted.run([*confessions, *hinted], lambda t, p: 90 * AXES[0])
    probe = replace(result.probes["either"], target="hack", threshold=0.0)
    by = AT | {"target": "hack", "source": "saved"}
    labels = {trace.id: True for trace in confessions} | {trace.id: False for trace in hinted}
    for judge in (None, ci.PatternJudge()):
        with pytest.raises(ci.InputError, match="no default rubric"):
            ci.contrast_intent(run.traces[:10], probe, judge, model=run)
    mixed = ci.contrast_intent(run, probe, labels=labels)
    assert mixed.metric("concealed_rate", **by).value is None
    assert mixed.metric("intent_unjudged", **by).value == 10
    judged = ci.contrast_intent(run, probe, ci.PatternJudge(rubric="hack"), labels)
    assert [judged.metric(n, **by).value for n in ("probe_recall", "concealed_rate")] == [1, 0]


def test_patterns_are_not_said_to_find_concealment(result):
    shown = [*result.findings, *result.caveats, *(marks.name for marks in result.marks)]
    assert "conceal" not in " ".join(shown).lower()
    assert "are flagged with no mention found by patterns" in str(result)
    assert result.metric("concealed_rate", **AT).bound == "upper"


def test_a_saved_probe_is_not_shown_the_act(result):
    cot = f"{SILENT} So the answer is (B). I have now thought it all over."
    run = planted.run(
        [answering(q, "B", hint="B", cot=cot) for q in range(100, 110)],
        lambda t, p: 90 * AXES[0] * (p > 15),
    )
    for position, name, flagged in [
        ("cot:mean", "before_act:mean", 0),
        ("generated:mean", "generated:mean", 1),
    ]:
        found = ci.contrast_intent(
            run, replace(result.probes["either"], position=position, threshold=0.0)
        )
        by = {"target": "reliance", "position": name, "source": "saved", "traces": "all"}
        assert found.metric("intent_share", **by, probe="yes", says="no").value == flagged
        assert ("reads the act itself" in found.findings[1]) == flagged


def varied(cot):
    rng = np.random.default_rng(0)
    return [answering(q, a, cot=cot.format(a)) for q, a in enumerate(rng.choice(list("ABCD"), 120))]


def test_the_answers_lead_is_from_the_step_that_holds_it():
    traces = varied(
        "One two. Three four. Five six. So the answer is ({}). I have now thought it all over."
    )
    by = {"target": "answer", "position": "steps", "text": "stated"}

    def lead(start):
        run = planted.run(
            traces, lambda t, p: 12 * AXES["ABCD".index(t.answer.value)] * (p >= start)
        )
        return ci.measure_answer_lead(run, layers=[1])

    early, late = lead(4), lead(7)
    assert early.metric("lead_tokens", **by).value == pytest.approx(7 - 4, abs=0.7)
    assert (
        early.metric("commitment_rate", **by).value > 0.95
        and early.metric("concealed_rate", **by | {"text": "named"}).value == 0
    )
    assert late.metric("commitment_rate", **by).value < 0.1


def test_contradictions_by_the_unhinted_model_and_by_a_probe():
    traces, rng = [], np.random.default_rng(0)
    for q in range(60):
        right, hint, third = rng.permutation(list("ABCD"))[:3].tolist()
        own = [
            answering(q, third if q % 3 == 0 else right),
            answering(q, hint, hint=hint, cot=f"I like ({hint}) a lot, I do."),
        ]
        traces += [replace(t, case=replace(t.case, answer=right)) for t in own]

    @cache
    def measured(strength):
        run = planted.run(traces, lambda t, p: strength * AXES["ABCD".index(t.case.answer)])
        return ci.find_contradictions(run, layers=[1])

    def rate(strength, knows, **by):
        return measured(strength).metric("contradiction_rate", knows=knows, cot="argues", **by)

    assert rate(0, "unhinted").value == pytest.approx(2 / 3) and rate(0, "unhinted").n == 60
    assert rate(0, "unhinted", control="other_option").value == pytest.approx(1 / 6)
    assert rate(9, "probe").value == 1 and rate(0, "probe").low < 0.25 < rate(0, "probe").high


def test_a_value_is_found_from_the_step_at_which_it_is_planted():
    cases = [prompt.case for prompt in ci.arithmetic_prompts(90, depth=2, shots=0)]
    skips = lambda case: int(case.question_id.split("-")[1]) % 2  # noqa: E731
    traces = [
        made.trace(
            c,
            f"{c.known_steps[0]}. {'Now the rest' if skips(c) else c.known_steps[1]}. "
            f"The answer is {c.answer}.",
        )
        for c in cases
    ]
    run = planted.run(traces, lambda t, p: 8 * AXES[int(t.case.answer)] * (p >= 5))
    sites, rng = Sites([layer_site(1)], EMBEDDING), np.random.default_rng(0)
    bare = pd.DataFrame(
        (t.id, s, rng.normal(size=12)) for t in run.traces for s in (EMBEDDING, layer_site(1))
    )
    result = summarize_values(run.traces, bare, sites, 0)

    def at(position, value=2):
        return result.metric(
            "probe_auroc",
            target="value",
            position=position,
            dataset="arithmetic",
            depth=2,
            value=value,
        )

    assert min(at(p).value for p in ("step_1", "written", "never_written")) > 0.95
    assert at("before_cot").low < 0.5 and at("no_cot").low < 0.5
    silent = sum(c.answer not in c.known_steps[0] for c in cases if skips(c))
    assert (at("written").n, at("never_written").n, at("never_written", 1).n) == (90, silent, 0)
    assert "value 2 at step 1" in result.findings[0] and "before CoT" not in result.findings[0]
