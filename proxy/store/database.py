"""The SQLite file. Every method blocks."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from proxy.core.formats import FORMAT, decode
from proxy.core.records import Record
from proxy.store.base import PIN_LIFE, StoreError

MEMORY = ":memory:"
APPLICATION_ID = int.from_bytes(b"Tide")
SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS pins (
    name TEXT PRIMARY KEY, owner TEXT NOT NULL, expires REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS pins_by_expiry ON pins (expires);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
START_AFRESH = "It was left as it was. Move it aside to start afresh, or set `state` to another file."


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            if path != MEMORY:
                self._prepare(Path(path))
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            # The lock lasts as long as the process, which keeps a second proxy out.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.executescript(SCHEMA)
            self.records = _read(self._db)
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            raise StoreError(self._explain(error)) from error

    def _prepare(self, file: Path) -> None:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(0o600)
            return
        if file.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
            raise sqlite3.DatabaseError("file is not a database")
        # Read-only, so that a file that is refused is not touched.
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, timeout=0)) as db:
            if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                return
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise StoreError(f"{file} is another program's database. {START_AFRESH}")
            if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise StoreError(
                    f"{file} is in format {found}, from a newer Tidegate; this one reads up to {FORMAT}. "
                    "It was left as it was. Upgrade Tidegate, or set `state` to another file."
                )
            if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(finding.split()))
            _read(db)

    def _explain(self, error: Exception) -> str:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith("SQLITE_BUSY"):
            return (
                f"{self.path} is in use by another proxy. Stop that one, set `state` to another file, "
                "or share one quota through `state: redis://…`."
            )
        if isinstance(error, OSError | sqlite3.OperationalError) and code != "SQLITE_ERROR":  # no such table
            return f"cannot open the state file {self.path}: {error}"
        return f"{self.path} is damaged ({error}). {START_AFRESH}"

    def write(self, records: dict[str, bytes | None], pins: dict[str, str], now: float) -> None:
        with self._db:
            for name, data in records.items():
                if data is None:
                    self._db.execute("DELETE FROM records WHERE name = ?", (name,))
                else:
                    self._db.execute("REPLACE INTO records VALUES (?, ?)", (name, data))
            if pins:
                rows = [(name, owner, now + PIN_LIFE) for name, owner in pins.items()]
                self._db.executemany("REPLACE INTO pins VALUES (?, ?, ?)", rows)
                self._db.execute("DELETE FROM pins WHERE expires < ?", (now,))

    def owners(self, names: Sequence[str], now: float) -> dict[str, str]:
        query = "SELECT name, owner FROM pins WHERE name IN (SELECT value FROM json_each(?)) AND expires > ?"
        return dict(self._db.execute(query, (json.dumps(names), now)))

    def close(self) -> None:
        self._db.close()


def _read(db: sqlite3.Connection) -> dict[str, Record]:
    return {name: decode(data) for name, data in db.execute("SELECT name, CAST(data AS BLOB) FROM records")}
