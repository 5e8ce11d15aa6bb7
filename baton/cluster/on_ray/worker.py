"""A worker's actor. It sizes the worker for the node that it finds itself on, and supervises it as its child."""

import asyncio
from dataclasses import dataclass, replace

import ray

from baton.cluster.config import ClusterConfig
from baton.cluster.on_ray.demands import Demand
from baton.cluster.on_ray.replica import Jobs, starting
from baton.cluster.plan import Plan, make_plan
from baton.cluster.summary import Started
from baton.cluster.supervisor import Supervisor
from baton.host import Host, this_host
from baton.kernels.kv_layout import DTYPE_BYTES
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.router.fleet import Address, Fleet
from baton.text.tokenizer import Tokenizer

_BYTES_BESIDE_WEIGHTS = 2 << 30


@dataclass(frozen=True)
class Found:
    address: Address
    details: dict[str, str | None]
    plan: Plan  # with this worker alone


def plan_on_node(config: ClusterConfig, demand: Demand, host: Host, address: str, sharers: int) -> Plan:
    """`sharers` is how many workers may come to share the node's memory."""
    assert config.model
    folder = locate_model(config.model, True, config.revision)
    role = f"{min(demand.roles)}_servers"
    group = getattr(config, role)
    update: dict[str, object] = {"device": "cuda" if demand.gpus else "cpu"}
    if 0 < demand.gpus < 1:  # Ray only counts the parts of a card, so the pool has to keep to its part
        keys = group.over(config)
        fraction = (keys.kv_cache_config.free_gpu_memory_fraction or keys.free_gpu_memory_fraction) * demand.gpus
        update["kv_cache_config"] = group.kv_cache_config.model_copy(update={"free_gpu_memory_fraction": fraction})
    config = config.model_copy(update={role: group.model_copy(update=update)})

    model = read_model_config(folder)
    fixed_bytes = min(host.free_bytes, model.parameters * DTYPE_BYTES[model.dtype] + _BYTES_BESIDE_WEIGHTS)
    share = replace(host, free_bytes=fixed_bytes + (host.free_bytes - fixed_bytes) // sharers)
    plan = make_plan(config, folder, share, set(), only=demand.name)
    (worker,) = plan.launched
    settings = replace(worker.settings, host=address, threads=demand.threads)
    return replace(plan, launched=[replace(worker, settings=settings)])


class WorkerActor:
    """It holds a session with its child as a router would, with no requests, and so notices when that freezes.

    A router cannot be the judge of that here: it may be the one that is cut off.
    """

    async def __init__(self, config: ClusterConfig, demand: Demand, workers: int, secret: str) -> None:  # type: ignore[misc]
        self._jobs = Jobs()
        self._supervisor: Supervisor | None = None
        with starting():
            self._plan, self._fleet = await asyncio.to_thread(self._prepare, config, demand, workers, secret)
            self._supervisor, self._started = Supervisor(self._fleet, secret), asyncio.Future[Started]()
            keeping = self._supervisor.keep_launched(self._plan.launched[0], self._started)
            self._jobs.start([self._fleet.keep_time(), keeping])
            await self._jobs.wait_for(self._started)

    @staticmethod
    def _prepare(config: ClusterConfig, demand: Demand, workers: int, secret: str) -> tuple[Plan, Fleet]:
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        sharers = max(1, min(workers, int(node["Resources"].get("CPU", 0) / demand.cpus)))
        plan = plan_on_node(config, demand, this_host(), node["NodeManagerAddress"], sharers)
        tokenizer = Tokenizer(plan.files.tokenizer_folder, plan.files.folder)
        return plan, Fleet(plan.router, secret, plan.model.identity, tokenizer.identity)

    async def find(self) -> Found | None:
        """None while its child is draining or starting again."""
        if not (workers := self._fleet.lifecycle.open_workers):
            return None
        peer, started = workers[0].peer, self._started.result()
        details = {"instruction_set": started.instruction_set, "transport_note": started.transport_note}
        return Found(Address(peer.host, peer.port, peer.is_encrypted), details, self._plan)

    async def check_health(self) -> None:
        self._jobs.check()

    async def __del__(self) -> None:
        """Serve calls it before it stops or moves the actor. The streams move away first, with their KV."""
        for child in self._supervisor.drain_workers() if self._supervisor else ():
            await child.death()
        await self._jobs.stop()
