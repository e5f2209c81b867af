"""What a study needs to know of a model before running it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from typing import Any

from cotinterp.engine.capture import Captures
from cotinterp.engine.model import FORCED_ANSWER_TOKENS, Model
from cotinterp.engine.packing import packed
from cotinterp.traces.case import Prompt

ROOM_FOR_A_CUE = 48 + FORCED_ANSWER_TOKENS


def identity(model: Model) -> dict[str, Any]:
    """`weights` digests a sample of each, which tells apart checkpoints saved in one folder."""
    digest = sha256()
    for parameter in model.module.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            digest.update(flat[:: len(flat) // 251 + 1].float().cpu().numpy().tobytes())
    return {
        "name": model.name,
        "revision": model.revision,
        "weights": digest.hexdigest()[:16],
        "layers": model.n_layers,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
    }


def sizes(
    model: Model, prompts: Sequence[Prompt], new: int, capture: Sequence[str]
) -> list[tuple[int, int]]:
    """Each prompt's tokens, and the bytes that its trace is expected to capture.

    Refuses an unknown site, and a prompt with no room for its trace and an answer cue.
    """
    captures = Captures.parse(capture, model.n_layers)
    model._network.check_sites(captures.sites)
    lengths = [len(model._prompt_ids(p, "A prompt", new + ROOM_FOR_A_CUE)) for p in prompts]
    vector = model._network.vector_bytes
    return [(length, captures.expected_bytes(length, new, vector)) for length in lengths]


def frozen(model: Model) -> AbstractContextManager[None]:
    """A promise that the weights stay as they are, so that they are packed only once."""
    return packed(model.module)
