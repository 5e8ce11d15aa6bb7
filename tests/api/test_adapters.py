"""A new wire format is one class, and the server does the rest for it."""

import asyncio
import json
from pathlib import Path

import pytest

from baton.api.adapters import load_adapters, serves
from baton.api.app import Access
from baton.cluster.large_bodies import LargeBodyHelpers
from baton.router.settings import Observing, RouterSettings
from tests.api.harness import ScriptedServer, input_processor_of
from tests.api.plain_format import PlainAdapter
from tests.support.requests import HELLO


@pytest.fixture
def plain_format():
    serves("/plain")(PlainAdapter)
    yield
    del load_adapters()["/plain"]


def test_a_new_format_is_answered_whole_and_streamed(tiny, plain_format):
    server = ScriptedServer(tiny)
    server.reply = "q"
    status, text = server.post("/plain", {"say": "Hello", "heat": 0.25})
    (request,) = server.received
    assert (status, json.loads(text)) == (200, {"said": "q", "read": len(request.prompt), "end": "stop"})
    assert request.params.temperature == 0.25
    assert server.post("/plain", {"say": "Hello", "live": True}) == (200, "event: text\ndata: q\n\nevent: over\n\n")


def test_a_new_format_has_its_own_errors(tiny, plain_format):
    server = ScriptedServer(tiny)
    assert server.post("/plain", {}) == (400, '{"trouble":"say: Field required"}')
    assert json.loads(server.post("/v1/completions", {})[1])["error"]["param"] == "prompt"
    server.reply, server.failure = "q", "it broke"
    assert server.post("/plain", {"say": "a"}) == (500, '{"trouble":"it broke"}')
    streamed = "event: text\ndata: q\n\nevent: trouble\ndata: it broke\n\n"
    assert server.post("/plain", {"say": "a", "live": True}) == (200, streamed)
    status, text = ScriptedServer(tiny, access=Access(api_key="key")).post("/plain", {"say": "a"})
    assert (status, list(json.loads(text))) == (401, ["trouble"])


def test_a_new_format_is_logged(tiny, tmp_path, plain_format):
    server = ScriptedServer(tiny, RouterSettings(observing=Observing(request_log=str(tmp_path / "log"))))
    server.post("/plain", {"say": "a"})
    server.server.observer.close()
    line = json.loads((tmp_path / "log").read_text())
    assert (line["path"], line["body"]) == ("/plain", {"say": "a", "request_id": server.received[0].label})


def test_any_format_is_prepared_in_the_helper_process_when_its_body_is_large(tiny, plain_format, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # the helper has to import the format
    helpers = LargeBodyHelpers(input_processor_of(tiny))
    server = ScriptedServer(tiny, large_bodies=helpers)
    bodies = {
        "/plain": {"say": "Hello"},
        "/v1/completions": {"prompt": "Hello", "echo": True, "seed": 1, "request_id": "r"},
        "/v1/chat/completions": {"messages": HELLO, "seed": 1, "request_id": "r"},
        "/tokenize": {"prompt": "Hello"},
    }

    def comparable(status, text):
        return status, json.loads(text) | {"created": None}

    async def post_padded():
        running = asyncio.ensure_future(helpers.run())
        try:
            return [await server.post_async(path, json.dumps(b).encode() + b" " * 2**20) for path, b in bodies.items()]
        finally:
            running.cancel()
            await asyncio.wait([running])

    small = [comparable(*server.post(path, body)) for path, body in bodies.items()]
    monkeypatch.setattr(server.input_processor, "check_model", None)  # so that preparing a body here fails
    assert [comparable(*answer) for answer in asyncio.run(post_padded())] == small
    assert {status for status, _ in small} == {200}
