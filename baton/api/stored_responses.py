"""How clients reach stored responses: by their routes, and by reference from a new request."""

import json
import re
from typing import Any

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.api.bodies import MAX_BODY_BYTES, check_size
from baton.api.response_store import ResponseStore, StoredResponse
from baton.api.responses_input import MAX_ITEMS
from baton.errors import RequestError

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_(\d{1,6})")


class _ItemHead(msgspec.Struct):
    type: Any = None
    id: Any = None
    role: Any = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns an output item's id, from which its response can be found."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def routes(store: ResponseStore) -> list[Route]:
    async def stored(http: HttpRequest) -> Response:
        response_id = http.path_params["id"]
        if http.method == "DELETE":
            if not await store.delete(response_id):
                raise _not_found(response_id, "response_id", "not_found")
            return JSONResponse({"id": response_id, "object": "response", "deleted": True})
        if http.query_params.get("stream", "false").lower() != "false":
            raise RequestError("a stored response cannot be streamed", "stream")
        response = await _fetch(store, response_id, "response_id", "not_found")
        return Response(response.own[:-1] + b"," + response.echo[1:], media_type="application/json")

    return [Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"])]


async def with_references_resolved(raw: bytes, store: ResponseStore) -> bytes:
    """Writes the previous response's conversation, and each item that is given by its id, into the body's `input`."""
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding).encode()
        check_size(raw)
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        previous = msgspec.json.decode(fields.get("previous_response_id", b"null"), type=str | None)
        given: Any = msgspec.json.decode(fields.get("input", b"null"), type=list[msgspec.Raw] | str | None) or []
        if isinstance(given, str):
            given = [msgspec.json.encode({"role": "user", "content": given})]
        heads = [msgspec.json.decode(item, type=_ItemHead) for item in given[:MAX_ITEMS]]
    except (ValueError, RecursionError):  # the body's own parser will name the fault
        return raw
    if not previous and not any(head.is_reference for head in heads):
        return raw
    items, found = list[bytes](), dict[str, StoredResponse]()
    if previous:
        response = await _fetch(store, previous, "previous_response_id", "previous_response_not_found")
        items += response.inputs + response.outputs
    for at, head in enumerate(heads):
        if head.is_reference:
            given[at] = await _referred_item(store, str(head.id), found)
    items += given
    if len(raw) - len(fields.get("input", b"")) + sum(map(len, items)) > MAX_BODY_BYTES:
        raise RequestError(f"the conversation is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", "input", 413)
    return msgspec.json.encode({**fields, "input": msgspec.Raw(b"[" + b",".join(items) + b"]")})


async def _referred_item(store: ResponseStore, given_id: str, found: dict[str, StoredResponse]) -> bytes:
    if parts := _ITEM_ID.fullmatch(given_id):
        response_id, index = f"resp_{parts[1]}", int(parts[2])
        if response := found.get(response_id) or await store.get(response_id):
            found[response_id] = response
            if index < len(response.outputs):
                return response.outputs[index]
    raise _not_found(given_id, "input", "not_found")


async def _fetch(store: ResponseStore, response_id: str, param: str, code: str) -> StoredResponse:
    if (response := await store.get(response_id)) is None:
        raise _not_found(response_id, param, code)
    return response


def _not_found(given_id: str, param: str, code: str) -> RequestError:
    causes = "it has expired (response_store_seconds, response_store_bytes), was deleted, or was never stored"
    return RequestError(f"{given_id[:100]!r} was not found: {causes}", param, 404, code)
