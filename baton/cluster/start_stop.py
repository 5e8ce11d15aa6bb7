"""What both launchers share: the start's time limit, the HTTP port until there is a router, and the stop signals."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.access_log import AccessLog
from baton.api.exchange import error_response
from baton.api.http import open_port, show_address
from baton.config.http_settings import HttpSettings, http_settings
from baton.config.schema import ClusterConfig
from baton.errors import RequestError, SetupError
from baton.files import expand_home, write_atomically

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2

Found = TypeVar("Found")


def start_timeout_error(seconds: float, late: list[str]) -> SetupError:
    return SetupError(f"not ready after {seconds:g} s (--server_start_timeout): {', '.join(late)}")


def uvicorn_config(app: ASGIApp, http: HttpSettings, **options: Any) -> uvicorn.Config:
    options |= {"ssl_certfile": http.certfile, "ssl_keyfile": http.keyfile}
    return uvicorn.Config(AccessLog(app), log_config=None, access_log=False, lifespan="off", **options)


class StartClock:
    """Shares `--server_start_timeout` among the waits of one start. The time between them does not count."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._waited_seconds = 0.0

    @property
    def seconds_left(self) -> float:
        return max(1, math.ceil(self._timeout_seconds - self._waited_seconds))

    def wait_for(self, name: str, ask: Callable[[], Found | None]) -> Found:
        began = time.monotonic() - self._waited_seconds
        while (found := ask()) is None:
            if time.monotonic() - began > self._timeout_seconds:
                raise start_timeout_error(self._timeout_seconds, [name])
            time.sleep(_POLL_SECONDS)
        self._waited_seconds = time.monotonic() - began
        return found


async def _not_ready(scope: Scope, receive: Receive, send: Send) -> None:
    response = await error_response(Request(scope), RequestError("the cluster is starting", status=503))
    await response(scope, receive, send)


@contextlib.contextmanager
def answering_not_ready(config: ClusterConfig) -> Iterator[None]:
    """Holds the router's port, so that a taken one is reported at once and a health check gets its 503."""
    http = http_settings(config)
    with open_port(http.hostname, http.port) as listener:
        server = uvicorn.Server(uvicorn_config(_not_ready, http, ws="none", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener.dup()],), name="not ready", daemon=True)
        thread.start()
        try:
            yield
        finally:
            while thread.is_alive() and not server.started:  # stopped sooner, it would leave its socket open
                time.sleep(0.01)
            server.should_exit = True
            thread.join()


def report_address(config: ClusterConfig, port: int) -> None:
    """Writes the router's address to `report_addr`, atomically, since others poll that file."""
    if not config.report_addr:
        return
    path = expand_home(config.report_addr)
    host = socket.gethostname() if config.hostname in ("0.0.0.0", "::") else config.hostname
    try:
        write_atomically(path, f"{show_address(host, port)}\n".encode())
    except OSError as error:
        raise SetupError(f"cannot write report_addr {path}: {error.strerror}") from None


class Shutdown:
    """SIGTERM drains the cluster. SIGINT, SIGHUP or a second SIGTERM stop it at once."""

    def __init__(self) -> None:
        self.drain, self.stop = asyncio.Event(), asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return self.drain.is_set() or self.stop.is_set()

    def on_signal(self, number: int, _frame: object = None) -> None:
        drains, name = number == signal.SIGTERM and not self.has_begun, signal.Signals(number).name
        outcome = "taking no new requests, and stopping once the open ones end" if drains else "stopping now"
        _log.warning("got %s; %s", name, outcome, extra={"fields": {"event": "signal", "signal": name}})
        (self.drain if drains else self.stop).set()


def announce_drain(open_prompts: int, seconds: float) -> None:
    if open_prompts:
        _log.warning("finishing %d open request(s), for up to %g s; signal again to stop now", open_prompts, seconds)
