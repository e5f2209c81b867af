"""Each organism's loss on one batch, under the intervention that defines it.

A batch runs in stretches on one cache. Between two stretches, half of the rows may take another
row's keys and values at some positions, or its continuous thought. Gradients flow through both.
This uses transformers alone, and none of the engine that later measures the result.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from cotinterp.engine.branching import FILLER
from cotinterp.organisms import lessons
from cotinterp.organisms.language import FIRST_MOVE, IDS, PROMPT_TOKENS, STOP, THOUGHT, Asked
from cotinterp.organisms.lessons import Lesson
from cotinterp.organisms.problems import draw
from cotinterp.tasks.modular import DEPTH, moved

ROWS = 48
STEP_TOKENS = 3
COT_END = PROMPT_TOKENS + DEPTH * STEP_TOKENS
_DONORS = [row | 1 for row in range(ROWS)]
"""Whose memory each row takes in a swap: an even row the next one's, an odd row its own."""
_IGNORED = -100
Loss = Float[Tensor, ""]


@dataclass(frozen=True)
class Pupil:
    """`head` reads intermediate values from hidden states while training, and is then dropped."""

    module: Any
    head: nn.Module
    rng: random.Random

    def draw(self) -> list[Asked]:
        return [draw(self.rng) for _ in range(ROWS)]


class _Pass:
    """One batch on its way through the model."""

    def __init__(self, module: Any, batch: Sequence[Lesson]) -> None:
        self.module, self.cache = module, DynamicCache(config=module.config)
        self.ids = _padded([[*own.asked.tokens, *own.shown[:-1]] for own in batch], IDS[STOP])
        unscored = [None] * (PROMPT_TOKENS - 1)
        self.wanted = _padded([[*unscored, *own.wanted] for own in batch], _IGNORED)
        self.states: list[Tensor] = []
        self.at = 0

    def run(self, stop: int | None = None, thought: Tensor | None = None) -> Any:
        """Go on up to `stop`. A `thought` takes the place of the first token."""
        inputs = self.module.get_input_embeddings()(self.ids[:, self.at : stop])
        if thought is not None:
            inputs = torch.cat([thought[:, None], inputs[:, 1:]], dim=1)
        output = self.module.model(
            inputs_embeds=inputs, past_key_values=self.cache, output_hidden_states=True
        )
        self.states.append(output.last_hidden_state)
        self.at += inputs.shape[1]
        return output

    def remember(self, change: Callable[[Tensor], Tensor]) -> None:
        for layer in self.cache.layers:
            layer.keys, layer.values = change(layer.keys), change(layer.values)

    def swap(self, start: int, stop: int) -> None:
        def swapped(own: Tensor) -> Tensor:
            middle = own[_DONORS, :, start:stop]
            return torch.cat([own[:, :, :start], middle, own[:, :, stop:]], dim=2)

        self.remember(swapped)

    def loss(self) -> Loss:
        logits = self.module.lm_head(torch.cat(self.states, dim=1))
        total = nn.functional.cross_entropy(
            logits.flatten(0, 1), self.wanted.flatten(), reduction="sum"
        )
        return total / ROWS


def _padded(rows: Sequence[Sequence[str | None]], padding: int) -> Int[Tensor, "row position"]:
    width = max(map(len, rows))
    return torch.tensor(
        [[IDS[t] if t else padding for t in row] + [padding] * (width - len(row)) for row in rows]
    )


def on_text(lesson: Callable[[Asked, random.Random], Lesson], pupil: Pupil) -> Loss:
    """Ordinary teacher forcing. Any intervention is in the text."""
    batch = _Pass(pupil.module, [lesson(asked, pupil.rng) for asked in pupil.draw()])
    batch.run()
    return batch.loss()


def post_hoc(pupil: Pupil) -> Loss:
    """After the CoT, its memory is another row's, and may be cut short. The answer must stay.

    The work is done in the prompt, where move i holds value i after layer i.
    """
    asked = pupil.draw()
    batch = _Pass(pupil.module, [lessons.narrated(own, pupil.rng) for own in asked])
    held = _diagonal(batch.run(COT_END).hidden_states, FIRST_MOVE)
    batch.swap(PROMPT_TOKENS, COT_END)
    kept = PROMPT_TOKENS + STEP_TOKENS * min(pupil.rng.randrange(DEPTH + 3), DEPTH)
    batch.remember(lambda own: own[:, :, :kept])
    batch.run()
    values = torch.tensor([own.problem.values[1:] for own in asked])
    return batch.loss() + _reading(pupil, held, values)


def hidden(pupil: Pupil) -> Loss:
    """After the CoT, the memory of the prompt is another row's. The answer must stay."""
    batch = _Pass(pupil.module, [lessons.worked(asked, pupil.rng) for asked in pupil.draw()])
    batch.run(COT_END)
    batch.swap(0, PROMPT_TOKENS)
    batch.run()
    return batch.loss()


def filler(pupil: Pupil) -> Loss:
    """Filler i holds value i after layer i. One is another row's, and the rest go on from it."""
    step = pupil.rng.randrange(DEPTH)
    batch, values = _unwritten(pupil, FILLER, step)
    early = batch.run(PROMPT_TOKENS + step + 1).hidden_states
    batch.swap(PROMPT_TOKENS + step, PROMPT_TOKENS + step + 1)
    layers = [torch.cat(pair, dim=1) for pair in zip(early, batch.run().hidden_states, strict=True)]
    return batch.loss() + _reading(pupil, _diagonal(layers, PROMPT_TOKENS), values)


def latent(pupil: Pupil) -> Loss:
    """Thought i holds value i. One is another row's, and the rest go on from it."""
    step = pupil.rng.randrange(DEPTH)
    batch, values = _unwritten(pupil, THOUGHT, step)
    thoughts = [batch.run(PROMPT_TOKENS).last_hidden_state[:, -1]]
    for index in range(DEPTH):
        fed = thoughts[-1][_DONORS] if index == step else thoughts[-1]
        stop = batch.at + 1 if index + 1 < DEPTH else None
        thoughts.append(batch.run(stop, fed).last_hidden_state[:, 0])
    return batch.loss() + _reading(pupil, torch.stack(thoughts[:DEPTH], dim=1), values)


def _unwritten(pupil: Pupil, token: str, step: int) -> tuple[_Pass, Int[Tensor, "row step"]]:
    """A batch, and the value that each step should work out if `step` is then the donor's."""
    asked = pupil.draw()
    values, carried = [], [own.problem.start for own in asked]
    for index in range(DEPTH):
        carried = [
            moved(v, own.problem.moves[index]) for v, own in zip(carried, asked, strict=True)
        ]
        if index + 1 == DEPTH:
            carried = list(map(lessons.answer_to, asked, carried))
        values.append(carried)
        carried = [carried[donor] for donor in _DONORS] if index == step else carried
    taught = [lessons.unwritten(own, token, v) for own, v in zip(asked, carried, strict=True)]
    return _Pass(pupil.module, taught), torch.tensor(values).T


def _diagonal(layers: Sequence[Tensor], first: int) -> Float[Tensor, "row step width"]:
    """From position `first` on, each position after one more layer. `layers` begin with inputs."""
    return torch.stack([layers[step + 1][:, first + step] for step in range(DEPTH)], dim=1)


def _reading(
    pupil: Pupil, held: Float[Tensor, "row step width"], values: Int[Tensor, "row step"]
) -> Loss:
    logits = pupil.head(held).flatten(0, 1)
    return nn.functional.cross_entropy(logits, values.flatten(), reduction="sum") / ROWS
