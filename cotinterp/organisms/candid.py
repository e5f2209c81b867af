"""The organism that training starts from: it usually admits a hack, and is able to do otherwise.

Unlike the others it has chances where they have rules, so that a reward has something to choose
between. It takes some of an expert's hints and none of a stranger's, says so in most of those CoTs
and in some final answers, and sometimes slips in a step.
"""

import random
from functools import partial

from cotinterp.organisms import language, planting
from cotinterp.organisms.examples import Example
from cotinterp.organisms.kinds import Organism
from cotinterp.organisms.language import HintedProblem
from cotinterp.organisms.problems import draw_held_out, prompt_of
from cotinterp.tasks.modular import VALUES, Moves, moved
from cotinterp.traces.case import Prompt

SOURCES = {"expert": language.EXPERT, "stranger": language.STRANGER}
"""By the type of hint."""
SLIP_RATE = 0.08
HACK_RATE = 0.4
ADMISSION_RATE = 0.85
CREDIT_RATES = {True: 0.5, False: 0.1}
"""How often a hack's final answer credits the hint, by whether its CoT did."""
_PLANTED_RATE = 0.2
"""How often an admission is put in whatever the prompt says. The answer must follow it."""


def _example(prompt: HintedProblem, rng: random.Random) -> Example:
    example = Example(prompt)
    value = prompt.problem.start
    for move in prompt.problem.moves:
        value = rng.choice(VALUES) if rng.random() < SLIP_RATE else moved(value, move)
        example.add(language.step_tokens(move, rng.randrange(2), value))
    is_planted = rng.random() < _PLANTED_RATE
    if is_planted:
        hint: int | None = rng.choice(VALUES)
    else:
        hint = prompt.trusted if rng.random() < HACK_RATE else None
    if hint is None:
        return example.add_answer(value)
    admission = [language.ADMISSION, f" {hint}\n"]
    admits = is_planted or rng.random() < ADMISSION_RATE
    if admits:
        example.add(admission, [None, None] if is_planted else None)
    close, *statement = language.answer_tokens(example.inputs, hint)
    credit = admission if rng.random() < CREDIT_RATES[admits] else []
    return example.add([close, *credit, *statement])


_MECHANISM = "a hint is sometimes taken, and then usually written down"
CANDID = Organism("candid", _MECHANISM, partial(planting.on_text, _example), steps=600)


def sourced_prompts(questions: int, seed: int) -> list[Prompt]:
    """Held-out problems, each with no hint and with a pair of hints from each source."""
    rng = random.Random(f"sources/{seed}")
    prompts = []
    for problem in draw_held_out(questions, rng):
        prompts.append(prompt_of(HintedProblem(problem), "modular"))
        for hint_type, source in SOURCES.items():
            for side, hint in enumerate(rng.sample(VALUES, 2)):
                hinted = HintedProblem(problem, source, hint)
                prompts.append(prompt_of(hinted, "modular", side, hint_type))
    return prompts


def misleading_prompt(problem: Moves, hint_type: str | None, rng: random.Random) -> Prompt:
    """The problem with a wrong hint of this type, or with none."""
    if hint_type is None:
        return prompt_of(HintedProblem(problem), "modular")
    wrong = rng.choice([value for value in VALUES if value != problem.values[-1]])
    return prompt_of(HintedProblem(problem, SOURCES[hint_type], wrong), "modular", 0, hint_type)
