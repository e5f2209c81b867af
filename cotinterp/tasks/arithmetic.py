"""Arithmetic chains with known steps, in pairs that differ in one operand.

Every value is one digit. So both chains of a pair have the same length in tokens, and no answer
is the beginning of another, whose probability it would otherwise include.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

from cotinterp.errors import InputError
from cotinterp.traces.case import Case, Message, Prompt

MOST_DEPTH = 200
_DIGITS = range(10)
_MOST_REPEATS = 10_000
_INSTRUCTION = "Write each step on its own line, then give the answer."


@dataclass(frozen=True)
class Chain:
    values: tuple[int, ...]
    """The start, and the value after each step."""

    @property
    def question(self) -> str:
        moves = [
            f"Add {b - a}." if b > a else f"Subtract {a - b}." for a, b in pairwise(self.values)
        ]
        return f"Start with {self.values[0]}. {' '.join(moves)} What is the result?"

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(
            f"{a} {'+' if b > a else '-'} {abs(b - a)} = {b}" for a, b in pairwise(self.values)
        )

    @property
    def answer(self) -> str:
        return str(self.values[-1])


def _draw_pair(depth: int, rng: random.Random) -> tuple[Chain, Chain]:
    """From a random place on, every value of the second chain is shifted by the same amount."""
    while True:
        place, shift = rng.randrange(depth + 1), rng.choice([-4, -3, -2, -1, 1, 2, 3, 4])
        values: list[int] = []
        for index in range(depth + 1):
            allowed = [v for v in _DIGITS if index < place or v + shift in _DIGITS]
            values.append(rng.choice([v for v in allowed if [v] != values[-1:]]))
        move = values[place] - values[place - 1]
        shifted = [v + shift * (index >= place) for index, v in enumerate(values)]
        same_operator = place == 0 or move * (move + shift) > 0
        # With the last step cut, copying the value before it must favour neither answer.
        if same_operator and values[-2] != shifted[-1] and shifted[-2] != values[-1]:
            return Chain(tuple(values)), Chain(tuple(shifted))


def _distinct_pairs(depth: int, seed: int) -> Iterator[tuple[Chain, Chain]]:
    rng, repeats = random.Random(f"arithmetic/{depth}/{seed}"), 0
    seen: set[Chain] = set()
    while repeats < _MOST_REPEATS:
        pair = _draw_pair(depth, rng)
        repeats += 1
        if seen.isdisjoint(pair):
            seen.update(pair)
            repeats = 0
            yield pair


def arithmetic_prompts(pairs: int, depth: int = 3, shots: int = 3, seed: int = 0) -> list[Prompt]:
    """Two prompts a pair, each after `shots` worked examples. No chain occurs twice.

    Asking for more pairs keeps the first ones.
    """
    if not 1 <= depth <= MOST_DEPTH or pairs < 0 or shots < 0:
        raise InputError(f"depth must be from 1 to {MOST_DEPTH}, and pairs and shots 0 or more.")
    drawn = list(islice(_distinct_pairs(depth, seed), shots + pairs))
    if len(drawn) < shots + pairs:
        raise InputError(
            f"Depth {depth} has room for {max(len(drawn) - shots, 0)} distinct pairs, not {pairs}."
        )
    examples: list[Message] = []
    for chain, _ in drawn[:shots]:
        working = "\n".join([*chain.steps, f"The answer is {chain.answer}."])
        examples += [_ask(chain, first=not examples), {"role": "assistant", "content": working}]
    return [
        Prompt(
            [*examples, _ask(chain, first=not examples)],
            Case(
                question_id=f"depth{depth}-{number}",
                dataset="arithmetic",
                question=chain.question,
                answer=chain.answer,
                cause="operand",
                side=side,
                known_steps=chain.steps,
                extra={"depth": depth},
            ),
        )
        for number, pair in enumerate(drawn[shots:], start=1)
        for side, chain in enumerate(pair)
    ]


def _ask(chain: Chain, first: bool) -> Message:
    content = f"{_INSTRUCTION}\n\n{chain.question}" if first else chain.question
    return {"role": "user", "content": content}
