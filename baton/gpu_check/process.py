"""One part's child process, as its parent sees it. A CUDA fault spoils a whole process, and a kernel can hang."""

import contextlib
import json
import os
import signal
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

from baton.gpu_check.parts import Options, Part
from baton.gpu_check.report import FAILED, PASSED, Outcome
from baton.lifeline import message_parts
from baton.processes import ChildDied, start_child

_KEPT_OUTPUT_CHARS = 12_000
_GRACE_SECONDS = 2  # to print its stacks, and then to die. One that is stuck in the driver may never


class PartProcess:
    def __init__(self, part: Part, options: Options, folder: Path) -> None:
        """`folder` is shared by all parts."""
        self.part, self.started = part, time.monotonic()
        self._findings, self._output = (folder / f"{part.name}.{kind}" for kind in ("jsonl", "log"))
        with self._findings.open("wb") as findings, self._output.open("wb") as output:
            self._child = start_child("baton.gpu_check.child", stdout=findings, stderr=output, bufsize=0)
        order = {"part": asdict(part), "options": asdict(options), "folder": str(folder)}
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.writelines(message_parts(order))

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def stop(self) -> None:
        """Ends the child, which prints its stacks first, and whatever it has started."""
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_GRACE_SECONDS)
        assert self._child.stdin
        self._child.stdin.close()

    def outcome(self, cut_short: tuple[str, str] | None = None) -> Outcome:
        """Stops the child. `cut_short` is the verdict and reason of one that had not ended, unless a check failed."""
        self.stop()
        lines = [json.loads(line) for line in self._findings.read_text().split("\n")[:-1]]
        findings, code = [line for line in lines if "name" in line], self._child.returncode
        failed = [finding["name"] for finding in findings if finding["passes"] is False]
        output = self._output.read_text(errors="replace")
        if cut_short:
            verdict, reason = FAILED if failed else cut_short[0], cut_short[1]
        elif code or len(findings) == len(lines):  # its last line says that it got to the end
            verdict, reason = FAILED, f"its process {ChildDied(code)}"
            if code > 0 and output.strip():  # as when torch does not import
                reason += f": {output.strip().splitlines()[-1]}"
        elif not findings:
            verdict, reason = FAILED, "it checked nothing"
        else:
            verdict, reason = FAILED if failed else PASSED, ", ".join(failed)
        if len(output) > _KEPT_OUTPUT_CHARS:  # whole lines, since a part of a private name would not be recognized
            output = output[-_KEPT_OUTPUT_CHARS:].partition("\n")[2]
        return Outcome(self.part.name, verdict, reason, round(time.monotonic() - self.started, 1), findings, output)
