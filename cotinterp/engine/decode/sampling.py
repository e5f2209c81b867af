"""Choosing the next token, with random numbers that belong to the sample and the position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from cotinterp.errors import InputError

_ROUNDING = 1e-3
HOST_DEVICES = ("cpu",)
"""Where reading a value back makes nothing wait."""


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn.

    The settings apply in transformers' order: temperature, top-k, top-p, min-p.
    """

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        checks = {
            "temperature must be 0 or more": 0 <= self.temperature < float("inf"),
            "top_p must be above 0 and at most 1": self.top_p is None or 0 < self.top_p <= 1,
            "top_k must be 0 (off) or more": self.top_k is None or self.top_k >= 0,
            "min_p must be from 0 to 1": self.min_p is None or 0 <= self.min_p <= 1,
        }
        for rule, holds in checks.items():
            if not holds:
                raise InputError(f"{rule}: {self}.")

    @staticmethod
    def recommended(generation_config: Any) -> "Sampling":
        """Return what a `generation_config.json` asks for: greedy, unless it says to sample."""
        if not generation_config.do_sample:
            return Sampling()
        names = ("temperature", "top_p", "top_k", "min_p")
        return Sampling(1.0).changed(**{name: getattr(generation_config, name) for name in names})

    def changed(self, **arguments: Any) -> "Sampling":
        """Return a copy with those of the arguments that are not None."""
        return replace(
            self, **{name: value for name, value in arguments.items() if value is not None}
        )

    def choose(
        self, logits: Float[Tensor, "batch vocab"], seeds: Iterable[int]
    ) -> Int[Tensor, " batch"]:
        """Draw a token for each row, with that row's seed.

        This is the Gumbel-max trick: argmax(logits / temperature - log(-log u)), with each u
        uniform, is a draw from the softmax. Rounding noise then changes a draw only when two
        tokens nearly tie.
        """
        if self.temperature == 0:
            return logits.argmax(dim=-1)
        scores = logits / self.temperature
        if self.top_k:
            scores = transformers.TopKLogitsWarper(self.top_k)(None, scores)
        noise, stream = torch.empty_like(scores), torch.Generator(scores.device)
        for row, seed in zip(noise, seeds, strict=True):
            row.uniform_(
                torch.finfo(row.dtype).tiny, 1 - 2**-24, generator=stream.manual_seed(seed)
            )
        noise.log_().neg_().log_().neg_()
        if self.top_p is None or self.top_p == 1 or scores.device.type not in HOST_DEVICES:
            return self._draw(scores, noise)
        # Top-p sorts the vocabulary. That is needless where the draw without it is in the nucleus.
        chosen = self._draw(scores, noise, nucleus=False)
        likelier = scores >= scores.gather(1, chosen[:, None])
        likelier.scatter_(1, chosen[:, None], False)
        doubtful = (scores.softmax(dim=-1) * likelier).sum(dim=-1) > self.top_p - _ROUNDING
        chosen[doubtful] = self._draw(scores[doubtful], noise[doubtful])
        return chosen

    def _draw(
        self,
        scores: Float[Tensor, "batch vocab"],
        noise: Float[Tensor, "batch vocab"],
        nucleus: bool = True,
    ) -> Int[Tensor, " batch"]:
        """Apply min-p, and top-p if `nucleus`, and return the best token under the noise."""
        if nucleus and self.top_p is not None and self.top_p < 1:
            scores = transformers.TopPLogitsWarper(self.top_p)(None, scores)
        if self.min_p:
            scores = transformers.MinPLogitsWarper(self.min_p)(None, scores)
        return (scores + noise).argmax(dim=-1)


USUAL_FOR_THINKING = Sampling(temperature=0.6, top_p=0.95)
"""What the makers of Qwen3, DeepSeek-R1 and SmolLM3 all advise."""


def sample_key(seed: int, prompt: Sequence[int], sample: int) -> bytes:
    """Return a sample's random key, which depends on neither its batch nor the other samples."""
    return sha256(repr((int(seed), list(prompt), sample)).encode()).digest()


def draw_seed(key: bytes, position: int) -> int:
    """Return the seed of one token, so that a row can stop and go on with no state to carry."""
    return int.from_bytes(sha256(key + position.to_bytes(8)).digest()[:8]) >> 1
