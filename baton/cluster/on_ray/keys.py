"""Keys that make sense only with Ray, or only without it."""

from baton.cluster.config import ClusterConfig
from baton.errors import SetupError


def check_launcher_keys(config: ClusterConfig) -> list[str]:
    """Returns notes for the operator."""
    if config.launcher != "ray":
        return ["the ray section has no effect without `launcher: ray`"] * ("ray" in config.model_fields_set)
    if config.gpus or config.context_servers.gpus or config.generation_servers.gpus:
        raise SetupError("Ray chooses the GPUs; in place of gpus, set CUDA_VISIBLE_DEVICES for each node's Ray")
    if config.advertised_address:
        raise SetupError("under Ray, use `ray start --node-ip-address` in place of advertised_address")
    if ports := config.ray.direct_ingress_ports:
        if ports[0] <= config.port <= ports[1]:
            raise SetupError(f"ray.direct_ingress_ports includes port ({config.port}), which Serve's proxy takes")
        if (count := ports[1] - ports[0] + 1) < config.ray.router_replicas and not config.ray.router_labels:
            raise SetupError(f"ray.direct_ingress_ports has {count} port(s) for {config.ray.router_replicas} routers")
    return []
