"""Resolves every default of a cluster against its model and its machine."""

from dataclasses import dataclass
from pathlib import Path

from baton.cluster.config import Address, ClusterConfig, WorkerConfig
from baton.cluster.host import Host
from baton.engine.settings import EngineSettings
from baton.errors import SetupError
from baton.kernels.kv_layout import DTYPE_BYTES, KVLayout
from baton.models.config import ModelConfig, read_model_config
from baton.router.placement import Role
from baton.worker.settings import WorkerSettings

DEFAULT_MAX_BATCH_SIZE = 64
DEFAULT_MAX_NUM_TOKENS = 512
_LIBRARY_BYTES = 500 << 20  # what a process that has imported torch holds
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LaunchedWorker:
    roles: frozenset[Role]
    settings: WorkerSettings


@dataclass(frozen=True)
class JoinedWorker:
    roles: frozenset[Role]
    address: Address  # of its `baton serve`


@dataclass(frozen=True)
class Plan:
    model_name: str
    model_folder: Path
    model: ModelConfig
    hostname: str
    port: int
    launched: list[LaunchedWorker]
    joined: list[JoinedWorker]
    shares_workers: bool  # its workers talk to processes that another command started
    notes: list[str]


def make_plan(config: ClusterConfig, folder: Path, host: Host, no_effect: set[str], joinable: bool = False) -> Plan:
    """`joinable` lets other routers use the launched workers."""
    assert config.model
    model = read_model_config(folder)
    groups = {Role.CONTEXT: config.context_servers, Role.GENERATION: config.generation_servers}
    if not (config.generation_servers.launched or config.generation_servers.urls):
        raise SetupError("generation_servers.num_instances must be at least 1")
    addresses = dict.fromkeys(address for group in groups.values() for address in group.urls)
    joined = [JoinedWorker(frozenset(role for role in Role if a in groups[role].urls), a) for a in addresses]
    shares_workers = joinable or bool(joined)

    wanted = [(role, index, group.over(config)) for role, group in groups.items() for index in range(group.launched)]
    workers = [worker for *_, worker in wanted]
    agreed = _agree(workers, model)
    threads = _share_cores(workers, host.cores)
    spare_bytes = _spare_bytes_each(workers, model, agreed.dtype, host)
    notes = [f"these keys have no effect: {', '.join(sorted(no_effect))}"] if no_effect else []
    launched = []
    for (role, index, worker), thread_count in zip(wanted, threads, strict=True):
        engine = _engine_settings(worker, model, folder, agreed, spare_bytes)
        settings = WorkerSettings(
            name="worker" if joinable else f"{role}-{index}",
            host=config.hostname if shares_workers else LOOPBACK,
            threads=thread_count,
            transport=agreed.transport,
            transfer_timeout_seconds=worker.cache_transceiver_config.kv_transfer_timeout_ms / 1000,
            engine=engine,
        )
        launched.append(LaunchedWorker(frozenset(Role) if joinable else frozenset([role]), settings))
        if index == 0 and (worker.max_seq_len or 0) > model.max_positions:
            notes.append(f"{settings.name}: max_seq_len is cut to the model's {model.max_positions}")
        if index == 0 and engine.longest_request < engine.max_seq_len:
            notes.append(f"{settings.name}: its KV pool limits a request to {engine.longest_request} tokens")
    name = config.served_model_name or config.model
    return Plan(name, folder, model, config.hostname, config.port, launched, joined, shares_workers, notes)


@dataclass(frozen=True)
class _Agreed:
    """What all the workers of a cluster must have in common."""

    dtype: str
    transport: str
    layout: KVLayout


def _agree(workers: list[WorkerConfig], model: ModelConfig) -> _Agreed:
    """A worker that leaves such a key at its default follows the one that sets it."""

    def one(key: str, values: list[str], default: str) -> str:
        chosen = list(dict.fromkeys(value for value in values if value not in ("auto", "default")))
        if len(chosen) > 1:
            raise SetupError(
                f"{key} is {chosen[0]} for context_servers and {chosen[1]} for generation_servers; they must agree"
            )
        return chosen[0] if chosen else default

    caches = [worker.kv_cache_config for worker in workers]
    dtype = one("dtype", [worker.dtype for worker in workers], model.dtype)
    kv_dtype = one("kv_cache_config.dtype", [cache.dtype for cache in caches], dtype)
    sizes = [str(cache.tokens_per_block) for cache in caches if "tokens_per_block" in cache.model_fields_set]
    tokens_per_block = one(
        "kv_cache_config.tokens_per_block", sizes, str(WorkerConfig().kv_cache_config.tokens_per_block)
    )
    transport = one(
        "cache_transceiver_config.backend", [w.cache_transceiver_config.backend for w in workers], "default"
    )
    return _Agreed(dtype, transport, model.kv_layout(int(tokens_per_block), kv_dtype))


def _share_cores(workers: list[WorkerConfig], cores: int) -> list[int]:
    """Cores that no `num_threads` claims are shared evenly. The first workers, which prefill, get any left over."""
    unset = [index for index, worker in enumerate(workers) if worker.num_threads is None]
    each, extra = divmod(max(0, cores - sum(worker.num_threads or 0 for worker in workers)), len(unset) or 1)
    return [worker.num_threads or max(1, each + (index in unset[:extra])) for index, worker in enumerate(workers)]


def _batch_limits(worker: WorkerConfig) -> tuple[int, int]:
    batch = worker.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    return batch, worker.max_num_tokens or max(DEFAULT_MAX_NUM_TOKENS, 2 * batch)


def _spare_bytes_each(workers: list[WorkerConfig], model: ModelConfig, dtype: str, host: Host) -> int:
    """The memory left for each worker's KV once every process has its weights, activations and libraries."""
    if not workers:
        return 0
    weights = model.parameters * DTYPE_BYTES[dtype]
    row = 4 * (3 * model.hidden_size + 3 * (model.heads + model.kv_heads) * model.head_dim + model.intermediate_size)
    activations = sum(
        (batch + tokens) * row + batch * 4 * model.vocab_size for batch, tokens in map(_batch_limits, workers)
    )
    needed = len(workers) * weights + activations + (len(workers) + 1) * _LIBRARY_BYTES
    if needed > host.free_bytes:
        raise SetupError(
            f"too little memory: {len(workers)} worker(s) with {gibibytes(weights)} of weights each need "
            f"{gibibytes(needed)} before any KV, and {gibibytes(host.free_bytes)} is available"
        )
    return (host.free_bytes - needed) // len(workers)


def _engine_settings(
    worker: WorkerConfig, model: ModelConfig, folder: Path, agreed: _Agreed, spare_bytes: int
) -> EngineSettings:
    layout, cache = agreed.layout, worker.kv_cache_config
    max_batch_size, max_num_tokens = _batch_limits(worker)
    max_seq_len = min(worker.max_seq_len or model.max_positions, model.max_positions)
    pool_bytes = int(spare_bytes * (cache.free_gpu_memory_fraction or worker.free_gpu_memory_fraction))
    if pool_bytes < layout.block_bytes:
        raise SetupError(
            f"too little memory: a worker's KV pool would have {pool_bytes} bytes, and one block takes "
            f"{layout.block_bytes}; free some memory or raise free_gpu_memory_fraction"
        )
    useful_blocks = (
        layout.blocks_for(cache.max_tokens) if cache.max_tokens else max_batch_size * layout.blocks_for(max_seq_len)
    )
    return EngineSettings(
        model_folder=str(folder),
        dtype=agreed.dtype,
        kv_dtype=layout.dtype,
        tokens_per_block=layout.tokens_per_block,
        num_blocks=min(useful_blocks, pool_bytes // layout.block_bytes),
        max_seq_len=max_seq_len,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
    )


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
