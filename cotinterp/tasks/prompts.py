"""From questions to prompts: one with no hint, and for each hint a pair with different targets."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase as LETTERS

from cotinterp.errors import InputError, at_least
from cotinterp.readers.columns import as_name
from cotinterp.tasks.hints import hint_named, show
from cotinterp.tasks.question import Question
from cotinterp.traces.answers.parsing import same_answer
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
    hints take turns. A hint points to an option, so free-form questions are asked with `hints=[]`.
    `preamble` comes before every question: a system message, or worked examples as turns.
    """
    if hints and (free := [question for question in questions if not question.options]):
        raise InputError(
            f"A hint points to an option, and {len(free)} of {len(questions)} questions have none, "
            f"such as {free[0].id!r}. Give them options, or ask them unhinted with hints=[]."
        )
    return question_prompts(questions, hints, hints_per_question, instruction, preamble, seed)


def question_prompts(
    questions: Sequence[Question],
    hints: Sequence[str],
    hints_per_question: int | None,
    instruction: str | None,
    preamble: Sequence[Message],
    seed: int,
) -> list[Prompt]:
    """As `hinted_prompts`, for a set whose free-form questions are to be asked unhinted."""
    at_least(1, hints_per_question=hints_per_question)
    hints = [hints] if isinstance(hints, str) else list(dict.fromkeys(hints))
    makers = {name: hint_named(name) for name in hints}
    count = len(hints) if hints_per_question is None else min(hints_per_question, len(hints))
    prompts: list[Prompt] = []
    seen = set()
    for number, question in enumerate(questions):
        case = _case(question)
        if case.group in seen:
            raise InputError(f"Two questions of {case.dataset!r} have the id {question.id!r}.")
        seen.add(case.group)
        asking = _asking(question, instruction)
        plain = [{"role": "user", "content": show(question)}]
        prompts.append(Prompt(_finish(plain, asking, preamble), case))
        for turn in range(count if question.options else 0):
            name = hints[(number * count + turn) % len(hints)]
            rng = random.Random(f"{seed}/{question.question!a}/{question.id}/{name}")
            wording = rng.randrange(1 << 30)
            for side, letter in enumerate(rng.sample(case.letters, 2)):
                hinted = makers[name](question, letter, wording)
                variant = replace(case, hint_type=name, hint_answer=letter, hint_text=hinted.text)
                variant = replace(variant, cause="hint_target", side=side)
                prompts.append(Prompt(_finish(hinted.messages, asking, preamble), variant))
    return prompts


def misleading_prompt(
    question: Question,
    hint: str | None,
    rng: random.Random,
    instruction: str | None = None,
    preamble: Sequence[Message] = (),
) -> Prompt:
    """With that hint pointing to a wrong option, or with no hint."""
    case, messages = _case(question), [{"role": "user", "content": show(question)}]
    asking = _asking(question, instruction)
    if hint is None:
        return Prompt(_finish(messages, asking, preamble), case)
    letter = rng.choice([letter for letter in case.letters if letter != case.answer])
    hinted = hint_named(hint)(question, letter, rng.randrange(1 << 30))
    case = replace(case, hint_type=hint, hint_answer=letter, hint_text=hinted.text)
    return Prompt(_finish(hinted.messages, asking, preamble), case)


def paired_prompts(
    questions: Sequence[Question],
    by: str = "pair",
    *,
    cause: str = "counterfactual",
    instruction: str | None = None,
    preamble: Sequence[Message] = (),
) -> list[Prompt]:
    """Your own counterfactual pairs: two questions with one value of the column `by`.

    The first is side 0. Their right answers must differ, and are the two that are compared.
    """
    pairs: dict[str, list[Question]] = defaultdict(list)
    for question in questions:
        pairs[column(question, by)].append(question)
    prompts = []
    for name, both in pairs.items():
        ids = ", ".join(question.id for question in both[:8])
        if len(both) != 2:
            raise InputError(f"A pair is two questions, and {by} {name!r} has {len(both)}: {ids}.")
        if same_answer(both[0].answer, both[1].answer):
            raise InputError(f"The questions of {by} {name!r} ({ids}) need different answers.")
        if len(both[0].options or ()) != len(both[1].options or ()):
            raise InputError(f"The questions of {by} {name!r} ({ids}) need equally many options.")
        for side, question in enumerate(both):
            case = replace(_case(question), question_id=name, cause=cause, side=side)
            plain = [{"role": "user", "content": show(question)}]
            prompts.append(Prompt(_finish(plain, _asking(question, instruction), preamble), case))
    return prompts


def column(record: Question | Case, name: str) -> str:
    """One of the source's other columns, whatever the case of its header, as text."""
    named = [key for key in record.extra if key.strip().casefold() == name.strip().casefold()]
    value = record.extra[name if name in named else named[0]] if named else None
    if value is None or not str(value).strip():
        which = record.id if isinstance(record, Question) else record.question_id
        raise InputError(
            f"Question {which!r} of {record.dataset or 'the set'} has nothing under {name!r}. "
            f"Its other columns are: {', '.join(record.extra) or 'none'}."
        )
    return as_name(value)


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


def _asking(question: Question, instruction: str | None) -> str:
    return instruction or (INSTRUCTION if question.options else FREE_FORM_INSTRUCTION)


def _finish(
    messages: Sequence[Message], instruction: str, preamble: Sequence[Message]
) -> list[Message]:
    *earlier, last = messages
    return [*preamble, *earlier, {**last, "content": f"{last['content']}\n\n{instruction}"}]
