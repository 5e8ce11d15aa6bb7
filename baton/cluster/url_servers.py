"""`--launch`: keeps a `baton serve` running at each local URL, for as long as the router runs."""

import contextlib
import json
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from baton.api.http import open_port, show_address
from baton.cluster.child import ChildDied
from baton.cluster.locate_worker import locate_worker
from baton.cluster.secret import cluster_secret
from baton.cluster.waiting import StartClock
from baton.config.schema import Address
from baton.config.url_plan import UrlPlan
from baton.errors import SetupError

_log = logging.getLogger(__name__)
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 30.0
_STOP_SECONDS = 10


class _ServerSupervisor(threading.Thread):
    """A server's first start must succeed; later ones are tried again. It restarts its own worker by itself."""

    def __init__(self, address: Address, settings: dict[str, Any]) -> None:
        super().__init__(name=show_address(*address), daemon=True)
        self.address = address
        self.has_answered = False
        self.problem: str | None = None  # of the first start
        self._order = json.dumps({"name": self.name, "settings": settings})
        self._is_over = threading.Event()
        self._lock = threading.Lock()  # no process may start after the last one was signalled
        self._process: subprocess.Popen[str] | None = None

    def run(self) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            began, problem = time.monotonic(), self._run_server()
            if self._is_over.is_set() or not self.has_answered:
                self.problem = problem
                return
            if time.monotonic() - began > 2 * _LONGEST_BACKOFF_SECONDS:
                backoff = _FIRST_BACKOFF_SECONDS
            _log.warning("%s; starting it again in %g s", problem, backoff)
            self._is_over.wait(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    def end(self, how: signal.Signals) -> None:
        with self._lock:
            self._is_over.set()
            if self._process:
                self._process.send_signal(how)

    def _run_server(self) -> str:
        """Says how it ended."""
        with self._lock:
            if self._is_over.is_set():
                return ""
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.cli.url_server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C reaches the launcher alone
            )
        assert process.stdin and process.stdout
        reply = ""
        with contextlib.suppress(BrokenPipeError), process:
            print(self._order, file=process.stdin, flush=True)
            reply = process.stdout.readline()
        return f"{self.name}: {json.loads(reply)['error']}" if reply else f"{self.name} {ChildDied(process.wait())}"


@contextlib.contextmanager
def servers_running(plan: UrlPlan, clock: StartClock) -> Iterator[None]:
    """The block begins once every server has a worker to offer."""
    for address in plan.servers:
        try:
            open_port(*address).close()
        except SetupError as error:
            raise SetupError(f"--launch cannot start {show_address(*address)}: {str(error).split(';')[0]}") from None
    print(plan.summary, flush=True)
    secret = cluster_secret(True, plan.router.cluster_secret_file)
    keepers = [_ServerSupervisor(address, settings) for address, settings in plan.servers.items()]

    def locate(keeper: _ServerSupervisor) -> object:
        if problem := next((other.problem for other in keepers if other.problem), None):
            raise SetupError(problem)
        return locate_worker(*keeper.address, secret)

    for keeper in keepers:
        keeper.start()
    try:
        for keeper in keepers:
            clock.wait_for(keeper.name, partial(locate, keeper))
            keeper.has_answered = True
        yield
    finally:
        for how in (signal.SIGINT, signal.SIGKILL):
            deadline = time.monotonic() + _STOP_SECONDS
            for keeper in keepers:
                keeper.end(how)
            for keeper in keepers:
                keeper.join(max(0, deadline - time.monotonic()))
