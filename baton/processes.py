"""Starts Baton's child processes, and describes how they end. `baton.lifeline` is the child's end of the pipes.

Settings go to a child through its standard input, never its command line, because they may hold secrets.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

from baton.lifeline import ATTACHED, message_parts

_MAX_LINE_BYTES = 1 << 20
# Libraries that size a thread pool by the machine would take cores that belong to other workers.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_PYTHON = sys.executable, "-P", "-m"  # -P: a file in the working directory must not shadow a library


class ChildDied(Exception):
    """A child process has ended. The message continues a sentence that begins with the child's name."""

    def __init__(self, code: int) -> None:
        how = f"exited with code {code}" if code >= 0 else f"ended on signal {-code}"
        super().__init__("was killed, perhaps for lack of memory" if code == -signal.SIGKILL else how)
        self.was_clean = code == 0
        self.was_killed = code in (-signal.SIGKILL, -signal.SIGTERM)


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that stop a command. Under nohup, SIGHUP stays ignored."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def _popen_options(one_thread: bool) -> dict[str, Any]:
    return {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": {**os.environ, **_ONE_THREAD} if one_thread else None,
        "start_new_session": True,  # Ctrl-C reaches the parent alone, which stops its children in order
    }


def start_child(module: str, *args: str, one_thread: bool = True, **options: Any) -> subprocess.Popen[bytes]:
    """Starts `python -m module`, with pipes in and out. `options` are Popen's, and win over those defaults."""
    return subprocess.Popen([*_PYTHON, module, *args], **_popen_options(one_thread) | options)


class ChildProcess:
    """A child that has a `Lifeline`, as its parent's event loop sees it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.pid = process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def tell(self, **fields: Any) -> None:
        assert self._process.stdin
        self._process.stdin.writelines(message_parts(fields))

    async def ask(self, **fields: Any) -> dict[str, Any]:
        """Sends one message and returns the reply. Raises `ChildDied` if the child ends first."""
        assert self._process.stdin and self._process.stdout
        line = b""
        if not self._process.stdin.is_closing():
            self.tell(**fields)
            line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise await self.death()
        answer = json.loads(line)
        try:
            for name, size in answer.pop(ATTACHED, {}).items():
                answer[name] = await self._process.stdout.readexactly(size)
        except asyncio.IncompleteReadError:
            raise await self.death() from None
        return answer

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.is_alive:  # Popen's own method could reap the child before the event loop does
                os.kill(self.pid, number)

    async def death(self) -> ChildDied:
        return ChildDied(await self._process.wait())


@contextlib.asynccontextmanager
async def child_process(module: str, one_thread: bool = True, **options: Any) -> AsyncIterator[ChildProcess]:
    """Starts a child as `start_child` does, but on the event loop, and kills it when the block ends."""
    options = _popen_options(one_thread) | options
    child = ChildProcess(await asyncio.create_subprocess_exec(*_PYTHON, module, limit=_MAX_LINE_BYTES, **options))
    try:
        yield child
    finally:
        child.send_signal(signal.SIGKILL)
        await child.death()
