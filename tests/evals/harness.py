"""Runs the commands, against real servers or a scripted one."""

import asyncio
import contextlib
import io
import json
import threading
from dataclasses import dataclass
from pathlib import Path

import click
from aiohttp import web

from baton.cli.main import baton
from baton.errors import SetupError


@dataclass
class Ran:
    code: int
    printed: str
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    @property
    def samples(self):
        return [json.loads(line) for line in (self.folder / "samples.jsonl").read_text().splitlines()]

    def verdict(self, target, task):
        (found,) = (each for each in self.results["verdicts"] if (each["target"], each["task"]) == (target, task))
        return found

    def trials(self, target=0):
        return self.results["targets"][target]["trials"]


def run(command, folder, *args):
    """In this process, which saves the imports."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            baton.main([command, "--out", str(folder), *map(str, args)], standalone_mode=False)
    except SystemExit as ending:
        return Ran(ending.code, printed.getvalue(), folder)
    raise AssertionError("the command gave no exit code")


def refusal(command, folder, *args):
    try:
        run(command, folder, *args)
    except click.ClickException as error:
        return error.format_message()
    except SetupError as error:
        return str(error)
    raise AssertionError("it was not refused")


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


class Scripted:
    """A server on loopback. `answer(body, request)` replies to each completion; a dict is sent as JSON."""

    def __init__(self, answer=None, key=None, files=None):
        self.answer, self.key, self.files = answer, key, files or {}
        self.bodies, self.fetched = [], []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "scripted"}]})
        if request.path in self.files:
            self.fetched.append(request.path)
            return web.Response(body=self.files[request.path])
        if not request.path.endswith("/completions"):
            return web.Response(status=404)
        self.bodies.append(body := await request.json())
        reply = await self.answer(body, request)
        return web.json_response(reply) if isinstance(reply, dict) else reply


def overloaded():
    return web.json_response({"error": {"message": "busy"}}, status=429, headers={"Retry-After": "0"})
