"""Reaches a job's cluster over HTTP, and starts it first if it has no URL."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from baton.batches.models import Unavailable
from baton.errors import SetupError, first_line
from baton.evals.launch import has_ended, started_cluster
from baton.evals.targets import Target
from baton.host import allow_many_sockets

_CONNECT_SECONDS, _CARDS_SECONDS = 30, 30
_KEPT_SECONDS = 2  # of an idle connection; the server closes it after 5
_PROBE_SECONDS = 30


@dataclass
class RemoteServer:
    session: aiohttp.ClientSession
    root: str
    pid: int | None  # of its router, if this process started it
    log: Path

    async def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        method, seconds = ("GET", _CARDS_SECONDS) if body is None else ("POST", None)
        timeout = aiohttp.ClientTimeout(seconds, sock_connect=_CONNECT_SECONDS)
        try:
            request = self.session.request(method, self.root + path, data=body, timeout=timeout, allow_redirects=False)
            async with request as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            if self.pid and has_ended(self.pid):
                raise SetupError(f"the cluster has ended; its output is in {self.log}") from None
            raise Unavailable(f"{self.root} does not answer ({first_line(error)})") from None

    async def open_connections(self, count: int) -> None:
        """A line on an open connection would overtake those that wait for one, and so part lines that begin alike."""
        await asyncio.gather(*(self.call("/health") for _ in range(count)), return_exceptions=True)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A line would wait for ever on a connection that a restarted host or a firewall has forgotten."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        made.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
    return made


@contextlib.asynccontextmanager
async def reach_server(target: Target, log: Path) -> AsyncIterator[RemoteServer]:
    allow_many_sockets()
    async with contextlib.AsyncExitStack() as stack:
        url, pid, key = target.url, None, target.api_key
        if not url:  # it gets a key of its own, since the host's other users can reach its port
            keys = {name: value for name, value in (target.settings or {}).items() if name != "report_addr"}
            target = replace(target, settings=keys | {"api_key": (key := secrets.token_hex(32))})
            url, pid = await stack.enter_async_context(started_cluster(target, log))
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEPT_SECONDS, socket_factory=_probing_socket)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, headers=headers))
        yield RemoteServer(session, url.rstrip("/").removesuffix("/v1"), pid, log)
