import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
import triton
from triton.errors import TritonError

from baton.errors import SetupError, first_line
from baton.kernels.gpu import draws as drawing
from baton.kernels.gpu import rowwise, self_check
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.gpu.disk_cache import keep_compiled_kernels
from baton.kernels.gpu.interpreter import Interpreter
from baton.kernels.gpu.launcher import OPERATIONS
from baton.kernels.gpu.precompile import compiling_ahead, launch_every_variant
from baton.kernels.gpu.probe import why_unfit
from baton.kernels.gpu.program import Program
from baton.kernels.gpu.tile_store import TileStore
from baton.kernels.interface import (
    DTYPES,
    POOL_DTYPES,
    Forward,
    Kernels,
    KVCache,
    Ops,
    Penalties,
    Rows,
    SampleResult,
    SampleSpec,
)
from baton.kernels.staged_pool import StagedPool
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.pool_memory import PoolMemory

_COPIED_WORDS = 4096  # by one program
_SEGMENT_BYTES = 2 << 20  # torch takes a multiple of this from CUDA for a large tensor
_LONGEST_SET_UP_SECONDS = 1800  # that the watchdog waits for a pass to be compiled, checked and tuned
_NO_HEADERS = "a compiler that Triton calls has failed (are Python's headers installed?)"


def open_device(index: int) -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter()
    if problem := why_unfit(index):
        raise SetupError(f"GPU {index} cannot be used: {problem}")
    keep_compiled_kernels()
    major, minor = torch.cuda.get_device_capability(index)
    return Device(torch.device("cuda", index), f"sm_{major}{minor}", torch.cuda.get_device_name(index))


class TritonKernels(Kernels):
    find_operation = OPERATIONS.find

    def __init__(self, device: Device, dtype: str, graph_sizes: Sequence[int] = (), pads_graphs: bool = True) -> None:
        """`dtype` is the weights'. A CUDA graph is made for each of `graph_sizes`, in rows."""
        self.device, self.torch_device = device, device.place
        self.family = device.family
        self.instruction_set = f"{device.name} ({device.family})"
        self._dtype = DTYPES[dtype]
        self._graph_sizes, self._pads_graphs = graph_sizes, pads_graphs
        self._tile_store = TileStore()
        self._waits, self._set_up_by = 0, -math.inf

    @property
    def progress(self) -> int:
        if time.monotonic() < self._set_up_by:  # new weights may compile, or wait for a lock, within a step
            self._waits += 1
        return self.device.launches + self.device.marks_passed + self._waits

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        self.device.release_spare_memory()
        dtype, elements = POOL_DTYPES[layout.dtype], num_blocks * layout.block_elements
        memory = self.device.empty(self._pool_bytes(elements * dtype.itemsize) // dtype.itemsize, dtype=dtype)
        return KVCache(layout, memory[:elements].view(num_blocks, layout.block_elements))

    def _pool_bytes(self, used_bytes: int) -> int:
        """Fills the pool's segment. torch would give the rest to another tensor, and a sleep could then free none."""
        return used_bytes + -used_bytes % _SEGMENT_BYTES if self.torch_device.type == "cuda" else used_bytes

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        self.copy_lines(cache.data, [source], cache.data, [target])
        self.finish()

    def pool_memory(self, cache: KVCache) -> PoolMemory:
        return StagedPool(cache.data, self.copy_lines)

    def copy_lines(
        self, source: torch.Tensor, read: Sequence[int], target: torch.Tensor, written: Sequence[int]
    ) -> None:
        """Sets target[written] = source[read], as bytes, on the current stream."""
        source, target = (tensor.flatten(1).view(torch.int32) for tensor in (source, target))
        assert source.is_contiguous() and target.is_contiguous() and source.shape[1] == target.shape[1]
        assert all(0 <= a < len(source) and 0 <= b < len(target) for a, b in zip(read, written, strict=True))
        width, columns = source.shape[1], min(_COPIED_WORDS, power_of_two(source.shape[1]))
        with self.device.active():
            pairs = self.device.upload(np.array([*read, *written], np.int32))
            grid = len(read), -(-width // columns)
            self.device.launch(rowwise.copy_lines, grid, source, target, pairs, len(read), width, columns)

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Program:
        return Program(self.device, self._dtype, forward, max_tokens, max_logit_rows)

    def warm_up(self, forward: Forward, cache: KVCache, num_tokens: int) -> None:
        """Only the graphs call collectives, so ranks stay in step whatever each finds on disk."""
        assert isinstance(forward, Program)
        with self._setting_up():
            self.compile(forward, cache, num_tokens)
            self._check_and_tune(forward)
            if num_tokens:
                self_check.check_sampling(forward, self, num_tokens)
            sizes = [size for size in self._graph_sizes if num_tokens and size <= forward.max_tokens]
            forward.capture(sizes, self._pads_graphs)
            if sizes:
                self_check.check_graphs(forward, cache, min(sizes))
            self.copy_block(cache, 0, 0)

    def compile(self, program: Program, cache: KVCache | None = None, num_tokens: int = 0) -> None:
        """Compiles, in parallel, the kernels that checking and serving this pass will launch."""
        if not self.device.can_compile:
            return
        with compiling_ahead(self.device) as recorder:
            recording = copy.copy(self)
            recording.device = recorder
            launch_every_variant(program, recorder)
            if num_tokens:
                self_check.sample_noise(program, recording, num_tokens)
            if cache:
                recording.copy_lines(cache.data, [0], cache.data, [0])

    def _check_and_tune(self, program: Program) -> None:
        self_check.check_operations(program, self)
        if self.device.can_time:
            self._tile_store.tune(program)
        self.device.release_spare_memory()

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        self._set_up_by = time.monotonic() + _LONGEST_SET_UP_SECONDS
        try:
            with self.device.active():
                yield
        except torch.OutOfMemoryError:
            raise
        except (TritonError, RuntimeError, OSError, CalledProcessError) as error:  # an old driver, no C compiler
            cause = _NO_HEADERS if isinstance(error, CalledProcessError) else first_line(error)
            raise SetupError(
                f"the Triton kernels do not run on {self.device.name}: {cause}; {self_check.WAY_OUT}"
            ) from error
        finally:
            self._set_up_by = -math.inf

    def keep_cache(self, cache: KVCache, is_kept: bool) -> None:
        """The pool's views all keep their storage, which may come back at another address."""
        self.device.release_spare_memory()
        cache.data.untyped_storage().resize_(self._pool_bytes(cache.data.nbytes) if is_kept else 0)
        self.device.release_spare_memory()

    def tuning_of(self, forward: Forward) -> Any:
        assert isinstance(forward, Program)
        return *forward.tuning, self_check.kinds_of(forward)

    def retune(self, forward: Forward, tuning: Any) -> None:
        """Weights that are stored in another format than the first ones are compiled for, checked and tuned too."""
        assert isinstance(forward, Program)
        forward.tiles, sizes, pads, checked = tuning
        if unchecked := self_check.kinds_of(forward) - checked:
            with self._setting_up():
                self.compile(forward)
                self._check_and_tune(forward)
            checked |= unchecked
        with self.device.active():
            forward.capture(sizes, pads)

    def copy_rows(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        copies = self.device.empty(len(rows), logits.shape[1])
        self.copy_lines(logits, rows, copies, range(len(rows)))
        return copies

    def penalize(self, logits: torch.Tensor, by_row: Mapping[int, Penalties]) -> None:
        with self.device.active():
            drawing.penalize(self.device, logits, by_row)

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        with self.device.active():
            return drawing.sample(self.device, logits, draws, num_tokens)

    def finish(self) -> None:
        self.device.wait()
        self._waits += 1
