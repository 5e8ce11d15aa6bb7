"""As a program: starts workers on a stand-in for a card, through Triton's own launch path, cache and compiler.

Each line of its input is a JSON list, of a function's name and its arguments, and gets a line with the result.
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.gpu_check.engines import LLAMA_8B, Driven, load, settings_for
from baton.kernels.gpu import precompile, rowwise, self_check
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.disk_cache import keep_compiled_kernels
from baton.protocol.request import ImageCrop, Request, Sampling
from baton.runner.settings import LoraSettings, SpeculationSettings
from tests.support.in_process import engine_settings, load_executor


class StandInDriver:
    """An H100's driver, on which a kernel does nothing."""

    def __init__(self):
        self.utils = mock.Mock()
        self.utils.load_binary.return_value = 1, 1, 0, 0, 1024
        self.utils.get_device_properties.return_value = {"max_shared_mem": 227 << 10}

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _):
        return 0

    def launcher_cls(self, *_):
        return lambda *_: None


class StandIn(Device):
    def __init__(self, place="cpu"):
        super().__init__(torch.device(place), "sm_90", "a stand-in")

    def active(self):
        return contextlib.nullcontext()

    def empty(self, *shape, dtype=torch.float32):
        return super().empty(*shape, dtype=dtype).zero_()

    def wait(self):
        pass

    def capture(self, work):
        return work

    def seconds(self, work):
        """Makes up times by which the winner differs between classes of rows."""
        work()
        return np.random.default_rng(self.launches).random()


def late_kernels(folder, drafter="", drafter_folder="", has_adapters=False):
    """Starts and serves, compiling nothing. Returns the kernels that a launch would have had to compile itself."""
    ahead, late = set(), set()

    def note(kernel, key, *args):
        if args[-1]:  # `warmup`
            ahead.add((kernel.__name__, key))
        elif (kernel.__name__, key) not in ahead:
            late.add(f"{kernel.__name__} {key}")

    limits = {"num_blocks": 64, "max_seq_len": 400, "max_batch_size": 4, "max_num_tokens": 320}
    limits["speculation"] = SpeculationSettings(drafter, 2, drafter_folder, adapts=False) if drafter else None
    limits["lora"] = LoraSettings() if has_adapters else None
    settings = engine_settings(Path(folder), **limits)
    with (
        mock.patch.object(triton.JITFunction, "_do_compile", note),
        mock.patch.object(self_check._OperationChecker, "_compare"),  # no kernel runs, so every result is zero
        mock.patch.object(self_check, "check_sampling", self_check.sample_noise),
    ):
        executor = load_executor(Path(folder), TritonKernels(StandIn(), settings.dtype, [2]), **limits)
        executor.warm_up()
        params = Sampling(3, 1.0, logprobs=2, repetition_penalty=1.2, ignore_eos=True)
        for lengths in [1], [3, 17, 40], [300]:
            Driven(settings, executor).generate(Request(str(n), [n % 100] * n, params) for n in lengths)
        if executor.vision:
            runner, crop = executor.runner, ImageCrop("", 0, 6, 6, 0)
            pixels, work = bytes(crop.tokens * executor.vision.token_bytes), range(executor.vision.stages * crop.tokens)
            runner.image_encoder.run(runner.tower_of(0), crop, pixels, work)
    return {"ahead": len(ahead), "late": sorted(late)}


@contextlib.contextmanager
def _compiles():
    """Gives a list that gets the thread of each compilation, or "disk" where the result was found."""
    seen = []
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda cache_hit, **_: seen.append(
            "disk" if cache_hit else threading.current_thread().name
        )
        yield seen


def copy_kernels(cache, widths):
    """Compiles a small kernel for each width, as a new process would, and launches them. Returns `_compiles`."""
    rowwise.copy_lines.device_caches.clear()
    device = StandIn()

    def launch_all(device):
        for width in widths:
            lines = torch.zeros(1, width)
            TritonKernels(device, "float32").copy_lines(lines, [0], lines, [0])

    with mock.patch.dict("os.environ", BATON_CACHE_DIR=cache), _compiles() as seen:
        with precompile.compiling_ahead(device) as recorder:
            launch_all(recorder)
        launch_all(device)
    return seen


def llama_8b():
    """Compiles all that a start needs, with weights that have no memory. Returns the count and the cost."""
    device, limits = StandIn("meta"), {"num_blocks": 400, "max_seq_len": 8192, "max_batch_size": 256}
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_for(Path(folder), LLAMA_8B, "bfloat16", max_num_tokens=8192, **limits)
        executor = load(settings, kernels := TritonKernels(device, "bfloat16"), device.place)
    before = os.times()
    with _compiles() as seen:
        kernels.compile(executor.forward, executor.cache, executor.vocab_size)
    *cpu, wall = np.subtract(os.times(), before)
    return {"kernels": len(seen), "from_disk": seen.count("disk"), "cpu_seconds": sum(cpu), "seconds": wall}


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    triton.runtime.driver.set_active(StandInDriver())
    keep_compiled_kernels()
    for line in sys.stdin:
        name, *args = json.loads(line)
        try:
            print(json.dumps(globals()[name](*args)), flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
