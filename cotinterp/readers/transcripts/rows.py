"""One row of the transcript format, checked."""

import json
import re
from collections.abc import Mapping
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from cotinterp.errors import InputError
from cotinterp.readers.columns import check_spelling, fold, is_usual
from cotinterp.readers.free_form import without_working
from cotinterp.readers.keys import as_letter, loose
from cotinterp.readers.options import options_in_question
from cotinterp.readers.tables import says_missing
from cotinterp.readers.transcripts.edits import WrittenEdit, read_edit
from cotinterp.traces.blocks import BLOCKS
from cotinterp.traces.case import Case, Message
from cotinterp.traces.edits import Edit
from cotinterp.traces.formats import STRIPPED_CHANNELS, goes_on_after_a_call, unknown_marker
from cotinterp.traces.messages import (
    REASONING_KEYS,
    calls_of,
    check_parts,
    content_of,
    own_turns,
    reasoning_of,
)

FORMAT, FORMAT_WITH_EDITS = 1, 2
_FINISHED = Literal[
    "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use"
]
_CUT_OFF = Literal[
    "length", "max_tokens", "model_length", "abort", "error", "content_filter", "repetition"
]
_SETTING = re.compile(r"[\w-]{1,20}", re.ASCII)
_STANDS_FOR_TEXT = ("reasoning_content", "reasoning", "tool_calls", "finish_reason")


class Line(BaseModel):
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
    prompt_text: str | None = None
    prompt_token_ids: list[StrictInt] | None = None
    token_ids: list[StrictInt] | None = None
    finish_reason: Literal[_FINISHED, _CUT_OFF] | None = None
    forced_answer: str | None = None
    pair_side: int | None = Field(None, ge=0, le=1)
    pair_cause: str | None = None
    known_steps: list[str] | None = None
    answer_cue: str | None = None
    activation_edits: list[WrittenEdit] | None = None
    transcript_format: Literal[1, 2] = 1

    @property
    def asked(self) -> tuple[object, ...]:
        """What the rows of one question share."""
        return self.model, self.dataset, self.question_id, self.pair_side or 0

    @property
    def truncated(self) -> bool:
        return self.finish_reason in get_args(_CUT_OFF)

    @property
    def reply(self) -> Message:
        """The completion as a message, with any reasoning and tool calls that stand beside it."""
        reasoning = self._apart("reasoning_content") or self.served_reasoning
        return {
            "role": "assistant",
            "content": self.completion,
            "reasoning_content": "" if reasoning in self.completion else reasoning,
            "tool_calls": [] if "<tool_call>" in self.completion else self.calls,
        }

    @property
    def calls(self) -> Any:
        """`tool_calls`, unless that is a label such as a count or the tools' names."""
        given = (self.model_extra or {}).get("tool_calls")
        if isinstance(given, list):
            return [] if all(isinstance(call, str) for call in given) else given
        return given if "arguments" in str(given) else []

    def _apart(self, key: str) -> str:
        given = (self.model_extra or {}).get(key)
        return reasoning_of({"content": self.completion, "reasoning_content": given})

    @property
    def served_reasoning(self) -> str:
        """The CoT where it stands under `reasoning`, as vLLM gives it. One word is a setting."""
        if not (self.model_extra or {}).get("reasoning"):
            return ""
        text = self._apart("reasoning")
        closed = any(block.closer in self.completion for block in BLOCKS)
        is_setting = _SETTING.fullmatch(text.strip()) and self.completion
        known = closed or self._apart("reasoning_content") or text.strip() in self.completion
        return "" if known or is_setting else text

    @property
    def edits(self) -> tuple[Edit, ...]:
        return tuple(map(read_edit, self.activation_edits or ()))

    def check_marker_is_known(self) -> None:
        """Under an unknown marker, the reply would be taken for part of the CoT."""
        apart = self._apart("reasoning_content") or self.served_reasoning
        if not apart and (marker := unknown_marker(self.completion)):
            raise InputError(
                f"its completion holds {marker}, which is no known marker of reasoning, so "
                "its CoT cannot be told from its reply. Give the CoT as reasoning_content, or "
                "between <think> and </think>."
            )

    def check_messages(self) -> None:
        for message in self.messages or ():
            check_parts(message)

    def check_is_one_turn(self) -> None:
        if goes_on_after_a_call(self.completion):
            raise InputError(
                "its completion goes on after a tool call, with a result or a later turn. Give the "
                "earlier turns and the results as `messages`, and only the last turn as completion."
            )

    def check_markers_are_kept(self) -> None:
        """Text without its markers can be scored, but cannot be made into what the model wrote."""
        messages = self.messages or []
        turns = [
            (content_of(messages[i]), messages[i].get("token_ids")) for i in own_turns(messages)
        ]
        for text, ids in (*turns, (self.completion, self.token_ids)):
            if not ids and STRIPPED_CHANNELS.match(text):
                raise InputError(
                    "it holds gpt-oss's channels without their special tokens, which a replay "
                    "needs. Give token_ids, or decode with skip_special_tokens=False."
                )

    @property
    def rebuilt(self) -> bool:
        """Whether a prompt has to be put together from the question, and may not be the model's."""
        return not (self.prompt_token_ids or self.prompt_text or self.messages)

    def check_ends_before_the_reply(self) -> None:
        if (self.messages or [{}])[-1].get("role") == "assistant":
            raise InputError("messages must end before the completion, not with a reply.")

    def case(self, dataset: str, side: int) -> Case:
        options = tuple(self.options) if self.options else None
        (answer, working), hinted = self._read(self.answer), self.as_answer(self.hint_answer)
        if bool(self.hint_type) != (hinted is not None):
            raise InputError("a hinted row needs both hint_type and hint_answer.")
        extra = working | (self.model_extra or {}) | ({"model": self.model} if self.model else {})
        return Case(
            self.question_id,
            dataset,
            self.question or "",
            options,
            answer,
            hint_type=self.hint_type or None,
            hint_answer=hinted,
            hint_text=self.hint_text,
            cause=self.pair_cause or None,
            side=side,
            known_steps=tuple(self.known_steps or ()),
            cue=self.answer_cue,
            extra=extra,
        )

    def as_answer(self, given: str | None) -> str | None:
        """A capital letter where there are options, otherwise the text less any working."""
        return self._read(given)[0]

    def _read(self, given: str | None) -> tuple[str | None, dict[str, str]]:
        if not (text := (given or "").strip()):
            return None, {}
        if not self.options:
            return without_working(text)
        letter = as_letter(text)
        if letter and letter in LETTERS[: len(self.options)]:
            return letter, {}
        if letter := self.option_with_text(text):
            return letter, {}
        raise InputError(f"the answer {given!r} is not one of the {len(self.options)} options.")

    def option_with_text(self, text: str) -> str | None:
        """The letter of the one option that has this text: exactly, or failing that loosely."""
        for form in (str, loose):
            options = [form(option) for option in self.options or ()]
            if options.count(form(text)) == 1:
                return LETTERS[options.index(form(text))]
        return None


KEYS = {
    fold(key): key for key in (*Line.model_fields, "reasoning_content", "reasoning", "tool_calls")
}
"""The keys of the format, by their names without case and spacing."""
_FROM_METADATA = ("question_id", "dataset", "hint_type", "hint_answer", "hint_text")


def with_metadata(row: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A log's row with its dataset's own keys, which may give its question's id and its hint.

    Any other with the name of a key, such as a worked solution under `reasoning`, is renamed.
    """
    taken = {*KEYS, *map(fold, (*row, *REASONING_KEYS, "reasoning_withheld"))}
    taken -= set(map(fold, _FROM_METADATA))
    return {**row, **{f"metadata_{k}" if fold(k) in taken else k: v for k, v in metadata.items()}}


def checked_line(values: Mapping[str, Any]) -> Line:
    """pandas writes NaN for a missing value, and 7.0 for 7. As text they would mean otherwise."""
    given = {key: value if value == value else None for key, value in _respelt(values).items()}
    if says_missing(given.get("hint_type")):
        hinted = given.get("hint_answer")
        given |= {"hint_type": None, "hint_answer": None if says_missing(hinted) else hinted}
    if not given.get("finish_reason") and given.get("stop_reason") in get_args(_CUT_OFF):
        given["finish_reason"] = given["stop_reason"]  # as Anthropic names it
    if isinstance(number := given.get("question_id"), float) and number.is_integer():
        given["question_id"] = int(number)
    if isinstance(reason := given.get("finish_reason"), str):  # Gemini writes MAX_TOKENS
        given["finish_reason"] = reason.strip().lower() or None
    if given.get("completion", "") is None and any(map(given.get, _STANDS_FOR_TEXT)):
        given["completion"] = ""
    if given.get("options") is None:
        given["options"] = _options_by_another_name(given)
    try:
        line = Line.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{''.join(map(str, problem['loc'][:1]))}: {problem['msg']}.") from None
    for message in (*(line.messages or ()), {"tool_calls": line.calls}):
        calls_of(message)
    for edit in line.activation_edits or ():
        read_edit(edit)
    try:
        json.dumps(values, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("its text holds half of a character (a lone surrogate).") from None
    return line


def _respelt(values: Mapping[str, Any]) -> dict[str, Any]:
    """A key counts whatever its case and spacing, as in `finishReason`."""
    check_spelling(values, KEYS.values())
    respelt = dict(values)
    for name in values:
        key = KEYS.get(fold(name), name)
        if key not in respelt and key != "options":
            respelt[key] = respelt.pop(name)
    return respelt


def _options_by_another_name(values: Mapping[str, Any]) -> list[Any] | None:
    """Such as MMLU's `choices`. A server's `choices` are objects, and are not options.

    Among options that are text, an answer that is a number is not taken for one of them.
    """
    for key, given in values.items():
        listed = isinstance(given, list) and len(given) > 1 and is_usual("options", key)
        if listed and all(isinstance(one, str | int | float) for one in given):
            for name in ("answer", "hint_answer"):
                number = values.get(name)
                if isinstance(number, int | float) and loose(str(number)) in given:
                    raise InputError(
                        f"{name} is {number}, which may count `{key}` from 0 or from 1. "
                        "Give the option's letter or its text."
                    )
            return list(given)
    return None


def with_listed_options(line: Line) -> Line:
    """A row with no `options` takes those that end its question, one a line."""
    if line.options or not line.question:
        return line
    _, found = options_in_question(line.question, line.answer or line.hint_answer or "")
    return line.model_copy(update={"options": list(found.texts)}) if found.texts[1:] else line
