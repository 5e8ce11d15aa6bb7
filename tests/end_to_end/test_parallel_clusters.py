"""Divided instances in clusters: KV between every two layouts, and ranks that die or freeze."""

import contextlib
import itertools
import signal

import psutil
import pytest
import yaml

from tests.conftest import TRANSPORTS
from tests.end_to_end.sabotage import arm, pids, stream
from tests.end_to_end.test_invariance import RANKS
from tests.support.requests import EXACT, PERSON, bits, guided_by
from tests.support.servers import Server, is_gone, wait_until
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_mixed_pair_equals_one_plain_worker(tmp_path, transport):
    # Three KV heads on two ranks, and layers in several groups.
    model = write_tiny_model(tmp_path / "model", **FAMILIES["gemma3"], num_key_value_heads=3)
    (keys := tmp_path / "keys.yaml").write_text(yaml.safe_dump({"cache_transceiver_config": {"backend": transport}}))
    base = {**EXACT, "prompt": some_tokens(150), "max_tokens": 30, "seed": 1, "temperature": 1}
    bodies = [base, {**base, "prompt": some_tokens(170), "response_format": guided_by(PERSON), "n": 2}]
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in RANKS:
            flags = "--port", 0, "--tp_size", name[2], "--pp_size", name[5], "--config", keys
            workers[name] = stack.enter_context(Server(tmp_path / name, "serve", model, *flags))
        urls = {name: {"urls": [worker.ready().url]} for name, worker in workers.items()}
        expected = [bits(workers["tp1pp1"].complete(**body)) for body in bodies]
        for context, generation in itertools.permutations(RANKS, 2):
            groups, pair = (
                {"context_servers": urls[context], "generation_servers": urls[generation]},
                context + generation,
            )
            with Server.cluster(tmp_path / pair, model, **groups) as router:
                before = router.ready().total("blocks_received", "generation")
                assert [bits(router.complete(**body, cache_salt=pair)) for body in bodies] == expected, pair
                assert (
                    router.total("recomputed_requests") == 0 and router.total("blocks_received", "generation") > before
                )


def test_a_lost_rank_ends_its_instance_and_no_client_sees_it(tiny, plain, registered, tmp_path):
    expected = list(stream(plain, "guided"))
    settings = {"generation_servers": RANKS["tp2pp2"], "worker_timeout_seconds": 5, "max_retries": 9}
    with Server.cluster(tmp_path, tiny, **settings, **registered) as server:
        for victim, number, said in [(0, signal.SIGKILL, "was killed"), (2, signal.SIGSTOP, "no progress for 5 s")]:
            leader = psutil.Process(pids(server.ready())["generation"])
            ranks = leader.children()
            assert len(ranks) == 3
            arm(server, "guided", 40, ranks[victim].pid, number)
            assert list(stream(server, "guided")) == expected
            wait_until(lambda ranks=ranks, leader=leader: all(map(is_gone, [leader, *ranks])), "the instance has gone")
            assert said in server.output and "Traceback" not in server.output
        everyone = server.children()
    wait_until(lambda: all(map(is_gone, everyone)), "nothing is left")
