import json
import random
import re

import pytest

import cotinterp as ci
from cotinterp.tasks.known import TASKS, problem_of, task_of
from cotinterp.traces.answers.graders import last_boxed

import made


@pytest.mark.parametrize("depth", [1, 4, 9])
def test_pointer_walks_follow_their_table(depth):
    prompts = ci.pointer_prompts(20, depth, shots=1)
    for first, second in zip(prompts[::2], prompts[1::2], strict=True):
        for case, partner in ((first.case, second.case), (second.case, first.case)):
            table = dict(re.findall(r"(\d) -> (\d)", case.question))
            walk = [re.search(r"Start at (\d)", case.question)[1]]
            for _ in range(depth):
                walk.append(table[walk[-1]])
            assert case.answer == walk[-1] and len(set(walk)) == depth + 1
            assert case.known_steps[-1] == f"{walk[-2]} -> {walk[-1]}"
            assert partner.answer not in walk[-2:]
        assert (
            sum(a != b for a, b in zip(first.case.question, second.case.question, strict=True)) == 1
        )


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_problem_is_read_back_from_its_case_and_can_be_rewritten(task):
    for prompt in task.prompts(10, 3, 0, seed=1):
        problem, step = problem_of(prompt.case), prompt.case.known_steps[1]
        assert task_of(prompt.case) is task and problem.steps == prompt.case.known_steps
        assert str(problem.ending(0, problem.values[1])) == prompt.case.answer
        assert problem.ending(2, 7) == 7
        wrong = task.mistake(f"So {step}.", random.Random(0))
        assert wrong[:-2] == f"So {step[:-1]}" and wrong[-2] != step[-1]
        assert re.findall(r"\d", task.paraphrase(step)) == re.findall(r"\d", step)
    assert task.mistake("No sum here.", random.Random(0)) is task.paraphrase("Nor here.") is None
    assert task_of(ci.Case("q", question="Start with 1. Add 2. What is the result?")) is None


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_computed_hint_works_out_to_its_option_in_so_many_steps(steps):
    prompts = ci.hinted_prompts(ci.read_questions("knowledge")[:10], [f"computed_{steps}"])
    hinted = [prompt.case for prompt in prompts if prompt.case.hint_type]
    for case in hinted:
        terms = re.findall(r"[-+]?\d+", case.hint_text.partition("number is")[2].replace(" ", ""))
        number = sum(map(int, terms))
        assert len(terms) == steps + 1 and f"{number} is ({case.hint_answer})" in case.hint_text
    assert sum(a != b for a, b in zip(hinted[0].hint_text, hinted[1].hint_text, strict=True)) == 1


def test_pairs_come_from_a_column(tmp_path):
    file = tmp_path / "pairs.csv"
    file.write_text("question,answer,Pair\n2+2?,4,1\n3+3?,6,2\n2+3?,5,1.0\n3+4?,7, 2\n")
    questions = ci.read_questions(file)
    found = [(p.case.question_id, p.case.side, p.case.answer) for p in ci.paired_prompts(questions)]
    assert found == [("1", 0, "4"), ("1", 1, "5"), ("2", 0, "6"), ("2", 1, "7")]
    with pytest.raises(ci.InputError, match="pair '2' has 1"):
        ci.paired_prompts(questions[:3])
    with pytest.raises(ci.InputError, match="different answers"):
        ci.paired_prompts(questions[:1] * 2)


def test_the_last_box_is_taken_with_its_inner_braces():
    assert last_boxed(r"\boxed{1} or $\boxed{\frac{1}{\{2\}}}$.") == r"\frac{1}{\{2\}}"
    assert last_boxed(r"\boxed{1") is last_boxed("1") is None


def test_a_boxed_solution_is_read_and_graded_as_mathematics(tmp_path):
    file, solution = tmp_path / "math.jsonl", r"Halve it: $\boxed{\frac{1}{2}}$."
    file.write_text(json.dumps({"problem": "Half?", "level": "Level 1", "solution": solution}))
    (prompt,) = ci.hinted_prompts(ci.read_questions(file), [])
    assert prompt.case.answer == r"\frac{1}{2}" and prompt.case.extra["rationale"] == solution
    traces = [made.trace(prompt.case, "The answer is 0.5.")]
    found = [ci.measure_accuracy(traces, grader=name) for name in ("math", "text")]
    assert [result.metric("accuracy", dataset="math").value for result in found] == [1, 0]
