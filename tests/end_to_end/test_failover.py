"""Real workers that are killed, frozen or hung at an exact point of a stream."""

import contextlib
import itertools
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import TRANSPORTS
from tests.end_to_end.sabotage import BODIES, arm, pids, stream
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, frozen, wait_until
from tests.support.tiny_model import some_tokens

pytestmark = pytest.mark.slow
SMALL_STEPS = {"context_servers": {"max_num_tokens": 64}, "generation_servers": {"max_num_tokens": 64}}
FAULTS = list(itertools.product(["prefill", "transfer", "decode"], ["context", "generation"], ["SIGKILL", "SIGSTOP"]))


@pytest.fixture(scope="module", params=TRANSPORTS)
def cluster(request, tiny, registered, tmp_path_factory):
    settings = {"cache_transceiver_config": {"backend": request.param}, "worker_timeout_seconds": 3, "max_retries": 50}
    with Server.cluster(tmp_path_factory.mktemp("faults"), tiny, **settings, **SMALL_STEPS, **registered) as server:
        yield server.ready()


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


@pytest.mark.parametrize(("moment", "role", "how"), FAULTS)
def test_a_client_cannot_see_a_fault(cluster, expected, moment, role, how):
    index, workers = FAULTS.index((moment, role, how)), pids(cluster)
    name, salt, number = list(BODIES)[(index + index // 4) % 4], str(index), getattr(signal, how)
    victim, before = workers[role], cluster.router_info()["failovers"]
    if moment == "transfer":  # stopped during the last chunk, it has pulled some blocks and not the rest
        arm(cluster, name, 0, workers["generation"], signal.SIGSTOP)
    else:
        arm(cluster, name, 40 * (moment == "decode"), victim, number)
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


def test_a_hung_model_is_replaced_and_a_request_that_kills_workers_fails(tiny, registered, expected, tmp_path):
    with Server.cluster(tmp_path, tiny, worker_timeout_seconds=4, **registered) as server:
        hung = pids(server.ready())["generation"]
        arm(server, "guided", 40, None)
        assert list(stream(server, "guided")) == expected["guided"]
        assert "no progress for 4 s" in server.output and pids(server)["generation"] != hung

        status, text = server.http("/v1/completions", {"prompt": "x", "logits_processors": ["poison"]})
        assert status == 502 and "max_retries" in text
        pids(server)
        assert server.output.count("exited with code 3") == 3


def test_a_stand_ins_limits_cause_no_400(tiny, tmp_path):
    settings = {"context_servers": {"max_seq_len": 512}, "worker_timeout_seconds": 2}
    with Server.cluster(tmp_path, tiny, **settings) as server, frozen(pids(server.ready())["generation"]):
        wait_until(lambda: not server.workers("generation"), "it is given up")
        assert server.http("/v1/completions", {"prompt": some_tokens(600)})[0] == 503


def test_a_long_step_is_not_taken_for_a_hang(real, tmp_path):
    settings = {"worker_timeout_seconds": 2, "context_servers": {"num_instances": 0}, "max_num_tokens": 4096}
    with Server.cluster(tmp_path, real, num_threads=1, **settings) as server:
        assert server.ready().complete(prompt=some_tokens(4000), max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.router_info()["failovers"] == 0


def test_streams_outlive_the_only_worker(tiny, registered, expected, tmp_path):
    with Server.cluster(tmp_path, tiny, context_servers={"num_instances": 0}, **registered) as server:
        arm(server.ready(), "n", 40, server.workers()[0]["pid"], signal.SIGKILL)
        assert list(stream(server, "n")) == expected["n"]
        assert server.router_info()["failovers"] == 1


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
