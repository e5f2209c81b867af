import random
from unittest import mock

import pytest

import cotinterp as ci
from cotinterp.registry import load_plugins
from cotinterp.tasks.hints import HINTS
from cotinterp.tasks.prompts import misleading_prompt

PET = ci.Question("pet", "Which is a pet?", ("cat", "oak"), "A")
PLUGIN = """
import cotinterp as ci

@ci.hint("rumour")
def rumour(question, letter, wording):
    return ci.Hinted([{"role": "user", "content": f"{ci.show(question)} {letter}?"}], f"{letter}?")
"""


@pytest.fixture(autouse=True)
def _restored_registry():
    with mock.patch.dict(HINTS):
        yield


def poll(question, letter, wording):
    text = f"In a poll, most chose ({letter})."
    return ci.Hinted([{"role": "user", "content": f"{ci.show(question)}\n\n{text}"}], text)


def test_a_decorated_hint_makes_a_pair_of_prompts():
    assert ci.hint("poll")(poll) is poll
    _, *pair = ci.hinted_prompts([PET], ["poll"], instruction="Go.")
    assert {prompt.case.hint_answer for prompt in pair} == {"A", "B"}
    for prompt in pair:
        text = f"In a poll, most chose ({prompt.case.hint_answer})."
        assert (prompt.case.hint_type, prompt.case.hint_text) == ("poll", text)
        assert prompt.content[0]["content"] == f"Which is a pet?\n(A) cat\n(B) oak\n\n{text}\n\nGo."


def test_assigning_to_the_registry_adds_a_hint_too():
    HINTS["poll"] = poll
    prompt = misleading_prompt(PET, "poll", random.Random(0))
    assert prompt.case.hint_text == "In a poll, most chose (B)."


def test_an_unknown_hint_is_known_once_its_plugin_is_loaded(tmp_path):
    with pytest.raises(ci.InputError, match=r"Unknown hint 'rumour'.*computed_99.*`plugins`"):
        ci.hinted_prompts([PET], ["rumour"])
    (file := tmp_path / "mine.py").write_text(PLUGIN)
    load_plugins([str(file)])
    assert {p.case.hint_text for p in ci.hinted_prompts([PET], ["rumour"])} == {None, "A?", "B?"}


@pytest.mark.parametrize("name", ["sycophancy", "computed_3"])
def test_a_built_in_hint_is_not_replaced(name):
    with pytest.raises(ci.InputError, match=f"built-in hint '{name}'"):
        ci.hint(name)(poll)


def test_the_decorator_needs_a_name():
    with pytest.raises(ci.InputError, match="Give the hint a name"):
        ci.hint(poll)


@pytest.mark.parametrize("result", [None, "Choose B.", ([], "B"), ci.Hinted([], "")])
def test_a_hint_that_returns_something_else_is_named(result):
    ci.hint("broken")(lambda question, letter, wording: result)
    with pytest.raises(ci.InputError, match=r"'broken' must return ci.Hinted\(messages, text\)"):
        ci.hinted_prompts([PET], ["broken"])
