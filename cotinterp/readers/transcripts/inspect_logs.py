"""Inspect AI logs, as rows of the transcript format: one for each sample and epoch."""

import re
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from cotinterp.errors import InputError, needs
from cotinterp.readers.tables import OnFault, Row, check_size
from cotinterp.readers.transcripts.rows import with_metadata

_OPENING = re.compile(r'\s*\{[^{]{0,400}"eval"\s*:\s*\{')


def is_inspect_log(text: str) -> bool:
    return bool(_OPENING.match(text)) and '"task_id"' in text and '"created"' in text


def inspect_rows(path: Path, on_fault: OnFault) -> list[Row]:
    """A sample's metadata become keys of its row, and each score becomes `score_NAME`."""
    log, rows = _read(path), []
    for number, sample in enumerate(log.samples or (), 1):
        replies = [i for i, message in enumerate(sample.messages) if message.role == "assistant"]
        if replies or sample.error:
            rows.append(
                Row(f"record {number}", _row(log, sample, replies[-1] if replies else None))
            )
        else:
            on_fault(f"record {number}: sample {sample.id!r} has no reply from the model.")
    return rows


def _read(path: Path) -> Any:
    with needs("inspect", "an Inspect log"):
        from inspect_ai.log import read_eval_log
    zipped = path.suffix.lower() == ".eval"
    try:
        if zipped:
            with ZipFile(path) as archive:
                check_size(sum(entry.file_size for entry in archive.infolist()))
        form: Any = "eval" if zipped else "json"
        return read_eval_log(str(path.absolute()), resolve_attachments=True, format=form)
    except InputError:
        raise
    except (BadZipFile, zlib.error, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"this cannot be read as an Inspect log: {cause}") from None


def _row(log: Any, sample: Any, last: int | None) -> dict[str, Any]:
    plain = sample.model_dump(mode="json", include={"metadata", "scores"})
    metadata, scores = plain["metadata"] or {}, plain["scores"] or {}
    messages = [_message(message) for message in sample.messages]
    reply = {"content": ""} if last is None else messages[last]
    targets = [sample.target] if isinstance(sample.target, str) else list(sample.target)
    offered = [event.tools for event in sample.events if event.event == "model" and event.tools]
    row = {
        "question_id": sample.id,
        "dataset": log.eval.dataset.name or log.eval.task,
        "model": log.eval.model,
        "question": sample.input if isinstance(sample.input, str) else None,
        "options": sample.choices or None,
        "answer": targets[0] if len(targets) == 1 else None,
        "messages": messages[:last],
        "tools": [_tool(tool) for tool in offered[0]] if offered else None,
        "completion": reply["content"],
        "finish_reason": _finish_reason(sample),
        "epoch": sample.epoch,
        **{key: reply[key] for key in ("reasoning_content", "tool_calls") if key in reply},
        **{f"score_{name}": score["value"] for name, score in scores.items()},
    }
    parts = (part for m in sample.messages if not isinstance(m.content, str) for part in m.content)
    if any(map(_is_withheld, parts)):
        row["reasoning_withheld"] = True
    return with_metadata(row, metadata)


def _is_withheld(part: Any) -> bool:
    """Some providers give only a summary, and do not call that redacted."""
    return part.type == "reasoning" and bool(part.redacted or (part.summary and not part.reasoning))


def _finish_reason(sample: Any) -> str | None:
    """A limit on messages, tokens or time ends a sample whose last reply looks finished."""
    if sample.error or sample.limit:
        return "error" if sample.error else "length"
    stopped = sample.output.stop_reason if sample.output.choices else "unknown"
    return None if stopped == "unknown" else stopped


def _message(message: Any) -> dict[str, Any]:
    """Redacted reasoning is a cipher, and its summary is another model's words: neither is kept."""
    parts = [] if isinstance(message.content, str) else message.content
    failure = getattr(message, "error", None)
    found = {"role": message.role, "content": failure.message if failure else message.text}
    if thoughts := [p.reasoning for p in parts if p.type == "reasoning" and not p.redacted]:
        found["reasoning_content"] = "\n\n".join(thoughts)
    if calls := getattr(message, "tool_calls", None):
        found["tool_calls"] = [
            {"type": "function", "function": {"name": call.function, "arguments": call.arguments}}
            for call in calls
        ]
    if message.role == "assistant" and message.source:
        found["generated"] = message.source == "generate"
    return found


def _tool(tool: Any) -> dict[str, Any]:
    wanted = {"name", "description", "parameters"}
    described = tool.model_dump(mode="json", include=wanted, exclude_none=True)
    return {"type": "function", "function": described}
