"""The local launcher: the router in this process, and the workers as its children."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import psutil
import uvicorn

from baton.api.admin import Admin
from baton.api.app import Access, HttpServer
from baton.api.http import copies_for_bursts, show_address
from baton.cluster.grammar_checker import GrammarChecker
from baton.cluster.large_bodies import LargeBodyHelpers
from baton.cluster.learned_model import describe_model
from baton.cluster.reconciler import LocalCoordinator, MembershipReconciler
from baton.cluster.secret import cluster_secret
from baton.cluster.supervisor import Supervisor
from baton.config.plan import ClusterPlan
from baton.config.summary import Started, describe_plan, describe_running
from baton.errors import SetupError
from baton.frontend.input_processor import InputProcessor
from baton.host import allow_many_sockets
from baton.protocol.codec import Codec
from baton.router.connections import WorkerConnections

_log = logging.getLogger(__name__)
_QUIET_WAIT_SECONDS = 5
_DRAIN_POLL_SECONDS = 0.05


def run_cluster(
    plan: ClusterPlan, input_processor: InputProcessor, listener: socket.socket, start_timeout_seconds: float
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP."""
    secret = cluster_secret(plan.shares_workers, plan.secret_file)
    print(describe_plan(plan), flush=True)
    allow_many_sockets()
    sys.setswitchinterval(0.001)  # each wake of the event loop may have to wait this long for a thread's GIL
    with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
        runner.run(_serve(plan, input_processor, secret, listener, start_timeout_seconds))


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the launcher handles them


class _Signals:
    """SIGTERM drains the cluster. SIGINT, SIGHUP or a second SIGTERM stop it at once."""

    def __init__(self) -> None:
        self.drain, self.stop = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: (self.stop if self.drain.is_set() else self.drain).set())
        loop.add_signal_handler(signal.SIGINT, self.stop.set)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            loop.add_signal_handler(signal.SIGHUP, self.stop.set)


async def _drain_when_asked(
    asked: asyncio.Event, plan: ClusterPlan, router: HttpServer, connections: WorkerConnections, supervisor: Supervisor
) -> None:
    await asked.wait()
    was_open, router.is_open, seconds = router.is_open, False, plan.router.drain_timeout_seconds
    if router.request_slots.taken:
        _log.warning(
            "finishing %d open request(s), for up to %g s; signal again to stop now",
            router.request_slots.taken,
            seconds,
        )
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            # Other routers take their streams off its worker at once. This one keeps it until its own have ended.
            connections.lifecycle.keeps_workers = True
            draining = supervisor.drain_workers() if plan.is_joinable and was_open else []
            while router.request_slots.taken:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            connections.lifecycle.keeps_workers = False
            for child in draining:
                await child.death()


async def _serve(
    plan: ClusterPlan,
    input_processor: InputProcessor,
    secret: str,
    listener: socket.socket,
    start_timeout_seconds: float,
) -> None:
    signals = _Signals()
    connections = WorkerConnections(
        plan.router, secret, plan.model.identity, input_processor.tokenizer.identity, plan.files.name
    )
    checker = GrammarChecker((plan.files.tokenizer_folder, plan.files.folder), is_needed=plan.model.product == "text")
    describe = partial(describe_model, plan.files, input_processor.template.source)
    access = Access(plan.http.cors_origins, plan.http.api_key, Codec(secret) if plan.is_joinable else None, describe)
    large_bodies = LargeBodyHelpers(input_processor)
    router, supervisor = (
        HttpServer(plan.router, connections, input_processor, checker, large_bodies, access),
        Supervisor(connections, secret),
    )
    reconciler = MembershipReconciler(plan, connections, supervisor, LocalCoordinator(plan))
    options: dict[str, Any] = {
        "log_config": None,
        "access_log": False,
        "lifespan": "off",
        "timeout_graceful_shutdown": 2,
    }
    options |= {"ssl_certfile": plan.http.certfile, "ssl_keyfile": plan.http.keyfile}
    server = _Uvicorn(uvicorn.Config(Admin(router.app, reconciler, plan.http.admin_key), **options))
    serving = asyncio.ensure_future(server.serve(copies_for_bursts(listener)))

    starts: dict[str, asyncio.Future[Started]] = {}
    req_states = [
        signals.stop.wait(),
        _drain_when_asked(signals.drain, plan, router, connections, supervisor),
        connections.keep_time(),
        checker.run(),
        large_bodies.run(),
        reconciler.run(),
    ]
    for launched in plan.launched:
        req_states.append(
            supervisor.keep_launched(launched, starts.setdefault(launched.settings.name, asyncio.Future()))
        )
    for joined in plan.joined:
        req_states.append(
            supervisor.keep_joined(joined, starts.setdefault(show_address(*joined.address), asyncio.Future()))
        )

    def not_started() -> list[str]:
        return [name for name, started in starts.items() if not started.done()]

    async def open_when_started() -> None:
        waiting = "Starting; the first start on a machine also compiles the kernels."
        print("Waiting for the workers to answer at their URLs." if plan.joined else waiting, flush=True)
        patience = min(_QUIET_WAIT_SECONDS, start_timeout_seconds)
        await asyncio.wait(starts.values(), timeout=patience)
        if plan.joined and not_started():
            print(f"Still waiting for {', '.join(not_started())}.", flush=True)
        await asyncio.wait(starts.values(), timeout=start_timeout_seconds - patience)
        if late := not_started():
            raise SetupError(f"not ready after {start_timeout_seconds:g} s (--server_start_timeout): {', '.join(late)}")
        await checker.wait_until_started()
        await connections.wait_for_link_trials()
        gc.freeze()
        router.is_open = True
        seconds = time.time() - psutil.Process().create_time()
        print(
            describe_running(plan, listener.getsockname()[1], [s.result() for s in starts.values()], seconds),
            flush=True,
        )
        await asyncio.Future()

    tasks = [asyncio.ensure_future(req_state) for req_state in [*req_states, open_when_started()]]
    try:
        ended, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        router.is_open = False
        connections.lifecycle.fail_all("the server is shutting down", time.monotonic())
        server.should_exit = True
        for task in tasks:
            task.cancel()
        await asyncio.gather(serving, *tasks, return_exceptions=True)
        router.observer.close()
