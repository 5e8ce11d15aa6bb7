"""Sizes a worker for the Ray node that this process runs on."""

from dataclasses import replace

import ray

from baton.cluster.on_ray.demands import ResourceDemand
from baton.config.drafters import fetch_drafters
from baton.config.plan import ClusterPlan, launched_workers, make_plan, weight_bytes
from baton.config.schema import ClusterConfig
from baton.host import Host, this_host
from baton.models.config import read_model_config
from baton.models.locate import locate_model

_BYTES_BESIDE_WEIGHTS = 2 << 30


def plan_on_this_node(config: ClusterConfig, demand: ResourceDemand, workers: int, worker_node: int) -> ClusterPlan:
    """Returns a plan of one of the cluster's `workers`. Of that one's nodes, this is number `worker_node`."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    sharers = max(1, min(workers, int(node["Resources"].get("CPU", 0) / demand.cpus)))
    host = replace(this_host(), worker_node=worker_node)
    return plan_on_node(config, demand, host, node["NodeManagerAddress"], sharers)


def plan_on_node(config: ClusterConfig, demand: ResourceDemand, host: Host, address: str, sharers: int) -> ClusterPlan:
    """Returns a plan of this worker alone. `sharers` is how many workers may share the node's memory."""
    assert config.model
    folder = locate_model(config.model, True, config.revision, not config.tokenizer)
    role = f"{min(demand.roles)}_servers"
    group = getattr(config, role)
    update: dict[str, object] = {"device": "cuda" if demand.gpus else "cpu"}
    if 0 < demand.gpus < 1:  # Ray does not enforce a fraction of a GPU, so the KV pool must keep to it
        fraction = group.over(config).kv_memory_fraction * demand.gpus
        update["kv_cache_config"] = group.kv_cache_config.model_copy(update={"free_gpu_memory_fraction": fraction})
    config = config.model_copy(update={role: group.model_copy(update=update)})

    fetch_drafters([keys for own, _, keys in launched_workers(config) if own in demand.roles])
    own_weight_bytes = weight_bytes(config, read_model_config(folder)) // demand.nodes
    fixed_bytes = min(host.free_bytes, own_weight_bytes + _BYTES_BESIDE_WEIGHTS)
    share = replace(host, free_bytes=fixed_bytes + (host.free_bytes - fixed_bytes) // sharers)
    plan = make_plan(config, folder, share, set(), only=demand.name)
    (worker,) = plan.launched
    engine = replace(worker.settings.engine, nodes=replace(worker.settings.engine.nodes, address=address))
    settings = replace(worker.settings, host=address, threads=demand.threads, engine=engine)
    return replace(plan, launched=[replace(worker, settings=settings)])
