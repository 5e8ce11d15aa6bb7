"""What the workers' and the routers' actors have in common."""

import asyncio
import contextlib
import logging
import re
import sys
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any

import ray
from ray.serve._private import replica as serve_replica

from baton.api.http import show_address
from baton.errors import SetupError, printable
from baton.host import allow_many_sockets

_add_port = serve_replica.add_port_to_grpc_server


class BackgroundTasks:
    """An actor's coroutines. None should end, so when one does, the actor is unhealthy and Serve replaces it."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Future[Any]] = []

    def start(self, jobs: Iterable[Awaitable[Any]]) -> None:
        self._tasks += map(asyncio.ensure_future, jobs)

    def check(self) -> None:
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()

    async def wait_for(self, awaited: Awaitable[Any]) -> None:
        """Raises whatever ends a job first."""
        waiting = asyncio.ensure_future(awaited)
        try:
            await asyncio.wait([waiting, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
            self.check()
        finally:
            waiting.cancel()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Prepares an actor's process. A `SetupError` reaches the operator as one line of Serve's status."""
    allow_many_sockets()
    _keep_to_the_nodes_address()
    log = logging.getLogger("baton")
    log.handlers, log.propagate = [logging.StreamHandler(sys.__stderr__)], False
    try:
        yield
    except SetupError as error:
        raise SetupError(printable(str(error))) from None


def _keep_to_the_nodes_address() -> None:
    """Once a replica has started, Serve opens a gRPC port for it on every interface, and has no option for that."""
    host = ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, address: _add_port(server, show_address(host, 0))


def cause_in(status: str) -> str:
    """Serve's status holds a whole traceback."""
    ours = re.findall(r"baton\.errors\.SetupError: (.*)", status)
    return ours[-1] if ours else (status.strip().splitlines() or ["Ray gave no reason"])[-1]
