"""OpenAI's `/v1/files` and `/v1/batches`."""

import asyncio
import contextlib
import re
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from baton.api.bodies import Json, parse_body
from baton.api.exchange import BodyReader
from baton.batches.jobs import Expiry, JobBody, moved_to, new_job
from baton.batches.service import BatchService
from baton.batches.store import Table, describe_disk_error
from baton.errors import Overloaded, RequestError, first_line

MAX_FILE_BYTES = 1 << 30
MAX_UPLOADS = 8  # at once
_FORM_BYTES = 1 << 16  # beside the file
_MAX_JOB_BYTES = 1 << 20
_MAX_NAME_CHARS = 1024
_STALLED_SECONDS = 300.0
_PAGES = {"files": (10_000, 10_000), "batches": (20, 100)}  # the default limit, and the highest

Handler = Callable[[HttpRequest], Awaitable[Response | Json]]


class BatchRoutes:
    def __init__(self, service: BatchService) -> None:
        self._service, self._store, self._bodies, self._uploads = service, service.store, BodyReader(), 0

    def routes(self) -> list[Route]:
        handlers: dict[str, dict[str, Handler]] = {
            "/v1/files": {"POST": self._upload, "GET": partial(self._list, "files")},
            "/v1/files/{id}": {"GET": partial(self._get, "files"), "DELETE": partial(self._delete, "files")},
            "/v1/files/{id}/content": {"GET": self._content},
            "/v1/batches": {"POST": self._create, "GET": partial(self._list, "batches")},
            "/v1/batches/{id}": {"GET": partial(self._get, "batches"), "DELETE": partial(self._delete, "batches")},
            "/v1/batches/{id}/cancel": {"POST": self._cancel},
        }
        return [Route(path, partial(self._answer, own), methods=list(own)) for path, own in handlers.items()]

    async def _answer(self, handlers: dict[str, Handler], http: HttpRequest) -> Response:
        if refusal := self._store.settings.refusal:
            if http.method == "GET" and not http.path_params:  # the dashboard asks
                return JSONResponse(_as_page([], 1))
            raise RequestError(refusal, status=403)
        try:
            answer = await handlers["GET" if http.method == "HEAD" else http.method](http)
        except (OSError, sqlite3.Error) as error:
            raise RequestError(
                f"the server cannot use its batch_dir: {describe_disk_error(error)}", status=507
            ) from None
        return answer if isinstance(answer, Response) else JSONResponse(answer)

    async def _list(self, table: Table, http: HttpRequest) -> Json:
        query, (usual, most) = http.query_params, _PAGES[table]
        if not (re.fullmatch(r"[0-9]{1,5}", limit := query.get("limit", str(usual))) and 0 < int(limit) <= most):
            raise RequestError(f"limit must be a whole number from 1 to {most}", "limit")
        if (order := query.get("order", "desc").lower()) not in ("asc", "desc"):
            raise RequestError("order must be asc or desc", "order")
        wanted = query.get("after") or None, int(limit) + 1, order == "asc", query.get("purpose") or None
        return _as_page(await asyncio.to_thread(self._store.page, table, *wanted), int(limit))

    async def _get(self, table: Table, http: HttpRequest) -> Json:
        return await asyncio.to_thread(self._store.get, table, http.path_params["id"])

    async def _delete(self, table: Table, http: HttpRequest) -> Json:
        await asyncio.to_thread(self._store.delete, table, own_id := http.path_params["id"])
        return {"id": own_id, "object": "file" if table == "files" else "batch", "deleted": True}

    async def _content(self, http: HttpRequest) -> Response:
        file = await self._get("files", http)
        path, headers = self._store.path_of("files", file["id"]), {"X-Content-Type-Options": "nosniff"}
        found = await asyncio.to_thread(path.stat)
        return FileResponse(
            path, 200, headers, "application/octet-stream", filename=file["filename"], stat_result=found
        )

    async def _create(self, http: HttpRequest) -> Json:
        job = new_job(parse_body(JobBody, await self._bodies.read(http, _MAX_JOB_BYTES)))
        await asyncio.to_thread(self._store.add_job, job)
        self._service.has_news.set()
        return job

    async def _cancel(self, http: HttpRequest) -> Json:
        job_id = (await self._get("batches", http))["id"]
        job = await asyncio.to_thread(self._store.update_job, job_id, partial(moved_to, "cancelling"))
        if job["status"] not in ("cancelling", "cancelled"):
            raise RequestError(f"the batch cannot be cancelled, since it is {job['status']}", status=409)
        self._service.has_news.set()
        return job

    async def _upload(self, http: HttpRequest) -> Json:
        async with self._form_of(http) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise RequestError("the form has no file named `file`", "file")
            if form.get("purpose") != "batch":
                raise RequestError("purpose must be batch, since files have no other use here", "purpose")
            if (size := file.size or 0) > MAX_FILE_BYTES:
                raise _too_large()
            asked = {key: form.get(f"expires_after[{key}]") for key in Expiry.model_fields}
            seconds = Expiry.checked(asked, strict=False).seconds if any(asked.values()) else None
            name = (file.filename or "upload")[:_MAX_NAME_CHARS].encode(errors="replace").decode()
            return await asyncio.to_thread(self._store.add_file, file.file, size, name, seconds)

    @contextlib.asynccontextmanager
    async def _form_of(self, http: HttpRequest) -> AsyncIterator[FormData]:
        """Reads a form, whose file goes to a temporary one that has no name."""
        if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError("a file is uploaded as multipart/form-data, with the fields `file` and `purpose`")
        if self._uploads >= MAX_UPLOADS:
            raise Overloaded(f"the router is reading its limit of {MAX_UPLOADS} uploads")
        self._uploads += 1
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    form = await MultiPartParser(http.headers, _bounded(http), max_files=1, max_fields=16).parse()
                except (MultiPartException, ValueError) as error:
                    raise RequestError(f"the form cannot be read: {first_line(error)}") from None
                stack.push_async_callback(form.close)
                yield form
        finally:
            self._uploads -= 1


async def _bounded(http: HttpRequest) -> AsyncGenerator[bytes, None]:
    parts, size = http.stream(), 0
    try:
        while (part := await asyncio.wait_for(anext(parts, None), _STALLED_SECONDS)) is not None:
            # A client that is still sending would see a reset, not the error, so an excess is read and dropped.
            if (size := size + len(part)) <= MAX_FILE_BYTES + _FORM_BYTES:
                yield part
            elif size > 4 * MAX_FILE_BYTES:
                break
    except ClientDisconnect:
        raise RequestError("the upload was cut short") from None
    except TimeoutError:
        raise RequestError(f"the upload stalled for {_STALLED_SECONDS:g} s", status=408) from None
    if size > MAX_FILE_BYTES + _FORM_BYTES:
        raise _too_large()


def _too_large() -> RequestError:
    return RequestError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", "file", 413)


def _as_page(found: list[Json], limit: int) -> Json:
    data = found[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}
