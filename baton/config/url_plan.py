"""Plans `--launch`: the keys of a `baton serve` for each URL on this machine.

Left alone, each server would claim the whole machine. So they are planned together, and each is given its share.
"""

import socket
from dataclasses import dataclass
from typing import Any

from baton.api.http import show_address
from baton.config.drafters import worker_keys
from baton.config.gpus import gpu_keys_set
from baton.config.plan import ClusterPlan, plan_and_fetch, plan_only
from baton.config.schema import Address, ClusterConfig, GroupConfig, ServerConfig, WorkerConfig
from baton.config.summary import format_table, unchecked_rows, worker_rows
from baton.protocol.sockets import resolve
from baton.worker.settings import WorkerSettings

_WORKER_KEYS = set(WorkerConfig.model_fields)
_GROUP_KEYS = set(GroupConfig.model_fields) - _WORKER_KEYS
_SERVER_KEYS = (set(ServerConfig.model_fields) - _WORKER_KEYS - {"report_addr", "batch_dir"}) | {
    "model",
    "served_model_name",
}


@dataclass(frozen=True)
class UrlPlan:
    servers: dict[Address, dict[str, Any]]
    router: ClusterConfig  # without the keys that went to the servers
    summary: str


def is_local(host: str) -> bool:
    """Whether a host is this machine, which is so if its address can be bound. Nothing is sent."""
    try:
        address = resolve(host)
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except (OSError, UnicodeError):
        return False
    return True


def plan_urls(config: ClusterConfig, no_effect: set[str], with_weights: bool) -> UrlPlan:
    """Plans the local servers, and adds ignored keys to `no_effect`. A URL in both groups takes generation's keys.

    Without weights the plan is only for show, so it may assume GPUs.
    """
    local = {url: name for name, group in config.groups.items() for url in group.urls if is_local(url[0])}
    if not local:
        return UrlPlan({}, config, "No URL is on this machine, so --launch starts nothing more.")
    # Each group's members: the URL of a server, or None for a worker that the router starts itself.
    places: dict[str, list[Address | None]] = {
        name: [url for url in group.urls if local.get(url) == name] if group.urls else [None] * group.launched
        for name, group in config.groups.items()
    }
    as_if_launched = {
        name: group.model_copy(update={"urls": [], "num_instances": len(places[name])}) if places[name] else group
        for name, group in config.groups.items()
    }
    together = config.model_copy(update=as_if_launched)
    plan, _ = plan_and_fetch(together, set()) if with_weights else plan_only(together, set(), may_assume_gpus=True)

    shared = config.model_dump(exclude_unset=True, include=_SERVER_KEYS) | {"enable_batches": False}
    order = [(name, url) for name in places for url in places[name]]
    servers: dict[Address, dict[str, Any]] = {}
    own_workers: dict[str, dict[str, Any]] = {}
    names = {}
    for (name, url), worker in zip(order, plan.launched, strict=True):
        (role,) = worker.roles
        written = worker_keys(config, role)
        keys = _with_share(written, worker.settings, plan)
        if worker.settings.engine.device.gpu is None:
            no_effect |= gpu_keys_set(written)
        if url:
            servers[url] = {**shared, **keys, "hostname": url[0], "port": url[1], "server_role": role.value}
            names[worker.settings.name] = show_address(*url)
        else:  # one group's workers have one set of keys: the last, which is the smallest share, and all their GPUs
            gpus = [*own_workers.get(name, {}).get("gpus", []), *keys.get("gpus", [])]
            own_workers[name] = keys | ({"gpus": gpus} if gpus else {})
    return UrlPlan(servers, _router_config(config, own_workers, set(servers)), _describe(plan, names))


def _describe(plan: ClusterPlan, names: dict[str, str]) -> str:
    """Describes the workers in `names`, under their URLs. The router's own plan describes the rest."""
    local = [worker for worker in plan.launched if worker.settings.name in names]
    rows = [row for worker in local for row in worker_rows(names[worker.settings.name], worker, plan)]
    rows += unchecked_rows(local)
    parted = [note.partition(": ") for note in plan.notes]
    notes = [f"{names[about]}: {text}" for about, _, text in parted if about in names]
    notes += [note for note in plan.notes if note.startswith(("GPU", "warning"))]
    return "A `baton serve` at each local URL:\n" + format_table(rows + [("note", note) for note in notes])


def _with_share(worker: WorkerConfig, settings: WorkerSettings, plan: ClusterPlan) -> dict[str, Any]:
    engine, keys = settings.engine, worker.model_dump(exclude_unset=True)
    layout = plan.model.kv_layout(engine.tokens_per_block, engine.kv_dtype)
    keys |= {"dtype": engine.dtype} | ({} if settings.shares_cores else {"num_threads": settings.threads})
    keys |= {"quantization": engine.quantization} if engine.quantization else {}
    batch, state_blocks = engine.max_batch_size, layout.state_blocks(engine.max_draft_tokens)
    if state_blocks:  # each running sequence's state comes on top of max_tokens
        batch = min(batch, (engine.num_blocks - layout.groups) // state_blocks)
    kv_blocks = engine.num_blocks - batch * state_blocks
    keys |= {"max_batch_size": batch, "max_num_tokens": engine.max_num_tokens}
    if engine.device.gpu is None:
        keys["device"] = "cpu"
    else:
        keys["gpus"] = [engine.device.gpu, *engine.device.other_gpus]
    if engine.debug:  # each `baton serve` would otherwise write to the same folder
        keys["debug_config"]["output_dir"] = engine.debug.folder
    keys["cache_transceiver_config"] = keys.get("cache_transceiver_config", {}) | {"backend": settings.transport}
    keys["kv_cache_config"] = keys.get("kv_cache_config", {}) | {
        "dtype": engine.kv_dtype,
        "tokens_per_block": engine.tokens_per_block,
        "max_tokens": kv_blocks // layout.groups * layout.tokens_per_block if layout.specs else None,
        "free_gpu_memory_fraction": 1.0,  # the fraction is already in max_tokens
    }
    return keys


def _router_config(config: ClusterConfig, own_workers: dict[str, dict[str, Any]], local: set[Address]) -> ClusterConfig:
    gone = _WORKER_KEYS | set(config.groups) | (set() if own_workers else {"logits_processors"})
    settings = config.model_dump(exclude_unset=True, exclude=gone)
    for name, group in config.groups.items():
        # Keys that reach no remote worker stay, so that the router's plan says so.
        kept = {"guided_decoding_backend"} if local.issuperset(group.urls) else _WORKER_KEYS
        settings[name] = {
            **group.over(config).model_dump(exclude_unset=True, include=kept),
            **group.model_dump(exclude_unset=True, include=_GROUP_KEYS),
            **own_workers.get(name, {}),
            "urls": [show_address(*url) for url in group.urls],
        }
    return ClusterConfig.model_validate(settings)
