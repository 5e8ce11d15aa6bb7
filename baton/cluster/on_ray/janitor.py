"""A process that cleans Ray up after a launcher that was killed outright, which closes its standard input."""

import contextlib
import json
import os
import select
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from subprocess import DEVNULL

import psutil

from baton.processes import start_child

_EXIT_SECONDS = 10.0
_LONGEST_POLL_SECONDS = 10.0


@contextlib.contextmanager
def janitor(**targets: str) -> Iterator[None]:
    """Runs a janitor during the block, for a private Ray's `folder` or the `address` of a Ray with our Serve."""
    argument = json.dumps({**targets, "launcher": os.getpid()})
    with start_child(__name__, argument, stdout=DEVNULL, stderr=DEVNULL) as child:
        try:
            yield
        finally:
            child.kill()


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    known = set(processes)
    for process in list(known):
        with contextlib.suppress(psutil.Error):
            known.update(process.children(recursive=True))
    return known


def end_processes(processes: Iterable[psutil.Process]) -> None:
    """Kills the processes and waits for them. A zombie counts as dead, since an orphan may be reaped late."""
    living, deadline = list(processes), time.monotonic() + _EXIT_SECONDS
    while (living := list(filter(_kill_if_alive, living))) and time.monotonic() < deadline:
        time.sleep(0.02)


def _kill_if_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        process.kill()  # psutil refuses if the pid has since become another process's
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _follow_descendants(pid: int) -> set[psutil.Process]:
    """Waits for the launcher to die, and returns its descendants. Some of Ray's would outlive it by a minute."""
    launcher, began = psutil.Process(pid), time.monotonic()
    known: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], min(_LONGEST_POLL_SECONDS, (time.monotonic() - began) / 20 + 0.1))[0]:
        with contextlib.suppress(psutil.Error):
            known = {each for each in known if each.is_running()} | set(launcher.children(recursive=True))
    return known - {psutil.Process()}


def main() -> None:
    targets = json.loads(sys.argv[1])
    if "folder" in targets:
        end_processes(with_descendants(_follow_descendants(targets["launcher"])))
        shutil.rmtree(targets["folder"], ignore_errors=True)
    else:
        sys.stdin.read()
        import ray
        from ray import serve

        ray.init(targets["address"], log_to_driver=False)
        serve.shutdown()


if __name__ == "__main__":
    main()
