"""Describes a plan, and a running cluster, for the operator."""

import json
import shlex
import time
from dataclasses import dataclass

import psutil
from pydantic import ByteSize

from baton.api.http import show_address
from baton.config.plan import LOOPBACK, ClusterPlan, LaunchedWorker
from baton.config.shares import gibibytes
from baton.models.config import ModelConfig
from baton.models.vision_config import NO_TOWER
from baton.router.connections import WorkerConnection
from baton.router.settings import Role
from baton.runner.settings import EngineSettings
from baton.worker.settings import WorkerSettings

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "decoder": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}),
    "encoder-decoder": ("completions", {"prompt": "translate English to German: Good morning.", "temperature": 0}),
    "embeddings": ("embeddings", {"input": "Hello"}),
    "scores": ("rerank", {"query": "What is a baton?", "documents": ["It rains.", "A baton is a stick."]}),
}
_LENDING = {None: "phases are placed by latency", True: "idle workers lend", False: "each role keeps to its phase"}
_BETWEEN_HOSTS = (
    "zmq, encrypted, between hosts; on a trusted fabric, `cache_transceiver_config.backend: nixl` is faster"
)

_UNCHECKED = (
    "no GPU is visible here, so the plan assumes the cards that `gpus` lists, or else one for each rank",
    "whether they exist, can run Baton's kernels and hold the weights; the KV pools' sizes",
    "cores and host memory are this machine's; run `baton check` again on the one with the cards",
)


@dataclass(frozen=True)
class StartedWorker:
    connection: WorkerConnection
    instruction_set: str | None  # unknown for a worker that was joined
    transport_note: str | None


def local_name(host: str) -> str:
    """Returns the address at which this machine reaches a server of its own that listens on `host`."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def describe_size(model: ModelConfig) -> str:
    size = f"{model.parameters / 1e6:,.0f}M parameters"
    if experts := model.experts:
        size += (
            f" ({model.active_parameters / 1e6:,.0f}M active, {experts.rule.top_k} of {experts.rule.experts} experts)"
        )
    return f"{size}, {model.layers} layers"


def describe_plan(plan: ClusterPlan) -> str:
    model, is_encoder, slo = plan.model, plan.model.kind == "encoder", plan.router.slo
    size = describe_size(model)
    if weights := model.weights_name(plan.launched[0].settings.engine.quantization if plan.launched else ""):
        size += f", {weights} weights"
    rows = [("model", f"{plan.files.name}: {size}"), ("router", str(plan.http))]
    if (images := plan.files.images).max_images and model.why_no_vision != NO_TOWER:
        rows.append(("images", f"none are taken: {model.why_no_vision}"))
    elif images.max_images and model.vision:
        remote = f", and from {', '.join(images.allowed_domains)}" if images.allowed_domains else ""
        tower = f"a vision tower of {model.vision.parameters / 1e6:,.0f}M parameters"
        rows.append(("images", f"{tower}; up to {images.max_images} a request, in data: URLs{remote}"))
    for worker in plan.launched:
        rows += worker_rows(worker.settings.name, worker, plan)
    for joined in plan.joined:
        rows.append((show_address(*joined.address), "joined for " + " and ".join(sorted(joined.roles))))
    if is_encoder:
        rows.append(("encoder", f"it gives {model.product}, and has one phase: all its workers share the inputs alike"))
    elif len(plan.launched) + len(plan.joined) > 1:
        routing = ", ".join(f"{role} {routing.type}" for role, routing in plan.router.routing.items())
        rows.append(("routing", f"{routing}; {_LENDING[plan.router.lend_idle_workers]}"))
    if not is_encoder:
        rows.append(("slo", _targets(slo.ttft_seconds, slo.itl_seconds)))
    if scaling := plan.router.autoscaling:
        rows.append(
            ("autoscaling", _targets(scaling.ttft_seconds or slo.ttft_seconds, scaling.itl_seconds or slo.itl_seconds))
        )
    if plan.launched and not is_encoder:
        transport = plan.launched[0].settings.transport
        rows.append(("transport", "nixl within a host, otherwise zmq" if transport == "default" else transport))
    return format_table(rows + [("note", note) for note in plan.notes] + unchecked_rows(plan.launched))


def unchecked_rows(workers: list[LaunchedWorker]) -> list[tuple[str, str]]:
    """Says what `baton check` could not know, if it had to assume these workers' GPUs."""
    if not any(worker.has_assumed_gpus for worker in workers):
        return []
    return list(zip(("assumed", "not checked", ""), _UNCHECKED, strict=True))


def worker_rows(label: str, worker: LaunchedWorker, plan: ClusterPlan) -> list[tuple[str, str]]:
    settings, engine = worker.settings, worker.settings.engine
    if plan.is_outline:
        ranks = f", {_layout_of(engine)}" if engine.parallel.ranks > 1 else ""
        ranks += f" over {engine.nodes.count} nodes" if engine.nodes.count > 1 else ""
        return [(label, f"a Ray actor{ranks}, {engine.dtype}; its device and KV pool depend on its node")]
    limits = f"max_batch_size {engine.max_batch_size}, max_num_tokens {engine.max_num_tokens}"
    rows = [(label, f"{_runs_on(settings)}, {engine.dtype}, {limits}, max_seq_len {engine.max_seq_len}")]
    if plan.model.kind == "encoder":
        return rows
    if Role.ENCODER in worker.roles:
        return [(label, f"{_runs_on(settings)}, {engine.dtype}, encodes images")]
    layout = plan.model.kv_layout(engine.tokens_per_block, engine.kv_dtype)
    blocks, is_sized = f"blocks of {engine.tokens_per_block} tokens in {engine.kv_dtype}", not worker.has_assumed_gpus
    if is_sized:
        size = gibibytes(engine.num_blocks * layout.block_bytes)
        shared = ", less while others need the memory" if engine.device.gpu is None else ""
        rows.append(("", f"KV pool: {engine.num_blocks} {blocks}, up to {size}{shared}"))
    else:
        rows.append(("", f"KV pool: {blocks}; how many depends on the card's free memory"))
    if engine.tiers.host_bytes:
        rows.append(("", f"host tier: {_size(engine.tiers.host_bytes)}"))
    if engine.tiers.disk_path:
        rows.append(("", f"disk tier: up to {_size(engine.tiers.disk_bytes)} in {engine.tiers.disk_path}"))
    if engine.parallel.attention_dp:
        rows.append(
            ("", f"attention data parallelism: {engine.parallel.kv_ranks} such pools, each with its own requests")
        )
    if state_blocks := layout.state_blocks(engine.max_draft_tokens):
        snapshots = f"; up to {engine.most_snapshots(layout)} snapshots are cached" if is_sized else ""
        rows.append(("", f"a sequence's recurrent state takes {state_blocks} blocks{snapshots}"))
    if Role.GENERATION in worker.roles:
        rows.append(("", _decoding(engine, settings.threads)))
        whole = engine.num_blocks // layout.blocks_needed(engine.longest_request(layout), engine.max_num_tokens)
        if is_sized and whole < engine.max_batch_size and not engine.overcommits:
            rows.append(("", f"that is {whole} chat(s) at once without a max_tokens; MAX_UTILIZATION admits more"))
    return rows


def describe_workers(workers: list[StartedWorker]) -> list[tuple[str, str]]:
    rows = []
    for worker in workers:
        connection = worker.connection
        kernels = f", {worker.instruction_set} kernels" if worker.instruction_set else ""
        address = show_address(connection.address.host, connection.address.port)
        rows.append((connection.name, f"pid {connection.welcome.pid}, {address}{kernels}"))
    why = next((f" ({worker.transport_note})" for worker in workers if worker.transport_note), "")
    welcome = workers[0].connection.welcome
    transport = " and ".join(dict.fromkeys(worker.connection.welcome.transport for worker in workers)) + why
    if not welcome.is_nixl_only and any(worker.connection.address.is_encrypted for worker in workers):
        transport = _BETWEEN_HOSTS
    return [*rows, ("transport", transport)] if welcome.pool_blocks else rows


def describe_ready(plan: ClusterPlan, port: int, rows: list[tuple[str, str]]) -> str:
    seconds = time.time() - psutil.Process().create_time()
    url = plan.http.url(local_name(plan.http.hostname), port)
    route, fields = _EXAMPLES[plan.model.product if plan.model.kind == "encoder" else plan.model.kind]
    body = json.dumps({"model": plan.files.name, **fields})
    curl = shlex.join(["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", body])
    if plan.http.api_key:
        curl += ' -H "Authorization: Bearer $BATON_API_KEY"'
    table = format_table([*rows, ("dashboard", f"{url}/dashboard")])
    return f"{table}\nReady at {url} after {seconds:.1f} s. Try:\n  {curl}"


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _targets(ttft_seconds: float | None, itl_seconds: float | None) -> str:
    first, others = (
        f"{1000 * each:g} ms" if each else "a time set from step costs" for each in (ttft_seconds, itl_seconds)
    )
    return f"first token in {first}, the others in {others}"


def _runs_on(settings: WorkerSettings) -> str:
    device, parallel = settings.engine.device, settings.engine.parallel
    cards = "+".join(map(str, (device.gpu, *device.other_gpus)[: settings.engine.ranks_per_node]))
    threads = f"{settings.threads} thread(s){' a rank' if parallel.ranks > 1 else ''}"
    if settings.shares_cores:
        threads = f"up to {threads}" + ("" if settings.numa_node is None else f" on NUMA node {settings.numa_node}")
    if device.numa_nodes:
        threads += f" on NUMA nodes {'+'.join(map(str, dict.fromkeys(device.numa_nodes)))}"
    place = threads if device.gpu is None else f"GPU {cards}"
    if (nodes := settings.engine.nodes.count) > 1:
        place += f", on each of {nodes} nodes"
    return f"{_layout_of(settings.engine)}, {place}" if parallel.ranks > 1 else place


def _layout_of(engine: EngineSettings) -> str:
    parallel = engine.parallel
    return f"tp{parallel.tensor}pp{parallel.pipeline}" + (f"ep{parallel.expert}" if parallel.expert > 1 else "")


def _decoding(engine: EngineSettings, threads: int) -> str:
    why_off = " (it gains nothing on one core)" if engine.device.gpu is None and threads == 1 else ""
    overlap = "overlap scheduler on" if engine.overlaps else f"overlap scheduler off{why_off}"
    if not (drafts := engine.speculation):
        return overlap
    return f"{drafts.drafter} drafts of {'up to ' if drafts.adapts else ''}{drafts.max_draft_tokens} tokens, {overlap}"


def format_table(rows: list[tuple[str, str]]) -> str:
    width = max(12, *(len(label) for label, _ in rows))
    return "\n".join(f"  {label:{width}}  {text}" for label, text in rows)
