"""The files and jobs under `batch_dir`: an SQLite index, and plain files. Every call blocks.

Several routers may use one folder. A file or folder is written before its row, and `sweep` removes any without one.
"""

import contextlib
import json
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from baton.api.bodies import Json
from baton.batches.settings import BatchSettings
from baton.errors import RequestError, SetupError
from baton.files import make_private_database, make_private_folder, open_private, sync_folder

FORMAT_VERSION = 1
MAX_ENTRIES, MAX_OPEN_JOBS = 100_000, 1000  # files and jobs, each
MAKE_ROOM = "delete files, cancel jobs, or raise batch_dir_size"
_LOCK_SECONDS = 30.0
_ORPHAN_SECONDS = 3600  # until then, its writer may still be at work
_COLUMNS = "id TEXT PRIMARY KEY, bytes INTEGER, kept_until REAL, fields TEXT"
_SCHEMA = f"""BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files ({_COLUMNS});
CREATE TABLE IF NOT EXISTS batches ({_COLUMNS});
CREATE INDEX IF NOT EXISTS open_batches ON batches (kept_until);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;"""
_IS_KEPT = "(kept_until IS NULL OR kept_until > :now)"  # it is null for a job that has not ended

Table = Literal["files", "batches"]


class BatchStore:
    """A row's `fields` are the object that the API returns."""

    def __init__(self, settings: BatchSettings) -> None:
        self.settings, self.root = settings, Path(settings.folder, "baton-batches")
        self._index = self.root / "index.sqlite"
        self.keep_seconds = settings.keep_days * 86400

    def check(self) -> None:
        """Makes the folder. Raises a SetupError if it cannot be used."""
        try:
            with self._writing():
                pass
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot use batch_dir {self.settings.folder}: {describe_disk_error(error)}") from None

    def path_of(self, table: Table, own_id: str) -> Path:
        """Returns a file's content, or an open job's folder. The id must be one that this store gave."""
        return self.root / table / own_id

    def get(self, table: Table, own_id: str) -> Json:
        rows = self._read(f"SELECT fields FROM {table} WHERE id = :id AND {_IS_KEPT}", id=own_id)
        if not rows:
            kind = "file" if table == "files" else "batch"
            raise RequestError(f"no {kind} has the id {own_id[:100]!r}; it may have expired", None, 404, "not_found")
        return json.loads(rows[0][0])

    def page(
        self, table: Table, after: str | None, count: int, is_oldest_first: bool, purpose: str | None
    ) -> list[Json]:
        """A cursor is good even once its row has gone, since a client may delete as it lists."""
        order, beyond = ("ASC", ">") if is_oldest_first else ("DESC", "<")
        query = f"""SELECT fields FROM {table} WHERE {_IS_KEPT} AND (:after IS NULL OR id {beyond} :after)
            AND (:purpose IS NULL OR json_extract(fields, '$.purpose') = :purpose) ORDER BY id {order} LIMIT :count"""
        return [json.loads(fields) for (fields,) in self._read(query, after=after, purpose=purpose, count=count)]

    def open_jobs(self) -> list[Json]:
        rows = self._read("SELECT fields FROM batches WHERE kept_until IS NULL ORDER BY id")
        return [json.loads(fields) for (fields,) in rows]

    def add_file(self, source: BinaryIO, size: int, filename: str, keep_seconds: float | None) -> Json:
        with self._writing() as db:
            self._check_room(db, "files", size)
        path = self.path_of("files", file_id := new_id("file-"))
        try:
            with open_private(path) as file:
                shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())
            with self._writing() as db:
                self._check_room(db, "files", size)
                return self._insert_file(db, file_id, filename, "batch", keep_seconds)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def add_job(self, job: Json) -> None:
        """The job gets a link of its own to its input, so that it outlives that file."""
        size, folder = self.get("files", job["input_file_id"])["bytes"], self.path_of("batches", job["id"])
        with self._writing() as db:
            self._check_room(db, "batches", size)
            if db.execute("SELECT COUNT(*) FROM batches WHERE kept_until IS NULL").fetchone()[0] >= MAX_OPEN_JOBS:
                raise RequestError(f"{MAX_OPEN_JOBS} batches are open, which is the limit", status=429)
            folder.mkdir(0o700)
            os.link(self.path_of("files", job["input_file_id"]), folder / "input.jsonl")
            sync_folder(folder)
            sync_folder(folder.parent)
            db.execute("INSERT INTO batches VALUES (?, ?, NULL, ?)", [job["id"], size, json.dumps(job)])

    def update_job(self, job_id: str, change: Callable[[Json], Json], held_bytes: int | None = None) -> Json:
        """Adds the fields that `change` returns for the job as it now stands, and returns the job."""
        with self._writing() as db:
            return self._update(db, job_id, change, held_bytes)

    def end_job(self, job_id: str, change: Callable[[Json], Json], outputs: dict[str, Path]) -> None:
        """Ends a job, and gives it these files by field."""
        with self._writing() as db:
            job = self._update(db, job_id, change, 0)
            ids = {key: new_id("file-") for key in outputs}
            for key, path in outputs.items():
                path.replace(self.path_of("files", ids[key]))
                keep_seconds = (job["output_expires_after"] or {}).get("seconds")
                self._insert_file(db, ids[key], f"{job_id}_{path.name}", "batch_output", keep_seconds)
            self._update(db, job_id, lambda _: ids, None)
            db.execute("UPDATE batches SET kept_until = ? WHERE id = ?", [time.time() + self.keep_seconds, job_id])
        shutil.rmtree(self.path_of("batches", job_id), ignore_errors=True)

    def delete(self, table: Table, own_id: str) -> None:
        """A job that is ending can be deleted too, with its results, since it may lack the room to end."""
        if self.get(table, own_id)["status"] in ("validating", "in_progress"):
            raise RequestError("the batch is still open; cancel it first", status=409)
        with contextlib.suppress(FileNotFoundError):  # first, since a full disk has no room for the index's journal
            _remove(table, self.path_of(table, own_id))
        with self._writing() as db:
            db.execute(f"DELETE FROM {table} WHERE id = ?", [own_id])

    def free_bytes(self) -> int:
        query = f"SELECT TOTAL(bytes) FROM files WHERE {_IS_KEPT} UNION ALL SELECT TOTAL(bytes) FROM batches"
        return self.settings.max_bytes - int(sum(size for (size,) in self._read(query)))

    def sweep(self) -> None:
        """Removes what has expired, and what a crash left behind."""
        if not self._index.exists():
            return
        for (file_id,) in self._read(f"SELECT id FROM files WHERE NOT {_IS_KEPT}"):
            self.path_of("files", file_id).unlink(missing_ok=True)
        with self._writing() as db:
            for table, condition in ("files", "1"), ("batches", "kept_until IS NULL"):
                db.execute(f"DELETE FROM {table} WHERE kept_until <= ?", [time.time()])
                known = {own_id for (own_id,) in db.execute(f"SELECT id FROM {table} WHERE {condition}")}
                for name in set(os.listdir(self.root / table)) - known:
                    with contextlib.suppress(FileNotFoundError):
                        if (path := self.root / table / name).stat().st_mtime < time.time() - _ORPHAN_SECONDS:
                            _remove(table, path)

    def _check_room(self, db: sqlite3.Connection, table: Table, size: int) -> None:
        if size > self.free_bytes():
            needs = "the file" if table == "files" else "the job's working copy of its input"
            problem = f"{needs} would pass the limit of {self.settings.max_bytes:,} bytes; {MAKE_ROOM}"
            raise RequestError(problem, status=413, code="storage_full")
        if db.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0] >= MAX_ENTRIES:
            raise RequestError(f"{MAX_ENTRIES:,} {table} are stored, which is the limit; delete some", status=413)

    def _insert_file(
        self, db: sqlite3.Connection, file_id: str, filename: str, purpose: str, keep_seconds: float | None
    ) -> Json:
        path, now = self.path_of("files", file_id), time.time()
        sync_folder(path.parent)
        size, kept_until = path.stat().st_size, now + min(keep_seconds or self.keep_seconds, self.keep_seconds)
        file = {"id": file_id, "object": "file", "bytes": size, "created_at": int(now), "expires_at": int(kept_until)}
        file |= {"filename": filename, "purpose": purpose, "status": "processed", "status_details": None}
        db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", [file_id, size, kept_until, json.dumps(file)])
        return file

    def _update(
        self, db: sqlite3.Connection, job_id: str, change: Callable[[Json], Json], held_bytes: int | None
    ) -> Json:
        row = db.execute("SELECT fields, bytes FROM batches WHERE id = ?", [job_id]).fetchone()
        job = json.loads(row[0]) if row else self.get("batches", job_id)
        new = json.dumps(job := job | change(job)), row[1] if held_bytes is None else held_bytes
        if new != row:
            db.execute("UPDATE batches SET fields = ?, bytes = ? WHERE id = ?", [*new, job_id])
        return job

    def _read(self, query: str, **values: Any) -> list[Any]:
        """Nothing is created until there is something to keep."""
        if not self._index.exists():
            return []
        with contextlib.closing(self._connect()) as db:
            return db.execute(query, values | {"now": time.time()}).fetchall()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        for folder in self.root, self.root / "files", self.root / "batches":
            make_private_folder(folder)
        make_private_database(self._index)
        with contextlib.closing(self._connect()) as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._index, _LOCK_SECONDS, isolation_level=None)
        db.execute("PRAGMA secure_delete = ON")
        if not (version := db.execute("PRAGMA user_version").fetchone()[0]):
            db.executescript(_SCHEMA)
        elif version != FORMAT_VERSION:
            db.close()
            raise sqlite3.DatabaseError(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
        return db


def _remove(table: str, path: Path) -> None:
    if table == "files":
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def new_id(prefix: str) -> str:
    """Returns an id that cannot be guessed, and that sorts by its time."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(12)}"


def describe_disk_error(error: Exception) -> str:
    """Returns the cause alone, since a client need not learn the server's paths."""
    return getattr(error, "strerror", None) or str(error)
