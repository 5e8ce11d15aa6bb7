"""The operator's routes, which join, drain and reassign workers, and empty their caches. They have their own key."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.bodies import parse_body
from baton.api.exchange import BodyReader, RequireApiKey, error_response
from baton.errors import RequestError
from baton.frontend.strict import StrictObject
from baton.router.scaling.members import Change
from baton.router.settings import ROLE_NAMES, Role

MAX_BODY_BYTES = 1 << 16
_IN_ANY_CASE = BeforeValidator(lambda name: name.strip().lower() if isinstance(name, str) else name)


class Workers(Protocol):
    def describe(self) -> dict[str, Any]: ...

    async def change(self, change: Change) -> None:
        """Makes the change, or raises a RequestError that says why it cannot be made."""

    async def join(self, url: str, change: Change) -> None: ...


class _RoleBody(StrictObject):
    role: Annotated[Literal["context", "generation", "both"], _IN_ANY_CASE]


class _AddBody(StrictObject):
    role: Annotated[Literal["context", "generation", "both", "encoder"], _IN_ANY_CASE]
    url: str | None = Field(None, max_length=1024)


class Admin:
    """Wraps the app and answers /admin and `more_routes` itself, so that the clients' key opens none of them."""

    def __init__(
        self,
        app: ASGIApp,
        workers: Workers,
        reset_caches: Callable[[], Awaitable[list[str]]],
        key: str | None,
        more_routes: Sequence[Route] = (),
    ) -> None:
        self._app, self._workers, self._reset_caches, self._bodies = app, workers, reset_caches, BodyReader()
        routes = [
            Route("/admin/workers", self._list_or_add, methods=["GET", "POST"]),
            Route("/admin/workers/{name}", self._change, methods=["DELETE"]),
            Route("/admin/workers/{name}/{kind}", self._change, methods=["POST"]),
            Route("/admin/cache/reset", self._reset, methods=["POST"]),
            *more_routes,
        ]
        self._paths = {route.path for route in more_routes}
        handlers = dict.fromkeys((RequestError, HTTPException, 500), error_response)
        own = Starlette(routes=routes, exception_handlers=handlers)
        self._own: ASGIApp = RequireApiKey(own, key, (), "admin key") if key else _refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_own = scope["type"] == "http" and (scope["path"].startswith("/admin/") or scope["path"] in self._paths)
        await (self._own if is_own else self._app)(scope, receive, send)

    async def _list_or_add(self, http: HttpRequest) -> Response:
        if http.method == "POST":
            body = parse_body(_AddBody, await self._bodies.read(http, MAX_BODY_BYTES))
            roles = ROLE_NAMES.get(body.role, frozenset([Role.ENCODER]))
            if body.url is not None:
                await self._workers.join(body.url, Change("join", roles=roles))
            elif Role.ENCODER in roles:
                raise RequestError("an encoder is added by the url of its `baton serve`", "url")
            else:
                await self._workers.change(Change("start", roles=roles))
        return JSONResponse(self._workers.describe())

    async def _reset(self, _: HttpRequest) -> Response:
        return JSONResponse({"workers": await self._reset_caches()})

    async def _change(self, http: HttpRequest) -> Response:
        name, kind = http.path_params["name"], http.path_params.get("kind")
        if kind == "role":
            body = parse_body(_RoleBody, await self._bodies.read(http, MAX_BODY_BYTES))
            await self._workers.change(Change(kind, name, ROLE_NAMES[body.role]))
        elif kind in (None, "drain", "resume"):
            await self._workers.change(Change(kind or "remove", name))
        else:
            raise HTTPException(404)
        return JSONResponse(self._workers.describe())


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    error = RequestError("the admin routes are off; set BATON_ADMIN_KEY or admin_key to turn them on", status=403)
    await (await error_response(HttpRequest(scope), error))(scope, receive, send)
