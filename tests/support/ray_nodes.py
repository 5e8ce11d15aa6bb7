"""A real Ray cluster on loopback. Each node is a process tree of its own, so that one can be lost whole."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.servers import Server, free_port_range, is_gone, wait_until

_LEFT_IN_RAY = """
import json, ray
ray.init(log_to_driver=False)
actors = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
groups = [group["name"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
print(json.dumps(actors + groups))
"""


class RayCluster:
    """A Ray cluster whose actors run in `folder`."""

    def __init__(self, folder):
        self.folder, self._nodes, self._temporary = folder, [], tempfile.TemporaryDirectory(dir="/tmp")
        port = free_port_range(2)
        self.address, self.api_url = f"127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        self.env = {
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": self._temporary.name,
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "500",  # or a lost node goes unnoticed for 15 s
        }
        self._head = {"gcs_server_port": port, "dashboard_port": port + 1, "include_dashboard": True}

    def add_node(self, address=None, **labels):
        options = {"labels": labels, "node_ip_address": address}
        options |= {"gcs_address": self.address, "include_log_monitor": False} if self._nodes else self._head
        command = [sys.executable, "-P", __file__, json.dumps(options)]
        paths = [str(Path(__file__).parents[2]), str(Path(__file__).parent / "plugins")]
        with (log := self.folder / f"node-{len(self._nodes)}.log").open("w") as output:
            env = {**os.environ, **self.env, "PYTHONPATH": os.pathsep.join(paths)}
            node = psutil.Popen(command, stdout=output, stderr=output, cwd=self.folder, env=env)
        self._nodes.append(node)
        wait_until(lambda: node.poll() is not None or "The node is up" in log.read_text(), "the node is up")
        assert node.poll() is None, log.read_text()
        return node

    def kill(self, node):
        if node.poll() is None:
            for process in (tree := [node, *node.children(recursive=True)]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()
            wait_until(lambda: all(map(is_gone, tree)), "the node is gone")

    def launch(self, model, ray=(), **settings):
        ray = {"address": self.address, **dict(ray)}
        return Server.cluster(self.folder, model, self.env, launcher="ray", ray=ray, **settings)

    def run(self, *command):
        env = {**os.environ, **self.env}
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, *args):
        """Runs Ray Serve's own command."""
        return self.run("-c", "from ray.serve.scripts import cli; cli()", *args, "--address", self.api_url)

    def actors_and_groups(self):
        return json.loads(self.run("-c", _LEFT_IN_RAY).splitlines()[-1])

    def close(self):
        for node in reversed(self._nodes):
            self.kill(node)
        self._temporary.cleanup()


def keep_the_api_server_to_serve():
    """Leaves out the API server's usage module, which asks cloud metadata addresses even with statistics off."""
    from ray._private import services

    start = services.start_ray_process

    def start_with_one_module(command, process_type, **options):
        extra = ["--modules-to-load=ServeHead"] if process_type == "dashboard" else []
        return start([*command, *extra], process_type, **options)

    services.start_ray_process = start_with_one_module


def main():
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    keep_the_api_server_to_serve()
    options = json.loads(sys.argv[1])
    any_ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    params = RayParams(num_cpus=2, num_gpus=0, object_store_memory=80 << 20, no_monitor=True, **any_ports, **options)
    _node = Node(params, head="gcs_address" not in options)
    print("The node is up", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
