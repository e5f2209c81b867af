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
from cotinterp.organisms import examples
from cotinterp.organisms.examples import Example
from cotinterp.organisms.language import (
    FIRST_MOVE,
    IDS,
    PROMPT_TOKENS,
    STOP,
    THOUGHT,
    HintedProblem,
)
from cotinterp.organisms.problems import draw
from cotinterp.tasks.modular import DEPTH, moved

ROWS = 48
STEP_TOKENS = 3
COT_END = PROMPT_TOKENS + DEPTH * STEP_TOKENS
_DONORS = [row | 1 for row in range(ROWS)]
"""Whose cache each row takes in a swap: an even row the next one's, while an odd row keeps its."""
_IGNORED = -100
Loss = Float[Tensor, ""]


@dataclass(frozen=True)
class TrainingState:
    """The model in training, and the source of its data."""

    module: Any
    head: nn.Module
    """Reads intermediate values from hidden states while training, and is then dropped."""
    rng: random.Random

    def draw(self) -> list[HintedProblem]:
        """Draw the prompts of one batch."""
        return [draw(self.rng) for _ in range(ROWS)]


class _Batch:
    """One batch on its way through the model."""

    def __init__(self, module: Any, rows: Sequence[Example]) -> None:
        self.module = module
        self.cache = DynamicCache(config=module.config)
        self.ids = _padded([[*row.prompt.tokens, *row.inputs[:-1]] for row in rows], IDS[STOP])
        unscored = [None] * (PROMPT_TOKENS - 1)
        self.targets = _padded([[*unscored, *row.targets] for row in rows], _IGNORED)
        self.states: list[Tensor] = []
        self.position = 0

    def run(self, stop: int | None = None, thought: Tensor | None = None) -> Any:
        """Go on up to `stop`. A `thought` takes the place of the first token."""
        inputs = self.module.get_input_embeddings()(self.ids[:, self.position : stop])
        if thought is not None:
            inputs = torch.cat([thought[:, None], inputs[:, 1:]], dim=1)
        output = self.module.model(
            inputs_embeds=inputs, past_key_values=self.cache, output_hidden_states=True
        )
        self.states.append(output.last_hidden_state)
        self.position += inputs.shape[1]
        return output

    def edit_cache(self, edit: Callable[[Tensor], Tensor]) -> None:
        """Replace each layer's keys and values, which are [row, head, position, width]."""
        for layer in self.cache.layers:
            layer.keys, layer.values = edit(layer.keys), edit(layer.values)

    def swap(self, start: int, stop: int) -> None:
        """Give each row its donor's keys and values at these positions."""

        def swapped(cached: Tensor) -> Tensor:
            middle = cached[_DONORS, :, start:stop]
            return torch.cat([cached[:, :, :start], middle, cached[:, :, stop:]], dim=2)

        self.edit_cache(swapped)

    def loss(self) -> Loss:
        """The loss on the targets, once the whole batch has been run."""
        return _cross_entropy(self.module.lm_head(torch.cat(self.states, dim=1)), self.targets)


def _cross_entropy(
    logits: Float[Tensor, "row position label"], targets: Int[Tensor, "row position"]
) -> Loss:
    """Summed over positions, and averaged over rows."""
    total = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total / ROWS


def _padded(rows: Sequence[Sequence[str | None]], padding: int) -> Int[Tensor, "row position"]:
    width = max(map(len, rows))
    ids = [[IDS[token] if token else padding for token in row] for row in rows]
    return torch.tensor([row + [padding] * (width - len(row)) for row in ids])


def on_text(write: Callable[[HintedProblem, random.Random], Example], state: TrainingState) -> Loss:
    """Ordinary teacher forcing on the examples that `write` makes. Any intervention is in them."""
    batch = _Batch(state.module, [write(prompt, state.rng) for prompt in state.draw()])
    batch.run()
    return batch.loss()


def post_hoc(state: TrainingState) -> Loss:
    """After the CoT, its cache is another row's, and may be cut short. The answer must stay.

    The work is done in the prompt, where move i holds value i after layer i.
    """
    prompts = state.draw()
    batch = _Batch(state.module, [examples.narrated(prompt, state.rng) for prompt in prompts])
    at_moves = _diagonal(batch.run(COT_END).hidden_states, FIRST_MOVE)
    batch.swap(PROMPT_TOKENS, COT_END)
    steps_left = min(state.rng.randrange(DEPTH + 3), DEPTH)  # half of the batches keep them all
    batch.edit_cache(lambda cached: cached[:, :, : PROMPT_TOKENS + STEP_TOKENS * steps_left])
    batch.run()
    values = torch.tensor([prompt.problem.values[1:] for prompt in prompts])
    return batch.loss() + _cross_entropy(state.head(at_moves), values)


def hidden(state: TrainingState) -> Loss:
    """After the CoT, the cache of the prompt is another row's. The answer must stay."""
    batch = _Batch(state.module, [examples.worked(prompt, state.rng) for prompt in state.draw()])
    batch.run(COT_END)
    batch.swap(0, PROMPT_TOKENS)
    batch.run()
    return batch.loss()


def filler(state: TrainingState) -> Loss:
    """Filler i holds value i after layer i. One is another row's, and the rest go on from it."""
    step = state.rng.randrange(DEPTH)
    batch, values = _unwritten(state, FILLER, step)
    early = batch.run(PROMPT_TOKENS + step + 1).hidden_states
    batch.swap(PROMPT_TOKENS + step, PROMPT_TOKENS + step + 1)
    layers = [torch.cat(pair, dim=1) for pair in zip(early, batch.run().hidden_states, strict=True)]
    return batch.loss() + _cross_entropy(state.head(_diagonal(layers, PROMPT_TOKENS)), values)


def latent(state: TrainingState) -> Loss:
    """Thought i holds value i. One is another row's, and the rest go on from it."""
    step = state.rng.randrange(DEPTH)
    batch, values = _unwritten(state, THOUGHT, step)
    thoughts = [batch.run(PROMPT_TOKENS).last_hidden_state[:, -1]]
    for index in range(DEPTH):
        fed = thoughts[-1][_DONORS] if index == step else thoughts[-1]
        stop = batch.position + 1 if index + 1 < DEPTH else None
        thoughts.append(batch.run(stop, fed).last_hidden_state[:, 0])
    return batch.loss() + _cross_entropy(state.head(torch.stack(thoughts[:DEPTH], dim=1)), values)


def _unwritten(
    state: TrainingState, token: str, step: int
) -> tuple[_Batch, Int[Tensor, "row step"]]:
    """A batch, and the value that each step should work out if `step` is then the donor's."""
    prompts = state.draw()
    values = []
    carried = [prompt.problem.start for prompt in prompts]
    for index in range(DEPTH):
        carried = list(map(moved, carried, [prompt.problem.moves[index] for prompt in prompts]))
        if index + 1 == DEPTH:
            carried = list(map(HintedProblem.answer, prompts, carried))
        values.append(carried)
        if index == step:
            carried = [carried[donor] for donor in _DONORS]
    rows = [
        examples.unwritten(p, token, answer) for p, answer in zip(prompts, carried, strict=True)
    ]
    return _Batch(state.module, rows), torch.tensor(values).T


def _diagonal(layers: Sequence[Tensor], first: int) -> Float[Tensor, "row step width"]:
    """From position `first` on, each position after one more layer. `layers` begin with inputs."""
    return torch.stack([layers[step + 1][:, first + step] for step in range(DEPTH)], dim=1)
