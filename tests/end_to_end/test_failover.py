"""Real workers that are killed, frozen or hung at an exact point of a stream."""

import contextlib
import functools
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.sabotage import BODIES, arm, pids, stream
from tests.support.conversations import APIS, ToolLoop
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, frozen, wait_until
from tests.support.tiny_model import some_tokens

pytestmark = pytest.mark.slow
NIXL = "nixl" if sys.platform == "linux" else "zmq"
# Each fault once, and with each transport where the source of a transfer is lost: (transport, moment, role, signal).
FAULTS = [
    (NIXL, "prefill", "context", "SIGSTOP"),
    (NIXL, "prefill", "generation", "SIGKILL"),
    (NIXL, "transfer", "context", "SIGKILL"),
    (NIXL, "transfer", "context", "SIGSTOP"),
    (NIXL, "transfer", "generation", "SIGSTOP"),
    (NIXL, "decode", "context", "SIGKILL"),
    (NIXL, "decode", "generation", "SIGSTOP"),
    ("zmq", "prefill", "context", "SIGKILL"),
    ("zmq", "prefill", "generation", "SIGSTOP"),
    ("zmq", "transfer", "context", "SIGKILL"),
    ("zmq", "transfer", "context", "SIGSTOP"),
    ("zmq", "transfer", "generation", "SIGKILL"),
    ("zmq", "decode", "context", "SIGSTOP"),
    ("zmq", "decode", "generation", "SIGKILL"),
]
CONTEXT_MAX_SEQ_LEN = 2048


@pytest.fixture(scope="module")
def clusters(tiny, registered, tmp_path_factory):
    """Returns the cluster for a transport, which starts when it is first asked for."""
    settings = {"max_num_tokens": 64, "worker_timeout_seconds": 3, "max_retries": 50, **registered}
    settings["context_servers"] = {"max_seq_len": CONTEXT_MAX_SEQ_LEN}
    with contextlib.ExitStack() as servers:

        @functools.cache
        def cluster(transport):
            folder, transfer = tmp_path_factory.mktemp(transport), {"backend": transport}
            server = Server.cluster(folder, tiny, cache_transceiver_config=transfer, **settings)
            return servers.enter_context(server).ready()

        yield cluster


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


@pytest.mark.parametrize(("transport", "moment", "role", "how"), list(dict.fromkeys(FAULTS)))
def test_a_client_cannot_see_a_fault(clusters, expected, transport, moment, role, how):
    cluster, index = clusters(transport), FAULTS.index((transport, moment, role, how))
    workers = pids(cluster)
    name, salt, number = list(BODIES)[index % len(BODIES)], str(index), getattr(signal, how)
    victim, before = workers[role], cluster.router_info()["failovers"]
    if moment == "transfer":  # stopped during the last chunk, it has pulled some blocks and not the rest
        arm(cluster, name, 0, workers["generation"], signal.SIGSTOP)
    else:
        arm(cluster, name, 40 if moment == "decode" else 0, victim, number)
    events = stream(cluster, name, salt)
    seen = [next(events)]
    if moment == "transfer":
        send(victim, number)
        if role == "context":
            send(workers["generation"], signal.SIGCONT)
    with ThreadPoolExecutor() as clients:
        others = {other: clients.submit(list, stream(cluster, other, salt)) for other in BODIES if other != name}
        assert seen + list(events) == expected[name]
        assert {other: answer.result() == expected[other] for other, answer in others.items()} == dict.fromkeys(
            others, True
        )
    wait_until(lambda: victim not in [worker["pid"] for worker in cluster.workers(role)], "it is given up")
    assert cluster.router_info()["failovers"] > before or (moment, role) == ("decode", "context")
    send(victim, signal.SIGCONT)
    assert pids(cluster)[role] != victim or how == "SIGSTOP"
    cluster.wait_until_idle()


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_an_agents_stream_shows_no_fault(clusters, plain, api):
    def events(server):
        lines = server.events(APIS[api], **body, request_id=api)
        return [re.sub(rb'[0-9a-f]{32}|_at":\d+|(cached|input)_tokens":\d+', b"", line) for line in lines]

    cluster, loop = clusters("zmq"), ToolLoop("Add.", functions=[BODIES["tools"]["tools"][0]["function"]])
    choice = "required" if api == "responses" else {"type": "any"}
    body = loop.body(api) | {"tool_choice": choice, "seed": 2, "max_tokens": 200, "logits_processors": ["sabotage"]}
    expected, before = events(plain), cluster.router_info()["failovers"]
    plan = [
        json.loads(cluster.http("/tokenize", loop.body("chat"))[1])["count"] + 100,
        pids(cluster)["generation"],
        signal.SIGKILL,
    ]
    (cluster.folder / f"sabotage-{api}.json").write_text(json.dumps(plan))
    assert events(cluster) == expected and len(expected) > 100 and cluster.router_info()["failovers"] > before


def test_a_hung_model_is_replaced_and_its_successor_takes_handoffs(clusters, expected):
    cluster = clusters(NIXL)
    hung, before = pids(cluster)["generation"], cluster.total("tokens_generated", "context")
    arm(cluster, "guided", 40, None)
    assert list(stream(cluster, "guided")) == expected["guided"]
    assert cluster.total("tokens_generated", "context") > before + 1  # it took the request over
    assert "no progress for 3 s" in cluster.output and pids(cluster)["generation"] != hung

    received = cluster.total("blocks_received")  # the stream has moved back, if it lasted until the restart
    cluster.complete(prompt="again", ignore_eos=True)
    assert cluster.total("blocks_received") == received + 1
    assert json.loads(cluster.http("/cluster_info")[1])["is_ready"]


def test_a_stand_ins_limits_cause_no_400(clusters):
    cluster = clusters(NIXL)
    with frozen(pids(cluster)["generation"]):
        wait_until(lambda: not cluster.workers("generation"), "it is given up")
        assert cluster.http("/v1/completions", {"prompt": some_tokens(CONTEXT_MAX_SEQ_LEN + 1)})[0] == 503


def test_a_long_step_is_not_taken_for_a_hang(real, tmp_path):
    settings = {"worker_timeout_seconds": 2, "context_servers": {"num_instances": 0}, "max_num_tokens": 4096}
    with Server.cluster(tmp_path, real, num_threads=1, **settings) as server:
        assert server.ready().complete(prompt=some_tokens(3000), max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.router_info()["failovers"] == 0


def test_streams_outlive_the_only_worker_and_a_request_that_kills_workers_fails(tiny, registered, expected, tmp_path):
    with Server.cluster(tmp_path, tiny, context_servers={"num_instances": 0}, max_retries=1, **registered) as server:
        arm(server.ready(), "n", 40, server.workers()[0]["pid"], signal.SIGKILL)
        assert list(stream(server, "n")) == expected["n"]
        assert server.router_info()["failovers"] == 1

        status, text = server.http("/v1/completions", {"prompt": "x", "logits_processors": ["poison"]})
        assert status == 502 and "lost its worker 2 time(s)" in text and "max_retries" in text
        wait_until(lambda: server.output.count("exited with code 3") == 2, "both deaths are reported")


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is Linux only")
def test_a_read_that_timed_out_changes_no_live_block_when_its_source_thaws(tiny, registered, plain, expected, tmp_path):
    settings = {
        "cache_transceiver_config": {"backend": "nixl"},
        "generation_servers": {"cache_transceiver_config": {"kv_transfer_timeout_ms": 2000}},
        "conditional_disagg_config": {"max_local_prefill_length": 400},
        "worker_timeout_seconds": 240,
    }
    with Server.cluster(tmp_path, tiny, {"UCX_TLS": "tcp"}, **settings, **registered) as server:
        workers = pids(server.ready())
        server.complete(prompt=some_tokens(401, 7), ignore_eos=True)  # so that the two are connected
        arm(server, "sampled", 0, workers["generation"], signal.SIGSTOP)
        events = stream(server, "sampled")
        seen = [next(events)]
        with frozen(workers["context"]):
            os.kill(workers["generation"], signal.SIGCONT)
            assert seen + list(events) == expected["sampled"]
            (generation,) = server.workers("generation")
            assert (
                generation["recomputed_requests"] >= 1
                and generation["used_blocks"] > 0 == generation["active_requests"]
            )
            # These would be given the read's blocks, were those not held back. The source thaws as they decode.
            bodies = [{**EXACT, "prompt": some_tokens(390, seed), "seed": 0, "ignore_eos": True} for seed in (8, 9)]
            answers = [bits(server.complete(**body)) for body in bodies]
            arm(server, "sampled", 40, workers["context"], signal.SIGCONT)
            assert list(stream(server, "sampled")) == expected["sampled"]
        server.wait_until_idle()
        again = [server.complete(**body) for body in bodies]
        assert all(answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 389 for answer in again)
        assert list(map(bits, again)) == answers == [bits(plain.complete(**body)) for body in bodies]
        assert list(stream(server, "sampled")) == expected["sampled"]


def test_workers_free_the_requests_of_a_router_that_died(tiny, plain, tmp_path):
    body = {"prompt": "x", "max_tokens": 4000, "n": 128, "ignore_eos": True, "logits_processors": ["ramp"]}
    with Server.cluster(
        tmp_path, tiny, context_servers={"num_instances": 0}, generation_servers={"urls": [plain.url]}
    ) as router:
        before, events = plain.total("tokens_generated", "generation"), router.ready().events(**body)
        json.loads(next(events))
        router.process.kill()
        plain.wait_until_idle()
        assert plain.total("tokens_generated", "generation") - before < 128 * 4000
