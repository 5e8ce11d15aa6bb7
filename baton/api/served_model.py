"""One of several models behind a port, as the front sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.app import HttpServer, model_card
from baton.api.bodies import Json
from baton.errors import RequestError
from baton.logs import log_context
from baton.models.config import Product

State = Literal["starting", "ready", "unavailable", "stopping", "failed"]
_LAST_WORDS_SECONDS = 2.0  # for the open requests of a failed model to send their own errors


@dataclass(eq=False)
class ServedModel:
    """The launcher sets `http`, `app` and `worker_problem` once the model has a router."""

    names: tuple[str, ...]
    product: Product | None  # None if its files cannot be read
    http: HttpServer | None = None
    app: ASGIApp | None = None  # `http.app`, with the operator's routes
    worker_problem: Callable[[], str | None] = lambda: None  # why no worker is connected, if none is
    has_opened: bool = False
    failure: str | None = None
    _open_requests: set[asyncio.Timeout] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._first_cards = {name: model_card(name) for name in self.names}

    @property
    def name(self) -> str:
        return self.names[0]

    def cards(self) -> dict[str, Json]:
        return self.http.model_cards() if self.http else self._first_cards

    def health(self) -> tuple[State, str | None]:
        """Returns the model's state, and the cause of a bad one."""
        if self.failure:
            return "failed", self.failure
        if not (self.http and self.has_opened):
            return "starting", None
        if not self.http.is_open:
            return "stopping", None
        if not self.http.is_ready:
            return "unavailable", self.worker_problem()
        return ("unavailable", problem) if (problem := self.http.serving.weights_problem) else ("ready", None)

    def refusal(self) -> RequestError:
        """Returns the 503 for a request that the model cannot take, and counts it."""
        state, cause = self.health()
        if self.http:
            self.http.observer.refusals[503] += 1
        how = "has failed" if state == "failed" else f"is {state}"
        message = f"the model {self.name!r} {how}" + (f": {cause}" if cause else "")
        return RequestError(message, status=503, code="model_unavailable")

    def fail(self, cause: str) -> None:
        """Refuses all requests from now on, and ends any that wait for the model's stopped tasks."""
        self.failure = cause
        for timeout in self._open_requests:
            timeout.reschedule(asyncio.get_running_loop().time() + _LAST_WORDS_SECONDS)

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.failure or not self.app:
            raise self.refusal()
        try:
            async with asyncio.timeout(None) as timeout:
                self._open_requests.add(timeout)
                with log_context(model=self.name):
                    await self.app(dict(scope), receive, send)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise self.refusal() from None
        finally:
            self._open_requests.discard(timeout)
