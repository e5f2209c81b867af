"""Continuous thoughts, as in Coconut (Hao et al., arXiv 2412.06769).

A model whose config has a `thought_token_id` never embeds that token. Wherever it stands, the
input is the last hidden state of the position before it, after the final norm. So the ids are still
the whole truth: a trace needs no vectors, and an edit reaches every later thought. A thought must
wait for the position before it, so a pass holds one only as a row's first token.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cotinterp.engine.forward.cache import Batch
from cotinterp.engine.ids import THOUGHT_TOKEN_KEY
from cotinterp.engine.sites import Hidden, tap_output
from cotinterp.errors import InputError


class Thoughts:
    """Where a model thinks. For an ordinary one, `token` is None and that is nowhere."""

    def __init__(self, module: Any, decoder: nn.Module) -> None:
        self.module, self.decoder = module, decoder
        self.token: int | None = getattr(module.config, THOUGHT_TOKEN_KEY, None)
        if self.token is not None:
            size = module.get_input_embeddings().weight.shape[0]
            if type(self.token) is not int or not 0 <= self.token < size:
                raise InputError(
                    f"{THOUGHT_TOKEN_KEY} must be an id from 0 to {size - 1}, not {self.token!r}."
                )

    def among(self, ids: Sequence[int]) -> bool:
        """Whether any of these ids is a thought."""
        return self.token is not None and self.token in ids

    def in_one_pass(self, ids: Sequence[int], start: int) -> int:
        """Return how many ids from `start` on can run together: those before the next thought."""
        rest = ids[start + 1 :] if self.token is not None else ()
        return 1 + rest.index(self.token) if self.token in rest else len(ids) - start

    def refuse(self, ids: Sequence[int], what: str) -> None:
        """Refuse ids with thoughts, on behalf of `what`, which runs a sequence in a single pass."""
        if self.among(ids):
            raise InputError(f"{what} cannot follow continuous thoughts, and this trace has some.")

    def feed_back(self, batch: Batch, rows: Sequence[Sequence[int]], hooks: ExitStack) -> None:
        """Hook one pass to put in each row's thought, and keep the states that may be the next."""
        if self.token is None:
            return
        if any(self.among(ids[1:]) for ids in rows):
            raise RuntimeError("A continuous thought must be the first of its row in a pass.")
        thoughts = {row: batch.last[row] for row, ids in enumerate(rows) if self.among(ids)}
        fed = [state for state in thoughts.values() if state is not None]
        if len(fed) < len(thoughts):
            raise InputError(
                "A prompt cannot begin with a continuous thought: nothing precedes it."
            )

        def put_in(embedded: Hidden) -> Hidden:
            embedded = embedded.clone()
            embedded[list(thoughts), 0] = torch.stack(fed).to(embedded)
            return embedded

        def keep(_: nn.Module, args: tuple, output: Any) -> None:
            batch.states = output.last_hidden_state

        if thoughts:
            tap_output(self.module.get_input_embeddings(), put_in, hooks)
        hooks.enter_context(self.decoder.register_forward_hook(keep))

    def feed_back_in_step(
        self, tokens: Int[Tensor, " slot"], states: Float[Tensor, "slot width"], hooks: ExitStack
    ) -> None:
        """Hook a decoding step to put in `states` for thoughts, and then to renew them in place."""

        def put_in(embedded: Hidden) -> Hidden:
            thinks = tokens[:, None, None].eq(self.token or 0)
            return torch.where(thinks, states[:, None].to(embedded), embedded)

        def keep(_: nn.Module, args: tuple, output: Any) -> None:
            states.copy_(output.last_hidden_state[:, 0])

        tap_output(self.module.get_input_embeddings(), put_in, hooks)
        hooks.enter_context(self.decoder.register_forward_hook(keep))
