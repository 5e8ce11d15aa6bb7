"""Clears up after a launcher that was killed outright. It learns of that from the end of a pipe."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator

import psutil

_EXIT_SECONDS = 10.0
_SLOWEST_LOOK_SECONDS = 10.0


@contextlib.contextmanager
def janitor(**orders: str) -> Iterator[None]:
    """Takes the `folder` of a private Ray, or the `address` of a Ray whose Serve is to be shut down."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps({**orders, "launcher": os.getpid()})]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as child:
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
    """Returns once they are dead. An orphan stays a zombie for as long as the system takes to reap it."""
    living, deadline = list(processes), time.monotonic() + _EXIT_SECONDS
    while (living := list(filter(_kill_if_alive, living))) and time.monotonic() < deadline:
        time.sleep(0.02)


def _kill_if_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        process.kill()  # psutil refuses if the pid has since become another process's
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _follow_descendants(pid: int) -> set[psutil.Process]:
    """Until the launcher dies. Some of Ray's processes would outlive it by a minute, as orphans."""
    launcher, began = psutil.Process(pid), time.monotonic()
    known: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], min(_SLOWEST_LOOK_SECONDS, (time.monotonic() - began) / 20 + 0.1))[0]:
        with contextlib.suppress(psutil.Error):
            known = {each for each in known if each.is_running()} | set(launcher.children(recursive=True))
    return known - {psutil.Process()}


def main() -> None:
    orders = json.loads(sys.argv[1])
    if "folder" in orders:
        end_processes(with_descendants(_follow_descendants(orders["launcher"])))
        shutil.rmtree(orders["folder"], ignore_errors=True)
    else:
        sys.stdin.read()
        import ray
        from ray import serve

        ray.init(orders["address"], log_to_driver=False)
        serve.shutdown()


if __name__ == "__main__":
    main()
