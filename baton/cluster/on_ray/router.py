"""The router as a Serve replica. It asks each worker's actor for an address; after that Ray is out of the way."""

import asyncio
import contextlib
import os
from dataclasses import dataclass, replace
from functools import partial

import psutil
import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.access_log import AccessLog
from baton.cluster.on_ray.coordinator import RemoteCoordinator
from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.replica import call_replica, starting
from baton.cluster.on_ray.response_store import RemoteResponseStore
from baton.cluster.router_process import RouterProcess
from baton.cluster.supervisor import NoAnswer
from baton.config.batch_settings import batch_settings
from baton.config.http_settings import refuse_open_access
from baton.config.plan import ClusterPlan, plan_only
from baton.config.schema import ClusterConfig
from baton.config.summary import describe_workers

_ASK_SECONDS = 5.0
_STRAGGLER_SECONDS = 10.0  # a router that is replaced must not wait for a worker that has no node
_GOODBYE_SECONDS = 0.1
_SECONDS_PER_STREAM = 0.001  # about what one write costs the proxy and the replica
_LONGEST_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class RouterState:
    """A router's report to the `RayDriver` on its start and its load."""

    missing: dict[str, str]  # workers that have never joined, each with the last reason
    refusal: str | None
    is_trying_links: bool
    open_prompts: int
    plan: ClusterPlan  # with the workers as their own nodes sized them
    workers: list[tuple[str, str]]  # rows for the operator
    direct_ingress: tuple[str, int] | None


class MergingSend:
    """An ASGI `send` that paces a stream's writes, and sends the chunks that arrive in between as one.

    Serve's own `send` only queues, so it gives no back pressure however far behind the proxy falls.
    """

    def __init__(self, send: Send, open_streams: "set[MergingSend]") -> None:
        self._send = send
        self._open_streams = open_streams
        self._waiting: list[bytes] = []
        self._pacer: asyncio.Task[None] | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            await self._send(message)
        elif not message.get("more_body"):
            self.close()
            await self._send({**message, "body": b"".join([*self._waiting, message.get("body", b"")])})
        elif self._pacer:
            self._waiting.append(message["body"])
        else:
            self._open_streams.add(self)
            self._pacer = asyncio.create_task(self._pace())
            await self._send(message)

    def close(self) -> None:
        self._open_streams.discard(self)
        if self._pacer:
            self._pacer.cancel()

    async def _pace(self) -> None:
        while True:
            await asyncio.sleep(min(len(self._open_streams) * _SECONDS_PER_STREAM, _LONGEST_PAUSE_SECONDS))
            if not self._waiting:
                self._pacer = None
                return
            body, self._waiting = b"".join(self._waiting), []
            await self._send({"type": "http.response.body", "body": body, "more_body": True})


@serve.ingress()
class RouterReplica:
    async def __init__(  # type: ignore[misc]
        self,
        config: ClusterConfig,
        demands: list[ResourceDemand],
        actors: list[DeploymentHandle],
        secret: str,
        coordinator: DeploymentHandle | None,
        store: DeploymentHandle | None,
    ) -> None:
        self._direct_ports = config.ray.direct_ingress_ports
        self._open_streams: set[MergingSend] = set()
        with starting(config.logs, "router"):
            self._host, self._proxy_port = await asyncio.to_thread(_proxy_address)
            refuse_open_access(config.model_copy(update={"hostname": self._host}))
            self._plan, input_processor = await asyncio.to_thread(plan_only, config, set())
            # Several applications may serve one model behind one port.
            name = f"{serve.get_replica_context().app_name} {self._plan.files.name}"
            self._plan = replace(self._plan, batches=batch_settings(config, name))
            remote = None if coordinator is None else RemoteCoordinator(coordinator)
            responses = None if store is None else RemoteResponseStore(store)
            self._router = router = RouterProcess(self._plan, input_processor, secret, remote, responses)
            await router.tasks.run_until(router.has_synced.wait())
            for demand, actor in zip(demands, actors, strict=True):
                locate = partial(call_replica, actor, "locate", seconds=_ASK_SECONDS)
                started = router.starts[demand.name]
                router.tasks.start(router.supervisor.keep_connected(demand.name, demand.roles, locate, started))
            await router.tasks.run_until(self._open_when_usable())

    async def _open_when_usable(self) -> None:
        await asyncio.wait(self._router.starts.values(), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(self._router.starts.values(), timeout=_STRAGGLER_SECONDS)
        await self._router.open()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                await Starlette()(scope, receive, send)
            elif self._direct_ports and scope["server"][1] != self._proxy_port:
                await AccessLog(self._router.app)(scope, receive, send)
            else:
                with contextlib.closing(MergingSend(send, self._open_streams)) as merging:
                    await AccessLog(self._router.app)(scope, receive, merging)

        return app

    async def state(self) -> RouterState:
        router, problems, located = self._router, self._router.supervisor.problems, self._router.supervisor.located
        missing = {name: str(problems.get(name, "")) for name in router.missing_workers}
        refusals = (missing[name] for name in missing if not isinstance(problems.get(name), NoAnswer | None))
        sized = [plan for name in router.starts if name in located and (plan := located[name].plan)]
        notes = list(dict.fromkeys(note for plan in sized for note in plan.notes))
        return RouterState(
            missing,
            next(refusals, None),
            bool(router.connections.registry.links.untried),
            router.open_prompts,
            replace(self._plan, launched=[plan.launched[0] for plan in sized], notes=notes),
            describe_workers(router.started_workers),
            self._direct_ingress(),
        )

    def _direct_ingress(self) -> tuple[str, int] | None:
        """Returns this replica's own HTTP address. Serve tells only its controller, so it is found by its socket."""
        if not (ports := self._direct_ports):
            return None
        sockets = [each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        host = ray.util.get_node_ip_address() if self._host in ("0.0.0.0", "::") else self._host
        return next(((host, own.port) for own in sockets if ports[0] <= own.port <= ports[1]), None)

    async def close(self, fails_requests: bool) -> None:
        self._router.close(fails_requests)

    async def check_health(self) -> None:
        self._router.tasks.check()

    async def __del__(self) -> None:
        """Leaves the workers. Serve calls this once the open requests have ended, and after a failed start."""
        if router := getattr(self, "_router", None):
            router.connections.registry.say_goodbye()
            await asyncio.sleep(_GOODBYE_SECONDS)
            await router.tasks.stop()
            await asyncio.to_thread(router.connections.lifecycle.listener.close)


def _proxy_address() -> tuple[str, int]:
    """Returns where Serve's proxy listens, which no public call tells. Its HAProxy mode listens everywhere."""
    client = serve.context._get_global_client()
    assert client
    options = client.http_config
    return "0.0.0.0" if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" else options.host, options.port
