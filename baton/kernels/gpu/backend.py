from collections.abc import Callable, Mapping, Sequence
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
from baton.kernels.gpu.interpreter import Interpreter
from baton.kernels.gpu.launcher import OPERATIONS
from baton.kernels.gpu.probe import why_unfit
from baton.kernels.gpu.program import Program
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
_NO_HEADERS = "a compiler that Triton calls has failed (are Python's headers installed?)"


def open_device(index: int) -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter()
    if problem := why_unfit(index):
        raise SetupError(f"GPU {index} cannot be used: {problem}")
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
        self._waits = 0

    @property
    def progress(self) -> int:
        return self.device.launches + self.device.marks_passed + self._waits

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        self.device.release_spare_memory()
        return KVCache(layout, self.device.empty(num_blocks, layout.block_elements, dtype=POOL_DTYPES[layout.dtype]))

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
        assert isinstance(forward, Program)
        try:
            with self.device.active():
                self_check.check_operations(forward, self)
                if num_tokens:
                    self_check.check_sampling(forward, self, num_tokens)
                if self.device.can_time:
                    forward.tune()
                self.device.release_spare_memory()
                sizes = [size for size in self._graph_sizes if num_tokens and size <= forward.max_tokens]
                forward.capture(sizes, self._pads_graphs)
                if sizes:
                    self_check.check_graphs(forward, cache, min(sizes))
                self.copy_block(cache, 0, 0)
        except torch.OutOfMemoryError:
            raise
        except (TritonError, RuntimeError, OSError, CalledProcessError) as error:  # an old driver, a read-only cache
            cause = _NO_HEADERS if isinstance(error, CalledProcessError) else first_line(error)
            raise SetupError(
                f"the Triton kernels do not run on {self.device.name}: {cause}; {self_check.WAY_OUT}"
            ) from error

    def keep_cache(self, cache: KVCache, is_kept: bool) -> None:
        """The pool's views all keep their storage, which may come back at another address."""
        cache.data.untyped_storage().resize_(cache.data.nbytes if is_kept else 0)
        self.device.release_spare_memory()

    def tuning_of(self, forward: Forward) -> Any:
        assert isinstance(forward, Program)
        return forward.tuning

    def retune(self, forward: Forward, tuning: Any) -> None:
        assert isinstance(forward, Program)
        forward.tiles, sizes, pads = tuning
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
