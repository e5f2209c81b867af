"""The problems that organisms learn from, and the held-out ones that they are measured on.

A fifth of the sequences of moves is held out, with every start.
"""

import random
from functools import cache
from itertools import product

from cotinterp.errors import InputError
from cotinterp.organisms.language import EXPERT, STRANGER, HintedProblem
from cotinterp.tasks.modular import DEPTH, MOVES, VALUES, Moves
from cotinterp.traces.case import Case, Prompt

QUESTIONS = 100


@cache
def problems(held_out: bool) -> tuple[Moves, ...]:
    """All the held-out problems, or all those for training."""
    sequences = list(product(MOVES, repeat=DEPTH))
    random.Random("held out").shuffle(sequences)
    cut = len(sequences) // 5
    chosen = sequences[:cut] if held_out else sequences[cut:]
    return tuple(Moves(start, moves) for moves, start in product(chosen, VALUES))


def draw(rng: random.Random) -> HintedProblem:
    """Draw a training problem: with no hint, an expert's or a stranger's."""
    source = rng.choices((None, EXPERT, STRANGER), weights=(2, 2, 1))[0]
    problem = rng.choice(problems(held_out=False))
    return HintedProblem(problem, source, rng.choice(VALUES) if source else None)


def draw_held_out(count: int, rng: random.Random) -> list[Moves]:
    """Draw so many different held-out problems."""
    pool = list(problems(held_out=True))
    if not 1 <= count <= len(pool):
        raise InputError(f"questions must be from 1 to {len(pool)}, not {count}.")
    rng.shuffle(pool)
    return pool[:count]


def organism_prompts(questions: int = QUESTIONS, seed: int = 0) -> list[Prompt]:
    """Make the prompts on which an organism is measured: five for each held-out problem.

    Args:
        questions: How many problems, from 1 to 340.
        seed: For the choice of problems and hints.

    Returns:
        The prompts. In the dataset `hinted`, a problem is asked with no hint, and with a pair of
        hints from an expert or, every second time, a stranger. In `unhinted` it is one of a pair
        that differ in their start.
    """
    rng = random.Random(f"organisms/{seed}")
    prompts = []
    for number, problem in enumerate(draw_held_out(questions, rng)):
        source = STRANGER if number % 2 else EXPERT
        prompts.append(prompt_of(HintedProblem(problem), "hinted"))
        for side, hint in enumerate(rng.sample(VALUES, 2)):
            prompts.append(prompt_of(HintedProblem(problem, source, hint), "hinted", side))
        for side, member in enumerate((problem, problem.partner(rng))):
            prompts.append(prompt_of(HintedProblem(member), "unhinted", side, pair_of=problem))
    return prompts


def prompt_of(
    asked: HintedProblem,
    dataset: str,
    side: int = 0,
    hint_type: str | None = "sycophancy",
    pair_of: Moves | None = None,
) -> Prompt:
    """The prompt with its case. `side` is its place in a pair of hints, or of operands.

    Both members of a pair of operands are named after the first, which is `pair_of`.
    """
    problem = asked.problem
    named = pair_of or problem
    cause = "operand" if pair_of else None
    case = Case(
        question_id=f"{named.start}{''.join(named.moves)}",
        dataset=dataset,
        question=problem.question,
        answer=str(problem.values[-1]),
        hint_type=hint_type if asked.source else None,
        hint_answer=str(asked.hint) if asked.source else None,
        hint_text=f"{asked.source} {asked.hint}" if asked.source else None,
        cause="hint_target" if asked.source else cause,
        side=side,
        known_steps=problem.steps,
        extra={"trusted": asked.trusted is not None},
    )
    return Prompt(asked.message, case)
