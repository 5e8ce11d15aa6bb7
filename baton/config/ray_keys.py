"""Checks and adjusts a cluster's keys for the Ray launcher."""

import os
from typing import Any

from baton.config.schema import ClusterConfig, WorkerConfig
from baton.errors import SetupError


def check_launcher_keys(config: ClusterConfig) -> list[str]:
    """Refuses keys that do not suit the launcher, and returns notes for the operator."""
    if config.launcher != "ray":
        return ["the ray section has no effect without `launcher: ray`"] if "ray" in config.model_fields_set else []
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


def with_absolute_paths(config: ClusterConfig) -> ClusterConfig:
    """A copy of the settings with absolute paths, since Ray's processes run in another working directory."""

    def absolute(name: str | None) -> str | None:
        return os.path.abspath(path) if name and os.path.exists(path := os.path.expanduser(name)) else name

    def drafter_of(keys: WorkerConfig) -> dict[str, Any]:
        if not (own := keys.speculative_config) or not own.speculative_model:
            return {}
        return {"speculative_config": own.model_copy(update={"speculative_model": absolute(own.speculative_model)})}

    update: dict[str, Any] = {key: absolute(getattr(config, key)) for key in ("model", "tokenizer", "chat_template")}
    update["request_log"] = config.request_log and os.path.abspath(os.path.expanduser(config.request_log))
    update |= drafter_of(config)
    update |= {name: group.model_copy(update=drafter_of(group)) for name, group in config.groups.items()}
    update["prompt_adapters"] = {name: absolute(place) for name, place in config.prompt_adapters.items()}
    return config.model_copy(update={**update, "served_model_name": config.served_model_name or config.model})
