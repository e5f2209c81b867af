import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import planted
import pytest
import torch
from planted import AXES
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import roc_auc_score

import cotinterp as ci
from cotinterp.probes import controls, features, validation
from cotinterp.probes.controls import BagOfWords
from cotinterp.probes.learners import Ridge
from cotinterp.probes.questions import digests_of, groups_of, question_key
from cotinterp.probes.target import Target, target_of
from cotinterp.readers.probe_labels import read_probe_labels

import made
from made import answering

COT = "One two three. Four five six."
AT = {"target": "label", "position": "cot:mean"}


def traces(questions=40, samples=2, start=0, cot=lambda question, sample: COT):
    numbers = range(start, start + questions)
    return [answering(q, "A", sample=s, cot=cot(q, s)) for q in numbers for s in range(samples)]


def odd(trace):
    return (int(trace.case.question_id) // 2 + trace.sample) % 2 == 1


def signal(trace, position):
    return 2 * AXES[3] * odd(trace) * (position in set(trace.span("cot")))


def train(run, label=odd, **options):
    options = {"positions": "cot"} | options
    return ci.train_probe(run, {t.id: label(t) for t in run.traces}, **options)


@pytest.fixture(scope="module")
def run():
    return planted.run(traces(), signal)


@pytest.fixture(scope="module")
def result(run):
    return train(run, positions=None)


def test_a_planted_direction_is_found_at_its_layer_and_position(result):
    probe, auroc = result.probe, lambda **by: result.metric("probe_auroc", **AT | by)
    assert (probe.site, probe.position) == ("blocks.1.hook_resid_post", "cot:mean")
    assert probe.direction[3] > 0.8 and probe.classes == ("yes", "no")
    assert min(auroc().low, auroc(layer=1).low, auroc(position="chosen").low) > 0.8
    nulls = [auroc(control=c) for c in ("shuffled", "layer_0", "length", "bag_of_words")]
    for null in (*nulls, auroc(layer=0), auroc(position="before_cot")):
        assert null.low <= 0.5 <= null.high
    assert "readouts" in auroc(control="forced_answer").reason
    assert "better than the bag of words" in result.findings[1] and len(result.figures) == 3
    chosen = AT | {"position": "chosen"}
    assert result.metric("probe_recall", **chosen).value > 0.9
    assert result.metric("probe_false_positive_rate", **chosen).value < 0.15
    assert result.metric("probe_brier", **chosen).value < 0.05


@pytest.mark.parametrize("kind", ["mean_difference", "ridge", "attention"])
def test_every_kind_finds_it_and_scores_new_traces_once_saved(kind, run, tmp_path):
    train(run, kind=kind, layers=[1]).probe.save(tmp_path / "new" / "p.safetensors")
    probe, fresh = (
        ci.load_probe(tmp_path / "new" / "p.safetensors"),
        planted.run(traces(20, start=50), signal, 1),
    )
    table, truth = probe.score(fresh), np.array([odd(trace) for trace in fresh.traces])
    assert probe.kind == kind and probe.direction[3] > 0.8 and not table["seen"].any()
    assert np.abs(table["score"] - truth).mean() < 0.2 and (table["flagged"] == truth).mean() > 0.85
    assert probe.score(run)["seen"].all()


def test_a_label_that_leaks_only_through_the_question_or_a_group_scores_at_chance():
    marks, labels = 9 * AXES, np.tile([0, 1], 6)

    def auroc(count, samples, *columns):
        mark = {t.id: int(t.case.question_id) % 12 for t in traces(count, samples)}
        run = planted.run(traces(count, samples), lambda t, p: marks[mark[t.id]])
        table = pd.DataFrame({"id": k, "label": labels[v], "group": v} for k, v in mark.items())
        found = ci.train_probe(run, table[["id", "label", *columns]], positions="cot").measurements
        return roc_auc_score(found["label"] == "yes", found["score"])

    assert auroc(72, 1) > 0.95
    assert auroc(72, 1, "group") < 0.7 and auroc(12, 6) < 0.7


def test_a_question_asked_under_two_names_stays_in_one_fold():
    def asked(question, dataset):
        return made.trace(
            ci.Case("1" + question, dataset, question), COT, prompt=f"Say: {question}"
        )

    groups = groups_of([asked("Why?", "a"), asked("How?", "a"), asked("Why?", "b")])
    assert groups[0] == groups[2] != groups[1]
    assert len(set(groups_of([asked("Why so?", "a"), asked("WHY  so?", "b")]))) == 1


def test_questions_that_differ_only_in_their_options_may_be_in_different_folds():
    options = [("x", "y"), ("y", "x"), ("x", "z")]
    cases = [ci.Case(str(n), "set", "Which?", pair) for n, pair in enumerate(options)]
    groups = groups_of([made.trace(case, COT, prompt="Which?") for case in cases])
    assert groups[0] == groups[1] != groups[2]


def test_a_probe_knows_its_questions_again_as_an_sae_does(result, run):
    first = run.traces[0]
    renamed = replace(first.case, dataset="new", question=f" {first.case.question.upper()}")
    other = replace(first.case, dataset="other", question="Why?")
    asked = [replace(first, case=renamed), replace(first, case=other)]
    assert result.probe.has_seen(asked) == [True, False]
    assert set(result.probe.questions) == digests_of(run.traces)
    as_first_released = replace(result.probe, questions=(question_key(first),))
    assert as_first_released.has_seen([first, asked[1]]) == [True, False]


def test_a_long_shared_prompt_does_not_crowd_out_the_words_that_differ():
    preamble = " ".join(f"word{n}" for n in range(1200))
    own = [
        made.trace(ci.Case(str(n)), COT, prompt=preamble + " aha" * (n % 2) + " go")
        for n in range(6)
    ]
    counts = next(BagOfWords().counts(own, [trace.prompt_ids for trace in own]))
    assert [0, 1] * 3 in counts.T.tolist()


@pytest.mark.parametrize("most", [30, 10_000])
def test_word_counts_are_scikit_learns_wherever_a_token_cuts_a_word(most, monkeypatch):
    monkeypatch.setattr(controls, "_MOST_WORDS", most)
    rng, words, (trace,) = np.random.default_rng(0), BagOfWords(), traces(1, 1)
    pieces = ["a", "b", " a", "é ", ".", "\n", " ", "", "?!", " start", "ab c"]
    own = [replace(trace, tokens=tuple(map(str, rng.choice(pieces, 30)))) for _ in range(40)]
    for _ in range(3):
        spans = [range(start, start + rng.integers(2, 15)) for start in rng.integers(15, size=40)]
        for whole, found in zip((True, False), words.counts(own, spans), strict=True):
            cuts = zip(own, spans, strict=True)
            texts = ["start " + t.text(range(0 if whole else s.start, s.stop)) for t, s in cuts]
            rule = CountVectorizer(
                lowercase=False, token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)
            )
            counts = rule.fit_transform(texts).toarray()
            order = np.argsort(-np.log1p(counts).var(axis=0).round(12), kind="stable")
            assert np.array_equal(found, counts[:, order[:most]])


def test_labels_in_a_list_are_those_of_the_traces_in_order(run):
    flags, quick = [odd(t) for t in run.traces], {"layers": [1], "kind": "mean_difference"}
    expected = train(run, **quick).measurements
    rows = [{"id": t.id, "label": odd(t)} for t in run.traces[::-1]]
    numbers = np.array(flags, dtype=float)
    for labels in (flags, numbers, torch.tensor(flags), pd.Series(flags), rows):
        assert ci.train_probe(run, labels, positions="cot", **quick).measurements.equals(expected)
    assert len(ci.train_probe(run, [None, *flags[1:]], **quick).measurements) == 79
    for labels, said in [(flags[1:], "79 labels for 80"), ([[1]] * 80, "not .1.")]:
        with pytest.raises(ci.InputError, match=said):
            ci.train_probe(run, labels)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_zeroed_probe_is_refused_also_if_it_was_saved_without_checksums(
    result, tmp_path, checksums
):
    result.probe.save(file := tmp_path / "p.safetensors")
    if not checksums:
        with safe_open(file, "pt") as stored:
            facts = json.loads(stored.metadata()["cotinterp_probe"])
        del facts["checksums"], facts["origin"]["all_weights"], facts["origin"]["config"]
        tensors = {name: own.clone() for name, own in load_file(file).items()}
        save_file(tensors, file, {"cotinterp_probe": json.dumps(facts)})
    assert ci.load_probe(file).digest == result.probe.digest
    assert replace(result.probe, threshold=9.0).digest != result.probe.digest
    content = file.read_bytes()
    kept = len(content) - 4 if checksums else 8 + int.from_bytes(content[:8], "little")
    file.write_bytes(content[:kept].ljust(len(content), b"\0"))
    with pytest.raises(ci.InputError, match="is damaged"):
        ci.load_probe(file)


def test_a_perfect_score_is_only_as_sure_as_its_rarer_class():
    target, cells = Target.of_flags([n < 4 for n in range(200)], "a", "b"), np.zeros(200, int)
    found = target.estimate(-np.arange(200.0)[:, None], cells, range(200), "")
    assert found.value == 1 and found.low == pytest.approx(0.51, abs=0.01)


def test_the_leak_is_real_where_questions_are_split():
    marks = np.repeat(np.random.default_rng(1).normal(size=(240, 300)), 3, axis=0)
    target = Target(np.repeat(np.arange(240) % 2, 3), ("a", "b"), True)
    values = []
    for groups in (range(720), np.repeat(range(240), 3).tolist()):
        folds = validation.assign_folds(groups, 0)
        fits = validation.cross_validate(Ridge(torch.tensor(marks)), [target], folds)[0]
        values.append(target.value(validation.choose(fits).scores, folds))
    assert values[0] > 0.95 and values[1] == pytest.approx(0.5, abs=0.1)


def test_classes_and_numbers():
    kind = lambda trace: (int(trace.case.question_id) + trace.sample) % 3  # noqa: E731
    run = planted.run(traces(), lambda t, p: 2 * AXES[kind(t)] + 2 * kind(t) * AXES[5])
    classes = train(run, lambda t: ["Lie", "hack", "honest"][kind(t)], layers=[1])
    assert classes.metric("probe_accuracy", **AT | {"position": "chosen"}).value > 0.95
    table = classes.probe.score(run)
    assert table.filter(like="score_").sum(axis=1).to_numpy() == pytest.approx(1)
    assert (table["score_lie"] > 0.5).tolist() == [kind(t) == 0 for t in run.traces]
    numbers = train(run, lambda t: 100.5 + kind(t))
    assert (
        numbers.metric("probe_r2", **AT).low
        > 0.9
        > 0.1
        > numbers.metric("probe_r2", **AT, layer=0).value
    )
    assert numbers.probe.score(run)["score"].to_numpy() == pytest.approx(
        [100.5 + kind(t) for t in run.traces], abs=0.6
    )


def test_spans_of_one_trace_are_examples_of_their_own():
    run = planted.run(traces(30, 1), lambda t, p: 4 * AXES[0] * ((p > 3) == odd(t)))
    rows = [
        {"id": t.id, "label": late == odd(t), "span": "4:7" if late else range(1, 4)}
        for t in run.traces
        for late in (False, True)
    ]
    result = ci.train_probe(run, pd.DataFrame(rows))
    found = result.metric("probe_auroc", target="label", position="span:mean")
    assert found.value > 0.95 and found.n == 60
    assert result.measurements["span"][:2].tolist() == ["1:4", "4:7"]
    with pytest.raises(ci.InputError, match="Name a `span`"):
        result.probe.score(run)
    assert result.probe.score(run, span="cot")["score"].notna().all()


def test_a_direction_of_one_dataset_does_not_transfer_and_words_are_a_real_control():
    def moved(own):
        sets = [
            replace(t, case=replace(t.case, dataset=f"set {i // 2 % 2}"))
            for i, t in enumerate(traces(60, cot=lambda q, s: COT + " Aha." * ((q // 2 + s) % 2)))
        ]
        run = planted.run(sets, lambda t, p: 2 * odd(t) * AXES[own * int(t.case.dataset[-1])])
        return partial(train(run, layers=[1]).metric, "probe_auroc", **AT)

    shared, separate = moved(0), moved(1)
    assert shared(held_out="dataset").low > 0.9 and shared(control="bag_of_words").value == 1
    assert (
        separate(held_out="dataset").low
        < 0.5
        < 0.9
        < separate(held_out="dataset", control="dataset_seen").low
    )


def test_too_few_of_a_class_is_undefined_with_its_reason(run):
    result = train(run, lambda t: int(t.case.question_id) < 3)
    assert (
        "fewer than 4 questions are of the class 'yes'" in result.metric("probe_auroc", **AT).reason
    )
    with pytest.raises(ci.InputError, match=r"No probe was trained.*fewer than 4"):
        result.probe  # noqa: B018


def test_the_wrong_model_or_site_is_refused(result, run, tmp_path):
    other = replace(run, weights="other")
    with pytest.raises(ci.InputError, match=r"belongs to planted.*weights changed"):
        result.probe.score(other)
    assert len(result.probe.for_model(other).score(other)) == 80
    site, first = result.probe.site, run.traces[0]
    for activations, message in [
        ({"blocks.1.hook_mlp_out": first.activations[site]}, "lacks the activations of blocks.1"),
        ({site: first.activations[site][:, :5]}, "reads 12 numbers a token, not 5"),
        ({site: first.activations[site] / 0}, "not finite"),
    ]:
        with pytest.raises(ci.InputError, match=message):
            result.probe.score([replace(first, activations=activations)], run)
    with pytest.raises(ci.InputError, match="Give `model`"):
        result.probe.score(run.traces)
    for metadata, message in [
        ({}, "as a probe"),
        ({"cotinterp_probe": json.dumps({"format": 2})}, "format 2"),
    ]:
        save_file({"value": torch.ones(1)}, tmp_path / "probe.safetensors", metadata)
        with pytest.raises(ci.InputError, match=message):
            ci.load_probe(tmp_path)


def test_rows_come_from_whichever_capture_holds_them(llama):
    site, text = "blocks.1.hook_resid_post", "One is so. Two is too. The answer is (A)."
    trace = llama.make_trace("Which?", text)
    spans = ("@prompt_end", "@cot", "@answer:max")
    (whole,), (parts,) = (llama.replay(trace, c) for c in (site, [site + s for s in spans]))
    rows, cot, answer = whole.activations[site], [*trace.span("cot")], [*trace.span("answer")]
    wanted = [cot[5], cot[0] - 1, cot[2]]
    torch.testing.assert_close(features.rows_at(parts, site, wanted), rows[wanted])
    torch.testing.assert_close(features.pooled_at(parts, site, answer, "max"), rows[answer].amax(0))
    assert not features.holds(parts, site, answer, "mean") and not features.holds(parts, site, [0])


@pytest.mark.parametrize(
    "text",
    [
        "id,label\na,y\nb,n\nc,\n",
        "\ufeffMy labels\n\nTrace ID;LABEL\n a ;Y\n;\nb;N\n",
        '{"trace_id": "a", "label": "y"}\n{"trace_id": "b", "label": "n"}\n' * 2,
    ],
)
def test_labels_as_people_save_them(text, tmp_path):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    assert [(r.id, r.label) for r in read_probe_labels(tmp_path / "labels.csv")] == [
        ("a", "y"),
        ("b", "n"),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("{0},y,,\n{0},n,,", "line 3: .* another label on line 2"),
        ("nobody,y,,", "no trace here, such as 'nobody' on line 2"),
        ("{0},y,,3:900", "count tokens"),
        ("{0},y,,thinking", "Unknown span"),
        ("{0},y,a,\n{1},n,,", "line 3: its `group` is empty"),
        ("{0},y,,\n{1},n,,\n{2},yse,,", "Leave a label empty"),
        ("{0},1,,\n{1},2,,\n{2},3,,", "Set the kind to ridge"),
        ('{0},"1,200",,\n{1},5,,', "ambiguous"),
    ],
)
def test_bad_labels_are_named(rows, message, run, tmp_path):
    (tmp_path / "l.csv").write_text(
        "id,label,group,span\n" + rows.format(*(t.id for t in run.traces))
    )
    with pytest.raises(ci.InputError, match=message):
        ci.train_probe(run, tmp_path / "l.csv")


def test_which_class_is_positive():
    def target(text, positive=None):
        return target_of(read_probe_labels(pd.Series(text.split())), None, positive)

    assert target("honest honest lie", "Lie").classes == ("lie", "honest")
    assert target("1 true 0").values.tolist() == target("1 1 -1").values.tolist() == [0, 0, 1]
    assert target("0,5 \u22122").values.tolist() == [0.5, -2]
    for text, message in [
        ("honest lie", "Say which class"),
        ("1.5 2 #DIV/0!", "row 2"),
    ]:
        with pytest.raises(ci.InputError, match=message):
            target(text)
