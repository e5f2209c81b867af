"""One call of `generate`: its rows, what an earlier call left of them, and its progress."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.engine.codec import Codec
from cotinterp.engine.decode.loop import HORIZON, Decoder
from cotinterp.engine.decode.rows import Draft, Opening, Row, Stops
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.decode.watching import Watcher
from cotinterp.engine.edits import check_fired, on_branch
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.sites import parse_sites
from cotinterp.engine.identity import changes
from cotinterp.engine.inputs import place_live
from cotinterp.errors import InputError, unknown
from cotinterp.store.checkpoint import Checkpoint, sample_name
from cotinterp.traces.edits import Edit
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace, read_answer

OnFinish = Callable[[Trace], object]
_FEWEST_ENDED = 3


@dataclass(frozen=True)
class Request:
    """One sample of a prompt."""

    opening: Opening
    sample: int
    edits: Sequence[Edit] | None = None
    """Those that the caller gave. With None, it has its opening's."""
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
        """A trace for each request. With a `folder`, the work is saved there and taken up again."""
        rows = [self._row(request) for request in requests]
        finished: dict[Row, Trace] = {}
        with ExitStack() as stack:
            checkpoint = None if folder is None else stack.enter_context(self._open(folder, rows))
            for row in rows if checkpoint else ():
                if checkpoint and (kept := self._take_up(row, checkpoint)) is not None:
                    finished[row] = handled(kept, on_finish)
            while drafts := self._decode(rows, finished, batch_size, on_finish, checkpoint):
                rows = [self._again(row, drafts[row]) if row in drafts else row for row in rows]
        given = (row for row, asked in zip(rows, requests, strict=True) if asked.edits is not None)
        check_fired([(row.placements, len(row.ids)) for row in given])
        return [finished[row] for row in rows]

    def _row(self, request: Request) -> Row:
        opening, draft = request.opening, request.draft
        if request.edits is None:
            placements = place_live(self.network, opening.edits, opening, None)
        else:
            edits = on_branch(request.edits, draft.kept if draft else opening.turns[-1].start)
            placements = place_live(self.network, edits, opening, self.stops.max_new_tokens)
        how = self.captures, self.stops, placements, self.seed, self.watcher, draft
        row = Row(self.codec, opening, request.sample, *how)
        row.resume(draft.trace.ids[row.start : draft.kept] if draft else ())
        return row

    def _misplaced(self, row: Row, trace: Trace) -> int | None:
        """The first position at which an edit of the CoT or the answer was taken for the other.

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

    def _again(self, row: Row, draft: Draft) -> Row:
        """The row as far as the token that was misplaced, to write the rest again."""
        old = (placement.edit for placement in row.placements)
        edits = [
            own if (found := new.exceptions) == own.exceptions else replace(own, exceptions=found)
            for own, new in zip(old, on_branch(draft.trace.edits, draft.kept - 1), strict=True)
        ]
        return self._row(Request(replace(row.opening, edits=tuple(edits)), row.sample, None, draft))

    def _open(self, folder: str | os.PathLike[str], rows: Sequence[Row]) -> Checkpoint:
        if self.watcher or any(row.placements for row in rows):
            raise InputError(
                "A checkpoint cannot tell one edit or monitor from another, so it takes only "
                "plain generation. Leave it out."
            )
        model = self.network.facts() | self.codec.facts | {"stop_ids": sorted(self.stops.ids)}
        settings = self.settings | {"dtype": str(self.network.module.dtype)}
        return Checkpoint(Path(folder).expanduser(), settings, model, changes)

    def _take_up(self, row: Row, checkpoint: Checkpoint) -> Trace | None:
        """The row's saved trace, if that is what this call would make. Else the row resumes.

        An earlier release may have saved it, so its end and its answer are found again.
        """
        name, limit = _name(row), self.stops.max_new_tokens
        written, trace = checkpoint.written(name), checkpoint.traces.get(name)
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
            answer = read_answer(trace.tokens, trace.turns[-1], trace.stop_reason, row.opening.case)
            return replace(trace, case=row.opening.case, answer=answer)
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

        Gives those of which the end has to be written again.
        """
        drafts: dict[Row, Draft] = {}
        live = dict.fromkeys(row for row in rows if row not in finished)
        ended = [len(trace.generated_ids) for trace in finished.values()]
        reading = True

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
            nonlocal reading
            if checkpoint and checkpoint.is_due():
                save()
            if reading:  # prompts and resumed tokens go many times faster than new ones
                meter.change_pace()
                reading = False
            lengths = [len(row.ids) - row.turn_start for row in live]
            tokens, last = work_left(ended, lengths, self.stops.max_new_tokens) or (None, 0)
            # As a batch empties its steps get faster, but by how much depends on the device.
            slowest = max(last * len(decoder.active), tokens or 0)
            expect(tokens, slowest)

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
    """How many more tokens the live rows are expected to write, and how many the last to end.

    Past the shortest length at which one ended, a row is taken to end at any token with the same
    chance: the rows that ended by themselves over the tokens written past that length. Until a few
    have ended there is no estimate, unless the limit is near.
    """
    rooms, stopped = [limit - length for length in live], [n for n in ended if n < limit]
    if len(stopped) < _FEWEST_ENDED:
        known = len(ended) >= _FEWEST_ENDED or max(rooms, default=0) <= HORIZON
        return (sum(rooms), max(rooms, default=0)) if known else None
    shortest = min(stopped)
    mean = sum(max(length - shortest, 0) for length in (*ended, *live)) / (len(stopped) - 1)
    each = [min(max(shortest - n, 0) + mean, room) for n, room in zip(live, rooms, strict=True)]
    last = max(each, default=0) + mean * math.log(max(len(live), 1))  # the longest of so many
    return sum(each), min(last, max(rooms, default=0))


def generation_of(
    trace: Trace, given: Mapping[str, Any], limit: int
) -> tuple[Sampling, int, tuple[str, ...]]:
    """The sampling, seed and stop strings with which a cut trace goes on to `limit` tokens."""
    names = ("seed", "stop", *asdict(Sampling()))
    for name in given.keys() - set(names):
        raise unknown("argument", name, names)
    if len(trace.generated_ids) > limit:
        raise InputError(
            f"Trace {trace.id} has written {len(trace.generated_ids):,} tokens, more than the new "
            f"limit of {limit:,}. max_new_tokens counts them too."
        )
    settings = {**trace.generation, **given}
    if "temperature" not in settings:
        raise InputError(
            f"Trace {trace.id} does not say how it was sampled. Give `temperature`, and the `seed` "
            "and other arguments that it had; a run has them in its manifest and its config."
        )
    seed, stop = settings.pop("seed", 0), settings.pop("stop", ())
    return Sampling(**settings), seed, (stop,) if isinstance(stop, str) else tuple(stop)


def handled(trace: Trace, on_finish: OnFinish | None) -> Trace:
    """The trace that `on_finish` gives back for this one, if it gives one."""
    returned = on_finish(trace) if on_finish else None
    return returned if isinstance(returned, Trace) else trace


def _holds(trace: Trace, key: str) -> bool:
    """The ends of all steps include the spaced ones, which a study takes at a higher limit."""
    return (
        key in trace.activations or key.replace("@spaced_steps", "@step_ends") in trace.activations
    )


def _name(row: Row) -> str:
    return sample_name(row.ids[: row.turn_start], row.opening.case, row.sample)
