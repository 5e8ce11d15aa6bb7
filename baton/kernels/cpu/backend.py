import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from baton.core_board import CoreBoard
from baton.host import numa_cpus
from baton.kernels.cpu import jit, memory, records
from baton.kernels.cpu.arena import Arena, SharedArena
from baton.kernels.cpu.batch import describe_batch
from baton.kernels.cpu.forward import run_forward
from baton.kernels.cpu.recorder import OPERATIONS, Buffers, ProgramRecorder, Relay
from baton.kernels.cpu.sampling import run_sampling, sampling_scratch_floats
from baton.kernels.cpu.target import INTEGERS, TARGET
from baton.kernels.cpu.threads import ThreadPool
from baton.kernels.interface import (
    POOL_DTYPES,
    Forward,
    Kernels,
    KVCache,
    Ops,
    Rows,
    SampleResult,
    SampleSpec,
    TokenSpan,
)
from baton.kernels.lora import ROW_SETS
from baton.kv_cache.layout import KVLayout
from baton.shared_memory import SharedFile, can_share

_NO_OPERATIONS = np.zeros(0, records.OPERATION)


class CpuKernels(Kernels):
    find_operation = OPERATIONS.find
    family = TARGET.family
    instruction_set = TARGET.name if INTEGERS.name == TARGET.name else f"{TARGET.name} and {INTEGERS.name}"

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPool(threads)
        self._committer = ThreadPoolExecutor(1, "commit")
        self.arena = Arena()
        self._progress = np.zeros(1, np.int64)
        self._scratch = torch.empty(threads, 0)
        self._scratch_addresses = np.zeros(threads, np.int64)

    @property
    def progress(self) -> int:
        return int(self._progress[0])

    @contextmanager
    def sharing(self, name: str) -> Iterator[Arena]:
        self.arena = Arena()
        with suppress(OSError):  # such as a limit on file sizes; the weights are then this worker's own
            if can_share():
                nodes = "+".join(map(str, numa_cpus()))  # workers that keep to a node have a copy there
                self.arena = SharedArena(SharedFile(jit.CACHE_DIRECTORY / "weights", f"{name}-{nodes}"))
        try:
            yield self.arena
            self.arena.seal()
        finally:
            self.arena = Arena()

    def new_arena(self) -> Arena:
        return Arena()

    def share_cores(self, board: CoreBoard) -> bool:
        self._threads.board = board
        return True

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        return KVCache(layout, memory.zeros((num_blocks, layout.block_elements), POOL_DTYPES[layout.dtype]))

    def expect_writes(self, cache: KVCache, blocks: range) -> None:
        self._committer.submit(memory.commit, cache.data[blocks.start : blocks.stop])

    def keep_cache(self, cache: KVCache, is_kept: bool) -> None:
        if not is_kept:  # its pages come back as they are written
            memory.release(cache.data)

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Forward:
        return self._prepare(forward, max_tokens, max_logit_rows, {})

    def prepare_in_turn(self, forwards: Sequence[Callable[[Ops], Rows]], max_tokens: int) -> list[Forward]:
        buffers: Buffers = {}
        return [self._prepare(forward, max_tokens, 1, buffers) for forward in forwards]

    def _prepare(
        self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int, buffers: Buffers
    ) -> Forward:
        recorder = ProgramRecorder(self._threads.threads)
        result = forward(OPERATIONS.bind(recorder))
        program, output = recorder.assemble(result, max_tokens, max_logit_rows, buffers)

        @functools.cache
        def kernels() -> np.ndarray:
            return np.array([jit.callback(*each).address for each in recorder.opcodes], np.int64)

        def run(spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
            batch, _arrays_in_use = describe_batch(spans, recorder.batch_words)
            counts = {field: int(batch[field][0]) for field in ROW_SETS}
            assert counts["rows"] <= max_tokens and counts["logit_rows"] <= max_logit_rows
            args = kernels(), batch, self._scratches(recorder.scratch_floats), self._progress, self._threads.gates
            self._load(run_forward, _NO_OPERATIONS, *args)
            for piece in program:
                if isinstance(piece, Relay):
                    if meanwhile:
                        meanwhile()
                    read, written = (counts[field] * piece.per_token for field in piece.count_fields)
                    piece.move(piece.source[:read], piece.target[:written])
                else:
                    self._threads.run(run_forward, len(piece), piece, *args, meanwhile=meanwhile)
                meanwhile = None
            return output[: counts[result.count_field]]

        return run

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        assert logits.dtype == torch.float32 and logits.stride(1) == 1
        assert num_tokens <= logits.shape[1]
        rows, row_bytes = len(logits), 4 * logits.stride(0)
        addresses = range(logits.data_ptr(), logits.data_ptr() + rows * row_bytes, row_bytes)
        table = np.array([_describe_draw(draw, addresses[draw.row], num_tokens) for draw in draws], records.DRAW)
        top_ids = np.empty((len(draws), max((draw.logprobs or 0 for draw in draws), default=0)), np.int64)
        top_logprobs = np.empty(top_ids.shape, np.float32)
        args = logits.shape[1], num_tokens, self._scratches(sampling_scratch_floats(num_tokens)), top_ids, top_logprobs
        self._load(run_sampling, table[:0], *args)
        self._threads.run(run_sampling, 1, table, *args, threads=max(1, min(len(draws), self._threads.running_threads)))

        results = []
        for row, (*_, wanted, token, _, _, _, logprob) in enumerate(table.tolist()):
            if token < 0 or wanted < 0:
                results.append(SampleResult(token if token >= 0 else None, None, []))
            else:
                top = zip(top_ids[row, :wanted].tolist(), top_logprobs[row, :wanted].tolist(), strict=True)
                results.append(SampleResult(token, logprob, list(top)))
        return results

    def _load(self, entry: Any, *args_without_work: Any) -> None:
        """Compiles an entry point, or loads it from the disk cache, unless this process has it already."""
        if not entry.overloads:
            with jit.compile_lock():
                self._threads.run(entry, 1, *args_without_work, threads=1)

    def _scratches(self, floats: int) -> np.ndarray:
        """Returns the address of each thread's working memory."""
        if floats > self._scratch.shape[1]:
            self._scratch = memory.zeros((self._threads.threads, floats + -floats % 1024), torch.float32)
            self._scratch_addresses = np.array([row.data_ptr() for row in self._scratch], np.int64)
        return self._scratch_addresses


def _describe_draw(draw: SampleSpec, logits_address: int, num_tokens: int) -> tuple[Any, ...]:
    assert draw.allowed is None or 32 * len(draw.allowed) >= num_tokens
    allowed = 0 if draw.allowed is None else draw.allowed.ctypes.data
    signed_key = draw.noise_key - (draw.noise_key >> 63 << 64)
    logprobs = -1 if draw.logprobs is None else min(draw.logprobs, num_tokens)
    processed = logits_address if draw.processed is None else draw.processed.data_ptr()
    token = -1 if draw.given is None else draw.given
    cuts = draw.top_k, signed_key, logprobs, token, draw.temperature, draw.top_p, draw.min_p
    return logits_address, processed, draw.lists_candidates, allowed, *cuts, 0.0
