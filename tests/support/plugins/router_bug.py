"""Runs `baton`, with a bug in a router's background task that a file named `bug-MODEL` sets off."""

import asyncio
from pathlib import Path

from baton.__main__ import main
from baton.cluster.router_process import RouterProcess


async def bug(name):
    while not Path(f"bug-{name}").exists():
        await asyncio.sleep(0.05)
    raise KeyError("on purpose")


def with_bug(self, plan, *args, init=RouterProcess.__init__, **options):
    init(self, plan, *args, **options)
    self.tasks.start(bug(plan.files.name))


if __name__ == "__main__":
    RouterProcess.__init__ = with_bug
    main()
