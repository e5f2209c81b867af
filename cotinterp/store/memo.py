"""A memo: JSON values by key in one SQLite file, for answers that are costly to get again."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError
from cotinterp.store.versions import check_format

FORMAT = 1
_PATIENCE_SECONDS = 120


def key_of(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Memo:
    """Threads and processes may share one. The file appears with its first value."""

    file: Path

    def get(self, key: str) -> Any:
        return self.get_many([key]).get(key)

    def get_many(self, keys: list[str]) -> dict[str, Any]:
        if not self.file.exists():
            return {}
        with self._opened() as database:
            if not self._begun(database):
                return {}
            query = "SELECT key, value FROM memo WHERE key = ?"
            rows = (row for key in keys for row in database.execute(query, (key,)))
            return {key: json.loads(value) for key, value in rows}

    def put(self, values: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._opened() as database:
            database.execute("BEGIN IMMEDIATE")
            if not self._begun(database):
                database.execute("CREATE TABLE memo (key TEXT PRIMARY KEY, value TEXT)")
                database.execute(f"PRAGMA user_version = {FORMAT}")
            database.executemany("REPLACE INTO memo VALUES (?, ?)", rows)
            database.commit()

    def _begun(self, database: sqlite3.Connection) -> bool:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version:
            check_format(version, FORMAT, self.file)
        return bool(version)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.file, _PATIENCE_SECONDS)) as database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot use {self.file}: {error}.") from error
