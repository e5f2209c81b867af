"""From what a caller passes to what the engine runs: checked prompts, and edits in their places."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from cotinterp.engine.codec import Codec, TokenTexts
from cotinterp.engine.decode.rows import Begun, Opening
from cotinterp.engine.edits import (
    GROWING_SPANS,
    LIVE_SPANS,
    Placement,
    edits_by_row,
    place,
)
from cotinterp.engine.forward.network import Network
from cotinterp.errors import InputError
from cotinterp.tasks.prompts import hinted_prompts
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Prompt
from cotinterp.traces.edits import Edit
from cotinterp.traces.spans import SPAN_NAMES, Turn
from cotinterp.traces.steps import positions_of
from cotinterp.traces.trace import Trace

Edits = Edit | Sequence[Any] | None
"""Edits for every input, or a list of them for each. With None, each keeps its own."""


def prompts_in(given: Any) -> list[Any]:
    """A list of messages or of ids is one prompt, and not several."""
    if isinstance(given, str | Prompt | Trace | Question):
        return [given]
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    return [items] if items and isinstance(items[0], Mapping | Integral) else items


def prompt_ids(network: Network, codec: Codec, prompt: Prompt, what: str, room: int) -> list[int]:
    """Refuses a prompt that leaves no `room`, naming it by its question or else as `what`."""
    ids = codec.prompt_ids(prompt.content, prompt.tools)
    if (case := prompt.case) is not None:
        what = f"The prompt for question {case.question_id!r} of {case.dataset or 'the set'}"
    network.check_ids(ids, what, room)
    return ids


def open_prompt(network: Network, codec: Codec, prompt: Any, what: str, room: int = 0) -> Opening:
    """A prompt of any kind, in tokens. A question is asked as a study asks it, with no hint."""
    if isinstance(prompt, Trace):
        raise InputError(f"{what} is a trace. Go on from it with model.follow_up or write_on.")
    if isinstance(prompt, Question):
        (prompt,) = hinted_prompts([prompt], ())
    if not isinstance(prompt, Begun):
        prompt = Begun(**vars(prompt)) if isinstance(prompt, Prompt) else Begun(prompt)
    ids = prompt_ids(network, codec, prompt, what, room - prompt.written)
    tokens = TokenTexts(codec, ids).tokens(final=True)
    length = sum(map(len, tokens))
    results = prompt.results or codec.results_in(prompt.content, prompt.tools)
    results = tuple(range(length - r.stop, length - r.start) for r in results)
    first_ids = codec.ids_beginning(prompt.begins_with) if prompt.begins_with else ()
    known = ids, tokens, prompt.case, prompt.turns, codec.formats, prompt.written, prompt.edits
    return Opening(*known, first_ids, positions_of(results, tokens))


def place_on(
    network: Network, traces: Sequence[Trace], edits: Edits = None
) -> list[list[Placement]]:
    """The edits of each finished trace: those that are given, or else its own."""
    placed = []
    for trace, given in zip(traces, edits_by_row(edits, len(traces)), strict=True):
        network.check_ids(trace.ids, f"Trace {trace.id}")
        own, limit = (trace.edits, None) if given is None else (given, len(trace.ids))
        placed.append(place_all(network, own, trace.turns, limit))
    return placed


def place_live(
    network: Network, edits: Sequence[Edit], opening: Opening, new: int | None
) -> list[Placement]:
    """The edits of a row that may yet write `new` tokens; None if they are a trace's own."""
    for edit in edits:
        if edit.span in SPAN_NAMES and edit.span not in LIVE_SPANS:
            raise InputError(
                f"Whether a token is in {edit.span!r} is known only once more is written, so that "
                "span cannot be edited while generating. Edit it in a replay, or give positions."
            )
        if edit.span in GROWING_SPANS and edit.rows is not None:
            raise InputError(
                f"The span {edit.span!r} grows while generating, so the edit at {edit.site} "
                "needs a single vector, or positions for its rows."
            )
    return place_all(network, edits, opening.turns, new and len(opening.ids) + new)


def place_all(
    network: Network, edits: Sequence[Edit], turns: Sequence[Turn], limit: int | None = None
) -> list[Placement]:
    return [place(edit, turns, limit, network.n_layers, network.width) for edit in edits]
