"""Helpers for Baton's Ray actors: starting, and calling one another."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import ray
from ray.serve._private import replica as serve_replica
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from baton.api.http import show_address
from baton.errors import RequestError, SetupError, printable
from baton.host import allow_many_sockets
from baton.logs import LogSettings, start_logs

_add_port = serve_replica.add_port_to_grpc_server


@contextlib.contextmanager
def starting(logs: LogSettings, source: str) -> Iterator[None]:
    """Prepares an actor's process. A `SetupError` reaches the operator as one line of Serve's status."""
    allow_many_sockets()
    _keep_to_the_nodes_address()
    start_logs(logs, source, logger="baton")
    logging.getLogger("baton").propagate = False
    try:
        yield
    except SetupError as error:
        raise SetupError(printable(str(error))) from None


def _keep_to_the_nodes_address() -> None:
    """Binds the replica's gRPC port to the node's address. Serve has no option, and would use every interface."""
    host = ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, address: _add_port(server, show_address(host, 0))


async def call_replica(handle: DeploymentHandle, method: str, *args: Any, seconds: float) -> Any:
    """Returns the answer of a replica's method, or None if the replica is being replaced or takes too long."""
    answer = getattr(handle, method).remote(*args)
    try:
        async with asyncio.timeout(seconds):
            return await answer
    except (TimeoutError, ray.exceptions.RayError, RayServeException):
        answer.cancel()
        return None


async def ask_replica(handle: DeploymentHandle, name: str, method: str, *args: Any, seconds: float) -> Any:
    """Returns an answer that a client's request waits for. With none, the request gets a 503 that names the replica."""
    if (answer := await call_replica(handle, method, *args, seconds=seconds)) is None:
        raise RequestError(f"{name} is being replaced; try again shortly", status=503)
    return answer


def cause_in(status: str) -> str:
    """Returns the one line that says why a start failed, out of the traceback in Serve's status."""
    ours = re.findall(r"baton\.errors\.SetupError: (.*)", status)
    return ours[-1] if ours else (status.strip().splitlines() or ["Ray gave no reason"])[-1]
