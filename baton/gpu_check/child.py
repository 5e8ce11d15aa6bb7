"""As a program: runs one part, and sends each finding to its parent at once."""

import faulthandler
import os
import pkgutil
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.gpu_check.parts import Finding, Options
from baton.lifeline import Lifeline


def main() -> None:
    lifeline = Lifeline()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where it hung
    order = lifeline.receive()

    from baton.gpu_check.context import guarded

    for finding in guarded("", _findings(order)):
        lifeline.send(**finding._asdict())
    lifeline.send(is_done=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # after a CUDA fault, torch's destructors may hang


def _findings(order: dict[str, Any]) -> Iterator[Finding]:
    import torch

    from baton.gpu_check.context import Context
    from baton.kernels.gpu.backend import open_device

    options, part = Options(**order["options"]), order["part"]
    device = open_device(options.gpu)
    # Beside other parts, the tiles' times would be noise, and a worker might later reuse the choice.
    device.can_time = device.can_time and part["is_timed"]
    with device.active(), torch.no_grad():
        yield from pkgutil.resolve_name(part["function"])(
            Context(options, device, Path(order["folder"])), *part["args"]
        )


if __name__ == "__main__":
    main()
