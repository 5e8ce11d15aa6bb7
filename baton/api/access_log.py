"""Gives each HTTP request an id, and a line in the log once it is over."""

import contextlib
import time
import uuid
from dataclasses import dataclass
from urllib.parse import quote

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.frontend.parameters import MAX_NAME_CHARS
from baton.observe.calls import CLIENT_CLOSED, HttpCall

_TRACE_HEADERS = b"traceparent", b"tracestate"
_ID_HEADER = b"x-request-id"
_PRINTABLE = "".join(map(chr, range(32, 127)))


def call_of(scope: Scope) -> HttpCall:
    if "baton.call" not in scope:
        headers = dict(scope["headers"])
        given = headers.get(_ID_HEADER, b"").decode(errors="replace").strip()[:MAX_NAME_CHARS] or None
        tracing = {name.decode(): headers[name].decode("latin-1") for name in _TRACE_HEADERS if name in headers}
        ids = uuid.uuid4().hex, tracing, given
        scope["baton.call"] = HttpCall(time.monotonic(), *ids, method=scope["method"], path=scope["path"][:200])
    return scope["baton.call"]


def id_for_header(call: HttpCall) -> str:
    """The client's header goes back as it came, unless the body gave an id. That is percent-encoded."""
    if call.client_request_id and not call.has_id_from_body:
        return quote(call.client_request_id, _PRINTABLE)
    return quote(call.request_id)


class _Labelled(msgspec.Struct):
    request_id: str | None = None


def take_id_from_body(call: HttpCall, raw: bytes) -> None:
    """Reads `request_id` alone, so that a body which is refused is logged under it too."""
    if b'"request_id"' in raw:
        with contextlib.suppress(ValueError, RecursionError):  # the body's own parser says what is wrong
            call.rename((msgspec.json.decode(raw, type=_Labelled).request_id or call.request_id)[:MAX_NAME_CHARS])


@dataclass(eq=False)
class AccessLog:
    """The outermost app of a port, so that no refusal escapes it."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        call, status = call_of(scope), CLIENT_CLOSED

        async def watched(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], list(message.get("headers", ()))
                if _ID_HEADER not in dict(headers):
                    message = {**message, "headers": [*headers, (_ID_HEADER, id_for_header(call).encode())]}
            elif not (message.get("more_body") or call.cause):
                call.status = status
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            if call.status == CLIENT_CLOSED:
                call.cause = call.cause or "the connection was closed before the answer's end"
            call.end()
