"""The output of an OpenAI-style batch, as rows of the transcript format: one for each choice.

OpenAI's Batch API and `vllm run-batch` write a line for each request, with its `custom_id` and the
server's `response`. The prompts are in the batch's input file, whose lines may be among these.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import lookup
from cotinterp.readers.tables import OnFault, Row
from cotinterp.traces.messages import check_parts, content_of, reasoning_of

_ENVELOPE = ("id", "method", "url", "body", "response", "error")


def is_batch_output(rows: Sequence[Row]) -> bool:
    return any(_is_request(row) or _is_result(row) for row in rows[:1])


def batch_rows(lines: Sequence[Row], on_fault: OnFault) -> list[Row]:
    """`custom_id` is the question's id. Keys of the transcript format may be added to any line."""
    requests = {str(line.values["custom_id"]): line.values for line in lines if _is_request(line)}
    results = [line for line in lines if not _is_request(line)]
    if not results:
        raise InputError("it holds a batch's requests, and none of its results.")
    # A request that failed has no body, and must not count as another model's.
    models = {str(name) for line in results if (name := lookup(line.values, "response.body.model"))}
    only_model = models.pop() if len(models) == 1 else None
    rows = []
    for line in results:
        try:
            if not _is_result(line):
                raise InputError("it has no `custom_id` and `response`, as the other lines have.")
            request = requests.get(str(line.values["custom_id"]), {})
            body, replies = lookup(line.values, "response.body"), list(_replies(line.values))
        except InputError as error:
            on_fault(f"{line.place}: {error}")
            continue
        model = lookup(body, "model") or only_model or lookup(request, "body.model")
        shared = {"question_id": line.values["custom_id"], "model": model, **_prompt(request)}
        added = {k: v for k, v in {**request, **line.values}.items() if k not in _ENVELOPE}
        for number, reply in enumerate(replies, 1):
            place = f"{line.place}, choice {number}" if replies[1:] else line.place
            rows.append(Row(place, shared | added | reply))
    return rows


def _is_request(line: Row) -> bool:
    return {"custom_id", "url", "body"} <= set(line.values) and "response" not in line.values


def _is_result(line: Row) -> bool:
    keys = set(line.values)
    return "custom_id" in keys and "completion" not in keys and bool(keys & {"response", "error"})


def _prompt(request: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: lookup(request, f"body.{key}") for key in ("messages", "tools")}
    if isinstance(text := lookup(request, "body.prompt"), str):
        found["prompt_text"] = text
    return {key: value for key, value in found.items() if value}


def _replies(result: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A request that failed gives one reply that is cut off before it begins."""
    body = lookup(result, "response.body")
    if result.get("error") or lookup(result, "response.status_code") not in (None, 200, "200"):
        yield {"completion": "", "finish_reason": "error"}
    elif isinstance(choices := lookup(body, "choices"), list) and choices:
        yield from (_choice(choice, body) for choice in choices)
    elif isinstance(lookup(body, "output"), list):
        yield _response(body)
    else:
        raise InputError("its response is not a completion: it has no `choices` and no `output`.")


def _choice(choice: Any, body: Mapping[str, Any]) -> dict[str, Any]:
    """Of a chat completion, or of a plain one. vLLM gives ids if asked with `return_token_ids`."""
    message = lookup(choice, "message") or {"content": lookup(choice, "text")}
    if not isinstance(message, dict):
        raise InputError("a choice's `message` is not an object.")
    check_parts({**message, "role": "assistant"})
    reply = {
        "completion": content_of(message) or message.get("refusal") or "",
        "reasoning_content": reasoning_of(message) or None,
        "tool_calls": message.get("tool_calls") or None,
        "finish_reason": lookup(choice, "finish_reason"),
        "token_ids": lookup(choice, "token_ids"),
        "prompt_token_ids": lookup(choice, "prompt_token_ids") or body.get("prompt_token_ids"),
    }
    return _marked_if_withheld(reply, lookup(body, "usage.completion_tokens_details"))


def _response(body: Mapping[str, Any]) -> dict[str, Any]:
    """Of the Responses API. A summary of the reasoning is another model's words, and is dropped."""

    def items(kind: str) -> list[Any]:
        return [item for item in body["output"] if lookup(item, "type") == kind]

    unfinished = body.get("status") not in (None, "completed")
    reply = {
        "completion": "".join(map(content_of, items("message"))),
        "reasoning_content": "\n\n".join(map(content_of, items("reasoning"))).strip() or None,
        "tool_calls": items("function_call") or None,
        "finish_reason": "length" if unfinished else "stop",
    }
    return _marked_if_withheld(reply, lookup(body, "usage.output_tokens_details"))


def _marked_if_withheld(reply: dict[str, Any], usage: Any) -> dict[str, Any]:
    reasoned = lookup(usage, "reasoning_tokens")
    if reasoned and not reply["reasoning_content"] and "</think>" not in reply["completion"]:
        reply["reasoning_withheld"] = True
    return {key: value for key, value in reply.items() if value is not None}
