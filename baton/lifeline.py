"""A child process's end of its pipes to the launcher: JSON lines in and out, and death with the parent."""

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
# Libraries that size a thread pool by the machine would take cores that belong to other workers.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def how_it_ended(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"exited with code {code}" if code >= 0 else f"ended on signal {-code}"


def message_parts(fields: dict[str, Any]) -> list[bytes]:
    attached = {name: value for name, value in fields.items() if isinstance(value, bytes)}
    line = {name: value for name, value in fields.items() if name not in attached}
    if attached:
        line[ATTACHED] = {name: len(value) for name, value in attached.items()}
    return [json.dumps(line).encode() + b"\n", *attached.values()]


def die_of(failure: Any) -> None:
    """A `threading.excepthook`. A process that has lost a thread would only hang its requests. Dead, it is replaced."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


class Lifeline:
    """Make it before any slow import, so that a parent that dies during start-up is noticed too."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # ends even a child that is stopped, or stuck holding the GIL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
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
