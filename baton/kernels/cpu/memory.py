"""Host memory for weights, activations and the KV pool."""

import contextlib
import ctypes
import math
import mmap
import sys
import time

import torch

from baton.shared_memory import HUGE_PAGE_BYTES

# Vector loads may run past the last element. Those lanes are never used, but they must be mapped.
_SLACK_BYTES = 256
_MADV_POPULATE_WRITE = 23
_COMMIT_REST = 3  # times the length of each fault, which takes milliseconds in some virtual machines
_libc = ctypes.CDLL(None)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns a page-aligned tensor that is committed as it is first touched, in huge pages where Linux allows."""
    count = math.prod(shape)
    region = mmap.mmap(-1, count * dtype.itemsize + _SLACK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if len(region) >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype, count=count).view(shape)


def return_freed_memory() -> None:
    """Gives freed memory back to the system. glibc seldom reuses the holes that tensors leave, so they pile up."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def release(whole: torch.Tensor) -> None:
    """Gives a result of `zeros` back to the system. It stays mapped."""
    _libc.madvise(ctypes.c_void_p(whole.data_ptr()), ctypes.c_size_t(whole.nbytes), mmap.MADV_DONTNEED)


def commit(part: torch.Tensor) -> None:
    """Takes the page faults of a first write now, and changes no byte. Before Linux 5.14 it does nothing.

    It rests between pages, since every core may be running a step.
    """
    if sys.platform == "linux":
        start = part.data_ptr() - part.data_ptr() % mmap.PAGESIZE
        end = part.data_ptr() + part.nbytes
        for at in range(start, end, HUGE_PAGE_BYTES):
            began = time.thread_time()
            _libc.madvise(ctypes.c_void_p(at), ctypes.c_size_t(min(HUGE_PAGE_BYTES, end - at)), _MADV_POPULATE_WRITE)
            time.sleep(_COMMIT_REST * (time.thread_time() - began))
