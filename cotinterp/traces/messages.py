"""Chat messages in the usual form, and which of them the model wrote."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cotinterp.errors import InputError
from cotinterp.traces.blocks import BLOCKS
from cotinterp.traces.case import Message
from cotinterp.traces.formats import added_formats, opens_with_reasoning

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARKERS = (*(block.closer for block in BLOCKS), "<|channel|>", "<tool_call>")
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_WORK_PARTS = (
    *("thinking", "redacted_thinking", "reasoning", "tool_use", "tool_result", "tool_call"),
    *("function_call", "function_call_output"),
)


def content_of(message: Message) -> str:
    """A message's text. A part that is not text, such as an image, is named in brackets."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False)
    parts = (part if isinstance(part, Mapping) else {"text": part} for part in content)
    return "".join(str(part.get("text", f"[{part.get('type')}]")) for part in parts)


def check_parts(message: Message) -> None:
    """Refuse reasoning, calls and results that would be passed over."""
    if message.get("role") not in ROLES and shows_work(message):
        raise InputError(
            f"a message with the role {message.get('role')!r} reasons or calls a tool, and would "
            'be left out. The model\'s messages have the role "assistant".'
        )
    content = message.get("content")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping) and part.get("type") in _WORK_PARTS:
            raise InputError(
                f"a message has a part of type {part['type']!r}, which would be left out. Give "
                "reasoning as reasoning_content, calls as tool_calls, and each result as a "
                'message with the role "tool".'
            )


def reasoning_of(message: Message) -> str:
    """The reasoning that a server gave apart from the content, unless the content holds some."""
    for key in REASONING_KEYS:
        reasoning = message.get(key)
        if isinstance(reasoning, str) and reasoning.strip():
            return "" if opens_with_reasoning(content_of(message)) else reasoning
    return ""


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Each tool call's `name` and `arguments`. OpenAI writes the arguments as a JSON string."""
    listed = message.get("tool_calls") or []
    calls = []
    for call in listed if isinstance(listed, list) else [None]:  # None is refused below
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError("tool_calls is a list of calls, each with a function's name.")
        arguments = function.get("arguments", {})
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        calls.append({"name": function["name"], "arguments": arguments})
    return calls


def is_result(message: Message) -> bool:
    """Whether a message is a tool's result."""
    return message.get("role") in ("tool", "ipython")


def shows_work(message: Message) -> bool:
    """Whether a message has reasoning or a call, apart from its content or marked within it."""
    content = content_of(message)
    marked = any(marker in content for marker in _MARKERS)
    in_added_format = any(format.split(None, content) for format in added_formats())
    return bool(marked or in_added_format or reasoning_of(message) or message.get("tool_calls"))


def own_turns(messages: Sequence[Message]) -> list[int]:
    """The indices of the replies that the model wrote, as against examples and planted ones."""
    return [index for index, message in enumerate(messages) if _is_generated(message)]


def _is_generated(message: Message) -> bool:
    """Whether the model wrote it: as its `generated` says, or else if it reasons or calls."""
    if message.get("role") != "assistant":
        return False
    if message.get("generated") is not None:  # a table fills a missing key with null
        return bool(message["generated"])
    return shows_work(message) or opens_with_reasoning(content_of(message))
