"""Instances whose ranks span nodes, with no Ray: each node is an agent on a loopback address of its own."""

import asyncio
import contextlib
import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton.distributed.agent import NodeAgent
from baton.distributed.leader import Leader
from baton.errors import SetupError
from baton.runner.settings import NodeSettings, ParallelSettings
from tests.distributed.test_instances import own_ranks
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.support.families import write_family
from tests.support.in_process import engine_settings, generate
from tests.support.servers import wait_until
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have one loopback address")
slow = pytest.mark.slow


@contextlib.contextmanager
def other_node(model, parallel, agents_patience=120):
    """Runs an agent for the node without the leader, and gives the leader's `NodeSettings`."""
    nodes = NodeSettings(2, "127.0.0.2", secrets.token_hex(32), silence_seconds=120)
    settings = engine_settings(model, parallel=parallel, nodes=replace(nodes, silence_seconds=agents_patience))
    loop = asyncio.new_event_loop()
    agent = NodeAgent(settings, 1)
    serving = loop.create_task(agent.serve())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([serving])])
    thread.start()
    try:
        yield replace(nodes, address="127.0.0.1", agents={1 - 2 * parallel.leader // parallel.ranks: agent.address})
    finally:
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
        loop.close()


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("qwen2_moe", ParallelSettings(2, 1, 2)),
        pytest.param("qwen2_moe", ParallelSettings(2, 2), marks=slow),  # shared memory within each node
        pytest.param("deepseek_v3", ParallelSettings(4, 1, 2, attention_dp=True), marks=slow),
    ],
)
def test_two_nodes_give_the_bits_of_one_rank_and_leave_no_process(tmp_path, family, parallel):
    model, requests = write_family(tmp_path, family), family_requests()
    with other_node(model, parallel) as nodes:
        assert by_choice(generate(model, requests, parallel=parallel, nodes=nodes)) == each_alone(model, requests)
        wait_until(lambda: not own_ranks(), "the agent has ended its ranks")


@slow
def test_a_remote_ranks_death_is_named_and_the_agent_serves_the_next_start(tiny, tmp_path):
    parallel = ParallelSettings(2)
    with other_node(tiny, parallel) as nodes:
        settings = engine_settings(tiny, parallel=parallel, nodes=nodes)
        leader = Leader(settings, 1)
        own_ranks()[0].kill()
        assert "rank 1 on 127.0.0.2 was killed" in leader.lost.result()
        with contextlib.closing(Leader(settings, 1)) as leader:
            other = str(write_tiny_model(tmp_path, seed=1))
            assert leader.load_weights(1, other, other) != leader.digests == leader.load_weights(2, str(tiny))
            with pytest.raises(SetupError, match="nodes have different weights"):
                leader.load_weights(3, other, str(tiny))


@slow
@pytest.mark.parametrize(
    ("changes", "named"), [({"seed": 1}, "have different weights"), ({"rope_theta": 7.0}, "the same model configs")]
)
def test_nodes_with_different_files_are_refused(tiny, tmp_path, changes, named):
    parallel = ParallelSettings(2)
    with other_node(write_tiny_model(tmp_path, **changes), parallel) as nodes, pytest.raises(SetupError, match=named):
        Leader(engine_settings(tiny, parallel=parallel, nodes=nodes), 1)


@slow
def test_a_remote_rank_that_is_frozen_while_starting_is_named(tiny):
    parallel = ParallelSettings(2)
    with other_node(tiny, parallel, agents_patience=4) as nodes, ThreadPoolExecutor(1) as thread:
        loading = thread.submit(Leader, engine_settings(tiny, parallel=parallel, nodes=nodes), 1)
        wait_until(own_ranks, "the rank has started")[0].suspend()
        with pytest.raises(SetupError, match=r"rank 1 on 127\.0\.0\.2 is frozen"):
            loading.result()


@slow
def test_an_agent_starts_nothing_for_a_leader_with_another_key(tiny):
    parallel = ParallelSettings(2)
    with other_node(tiny, parallel) as nodes:
        stranger = replace(nodes, key=secrets.token_hex(32), silence_seconds=1)
        with pytest.raises(SetupError, match=r"127\.0\.0\.2 does not answer on port"):
            Leader(engine_settings(tiny, parallel=parallel, nodes=stranger), 1)
        assert not own_ranks()
