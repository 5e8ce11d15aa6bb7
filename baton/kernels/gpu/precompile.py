"""Compiles a pass's kernels on all cores before any is launched. A launch would compile them one at a time."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
import triton

from baton.kernels.gpu import attention, matmul
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.disk_cache import kernels_folder, taking_turns
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.program import Program
from baton.kernels.gpu.tiles import Tiles
from baton.kernels.interface import Ops, TokenSpan
from baton.kv_cache.span_state import trial_state

_log = logging.getLogger(__name__)
_MOST_THREADS = 16  # Triton's front end holds the GIL, so more would only take memory
_QUIET_SECONDS, _REPORT_SECONDS = 2.0, 10.0  # kernels that are all on disk load before the first report


class _Recorder(Device):
    """A view of a device on which a launch only asks for its kernel. It runs nothing, and calls no collective."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.place, device.architecture, device.name)
        self._device, self.has_fp8 = device, device.has_fp8
        self.names: set[str] = set()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return self._device.active()

    def _run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.names.add(kernel.__name__)
        kernel.warmup(*args, grid=grid, **options)

    def queue(self, work: Callable[[], None]) -> None:
        pass

    def mark(self) -> None:
        pass

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        return torch.zeros(tensor.shape, dtype=tensor.dtype).numpy()


class _Compilers(ThreadPoolExecutor):
    """Threads that take Triton's jobs, and begin once `may_begin` is set."""

    def __init__(self, threads: int) -> None:
        self.may_begin = threading.Event()
        self.jobs: list[Future[Any]] = []
        super().__init__(threads, "compile", self.may_begin.wait)

    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        def build() -> Any:
            kernel = compile_kernel(*args, **named)
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 runs a C compiler here
            return kernel

        self.jobs.append(super().submit(build))
        return self.jobs[-1]


@contextlib.contextmanager
def compiling_ahead(device: Device) -> Iterator[Device]:
    """Gives a device that runs nothing. When the block ends, all that was launched on it is compiled for `device`.

    A kernel that fails to compile raises its error when it is really launched.
    """
    recorder, threads = _Recorder(device), min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with device.active(), _Compilers(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        try:
            yield recorder
            if pool.jobs:
                with taking_turns("compiling the same kernels", device.family, sorted(recorder.names), len(pool.jobs)):
                    pool.may_begin.set()
                    _wait_and_report(pool.jobs, threads)
        finally:
            for job in pool.jobs:
                job.cancel()
            pool.may_begin.set()


def _wait_and_report(jobs: Sequence[Future[Any]], threads: int) -> None:
    began = time.monotonic()
    if left := wait(jobs, _QUIET_SECONDS).not_done:
        _log.info("compiling %d kernels on %d thread(s), to keep in %s", len(jobs), threads, kernels_folder())
        while left := wait(left, _REPORT_SECONDS).not_done:
            _log.info("compiled %d of %d kernels", len(jobs) - len(left), len(jobs))
        _log.info("compiled %d kernels in %.0f s", len(jobs), time.monotonic() - began)


def launch_every_variant(program: Program, recorder: Device) -> None:
    """Runs the pass in each way that needs other kernels: by tile shape, with adapters or none, and as it is checked.

    No kernel is specialized on a batch's size, so two tokens stand for any batch.
    """
    layout, every = program.survey.layout, set(matmul.tiles_for(program.dtype))
    products, shapes = program.tiles.of_products(program.dtype), program.tiles.of_attention(layout) if layout else []

    def span(logit_rows: int, slot: int) -> TokenSpan:
        blocks, state = (range(layout.groups), trial_state(layout, layout.groups)) if layout else (range(1), None)
        return TokenSpan([0], 0, blocks, logit_rows, state=state, adapter_slot=slot)

    def launcher(
        spans: list[TokenSpan], product: matmul.MatmulTile = products[0], shape: Sequence[attention.AttentionTile] = ()
    ) -> Launcher:
        batch = program.lay_out(spans, shape).send(recorder)
        return Launcher(recorder, program.dtype, Tiles(every - {product}), batch)

    def run(gpu: Launcher, ops: Ops | None = None) -> None:
        result = program.forward(ops or OPERATIONS.bind(gpu))
        gpu.write(result, recorder.empty(*result.parts.shape[1:]))

    slot = int(program.survey.has_adapters)
    spans = [span(0, slot), span(1, slot)]
    run(gpu := launcher(spans), _settling_all(gpu))
    for product in products[1:]:
        run(launcher(spans, product))
    for shape in shapes:
        run(launcher(spans, shape=[shape]))
    for first_slot in (0, 1) if slot else ():  # a product that no adapter adds to is left in parts for its reader
        run(launcher([span(0, first_slot), span(1, 0)]))


def _settling_all(gpu: Launcher) -> Ops:
    """Returns operations that also add up their inputs and results, as the start-up check does to compare them."""

    def call(name: str, /, *args: Any, **named: Any) -> Any:
        for arg in (*args, *named.values()):
            if isinstance(arg, LazySum):
                gpu.settled(arg)
        gpu.settled(result := OPERATIONS.bind(gpu).call(name, *args, **named))
        return result

    return Ops(call)
