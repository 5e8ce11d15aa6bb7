"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.errors import RequestError
from baton.frontend.intake import Intake, Limits
from baton.frontend.transcript import Piece, Transcript
from baton.protocol.request import GrammarSpec, Request
from baton.router.bodies import MAX_BODY_BYTES, Body, ChatBody, CompletionBody, parse_body, request_for
from baton.router.fleet import Fleet
from baton.router.generation import generate
from baton.router.placement import Role
from baton.router.responses import Formatter, Json, error_json

MAX_OPEN_REQUESTS = 4096
_SMALL_BODY_BYTES = 4096  # a larger one is parsed and tokenized on a thread, so that no stream waits for it
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Router:
    """The OpenAI server over a fleet. The launcher sets `is_open` once all its workers have joined."""

    def __init__(self, fleet: Fleet, intake: Intake, check_grammar: Callable[[GrammarSpec], Awaitable[None]]) -> None:
        self.is_open = False
        self._fleet = fleet
        self._intake = intake
        self._check_grammar = check_grammar
        self._started = int(time.time())
        self._open_requests = 0
        self.app = Starlette(
            routes=[
                Route("/v1/completions", partial(self._complete, CompletionBody), methods=["POST"]),
                Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/cluster_info", self._cluster_info),
            ],
            exception_handlers={RequestError: _error_response, HTTPException: _error_response, 500: _error_response},
        )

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

    async def _complete(self, kind: type[Body], http: HttpRequest) -> Response:
        return _UntilHangUp(partial(self._answer, kind, await _read_body(http)))

    async def _answer(self, kind: type[Body], raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._require_ready()
        if self._open_requests >= MAX_OPEN_REQUESTS:
            raise RequestError(f"the router is at its limit of {MAX_OPEN_REQUESTS} open requests", status=429)
        self._open_requests += 1
        try:
            body, request, numerics_id = await self._take_in(kind, raw)
            transcript = Transcript(request, self._intake.tokenizer, body.stop)
            formatter = Formatter(body, transcript, self._intake.model_name, numerics_id)
            async with aclosing(generate(self._fleet.lifecycle, transcript)) as arrivals:
                if body.stream:
                    await _stream(arrivals, formatter, send)
                else:
                    pieces = [piece async for arrived in arrivals for piece in arrived]
                    await JSONResponse(formatter.whole(pieces))(scope, receive, send)
        finally:
            self._open_requests -= 1

    async def _take_in(self, kind: type[Body], raw: bytes) -> tuple[Body, Request, str]:
        links = self._fleet.live.values()
        finishers = [link.welcome for link in links if Role.GENERATION in link.roles] or [
            link.welcome for link in links
        ]
        roomiest = max(finishers, key=lambda welcome: (welcome.max_seq_len, welcome.pool_tokens))
        limits = Limits(roomiest.max_seq_len, roomiest.pool_tokens, roomiest.tokens_per_block)

        def read() -> tuple[Body, Request]:
            body = parse_body(kind, raw)
            return body, request_for(body, self._intake, limits)

        body, request = read() if len(raw) <= _SMALL_BODY_BYTES else await asyncio.to_thread(read)
        if request.grammar:
            await self._check_grammar(request.grammar)
        return body, request, finishers[0].numerics_id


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
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
    except ClientDisconnect:
        raise RequestError("the body was cut short") from None
    return bytes(body)


async def _stream(arrivals: AsyncIterator[list[Piece]], formatter: Formatter, send: Send) -> None:
    pieces: list[Piece] | None = await anext(arrivals)  # until the first token, an error can still have its own status
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    ending = b"data: [DONE]\n\n"
    try:
        while pieces:
            events = b"".join(_event(chunk) for piece in pieces for chunk in formatter.chunks(piece))
            await send({"type": "http.response.body", "body": events, "more_body": True})
            pieces = await anext(arrivals, None)
    except RequestError as error:
        ending = _event(error_json(error)) + ending
    await send({"type": "http.response.body", "body": ending})


def _event(data: Json) -> bytes:
    # ASCII only: some clients take U+2028 and the like for the end of a line.
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {http.method} {http.scope['path'][:200]}", status=error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_json(error), error.status, headers)
