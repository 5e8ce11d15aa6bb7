"""The router's port."""

import asyncio
import contextlib
import socket

import pytest
import uvloop

from baton.api.http import copies_for_bursts, open_port, reserve_port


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


def test_a_reserved_port_stays_taken_until_the_process_that_it_is_kept_for_listens():
    address = (listener := open_port("127.0.0.1", 0)).getsockname()
    with reserve_port(listener):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        successor = socket.create_server(address, reuse_port=True)
    with successor, socket.create_connection(address) as client, successor.accept()[0] as accepted:
        assert accepted.getpeername() == client.getsockname()
