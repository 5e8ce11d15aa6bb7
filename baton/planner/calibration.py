"""`baton bench --step_costs`: starts a cluster's file as 1x1, and measures what its workers' steps cost."""

import asyncio
import contextlib
import itertools
import platform
import re
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from baton.config.gpus import assign_gpus
from baton.config.plan import DEFAULT_MAX_BATCH_SIZE, plan_only
from baton.errors import SetupError
from baton.evals.launch import reach
from baton.evals.load.driver import LoadDriver
from baton.evals.load.prompts import Prompts, ordinary_ids
from baton.evals.load.workloads import Workload
from baton.evals.output import CLUSTER_LOG, progress, table
from baton.evals.targets import Target, split_target
from baton.host import this_host
from baton.planner.costs import VERSION, Costs, Hardware
from baton.planner.deployment import GROUPS, Settings, config_of, normalized, refuse_pipelines, stable_name, without
from baton.planner.probes import LONG_CHUNKS, MOST_OUTPUT_TOKENS, Probed, Prober

_LEAST_CHUNK_TOKENS = 16
_NO_TARGET_MS = 3_600_000
# Keys that would delay the probes, route them differently, or mix them into the operator's records.
_DISTURBING_KEYS = (
    *("speculative_config", "lend_idle_workers", "conditional_disagg_config", "launcher", "ray", "autoscaling"),
    *("max_queue_seconds", "max_queued_requests", "max_seq_len", "max_num_tokens", "max_batch_size"),
    *("request_log", "otlp_config", "report_addr", "slo"),
)


class Calibration:
    """Measures workers like the file's generation workers. Without `num_threads`, each has half of the cores."""

    def __init__(self, file_settings: Settings) -> None:
        given = normalized(file_settings)
        config = config_of(given)
        keys, host = config.generation_servers.over(config), this_host()
        refuse_pipelines(keys)
        ranks = keys.tensor_parallel_size
        threads = keys.num_threads or max(1, host.cores // (2 * ranks))
        settings = without(given, *_DISTURBING_KEYS, "tensor_parallel_size", "pipeline_parallel_size", "num_threads")
        # The probes time whole chunks and whole handoffs.
        settings |= {"lend_idle_workers": False, "slo": {"ttft_ms": _NO_TARGET_MS, "itl_ms": _NO_TARGET_MS}}
        settings = without(settings, "kv_cache_config") | {"tensor_parallel_size": ranks, "num_threads": threads}
        sizing = {"dtype", "tokens_per_block", "free_gpu_memory_fraction"}
        settings["kv_cache_config"] = keys.kv_cache_config.model_dump(exclude_unset=True, include=sizing)
        settings |= {group: settings["generation_servers"] | {"num_instances": 1} for group in GROUPS.values()}
        plan, _ = plan_only(config_of(settings), set())
        self._model, self._engine = plan.model, plan.launched[0].settings.engine
        self._name = stable_name(str(config.model))
        longest = self._engine.max_seq_len
        self._chunk_tokens = min(self._engine.max_num_tokens, (longest - MOST_OUTPUT_TOKENS) // LONG_CHUNKS)
        if self._chunk_tokens < _LEAST_CHUNK_TOKENS:
            raise SetupError(f"the model has only {longest} positions, which is too few to measure attention")
        self._batch_slots = max(keys.max_batch_size or 0, DEFAULT_MAX_BATCH_SIZE)
        settings["context_servers"] |= {"max_num_tokens": self._chunk_tokens}
        settings["generation_servers"] |= {"max_batch_size": self._batch_slots}
        self._target: Target = replace(split_target("file", settings), name="1x1")
        (gpu, *_), *_ = assign_gpus([keys])[0]
        if gpu:
            self._hardware = Hardware(gpu.name, "cuda", host.cores, gpu.free_bytes, threads, ranks)
        else:
            self._hardware = Hardware(_processor_name(), "cpu", host.cores, host.free_bytes, threads, ranks)

    async def measure(self, folder: Path, timeout_seconds: float, rounds: int) -> Costs:
        """Runs the probes. On CPUs, a second cluster shows how much two decoding workers slow each other."""
        hardware, engine = self._hardware, self._engine
        spare_cores = hardware.cores - 2 * hardware.threads * hardware.ranks
        has_neighbour = hardware.device == "cpu" and spare_cores >= 0
        targets = [self._target, replace(self._target, name="its neighbour")] if has_neighbour else [self._target]
        async with contextlib.AsyncExitStack() as stack:
            log = folder / CLUSTER_LOG
            clients = [await stack.enter_async_context(reach(each, log, timeout_seconds)) for each in targets]
            prompts = Prompts(await ordinary_ids(clients[0]), secrets.token_hex())
            router = psutil.Process(clients[0].pid)

            async def probe(workload: Workload, is_crowded: bool) -> Probed:
                before = sum(router.cpu_times()[:2])
                used = clients if is_crowded else clients[:1]
                played = await asyncio.gather(*(LoadDriver(each, workload, prompts).play() for each in used))
                timings = [timing for each in played for timing in each.timings]
                return Probed(timings, sum(router.cpu_times()[:2]) - before, played[0].client_cpu_seconds)

            layout = self._model.kv_layout(engine.tokens_per_block, engine.kv_dtype)
            token_bytes = layout.groups * layout.block_bytes / layout.tokens_per_block
            prober = Prober(
                probe, self._model, self._chunk_tokens, self._batch_slots, token_bytes, has_neighbour, spare_cores
            )
            with progress("Step costs", prober.probes(rounds), "probe") as bar:
                prober.on_probe = bar.update
                identity = self._name, self._model.identity, engine.dtype, engine.kv_dtype
                weights: dict[str, Any] = {
                    "quantization": engine.quantization,
                    "stored_weights": self._model.weights_name(""),
                }
                return await prober.measure(rounds, partial(Costs, VERSION, "measured", *identity, hardware, **weights))


def describe_costs(costs: Costs) -> str:
    steps, hardware = costs.steps, costs.hardware
    curves = dict(steps.prefill), dict(steps.decode)
    rows = [
        [str(rows), *(f"{1000 * curve[rows]:.2f}" if rows in curve else "-" for curve in curves)]
        for rows in sorted(set(itertools.chain(*curves)))
    ]
    lines = [
        f"{costs.model}, {costs.origin}, with {hardware.ranks} rank(s) of {hardware.threads} thread(s) to a worker",
        table([["rows in a step", "prefill, ms", "decode, ms"], *rows], numeric=range(3)),
        f"Attention adds {1e9 * steps.pair_seconds:.1f} ns a key in a prefill, "
        f"and {1e9 * steps.key_seconds:.1f} in a decode.",
        f"A request adds {1000 * costs.request_seconds:.1f} ms. A handoff adds {1000 * costs.handoff_seconds:.1f} ms, "
        f"and moves {costs.transfer_bytes_per_second / 1e9:.2g} GB/s.",
    ]
    if costs.is_on_cpu:
        crowding = costs.crowding
        lines.append(
            f"Beside another, a prefill takes {crowding.prefill:.0%} longer, and a decode {crowding.decode:.0%}."
        )
    return "\n".join(lines)


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
