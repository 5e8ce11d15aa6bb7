"""Keeps every route but a listed few behind the API key, so that a new route is covered unless it asks not to be."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.exchange import error_response
from baton.errors import RequestError


class RequireApiKey:
    def __init__(
        self,
        app: ASGIApp,
        key: str,
        open_paths: Collection[str],
        name: str = "API key",
        refuse: Callable[[HttpRequest, Exception], Awaitable[Response]] = error_response,
    ) -> None:
        self._refuse = refuse
        self._name = name
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        problem = f"the {self._name} is missing or wrong; send it as `Authorization: Bearer KEY`"
        refusal = await self._refuse(HttpRequest(scope), RequestError(problem, None, 401, "invalid_api_key"))
        await refusal(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self._digest)
