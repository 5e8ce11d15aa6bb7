"""The real HTTP server and lifecycle in the test's own process, over workers that reply with scripted tokens."""

import asyncio
import json
import time
from types import SimpleNamespace

from baton.api.app import Access, HttpServer
from baton.frontend.input_processor import InputProcessor, InputSettings
from baton.models.config import read_model_config
from baton.protocol import messages as m
from baton.protocol.codec import Codec
from baton.protocol.request import Failure, Token
from baton.router.lifecycle import Lifecycle
from baton.router.settings import PHASES, RouterSettings
from baton.router.state import WorkerState


def input_processor_of(folder, template=None, tool_parser="auto", generation_config="auto"):
    settings = InputSettings("m", folder, folder, template, {}, "auto", False, tool_parser, "auto", generation_config)
    return InputProcessor(settings, read_model_config(folder))


class ScriptedServer:
    """Every choice is answered with the text in `reply`. With `failure`, that error takes the place of its end."""

    def __init__(self, folder, settings=None, access=None, large_bodies=None):
        self.reply, self.failure = "Hi", None
        self.received = []  # each request, as a worker decoded it
        self.input_processor = input_processor_of(folder)
        self.lifecycle = Lifecycle(settings := settings or RouterSettings(request_timeout=60), self._on_message)
        connections = SimpleNamespace(lifecycle=self.lifecycle)
        self.server = HttpServer(settings, connections, self.input_processor, self, large_bodies, access or Access())
        self.server.is_open = True
        self.add_worker("first")

    def add_worker(self, numerics_id):
        welcome = m.Welcome(0, "", "", "", numerics_id, "", 32, "", b"", 999, 999, 999, 8, False)
        self.lifecycle.worker_joined(
            WorkerState(m.Peer(numerics_id, "", 0, b""), frozenset(PHASES), welcome), time.monotonic()
        )

    async def settle(self, grammar):
        return grammar

    async def validate(self, schema, answer):
        pass

    def post(self, path, body):
        return asyncio.run(self.post_async(path, body))

    async def post_async(self, path, body):
        """Returns the status and the text of the response."""
        inbox, sent = asyncio.Queue(), []
        inbox.put_nowait(
            {"type": "http.request", "body": body if isinstance(body, bytes) else json.dumps(body).encode()}
        )

        async def send(message):
            sent.append(message)

        await self.server.app({"type": "http", "method": "POST", "path": path, "headers": []}, inbox.get, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()

    def _on_message(self, worker_id, message):
        if not isinstance(message, m.Generate):
            return
        codec = Codec("secret")
        self.received.append(request := codec.decode(codec.encode(message))[1].request)
        ids = self.input_processor.tokenizer.encode_plain(self.reply)
        tokens = [
            Token(
                request.id, index, token, "stop" if index + 1 == len(ids) and not self.failure else None, choice=choice
            )
            for index, token in enumerate(ids)
            for choice in range(request.params.n)
        ]
        report = m.Report(tokens=tokens, failures=[Failure(request.id, self.failure, 500)] if self.failure else [])
        worker = self.lifecycle.workers[worker_id]
        asyncio.get_running_loop().call_soon(self.lifecycle.on_report, worker, report, time.monotonic())
