"""The prompts that a config asks for, and the shards in which they are run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby

from cotinterp.errors import InputError
from cotinterp.organisms.candid import sourced_prompts
from cotinterp.readers.questions import read_questions
from cotinterp.studies.config import Config, QuestionSet
from cotinterp.tasks.known import TASKS
from cotinterp.tasks.prompts import (
    paired_prompts,
    question_prompts,
    right_option_comes_first,
    shuffle_options,
)
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Case, Prompt


def study_prompts(config: Config) -> list[list[Prompt]]:
    """The prompts of each question set, and then of each generated task at each depth."""
    sets = [_set_prompts(entry, config) for entry in config.questions]
    names = [_group(prompts[0])[0] for prompts in sets]
    for name, task in config.tasks:
        if task is not None:
            names.append(name)
            pairs = min(task.pairs, config.limit or task.pairs)
            sets += [TASKS[name].prompts(pairs, n, task.shots, config.seed) for n in task.depths]
    if count := config.organism_problems:
        sets.append(sourced_prompts(min(count, config.limit or count), config.seed))
    if not sets:
        raise InputError("The config asks nothing. Give it questions, tasks, or both.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two sets are called {repeated[0]!r}. Give one of them a `name`.")
    return [[with_cue(prompt, config) for prompt in prompts] for prompts in sets]


def with_cue(prompt: Prompt, config: Config) -> Prompt:
    """The prompt with the config's cue for reading out an answer."""
    assert prompt.case is not None
    return replace(prompt, case=cued(prompt.case, config))


def cued(case: Case, config: Config) -> Case:
    """The case with the config's cue for reading out an answer, if the config has one."""
    cue = config.prompting.cue if case.options else config.prompting.free_form_cue
    return case if cue is None else replace(case, cue=cue)


def questions_of(entry: QuestionSet, seed: int, limit: int | None = None) -> list[Question]:
    """Read a set's questions, under the set's name and with their options shuffled if need be."""
    whole_set = read_questions(
        entry.source, columns=entry.columns, split=entry.split, subset=entry.subset
    )
    questions = [replace(q, dataset=entry.name or q.dataset) for q in whole_set[:limit]]
    shuffle = entry.shuffle_options
    if shuffle or (shuffle is None and not entry.pair_by and right_option_comes_first(whole_set)):
        return shuffle_options(questions, seed)
    return questions


def _set_prompts(entry: QuestionSet, config: Config) -> list[Prompt]:
    """The prompts of one question set: its pairs, or each question with and without hints."""
    questions = questions_of(entry, config.seed, None if entry.pair_by else config.limit)
    instruction = config.prompting.instruction
    preamble = [message.model_dump() for message in config.prompting.preamble]
    if entry.pair_by:
        if entry.shuffle_options:
            raise InputError(f"The options of {entry.source} cannot be shuffled: it holds pairs.")
        both = paired_prompts(questions, entry.pair_by, instruction=instruction, preamble=preamble)
        return both[: config.limit and 2 * config.limit]
    hints = config.hints
    return question_prompts(
        questions, hints.types, hints.per_question, instruction, preamble, config.seed
    )


def into_shards(sets: Sequence[Sequence[Prompt]], samples: int, size: int) -> list[list[Prompt]]:
    """Divide prompts into shards of about `size` traces, with each question's prompts together.

    The division depends on the config alone, so a resumed run batches as a whole one does.
    """
    shards = []
    for prompts in sets:
        questions = [list(variants) for _, variants in groupby(prompts, key=_group)]
        count = min(math.ceil(len(prompts) * samples / size), len(questions))
        for index in range(count):
            start = index * len(questions) // count
            stop = (index + 1) * len(questions) // count
            shards.append(list(chain.from_iterable(questions[start:stop])))
    return shards


def _group(prompt: Prompt) -> tuple[str, str]:
    assert prompt.case is not None
    return prompt.case.group
