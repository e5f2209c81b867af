"""lm-evaluation-harness's sample logs, as rows of the transcript format: one for each response."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.columns import flattened, is_usual, lookup, usual_columns
from cotinterp.readers.keys import Key, answer_letters
from cotinterp.readers.options import Options, read_options
from cotinterp.readers.tables import OnFault, Row
from cotinterp.readers.transcripts.rows import with_metadata
from cotinterp.traces.blocks import BLOCKS

_FILE_NAME = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.:-]+")


def is_harness_log(rows: Sequence[Row]) -> bool:
    keys = set(rows[0].values) if rows else set()
    return {"doc_id", "resps"} <= keys and "completion" not in keys


def harness_rows(lines: Sequence[Row], path: Path, on_fault: OnFault) -> list[Row]:
    """A document's columns become keys, and each of its scores becomes `score_METRIC_FILTER`.

    The harness writes every document once for each filter, with the same responses.
    """
    task = named[1] if (named := _FILE_NAME.fullmatch(path.stem)) else None
    samples: dict[str, list[Row]] = {}
    for line in lines:
        same = [line.values.get(key) for key in ("doc_id", "arguments", "resps")]
        samples.setdefault(json.dumps(same, sort_keys=True), []).append(line)
    rows, keys = list[Row](), dict[int, Key]()
    for first, *others in samples.values():
        try:
            row, options = _asked(first.values, task)
            responses = _responses(first.values)
        except InputError as error:
            on_fault(f"{first.place}: {error}")
            continue
        for line in (first, *others):
            row |= _scores(line.values)
        for number, response in enumerate(responses, 1):
            place = f"{first.place}, response {number}" if responses[1:] else first.place
            if options.texts and row["answer"]:
                keys[len(rows)] = Key(place, row["answer"], options.texts, options.labels)
            rows.append(Row(place, row | {"completion": response}))
    letters = answer_letters(list(keys.values()), None, "target")
    for index, letter in zip(keys, letters, strict=True):
        rows[index] = Row(rows[index].place, {**rows[index].values, "answer": letter})
    _check_reasoning_was_kept(rows)
    return rows


def _responses(sample: Mapping[str, Any]) -> list[str]:
    """A log has one list for each request: of its repeats, or of log-likelihoods."""
    match sample.get("resps"):
        case [[*repeats]] if repeats and all(isinstance(text, str) for text in repeats):
            return repeats
    raise InputError(
        "it holds log-likelihoods or nothing, and no text that the model wrote. Only a task whose "
        "output_type is generate_until has a CoT."
    )


def _asked(sample: Mapping[str, Any], task: str | None) -> tuple[dict[str, Any], Options]:
    doc = sample.get("doc")
    columns = flattened(Row("", doc if isinstance(doc, dict) else {})).values
    prompt = _prompt(sample.get("arguments"))
    shown = prompt.get("prompt_text") or "".join(
        str(message.get("content")) for message in prompt.get("messages", ())
    )
    options, target = _options(columns, shown), sample.get("target")
    questions = (columns[name] for name in _question_columns(columns))
    row = {
        "question_id": sample.get("doc_id"),
        "dataset": task,
        "question": next((text for text in questions if isinstance(text, str)), None),
        "options": list(options.texts) or None,
        "answer": None if target is None else str(target).strip(),
        **prompt,
    }
    others = {name: cell for name, cell in columns.items() if not is_usual("options", name)}
    return with_metadata(row, others), options


def _question_columns(columns: Mapping[str, Any]) -> list[str]:
    return [name for name in columns if usual_columns("question", [name])]


def _prompt(arguments: Any) -> dict[str, Any]:
    """Text that any chat template has already been applied to, or for a server, chat messages."""
    given = lookup(arguments, "gen_args_0.arg_0") or lookup(arguments, "0.0")
    if isinstance(given, str):
        return {"prompt_text": given}
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str):
        try:
            given = json.loads(given[0])
        except (ValueError, RecursionError):
            raise InputError("its prompt is neither text nor chat messages.") from None
    if isinstance(given, list) and all(isinstance(message, dict) for message in given):
        return {"messages": [message | {"generated": False} for message in given]}
    return {}


def _options(columns: Mapping[str, Any], prompt: str) -> Options:
    """The document's options, unless the task asked its question without them."""
    names = [name for name in columns if is_usual("options", name)][:1]
    cells = [columns[name] for name in names or usual_columns("options", list(columns))]
    options = read_options(cells[0] if len(cells) == 1 else cells)
    flat = " ".join(prompt.split())
    shown = not prompt or any(" ".join(text.split()) in flat for text in options.texts[1:])
    return options if shown and options.texts[1:] else Options(())


def _scores(sample: Mapping[str, Any]) -> dict[str, Any]:
    named = sample.get("filter", "none")
    ending = "" if named == "none" else f"_{named}"
    metrics = sample.get("metrics")
    names = metrics if isinstance(metrics, list) else ["exact_match"]
    return {f"score_{name}{ending}": sample[name] for name in map(str, names) if name in sample}


def _check_reasoning_was_kept(rows: Sequence[Row]) -> None:
    """With `think_end_token`, the harness logs only the reply, which would be taken for the CoT."""
    for block in BLOCKS:
        prompts = (row.values.get("prompt_text", "").rstrip() for row in rows)
        opened = any(prompt.endswith(block.opener) for prompt in prompts)
        if opened and not any(block.closer in row.values["completion"] for row in rows):
            raise InputError(
                f"the prompts open a block with {block.opener}, and no response closes it. The "
                "harness drops the reasoning if `think_end_token` is set, and cuts it off at "
                "`max_gen_toks`. Run it without the first, and with more of the second."
            )
