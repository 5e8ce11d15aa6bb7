"""Stands in for a card under `TRITON_INTERPRET=1`: the same kernels and graph logic, slowly, in host memory.

Triton's interpreter misreads bf16 in a dot, rounds to bf16 and fp8 unlike a card, leaves a dot's order to BLAS, and
gives a comparison its operands' type. Those are corrected here, so that no kernel has a branch for it.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from baton.kernels.gpu.device import Device

_STEP = 16  # the depth of a tensor-core instruction
_ONE_AT_A_TIME = threading.Lock()  # the interpreter's state is global


class _Capture(threading.local):
    """As on a card, a capture holds the work of its own thread alone."""

    work: list[Callable[[], None]] | None = None


class Interpreter(Device):
    can_time = can_compile = False

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), "interpreter", "Triton's interpreter")
        self._capture = _Capture()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.queue(functools.partial(self._interpret, kernel, grid, args))

    def queue(self, work: Callable[[], None]) -> None:
        if self._capture.work is None:
            work()
        else:
            self._capture.work.append(work)

    def _interpret(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        with _ONE_AT_A_TIME, _corrected(), np.errstate(all="ignore"):
            kernel[grid](*args)

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        assert self._capture.work is None, "a graph would keep reading this pinned memory after it was given back"
        return super().upload(array, into)

    def wait(self) -> None:
        assert self._capture.work is None, "a capture cannot wait for the card"

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records launches as a CUDA graph does: nothing runs yet, and each launch keeps its grid and arguments."""
        launches = self._capture.work = []
        try:
            work()
        finally:
            self._capture.work = None

        def replay() -> None:
            for launch in launches:
                launch()

        return replay

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def release_spare_memory(self) -> None:
        pass


@contextlib.contextmanager
def _corrected() -> Iterator[None]:
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    patched: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        """Patches each module once. Triton does so at every call of a helper, which takes most of its time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # Triton 3.6's fails under NumPy 2.4
        return patched[function.__module__]

    with (
        mock.patch.object(builder, "create_dot", _dot),
        mock.patch.object(builder, "create_exp2", _exp2),
        mock.patch.object(builder, "create_fp_to_fp", _to_fp8),
        mock.patch.object(builder, "cast_impl", functools.partial(_cast, builder.cast_impl)),
        mock.patch.object(builder, "binary_op", functools.partial(_typed, builder.binary_op)),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        # Outside debug mode, Triton computes an overflow check for each integer operation and then ignores it.
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


def _typed(operation: Callable[..., Any], *args: Any) -> Any:
    result = operation(*args)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _widen(x: Any) -> np.ndarray:
    if x.dtype.scalar == tl.float8e4nv:
        return torch.from_numpy(np.array(x.data)).view(torch.float8_e4m3fn).float().numpy()
    return (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype.scalar == tl.bfloat16 else x.data


def _cast(otherwise: Callable[[Any, Any], Any], x: Any, dtype: Any) -> Any:
    if (x.dtype.scalar, dtype.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle(_widen(x), tl.float32)
    if (x.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.from_numpy(np.array(x.data)).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)
    return otherwise(x, dtype)


def _to_fp8(x: Any, dtype: Any, *_: Any) -> Any:
    assert dtype.scalar == tl.float8e4nv
    rounded = torch.from_numpy(np.array(x.data)).to(torch.float8_e4m3fn)
    return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)


def _exp2(x: Any) -> Any:
    """Computes exp2 in fp64, since NumPy's last fp32 bit varies with the CPU."""
    return interpreter.TensorHandle(np.exp2(x.data, dtype=np.float64).astype(np.float32), tl.float32)


def _dot(left: Any, right: Any, start: Any, *_: Any) -> Any:
    """Multiplies like a tensor core, rounding to fp32 after each step, whatever the tile's shape."""
    a, b, sums = _widen(left).astype(np.float64), _widen(right).astype(np.float64), start.data
    for first in range(0, a.shape[1], _STEP):
        sums = (a[:, first : first + _STEP] @ b[first : first + _STEP] + sums).astype(np.float32)
    return interpreter.TensorHandle(sums, tl.float32)
