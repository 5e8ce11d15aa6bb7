"""Fewer, larger writes for streams that pass through Serve's proxy."""

import asyncio

from starlette.types import Message, Send

SECONDS_PER_STREAM = 0.001  # about what one write costs the proxy and the replica
LONGEST_PAUSE_SECONDS = 0.1


class MergingSend:
    """An ASGI `send` that paces a stream's writes, and sends the chunks that arrive in between as one.

    Serve's own `send` only queues, so it gives no back pressure however far behind the proxy falls.
    """

    def __init__(self, send: Send, open_streams: "set[MergingSend]") -> None:
        self._send = send
        self._open_streams = open_streams
        self._waiting: list[bytes] = []
        self._pacer: asyncio.Task[None] | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            await self._send(message)
        elif not message.get("more_body"):
            self.close()
            await self._send({**message, "body": b"".join([*self._waiting, message.get("body", b"")])})
        elif self._pacer:
            self._waiting.append(message["body"])
        else:
            self._open_streams.add(self)
            self._pacer = asyncio.create_task(self._pace())
            await self._send(message)

    def close(self) -> None:
        self._open_streams.discard(self)
        if self._pacer:
            self._pacer.cancel()

    async def _pace(self) -> None:
        while True:
            await asyncio.sleep(min(len(self._open_streams) * SECONDS_PER_STREAM, LONGEST_PAUSE_SECONDS))
            if not self._waiting:
                self._pacer = None
                return
            body, self._waiting = b"".join(self._waiting), []
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
