"""Describes the card, its driver and the packages, for the report."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Iterator

import torch

from baton import __version__
from baton.gpu_check.context import Context
from baton.gpu_check.parts import Finding
from baton.kernels.gpu.probe import why_unfit

_PACKAGES = "torch", "triton", "numpy", "nixl", "pyzmq", "transformers"
_GIB = 1 << 30


def describe(context: Context) -> Iterator[Finding]:
    device = context.device
    free, total = torch.cuda.mem_get_info(device.place) if device.place.type == "cuda" else (0, 0)
    versions = {"baton": __version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    facts = {
        "card": device.name,
        "architecture": device.architecture,
        "cards": torch.cuda.device_count(),
        "free_gib": round(free / _GIB, 1),
        "total_gib": round(total / _GIB, 1),
        "driver": _driver(),
        "processor": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "host_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GIB, 1),
        "versions": versions | {name: _version_of(name) for name in _PACKAGES},
    }
    yield Finding("found", f"{device.name}, {device.family}, torch {torch.__version__}", None, facts)


def second_card(context: Context) -> int | None:
    """Returns another card of the same kind, if there is one."""
    if context.device.place.type == "cuda":
        for index in range(torch.cuda.device_count()):
            is_alike = not why_unfit(index) and torch.cuda.get_device_name(index) == context.device.name
            if is_alike and index != context.options.gpu:
                return index
    return None


def _driver() -> str | None:
    command = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    try:
        return subprocess.check_output(command, text=True, timeout=20).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
