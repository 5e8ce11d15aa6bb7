"""Runs the ranks that an instance has on a node other than its leader's. Each lasts as long as its `tunnel`."""

import asyncio
import contextlib
import socket
from dataclasses import asdict
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from baton.distributed.links import RankLinks, open_links
from baton.distributed.tunnel import DATA, END, PIECE_BYTES, START, keep_alive
from baton.errors import first_line
from baton.host import is_stopped
from baton.processes import ChildProcess, child_process
from baton.protocol import sockets
from baton.runner.settings import EngineSettings

_PROBE_SECONDS = 0.25


class NodeAgent:
    def __init__(self, settings: EngineSettings, threads: int) -> None:
        """`settings` were planned on this node, so they have its own folders and devices."""
        self._settings, self._threads, nodes = settings, threads, settings.nodes
        options = keep_alive(nodes.silence_seconds) | {zmq.ROUTER_MANDATORY: 1}  # sending to a gone tunnel then raises
        key = bytes.fromhex(nodes.key)
        self._listener, port = sockets.listen(nodes.address, key, always_encrypts=True, options=options)
        self.address = nodes.address, port
        self._socket = zmq.asyncio.Socket.from_socket(self._listener)
        self._instance = ""
        self._ending: list[asyncio.Task[None]] = []  # of earlier instances' ranks
        self._unclaimed: dict[int, RankLinks] = {}
        self._ranks: dict[bytes, tuple[asyncio.Task[None], asyncio.StreamWriter]] = {}  # by their tunnels' routes

    async def serve(self) -> None:
        try:
            while True:
                route, kind, data = await self._socket.recv_multipart()
                if kind == START:
                    await self._start(route, msgspec.json.decode(data))
                elif route in self._ranks and not (writer := self._ranks[route][1]).is_closing():
                    writer.write(data)
        finally:
            self._end_instance()
            await asyncio.gather(*self._ending, return_exceptions=True)
            self._listener.close()

    async def _start(self, route: bytes, setup: dict[str, Any]) -> None:
        with contextlib.suppress(zmq.ZMQError):  # the tunnel has gone again
            await self._socket.send_multipart([route, DATA, b""])
            if setup["instance"] != self._instance:  # the worker has restarted
                self._end_instance()
                self._instance = setup["instance"]
                self._unclaimed = open_links(self._settings.parallel, self._settings.ranks_beside(setup["rank"]))
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=PIECE_BYTES)
            running = self._run(route, setup, self._unclaimed.pop(setup["rank"]), theirs, reader)
            self._ranks[route] = asyncio.create_task(running), writer

    def _end_instance(self) -> None:
        self._ending = [task for task in self._ending if not task.done()]
        for task, writer in self._ranks.values():
            task.cancel()
            self._ending.append(task)
            writer.close()
        for links in self._unclaimed.values():
            links.close()
        self._ranks, self._unclaimed = {}, {}

    async def _run(
        self,
        route: bytes,
        setup: dict[str, Any],
        links: RankLinks,
        channel: socket.socket,
        reader: asyncio.StreamReader,
    ) -> None:
        leaders = setup["settings"]
        settings = asdict(self._settings) | {"num_blocks": leaders["num_blocks"]}
        settings["first_weights"] = leaders["first_weights_source"]
        own = {"settings": settings, "threads": self._threads, "channel": channel.fileno(), "links": asdict(links)}
        with contextlib.suppress(zmq.ZMQError):  # the tunnel has gone, so the rank is killed
            async with contextlib.AsyncExitStack() as stack:
                try:
                    if self._ending:  # they hold the memory, and on a GPU may take long to give it back
                        await asyncio.wait(self._ending)
                    starting = child_process("baton.distributed", pass_fds=[channel.fileno(), *links.descriptors])
                    child = await stack.enter_async_context(starting)
                except OSError as error:
                    await self._socket.send_multipart([route, END, f"did not start: {first_line(error)}".encode()])
                    return
                finally:
                    channel.close()
                    links.close()
                child.tell(**setup | own)
                end = await self._pass_on(child, reader, route)
                await self._socket.send_multipart([route, END, end.encode()])

    async def _pass_on(self, child: ChildProcess, reader: asyncio.StreamReader, route: bytes) -> str:
        """Sends what the rank writes, and returns how it ended. Empty messages find out whether its tunnel lives."""
        stopped_seconds = 0.0
        with contextlib.suppress(ConnectionError):
            while not reader.at_eof():
                data = b""
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PROBE_SECONDS):
                        data = await reader.read(PIECE_BYTES)
                await self._socket.send_multipart([route, DATA, data])
                # The leader cannot see this, and has no step to watch while it starts.
                stopped_seconds = stopped_seconds + _PROBE_SECONDS if not data and is_stopped(child.pid) else 0.0
                if stopped_seconds > self._settings.nodes.silence_seconds:
                    return "is frozen"
        return str(await child.death())
