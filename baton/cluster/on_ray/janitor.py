"""Clears up after a launcher that was killed outright. Until then it only waits, and imports nothing."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

_LAST_WRITES_SECONDS = 3.0  # Ray's processes die with the launcher, and log as they do


@contextlib.contextmanager
def janitor(**orders: str) -> Iterator[int]:
    """Takes a `folder` to remove, or the `address` of a Ray whose Serve is to be shut down. Gives its pid."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps(orders)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as child:
        try:
            yield child.pid
        finally:
            child.kill()


def main() -> None:
    orders = json.loads(sys.argv[1])
    sys.stdin.read()
    if "folder" in orders:
        time.sleep(_LAST_WRITES_SECONDS)
        shutil.rmtree(orders["folder"], ignore_errors=True)
    else:
        import ray
        from ray import serve

        ray.init(orders["address"], log_to_driver=False)
        serve.shutdown()


if __name__ == "__main__":
    main()
