"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from baton import __version__
from baton.errors import RequestError
from baton.frontend.intake import Intake, Limits
from baton.frontend.transcript import Transcript
from baton.protocol.request import GrammarSpec
from baton.router.bodies import MAX_BODY_BYTES, Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody, parse_body
from baton.router.fleet import Fleet
from baton.router.generation import Arrived, generate
from baton.router.placement import Role
from baton.router.responses import Formatter, as_event, error_json

MAX_OPEN_REQUESTS = 4096
_SMALL_BODY_BYTES = 4096
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


Result = TypeVar("Result")


class Grammars(Protocol):
    async def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """Picks its back end, or raises a RequestError that says what cannot be enforced."""

    async def find_violation(self, schema: str, answer: str) -> str | None: ...


class Router:
    """The OpenAI server over a fleet. The launcher sets `is_open` once all its workers have joined."""

    def __init__(self, fleet: Fleet, intake: Intake, grammars: Grammars, cors_origins: Sequence[str]) -> None:
        self.is_open = False
        self._fleet = fleet
        self._intake = intake
        self._grammars = grammars
        self._started = int(time.time())
        self._open_requests = 0
        self.app: ASGIApp = Starlette(
            routes=[
                Route("/v1/completions", partial(self._complete, CompletionBody), methods=["POST"]),
                Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/tokenize", self._tokenize, methods=["POST"]),
                Route("/detokenize", self._detokenize, methods=["POST"]),
                Route("/version", self._version),
                Route("/health", self._health),
                Route("/cluster_info", self._cluster_info),
            ],
            exception_handlers={RequestError: _error_response, HTTPException: _error_response, 500: _error_response},
        )
        if cors_origins:
            self.app = CORSMiddleware(self.app, cors_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])

    @property
    def is_ready(self) -> bool:
        return self.is_open and bool(self._fleet.live)

    def _require_ready(self) -> None:
        if not self.is_ready:
            raise RequestError("the cluster is starting, stopping or has no live worker", status=503)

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
        links = sorted(self._fleet.live.values(), key=lambda link: link.name)
        workers = {
            f"{role}_servers": [
                {
                    "name": link.name,
                    "host": link.host,
                    "port": link.port,
                    "pid": link.welcome.pid,
                    "transport": link.welcome.transport,
                    "numerics_id": link.welcome.numerics_id,
                    **msgspec.structs.asdict(link.load),
                }
                for link in links
                if role in link.roles
            ]
            for role in Role
        }
        return JSONResponse({"is_ready": self.is_ready, "current_workers": workers})

    async def _version(self, _: HttpRequest) -> Response:
        return JSONResponse({"version": __version__})

    async def _tokenize(self, http: HttpRequest) -> Response:
        raw = await _read_body(http)
        self._require_ready()
        longest = self._limits()[0].max_seq_len

        def answer() -> Response:
            tokens = parse_body(TokenizeBody, raw).tokens(self._intake)
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": longest})

        return await _run(answer, len(raw) > _SMALL_BODY_BYTES)

    async def _detokenize(self, http: HttpRequest) -> Response:
        raw = await _read_body(http)
        text = await _run(lambda: parse_body(DetokenizeBody, raw).text(self._intake), len(raw) > _SMALL_BODY_BYTES)
        return JSONResponse({"prompt": text})

    async def _complete(self, kind: type[Body], http: HttpRequest) -> Response:
        return _UntilHangUp(partial(self._answer, kind, await _read_body(http)))

    async def _answer(self, kind: type[Body], raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._require_ready()
        limits, numerics_id = self._limits()

        def read() -> tuple[Body, list[Transcript]]:
            body = parse_body(kind, raw)
            return body, body.begin(self._intake, limits)

        with ExitStack() as places:
            places.enter_context(self._places(1))
            body, transcripts = await _run(read, len(raw) > _SMALL_BODY_BYTES)
            places.enter_context(self._places(len(transcripts) - 1))
            if grammar := transcripts[0].request.grammar:
                grammar = await self._grammars.settle(grammar)
                for transcript in transcripts:
                    transcript.request = replace(transcript.request, grammar=grammar)
            formatter = Formatter(body, transcripts, self._intake.model_name, numerics_id)
            async with aclosing(
                generate(self._fleet.lifecycle, transcripts, self._grammars.find_violation)
            ) as arrivals:
                if body.stream:
                    await _stream(arrivals, formatter, send)
                else:
                    pieces = [piece async for arrived in arrivals for piece in arrived]
                    answer = await _run(partial(formatter.whole, pieces), formatter.is_slow_to_write(pieces))
                    await Response(answer, media_type="application/json")(scope, receive, send)

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._open_requests + count > MAX_OPEN_REQUESTS:
            raise RequestError(f"the router is at its limit of {MAX_OPEN_REQUESTS} open prompts", status=429)
        self._open_requests += count
        try:
            yield
        finally:
            self._open_requests -= count

    def _limits(self) -> tuple[Limits, str]:
        """Those of the roomiest worker that can finish a request, and its numerics id."""
        links = list(self._fleet.live.values())
        finishers = [link for link in links if Role.GENERATION in link.roles] or links
        best = max((link.welcome for link in finishers), key=lambda welcome: (welcome.max_seq_len, welcome.pool_blocks))
        return Limits(best.max_seq_len, best.pool_blocks, best.tokens_per_block, best.max_num_tokens), best.numerics_id


async def _run(work: Callable[[], Result], is_slow: bool) -> Result:
    """Slow work goes to a thread, so that no stream waits for it."""
    return await asyncio.to_thread(work) if is_slow else work()


class _UntilHangUp(Response):
    """Runs an answer, and cancels it as soon as its client is gone, streamed or not."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the body read, the only message left to receive is the disconnect.
        answering, hang_up = asyncio.ensure_future(self._answer(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answering.cancel()
        if answering.done():
            answering.result()


async def _read_body(http: HttpRequest) -> bytes:
    body, size = bytearray(), 0
    try:
        # A client that is still sending would see a reset, not the error, so an excess is read and dropped.
        async for part in http.stream():
            size += len(part)
            if size <= MAX_BODY_BYTES:
                body += part
            elif size > 8 * MAX_BODY_BYTES:
                break
    except ClientDisconnect:
        raise RequestError("the body was cut short") from None
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    return bytes(body)


async def _stream(arrivals: AsyncIterator[Arrived], formatter: Formatter, send: Send) -> None:
    pieces: Arrived | None = await anext(arrivals)  # until the first token, an error can still have its own status
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    ending = b"data: [DONE]\n\n"
    try:
        while pieces:
            events = await _run(partial(formatter.events, pieces), formatter.is_slow_to_write(pieces))
            await send({"type": "http.response.body", "body": events, "more_body": True})
            pieces = await anext(arrivals, None)
    except RequestError as error:
        ending = as_event(error_json(error)) + ending
    await send({"type": "http.response.body", "body": ending})


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {http.method} {http.scope['path'][:200]}", status=error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_json(error), error.status, headers)
