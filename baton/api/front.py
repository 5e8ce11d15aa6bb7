"""The ASGI app of a port that serves several models. It picks each request's model, whose own app then answers."""

import asyncio
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton import __version__
from baton.api.access_log import call_of, take_id_from_body
from baton.api.adapters import load_adapters
from baton.api.app import with_cors
from baton.api.bodies import BATCH_OPENING, Json
from baton.api.dashboard import PAGE_PATHS, page_routes
from baton.api.exchange import BodyReader, RequireApiKey, error_response, has_key
from baton.api.observability import METRICS_PATHS
from baton.api.response_store import ResponseStore
from baton.api.served_model import ServedModel
from baton.errors import RequestError, first_line
from baton.models.config import Product
from baton.observe.calls import HttpCall
from baton.observe.prometheus import MergedMetrics


class _BodyHead(msgspec.Struct):
    model: str | None = None


def _model_named_in(raw: bytes) -> str | None:
    """Returns a body's `model`. The other values are skipped and never built, which takes about 1 ms for 2 MiB."""
    try:
        encoding = json.detect_encoding(raw)
        return msgspec.json.decode(raw if encoding == "utf-8" else raw.decode(encoding), type=_BodyHead).model
    except msgspec.ValidationError as error:
        if "$.model" in str(error):
            raise RequestError("model: Input should be a valid string", "model") from None
        raise RequestError("the body must be a JSON object") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {first_line(error)}") from None


def _listed(models: list[ServedModel]) -> str:
    return ", ".join(repr(name) for model in models for name in model.cards())


class Front:
    """The APIs' routes go by the body's `model`, and any route that the front does not know goes by `?model=NAME`.

    The models' own apps check the keys again. The front checks them first, since its errors list the models' names.
    """

    def __init__(
        self,
        models: list[ServedModel],
        store: ResponseStore,
        api_key: str | None,
        admin_key: str | None,
        cors_origins: Sequence[str],
        more_routes: Sequence[Route] = (),
    ) -> None:
        """The models' apps must share `store`, and leave CORS to the front."""
        self._models, self._api_key, self._admin_key, self._bodies = models, api_key, admin_key, BodyReader()
        self._routes = [
            *(Route(path, partial(self._post, adapter), methods=["POST"]) for path, adapter in load_adapters().items()),
            *(route for adapter in load_adapters().values() for route in adapter.other_routes(store)),
            Route("/v1/models", self._cards),
            Route("/v1/models/{name:path}", self._cards),
            Route("/version", lambda _: JSONResponse({"version": __version__})),
            Route("/health", self._health),
            *(Route(path, self._metrics) for path in METRICS_PATHS),
            *page_routes(),
            *more_routes,
        ]
        handlers = dict.fromkeys((RequestError, HTTPException, 500), error_response)
        self._own = Starlette(routes=self._routes, exception_handlers=handlers)
        self._for_clients: ASGIApp = self._dispatch
        if api_key:
            self._for_clients = RequireApiKey(self._dispatch, api_key, {"/health", *PAGE_PATHS})
        self._for_clients = with_cors(self._for_clients, cors_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._own(scope, receive, send)
            return
        call_of(scope).on_end = self._on_unclaimed_end
        if self._admin_key and self._is_for_operator(scope, self._admin_key):
            await RequireApiKey(self._by_query, self._admin_key, (), "admin key")(scope, receive, send)
        else:
            await self._for_clients(scope, receive, send)

    def _on_unclaimed_end(self, call: HttpCall) -> None:
        """A request that was refused before it had a model is listed under every model, so that it can be found."""
        is_unclaimed = call.status >= 400 and not call.model and call.path in load_adapters()
        for model in self._models if is_unclaimed else ():
            if model.http:
                model.http.observer.on_answered(call)

    def _is_own(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] != Match.NONE for route in self._routes)

    def _is_for_operator(self, scope: Scope, admin_key: str) -> bool:
        """Outside /admin, only a model's app knows which routes are the operator's, so the key sent decides."""
        return scope["path"].startswith("/admin/") or (has_key(scope, admin_key) and not self._is_own(scope))

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._own if self._is_own(scope) else self._by_query)(scope, receive, send)

    async def _by_query(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope)
        try:
            if name := http.query_params.get("model"):
                model = self._named(name)
            else:
                model = self._only_one(self._models, f"add ?model=NAME to {http.method} {scope['path'][:200]}")
            call_of(scope).model = model.name
            await model.answer(scope, receive, send)
        except RequestError as error:
            await (await error_response(http, error))(scope, receive, send)

    async def _post(self, kind: Any, http: HttpRequest) -> ASGIApp:
        take_id_from_body(call := call_of(http.scope), raw := await self._bodies.read(http))
        call.is_batch = raw.startswith(BATCH_OPENING)
        name = _model_named_in(raw)
        model = self._named(name) if name else self._able_to_give(getattr(kind, "product", None))
        call.model = model.name
        if model.http:
            call.on_end = model.http.observer.on_answered
        state, cause = model.health()
        may_wait = state == "unavailable" and model.http and model.http.serving.is_paused
        if (cause and not may_wait) or state in ("starting", "stopping"):  # otherwise the model's own app knows best
            raise model.refusal()
        unread: list[Message] = [{"type": "http.request", "body": raw}]

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async def body_first() -> Message:
                return unread.pop() if unread else await receive()

            await model.answer(scope, body_first, send)

        return answer

    def _owners(self, name: str) -> list[ServedModel]:
        """A name from the file wins over those that a model gains while it runs."""
        by_file = [model for model in self._models if name in model.names]
        return by_file or [model for model in self._models if model.http and name in model.http.serving.adapters]

    def _named(self, name: str) -> ServedModel:
        if not (owners := self._owners(name)):
            message = f"the model {name[:200]!r} is not served here; this server has {_listed(self._models)}"
            raise RequestError(message, "model", 404, "model_not_found")
        if len(owners) > 1:
            both = " and ".join(repr(model.name) for model in owners)
            raise RequestError(f"the name {name!r} is ambiguous: {both} each serve it", "model", 409)
        return owners[0]

    def _able_to_give(self, product: Product | None) -> ServedModel:
        """Picks the model of a body that names none. Any model is able if the route has no `product`."""
        able = [model for model in self._models if product in (None, model.product)]
        if not (able := able or [model for model in self._models if model.product is None]):
            message = f"no model here gives {product}; this server has {_listed(self._models)}"
            raise RequestError(message, "model", code="model_not_supported")
        return self._only_one(able, "set `model` in the body")

    def _only_one(self, models: list[ServedModel], advice: str) -> ServedModel:
        if len(models) > 1:
            names = ", ".join(repr(name) for model in models for name in model.names)
            message = f"this server has several models; {advice}, to choose among {names}"
            raise RequestError(message, "model", code="model_required")
        return models[0]

    async def _cards(self, http: HttpRequest) -> Response:
        if name := http.path_params.get("name"):
            return JSONResponse(self._named(name).cards()[name])
        cards: dict[str, Json] = {}
        for model in self._models:
            cards |= {name: card for name, card in model.cards().items() if name in model.names or name not in cards}
        return JSONResponse({"object": "list", "data": list(cards.values())})

    async def _health(self, http: HttpRequest) -> Response:
        """Answers 200 while any model is ready, so that a load balancer does not take the rest down with one."""
        may_see_names = not self._api_key or has_key(http.scope, self._api_key)
        models = self._models
        if name := http.query_params.get("model"):
            models = [self._named(name)] if may_see_names else self._owners(name)
        healths = {model.name: model.health() for model in models}
        ready = sum(state == "ready" for state, _ in healths.values())
        answer: Json = {"status": "unavailable" if not ready else "ok" if ready == len(models) else "degraded"}
        if may_see_names:
            answer["models"] = {name: {"status": state, "cause": cause} for name, (state, cause) in healths.items()}
        return JSONResponse(answer) if ready else JSONResponse(answer, 503, {"Retry-After": "1"})

    async def _metrics(self, http: HttpRequest) -> Response:
        name = http.query_params.get("model")
        models = [self._named(name)] if name else self._models
        snapshots = await asyncio.gather(*(model.http.observing.snapshot() for model in models if model.http))
        merged = MergedMetrics(snapshots, {model.name: model.health()[0] == "ready" for model in models})
        return Response(await asyncio.to_thread(generate_latest, merged), media_type=CONTENT_TYPE_PLAIN_0_0_4)
