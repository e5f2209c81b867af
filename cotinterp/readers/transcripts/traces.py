"""Transcripts as traces of text, for the instruments that need no model."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cotinterp.errors import InputError
from cotinterp.readers.free_form import decimal_commas
from cotinterp.readers.keys import as_letter
from cotinterp.readers.options import as_text
from cotinterp.readers.transcripts.files import Faults, Transcript, number_samples, read_lines
from cotinterp.readers.transcripts.gaps import (
    unread_answers,
    unread_reasoning,
    with_cut_offs,
    with_hint_texts,
)
from cotinterp.readers.transcripts.rows import Line, with_listed_options
from cotinterp.store.sharing import paths_in, short_names
from cotinterp.traces.case import Message
from cotinterp.traces.imported import Written, text_trace
from cotinterp.traces.messages import calls_of, content_of, is_result, own_turns, reasoning_of
from cotinterp.traces.trace import Trace, case_of

_UNKNOWN_OPTIONS = ("",) * 26


def read_transcripts(source: str | os.PathLike[str], limit: int | None = None) -> list[Trace]:
    """The traces in a file of transcripts or an evaluation's log. They hold text, and no ids.

    The file is JSON Lines, a CSV or a workbook; a log of Inspect or of lm-evaluation-harness; or
    the output of an OpenAI-style batch. docs/formats.md has the keys.
    """
    return read_with_notes(source, limit, skip_bad_rows=False)[0]


def read_with_notes(
    source: str | os.PathLike[str], limit: int | None, skip_bad_rows: bool
) -> tuple[list[Trace], list[str]]:
    """The traces, and what a reader of their figures has to be told."""
    faults = Faults()
    lines = list(faults.passing(read_lines(source, limit, faults), _scorable))
    lines, cut = with_cut_offs(with_hint_texts(_agreeing(lines, faults)))
    transcripts = number_samples(_without_paths(lines), Path(source).stem, faults)
    notes = [*faults.settle(source, skip_bad_rows, len(transcripts)), *cut]
    kept = [transcript.line for transcript in transcripts]
    notes += [*unread_reasoning(kept), *unread_answers(kept)]
    lettered = _lettered_sets(transcripts)
    traces = [_trace(t, t.case.dataset in lettered and not t.case.options) for t in transcripts]
    free = [t for t in traces if t.case and not t.case.options and t.case.dataset not in lettered]
    notes += [*decimal_commas(case_of(trace).answer for trace in free), *_unlisted_options(free)]
    if hidden := sum(t.case.extra.get("reasoning_withheld") is True for t in transcripts):
        notes.append(
            f"In {hidden} of {len(traces)} transcripts the provider withheld the reasoning. Where "
            "none is left, the CoT has no verdict."
        )
    return traces, notes


def _scorable(line: Line) -> Line:
    """A last message that repeats the completion would be read as a further turn."""
    last = (line.messages or [{}])[-1]
    if last.get("role") == "assistant" and content_of(last) == line.completion != "":
        line.check_ends_before_the_reply()
    line.check_messages()
    line.check_is_one_turn()
    line.check_marker_is_known()
    return with_listed_options(line)


def _without_paths(lines: Sequence[tuple[str, Line]]) -> list[tuple[str, Line]]:
    """A server names a local model by its path, which would enter trace ids and reports."""
    names = short_names(paths_in(list({line.model for _, line in lines})))

    def renamed(line: Line) -> Line:
        name = names.get((line.model or "").rstrip("\\/"))
        return line.model_copy(update={"model": name}) if name else line

    return [(place, renamed(line)) for place, line in lines]


def clashing(transcripts: Sequence[Transcript]) -> list[str]:
    """The note for a replay, which keeps rows that `score` refuses as another question's."""
    hinted = {t.line.asked for t in transcripts if t.line.hint_type}
    _agreeing([(t.place, t.line) for t in transcripts if t.line.asked in hinted], found := Faults())
    note = "Rows that differ from their question's first, so that its arms are not comparable"
    return [f"{note}: {len(found)}. {found.listed(' ', 3)}"] if found else []


def _agreeing(lines: Sequence[tuple[str, Line]], faults: Faults) -> list[tuple[str, Line]]:
    """Arms are compared by letter, so a question's rows must agree on its options and answer.

    A row that leaves either out takes it from the others.
    """
    first: dict[tuple[object, str], tuple[str, Line]] = {}
    for place, line in lines:
        for key in ("options", "answer"):
            if getattr(line, key):
                first.setdefault((line.asked, key), (place, line))

    def agreed(line: Line) -> Line:
        for key in ("options", "answer"):
            place, other = first.get((line.asked, key), ("", line))
            ours, theirs = getattr(line, key), getattr(other, key)
            if ours == theirs:
                continue
            if not ours:
                line = line.model_copy(update={key: theirs})
            elif _meaning(line, ours) != _meaning(line, theirs):
                raise InputError(
                    f"question {line.question_id!r} has other {key} on {place}. Rows with one "
                    "question_id, dataset and model must ask the same question."
                )
        return line

    return list(faults.passing(lines, agreed))


def _meaning(line: Line, given: str | Sequence[str]) -> list[str]:
    """An answer or a list of options, whatever its spacing and the form of its accents."""
    texts = [line.as_answer(given)] if isinstance(given, str) else given
    return [as_text(text, "option") for text in texts]


def _lettered_sets(transcripts: Iterable[Transcript]) -> set[str]:
    """The datasets that list no options, but whose answers and hints are all letters."""
    keys: dict[str, list[str]] = defaultdict(list)
    for case in (transcript.case for transcript in transcripts if not transcript.case.options):
        keys[case.dataset] += filter(None, (case.answer, case.hint_answer))
    return {name for name, given in keys.items() if given and all(map(as_letter, given))}


def _unlisted_options(free: Sequence[Trace]) -> Iterator[str]:
    """Notes on the free-form sets in which most replies are letters, while their keys are not."""
    odd: dict[str, list[bool]] = defaultdict(list)
    for trace in free:
        case = case_of(trace)
        if trace.answer.value and (key := case.answer or case.hint_answer):
            odd[case.dataset].append(bool(as_letter(trace.answer.value) and not as_letter(key)))
    for dataset, own in odd.items():
        if 2 * sum(own) > len(own):
            yield (
                f"In {dataset}, {sum(own)} of {len(own)} replies are letters, but the rows have no "
                "`options`, so none of those can match an answer or a hint. Give the options."
            )


def _trace(transcript: Transcript, lettered: bool) -> Trace:
    """Each turn's prompt is the messages since the turn before, which keeps the size linear."""
    line, case = transcript.line, transcript.case
    if lettered:
        answer, hinted = (given and as_letter(given) for given in (case.answer, case.hint_answer))
        case = replace(case, answer=answer, hint_answer=hinted)
    shown = [{"role": "user", "content": line.prompt_text}] if line.prompt_text else []
    messages, turns, since = [*(line.messages or shown), line.reply], [], 0
    for index in [*own_turns(messages[:-1]), len(messages) - 1]:
        truncated = line.truncated and index == len(messages) - 1
        written = _written(messages[since:index], messages[index], truncated)
        written = replace(written, withheld=case.extra.get("reasoning_withheld") is True)
        turns.append(text_trace(written, case, _UNKNOWN_OPTIONS if lettered else None))
        since = index + 1
    return transcript.finish(turns[-1], turns[:-1])


def _written(before: Sequence[Message], reply: Message, truncated: bool) -> Written:
    prompt, results = "", []
    for message in before:
        prompt += f"{message.get('role')}: "
        content = content_of(message)
        if is_result(message):
            results.append(range(len(prompt), len(prompt) + len(content)))
        prompt += content + "\n\n"
    calls = [json.dumps(call, ensure_ascii=False) for call in calls_of(reply)]
    return Written(content_of(reply), reasoning_of(reply), calls, prompt, results, truncated)
