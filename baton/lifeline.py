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

_PR_SET_PDEATHSIG = 1
# Libraries that size a thread pool by the machine would take cores that belong to other workers.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def how_it_ended(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"exited with code {code}" if code >= 0 else f"ended on signal {-code}"


def die_of(failure: Any) -> None:
    """A `threading.excepthook`. A process that has lost a thread would only hang its requests. Dead, it is replaced."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


class Lifeline:
    """Make it before any slow import, so that a parent that dies during start-up is noticed too."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # ends even a child that is stopped, or stuck holding the GIL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # native libraries print to standard output
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="lifeline", daemon=True).start()

    def receive(self) -> Any:
        return json.loads(self._lines.get())

    def send(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._replies, flush=True)

    def _listen(self) -> None:
        for line in os.fdopen(os.dup(0), "rb"):
            self._lines.put(line)
        os._exit(0)
