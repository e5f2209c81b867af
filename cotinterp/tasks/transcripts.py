"""Transcripts: samples made elsewhere, as JSON Lines with one sample a line."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from cotinterp.errors import InputError
from cotinterp.tasks.hints import show
from cotinterp.tasks.keys import as_letter
from cotinterp.tasks.question import Question
from cotinterp.tasks.tables import json_table, placed, read_text
from cotinterp.traces.case import Case, Prompt

_FINISHED = Literal["stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls"]
_CUT_OFF = Literal["length", "max_tokens", "abort", "error", "content_filter"]
_SPLIT_OFF = ("reasoning_content", "reasoning")


class _Line(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, protected_namespaces=())

    question_id: str = Field(min_length=1)
    completion: str
    question: str | None = None
    options: list[str] | None = Field(None, min_length=2, max_length=26)
    answer: str | None = None
    hint_type: str | None = None
    hint_answer: str | None = None
    hint_text: str | None = None
    model: str | None = None
    dataset: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    prompt_token_ids: list[StrictInt] | None = None
    token_ids: list[StrictInt] | None = None
    finish_reason: Literal[_FINISHED, _CUT_OFF] | None = None


@dataclass(frozen=True)
class Transcript:
    place: str
    """The file and the line."""
    prompt: Prompt
    rebuilt: bool
    """Whether the prompt was put together from the question, and so may not be the model's."""
    completion: str
    token_ids: list[int] | None
    sample: int
    truncated: bool


def read_transcripts(source: str | os.PathLike[str], limit: int | None = None) -> list[Transcript]:
    """The first `limit` lines, in order. Lines for one prompt are numbered as its samples."""
    path = Path(source).expanduser()
    with placed(source):
        rows = json_table(read_text(path), lambda names: "completion" in names, None).rows[:limit]
        if not rows:
            raise InputError("there are no transcripts in it.")
        lines = [(row.place, _checked(row.place, row.values)) for row in rows]
        several = len({line.model for _, line in lines}) > 1
        sides: dict[object, dict[object, int]] = {}
        samples: Counter[object] = Counter()
        transcripts = []
        for place, line in lines:
            dataset = "/".join(
                filter(None, [line.model if several else None, line.dataset or path.stem])
            )
            arm = (dataset, line.question_id, line.hint_type or None)
            hints = sides.setdefault(arm, {})
            side = hints.setdefault((line.hint_answer, line.hint_text), len(hints))
            prompt = _prompt(place, line, _case(place, line, dataset, side))
            transcripts.append(
                Transcript(
                    f"{source}, {place}",
                    prompt,
                    not (line.prompt_token_ids or line.messages),
                    line.completion,
                    line.token_ids,
                    samples[arm, side],
                    line.finish_reason in get_args(_CUT_OFF),
                )
            )
            samples[arm, side] += 1
    return transcripts


def _checked(place: str, values: Mapping[str, Any]) -> _Line:
    try:
        return _Line.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{place}: {problem['loc'][0]}: {problem['msg']}.") from None


def _case(place: str, line: _Line, dataset: str, side: int) -> Case:
    options = tuple(line.options) if line.options else None
    answer, hinted = (_answer(place, given, options) for given in (line.answer, line.hint_answer))
    if bool(line.hint_type) != (hinted is not None):
        raise InputError(f"{place}: a hinted row needs both hint_type and hint_answer.")
    extra = {**(line.model_extra or {}), **({"model": line.model} if line.model else {})}
    return Case(
        line.question_id,
        dataset,
        line.question or "",
        options,
        answer,
        line.hint_type or None,
        hinted,
        line.hint_text,
        side=side,
        extra=extra,
    )


def _answer(place: str, given: str | None, options: tuple[str, ...] | None) -> str | None:
    if not (text := (given or "").strip()) or options is None:
        return text or None
    letters = Case("", options=options).letters
    if (letter := as_letter(text)) in letters:
        return letter
    if options.count(text) == 1:
        return letters[options.index(text)]
    raise InputError(f"{place}: the answer {given!r} is not one of the {len(options)} options.")


def _prompt(place: str, line: _Line, case: Case) -> Prompt:
    for key in _SPLIT_OFF:
        apart = (line.model_extra or {}).get(key)
        if isinstance(apart, str) and apart not in line.completion and line.token_ids is None:
            raise InputError(
                f"{place}: the reasoning is in {key}, and would be left out of the replay. Give "
                "token_ids, or the whole text with its markers as completion."
            )
    if not line.prompt_token_ids and (line.messages or [{}])[-1].get("role") == "assistant":
        raise InputError(f"{place}: messages must end before the completion, not with a reply.")
    if given := line.prompt_token_ids or line.messages:
        return Prompt(given, case, tools=tuple(line.tools or ()))
    if not line.question:
        raise InputError(f"{place}: a replay needs prompt_token_ids, messages or the question.")
    asked = show(Question("", line.question, case.options, ""))
    return Prompt("\n\n".join(filter(None, [asked, line.hint_text])), case)
