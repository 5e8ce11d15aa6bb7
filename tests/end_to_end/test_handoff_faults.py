"""A handoff between real workers that stalls for longer than its lease."""

import signal

import pytest

from tests.conftest import TRANSPORTS
from tests.end_to_end.sabotage import BODIES, arm, pids, stream
from tests.support.servers import Server, frozen, wait_until


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_transfer_that_outlives_its_lease_is_recomputed(tiny, registered, expected, tmp_path, transport):
    settings = {
        "cache_transceiver_config": {"backend": transport},
        "worker_timeout_seconds": 240,
        "context_servers": {"cache_transceiver_config": {"kv_transfer_timeout_ms": 200}},
    }
    with Server.cluster(tmp_path, tiny, **settings, **registered) as server:
        generation = pids(server.ready())["generation"]
        arm(server, "guided", 0, generation, signal.SIGSTOP)  # as the prefill ends, before its blocks are offered
        seen = [next(events := stream(server, "guided"))]
        with frozen(generation):
            wait_until(lambda: server.total("used_blocks", "context") == 0, "the lease has lapsed")
        assert seen + list(events) == expected["guided"]
        assert server.total("recomputed_requests") == 1
        assert server.total("prompt_tokens_computed", "generation") == len(BODIES["guided"]["prompt"])
        server.wait_until_idle()
