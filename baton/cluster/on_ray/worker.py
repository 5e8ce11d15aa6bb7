"""A worker's actor. It sizes the worker for the node that it finds itself on, and supervises it as its child."""

import asyncio
import math
import time
from dataclasses import dataclass, replace

import ray

from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.node_plan import plan_on_node
from baton.cluster.on_ray.replica import BackgroundTasks, starting
from baton.cluster.supervisor import Supervisor
from baton.config.plan import ClusterPlan
from baton.config.schema import ClusterConfig
from baton.config.summary import Started
from baton.host import this_host
from baton.router.connections import Address, WorkerConnections
from baton.text.tokenizer import Tokenizer

RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class Found:
    address: Address
    details: dict[str, str | None]
    plan: ClusterPlan  # with this worker alone


class _WorkerMonitor:
    """It holds a session with its child as a router would, with no requests, and so notices when that freezes.

    A router cannot be the judge of that here: it may be the one that is cut off.
    """

    def __init__(self) -> None:
        self._jobs = BackgroundTasks()
        self._supervisor: Supervisor | None = None

    async def start(self, config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str, name: str) -> None:
        with starting():
            self._plan, self._connections = await asyncio.to_thread(self._prepare, config, demand, workers, secret)
            self._supervisor, self._started = Supervisor(self._connections, secret), asyncio.Future[Started]()
            (worker,) = self._plan.launched
            worker = replace(worker, settings=replace(worker.settings, name=name))
            keeping = self._supervisor.keep_launched(worker, self._started)
            self._jobs.start([self._connections.keep_time(), keeping])
            await self._jobs.wait_for(self._started)

    @staticmethod
    def _prepare(
        config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str
    ) -> tuple[ClusterPlan, WorkerConnections]:
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        sharers = max(1, min(workers, int(node["Resources"].get("CPU", 0) / demand.cpus)))
        plan = plan_on_node(config, demand, this_host(), node["NodeManagerAddress"], sharers)
        tokenizer = Tokenizer(plan.files.tokenizer_folder, plan.files.folder)
        return plan, WorkerConnections(plan.router, secret, plan.model.identity, tokenizer.identity)

    async def find(self) -> Found | None:
        """None while its child is draining or starting again."""
        if not (workers := self._connections.lifecycle.open_workers):
            return None
        peer, started = workers[0].peer, self._started.result()
        details = {"instruction_set": started.instruction_set, "transport_note": started.transport_note}
        return Found(Address(peer.host, peer.port, peer.is_encrypted), details, self._plan)

    async def check_health(self) -> None:
        self._jobs.check()

    async def stop(self) -> None:
        """The streams move away first, with their KV."""
        for child in self._supervisor.drain_workers() if self._supervisor else ():
            await child.death()
        await self._jobs.stop()


class WorkerActor(_WorkerMonitor):
    """One of the cluster's file, which Serve keeps."""

    async def __init__(self, config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str) -> None:  # type: ignore[misc]
        super().__init__()
        await self.start(config, demand, workers, secret, demand.name)

    async def __del__(self) -> None:
        """Serve calls it before it stops or moves the actor."""
        await self.stop()


class AddedWorker:
    """One that the coordinator started, with the keys of the worker that `like` is for. Ray replaces it."""

    def __init__(self, config: ClusterConfig, like: ResourceDemand, workers: int, secret: str, name: str) -> None:
        self._keeper, self._orders = _WorkerMonitor(), (config, like, workers, secret, name)
        self._starting: asyncio.Future[None] | None = None
        self._retry_at = math.inf

    async def find(self) -> Found | None:
        """Raises what its start did, until it is time for another."""
        if time.monotonic() >= self._retry_at:
            self._keeper, self._starting, self._retry_at = _WorkerMonitor(), None, math.inf
        self._starting = self._starting or asyncio.ensure_future(self._start())
        if not self._starting.done():
            return None
        self._starting.result()
        return await self._keeper.find()

    async def _start(self) -> None:
        try:
            await self._keeper.start(*self._orders)
        except Exception:
            await self._keeper.stop()
            self._retry_at = time.monotonic() + RETRY_SECONDS
            raise

    async def stop(self) -> None:
        await self._keeper.stop()
