"""How the front picks a request's model, over scripted servers."""

import asyncio
import json
import os
import threading

import httpx2
import pytest
from starlette.responses import JSONResponse

from baton.api.app import model_card
from baton.api.front import Front
from baton.api.response_store import MemoryResponseStore
from baton.api.served_model import ServedModel
from baton.observe.request_log import RequestLog
from baton.router.scaling.members import Serving
from tests.api.harness import ScriptedServer

ORIGIN = "https://app.example"


def served(folder, name, product="text"):
    """A model whose app answers every request with its name and the body that it got."""

    async def app(scope, receive, send):
        await JSONResponse({"by": name, "body": (await receive())["body"].decode("latin-1")})(scope, receive, send)

    http = ScriptedServer(folder).server
    http.model_cards = lambda: {each: model_card(each) for each in (name, *http.serving.adapters)}
    return ServedModel((name,), product, http, app, has_opened=True)


@pytest.fixture
def models(tiny):
    return [served(tiny, "a"), served(tiny, "b"), served(tiny, "e", "embeddings")]


async def ask_async(models, path, body=None, key=None, keys=(None, None)):
    front = Front(models, MemoryResponseStore(0, 1), *keys, [ORIGIN])
    headers = {"Origin": ORIGIN} | ({"X-Api-Key": key} if key else {})
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(front), base_url="http://front") as client:
        return await client.request("GET" if body is None else "POST", path, content=content, headers=headers)


def ask(*args, **options):
    return asyncio.run(ask_async(*args, **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_reaches_the_model_that_it_names_unchanged(models, encoding):
    raw = '{"metadata": {"model": "a"}, "prompt": "é \\"model\\": \\"a\\"", "model": "b"}'.encode(encoding)
    answer = ask(models, "/v1/completions?model=a", raw)
    assert answer.json() == {"by": "b", "body": raw.decode("latin-1")}
    assert answer.headers["Access-Control-Allow-Origin"] == ORIGIN


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/completions", {"model": "x"}, 404, "this server has 'a', 'b', 'e'"),
        ("/v1/completions", {}, 400, "to choose among 'a', 'b'"),
        ("/tokenize", {"model": None}, 400, "to choose among 'a', 'b', 'e'"),
        ("/v1/rerank", {}, 400, "no model here gives scores"),
        ("/v1/completions", {"model": 1}, 400, "should be a valid string"),
        ("/v1/completions", [], 400, "must be a JSON object"),
        ("/v1/completions", b'{"model": "a"', 400, "not valid JSON"),
        ("/v1/completions", b'{"a":' + b"[" * 100_000, 400, "not valid JSON"),
        ("/cluster_info", None, 400, "add ?model=NAME"),
        ("/pause", {"model": "a"}, 400, "add ?model=NAME"),
        ("/cluster_info?model=x", None, 404, "this server has 'a', 'b', 'e'"),
    ],
    ids=range(11),
)
def test_a_request_with_no_one_model_is_told_why(models, path, body, status, named):
    answer = ask(models, path, body)
    assert answer.status_code == status and named in answer.json()["error"]["message"]


def test_an_error_has_its_apis_format(models):
    assert ask(models, "/v1/messages", {"model": "x"}).json()["error"]["type"] == "not_found_error"


def test_the_only_able_model_needs_no_name(models):
    assert ask(models, "/v1/embeddings", {}).json()["by"] == "e"
    assert ask(models[1:], "/v1/messages/count_tokens", {}).json()["by"] == "b"
    assert ask(models[:1], "/cluster_info").json()["by"] == "a"
    unread = ServedModel(("u",), None, failure="no files")
    assert ask([unread, models[0]], "/v1/completions", {}).json()["by"] == "a"
    assert "'u' has failed: no files" in ask([unread, models[0]], "/v1/embeddings", {}).text


def test_names_may_come_and_go(models):
    a, b, _ = (model.http.serving.adapters for model in models)
    b |= {"tuned": None, "a": None}
    assert [card["id"] for card in ask(models, "/v1/models").json()["data"]] == ["a", "b", "tuned", "e"]
    assert [ask(models, "/v1/completions", {"model": name}).json()["by"] for name in ("tuned", "a")] == ["b", "a"]
    a["tuned"] = None
    assert ask(models, "/v1/completions", {"model": "tuned"}).status_code == 409
    del a["tuned"], b["tuned"]
    assert ask(models, "/v1/models/tuned").status_code == 404


def test_no_name_is_shown_before_a_key(models):
    def status(path, key, body=None):
        return ask(models, path, body, key, ("client", "operator")).status_code

    for path in ("/v1/models", "/metrics", "/cluster_info", "/cluster_info?model=x", "/admin/workers", "/pause"):
        assert status(path, "wrong") == 401
    assert status("/admin/workers", "client") == status("/v1/models", "operator") == 401
    assert status("/v1/completions", "operator", {"model": "x"}) == 401
    for path in ("/admin/weights", "/pause"):
        assert (status(path, "operator", {"model": "a"}), status(f"{path}?model=b", "operator", {})) == (400, 200)
    assert ask(models, "/health", keys=("client", None)).json() == {"status": "ok"}
    assert (status("/health?model=a", None), status("/health?model=x", None)) == (200, 503)


def test_health_is_good_while_any_model_is_ready(models):
    models[0].fail("a cause")
    models[1].has_opened = False
    answer = ask(models, "/health")
    assert (answer.status_code, answer.json()["status"]) == (200, "degraded")
    assert [tuple(each.values()) for each in answer.json()["models"].values()] == [
        ("failed", "a cause"),
        ("starting", None),
        ("ready", None),
    ]
    assert [ask(models, f"/health?model={name}").status_code for name in "abex"] == [503, 503, 200, 404]
    models[2].http.is_open = False
    assert ask(models, "/health").status_code == 503


def test_a_paused_model_gets_its_requests_though_it_has_no_worker(models):
    http, models[0].worker_problem = models[0].http, lambda: "no worker takes requests"
    http._connections.lifecycle.workers.clear()
    assert ask(models, "/v1/completions", {"model": "a"}).status_code == 503
    http.serving.state = Serving(pause="wait")
    assert ask(models, "/v1/completions", {"model": "a"}).json()["by"] == "a"


def test_a_request_that_waits_for_a_failed_model_is_ended(models, monkeypatch):
    async def fails_and_hangs(*_):
        models[0].fail("a cause")
        await asyncio.Future()

    monkeypatch.setattr("baton.api.served_model._LAST_WORDS_SECONDS", 0)
    models[0].app = fails_and_hangs
    answer = ask(models, "/v1/completions", {"model": "a"})
    assert answer.status_code == 503 and "'a' has failed: a cause" in answer.text


def test_logs_that_share_a_pipe_write_whole_lines(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDWR), "rb") as pipe:
        logs, lines = [RequestLog(str(path)) for _ in range(2)], []
        (reader := threading.Thread(target=lambda: lines.extend(pipe.readline() for _ in range(10)))).start()
        for number in range(10):
            logs[number % 2].add("/", str(number), "", json.dumps({"prompt": str(number) * 300_000}).encode(), {})
        reader.join()
        for log in logs:
            log.close()
    assert sorted(json.loads(line)["body"]["prompt"] for line in lines) == [str(n) * 300_000 for n in range(10)]
