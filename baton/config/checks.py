"""Checks across the sections of a cluster's file. Each raises a SetupError, or returns notes for the operator."""

from baton.config.schema import ClusterConfig, KVCacheConfig, WorkerConfig
from baton.errors import SetupError
from baton.host import Host
from baton.models.config import ModelConfig
from baton.router.settings import PHASES, Role


def check_launcher_keys(config: ClusterConfig) -> list[str]:
    if config.launcher != "ray":
        return ["the ray section has no effect without `launcher: ray`"] if "ray" in config.model_fields_set else []
    if any(keys.gpus for keys in (config, *config.groups.values())):
        raise SetupError("Ray chooses the GPUs; in place of gpus, set CUDA_VISIBLE_DEVICES for each node's Ray")
    if config.advertised_address:
        raise SetupError("under Ray, use `ray start --node-ip-address` in place of advertised_address")
    if ports := config.ray.direct_ingress_ports:
        if ports[0] <= config.port <= ports[1]:
            raise SetupError(f"ray.direct_ingress_ports includes port ({config.port}), which Serve's proxy takes")
        if (count := ports[1] - ports[0] + 1) < config.ray.router_replicas and not config.ray.router_labels:
            raise SetupError(f"ray.direct_ingress_ports has {count} port(s) for {config.ray.router_replicas} routers")
    return []


def check_nodes(config: ClusterConfig, role: str, worker: WorkerConfig) -> None:
    if (nodes := worker.num_nodes) == 1:
        return
    if config.launcher != "ray" or config.ray.address == "local":
        raise SetupError(f"num_nodes is {nodes}, which needs `launcher: ray` and the `ray.address` of a running Ray")
    if (ranks := worker.parallel.ranks) % nodes:
        raise SetupError(
            f"num_nodes is {nodes}, which must divide tensor_parallel_size times pipeline_parallel_size; "
            f"for {role}_servers, that is {ranks}"
        )
    if worker.kv_cache_config.disk_cache_path:
        raise SetupError(
            f"disk_cache_path does not go with num_nodes: {nodes}, since all of a worker's ranks write each file; "
            "use host_cache_size"
        )


def check_autoscaling(config: ClusterConfig) -> list[str]:
    if not (keys := config.autoscaling):
        return []
    counts = {role: group.size for role, group in config.groups_by_role.items()}
    for role, count in counts.items():
        if (key := f"min_{role}_instances") in keys.model_fields_set and getattr(keys, key) > count:
            raise SetupError(f"autoscaling.{key} is {getattr(keys, key)}, but {role}_servers has {count}")
    total, most = sum(counts.values()), keys.max_instances or 0
    if 0 < most < total:
        raise SetupError(f"autoscaling.max_instances is {most}, but the cluster starts with {total} workers")
    if most > total and config.launcher == "ray":
        if any(group.urls for group in config.groups.values()):
            raise SetupError("autoscaling.max_instances does not go with urls: Ray adds workers like those it started")
        return []
    notes = ["autoscaling.max_instances has no effect without `launcher: ray`"] if most > total else []
    if (
        not config.context_servers.size
        or total - counts.get(Role.ENCODER, 0) <= keys.min_context_instances + keys.min_generation_instances
    ):
        notes.append("autoscaling has no worker to shift until one more joins")
    return notes


def check_image_keys(config: ClusterConfig, model: ModelConfig, host: Host) -> set[str]:
    """Returns the keys for images that have no effect."""
    takes_images, encoders = model.vision and config.limit_mm_per_prompt.image, config.encoder_servers
    if encoders and encoders.size:
        if not takes_images:
            cause = (
                "limit_mm_per_prompt allows none" if model.vision else f"this model takes none: {model.why_no_vision}"
            )
            raise SetupError(f"encoder_servers are for images, and {cause}")
        if any(url in config.groups_by_role[role].urls for url in encoders.urls for role in PHASES):
            raise SetupError("a URL of encoder_servers cannot be in another group too")
        if encoders.parallel.ranks > 1:
            raise SetupError("encoder_servers take no parallel sizes; add instances")
        pool_keys = KVCacheConfig.model_fields.keys() - {"dtype", "tokens_per_block"}
        given = encoders.model_fields_set | encoders.kv_cache_config.model_fields_set
        if useless := given & {"router", "speculative_config", "max_seq_len", *pool_keys}:
            raise SetupError(f"encoder_servers run no prompts, so they take no {min(useless)}")
    is_sized = takes_images and "encoder_cache_size" in config.model_fields_set and config.launcher != "ray"
    if is_sized and config.encoder_cache_size > host.free_bytes:
        raise SetupError(f"encoder_cache_size is more than the {host.free_bytes / 2**30:.1f} GiB of free memory")
    unused = {"allowed_media_domains", "mm_processor_kwargs", "encoder_cache_size"} & config.model_fields_set
    return set() if takes_images else {f"{key} (without images)" for key in unused}
