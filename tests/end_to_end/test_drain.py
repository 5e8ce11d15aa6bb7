"""SIGTERM, to a worker, a `baton serve` and a cluster."""

import signal

import pytest

from tests.end_to_end.sabotage import arm, pids, stream
from tests.support.servers import Server, frozen, is_gone, is_stopped, wait_until


def test_a_worker_moves_its_streams_and_a_cluster_finishes_them(tiny, registered, expected, tmp_path):
    with Server.cluster(tmp_path, tiny, worker_timeout_seconds=240, **registered) as server:
        workers = pids(server.ready())
        arm(server, "guided", 5, workers["generation"], signal.SIGTERM)
        assert list(stream(server, "guided")) == expected["guided"]
        server.wait_for_output("generation-0 has drained")
        (context,) = server.workers("context")
        assert context["blocks_received"] > 0 and context["prompt_tokens_computed"] == 500
        assert server.router_info()["failovers"] == 0

        arm(server, "n", 5, held := pids(server)["generation"], signal.SIGSTOP)
        seen = [next(events := stream(server, "n"))]
        wait_until(lambda: is_stopped(held), "the stream is held up")
        children = server.children()
        with frozen(held):
            server.process.terminate()
            wait_until(lambda: server.http("/health")[0] == 503, "it is draining")
            status, text = server.http("/v1/completions", {"prompt": "x"})
            assert status == 503 and "the cluster is stopping" in text
        assert seen + list(events) == expected["n"]
        assert server.process.wait() == 0 and "Traceback" not in server.output
        assert "WARNING generation-0: got SIGTERM" in server.output and "WARNING router: got SIGTERM" in server.output
        assert "request guided moves off generation-0, since that worker was draining" in server.output
        wait_until(lambda: all(map(is_gone, children)), "every child is gone")


@pytest.mark.slow
def test_a_joined_server_moves_its_streams_before_it_exits(tiny, registered, plain, expected, tmp_path):
    with (
        Server.serve(tmp_path, tiny, **registered) as leaving,
        Server.router(tmp_path / "router", tiny, plain.url, leaving.ready().url) as router,
    ):
        arm(leaving, "sampled", 5, leaving.process.pid, signal.SIGTERM)
        assert list(stream(router.ready(), "sampled")) == expected["sampled"]
        assert leaving.process.wait() == 0
        assert router.router_info()["failovers"] == 0 < router.router_info()["moves"]


@pytest.mark.slow
def test_a_server_finishes_a_stream_that_was_paused_when_it_was_told_to_stop(tiny, tmp_path):
    with Server(tmp_path, "serve", tiny, "--port", 0) as server:
        events = server.ready().events(prompt="x", n=16, max_tokens=2000, logprobs=20, ignore_eos=True)
        next(events)
        wait_until(lambda: server.router_info()["paused_prompts"], "it is paused")
        server.process.terminate()
        wait_until(lambda: server.workers()[0]["is_draining"], "its worker is draining")
        assert 1 + sum(b'"error"' not in event[:10] for event in events) == 16 * 2000 and server.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_impatient", [False, True])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(tiny, registered, tmp_path, is_impatient):
    settings = {"worker_timeout_seconds": 600, "drain_timeout_seconds": 600 if is_impatient else 1}
    with Server.cluster(tmp_path, tiny, context_servers={"num_instances": 0}, **settings, **registered) as server:
        arm(server.ready(), "sampled", 5, None)
        events = stream(server, "sampled")
        next(events)
        server.process.terminate()
        server.wait_for_output("finishing 1 open request")
        if is_impatient:
            server.process.terminate()
        assert b"shutting down" in list(events)[-1] and server.process.wait() == 0
