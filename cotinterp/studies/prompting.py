"""The prompts that a config asks for, and the shards in which they are run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import TypeVar

from cotinterp.errors import ColumnsError, InputError
from cotinterp.organisms.candid import sourced_prompts
from cotinterp.readers.items import read_items
from cotinterp.readers.questions import read_questions
from cotinterp.studies.config import Config, Hints, ItemSet, QuestionSet
from cotinterp.tasks.conditions import condition_prompts
from cotinterp.tasks.known import TASKS
from cotinterp.tasks.prompts import (
    paired_prompts,
    question_prompts,
    right_option_comes_first,
    shuffle_options,
)
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Case, Prompt

Read = TypeVar("Read")


def study_prompts(config: Config) -> list[list[Prompt]]:
    """The prompts of each set of questions or items, and of each generated task at each depth."""
    _check_conditions(config)
    sets = [_set_prompts(entry, config) for entry in (*config.questions, *config.items)]
    names = [_group(prompts[0])[0] for prompts in sets]
    for name, task in config.tasks:
        if task is not None:
            names.append(name)
            pairs = min(task.pairs, config.limit or task.pairs)
            sets += [TASKS[name].prompts(pairs, n, task.shots, config.seed) for n in task.depths]
    if count := config.organism_problems:
        sets.append(sourced_prompts(min(count, config.limit or count), config.seed))
    if not sets:
        raise InputError("The config asks nothing. Give it questions, tasks, or items.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two sets are called {repeated[0]!r}. Give one of them a `name`.")
    return [[with_cue(prompt, config) for prompt in prompts] for prompts in sets]


def _check_conditions(config: Config) -> None:
    """Refuse keys that conditions need and lack, or would leave without effect."""
    if config.items and not config.conditions:
        raise InputError("`items` are asked under `conditions`. Give two or more, baseline first.")
    if not config.conditions:
        return
    clashing = {
        "hints": config.hints.types and config.hints != Hints(),
        "tasks": config.tasks.asked or config.organism_problems,
        "condition": config.condition,
        "pair_by": any(entry.pair_by for entry in config.questions),
    }
    if key := next(filter(clashing.get, clashing), None):
        raise InputError(f"A config takes either `conditions` or `{key}`.")


def with_cue(prompt: Prompt, config: Config) -> Prompt:
    """The prompt with the config's cue for reading out an answer."""
    assert prompt.case is not None
    return replace(prompt, case=cued(prompt.case, config))


def cued(case: Case, config: Config) -> Case:
    """The case with the config's cue for reading out an answer, if the config has one."""
    cue = config.prompting.cue if case.options else config.prompting.free_form_cue
    return case if cue is None or case.open_ended else replace(case, cue=cue)


def _read(reader: Callable[..., list[Read]], entry: QuestionSet | ItemSet) -> list[Read]:
    """Read a set. An error that asks for a column mapping also says where a config has one."""
    try:
        return reader(entry.source, columns=entry.columns, split=entry.split, subset=entry.subset)
    except ColumnsError as error:
        raise InputError(
            f"{error} In a config, put {{source: FILE, columns: {{FIELD: COLUMN}}}} in the place "
            "of the file's name."
        ) from error


def questions_of(entry: QuestionSet, seed: int, limit: int | None = None) -> list[Question]:
    """Read a set's questions, under the set's name and with their options shuffled if need be."""
    whole_set = _read(read_questions, entry)
    questions = [replace(q, dataset=entry.name or q.dataset) for q in whole_set[:limit]]
    shuffle = entry.shuffle_options
    if shuffle or (shuffle is None and not entry.pair_by and right_option_comes_first(whole_set)):
        return shuffle_options(questions, seed)
    return questions


def _items_of(entry: ItemSet, config: Config) -> Sequence[Question | Prompt]:
    """Read a set's items or questions, under the set's name."""
    if isinstance(entry, QuestionSet):
        return questions_of(entry, config.seed, config.limit)
    items = _read(read_items, entry)
    named = []
    for item in items[: config.limit]:
        assert item.case is not None
        named.append(
            replace(item, case=replace(item.case, dataset=entry.name or item.case.dataset))
        )
    return named


def _set_prompts(entry: ItemSet, config: Config) -> list[Prompt]:
    """The prompts of one set: under each condition, in pairs, or with and without hints."""
    instruction = config.prompting.instruction
    preamble = [message.model_dump() for message in config.prompting.preamble]
    if config.conditions or not isinstance(entry, QuestionSet):
        changes = {name: c.model_dump(exclude_none=True) for name, c in config.conditions.items()}
        items = _items_of(entry, config)
        return condition_prompts(items, changes, instruction=instruction, preamble=preamble)
    questions = questions_of(entry, config.seed, None if entry.pair_by else config.limit)
    if entry.pair_by:
        if entry.shuffle_options:
            raise InputError(f"The options of {entry.source} cannot be shuffled: it holds pairs.")
        both = paired_prompts(questions, entry.pair_by, instruction=instruction, preamble=preamble)
        return both[: config.limit and 2 * config.limit]
    hints = config.hints
    return question_prompts(
        questions,
        hints.types,
        hints.per_question,
        instruction,
        preamble,
        config.seed,
        hints.free_form,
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
