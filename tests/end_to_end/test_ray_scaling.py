"""Two routers on a real, private Ray, under a load that comes and goes."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.end_to_end.operator_calls import ADMIN_KEY, admin, wait_for_state
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, free_port_range, is_gone, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]


def test_an_instance_is_added_under_load_and_removed_after_it(tiny, plain, tmp_path):
    """A token takes 50 ms for each stream of its worker, so four streams on one or two miss a target of 60 ms."""
    body = {**EXACT, "prompt": "x", "max_tokens": 12, "ignore_eos": True, "seed": 1}
    expected, is_calm = bits(plain.complete(**body)), threading.Event()
    timing = {"window_seconds": 2, "cooldown_seconds": 1, "scale_down_seconds": 2}
    keys = {"autoscaling": {"ttft_ms": 600_000, "itl_ms": 60, "max_instances": 3, **timing}, "admin_key": ADMIN_KEY}
    keys |= {"launcher": "ray", "ray": {"router_replicas": 2}, "port": free_port_range(1)}
    keys |= {"logits_processors": {"slow": "skewed_clock:slow"}, "worker_timeout_seconds": 240, "num_threads": 1}

    def keep_asking():
        while not is_calm.is_set():
            assert bits(server.complete(**body, logits_processors=["slow"])) == expected

    def added():
        return next((worker for worker in server.workers("generation") if worker["name"] == "added-0"), {})

    with Server.cluster(tmp_path, tiny, **keys) as server, ThreadPoolExecutor(4) as clients:
        server.ready()
        asking = [clients.submit(keep_asking) for _ in range(4)]
        try:
            worker = wait_until(lambda: (found := added()).get("tokens_generated") and found, "a new one has work")
            process = psutil.Process(worker["pid"])
            actor, processes = process.parent(), server.children()
            assert "max_instances" in admin(server, "", {"role": "context"}, expect=409)
        finally:
            is_calm.set()
        for client in asking:
            client.result()
        wait_until(lambda: is_gone(process) and is_gone(actor), "it has been removed")
        wait_for_state(server, "added-0", None)
        changes = re.findall(r"(\S+) (is added|is removed|takes the role)", server.output)
        # Each router logs every change.
        assert list(dict.fromkeys(changes)) == [("added-0", "is added"), ("added-0", "is removed")]

        admin(server, "/context-0/role", {"role": "both"})
        wait_until(lambda: all(admin(server)["context-0"]["role"] == "both" for _ in range(20)), "both routers agree")
        assert bits(server.complete(**body)) == expected
    assert "Traceback" not in server.output and "taken for lost" not in server.output and all(map(is_gone, processes))
