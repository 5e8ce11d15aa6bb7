"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from baton import __version__
from baton.api.api_key import RequireApiKey
from baton.api.bodies import Body, ChatBody, CompletionBody, WorkBody
from baton.api.encodings import EmbeddingBody, EncoderBody, EncoderFormatter, RerankBody
from baton.api.exchange import BodyReader, UntilHangUp, error_response, name_request, run, stream
from baton.api.observability import PAGE_PATHS, ObservingRoutes
from baton.api.preparation import LargeBodies, Preparation, Result, detokenize, prepare_work, tokenize
from baton.api.responses import Formatter
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.observe.cluster_info import cluster_info
from baton.observe.observer import Observer
from baton.protocol import messages as m
from baton.protocol.codec import REFUSAL, BadFrame, Codec
from baton.protocol.request import GrammarSpec
from baton.router.admission import check_length, check_wait
from baton.router.connections import WorkerConnections
from baton.router.generation import Deadline, generate
from baton.router.request_slots import RequestSlot, RequestSlots
from baton.router.settings import Role, RouterSettings

_OPEN_PROMPTS_BEYOND_QUEUE = 2048
# A body is prepared on the event loop, on a thread, or in another process, by how long that can hold the GIL.
_SMALL_BODY_BYTES, _SMALL_BODY_VALUES, _LARGE_BODY_BYTES = 4096, 128, 1 << 20
_EXPOSED_HEADERS = ["Retry-After", "X-Request-Id"]
_RERANK_PATHS = "/v1/rerank", "/v2/rerank", "/rerank"
_GRACE_SECONDS = 10.0  # for a client to read that its request has timed out


class Grammars(Protocol):
    async def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """Picks its back end, or raises a RequestError that says what cannot be enforced."""

    async def validate(self, schema: str, answer: str) -> None:
        """Raises a RequestError unless the answer was found to be valid."""


@dataclass(frozen=True)
class Access:
    """Who may call the router."""

    cors_origins: Sequence[str] = ()
    api_key: str | None = field(default=None, repr=False)
    join_codec: Codec | None = None  # where other routers may join its worker
    describe_model: Callable[[], m.Described] | None = None  # for those of them that were told no model


def _formatter(
    body: WorkBody, output_processors: list[OutputProcessor], model_name: str, numerics_id: str
) -> Formatter | EncoderFormatter:
    if isinstance(body, EncoderBody):
        return EncoderFormatter(body, output_processors, model_name, numerics_id)
    assert isinstance(body, Body)
    return Formatter(body, output_processors, model_name, numerics_id)


class HttpServer:
    """The OpenAI server over a fleet. The launcher sets `is_open` once all its workers have joined."""

    def __init__(
        self,
        settings: RouterSettings,
        connections: WorkerConnections,
        input_processor: InputProcessor,
        grammars: Grammars,
        large_bodies: LargeBodies,
        access: Access,
    ) -> None:
        self.is_open = False
        self.request_slots = RequestSlots(self._most_open_prompts)
        self._settings = settings
        self._connections = connections
        self._input_processor = input_processor
        self._grammars = grammars
        self._large_bodies = large_bodies
        self._bodies = BodyReader()
        self._started = int(time.time())
        self.observer = connections.lifecycle.listener = Observer(settings.observing, input_processor.model_name)
        routes = [
            Route("/v1/completions", partial(self._complete, CompletionBody), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
            Route("/v1/embeddings", partial(self._complete, EmbeddingBody), methods=["POST"]),
            *(Route(path, partial(self._complete, RerankBody), methods=["POST"]) for path in _RERANK_PATHS),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/version", self._version),
            Route("/health", self._health),
            Route("/cluster_info", self._cluster_info),
            *ObservingRoutes(connections, self.observer, self.request_slots, input_processor.model_name).routes,
        ]
        if access.join_codec:
            routes.append(Route("/join", partial(self._join, access.join_codec, access), methods=["POST"]))
        self.app: ASGIApp = Starlette(
            routes=routes,
            exception_handlers={RequestError: self._refuse, HTTPException: error_response, 500: error_response},
        )
        if access.api_key:
            self.app = RequireApiKey(self.app, access.api_key, {"/health", "/join", *PAGE_PATHS}, refuse=self._refuse)
        if origins := access.cors_origins:
            self.app = CORSMiddleware(self.app, origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED_HEADERS)

    @property
    def is_ready(self) -> bool:
        return self.is_open and bool(self._connections.lifecycle.open_workers)

    def _require_ready(self) -> None:
        if not self.is_ready:
            raise RequestError("the cluster is starting, stopping or has no live worker", status=503)

    async def _refuse(self, http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError) and http.scope["path"] != "/health":
            self.observer.refusals[error.status] += 1
        return await error_response(http, error)

    async def _health(self, _: HttpRequest) -> Response:
        self._require_ready()
        return JSONResponse({"status": "ok"})

    async def _models(self, http: HttpRequest) -> Response:
        name = self._input_processor.model_name
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        if asked := http.path_params.get("name"):
            self._input_processor.check_model(asked)
            return JSONResponse(card)
        return JSONResponse({"object": "list", "data": [card]})

    async def _cluster_info(self, _: HttpRequest) -> Response:
        await self._connections.refresh_loads()
        return JSONResponse(
            {"is_ready": self.is_ready, **cluster_info(self._connections, self.observer, self.request_slots)}
        )

    async def _join(self, codec: Codec, access: Access, http: HttpRequest) -> Response:
        """The cluster secret stands in for the API key here."""
        try:
            _, question = codec.decode(await self._bodies.read(http, _SMALL_BODY_BYTES))
        except BadFrame:
            self._connections.bad_frames += 1
            return Response(REFUSAL, 403)
        if isinstance(question, m.Describe) and access.describe_model:
            return Response(codec.encode(await asyncio.to_thread(access.describe_model)))
        peer = self._connections.lifecycle.open_workers[0].peer if self.is_ready else None
        located = (
            m.Located(peer.port, peer.is_encrypted, self._input_processor.model_name) if peer else m.Located(0, False)
        )
        return Response(codec.encode(located))

    async def _version(self, _: HttpRequest) -> Response:
        return JSONResponse({"version": __version__})

    async def _tokenize(self, http: HttpRequest) -> Response:
        raw = await self._bodies.read(http)
        self._require_ready()
        limits = self._limits()[0]
        longest = limits.max_seq_len if self._input_processor.model.kind == "decoder" else limits.longest_input
        return UntilHangUp(partial(self._answer_with, partial(tokenize, longest), raw))

    async def _detokenize(self, http: HttpRequest) -> Response:
        return UntilHangUp(partial(self._answer_with, detokenize, await self._bodies.read(http)))

    async def _answer_with(
        self, write: Preparation[bytes], raw: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with RequestSlot(self.request_slots):
            answer = await self._prepare(write, raw)
        await Response(answer, media_type="application/json")(scope, receive, send)

    async def _prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        if len(raw) > _LARGE_BODY_BYTES:
            return await self._large_bodies.prepare(preparation, raw)
        is_slow = len(raw) > _SMALL_BODY_BYTES or raw.count(b",") > _SMALL_BODY_VALUES
        return await run(partial(preparation, self._input_processor, raw), is_slow)

    async def _complete(self, kind: type[WorkBody], http: HttpRequest) -> Response:
        return UntilHangUp(partial(self._answer, kind, await self._bodies.read(http)))

    async def _answer(self, kind: type[WorkBody], raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._input_processor.require(kind.product)
        self._require_ready()
        lifecycle, began = self._connections.lifecycle, time.monotonic()
        check_length(lifecycle, self._settings, 1, began)  # a refusal should not cost even the parsing
        limits, numerics_id = self._limits()
        log = self.observer.request_log
        with RequestSlot(self.request_slots) as place:
            prepared = await self._prepare(partial(prepare_work, kind, limits, log is not None), raw)
            body, output_processors = prepared.body, prepared.output_processors
            origin = self.observer.origin(scope, began, output_processors[0].request.label)
            headers = name_request(scope, origin.request_id)
            place.grow_to(len(output_processors))
            deadline = Deadline(began, min(self._settings.request_timeout, body.request_timeout or float("inf")))
            place.evict_after(deadline.seconds_left + _GRACE_SECONDS)
            await self._settle_grammar(output_processors, deadline)
            check_length(lifecycle, self._settings, len(output_processors), time.monotonic())
            check_wait(lifecycle, self._settings, output_processors[0].request, time.monotonic())
            formatter = _formatter(body, output_processors, self._input_processor.model_name, numerics_id)
            if log and prepared.logged:
                log.add(scope["path"], prepared.logged, output_processors[0].request, numerics_id)
            async with aclosing(
                generate(lifecycle, output_processors, self._grammars.validate, deadline, origin)
            ) as arrivals:
                if isinstance(formatter, Formatter) and formatter.streams:
                    await stream(arrivals, formatter, place.watching(send), headers)
                else:
                    pieces = [piece async for arrived in arrivals for piece in arrived]
                    answer = await run(partial(formatter.whole, pieces), formatter.is_slow_to_write(pieces))
                    await Response(answer, headers=headers, media_type="application/json")(scope, receive, send)

    async def _settle_grammar(self, output_processors: list[OutputProcessor], deadline: Deadline) -> None:
        if grammar := output_processors[0].request.grammar:
            grammar = await deadline.within(self._grammars.settle(grammar))
            for output_processor in output_processors:
                output_processor.request = replace(output_processor.request, grammar=grammar)

    def _most_open_prompts(self) -> int:
        batch_slots = sum(worker.limits.max_batch_size for worker in self._connections.lifecycle.workers.values())
        return self._settings.max_queued_requests + max(batch_slots, _OPEN_PROMPTS_BEYOND_QUEUE)

    def _limits(self) -> tuple[WorkerLimits, str]:
        """Those of the roomiest generation worker, which a stand-in's do not replace; and the workers' numerics id."""
        workers = self._connections.lifecycle.open_workers
        finishers = [worker.limits for worker in workers if Role.GENERATION in worker.roles]
        known = finishers or [self._connections.generation_limits or workers[0].limits]
        best = max(known, key=lambda limits: (limits.max_seq_len, limits.pool_blocks))
        # Where the workers differ, none of their ids is a promise about the answer.
        ids = sorted({worker.limits.numerics_id for worker in self._connections.lifecycle.workers.values()})
        return WorkerLimits(best.max_seq_len, best.pool_blocks, best.tokens_per_block, best.max_num_tokens), "+".join(
            ids
        )
