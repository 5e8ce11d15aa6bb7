"""The HTTP client of `baton eval` and `baton bench`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from baton.errors import SetupError, first_line
from baton.host import allow_many_sockets

Json = dict[str, Any]
OVERLOADED = 429
MAX_ANSWER_BYTES = 256 << 20
_MODEL_LIST_SECONDS = 30
_SHORTEST_WAIT_SECONDS, _USUAL_WAIT_SECONDS = 0.1, 1.0


class RequestFailed(Exception):
    """A request that got no usable answer. Failures are counted by `kind`: an HTTP status, or a word or two."""

    def __init__(self, kind: str, detail: str, retry_after: str = "") -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind
        self.retry_after = retry_after


@dataclass
class Client:
    session: aiohttp.ClientSession
    root: str  # without /v1
    timeout_seconds: float
    model: str = ""
    is_baton: bool = False
    pid: int | None = None  # of its router, where this process started it

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request once. Any failure, even while the response is being read, raises RequestFailed."""
        try:
            async with (
                asyncio.timeout(self.timeout_seconds),
                self.session.request(
                    "GET" if body is None else "POST", self.root + path, data=body, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    detail = error_message(await _read(response))
                    raise RequestFailed(f"HTTP {response.status}", detail, response.headers.get("Retry-After", ""))
                yield response
        except TimeoutError:
            raise RequestFailed("timeout", f"not finished after {self.timeout_seconds:g} s (--timeout)") from None
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed("connection", first_line(error)) from None
        except msgspec.DecodeError as error:
            raise RequestFailed("bad answer", first_line(error)) from None

    async def ask(self, path: str, body: Json | None = None) -> Json:
        """Sends a request and returns its JSON answer. A 429 is retried until the timeout."""
        deadline = time.monotonic() + self.timeout_seconds
        data = None if body is None else msgspec.json.encode({"model": self.model, **body})
        while True:
            try:
                async with self.open(path, data) as response:
                    return msgspec.json.decode(await _read(response), type=Json)
            except RequestFailed as failure:
                asked = float(failure.retry_after) if failure.retry_after.isdecimal() else _USUAL_WAIT_SECONDS
                if failure.kind != f"HTTP {OVERLOADED}" or time.monotonic() + asked > deadline:
                    raise
            await asyncio.sleep(max(asked, _SHORTEST_WAIT_SECONDS))


@contextlib.asynccontextmanager
async def connect(url: str, api_key: str | None, model: str | None, timeout_seconds: float) -> AsyncIterator[Client]:
    """A client of the server at `url`. Without `model`, it asks for the first that the server lists."""
    allow_many_sockets()
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # A connection for each request: a kept one may be closed under us, and holds a thread in some servers.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        root = url.rstrip("/").removesuffix("/v1")
        cards = await _model_cards(Client(session, root, _MODEL_LIST_SECONDS), is_optional=bool(model))
        is_baton = any(card.owned_by == "baton" for card in cards)
        if model and is_baton and model not in [card.id for card in cards]:
            raise SetupError(f"{url} serves {', '.join(repr(card.id) for card in cards)}, not {model!r}")
        yield Client(session, root, timeout_seconds, model or cards[0].id, is_baton)


def error_message(answer: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError):
        return str(msgspec.json.decode(answer)["error"]["message"])[:300]
    return answer[:300].decode(errors="replace")


class _ModelCard(msgspec.Struct):
    id: str
    owned_by: str | None = None


async def _model_cards(client: Client, is_optional: bool) -> list[_ModelCard]:
    try:
        cards = msgspec.convert((await client.ask("/v1/models")).get("data"), list[_ModelCard])
    except RequestFailed as failure:
        if failure.kind != "HTTP 404":
            hint = "; give --api_key, or set OPENAI_API_KEY" if failure.kind in ("HTTP 401", "HTTP 403") else ""
            raise SetupError(f"cannot use {client.root} ({failure}){hint}") from None
        cards = []
    except msgspec.ValidationError:
        cards = []
    if not cards and not is_optional:
        raise SetupError(f"{client.root}/v1/models lists no model; check the URL, or give --model")
    return cards


async def _read(response: aiohttp.ClientResponse) -> bytes:
    answer = bytearray()
    async for part in response.content.iter_any():
        answer += part
        if len(answer) > MAX_ANSWER_BYTES:
            raise RequestFailed("bad answer", f"larger than the limit of {MAX_ANSWER_BYTES >> 20} MiB")
    return bytes(answer)
