"""One cluster with an API key and a short queue: what it refuses, and what a bad client or peer costs."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import zmq

from baton.protocol import sockets
from baton.protocol.codec import MAX_FRAME_BYTES, Codec
from baton.protocol.messages import Hello, Locate, Welcome
from tests.end_to_end.commands import assert_one_line, run_here
from tests.end_to_end.operator_calls import Metrics
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, frozen, wait_until

KEY, SECRET = "key-of-the-tests", "the secret of this test's cluster"


@pytest.fixture(scope="module")
def guarded(tiny, registered, tmp_path_factory):
    settings = {"max_queued_requests": 3, "worker_timeout_seconds": 240, "cors_origins": "*", **registered}
    with Server.cluster(tmp_path_factory.mktemp("guarded"), tiny, {"BATON_API_KEY": KEY}, **settings) as server:
        yield server.ready(KEY)


def test_the_key_covers_every_route_but_health(guarded, monkeypatch):
    gets = ["/v1/models", "/v1/models/x", "/version", "/cluster_info", "/health/../cluster_info", "/absent"]
    posts = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
    for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
        monkeypatch.setattr(guarded, "headers", headers)
        assert {guarded.http(path)[0] for path in gets} | {guarded.http(path, {})[0] for path in posts} == {401}
        assert guarded.http("/health")[0] == 200 and guarded.http("/join", b"")[0] == 404
        assert guarded.http("/") == guarded.http("/dashboard") and "<script>" in guarded.http("/")[1]
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()
    monkeypatch.setattr(guarded, "headers", {"Authorization": f"bearer {KEY}"})
    assert guarded.http("/version")[0] == 200
    assert Metrics(guarded)("refusals_total", status="401") == 4 * len(gets + posts) + 1


def test_no_key_or_prompt_shows_in_a_log_or_a_command_line(guarded):
    for more in ({}, {"logits_processors": ["broken"]}, {"max_tokens": 10**9}, {"guided_regex": "canary("}):
        guarded.http("/v1/completions", {"prompt": "the canary sings", **more})
    shown = guarded.output + " ".join(word for child in guarded.children() for word in child.cmdline())
    assert "canary" not in shown and KEY not in shown


def test_excess_gets_a_429_before_any_prefill(guarded):
    (context,) = guarded.workers("context")
    with ThreadPoolExecutor() as clients, frozen(context["pid"]):
        queued = [clients.submit(guarded.complete, prompt=[stem] * 10, cache_salt="queued") for stem in (5, 6, 7)]
        wait_until(lambda: guarded.router_info()["queued_prompts"] == 3, "the queue is full")
        with pytest.raises(openai.RateLimitError, match="max_queued_requests") as refusal:
            guarded.client.completions.create(model=guarded.model, prompt="one too many", stream=True)
    assert all(answer.result() for answer in queued)
    assert int(refusal.value.response.headers["Retry-After"]) >= 1 == guarded.router_info()["refusals"]
    assert guarded.total("prompt_tokens_computed") == context["prompt_tokens_computed"] + 30


def test_a_request_ends_at_its_deadline(guarded):
    with frozen(guarded.workers("generation")[0]["pid"]):
        status, text = guarded.http("/v1/completions", {"prompt": "x", "request_timeout": 0.1})
    assert status == 504 and "request_timeout" in text
    guarded.wait_until_idle()
    assert guarded.http("/v1/completions", {"prompt": "x", "request_timeout": 0})[0] == 400


def test_a_client_that_stops_reading_holds_no_batch_slot_and_misses_nothing(guarded, plain):
    body = {
        "prompt": "x",
        "n": 8,
        "max_tokens": 1500,
        "logprobs": 20,
        "ignore_eos": True,
        "seed": 1,
        "return_token_ids": True,
    }
    data, url = json.dumps({**body, "stream": True}).encode(), urlsplit(guarded.url)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client.connect(("127.0.0.1", url.port))
        head = f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data)
        wait_until(lambda: guarded.router_info()["paused_prompts"], "its request is paused")
        guarded.wait_until_idle()
        assert guarded.complete(prompt="another client")["choices"]
        events = [json.loads(line[6:])["choices"][0] for line in client.makefile("rb") if line.startswith(b"data: {")]
    for choice in plain.complete(**{**body, "logprobs": None})["choices"]:
        assert [event["token_ids"][0] for event in events if event["index"] == choice["index"]] == choice["token_ids"]


def test_bad_frames_are_dropped_and_counted(guarded):
    (worker,) = guarded.workers("context")
    frames = [
        b"",
        b"\0\2" + bytes(100),
        Codec("not the cluster's secret").encode(Hello("")),
        bytes(MAX_FRAME_BYTES + 1),
    ]
    with sockets.connect(worker["host"], worker["port"], b"", False) as link:
        for frame in frames:
            link.send(frame)
        wait_until(lambda: guarded.total("bad_frames") == len(frames), "they are counted")
        assert not link.poll(0)
        link.send(bytes(2 * MAX_FRAME_BYTES + 1))
        wait_until(lambda: guarded.total("closed_links", "context") > worker["closed_links"], "its link is closed")
    assert guarded.complete(prompt="x")["choices"] and guarded.router_info()["failovers"] == 0


def test_listening_beyond_loopback_needs_a_key_or_a_setting(tiny, tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("hostname: 0.0.0.0")
    check = ["check", "-c", tmp_path / "c.yaml", "--model", tiny]
    assert_one_line(run_here("serve", tiny, "--host", "0.0.0.0", "--port", 0), "--allow_unauthenticated")
    assert_one_line(run_here(*check, "--api_key", "two words"), "no spaces")
    assert run_here(*check, "--allow-unauthenticated").returncode == 0
    with monkeypatch.context() as patch:
        patch.setenv("BATON_API_KEY", KEY)
        assert run_here(*check).returncode == 0
    for value in ("1234567", "*k1234567"):
        (tmp_path / "c.yaml").write_text(f"api_key: {value}")
        assert_one_line(done := run_here(*check), "in quotes")
        assert "1234567" not in done.stderr


def assert_refused(link, frame):
    """ZMQ either dials again after a failed handshake, or closes the link for good, perhaps before it is watched."""

    def has_ended():
        try:
            link.send(frame)
        except zmq.Again:
            return True
        return ends.poll(0)

    with sockets.disconnections_of(link) as ends:
        wait_until(has_ended, "the handshake fails")
        link.disable_monitor()
    assert not link.poll(0)


@pytest.mark.slow
def test_links_beyond_loopback_are_encrypted_and_the_secret_stands_in_for_the_key(tiny, plain, tmp_path):
    (tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    (tmp_path / "zmq.yaml").write_text("cache_transceiver_config: {backend: zmq}")
    flags = [
        "--host",
        "0.0.0.0",
        "--port",
        0,
        "--config",
        tmp_path / "zmq.yaml",
        "--cluster_secret_file",
        tmp_path / "secret",
    ]
    with (
        Server(tmp_path / "a", "serve", tiny, *flags, env={"BATON_API_KEY": KEY}) as context,
        Server(tmp_path / "b", "serve", tiny, *flags, env={"BATON_API_KEY": KEY}) as generation,
    ):
        roles = {
            "context_servers": {"urls": [context.ready(KEY).url]},
            "generation_servers": {"urls": [generation.ready(KEY).url]},
        }
        with Server.cluster(tmp_path, tiny, {"BATON_CLUSTER_SECRET": SECRET}, **roles) as router:
            body = {**EXACT, "prompt": "secret " * 40, "seed": 1, "ignore_eos": True}
            assert bits(router.ready().complete(**body)) == bits(plain.complete(**body))
            assert router.total("blocks_received") > 0 and all(worker["is_encrypted"] for worker in router.workers())
            processes = [*context.children(), psutil.Process(context.process.pid), psutil.Process(router.process.pid)]
            assert SECRET not in context.output + router.output + repr([process.cmdline() for process in processes])

        assert context.http("/join", Codec("another secret entirely").encode(Locate()))[0] == 403
        codec, port = Codec(SECRET), context.workers("context")[0]["port"]
        for key, is_encrypted in [(codec.link_key, False), (bytes(range(32)), True)]:
            with sockets.connect("127.0.0.1", port, key, is_encrypted) as link:
                assert_refused(link, codec.encode(Hello("")))
        with sockets.connect("127.0.0.1", port, codec.link_key, True) as link:
            link.send(codec.encode(Hello("")))
            assert isinstance(codec.decode(link.recv())[1], Welcome)
        context.process.kill()  # or its drain would wait for that session to expire
