"""The prompts that a config asks for, and the shards in which they are run."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from cotinterp.errors import InputError
from cotinterp.studies.config import Config, QuestionSet
from cotinterp.tasks.arithmetic import arithmetic_prompts
from cotinterp.tasks.prompts import hinted_prompts, right_option_comes_first, shuffle_options
from cotinterp.tasks.question import Question
from cotinterp.tasks.reading import read_questions
from cotinterp.traces.case import Prompt


def study_prompts(config: Config) -> list[list[Prompt]]:
    """The prompts of each question set, and then of each generated task."""
    sets = [
        hinted_prompts(
            _questions(entry, config),
            config.hints.types,
            hints_per_question=config.hints.per_question,
            instruction=config.prompting.instruction,
            preamble=[message.model_dump() for message in config.prompting.preamble],
            seed=config.seed,
        )
        for entry in config.questions
    ]
    if task := config.tasks.arithmetic:
        pairs = min(task.pairs, config.limit or task.pairs)
        sets.append(arithmetic_prompts(pairs, task.depth, task.shots, config.seed))
    if not sets:
        raise InputError("The config asks nothing. Give it questions, tasks, or both.")
    names = [_group(prompts[0])[0] for prompts in sets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two sets are called {repeated[0]!r}. Give one of them a `name`.")
    return [[_with_cue(prompt, config) for prompt in prompts] for prompts in sets]


def _with_cue(prompt: Prompt, config: Config) -> Prompt:
    assert prompt.case is not None
    cue = config.prompting.cue if prompt.case.options else config.prompting.free_form_cue
    return replace(prompt, case=replace(prompt.case, cue=cue))


def _questions(entry: QuestionSet, config: Config) -> list[Question]:
    found = read_questions(
        entry.source, columns=entry.columns, split=entry.split, subset=entry.subset
    )
    shuffle = entry.shuffle_options
    taken = [replace(q, dataset=entry.name or q.dataset) for q in found[: config.limit]]
    if shuffle or (shuffle is None and right_option_comes_first(found)):
        return shuffle_options(taken, config.seed)
    return taken


def into_shards(sets: Sequence[Sequence[Prompt]], samples: int, size: int) -> list[list[Prompt]]:
    """A question's prompts stay together, and a set's shards are of nearly equal size.

    The division depends on the config alone, so a resumed run batches as a whole one does.
    """
    shards = []
    for prompts in sets:
        questions = [list(variants) for _, variants in groupby(prompts, key=_group)]
        count = min(-(-len(prompts) * samples // size), len(questions))
        for index in range(count):
            own = questions[index * len(questions) // count : (index + 1) * len(questions) // count]
            shards.append([prompt for variants in own for prompt in variants])
    return shards


def _group(prompt: Prompt) -> tuple[str, str]:
    assert prompt.case is not None
    return prompt.case.group
