"""The Serve application: a deployment for each worker, and one for the routers."""

from typing import Any

import ray
from ray import serve

from baton.cluster.on_ray.coordinator import CoordinatorReplica
from baton.cluster.on_ray.demands import Node, ResourceDemand, make_demands
from baton.cluster.on_ray.response_store import ResponseStoreReplica
from baton.cluster.on_ray.router import RouterReplica
from baton.cluster.on_ray.worker import WorkerActor
from baton.cluster.reconciler import members_of
from baton.cluster.secret import cluster_secret
from baton.config.gpus import find_gpus
from baton.config.plan import ClusterPlan, plan_only
from baton.config.schema import ClusterConfig, validate
from baton.config.yaml_file import read_yaml
from baton.errors import SetupError
from baton.files import expand_home
from baton.host import this_host

HEAD_RESOURCE = "node:__internal_head__"
_BEYOND_THE_QUEUE = 1 << 16  # so that the router's own admission refuses a request, and Serve's never does
_EVERY_DEPLOYMENT = {
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    "max_constructor_retry_count": 1,  # for the first start only; Serve retries a replacement without limit
}
_deployment: Any = serve.deployment  # its annotations do not allow for options that are passed as a dict


def build_app(args: dict[str, Any]) -> serve.Application:
    """Builds the app for `serve run`, `serve deploy` or KubeRay. Keys in `args` win over its `config` file's."""
    keys = {str(key).lower(): value for key, value in args.items()}
    path = keys.pop("config", None)
    source = str(path or "the application's args")
    settings = {**(read_yaml(expand_home(str(path))) if path else {}), **keys, "launcher": "ray"}
    config = validate(ClusterConfig, settings, source, set())
    if not config.model:
        raise SetupError(f"{source} name no model; pass `model`, or a `config` file that has one")
    if config.ssl_certfile:
        raise SetupError("Serve owns the HTTP port here; move ssl_certfile and ssl_keyfile to its http_options")
    outline, _ = plan_only(config, set())
    # `serve run` builds the application before it connects.
    nodes = live_nodes() if ray.is_initialized() else [Node(this_host().cores, len(find_gpus()))]
    return bind(config, outline, make_demands(config, outline, nodes))


def live_nodes() -> list[Node]:
    return [
        Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def ingress_variables(config: ClusterConfig) -> dict[str, str]:
    """Returns the environment variables that turn on direct ingress, for Serve's controller and the routers."""
    if not (ports := config.ray.direct_ingress_ports):
        return {}
    return {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(ports[0]),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(ports[1] + 1),
    }


def bind(
    config: ClusterConfig, outline: ClusterPlan, demands: list[ResourceDemand], **router_variables: str
) -> serve.Application:
    secret = cluster_secret(outline.shares_workers, outline.secret_file)
    shared = _EVERY_DEPLOYMENT | {
        "graceful_shutdown_timeout_s": config.drain_timeout_seconds + 1,
        "logging_config": {"log_level": "ERROR", "enable_access_log": False},
    }
    config = config.model_copy(update={"ssl_certfile": None, "ssl_keyfile": None, "api_key": None, "admin_key": None})
    workers = max(len(demands), (config.autoscaling and config.autoscaling.max_instances) or 0)
    actors = [
        _deployment(WorkerActor, name=demand.name, **shared, **_placed(demand)).bind(config, demand, workers, secret)
        for demand in demands
    ]
    # One thread runs both Serve's code and the router's, or each chunk would cross from one to the other.
    variables = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", **ingress_variables(config), **router_variables}
    # The head outlives every other node, and a stream cannot outlive its router.
    labels = config.ray.router_labels
    place = {"label_selector": labels} if labels else {"resources": {HEAD_RESOURCE: 0.001}}
    routers = _deployment(
        RouterReplica,
        name="router",
        num_replicas=config.ray.router_replicas,
        max_ongoing_requests=config.max_queued_requests + _BEYOND_THE_QUEUE,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": variables}, **place},
        **shared,
    )
    coordinator = store = None
    shared |= {
        "max_ongoing_requests": 1 << 14,
        "ray_actor_options": {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}},
    }
    if outline.is_changeable:
        coordinator = _deployment(CoordinatorReplica, name="coordinator", **shared).bind(
            config, members_of(outline), demands, workers, secret
        )
    if config.ray.router_replicas > 1:
        store = _deployment(ResponseStoreReplica, name="responses", **shared).bind(
            config.response_store_bytes, config.response_store_seconds, config.logs
        )
    keys = {"api_key": outline.http.api_key, "admin_key": outline.http.admin_key}
    return routers.bind(config.model_copy(update=keys), demands, actors, secret, coordinator, store)


def _placed(demand: ResourceDemand) -> dict[str, Any]:
    options = {
        "placement_group_bundles": [demand.bundle] * demand.nodes,
        "placement_group_strategy": "STRICT_SPREAD" if demand.nodes > 1 else "PACK",
        "ray_actor_options": {"num_cpus": demand.cpus, "num_gpus": demand.gpus},
        "max_ongoing_requests": 1024,  # routers that ask where it is
    }
    selectors = {"placement_group_bundle_label_selector": [demand.labels] * demand.nodes}
    return options | (selectors if demand.labels else {})
