"""The Ray launcher on a real Ray: a private one, and a cluster of two nodes."""

import ipaddress
import json
import os
import re
import signal
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from tests.end_to_end.cases import assert_same_alone_and_together
from tests.end_to_end.sabotage import arm, pids, stream
from tests.support.batch_files import bodies_of, results_in, submit, wait_for_job
from tests.support.ray_nodes import RayCluster
from tests.support.requests import bits
from tests.support.servers import (
    FORCED_HANDOFF,
    Server,
    free_port_range,
    frozen,
    is_gone,
    is_stopped,
    listening,
    wait_until,
)
from tests.support.vision_models import http_question, picture, write_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]
CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    cluster = RayCluster(tmp_path_factory.mktemp("ray"))
    try:
        cluster.head = cluster.add_node(host="a")
        yield cluster
    finally:
        cluster.close()


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def runs_on(node, pid):
    return node.pid in [parent.pid for parent in psutil.Process(pid).parents()]


def test_a_private_ray_gives_the_same_bits_is_closed_to_others_and_drains(tiny, registered, plain, cases, tmp_path):
    port = free_port_range(3)
    body = {"prompt": "x", "max_tokens": 200, "ignore_eos": True, "seed": 1, "request_id": "r"}
    (tmp_path / "model").symlink_to(tiny)  # a relative path has to reach the actors
    keys = yaml.safe_load((CONFIGS / "ray.yaml").read_text()) | registered | FORCED_HANDOFF
    keys |= {"worker_timeout_seconds": 240, "report_addr": "address"}
    keys["ray"] |= {"router_replicas": 2, "direct_ingress_ports": [port + 1, port + 2]}
    keys["context_servers"] |= {"max_num_tokens": 50, "num_threads": os.cpu_count()}  # more in all than there are cores
    keys["generation_servers"] |= {"tensor_parallel_size": 2, "num_threads": 1}
    (tmp_path / "ray.yaml").write_text(yaml.safe_dump(keys))
    flags = ["-c", "ray.yaml", "--model", "model", "--port", port, "--api_key", "key"]
    with Server(tmp_path, "disaggregated", *flags) as server, ThreadPoolExecutor(20) as clients:
        assert server.ready("key").url == f"http://localhost:{port}" and server.model == "model"
        assert (tmp_path / "address").read_text() == f"localhost:{port}\n"
        processes, context = server.children(), pids(server)["context"]
        commands = " ".join(word for process in processes for word in process.cmdline())
        folder = Path(re.search(r"--temp_dir=(\S+)", commands)[1])
        assert "dashboard.py" not in commands and folder.exists()  # the process that asks for cloud metadata
        assert all(is_loopback(host) for host, _ in listening(processes)), listening(processes)
        assert psutil.Process(context).environ()["RAY_AUTH_MODE"] == "token"
        server.headers, headers = {}, server.headers
        assert server.http("/v1/models")[0] == 401
        server.headers = headers

        assert assert_same_alone_and_together(server, cases) > 0
        proxy, direct = server.url, re.findall(r"direct +(http://\S+)", server.output)
        assert direct == [f"http://127.0.0.1:{port + offset}" for offset in (1, 2)]
        for server.url in direct:
            for name in ("long answer", "n guided", "beams"):
                assert bits(server.complete(**cases[name][0])) == cases[name][1]
        first = json.loads(server.http("/v1/responses", {"input": "Hi", "max_output_tokens": 2})[1])
        job = wait_for_job(server, submit(server, [cases["long answer"][0]]))  # through the proxy, to either router
        assert bits(*bodies_of(results_in(server, job.output_file_id))) == cases["long answer"][1]
        server.url = direct[0]  # the other router
        assert json.loads(server.http(f"/v1/responses/{first['id']}")[1]) == first
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")

        server.url, before = proxy, server.total("tokens_generated")
        hung_up = server.events(**{**body, "max_tokens": 16000, "n": 8})
        next(hung_up)
        hung_up.close()
        server.wait_until_idle()
        assert server.total("tokens_generated") - before < 8 * 16000

        server.url = direct[0]  # each router counts only its own prompts
        with frozen(context):  # more at once than Serve's default of 5
            answers = [clients.submit(server.complete, **body) for _ in range(20)]
            wait_until(lambda: server.router_info()["open_prompts"] == 20, "all are open")
            server.process.terminate()
            wait_until(lambda: server.http("/health")[0] == 503, "it is draining")
        assert [answer.result()["choices"] for answer in answers] == [plain.complete(**body)["choices"]] * 20
        assert server.process.wait() == 0 and "Traceback" not in server.output
        assert all(map(is_gone, processes)) and not folder.exists()


def test_a_private_ray_goes_with_a_launcher_that_is_killed(tiny, tmp_path):
    server = Server.cluster(tmp_path, tiny, launcher="ray", context_servers={"num_instances": 0})
    server.wait_for_output("Starting;")
    processes = server.children()
    (janitor,) = [process for process in processes if "baton.cluster.on_ray.janitor" in process.cmdline()]
    folder = Path(json.loads(janitor.cmdline()[-1])["folder"])
    agents = [process for process in processes if "Agent" in " ".join(process.cmdline())]  # they would linger
    assert folder.exists() and agents
    server.process.kill()
    wait_until(lambda: is_gone(janitor), "it has cleared up")
    assert all(map(is_gone, agents)) and not folder.exists()
    wait_until(lambda: all(map(is_gone, processes)), "Ray is gone")


def test_an_encoder_worker_joins_and_encodes(ray, tmp_path):
    model, body = write_vision_model(tmp_path, "idefics3"), {"messages": [http_question(picture())], "max_tokens": 2}
    with ray.launch(model, encoder_servers={}, context_servers={"num_instances": 0}) as server:
        server.ready().complete(**body)
        assert server.total("crops_received", "generation") == server.total("crops_encoded", "encoder") == 10
        server.process.terminate()
        server.process.wait()
    assert ray.actors_and_groups() == []


def test_a_worker_that_cannot_start_is_one_line_and_leaves_nothing(tiny, ray):
    server = ray.launch(tiny, logits_processors={"x": "absent:f"}, context_servers={"num_instances": 0})
    assert server.process.wait() == 1
    assert re.fullmatch("baton: error: .*absent.*", server.output.splitlines()[-1]), server.output
    assert "Traceback" not in server.output and ray.actors_and_groups() == []


def test_streams_outlive_an_actor_and_a_node_and_a_killed_launcher_leaves_nothing(tiny, registered, expected, ray):
    example = yaml.safe_load((CONFIGS / "two-hosts/ray.yaml").read_text())
    labels = {key: value for key, value in example["ray"].items() if key != "address"}
    second, first_port = ray.add_node(host="b"), free_port_range(20)
    network = {"worker_ports": f"{first_port}-{first_port + 19}", "ucx_devices": "lo"}
    with ray.launch(tiny, labels, num_threads=1, **network, **registered) as server:
        workers = pids(server.ready())
        assert runs_on(ray.head, workers["context"]) and runs_on(second, workers["generation"])
        assert {port for _, port in listening(map(psutil.Process, workers.values()))} <= {
            *range(first_port, first_port + 20)
        }
        assert list(stream(server, "n")) == expected["n"] and server.total("blocks_received") > 0

        arm(server, "guided", 40, psutil.Process(workers["generation"]).ppid(), signal.SIGKILL)
        assert list(stream(server, "guided")) == expected["guided"] and server.router_info()["failovers"] == 1
        replacement = pids(server)["generation"]
        assert replacement != workers["generation"] and runs_on(second, replacement)

        arm(server, "sampled", 40, replacement, signal.SIGSTOP)
        events = stream(server, "sampled")
        seen = [next(events)]
        wait_until(lambda: is_stopped(replacement), "the stream is under way")
        ray.kill(second)
        assert seen + list(events) == expected["sampled"] and server.router_info()["failovers"] == 2
        third = ray.add_node(host="b")
        assert runs_on(third, pids(server)["generation"])
        assert list(stream(server, "tools")) == expected["tools"] and server.total("blocks_received", "generation") > 0
        assert server.router_info()["failed_links"] == []

        processes = [*server.children(), *map(psutil.Process, pids(server).values())]
        os.kill(server.process.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, processes)), "its workers and its janitor are gone")
        assert ray.actors_and_groups() == []


def test_a_worker_over_two_nodes_gives_the_same_bits_and_outlives_a_rank_and_a_node(tiny, registered, expected, ray):
    def rank_on(node):
        (rank,) = [each for each in node.children(recursive=True) if each.cmdline()[-1:] == ["baton.distributed"]]
        return rank.pid

    labels = {"context_labels": {"host": "a"}, "generation_labels": {"pool": "wide"}}
    nodes = [ray.add_node(f"127.0.0.{at}", pool="wide") for at in (2, 3)]
    spread = {"tensor_parallel_size": 2, "num_nodes": 2}
    with ray.launch(tiny, labels, num_threads=1, generation_servers=spread, **registered) as server:
        leader = pids(server.ready())["generation"]
        (other,) = [node for node in nodes if not runs_on(node, leader)]
        assert "on each of 2 nodes" in server.output
        assert list(stream(server, "n")) == expected["n"] and server.total("blocks_received") > 0

        arm(server, "guided", 40, rank_on(other), signal.SIGKILL)
        assert list(stream(server, "guided")) == expected["guided"] and server.router_info()["failovers"] == 1
        assert pids(server)["generation"] != leader

        arm(server, "sampled", 40, rank := rank_on(other), signal.SIGSTOP)
        events = stream(server, "sampled")
        seen = [next(events)]
        wait_until(lambda: is_stopped(rank), "the stream is under way")
        ray.kill(other)
        assert seen + list(events) == expected["sampled"] and server.router_info()["failovers"] == 2
        nodes.append(ray.add_node("127.0.0.4", pool="wide"))
        pids(server)
        assert list(stream(server, "tools")) == expected["tools"] and server.total("blocks_received", "generation") > 0
        assert server.router_info()["failed_links"] == []  # so the context worker reads from both nodes too
        server.process.terminate()
        server.process.wait()
    assert ray.actors_and_groups() == []
    for node in nodes:
        ray.kill(node)


def test_serve_deploy(tiny, registered, expected, ray):
    example, port = yaml.safe_load((CONFIGS / "ray-serve/deploy.yaml").read_text()), free_port_range(1)
    example["http_options"]["port"] = port
    example["applications"][0]["args"] |= {"model": str(tiny), **FORCED_HANDOFF, **registered}
    (ray.folder / "deploy.yaml").write_text(yaml.safe_dump(example))
    server = Server.__new__(Server)  # only its HTTP client
    server.url, server.headers = f"http://127.0.0.1:{port}", {}

    def is_healthy():
        try:
            return server.http("/health")[0] == 200
        except urllib.error.URLError:
            return False

    ray.serve("deploy", ray.folder / "deploy.yaml")
    wait_until(is_healthy, "the application serves")
    workers = list(map(psutil.Process, pids(server).values()))
    assert list(stream(server, "tools")) == expected["tools"] and server.total("blocks_received") > 0

    intruder = ray.launch(tiny)
    assert intruder.process.wait() == 1 and "Serve already runs" in intruder.output and is_healthy()
    ray.serve("shutdown", "--yes")
    wait_until(lambda: all(map(is_gone, workers)) and ray.actors_and_groups() == [], "nothing is left")
