"""`--launch`: keeps a `baton serve` running at each local URL, for as long as the router runs."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from baton.api.http import open_port, show_address
from baton.cluster.locate_worker import locate_worker
from baton.cluster.secret import cluster_secret
from baton.cluster.start_stop import StartClock
from baton.cluster.tasks import RestartBackoff, run_together
from baton.config.schema import Address
from baton.config.url_plan import UrlPlan
from baton.errors import SetupError
from baton.processes import ChildDied, child_process

_STOP_SECONDS = 10


async def _run_server(name: str, settings: dict[str, Any]) -> str:
    """Runs one `baton serve`, which restarts its own worker, and returns why it ended."""
    async with child_process("baton.cli.url_server", one_thread=False) as child:
        try:
            return f"{name}: {(await child.ask(name=name, settings=settings))['error']}"
        except ChildDied as death:
            return f"{name} {death}"
        finally:
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.death(), _STOP_SECONDS)


@contextlib.contextmanager
def servers_running(plan: UrlPlan, clock: StartClock) -> Iterator[None]:
    """Runs the plan's servers during the block, which begins once each has a worker to offer.

    A server's first start must succeed. After that, it is restarted whenever it ends.
    """
    for address in plan.servers:
        try:
            open_port(*address).close()
        except SetupError as error:
            raise SetupError(f"--launch cannot start {show_address(*address)}: {str(error).split(';')[0]}") from None
    print(plan.summary, flush=True)
    secret = cluster_secret(True, plan.router.cluster_secret_file)
    answered: set[Address] = set()
    stop: Future[None] = Future()

    async def supervise(address: Address) -> None:
        backoff = RestartBackoff()
        while True:
            problem = await _run_server(show_address(*address), plan.servers[address])
            if address not in answered:
                raise SetupError(problem)
            await backoff.wait(problem)

    async def supervise_all() -> None:
        await run_together(asyncio.wrap_future(stop), *map(supervise, plan.servers))

    def locate(address: Address) -> object:
        if supervising.done():
            supervising.result()
        return locate_worker(*address, secret)

    with ThreadPoolExecutor(1) as thread:  # the main thread is the router's
        supervising = thread.submit(asyncio.run, supervise_all())
        try:
            for address in plan.servers:
                clock.wait_for(show_address(*address), partial(locate, address))
                answered.add(address)
            yield
        finally:
            stop.cancel()
