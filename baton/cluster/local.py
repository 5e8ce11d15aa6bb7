"""The local launcher: the router in this process, and the workers as its children."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator

import uvicorn

from baton.api.http import copies_for_bursts
from baton.cluster.router_process import RouterProcess
from baton.cluster.secret import cluster_secret
from baton.cluster.start_stop import Shutdown, announce_drain, start_timeout_error, uvicorn_config
from baton.config.plan import ClusterPlan
from baton.config.summary import describe_plan, describe_ready, describe_workers
from baton.frontend.input_processor import InputProcessor
from baton.host import allow_many_sockets
from baton.logs import start_logs
from baton.processes import stop_signals

_QUIET_WAIT_SECONDS = 5
_DRAIN_POLL_SECONDS = 0.05


def run_cluster(
    plan: ClusterPlan, input_processor: InputProcessor, listener: socket.socket, start_timeout_seconds: float
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP."""

    async def serve(shutdown: Shutdown) -> None:
        router = RouterProcess(plan, input_processor, secret)
        server = UvicornWithoutSignals(uvicorn_config(router.app, plan.http, timeout_graceful_shutdown=2))
        serving = asyncio.ensure_future(server.serve(copies_for_bursts(listener)))
        try:
            await router.tasks.run_until(
                asyncio.shield(serving),  # it is asked to exit instead, so that it sends the last answers
                shutdown.stop.wait(),
                drain_when_asked(router, plan, shutdown),
                _open_when_started(router, plan, listener.getsockname()[1], start_timeout_seconds),
                *(router.supervisor.keep_launched(each, router.starts[each.settings.name]) for each in plan.launched),
            )
        finally:
            router.close(fails_requests=True)
            server.should_exit = True
            await asyncio.gather(serving, router.tasks.stop(), return_exceptions=True)
            router.connections.lifecycle.listener.close()

    secret = cluster_secret(plan.shares_workers, plan.secret_file)
    print(describe_plan(plan), flush=True)
    start_logs(plan.router.observing.logs, "router")
    run_with_signals(serve)


def run_with_signals(serve: Callable[[Shutdown], Awaitable[None]]) -> None:
    """Runs a server on uvicorn's choice of event loop, and passes the stop signals to it."""

    async def main() -> None:
        shutdown = Shutdown()
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, shutdown.on_signal, number)
        await serve(shutdown)

    allow_many_sockets()
    with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
        runner.run(main())


class UvicornWithoutSignals(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the launcher handles them


async def _open_when_started(router: RouterProcess, plan: ClusterPlan, port: int, timeout_seconds: float) -> None:
    """Opens the router once every worker has joined. It returns only by raising, since its end stops the cluster."""
    starting = "Starting; the first start on a machine also compiles the kernels."
    print("Waiting for the workers to answer at their URLs." if plan.joined else starting, flush=True)
    quiet_seconds = min(_QUIET_WAIT_SECONDS, timeout_seconds)
    await asyncio.wait(router.starts.values(), timeout=quiet_seconds)
    if plan.joined and router.missing_workers:
        print(f"Still waiting for {', '.join(router.missing_workers)}.", flush=True)
    await asyncio.wait(router.starts.values(), timeout=timeout_seconds - quiet_seconds)
    if router.missing_workers:
        raise start_timeout_error(timeout_seconds, router.missing_workers)
    await router.open()
    print(describe_ready(plan, port, describe_workers(router.started_workers)), flush=True)
    await asyncio.Future()


async def drain_when_asked(router: RouterProcess, plan: ClusterPlan, shutdown: Shutdown) -> None:
    await shutdown.drain.wait()
    was_open, lifecycle = router.http.is_open, router.connections.lifecycle
    router.close(fails_requests=False)
    announce_drain(router.open_prompts, plan.router.drain_timeout_seconds)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(plan.router.drain_timeout_seconds):
            # Other routers take their streams off this server's worker at once. This one first lets its own end.
            lifecycle.keeps_workers = True
            draining = router.supervisor.drain_workers() if plan.is_joinable and was_open else []
            while router.open_prompts:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            lifecycle.keeps_workers = False
            for child in draining:
                await child.death()
