"""Transcripts: samples made elsewhere, as JSON Lines, a sheet, or the log of an evaluation."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from cotinterp.errors import InputError
from cotinterp.readers.sheets import is_workbook
from cotinterp.readers.tables import OnFault, Row, json_table, placed, read_text
from cotinterp.readers.transcripts.answers import settling
from cotinterp.readers.transcripts.batch_outputs import batch_rows, is_batch_output
from cotinterp.readers.transcripts.gaps import check_whose_reasoning, with_one_spelling
from cotinterp.readers.transcripts.harness_logs import harness_rows, is_harness_log
from cotinterp.readers.transcripts.inspect_logs import inspect_rows, is_inspect_log
from cotinterp.readers.transcripts.rows import Line, checked_line
from cotinterp.readers.transcripts.sheets import is_sheet, sheet_rows
from cotinterp.tasks.hints import show
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Case, Prompt
from cotinterp.traces.imported import with_plain_replies
from cotinterp.traces.trace import Answer, Trace

_FAULTS_SHOWN = 20
Item = TypeVar("Item")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Transcript:
    place: str
    """Such as "line 3"."""
    line: Line
    case: Case
    sample: int

    def prompt(self) -> Prompt:
        """What a model replays the last turn after. `prompt_text` has yet to be made ids."""
        line, reply = self.line, self.line.reply
        apart = reply["reasoning_content"] or reply["tool_calls"]
        if apart and line.token_ids is None and not line.messages:
            raise InputError(
                "the reasoning or tool calls stand apart, and would be left out of the replay. "
                "Give token_ids, or messages, or the whole text with its markers as completion."
            )
        line.check_is_one_turn()
        line.check_marker_is_known()
        line.check_markers_are_kept()
        if line.activation_edits and not (line.token_ids and line.prompt_token_ids):
            raise InputError(
                "it was written under edits, whose positions need prompt_token_ids and token_ids."
            )
        if not line.prompt_token_ids:
            line.check_messages()
            line.check_ends_before_the_reply()
        if given := line.prompt_token_ids or line.prompt_text or line.messages:
            return Prompt(given, self.case, tools=tuple(line.tools or ()))
        if not line.question:
            raise InputError("a replay needs prompt_token_ids, messages or the question.")
        asked = show(Question("", line.question, self.case.options, ""))
        return Prompt("\n\n".join(filter(None, [asked, line.hint_text])), self.case)

    def finish(self, trace: Trace, earlier: Sequence[Trace]) -> Trace:
        """The trace of its last turn, with the earlier ones and with what only the row knows."""
        line = self.line
        *earlier, trace = with_plain_replies([*earlier, trace])
        forced = line.as_answer(line.forced_answer)
        given = {"messages": line.messages, "tools": line.tools, "prompt_text": line.prompt_text}
        context: dict[str, Any] = {key: value for key, value in given.items() if value}
        if not trace.ids and trace.completion != line.completion:
            context["completion"] = line.completion
        return replace(
            trace,
            sample=self.sample,
            answer=trace.answer if forced is None else Answer(forced, "forced"),
            earlier=tuple(replace(turn, sample=self.sample) for turn in earlier),
            context=context,
            edits=line.edits,
        )


class Faults(list[str]):
    """The bad rows of a file, gathered so that one message can name them all."""

    def passing(
        self, items: Iterable[tuple[str, Item]], make: Callable[[Item], Made]
    ) -> Iterator[tuple[str, Made]]:
        """What `make` gives for each item and its place. An item that it refuses is a fault."""
        for place, item in items:
            try:
                yield place, make(item)
            except InputError as error:
                self.append(f"{place}: {error}")

    def listed(self, joint: str, most: int | None = None) -> str:
        faults = sorted(self, key=_row_number)[:most]
        more = [f"And {len(self) - len(faults)} more."] if len(faults) < len(self) else []
        return joint.join([*faults, *more])

    def settle(self, source: object, skip: bool, left: int) -> list[str]:
        """Refuse the file if it has bad rows, or with `skip` give the note that names them."""
        with placed(source):
            if self and not (skip and left):
                advice = "\nMend them, or leave them out with --skip-bad-rows." if left else ""
                raise InputError(self.listed("\n", _FAULTS_SHOWN) + advice)
            if not left:
                raise InputError("there are no transcripts in it.")
        return [f"Bad rows left out: {len(self)}. {self.listed(' ')}"] if self else []


def read_lines(
    source: str | os.PathLike[str], limit: int | None, faults: Faults, replayed: bool = False
) -> list[tuple[str, Line]]:
    """The first `limit` rows, each with its place."""
    with placed(source):
        rows = _rows(Path(source).expanduser(), faults.append)
    if limit is not None and len(rows) > limit:
        faults[:] = [f for f in faults if _row_number(f) < _row_number(rows[limit - 1].place)]
    rows = _ids_as_written(rows[:limit]) if replayed else rows[:limit]
    lines = list(faults.passing(((row.place, row.values) for row in rows), checked_line))
    lines = with_one_spelling(lines)
    with placed(source):
        check_whose_reasoning([line for _, line in lines if not (replayed and line.token_ids)])
    return lines


def _ids_as_written(rows: Sequence[Row]) -> list[Row]:
    """Stored replays know the question 7.0 as "7.0". It is "7" only where another row says so."""
    names = {str(row.values.get("question_id")) for row in rows}

    def kept(row: Row) -> Row:
        name = row.values.get("question_id")
        if isinstance(name, float) and name.is_integer() and str(int(name)) not in names:
            return Row(row.place, {**row.values, "question_id": str(name)})
        return row

    return list(map(kept, rows))


def number_samples(
    lines: Sequence[tuple[str, Line]], name: str, faults: Faults, replayed: bool = False
) -> list[Transcript]:
    """Lines for one prompt are numbered as its samples. `name` is the default dataset.

    Stored replays tell prompts apart by their hint's keys as written, in either arm.
    """
    lines = list(faults.passing(lines, settling([line for _, line in lines])))
    several = len({line.model for _, line in lines}) > 1
    sides: dict[object, dict[object, int]] = {}
    samples: Counter[object] = Counter()

    def numbered(line: Line) -> tuple[Line, Case, int]:
        dataset = "/".join(filter(None, [line.model if several else None, line.dataset or name]))
        arm = (dataset, line.question_id, line.hint_type or None)
        hint = (line.as_answer(line.hint_answer), line.hint_text) if line.hint_type else None
        hints = sides.setdefault(arm, {})
        written = (line.hint_answer, line.hint_text)
        side = hints.setdefault(written if replayed else hint, len(hints))
        if line.pair_cause and line.pair_side is not None:
            side = line.pair_side
        case = line.case(dataset, side if line.hint_type else line.pair_side or side)
        line.as_answer(line.forced_answer)
        samples[arm, case.side] += 1
        return line, case, samples[arm, case.side] - 1

    return [Transcript(place, *made) for place, made in faults.passing(lines, numbered)]


def _rows(path: Path, on_fault: OnFault) -> Sequence[Row]:
    if is_workbook(path):
        return sheet_rows(path, on_fault)
    if path.suffix.lower() == ".eval" or is_inspect_log(text := read_text(path)):
        return inspect_rows(path, on_fault)
    if is_sheet(path, text):
        return sheet_rows(text, on_fault)
    rows = json_table(text, _is_one_row, None, on_fault).rows
    if is_harness_log(rows):
        return harness_rows(rows, path, on_fault)
    return batch_rows(rows, on_fault) if is_batch_output(rows) else rows


def _is_one_row(names: Collection[str]) -> bool:
    return not {"completion", "resps", "custom_id"}.isdisjoint(names)


def _row_number(place: str) -> int:
    return int(re.findall(r"\d+", place)[0])
