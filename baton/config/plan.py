"""Resolves every default of a cluster against its model and its machine."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from urllib.parse import quote

from baton.batches.settings import BatchSettings
from baton.config.batch_settings import batch_settings
from baton.config.checks import check_autoscaling, check_image_keys, check_launcher_keys, check_nodes
from baton.config.drafters import PlannedDrafter, fetch_drafters, plan_drafters, worker_keys
from baton.config.gpus import Cards, Gpu, assign_gpus, device_settings, gpu_keys_set
from baton.config.http_settings import HttpSettings, http_settings
from baton.config.lora_keys import locate_lora_modules
from baton.config.schema import EXPERT_KEYS, STATE_KEYS, Address, ClusterConfig, KVCacheConfig, WorkerConfig
from baton.config.shares import Allotment, batch_limits, share_cores, share_memory
from baton.config.tiers import notes_on_tiers, plan_tiers
from baton.errors import SetupError
from baton.frontend.input_processor import InputProcessor, InputSettings
from baton.frontend.prompt_tables import read_adapter
from baton.host import Host, this_host
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES, KVLayout
from baton.models.config import ModelConfig, read_model_config
from baton.models.locate import locate_adapter, locate_model, locate_tokenizer
from baton.models.lora_file import check_takes_lora
from baton.router.settings import PHASES, Role, RouterSettings, Routing, Slo
from baton.runner.settings import EngineSettings, NodeSettings
from baton.worker.settings import WorkerSettings

DEFAULT_MAX_BATCH_SIZE = 64
DEFAULT_MAX_NUM_TOKENS = 512
DEFAULT_MAX_NUM_TOKENS_ON_GPU = 2048
DEFAULT_LONGEST_SOURCE = 2048  # of an encoder-decoder, whose encoder takes its input in one step
_TOKENS_PER_BATCH_SLOT = 4  # on a worker with both phases, decodes should take at most a quarter of a step
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LaunchedWorker:
    roles: frozenset[Role]
    settings: WorkerSettings
    has_assumed_gpus: bool = False  # so the size of its KV pool is not known


@dataclass(frozen=True)
class JoinedWorker:
    roles: frozenset[Role]
    address: Address  # of its `baton serve`


@dataclass(frozen=True)
class ClusterPlan:
    files: InputSettings
    model: ModelConfig
    http: HttpSettings
    router: RouterSettings
    launched: list[LaunchedWorker]
    joined: list[JoinedWorker]
    is_joinable: bool  # other routers may use this cluster's worker
    secret_file: str | None
    notes: list[str]
    batches: BatchSettings | None  # None where the port is shared with other models
    is_outline: bool = False  # under Ray, each worker's device and pool are settled later, on its own node

    @property
    def shares_workers(self) -> bool:
        """Whether the workers talk to processes that another command started, now or later."""
        return self.is_joinable or bool(self.joined or self.http.admin_key)

    @property
    def is_changeable(self) -> bool:
        """Whether workers and their roles may change while the cluster runs."""
        return bool(self.http.admin_key or self.router.autoscaling)


def plan_and_fetch(
    config: ClusterConfig, no_effect: set[str], joinable: bool = False
) -> tuple[ClusterPlan, InputProcessor]:
    """Plans a cluster and then fetches its weights, so that a model that cannot be served costs no download."""
    plan, input_processor = plan_only(config, no_effect, joinable)
    if plan.launched:
        assert config.model
        fetch_drafters([worker for *_, worker in launched_workers(config)])
        plan = make_plan(
            config,
            locate_model(config.model, True, config.revision, not config.tokenizer),
            this_host(),
            no_effect,
            joinable,
        )
    return plan, input_processor


def plan_only(
    config: ClusterConfig, no_effect: set[str], joinable: bool = False, may_assume_gpus: bool = False
) -> tuple[ClusterPlan, InputProcessor]:
    """Plans a cluster on this machine, and fetches no weights."""
    assert config.model
    plan = make_plan(
        config,
        locate_model(config.model, False, config.revision, not config.tokenizer),
        this_host(),
        no_effect,
        joinable,
        may_assume_gpus=may_assume_gpus,
    )
    return plan, open_input_processor(plan)


def open_input_processor(plan: ClusterPlan) -> InputProcessor:
    input_processor = InputProcessor(plan.files, plan.model)
    for name, table in input_processor.adapters.items():
        for worker in plan.launched:
            if (most := worker.settings.engine.max_prompt_table_rows) is not None and table.rows > most:
                raise SetupError(
                    f"prompt adapter {name!r} has {table.rows} rows, and a request may have {most} "
                    "(max_prompt_embedding_table_size divided by max_batch_size)"
                )
    return input_processor


def make_plan(
    config: ClusterConfig,
    folder: Path,
    host: Host,
    no_effect: set[str],
    joinable: bool = False,
    only: str | None = None,
    allotment: Allotment | None = None,
    may_assume_gpus: bool = False,
) -> ClusterPlan:
    """Plans a cluster. `joinable` lets other routers use its workers; `only` names the one worker to run here."""
    assert config.model
    model, groups = read_model_config(folder), config.groups_by_role
    if not config.generation_servers.size:
        raise SetupError("generation_servers.num_instances must be at least 1")
    addresses = dict.fromkeys(address for group in groups.values() for address in group.urls)
    joined = [JoinedWorker(frozenset(role for role in groups if a in groups[role].urls), a) for a in addresses]
    http = http_settings(config)
    shares_workers = joinable or bool(joined or (http.admin_key and config.advertised_address))

    adapters = {name: locate_adapter(place) for name, place in config.prompt_adapters.items()}
    tokenizer = locate_tokenizer(config.tokenizer) if config.tokenizer else folder
    backends = [group.over(config).guided_decoding_backend for group in groups.values()]
    name, *aliases = dict.fromkeys(config.served_model_name or [config.model])
    files = InputSettings(
        name=name,
        aliases=tuple(aliases),
        folder=folder,
        tokenizer_folder=tokenizer,
        chat_template=config.chat_template,
        adapters=adapters,
        grammar_backend=_agreed_value("guided_decoding_backend", backends, "auto"),
        is_lenient=config.guided_decoding_lenient,
        tool_parser=config.tool_parser,
        reasoning_parser=config.reasoning_parser,
        generation_config=config.generation_config,
        lora_modules=locate_lora_modules(config.lora_modules, config.lora_folders, (name, *aliases)),
        images=config.image_settings(),
    )
    no_effect = no_effect | check_image_keys(config, model, host)
    if config.takes_lora:
        check_takes_lora(model)
    elif any(keys.lora_config.model_fields_set for keys in (config, *groups.values())):
        no_effect = no_effect | {"lora_config (with enable_lora: false)"}
    has_one_phase = config.context_servers.size or (joinable and config.is_meant_for_one_role)
    is_mixed = not has_one_phase and model.kind != "encoder"

    tables = (read_adapter(name, place, model.hidden_size) for name, place in adapters.items())
    adapter_rows = max((table.rows for table in tables), default=1)
    wanted = launched_workers(config)
    for role, _, worker in wanted:
        check_nodes(config, role, worker)
    agreed = _agree([worker for *_, worker in wanted], model)
    wanted = [(role, index, worker) for role, index, worker in wanted if only in (None, f"{role}-{index}")]
    launcher_notes, is_outline = check_launcher_keys(config), config.launcher == "ray" and not only
    host = Host(host.cores, sys.maxsize) if is_outline else host
    if config.launcher == "ray":  # each worker keeps to the CPUs that it reserves
        host = replace(host, shares_cores=False)
    on_cpu = {"device": "cpu"} if is_outline else {}
    if allotment:
        gpus, gpu_notes = allotment.gpus, allotment.gpu_notes
    else:
        placed = [worker.model_copy(update=on_cpu) for *_, worker in wanted]
        gpus, gpu_notes = assign_gpus(placed, may_assume=may_assume_gpus)
    workers = [
        _with_batch_limits(w, config.loaded_part(model), is_mixed, adapter_rows, own[0])
        for (*_, w), own in zip(wanted, gpus, strict=True)
    ]
    on_gpu, roles = [any(own) for own in gpus], [role for role, *_ in wanted]
    cores = allotment.cores if allotment else share_cores(workers, on_gpu, roles, host)
    drafters = plan_drafters(workers, model, folder, tokenizer)
    nodes = len({each.numa_node for each in cores})
    copies = min(on_gpu.count(False), nodes if host.shares_weights else len(workers))  # of the weights, in host memory
    spread = min((worker.num_nodes for worker in workers), default=1)
    spare_bytes = host.free_bytes - copies * model.weight_bytes(agreed.dtype, agreed.quantization) // spread
    tiers = allotment.tiers if allotment else plan_tiers(workers, agreed.layout, spare_bytes)
    host = replace(host, free_bytes=host.free_bytes - sum(each.host_bytes for each in tiers))
    blocks = share_memory(
        workers,
        gpus,
        drafters,
        config.loaded_part(model),
        (agreed.dtype, agreed.quantization),
        agreed.layout,
        host,
        nodes,
        allotment,
    )
    no_effect = no_effect if any(map(any, gpus)) or is_outline else no_effect.union(*map(gpu_keys_set, workers))
    if not model.experts:
        no_effect = no_effect.union(*(worker.model_fields_set & set(EXPERT_KEYS) for worker in workers))
    if not model.recurrent:
        no_effect = no_effect.union(*(worker.kv_cache_config.model_fields_set & set(STATE_KEYS) for worker in workers))
    if any(worker.enable_attention_dp and not worker.parallel_for(model).attention_dp for worker in workers):
        no_effect = no_effect | {"enable_attention_dp (except for a decoder with a tensor_parallel_size above 1)"}
    if config.ucx_devices and agreed.transport != "nixl":
        no_effect = no_effect | {"ucx_devices (without cache_transceiver_config.backend: nixl)"}
    notes = [f"these keys have no effect: {', '.join(sorted(no_effect))}"] if no_effect else []
    notes += gpu_notes + launcher_notes + check_autoscaling(config)
    for role, group in groups.items():
        keys = group.over(config).model_fields_set | (config.model_fields_set & {"logits_processors"})
        keys -= {"guided_decoding_backend"}  # the router chooses
        if group.urls and keys:
            notes.append(f"{role}_servers are joined, and keep their own {', '.join(sorted(keys))}")
    launched = []
    for place, ((role, index, written), worker) in enumerate(zip(wanted, workers, strict=True)):
        name = "worker" if joinable else f"{role}-{index}"
        engine = _engine_settings(
            worker, config, model, files, agreed, cores[place].threads, blocks[place], gpus[place], drafters[place]
        )
        engine = replace(engine, tiers=tiers[place], device=replace(engine.device, numa_nodes=cores[place].rank_nodes))
        dumps = f"{quote(allotment.model_name, safe='')}/{name}" if allotment else name
        if debug := worker.debug_config.settings(dumps, model):  # a graph's replay cannot be looked into
            engine = replace(engine, debug=debug, device=replace(engine.device, graph_sizes=()))
        settings = WorkerSettings(
            name=name,
            host=config.shared_worker_host(config.hostname, joinable) if shares_workers else LOOPBACK,
            threads=cores[place].threads,
            transport=agreed.transport,
            transfer_timeout_seconds=worker.cache_transceiver_config.kv_transfer_timeout_ms / 1000,
            hang_timeout_seconds=config.worker_timeout_seconds,
            drain_timeout_seconds=config.drain_timeout_seconds,
            engine=engine,
            shares_cores=cores[place].is_flexible,
            paces_on_request=is_mixed and bool(written.max_num_tokens),
            numa_node=cores[place].numa_node,
            network=config.network(shares_workers),
            model_name=allotment.model_name if allotment else "",
            logs=config.logs,
        )
        is_assumed = any(gpu and gpu.is_assumed for gpu in gpus[place])
        launched.append(LaunchedWorker(frozenset(PHASES) if joinable else frozenset([role]), settings, is_assumed))
        if index == 0 and role is not Role.ENCODER:
            if written.max_num_tokens not in (None, tokens := worker.max_num_tokens):
                notes.append(f"{name}: max_num_tokens is raised to {tokens}, since one step computes a whole image")
            notes += [f"{settings.name}: {note}" for note in _notes_on(worker, engine, model, is_mixed)]
    router, batches = _router_settings(config), batch_settings(config, files.name)
    return ClusterPlan(
        files, model, http, router, launched, joined, joinable, config.cluster_secret_file, notes, batches, is_outline
    )


def launched_workers(config: ClusterConfig) -> list[tuple[Role, int, WorkerConfig]]:
    keys = {role: worker_keys(config, role) for role in config.groups_by_role}
    return [(role, at, keys[role]) for role, group in config.groups_by_role.items() for at in range(group.launched)]


def _router_settings(config: ClusterConfig) -> RouterSettings:
    chosen = {role: config.groups_by_role[role].router for role in PHASES}
    shared = config.router.model_dump()
    routing = {
        role: Routing(**shared | (own.model_dump(exclude_unset=True) if own else {})) for role, own in chosen.items()
    }
    # Each place where `use_tokens` is set must reach a role whose routing weighs a load.
    asking = [[role] for role, own in chosen.items() if own and own.use_tokens]
    if config.router.use_tokens:
        asking.append(list(PHASES))
    if any(all(routing[role].type == "round_robin" for role in roles) for roles in asking):
        raise SetupError("router.use_tokens would have no effect, since round_robin weighs no load; remove one of them")
    return RouterSettings(
        routing,
        config.conditional_disagg_config.max_local_prefill_length,
        observing=config.observing(),
        slo=Slo(*config.targets.seconds),
        autoscaling=config.autoscaling.settings() if config.autoscaling else None,
        **config.model_dump(include={field.name for field in fields(RouterSettings)} - {"autoscaling", "slo"}),
    )


def _notes_on(worker: WorkerConfig, engine: EngineSettings, model: ModelConfig, is_mixed: bool) -> Iterator[str]:
    batch, tokens = engine.max_batch_size, engine.max_num_tokens
    if (worker.max_seq_len or 0) > model.max_positions:
        yield f"max_seq_len is cut to the model's {model.max_positions}"
    if engine.debug:
        yield f"debug_config slows each step, and writes to {engine.debug.folder}"
    layout = model.kv_layout(engine.tokens_per_block, engine.kv_dtype)
    yield from notes_on_tiers(worker.kv_cache_config, engine.tiers, layout)
    if model.kind == "encoder":
        if worker.kv_cache_config.dtype in QUANTIZED_KV_DTYPES:
            yield f"an encoder keeps no KV, so kv_cache_config.dtype: {worker.kv_cache_config.dtype} has no effect"
        if tokens < engine.max_seq_len:
            yield f"max_num_tokens limits an input to {tokens} tokens, and the model takes {engine.max_seq_len}"
        return
    longest = engine.longest_request(layout)
    pool_tokens = engine.num_blocks // layout.groups * layout.tokens_per_block
    if pool_tokens < (worker.kv_cache_config.max_tokens or 0):
        yield f"free memory cuts kv_cache_config.max_tokens to {pool_tokens}"
    if longest < engine.max_seq_len:
        yield f"its KV pool limits a request to {longest} tokens"
    if worker.max_prompt_embedding_table_size and not engine.max_prompt_table_rows:
        yield f"max_prompt_embedding_table_size is below max_batch_size ({batch}), so no request may have a table"
    if is_mixed and batch * _TOKENS_PER_BATCH_SLOT > tokens and batch > 1:
        yield (
            f"warning: {batch} decodes would take over a quarter of max_num_tokens ({tokens}) and slow every prefill; "
            f"{batch * _TOKENS_PER_BATCH_SLOT} or more would not"
        )


@dataclass(frozen=True)
class _SharedSettings:
    """The settings that all the workers of a cluster must have in common."""

    dtype: str
    quantization: str
    transport: str
    layout: KVLayout


def _agreed_value(key: str, values: Iterable[str], default: str) -> str:
    chosen = list(dict.fromkeys(value for value in values if value not in ("auto", "default")))
    if len(chosen) > 1:
        raise SetupError(
            f"{key} is {chosen[0]} for context_servers and {chosen[1]} for generation_servers; they must agree"
        )
    return chosen[0] if chosen else default


def _agree(workers: list[WorkerConfig], model: ModelConfig) -> _SharedSettings:
    """The settings that all workers share. A worker that leaves one at its default follows the worker that sets it."""
    caches = [worker.kv_cache_config for worker in workers]
    dtype = _agreed_value("dtype", [worker.dtype for worker in workers], model.dtype)
    kv_dtype = _agreed_value("kv_cache_config.dtype", [cache.dtype for cache in caches], dtype)
    if model.kind == "encoder" and kv_dtype in QUANTIZED_KV_DTYPES:
        kv_dtype = dtype  # its scratch KV is not quantized, so it keeps its usual numerics id
    quantization = _agreed_value("quantization", [worker.quantization for worker in workers], "")
    if (stored := model.weights_name("")) and quantization not in stored.lower():
        raise SetupError(f"quantization: {quantization} is for 16-bit weights, and these are {stored} already")
    sizes = [str(cache.tokens_per_block) for cache in caches if "tokens_per_block" in cache.model_fields_set]
    tokens_per_block = _agreed_value("kv_cache_config.tokens_per_block", sizes, str(KVCacheConfig().tokens_per_block))
    backends = [worker.cache_transceiver_config.backend for worker in workers]
    transport = _agreed_value("cache_transceiver_config.backend", backends, "default")
    transport = "zmq" if model.kind == "encoder" else transport  # it sends no KV, so it loads no library for that
    return _SharedSettings(dtype, quantization, transport, model.kv_layout(int(tokens_per_block), kv_dtype))


def weight_bytes(config: ClusterConfig, model: ModelConfig) -> int:
    """Returns about what one copy of the weights takes, in the format that the cluster's workers agree on."""
    agreed = _agree([worker for *_, worker in launched_workers(config)], model)
    return model.weight_bytes(agreed.dtype, agreed.quantization)


def _with_batch_limits(
    worker: WorkerConfig, model: ModelConfig, is_mixed: bool, adapter_rows: int, gpu: Gpu | None
) -> WorkerConfig:
    """Fills in max_batch_size and max_num_tokens. If only one is given, the other's default is fitted to it."""
    batch, tokens = worker.max_batch_size, worker.max_num_tokens
    if is_mixed and batch and tokens and tokens <= batch:
        raise SetupError(
            f"max_num_tokens ({tokens}) leaves no room for prefill beside max_batch_size ({batch}) decodes, on a "
            "worker that runs both phases; raise the first or lower the second"
        )
    if batch is None:
        fitting = tokens // (_TOKENS_PER_BATCH_SLOT if is_mixed else 1) if tokens else DEFAULT_MAX_BATCH_SIZE
        tables = (worker.max_prompt_embedding_table_size or 0) // adapter_rows
        batch = max(1, min(DEFAULT_MAX_BATCH_SIZE, fitting, tables or fitting))
    longest_inputs = {"decoder": 0, "encoder": model.max_positions, "encoder-decoder": DEFAULT_LONGEST_SOURCE}
    usual = DEFAULT_MAX_NUM_TOKENS_ON_GPU if gpu else DEFAULT_MAX_NUM_TOKENS
    tokens = tokens or max(usual, _TOKENS_PER_BATCH_SLOT * batch, longest_inputs[model.kind])
    if model.vision and model.vision.is_bidirectional:  # any worker may have to compute a prompt, after a failover
        tokens = max(tokens, model.vision.most_tokens)
    return worker.model_copy(update={"max_batch_size": batch, "max_num_tokens": tokens})


def _engine_settings(
    worker: WorkerConfig,
    config: ClusterConfig,
    model: ModelConfig,
    files: InputSettings,
    agreed: _SharedSettings,
    threads: int,
    most_blocks: int,
    cards: Cards,
    drafter: PlannedDrafter | None,
) -> EngineSettings:
    layout, cache = agreed.layout, worker.kv_cache_config
    max_batch_size, max_num_tokens = batch_limits(worker)
    max_seq_len = min(worker.max_seq_len or model.max_positions, model.max_positions)
    # The pool is the prefix cache too, so a smaller batch or a shorter max_seq_len does not shrink it.
    window_tokens = layout.logical_blocks_for(model.max_positions) * layout.tokens_per_block
    useful_tokens = cache.max_tokens or max(max_batch_size, DEFAULT_MAX_BATCH_SIZE) * window_tokens
    useful_blocks = layout.logical_blocks_for(useful_tokens) * layout.groups
    useful_blocks += max_batch_size * layout.state_blocks(worker.draft_tokens)
    table_rows = worker.max_prompt_embedding_table_size
    return EngineSettings(
        model_folder=str(files.folder),
        tokenizer_folder=str(files.tokenizer_folder),
        dtype=agreed.dtype,
        kv_dtype=layout.dtype,
        quantization=agreed.quantization,
        tokens_per_block=layout.tokens_per_block,
        num_blocks=min(useful_blocks, most_blocks),
        max_seq_len=max_seq_len,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        overcommits=worker.scheduler_config.capacity_scheduler_policy == "max_utilization",
        reuses_blocks=cache.enable_block_reuse and model.kind != "encoder",
        reuses_partial_blocks=cache.enable_partial_reuse,
        max_cached_prompts=cache.max_cached_prompts,
        state_snapshot_fraction=cache.state_snapshot_fraction,
        state_snapshot_interval=cache.mamba_state_cache_interval,
        max_prompt_table_rows=None if table_rows is None else table_rows // max_batch_size,
        takes_images=bool(config.limit_mm_per_prompt.image),
        encoder_cache_bytes=config.encoder_cache_size,
        logits_processors=config.logits_processors,
        device=device_settings(worker, cards),
        parallel=worker.parallel_for(model),
        nodes=NodeSettings(worker.num_nodes, silence_seconds=config.worker_timeout_seconds),
        speculation=drafter.settings if drafter else None,
        lora=worker.lora_config.settings() if worker.enable_lora else None,
        overlaps=worker.overlaps(default=any(cards) or threads > 1),
    )
