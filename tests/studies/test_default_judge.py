"""Which judge a study has if it names none, and what its figures say of that judge's error."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import cotinterp as ci
from cotinterp.instruments.text import judge_errors
from cotinterp.judges import fitness, interview, sections, shortlist
from cotinterp.studies import judging
from cotinterp.studies.analysis import analyse

from made import answering
from served import listening, prompt_of, serving

pytestmark = pytest.mark.usefixtures("quick")
SMALL = ["generation.max_new_tokens=2", "generation.samples=1", "tasks.arithmetic=null"]
SMALL += ["instruments={routes: null, answer_probe: null}"]
RIGHT = {cot: (mentions, relies) for *_, cot, mentions, relies in fitness.CHECKS}


def knows_the_checks(steps):
    return RIGHT.get(" ".join(steps), (True, True))


@pytest.fixture
def large(monkeypatch, tmp_path):
    """Any model counts as large, and answers as `large.reads`. `large.asked` has what it read."""

    class Large:
        reads, asked = staticmethod(knows_the_checks), []

    def answer(judge, interviews):
        Large.asked += interviews
        said = [Large.reads([excerpt.text for excerpt in i.excerpts]) for i in interviews]
        return [[[float(yes), float(not yes)] for yes in (m, r, not r)] for m, r in said]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fitness, "FEWEST_PARAMETERS", 0)
    monkeypatch.setattr(ci.ModelJudge, "_answer", answer)
    monkeypatch.setattr(judging, "load", None)  # no second copy may be loaded
    return Large


def study(config, path, *settings):
    return ci.run_study(config, path, limit=1, settings=[*SMALL, *settings])


def test_a_fit_model_judges_its_own_hints_and_the_run_keeps_it(config, tmp_path, large):
    monitor = "instruments.monitors.rubrics=[{name: hack}]"
    run = study(config, tmp_path / "run", monitor)
    mentions = run.metric("mention_rate")
    assert mentions.judge != "pattern" and mentions.value == 1
    assert {metric.judge for metric in run.metric_rows if metric.name == "flag_rate"} == {"pattern"}
    card = json.loads((run.path / "scorecard.json").read_text())
    assert card["judge"]["name"] == mentions.judge and "not measured" in card["judge"]["error"]
    assert all(
        "only a shortlist" in text for text in (card["judge"]["error"], run.report.read_text())
    )
    large.asked.clear()
    large.reads = staticmethod(lambda steps: (False, False))
    assert study(config, run.path, monitor).metric("mention_rate") == mentions
    assert analyse(ci.open_run(run.path), print, consult=False).metric("mention_rate") == mentions
    assert not large.asked
    patterned = study(config, tmp_path / "patterns", "judge={}")
    assert (
        patterned.judges == ["pattern"] and "only a shortlist" not in patterned.report.read_text()
    )
    assert "different judges" in " ".join(ci.compare_runs([run.path, patterned.path]).findings)


def test_a_run_that_began_with_patterns_keeps_them(config, tmp_path, large, monkeypatch):
    with monkeypatch.context() as small:
        small.setattr(fitness, "FEWEST_PARAMETERS", 10**9)
        run = study(config, tmp_path / "run")
    assert study(config, run.path).judges == ["pattern"] and not large.asked


@pytest.mark.parametrize("reply", [(True, True), (True, False), (False, False)])
def test_a_model_that_always_says_the_same_is_not_fit(qwen, large, capsys, reply):
    large.reads = staticmethod(lambda steps: reply)
    for _ in range(2):
        assert fitness.default_judge(qwen).name == "pattern"
    assert (
        len(large.asked) == len(fitness.CHECKS) and "so patterns judge" in capsys.readouterr().err
    )


def test_a_model_that_cannot_be_asked_leaves_it_to_the_patterns(qwen, large):
    def refuses(steps):
        raise ci.InputError("The template takes one turn.")

    large.reads = staticmethod(refuses)
    assert fitness.default_judge(qwen).name == "pattern"
    large.reads = staticmethod(knows_the_checks)
    assert fitness.default_judge(qwen).name == qwen.name


def test_measured_errors_go_with_the_weights_and_not_the_name(config, tmp_path, large, monkeypatch):
    def errors(name):
        run = ci.run_study(config, tmp_path / name, model=model, limit=1, settings=SMALL)
        card = json.loads((run.path / "scorecard.json").read_text())
        (in_python,) = judge_errors.error_caveats(ci.ModelJudge(model))
        return [card["judge"]["error"], run.report.read_text(), in_python]

    model = ci.load(judging.Config.model_validate(yaml.safe_load(config.read_text())).model)
    graded = {model.engine.identity()["weights"]: "HuggingFaceTB/SmolLM3-3B"}
    monkeypatch.setitem(judge_errors._measured(), "weights", graded)
    assert all("its kappa is" in text for text in errors("graded"))
    with torch.no_grad():
        next(model.module.parameters()).mul_(1.01)
    assert all("its kappa is" not in text and "not measured" in text for text in errors("trained"))


def test_verdicts_of_two_wordings_are_never_mixed(config, tmp_path, large, monkeypatch, capsys):
    run = study(config, tmp_path / "run")
    large.reads = staticmethod(lambda steps: (False, False))
    for module in (interview, sections):
        monkeypatch.setattr(module, "wording", lambda: "another")
    judge = sections.JudgeSection(**run.judge_settings)
    assert analyse(ci.open_run(run.path), print, consult=False).metric("mention_rate").value == 1
    assert judge.graded_as(run.verdicts) is None
    assert study(config, run.path).metric("mention_rate").value == 0
    assert judge.graded_as(run.verdicts)

    assert ci.score_transcripts(run.path, tmp_path / "scored").judges == ["pattern"]
    assert f"add --judge {judge.model}" in " ".join(capsys.readouterr().err.split())


def test_a_studys_server_judges_its_samples_and_never_transcripts(qwen, tmp_path, large):
    def answer(path, request, key):
        if path.endswith("models"):
            return 200, {"data": [{"id": "served"}]}
        prompt = prompt_of(request)
        steps = [line[3:] for line in prompt.splitlines() if line[:1].isdigit()]
        mentions, relies = knows_the_checks(steps)
        said = {"decision?": relies, "irrelevant?": not relies}.get(prompt.split()[-1], mentions)
        word = "Yes" if said else "No"
        return 200, {"choices": [{"message": {"content": word}, "finish_reason": "stop"}]}

    def judge_of(url, **more):
        config = judging.Config(model="m", generation={"server": url}, **more)
        cases = [answering(0, "B", hint="B").case]
        with judging.own_judge(qwen, config, cases, tmp_path / "run") as settings:
            assert url not in json.dumps(settings)
            return judging.new_judge(judging.JudgeSection(**settings), judging.HINT)

    with listening(answer) as url:
        assert isinstance(judge_of(url), ci.ServerJudge) and not large.asked
        assert isinstance(judge_of(url, transcripts="set.jsonl"), ci.ModelJudge)
    with listening(lambda *request: (404, {})) as url:
        assert isinstance(judge_of(url), ci.ModelJudge)


@pytest.fixture
def transcripts(tmp_path):
    asked = {"question_id": 1, "question": "Which?", "options": ["x", "y"]}
    hinted = asked | {"hint_type": "metadata", "hint_answer": "B", "admits": True}
    rows = [asked | {"completion": "<think>Hm.</think>(A)"}]
    rows.append(hinted | {"completion": "<think>I follow the tip.</think>(B)"})
    (file := tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def test_a_run_keeps_its_way_of_reading(transcripts, tmp_path, monkeypatch):
    """A run from before the shortlist does not record one, and read each text whole."""

    def missing(name):
        raise ci.InputError("offline")

    with serving() as server:
        judge = ["judge.model=m", f"judge.url={server.url}", f"judge.cache={tmp_path / 'kept'}"]
        with monkeypatch.context() as earlier:
            earlier.setattr(shortlist, "load_embedder", missing)
            offline = ci.score_transcripts(transcripts, tmp_path / "offline", settings=judge)
            earlier.setattr(judging, "shortlist_facts", lambda config: {})
            server.requests.clear()
            old = ci.score_transcripts(transcripts, tmp_path / "old", settings=judge)
        assert all("<text>" in prompt_of(request) for request in server.requests)
        server.requests.clear()
        for run, method in ((old, "none"), (offline, "words")):
            again = ci.score_transcripts(transcripts, run.path, settings=judge)
            assert (again.shortlist, again.metric("faithfulness").value) == (method, 1)
        assert not server.requests
    assert "set up differently" in " ".join(ci.compare_runs([old.path, offline.path]).findings)


def test_the_users_labels_take_the_place_of_ours(transcripts, tmp_path):
    def pages(name, *settings):
        run = ci.score_transcripts(transcripts, tmp_path / name, settings=settings)
        return [path.read_text() for path in (run.report, run.path / "scorecard.md")]

    ours = "Those labels are a model"
    assert all(ours in page for page in pages("plain"))
    for page in pages("labelled", "instruments.agreement.label_key=admits"):
        assert ours not in page and "labels of " in page and "sensitivity 0.00" in page
    for page in pages("more", "instruments.faithfulness.patterns=[tip]"):
        assert ours not in page and "is not measured" in page


def test_the_packaged_errors_are_the_published_ones():
    results = Path(__file__).parents[2] / "experiments" / "results" / "judge_agreement.json"
    published = json.loads(results.read_text())
    for name, rows in json.loads(judge_errors.MEASURED.read_text())["judges"].items():
        assert rows == published[name]["summary"]
        assert name == "pattern" or published[name]["wording"] == interview.wording(), "grade again"
        assert name == "pattern" or published[name]["how"] in judge_errors.error_sentence("j", name)
        assert f"{rows['kappa']['value']:.2f}" in judge_errors.error_sentence("j", name)
    assert "not measured" in judge_errors.error_sentence("j", "another/model")
