"""The cluster's coordinator as a Serve replica. It starts and stops the instances that are added at run time."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.replica import ask_replica, call_replica, cause_in, starting
from baton.cluster.on_ray.worker import AddedWorker
from baton.cluster.supervisor import LocatedWorker
from baton.config.schema import ClusterConfig
from baton.errors import RequestError
from baton.router.scaling.coordinator import Coordinator
from baton.router.scaling.members import Change, Member, Membership
from baton.router.scaling.samples import LoadSample
from baton.router.settings import Role

_log = logging.getLogger(__name__)
_ASK_SECONDS, _LOCATE_SECONDS = 10.0, 2.0


class CoordinatorReplica:
    """Owns the added workers' actors, which end with it. Its replacement learns of them from the routers."""

    def __init__(
        self,
        config: ClusterConfig,
        members: dict[str, Member],
        demands: list[ResourceDemand],
        workers: int,
        secret: str,
    ) -> None:
        with starting(config.logs, "coordinator"):
            autoscaling = config.autoscaling.settings() if config.autoscaling else None
            self._coordinator = Coordinator(members, autoscaling, starts_instances=bool(demands))
        self._config, self._demands, self._secret = config, demands, secret
        self._most_workers = workers
        self._actors: dict[str, Any] = {}
        self._placement_groups: dict[Any, Any] = {}  # by actor; None unless its worker spans nodes
        self._ready: set[str] = set()
        self._stopping: set[asyncio.Future[None]] = set()
        self._problems: dict[str, str] = {}

    async def sync(self, router: str, known: Membership, sample: LoadSample) -> Membership:
        return self._start_and_stop_actors(self._coordinator.sync(router, known, sample, time.monotonic()))

    async def change(self, known: Membership, change: Change) -> Membership | tuple[str, str | None, int]:
        """Returns the new membership, or a RequestError's arguments, which Ray would drop if it were raised."""
        try:
            return self._start_and_stop_actors(self._coordinator.change(known, change, time.monotonic()))
        except RequestError as error:
            return str(error), error.param, error.status

    async def locate(self, name: str) -> LocatedWorker | None:
        try:
            async with asyncio.timeout(_LOCATE_SECONDS):
                located = await self._actors[name].locate.remote() if name in self._actors else None
        except ray.exceptions.RayTaskError as error:
            if (problem := cause_in(str(error))) != self._problems.get(name):
                _log.warning("%s did not start: %s", name, problem)
            self._problems[name] = problem
            return None
        except (TimeoutError, ray.exceptions.RayError):  # it waits for room, or is being replaced
            return None
        if located:
            self._ready.add(name)
        return located

    def _start_and_stop_actors(self, membership: Membership) -> Membership:
        for name, member in membership.members.items():
            if member.started_as and name not in self._actors:
                self._actors[name] = self._start(name, member.started_as)
        for name in self._actors.keys() - membership.members.keys():
            self._stopping.add(task := asyncio.ensure_future(self._stop(name, self._actors.pop(name))))
            task.add_done_callback(self._stopping.discard)
        return membership

    def _start(self, name: str, group: Role) -> Any:
        like = next((demand for demand in self._demands if group in demand.roles), self._demands[0])
        options: dict[str, Any] = {"num_cpus": like.cpus, "num_gpus": like.gpus, "max_restarts": -1}
        placed = None
        if like.nodes > 1:
            selectors = [like.labels] * like.nodes if like.labels else None
            placed = ray.util.placement_group(
                [like.bundle] * like.nodes, "STRICT_SPREAD", bundle_label_selector=selectors
            )
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(placed, 0)
        else:
            options["label_selector"] = like.labels or None
        kind: Any = ray.remote(AddedWorker).options(**options)
        actor = kind.remote(self._config, like, self._most_workers, self._secret, name)
        self._placement_groups[actor] = placed
        return actor

    async def _stop(self, name: str, actor: Any) -> None:
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
            async with asyncio.timeout(self._config.drain_timeout_seconds + 1 if name in self._ready else 0):
                await actor.stop.remote()
        self._ready.discard(name)
        self._problems.pop(name, None)
        ray.kill(actor)
        if placed := self._placement_groups.pop(actor):
            ray.util.remove_placement_group(placed)


class RemoteCoordinator:
    """A router's client of the `CoordinatorReplica`."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def sync(self, router: str, known: Membership, sample: LoadSample) -> Membership:
        return await self._ask("sync", router, known, sample)

    async def change(self, known: Membership, change: Change) -> Membership:
        if isinstance(answer := await self._ask("change", known, change), tuple):
            raise RequestError(*answer)
        return answer

    async def locate(self, name: str) -> LocatedWorker | None:
        return await call_replica(self._handle, "locate", name, seconds=_ASK_SECONDS)

    async def _ask(self, method: str, *args: Any) -> Any:
        return await ask_replica(self._handle, "the cluster's coordinator", method, *args, seconds=_ASK_SECONDS)
