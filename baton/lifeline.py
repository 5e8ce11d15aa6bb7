"""A child process's end of its pipes to the launcher: JSON lines in and out, and death with the parent."""

import ctypes
import json
import os
import queue
import signal
import sys
import threading
from typing import Any

_PR_SET_PDEATHSIG = 1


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
