"""The HTTP side of one request: checking its key, reading its body, writing its answer, and noticing a hang-up."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.access_log import call_of, id_for_header
from baton.api.adapter import Adapter, ModelAdapter
from baton.api.adapters import load_adapters
from baton.api.bodies import MAX_BODY_BYTES
from baton.api.response_store import ResponseStore
from baton.errors import Overloaded, RequestError
from baton.observe.calls import CLIENT_CLOSED, HttpCall
from baton.router.generation import Arrived
from baton.router.lifecycle import OUT_OF_RETRIES

MAX_BYTES_BEING_READ = 1 << 30
MAX_BODY_SECONDS = 300.0
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class UntilHangUp(Response):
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
        if has_hung_up := not answering.done():
            await asyncio.wait([answering])  # so that its prompts have ended before it is logged
        if not answering.cancelled():
            answering.result()
        elif (call := call_of(scope)).status == CLIENT_CLOSED:
            call.cause = "its client hung up" if has_hung_up else "its client had stopped reading"


class BodyReader:
    """Reads bodies, with a limit on each one and on all that are being read together."""

    def __init__(self) -> None:
        self._held_bytes = 0

    async def read(self, http: HttpRequest, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        body, size, is_crowded = bytearray(), 0, False
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                # A client that is still sending would see a reset, not the error, so an excess is read and dropped.
                async for part in http.stream():
                    size += len(part)
                    is_crowded |= self._held_bytes + len(part) > MAX_BYTES_BEING_READ
                    if size <= max_bytes and not is_crowded:
                        body += part
                        self._held_bytes += len(part)
                    elif size > 8 * max_bytes:
                        break
        except ClientDisconnect:
            raise RequestError("the body was cut short") from None
        except TimeoutError:
            raise RequestError(f"the body did not arrive in {MAX_BODY_SECONDS:g} s", status=408) from None
        finally:
            self._held_bytes -= len(body)
        if size > max_bytes:
            raise RequestError(f"the body is larger than the limit of {max_bytes / 2**20:g} MiB", status=413)
        if is_crowded:
            raise Overloaded(f"the router is reading its limit of {MAX_BYTES_BEING_READ >> 20} MiB of bodies")
        return bytes(body)


async def _write(writer: Callable[[Arrived], bytes], arrived: Arrived, adapter: ModelAdapter) -> bytes:
    return await asyncio.to_thread(writer, arrived) if adapter.is_slow_to_write(arrived) else writer(arrived)


def _id_headers(adapter: Adapter | type[Adapter], call: HttpCall) -> dict[str, str]:
    return dict.fromkeys(adapter.id_headers, id_for_header(call))


async def whole_response(
    arrivals: AsyncIterator[Arrived], adapter: ModelAdapter, store: ResponseStore, call: HttpCall
) -> Response:
    answer = await _write(adapter.write_whole, [event async for events in arrivals for event in events], adapter)
    await adapter.save(store)
    return Response(answer, headers=_id_headers(adapter, call), media_type="application/json")


async def stream(
    arrivals: AsyncIterator[Arrived], adapter: ModelAdapter, store: ResponseStore, call: HttpCall, send: Send
) -> None:
    arrived: Arrived | None = await anext(arrivals)  # until the first token, an error can still have its own status
    ids = _id_headers(adapter, call)
    headers = [*_STREAM_HEADERS, *((name.encode(), value.encode()) for name, value in ids.items())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        while arrived:
            events = await _write(adapter.write_events, arrived, adapter)
            await send({"type": "http.response.body", "body": events, "more_body": True})
            arrived = await anext(arrivals, None)
        ending = adapter.write_end(None)
    except RequestError as error:
        call.fail(error)
        ending = adapter.write_end(error)
    await adapter.save(store)
    await send({"type": "http.response.body", "body": ending})


async def error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {http.method} {http.scope['path'][:200]}", status=error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    adapter = load_adapters().get(http.scope["path"], Adapter)
    (call := call_of(http.scope)).fail(error)
    headers = _id_headers(adapter, call)
    if error.status in (429, 503):
        headers["Retry-After"] = str(min(60, max(1, math.ceil(getattr(error, "retry_seconds", 1)))))
    elif error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.status in (OUT_OF_RETRIES, 504):  # OpenAI's clients would send it again by themselves
        headers["X-Should-Retry"] = "false"
    return JSONResponse(adapter.error_json(error), error.status, headers)


@dataclass(eq=False, repr=False)
class RequireApiKey:
    """Keeps every path but `open_paths` behind a key, so that a new route is covered unless it asks not to be."""

    app: ASGIApp
    key: str
    open_paths: Collection[str]
    key_name: str = "API key"
    refuse: Callable[[HttpRequest, Exception], Awaitable[Response]] = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.open_paths or has_key(scope, self.key):
            await self.app(scope, receive, send)
            return
        problem = f"the {self.key_name} is missing or wrong; send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
        refusal = await self.refuse(HttpRequest(scope), RequestError(problem, None, 401, "invalid_api_key"))
        await refusal(scope, receive, send)


def has_key(scope: Scope, key: str) -> bool:
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    given = [bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    if scheme.lower() == b"basic":  # a client that takes only a URL, as TRL's does, can have the key as its password
        with contextlib.suppress(ValueError):
            given.append(base64.b64decode(bearer).partition(b":")[2])
    # Digests hide the key's length.
    own, *digests = (hashlib.sha256(each.strip()).digest() for each in (key.encode(), *given))
    return any(hmac.compare_digest(own, digest) for digest in digests)
