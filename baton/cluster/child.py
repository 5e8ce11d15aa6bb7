"""The launcher's end of a child process. `baton.lifeline` is the other."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

from baton.lifeline import ATTACHED, ONE_THREAD, how_it_ended, message_parts

_MAX_LINE_BYTES = 1 << 20


class ChildDied(Exception):
    """Says how."""

    def __init__(self, code: int) -> None:
        super().__init__(how_it_ended(code))
        self.was_asked = code == 0
        self.was_killed = code in (-signal.SIGKILL, -signal.SIGTERM)


class ChildProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.pid = process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def ask(self, **fields: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        line = b""
        if not self._process.stdin.is_closing():
            self._process.stdin.writelines(message_parts(fields))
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

    def ask_to_end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()

    async def death(self) -> ChildDied:
        return ChildDied(await self._process.wait())


@contextlib.asynccontextmanager
async def child_process(module: str) -> AsyncIterator[ChildProcess]:
    """Runs `python -m module` until the block ends. A child keeps nothing worth saving, so it is simply killed."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # a file in the working directory must not shadow a library
        "-m",
        module,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=_MAX_LINE_BYTES,
        env={**os.environ, **ONE_THREAD},
        start_new_session=True,  # Ctrl-C reaches the launcher alone
    )
    try:
        yield ChildProcess(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
