"""A pool of threads that share out the tasks of compiled code, and the atomic instructions that they use.

No thread waits for another to arrive, only for tasks to be finished. A thread that starts late, or has no core
to run on, costs nothing: the others take its tasks. So a thread can also give its core to another worker between two
tasks, and come back later.
"""

import ctypes
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from baton.core_board import CoreBoard
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.target import TARGET
from baton.kernels.cpu.vectors import I8, I32, I64, emit_call, instruction

_LINE_BYTES = 64  # each counter has a cache line to itself
_SPINS_BEFORE_YIELD = 200
_YIELDS_BEFORE_SLEEP, _SLEEP_MICROSECONDS = 50_000, 200  # a wait that long is for a rank that compiles, or is frozen
_X86 = TARGET.family == "x86"
_FLUSH_DENORMALS = 0x8040 if _X86 else 1 << 24  # MXCSR's FTZ and DAZ; FPCR's FZ
_VOID = ir.VoidType()

for _name in "sched_yield", "clock_gettime", "usleep":
    binding.add_symbol(_name, ctypes.cast(ctypes.CDLL(None)[_name], ctypes.c_void_p).value)


@instruction(types.int64, types.int64, types.int64)
def fetch_add(b: Any, address: Any, amount: Any) -> Any:
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@instruction(types.int64, types.int64)
def _read(b: Any, address: Any) -> Any:
    return b.load_atomic(b.inttoptr(address, I64.as_pointer()), "acquire", 8)


@instruction(types.int64)
def _nanoseconds(b: Any) -> Any:
    timespec = cgutils.alloca_once(b, I64, 2)
    emit_call(b, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    return b.add(b.mul(b.load(timespec), I64(10**9)), b.load(b.gep(timespec, [I64(1)])))


@instruction(types.none)
def _pause(b: Any) -> None:
    if _X86:
        emit_call(b, "llvm.x86.sse2.pause", _VOID)
    else:
        emit_call(b, "llvm.aarch64.hint", _VOID, I32(1))


@instruction(types.int32)
def _yield_core(b: Any) -> Any:
    return emit_call(b, "sched_yield", I32)


@instruction(types.int32)
def _sleep(b: Any) -> Any:
    return emit_call(b, "usleep", I32, I32(_SLEEP_MICROSECONDS))


def _emit_set_float_mode(b: Any, mode: Any) -> None:
    if _X86:
        slot = cgutils.alloca_once_value(b, b.trunc(mode, I32))
        emit_call(b, "llvm.x86.sse.ldmxcsr", _VOID, b.bitcast(slot, I8.as_pointer()))
    else:
        emit_call(b, "llvm.aarch64.set.fpcr", _VOID, mode)


restore_float_mode = instruction(types.none, types.int64)(_emit_set_float_mode)


@instruction(types.int64)
def flush_denormals(b: Any) -> Any:
    """Makes this thread treat denormals as zero, as the bf16 dot instruction does. Returns the mode it had."""
    if _X86:
        slot = cgutils.alloca_once(b, I32)
        emit_call(b, "llvm.x86.sse.stmxcsr", _VOID, b.bitcast(slot, I8.as_pointer()))
        mode = b.zext(b.load(slot), I64)
    else:
        mode = emit_call(b, "llvm.aarch64.get.fpcr", I64)
    _emit_set_float_mode(b, b.or_(mode, I64(_FLUSH_DENORMALS)))
    return mode


@inline_kernel
def stage_counters(counters: Any, stage: int, threads: int) -> Any:
    """Returns the address of a stage's counters: tasks finished, then tasks taken from each thread's share."""
    return np.int64(counters.ctypes.data) + stage * (threads + 1) * _LINE_BYTES


@kernel
def take_task(stage: int, tasks: int, thread: int, threads: int) -> int:
    """Returns the next task, or -1. A thread works through its own share first, so it reads weights as one stream."""
    for turn in range(threads):
        owner = (thread + turn) % threads
        taken = stage + (1 + owner) * _LINE_BYTES
        first, end = (tasks * owner + threads - 1) // threads, (tasks * (owner + 1) + threads - 1) // threads
        if first + _read(taken) < end:
            task = first + fetch_add(taken, 1)
            if task < end:
                return task
    return -1


@inline_kernel
def report_tasks(stage: int, mine: int) -> None:
    if mine:
        fetch_add(stage, mine)


@inline_kernel
def is_finished(stage: int, tasks: int) -> bool:
    return _read(stage) >= tasks


@inline_kernel
def is_shut(gates: Any, thread: int) -> bool:
    shuts_at = _read(np.int64(gates.ctypes.data) + 8 * thread)
    return shuts_at != 0 and shuts_at <= _nanoseconds()


@kernel
def wait_for(stage: int, tasks: int) -> None:
    spins = 0
    while not is_finished(stage, tasks):
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        else:
            _yield_core()


@kernel
def wait_for_process(counter: int, count: int, is_aborted: int) -> None:
    """Waits until another process has raised a shared counter to `count`, or the word at `is_aborted` is set."""
    spins = 0
    while _read(counter) < count and not _read(is_aborted):
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        elif spins < _YIELDS_BEFORE_SLEEP:
            _yield_core()
        else:
            _sleep()


class ThreadPool:
    """The calling thread and `threads - 1` helpers, which sleep between calls."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.board: CoreBoard | None = None
        self._open_gates = np.zeros(threads, np.int64)
        self._inboxes: list[queue.SimpleQueue[tuple[Any, ...] | None]] = [
            queue.SimpleQueue() for _ in range(threads - 1)
        ]
        for thread, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(target=_help, args=(thread, inbox), name=f"kernel-{thread}", daemon=True).start()

    @property
    def gates(self) -> np.ndarray:
        """For each thread, the time from which another worker has its core, or 0."""
        return self.board.gates[: self.threads] if self.board else self._open_gates

    @property
    def running_threads(self) -> int:
        return min(self.threads, self.board.open_gates) if self.board else self.threads

    def run(
        self,
        entry: Callable[..., bool | None],
        stages: int,
        *args: Any,
        threads: int = 0,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Calls `entry(thread, threads, counters, *args)` on each thread, and returns once every task is done.

        The counters are new for each call, so a helper that wakes after it has returned finds nothing to do.
        An entry that finds its gate shut returns true, and is called again once that has opened.
        This thread does `meanwhile` first, and the helpers take its tasks until it joins them.
        """
        threads = threads or self.threads
        counters = np.zeros(stages * (threads + 1) * _LINE_BYTES // 8, np.int64)
        for inbox in self._inboxes[: threads - 1]:
            inbox.put((self.board, entry, threads, counters, *args))
        try:
            if meanwhile:
                meanwhile()
        finally:
            _work(0, self.board, entry, threads, counters, *args)

    def __del__(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _work(thread: int, board: CoreBoard | None, entry: Callable[..., bool | None], *args: Any) -> None:
    while entry(thread, *args) and board:
        board.wait_at_gate(thread)


def _help(thread: int, inbox: "queue.SimpleQueue[tuple[Any, ...] | None]") -> None:
    while call := inbox.get():
        _work(thread, *call)
