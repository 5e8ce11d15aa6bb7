"""Runs the open jobs of a `batch_dir` in a router. Each job has a lock, so of several routers just one runs it."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from dataclasses import dataclass

from filelock import FileLock, Timeout
from starlette.types import ASGIApp, Message

from baton.api.bodies import Json
from baton.batches.jobs import as_errors
from baton.batches.models import Unavailable, read_cards
from baton.batches.settings import BatchSettings
from baton.batches.store import BatchStore, describe_disk_error
from baton.batches.stored_job import StoredJob, ending_due
from baton.errors import RequestError, first_line, printable
from baton.processes import ChildDied

_log = logging.getLogger(__name__)

MAX_RUNNING_JOBS = 4  # in one router; the others wait, oldest first
_LOOK_SECONDS, _SWEEP_SECONDS = 1.0, 60.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0


@dataclass
class InProcessServer:
    """Calls an ASGI app as a client would. Each job is an address of its own, so that jobs take turns."""

    app: ASGIApp
    api_key: str | None
    address: str = ""

    async def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        unread, sent = asyncio.Queue[Message](), list[Message]()
        unread.put_nowait({"type": "http.request", "body": body or b""})

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "GET" if body is None else "POST", "path": path, "query_string": b""}
        headers = [(b"x-api-key", self.api_key.encode())] if self.api_key else []
        try:
            await self.app(scope | {"headers": headers, "client": (self.address, 0)}, unread.get, send)
        except Exception:  # the app has answered with a 500, and leaves the log to its server
            _log.exception("a request of %s met a bug", self.address)
        if not sent:
            raise Unavailable("the router dropped the request")
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


class BatchService:
    def __init__(self, settings: BatchSettings) -> None:
        """Raises a SetupError if the operator has named a folder that cannot be used."""
        self.store = BatchStore(settings)
        self.has_news = asyncio.Event()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._retries: dict[str, tuple[float, float]] = {}  # by job: when, and after how long a wait
        self._problems: dict[str, str] = {}  # the last that was logged, by job
        if settings.is_folder_given and not settings.refusal:
            self.store.check()

    async def run(self, app: ASGIApp, api_key: str | None) -> None:
        """Sends the jobs' requests to `app`, until it is cancelled."""
        sweep_at = 0.0
        if self.store.settings.refusal:
            await asyncio.Future()
        try:
            while True:
                self.has_news.clear()
                try:
                    await self._start_jobs(app, api_key)
                    if time.monotonic() > sweep_at:
                        sweep_at = time.monotonic() + min(_SWEEP_SECONDS, self.store.keep_seconds)
                        await asyncio.to_thread(self.store.sweep)
                except (OSError, sqlite3.Error) as error:
                    self._note("", f"cannot use {self.store.root}: {describe_disk_error(error)}")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.has_news.wait(), _LOOK_SECONDS)
        finally:
            for task in (tasks := list(self._running.values())):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _start_jobs(self, app: ASGIApp, api_key: str | None) -> None:
        jobs, now = await asyncio.to_thread(self.store.open_jobs), time.monotonic()
        self._retries = {job["id"]: retry for job in jobs if (retry := self._retries.get(job["id"]))}
        is_ready = bool(jobs) and any((await read_cards(InProcessServer(app, api_key)))[0].values())
        for job in jobs:
            if job["id"] in self._running or now < self._retries.get(job["id"], (now, 0))[0]:
                continue
            # A job that is to end needs no model, and waits for no other job.
            most = 2 * MAX_RUNNING_JOBS if ending_due(job) else MAX_RUNNING_JOBS if is_ready else 0
            if len(self._running) < most and (lock := self._lock_of(job)):
                server = InProcessServer(app, api_key, job["id"])
                self._running[job["id"]] = asyncio.create_task(self._run_job(job["id"], server, lock))

    def _lock_of(self, job: Json) -> FileLock | None:
        lock = FileLock(self.store.path_of("batches", job["id"]) / "lock", mode=0o600, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock

    async def _run_job(self, job_id: str, server: InProcessServer, lock: FileLock) -> None:
        try:
            for job in await asyncio.to_thread(self.store.open_jobs):  # another router may just have ended it
                if job["id"] == job_id:
                    await StoredJob(self.store, server, job).run()
            self._problems.pop(job_id, None)
        except (OSError, sqlite3.Error) as error:
            await self._put_off(job_id, f"batch_dir cannot be used: {describe_disk_error(error)}")
        except RequestError:  # it was deleted while it ended
            pass
        except ChildDied as death:
            await self._put_off(job_id, f"the process that reads it {death}")
        except Unavailable as error:
            await self._put_off(job_id, str(error))
        except Exception as error:  # one job's fault must not end the router
            _log.exception("%s met a bug", job_id)
            await self._put_off(job_id, f"it met an internal error ({first_line(error)})")
        finally:
            lock.release()
            del self._running[job_id]
            self.has_news.set()

    async def _put_off(self, job_id: str, cause: str) -> None:
        """Leaves a job open, with the cause in its `errors`, and tries it again later. Each try reads its input."""
        seconds = min(2 * self._retries.get(job_id, (0, _FIRST_RETRY_SECONDS / 2))[1], _LONGEST_RETRY_SECONDS)
        self._retries[job_id] = time.monotonic() + seconds, seconds
        self._note(job_id, f"{job_id} is waiting: {cause}")
        with contextlib.suppress(OSError, sqlite3.Error, RequestError):
            errors = {"errors": as_errors("waiting", f"the batch is waiting: {cause}")}
            await asyncio.to_thread(self.store.update_job, job_id, lambda _: errors)

    def _note(self, job_id: str, problem: str) -> None:
        if self._problems.get(job_id) != problem:
            _log.warning("%s", printable(problem))
        self._problems[job_id] = problem
