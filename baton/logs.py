"""The log of a server's processes: one line for each record on standard error, as text or as JSON."""

import contextlib
import json
import logging
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

from baton.errors import printable

VERSION = 1  # of the JSON lines
MAX_UNWRITTEN_BYTES = 16 << 20
_FLUSH_SECONDS = 1.0
_CONTEXT = ContextVar[Mapping[str, str]]("log_context")


@dataclass(frozen=True)
class LogSettings:
    level: str = "info"
    format: str = "text"


@contextlib.contextmanager
def log_context(**names: str) -> Iterator[None]:
    """Names a model or a server in the lines of this block, and of the tasks and callbacks that it starts."""
    token = _CONTEXT.set({**_CONTEXT.get({}), **names})
    try:
        yield
    finally:
        _CONTEXT.reset(token)


def start_logs(settings: LogSettings, source: str, model: str = "", logger: str | None = None) -> None:
    """Sends the records of `logger`, by default all, to standard error. `source` names this process in each line."""
    handler = NonBlockingHandler(sys.__stderr__.fileno()) if sys.__stderr__ else logging.NullHandler()
    handler.setFormatter(LineFormatter(settings.format, source, model))
    logging.getLogger(logger).handlers = [handler]
    logging.getLogger("baton").setLevel(settings.level.upper())
    logging.captureWarnings(logger is None)


def own_log() -> tuple[LogSettings, str, str] | None:
    """Returns the arguments with which this process called `start_logs` for all loggers, if it did."""
    for handler in logging.getLogger().handlers:
        if isinstance(formatter := handler.formatter, LineFormatter):
            level = logging.getLevelName(logging.getLogger("baton").level)
            return LogSettings(level.lower(), formatter.log_format), formatter.source, formatter.model
    return None


class LineFormatter(logging.Formatter):
    """A JSON line also has the dictionary that its call gave as `extra={"fields": ...}`."""

    def __init__(self, log_format: str, source: str, model: str = "") -> None:
        super().__init__()
        self.log_format, self.source, self.model = log_format, source, model
        self._names = {"model": model, "source": source} if model else {"source": source}

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).astimezone().isoformat(timespec="milliseconds")
        names, message = {**_CONTEXT.get({}), **self._names}, record.getMessage()
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self.log_format == "json":
            head = {"version": VERSION, "time": moment, "level": record.levelname.lower(), **names}
            return json.dumps({**head, "message": message, **getattr(record, "fields", {}), **trace})
        line = f"{moment} {record.levelname} {printable(': '.join([*names.values(), message]))}"
        return "\n".join([line, *trace.values()])


class NonBlockingHandler(logging.Handler):
    """Writes at once if it can, and otherwise on a thread, so that a pipe that nobody reads stalls no stream."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._backlog = queue.SimpleQueue[bytes]()
        self._queued_bytes = self._written_bytes = self._dropped = 0  # each has one thread at a time that writes it
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception:
            self.handleError(record)
            return
        unwritten_bytes = self._queued_bytes - self._written_bytes
        if unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._dropped += 1
            return
        if self._dropped:
            notice = f"{self._dropped} lines were dropped, since the log was not being read"
            line = f"{self.format(logging.LogRecord('', logging.WARNING, '', 0, notice, (), None))}\n{line}"
            self._dropped = 0
        data = f"{line}\n".encode(errors="backslashreplace")
        # A pipe that is writable takes PIPE_BUF bytes without blocking.
        if not unwritten_bytes and len(data) <= select.PIPE_BUF and self._is_writable(0):
            self._write(data)
        else:
            self._queued_bytes += len(data)
            self._backlog.put(data)

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._written_bytes < self._queued_bytes and time.monotonic() < deadline:
            time.sleep(0.01)

    def _is_writable(self, seconds: float | None) -> bool:
        return bool(select.select([], [self._descriptor], [], seconds)[1])

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk or a closed pipe leaves nowhere to report it
            while data and self._is_writable(None):
                data = data[os.write(self._descriptor, data) :]

    def _write_backlog(self) -> None:
        while data := self._backlog.get():
            self._write(data)
            self._written_bytes += len(data)
