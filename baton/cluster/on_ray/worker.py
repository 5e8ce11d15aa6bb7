"""A worker's actor. It sizes the worker for the node that it finds itself on, and supervises it as its child."""

import asyncio
import math
import time
from dataclasses import replace

import ray

from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.replica import starting
from baton.cluster.supervisor import LocatedWorker, Supervisor
from baton.cluster.tasks import BackgroundTasks
from baton.config.drafters import fetch_drafters
from baton.config.plan import ClusterPlan, launched_workers, make_plan, weight_bytes
from baton.config.schema import ClusterConfig
from baton.config.summary import StartedWorker
from baton.host import Host, this_host
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.router.connections import Address, WorkerConnections
from baton.text.tokenizer import Tokenizer

RETRY_SECONDS = 30.0
_BYTES_BESIDE_WEIGHTS = 2 << 30


class _WorkerMonitor:
    """Runs one worker as a child, and holds a session with it as a router would, to notice when it freezes.

    A router cannot judge that under Ray, because it may be the one that is cut off.
    """

    def __init__(self) -> None:
        self._tasks = BackgroundTasks()
        self._supervisor: Supervisor | None = None

    async def start(self, config: ClusterConfig, demand: ResourceDemand, workers: int, secret: str, name: str) -> None:
        with starting(config.logs, f"monitor of {name}"):
            self._plan, self._connections = await asyncio.to_thread(self._prepare, config, demand, workers, secret)
            self._connections.only_watches = True
            self._supervisor, self._started = Supervisor(self._connections, secret), asyncio.Future[StartedWorker]()
            (worker,) = self._plan.launched
            worker = replace(worker, settings=replace(worker.settings, name=name))
            keeping = self._supervisor.keep_launched(worker, self._started)
            self._tasks.start(self._connections.run_ticks(), keeping)
            await self._tasks.run_until(self._started)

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
        return await self._monitor.locate()

    async def _start(self) -> None:
        try:
            await self._monitor.start(*self._start_args)
        except Exception:
            await self._monitor.stop()
            self._retry_at = time.monotonic() + RETRY_SECONDS
            raise

    async def stop(self) -> None:
        await self._monitor.stop()


def plan_on_node(config: ClusterConfig, demand: ResourceDemand, host: Host, address: str, sharers: int) -> ClusterPlan:
    """Returns a plan of this worker alone. `sharers` is how many workers may share the node's memory."""
    assert config.model
    folder = locate_model(config.model, True, config.revision, not config.tokenizer)
    role = f"{min(demand.roles)}_servers"
    group = getattr(config, role)
    update: dict[str, object] = {"device": "cuda" if demand.gpus else "cpu"}
    if 0 < demand.gpus < 1:  # Ray does not enforce a fraction of a GPU, so the KV pool must keep to it
        fraction = group.over(config).kv_memory_fraction * demand.gpus
        update["kv_cache_config"] = group.kv_cache_config.model_copy(update={"free_gpu_memory_fraction": fraction})
    config = config.model_copy(update={role: group.model_copy(update=update)})

    fetch_drafters([keys for own, _, keys in launched_workers(config) if own in demand.roles])
    fixed_bytes = min(host.free_bytes, weight_bytes(config, read_model_config(folder)) + _BYTES_BESIDE_WEIGHTS)
    share = replace(host, free_bytes=fixed_bytes + (host.free_bytes - fixed_bytes) // sharers)
    plan = make_plan(config, folder, share, set(), only=demand.name)
    (worker,) = plan.launched
    settings = replace(worker.settings, host=address, threads=demand.threads)
    return replace(plan, launched=[replace(worker, settings=settings)])
