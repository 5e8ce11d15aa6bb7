"""Says which model a log line is about, in a process that serves several."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from baton.errors import printable

_PREFIX = ContextVar("model_prefix", default="")


@contextlib.contextmanager
def logging_for(model: str) -> Iterator[None]:
    """Names the model in the lines of this block, and of the tasks and callbacks that it starts."""
    token = _PREFIX.set(f"{printable(model)}: ")
    try:
        yield
    finally:
        _PREFIX.reset(token)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"baton: {_PREFIX.get()}{record.message}"


def name_models_in_logs() -> None:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Formatter())
