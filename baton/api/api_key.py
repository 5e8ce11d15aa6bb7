"""Keeps every route but a listed few behind the API key, so that a new route is covered unless it asks not to be."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.exchange import error_response
from baton.errors import RequestError


@dataclass(eq=False, repr=False)
class RequireApiKey:
    app: ASGIApp
    key: str
    open_paths: Collection[str]
    key_name: str = "API key"
    refuse: Callable[[HttpRequest, Exception], Awaitable[Response]] = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.open_paths or self._has_key(scope):
            await self.app(scope, receive, send)
            return
        problem = f"the {self.key_name} is missing or wrong; send it as `Authorization: Bearer KEY`"
        refusal = await self.refuse(HttpRequest(scope), RequestError(problem, None, 401, "invalid_api_key"))
        await refusal(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digests = [hashlib.sha256(key).digest() for key in (given.strip(), self.key.encode())]  # to hide the length
        return scheme.lower() == b"bearer" and hmac.compare_digest(*digests)
