"""Keeps each of a plan's workers in the fleet: started and restarted, or found at its URL."""

import asyncio
import http.client
import json
import logging
import time
from dataclasses import asdict, dataclass

from baton.cluster.child import ChildDied, child_process
from baton.cluster.http import show_address
from baton.cluster.plan import JoinedWorker, LaunchedWorker
from baton.cluster.summary import Started, local_name
from baton.errors import SetupError
from baton.router.fleet import Fleet
from baton.router.placement import Role

_log = logging.getLogger(__name__)
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 30.0
_POLL_SECONDS = 0.5
_MAX_INFO_BYTES = 1 << 20


@dataclass
class Supervisor:
    """Its coroutines run until cancelled. A worker's first start must succeed; later ones are tried again."""

    fleet: Fleet
    secret: str

    async def keep_launched(self, worker: LaunchedWorker, started: asyncio.Future[Started]) -> None:
        name, backoff = worker.settings.name, _FIRST_BACKOFF_SECONDS
        while True:
            began = time.monotonic()
            try:
                await self._run_child(worker, started)
            except ChildDied as death:
                if not started.done():
                    raise SetupError(f"{name} {death} while starting") from None
                problem = f"{name} {death}"
            except SetupError as error:
                if not started.done():
                    raise
                problem = str(error)
            if time.monotonic() - began > 2 * _LONGEST_BACKOFF_SECONDS:
                backoff = _FIRST_BACKOFF_SECONDS
            _log.warning("%s; starting it again in %g s", problem, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    async def keep_joined(self, worker: JoinedWorker, started: asyncio.Future[Started]) -> None:
        name = show_address(*worker.address)
        while True:
            try:
                if port := await asyncio.to_thread(_worker_port, *worker.address):
                    await self._stay(name, worker.address[0], port, worker.roles, started, {})
            except SetupError as error:
                if not started.done():
                    raise
                _log.warning("%s", error)
                await asyncio.sleep(_LONGEST_BACKOFF_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    async def _run_child(self, worker: LaunchedWorker, started: asyncio.Future[Started]) -> None:
        async with child_process("baton.worker") as child:
            details = await child.ask(settings=asdict(worker.settings), secret=self.secret)
            if "error" in details:
                raise SetupError(details["error"])

            async def stay() -> None:
                host = local_name(worker.settings.host)
                while True:
                    await self._stay(worker.settings.name, host, details["port"], worker.roles, started, details)

            staying, dying = asyncio.ensure_future(stay()), asyncio.ensure_future(child.death())
            try:
                await asyncio.wait([staying, dying], return_when=asyncio.FIRST_COMPLETED)
                if not dying.done():
                    staying.result()
                raise ChildDied(dying.result())
            finally:
                staying.cancel()
                dying.cancel()

    async def _stay(
        self, name: str, host: str, port: int, roles: frozenset[Role], started: asyncio.Future[Started], details: dict
    ) -> None:
        """Joins a worker, and returns when it is lost."""
        try:
            link = await self.fleet.join(name, host, port, roles)
        except TimeoutError:
            raise SetupError(f"{name} does not answer on port {port}") from None
        try:
            if started.done():
                _log.warning("%s has joined again (pid %d)", name, link.welcome.pid)
            else:
                started.set_result(Started(link, details.get("instruction_set"), details.get("transport_note")))
            await link.lost.wait()
        finally:
            self.fleet.leave(link)


def _worker_port(host: str, port: int) -> int | None:
    """Asks a `baton serve` where its worker listens. None while there is no such worker yet."""
    connection = http.client.HTTPConnection(host, port, timeout=2)
    try:
        connection.request("GET", "/cluster_info")
        info = json.loads(connection.getresponse().read(_MAX_INFO_BYTES))
        if not info["is_ready"]:
            return None
        (context,), (generation,) = (info["current_workers"][f"{role}_servers"] for role in Role)
        if context["port"] != generation["port"]:
            raise ValueError("a cluster, not one worker")
        return int(generation["port"])
    except OSError:
        return None
    except (ValueError, LookupError, TypeError, http.client.HTTPException):
        raise SetupError(f"the server at {show_address(host, port)} is not a `baton serve` without TLS") from None
    finally:
        connection.close()
