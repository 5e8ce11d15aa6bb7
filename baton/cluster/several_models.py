"""The local launcher of several models: a router for each in this process, behind one port."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from baton.api.access_log import AccessLog
from baton.api.front import Front
from baton.api.http import copies_for_bursts
from baton.api.response_store import MemoryResponseStore, ResponseStore
from baton.api.served_model import ServedModel
from baton.batches.routes import BatchRoutes
from baton.batches.service import BatchService
from baton.cluster.fetch_weights import fetch_weights, may_lack_weights
from baton.cluster.local import UvicornWithoutSignals, drain_when_asked, run_with_signals
from baton.cluster.router_process import RouterProcess
from baton.cluster.secret import cluster_secret
from baton.cluster.start_stop import Shutdown, start_timeout_error, uvicorn_config
from baton.cluster.tasks import BackgroundTasks, cancel_all, run_together
from baton.config.batch_settings import batch_settings
from baton.config.http_settings import http_settings
from baton.config.joint_plan import PlannedModel, UnreadableModel
from baton.config.summary import describe_plan, describe_ready, describe_workers, format_table
from baton.errors import SetupError, first_line, printable
from baton.logs import log_context, start_logs
from baton.observe.request_log import RequestLog

_log = logging.getLogger(__name__)


def describe_models(models: list[PlannedModel | UnreadableModel]) -> str:
    return "\n\n".join(
        describe_plan(model.plan)
        if isinstance(model, PlannedModel)
        else format_table([("model", printable(f"{model.entry.names[0]} cannot be served: {model.problem}"))])
        for model in models
    )


def run_models(
    models: list[PlannedModel | UnreadableModel], listener: socket.socket, start_timeout_seconds: float
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP. Raises a SetupError once every model has failed."""

    async def serve(shutdown: Shutdown) -> None:
        http = http_settings(shared := models[0].entry.config)
        store = MemoryResponseStore(shared.response_store_bytes, shared.response_store_seconds)

        def names() -> list[str]:
            return [name for run in runs for name in run.served.cards()]

        runs: list[_ModelRun] = [_ModelRun(model, store, shutdown, start_timeout_seconds, names) for model in models]
        batches = BatchService(batch_settings(shared, "models"))
        access = http.api_key, http.admin_key, http.cors_origins
        front = Front([run.served for run in runs], store, *access, BatchRoutes(batches).routes())
        server = UvicornWithoutSignals(uvicorn_config(front, http, timeout_graceful_shutdown=2))
        announcing = _announce_when_settled(runs, shutdown, listener.getsockname()[1])
        serving = asyncio.ensure_future(server.serve(copies_for_bursts(listener)))
        running = [asyncio.ensure_future(run.run()) for run in runs]
        tasks = BackgroundTasks()
        tasks.start(batches.run(AccessLog(front), http.api_key))
        try:
            # The server is asked to exit instead of being cancelled, so that it sends the last answers.
            await tasks.run_until(asyncio.shield(serving), shutdown.stop.wait(), asyncio.wait(running), announcing)
        finally:
            server.should_exit = True
            await asyncio.gather(serving, cancel_all(running), tasks.stop(), return_exceptions=True)
            await asyncio.gather(*(asyncio.to_thread(run.flush_records) for run in runs))
        if all(run.served.failure for run in runs):
            causes = "; ".join(f"{run.served.name!r}: {run.served.failure}" for run in runs)
            raise SetupError(f"every model has failed: {causes}")

    print(describe_models(models), flush=True)
    start_logs(models[0].entry.config.logs, "router")
    run_with_signals(serve)


class _ModelRun:
    """One model's life, from its download to its drain. Whatever goes wrong in it ends this model alone."""

    def __init__(
        self,
        model: PlannedModel | UnreadableModel,
        store: ResponseStore,
        shutdown: Shutdown,
        start_timeout_seconds: float,
        names_on_port: Callable[[], list[str]],
    ) -> None:
        """Raises a SetupError for a key that names an unusable file, since that is a mistake in the cluster's file."""
        self.plan = model.plan if isinstance(model, PlannedModel) else None
        self.served = ServedModel(model.entry.names, self.plan.model.product if self.plan else None)
        self.is_settled = asyncio.Event()  # it has opened, or never will
        self._model, self._store, self._shutdown = model, store, shutdown
        self._start_timeout_seconds, self._names_on_port = start_timeout_seconds, names_on_port
        self._router: RouterProcess | None = None
        config = model.entry.config
        with model.entry.named_in_errors():
            self._secret = cluster_secret(bool(self.plan and self.plan.shares_workers), config.cluster_secret_file)
            if path := config.observing().request_log:
                RequestLog(path).close()

    async def run(self) -> None:
        """Returns once the model has drained or failed."""
        with log_context(model=self.served.name):
            try:
                await self._serve()
            except SetupError as error:
                self._fail(str(error))
            except Exception as error:
                _log.exception("its router has met a bug")
                self._fail(f"its router met an internal error ({type(error).__name__}: {first_line(error)})")
            finally:
                self.is_settled.set()
                if self._router:
                    await self._stop(self._router)

    def flush_records(self) -> None:
        """Writes out the request log and the traces. It blocks."""
        if self._router:
            self._router.connections.lifecycle.listener.close()

    async def _serve(self) -> None:
        if isinstance(model := self._model, UnreadableModel):
            raise SetupError(model.problem)
        if may_lack_weights(model.plan, model.entry.config):
            await run_together(fetch_weights(model.entry.config), self._shutdown.drain.wait())
            if self._shutdown.has_begun:
                return
            model = await asyncio.to_thread(model.planned_again)
        # The front adds the CORS headers, and keeps the batch jobs.
        plan = replace(model.plan, http=replace(model.plan.http, cors_origins=[]), batches=None)
        self._router = router = RouterProcess(plan, model.input_processor, self._secret, store=self._store)
        router.http.names_on_port = self._names_on_port
        self.served.http, self.served.app = router.http, router.app
        self.served.worker_problem = partial(_worker_problem, router)
        await router.tasks.run_until(
            drain_when_asked(router, plan, self._shutdown),
            self._open_when_started(router),
            *(router.supervisor.keep_launched(each, router.starts[each.settings.name]) for each in plan.launched),
        )
        if not self._shutdown.has_begun:
            raise RuntimeError("a task that should run for ever has ended")

    async def _open_when_started(self, router: RouterProcess) -> None:
        """Opens the router once every worker has joined. It returns only by raising, since its end stops the model."""
        try:
            async with asyncio.timeout(self._start_timeout_seconds):
                await asyncio.wait(router.starts.values())
                await router.open()
        except TimeoutError:
            late = router.missing_workers or ["the router's helper processes"]
            raise start_timeout_error(self._start_timeout_seconds, late) from None
        self.served.has_opened = True
        workers = format_table(describe_workers(router.started_workers))
        print(f"{self.served.name} takes requests:\n{workers}", flush=True)
        self.is_settled.set()
        await asyncio.Future()

    def _fail(self, cause: str) -> None:
        _log.error("it has failed, and its requests get a 503 until the server is restarted: %s", printable(cause))
        self.served.fail(cause)

    async def _stop(self, router: RouterProcess) -> None:
        try:
            if cause := self.served.failure:
                message = f"the model {self.served.name!r} has failed: {cause}"
                router.connections.lifecycle.fail_all(message, time.monotonic())
            router.close(fails_requests=True)
        finally:
            await router.tasks.stop()


def _worker_problem(router: RouterProcess) -> str:
    problems = list(dict.fromkeys(map(str, router.supervisor.problems.values())))
    return "no worker takes requests" + (f" ({'; '.join(problems[:4])})" if problems else "")


async def _announce_when_settled(runs: list[_ModelRun], shutdown: Shutdown, port: int) -> None:
    """Prints the line that scripts wait for, once no model is still starting. It never returns."""
    print("Starting; the first start on a machine also compiles the kernels.", flush=True)
    for run in runs:
        await run.is_settled.wait()
    plans = [run.plan for run in runs if run.plan and run.served.has_opened and not run.served.failure]
    if plans and not shutdown.has_begun:
        states = [(run.served.name, printable(": ".join(filter(None, run.served.health())))) for run in runs]
        print(f"The models:\n{describe_ready(plans[0], port, states)}", flush=True)
    await asyncio.Future()
