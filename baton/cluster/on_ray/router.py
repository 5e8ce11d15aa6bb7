"""The router as a Serve replica. It asks each worker's actor for an address; after that Ray is out of the way."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import psutil
import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.admin import Admin
from baton.api.app import Access, HttpServer
from baton.api.http import show_address
from baton.cluster.grammar_checker import GrammarChecker
from baton.cluster.large_bodies import LargeBodyHelpers
from baton.cluster.on_ray.coordinator import RemoteCoordinator
from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.merging import MergingSend
from baton.cluster.on_ray.replica import BackgroundTasks, starting
from baton.cluster.on_ray.worker import Found
from baton.cluster.reconciler import LocalCoordinator, MembershipReconciler
from baton.cluster.supervisor import NoAnswer, Supervisor
from baton.config.http_settings import refuse_open_access
from baton.config.plan import ClusterPlan, plan_only
from baton.config.schema import ClusterConfig
from baton.config.summary import Started, describe_workers
from baton.errors import SetupError
from baton.router.connections import WorkerConnections
from baton.router.scaling.members import Member
from baton.router.settings import Role

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_ASK_SECONDS = 5.0
_STRAGGLER_SECONDS = 10.0  # a router that is replaced must not wait for a worker that has no node
_REFUSED_SECONDS = 30.0
_LAST_WORDS_SECONDS = 0.1


@dataclass(frozen=True)
class RouterState:
    missing: dict[str, str]  # workers that have never joined, each with the last reason
    refusal: str | None
    is_trying_links: bool
    open_prompts: int
    plan: ClusterPlan  # with the workers as their own nodes sized them
    workers: list[tuple[str, str]]  # rows for the operator
    direct_ingress: tuple[str, int] | None


class _Follower(Supervisor):
    def __init__(self, connections: WorkerConnections, secret: str) -> None:
        super().__init__(connections, secret)
        self.plans: dict[str, ClusterPlan] = {}
        self.problems: dict[str, SetupError] = {}

    async def follow(
        self,
        name: str,
        roles: frozenset[Role],
        find: Callable[[], Awaitable[Found | None]],
        started: asyncio.Future[Started],
    ) -> None:
        """Keeps a worker in the fleet, wherever Ray puts it."""
        while True:
            try:
                if found := await find():
                    self.plans[name] = found.plan
                    await self._stay(name, found.address, roles, started, found.details)
                    self.problems.pop(name, None)
            except SetupError as error:
                if str(error) != str(self.problems.get(name)):
                    _log.warning("%s", error)
                self.problems[name] = error
                await asyncio.sleep(0 if isinstance(error, NoAnswer) else _REFUSED_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)


async def _ask(actor: DeploymentHandle) -> Found | None:
    answer = actor.find.remote()
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            return await answer
    except (TimeoutError, ray.exceptions.RayError, RayServeException):  # it is being replaced
        answer.cancel()
        return None


@serve.ingress()
class RouterReplica:
    async def __init__(  # type: ignore[misc]
        self,
        config: ClusterConfig,
        demands: list[ResourceDemand],
        actors: list[DeploymentHandle],
        secret: str,
        coordinator: DeploymentHandle | None,
    ) -> None:
        self._jobs, self._connections = BackgroundTasks(), None
        self._direct_ports = config.ray.direct_ingress_ports
        self._open_streams: set[MergingSend] = set()
        with starting():
            self._host, self._proxy_port = await asyncio.to_thread(_serves_at)
            refuse_open_access(config.model_copy(update={"hostname": self._host}))
            plan, input_processor = await asyncio.to_thread(plan_only, config, set())
            self._plan = plan
            self._connections = connections = WorkerConnections(
                plan.router, secret, plan.model.identity, input_processor.tokenizer.identity, plan.files.name
            )
            checker = GrammarChecker(
                (plan.files.tokenizer_folder, plan.files.folder), is_needed=plan.model.product == "text"
            )
            access = Access(plan.http.cors_origins, plan.http.api_key)
            large_bodies = LargeBodyHelpers(input_processor)
            self._router = HttpServer(plan.router, connections, input_processor, checker, large_bodies, access)
            self._follower = _Follower(connections, secret)
            self._starts: dict[str, asyncio.Future[Started]] = {}
            reconciler = self._make_crew(connections, coordinator)
            self._app = Admin(self._router.app, reconciler, plan.http.admin_key)
            jobs = [connections.keep_time(), checker.run(), large_bodies.run(), reconciler.run()]
            for demand, actor in zip(demands, actors, strict=True):
                jobs.append(
                    self._follower.follow(demand.name, demand.roles, partial(_ask, actor), self._start_of(demand.name))
                )
            for joined in plan.joined:
                jobs.append(self._follower.keep_joined(joined, self._start_of(show_address(*joined.address))))
            self._jobs.start(jobs)
            await self._jobs.wait_for(self._until_usable(connections, checker))
        sys.setswitchinterval(0.001)
        gc.freeze()
        self._router.is_open = True

    def _make_crew(self, connections: WorkerConnections, coordinator: DeploymentHandle | None) -> MembershipReconciler:
        if coordinator is None:
            return MembershipReconciler(self._plan, connections, self._follower, LocalCoordinator(self._plan))
        remote = RemoteCoordinator(coordinator)

        async def follow(name: str, member: Member, started: asyncio.Future[Started]) -> None:
            await self._follower.follow(name, member.roles, partial(remote.find, name), started)

        return MembershipReconciler(self._plan, connections, self._follower, remote, follow)

    def _start_of(self, name: str) -> asyncio.Future[Started]:
        return self._starts.setdefault(name, asyncio.Future())

    async def _until_usable(self, connections: WorkerConnections, checker: GrammarChecker) -> None:
        await asyncio.wait(self._starts.values(), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(self._starts.values(), timeout=_STRAGGLER_SECONDS)
        await checker.wait_until_started()
        await connections.wait_for_link_trials()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                await Starlette()(scope, receive, send)
            elif self._direct_ports and scope["server"][1] != self._proxy_port:
                await self._app(scope, receive, send)
            else:
                with contextlib.closing(MergingSend(send, self._open_streams)) as merging:
                    await self._app(scope, receive, merging)

        return app

    async def state(self) -> RouterState:
        assert self._connections
        problems, plans = self._follower.problems, self._follower.plans
        missing = {name: str(problems.get(name, "")) for name, start in self._starts.items() if not start.done()}
        refusals = (missing[name] for name in missing if not isinstance(problems.get(name), NoAnswer | None))
        sized = [plans[name] for name in self._starts if name in plans]
        notes = list(dict.fromkeys(note for plan in sized for note in plan.notes))
        return RouterState(
            missing,
            next(refusals, None),
            bool(self._connections.registry.links.untried),
            self._router.request_slots.taken,
            replace(self._plan, launched=[plan.launched[0] for plan in sized], notes=notes),
            describe_workers([start.result() for start in self._starts.values() if start.done()]),
            self._direct_ingress(),
        )

    def _direct_ingress(self) -> tuple[str, int] | None:
        """Serve picks the port, and tells only its controller."""
        if not (ports := self._direct_ports):
            return None
        sockets = [each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        host = ray.util.get_node_ip_address() if self._host in ("0.0.0.0", "::") else self._host
        return next(((host, own.port) for own in sockets if ports[0] <= own.port <= ports[1]), None)

    async def close(self, ends_requests: bool) -> None:
        """New requests get a 503 from now on."""
        self._router.is_open = False
        if ends_requests and self._connections:
            self._connections.lifecycle.fail_all("the server is shutting down", time.monotonic())

    async def check_health(self) -> None:
        self._jobs.check()

    async def __del__(self) -> None:
        """Serve calls it once the open requests have ended."""
        if self._connections:
            self._connections.registry.say_goodbye()
            await asyncio.sleep(_LAST_WORDS_SECONDS)
        await self._jobs.stop()
        if self._connections:
            await asyncio.to_thread(self._connections.lifecycle.watcher.close)


def _serves_at() -> tuple[str, int]:
    """Serve has no public way to ask. Its HAProxy mode listens everywhere, whatever it was told."""
    client = serve.context._get_global_client()
    assert client
    options = client.http_config
    return "0.0.0.0" if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" else options.host, options.port
