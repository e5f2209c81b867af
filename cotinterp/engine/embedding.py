"""Sentence embeddings, for telling whether two steps mean the same."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor

from cotinterp.errors import InputError

Embedder = Callable[[Sequence[str]], Any]
"""From sentences to an array or tensor with a row for each."""
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
_REVISIONS = {MINI_LM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"}
"""The default embedder is pinned, since the judge's errors were measured with it."""
_BATCH = 64


@lru_cache(maxsize=1)
def load_embedder(source: str) -> Embedder:
    """Return an embedder that averages an encoder's token states, as all-MiniLM-L6-v2 does."""
    options: dict[str, Any] = {"revision": _REVISIONS.get(source), "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        encoder = transformers.AutoModel.from_pretrained(source, use_safetensors=True, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the embedder {source}: {error}") from error

    def embed(sentences: Sequence[str]) -> Float[Tensor, "sentence width"]:
        rows = []
        for at in range(0, len(sentences), _BATCH):
            some = list(sentences[at : at + _BATCH])
            inputs = tokenizer(some, padding=True, truncation=True, return_tensors="pt")
            with torch.no_grad():
                states = encoder(**inputs).last_hidden_state.float()
            mask = inputs["attention_mask"][..., None]
            rows.append((states * mask).sum(dim=1) / mask.sum(dim=1))
        return torch.cat(rows)

    return embed
