"""Plans several models on one machine. Left alone each would claim all of it, so each is given an allotment."""

import functools
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from baton.config import gpus
from baton.config.drafters import plan_drafters
from baton.config.model_list import ModelEntry
from baton.config.plan import ClusterPlan, launched_workers, make_plan, open_input_processor
from baton.config.schema import WorkerConfig
from baton.config.shares import Allotment, Cores, MemoryNeed, gibibytes, memory_needs, share_cores
from baton.config.tiers import plan_tiers
from baton.errors import SetupError
from baton.frontend.input_processor import InputProcessor
from baton.host import Host
from baton.kv_cache.layout import KVLayout
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.runner.settings import TierSettings


@dataclass(frozen=True)
class PlannedModel:
    entry: ModelEntry
    plan: ClusterPlan
    input_processor: InputProcessor
    host: Host
    allotment: Allotment

    def planned_again(self) -> "PlannedModel":
        """Plans the model within the same allotment, after a download: the weights' files have the say on the dtype."""
        entry = self.entry
        plan = make_plan(entry.config, self.plan.files.folder, self.host, entry.no_effect, allotment=self.allotment)
        return replace(self, plan=plan, input_processor=open_input_processor(plan))


@dataclass(frozen=True)
class UnreadableModel:
    """A model whose files are missing, damaged or not supported."""

    entry: ModelEntry
    problem: str


@dataclass(eq=False)
class _Claimant:
    entry: ModelEntry
    folder: Path
    workers: list[WorkerConfig]
    cards: list[gpus.Cards] = field(default_factory=list)
    gpu_notes: list[str] = field(default_factory=list)
    cores: list[Cores] = field(default_factory=list)
    tiers: list[TierSettings] = field(default_factory=list)
    needs: dict[gpus.Gpu | None, MemoryNeed] = field(default_factory=dict)
    layout: KVLayout | None = None  # None if it starts no worker

    def allotment(self, spare_bytes: dict[gpus.Gpu | None, int]) -> Allotment:
        return Allotment(self.entry.names[0], self.cards, self.gpu_notes, self.cores, self.tiers, spare_bytes)


def plan_models(
    entries: list[ModelEntry], host: Host, may_assume_gpus: bool = False
) -> list[PlannedModel | UnreadableModel]:
    """Plans every entry, and fetches no weights. Keys that cannot work, or too little memory, raise a SetupError."""
    models: dict[str, PlannedModel | UnreadableModel] = {}
    claimants = []
    for entry in entries:
        config = entry.config
        assert config.model
        try:
            read_model_config(folder := locate_model(config.model, False, config.revision, not config.tokenizer))
        except (SetupError, OSError) as error:
            models[entry.source] = UnreadableModel(entry, str(error))
        else:
            claimants.append(_Claimant(entry, folder, [worker for *_, worker in launched_workers(config)]))
    _share_gpus(claimants, may_assume_gpus)
    _share_cores(claimants, host)
    for each in claimants:
        with each.entry.named_in_errors():
            _find_needs(each, host)
    _check_disk_limits(claimants)
    spare_bytes = _share_memory(claimants, host)
    for each in claimants:
        allotment = each.allotment(spare_bytes)
        with each.entry.named_in_errors():
            plan = make_plan(each.entry.config, each.folder, host, each.entry.no_effect, allotment=allotment)
        try:
            models[each.entry.source] = PlannedModel(each.entry, plan, open_input_processor(plan), host, allotment)
        except (SetupError, OSError) as error:  # such as a damaged tokenizer
            models[each.entry.source] = UnreadableModel(each.entry, str(error))
    return [models[entry.source] for entry in entries]


def _share_gpus(claimants: list[_Claimant], may_assume: bool) -> None:
    find = functools.cache(gpus.find_gpus)  # each search takes seconds
    for each in claimants:
        with each.entry.named_in_errors():
            _, each.gpu_notes = gpus.assign_gpus(each.workers, find, may_assume)
    cards = iter(gpus.assign_gpus([worker for each in claimants for worker in each.workers], find, may_assume)[0])
    for each in claimants:
        each.cards = list(islice(cards, len(each.workers)))


def _share_cores(claimants: list[_Claimant], host: Host) -> None:
    """Workers keep to NUMA nodes only if every model's would: one that spans the nodes is on another core board."""

    def shared(among: list[_Claimant], host: Host) -> list[Cores]:
        workers = [worker for each in among for worker in each.workers]
        roles = [role for each in among for role, *_ in launched_workers(each.entry.config)]
        return share_cores(workers, [any(cards) for each in among for cards in each.cards], roles, host)

    is_bound = all(cores.numa_node is not None for each in claimants for cores in shared([each], host))
    cores = iter(shared(claimants, host if is_bound else replace(host, numa_cores={})))
    for each in claimants:
        each.cores = list(islice(cores, len(each.workers)))


def _find_needs(each: _Claimant, host: Host) -> None:
    """Plans the model as if memory had no limit, to learn what it needs before any KV and what its tiers ask for."""
    each.tiers = [TierSettings()] * len(each.workers)
    no_limit = each.allotment(defaultdict(lambda: sys.maxsize))
    plan = make_plan(each.entry.config, each.folder, host, set(), allotment=no_limit)
    if not (engines := [worker.settings.engine for worker in plan.launched]):
        return
    workers = [
        worker.model_copy(update={"max_batch_size": engine.max_batch_size, "max_num_tokens": engine.max_num_tokens})
        for worker, engine in zip(each.workers, engines, strict=True)
    ]
    drafters = plan_drafters(workers, plan.model, each.folder, plan.files.tokenizer_folder)
    formats, nodes = (engines[0].dtype, engines[0].quantization), len({cores.numa_node for cores in each.cores})
    each.layout = plan.model.kv_layout(engines[0].tokens_per_block, engines[0].kv_dtype)
    each.needs = memory_needs(
        workers, each.cards, drafters, each.entry.config.loaded_part(plan.model), formats, host, nodes
    )
    each.tiers = plan_tiers(each.workers, each.layout, sys.maxsize)


def _check_disk_limits(claimants: list[_Claimant]) -> None:
    limits: dict[str, int] = {}
    for each in claimants:
        for tiers in each.tiers:
            if limits.setdefault(tiers.disk_path, tiers.disk_bytes) != tiers.disk_bytes:
                raise SetupError(
                    f"{each.entry.source}: an earlier model has another disk_cache_size for {tiers.disk_path}; "
                    "one folder has one limit"
                )


def _share_memory(claimants: list[_Claimant], host: Host) -> dict[gpus.Gpu | None, int]:
    """Cuts the host tiers to fit, and returns the bytes that each KV pool on each device may draw on."""
    left_bytes, pools = {}, Counter[gpus.Gpu | None]()
    for device in dict.fromkeys([None, *(device for each in claimants for device in each.needs)]):
        users = [each for each in claimants if device in each.needs]
        free_bytes, needed_bytes = (device or host).free_bytes, sum(each.needs[device].total_bytes for each in users)
        if needed_bytes > free_bytes:
            where = f" on GPU {device.index} ({device.name})" if device else ""
            parts = ", ".join(f"{each.entry.names[0]!r} {gibibytes(each.needs[device].total_bytes)}" for each in users)
            raise SetupError(
                f"too little memory{where}: the models need {gibibytes(needed_bytes)} before any KV ({parts}), "
                f"and {gibibytes(free_bytes)} is available"
            )
        left_bytes[device] = free_bytes - needed_bytes
        pools[device] = sum(each.needs[device].ranks for each in users if each.layout and each.layout.specs)

    def tier_bytes(each: _Claimant) -> int:
        return sum(tiers.host_bytes for tiers in each.tiers)

    asked_bytes = sum(map(tier_bytes, claimants))
    for each in claimants:
        if each.layout and asked_bytes:
            each.tiers = plan_tiers(each.workers, each.layout, left_bytes[None] * tier_bytes(each) // asked_bytes)
    left_bytes[None] -= sum(map(tier_bytes, claimants))
    return {device: size // max(1, pools[device]) for device, size in left_bytes.items()}
