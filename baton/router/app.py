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
from baton.errors import RequestError
from baton.frontend.intake import Intake, Limits
from baton.frontend.transcript import Transcript
from baton.protocol import messages as m
from baton.protocol.codec import REFUSAL, BadFrame, Codec
from baton.protocol.request import GrammarSpec
from baton.router.admission import check_length, check_wait
from baton.router.api_key import RequireApiKey
from baton.router.bodies import Body, ChatBody, CompletionBody, WorkBody
from baton.router.encodings import EmbeddingBody, EncoderBody, EncoderFormatter, RerankBody
from baton.router.exchange import BodyReader, UntilHangUp, error_response, name_request, run, stream
from baton.router.fleet import Fleet
from baton.router.generation import Deadline, generate
from baton.router.observe.cluster_info import cluster_info
from baton.router.observe.observer import Observer
from baton.router.observe.routes import PAGE_PATHS, ObservingRoutes
from baton.router.places import Place, Places
from baton.router.preparation import LargeBodies, Preparation, Result, detokenize, prepare_work, tokenize
from baton.router.responses import Formatter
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
    body: WorkBody, transcripts: list[Transcript], model_name: str, numerics_id: str
) -> Formatter | EncoderFormatter:
    if isinstance(body, EncoderBody):
        return EncoderFormatter(body, transcripts, model_name, numerics_id)
    assert isinstance(body, Body)
    return Formatter(body, transcripts, model_name, numerics_id)


class Router:
    """The OpenAI server over a fleet. The launcher sets `is_open` once all its workers have joined."""

    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        intake: Intake,
        grammars: Grammars,
        large_bodies: LargeBodies,
        access: Access,
    ) -> None:
        self.is_open = False
        self.places = Places(self._most_open_prompts)
        self._settings = settings
        self._fleet = fleet
        self._intake = intake
        self._grammars = grammars
        self._large_bodies = large_bodies
        self._bodies = BodyReader()
        self._started = int(time.time())
        self.observer = fleet.lifecycle.watcher = Observer(settings.observing, intake.model_name)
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
            *ObservingRoutes(fleet, self.observer, self.places, intake.model_name).routes,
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
        return self.is_open and bool(self._fleet.lifecycle.open_workers)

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
        name = self._intake.model_name
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        if asked := http.path_params.get("name"):
            self._intake.check_model(asked)
            return JSONResponse(card)
        return JSONResponse({"object": "list", "data": [card]})

    async def _cluster_info(self, _: HttpRequest) -> Response:
        await self._fleet.refresh_loads()
        return JSONResponse({"is_ready": self.is_ready, **cluster_info(self._fleet, self.observer, self.places)})

    async def _join(self, codec: Codec, access: Access, http: HttpRequest) -> Response:
        """The cluster secret stands in for the API key here."""
        try:
            _, question = codec.decode(await self._bodies.read(http, _SMALL_BODY_BYTES))
        except BadFrame:
            self._fleet.bad_frames += 1
            return Response(REFUSAL, 403)
        if isinstance(question, m.Describe) and access.describe_model:
            return Response(codec.encode(await asyncio.to_thread(access.describe_model)))
        peer = self._fleet.lifecycle.open_workers[0].peer if self.is_ready else None
        located = m.Located(peer.port, peer.is_encrypted, self._intake.model_name) if peer else m.Located(0, False)
        return Response(codec.encode(located))

    async def _version(self, _: HttpRequest) -> Response:
        return JSONResponse({"version": __version__})

    async def _tokenize(self, http: HttpRequest) -> Response:
        raw = await self._bodies.read(http)
        self._require_ready()
        limits = self._limits()[0]
        longest = limits.max_seq_len if self._intake.model.kind == "decoder" else limits.longest_input
        return UntilHangUp(partial(self._answer_with, partial(tokenize, longest), raw))

    async def _detokenize(self, http: HttpRequest) -> Response:
        return UntilHangUp(partial(self._answer_with, detokenize, await self._bodies.read(http)))

    async def _answer_with(
        self, write: Preparation[bytes], raw: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with Place(self.places):
            answer = await self._prepare(write, raw)
        await Response(answer, media_type="application/json")(scope, receive, send)

    async def _prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        if len(raw) > _LARGE_BODY_BYTES:
            return await self._large_bodies.prepare(preparation, raw)
        is_slow = len(raw) > _SMALL_BODY_BYTES or raw.count(b",") > _SMALL_BODY_VALUES
        return await run(partial(preparation, self._intake, raw), is_slow)

    async def _complete(self, kind: type[WorkBody], http: HttpRequest) -> Response:
        return UntilHangUp(partial(self._answer, kind, await self._bodies.read(http)))

    async def _answer(self, kind: type[WorkBody], raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._intake.require(kind.product)
        self._require_ready()
        lifecycle, began = self._fleet.lifecycle, time.monotonic()
        check_length(lifecycle, self._settings, 1, began)  # a refusal should not cost even the parsing
        limits, numerics_id = self._limits()
        log = self.observer.request_log
        with Place(self.places) as place:
            prepared = await self._prepare(partial(prepare_work, kind, limits, log is not None), raw)
            body, transcripts = prepared.body, prepared.transcripts
            origin = self.observer.origin(scope, began, transcripts[0].request.label)
            headers = name_request(scope, origin.request_id)
            place.grow_to(len(transcripts))
            deadline = Deadline(began, min(self._settings.request_timeout, body.request_timeout or float("inf")))
            place.evict_after(deadline.seconds_left + _GRACE_SECONDS)
            await self._settle_grammar(transcripts, deadline)
            check_length(lifecycle, self._settings, len(transcripts), time.monotonic())
            check_wait(lifecycle, self._settings, transcripts[0].request, time.monotonic())
            formatter = _formatter(body, transcripts, self._intake.model_name, numerics_id)
            if log and prepared.logged:
                log.add(scope["path"], prepared.logged, transcripts[0].request, numerics_id)
            async with aclosing(
                generate(lifecycle, transcripts, self._grammars.validate, deadline, origin)
            ) as arrivals:
                if isinstance(formatter, Formatter) and formatter.streams:
                    await stream(arrivals, formatter, place.watching(send), headers)
                else:
                    pieces = [piece async for arrived in arrivals for piece in arrived]
                    answer = await run(partial(formatter.whole, pieces), formatter.is_slow_to_write(pieces))
                    await Response(answer, headers=headers, media_type="application/json")(scope, receive, send)

    async def _settle_grammar(self, transcripts: list[Transcript], deadline: Deadline) -> None:
        if grammar := transcripts[0].request.grammar:
            grammar = await deadline.within(self._grammars.settle(grammar))
            for transcript in transcripts:
                transcript.request = replace(transcript.request, grammar=grammar)

    def _most_open_prompts(self) -> int:
        seats = sum(worker.limits.max_batch_size for worker in self._fleet.lifecycle.workers.values())
        return self._settings.max_queued_requests + max(seats, _OPEN_PROMPTS_BEYOND_QUEUE)

    def _limits(self) -> tuple[Limits, str]:
        """Those of the roomiest generation worker, which a stand-in's do not replace; and the workers' numerics id."""
        workers = self._fleet.lifecycle.open_workers
        finishers = [worker.limits for worker in workers if Role.GENERATION in worker.roles]
        known = finishers or [self._fleet.generation_limits or workers[0].limits]
        best = max(known, key=lambda limits: (limits.max_seq_len, limits.pool_blocks))
        # Where the workers differ, none of their ids is a promise about the answer.
        ids = sorted({worker.limits.numerics_id for worker in self._fleet.lifecycle.workers.values()})
        return Limits(best.max_seq_len, best.pool_blocks, best.tokens_per_block, best.max_num_tokens), "+".join(ids)
