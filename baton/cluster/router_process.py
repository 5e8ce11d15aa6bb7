"""Assembles a router's parts, in the same way under the local launcher and under Ray."""

import asyncio
import gc
import logging
import sys
import time
from functools import partial

from baton import __version__
from baton.api.access_log import AccessLog
from baton.api.admin import Admin
from baton.api.app import Access, HttpServer
from baton.api.http import show_address
from baton.api.response_store import ResponseStore
from baton.api.serving_actions import ServingActions
from baton.api.training_routes import training_routes
from baton.batches.routes import BatchRoutes
from baton.batches.service import BatchService
from baton.cluster.grammar_checker import GrammarChecker
from baton.cluster.large_bodies import LargeBodyHelpers
from baton.cluster.learned_model import describe_model
from baton.cluster.reconciler import CoordinatorClient, LocalCoordinator, MembershipReconciler, members_of
from baton.cluster.supervisor import Supervisor
from baton.cluster.tasks import BackgroundTasks
from baton.config.plan import ClusterPlan
from baton.config.summary import StartedWorker
from baton.frontend.input_processor import InputProcessor
from baton.protocol.codec import Codec
from baton.router.connections import WorkerConnections

_log = logging.getLogger(__name__)


class RouterProcess:
    """A router on the running event loop. It joins the plan's URLs; the launcher adds the workers that it starts."""

    def __init__(
        self,
        plan: ClusterPlan,
        input_processor: InputProcessor,
        secret: str,
        coordinator: CoordinatorClient | None = None,
        store: ResponseStore | None = None,
    ) -> None:
        sys.setswitchinterval(0.001)  # each wake of the event loop may have to wait this long for a thread's GIL
        files, tokenizer_id = plan.files, input_processor.tokenizer.identity
        self.connections = WorkerConnections(plan.router, secret, plan.model.identity, tokenizer_id, files.name)
        self.supervisor = Supervisor(self.connections, secret)
        self._checker = GrammarChecker((files.tokenizer_folder, files.folder), is_needed=plan.model.product == "text")
        large_bodies = LargeBodyHelpers(input_processor)
        describe = partial(
            describe_model, files, {name: each.source for name, each in input_processor.templates.items()}
        )
        join_codec = Codec(secret) if plan.is_joinable else None
        access = Access(plan.http.cors_origins, plan.http.api_key, join_codec, describe)
        batches = BatchService(plan.batches) if plan.batches else None
        more_routes = BatchRoutes(batches).routes() if batches else []
        self.http = HttpServer(
            plan.router, self.connections, input_processor, self._checker, large_bodies, access, store, more_routes
        )
        coordinator = coordinator or LocalCoordinator(plan)
        reconciler = MembershipReconciler(plan, self.connections, self.supervisor, coordinator, self.http.serving)
        self.has_synced = reconciler.has_synced
        training = training_routes(ServingActions(self.http, self.connections, reconciler.serve))
        self.app = Admin(self.http.app, reconciler, self.connections.reset_caches, plan.http.admin_key, training)
        self.starts = {name: asyncio.Future[StartedWorker]() for name in members_of(plan)}  # done at its first join
        self.tasks = BackgroundTasks()
        self.tasks.start(self.connections.run_ticks(), self._checker.run(), large_bodies.run(), reconciler.run())
        if batches:
            self.tasks.start(batches.run(AccessLog(self.http.app), plan.http.api_key))
        for worker in plan.joined:
            self.tasks.start(self.supervisor.keep_joined(worker, self.starts[show_address(*worker.address)]))

    @property
    def missing_workers(self) -> list[str]:
        return [name for name, started in self.starts.items() if not started.done()]

    @property
    def started_workers(self) -> list[StartedWorker]:
        return [started.result() for started in self.starts.values() if started.done()]

    @property
    def open_prompts(self) -> int:
        return self.http.request_slots.taken

    async def open(self) -> None:
        """Begins to take requests, once the helper processes have started and the KV links have been tried."""
        await self._checker.wait_until_started()
        await self.http.serving.check_adapters()
        if not self.http.serving.state.sleep_level:
            await self.connections.wait_for_link_trials()
        gc.freeze()
        self.http.is_open = True
        message = "Baton %s takes requests for %r, on %d worker(s)"
        _log.info(message, __version__, self.http.model_names[0], len(self.started_workers))

    def close(self, fails_requests: bool) -> None:
        """Answers new requests with a 503, and the open ones too if `fails_requests`. No batch request is kept."""
        self.http.is_open = False
        self.http.serving.close()
        self.connections.lifecycle.fail_all("the server is shutting down", time.monotonic(), not fails_requests)
