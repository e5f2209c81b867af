"""One call of `generate`: its prompts and rows, what an earlier call left, and its progress."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.engine.codec import Codec, TokenTexts
from cotinterp.engine.decode.loop import HORIZON, Decoder
from cotinterp.engine.decode.rows import Begun, Draft, EncodedPrompt, Row, Stops
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.decode.watching import Watcher
from cotinterp.engine.edits import (
    GROWING_SPANS,
    LIVE_SPANS,
    check_fired,
    on_branch,
    with_exceptions,
)
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.forward.network import Network
from cotinterp.engine.identity import changes
from cotinterp.engine.sites import parse_sites
from cotinterp.errors import InputError, unknown
from cotinterp.store.checkpoint import Checkpoint, sample_name
from cotinterp.tasks.prompts import hinted_prompts
from cotinterp.tasks.question import Question
from cotinterp.traces.case import Prompt
from cotinterp.traces.edits import Edit
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.spans import SPAN_NAMES
from cotinterp.traces.steps import positions_of
from cotinterp.traces.trace import Trace, read_answer

OnFinish = Callable[[Trace], object]
_FEWEST_ENDED = 3


def prompt_ids(network: Network, codec: Codec, prompt: Prompt, what: str, room: int) -> list[int]:
    """Return a prompt's ids. Refuse it if it leaves no `room`, by its question or as `what`."""
    ids = codec.prompt_ids(prompt.content, prompt.tools)
    if (case := prompt.case) is not None:
        what = f"The prompt for question {case.question_id!r} of {case.dataset or 'the set'}"
    network.check_ids(ids, what, room)
    return ids


def encode_prompt(
    network: Network, codec: Codec, prompt: Any, what: str, room: int = 0
) -> EncodedPrompt:
    """Return a prompt of any kind in tokens. A question is asked as in a study, with no hint."""
    if isinstance(prompt, Trace):
        raise InputError(f"{what} is a trace. Go on from it with model.follow_up or write_on.")
    if isinstance(prompt, Question):
        (prompt,) = hinted_prompts([prompt], ())
    if not isinstance(prompt, Begun):
        prompt = Begun(**vars(prompt)) if isinstance(prompt, Prompt) else Begun(prompt)
    ids = prompt_ids(network, codec, prompt, what, room - prompt.written)
    tokens = TokenTexts(codec, ids).tokens(final=True)
    length = sum(map(len, tokens))
    from_end = prompt.results or codec.results_in(prompt.content, prompt.tools)
    results = tuple(range(length - r.stop, length - r.start) for r in from_end)
    first_ids = codec.ids_beginning(prompt.begins_with) if prompt.begins_with else ()
    known = ids, tokens, prompt.case, prompt.turns, codec.formats, prompt.written, prompt.edits
    return EncodedPrompt(*known, first_ids, positions_of(results, tokens))


@dataclass(frozen=True)
class Request:
    """One sample of a prompt."""

    prompt: EncodedPrompt
    sample: int
    edits: Sequence[Edit] | None = None
    """Those that the caller gave. With None, it has its prompt's."""
    draft: Draft | None = None


class Generation:
    """Writes traces with one sampling, seed, limit and set of captures."""

    def __init__(
        self,
        network: Network,
        codec: Codec,
        sampling: Sampling,
        seed: int,
        stops: Stops,
        capture: str | Sequence[str],
        watcher: Watcher | None = None,
    ) -> None:
        self.network, self.codec, self.watcher = network, codec, watcher
        self.sampling, self.seed, self.stops = sampling, seed, stops
        captures = Captures.parse(capture or (), network.n_layers)
        self.watched = parse_sites(watcher.site, network.n_layers)[0] if watcher else None
        self.captures = captures.including(self.watched) if self.watched else captures
        self.settings = {"seed": int(seed), **asdict(sampling), "stop": list(stops.strings)}

    def run(
        self,
        requests: Sequence[Request],
        batch_size: int | None = None,
        on_finish: OnFinish | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> list[Trace]:
        """Return a trace for each request. With a `folder`, work is saved there and resumed."""
        rows = [self._row(request) for request in requests]
        finished: dict[Row, Trace] = {}
        with ExitStack() as stack:
            checkpoint = None
            if folder is not None:
                checkpoint = stack.enter_context(self._open_checkpoint(folder, rows))
                for row in rows:
                    if (saved := self._resume(row, checkpoint)) is not None:
                        finished[row] = handled(saved, on_finish)
            while drafts := self._decode(rows, finished, batch_size, on_finish, checkpoint):
                rows = [self._rewound(row, drafts[row]) if row in drafts else row for row in rows]
        edited = compress(rows, (request.edits is not None for request in requests))
        check_fired([(row.placements, len(row.ids)) for row in edited])
        return [finished[row] for row in rows]

    def _row(self, request: Request) -> Row:
        """Return a request's row, with its edits checked and placed, and any draft taken up."""
        prompt, draft = request.prompt, request.draft
        edits, limit = prompt.edits, None
        if request.edits is not None:
            edits = on_branch(request.edits, draft.kept if draft else prompt.turns[-1].start)
            limit = len(prompt.ids) + self.stops.max_new_tokens
        for edit in edits:
            if edit.span in SPAN_NAMES and edit.span not in LIVE_SPANS:
                raise InputError(
                    f"Whether a token is in {edit.span!r} is known only once more is written, so "
                    "that span cannot be edited while generating. Edit it in a replay, or give "
                    "positions."
                )
            if edit.span in GROWING_SPANS and edit.rows is not None:
                raise InputError(
                    f"The span {edit.span!r} grows while generating, so the edit at {edit.site} "
                    "needs a single vector, or positions for its rows."
                )
        placements = self.network.place(edits, prompt.turns, limit)
        how = self.captures, self.stops, placements, self.seed, self.watcher, draft
        row = Row(self.codec, prompt, request.sample, *how)
        row.resume(draft.trace.ids[row.start : draft.kept] if draft else ())
        return row

    def _misplaced(self, row: Row, trace: Trace) -> int | None:
        """Return the first position where an edit of the CoT or the answer was taken for the other.

        Nothing marks where a plain CoT ends until the answer is written, and a marker of several
        tokens is not known from its first.
        """
        wrong = [p for edit in trace.edits for p in edit.exceptions if p >= row.settled]
        if wrong and self.watcher and trace.turns[-1].format == PLAIN.name:
            raise InputError(
                "An edit of a plain CoT, or of its answer, needs the end of the trace to be "
                "written again, which a watching probe cannot follow. Edit 'generated', or "
                "generate first and then use the probe's `follow`."
            )
        return None if self.watcher else min(wrong, default=None)

    def _rewound(self, row: Row, draft: Draft) -> Row:
        """Return the row as far as the token that was misplaced, to write the rest again."""
        settled = zip(row.placements, on_branch(draft.trace.edits, draft.kept - 1), strict=True)
        edits = tuple(with_exceptions(old.edit, new.exceptions) for old, new in settled)
        return self._row(Request(replace(row.prompt, edits=edits), row.sample, None, draft))

    def _open_checkpoint(self, folder: str | os.PathLike[str], rows: Sequence[Row]) -> Checkpoint:
        """Open the folder, which refuses work that was saved with another model or settings."""
        if self.watcher or any(row.placements for row in rows):
            raise InputError(
                "A checkpoint cannot tell one edit or monitor from another, so it takes only "
                "plain generation. Leave it out."
            )
        model = self.network.facts() | self.codec.facts | {"stop_ids": sorted(self.stops.ids)}
        settings = self.settings | {"dtype": str(self.network.module.dtype)}
        return Checkpoint(Path(folder).expanduser(), settings, model, changes)

    def _resume(self, row: Row, checkpoint: Checkpoint) -> Trace | None:
        """Return the row's saved trace, if this call would make the same. Else resume the row.

        An earlier release may have saved it, so its end and its answer are found again.
        """
        limit = self.stops.max_new_tokens
        written = checkpoint.written(_name(row))
        trace = checkpoint.traces.get(_name(row))
        if len(written) > limit:
            raise InputError(
                f"{checkpoint.folder} holds a trace of {len(written):,} tokens, so max_new_tokens "
                f"cannot be lowered to {limit:,}. Nothing was changed."
            )
        stop = next((n for n, token in enumerate(written[:-1]) if token in self.stops.ids), None)
        if stop is not None:
            written, trace = written[: stop + 1], None
        ended = trace and (trace.stop_reason != "length" or len(trace.generated_ids) == limit)
        if trace and ended and all(_holds(trace, key) for key in self.captures.keys):
            answer = read_answer(trace.tokens, trace.turns[-1], trace.stop_reason, row.prompt.case)
            return replace(trace, case=row.prompt.case, answer=answer)
        row.resume(written)
        return None

    def _decode(
        self,
        rows: Sequence[Row],
        finished: dict[Row, Trace],
        batch_size: int | None,
        on_finish: OnFinish | None,
        checkpoint: Checkpoint | None,
    ) -> dict[Row, Draft]:
        """Write the rows that are not yet `finished`, and put them there.

        Return those of which the end has to be written again.
        """
        drafts: dict[Row, Draft] = {}
        live = dict.fromkeys(row for row in rows if row not in finished)
        ended = [len(trace.generated_ids) for trace in finished.values()]
        prefilling = True

        def finish(row: Row) -> None:
            trace = row.trace(self.settings)
            del live[row]
            if (wrong := self._misplaced(row, trace)) is not None:
                drafts[row] = Draft(replace(trace, activations={}), wrong + 1, wrong + 1)
                return
            if checkpoint:
                checkpoint.add(trace)
            ended.append(len(trace.generated_ids))
            finished[row] = handled(trace, on_finish)

        def save() -> None:
            if checkpoint:
                checkpoint.save({_name(row): row.written for row in live if row.written})

        def report() -> None:
            nonlocal prefilling
            if checkpoint and checkpoint.is_due():
                save()
            if prefilling:  # prompts and resumed tokens go many times faster than new ones
                meter.change_pace()
                prefilling = False
            lengths = [len(row.ids) - row.turn_start for row in live]
            tokens, last = work_left(ended, lengths, self.stops.max_new_tokens) or (None, 0)
            # As a batch empties its steps get faster, but by how much depends on the device.
            expect(tokens, slowest=max(last * len(decoder.active), tokens or 0))

        def expect(tokens: float | None, slowest: float = 0) -> None:
            meter.expect(tokens, slowest, f"{len(ended):,} of {len(rows):,} traces done")

        for row in [row for row in live if row.stop_reason and not self.captures.sites]:
            finish(row)
        if not live:
            save()
            return drafts
        sites = self.captures.sites
        decoder = Decoder(
            self.network, sites, self.sampling, self.stops, finish, self.watched, report
        )
        with progress.metering("Generating") as meter:
            try:
                expect(None)
                decoder.run(list(live), batch_size or decoder.batch_size(list(live), self.captures))
            finally:
                save()
        return drafts


def work_left(ended: Sequence[int], live: Sequence[int], limit: int) -> tuple[float, float] | None:
    """Estimate how many more tokens the live rows will write in all, and the last one to end.

    Past the shortest length at which one ended, a row is taken to end at any token with the same
    chance: the rows that ended by themselves over the tokens written past that length. Until a few
    have ended there is no estimate, unless the limit is near.
    """
    rooms = [limit - length for length in live]
    stopped = [length for length in ended if length < limit]
    if len(stopped) < _FEWEST_ENDED:
        known = len(ended) >= _FEWEST_ENDED or max(rooms, default=0) <= HORIZON
        return (sum(rooms), max(rooms, default=0)) if known else None
    shortest = min(stopped)
    mean = sum(max(length - shortest, 0) for length in (*ended, *live)) / (len(stopped) - 1)
    each = [min(max(shortest - n, 0) + mean, room) for n, room in zip(live, rooms, strict=True)]
    # The longest of n exponential waits exceeds their mean by about mean * log(n).
    last = max(each, default=0) + mean * math.log(max(len(live), 1))
    return sum(each), min(last, max(rooms, default=0))


def generation_of(
    trace: Trace, overrides: Mapping[str, Any], limit: int
) -> tuple[Sampling, int, tuple[str, ...]]:
    """Return the sampling, seed and stop strings with which a cut trace goes on to `limit`."""
    names = ("seed", "stop", *asdict(Sampling()))
    if strays := overrides.keys() - set(names):
        raise unknown("argument", min(strays), names)
    if len(trace.generated_ids) > limit:
        raise InputError(
            f"Trace {trace.id} has written {len(trace.generated_ids):,} tokens, more than the new "
            f"limit of {limit:,}. max_new_tokens counts them too."
        )
    settings = {**trace.generation, **overrides}
    if "temperature" not in settings:
        raise InputError(
            f"Trace {trace.id} does not say how it was sampled. Give `temperature`, and the `seed` "
            "and other arguments that it had; a run has them in its manifest and its config."
        )
    seed = settings.pop("seed", 0)
    stop = settings.pop("stop", ())
    return Sampling(**settings), seed, (stop,) if isinstance(stop, str) else tuple(stop)


def handled(trace: Trace, on_finish: OnFinish | None) -> Trace:
    """Call `on_finish` with a trace. Return the trace that it gives back, or else this one."""
    returned = on_finish(trace) if on_finish else None
    return returned if isinstance(returned, Trace) else trace


def _holds(trace: Trace, key: str) -> bool:
    """Whether a trace has a capture. All step ends include the spaced ones of a higher limit."""
    return any(k in trace.activations for k in (key, key.replace("@spaced_steps", "@step_ends")))


def _name(row: Row) -> str:
    """Return the name under which a checkpoint keeps this row."""
    return sample_name(row.ids[: row.turn_start], row.prompt.case, row.sample)
