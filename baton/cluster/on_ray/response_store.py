"""The store of responses that several routers share, since a client's next request may reach any of them."""

import logging
from typing import Any

from ray.serve.handle import DeploymentHandle

from baton.api.response_store import MemoryResponseStore, StoredResponse
from baton.cluster.on_ray.replica import ask_replica, starting
from baton.errors import RequestError
from baton.logs import LogSettings

_log = logging.getLogger(__name__)
_ASK_SECONDS = 10.0


class ResponseStoreReplica:
    """Answers in tuples, since None means that the replica did not answer."""

    def __init__(self, max_bytes: int, max_seconds: float, logs: LogSettings) -> None:
        with starting(logs, "response store"):
            self._store = MemoryResponseStore(max_bytes, max_seconds)

    async def ask(self, method: str, *args: object) -> tuple[object]:
        return (await getattr(self._store, method)(*args),)


class RemoteResponseStore:
    """A router's client of the `ResponseStoreReplica`."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def put(self, response_id: str, response: StoredResponse) -> None:
        try:
            await self._ask("put", response_id, response)
        except RequestError as error:  # the answer itself is sound, so the client still gets it
            _log.warning("a response was not stored: %s", error)

    async def get(self, response_id: str) -> StoredResponse | None:
        return await self._ask("get", response_id)

    async def delete(self, response_id: str) -> bool:
        return await self._ask("delete", response_id)

    async def _ask(self, *args: object) -> Any:
        (answer,) = await ask_replica(self._handle, "the store of responses", "ask", *args, seconds=_ASK_SECONDS)
        return answer
