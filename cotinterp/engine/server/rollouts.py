"""Rows that servers write: sharing them out, and going on when a server fails.

A row is asked for in segments, so a failure loses little, a checkpoint holds unfinished traces, and
no request takes long. Each row has a thread, which asks one server for segment after segment and
needs nothing of the caller. So the servers go on while the local model is at other work. Rows and
the local model are touched only by the caller, in `collect` and `wait`.

A server gets rows only once its model has been checked. After any failure its rows go back to the
queue, and it is checked again: what answers at its address next may be another model.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from cotinterp import progress
from cotinterp.engine.codec import Codec
from cotinterp.engine.decode.rows import Row, Stops
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.forward.network import Network
from cotinterp.engine.server.check import check_model
from cotinterp.engine.server.client import Client, RequestError
from cotinterp.engine.server.connection import Connection
from cotinterp.engine.server.dialects import Query, check_sampling
from cotinterp.engine.server.settings import Server
from cotinterp.errors import InputError, needs

OnUse = Callable[[dict[str, Any]], object]
SEGMENT = 512
SEGMENT_WITH_STOP_STRINGS = 64
"""Shorter, since a server writes on past a stop string until it is seen here."""
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
SECONDS_TRUSTED_IDLE = 10.0
"""A server that has had no request for longer may have been restarted unnoticed."""
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclass(eq=False)
class _Rollout:
    """A row as its thread sees it."""

    row: Row
    ids: list[int]
    """Its ids so far, which may be ahead of the row's."""
    ended: bool = False
    failures: int = 0
    """How many of its requests have failed in a row."""


@dataclass(eq=False)
class _Host:
    """A server, and how it is faring."""

    server: Server
    client: Client
    connection: Connection | None = None
    """None until it is checked, and again after a failure."""
    load: int = 0
    allowed: int = 0
    """The most load. A failure halves it, in case it was the cause; each segment adds one."""
    failures: int = 0
    """How many checks in a row have not reached it."""
    reason: str = ""
    next_check: float = 0.0
    last_heard: float = 0.0


class Rollouts:
    """Has servers write the rows that are added to it. Nothing is sent before the first `wait`.

    `on_use` is called with the facts of a server whenever it has passed its check.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        network: Network,
        codec: Codec,
        sampling: Sampling,
        stops: Stops,
        on_use: OnUse | None = None,
    ) -> None:
        self._on_use = on_use
        self._network, self._codec, self._sampling, self._stops = network, codec, sampling, stops
        with needs("servers", "Sampling from a server"):
            self._hosts = [_Host(s, Client(s.url, s.variable, s.timeout)) for s in servers]
        self._rollouts: dict[Row, _Rollout] = {}
        self._told: set[str] = set()
        self._changed = threading.Condition()
        """Guards the hosts and all that follows, and wakes the caller."""
        self._waiting: deque[_Rollout] = deque()
        self._arrived: list[tuple[Row, Connection, list[int] | None]] = []
        """Segments that their rows have not yet taken. None says that a context is full."""
        self._error: BaseException | None = None
        self._closed = False

    @property
    def has_room(self) -> bool:
        """Whether too few rows are waiting to fill the servers once more."""
        return len(self._waiting) < max(sum(host.allowed for host in self._hosts), 1)

    @property
    def needs_caller(self) -> bool:
        """Whether `wait` has a server to check or an error to raise."""
        return self._error is not None or any(map(self._is_due, self._hosts))

    def add(self, rows: Sequence[Row]) -> None:
        """Queue these rows. Sorting them puts shared prefixes together."""
        with self._changed:
            for row in sorted(rows, key=lambda row: row.prompt.ids):
                self._rollouts[row] = _Rollout(row, row.ids[:])
                self._waiting.append(self._rollouts[row])
            self._share_out()

    def collect(self) -> tuple[dict[Row, dict[str, Any]], list[Row]]:
        """Give rows the tokens that have arrived.

        Returns:
            The rows that took some, each with facts of the server that wrote them. And the rows
            that leave here, because they have stopped or have outgrown a server's context.
        """
        with self._changed:
            arrived, self._arrived = self._arrived, []
        writers, leaving = {}, []
        for row, connection, ids in arrived:
            if row not in self._rollouts:  # it was written past a stop string
                continue
            for token in ids or ():
                row.append(token)
                if row.stop_reason:
                    break
            if ids:
                writers[row] = connection.facts
                progress.count_tokens(len(ids))
            else:
                self._tell(
                    f"Some traces outgrow the context of {connection.server.url}, so the local "
                    "model finishes them. Start the server with a longer context."
                )
            if ids is None or row.stop_reason:
                self._rollouts.pop(row).ended = True
                leaving.append(row)
        return writers, leaving

    def wait(self, block: bool) -> None:
        """Check the servers that are due, and if `block` wait a while for tokens to arrive.

        It raises once no server can go on, but not before all that has arrived is collected.
        """
        due = [host for host in self._hosts if self._is_due(host) and not self._error]
        for host in due:
            self._check(host)
        with self._changed:
            for host in due:
                host.last_heard = time.monotonic()
            self._share_out()
            if self._error and not self._arrived:
                raise self._error
            if block and not self._arrived:
                checks = [h.next_check - time.monotonic() for h in self._hosts if not h.connection]
                pause = min([_SECONDS_BETWEEN_REPORTS, *(checks if self._waiting else ())])
                self._changed.wait(max(pause, 0))

    def close(self) -> None:
        """Send nothing more. Requests in flight are abandoned."""
        with self._changed:
            self._closed = True
        for host in self._hosts:
            host.client.close()

    # In the caller's thread

    def _is_due(self, host: _Host) -> bool:
        return bool(self._waiting) and not host.connection and time.monotonic() >= host.next_check

    def _check(self, host: _Host) -> None:
        """Check a server and put it to use, or note that it cannot be reached."""
        network, stop_ids = self._network, self._stops.ids
        vocabulary = network.module.get_input_embeddings().weight.shape[0]
        eos = getattr(self._codec.tokenizer, "eos_token_id", None)
        ends = stop_ids if eos is None else {*stop_ids, eos}
        longest = max((row.prompt.ids for row in self._rollouts), key=len, default=[0])
        try:
            connection = Connection(host.server, host.client, vocabulary, ends)
            if remark := check_sampling(connection.kind, self._sampling):
                self._tell(remark)
            connection.gap = check_model(connection, network, self._codec, stop_ids, longest)
        except RequestError as error:
            self._note_absence(host, error)
            return
        if self._on_use:
            self._on_use(connection.facts)
        with self._changed:
            host.connection, host.failures, host.last_heard = connection, 0, time.monotonic()
            host.allowed = min(host.allowed or connection.concurrency, connection.concurrency)

    def _note_absence(self, host: _Host, error: RequestError) -> None:
        """Put off a server's next check, and give up when every server is out of retries."""
        host.next_check = time.monotonic() + _pause(host.failures)
        host.failures += 1
        host.reason = f"{host.server.url} failed {host.failures} times in a row: {error}."
        if all(other.failures > other.server.retries for other in self._hosts):
            self._error = _gave_up(" ".join(other.reason for other in self._hosts))
        elif host.failures == host.server.retries + 1:
            self._tell(f"{host.reason} The other servers take its share.")

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            progress.tell(message)

    # In any thread, with the lock

    def _share_out(self) -> None:
        """Start waiting rows, each on the server that has the least of its load."""
        now = time.monotonic()
        for host in self._hosts:
            if self._waiting and not host.load and now - host.last_heard > SECONDS_TRUSTED_IDLE:
                host.connection = None
        while self._waiting and not (self._closed or self._error):
            free = [host for host in self._hosts if host.connection and host.load < host.allowed]
            if not free:
                return
            host = min(free, key=lambda host: host.load / host.allowed)
            host.load += 1
            work = self._waiting.popleft(), host, host.connection
            # An interrupted program must not wait for its requests, as a pool's threads make it.
            threading.Thread(target=self._run, name="rollout", args=work, daemon=True).start()

    def _fail(self, rollout: _Rollout, host: _Host, used: Connection, error: RequestError) -> None:
        """Take a server out of use. Give up on a row that fails although its server passes."""
        rollout.failures += 1
        if rollout.failures >= (host.server.retries + 1) * len(self._hosts):
            reason = f"A request to {host.server.url} failed {rollout.failures} times: {error}."
            self._error = self._error or _gave_up(reason)
        if host.connection is used:
            host.connection, host.allowed = None, max(host.allowed // 2, 1)
            host.next_check = time.monotonic() + _pause(rollout.failures - 1)

    # In a row's thread

    def _run(self, rollout: _Rollout, host: _Host, connection: Connection) -> None:
        """Ask for a row's segments until it ends, or until its server is out of use."""
        try:
            while host.connection is connection and not (rollout.ended or self._closed):
                self._extend(rollout, host, connection)
        except RequestError as error:
            with self._changed:
                self._fail(rollout, host, connection, error)
        except Exception as error:  # noqa: BLE001 - it is raised again in the caller's thread
            self._error = self._error or error
        with self._changed:
            host.load -= 1
            if not rollout.ended:
                self._waiting.appendleft(rollout)
            self._share_out()
            self._changed.notify()

    def _extend(self, rollout: _Rollout, host: _Host, connection: Connection) -> None:
        """Ask for the tokens up to the next multiple of the segment's length.

        A reply may be shorter, as when the server stops at a token that is no stop id here.
        """
        stops, row = self._stops, rollout.row
        length = SEGMENT_WITH_STOP_STRINGS if stops.strings else SEGMENT
        written = len(rollout.ids) - row.turn_start
        tokens = min(length - written % length, stops.max_new_tokens - written)
        seed = segment_seed(row.key, len(rollout.ids))
        query = Query(rollout.ids, tokens, self._sampling, seed, stops.ids)
        try:
            ids = connection.complete(query).ids
        except RequestError as error:
            if not error.too_long:
                raise
            ids = None
        with self._changed:
            self._arrived.append((row, connection, ids))
            rollout.ids += ids or ()
            rollout.failures = 0
            if ids is None or ids[-1] in stops.ids or written + len(ids) == stops.max_new_tokens:
                rollout.ended = True
            host.last_heard = time.monotonic()
            host.allowed = min(host.allowed + 1, connection.concurrency)
            self._share_out()
            self._changed.notify()


def segment_seed(key: int, position: int) -> int:
    """Return the seed of the segment that begins at a position, in the 31 bits that all take."""
    return int.from_bytes(sha256(repr((key, position)).encode()).digest()[:4]) >> 1


def _pause(failures: int) -> float:
    return min(FIRST_PAUSE * 2 ** min(failures, 16), LONGEST_PAUSE)


def _gave_up(reason: str) -> InputError:
    return InputError(
        f"{reason} A study, or a call with a checkpoint, keeps what was written: run it again "
        "with this server, another one or none."
    )
