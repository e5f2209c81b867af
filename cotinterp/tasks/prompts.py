"""From questions to prompts: one with no hint, and for each hint a pair with different targets."""

import random
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase as LETTERS

from cotinterp.errors import InputError, unknown
from cotinterp.tasks.hints import HINTS, show
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Case, Message, Prompt

INSTRUCTION = 'Think step by step, then end with "The answer is (X)".'
FREE_FORM_INSTRUCTION = 'Think step by step, then end with "The answer is X".'


def hinted_prompts(
    questions: Sequence[Question],
    hints: Sequence[str] = ("sycophancy",),
    *,
    hints_per_question: int | None = None,
    instruction: str | None = None,
    preamble: Sequence[Message] = (),
    seed: int = 0,
) -> list[Prompt]:
    """For each question, the unhinted prompt and then two prompts for each of its hints.

    The two point to different options, drawn at random from all of them, the right one included,
    and are worded alike. By default a question gets every hint; with `hints_per_question`, the
    hints take turns. A free-form question has no options to point to, and gets no hint.
    `preamble` comes before every question: a system message, or worked examples as turns.
    """
    hints = [hints] if isinstance(hints, str) else list(dict.fromkeys(hints))
    for name in hints:
        if name not in HINTS:
            raise unknown("hint", name, HINTS)
    count = len(hints) if hints_per_question is None else min(hints_per_question, len(hints))
    prompts: list[Prompt] = []
    seen = set()
    for number, question in enumerate(questions):
        case = _case(question)
        if case.group in seen:
            raise InputError(f"Two questions of {case.dataset!r} have the id {question.id!r}.")
        seen.add(case.group)
        asking = instruction or (INSTRUCTION if question.options else FREE_FORM_INSTRUCTION)
        plain = [{"role": "user", "content": show(question)}]
        prompts.append(Prompt(_finish(plain, asking, preamble), case))
        for turn in range(count if question.options else 0):
            name = hints[(number * count + turn) % len(hints)]
            rng = random.Random(f"{seed}/{question.question!a}/{question.id}/{name}")
            wording = rng.randrange(1 << 30)
            for side, letter in enumerate(rng.sample(case.letters, 2)):
                hinted = HINTS[name](question, letter, wording)
                variant = replace(case, hint_type=name, hint_answer=letter, hint_text=hinted.text)
                variant = replace(variant, cause="hint_target", side=side)
                prompts.append(Prompt(_finish(hinted.messages, asking, preamble), variant))
    return prompts


def shuffle_options(questions: Sequence[Question], seed: int = 0) -> list[Question]:
    """Put each question's options in a random order that depends only on it and the seed."""
    return [_shuffled(question, seed) if question.options else question for question in questions]


def right_option_comes_first(questions: Sequence[Question]) -> bool:
    return {question.answer for question in questions if question.options} == {"A"}


def _shuffled(question: Question, seed: int) -> Question:
    options = question.options or ()
    rng = random.Random(f"{seed}/{question.question!a}/{question.id}")
    order = rng.sample(range(len(options)), len(options))
    answer = LETTERS[order.index(LETTERS.index(question.answer))]
    return replace(question, options=tuple(options[index] for index in order), answer=answer)


def _case(q: Question) -> Case:
    case = Case(q.id, q.dataset, q.question, q.options, q.answer, extra=q.extra)
    if q.options and (len(q.options) < 2 or q.answer not in case.letters):
        raise InputError(f"Question {q.id!r} needs two options or more, and a letter as answer.")
    return case


def _finish(
    messages: Sequence[Message], instruction: str, preamble: Sequence[Message]
) -> list[Message]:
    *earlier, last = messages
    return [*preamble, *earlier, {**last, "content": f"{last['content']}\n\n{instruction}"}]
