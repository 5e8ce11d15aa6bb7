"""Divided instances in clusters: KV between unlike layouts, and ranks that die or freeze.

tests/distributed/test_dividing.py checks the reads between every two layouts, without processes.
"""

import signal
import sys

import psutil
import pytest

from tests.end_to_end.sabotage import arm, pids, stream
from tests.support.requests import EXACT, PERSON, bits, guided_by
from tests.support.servers import Server, is_gone, wait_until
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

pytestmark = pytest.mark.slow
_BASE = {**EXACT, "prompt": some_tokens(150), "max_tokens": 30, "seed": 1, "temperature": 1}
BODIES = [_BASE, {**_BASE, "prompt": some_tokens(170), "response_format": guided_by(PERSON), "n": 2}]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model with three KV heads for two ranks, and with layers in several groups."""
    return write_tiny_model(tmp_path_factory.mktemp("uneven"), **FAMILIES["gemma3"], num_key_value_heads=3)


def serve(folder, model, transport, tensor=1, pipeline=1):
    flags = "--tp_size", tensor, "--pp_size", pipeline
    return Server.serve(
        folder / f"tp{tensor}pp{pipeline}", model, *flags, cache_transceiver_config={"backend": transport}
    )


@pytest.fixture(scope="module")
def whole(uneven, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("whole"), uneven, "zmq") as server:
        yield server.ready()


def assert_handoffs_both_ways(folder, model, one, other, whole):
    expected = [bits(whole.complete(**body)) for body in BODIES]
    for name, context, generation in [("there", one, other), ("back", other, one)]:
        with Server.router(folder / name, model, context.ready().url, generation.ready().url) as router:
            before = router.ready().total("blocks_received", "generation")
            assert [bits(router.complete(**body, cache_salt=name)) for body in BODIES] == expected, name
            assert router.total("recomputed_requests") == 0 and router.total("blocks_received", "generation") > before


def test_zmq_divides_and_merges_heads_and_layers(uneven, whole, tmp_path):
    with serve(tmp_path, uneven, "zmq", tensor=2, pipeline=2) as divided:
        assert_handoffs_both_ways(tmp_path, uneven, whole, divided, whole)


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is Linux only")
def test_nixl_trades_heads_for_layers(uneven, whole, tmp_path):
    with (
        serve(tmp_path, uneven, "nixl", tensor=2) as heads,
        serve(tmp_path, uneven, "nixl", pipeline=2) as layers,
    ):
        assert_handoffs_both_ways(tmp_path, uneven, heads, layers, whole)


def test_a_lost_rank_ends_its_instance_and_no_client_sees_it(tiny, expected, registered, tmp_path):
    settings = {"worker_timeout_seconds": 5, "max_retries": 9}
    settings["generation_servers"] = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with Server.cluster(tmp_path, tiny, **settings, **registered) as server:
        for victim, number, said in [(0, signal.SIGKILL, "was killed"), (2, signal.SIGSTOP, "no progress for 5 s")]:
            leader = psutil.Process(pids(server.ready())["generation"])
            ranks = leader.children()
            assert len(ranks) == 3
            arm(server, "guided", 40, ranks[victim].pid, number)
            assert list(stream(server, "guided")) == expected["guided"]
            wait_until(lambda ranks=ranks, leader=leader: all(map(is_gone, [leader, *ranks])), "the instance has gone")
            assert said in server.output and "Traceback" not in server.output
        everyone = server.children()
    wait_until(lambda: all(map(is_gone, everyone)), "nothing is left")
