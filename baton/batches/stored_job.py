"""Takes one stored job from wherever it stands to its end."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import asdict

from baton.api.bodies import Json
from baton.batches.helper import INPUT, OUTPUTS, RESULTS, WORK_LIST, ask_helper
from baton.batches.jobs import as_errors, moved_to
from baton.batches.lines import batch_routes
from baton.batches.models import (
    ModelChanged,
    Pins,
    Server,
    Unavailable,
    pins_of,
    read_cards,
    ready_facts,
    wait_until_ready,
)
from baton.batches.results import Counts, ResultWriter
from baton.batches.runner import JobRunner
from baton.batches.store import MAKE_ROOM, BatchStore
from baton.batches.work_list import WorkList

_PROGRESS_SECONDS = 0.5
_PATIENCE_SECONDS = 30.0  # for a model, after which the job gives its place to another for a while
_UNFINISHED = {
    "completed": ("server_error", "its result was lost"),
    "cancelled": ("batch_cancelled", "the batch was cancelled before this request finished"),
    "expired": ("batch_expired", "the batch's completion_window ended before this request finished"),
    "failed": ("batch_failed", "the batch failed before this request finished"),
}


def ending_due(job: Json) -> str | None:
    """Returns the status that a job should now end with, if it is to send no more requests."""
    ending = {"cancelling": "cancelled", "finalizing": "completed"}.get(job["status"])
    return ending or ("expired" if time.time() > job["expires_at"] else None)


class StoredJob:
    """The caller holds the job's lock. An error leaves the job open, to be run again."""

    def __init__(self, store: BatchStore, server: Server, job: Json) -> None:
        self._store, self._server, self._job = store, server, job
        self._folder = store.path_of("batches", job["id"])
        self._total: int | None = None  # once this run has listed the work

    async def run(self) -> None:
        errors = None
        if not ending_due(self._job):
            try:
                errors = await self._send_requests()
            except ModelChanged as error:
                errors = as_errors("model_changed", str(error))
        await self._end("failed" if errors else ending_due(self._job) or "completed", errors)

    async def _send_requests(self) -> Json | None:
        """Returns the errors of a job that must fail."""
        ready_facts((await read_cards(self._server))[0], self._job["fingerprints"] or ())
        self._check_room(await asyncio.to_thread(self._store.free_bytes))
        listed = await ask_helper(self._folder, self._job)
        if errors := listed.get("errors"):
            return errors
        self._total, counts, pins = listed["total"], Counts(**listed["counts"]), self._job["fingerprints"]
        if pins is None and not (pins := await self._first_pins(listed["models"])):
            self._total = None
            return as_errors("model_not_found", f"the model {listed['models'][0]!r} is not served here")
        begun = {"fingerprints": pins, "model": next(iter(pins), None), "errors": None}
        await self._update(lambda job: begun | moved_to("in_progress", job), counts)
        (self._folder / RESULTS).touch(0o600)
        with (
            contextlib.closing(WorkList(self._folder / WORK_LIST, is_new=False)) as work,
            contextlib.closing(ResultWriter(self._folder / RESULTS, counts)) as writer,
        ):
            await self._follow(JobRunner(self._server, pins, work.pending(), writer, _PATIENCE_SECONDS), counts)
        return None

    async def _first_pins(self, named: list[str | None]) -> Pins:
        cards, bases = await read_cards(self._server)
        names = [name for name in named if name and name in cards]
        if None in named:  # such a line goes to the model that gives what its route asks for
            product = batch_routes()[self._job["endpoint"]].product
            names += [name for name in bases if (facts := cards[name]) and facts.product == product] or bases
        return pins_of(await wait_until_ready(self._server, names, _PATIENCE_SECONDS))

    async def _follow(self, runner: JobRunner, counts: Counts) -> None:
        """Runs the requests and records their progress, until all have finished or the job is due to end."""
        running = asyncio.create_task(runner.run())
        try:
            while not ending_due(self._job):
                if (await asyncio.wait([running], timeout=_PROGRESS_SECONDS))[0]:
                    running.result()
                    await self._update(lambda job: moved_to("finalizing", job), counts)
                else:
                    await self._update(lambda _: {}, counts)
                    self._check_room(await asyncio.to_thread(self._store.free_bytes))
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def _check_room(self, free_bytes: int) -> None:
        if free_bytes < 0:
            raise Unavailable(f"the stored files and results have reached their limit; {MAKE_ROOM}")

    async def _update(self, change: Callable[[Json], Json], counts: Counts) -> None:
        def write() -> Json:
            size = sum(path.stat().st_size for name in (INPUT, RESULTS) if (path := self._folder / name).exists())
            progress = {"request_counts": {"total": self._total, **asdict(counts)}}
            return self._store.update_job(self._job["id"], lambda job: change(job) | progress, size)

        self._job = await asyncio.to_thread(write)

    async def _end(self, status: str, errors: Json | None) -> None:
        fields: Json = {"errors": errors}
        outputs = {}
        if self._job["fingerprints"] is not None:  # otherwise nothing has run
            is_listed = self._total is not None
            written = await ask_helper(self._folder, self._job, is_listed=is_listed, ending=_UNFINISHED[status])
            fields["request_counts"] = {"total": sum(written["counts"].values()), **written["counts"]}
            fields["usage"] = _usage(written["tokens"])
            outputs = {key: path for key, name in OUTPUTS.items() if (path := self._folder / name).stat().st_size}

        def change(job: Json) -> Json:
            return fields | (moved_to(status, job) or moved_to("cancelled", job))

        await asyncio.to_thread(self._store.end_job, self._job["id"], change, outputs)


def _usage(tokens: dict[str, int]) -> Json:
    given, cached, output, reasoning = (tokens.get(key, 0) for key in ("input", "cached", "output", "reasoning"))
    usage = {"input_tokens": given, "output_tokens": output, "total_tokens": given + output}
    return usage | {
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens_details": {"reasoning_tokens": reasoning},
    }
