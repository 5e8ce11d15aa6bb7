"""`launcher: ray`: starts a private Ray or joins a running one, and serves on it.

Ray is imported late: that is slow, so the plan is checked first, and Ray reads its variables on import.
"""

import contextlib
import io
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from unittest import mock

import psutil

from baton.api.http import open_port
from baton.cluster.on_ray import NO_HAPROXY
from baton.cluster.on_ray.janitor import end_processes, janitor, with_descendants
from baton.cluster.secret import cluster_secret
from baton.config.plan import plan_and_fetch, plan_only
from baton.config.schema import ClusterConfig
from baton.errors import SetupError, first_line
from baton.host import this_host
from baton.logs import start_logs

_ALWAYS = {
    # On any system, this keeps a new node on loopback, and leaves a joined one its address. Without it, Ray looks up
    # the route to a public DNS server to find its own address, even when it is given one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    **NO_HAPROXY,
}
_PRIVATE = {
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code in it
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray takes. No token or KV passes through it
_LONGEST_FOLDER = 32  # Ray adds some 70 characters to it, and a socket's path may have 107
_CONNECT_SECONDS = 5.0


def run_on_ray(config: ClusterConfig, no_effect: set[str], start_timeout_seconds: float) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP."""
    start_logs(config.logs, "launcher")
    is_private = config.ray.address == "local"
    with open_port(config.hostname, config.port) as listener:
        # On other nodes, each worker fetches the weights for itself.
        outline, _ = (plan_and_fetch if is_private else plan_only)(config, no_effect)
        cluster_secret(outline.shares_workers, outline.secret_file)
        print("Starting Ray." if is_private else f"Joining the Ray at {config.ray.address}.", flush=True)
        with _private_ray() if is_private else _joined_ray(config.ray.address):
            from baton.cluster.on_ray.driver import RayDriver

            RayDriver(config, outline, listener).run(start_timeout_seconds)


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    """Runs a one-node Ray during the block, on loopback and behind a token that only its own processes have."""
    os.environ.update(_ALWAYS | _PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray
    from ray._private.node import Node

    is_too_long = len(tempfile.gettempdir()) > _LONGEST_FOLDER - 15
    folder = tempfile.mkdtemp(prefix="baton-", dir="/tmp" if is_too_long else None)
    with janitor(folder=folder):
        others = psutil.Process().children()  # the janitor, for one
        try:
            # Even with the dashboard and usage statistics off, Ray's API server asks the cloud providers' metadata
            # addresses where it is. It has no switch, and nothing here needs it.
            with mock.patch.object(Node, "start_api_server"), _as_setup_error("Ray did not start"):
                ray.init(
                    "local",
                    num_cpus=this_host().cores,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield
        finally:
            started = with_descendants(each for each in psutil.Process().children() if each not in others)
            ray.shutdown()
            end_processes(started)
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    """Joins a running Ray, takes over its Serve, and shuts Serve down when the block ends."""
    os.environ.update(_ALWAYS)
    if address != "auto":
        _require_listener(address)
    import ray
    from ray import serve

    from baton.cluster.on_ray.app import HEAD_RESOURCE

    with _as_setup_error(f"cannot join the Ray at {address}"):
        ray.init(address, logging_level=logging.ERROR)
    try:
        head = next(node for node in ray.nodes() if node["Alive"] and HEAD_RESOURCE in node["Resources"])
        if head["NodeManagerAddress"] != ray.util.get_node_ip_address():
            raise SetupError(
                f"run this on Ray's head node ({head['NodeManagerAddress']}), which opens the HTTP port, "
                "or use `serve deploy` with baton:build_app"
            )
        if (status := serve.status()).proxies or status.applications:
            raise SetupError(
                f"Serve already runs on the Ray at {address}, with a port of its own; "
                "add baton:build_app to it with `serve deploy`, or end it with `serve shutdown`"
            )
        with janitor(address=ray.get_runtime_context().gcs_address):
            try:
                yield
            finally:
                logging.getLogger("ray.serve").setLevel(logging.WARNING)
                # Ray reports the end of Serve's own controller as a failure.
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    serve.shutdown()
                    ray.shutdown()
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _as_setup_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises many kinds, and plain ones too
        raise SetupError(f"{what}: {first_line(error)}") from None


def _require_listener(address: str) -> None:
    """Raises a SetupError if nothing listens at the address, which Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"no Ray answers at {address}: {first_line(error)}") from None
