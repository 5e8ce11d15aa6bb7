"""Keeps each of a plan's workers in the fleet: started and restarted, or found at its URL."""

import asyncio
import logging
import signal
import time
from dataclasses import asdict

from baton.api.http import show_address
from baton.cluster.locate_worker import locate_worker
from baton.cluster.tasks import RestartBackoff, cancel_all
from baton.config.plan import JoinedWorker, LaunchedWorker
from baton.config.summary import Started, local_name
from baton.errors import SetupError
from baton.processes import ChildDied, ChildProcess, child_process
from baton.router.connections import Address, WorkerConnections
from baton.router.settings import Role

_log = logging.getLogger(__name__)
_REFUSED_SECONDS = 30.0
_POLL_SECONDS = 0.5
_LEAST_RESTART_SECONDS = 60.0


class NoAnswer(SetupError):
    pass


class Supervisor:
    """Its coroutines run until cancelled. A worker's first start must succeed; later ones are tried again."""

    def __init__(self, connections: WorkerConnections, secret: str) -> None:
        self._connections = connections
        self.secret = secret
        self._children: set[ChildProcess] = set()
        self._restart_seconds: dict[str, float] = {}  # how long each may take, judged by its first start
        self._is_draining = False

    async def keep_launched(self, worker: LaunchedWorker, started: asyncio.Future[Started]) -> None:
        name, backoff = worker.settings.name, RestartBackoff()
        while True:
            try:
                await self._run_child(worker, started)
            except ChildDied as death:
                if not started.done():
                    raise SetupError(f"{name} {death} while starting") from None
                if not death.was_clean:
                    await backoff.wait(f"{name} {death}")
                elif self._is_draining:
                    await asyncio.Future()
                else:
                    await backoff.wait(f"{name} has drained", has_failed=False)
            except SetupError as error:
                if not started.done():
                    raise
                await backoff.wait(str(error))

    async def keep_joined(self, worker: JoinedWorker, started: asyncio.Future[Started] | None) -> None:
        """With no `started`, nothing waits for it, so not even its first try need succeed."""
        name, is_needed, started = show_address(*worker.address), started is not None, started or asyncio.Future()
        while True:
            try:
                if address := await asyncio.to_thread(locate_worker, *worker.address, self.secret):
                    await self._stay(name, address, worker.roles, started, {})
            except SetupError as error:
                if is_needed and not started.done():
                    raise
                _log.warning("%s", error)
                await asyncio.sleep(0 if isinstance(error, NoAnswer) else _REFUSED_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    def drain_workers(self) -> list[ChildProcess]:
        """Each exits once every router has taken its requests off it, and is not started again."""
        self._is_draining = True
        for child in self._children:
            child.send_signal(signal.SIGTERM)
        return list(self._children)

    async def _run_child(self, worker: LaunchedWorker, started: asyncio.Future[Started]) -> None:
        name, began = worker.settings.name, time.monotonic()
        async with child_process("baton.worker") as child:
            try:
                async with asyncio.timeout(patience := self._restart_seconds.get(name)):
                    details = await child.ask(settings=asdict(worker.settings), secret=self.secret)
            except TimeoutError:
                raise SetupError(f"{name} did not start in {patience:.0f} s") from None
            self._restart_seconds.setdefault(name, max(_LEAST_RESTART_SECONDS, 5 * (time.monotonic() - began)))
            if "error" in details:
                raise SetupError(details["error"])
            address = Address(local_name(worker.settings.host), details["port"], details["is_encrypted"])

            async def stay() -> None:
                """A worker that was given up has one chance to answer again, before it is killed."""
                while True:
                    await self._stay(name, address, worker.roles, started, details)

            staying, dying = asyncio.ensure_future(stay()), asyncio.ensure_future(child.death())
            self._children.add(child)
            try:
                await asyncio.wait([staying, dying], return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait([dying], timeout=_POLL_SECONDS)  # its sockets close just before its exit shows
                if not dying.done():
                    staying.result()
                raise dying.result()
            finally:
                self._children.remove(child)
                await cancel_all([staying, dying])

    async def _stay(
        self, name: str, address: Address, roles: frozenset[Role], started: asyncio.Future[Started], details: dict
    ) -> None:
        """Joins a worker, and returns when it is lost."""
        try:
            link = await self._connections.join(name, address, roles)
        except (TimeoutError, OSError):
            raise NoAnswer(f"{name} does not answer on port {address.port}") from None
        try:
            if started.done():
                _log.warning("%s has joined again (pid %d)", name, link.welcome.pid)
            else:
                started.set_result(Started(link, details.get("instruction_set"), details.get("transport_note")))
            await link.lost.wait()
        finally:
            self._connections.leave(link)
