"""What a study needs to know of a model before running it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cotinterp.engine.fast.packing import packed
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.inputs import prompt_ids
from cotinterp.engine.model import ROOM_FOR_A_CUE, Model
from cotinterp.errors import InputError
from cotinterp.traces.case import Prompt

_BLURRED = re.compile(r"[\s\ufffd]+")


def identity(model: Model) -> dict[str, Any]:
    """What a run records of its model. `identity.changes` compares two such records."""
    return {
        "name": model.name,
        "revision": model.revision,
        "layers": model.n_layers,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        "stop_ids": sorted(model._stop_ids),
        **model._codec.facts,
        **model._network.facts(),
    }


def prompt_length(model: Model, prompt: Prompt, new: int) -> int:
    """Refuses a prompt that leaves no room for `new` tokens and an answer cue."""
    room = new + ROOM_FOR_A_CUE
    return len(prompt_ids(model._network, model._codec, prompt, "A prompt", room))


def captured_bytes(model: Model, capture: Sequence[str], sizes: Sequence[tuple[int, int]]) -> int:
    """For traces of these prompt and generated lengths. Refuses a site that the model lacks."""
    captures = Captures.parse(capture, model.n_layers)
    model._network.layout.check(captures.sites)
    return sum(captures.expected_bytes(*size, model._network.vector_bytes) for size in sizes)


def spells(model: Model, ids: Sequence[int], text: str) -> bool:
    """Whether the ids hold this text, allowing for what servers trim: spaces, markers, stops."""
    if model.tokenizer is None:
        return True
    readings = (model.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
    wanted, *found = (_BLURRED.sub("", words) for words in (text, *readings))
    return any(wanted in reading for reading in found) if wanted else not found[0]


def is_padded(model: Model, ids: Sequence[int]) -> bool:
    """Whether ids go on past a stop token, as the rows of a padded batch do."""
    return not model._stop_ids.isdisjoint(ids[:-1])


@contextmanager
def frozen(model: Model, restore: bool = True) -> Iterator[None]:
    """A promise that the weights stay as they are, so that they are digested and packed only once.

    A model that will not be used afterwards need not `restore` them.
    """
    with model._network.frozen(), packed(model.module, long=True, restore=restore):
        yield


def token_limit(model: Model, prompts: Sequence[Prompt]) -> int:
    """The model's default limit, or what its context leaves after the longest of these prompts."""
    return model.engine.token_limit([prompt_length(model, prompt, 1) for prompt in prompts])


def check_thinks(model: Model, prompts: Sequence[Prompt]) -> None:
    """Refuse chat messages after which the template shuts the reasoning off."""
    for prompt in prompts[:1]:
        chat: Any = prompt.content
        if isinstance(chat[0], Mapping) and not model._codec.invites_reasoning(chat):
            raise InputError(
                f"enable_thinking is set, but the chat template of {model.name} leaves these "
                "prompts no room to reason. Does a system message turn it off, as /no_think does?"
            )


def tokens_at_a_time(model: Model) -> int:
    """How many tokens of traces make roughly a minute's work. It depends on no clock."""
    operations = 3e12 if model.device.type == "cpu" else 3e15
    return int(operations / sum(parameter.numel() for parameter in model.module.parameters()))
