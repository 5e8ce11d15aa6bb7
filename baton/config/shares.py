"""Shares a machine's cores and memory out among the ranks of its workers."""

from dataclasses import astuple, dataclass

from baton.config.drafters import PlannedDrafter
from baton.config.gpus import Cards, Gpu, overhead_bytes
from baton.config.schema import WorkerConfig
from baton.errors import SetupError
from baton.host import Host
from baton.kv_cache.layout import DTYPE_BYTES, KVLayout
from baton.kv_cache.spec import LatentSpec
from baton.models.config import ModelConfig
from baton.models.parts import divide
from baton.models.shard import ModelShard
from baton.router.settings import Role
from baton.runner.settings import SCORED_ROWS, TierSettings

Formats = tuple[str, str]  # the weights' dtype and quantization
_LIBRARY_BYTES = 500 << 20  # what a process that has imported torch holds


@dataclass(frozen=True)
class _Rank:
    worker: WorkerConfig
    part: ModelShard
    gpu: Gpu | None
    drafter: PlannedDrafter | None  # only an instance's leader has one

    @property
    def kv_ranks(self) -> int:
        return self.part.ranks if self.part.own_mixers else 1


@dataclass(frozen=True)
class Cores:
    threads: int  # of each rank
    is_flexible: bool = False  # the host's other workers may take some
    numa_node: int | None = None
    rank_nodes: tuple[int, ...] = ()  # the NUMA node of each of several ranks


@dataclass(frozen=True)
class MemoryNeed:
    """What a model's ranks on one device need before any KV."""

    ranks: int
    weight_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Allotment:
    """A model's part of a machine that has other models too. Each list has an item for each launched worker."""

    model_name: str
    gpus: list[Cards]
    gpu_notes: list[str]
    cores: list[Cores]
    tiers: list[TierSettings]
    spare_bytes: dict[Gpu | None, int]  # for the KV of each rank on a device


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def batch_limits(worker: WorkerConfig) -> tuple[int, int]:
    assert worker.max_batch_size and worker.max_num_tokens
    return worker.max_batch_size, worker.max_num_tokens


def share_cores(workers: list[WorkerConfig], on_gpu: list[bool], roles: list[Role], host: Host) -> list[Cores]:
    """A worker of one rank with no `num_threads` may use every core that no other is using.

    It keeps to one NUMA node if each node can have as many workers of each role. The other workers' threads are fixed.
    """
    is_flexible = [
        host.shares_cores
        and not (worker.num_threads or gpu)
        and worker.parallel.ranks == 1
        and worker.kernels == "auto"
        for worker, gpu in zip(workers, on_gpu, strict=True)
    ]
    nodes = list(host.numa_cores.items())
    is_bound = len(nodes) > 1 and all(is_flexible) and all(roles.count(role) % len(nodes) == 0 for role in Role)
    shares = []
    for place, threads in enumerate(_even_threads(workers, host.cores)):
        node, cores = nodes[place % len(nodes)] if is_bound else (None, host.cores)
        rank_nodes = () if on_gpu[place] else _numa_nodes_of_ranks(workers[place], threads, host)
        shares.append(Cores(cores, True, node) if is_flexible[place] else Cores(threads, rank_nodes=rank_nodes))
    return shares


def _numa_nodes_of_ranks(worker: WorkerConfig, threads: int, host: Host) -> tuple[int, ...]:
    """Gives each NUMA node an equal run of the ranks, if they divide so and each node has the cores for its run."""
    each, extra = divmod(worker.ranks_per_node, len(host.numa_cores) or 1)
    if len(host.numa_cores) < 2 or extra or each * threads > min(host.numa_cores.values()):
        return ()
    return tuple(node for node in host.numa_cores for _ in range(each)) * worker.num_nodes


def _even_threads(workers: list[WorkerConfig], cores: int) -> list[int]:
    """Shares the cores that no `num_threads` claims evenly. The first workers, which prefill, get any left over."""
    claimed = sum((worker.num_threads or 0) * worker.ranks_per_node for worker in workers)
    unset = sum(worker.ranks_per_node for worker in workers if not worker.num_threads)
    each, extra = divmod(max(0, cores - claimed), unset or 1)
    threads = []
    for worker in workers:
        if not worker.num_threads and extra >= worker.ranks_per_node:
            extra -= worker.ranks_per_node
            threads.append(each + 1)
        else:
            threads.append(worker.num_threads or max(1, each))
    return threads


def share_memory(
    workers: list[WorkerConfig],
    gpus: list[Cards],
    drafters: list[PlannedDrafter | None],
    model: ModelConfig,
    formats: Formats,
    layout: KVLayout,
    host: Host,
    nodes: int = 1,
    allotment: Allotment | None = None,
) -> list[int]:
    """The most KV blocks that each worker can have: as many as its tightest rank. Each of `nodes` has the weights."""
    if allotment:
        spare_bytes = allotment.spare_bytes
    else:
        needs = memory_needs(workers, gpus, drafters, model, formats, host, nodes)
        spare_bytes = {gpu: _spare_bytes_each(need, host, gpu) for gpu, need in needs.items()}
    instances = _instances(workers, gpus, drafters, model, host)
    return [min(_most_blocks(rank, spare_bytes[rank.gpu], layout) for rank in instance) for instance in instances]


def memory_needs(
    workers: list[WorkerConfig],
    gpus: list[Cards],
    drafters: list[PlannedDrafter | None],
    model: ModelConfig,
    formats: Formats,
    host: Host,
    nodes: int,
) -> dict[Gpu | None, MemoryNeed]:
    ranks = [rank for instance in _instances(workers, gpus, drafters, model, host) for rank in instance]
    return {
        gpu: _need([rank for rank in ranks if rank.gpu == gpu], model, formats, host, gpu, nodes)
        for gpu in dict.fromkeys(rank.gpu for rank in ranks)
    }


def _instances(
    workers: list[WorkerConfig],
    gpus: list[Cards],
    drafters: list[PlannedDrafter | None],
    model: ModelConfig,
    host: Host,
) -> list[list[_Rank]]:
    """Returns each worker's ranks on this machine."""
    instances = []
    for worker, cards, drafter in zip(workers, gpus, drafters, strict=True):
        parts = divide(model, *astuple(worker.parallel_for(model)))
        leader = worker.parallel.leader
        own = [at for at in range(len(parts)) if at // worker.ranks_per_node == host.worker_node]
        instances.append([_Rank(worker, parts[at], cards[at], drafter if at == leader else None) for at in own])
    return instances


def _most_blocks(rank: _Rank, spare_bytes: int, layout: KVLayout) -> int:
    if not layout.specs:
        return 0
    if rank.drafter:
        spare_bytes = max(0, spare_bytes - rank.drafter.state_bytes(layout, batch_limits(rank.worker)[0]))
    pool_bytes = int(spare_bytes * rank.worker.kv_memory_fraction)
    block_bytes = rank.part.of_layout(layout).block_bytes
    block_bytes += rank.drafter.bytes_per_block(layout) * rank.kv_ranks if rank.drafter else 0
    if pool_bytes < (least_bytes := (layout.groups + layout.state_blocks(rank.worker.draft_tokens)) * block_bytes):
        raise SetupError(
            f"too little memory: a worker's KV pool would have {pool_bytes} bytes, and a request takes at least "
            f"{least_bytes}; free some memory or raise free_gpu_memory_fraction"
        )
    return pool_bytes // block_bytes


def _need(
    ranks: list[_Rank], model: ModelConfig, formats: Formats, host: Host, gpu: Gpu | None, nodes: int
) -> MemoryNeed:
    """Adds up the host or GPU memory of the ranks' weights, activations and libraries."""
    row = 4 * (3 * model.hidden_size + 3 * (model.heads + model.kv_heads) * model.head_dim + model.intermediate_size)
    latent = max((spec.head_dim for spec in model.cache_specs if isinstance(spec, LatentSpec)), default=0)
    row += 4 * 3 * model.heads * latent
    if sizes := model.recurrent:
        row += 4 * (2 * sizes.key_heads * sizes.key_dim + 4 * sizes.value_heads * sizes.value_dim)
    if experts := model.experts:  # a row for each choice, before and after the ranks' columns are joined
        row += 4 * (experts.rule.top_k * (2 * experts.inner_size + model.hidden_size) + experts.shared_size)
    activations = sum(
        (batch + tokens) * row + (batch + SCORED_ROWS) * 4 * model.output_width
        for batch, tokens in (batch_limits(rank.worker) for rank in ranks)
    )
    others = (len(ranks) + 1) * _LIBRARY_BYTES
    if gpu:
        others = sum(overhead_bytes(rank.worker, model, rank.part) for rank in ranks)
    parts = [rank.part for rank in ranks]
    are_shared = host.shares_weights and not gpu and all(rank.worker.kernels != "reference" for rank in ranks)
    weights = sum(model.weight_bytes(*formats, part) for part in ([*set(parts)] * nodes if are_shared else parts))
    if model.vision:  # each instance's leader has the whole tower
        leaders = sum(rank.part.rank == 0 and model.layers - 1 in rank.part.layers for rank in ranks)
        weights += min(leaders, nodes if are_shared else leaders) * model.vision.parameters * DTYPE_BYTES[formats[0]]
        activations += leaders * model.vision.working_bytes(DTYPE_BYTES[formats[0]])
    weights += sum(rank.drafter.weight_bytes(*formats) for rank in ranks if rank.drafter)
    adapted = (rank for rank in ranks if rank.worker.enable_lora)
    others += sum(rank.worker.lora_config.most_bytes(model, rank.part, DTYPE_BYTES[formats[0]]) for rank in adapted)
    return MemoryNeed(len(ranks), weights, weights + activations + others)


def _spare_bytes_each(need: MemoryNeed, host: Host, gpu: Gpu | None) -> int:
    """Returns the bytes of host or GPU memory left for each rank's KV."""
    needed, free_bytes = need.total_bytes, (gpu or host).free_bytes
    if needed > free_bytes:
        where = f" on GPU {gpu.index} ({gpu.name})" if gpu else ""
        raise SetupError(
            f"too little memory{where}: {need.ranks} worker process(es) with {gibibytes(need.weight_bytes)} of weights "
            f"in all need {gibibytes(needed)} before any KV, and {gibibytes(free_bytes)} is available"
        )
    return (free_bytes - needed) // need.ranks
