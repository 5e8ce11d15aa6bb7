"""The CUDA calls of the Triton back end. `interpreter.py` offers the same without a card."""

import gc
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import triton

_LARGER_THAN_L2_BYTES = 256 << 20
MOST_MARKS = 1024  # more than CUDA lets the host run ahead by, so the card has passed those that are dropped
# torch allows a process one capture at a time, and its emptying of the cache would spoil another thread's.
_NO_OTHER_CAPTURE = threading.Lock()


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


class Device:
    """One card. Work is queued on the calling thread's current stream, and only `wait` and `download` wait for it."""

    can_time = can_compile = True

    def __init__(self, place: torch.device, architecture: str, name: str) -> None:
        self.place = place
        self.name, self.architecture = name, architecture
        self.family = f"{architecture} triton {triton.__version__}"
        self.has_fp8 = not architecture.startswith(("sm_7", "sm_80", "sm_86", "sm_87"))  # tensor cores for it
        self.launches = self._marks_passed = 0
        self._marks: deque[torch.cuda.Event] = deque(maxlen=MOST_MARKS)
        self._marks_lock = threading.Lock()
        self._first_graph: torch.cuda.CUDAGraph | None = None  # its memory lasts as long as it does
        self._graph_stream: torch.cuda.Stream | None = None

    def active(self) -> AbstractContextManager[Any]:
        """Makes this card the thread's current one, which is where Triton launches, wherever the tensors are."""
        return torch.cuda.device(self.place)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4, stages: int = 1) -> None:
        if all(grid):
            self.launches += 1
            # Fusing a product with a sum is the compiler's choice, tile by tile, and its default varies by release.
            self._run(kernel, grid, args, {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False})

    def _run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        kernel[grid](*args, **options)

    def queue(self, work: Callable[[], None]) -> None:
        """Queues torch's own operations on the card. A capture holds them as it does launches."""
        work()

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """Copies an array to the card. It may be changed at once, since the stream reads a pinned copy."""
        source = torch.from_numpy(array)
        target = self.empty(*source.shape, dtype=source.dtype) if into is None else into[: len(source)]
        return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)
        self.wait()
        return copy.numpy()

    def mark(self) -> None:
        """Queues an event that `marks_passed` counts, so that a long step is not taken as hung."""
        if self.place.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.current_stream(self.place).record_event()
            with self._marks_lock:
                self._marks.append(event)

    @property
    def marks_passed(self) -> int:
        """Asks the card how far it has come, without waiting. Any thread may read it."""
        with self._marks_lock:
            if self._marks:
                with self.active():  # or a thread that has made no CUDA call yet gets a context on card 0
                    while self._marks and self._marks[0].query():
                        self._marks.popleft()
                        self._marks_passed += 1
            return self._marks_passed

    def wait(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()
        with self._marks_lock:
            self._marks_passed += len(self._marks)
            self._marks.clear()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns what repeats the launches of `work`, whose kernels must be loaded already.

        Graphs share their memory, so nothing that `work` allocates may outlive it.
        """
        if self._graph_stream is None:
            self._graph_stream = torch.cuda.Stream(self.place)  # torch's own may be on another card
        graph, memory = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        # Other threads, another engine's or the caller's own, may go on using CUDA meanwhile.
        capturing = torch.cuda.graph(graph, memory, self._graph_stream, capture_error_mode="thread_local")
        with _NO_OTHER_CAPTURE, _without_collection(), capturing:
            work()
        self._first_graph = self._first_graph or graph
        return graph.replay

    def seconds(self, work: Callable[[], object], repeats: int = 7) -> float:
        """Returns the median time on the card, from a cold L2. Emptying L2 also gives the host time to queue `work`."""
        work()
        filler = self.empty(_LARGER_THAN_L2_BYTES // 4)
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in marks:
            filler.zero_()
            filler.sum()  # leaves clean lines, so that the work does not pay for writing them back
            start.record()
            work()
            end.record()
        self.wait()
        return statistics.median(start.elapsed_time(end) for start, end in marks) / 1000

    def release_spare_memory(self) -> None:
        """Frees torch's cached memory, since other workers may share the card."""
        with _NO_OTHER_CAPTURE:
            torch.cuda.empty_cache()


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could destroy the graphs of dropped weights, and CUDA ends a capture in which that happens."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
