"""A child process's end of its pipes to its parent: JSON lines in and out, and death with the parent."""

import ctypes
import json
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any

ATTACHED = "_attached"  # in a line: the name and size of each field of bytes, which follow the line as they are
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent() -> None:
    """Has Linux kill this process when the thread that started it ends, even if it is stopped or holds the GIL."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def message_parts(fields: dict[str, Any]) -> list[bytes]:
    attached = {name: value for name, value in fields.items() if isinstance(value, bytes)}
    line = {name: value for name, value in fields.items() if name not in attached}
    if attached:
        line[ATTACHED] = {name: len(value) for name, value in attached.items()}
    return [json.dumps(line).encode() + b"\n", *attached.values()]


def exit_on_thread_error(failure: Any) -> None:
    """A `threading.excepthook` that exits, so that the process is replaced instead of hanging its requests."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


class Lifeline:
    """A child's pipes to its parent. Create them before any slow import, so that an early death is noticed too."""

    def __init__(self) -> None:
        die_with_parent()
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # native libraries print to standard output
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="lifeline", daemon=True).start()

    def receive(self) -> Any:
        return self._messages.get()

    def send(self, **fields: Any) -> None:
        self._replies.writelines(message_parts(fields))
        self._replies.flush()

    def _listen(self) -> None:
        pipe = os.fdopen(os.dup(0), "rb")
        while (line := pipe.readline()).endswith(b"\n"):
            fields = json.loads(line)
            self._messages.put({name: pipe.read(size) for name, size in fields.pop(ATTACHED, {}).items()} | fields)
        os._exit(0)
