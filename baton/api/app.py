"""The router's HTTP server. It takes each request from its adapter to the workers, and knows no wire format."""

import asyncio
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from baton import __version__
from baton.api.access_log import call_of, take_id_from_body
from baton.api.adapter import LocalAdapter, ModelAdapter, not_ready, short_digest
from baton.api.adapters import load_adapters
from baton.api.bodies import BATCH_OPENING, Json
from baton.api.dashboard import PAGE_PATHS
from baton.api.exchange import BodyReader, RequireApiKey, UntilHangUp, error_response, stream, whole_response
from baton.api.model_facts import ModelFacts, lasting_facts
from baton.api.observability import ObservingRoutes
from baton.api.preparation import LargeBodies, prepare
from baton.api.response_store import MemoryResponseStore, ResponseStore
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.host import this_host
from baton.observe.calls import HttpCall
from baton.observe.observer import Observer
from baton.observe.status import ClusterView
from baton.protocol import messages as m
from baton.protocol.codec import REFUSAL, BadFrame, Codec
from baton.protocol.request import Awaited, GrammarSpec
from baton.router.admission import RequestSlot, RequestSlots, check_length, check_wait
from baton.router.connections import WorkerConnections
from baton.router.generation import Deadline, generate
from baton.router.serving import Binding, ServingControl
from baton.router.settings import Role, RouterSettings

_OPEN_PROMPTS_BEYOND_QUEUE = 2048
_MAX_JOIN_BYTES = 4096
_CORES_PER_BATCH_TURN = 8
_LONGEST_JOB_SECONDS = 30 * 86400.0
_EXPOSED_HEADERS = ["Retry-After", "X-Request-Id", "Request-Id"]
_USER_KEY = re.compile(rb'"(?:user|safety_identifier|user_id)"\s*:')
_PROBES = "/health", "/status"  # refusing one is its answer: the dashboard learns so that it needs a key
_GRACE_SECONDS = 10.0  # for a client to read that its request has timed out


class Grammars(Protocol):
    async def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """Returns the grammar with its back end chosen, or raises a RequestError that says what cannot be enforced."""

    async def validate(self, schema: str, answer: str) -> None:
        """Raises a RequestError unless the answer satisfies the schema."""


@dataclass(frozen=True)
class Access:
    """Who may call the router."""

    cors_origins: Sequence[str] = ()
    api_key: str | None = field(default=None, repr=False)
    join_codec: Codec | None = None  # set if other routers may join this one's worker
    describe_model: Callable[[], m.Described] | None = None  # for a joining router that was given no model


def model_card(name: str) -> Json:
    card = {"id": name, "display_name": name, "object": "model", "created": int(time.time()), "owned_by": "baton"}
    return card | {"type": "model", "created_at": datetime.now(UTC).isoformat(timespec="seconds")}  # Anthropic's names


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=_EXPOSED_HEADERS)


class HttpServer:
    """The ASGI app of a router, in `app`. The launcher sets `is_open` once all its workers have joined."""

    def __init__(
        self,
        settings: RouterSettings,
        connections: WorkerConnections,
        input_processor: InputProcessor,
        grammars: Grammars,
        large_bodies: LargeBodies,
        access: Access,
        store: ResponseStore | None = None,
        more_routes: Sequence[Route] = (),
    ) -> None:
        """`store` is one that several routers share. By default a router has its own."""
        name = input_processor.model_name
        self.is_open = False
        self.request_slots = RequestSlots(self._most_open_prompts)
        # However many batch requests there are, a live one finds a slot, a thread and a helper process.
        self._batch_slots = RequestSlots(self._most_open_prompts)
        self._batch_turns = asyncio.Semaphore(max(1, min(this_host().cores, 64) // _CORES_PER_BATCH_TURN))
        self._facts = lasting_facts(input_processor)
        self._settings = settings
        self._connections = connections
        self._input_processor = input_processor
        self._grammars = grammars
        self._large_bodies = large_bodies
        self._bodies = BodyReader()
        self._store = store or MemoryResponseStore(settings.response_store_bytes, settings.response_store_seconds)
        self.files, self.model_names = input_processor.settings, input_processor.model_names
        self.names_on_port: Callable[[], Collection[str]] = self.model_cards  # more, where models share the port
        self.serving = ServingControl(connections.lifecycle, input_processor.model)
        self._model_cards = {each: model_card(each) for each in input_processor.model_names}
        self.observer = connections.lifecycle.listener = Observer(settings.observing, name, connections.lifecycle)
        self._view = ClusterView(connections, self.observer, self.request_slots, name, self.serving)
        self.observing = ObservingRoutes(self._view)
        routes = [
            *(Route(path, partial(self._post, adapter), methods=["POST"]) for path, adapter in load_adapters().items()),
            *(route for adapter in load_adapters().values() for route in adapter.other_routes(self._store)),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/version", lambda _: JSONResponse({"version": __version__})),
            Route("/health", self._health),
            Route("/cluster_info", self._cluster_info),
            Route("/status", self._status),
            *self.observing.routes(),
            *more_routes,
        ]
        if access.join_codec:
            routes.append(Route("/join", partial(self._join, access.join_codec, access), methods=["POST"]))
        self.app: ASGIApp = Starlette(
            routes=routes,
            exception_handlers={RequestError: self._refuse, HTTPException: error_response, 500: error_response},
        )
        if access.api_key:
            self.app = RequireApiKey(self.app, access.api_key, {"/health", "/join", *PAGE_PATHS}, refuse=self._refuse)
        self.app = with_cors(self.app, access.cors_origins)

    def model_cards(self) -> dict[str, Json]:
        """Returns the card of each name that a request's `model` may have now."""
        base = self._model_cards[parent := self.model_names[0]]
        own = {name: {"id": name, "display_name": name, "parent": parent} for name in self.serving.adapters}
        cards = self._model_cards | {name: base | card for name, card in own.items()}
        if not self.is_ready:
            return cards
        slots = sum(worker.limits.max_batch_size for worker in self._connections.lifecycle.open_workers)
        shared = msgspec.structs.replace(self._facts, batch_slots=slots, max_seq_len=self._limits().max_seq_len)
        limit = {"max_model_len": shared.max_seq_len}  # vLLM's, which TRL reads
        return {name: card | limit | {"baton": self._facts_of(name, shared)} for name, card in cards.items()}

    def _facts_of(self, name: str, shared: ModelFacts) -> Json:
        binding = self.serving.binding
        adapter = binding.adapters.get(name, "")
        facts = msgspec.structs.replace(
            shared,
            fingerprints={"weights": binding.weights, "adapter": adapter} | shared.fingerprints,
            system_fingerprint=binding.fingerprint(adapter),
        )
        return msgspec.structs.asdict(facts)

    @property
    def is_ready(self) -> bool:
        return self.is_open and bool(self._connections.lifecycle.open_workers)

    def _not_ready(self) -> RequestError:
        if self.is_open:
            return not_ready("has no live worker")
        return not_ready("is stopping" if self.serving.is_closed else "is starting")

    async def _refuse(self, http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError) and http.scope["path"] not in _PROBES:
            self.observer.refusals[error.status] += 1
            if http.method == "POST":  # such as one without the key, which reached no route
                call_of(http.scope).on_end = self.observer.on_answered
        return await error_response(http, error)

    async def _health(self, _: HttpRequest) -> Response:
        if not self.is_ready:
            raise self._not_ready()
        if problem := self.serving.weights_problem:
            raise RequestError(problem, status=503)
        return JSONResponse({"status": "ok"})

    async def _cluster_info(self, _: HttpRequest) -> Response:
        await self._connections.refresh_loads()
        return JSONResponse({"is_ready": self.is_ready, **self._view.info()})

    async def _status(self, _: HttpRequest) -> Response:
        await self._connections.refresh_loads()
        return JSONResponse(self._view.status(self.is_open))

    async def _join(self, codec: Codec, access: Access, http: HttpRequest) -> Response:
        """Tells another router about this one's worker or model. The cluster secret stands in for the API key."""
        try:
            _, question = codec.decode(await self._bodies.read(http, _MAX_JOIN_BYTES))
        except BadFrame:
            self._connections.bad_frames += 1
            return Response(REFUSAL, 403)
        if isinstance(question, m.Describe) and access.describe_model:
            return Response(codec.encode(await asyncio.to_thread(access.describe_model)))
        if not self.is_ready:
            return Response(codec.encode(m.Located(0, False)))
        peer = self._connections.lifecycle.open_workers[0].peer
        return Response(codec.encode(m.Located(peer.port, peer.is_encrypted, self._input_processor.model_name)))

    async def _models(self, http: HttpRequest) -> Response:
        self._input_processor.check_model(asked := http.path_params.get("name"), self.serving.adapters)
        cards = self.model_cards()
        return JSONResponse(cards[asked] if asked else {"object": "list", "data": list(cards.values())})

    async def _post(self, kind: Any, http: HttpRequest) -> Response:
        answer = self._answer_locally if issubclass(kind, LocalAdapter) else self._answer
        take_id_from_body(call_of(http.scope), raw := await self._bodies.read(http))
        return UntilHangUp(partial(answer, kind, raw))

    async def _answer_locally(
        self, kind: type[LocalAdapter], raw: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        preparation = partial(kind.answer, self._limits() if self.is_ready else None, tuple(self.serving.adapters))
        with RequestSlot(self.request_slots):
            answer = await prepare(preparation, self._input_processor, raw, self._large_bodies)
        await Response(answer, media_type="application/json")(scope, receive, send)

    async def _answer(self, kind: type[ModelAdapter], raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        call = call_of(scope)
        call.is_batch, call.on_end = raw.startswith(BATCH_OPENING), self.observer.on_answered
        self._input_processor.require(kind.product)
        if not (self.is_ready or (self.is_open and self.serving.is_paused)):
            raise self._not_ready()
        lifecycle = self._connections.lifecycle
        address = short_digest(scope["client"][0] if scope.get("client") else "")
        # A refusal should not cost even the parsing, but that may show it to be another user's.
        if lifecycle.queued >= self._settings.max_queued_requests and not _USER_KEY.search(raw):
            check_length(lifecycle, self._settings, 1, time.monotonic(), address, short_digest(None, None))
        slots = self._batch_slots if call.is_batch else self.request_slots
        with self.observer.answering(call), RequestSlot(slots) as slot:
            raw = await kind.recall(raw, self._store)
            if not self.is_ready:  # without a worker's limits, it cannot even be checked yet
                await self._wait_out_pause(Deadline(call.arrived, self._longest_seconds(call.is_batch)), call)
            while True:  # a request that meets a pause is prepared again, for the weights and adapters after it
                with self.serving.bound() as binding:
                    adapter, deadline = await self._prepare(kind, raw, binding, address, slot, call)
                    if not self.serving.is_paused:
                        await self._run(adapter, address, deadline, slot, scope, receive, send)
                        return
                await self._wait_out_pause(deadline, call)

    async def _wait_out_pause(self, deadline: Deadline, call: HttpCall) -> None:
        call.waits.begin(Awaited.OPERATOR, None, time.monotonic())
        try:
            await deadline.within(self.serving.wait_until_resumed())
        except RequestError as error:
            raise RequestError(f"{error}, since an operator has paused the cluster", status=504) from None
        if not self.is_ready:
            raise self._not_ready()

    async def _prepare(
        self, kind: type[ModelAdapter], raw: bytes, binding: Binding, address: str, slot: RequestSlot, call: HttpCall
    ) -> tuple[ModelAdapter, Deadline]:
        call.waits.begin(Awaited.PREPARATION, None, time.monotonic())
        is_logged = self.observer.request_log is not None
        preparation = partial(kind.prepare, self._limits(), binding, is_logged, call.request_id)
        turn = self._batch_turns if call.is_batch else nullcontext()
        adapter = await prepare(preparation, self._input_processor, raw, self._large_bodies, turn)
        for output_processor in adapter.output_processors:
            output_processor.request = replace(
                output_processor.request,
                address=address,
                user=adapter.user,
                weights=binding.weights,
                adapter=adapter.lora_id,
            )
        call.rename(adapter.request_id)
        if adapter.lora_id and adapter.output_processors[0].request.images:
            self._connections.lifecycle.adapter_files[adapter.lora_id].check_takes_images()
        slot.grow_to(len(adapter.output_processors))
        call.is_batch &= adapter.output_processors[0].request.is_batch
        longest = self._longest_seconds(call.is_batch)
        deadline = Deadline(call.arrived, min(longest, adapter.request_timeout or longest))
        slot.evict_after(deadline.seconds_left + _GRACE_SECONDS)
        await self._settle_grammar(adapter.output_processors, deadline, call)
        return adapter, deadline

    async def _run(
        self,
        adapter: ModelAdapter,
        address: str,
        deadline: Deadline,
        slot: RequestSlot,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        lifecycle, log = self._connections.lifecycle, self.observer.request_log
        output_processors = adapter.output_processors
        check_length(lifecycle, self._settings, len(output_processors), time.monotonic(), address, adapter.user)
        check_wait(lifecycle, self._settings, output_processors[0].request, time.monotonic())
        if log and adapter.logged_body:
            log.add(scope["path"], adapter.request_id, adapter.numerics_id, adapter.logged_body, adapter.late_choices())
        call = call_of(scope)
        arrivals = generate(lifecycle, output_processors, self._grammars.validate, deadline, call)
        async with aclosing(arrivals):
            if adapter.streams:
                await stream(arrivals, adapter, self._store, call, slot.watching(send))
            else:
                response = await whole_response(arrivals, adapter, self._store, call)
                await response(scope, receive, send)

    async def _settle_grammar(
        self, output_processors: list[OutputProcessor], deadline: Deadline, call: HttpCall
    ) -> None:
        if grammar := output_processors[0].request.grammar:
            call.waits.begin(Awaited.GRAMMAR, None, time.monotonic())
            grammar = await deadline.within(self._grammars.settle(grammar))
            for output_processor in output_processors:
                output_processor.request = replace(output_processor.request, grammar=grammar)

    def _longest_seconds(self, is_of_job: bool) -> float:
        """A job's request may wait behind live traffic or a pause for as long as its job lasts."""
        return _LONGEST_JOB_SECONDS if is_of_job else self._settings.request_timeout

    def _most_open_prompts(self) -> int:
        batch_slots = sum(worker.limits.max_batch_size for worker in self._connections.lifecycle.workers.values())
        return self._settings.max_queued_requests + max(batch_slots, _OPEN_PROMPTS_BEYOND_QUEUE)

    def _limits(self) -> WorkerLimits:
        """Returns the limits of the roomiest generation worker. They hold while a context worker stands in for it."""
        workers = self._connections.lifecycle.open_workers
        finishers = [worker.limits for worker in workers if Role.GENERATION in worker.roles]
        known = finishers or [self._connections.generation_limits or workers[0].limits]
        best = max(known, key=lambda limits: (limits.max_seq_len, limits.pool_blocks))
        sizes = best.pool_blocks, best.tokens_per_block, best.max_num_tokens, best.max_draft_tokens
        return WorkerLimits(best.max_seq_len, *sizes, best.kv_dtype)
