"""The signal handling that both launchers share."""

import asyncio
import logging
import signal

_log = logging.getLogger(__name__)


class Shutdown:
    """SIGTERM drains the cluster. SIGINT, SIGHUP or a second SIGTERM stop it at once."""

    def __init__(self) -> None:
        self.drain, self.stop = asyncio.Event(), asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return self.drain.is_set() or self.stop.is_set()

    def on_signal(self, number: int, _frame: object = None) -> None:
        (self.drain if number == signal.SIGTERM and not self.has_begun else self.stop).set()


def announce_drain(open_prompts: int, seconds: float) -> None:
    if open_prompts:
        _log.warning("finishing %d open request(s), for up to %g s; signal again to stop now", open_prompts, seconds)
