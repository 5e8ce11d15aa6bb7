"""The disk tier's folder, and the SQLite index through which any number of processes share it. Every call blocks.

A file's row is committed before the file is made, and its removal after the file is gone. So a kill at any point
leaves no more than the size limit. The index has a rollback journal, since a write-ahead log fails across hosts.
"""

import contextlib
import errno
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from baton.files import make_private_database, make_private_folder
from baton.kv_cache.block_files import FORMAT_VERSION, MAGIC
from baton.kv_cache.store import Names, Place

MAX_FILES = 1 << 21
_INDEX_BYTES_A_FILE = 512
_SHARE_LEFT_FREE, _MOST_BYTES_LEFT_FREE = 0.02, 1 << 30
_LOCK_SECONDS = 60.0
_PAUSE_SECONDS = 0.02  # between the transactions of a long job, since SQLite gives its lock in no order
_CLAIM_NANOSECONDS = 10 * 10**9  # after this long a file's writer is taken for dead
_FILES_A_TRANSACTION = 256
_OWN_FILE = re.compile(r"([0-9a-f]{64})\.(?:kv|([0-9a-f]{16})\.tmp)")
# `writer` is null once a file can be read. `changes` lets other processes follow without listing everything.
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS folder AS SELECT hex(randomblob(8)) AS id, 0 AS bytes, 0 AS files;
CREATE TABLE IF NOT EXISTS files (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, bytes INTEGER, used INTEGER, writer TEXT, routed INTEGER
);
CREATE INDEX IF NOT EXISTS by_use ON files (used);
CREATE TABLE IF NOT EXISTS changes (number INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB, routed INTEGER);
CREATE TRIGGER IF NOT EXISTS on_insert AFTER INSERT ON files BEGIN
    UPDATE folder SET bytes = bytes + new.bytes, files = files + 1;
END;
CREATE TRIGGER IF NOT EXISTS on_update AFTER UPDATE OF writer, routed ON files
WHEN new.writer IS NULL AND (old.writer IS NOT NULL OR new.routed != old.routed) BEGIN
    INSERT INTO changes (name, routed) VALUES (new.name, new.routed);
END;
CREATE TRIGGER IF NOT EXISTS on_delete AFTER DELETE ON files BEGIN
    UPDATE folder SET bytes = bytes - old.bytes, files = files - 1;
    INSERT INTO changes (name) VALUES (old.name);
END;
PRAGMA user_version = 1;
COMMIT;
"""
_ROWS = "SELECT name, writer FROM files "


class Changes(NamedTuple):
    names: dict[bytes, bool | None]  # as `Names`; None for a block that has gone
    is_listing: bool  # no other block is held


class DiskFolder:
    """Keeps the files of one layout id, in a folder whose limit it shares with those of others."""

    def __init__(self, path: str, limit_bytes: int, layout_id: bytes, file_bytes: int) -> None:
        self.root = Path(path, f"baton-kv-{os.getuid()}")
        self.index = self.root / f"index-{FORMAT_VERSION}.sqlite"
        self.identity = ""  # of the index, once `changes` has read it
        self.charged_bytes = max(file_bytes + _INDEX_BYTES_A_FILE, limit_bytes // MAX_FILES)
        self.capacity = limit_bytes // self.charged_bytes
        self._limit_bytes, self.layout_id = limit_bytes, layout_id
        self.faults: list[OSError] = []  # that stopped no more than one file. The caller takes them
        self._last_change, self._must_list = 0, False
        self._connection: sqlite3.Connection | None = None
        self._opened: os.stat_result

    def path_of(self, name: bytes) -> str:
        return self._path(name + self.layout_id, None)

    def changes(self) -> Changes:
        """Returns what any process has changed since the last call."""
        with self._transaction("BEGIN") as index:
            ((identity,),) = index.execute("SELECT id FROM folder")
            rows = index.execute("SELECT * FROM changes WHERE number > ?", [self._last_change]).fetchall()
            has_missed_some = bool(rows) and rows[0][0] > self._last_change + 1
            is_listing = identity != self.identity or has_missed_some or self._must_list
            if is_listing:
                rows = index.execute("SELECT number, name, routed FROM files WHERE writer IS NULL").fetchall()
            ((last,),) = index.execute("SELECT ifnull(max(number), 0) FROM changes")
        own = {name.removesuffix(self.layout_id): routed for _, name, routed in rows if name.endswith(self.layout_id)}
        self.identity, self._last_change, self._must_list = identity, last, False
        return Changes({name: None if routed is None else bool(routed) for name, routed in own.items()}, is_listing)

    def claim(self, names: Names) -> dict[bytes, Place]:
        """Evicts files to make room. Returns a draft's path, which no other claim has, for each block to write."""
        now, writer, claimed = time.time_ns(), os.urandom(8).hex(), []
        with self._transaction() as index:
            for name in names:
                row = name + self.layout_id
                self._remove(index, "WHERE name = ? AND writer NOTNULL AND used < ?", row, now - _CLAIM_NANOSECONDS)
                if not index.execute(_ROWS + "WHERE name = ?", [row]).fetchall():
                    claimed.append(name)
            limit_bytes = self._present_limit(index)
            if len(claimed) * self.charged_bytes > limit_bytes < self._limit_bytes:
                self.faults.append(OSError(errno.ENOSPC, "the disk has too little free space", str(self.root)))
            del claimed[limit_bytes // self.charged_bytes :]
            self._evict(index, limit_bytes - len(claimed) * self.charged_bytes)
            rows = [(name + self.layout_id, self.charged_bytes, now, writer, names[name]) for name in claimed]
            index.executemany("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", rows)
        for shard in {name[:1].hex() for name in claimed}:
            (self.root / shard).mkdir(0o700, exist_ok=True)
        return {name: self._path(name + self.layout_id, writer) for name in claimed}

    def commit(self, drafts: dict[bytes, Place], written: Collection[bytes]) -> None:
        """Gives the drafts that were `written` their names, unless their claims have gone meanwhile."""
        left = dict(drafts)
        try:
            with self._transaction() as index:
                for name, draft in drafts.items():
                    own = "WHERE name = ? AND writer = ?", name + self.layout_id, str(draft).split(".")[-2]
                    if name in written and index.execute(_ROWS + own[0], own[1:]).fetchall():
                        with self._noting_faults():
                            os.rename(str(draft), self.path_of(name))
                            del left[name]
                            index.execute(f"UPDATE files SET writer = NULL {own[0]}", own[1:])
                    self._remove(index, *own)
        finally:  # on a full disk, the index may fail too
            for draft in left.values():
                Path(str(draft)).unlink(missing_ok=True)

    def touch(self, names: Names) -> None:
        uses = enumerate(names.items(), time.time_ns())
        with self._transaction() as index:
            index.executemany(
                "UPDATE files SET used = CASE WHEN writer IS NULL THEN ? ELSE used END, routed = routed OR ? "
                "WHERE name = ?",
                [(used, is_routing_key, name + self.layout_id) for used, (name, is_routing_key) in uses],
            )

    def drop(self, names: Collection[bytes]) -> None:
        with self._transaction() as index:
            for name in names:
                self._remove(index, "WHERE name = ? AND writer IS NULL", name + self.layout_id)

    def clear(self) -> None:
        """Removes the files of every layout id, a few at a time, so that other processes can go on."""
        self._must_list = True  # the caller has forgotten them all, and some may stay
        with self._transaction("BEGIN") as index:
            ((last,),) = index.execute("SELECT max(number) FROM files")
        removed = 1
        while removed:
            with self._transaction() as index:
                removed = self._remove(index, "WHERE number <= ? LIMIT ?", last, _FILES_A_TRANSACTION)
            time.sleep(_PAUSE_SECONDS)
        with self._transaction() as index:  # the names are hashes of prompts. The gap has others list the files anew
            index.execute("DELETE FROM changes")
            index.execute("INSERT INTO changes (name) VALUES (x'')")
        self.tidy()

    def tidy(self) -> None:
        """Applies a limit that was lowered, and removes Baton's files that the index has lost, as in a power cut."""
        with self._transaction() as index:
            self._evict(index, self._limit_bytes)
        for shard in self.root.glob("[0-9a-f][0-9a-f]/"):
            found = [each for each in map(_OWN_FILE.fullmatch, os.listdir(shard)) if each]
            with self._transaction("BEGIN") as index:
                bounds = [first := bytes.fromhex(shard.name), first + b"\xff" * 32]
                known = dict(index.execute(_ROWS + "WHERE name BETWEEN ? AND ?", bounds))
            for file in found:
                name, writer, path = bytes.fromhex(file[1]), file[2], shard / file[0]
                if (name not in known or writer not in (None, known[name])) and _is_block_file(path, bool(writer)):
                    with self._noting_faults():
                        path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _path(self, row: bytes, writer: str | None) -> str:
        return f"{self.root}/{row[:1].hex()}/{row.hex()}.{f'{bytes.fromhex(writer).hex()}.tmp' if writer else 'kv'}"

    def _present_limit(self, index: sqlite3.Connection) -> int:
        """Returns the size limit, or less if the disk would otherwise fill up."""
        disk = shutil.disk_usage(self.root)
        spare_bytes = disk.free - min(_MOST_BYTES_LEFT_FREE, int(_SHARE_LEFT_FREE * disk.total))
        return max(0, min(self._limit_bytes, _used_bytes(index) + spare_bytes))

    def _evict(self, index: sqlite3.Connection, most_bytes: int) -> None:
        while _used_bytes(index) > most_bytes:
            if not self._remove(index, "ORDER BY used, number DESC LIMIT 1"):
                raise ValueError("its total differs from its rows")
        kept = "(SELECT 2 * files + 64 FROM folder)"
        index.execute(f"DELETE FROM changes WHERE number <= (SELECT max(number) FROM changes) - {kept}")

    def _remove(self, index: sqlite3.Connection, which: str, *values: object) -> int:
        rows = index.execute(_ROWS + which, values).fetchall()
        for name, writer in rows:
            if not index.execute("DELETE FROM files WHERE name = ?", [name]).rowcount:
                raise ValueError("a row cannot be found by its name")
            for path in {self._path(name, writer), self._path(name, None)}:  # a writer may have died after renaming
                with self._noting_faults(), contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    os.unlink(path)
        return len(rows)

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.faults.append(error)

    @contextlib.contextmanager
    def _transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[sqlite3.Connection]:
        try:
            (index := self._connect()).execute(begin)
            yield index
            index.execute("COMMIT")
        except BaseException:
            self.close()  # which rolls back
            raise

    def _connect(self) -> sqlite3.Connection:
        """Opens the index again if anyone has deleted or replaced it."""
        with contextlib.suppress(FileNotFoundError):
            if self._connection and os.path.samestat(self._opened, os.stat(self.index)):
                return self._connection
        self.close()
        self._make_private()
        self._opened = os.stat(self.index)
        index = self._connection = sqlite3.connect(self.index, _LOCK_SECONDS, isolation_level=None)
        index.execute("PRAGMA synchronous = OFF")  # a power cut costs only cached blocks
        if not index.execute("PRAGMA user_version").fetchone()[0]:
            index.executescript(_SCHEMA)
        return index

    def _make_private(self) -> None:
        make_private_folder(self.root)
        make_private_database(self.index)


def _used_bytes(index: sqlite3.Connection) -> int:
    return int(index.execute("SELECT bytes FROM folder").fetchone()[0])


def _is_block_file(path: Path, is_draft: bool) -> bool:
    """Whether a file begins as Baton's do. A draft's first section may not have been written."""
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                start = file.read(len(MAGIC))
            return start == MAGIC or (is_draft and not any(start))
    return False
