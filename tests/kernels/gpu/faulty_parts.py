"""Parts that go wrong, for the child processes of `baton check-gpu`."""

import ctypes
import threading
from pathlib import Path

from baton.gpu_check import formats
from baton.gpu_check.parts import Finding
from baton.kernels.gpu import quantized_matmul


def with_a_wrong_kernel(context):
    multiply = quantized_matmul.multiply
    quantized_matmul.multiply = lambda *args: multiply(*args).mul_(1.2)
    return formats.check(context, "q4_0", "float32")


def crash(context):
    yield Finding("before", "the crash", True)
    ctypes.string_at(0)


def hang(context, clock_file, seconds):
    """Sets the test's clock forward, so that no real time decides anything."""
    yield Finding("before", "the hang", True)
    Path(clock_file).write_text(seconds)
    threading.Event().wait()
