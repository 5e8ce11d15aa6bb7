"""Real workers that freeze or die in the middle of a request."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import TRANSPORTS
from tests.support.requests import EXACT, PERSON, bits, guided_by
from tests.support.servers import Server, frozen, wait_until
from tests.support.tiny_model import some_tokens


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_transfer_that_outlives_its_lease_is_recomputed(tiny, plain, tmp_path, transport):
    settings = {
        "cache_transceiver_config": {"backend": transport},
        "worker_timeout_seconds": 240,
        "context_servers": {"max_num_tokens": 1, "cache_transceiver_config": {"kv_transfer_timeout_ms": 200}},
    }
    body = {**EXACT, "prompt": some_tokens(6000), "seed": 1, "response_format": guided_by(PERSON), "max_tokens": 200}
    with Server.cluster(tmp_path, tiny, **settings) as server, ThreadPoolExecutor() as clients:
        (generation,) = server.ready().workers("generation")
        answer = clients.submit(server.complete, **body)
        wait_until(lambda: server.total("used_blocks", "context"), "the prefill has begun")
        with frozen(generation["pid"]):
            wait_until(
                lambda: server.total("used_blocks", "context") == 0, "the prefill is over and its lease has lapsed"
            )
        assert bits(answer.result()) == bits(plain.complete(**body))
        assert server.total("recomputed_requests") == 1
        assert server.total("prompt_tokens_computed", "generation") == 6000
        server.wait_until_idle()


def test_a_stream_outlives_its_worker_and_the_worker_is_restarted(tiny, plain, tmp_path):
    numbers = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 5000}
    body = {"prompt": "Count:", "seed": 2, "max_tokens": 4000, "response_format": guided_by(numbers)}
    with Server.cluster(tmp_path, tiny) as server:
        (victim,) = server.ready().workers("generation")
        stream = (json.loads(event)["choices"][0]["text"] for event in server.events(**body))
        text = "".join(next(stream) for _ in range(10))
        os.kill(victim["pid"], signal.SIGKILL)
        text += "".join(stream)
        assert text == plain.complete(**body)["choices"][0]["text"]
        assert server.total("tokens_generated", "context") > 1  # it took the request over

        (successor,) = wait_until(lambda: server.workers("generation"), "the worker is back")
        assert successor["pid"] != victim["pid"]
        before = server.total("blocks_received")  # the stream has moved back, if it lasted until the restart
        server.complete(prompt="again", ignore_eos=True)
        assert server.total("blocks_received") == before + 1
        assert json.loads(server.http("/cluster_info")[1])["is_ready"]
