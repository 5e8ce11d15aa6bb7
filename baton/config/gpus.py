"""Assigns GPUs and device settings to launched workers. The launcher loads no torch, so a child finds the GPUs."""

import ctypes
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from baton.config.schema import MAX_RANKS, WorkerConfig
from baton.errors import SetupError
from baton.host import this_host
from baton.kv_cache.spec import MOST_SLOTS
from baton.models.config import ModelConfig
from baton.models.shard import ModelShard
from baton.processes import ChildDied, start_child
from baton.runner.settings import HEADS, SCORED_ROWS, DeviceSettings, is_interpreted

_PROBE_SECONDS = 180
_RUNTIME_BYTES = 1200 << 20  # a CUDA context, loaded kernels and graphs, and the start-up check's memory
_HEAD_ROWS = 10  # of hidden states for each token: three copies of three tapped layers, and the draft head's own
_SHARED_CARD = "warning: ranks of one instance share a GPU, so they exchange tensors through the host, which is slow"
_LARGEST_DEFAULT_GRAPH = 512  # rows. A larger step takes the card longer than its launches take the host


@dataclass(frozen=True)
class Gpu:
    index: int  # among those that CUDA_VISIBLE_DEVICES leaves
    name: str = ""
    free_bytes: int = 0
    problem: str | None = None  # why it cannot be used
    is_assumed: bool = False  # by `baton check`, where no GPU is visible. Its memory is unknown, and so has no limit


Cards = list[Gpu | None]  # of an instance's ranks; None is the CPU


def find_gpus() -> list[Gpu]:
    """Returns the visible GPUs. On a machine without NVIDIA's driver, no child is started."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    return [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else probe_gpus()


def probe_gpus() -> list[Gpu]:
    # The probe has no lifeline, so it stays in this session, where Ctrl-C reaches it.
    with start_child("baton.kernels.gpu.probe", stderr=subprocess.PIPE, start_new_session=False) as probe:
        try:
            printed, errors = probe.communicate(timeout=_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            probe.kill()
            return [Gpu(0, problem=f"CUDA did not answer in {_PROBE_SECONDS} s")]
    if probe.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return [Gpu(0, problem=last_line or f"torch {ChildDied(probe.returncode)}")]
    return [Gpu(index, **fields) for index, fields in enumerate(json.loads(printed.splitlines()[-1]))]


def assign_gpus(
    workers: list[WorkerConfig], find: Callable[[], list[Gpu]] | None = None, may_assume: bool = False
) -> tuple[list[Cards], list[str]]:
    """Returns each worker's GPUs, and notes. A rank takes the least shared GPU that it may use, then the emptiest.

    With `may_assume`, GPUs that are asked for are taken to exist if none is visible. Such a plan cannot be started.
    """
    given: list[Cards] = [[None] * worker.parallel.ranks for worker in workers]
    if all(worker.device == "cpu" for worker in workers):
        return given, []
    needs_gpu = any(map(asks_for_gpu, workers))
    if is_interpreted():  # it stands in only where a GPU was asked for
        found = [Gpu(0, "Triton's interpreter", this_host().free_bytes // 2)] if needs_gpu else []
    else:
        found = (find or find_gpus)()
    if is_assumed := may_assume and needs_gpu and not found:
        found = [_assumed(index) for index in range(min(MAX_RANKS, sum(map(len, given))))]
    usable = [gpu for gpu in found if not gpu.problem]
    notes = [f"GPU {gpu.index} is not used: {gpu.problem}" for gpu in found if gpu.problem]
    if needs_gpu and not usable:
        problem = found[0].problem if found else "no NVIDIA driver was found, or CUDA_VISIBLE_DEVICES hides every GPU"
        raise SetupError(f"a GPU is asked for, but {problem}; set `device: cpu` to run without one")

    sharers: Counter[Gpu] = Counter()
    # Workers that name their GPUs choose first, so that the others can keep out of their way.
    for index, worker in sorted(enumerate(workers), key=lambda pair: not pair[1].gpus):
        if worker.device != "cpu" and usable:
            choices = [_assumed(at) if is_assumed else _named(at, found) for at in worker.gpus] or usable
            cards: Cards = []
            for _ in range(worker.ranks_per_node):
                gpu = min(choices, key=lambda gpu: (cards.count(gpu), sharers[gpu], -(gpu.free_bytes >> 30)))
                cards.append(gpu)
                sharers[gpu] += 1
            given[index] = cards * worker.num_nodes  # each node plans for itself, and reads its own ranks' part
            if len(set(cards)) < len(cards) and _SHARED_CARD not in notes:
                notes.append(_SHARED_CARD)
    if len({gpu and gpu.name for cards in given for gpu in cards}) > 1:
        notes.append("warning: the workers are on different kinds of device, and an answer's bits may depend on which")
    return given, notes


def asks_for_gpu(worker: WorkerConfig) -> bool:
    return worker.device == "cuda" or (worker.device == "auto" and bool(worker.gpus))


def _assumed(index: int) -> Gpu:
    return Gpu(index, "assumed", sys.maxsize, is_assumed=True)


def _named(index: int, found: list[Gpu]) -> Gpu:
    if index >= len(found):
        raise SetupError(f"gpus lists {index}, but the visible GPUs are 0 to {len(found) - 1}")
    if found[index].problem:
        raise SetupError(f"gpus lists {index}, but {found[index].problem}")
    return found[index]


def gpu_keys_set(worker: WorkerConfig) -> set[str]:
    return worker.model_fields_set & {"cuda_graph_config", "use_cuda_graph", "gpus"}


def device_settings(worker: WorkerConfig, cards: Cards) -> DeviceSettings:
    uses_reference, indices = worker.kernels == "reference", [gpu.index for gpu in cards if gpu]
    if not indices:
        return DeviceSettings(uses_reference=uses_reference)
    assert worker.max_batch_size and worker.max_num_tokens
    graphs, batch_slots = worker.cuda_graph_config, min(worker.max_batch_size, worker.max_num_tokens)
    rows_each = 1 + worker.draft_tokens
    most = min(
        min(batch_slots, graphs.max_batch_size or batch_slots) * rows_each,
        batch_slots + SCORED_ROWS,
        worker.max_num_tokens,
    )
    sizes = graphs.batch_sizes
    if sizes is None:
        sizes = [1, 2, 4, *range(8, 128, 8), *range(128, _LARGEST_DEFAULT_GRAPH + 1, 32)]
    gathers_through_host = worker.tensor_parallel_size > 1 and len(set(indices)) < worker.ranks_per_node
    rows_vary = worker.tensor_parallel_size > 1 and worker.enable_attention_dp  # each rank's share of a batch does
    has_graphs = worker.use_cuda_graph and not (uses_reference or gathers_through_host or rows_vary)
    cut = sorted({min(size, most) for size in sizes}) if has_graphs else []
    return DeviceSettings(indices[0], uses_reference, tuple(cut), graphs.enable_padding, tuple(indices[1:]))


def overhead_bytes(worker: WorkerConfig, model: ModelConfig, part: ModelShard) -> int:
    """Returns the GPU memory that a rank needs beside weights, activations and KV."""
    assert worker.max_batch_size and worker.max_num_tokens
    logits = 4 * (worker.max_batch_size + SCORED_ROWS) * 4 * model.vocab_size  # the graphs', and the sampler's
    parts = worker.max_num_tokens * 4 * 4 * model.hidden_size
    rotary = 2 * min(worker.max_seq_len or model.max_positions, model.max_positions) * 4 * model.head_dim
    widest = max((spec.output_dim for spec in model.attention_specs), default=0)
    splits = 2 * MOST_SLOTS * len(part.mixers.heads) * 4 * widest  # the graphs', and those of plain launches
    has_head = worker.speculative_config and worker.speculative_config.decoding_type in HEADS
    features = worker.max_num_tokens * 4 * _HEAD_ROWS * model.hidden_size if has_head else 0
    return _RUNTIME_BYTES + logits + parts + rotary + splits + features
