"""The time between opening the HTTP port and having a router to put behind it."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import uvicorn
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from baton.api.exchange import error_response
from baton.api.http import open_port, show_address
from baton.config.http_settings import http_settings
from baton.config.schema import ClusterConfig
from baton.errors import RequestError, SetupError
from baton.files import expand_home

_POLL_SECONDS = 0.2

Found = TypeVar("Found")


class StartClock:
    """Shares `--server_start_timeout` among the waits of one start. It runs only during them."""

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
                raise SetupError(f"not ready after {self._timeout_seconds:g} s (--server_start_timeout): {name}")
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
    options = uvicorn.Config(
        _not_ready,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        ssl_certfile=http.certfile,
        ssl_keyfile=http.keyfile,
    )
    with open_port(http.hostname, http.port) as listener:
        server = uvicorn.Server(options)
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
    """Whoever polls the file sees all of it or none."""
    if not config.report_addr:
        return
    path = expand_home(config.report_addr)
    draft = Path(f"{path}.{os.getpid()}.tmp")
    host = socket.gethostname() if config.hostname in ("0.0.0.0", "::") else config.hostname
    try:
        draft.write_text(show_address(host, port) + "\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise SetupError(f"cannot write report_addr {path}: {error.strerror}") from None
