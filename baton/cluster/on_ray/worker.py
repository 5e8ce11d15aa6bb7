"""A worker's actor. It sizes the worker for the node that it finds itself on, and supervises it as its child."""

import asyncio
import math
import time
from dataclasses import replace

from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.node_plan import plan_on_this_node
from baton.cluster.on_ray.other_nodes import OtherNodes
from baton.cluster.on_ray.replica import starting
from baton.cluster.supervisor import LocatedWorker, Supervisor
from baton.cluster.tasks import BackgroundTasks
from baton.config.plan import ClusterPlan
from baton.config.schema import ClusterConfig
from baton.config.summary import StartedWorker
from baton.errors import SetupError
from baton.router.connections import Address, WorkerConnections
from baton.text.tokenizer import Tokenizer

RETRY_SECONDS = 30.0


class _WorkerMonitor:
    """Runs one worker as a child, and holds a session with it as a router would, to notice when it freezes.

    A router cannot judge that under Ray, because it may be the one that is cut off.
    """

    def __init__(self) -> None:
        self._tasks = BackgroundTasks()
        self._supervisor: Supervisor | None = None
        self._other_nodes: OtherNodes | None = None

    async def start(self, config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str, name: str) -> None:
        with starting(config.logs, f"monitor of {name}"):
            self._other_nodes = OtherNodes(config, demand, workers, name)
            self._plan, self._connections = await asyncio.to_thread(self._prepare, config, demand, workers, secret)
            self._connections.only_watches = True
            self._supervisor, self._started = Supervisor(self._connections, secret), asyncio.Future[StartedWorker]()
            (worker,) = self._plan.launched
            engine = await self._other_nodes.added_to(worker.settings.engine)
            worker = replace(worker, settings=replace(worker.settings, name=name, engine=engine))
            self._plan = replace(self._plan, launched=[worker])
            keeping = self._supervisor.keep_launched(worker, self._started)
            self._tasks.start(self._connections.run_ticks(), self._other_nodes.keep(), keeping)
            await self._tasks.run_until(self._started)

    @staticmethod
    def _prepare(
        config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str
    ) -> tuple[ClusterPlan, WorkerConnections]:
        plan = plan_on_this_node(config, demand, workers, demand.leader_node)
        tokenizer = Tokenizer(plan.files.tokenizer_folder, plan.files.folder)
        return plan, WorkerConnections(plan.router, secret, plan.model.identity, tokenizer.identity)

    async def locate(self) -> LocatedWorker | None:
        """Returns where the worker listens, or None while it is draining or restarting."""
        if not (workers := [each for each in self._connections.lifecycle.workers.values() if not each.is_draining]):
            return None
        peer, started = workers[0].peer, self._started.result()
        address = Address(peer.host, peer.port, peer.is_encrypted)
        return LocatedWorker(address, started.instruction_set, started.transport_note, self._plan)

    async def check_health(self) -> None:
        self._tasks.check()

    async def stop(self) -> None:
        """Drains the worker, so that its streams move away with their KV, and then stops it."""
        for child in self._supervisor.drain_workers() if self._supervisor else ():
            await child.death()
        await self._tasks.stop()
        if self._other_nodes:
            self._other_nodes.close()


class WorkerActor(_WorkerMonitor):
    """The actor of a worker in the cluster's file. Serve replaces it if it fails."""

    async def __init__(self, config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str) -> None:  # type: ignore[misc]
        super().__init__()
        await self.start(config, demand, workers, secret, demand.name)

    async def __del__(self) -> None:
        """Drains the worker before Serve stops or moves the actor."""
        await self.stop()


class AddedWorker:
    """The actor of a worker that the coordinator added, with the keys of `like`'s worker. Ray replaces it."""

    def __init__(self, config: ClusterConfig, like: ResourceDemand, workers: int, secret: str, name: str) -> None:
        self._monitor, self._start_args = _WorkerMonitor(), (config, like, workers, secret, name)
        self._starting: asyncio.Future[None] | None = None
        self._retry_at = math.inf

    async def locate(self) -> LocatedWorker | None:
        """Starts the worker if need be, and returns where it is. A failed start is raised until the next is due."""
        if time.monotonic() >= self._retry_at:
            self._monitor, self._starting, self._retry_at = _WorkerMonitor(), None, math.inf
        self._starting = self._starting or asyncio.ensure_future(self._start())
        if not self._starting.done():
            return None
        self._starting.result()
        try:
            await self._monitor.check_health()
        except SetupError:  # it has lost a node. Ray finds another for that bundle
            self._starting = asyncio.ensure_future(self._start(after=self._monitor))
            self._monitor = _WorkerMonitor()
            return None
        return await self._monitor.locate()

    async def _start(self, after: _WorkerMonitor | None = None) -> None:
        try:
            if after:
                await after.stop()
            await self._monitor.start(*self._start_args)
        except Exception:
            await self._monitor.stop()
            self._retry_at = time.monotonic() + RETRY_SECONDS
            raise

    async def stop(self) -> None:
        await self._monitor.stop()
