"""Keeps each worker connected to the router: started and restarted as a child, or found at its URL or Ray actor."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from baton.api.http import show_address
from baton.cluster.locate_worker import locate_worker
from baton.cluster.tasks import RestartBackoff, cancel_all
from baton.config.plan import ClusterPlan, JoinedWorker, LaunchedWorker
from baton.config.summary import StartedWorker, local_name
from baton.errors import SetupError
from baton.processes import ChildDied, ChildProcess, child_process
from baton.router.connections import Address, WorkerConnections
from baton.router.settings import Role
from baton.runner.settings import EngineSettings

_POLL_SECONDS = 0.25
_REFUSED_SECONDS = 30.0  # before a worker that was refused is tried again
_EXIT_SECONDS = 0.5  # a dying worker's sockets close just before its exit shows
_LEAST_RESTART_SECONDS = 60.0
_LEAST_GPU_RESTART_SECONDS = 1800.0  # the first start may have found kernels on disk that a restart has to compile


class NoAnswer(SetupError):
    """A worker did not answer at its address, which may be temporary."""


@dataclass(frozen=True)
class LocatedWorker:
    address: Address
    instruction_set: str | None = None
    transport_note: str | None = None
    plan: ClusterPlan | None = None  # under Ray: the plan of this worker alone, as its node sized it


Locate = Callable[[], Awaitable[LocatedWorker | None]]


def restart_seconds(engine: EngineSettings, first_start_seconds: float) -> float:
    """Returns how long a worker may take to start again."""
    least = _LEAST_RESTART_SECONDS if engine.device.gpu is None else _LEAST_GPU_RESTART_SECONDS
    return max(least, 5 * first_start_seconds)


class Supervisor:
    """Each `keep_` coroutine looks after one worker until it is cancelled, and sets `started` at its first join."""

    def __init__(self, connections: WorkerConnections, secret: str) -> None:
        self.secret = secret
        self.located: dict[str, LocatedWorker] = {}  # where each worker was last joined
        self.problems: dict[str, SetupError] = {}  # why each was last not joined
        self._connections = connections
        self._children: set[ChildProcess] = set()
        self._restart_seconds: dict[str, float] = {}  # how long each may take, judged by its first start
        self._worker_ids: dict[str, str] = {}  # of the process that each name last had
        self._is_draining = False

    async def keep_launched(self, worker: LaunchedWorker, started: asyncio.Future[StartedWorker]) -> None:
        """Runs a worker as a child. Its first start must succeed; after that it is restarted whenever it ends."""
        name, first_weights = worker.settings.name, ""
        backoff = RestartBackoff(partial(self._add_event, "exited", name))
        while True:
            try:
                engine = replace(worker.settings.engine, first_weights=first_weights)
                await self._run_child(replace(worker, settings=replace(worker.settings, engine=engine)), started)
            except ChildDied as death:
                if not started.done():
                    raise SetupError(f"{name} {death} while starting") from None
                self.problems[name] = SetupError(f"{name} {death}")
                if not death.was_clean:
                    await backoff.wait(f"{name} {death}")
                elif self._is_draining:
                    await asyncio.Future()
                else:
                    await backoff.wait(f"{name} has drained", has_failed=False)
            except SetupError as error:
                if not started.done():
                    raise
                self.problems[name] = error
                # A trainer may have removed either the first weights or the served ones, so it tries them in turn.
                first_weights = "" if first_weights else self._connections.lifecycle.versions.current.source
                await backoff.wait(str(error))

    async def keep_joined(self, worker: JoinedWorker, started: asyncio.Future[StartedWorker] | None) -> None:
        """Keeps the worker at a URL connected. If anything waits for `started`, a first refusal is raised."""

        async def locate() -> LocatedWorker | None:
            address = await asyncio.to_thread(locate_worker, *worker.address, self.secret)
            return LocatedWorker(address) if address else None

        name = show_address(*worker.address)
        await self.keep_connected(name, worker.roles, locate, started, must_join=started is not None)

    async def keep_connected(
        self,
        name: str,
        roles: frozenset[Role],
        locate: Locate,
        started: asyncio.Future[StartedWorker] | None = None,
        must_join: bool = False,
    ) -> None:
        """Joins a worker that someone else runs, wherever `locate` finds it, and again whenever it is lost."""
        started = started or asyncio.Future()
        while True:
            try:
                if located := await locate():
                    await self._join_until_lost(name, located, roles, started)
                    self.problems.pop(name, None)
            except SetupError as error:
                if must_join and not started.done():
                    raise
                if str(error) != str(self.problems.get(name)):
                    self._add_event("absent", name, str(error))
                self.problems[name] = error
                await asyncio.sleep(0 if isinstance(error, NoAnswer) else _REFUSED_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    def drain_workers(self) -> list[ChildProcess]:
        """Asks the children to exit for good once every router has moved its requests off them, and returns them."""
        self._is_draining = True
        for child in self._children:
            child.send_signal(signal.SIGTERM)
        return list(self._children)

    def _add_event(self, kind: str, name: str, message: str) -> None:
        self._connections.lifecycle.events.add(kind, name, message, time.monotonic())

    async def _run_child(self, worker: LaunchedWorker, started: asyncio.Future[StartedWorker]) -> None:
        name, began = worker.settings.name, time.monotonic()
        async with child_process("baton.worker") as child:
            try:
                async with asyncio.timeout(timeout := self._restart_seconds.get(name)):
                    details = await child.ask(settings=asdict(worker.settings), secret=self.secret)
            except TimeoutError:
                raise SetupError(f"{name} did not start in {timeout:.0f} s") from None
            self._restart_seconds.setdefault(name, restart_seconds(worker.settings.engine, time.monotonic() - began))
            if "error" in details:
                raise SetupError(details["error"])
            address = Address(local_name(worker.settings.host), details["port"], details["is_encrypted"])
            located = LocatedWorker(address, details["instruction_set"], details["transport_note"])

            async def keep_joining() -> None:
                """Rejoins the worker whenever it is lost. If it does not answer then, it is killed."""
                while True:
                    await self._join_until_lost(name, located, worker.roles, started)

            joining, dying = asyncio.ensure_future(keep_joining()), asyncio.ensure_future(child.death())
            self._children.add(child)
            try:
                await asyncio.wait([joining, dying], return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait([dying], timeout=_EXIT_SECONDS)
                if not dying.done():
                    joining.result()
                self._connections.lose(name, f"it {dying.result()}")  # unless its sockets have told that already
                raise dying.result()
            except NoAnswer as error:
                raise NoAnswer(f"{error}, so Baton has killed it") from None
            finally:
                self._children.remove(child)
                await cancel_all([joining, dying])

    async def _join_until_lost(
        self, name: str, worker: LocatedWorker, roles: frozenset[Role], started: asyncio.Future[StartedWorker]
    ) -> None:
        self.located[name] = worker
        try:
            link = await self._connections.join(name, worker.address, roles)
        except (TimeoutError, OSError):
            raise NoAnswer(f"{name} does not answer on port {worker.address.port}") from None
        try:
            assert link.session
            earlier, self._worker_ids[name] = self._worker_ids.get(name), link.session.worker.peer.id
            if not started.done():
                started.set_result(StartedWorker(link, worker.instruction_set, worker.transport_note))
            elif earlier == self._worker_ids[name]:
                self._add_event("rejoined", name, f"{name} has joined again (pid {link.welcome.pid})")
            else:
                self._add_event("restarted", name, f"{name} has restarted, and joined again (pid {link.welcome.pid})")
            await link.lost.wait()
        finally:
            self._connections.leave(link)
