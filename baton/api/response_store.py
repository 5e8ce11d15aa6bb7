"""Keeps finished answers of the Responses API, for a while, so that clients can fetch and continue them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_TEXT_BYTES, _RESPONSE_BYTES, _REFERENCE_BYTES = 200, 500, 8  # of Python's objects


class StoredResponse(NamedTuple):
    """A response, in parts that other responses may share. Each part is JSON."""

    own: bytes  # an object of the fields that the model decided
    echo: bytes  # an object of the fields that repeat the request
    inputs: list[bytes]  # the items of the whole conversation before it
    outputs: list[bytes]

    @property
    def texts(self) -> list[bytes]:
        return [self.own, self.echo, *self.inputs, *self.outputs]


class ResponseStore(Protocol):
    async def put(self, response_id: str, response: StoredResponse) -> None: ...

    async def get(self, response_id: str) -> StoredResponse | None: ...

    async def delete(self, response_id: str) -> bool:
        """Returns whether the response was there."""


@dataclass(slots=True)
class _SharedText:
    text: bytes
    users: int = 0


class MemoryResponseStore:
    """Drops the oldest responses first. Equal items are held once, so a conversation grows only by what is new."""

    def __init__(self, max_bytes: int, max_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.held_bytes = 0
        self._max_bytes, self._max_seconds, self._clock = max_bytes, max_seconds, clock
        self._responses: OrderedDict[str, tuple[float, StoredResponse]] = OrderedDict()  # each with its expiry
        self._texts: dict[bytes, _SharedText] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def put(self, response_id: str, response: StoredResponse) -> None:
        alone = _RESPONSE_BYTES + sum(len(text) + _TEXT_BYTES + _REFERENCE_BYTES for text in response.texts)
        if alone > self._max_bytes:  # or it would only empty the store
            return
        own, echo, *items = map(self._hold, response.texts)
        shared = StoredResponse(own, echo, items[: len(response.inputs)], items[len(response.inputs) :])
        self._responses[response_id] = self._clock() + self._max_seconds, shared
        self.held_bytes += _RESPONSE_BYTES
        self._trim()

    async def get(self, response_id: str) -> StoredResponse | None:
        self._trim()
        return self._responses[response_id][1] if response_id in self._responses else None

    async def delete(self, response_id: str) -> bool:
        if is_there := await self.get(response_id) is not None:
            self._drop(response_id)
        return is_there

    def _trim(self) -> None:
        """Drops what is too much or too old, and comes back for the next to expire, so that an idle store empties."""
        if self._timer:
            self._timer.cancel()
        while self._responses:
            oldest, (expiry, _) = next(iter(self._responses.items()))
            if self.held_bytes <= self._max_bytes and (seconds := expiry - self._clock()) > 0:
                self._timer = asyncio.get_running_loop().call_later(seconds, self._trim)
                return
            self._drop(oldest)

    def _hold(self, text: bytes) -> bytes:
        if not (shared := self._texts.get(text)):
            shared = self._texts[text] = _SharedText(text)
            self.held_bytes += len(text) + _TEXT_BYTES
        shared.users += 1
        self.held_bytes += _REFERENCE_BYTES
        return shared.text

    def _drop(self, response_id: str) -> None:
        texts = self._responses.pop(response_id)[1].texts
        self.held_bytes -= _RESPONSE_BYTES + _REFERENCE_BYTES * len(texts)
        for text in texts:
            shared = self._texts[text]
            shared.users -= 1
            if not shared.users:
                del self._texts[text]
                self.held_bytes -= len(text) + _TEXT_BYTES
