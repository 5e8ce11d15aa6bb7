"""The model, machines and cluster's file that a plan is for, and each layout's settings on them."""

import copy
import os
import sys
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from baton.config.gpus import Cards, Gpu
from baton.config.plan import DEFAULT_MAX_NUM_TOKENS_ON_GPU, ClusterPlan, launched_workers, make_plan
from baton.config.schema import ClusterConfig, WorkerConfig, validate
from baton.config.shares import share_memory
from baton.errors import SetupError
from baton.evals.targets import AS_WRITTEN, split_target
from baton.host import Host
from baton.models.config import ModelConfig
from baton.models.parts import divide
from baton.planner.costs import Costs
from baton.router.settings import Role, RouterSettings
from baton.runner.settings import EngineSettings

Settings = dict[str, Any]  # of a cluster's file
GROUPS = {Role.CONTEXT: "context_servers", Role.GENERATION: "generation_servers"}
_PORT_KEYS = "hostname", "port"
_NOT_SIMULATED = (
    *("autoscaling", "gpus", "device", "speculative_config", "launcher", "ray", "prompt_adapters"),
    *("ssl_certfile", "ssl_keyfile"),
)


@dataclass(frozen=True)
class ClusterLayout:
    name: str
    counts: dict[Role, int]
    engines: dict[Role, EngineSettings]
    router: RouterSettings
    lease_seconds: float
    settings: Settings
    paces_on_request: bool = False

    @property
    def workers(self) -> int:
        return sum(self.counts.values())

    @property
    def is_split(self) -> bool:
        return bool(self.counts[Role.CONTEXT])


@dataclass(frozen=True)
class Deployment:
    costs: Costs
    model: ModelConfig
    folder: Path
    settings: Settings
    workers_per_machine: int
    has_client: bool = False  # the load comes from the router's machine, as that of `baton bench -c` does
    network_bytes_per_second: float | None = None  # of a worker, to other machines
    host_bytes_per_second: float = 20e9  # between a worker's pool and its host tier
    disk_bytes_per_second: float = 2e9  # of a machine

    def layout(self, context: int, generation: int) -> ClusterLayout:
        settings = copy.deepcopy(self.settings)
        for group, count in zip(GROUPS.values(), (context, generation), strict=True):
            settings[group]["num_instances"] = count
        if not context:  # its workers take over the prompts, and so their chunk size
            chunk = {key: value for key, value in settings["context_servers"].items() if key == "max_num_tokens"}
            settings["generation_servers"] |= chunk
            settings["context_servers"] = {"num_instances": 0}
        return self._resolved(f"{context}x{generation}" if context else f"{generation} aggregated", settings)

    def split(self, name: str) -> ClusterLayout:
        """Returns the layout with this name, which is read as `baton bench --splits` reads it."""
        return self._resolved(name, _split_settings(name, self.settings), is_named=name.partition(":")[0] != AS_WRITTEN)

    def _resolved(self, name: str, settings: Settings, is_named: bool = False) -> ClusterLayout:
        costs, hardware = self.costs, self.costs.hardware
        config = config_of(settings, f"layout {name}")
        counts = {role: config.groups[group].launched for role, group in GROUPS.items()}
        workers = [config.groups[group].over(config) for role, group in GROUPS.items() if counts[role]]
        for worker in workers:
            _refuse_other_workers(worker, costs)
        _refuse_other_ranks(workers, self.model, costs, name, is_named)
        pinned = {"model": settings["model"], **settings, **costs.worker_keys}
        plan = outline(pinned, self.folder, Host(hardware.cores, sys.maxsize), not costs.is_on_cpu)
        keys = {role: worker for role, _, worker in launched_workers(config)}
        engines = {}
        for launched in plan.launched:
            (role,), engine = launched.roles, launched.settings.engine
            blocks = self._pool_blocks(keys[role], engine, min(self.workers_per_machine, sum(counts.values())))
            overlaps = keys[role].overlaps(default=not costs.is_on_cpu or hardware.threads > 1)
            engines[role] = replace(engine, num_blocks=min(blocks, engine.num_blocks), overlaps=overlaps)
        if (kv_dtype := engines[Role.GENERATION].kv_dtype) != costs.kv_dtype:
            raise SetupError(f"kv_cache_config.dtype is {kv_dtype}, and the step costs are for {costs.kv_dtype}")
        lease_seconds = plan.launched[0].settings.transfer_timeout_seconds
        paces_on_request = not counts[Role.CONTEXT] and bool(keys[Role.GENERATION].max_num_tokens)
        return ClusterLayout(name, counts, engines, plan.router, lease_seconds, pinned, paces_on_request)

    def _pool_blocks(self, keys: WorkerConfig, engine: EngineSettings, on_machine: int) -> int:
        hardware, sharers = self.costs.hardware, on_machine if self.costs.is_on_cpu else 1
        limits = {"max_batch_size": engine.max_batch_size, "max_num_tokens": engine.max_num_tokens}
        worker = keys.model_copy(update=limits | {"tensor_parallel_size": hardware.ranks})
        cards: Cards = [
            None if self.costs.is_on_cpu else Gpu(rank, hardware.name, hardware.free_bytes)
            for rank in range(hardware.ranks)
        ]
        layout = self.model.kv_layout(engine.tokens_per_block, engine.kv_dtype)
        host = Host(hardware.cores, hardware.free_bytes, shares_weights=True)
        each = [worker] * sharers, [cards] * sharers, [None] * sharers
        return share_memory(*each, self.model, (engine.dtype, engine.quantization), layout, host)[0]  # type: ignore[arg-type]


def config_of(settings: Settings, source: str = "the cluster's file") -> ClusterConfig:
    return validate(ClusterConfig, settings, source, set())


def stable_name(model: str) -> str:
    """Returns a model's name or its absolute path, so that it holds in any working directory."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.exists(path) or os.path.isdir(path.rpartition(":")[0]) else model


def normalized(file_settings: Settings) -> Settings:
    """Returns the settings with Baton's names for the keys, with both groups, and with `urls` turned into counts."""
    settings = _split_settings(AS_WRITTEN, file_settings)
    for group in GROUPS.values():
        if urls := settings[group].pop("urls", None):
            settings[group]["num_instances"] = len(urls) if isinstance(urls, list) else 1
    return settings


def without(settings: Settings, *keys: str) -> Settings:
    """Returns the settings with these keys removed from the top level and from both groups."""
    kept = {key: value for key, value in settings.items() if key not in keys}
    return kept | {group: {k: v for k, v in settings[group].items() if k not in keys} for group in GROUPS.values()}


def outline(settings: Settings, folder: Path, host: Host, is_for_gpus: bool) -> ClusterPlan:
    """Returns the launcher's plan for one worker of each role, made without a look at this machine's GPUs."""
    settings = without(settings, *_NOT_SIMULATED) | {"device": "cpu"}
    config = config_of(settings)
    for name, group in config.groups.items():
        keys = group.over(config)
        settings[name]["num_instances"] = min(1, group.launched)
        if is_for_gpus and not keys.max_num_tokens and 4 * (keys.max_batch_size or 0) < DEFAULT_MAX_NUM_TOKENS_ON_GPU:
            settings[name]["max_num_tokens"] = DEFAULT_MAX_NUM_TOKENS_ON_GPU
    return make_plan(config_of(settings), folder, host, set())


def refuse_pipelines(keys: WorkerConfig) -> None:
    if keys.pipeline_parallel_size > 1:
        raise SetupError("the steps of a pipeline are not modelled; leave pipeline_parallel_size at 1")
    if keys.num_nodes > 1:
        raise SetupError("the links between a worker's nodes are not modelled; leave num_nodes at 1")


def _split_settings(name: str, settings: Settings) -> Settings:
    """Returns a split's settings with the file's own HTTP port and TLS keys, which `split_target` drops."""
    kept = {key: value for key, value in settings.items() if key.startswith("ssl_") or key in _PORT_KEYS}
    split = split_target(name, settings).settings or {}
    return {key: value for key, value in split.items() if key not in _PORT_KEYS} | kept


def refuse_unmeasured_ranks(keys: WorkerConfig, model: ModelConfig, costs: Costs, source: str) -> None:
    """Refuses a worker with other ranks than were measured. `source` names what gives it those."""
    if (ranks := keys.tensor_parallel_size) != costs.hardware.ranks:
        divide(model, *astuple(keys.parallel_for(model)))  # no measurement would help a size that the model refuses
        raise SetupError(
            f"{source} gives each worker {ranks} rank(s), but the step costs were measured with "
            f"{costs.hardware.ranks}, and hold for no other number; measure again with `baton bench -c FILE "
            f"--step_costs --set tensor_parallel_size={ranks}`, or give --gpu for an estimate"
        )


def _refuse_other_ranks(
    workers: list[WorkerConfig], model: ModelConfig, costs: Costs, layout: str, is_named: bool
) -> None:
    """`is_named` says that the layout's name, such as `1x1`, set its ranks, and not the file."""
    planned = costs.hardware.ranks
    sizes = [w.tensor_parallel_size if "tensor_parallel_size" in w.model_fields_set else planned for w in workers]
    if set(sizes) == {planned}:
        return
    if len(set(sizes)) > 1:
        raise SetupError(
            f"in layout {layout}, context workers have {sizes[0]} rank(s) and generation workers {sizes[1]}; "
            "roles that differ in ranks are not modelled"
        )
    if is_named and sizes[0] == 1:
        raise SetupError(
            f"the plan is for workers of {planned} ranks, but layout {layout} gives each 1; "
            f"a split must name its ranks, as agg-tp{planned} and tp{planned}xtp{planned} do"
        )
    if costs.source == "measured":
        refuse_unmeasured_ranks(workers[0], model, costs, f"layout {layout}")
    divide(model, *astuple(workers[0].parallel_for(model)))
    raise SetupError(
        f"layout {layout} gives each worker {sizes[0]} ranks, but the plan is for {planned}; "
        f"give --tp_size {sizes[0]}, and that many ranks to every split"
    )


def _refuse_other_workers(keys: WorkerConfig, costs: Costs) -> None:
    refuse_pipelines(keys)
    needed = {"quantization": "unquantized weights"} | costs.worker_keys
    del needed["tensor_parallel_size"]
    for key, value in needed.items():
        if key in keys.model_fields_set and (given := getattr(keys, key)) not in (value, "auto", None):
            cure = "change it, or measure with it" if costs.source == "measured" else "leave it out"
            raise SetupError(f"{key} is {given}, and the step costs are for {value}; {cure}")
