"""The kernel interface on one GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from subprocess import CalledProcessError

import numpy as np
import torch
from triton.errors import TritonError

from baton.errors import SetupError, first_line
from baton.kernels.gpu import draws as drawing
from baton.kernels.gpu import rowwise, self_check
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.gpu.matmul import Matrix
from baton.kernels.gpu.program import Program
from baton.kernels.interface import DTYPES, Forward, KVCache, Ops, Penalties, Rows, SampleResult, SampleSpec
from baton.kernels.pool_memory import PoolMemory
from baton.kernels.staged_pool import StagedPool
from baton.kv_cache.layout import KVLayout

_COPIED_WORDS = 4096  # by one program
_NO_HEADERS = "a compiler that Triton calls has failed (are Python's headers installed?)"


class TritonKernels:
    def __init__(self, device: Device, dtype: str, graph_sizes: Sequence[int] = (), pads_graphs: bool = True) -> None:
        """`dtype` is the weights'. A CUDA graph is made for each of `graph_sizes`, in rows."""
        self.device = device
        self.family = device.family
        self.instruction_set = f"{device.name} ({device.family})"
        self._dtype = DTYPES[dtype]
        self._graph_sizes, self._pads_graphs = graph_sizes, pads_graphs
        self._waits = 0

    @property
    def progress(self) -> int:
        return self.device.launches + self.device.marks_passed + self._waits

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device.place).contiguous()

    def sharing(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None, whole_outputs: int = 0) -> Matrix:
        copy = weight.to(self.device.place, copy=weight.is_cpu).contiguous()  # a checkpoint's tensor maps its file
        return Matrix(copy, None if bias is None else self.place(bias), whole_outputs)

    def pack_gated(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        return self.pack(weight, bias)

    def elements_of(self, matrix: Matrix) -> int:
        return matrix.weight.numel()

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        self.device.release_spare_memory()
        return KVCache(layout, self.device.empty(num_blocks, layout.block_elements, dtype=DTYPES[layout.dtype]))

    def expect_writes(self, cache: KVCache, blocks: range) -> None:
        pass

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        self.copy_lines(cache.data, [source], cache.data, [target])
        self.finish()

    def pool_memory(self, cache: KVCache) -> PoolMemory:
        return StagedPool(cache.data, self.copy_lines)

    def copy_lines(
        self, source: torch.Tensor, read: Sequence[int], target: torch.Tensor, written: Sequence[int]
    ) -> None:
        """target[written] = source[read], as bytes, on the current stream."""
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
                self_check.check_operations(forward)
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
