"""The entry point of `launcher: ray`. It checks all that it can before the slow import of Ray."""

from baton.api.http import open_port
from baton.cluster.on_ray.connection import joined_ray, private_ray
from baton.cluster.secret import cluster_secret
from baton.config.plan import plan_and_fetch, plan_only
from baton.config.schema import ClusterConfig


def run_on_ray(config: ClusterConfig, no_effect: set[str], start_timeout_seconds: float) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP."""
    is_private = config.ray.address == "local"
    with open_port(config.hostname, config.port) as listener:
        host, port = listener.getsockname()[:2]
        # On other nodes, each worker fetches the weights for itself.
        outline, _ = (plan_and_fetch if is_private else plan_only)(config, no_effect)
        cluster_secret(outline.shares_workers, outline.secret_file)
        print("Starting Ray." if is_private else f"Joining the Ray at {config.ray.address}.", flush=True)
        with private_ray() if is_private else joined_ray(config.ray.address):
            from baton.cluster.on_ray.driver import RayDriver

            listener.close()  # Serve's proxy opens it again
            RayDriver(config, outline, host, port).run(start_timeout_seconds)
