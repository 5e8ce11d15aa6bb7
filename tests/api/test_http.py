"""The router's port."""

import asyncio
import contextlib
import socket

import uvloop

from baton.api.http import copies_for_bursts, open_port


def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_the_loop():
    transports = []

    class Noting(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    async def accept_for(turns):
        async with contextlib.AsyncExitStack() as stack:
            for copy in copies_for_bursts(listener := open_port("127.0.0.1", 0)):
                await stack.enter_async_context(await asyncio.get_running_loop().create_server(Noting, sock=copy))
            for _ in range(64):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            for _ in range(turns):
                await asyncio.sleep(0)
            for transport in transports:
                transport.close()
            return len(transports)

    assert uvloop.run(accept_for(16)) == 64
